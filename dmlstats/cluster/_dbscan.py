import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import Tags

from dmlstats._dask_internals import has_disk_shuffle, will_shuffle_through_disk
from dmlstats._engine.core.progress import show_progress_bar
from dmlstats._engine.core.resources import check_memory_limit, get_default_client
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.table_types import (
    convert_foreign_table,
    is_dask,
    is_dask_frame,
    is_lazy,
)
from dmlstats._engine.operations.query_results import check_stable_order, convert_query_result
from dmlstats._estimator.base import AlgorithmFactory, Estimator, create_training_dataset
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.dbscan.distributed import RegionClustering, count_regions
from dmlstats._solvers.dbscan.local import cluster_in_process, estimate_row_bytes
from dmlstats._solvers.dbscan.neighborhood import Neighborhood
from dmlstats._solvers.dbscan.precomputed import cluster_precomputed
from dmlstats._solvers.dbscan.regions import (
    count_and_sample_rows,
    restore_row_order,
    shuffle_into_regions,
)
from dmlstats._solvers.neighbors.metric_parameters import resolve_metric, warn_if_power_repeats
from dmlstats._validation import check_options, check_positive_integers, is_in_range
from dmlstats.cluster._dbscan_lookup import has_variable_row_order
from dmlstats.cluster._dbscan_results import Results, create_lazy_results, create_results
from dmlstats.devices import device_of

# A frame's labels come from one array of codes, which is merged from parts of the same size.
_FRAME_LABEL_BYTES = 8
# If the row order can vary, the codes are also sorted by 64-bit hashes.
_HASHED_LABEL_BYTES = 48
_MAX_DECIMAL_EXPONENT = 300


