"""The silhouette coefficient of each row, and its mean."""

__lazy_modules__ = [
    "dmlstats._solvers.neighbors.silhouette",
    "dmlstats._summaries.rows.labeled_rows",
    "dmlstats._summaries.rows.row_samples",
    "scipy.sparse",
]

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit, get_min_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._engine.graph.shared_function import SharedFunction
from dmlstats._engine.inputs.column_ops import allocate_empty_panel, move_to_host
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._solvers.neighbors.silhouette import ClusteredRows
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.labeled_rows import LabeledRows
from dmlstats._summaries.rows.row_samples import download_rows
from dmlstats._validation import check_integer, make_argument_error
from dmlstats.devices import cpu_device
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import deliver_result, run_eagerly
from dmlstats.metrics._cluster_arguments import (
    check_cluster_count,
    check_cluster_labels,
    create_cluster_dataset,
)

# The gathered rows are copied while they are merged, sorted and sent to workers.
_COPIES_OF_ROWS = 8
# A row's number, label and weight.
_ROW_OVERHEAD_BYTES = 24
# Up to this row count, a sample comes from a permutation of all rows, as scikit-learn's does.
_MAX_PERMUTED_ROWS = 2**22
_DIFFERENCE_METRICS = (
    "euclidean", "l2", "sqeuclidean", "seuclidean", "mahalanobis", "manhattan", "l1", "cityblock",
    "minkowski", "chebyshev",
)  # fmt: skip

type Metric = str | Callable[..., float]


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: Metric = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    **kwds: Any,
) -> float:
    """Return the mean of `silhouette_samples`, from -1 to 1. Higher is better.

    The time is quadratic in the number of rows, so pass `sample_size` for a large table.

    Parameters
    ----------
    X, labels, metric, sample_weight, **kwds
        As for `silhouette_samples`.
    sample_size : int, optional
        Score only this many rows, which are drawn uniformly. The table may then have any size.
    random_state : int, RandomState or None, default=None
        The sample depends only on this and on the number of rows.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> round(metrics.silhouette_score([[0], [2], [10], [12]], [0, 0, 1, 1]), 3)
    0.798
    """
    from sklearn.utils import check_random_state  # Slow to import.

    _check_metric(metric)
    data, rng = create_cluster_dataset(X, labels, sample_weight), check_random_state(random_state)
    if sample_size is not None:
        size = check_integer(sample_size, "sample_size")
        n_rows = data.rows.n_rows or data.reduce(RowCount.from_block).n_rows
        if n_rows <= _MAX_PERMUTED_ROWS or size >= n_rows:
            selection = rng.permutation(n_rows)[:size] if size < n_rows else None
        else:
            selection = np.random.default_rng(rng.randint(2**31)).choice(n_rows, size, False)
        if selection is not None:
            _, sample = _gather_rows(data, metric, np.sort(selection))
            data = create_cluster_dataset(sample.values, sample.labels, sample.weights)
    data, rows = _gather_rows(data, metric)
    total, weight = data.reduce(partial(_sum_silhouettes, _build_output(rows, metric, kwds))).values
    return float(total / weight)


def silhouette_samples(
    X: Any, labels: Any, *, metric: Metric = "euclidean", sample_weight: Any = None, **kwds: Any
) -> Any:
    """Return each row's silhouette coefficient, (b − a) / max(a, b), in float64.

    a is the row's mean distance to the other rows of its cluster, and b that to the rows of the
    nearest other cluster. The only row of a cluster gets 0. For Dask input the result is lazy,
    but the rows are gathered at once and must fit in one process. No distance matrix is stored.

    Parameters
    ----------
    X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
        With `metric="precomputed"`, the square matrix of distances.
    labels : array, Series, Dask collection or column name
        Each row's cluster. A column that it names is not a feature.
    metric : str or callable, default="euclidean"
        "precomputed", or a metric of scikit-learn's `pairwise_distances`.
    sample_weight : array, Series, Dask collection, column name or number, optional
        Frequency weights: how many times each row counts.
    **kwds
        The metric's arguments.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.silhouette_samples([[0], [2], [10]], ["a", "a", "b"])
    array([0.8 , 0.75, 0.  ])
    """
    _check_metric(metric)
    data, rows = _gather_rows(create_cluster_dataset(X, labels, sample_weight), metric)
    return compute_output(data, _build_output(rows, metric, kwds), lambda: ["silhouette"])


def _check_metric(metric: Any) -> None:
    if not (isinstance(metric, str) or callable(metric)):
        raise make_argument_error(metric, "metric", "the name of a metric or a function")


