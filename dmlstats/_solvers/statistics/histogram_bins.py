"""Histograms of one or two columns, and the selection of bin edges for plots."""

from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.quantiles.bucket_counts import (
    BucketSpec,
    BucketSummary,
    split_into_dense_chunks,
)
from dmlstats._summaries.quantiles.sketch import Capacity
from dmlstats.devices.kernel_api.quantiles import convert_buckets_to_bins

# The edges, their padded copies, and the weights on and between them.
BYTES_PER_BIN = 128
_SKETCH_SIZE = 2**14
_QUANTILE_COUNT = 2000
# The fraction of the rows at each end that may be omitted, if that shortens the axis much.
_TAIL_FRACTION = 0.005
# Larger values count as infinite, since a span of them could overflow.
MAX_FINITE_VALUE = 1e300


@dataclass(frozen=True)
class Histogram:
    """The weight in each bin of one or two columns, outside the bins, and of missing values."""

    edges: tuple[np.ndarray, ...]
    counts: np.ndarray
    outside: float
    missing: float


def compute_histograms(
    rows: LazyRows, bins: int | None, ranges: np.ndarray | None
) -> Algorithm[list[Histogram]]:
    """Return a histogram of each column. With `ranges`, a row for each column, in one pass."""
    edges = yield from _choose_edges(rows, bins, ranges, ndim=1)
    edge_count = max(map(len, edges))
    padded = np.array([_extend_edges(close_last_bin(e), edge_count) for e in edges])
    sums = yield from rows.reduce(partial(summarize_bins, edges=padded))

    return [
        Histogram((e,), weights[1 : len(e)], weights[0] + weights[len(e) : -1].sum(), weights[-1])
        for e, weights in zip(edges, sums.values, strict=True)
    ]


def _extend_edges(edges: np.ndarray, edge_count: int) -> np.ndarray:
    """Continue evenly spaced edges to `edge_count`, since a GPU finds bins faster among those."""
    spacing = (edges[-1] - edges[0]) / (len(edges) - 1)
    return np.append(edges, edges[-1] + spacing * np.arange(1, edge_count - len(edges) + 1))


def compute_joint_histogram(
    rows: LazyRows, bins: int | None, ranges: np.ndarray | None
) -> Algorithm[Histogram]:
    """Return the histogram of a pair of columns, each of which is a separate panel."""
    x, y = yield from _choose_edges(rows, bins, ranges, ndim=2)
    weights = (yield from rows.reduce(partial(summarize_grid, edges=(x, y)))).values
    return Histogram((x, y), weights[:-2].reshape(len(x) - 1, -1), *weights[-2:])


def _choose_edges(
    rows: LazyRows, bins: int | None, ranges: np.ndarray | None, ndim: int
) -> Algorithm[list[np.ndarray]]:
    if ranges is not None:
        return [np.linspace(low, high, (bins or 50 * ndim) + 1) for low, high in ranges]
    capacity = Capacity(_SKETCH_SIZE * rows.n_features)
    spec = BucketSpec.collect_all(rows.n_features, False, capacity, rows.is_in_memory)
    total_rows = rows.n_rows if rows.is_in_memory else None
    summarize = partial(BucketSummary.from_sample, spec=spec, total_rows=total_rows)
    summary, extremes = yield from run_in_shared_passes(
        [rows.reduce(summarize), rows.reduce(MinMax.from_block)]
    )
    segments = np.flatnonzero(summary.sketch.counts)
    points = np.full((rows.n_features, _QUANTILE_COUNT), np.nan)
    quantiles = summary.sketch.take_evenly_spaced(segments, _QUANTILE_COUNT)
    points[segments] = summary.sketch.device.to_host(quantiles)
    # Rice's rule, doubled for a grid, where noise is less visible in colors than in bar heights.
    bins = bins or ndim * int(np.clip(2 * np.cbrt(extremes.n_rows), 10, 60))
    return list(
        map(partial(_choose_column_edges, bins), points, extremes.minimum, extremes.maximum)
    )


