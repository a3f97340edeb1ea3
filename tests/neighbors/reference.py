import numpy as np
from scipy.spatial.distance import cdist


def find_exact_neighbors(points, queries, k, metric="euclidean"):
    """Return distances and rows from all pairs in float64. Without queries, leave each row out."""
    query_points = points if queries is None else queries
    distances = cdist(np.asarray(query_points, float), np.asarray(points, float), metric)
    if queries is None:
        np.fill_diagonal(distances, np.inf)
    rows = distances.argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, rows, 1), rows
