"""What the rank tests need from one range of values: rank sums, and gaps between distributions."""

__lazy_modules__ = ["dmlstats.devices.cpu.quantiles.ranks"]

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmlstats._solvers.statistics.value_ranges import Thresholds, ValueRange
from dmlstats.devices.cpu.quantiles.ranks import sort_with_order, sum_slices, write_centered_ranks

# A distribution function is evaluated at every value only near the largest gaps at this spacing.
_KNOT_SPACING = 32


def sum_ranks(value_range: ValueRange) -> np.ndarray:
    """Return each group's weighted sum of ranks, then the two sums of `write_centered_ranks`."""
    segments = value_range.segments
    ranks = np.empty(len(segments.values))
    offset = (value_range.below.sum() - value_range.above.sum()) / 2
    sums = write_centered_ranks(*sort_with_order(segments.values), segments.weights, offset, ranks)
    if segments.weights is not None:
        ranks *= segments.weights
    return np.append(sum_slices(ranks, segments.starts), sums)


class Gaps(NamedTuple):
    """How far one distribution function rises above another, and falls below it, and where."""

    sizes: tuple[float, float]
    locations: tuple[float, float]


def find_sample_gaps(value_range: ValueRange) -> Gaps:
    """Compare the first group's empirical distribution function to the second's."""
    thresholds = Thresholds.from_range(value_range, 1)
    # The weights above each value, ascending. Products of counts are exact, so equal gaps tie.
    first, second = thresholds.weights[:, -2::-1]
    gaps = second * thresholds.totals[0] - first * thresholds.totals[1]
    high, low, scale = gaps.argmax(), gaps.argmin(), thresholds.totals.prod() or np.nan
    locations = thresholds.values[~high], thresholds.values[~low]
    return Gaps((gaps[high] / scale, 0 - gaps[low] / scale), locations)


def find_reference_gaps(cdf: Callable[[np.ndarray], np.ndarray], value_range: ValueRange) -> Gaps:
    """Compare the only group's empirical distribution function to the nondecreasing `cdf`."""
    values, weights = value_range.segments.values, value_range.segments.weights
    cumulative = None if weights is None else np.append(0, weights.cumsum())

    def compute_fractions(counts: np.ndarray) -> np.ndarray:
        """Return the empirical distribution function after `counts` of the range's values."""
        weight = counts if cumulative is None else cumulative[counts]
        return (value_range.below + weight) / value_range.totals

    knots = np.append(np.arange(0, len(values), _KNOT_SPACING), len(values) - 1)
    expected = np.asarray(cdf(values[knots]))
    before, after = compute_fractions(knots), compute_fractions(knots + 1)
    # Both functions are monotonic, so the knots bound the gaps between them. NaN rules out nothing.
    is_ruled_out = after[1:] - expected[:-1] < (after - expected).max()
    is_ruled_out &= expected[1:] - before[:-1] < (expected - before).max()
    indices = (knots[:-1][~is_ruled_out, None] + np.arange(_KNOT_SPACING + 1)).ravel()
    indices = indices[indices < len(values)]
    expected = np.asarray(cdf(values[indices]))
    rises, falls = compute_fractions(indices + 1) - expected, expected - compute_fractions(indices)
    locations = values[indices[rises.argmax()]], values[indices[falls.argmax()]]
    return Gaps((rises.max(), falls.max()), locations)
