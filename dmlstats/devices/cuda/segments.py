"""Launchers that build, sort and search segments.

The order within a segment varies from run to run, so weights are summed only as integers.
"""

from typing import NamedTuple, Self

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    get_multiprocessor_count,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.kernel_api.quantiles import Segments, get_starts

# `RankQuery` and `SCATTER_ITEMS` of segments.cu.
_RANK_QUERY = np.dtype([("start", "i8"), ("stop", "i8"), ("rank", "f8"), ("scale", "f8")])
_SCATTER_ITEMS = 16
# A segment's quantized weights sum to between 2**61 and 2**62, so that twice the sum fits.
_QUANTIZED_BITS = 62
# A separate sort of a segment has the fixed cost of sorting this many values with their indices.
_SORT_OVERHEAD_VALUES = 2**17
# A radix selection in which a multiprocessor reads up to this many values is faster than any sort.
_MAX_CHEAP_SELECTION = 2**20


class SegmentList(NamedTuple):
    """Values in no order, with their weights and their segments. Segment -1 marks a gap."""

    values: Array
    weights: Array | None
    indices: Array

    @classmethod
    def allocate(cls, capacity: int, dtype: np.dtype, has_weights: bool) -> Self:
        weights = cupy.empty(capacity, np.float64) if has_weights else None
        return cls(cupy.empty(capacity, dtype), weights, cupy.empty(capacity, np.int32))

    def scatter_to_segments(self, length: int, weight_sums: np.ndarray) -> Segments:
        """Return the first `length` entries as segments, whose `weight_sums` are known."""

        def launch_scatter(cursors: Array, values: Array | None, weights: Array | None) -> None:
            instance = format_instance_name("scatter_to_segments", self.values.dtype)
            if block_count := -(-length // (THREADS * _SCATTER_ITEMS)):
                arguments = length, *self, len(weight_sums), cursors, values, weights
                launch(instance, (block_count,), *arguments)

        if self.weights is None:
            counts = weight_sums.astype(np.int64)
        else:
            cursors = cupy.zeros(len(weight_sums), np.uint64)
            launch_scatter(cursors, None, None)
            counts = cursors.get().astype(np.int64)
        starts = get_starts(counts)
        values = cupy.empty(int(starts[-1]), self.values.dtype)
        weights = None if self.weights is None else cupy.empty(len(values), np.float64)
        launch_scatter(cupy.asarray(starts.view(np.uint64)), values, weights)
        return Segments(values, weights, counts, weight_sums)


def _plan_strided_grid(element_count: int) -> tuple[int]:
    return (count_row_blocks(element_count, THREADS, blocks_per_sm=8),)


def copy_segments(
    source: Array, starts: np.ndarray, target_starts: np.ndarray, target: Array
) -> None:
    launch(
        format_instance_name("copy_segments", target.dtype), _plan_strided_grid(len(source)),
        source.astype(target.dtype, copy=False), cupy.asarray(starts), len(target_starts),
        cupy.asarray(target_starts), target,
    )  # fmt: skip


def _compute_scales(weight_sums: np.ndarray) -> np.ndarray:
    """Return the power of two by which each segment's weights are multiplied before rounding."""
    return np.ldexp(1.0, np.minimum(_QUANTIZED_BITS - np.frexp(weight_sums)[1], 1023))


def _accumulate_weights(weights: Array | None, starts: np.ndarray, scales: np.ndarray) -> Array:
    """Return the `prefix_sums` of segments.cu."""
    if weights is None:
        return None
    quantized = cupy.zeros(len(weights) + 1, np.uint64)
    launch(
        "quantize_weights", _plan_strided_grid(len(weights)), weights, cupy.asarray(starts),
        len(scales), cupy.asarray(scales), quantized[1:],
    )  # fmt: skip
    return quantized.cumsum()


def sum_squared_weights(segments: Segments) -> np.ndarray:
    if segments.weights is None:
        return segments.counts.astype(np.float64)
    scales, squares = _compute_scales(segments.weight_sums**2), segments.weights * segments.weights
    prefix_sums = _accumulate_weights(squares, segments.starts, scales)
    return np.diff(prefix_sums[cupy.asarray(segments.starts)].get()) / scales


def _reorder_range(segments: Segments, value_range: slice, order: Array) -> None:
    for array in segments.values, segments.weights:
        if array is not None:
            array[value_range] = array[value_range][order]


def sort_segments[S: Segments](segments: S, indices: np.ndarray, threads: int) -> S:
    # CuPy's sort along an axis is a merge sort, but that of a whole array is a radix sort.
    values, starts = segments.values, segments.starts
    indices = indices[segments.counts[indices] > 1]
    if len(indices) > 4 + len(values) // _SORT_OVERHEAD_VALUES:
        order = cupy.argsort(values)
        keys = cupy.searchsorted(cupy.asarray(starts), order, side="right").astype(np.int32)
        _reorder_range(segments, slice(None), order[cupy.argsort(keys, kind="stable")])
        return segments
    for segment in map(slice, starts[indices].tolist(), starts[indices + 1].tolist()):
        if segments.weights is None:
            values[segment].sort()
        else:
            _reorder_range(segments, segment, cupy.argsort(values[segment]))
    return segments


def _upload_queries(segments: Segments, indices: np.ndarray, ranks: np.ndarray) -> Array:
    queries, rows = np.empty(ranks.shape, _RANK_QUERY), indices[:, None]
    scales = 1.0 if segments.weights is None else _compute_scales(segments.weight_sums[rows])
    queries["start"], queries["stop"] = segments.starts[rows], segments.starts[rows + 1]
    with np.errstate(over="ignore"):
        queries["rank"], queries["scale"] = np.fmin(np.fmax(ranks * scales, 0), 2.0**63), scales
    return cupy.asarray(queries.view(np.int64))


def _take_ranks(
    segments: Segments, indices: np.ndarray, ranks: np.ndarray, multiple_count: int
) -> Array:
    """Return the sorted segments' values at `multiple_count` odd multiples of each rank."""
    scales = _compute_scales(segments.weight_sums)
    prefix_sums = _accumulate_weights(segments.weights, segments.starts, scales)
    positions = cupy.empty((len(indices), ranks.shape[1] * multiple_count), np.int64)
    launch(
        "find_ranks", plan_element_grid(positions.size), _upload_queries(segments, indices, ranks),
        ranks.size, int(multiple_count), prefix_sums, positions,
    )  # fmt: skip
    return segments.values[positions]


def take_evenly_spaced(segments: Segments, indices: np.ndarray, sample_size: int) -> Array:
    totals = segments.counts if segments.weights is None else segments.weight_sums
    return _take_ranks(segments, indices, totals[indices, None] / (2 * sample_size), sample_size)


def select_ranks(
    segments: Segments, indices: np.ndarray, ranks: np.ndarray, threads: int
) -> np.ndarray:
    if ranks.size == 0:
        return np.empty(ranks.shape)
    counts, values = segments.counts[indices], segments.values
    # Each rank has a block that reads its whole segment, so a sort is faster for very few segments
    # or very many ranks.
    read_count = max(counts.max(), counts.sum() * ranks.shape[1] // get_multiprocessor_count())
    if read_count > max(counts.sum() // 4, _MAX_CHEAP_SELECTION):
        results = _take_ranks(sort_segments(segments, indices, threads), indices, ranks, 1)
        return results.get().astype(np.float64)
    # A thread then has 32 values or more, which outweighs a round's fixed cost.
    block_size = min(max(1 << int(counts.max() // 64).bit_length(), 64), 1024)
    results = cupy.empty(ranks.shape, values.dtype)
    launch(
        format_instance_name("select_ranks", values.dtype), (ranks.size,),
        _upload_queries(segments, indices, ranks), values, segments.weights, results,
        threads=block_size, shared_bytes=16 * block_size,
    )  # fmt: skip
    return results.get().astype(np.float64)


def compute_u_statistics(segments: Segments, index: int, other_indices: np.ndarray) -> np.ndarray:
    scales, doubled_statistics = (
        _compute_scales(segments.weight_sums),
        cupy.zeros(len(other_indices), np.uint64),
    )
    launch(
        format_instance_name("compute_u_statistics", segments.values.dtype),
        (*_plan_strided_grid(int(segments.counts[index])), len(other_indices)), segments.values,
        _accumulate_weights(segments.weights, segments.starts, scales),
        cupy.asarray(segments.starts), int(index), cupy.asarray(other_indices, np.int64),
        doubled_statistics,
    )  # fmt: skip
    if segments.weights is None:
        return doubled_statistics.get() / 2
    return doubled_statistics.get() / 2 / scales[index] * segments.weight_sums[other_indices]
