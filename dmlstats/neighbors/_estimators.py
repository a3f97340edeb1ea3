"""`KNeighborsRegressor` and `NearestNeighbors`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
from sklearn.base import MultiOutputMixin

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.regressor import Regressor
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats.neighbors._base import VotingModel, check_target_columns
from dmlstats.neighbors._radius import RadiusModel, check_radius


class KNeighborsRegressor(MultiOutputMixin, VotingModel, Regressor):
    """The mean target of the exact nearest neighbors.

    A fit copies rows that are in memory, and keeps a Dask collection as it is. Pickling gathers it.

    Parameters
    ----------
    n_neighbors, weights, algorithm, leaf_size, p, metric, metric_params, n_jobs
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_samples_fit_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from dmlstats.neighbors import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2, weights="distance").fit([[0], [4], [9]], [0, 8, 1])
    >>> model.predict([[1], [4]])
    array([2., 8.])
    """

    _stored_fields = declare_fields(has_flat_target="_has_flat_target")

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict the targets. Dask input gives a lazy result, with its partitions and index.

        With None, each fitted row is predicted from the others.
        """
        model, data = self._prepare_search(X)
        return compute_output(data, model._build_predict_output(data), lambda: self._target_names)

    def _set_target_attributes(self, data: Dataset, classes: list[pd.Index]) -> None:
        self._has_flat_target = data.has_flat_target

    def _build_predict_output(self, data: Dataset) -> Output:
        output = self._build_output(self._voter.average_targets, len(self._target_names))
        return replace(output, flat=self._has_flat_target)

    def _check_score_target(self, data: Dataset) -> None:
        assert data.reader.y is not None
        check_target_columns(data.reader.y, self._target_names)


class NearestNeighbors(RadiusModel):
    """The exact nearest neighbors of queries, where both they and the rows may be distributed.

    A fit copies rows that are in memory, and keeps a Dask collection as it is. Pickling gathers it.

    Parameters
    ----------
    n_neighbors : int, default=5
    radius : float, default=1.0
        The default of `radius_neighbors`.
    algorithm, leaf_size
        They do not change the method.
    metric : str or callable, default="minkowski"
        Any metric of scikit-learn's `pairwise_distances`, or "precomputed". The Euclidean and
        the cosine distance run on GPUs too, and the others on the CPU.
    p : float, default=2
        The power of the Minkowski distance: 1 is the Manhattan distance, and `numpy.inf` the
        Chebyshev distance.
    metric_params : dict, optional
        The metric's keyword arguments.
    n_jobs : int, optional
        The maximum number of threads of a search. The default is all of them.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric's simplest name, such as "euclidean".
    effective_metric_params_ : dict
    n_samples_fit_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.neighbors import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]]).kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str | Callable[..., float] = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None:
            check_radius(self.radius, "The 'radius' parameter of NearestNeighbors")
