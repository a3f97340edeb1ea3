"""Bucket counts and quantile sketches."""
