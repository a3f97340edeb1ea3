"""Kernels for matrix products, factorizations and affine maps."""
