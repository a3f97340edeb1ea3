"""Exact nearest neighbors."""

from dmlstats.neighbors._classifier import KNeighborsClassifier
from dmlstats.neighbors._estimators import KNeighborsRegressor, NearestNeighbors
from dmlstats.neighbors._graphs import kneighbors_graph, radius_neighbors_graph

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "NearestNeighbors",
    "kneighbors_graph",
    "radius_neighbors_graph",
]
