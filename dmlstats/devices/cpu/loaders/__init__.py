"""Loaders, which read each input layout and dtype for the kernels."""
