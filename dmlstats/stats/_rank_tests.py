"""Tests of whether samples differ in location, from the sums of their ranks."""

from math import comb
from typing import Any, NamedTuple

import numpy as np
import scipy  # Which loads `scipy.special` and `scipy.stats` on first use.

from dmlstats._solvers.statistics.rank_sums import sum_ranks
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._validation import check_flag, check_option
from dmlstats.stats._results import format_per_column
from dmlstats.stats._samples import ALTERNATIVES, RankedSamples, create_sample_datasets

# SciPy uses the exact distribution of U if a sample has at most this size and there are no ties.
_MAX_SMALL_SAMPLE = 8
# Counting the arrangements takes an addition for each U and each value of the smaller sample.
_MAX_EXACT_ADDITIONS = 2**24


class RankTestResult(NamedTuple):
    statistic: Any
    pvalue: Any


def mannwhitneyu(
    X: Any = None,
    *column: Any,
    by: Any = None,
    samples: Any = None,
    use_continuity: bool = True,
    alternative: str = "two-sided",
    method: str = "auto",
    weights: Any = None,
    skipna: bool = True,
) -> RankTestResult:
    """Test whether each column's values tend to be greater in one of two samples.

    The statistic is the exact number of pairs in which the first sample has the greater value,
    with ties counting half. The result has `statistic` and `pvalue`.

    Parameters
    ----------
    X, *column, by, samples, alternative, weights, skipna
        As for `ttest_ind`.
    use_continuity : bool, default=True
        Whether the normal approximation has a continuity correction.
    method : {"auto", "asymptotic", "exact"}, default="auto"
        How to compute the p-value: from the normal approximation, corrected for ties, or from the
        exact distribution without ties. "auto" is exact for no ties and a sample of at most 8.

    Examples
    --------
    >>> from dmlstats import stats
    >>> tuple(map(float, stats.mannwhitneyu([1, 2, 3, 5, 6, 7], by=list("aaabbb"))))
    (0.0, 0.1)
    """
    check_option(alternative, "alternative", ALTERNATIVES)
    check_option(method, "method", ("auto", "asymptotic", "exact"))
    check_flag(use_continuity, "use_continuity")
    datasets = create_sample_datasets("mannwhitneyu", X, column, by, samples, weights, skipna)
    ranked = RankedSamples.from_datasets(datasets, sum_ranks, "mannwhitneyu")
    sizes, rank_sums, sum_of_squares, tie_measure = _add_ranges(ranked, skipna)
    pair_count, total = sizes.prod(axis=0), sizes.sum(axis=0)
    excess = np.where(pair_count > 0, rank_sums[0], np.nan)
    # The excess of U over its mean in the direction of the alternative.
    deviation = {"greater": excess, "less": -excess, "two-sided": abs(excess)}[alternative]
    correction = 0.5 * use_continuity * (np.sign(deviation) if alternative == "two-sided" else 1)
    with np.errstate(all="ignore"):
        std = np.sqrt(pair_count / total / (total - 1) * sum_of_squares)
        pvalue = scipy.special.ndtr((correction - deviation) / std)
    is_small = (sizes.min(axis=0) <= _MAX_SMALL_SAMPLE) & (tie_measure == 0)
    is_exact = np.where(method == "auto", is_small & ~(sizes % 1).any(axis=0), method == "exact")
    for j in np.flatnonzero(is_exact & ~np.isnan(excess)):
        pvalue[j] = _compute_exact_tail(sizes[:, j], pair_count[j] / 2 + deviation[j])
    pvalue = np.minimum(pvalue * (2 if alternative == "two-sided" else 1), 1)
    return _format_result(ranked, pair_count / 2 + excess, pvalue)


def _compute_exact_tail(sizes: np.ndarray, statistic: float) -> float:
    """Return the probability of a U of at least `statistic`, rounded down, without ties."""
    if (sizes % 1).any():
        raise ValueError(
            f"method='exact' needs whole sample sizes, but the weights sum to {sizes}."
        )
    small, large = sorted(map(int, sizes))
    limit = small * large - int(statistic)  # By symmetry, this is the probability of U <= limit.
    if small * limit > _MAX_EXACT_ADDITIONS:
        if small > _MAX_SMALL_SAMPLE:
            raise ValueError(
                f"Samples of {small:,} and {large:,} values are too large for method='exact'. Use "
                "method='asymptotic'."
            )
        # Among so many others, the ranks are as good as independent and uniform.
        deviation = (limit + 0.5 - small * large / 2) / np.sqrt(large * (small + large + 1.0))
        return float(scipy.stats.irwinhall.cdf(small / 2 + deviation, small))
    # The counts are the coefficients of Π (1 − q^(large + i)) / (1 − q^i), in exact integers.
    counts = np.zeros(limit + 1, object)
    counts[0] = 1
    for i in range(1, small + 1):
        counts[large + i :] = counts[large + i :] - counts[: -(large + i)]
        for residue in range(i):
            counts[residue::i] = counts[residue::i].cumsum()
    return float(counts.sum() / comb(small + large, small))


@ignore_fp_errors
def kruskal(
    X: Any = None,
    *column: Any,
    by: Any = None,
    samples: Any = None,
    weights: Any = None,
    skipna: bool = True,
) -> RankTestResult:
    """Test whether each column has the same mean rank in all groups, with a correction for ties.

    The parameters are those of `ttest_ind`. A group in which a column has no values takes no part
    in that column's test, and a constant column gives NaN. The result has `statistic` and `pvalue`.

    Examples
    --------
    >>> from dmlstats import stats
    >>> round(float(stats.kruskal([1, 2, 3, 5, 6, 7], by=list("aabbcc")).statistic), 4)
    4.5714
    """
    datasets = create_sample_datasets("kruskal", X, column, by, samples, weights, skipna)
    ranked = RankedSamples.from_datasets(datasets, sum_ranks)
    sizes, rank_sums, sum_of_squares, _ = _add_ranges(ranked, skipna)
    between = (rank_sums**2 / np.where(sizes > 0, sizes, 1)).sum(axis=0)
    df = (sizes > 0).sum(axis=0) - 1
    statistic = np.where(df > 0, (sizes.sum(axis=0) - 1) * between / sum_of_squares, np.nan)
    return _format_result(ranked, statistic, scipy.special.chdtrc(df, statistic))


def _add_ranges(ranked: RankedSamples[np.ndarray], skipna: bool) -> tuple[np.ndarray, ...]:
    """Return the weights and rank sums by group and column, and the other sums of `sum_ranks`."""
    ranking = ranked.ranking
    zeros = np.zeros(len(ranking.groups) + 2)
    sums = np.column_stack([sum(results, zeros) for results in ranking.results])
    if not skipna:
        sums[:, ranking.missing.any(axis=0)] = np.nan
    return ranking.weights[ranked.order], sums[ranked.order], sums[-2], sums[-1]


def _format_result(ranked: RankedSamples[Any], *fields: np.ndarray) -> RankTestResult:
    return RankTestResult(*(format_per_column(ranked.data, values) for values in fields))
