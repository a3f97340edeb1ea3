"""Kernels for row samples, splits and folds."""
