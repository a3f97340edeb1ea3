"""Counts and sums by value, group and partition."""
