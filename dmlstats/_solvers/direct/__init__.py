"""Shared routines of the direct solvers: solver selection, precision and affine maps."""
