"""Operations on a dataset that return tables instead of summaries."""
