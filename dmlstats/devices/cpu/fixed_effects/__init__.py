"""Kernels on the graphs of level pairs."""
