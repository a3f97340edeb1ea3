"""Kernels that split documents into terms, look the terms up, and count them."""
