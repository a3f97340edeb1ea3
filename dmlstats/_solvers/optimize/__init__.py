"""Optimizers that do not read the data."""
