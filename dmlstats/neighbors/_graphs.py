"""The neighbor graphs of one table, as functions."""

from typing import Any

from dmlstats._validation import check_option
from dmlstats.neighbors._estimators import NearestNeighbors


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the sparse graph of each row's nearest rows. For Dask input it is lazy.

    Parameters
    ----------
    X : array, DataFrame or Dask collection of shape (n_samples, n_features)
    n_neighbors, metric, p, metric_params, n_jobs
        As for `NearestNeighbors`.
    mode : {"connectivity", "distance"}, default="connectivity"
    include_self : bool or "auto", default=False
        Whether a row is its own neighbor. "auto" means True for "connectivity".

    Examples
    --------
    >>> from dmlstats.neighbors import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [5]], 1, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """
    queries = _select_queries(X, include_self, mode)
    model = NearestNeighbors(
        n_neighbors=n_neighbors, metric=metric, p=p, metric_params=metric_params, n_jobs=n_jobs
    )
    return model.fit(X).kneighbors_graph(queries, mode=mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the sparse graph of the rows within `radius` of each row. For Dask input it is lazy.

    The other parameters are those of `kneighbors_graph`.

    Examples
    --------
    >>> from dmlstats.neighbors import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [5]], 2).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    queries = _select_queries(X, include_self, mode)
    model = NearestNeighbors(
        radius=radius, metric=metric, p=p, metric_params=metric_params, n_jobs=n_jobs
    )
    return model.fit(X).radius_neighbors_graph(queries, mode=mode)


def _select_queries(X: Any, include_self: bool | str, mode: str) -> Any:
    check_option(include_self, "include_self", (True, False, "auto"))
    return X if (mode == "connectivity" if include_self == "auto" else include_self) else None
