"""The analysis of documents, vocabularies, and rows of term counts."""
