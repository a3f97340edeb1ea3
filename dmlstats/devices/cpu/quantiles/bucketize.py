"""Histograms and quantile buckets: the weight on and between edges, and collected values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.loaders.in_place import FLOAT64, ITEM_SIZES, iterate_spans
from dmlstats.devices.cpu.loaders.tiles import allocate_float64_tile, get_tile_capacity, load_tile
from dmlstats.devices.cpu.moments.grouped_sums import CpuGroupKernels
from dmlstats.devices.cpu.quantiles.bucketize_simd import (
    BELOW,
    INSIDE,
    MISSING,
    ON_HIGH,
    ON_LOW,
    ROWS,
    count_brackets,
)
from dmlstats.devices.cpu.quantiles.group_values import (
    collect_all_values,
    gather_segments,
    sort_rows_by_group,
)
from dmlstats.devices.cpu.quantiles.segments import scatter_to_segments
from dmlstats.devices.kernel_api.quantiles import (
    BucketResult,
    QuantileKernels,
    Segments,
    convert_buckets_to_bins,
    sum_collected_weights,
)

# With more brackets, or fewer rows per group, a binary search is faster than SIMD comparisons.
_MAX_BRACKETS, _MIN_GROUP_ROWS = 40, 32
# Capacity for collected values is reserved for this many elements at a time.
_CHUNK_ELEMENTS = 2**20
# Rows are sorted by group in chunks that fit in the cache, but have this many rows per group.
_SORT_CHUNK_ELEMENTS, _SORT_ROWS_PER_GROUP = 2**18, 256


def bucketize(
    columns: Columns,
    edges: np.ndarray,
    collect_mask: np.ndarray,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    expected_fraction: float = 1.0,
) -> BucketResult:
    group_count, _, edge_count = edges.shape
    if edge_count == 0 and collect_mask.all():
        return collect_all_values(columns, weights, groups, group_count)
    # A bracket is a collected bucket with its two edges, or one edge if nothing is collected.
    is_paired = edge_count % 2 == 0 and (collect_mask == np.arange(edge_count + 1) % 2).all()
    edges_per_bracket = 2 if is_paired else 1
    if (
        weights is None
        and (is_paired or not collect_mask.any())
        and 0 < edge_count <= _MAX_BRACKETS * edges_per_bracket
        and 0 < group_count * _MIN_GROUP_ROWS <= columns.n_rows
    ):
        buffers = _AppendBuffers(columns, np.int32, np.float64)
        bucket_weights = _count_by_brackets(columns, edges, edges_per_bracket, groups, buffers)
        min_weights = np.ones(edges.shape[:2])
    else:
        buffers = _AppendBuffers(columns, np.int32, np.float64, np.float64)
        bucket_weights, min_weights = _weigh_by_search(
            columns, edges, collect_mask, weights, groups, buffers
        )
    indices, values, *value_weights = buffers.arrays
    weight_sums = sum_collected_weights(bucket_weights, collect_mask)
    counts = (
        weight_sums.astype(np.int64)
        if weights is None
        else np.bincount(indices, minlength=len(weight_sums))
    )
    segment_weights = (
        None if weights is None else scatter_to_segments(value_weights[0], indices, counts)
    )
    collected = Segments(
        scatter_to_segments(values, indices, counts), segment_weights, counts, weight_sums
    )
    return BucketResult(bucket_weights, min_weights, collected)


class _AppendBuffers:
    """Arrays of equal length that kernels append to. Unwritten capacity uses no physical memory."""

    def __init__(self, columns: Columns, *dtypes: type) -> None:
        self._max_length = columns.n_rows * columns.n_columns
        self._buffers: list[np.ndarray] = [np.empty(0, dtype) for dtype in dtypes]
        self.length = 0

    @property
    def arrays(self) -> list[np.ndarray]:
        return [buffer[: self.length] for buffer in self._buffers]

    def reserve(self, extra_length: int) -> list[np.ndarray]:
        """Return the free ranges of the buffers, with capacity for `extra_length` values."""
        if self.length + extra_length > len(self._buffers[0]):
            capacity = min(2 * (self.length + max(extra_length, _CHUNK_ELEMENTS)), self._max_length)
            for index, array in enumerate(self.arrays):
                self._buffers[index] = np.empty(capacity, array.dtype)
                self._buffers[index][: self.length] = array
        return [buffer[self.length :] for buffer in self._buffers]


def _count_by_brackets(
    columns: Columns,
    edges: np.ndarray,
    edges_per_bracket: int,
    groups: np.ndarray | None,
    buffers: _AppendBuffers,
) -> np.ndarray:
    """Return the bucket counts, and append each collected value's segment index and value."""
    group_count, column_count, edge_count = edges.shape
    bounds = np.empty((group_count * column_count, edge_count // edges_per_bracket, 2))
    bounds[...] = edges.reshape(len(bounds), -1, edges_per_bracket)
    counts = np.zeros((*bounds.shape[:2], 6), np.int64)
    span_tables = (
        (spans for _, spans in iterate_spans(columns, -(-_CHUNK_ELEMENTS // column_count)))
        if groups is None
        else _iterate_group_spans(columns, as_read_only(groups, np.int64), group_count)
    )
    for spans in span_tables:
        max_collected = spans[:, 3] @ (spans[:, 6] - spans[:, 5]) if edges_per_bracket == 2 else 0
        buffers.length += count_brackets(spans, bounds, counts, *buffers.reserve(max_collected))
    ascending_fields = [BELOW, ON_LOW, INSIDE, ON_HIGH][: 2 * edges_per_bracket]
    cumulative = counts[..., ascending_fields].cumsum(axis=2).reshape(len(bounds), -1)
    row_counts = counts[:, 0, ROWS]
    cumulative = np.column_stack([cumulative, row_counts - counts[:, 0, MISSING], row_counts])
    # The count below a repeated edge is less than the count up to its first occurrence.
    bucket_counts = np.diff(np.maximum.accumulate(cumulative, axis=1), prepend=0.0)
    return bucket_counts.reshape(group_count, column_count, -1)


def _iterate_group_spans(
    columns: Columns, groups: np.ndarray, group_count: int
) -> Iterator[np.ndarray]:
    """Copy chunks of rows in the order of their groups, and yield span tables of the copies."""
    layout, column_count, panel = columns.build_layout(), columns.n_columns, columns.panels[0]
    step = min(
        max(_SORT_CHUNK_ELEMENTS // column_count, group_count * _SORT_ROWS_PER_GROUP), len(groups)
    )
    is_contiguous = (
        panel.shape[1] == column_count and panel.flags.c_contiguous and panel.flags.aligned
    )
    is_row_major = is_contiguous and layout[0, 4] < len(ITEM_SIZES)
    copy = np.empty((step, column_count), panel.dtype if is_row_major else np.float64)
    spans = np.empty((group_count, 7), np.int64)
    spans[:, 2], spans[:, 4] = (layout[0, 4], column_count) if is_row_major else (FLOAT64, 1)
    spans[:, 5:] = (np.arange(group_count)[:, None] + [0, 1]) * column_count
    for start in range(0, len(groups), step):
        order, starts = sort_rows_by_group(groups[start : start + step], group_count)
        if is_row_major:  # Copying whole rows is much faster than copying single values.
            panel.take(order + start, axis=0, out=copy[: len(order)], mode="clip")
        else:
            gather_segments(layout, order + start, starts, column_count, copy.ravel())
        spans[:, 0], spans[:, 3] = copy.ctypes.data + starts[:-1] * copy.strides[0], np.diff(starts)
        spans[:, 1] = spans[:, 3] * copy.itemsize
        yield spans


def _weigh_by_search(
    columns: Columns,
    edges: np.ndarray,
    collect_mask: np.ndarray,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    buffers: _AppendBuffers,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `bucket_weights` and `min_weights`, and append segment indices, values and weights."""
    (group_count, column_count, edge_count), total_rows = edges.shape, columns.n_rows
    # NaN pads each segment's edges to a power of two: no comparison with it is true.
    padded_edges = np.full((group_count, column_count, 1 << edge_count.bit_length()), np.nan)
    padded_edges[..., :edge_count] = edges
    results = (
        np.zeros((group_count, column_count, 2 * edge_count + 2)),
        np.ones((group_count, column_count)),
    )
    step = max(1, min(total_rows, max(512, _CHUNK_ELEMENTS // column_count)))
    table = (
        columns.build_layout(),
        allocate_float64_tile(columns),
        as_read_only(weights, np.float64),
        as_read_only(groups, np.int64),
    )
    buckets = padded_edges, np.array(collect_mask, order="C"), edge_count.bit_length()
    for start in range(0, total_rows if group_count else 0, step):
        stop = min(start + step, total_rows)
        collected = buffers.reserve((stop - start) * column_count * bool(collect_mask.any()))
        buffers.length += _search_tiles(start, stop, *table, *buckets, *results, *collected)
    return results


@kernel
def _search_tiles(
    first_row: int,
    stop_row: int,
    layout: np.ndarray,
    tile: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    edges: np.ndarray,
    collect_mask: np.ndarray,
    search_depth: int,
    bucket_weights: np.ndarray,
    min_weights: np.ndarray,
    out_segments: np.ndarray,
    out_values: np.ndarray,
    out_weights: np.ndarray,
) -> int:
    """Find each value's bucket by a binary search of `edges`, and return the collected count.

    Each step is a separate loop over a tile's rows, so that no load waits for the address of an
    earlier store.
    """
    (_, column_count, padded_count), interval_count, collected_count = (
        edges.shape,
        collect_mask.shape[2],
        0,
    )
    flat_edges, flat_buckets, flat_mask = (
        edges.ravel(),
        bucket_weights.ravel(),
        collect_mask.ravel(),
    )
    flat_min_weights, row_weights, one = min_weights.ravel(), tile[column_count], np.uint64(1)
    first_segments, buckets = (
        np.zeros(len(row_weights), np.int64),
        np.zeros(len(row_weights), np.uint64),
    )
    zero_shift = np.zeros(column_count)
    for start in range(first_row, stop_row, get_tile_capacity(tile)):
        row_count, min_weight = min(get_tile_capacity(tile), stop_row - start), 1.0
        load_tile(layout, start, row_count, zero_shift, 1.0, tile)
        for r in range(row_count):
            group = groups[start + r] if len(groups) else 0
            first_segments[r] = max(group, 0) * column_count
            row_weights[r] = 0 if group < 0 else weights[start + r] if len(weights) else 1.0
            min_weight = min(min_weight, row_weights[r]) if row_weights[r] > 0 else min_weight
        for j in range(column_count):
            for r in range(row_count):
                value, segment = tile[j, r], first_segments[r] + j
                index, level = np.uint64(segment * padded_count), np.uint64(search_depth)
                while level:
                    level -= one
                    # A product would compile to a branch, which random values mispredict.
                    index += np.uint64(flat_edges[index + (one << level) - one] < value) << level
                bucket = 2 * (np.int64(index) + segment * (interval_count - padded_count)) + (
                    flat_edges[index] == value
                )
                buckets[r] = bucket + np.isnan(value) * (2 * interval_count - 1)
            for r in range(row_count):
                flat_buckets[buckets[r]] += row_weights[r]
            for r in range(row_count if min_weight < 1 else 0):
                segment = first_segments[r] + j
                if 0 < row_weights[r] < flat_min_weights[segment] and not np.isnan(tile[j, r]):
                    flat_min_weights[segment] = row_weights[r]
            for r in range(row_count if len(out_values) else 0):
                if flat_mask[buckets[r] >> one] & (buckets[r] & one == 0) & (row_weights[r] > 0):
                    index = np.uint64(collected_count)
                    out_values[index], out_segments[index] = tile[j, r], first_segments[r] + j
                    out_weights[index] = row_weights[r]
                    collected_count += 1
    return collected_count


class CpuQuantileKernels(QuantileKernels):
    bucketize = staticmethod(bucketize)

    def sum_bin_weights(self, columns: Columns, edges: np.ndarray, weights: Array | None) -> Array:
        collect_mask = np.zeros((1, len(edges), edges.shape[1] + 1), bool)
        buckets = bucketize(columns, edges[None], collect_mask, weights, None).bucket_weights[0]
        return convert_buckets_to_bins(buckets, edges)

    def sum_grid_weights(
        self, columns: Columns, edges: tuple[np.ndarray, np.ndarray], weights: Array | None
    ) -> Array:
        cell_count = (len(edges[0]) - 1) * (len(edges[1]) - 1)
        cell_indices: Any = 0
        is_inside: Any = True
        is_missing: Any = False
        for panel, axis_edges in zip(columns.panels, edges, strict=True):
            values = panel[:, 0].astype(np.float64, copy=False)
            low, high, bin_count = axis_edges[0], axis_edges[-1], len(axis_edges) - 1
            is_in_range = (values >= low) & (values <= high)
            positions = (np.where(is_in_range, values, low) - low) / ((high - low) / bin_count)
            cell_indices = cell_indices * bin_count + np.minimum(
                positions.astype(np.int64), bin_count - 1
            )
            is_inside, is_missing = is_in_range & is_inside, np.isnan(values) | is_missing
        cell_indices = np.where(is_inside, cell_indices, is_missing.astype(np.int64) + cell_count)
        return CpuGroupKernels().sum_group_weights(cell_indices, cell_count + 2, weights)

    def draw_stratified_rows(self, row_count: int, step: int, offset: int) -> np.ndarray:
        rows = np.arange(0, row_count, step)
        rows += np.random.default_rng([offset, row_count]).integers(step, size=len(rows))
        return rows[rows < row_count]
