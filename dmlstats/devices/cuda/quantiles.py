"""Launchers for histograms and exact quantiles."""

from typing import NamedTuple

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns, is_column_major
from dmlstats.devices.cuda.column_descriptors import Table, fold_rows
from dmlstats.devices.cuda.fixed_point import FixedPointFormat
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    get_max_shared_bytes,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.segments import SegmentList
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.cuda.thresholds import Thresholds
from dmlstats.devices.deferred import deliver_result
from dmlstats.devices.kernel_api.quantiles import (
    BucketResult,
    sum_collected_weights,
)

# `Mode` and `CHUNK_SIZE` of quantiles.cu.
_COUNTS, _SHARED_TABLES, _GLOBAL_TABLES = range(3)
_CHUNK_SIZE = 512
_BUCKET_LAYOUT, _GRID_AXIS = np.dtype("i4, i4, i4, i4, i4, i4"), np.dtype("f8, f8, f8, i8")
# The rest of a multiprocessor's shared memory serves as the L1 cache, which loads in flight need.
_MAX_TABLE_BYTES = 160 * 1024


def _is_row_major(columns: Columns) -> bool:
    """If not, loads coalesce when all of a block's threads read one quad."""
    widest = max(columns.panels, key=lambda panel: panel.shape[1])
    return isinstance(widest, cupy.ndarray) and widest.shape[1] > 1 and not is_column_major(widest)


def _choose_dtype(columns: Columns) -> np.dtype:
    return np.result_type(np.float32, *{panel.dtype for panel in columns.panels})


def _get_max_threads(mode: int, dtype: np.dtype) -> int:
    """Return `MAX_THREADS` of quantiles.cu."""
    if mode == _GLOBAL_TABLES:
        return 256
    return 768 if mode == _COUNTS and dtype == np.float32 else 512


class _LaunchPlan(NamedTuple):
    table: Table
    mode: int
    grid: tuple[int, int]
    threads: int
    layout: np.ndarray
    shared_bytes: int


