"""Hypothesis tests, whose results have the fields of SciPy's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # Which loads `scipy.special` on first use.

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import as_table, get_column_labels
from dmlstats._solvers.statistics.ranking import map_rows
from dmlstats._solvers.statistics.regression_errors import subtract_targets
from dmlstats._summaries.moments.mean_variance import GroupedMoments, Moments, ignore_fp_errors
from dmlstats._validation import check_flag, check_option
from dmlstats.devices.large_integers import subtract_exactly
from dmlstats.stats._arguments import check_weight_sum, create_dataset
from dmlstats.stats._counts import crosstab
from dmlstats.stats._moments import compute_moments
from dmlstats.stats._results import format_per_column, get_column_index, get_groupby_order
from dmlstats.stats._samples import ALTERNATIVES, check_group_count, create_sample_datasets


class ConfidenceInterval(NamedTuple):
    low: Any
    high: Any


@dataclass(frozen=True)
class TtestResult:
    """The result of a t-test. Like SciPy's, it unpacks to `statistic, pvalue`."""

    statistic: Any
    pvalue: Any
    df: Any
    _estimate: Any = field(repr=False)
    _error: Any = field(repr=False)
    _alternative: str = field(repr=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.statistic, self.pvalue))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def confidence_interval(self, confidence_level: float = 0.95) -> ConfidenceInterval:
        """Return the interval for the mean, or for the difference of the two means."""
        if not 0 < confidence_level < 1:
            raise ValueError(f"confidence_level must be in (0, 1), got {confidence_level!r}.")
        tail = (1 - confidence_level) / (2 if self._alternative == "two-sided" else 1)
        margin = -scipy.special.stdtrit(self.df, tail) * self._error
        return ConfidenceInterval(
            self._estimate - (np.inf if self._alternative == "less" else margin),
            self._estimate + (np.inf if self._alternative == "greater" else margin),
        )


class FTestResult(NamedTuple):
    statistic: Any
    pvalue: Any


class Chi2ContingencyResult(NamedTuple):
    statistic: float
    pvalue: float
    dof: int
    expected_freq: np.ndarray


def ttest_1samp(
    X: Any,
    popmean: Any,
    *,
    alternative: str = "two-sided",
    weights: Any = None,
    skipna: bool = True,
) -> TtestResult:
    """Test whether each column's mean is `popmean`.

    Parameters
    ----------
    X, weights, skipna
        As for `mean`.
    popmean : float, or one for each column
        A Series is matched to a frame's columns by label.
    alternative : {"two-sided", "less", "greater"}, default="two-sided"

    Returns
    -------
    result
        With `statistic`, `pvalue`, `df` and `confidence_interval()`, for each column.

    Examples
    --------
    >>> from dmlstats import stats
    >>> float(stats.ttest_1samp([1, 3], 0).statistic)
    2.0
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    data = create_dataset(X, weights, skipna)
    expected, column_count = np.asarray(popmean), data.rows.n_features
    if isinstance(popmean, pd.Series) and get_column_labels(data.tables[0]) is not None:
        if len(unknown := get_column_index(data).difference(popmean.index, sort=False)):
            raise ValueError(f"popmean is matched by label, but lacks {unknown.tolist()!r:.80}.")
        expected = popmean.loc[get_column_index(data)].to_numpy()
    if expected.dtype.kind not in "biuf" or expected.shape not in ((), (1,), (column_count,)):
        raise ValueError(
            f"popmean must be a number, or {column_count} of them, got {popmean!r:.80}."
        )
    moments = compute_moments(data, skipna)
    _check_sample_weights(data, moments)
    variance = moments.compute_variance(1) / moments.weight_sum
    rounded = expected.astype(np.float64)
    difference = moments.compute_mean_offset(rounded) - subtract_exactly(expected, rounded)
    return _build_ttest_result(
        data, moments.mean, difference, variance, moments.weight_sum - 1, alternative
    )


def ttest_rel(
    a: Any, b: Any, *, alternative: str = "two-sided", weights: Any = None, skipna: bool = True
) -> TtestResult:
    """Test whether each column has the same mean in two paired samples, from one read.

    Parameters
    ----------
    a, b : array, Series, DataFrame or Dask collection
        Rows are paired by position, and the columns of two frames by name.
    alternative, weights, skipna
        As for `ttest_1samp` of `a - b`. A pair with a missing value is left out as a whole.

    Examples
    --------
    >>> from dmlstats import stats
    >>> float(stats.ttest_rel([5, 9], [4, 6]).statistic)
    2.0
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    check_flag(skipna, "skipna")
    a, b = as_table(a, "a"), as_table(b, "b")
    data = Dataset.from_arguments(a, b, weights, weights_name="weights", names=("a", "b"))
    first, second = data.reader.X, data.reader.y
    assert second is not None
    are_frames = get_column_labels(a) is not None and get_column_labels(b) is not None
    if first.n_columns != second.n_columns or (
        are_frames and set(first.labels or ()) != set(second.labels or ())
    ):
        raise ValueError(
            f"a and b must have the same columns, but a has {first.labels or first.n_columns!r:.80}"
            f" and b has {second.labels or second.n_columns!r:.80}."
        )
    if are_frames:
        data = replace(data, reader=replace(data.reader, y=replace(first, table=second.table)))
    moments = compute_moments(map_rows(data, subtract_targets, n_targets=0), skipna)
    _check_sample_weights(data, moments)
    variance = moments.compute_variance(1) / moments.weight_sum
    return _build_ttest_result(
        data, moments.mean, moments.mean, variance, moments.weight_sum - 1, alternative
    )


