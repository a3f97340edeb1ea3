"""Kernels for generalized linear models."""
