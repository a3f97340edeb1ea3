"""Least squares with categorical factors that are absorbed, never expanded to columns."""
