"""Kernels for histograms and exact quantiles."""
