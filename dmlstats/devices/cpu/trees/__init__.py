"""Kernels that grow trees from histograms."""
