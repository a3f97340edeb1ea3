"""The abstract kernels that every device implements."""
