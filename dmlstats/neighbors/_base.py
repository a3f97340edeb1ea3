"""The fit, search and serialization that the neighbors models share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import limit_threads
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.inputs.table_types import is_dask, is_dask_frame
from dmlstats._engine.operations.cross_join import replace_features
from dmlstats._engine.operations.query_results import check_stable_order, convert_query_result
from dmlstats._engine.operations.row_outputs import (
    Output,
    SparseOutput,
    compute_output,
    compute_unconverted_output,
)
from dmlstats._estimator.base import Estimator, create_training_dataset
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._solvers.neighbors.local_index import LocalIndex, Postprocess
from dmlstats._solvers.neighbors.metric_parameters import resolve_metric, warn_if_power_repeats
from dmlstats._solvers.neighbors.training_rows import TrainingRows, gather_training_rows
from dmlstats._solvers.neighbors.voting import NeighborVoter
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import NeighborLists, download_columns
from dmlstats._validation import (
    check_integer,
    check_option,
    check_options,
    check_positive_integers,
)
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.metrics import accuracy_score, r2_score
from dmlstats.neighbors._distributed_index import (
    DistributedIndex,
    search_broadcast_index,
    should_broadcast,
)


@dataclass(frozen=True)
class _PrecomputedIndex:
    """Replaces the index where a block's features are already a `NeighborLists.to_table`."""

    metric: DistanceMetric

    @staticmethod
    def write(k: int, postprocess: Postprocess, block: Block, out: Array) -> None:
        table = np.ascontiguousarray(download_columns(block.X, block.device))
        records = table.reshape(len(table), k, table.shape[1] // k)
        out[...] = block.device.to_device(postprocess(NeighborLists(k, records)))


class NeighborsModel(Estimator):
    _stored_fields = declare_fields("n_samples_fit_", "effective_metric_", index="_index")
    _accepts_sparse = True
    n_neighbors: int
    radius: Any
    metric: Any
    p: float | None
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    n_samples_fit_: int
    effective_metric_: Any
    _index: LocalIndex | DistributedIndex | _PrecomputedIndex

    @with_resource_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Check the rows, and copy them or keep their Dask collection.

        If that fails, the model stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
            The search works on a dense copy of sparse rows. X may also be a fitted neighbors
            model, or scikit-learn's `KDTree` or `BallTree`, which stand for their rows.
        y : array, Series, DataFrame, Dask collection, column name or list of column names
            The target, paired with X by position. A column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            How many times each row counts in a prediction. Rows of weight zero are left out, and
            get no index.
        """
        self._check_parameters()
        if isinstance(X, NeighborsModel):
            check_is_fitted(X)
            X = X.__getstate__()["fields"]["index"]["points"]
        elif isinstance(X, KDTree | BallTree):
            X = np.asarray(X.data)
        data = create_training_dataset([self], X, y, sample_weight)
        if is_dask(data.tables[0]):
            has_labels, metric = (
                self._target_type == "labels",
                resolve_metric(self, data.rows.sparse),
            )
            self._commit_fit(data, DistributedIndex.from_dataset(data, has_labels, metric))
        else:
            self._commit_fit(data, data.run(self._build_fit_algorithm(data)))
        return self

    @with_resource_parameters
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest rows: by distance, and among ties by row index.

        Parameters
        ----------
        X : array, DataFrame or Dask collection of shape (n_queries, n_features), optional
            The default is the fitted rows, each of which is then not its own neighbor.
        n_neighbors : int, optional
            The default is the model's.
        return_distance : bool, default=True

        Returns
        -------
        distances : float64 array of shape (n_queries, n_neighbors)
            Only with `return_distance`.
        indices : int64 array of shape (n_queries, n_neighbors)
            Positions among all the fitted rows. For Dask queries both results are lazy, with their
            partitions and index; compute them together, and they share one search.
        """
        model, data = self._prepare_search(X, n_neighbors, returns_indices=True)
        k = model.n_neighbors
        if not return_distance:
            return compute_output(
                data, model._build_output(attrgetter("row_indices"), k, np.int64), lambda: range(k)
            )
        check_stable_order(data.tables.query)
        combined = compute_unconverted_output(
            data, model._build_neighbors_output(), lambda: [*range(k), *range(-k, 0)]
        )
        if not is_dask_frame(combined):
            return combined[:, :k].copy(), combined[:, k:].astype(np.int64)
        indices = combined[list(range(-k, 0))].astype(np.int64)
        results = combined[list(range(k))], indices.rename(columns={j - k: j for j in range(k)})
        return tuple(convert_query_result(result, data.tables.query) for result in results)

    @with_resource_parameters
    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return `kneighbors` as a sparse matrix of shape (n_queries, n_samples_fit_).

        Parameters
        ----------
        X, n_neighbors
            As for `kneighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its distance. A distance of 0 is stored too.

        Returns
        -------
        scipy.sparse.csr_matrix, or for Dask queries a lazy Dask array of them
            Each row's edges are stored nearest first.
        """
        check_option(mode, "mode", ("connectivity", "distance"))
        model, data = self._prepare_search(X, n_neighbors, returns_indices=True)
        if (row_count := self.n_samples_fit_) >= 2**31:
            raise ValueError(
                f"A graph needs n_samples_fit_ < 2**31, got {row_count:,}. Use kneighbors."
            )
        edges = partial(
            _create_edges, model._build_neighbors_output(), mode == "distance", row_count
        )
        return compute_output(
            data, SparseOutput(edges, row_count, np.dtype(np.float64), csr_matrix), list
        )

    @property
    def effective_metric_params_(self) -> dict[str, Any]:
        """The keyword arguments of `effective_metric_`."""
        check_is_fitted(self)
        return dict(self._index.metric.params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if (index := state["fields"].get("index")) is not None:
            is_distributed = isinstance(index, DistributedIndex)
            rows = index.gather_rows() if is_distributed else (index.host_points, index.payload)
            state["fields"]["index"] = {"points": rows[0], "targets": rows[1]}
            state["fields"]["index"] |= {
                "metric_params": index.metric.params,
                "takes_sparse_rows": index.metric.takes_sparse_rows,
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (rows := vars(self).get("_index")) is not None:
            metric = DistanceMetric(
                self.effective_metric_,
                rows.get("metric_params", {}),
                rows.get("takes_sparse_rows", False),
            )
            self._index = LocalIndex(rows["points"], rows["targets"], metric)

    def _check_parameters(self) -> None:
        check_positive_integers(self, "n_neighbors", "leaf_size")
        check_options(self, algorithm=("auto", "ball_tree", "kd_tree", "brute"))
        resolve_metric(self)

    def _build_fit_algorithm(self, data: Dataset) -> Callable[[LazyRows], Algorithm[Any]]:
        has_labels = self._target_type == "labels"
        return partial(gather_training_rows, resolve_metric(self), has_labels, data.local_device)

    def _set_fitted_attributes(
        self, data: Dataset, result: TrainingRows | DistributedIndex
    ) -> None:
        metric = resolve_metric(self, data.rows.sparse)
        index = LocalIndex(*result[:2], metric) if isinstance(result, TrainingRows) else result
        if metric.name == "precomputed" and index.n_rows != self.n_features_in_:
            raise ValueError(
                "With metric='precomputed', X must be square and have no row of weight 0, but it "
                f"has {index.n_rows} rows of positive weight and {self.n_features_in_} columns."
            )
        warn_if_power_repeats(self)
        self._index, self.n_samples_fit_, self.effective_metric_ = index, index.n_rows, metric.name
        self._set_target_attributes(data, result.classes)

    def _set_target_attributes(self, data: Dataset, classes: list[pd.Index]) -> None:
        """Set the fitted attributes that describe y."""

    def _prepare_search(
        self, X: Any, k: int | None = None, returns_indices: bool = False
    ) -> tuple[Self, Dataset]:
        """Return a copy of the model with `n_neighbors=k`, and the dataset that it predicts from.

        If the search needs a cross join or excludes each row itself, the dataset's features are its
        results. Otherwise they are the queries, which the copy searches for block by block.
        """
        self._get_feature_schema()
        self._check_parameters()
        k = check_integer(self.n_neighbors if k is None else k, "n_neighbors")
        model: Self = object.__new__(type(self))  # `copy` would gather the rows.
        model.__dict__.update(vars(self), n_neighbors=k)
        data, index = None if X is None else self._create_dataset(X), self._index
        model._check_row_count(X is None)
        if isinstance(index, DistributedIndex):
            if returns_indices or data is None:
                index.check_row_order()
            table = index.search(k, data)
        elif data is None:
            assert isinstance(index, LocalIndex)
            neighbors = index.find_nearest(k + 1, index.points, device_of(index.points))
            table = neighbors.exclude_self(0).to_table()
        elif isinstance(index, LocalIndex) and should_broadcast(index, data):
            table = search_broadcast_index(index, k, data)
        else:
            return model, data
        model._index = _PrecomputedIndex(index.metric)
        data = Dataset.from_arguments(table) if data is None else replace_features(data, table)
        return model, data

    def _check_row_count(self, excludes_self: bool = False) -> None:
        if self.n_neighbors + excludes_self > self.n_samples_fit_:
            relation, reason = (
                ("<", ", and a row is not its own neighbor") if excludes_self else ("<=", "")
            )
            raise ValueError(
                f"Expected n_neighbors {relation} n_samples_fit, but n_neighbors = "
                f"{self.n_neighbors} and n_samples_fit = {self.n_samples_fit_}{reason}. Reduce "
                "n_neighbors, or fit more rows."
            )

    def _get_local_index(self) -> LocalIndex | _PrecomputedIndex:
        """Return an index that can search for one block, as a step of a pipeline requires."""
        self._check_row_count()
        if isinstance(self._index, DistributedIndex):
            return LocalIndex(*self._index.gather_rows(), self._index.metric)
        return self._index

    def _build_output(
        self, postprocess: Postprocess, n_columns: int, dtype: Any = np.float64
    ) -> Output:
        write = self._build_writer(self._get_local_index(), postprocess)
        return Output(write, n_columns, np.dtype(dtype))

    def _build_writer(
        self, index: LocalIndex | _PrecomputedIndex, postprocess: Postprocess
    ) -> Callable[[Block, Array], None]:
        write = partial(
            index.write,
            self.n_neighbors,
            partial(_check_and_postprocess, index.metric, postprocess),
        )
        return write if self.n_jobs is None else partial(_write_with_limit, self.n_jobs, write)

    def _build_neighbors_output(self) -> Output:
        return self._build_output(
            partial(_hstack_distances_and_indices, self._index.metric), 2 * self.n_neighbors
        )


class VotingModel(NeighborsModel):
    """A model that predicts from the neighbors' targets."""

    radius = None  # As in scikit-learn, where all neighbors models have the attribute.
    predict: Callable[[Any], Any]

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[np.ndarray], np.ndarray] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: str | Callable[..., float] = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    @with_resource_parameters
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return a classifier's accuracy or a regressor's R². The arguments are those of `fit`.

        With None for X, each fitted row is predicted from the others.
        """
        if X is None:
            metric = accuracy_score if self._target_type == "labels" else r2_score
            return metric(y, self.predict(None), sample_weight=sample_weight)
        data = self._create_dataset_with_target(X, y, sample_weight)
        self._check_score_target(data)
        model, data = self._prepare_search(data)
        return data.run(model._build_score_algorithm(data))

    def _check_score_target(self, data: Dataset) -> None:
        """Raise unless y has the columns of the fit."""

    def _check_parameters(self) -> None:
        super()._check_parameters()
        is_named = isinstance(self.weights, str) and self.weights in ("uniform", "distance")
        self._require_parameter(
            "weights",
            is_named or self.weights is None or callable(self.weights),
            "'uniform', 'distance' or a function of the distances",
        )

    @property
    def _voter(self) -> NeighborVoter:
        return NeighborVoter(self.weights, self._index.metric)


def check_target_columns(target: Selection, fitted_names: list[Any]) -> None:
    """Raise if the y of a score has another column count than in the fit, or another order."""
    names = list(target.origin.names or ())
    is_reordered = names != fitted_names and set(names) == set(fitted_names)
    if target.n_columns != len(fitted_names) or is_reordered:
        raise ValueError(
            f"y must have the fit's {len(fitted_names)} columns in order: {fitted_names}."
        )


def _check_and_postprocess(
    metric: DistanceMetric, postprocess: Postprocess, neighbors: NeighborLists
) -> Array:
    metric.check_complete(neighbors.keys)
    return postprocess(neighbors)


def _write_with_limit(
    n_jobs: int, write: Callable[[Block, Array], None], block: Block, out: Array
) -> None:
    with limit_threads(n_jobs):  # A block's thread does not inherit the caller's limit.
        write(block, out)


def _hstack_distances_and_indices(metric: DistanceMetric, neighbors: NeighborLists) -> Array:
    return np.hstack([metric.convert_keys(neighbors.keys), neighbors.row_indices])


def _create_edges(
    combined: Output, has_distances: bool, row_count: int, block: Block
) -> SparsePanel:
    distances, row_indices = np.hsplit(combined.compute_block(block), 2)
    values = distances.ravel() if has_distances else np.ones(distances.size)
    # scikit-learn's estimators expect the nearest first. No kernel reads this unsorted panel.
    starts = np.arange(0, values.size + 1, row_indices.shape[1], dtype=np.int64)
    return SparsePanel(values, row_indices.astype(np.int32).ravel(), starts, row_count)
