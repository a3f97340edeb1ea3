"""The CPU kernels of Gaussian mixtures."""
