"""Statistics that come from moments: means, variances, covariances, skewness and kurtosis."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import are_on_one_gpu, is_dask
from dmlstats._solvers.statistics.quantiles import check_sparse_column_count
from dmlstats._solvers.statistics.spearman import compute_spearman
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.gram import Comoments, PairwiseComoments
from dmlstats._summaries.moments.higher_moments import HigherMoments
from dmlstats._summaries.moments.mean_variance import GroupedMoments, Moments
from dmlstats._validation import check_option
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import defer_results
from dmlstats.stats._arguments import check_weight_sum, create_dataset
from dmlstats.stats._results import (
    format_per_column,
    format_per_pair,
    list_result_groups,
    take_groups,
    to_pandas_result,
)

# From this many groups × columns on, a statistic is computed on the GPU that holds its moments.
_MIN_GPU_STATISTICS = 2**14


def mean(
    X: Any, *, by: Any = None, weights: Any = None, skipna: bool = True, numeric_only: bool = False
) -> Any:
    """Return the mean of each column.

    Parameters
    ----------
    X : array, Series, DataFrame or Dask collection
        A table, or a single column, for which the result is a number. Dates and durations give
        results of their own type.
    by : name of a column or index level, column of labels, Grouper, or a list of those, optional
        Gives a pandas result with one row for each group, sorted as `groupby` sorts them. Rows
        without a label are left out, and so is a named column. A pandas column is paired with a
        pandas X by index.
    weights : array, Series, Dask collection or column name, optional
        How many times each row counts. A named column is left out of the result.
    skipna : bool, default=True
        Whether to skip missing values. If not, a column that has one gives NaN.
    numeric_only : bool, default=False
        Whether to leave out a frame's columns that hold neither numbers nor booleans.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.mean([[1, 10], [2, None], [6, 30]])
    array([ 3., 20.])
    >>> stats.mean([1, 2, 6], by=["b", "a", "b"]).to_dict()
    {'a': 2.0, 'b': 3.5}
    """
    data = create_dataset(X, weights, skipna, by=by, numeric_only=numeric_only, accepts_times=True)
    return data.restore_times(_compute_moment_statistic(data, skipna, lambda moments: moments.mean))


def var(
    X: Any,
    *,
    by: Any = None,
    weights: Any = None,
    ddof: float = 1,
    skipna: bool = True,
    numeric_only: bool = False,
) -> Any:
    """Return the variance of each column.

    Parameters
    ----------
    X, by, weights, skipna, numeric_only
        As for `mean`.
    ddof : float, default=1
        The sum of squares is divided by the count, or the total weight, minus this. Where the
        difference is not positive, the result is NaN.

    Examples
    --------
    >>> from dmlstats import stats
    >>> float(stats.var([2, None, 4, None, 9]))
    13.0
    """
    data = create_dataset(X, weights, skipna, by=by, ddof=ddof, numeric_only=numeric_only)
    return _compute_variances(data, skipna, ddof)


def _compute_variances(data: Dataset, skipna: bool, ddof: float) -> Any:
    def compute_variance(moments: Moments) -> np.ndarray:
        _check_ddof(data, moments, ddof)
        return moments.compute_variance(ddof)

    return _compute_moment_statistic(data, skipna, compute_variance)


def std(
    X: Any,
    *,
    by: Any = None,
    weights: Any = None,
    ddof: float = 1,
    skipna: bool = True,
    numeric_only: bool = False,
) -> Any:
    """Return the standard deviation of each column. The parameters are those of `var`.

    For dates and durations it is a duration.

    Examples
    --------
    >>> from dmlstats import stats
    >>> float(stats.std([1, 5], weights=[2, 2], ddof=0))
    2.0
    """
    data = create_dataset(
        X, weights, skipna, by=by, ddof=ddof, numeric_only=numeric_only, accepts_times=True
    )
    return data.restore_times(np.sqrt(_compute_variances(data, skipna, ddof)), as_durations=True)


def cov(
    X: Any, *, weights: Any = None, ddof: float = 1, skipna: bool = True, numeric_only: bool = False
) -> Any:
    """Return the covariance of each pair of columns.

    Parameters
    ----------
    X, weights, ddof, numeric_only
        As for `var`.
    skipna : bool, default=True
        Whether each pair uses the rows in which both have a value, as pandas does. If not, a
        column that has a missing value gives NaN in its row and column.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats import stats
    >>> stats.cov(pd.DataFrame({"a": [0, 1, 2], "b": [4, 2, 0]}))
         a    b
    a  1.0 -2.0
    b -2.0  4.0
    """
    data = create_dataset(X, weights, skipna, ddof=ddof, numeric_only=numeric_only)
    comoments = _compute_comoments(data, skipna)
    if weights is not None:
        _check_ddof(data, comoments.expand_pairs()[0], ddof)
    return format_per_pair(data, comoments.compute_covariance(ddof))


def corr(
    X: Any,
    *,
    method: str = "pearson",
    weights: Any = None,
    skipna: bool = True,
    numeric_only: bool = False,
) -> Any:
    """Return the correlation of each pair of columns, or NaN where one is constant.

    Parameters
    ----------
    X, weights, skipna, numeric_only
        As for `cov`.
    method : {"pearson", "spearman"}, default="pearson"
        "spearman" correlates the exact ranks, in which ties share their mean. As in pandas, a pair
        is ranked within the rows in which both columns have a value.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.corr([[0, 4], [1, 2], [2, 0]])
    array([[ 1., -1.],
           [-1.,  1.]])
    """
    check_option(method, "method", ("pearson", "spearman"))
    data = create_dataset(X, weights, skipna, numeric_only=numeric_only)
    if method == "spearman":
        return format_per_pair(data, compute_spearman(data, skipna))
    return format_per_pair(data, _compute_comoments(data, skipna).compute_correlation())


def _check_ddof(data: Dataset, moments: Moments, ddof: float) -> None:
    requirement = f"ddof={ddof:g} (ddof=0 takes any weights)"
    check_weight_sum(data, moments.weight_sum, moments.sum_of_squares, ddof, requirement)


def _compute_moment_statistic(
    data: Dataset, skipna: bool, statistic: Callable[[Moments], np.ndarray]
) -> Any:
    if not data.reader.keys:
        return format_per_column(data, statistic(compute_moments(data, skipna)))
    compute_statistic = statistic if skipna else lambda moments: statistic(moments.propagate_nan())
    summarize: Callable[[Block], GroupedMoments | GroupSums] = GroupedMoments.from_block
    if are_on_one_gpu(data.tables[:1]) and not any(map(is_dask, data.tables)):
        summarize = partial(_summarize_on_gpu, compute_statistic, len(data.tables[0]))
    summary = data.reduce(summarize).sort_by_label()
    values = (
        summary.totals if isinstance(summary, GroupSums) else compute_statistic(summary.moments)
    )
    index, order = list_result_groups(data, summary.groups)
    return to_pandas_result(data, take_groups(values, order), index)


def compute_moments(data: Dataset, skipna: bool) -> Moments:
    moments = data.reduce(Moments.from_block)
    return moments if skipna else moments.propagate_nan()


def _compute_comoments(data: Dataset, skipna: bool) -> PairwiseComoments:
    if skipna:
        return data.reduce(PairwiseComoments.from_block, matrix_count=1)
    return PairwiseComoments(data.reduce(Comoments.from_block, matrix_count=1))


def _summarize_on_gpu(
    statistic: Callable[[Moments], Array], row_count: int, block: Block
) -> GroupedMoments | GroupSums:
    """Return the block's moments or, if they are many and it has all the rows, their statistic.

    Copying five arrays to the host and computing there would take longer than the pass.
    """
    max_group_count = prod(len(key.values) for key in block.keys)
    if block.X.n_rows < row_count or max_group_count * block.X.n_columns < _MIN_GPU_STATISTICS:
        return GroupedMoments.from_block(block)
    with defer_results():
        grouped = GroupedMoments.from_block(block, check=lambda condition: bool(condition.all()))
    return GroupSums(grouped.groups, block.device.to_host(statistic(grouped.moments)))


def skew(X: Any, *, weights: Any = None, skipna: bool = True, numeric_only: bool = False) -> Any:
    """Return the skewness of each column, corrected for bias as in pandas.

    The parameters are those of `mean`. It requires three values, and is NaN for a constant column.

    Examples
    --------
    >>> from dmlstats import stats
    >>> round(float(stats.skew([1, 2, 3, 10])), 4)
    1.7636
    """
    return _compute_higher_moment("skew", 2, X, weights, skipna, numeric_only)


def kurtosis(
    X: Any, *, weights: Any = None, skipna: bool = True, numeric_only: bool = False
) -> Any:
    """Return the excess kurtosis of each column, corrected for bias as in pandas.

    The parameters are those of `mean`. It requires four values, and is NaN for a constant column.

    Examples
    --------
    >>> from dmlstats import stats
    >>> round(float(stats.kurtosis([1, 2, 3, 4])), 4)
    -1.2
    """
    return _compute_higher_moment("kurtosis", 3, X, weights, skipna, numeric_only)


def _compute_higher_moment(
    name: str, min_weight: int, X: Any, weights: Any, skipna: bool, numeric_only: bool
) -> Any:
    data = create_dataset(X, weights, skipna, numeric_only=numeric_only)
    check_sparse_column_count(data.rows)
    moments = data.reduce(partial(HigherMoments.from_block, with_extremes=False))
    requirement = f"{min_weight} for {name}"
    check_weight_sum(data, moments.weight_sum, moments.central_moments[0], min_weight, requirement)
    values = getattr(moments, f"compute_{name}")()
    return format_per_column(
        data, np.where(skipna | (moments.missing_weight == 0), values, np.nan)[0]
    )
