"""Kernels on segments: segment s of a flat array is `starts[s]:starts[s + 1]`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.quantiles.quickselect import select_values
from dmlstats.devices.cpu.quantiles.ranks import sort_with_order, sum_slices
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.kernel_api.quantiles import SegmentKernels, Segments, get_starts

MIN_THREADED_VALUES = 2**17
# From this many ranks in a segment, NumPy's vectorized sort is faster than selection.
_MIN_SORTED_RANKS = 128


def scatter_to_segments(array: np.ndarray, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the array ordered by the segment `indices`, of which segment s has `counts[s]`."""
    out = np.empty(len(array))
    _scatter_values(
        as_read_only(array, np.float64), as_read_only(indices, np.int32), get_starts(counts), out
    )
    return out


@kernel
def _scatter_values(
    values: np.ndarray, indices: np.ndarray, cursors: np.ndarray, out: np.ndarray
) -> None:
    next_segment = indices[0] if len(indices) else 0
    for i in range(len(values)):
        # Loaded one iteration early, or it would wait for the address of the store before it.
        segment = np.uint64(next_segment)
        next_segment = indices[np.uint64(min(i + 1, len(indices) - 1))]
        cursor, value = cursors[segment], values[i]
        cursors[segment], out[np.uint64(cursor)] = cursor + 1, value


@kernel
def _copy_segments(
    source: np.ndarray, starts: np.ndarray, target_starts: np.ndarray, target: np.ndarray
) -> None:
    for segment in range(len(target_starts)):
        if target_starts[segment] >= 0:
            start, target_start = np.uint64(starts[segment]), np.uint64(target_starts[segment])
            for i in range(np.uint64(starts[segment + 1]) - start):
                target[target_start + i] = source[start + i]


@kernel
def find_ranks(
    weights: np.ndarray, starts: np.ndarray, indices: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Return the offset in `indices[i]` at which the cumulative weight exceeds `ranks[i, k]`.

    Beyond the total, that is the last offset with any weight. It is fastest for ascending ranks.
    """
    out = np.empty(ranks.shape, np.int64)
    for i, index in enumerate(indices):
        segment = weights[starts[index] : starts[index + 1]]
        last = len(segment) - 1
        while last > 0 and segment[last] == 0:
            last -= 1
        offset, weight_before = 0, 0.0
        for k in range(ranks.shape[1]):
            while offset > 0 and weight_before > ranks[i, k]:
                offset -= 1
                weight_before -= segment[offset]
            while offset < last and (
                segment[offset] == 0 or weight_before + segment[offset] <= ranks[i, k]
            ):
                weight_before += segment[offset]
                offset += 1
            out[i, k] = offset
    return out


@kernel
def _compute_u_statistic(
    values: np.ndarray, weights: np.ndarray, starts: np.ndarray, index: int, other: int
) -> float:
    lower = upper = starts[other]
    stop, is_weighted = starts[other + 1], len(weights) > 0
    lower_weight = upper_weight = statistic = 0.0
    for i in range(starts[index], starts[index + 1]):
        while upper < stop and values[upper] <= values[i]:
            upper_weight += weights[upper] if is_weighted else 1.0
            upper += 1
        if upper > lower and values[upper - 1] < values[i]:
            lower, lower_weight = upper, upper_weight
        while lower < upper and values[lower] < values[i]:
            lower_weight += weights[lower] if is_weighted else 1.0
            lower += 1
        statistic += (lower_weight + upper_weight) * (weights[i] if is_weighted else 1.0)
    return statistic / 2


def _require_writable[S: Segments](segments: S) -> S:
    """Return the segments, with copies of both arrays if either is read-only or unaligned."""
    values, weights = segments.values, segments.weights
    if values.flags.behaved and (weights is None or weights.flags.behaved):
        return segments
    weights = None if weights is None else weights.copy()
    return replace(segments, values=values.copy(), weights=weights)


def _run_in_ranges(
    process: Callable[[slice], None], segments: Segments, index_count: int, threads: int
) -> None:
    """Call `process` on ranges that cover `range(index_count)`, in parallel for many values."""
    job_count = 1 if len(segments.values) < MIN_THREADED_VALUES or threads == 1 else 4 * threads
    bounds = pairwise(index_count * job // job_count for job in range(job_count + 1))
    list(run_in_order([partial(process, slice(*pair)) for pair in bounds], threads))


class CpuSegmentKernels(SegmentKernels):
    copy_segments = staticmethod(_copy_segments)

    def sum_squared_weights(self, segments: Segments) -> np.ndarray:
        if segments.weights is None:
            return segments.counts.astype(np.float64)
        return sum_slices(segments.weights**2, segments.starts)

    def sort_segments[S: Segments](self, segments: S, indices: np.ndarray, threads: int) -> S:
        segments = _require_writable(segments)
        values, weights, starts = segments.values, segments.weights, segments.starts

        def sort_range(span: slice) -> None:
            for segment in map(
                slice, starts[indices[span]].tolist(), starts[indices[span] + 1].tolist()
            ):
                if weights is None:
                    values[segment].sort()
                else:
                    values[segment], order = sort_with_order(values[segment])
                    weights[segment] = weights[segment][order]

        _run_in_ranges(sort_range, segments, len(indices), threads)
        return segments

    def take_evenly_spaced(
        self, segments: Segments, indices: np.ndarray, value_count: int
    ) -> np.ndarray:
        totals = segments.counts if segments.weights is None else segments.weight_sums
        ranks = totals[indices, None] / value_count * (np.arange(value_count) + 0.5)
        if segments.weights is None:
            offsets = ranks.astype(int)
        else:
            offsets = find_ranks(segments.weights, segments.starts, indices, ranks)
        return segments.values[segments.starts[indices, None] + offsets]

    def select_ranks(
        self, segments: Segments, indices: np.ndarray, ranks: np.ndarray, threads: int
    ) -> np.ndarray:
        segments = _require_writable(segments)
        ranks, out = np.fmax(ranks, 0, order="C"), np.empty(ranks.shape, segments.values.dtype)
        if segments.weights is None and ranks.shape[1] >= _MIN_SORTED_RANKS:
            offsets = np.minimum(ranks, segments.counts[indices, None] - 1).astype(np.intp)
            values = self.sort_segments(segments, indices, threads).values
            return values[segments.starts[indices, None] + offsets]
        weights = np.empty(0) if segments.weights is None else segments.weights
        select = partial(select_values, segments.values, weights, segments.starts)
        _run_in_ranges(
            lambda span: select(indices[span], ranks[span], ranks[span].argsort(), out[span]),
            segments,
            len(indices),
            threads,
        )
        return out

    def compute_u_statistics(
        self, segments: Segments, index: int, other_indices: np.ndarray
    ) -> np.ndarray:
        weights = np.empty(0) if segments.weights is None else segments.weights
        compute_statistic = partial(
            _compute_u_statistic, segments.values, weights, segments.starts, index
        )
        return np.array([0.0 if i == index else compute_statistic(i) for i in other_indices])
