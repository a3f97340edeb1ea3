"""Kolmogorov-Smirnov tests, of the largest gap between two distribution functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy  # Which loads `scipy.stats` on first use.

from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.statistics.rank_sums import Gaps, find_reference_gaps, find_sample_gaps
from dmlstats._solvers.statistics.ranking import Ranking, RankStatistic, rank_datasets
from dmlstats._solvers.statistics.value_ranges import ValueRange
from dmlstats._validation import check_option, make_argument_error
from dmlstats.devices.kernel_api.quantiles import Segments
from dmlstats.stats._arguments import create_dataset
from dmlstats.stats._results import format_per_column
from dmlstats.stats._samples import (
    ALTERNATIVES,
    RankedSamples,
    check_rank_weights,
    create_sample_datasets,
)

# The largest samples that get an exact p-value, by method. That of "auto" is SciPy's.
_MAX_EXACT_SIZES = {"auto": 10_000, "exact": 1_000_000, "asymp": 0}


@dataclass(frozen=True)
class KstestResult:
    """The result of a Kolmogorov-Smirnov test. Like SciPy's, it unpacks to `statistic, pvalue`."""

    statistic: Any
    pvalue: Any
    statistic_location: Any
    statistic_sign: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.statistic, self.pvalue))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]


def ks_2samp(
    X: Any = None,
    *column: Any,
    by: Any = None,
    samples: Any = None,
    alternative: str = "two-sided",
    method: str = "auto",
    weights: Any = None,
    skipna: bool = True,
) -> KstestResult:
    """Test whether each column has the same distribution in two samples.

    Parameters
    ----------
    X, *column, by, samples, weights, skipna
        As for `ttest_ind`.
    alternative : {"two-sided", "less", "greater"}, default="two-sided"
        "greater" says that the first sample's distribution function lies above the second's
        somewhere, so that its values tend to be smaller.
    method : {"auto", "exact", "asymp"}, default="auto"
        How to compute the p-value. "exact" needs whole weights and samples of at most 1,000,000,
        and "auto" is exact up to 10,000.

    Returns
    -------
    result
        With the exact `statistic`, its `pvalue`, the smallest value at which it occurs as
        `statistic_location`, and `statistic_sign`: 1 if the first function is the higher there.

    Examples
    --------
    >>> from dmlstats import stats
    >>> float(stats.ks_2samp(samples=[[1, 2, 3, 4], [3, 4, 5, 6]]).statistic)
    0.5
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    check_option(method, "method", tuple(_MAX_EXACT_SIZES))
    datasets = create_sample_datasets("ks_2samp", X, column, by, samples, weights, skipna)
    summarize = partial(_summarize_samples, _MAX_EXACT_SIZES[method])
    ranked = RankedSamples.from_datasets(datasets, summarize, "ks_2samp")
    ranking, order = ranked.ranking, ranked.order
    gaps = [[result[0] for result in results] for results in ranking.results]
    sizes, locations = _find_largest_gaps(ranking, gaps, skipna)[:, order]
    is_fall = sizes[1] > sizes[0] if alternative == "two-sided" else alternative == "less"
    statistic, location = (np.where(is_fall, *pair[::-1]) for pair in (sizes, locations))
    pvalue = np.full(len(statistic), np.nan)
    for j in np.flatnonzero(~np.isnan(statistic)):
        parts = [result[1] for result in ranking.results[j]]
        if all(part is not None for part in parts):
            pair = [_expand_sample(parts, group) for group in order]
            pvalue[j] = scipy.stats.ks_2samp(*pair, alternative=alternative, method=method).pvalue
        elif method == "exact":
            raise ValueError(
                f"method='exact' needs whole weights and samples of at most "
                f"{_MAX_EXACT_SIZES[method]:,} values, got {ranking.weights[:, j]}. Use 'asymp'."
            )
        else:
            pvalue[j] = _approximate_pvalue(statistic[j], ranking.weights[:, j], alternative)
    return _format_result(ranked.data, statistic, pvalue, location + ranked.origin, is_fall)


def _summarize_samples(max_size: int, value_range: ValueRange) -> tuple[Gaps, Segments | None]:
    """Return the gaps, and the values themselves if SciPy is to compute an exact p-value."""
    segments = value_range.segments
    is_exact = value_range.totals.max() <= max_size and (
        segments.weights is None or not (segments.weights % 1).any()
    )
    return find_sample_gaps(value_range), segments if is_exact else None


def _expand_sample(parts: list[Any], group: int) -> np.ndarray:
    """Return a group's values, each repeated by its weight."""
    arrays = []
    for part in parts:
        rows = slice(*part.starts[group : group + 2])
        counts = 1 if part.weights is None else part.weights[rows].astype(int)
        arrays.append(part.values[rows].repeat(counts))
    return np.concatenate(arrays)


