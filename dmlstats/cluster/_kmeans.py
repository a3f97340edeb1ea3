from functools import cached_property, partial, reduce
from numbers import Integral
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import convert_foreign_table, is_lazy
from dmlstats._engine.operations.query_results import check_stable_order, has_stable_order
from dmlstats._engine.operations.row_outputs import Output, Transforms, compute_output
from dmlstats._estimator.base import AlgorithmFactory, create_training_dataset, restore_precision
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer
from dmlstats._solvers.direct.integer_origin import subtract_origin
from dmlstats._solvers.kmeans.driver import KMeansProblem, find_origin
from dmlstats._solvers.kmeans.initialization import check_initial_centers
from dmlstats._solvers.kmeans.lloyd import Clustering, check_row_count, prepare_centers
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.centroid_sums import assign_rows, write_distances
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
    check_positive_integers,
    check_seed,
    is_integer,
    make_parameter_error,
)
from dmlstats._warnings import warn
from dmlstats.devices import cpu_device, device_of
from dmlstats.devices.arrays import is_on_gpu
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.kmeans import Centers

_INIT_METHODS = "k-means||", "k-means++", "random"
_RANDOM_START_COUNT = 10
# The number of arrays of the centers' size that a pass holds, approximately.
_COPIES_OF_CENTERS = 16


