"""The bin edges of one numerical feature, from its sorted sample."""

import numpy as np

# An edge this far below 0 is not subnormal in either precision.
_MIN_GAP = float(np.finfo(np.float32).tiny)
# A weight that a cumulative sum lost to rounding stays positive.
_MIN_WEIGHT = 1e-300
# The fraction of the weight beyond each edge of a tail, from one row in 250,000 to 5 %. The last
# bin is about as large as the central ones.
_TAIL_FRACTIONS = 0.05 * 1.125 ** np.arange(-80, 1)
# Edges for unsampled extremes start at the first of these edges of a tail. Their distances from it
# are multiples of its distance from the second, which is about 8 times less rare.
_EXTRAPOLATION_INDICES, _EXTRAPOLATION_FACTORS = (7, 25), 1.25 ** np.arange(-7, 10)


def compute_edges(
    values: np.ndarray,
    cumulative_weights: np.ndarray | None,
    max_bins: int,
    refines_tails: bool,
    is_partial: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return fewer than `max_bins` edges, and each bin's value if no bin has several.

    `values` are sorted and have no NaN. `is_partial` says that other rows were not sampled. With
    `refines_tails`, which needs 255 bins, they shrink toward each end, down to one distinct value.
    """
    is_new = values[1:] != values[:-1]
    if np.count_nonzero(is_new) < max_bins:
        distinct = np.append(values[:1], values[1:][is_new]) + np.float64(0)
        edges = _compute_midpoints(distinct[:-1], distinct[1:])
        if is_partial and 0 < len(distinct) <= max_bins - 2:
            return _add_outer_bins(edges, distinct)
        return edges, distinct
    if refines_tails:
        return _compute_refined_edges(values, cumulative_weights, max_bins, is_partial), None
    return _compute_equal_edges(values, cumulative_weights, max_bins), None


def _compute_refined_edges(
    values: np.ndarray, cumulative_weights: np.ndarray | None, bin_count: int, is_partial: bool
) -> np.ndarray:
    """Return the edges of both tails, and of equal bins between them.

    A deep tree's squared error comes mostly from the widest bins, and with a long tail those are
    the outermost.
    """
    if len(_compute_quantile_edges(values, cumulative_weights, bin_count)) < bin_count - 1:
        values, weights = _weigh_distinct_values(values, cumulative_weights)
        cumulative_weights = np.minimum(weights, _find_weight_cap(weights, bin_count)).cumsum()
    total = len(values) if cumulative_weights is None else cumulative_weights[-1]
    lower, upper = (
        _find_rows(cumulative_weights, total * fractions)[0]
        for fractions in (_TAIL_FRACTIONS, 1 - _TAIL_FRACTIONS)
    )
    # Each edge is on the inner side of its row's value.
    lower = np.unique(values.searchsorted(values[lower], "right"))
    upper = np.unique(values.searchsorted(values[upper], "left"))[::-1]
    tails = [_compute_midpoints(values[indices - 1], values[indices]) for indices in (lower, upper)]
    edges = np.concatenate([*tails, *map(_extrapolate_edges, tails if is_partial else ())])
    start, stop = lower[-1], upper[-1]
    if cumulative_weights is not None:
        cumulative_weights = cumulative_weights[start:stop] - cumulative_weights[start - 1]
    central = _compute_equal_edges(values[start:stop], cumulative_weights, bin_count - len(edges))
    return np.union1d(edges, central)


def _extrapolate_edges(tail_edges: np.ndarray) -> np.ndarray:
    """Return edges among and beyond a tail's first ones, where unsampled values are far apart."""
    outer, inner = tail_edges.take(_EXTRAPOLATION_INDICES, mode="clip")
    with np.errstate(over="ignore", invalid="ignore"):
        edges = outer + (outer - inner) * _EXTRAPOLATION_FACTORS
    return np.unique(edges[np.isfinite(edges)])


def _compute_equal_edges(
    values: np.ndarray, cumulative_weights: np.ndarray | None, bin_count: int
) -> np.ndarray:
    """Return the edges of at most `bin_count` bins of about equal weight."""
    edges = _compute_quantile_edges(values, cumulative_weights, bin_count)
    if len(edges) == bin_count - 1:
        return edges
    distinct, weights = _weigh_distinct_values(values, cumulative_weights)
    if len(distinct) <= bin_count:
        return _compute_midpoints(distinct[:-1], distinct[1:])
    return _compute_capped_edges(distinct, weights, bin_count)


def _weigh_distinct_values(
    values: np.ndarray, cumulative_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    ends = np.append(np.flatnonzero(values[1:] != values[:-1]), len(values) - 1)
    cumulative = ends + 1.0 if cumulative_weights is None else cumulative_weights[ends]
    return values[ends], np.maximum(np.diff(cumulative, prepend=0), _MIN_WEIGHT)


def _add_outer_bins(edges: np.ndarray, distinct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add a bin beyond each finite end, for values too rare to be sampled, such as a flag's 1."""
    if np.isfinite(minimum := distinct[0]):
        with np.errstate(over="ignore"):
            edge = min(np.nextafter(minimum, -np.inf), minimum - _MIN_GAP)
        edges, distinct = np.append(edge, edges), np.append(np.nan, distinct)
    if np.isfinite(maximum := distinct[-1]):
        edges, distinct = np.append(edges, maximum), np.append(distinct, np.nan)
    return edges, distinct


def _compute_quantile_edges(
    values: np.ndarray, cumulative_weights: np.ndarray | None, bin_count: int
) -> np.ndarray:
    """Return the distinct quantiles that divide the rows into `bin_count` equal weights."""
    total = len(values) if cumulative_weights is None else cumulative_weights[-1]
    lower, upper = _find_rows(cumulative_weights, np.arange(1, bin_count) * total / bin_count)
    return np.unique(_compute_midpoints(values[lower], values[upper]))


def _find_rows(cumulative_weights: np.ndarray | None, ranks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the first rows whose cumulative weights reach `ranks`, and the first beyond them."""
    if cumulative_weights is None:
        return np.ceil(ranks).astype(np.intp) - 1, ranks.astype(np.intp)
    return cumulative_weights.searchsorted(ranks), cumulative_weights.searchsorted(ranks, "right")


def _compute_capped_edges(distinct: np.ndarray, weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Return quantile edges for which no value weighs more than two bins.

    A frequent value thus gets an edge on each side, and the other values get the remaining bins.
    """
    cap = _find_weight_cap(weights, bin_count)
    weights = np.minimum(weights, cap)
    centers = weights.cumsum() - weights / 2
    indices = centers.searchsorted(np.arange(1, bin_count) * cap / 2).clip(1, len(distinct) - 1)
    return np.unique(_compute_midpoints(distinct[indices - 1], distinct[indices]))


def _find_weight_cap(weights: np.ndarray, bin_count: int) -> float:
    """Return the weight of two of `bin_count` equal bins, once no value weighs more than that."""
    descending, capped_counts = np.sort(weights)[::-1], np.arange((bin_count + 1) // 2)
    remainders = descending[::-1].cumsum()[::-1][capped_counts]
    caps = 2 * remainders / (bin_count - 2 * capped_counts)
    return caps[np.argmax(descending[capped_counts] <= caps)]


def _compute_midpoints(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return edges below +inf, each at least `lower` and below any greater `upper`."""
    lower, upper = lower.astype(np.float64), upper.astype(np.float64)
    with np.errstate(invalid="ignore"):
        midpoints = lower / 2 + upper / 2
    midpoints = np.where((lower <= midpoints) & (midpoints < upper), midpoints, lower)
    largest = np.finfo(np.float64).max
    return np.where(upper == np.inf, largest, midpoints) + 0.0
