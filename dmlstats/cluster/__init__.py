"""Clustering."""

from dmlstats.cluster._dbscan import DBSCAN
from dmlstats.cluster._kmeans import KMeans

__all__ = ["DBSCAN", "KMeans"]
