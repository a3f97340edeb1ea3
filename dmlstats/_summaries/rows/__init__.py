"""Summaries that select or assign rows: samples, top-k, neighbors and centroids."""