def _approximate_pvalue(statistic: float, sizes: np.ndarray, alternative: str) -> float:
    small, large = sorted(sizes)
    effective_size = small * large / (small + large)
    if alternative == "two-sided":
        return float(scipy.stats.kstwo.sf(statistic, np.round(effective_size)))
    # Equation 5.3 of Hodges (1958), "The significance probability of the Smirnov two-sample test".
    correction = statistic * (large + 2 * small) / (3 * (small + large))
    return float(np.exp(-2 * (effective_size * statistic**2 + correction)))


def ks_1samp(
    X: Any,
    cdf: Callable[..., Any],
    args: tuple[Any, ...] = (),
    alternative: str = "two-sided",
    method: str = "auto",
    *,
    weights: Any = None,
    skipna: bool = True,
) -> KstestResult:
    """Test whether each column has a given continuous distribution.

    Parameters
    ----------
    X, weights, skipna
        As for `mean`.
    cdf : callable
        The distribution function, such as `scipy.stats.norm.cdf`. It gets NumPy arrays of sorted
        values, on several threads or on the workers, and must not decrease.
    args : tuple, optional
        Further arguments of `cdf`.
    alternative : {"two-sided", "less", "greater"}, default="two-sided"
        "greater" says that the sample's distribution function lies above `cdf` somewhere.
    method : {"auto", "exact", "approx", "asymp"}, default="auto"
        The two-sided p-value: exact, which is the default, twice the one-sided one, or from
        Kolmogorov's limit.

    Returns
    -------
    result
        As for `ks_2samp`.

    Examples
    --------
    >>> import scipy.stats
    >>> from dmlstats import stats
    >>> float(stats.ks_1samp([0.25, 0.5], scipy.stats.uniform.cdf).statistic)
    0.5
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    check_option(method, "method", ("auto", "exact", "approx", "asymp"))
    if not callable(cdf):
        raise make_argument_error(cdf, "cdf", "a function, such as scipy.stats.norm.cdf")
    data = create_dataset(X, weights, skipna)
    summarize = partial(find_reference_gaps, lambda values: cdf(values, *args))
    ranking = rank_datasets([data], RankStatistic(summarize, is_grouped=False))
    check_rank_weights(data, ranking)
    sizes, locations = _find_largest_gaps(ranking, ranking.results, skipna)
    is_fall = sizes[1] >= sizes[0] if alternative == "two-sided" else alternative == "less"
    statistic, location = (np.where(is_fall, *pair[::-1]) for pair in (sizes, locations))
    count = ranking.weights[0].round()
    if alternative != "two-sided" or method == "approx":
        pvalue = scipy.stats.ksone.sf(statistic, count) * (2 if alternative == "two-sided" else 1)
    elif method == "asymp":
        pvalue = scipy.stats.kstwobign.sf(statistic * np.sqrt(count))
    else:
        pvalue = scipy.stats.kstwo.sf(statistic, count)
    return _format_result(data, statistic, np.minimum(pvalue, 1), location, is_fall)


def _find_largest_gaps(ranking: Ranking[Any], gaps: list[list[Gaps]], skipna: bool) -> np.ndarray:
    """Return the fields of the largest of the ranges' `Gaps`, with the columns on the last axis."""
    largest = np.full((2, 2, len(gaps)), np.nan)
    is_defined = ranking.weights.all(axis=0) & (skipna | ~ranking.missing.any(axis=0))
    for column in np.flatnonzero(is_defined):
        table = np.array(gaps[column])
        largest[..., column] = table[table[:, 0].argmax(axis=0), :, [0, 1]].T
    return largest


def _format_result(
    data: Dataset, statistic: np.ndarray, pvalue: np.ndarray, location: np.ndarray, is_fall: Any
) -> KstestResult:
    sign = np.where(np.isnan(statistic), np.nan, np.where(is_fall, -1, 1))
    return KstestResult(*(format_per_column(data, x) for x in (statistic, pvalue, location, sign)))
