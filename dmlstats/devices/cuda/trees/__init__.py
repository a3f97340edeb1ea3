"""Launchers of the kernels that grow trees from histograms."""