def _build_output(rows: LabeledRows, metric: Metric, params: dict[str, Any]) -> Output:
    """Return the output that compares a block with the gathered rows."""
    used = np.flatnonzero(rows.weights)
    codes, labels = pd.factorize(rows.labels[used])
    check_cluster_count(len(labels), rows.weights.sum())
    order, bounds = used[codes.argsort(kind="stable")], np.append(0, np.bincount(codes).cumsum())
    points, weights = order if metric == "precomputed" else rows.values[order], rows.weights[order]
    params = _complete_parameters(metric, params, points, weights)
    clusters = ClusteredRows(points, weights, labels, bounds, metric, params)
    clusters.check_metric()
    return Output(SharedFunction(clusters.write_silhouettes), 1, np.dtype(np.float64), flat=True)


def _complete_parameters(
    metric: Metric, params: dict[str, Any], points: Any, weights: np.ndarray
) -> dict[str, Any]:
    """Add the arguments that a metric would otherwise estimate from each chunk of rows."""
    params = {name: params[name] for name in params.keys() - {"n_jobs", "working_memory"}}
    name = "V" if metric == "seuclidean" else "VI" if metric == "mahalanobis" else None
    if name is None or name in params or sp.issparse(points):
        return params
    design = (points - np.average(points, 0, weights)) * np.sqrt(weights / (weights.sum() - 1))[
        :, None
    ]
    return params | {name: (design**2).sum(0) if name == "V" else np.linalg.inv(design.T @ design)}


def _gather_rows(
    data: Dataset, metric: Metric, selection: np.ndarray | None = None
) -> tuple[Dataset, LabeledRows]:
    """Return the data and its selected rows, both shifted if float64 would round large integers."""
    gather = partial(_run_gather, metric == "precomputed", selection, get_min_memory_limit())
    rows = data.run(gather)
    if metric in _DIFFERENCE_METRICS and not sp.issparse(rows.values):
        origin = find_integer_origin(rows.values.min(axis=0), rows.values.max(axis=0))
        if data.rows.dtype == np.float64 and origin.any():
            data = data.with_transform(partial(subtract_origin, origin), data.reader, sparse=False)
            rows = data.run(gather)
    return data, rows


def _run_gather(
    is_precomputed: bool, selection: np.ndarray | None, memory_limit: int, rows: LazyRows
) -> Algorithm[LabeledRows]:
    """Check all the rows and the size of the result, and then gather those of `selection`."""
    rows = rows.map(check_cluster_labels)
    n_rows, nbytes = (yield from rows.reduce(_check_and_measure_rows)).values
    if is_precomputed and n_rows != rows.n_features:
        raise ValueError(
            f"With metric='precomputed', X must be square, got ({n_rows:.0f}, {rows.n_features})."
        )
    fraction = 1 if selection is None else len(selection) / n_rows
    if is_precomputed:
        nbytes *= 0 if selection is None else fraction
    check_memory_limit(
        int(_COPIES_OF_ROWS * fraction * (nbytes + _ROW_OVERHEAD_BYTES * n_rows)),
        f"The silhouette of {fraction * n_rows:,.0f} rows",
        "Call silhouette_score with a smaller sample_size.",
        lambda: memory_limit,
    )
    gather = partial(_gather_block, is_precomputed, selection)
    return (yield from rows.with_row_offsets().reduce(gather))


@run_eagerly
def _check_and_measure_rows(block: Block) -> ArraySum:
    """Raise for NaN or infinity. Return the number of rows, and the bytes of their host copy."""
    block.check_finite()
    counts = (
        3 * len(panel.values[panel.stored_slice])
        if isinstance(panel, SparsePanel)
        else len(panel) * panel.shape[1]
        for panel in block.X.panels
    )
    return ArraySum(np.array([block.X.n_rows, block.dtype.itemsize * sum(counts)], np.float64))


@run_eagerly
def _gather_block(is_precomputed: bool, selection: np.ndarray | None, block: Block) -> LabeledRows:
    if not is_precomputed:
        return LabeledRows.from_block(block, block.X, selection)
    _check_distances(block := move_to_host(block))
    if selection is None:
        return LabeledRows.from_block(block, Columns((allocate_empty_panel(block.X),)), None)
    rows = LabeledRows.from_block(block, block.X, selection)
    return replace(rows, values=rows.values[:, selection])


def _check_distances(block: Block) -> None:
    assert block.row_offset is not None
    matrix = download_rows(block.X, slice(None), cpu_device(), block.dtype)
    if block.X.n_rows and matrix.min() < 0:
        raise ValueError("With metric='precomputed', X has a negative distance.")
    if (np.abs(matrix.diagonal(block.row_offset.start)) > 100 * np.finfo(block.dtype).eps).any():
        raise ValueError(
            "With metric='precomputed', the diagonal of X contains non-zero values. Set them to 0."
        )


@run_eagerly
def _sum_silhouettes(output: Output, block: Block) -> ArraySum:
    coefficients = output.compute_block(block)[:, 0]
    terms = coefficients if block.weights is None else coefficients * block.weights
    return ArraySum(deliver_result(pack_arrays([terms.sum(), block.sum_weights()])))
