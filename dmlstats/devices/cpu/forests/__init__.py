"""Kernels that grow the trees of forests from a table of bins."""
