"""Kernels for sums, extremes and moments."""
