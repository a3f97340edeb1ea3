"""The Digits set's graph of neighbors, as input for embeddings."""

import numpy as np
from scipy.sparse import coo_matrix
from sklearn.utils import Bunch

from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._solvers.neighbors.local_index import LocalIndex
from dmlstats._validation import check_integer
from dmlstats.datasets._loaders import load_digits
from dmlstats.devices import cpu_device

# As in t-SNE, a small initial embedding lets the first iterations move the rows freely.
_EMBEDDING_STD = 1e-4


def load_digits_graph(n_neighbors: int = 5, *, random_state: int = 0) -> Bunch:
    """Compute the exact nearest neighbors among the 1,797 handwritten digits.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbors for each image, itself included.
    random_state : int
        The seed of `embedding`.

    Returns
    -------
    sklearn.utils.Bunch
        `squared_distances` and `indices`, of shape (1797, n_neighbors), nearest first with ties
        in row order; each row starts with itself. `graph`, a symmetric COO matrix sorted by row
        and column, with the squared distance of two different rows where either is a neighbor of
        the other. `embedding`, of shape (1797, 2), normal draws with a standard deviation of 1e-4.
        `data` and `target`, as `load_digits` gives them.

    Examples
    --------
    >>> from dmlstats.datasets import load_digits_graph
    >>> digits = load_digits_graph(n_neighbors=3)
    >>> digits.indices[0], digits.squared_distances[0]
    (array([   0,  877, 1365]), array([  0., 120., 164.]))
    """
    data, target = load_digits(return_X_y=True)
    n_rows, k = len(data), check_integer(n_neighbors, "n_neighbors", max_value=len(data))
    rng = np.random.default_rng(check_integer(random_state, "random_state", min_value=0))
    index = LocalIndex(data, np.empty((n_rows, 0)), DistanceMetric("euclidean"))
    neighbors = index.find_nearest(k, data, cpu_device())
    squared_distances, indices = neighbors.keys.copy(), neighbors.row_indices.astype(np.int64)
    # No two images are the same, so the first neighbor is the row itself and no edge is 0.
    edges = np.arange(n_rows).repeat(k - 1), indices[:, 1:].ravel()
    directed = coo_matrix((squared_distances[:, 1:].ravel(), edges), (n_rows, n_rows)).tocsr()
    return Bunch(
        squared_distances=squared_distances,
        indices=indices,
        graph=directed.maximum(directed.T).sorted_indices().tocoo(),
        embedding=rng.normal(0, _EMBEDDING_STD, (n_rows, 2)),
        data=data,
        target=target,
    )
