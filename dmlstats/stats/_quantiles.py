"""The distribution of each column: quantiles and histograms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.statistics.histogram_bins import (
    BYTES_PER_BIN,
    close_last_bin,
    summarize_bins,
    summarize_grouped_bins,
)
from dmlstats._solvers.statistics.quantiles import (
    Quantiles,
    check_sparse_column_count,
    compute_quantiles,
)
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._validation import check_flag, check_numbers, is_integer
from dmlstats.stats._arguments import (
    create_dataset,
)
from dmlstats.stats._results import (
    append_index_level,
    format_per_column,
    format_rows,
    list_result_groups,
    take_groups,
    to_pandas_result,
)


def quantile(
    X: Any,
    q: Any = 0.5,
    *,
    by: Any = None,
    weights: Any = None,
    skipna: bool = True,
    numeric_only: bool = False,
) -> Any:
    """Return exact quantiles of each column, interpolated linearly as NumPy and pandas do.

    This normally takes one full pass over data in memory, and two reads of lazy data.

    Parameters
    ----------
    X : array, Series, DataFrame or Dask collection
        A table, or a single column. Dates and durations give results of their own type.
    q : float or sequence of floats in [0, 1], default=0.5
        With a sequence, the result has a row for each.
    by : name of a column or index level, column of labels, Grouper, or a list of those, optional
        Gives a pandas result with a row for each group, or for each group and q. Rows with a
        missing label are left out.
    weights : array, Series, Dask collection or column name, optional
        How many times each row counts. Weights under 1 are scaled up until the smallest is 1.
    skipna : bool, default=True
        Whether to skip missing values. If not, a column that has one gives NaN.
    numeric_only : bool, default=False
        Whether to leave out a frame's columns that hold neither numbers nor booleans.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.quantile([1, 2, 3, 3, 3, 40, 40, 90], [0.25, 0.5, 0.75])
    array([ 2.75,  3.  , 40.  ])
    """
    q = check_numbers(q, "q", min_value=0, max_value=1)
    data = create_dataset(X, weights, skipna, by=by, numeric_only=numeric_only, accepts_times=True)
    return data.restore_times(_compute_order_statistic(Quantiles.interpolate, data, q, skipna))


def median(
    X: Any, *, by: Any = None, weights: Any = None, skipna: bool = True, numeric_only: bool = False
) -> Any:
    """Return the exact median of each column. The parameters are those of `quantile`.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.median([1, 5, 2, 8, 4], by=["a", "b", "a", "b", "a"]).to_dict()
    {'a': 2.0, 'b': 6.5}
    """
    data = create_dataset(X, weights, skipna, by=by, numeric_only=numeric_only, accepts_times=True)
    medians = _compute_order_statistic(Quantiles.compute_medians, data, np.array(0.5), skipna)
    return data.restore_times(medians)


def _compute_order_statistic(
    statistic: Callable[[Quantiles], np.ndarray], data: Dataset, q: np.ndarray, skipna: bool
) -> Any:
    quantiles = data.run(partial(compute_quantiles, q=q.ravel(), is_grouped=bool(data.reader.keys)))
    is_valid = skipna | (quantiles.missing[..., None] == 0)
    values = np.where(is_valid, statistic(quantiles), np.nan).transpose(0, 2, 1)
    if quantiles.groups is None:
        return format_rows(data, values[0], q) if q.ndim else format_per_column(data, values[0, 0])
    index, order = list_result_groups(data, quantiles.groups)
    rows = take_groups(values, order).reshape(-1, values.shape[2])
    return to_pandas_result(data, rows, append_index_level(index, q) if q.ndim else index)


def histogram(
    X: Any,
    bins: Any = 10,
    range: tuple[float, float] | None = None,
    *,
    by: Any = None,
    density: bool = False,
    weights: Any = None,
    skipna: bool = True,
) -> tuple[Any, Any]:
    """Return the histogram of each column, in NumPy's bins: only the last has its right edge.

    It takes one read if the edges or the range are given, and otherwise two.

    Parameters
    ----------
    X, weights, skipna
        As for `mean`.
    bins : int or sequence of floats, default=10
        The number of bins of equal width, or their edges in ascending order.
    range : (float, float), optional
        The outer edges for a number of bins. The default is each column's own extremes.
    by : optional
        As for `mean`. The counts are then a pandas object with a row for each group and bin, and
        all groups share a column's edges.
    density : bool, default=False
        Whether to scale each histogram to an area of 1.

    Returns
    -------
    counts : array or pandas object with a row for each bin
        Integers, unless there are weights, `density`, or `skipna=False`.
    edges : the same, with one more row

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.histogram([0, 1, 1, None, 4], bins=2)
    (array([3, 1]), array([0., 2., 4.]))
    """
    check_flag(density, "density")
    bins = _parse_bins(bins, range)
    data = create_dataset(X, weights, skipna, by=by)
    check_sparse_column_count(data.rows)
    bin_count = len(bins) - 1 if np.ndim(bins) else bins
    check_memory_limit(
        BYTES_PER_BIN * bin_count * data.rows.n_features,
        f"A histogram of {data.rows.n_features:,} column(s) with bins={bin_count:,}",
        "Use fewer bins or columns.",
    )
    if range is not None:
        bins = np.histogram_bin_edges([], bin_count, range)
    edges, groups, bin_weights = data.run(partial(_compute_histograms, bins, by is not None))
    counts, overflow, missing = bin_weights[1:-2], bin_weights[-2], bin_weights[-1]
    # No edge can be placed above infinity.
    counts[-1] += np.where(edges[-1] == np.inf, overflow, 0)
    if density:
        with np.errstate(all="ignore"):
            counts = counts / np.diff(edges, axis=0)[:, None] / counts.sum(axis=0)
    if not skipna:
        counts[:, missing > 0] = np.nan
    elif weights is None and not density:
        counts = counts.astype(np.int64)
    indices = np.arange(len(edges))
    if groups is None:
        return format_rows(data, counts[:, 0], indices[:-1]), format_rows(data, edges, indices)
    index, order = list_result_groups(data, groups)
    rows = take_groups(counts.transpose(1, 0, 2), order, np.nan if density else 0)
    rows = rows.reshape(-1, counts.shape[2])
    index = append_index_level(index, indices[:-1])
    return to_pandas_result(data, rows, index), format_rows(data, edges, indices)


def _parse_bins(bins: Any, range: Any) -> Any:
    """Return the edges or the number of bins."""
    if is_integer(bins):
        if range is not None and np.shape(range) != (2,):
            raise ValueError(f"range must be a pair of numbers, got {range!r:.80}.")
        return int(bins)
    edges = np.asarray(bins)
    is_numeric = edges.dtype.kind in "iuf" and edges.ndim == 1 and len(edges) > 1
    if not (is_numeric and (edges[:-1] <= edges[1:]).all()):
        raise ValueError(
            f"bins must be a positive integer, or edges in ascending order, got {bins!r:.80}."
        )
    if range is not None:
        raise ValueError("range cannot be used when bins is a sequence of edges. Omit one of them.")
    return edges.astype(np.float64)


def _compute_histograms(
    bins: Any, is_grouped: bool, rows: LazyRows
) -> Algorithm[tuple[np.ndarray, pd.Index | None, np.ndarray]]:
    """Return the edges, the groups, and the result of `summarize_bins` by bin, group and column."""
    if np.ndim(bins):
        edges = np.tile(bins, (rows.n_features, 1))
    else:
        extremes = yield from rows.reduce(MinMax.from_finite_block)
        ranges = zip(
            np.nan_to_num(extremes.minimum), np.nan_to_num(extremes.maximum, nan=1), strict=True
        )
        edges = np.array([np.histogram_bin_edges([], bins, value_range) for value_range in ranges])
    if is_grouped:
        sums = yield from rows.reduce(partial(summarize_grouped_bins, edges=close_last_bin(edges)))
        sums = sums.sort_by_label()
        totals = sums.totals.reshape(len(sums.groups), len(edges), edges.shape[1] + 2)
        return edges.T, sums.groups, totals.transpose(2, 0, 1)
    summarize = partial(summarize_bins, edges=close_last_bin(edges))
    bin_weights = yield from rows.reduce(summarize, element_count=2 * edges.size)
    return edges.T, None, bin_weights.values.T[:, None]