class KMeans(ClassNamePrefixFeaturesOutMixin, ClusterMixin, Transformer):
    """K-means clustering, with one pass over the data for each iteration.

    X may be dense or sparse. Lazy input is read once if it fits in memory.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "k-means||", "random"}, callable or array of shape (n_clusters, n_features)
        The initial centers. "k-means++", the default, spreads them over the rows by k-means||,
        usually in two passes. "random" draws distinct rows by weight. A function is called as
        `init(rows, n_clusters, random_state=...)`, with a shuffled sample of about 4M values.
    n_init : "auto" or int, default="auto"
        The number of starts, of which the lowest inertia is used. They share their passes. "auto"
        is 10 for "random" or a function, and otherwise 1. An array makes one start.
    max_iter : int, default=300
    tol : float, default=1e-4
        Stop when the centers' squared moves add up to at most this times the columns' mean
        variance. The fit also stops when no row changes its cluster.
    random_state : int, RandomState or None, default=None
        The same seed and partitions give the same centers in the same order, on any workers.
    verbose : int, default=0
        Whether a long fit shows its progress bar, also outside a terminal.
    copy_x, algorithm
        They do not change the method.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : array of shape (n_samples,)
        Each row's cluster. For Dask input it is lazy, and left out of a pickle.
    inertia_ : float
        The weighted sum of the rows' squared distances to their centers.
    n_iter_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.cluster import KMeans
    >>> model = KMeans(2, init=[[0], [2]]).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_.ravel(), model.inertia_
    (array([ 1., 11.]), 4.0)
    >>> model.predict([[3], [9]])
    array([0, 1], dtype=int32)
    """

    _stored_fields = declare_fields(
        "cluster_centers_",
        "labels_",
        "inertia_",
        "n_iter_",
        centers="_centers",
        center_remainders="_center_remainders",
    )
    _accepts_sparse = True
    _transient_attributes = ("_gpu_labels",)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm

    @with_resource_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters. If that fails, the model is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
        y : optional
            Not used, except that a column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            The frequency weight of each row.
        """
        self._check_parameters()
        data = create_training_dataset([self], X, y, sample_weight)
        table, problem = data.tables[0], self._build_fit_algorithm(data)
        # The last pass gives the labels, unless each start would hold or each pass transfer them.
        with_labels = problem.n_init == 1 and data.local_device is not None
        clustering = data.run(partial(problem, with_labels=with_labels))
        self._commit_fit(data, clustering)
        if with_labels:
            with device_of(table).make_current():
                labels = np.concatenate(clustering.labels)
        elif has_stable_order(table):
            labels = self.predict(table)
        else:
            return self
        if is_lazy(labels) or not is_on_gpu(labels):
            self.labels_ = labels
        else:
            self._gpu_labels = labels
        return self

    @cached_property
    def labels_(self) -> Any:
        """Each row's cluster. After a fit on a GPU, the first access copies them to the host."""
        if (labels := vars(self).get("_gpu_labels")) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'labels_'")
        host_labels = device_of(labels).to_host(labels)
        self.__dict__.pop("_gpu_labels", None)
        return host_labels

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to X, and return `labels_`, on the GPU if X is there."""
        check_stable_order(X := convert_foreign_table(X, "X"))
        self.fit(X, y, sample_weight)
        if (labels := vars(self).get("_gpu_labels")) is None:
            return self.labels_
        with device_of(labels).make_current():
            return labels.copy()

    def predict(self, X: Any) -> Any:
        """Return each row's nearest center. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_predict_output(data), lambda: ["cluster"])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the inertia of X: higher is better."""
        data = self._create_dataset_with_target(X, y, sample_weight)
        return data.run(self._build_score_algorithm(data))

    def _check_parameters(self) -> None:
        check_positive_integers(self, "n_clusters", "max_iter")
        check_nonnegative(self, "tol")
        self._require_parameter(
            "n_init",
            is_integer(self.n_init) or (isinstance(self.n_init, str) and self.n_init == "auto"),
            "'auto' or an integer of at least 1",
        )
        self._require_parameter(
            "init",
            not isinstance(self.init, str) or self.init in _INIT_METHODS,
            "'k-means++', 'k-means||', 'random', a function or an array of centers",
        )
        check_seed(self)
        check_flags(self, "copy_x")
        check_options(self, algorithm=("lloyd", "elkan"))

    def _build_fit_algorithm(self, data: Dataset) -> KMeansProblem:
        n_clusters, n_features = int(self.n_clusters), data.rows.n_features
        check_row_count(data.rows.n_rows, n_clusters)
        init = self.init
        if callable(init) or isinstance(init, str):
            default_n_init = _RANDOM_START_COUNT if callable(init) or init == "random" else 1
            n_init = default_n_init if isinstance(self.n_init, str) else int(self.n_init)
        else:
            init, n_init = self._check_initial_centers(data), 1
        check_memory_limit(
            _COPIES_OF_CENTERS * 8 * n_init * n_clusters * n_features,
            f"Too many centers: n_clusters × n_init = {n_init * n_clusters:,}, of "
            f"{n_features:,} columns,",
            "Reduce n_clusters, n_init or the number of features.",
        )
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        device = data.local_device or cpu_device()
        return KMeansProblem(
            n_clusters, init, n_init, int(self.max_iter), float(self.tol), int(seed), device
        )

    def _check_initial_centers(self, data: Dataset) -> Any:
        init, names = self.init, data.reader.X.labels
        if names and set(names) <= set(getattr(init, "columns", ())):
            init = init[list(names)]
        try:
            dense = init.toarray() if sp.issparse(init) else device_of(init).to_host(init)
            points = np.array(dense, np.float64)
        except (TypeError, ValueError) as error:
            raise make_parameter_error(self, "init", "a name or an array of numbers") from error
        check_initial_centers(points, self.n_clusters, data.rows.n_features)
        if self.n_init not in ("auto", 1):
            message = f"init is an array of centers, so there is 1 start, not n_init={self.n_init}."
            warn(message, RuntimeWarning)
        return points

    def _set_fitted_attributes(self, data: Dataset, clustering: Clustering) -> None:
        self._centers, self._center_remainders = clustering.centers, clustering.remainders
        self.cluster_centers_ = clustering.centers.astype(data.reader.dtype)
        self.inertia_, self.n_iter_ = clustering.inertia, clustering.n_iter
        if clustering.nonempty_count < len(clustering.centers):
            warn(
                f"Number of distinct clusters ({clustering.nonempty_count}) found smaller than "
                f"n_clusters ({len(clustering.centers)}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
            )

    def _prepare_centers(self, data: Dataset) -> tuple[Transforms, Centers]:
        """Return the transforms that rows need, and the centers for their results."""
        points, remainders = np.asarray(self.cluster_centers_), self._center_remainders
        if points.shape == self._centers.shape:
            points = restore_precision(points, self._centers)
        if not (origin := find_origin(points, data.rows)).any():
            return (), prepare_centers(points, data.rows)
        is_as_fitted = np.array_equal(points, self._centers)
        points = points - origin + (remainders if is_as_fitted else 0)
        return (partial(subtract_origin, origin),), prepare_centers(points, data.rows)

    def _build_predict_output(self, data: Dataset) -> Output:
        transforms, centers = self._prepare_centers(data)
        return Output(
            partial(_write_labels, centers), 1, np.dtype(np.int32), True
        ).prepend_transforms(transforms)

    def _build_transform_output(self, data: Dataset) -> Output:
        transforms, centers = self._prepare_centers(data)
        write = partial(write_distances, centers)
        return Output(write, self._n_features_out, data.reader.dtype).prepend_transforms(transforms)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        return partial(_compute_negative_inertia, *self._prepare_centers(data))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __getstate__(self) -> dict[str, Any]:
        getattr(self, "labels_", None)  # Moves them to the host, if they are on a GPU.
        state = super().__getstate__()
        if is_lazy(state["fields"].get("labels_")):
            del state["fields"]["labels_"]
        return state


def _write_labels(centers: Centers, block: Block, out: Array) -> None:
    if out[:, 0].flags.c_contiguous:
        assign_rows(block, centers, out[:, 0])
    else:
        assign_rows(block, centers, labels := block.device.allocate(len(out), np.int32))
        out[:, 0] = labels


def _compute_inertia(centers: Centers, block: Block) -> ArraySum:
    return ArraySum(assign_rows(block, centers))


def _compute_negative_inertia(
    transforms: Transforms, centers: Centers, rows: LazyRows
) -> Algorithm[float]:
    rows, summarize = reduce(LazyRows.map, transforms, rows), partial(_compute_inertia, centers)
    return -float((yield from rows.reduce(summarize, element_count=centers.points.size)).values)
