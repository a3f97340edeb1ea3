"""Immutable summaries of rows, which merge. They know nothing of Dask."""
