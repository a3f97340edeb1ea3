"""Launchers for sums by group.

With few groups and few adjacent columns, the sums are kept in shared memory. Otherwise the rows'
indices are sorted by group, and each group's rows are gathered and summed in registers.
"""

from typing import NamedTuple

import cupy
import numpy as np

from dmlstats.devices.columns import STORAGE_DTYPES, Array, Columns
from dmlstats.devices.cuda import labels
from dmlstats.devices.cuda.column_descriptors import Table, describe_column
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    get_max_shared_bytes,
    get_multiprocessor_count,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.sources import BLOCKS_PER_SM, THREADS
from dmlstats.devices.cuda.tiles import load_tile
from dmlstats.devices.deferred import deliver_result

# `Output` in accumulators.cuh.
_OUTPUT = np.dtype("i8, i8, f8, i4, i4")
_WARPS = THREADS // 32
# The tiles of `sum_in_shared_memory` and of group_sort.cu, and the latter's largest digit.
_SHARED_TILE_ROWS, _SORT_TILE_ROWS, _MAX_DIGIT_BITS = 16 * THREADS, 8 * THREADS, 10
# `sum_in_shared_memory` reads each column on its own, which wastes little of rows this narrow.
_MAX_SHARED_ROW_BYTES = 32
# With more groups than this, a table that is not row-major is copied and sorted instead.
_MAX_SHARED_GROUPS_IF_WIDE = 32
# Below this size, the number of launches decides the time.
_MAX_SMALL_VALUES = 2**18
# Sorting takes 16 bytes a row, so that the scratch memory of a chunk is at most 1 GiB.
_MAX_CHUNK_ROWS, _MAX_COPIED_BYTES = 2**25, 2**29
_MIN_RANGE_LENGTH = 32


class _Accumulator(NamedTuple):
    """A type of accumulators.cuh: its name, its result's fields, and its size in doubles."""

    name: str
    field_count: int
    size: int


_TOTALS = _Accumulator("Totals", 2, 2)
_MOMENTS = _Accumulator("Moments", 5, 5)
_POWERS = _Accumulator("Powers", 8, 9)


def compute_grouped_sums(
    columns: Columns,
    codes: Array,
    n_groups: int,
    weights: Array | None,
    origin: Array | None = None,
) -> Array:
    return deliver_result(_sum_by_group(_MOMENTS, columns, codes, n_groups, weights, origin))


def compute_grouped_totals(
    columns: Columns,
    codes: Array,
    n_groups: int,
    weights: Array | None,
    nonnegative: bool = False,
) -> Array:
    lower_bound = 0.0 if nonnegative else -np.inf
    sums = _sum_by_group(_TOTALS, columns, codes, n_groups, weights, None, lower_bound)
    return deliver_result(cupy.concatenate([sums[0, :, :1], sums[1]], axis=1))


def compute_grouped_power_sums(
    columns: Columns, shift: Array, weights: Array | None, groups: Array
) -> Array:
    return deliver_result(_sum_by_group(_POWERS, columns, groups, len(shift), weights, shift))


def sum_group_weights(codes: Array, n_groups: int, weights: Array | None) -> Array:
    if weights is None:
        return deliver_result(labels.count_codes(codes, n_groups).astype(np.float64))
    sums = _sum_by_group(_TOTALS, Columns((weights[:, None],)), codes, n_groups, None)
    return deliver_result(sums[1, :, 0])


