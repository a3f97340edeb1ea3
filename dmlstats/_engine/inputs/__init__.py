"""Validation of input tables, and their conversion to blocks."""
