"""Construction and inspection of Dask graphs."""