class _Bucketizer:
    """The arguments of `bucketize` in quantiles.cu for one block."""

    def __init__(
        self,
        columns: Columns,
        thresholds: Thresholds,
        bucket_mask: np.ndarray | None,
        weights: Array | None,
        groups: Array | None,
    ) -> None:
        group_count, column_count, self._threshold_count = thresholds.values.shape
        self.dtype = thresholds.values.dtype
        self.format = FixedPointFormat.from_weights(weights, columns.n_rows)
        self.shape = group_count, column_count, thresholds.bucket_count
        self._collects = bucket_mask is not None
        self._weights = weights
        self._groups = None if groups is None else cupy.ascontiguousarray(groups)
        self._lookup_tables = [
            None if array is None else cupy.asarray(array, order="C")
            for array in (thresholds.values, thresholds.linear_maps, bucket_mask)
        ]
        views = fold_rows(columns) if weights is None and groups is None else [columns]
        self._plans = [self._plan_launch(view) for view in views if view.n_rows and group_count]

    def _plan_launch(self, columns: Columns) -> _LaunchPlan:
        table = Table.from_columns(columns, weights=self._weights)
        entry_bytes = self.dtype.itemsize + 4 * (self.format.limb_count + self._collects)
        segment_bytes = self._threshold_count * entry_bytes + 8 * (self._weights is not None)
        slot_bytes = 4 * self.shape[0] * segment_bytes
        max_slots = min(32, min(_MAX_TABLE_BYTES, get_max_shared_bytes()) // slot_bytes)
        has_row_inputs = self._weights is not None or self._groups is not None
        mode = _SHARED_TABLES if has_row_inputs or self.format.limb_count > 1 else _COUNTS
        if max_slots == 0:
            mode, max_slots, slot_bytes = _GLOBAL_TABLES, 32, 0
        max_slots = 1 << max_slots.bit_length() - 1
        max_quads = max_slots if _is_row_major(columns) else 1
        window_count = -(-table.quad_count // max_quads)
        window_quads = -(-table.quad_count // window_count)
        slot_count = max_slots // window_quads * window_quads
        threads = _get_max_threads(mode, self.dtype)
        tile_rows = 4 * (threads // window_quads)
        grid = window_count, count_row_blocks(table.row_count, tile_rows, window_count, 1)
        fields = (*self.shape, self._threshold_count, window_quads, slot_count)
        layout = np.array(fields, _BUCKET_LAYOUT)
        return _LaunchPlan(table, mode, grid, threads, layout, slot_count * slot_bytes)

    def allocate_list(self, expected_count: float) -> SegmentList:
        """Return a list with space for sampling error and for the unused ends of chunks."""
        warp_count = sum(plan.grid[0] * plan.grid[1] * plan.threads // 32 for plan in self._plans)
        capacity = int(1.125 * expected_count) + warp_count * _CHUNK_SIZE if self._collects else 0
        return SegmentList.allocate(capacity, self.dtype, self._weights is not None)

    def launch_kernels(self, sums: Array, *outputs: Array | int | None) -> None:
        for table, mode, grid, threads, layout, shared_bytes in self._plans:
            launch(
                format_instance_name("bucketize", self.dtype, mode), grid, table.argument, layout,
                self.format.argument, self._groups, *self._lookup_tables, sums, *outputs,
                threads=threads, shared_bytes=shared_bytes,
            )  # fmt: skip


def bucketize(
    columns: Columns,
    edges: np.ndarray,
    collect_mask: np.ndarray,
    weights: Array | None,
    groups: Array | None,
    expected_fraction: float = 1.0,
) -> BucketResult:
    thresholds, bucket_mask = Thresholds.from_bucket_edges(edges, _choose_dtype(columns)), None
    if collect_mask.any():
        bucket_mask = np.zeros((*edges.shape[:2], thresholds.bucket_count), bool)
        bucket_mask[..., :-1:2] = collect_mask
    bucketizer = _Bucketizer(columns, thresholds, bucket_mask, weights, groups)
    shape, limb_count = bucketizer.shape, bucketizer.format.limb_count
    min_weights = np.ones(shape[:2])
    min_weight_bits = None if weights is None else cupy.asarray(min_weights.view(np.uint64))
    entries = bucketizer.allocate_list(expected_fraction * columns.n_rows * columns.n_columns)
    while True:
        # One buffer, and so one copy to the host, holds the list's 64-bit length and the sums.
        buffer = cupy.zeros(2 + limb_count * min_weights.size * shape[2], np.uint32)
        length = buffer[:2].view(np.uint64)
        bucketizer.launch_kernels(
            buffer[2:], min_weight_bits, length, len(entries.values), *entries
        )
        host_buffer = buffer.get()
        list_length = int(host_buffer[:2].view(np.uint64)[0])
        if list_length <= len(entries.values):
            break
        del entries
        entries = SegmentList.allocate(list_length, bucketizer.dtype, weights is not None)
    bucket_weights = bucketizer.format.convert_to_float(host_buffer[2:].reshape(limb_count, *shape))
    if min_weight_bits is not None:
        min_weights = min_weight_bits.get().view(np.float64)
    weight_sums = sum_collected_weights(bucket_weights, collect_mask)
    collected = entries.scatter_to_segments(list_length, weight_sums)
    return BucketResult(bucket_weights, min_weights, collected)


def sum_bin_weights(columns: Columns, edges: np.ndarray, weights: Array | None) -> Array:
    thresholds = Thresholds.from_bin_edges(edges, _choose_dtype(columns))
    bucketizer = _Bucketizer(columns, thresholds, None, weights, None)
    sums = cupy.zeros((bucketizer.format.limb_count, *bucketizer.shape[1:]), np.uint32)
    min_weight_bits = None if weights is None else cupy.zeros(len(edges), np.uint64)
    bucketizer.launch_kernels(sums, min_weight_bits, None, 0, None, None, None)
    return bucketizer.format.convert_to_float(deliver_result(sums))


def sum_grid_weights(
    columns: Columns, edges: tuple[np.ndarray, np.ndarray], weights: Array | None
) -> Array:
    table = Table.from_columns(columns, weights=weights)
    sum_format = FixedPointFormat.from_weights(weights, table.row_count)
    axes = [
        np.array((e[0], e[-1], (e[-1] - e[0]) / (len(e) - 1), len(e) - 1), _GRID_AXIS)
        for e in edges
    ]
    cell_count = (len(edges[0]) - 1) * (len(edges[1]) - 1) + 2
    sums = cupy.zeros((sum_format.limb_count, cell_count), np.uint32)
    is_shared = sums.nbytes <= get_max_shared_bytes()
    blocks_per_sm = 1 if is_shared and sums.nbytes > get_max_shared_bytes(2) else 2
    launch(
        format_instance_name("sum_grid_weights", is_shared),
        (count_row_blocks(table.row_count, 8 * THREADS, blocks_per_sm=blocks_per_sm),),
        table.argument, *axes, sum_format.argument, sums, shared_bytes=sums.nbytes * is_shared,
    )  # fmt: skip
    return sum_format.convert_to_float(deliver_result(sums))


def draw_stratified_rows(row_count: int, step: int, offset: int) -> Array:
    seed, last_offset = np.random.default_rng([offset, row_count]).integers([2**62, step]).tolist()
    size = row_count // step + (last_offset < row_count % step)
    rows = cupy.empty(size, np.int64)
    launch("draw_stratified_rows", plan_element_grid(size), row_count, step, seed, size, rows)
    return rows