def ttest_ind(
    X: Any = None,
    *column: Any,
    by: Any = None,
    samples: Any = None,
    equal_var: bool = True,
    alternative: str = "two-sided",
    weights: Any = None,
    skipna: bool = True,
) -> TtestResult:
    """Test whether each column has the same mean in two samples.

    The samples are either the groups of one table, or separate tables. The difference is the first
    sample's mean minus the second's, where groups are in the order of `mean`'s rows.

    Parameters
    ----------
    X, by, skipna
        As for `mean`. There must be two groups.
    *column : column name, optional
        The same as `by`, for a column of X only. Data in this position is a `TypeError`.
    samples : list of arrays, Series, DataFrames or Dask collections, optional
        The samples, of any lengths, instead of `X` and `by`. Frames' columns are matched by name.
    weights : optional
        As for `mean`. With `samples`, a column name, or a list with each sample's weights.
    equal_var : bool, default=True
        Whether the groups share a variance. If not, this is Welch's test.
    alternative : {"two-sided", "less", "greater"}, default="two-sided"

    Examples
    --------
    >>> from dmlstats import stats
    >>> result = stats.ttest_ind([1, 2, 3, 5, 6, 7], by=list("aaabbb"))
    >>> round(float(result.pvalue), 4), float(result.df)
    (0.008, 4.0)
    >>> float(stats.ttest_ind(samples=[[1, 2, 3], [5, 6, 7, 8]]).df)
    5.0
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    check_flag(equal_var, "equal_var")
    data, moments = _summarize_samples("ttest_ind", X, column, by, samples, weights, skipna)
    if (group_count := len(moments.weight_sum)) > 2:
        source = "by" if samples is None else "samples"
        raise ValueError(
            f"ttest_ind compares 2 groups, but {source} has {group_count:,}. Use f_oneway."
        )
    counts = np.where(moments.weight_sum > 0, moments.weight_sum, np.nan)
    with np.errstate(all="ignore"):
        difference = np.subtract(*moments.compute_mean_offset(moments.origin[0]))
        if equal_var:
            df = counts.sum(axis=0) - 2
            variance = moments.sum_of_squares.sum(axis=0) / df * (1 / counts).sum(axis=0)
        else:
            mean_variances = moments.compute_variance(1) / counts
            variance = mean_variances.sum(axis=0)
            # With zero variance, the result does not depend on df. SciPy uses 1.
            df = np.where(
                variance == 0, 1, 1 / ((mean_variances / variance) ** 2 / (counts - 1)).sum(0)
            )
    return _build_ttest_result(data, difference, difference, variance, df, alternative)


def f_oneway(
    X: Any = None,
    *column: Any,
    by: Any = None,
    samples: Any = None,
    weights: Any = None,
    skipna: bool = True,
) -> FTestResult:
    """Test whether each column has the same mean in all groups: a one-way analysis of variance.

    The parameters are those of `ttest_ind`. A group in which a column has no values takes no part
    in that column's test. The result has `statistic` and `pvalue`.

    Examples
    --------
    >>> from dmlstats import stats
    >>> round(float(stats.f_oneway([1, 2, 3, 5, 6, 7], by=list("aaabbb")).statistic), 6)
    24.0
    """
    data, moments = _summarize_samples("f_oneway", X, column, by, samples, weights, skipna)
    overall = GroupedMoments(pd.RangeIndex(len(moments.weight_sum)), moments).merge_groups()
    group_counts = (moments.weight_sum > 0).sum(axis=0)
    df_between, df_within = group_counts - 1, overall.weight_sum - group_counts
    with np.errstate(all="ignore"):
        mean_square_between = (moments.compute_gram_correction(overall) ** 2).sum(
            axis=0
        ) / df_between
        statistic = mean_square_between / (moments.sum_of_squares.sum(axis=0) / df_within)
    statistic[(df_between < 1) | (df_within <= 0) | (overall.sum_of_squares == 0)] = np.nan
    pvalue = scipy.special.fdtrc(df_between, df_within, statistic)
    return FTestResult(format_per_column(data, statistic), format_per_column(data, pvalue))


def chi2_contingency(
    a: Any, b: Any, *, correction: bool = True, weights: Any = None
) -> Chi2ContingencyResult:
    """Test whether two columns of labels are independent, by Pearson's chi-squared statistic.

    Parameters
    ----------
    a, b, weights
        As for `crosstab`.
    correction : bool, default=True
        Whether to apply Yates' correction to a table of 2 by 2.

    Returns
    -------
    result
        With `statistic`, `pvalue`, `dof` and `expected_freq`.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.chi2_contingency(list("xxyy"), [0, 0, 1, 1], correction=False).statistic
    4.0
    """
    check_flag(correction, "correction")
    observed = crosstab(a, b, weights=weights).to_numpy(np.float64)
    observed = observed[np.ix_(observed.any(axis=1), observed.any(axis=0))]
    if observed.size == 0:
        raise ValueError("No row has both a label in a and a label in b.")
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    dof = (observed.shape[0] - 1) * (observed.shape[1] - 1)
    if dof == 0:
        return Chi2ContingencyResult(0.0, 1.0, 0, expected)
    deviations = np.maximum(
        np.abs(observed - expected) - (0.5 if correction and dof == 1 else 0), 0
    )
    statistic = float((deviations**2 / expected).sum())
    pvalue = float(scipy.special.chdtrc(dof, statistic))
    return Chi2ContingencyResult(statistic, pvalue, dof, expected)


@ignore_fp_errors
def _build_ttest_result(
    data: Dataset, estimate: Any, difference: Any, variance: Any, df: Any, alternative: str
) -> TtestResult:
    df = np.where(df > 0, df, np.nan)
    error = np.sqrt(variance)
    t = difference / error
    if alternative == "two-sided":
        pvalue = 2 * scipy.special.stdtr(df, -np.abs(t))
    else:
        pvalue = scipy.special.stdtr(df, t if alternative == "less" else -t)
    t, pvalue, df, estimate, error = (
        format_per_column(data, values) for values in (t, pvalue, df, estimate, error)
    )
    return TtestResult(t, pvalue, df, estimate, error, alternative)


def _summarize_samples(
    test_name: str,
    X: Any,
    positional: tuple[Any, ...],
    by: Any,
    samples: Any,
    weights: Any,
    skipna: bool,
) -> tuple[Dataset, Moments]:
    """Return the dataset that determines the result's layout, and each sample's moments."""
    datasets = create_sample_datasets(test_name, X, positional, by, samples, weights, skipna)
    if samples is None:
        return _summarize_groups(datasets[0], skipna)
    fields = [np.array(compute_moments(data, skipna).get_fields()) for data in datasets]
    moments = Moments(*np.stack(fields, axis=1))
    for data in datasets:
        _check_sample_weights(data, moments)
    return datasets[0], moments


def _check_sample_weights(data: Dataset, moments: Moments) -> None:
    requirement = "1 for a sample's variance, which has ddof=1"
    check_weight_sum(data, moments.weight_sum, moments.sum_of_squares, 1, requirement)


def _summarize_groups(data: Dataset, skipna: bool) -> tuple[Dataset, Moments]:
    grouped = data.reduce(GroupedMoments.from_block).sort_by_label()
    check_group_count(grouped.groups)
    _, order = get_groupby_order(data, grouped.groups)
    moments = Moments(*(field[order] for field in grouped.moments.get_fields()))
    _check_sample_weights(data, moments)
    return data, moments if skipna else moments.propagate_nan()
