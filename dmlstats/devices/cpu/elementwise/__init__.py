"""Elementwise kernels and their sums."""
