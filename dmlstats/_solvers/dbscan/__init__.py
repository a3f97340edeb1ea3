"""Exact DBSCAN that stores no lists of neighbors, in one process or on a cluster."""