class DBSCAN(ClusterMixin, Estimator):
    """Clusters of any shape in dense regions, and noise between them.

    A core row has neighbors of total weight `min_samples` within `eps`, including itself. Core rows
    that are neighbors share a cluster, and another row joins the lowest-numbered cluster among its
    core neighbors. The result is exact, and does not depend on partitions or threads. No lists of
    neighbors are stored, so memory is linear in the rows for any `eps`.

    Parameters
    ----------
    eps : float, default=0.5
        The largest distance between neighbors.
    min_samples : int, default=5
    metric : str or callable, default="euclidean"
        Any metric of `NearestNeighbors`. A function must be symmetric. With "precomputed", X is a
        square matrix of distances, and an entry that a sparse one lacks is not a neighbor.
    metric_params : dict, optional
        Keyword arguments of the metric.
    p : float, optional
        The power of the "minkowski" metric. The default is 2.
    n_jobs : int, optional
        The most threads to use in this process.
    algorithm, leaf_size
        They do not change the method.

    Attributes
    ----------
    labels_ : array of shape (n_samples,)
        Each row's cluster, or -1 for noise. Clusters are numbered by their first core rows. For
        Dask input this and the next two are lazy, and a pickle computes them.
    core_sample_indices_ : array of shape (n_core_samples,)
        The positions of the core rows, in ascending order.
    components_ : array of shape (n_core_samples, n_features)
        A copy of the core rows, which is sparse if X is.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.cluster import DBSCAN
    >>> model = DBSCAN(eps=1, min_samples=3).fit([[0], [1], [2], [5], [8], [8], [9]])
    >>> model.labels_
    array([ 0,  0,  0, -1,  1,  1,  1])
    >>> model.core_sample_indices_
    array([1, 4, 5, 6])
    """

    _stored_fields = declare_fields("labels_", "core_sample_indices_", "components_")
    _transient_attributes = ("_lazy_results",)
    _accepts_sparse = True
    _needs_tables = True  # A fit on a cluster moves rows between workers, which no pass does.

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs

    @with_resource_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters. If that fails, the model is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
            The search works on a dense copy of sparse features.
        y : optional
            Not used, except that a column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            How much each row counts toward `min_samples`. A row of weight 0 gets a label too.
        """
        self._check_parameters()
        data = create_training_dataset([self], X, y, sample_weight)
        if is_dask(data.tables[0]):
            check_stable_order(data.tables.query)
            _check_row_order(data.tables[0])
            with show_progress_bar(), data.tables.fix_row_order() as tables:
                results = self._cluster_partitions(replace(data, tables=tables), X)
        else:
            results = create_results(data, data.run(self._build_fit_algorithm(data)))
        self._commit_fit(data, results)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to X, and return `labels_`, on the GPU if X is there."""
        labels = self.fit(X := convert_foreign_table(X, "X"), y, sample_weight).labels_
        if is_lazy(labels):
            return labels
        with (device := device_of(X)).make_current():
            return device.to_device(labels)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if (results := vars(self).get("_lazy_results")) is not None:
            core_bytes = results.core_indices.nbytes + results.core_rows.nbytes
            check_memory_limit(
                2 * (8 * results.row_count + core_bytes),  # The partitions and their concatenation.
                f"A pickle of the labels and core rows of {results.row_count:,} rows",
                "Write labels_ to files instead.",
            )
            labels, *others = (collection.compute() for collection in results[:3])
            labels = device_of(labels).to_host(labels)
            state["fields"] |= dict(zip(self._stored_fields, [labels, *others], strict=True))
        return state

    def _check_parameters(self) -> None:
        is_valid = is_in_range(self.eps, max_ndim=0) and self.eps > 0
        self._require_parameter("eps", is_valid, "a finite number above 0")
        check_positive_integers(self, "min_samples", "leaf_size")
        check_options(self, algorithm=("auto", "ball_tree", "kd_tree", "brute"))
        resolve_metric(self, default_power=2)

    def _create_neighborhood(self, data: Dataset) -> Neighborhood:
        metric = resolve_metric(self, data.rows.sparse, default_power=2)
        if metric.name == "haversine" and data.rows.n_features != 2:
            raise ValueError(
                "metric='haversine' needs 2 columns, the latitude and the longitude in radians, "
                f"but X has {data.rows.n_features}."
            )
        if metric.power not in (None, 1, 2, math.inf) and (
            abs(metric.power * math.log10(self.eps)) > _MAX_DECIMAL_EXPONENT
        ):
            raise ValueError(
                f"eps ** p is outside the range of float64 for eps={self.eps:g} and "
                f"p={metric.power:g}. Scale X so that eps is near 1, or use metric='chebyshev'."
            )
        return Neighborhood(metric, float(self.eps), int(self.min_samples))

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[np.ndarray]:
        """Return the fit in one process."""
        neighborhood = self._create_neighborhood(data)
        if self.metric == "precomputed":
            return partial(cluster_precomputed, neighborhood)
        _check_gather_size(data.rows.n_rows or 0, data.rows.n_features)
        return partial(cluster_in_process, neighborhood)

    def _cluster_partitions(self, data: Dataset, X: Any) -> Results:
        neighborhood, column_count = self._create_neighborhood(data), data.rows.n_features
        if self.metric == "precomputed":
            lengths = data.tables.get_partition_lengths(data.table_reader.selections)
        else:
            if (client := get_default_client()) is None:
                _check_gather_size(data.rows.n_rows or 0, column_count)
            lengths, sample = data.run(partial(count_and_sample_rows, neighborhood))
            if is_dask_frame(data.tables[0]):
                _check_label_size(X, sum(lengths))
            if client and (count := count_regions(client, sum(lengths), column_count)) > 1:
                regions, groups = shuffle_into_regions(data, neighborhood, lengths, sample, count)
                clustering = RegionClustering(client, neighborhood, regions.persist(client))
                codes = restore_row_order(clustering.compute_codes(), groups).persist(client)
                return create_lazy_results(data, X, codes, groups, lengths)
            _check_gather_size(sum(lengths), column_count)
        codes = LazyPartitions.from_values([data.run(self._build_fit_algorithm(data))], "codes")
        return create_lazy_results(data, X, codes, [sum(lengths)], lengths)

    def _set_fitted_attributes(self, data: Dataset, results: Results) -> None:
        warn_if_power_repeats(self)
        self.labels_, self.core_sample_indices_, self.components_ = results[:3]
        if results.lazy_labels is not None:
            self._lazy_results = results
            self.labels_ = convert_query_result(results.lazy_labels, data.tables.query)


def _check_gather_size(row_count: int, column_count: int) -> None:
    check_memory_limit(
        row_count * estimate_row_bytes(column_count),
        f"DBSCAN on {row_count:,} rows of {column_count:,} columns in one process",
        "Pass a Dask collection and start a cluster, whose workers divide the rows.",
    )


def _check_label_size(X: Any, row_count: int) -> None:
    check_memory_limit(
        row_count * (_HASHED_LABEL_BYTES if has_variable_row_order(X) else _FRAME_LABEL_BYTES),
        f"Labeling a DataFrame of {row_count:,} rows",
        "Pass a Dask array, whose labels stay divided among the workers.",
    )


def _check_row_order(X: Any) -> None:
    if has_disk_shuffle(X) or will_shuffle_through_disk(X):
        raise ValueError(
            "Labels could not be paired with the rows of X: they come from a merge, set_index or "
            "shuffle through disk, whose row order differs between reads. Persist X first."
        )