def _choose_column_edges(
    bins: int, points: np.ndarray, minimum: float, maximum: float
) -> np.ndarray:
    """Return edges for a column, given its values at evenly spaced ranks, and its extremes."""
    points = np.hstack([minimum, points, maximum])
    points = points[abs(points) < MAX_FINITE_VALUE]
    if len(points) == 0:
        return np.array([0.0, 1.0])
    low, high = _get_inlier_range(points, minimum, maximum)
    # Narrower bins would have edges that floats cannot tell apart.
    min_bin_width = 4 * np.spacing(max(abs(low), abs(high)))
    if low == high:
        return low + max(0.5, min_bin_width) * np.array([-1, 1])
    if min_bin_width < 1 and (points == points.round()).all():
        # Every bin holds equally many integers, or the bar heights would alternate.
        low, high = np.floor(low), np.ceil(high)
        bin_width = np.ceil((high - low + 1) / bins)
        return low - 0.5 + bin_width * np.arange((high - low) // bin_width + 2)
    return np.linspace(low, high, int(np.clip((high - low) / min_bin_width, 1, bins)) + 1)


def _get_inlier_range(points: np.ndarray, minimum: float, maximum: float) -> tuple[float, float]:
    """Return the range of the sorted points, without tails that would compress the other values."""
    # Use distinct values, so that neither a common value nor a code such as -9999 sets the scale.
    deciles = np.quantile(np.unique(points), [0.1, 0.9], method="nearest")
    max_distance = 10 * (deciles[1] - deciles[0])
    inliers = points[(points >= deciles[0] - max_distance) & (points <= deciles[1] + max_distance)]
    low, high = np.quantile(inliers, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], method="nearest")
    if (span := high - low) == 0:
        return inliers[0], inliers[-1]
    return (
        minimum if low - minimum <= span / 2 else low - span / 5,
        maximum if maximum - high <= span / 2 else high + span / 5,
    )


def close_last_bin(edges: np.ndarray) -> np.ndarray:
    """Return edges whose last half-open bin includes a finite `edges[..., -1]`."""
    return np.concatenate([edges[..., :-1], np.nextafter(edges[..., -1:], np.inf)], axis=-1)


def summarize_bins(block: Block, edges: np.ndarray) -> ArraySum:
    """Return the result of `Device.sum_bin_weights` for `edges[column]`."""
    chunk_sums = (
        block.device.sum_bin_weights(
            columns, edges, None if block.weights is None else block.weights[rows]
        )
        for rows, columns in split_into_dense_chunks(block.X)
    )
    return ArraySum(reduce(np.add, chunk_sums))


def summarize_grouped_bins(block: Block, edges: np.ndarray) -> GroupSums:
    """Return the flattened result of `summarize_bins` for each group of the block's keys."""
    column_count, edge_count = edges.shape
    group_count = min(prod(len(key.values) for key in block.keys), block.X.n_rows)
    check_memory_limit(
        BYTES_PER_BIN * group_count * edges.size,
        f"Histograms of up to {group_count:,} groups with {edges.size:,} bin edges each",
        "Use fewer groups, bins or columns.",
    )
    spec = BucketSpec(edges[None], np.zeros((1, column_count, edge_count + 1), bool), True)
    summary = BucketSummary.from_block(block, spec)
    sums = convert_buckets_to_bins(summary.bucket_weights, edges)
    return GroupSums(summary.groups, sums.reshape(len(sums), column_count * (edge_count + 2)))


def summarize_grid(block: Block, edges: tuple[np.ndarray, np.ndarray]) -> ArraySum:
    """Return the result of `Device.sum_grid_weights` for a block of two one-column panels."""
    if block.X.n_rows == 0:
        return ArraySum(np.zeros((len(edges[0]) - 1) * (len(edges[1]) - 1) + 2))
    return ArraySum(block.device.sum_grid_weights(block.X, edges, block.weights))
