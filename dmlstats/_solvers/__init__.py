"""Algorithms over `LazyRows`, and the small dense solves that finish them."""
