"""From users' input to passes over blocks. Only this layer knows Dask's collections."""