def _sum_by_group(
    accumulator: _Accumulator,
    columns: Columns,
    codes: Array,
    group_count: int,
    weights: Array | None,
    origins: Array | None = None,
    lower_bound: float = -np.inf,
) -> Array:
    """Queue the sums, and return them as an array of (field, group, column)."""
    column_count = columns.n_columns
    sums = cupy.zeros((accumulator.field_count, group_count, column_count), np.float64)
    if origins is not None:
        origins = cupy.asarray(origins, np.float64, "C")
        if accumulator is _MOMENTS:
            sums[0] = origins
    if accumulator is _POWERS:
        sums[6], sums[7] = np.inf, -np.inf
    if not (sums.size and columns.n_rows):
        return sums
    origins_address = 0 if origins is None else origins.data.ptr
    fields = sums.data.ptr, origins_address, lower_bound, group_count, column_count
    output = np.array(fields, _OUTPUT)

    bytes_per_copy = _WARPS * group_count * 8 * accumulator.size
    copy_count = min(32, get_max_shared_bytes(BLOCKS_PER_SM) // bytes_per_copy)
    if copy_count and _prefers_shared_memory(columns, group_count):
        table = Table.from_columns(columns, weights=weights)
        _sum_in_shared_memory(accumulator, table, codes, group_count, copy_count, output)
    else:
        _sum_sorted_chunks(accumulator, columns, codes, group_count, weights, output)
    return sums


def _prefers_shared_memory(columns: Columns, group_count: int) -> bool:
    if columns.n_columns == 1 or columns.n_rows * columns.n_columns <= _MAX_SMALL_VALUES:
        return True
    if columns.n_columns > 4 and group_count > _MAX_SHARED_GROUPS_IF_WIDE:
        return False
    row_strides = columns.build_layout()[:, 1]
    return np.abs(row_strides).max() <= _MAX_SHARED_ROW_BYTES


def _sum_in_shared_memory(
    accumulator: _Accumulator,
    table: Table,
    codes: Array,
    group_count: int,
    max_copy_count: int,
    output: np.ndarray,
) -> None:
    copy_bits = max_copy_count.bit_length() - 1
    row_blocks = count_row_blocks(table.row_count, _SHARED_TILE_ROWS, table.column_count)
    partials = _allocate_partials(accumulator, group_count * row_blocks, table.column_count)
    launch(
        f"sum_in_shared_memory<{accumulator.name}>", (table.column_count, row_blocks),
        table.argument, describe_column(codes), output, np.int32(copy_bits), *partials,
        shared_bytes=(_WARPS * group_count * 8 * accumulator.size) << copy_bits,
    )  # fmt: skip
    _merge_partials(accumulator, *partials, output)


def _sum_sorted_chunks(
    accumulator: _Accumulator,
    columns: Columns,
    codes: Array,
    group_count: int,
    weights: Array | None,
    output: np.ndarray,
) -> None:
    """Rows are gathered in place if they are contiguous floats, and otherwise from a copy."""
    is_float32 = all(panel.dtype == np.float32 for panel in columns.panels)
    dtype, column_count = np.dtype(np.float32 if is_float32 else np.float64), columns.n_columns
    (_, _, column_stride, _, code), *other_panels = columns.build_layout().tolist()
    is_in_place = code == STORAGE_DTYPES.index(dtype) and column_stride == dtype.itemsize
    is_in_place &= not other_panels
    chunk_rows = _MAX_CHUNK_ROWS
    if not is_in_place:
        padded_row_bytes = (column_count + 3) * dtype.itemsize
        chunk_rows = min(chunk_rows, 4 * max(1, _MAX_COPIED_BYTES // (4 * padded_row_bytes)))
    for start in range(0, columns.n_rows, chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = columns.slice_rows(rows.start, rows.stop)
        values = chunk.panels[0] if is_in_place else load_tile(Table.from_columns(chunk), dtype)
        entries = sort_rows_by_group(codes[rows], group_count)
        chunk_weights = None if weights is None else weights[rows].astype(np.float64, copy=False)
        _sum_segments(accumulator, values, column_count, chunk_weights, entries, output)
        del values, entries  # The next chunk reuses their memory.


def sort_rows_by_group(codes: Array, group_count: int) -> Array:
    """Return `group << 32 | row` for each row in ascending order, with `group_count` for -1."""
    row_count, bit_count = len(codes), group_count.bit_length()
    digit_bits = -(-bit_count // -(-bit_count // _MAX_DIGIT_BITS))
    block_count = count_row_blocks(row_count, _SORT_TILE_ROWS, blocks_per_sm=3)
    rows_per_block = -(-row_count // (block_count * _SORT_TILE_ROWS)) * _SORT_TILE_ROWS
    source = codes
    for shift in range(0, bit_count, digit_bits):
        sizes = row_count, rows_per_block, group_count, shift, digit_bits
        arguments = describe_column(source), *map(np.int32, sizes)
        counts = cupy.empty(block_count << digit_bits, np.int32)
        launch("count_digits", (block_count,), *arguments, counts)
        entries = cupy.empty(row_count, np.int64)
        ends = counts.cumsum(dtype=np.int32)
        launch("scatter_by_digit", (block_count,), *arguments, ends, entries)
        source = entries
    return source


def _sum_segments(
    accumulator: _Accumulator,
    values: Array,
    column_count: int,
    weights: Array | None,
    entries: Array,
    output: np.ndarray,
) -> None:
    """Add `column_count` adjacent columns, from the first of `values` on, to the output."""
    quad_count = -(-column_count // 4)
    resident_threads = get_multiprocessor_count() * BLOCKS_PER_SM * THREADS
    max_range_count = max(1, resident_threads // quad_count)
    range_length = max(_MIN_RANGE_LENGTH, -(-len(entries) // max_range_count))
    range_count = -(-len(entries) // range_length)
    partials = _allocate_partials(accumulator, range_count, column_count)
    value_type = "float" if values.dtype == np.float32 else "double"
    grid = plan_element_grid(range_count * quad_count)
    launch(
        f"sum_segments<{value_type},{accumulator.name}>", grid,
        values, values.strides[0], describe_column(weights), entries,
        np.int32(len(entries)), np.int32(range_length), output, *partials,
    )  # fmt: skip
    _merge_partials(accumulator, *partials, output)


def _allocate_partials(
    accumulator: _Accumulator, partial_count: int, column_count: int
) -> tuple[Array, Array]:
    """Return arrays for the partial sums and for their groups."""
    partials = cupy.empty((partial_count, column_count, accumulator.size), np.float64)
    return partials, cupy.empty(partial_count, np.int32)


def _merge_partials(
    accumulator: _Accumulator, partials: Array, partial_groups: Array, output: np.ndarray
) -> None:
    partial_count, column_count, _ = partials.shape
    launch(
        f"merge_partials<{accumulator.name}>", (-(-partial_count * column_count // _WARPS),),
        partials, partial_groups, np.int32(partial_count), output,
    )  # fmt: skip
