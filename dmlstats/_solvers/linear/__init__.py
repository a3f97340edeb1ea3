"""Least squares with and without penalties, and its standard errors."""
