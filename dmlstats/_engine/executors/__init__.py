"""Executors, which run an algorithm's passes in one process, on ranks or as Dask graphs."""
