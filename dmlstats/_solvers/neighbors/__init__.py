"""Exact nearest-neighbor search, and predictions from neighbors."""
