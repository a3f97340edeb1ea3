"""Quantiles by group, selected from a few columns of one group at a time, inside the cache."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from dmlstats.devices.columns import STORAGE_DTYPES, Columns, is_column_major
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
    subroutine,
)
from dmlstats.devices.cpu.loaders.in_place import LANES, VECTOR
from dmlstats.devices.cpu.loaders.tiles import emit_dtype_switch, load_as_float64
from dmlstats.devices.cpu.quantiles.group_values import sort_rows_by_group
from dmlstats.devices.cpu.quantiles.quickselect import select_values
from dmlstats.devices.cpu.quantiles.segments import MIN_THREADED_VALUES
from dmlstats.devices.cpu.threads import run_in_order

# Up to this many rows for each lane in use, a sorting network is faster than quickselect.
_NETWORK_ROWS_PER_LANE = 32
# This many rows of a row-major panel stay in the L1 cache while their columns are read.
_CHUNK_ROWS = 32
# The fields of the result, for each group, column and quantile.
_LOW, _HIGH, _FRACTION = range(3)


def select_group_quantiles(
    tables: Sequence[Columns],
    codes: Sequence[np.ndarray],
    group_count: int,
    q: np.ndarray,
    threads: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the two values around each quantile, the fraction between them, and the NaN counts.

    `tables` are dense blocks of one table, and `codes` their rows' groups, with -1 for none. The
    results have the axes group, column and, except for the counts, quantile.
    """
    column_count = tables[0].n_columns
    # For each block: the rows in the order of their groups, and where each group starts among them.
    orders, starts = zip(
        *run_in_order(
            (partial(sort_rows_by_group, as_read_only(c, np.int64), group_count) for c in codes),
            threads,
        ),
        strict=True,
    )
    offsets = np.cumsum([0, *map(len, orders[:-1])])
    sizes = np.diff(group_ends := np.sum(starts, axis=0))
    rows = np.concatenate([*orders, np.zeros(_CHUNK_ROWS, np.int64)])  # Prefetches look ahead.
    q_order = np.argsort(q)
    out, missing = (
        np.empty((3, *sizes.shape, column_count, len(q))),
        np.empty((*sizes.shape, column_count)),
    )
    # Large groups read the same cache lines of a column, so one column at a time stays cached.
    has_large_groups = group_ends[-1] > _NETWORK_ROWS_PER_LANE * LANES * group_count
    is_by_column = all(p.shape[1] == 1 or is_column_major(p) for p in tables[0].panels)
    job_width = 1 if has_large_groups and is_by_column else LANES
    select = partial(
        _select_from_groups, np.array([*map(_describe_columns, tables)]), rows,
        np.array(starts) + offsets[:, None], sizes, q[q_order].astype(np.float64), q_order,
        out, missing, job_width,
    )  # fmt: skip
    threads = threads if group_ends[-1] * column_count >= MIN_THREADED_VALUES else 1
    # A job has some of the groups, with an equal share of the rows, and `job_width` columns.
    first_columns = range(0, column_count, job_width)
    range_count = 1 if threads == 1 else -(-4 * threads // len(first_columns))
    inner_bounds = group_ends.searchsorted(group_ends[-1] * np.arange(1, range_count) / range_count)
    bounds = [0, *inner_bounds.tolist(), group_count]
    jobs = (partial(select, j, *pair) for pair in pairwise(bounds) for j in first_columns)
    list(run_in_order(jobs, threads))
    return out[_LOW], out[_HIGH], out[_FRACTION], missing


def _describe_columns(table: Columns) -> np.ndarray:
    """Return each column's address, row stride and dtype code."""
    layout = table.build_layout()
    counts = layout[:, 3]
    address, row_stride, column_stride, _, dtype_code = layout.repeat(counts, axis=0).T
    indices = np.arange(table.n_columns) - (counts.cumsum() - counts).repeat(counts)
    return np.column_stack([address + indices * column_stride, row_stride, dtype_code])


@partial(kernel, fastmath=False)  # A fused multiply-add would round the fractions differently.
def _select_from_groups(
    columns: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    q: np.ndarray,
    q_order: np.ndarray,
    out: np.ndarray,
    missing: np.ndarray,
    max_width: int,
    first_column: int,
    first_group: int,
    stop_group: int,
) -> None:
    """Fill `out` and `missing` for a range of groups, and up to `max_width` <= `LANES` columns.

    `rows[starts[block, group] : starts[block, group + 1]]` are a group's rows in a block, and `q`
    is ascending. A small group's columns are interleaved, so that one network sorts them all.
    """
    width, max_size = min(max_width, columns.shape[1] - first_column), 0
    for group in range(first_group, stop_group):
        max_size = max(max_size, sizes[group])
    values = np.empty(max(max_size * width, _NETWORK_ROWS_PER_LANE * LANES * LANES))
    nan_counts, rank_count = np.empty(LANES, np.int64), 2 * len(q)
    segment, segment_index, no_weights = np.empty(2, np.int64), np.empty(1, np.int64), np.empty(0)
    ranks, rank_order = np.empty((1, rank_count)), np.empty((1, rank_count), np.int64)
    selected, segment_index[0] = np.empty((1, rank_count)), 0
    for i in range(_NETWORK_ROWS_PER_LANE * LANES * LANES):
        values[i] = 0  # Unused lanes are compared too, and must not be denormal.
    for group in range(first_group, stop_group):
        size = sizes[group]
        uses_network = size <= _NETWORK_ROWS_PER_LANE * width
        row_step, lane_step = (LANES, 1) if uses_network else (1, size)
        for lane in range(width):
            nan_counts[lane] = 0
        row = 0
        for block in range(len(columns)):
            stop = starts[block, group + 1]
            for start in range(starts[block, group], stop, _CHUNK_ROWS):
                length = min(_CHUNK_ROWS, stop - start)
                chunk = np.int64(rows.ctypes.data) + 8 * start, length, 8 * _CHUNK_ROWS
                for lane in range(width):
                    j, first = first_column + lane, lane * lane_step + row * row_step
                    column = columns[block, j, 0], columns[block, j, 1], columns[block, j, 2]
                    nan_counts[lane] += _gather_values(column, chunk, values, first, row_step)
                row += length
        if uses_network:
            _sort_lanes(values, size)
        for lane in range(width):
            j, first = first_column + lane, lane * lane_step
            missing[group, j], value_count = nan_counts[lane], size - nan_counts[lane]
            for k in range(len(q)):
                position = (value_count - 1) * q[k] if value_count else np.nan
                low = np.floor(position)
                ranks[0, 2 * k], ranks[0, 2 * k + 1] = low, min(low + 1, value_count - 1.0)
                out[_FRACTION, group, j, q_order[k]] = position - low if value_count else 0
            if uses_network or value_count == 0:
                for k in range(rank_count):
                    offset = first + np.int64(ranks[0, k] if value_count else 0) * LANES
                    selected[0, k] = values[offset] if value_count else np.nan
            else:
                for k in range(rank_count):  # An insertion sort, since few ranks are out of order.
                    index = k
                    while index > 0 and ranks[0, rank_order[0, index - 1]] > ranks[0, k]:
                        rank_order[0, index], index = rank_order[0, index - 1], index - 1
                    rank_order[0, index] = k
                segment[0], segment[1] = first, first + size
                select_values(
                    values, no_weights, segment, segment_index, ranks, rank_order, selected
                )
            for k in range(len(q)):
                out[_LOW, group, j, q_order[k]] = selected[0, 2 * k]
                out[_HIGH, group, j, q_order[k]] = selected[0, 2 * k + 1]


@define_intrinsic(types.int64)
def _gather_values(
    builder: Any, column: Any, chunk: Any, values: ArrayOperand, first: Int64, step: Int64
) -> Any:
    """Write a chunk's values to every `step`-th element from `first`, and return the NaN count.

    NaN becomes infinity, which leaves the ranks of the other values unchanged.
    `column` has the address, row stride and dtype code. `chunk` has the address and the number of
    the int64 row indices, and the byte offset from each to that of a row to prefetch.
    """
    address, stride, dtype_code = cgutils.unpack_tuple(builder, column)
    indices, length, lookahead = cgutils.unpack_tuple(builder, chunk)
    nan_count = cgutils.alloca_once_value(builder, llvm_ir.INT64(0))
    for dtype in emit_dtype_switch(builder, dtype_code, len(STORAGE_DTYPES)):
        with cgutils.for_range(builder, length) as loop:
            index = llvm_ir.add_offsets(builder, indices, (loop.index, 8))
            source, upcoming = (
                llvm_ir.add_offsets(
                    builder, address, (llvm_ir.load(builder, i, llvm_ir.INT64), stride)
                )
                for i in (index, builder.add(index, lookahead))
            )
            llvm_ir.prefetch(builder, upcoming)
            loaded = load_as_float64(builder, source, dtype, 1)
            value = builder.extract_element(loaded, llvm_ir.INT32(0))
            is_nan, infinity = builder.fcmp_unordered("uno", value, value), value.type(np.inf)
            offset = builder.add(first, builder.mul(loop.index, step))
            target = llvm_ir.add_offsets(builder, values.address, (offset, 8))
            is_smaller = builder.fcmp_ordered("<", value, infinity)
            llvm_ir.store(builder, target, builder.select(is_smaller, value, infinity))
            increment = builder.zext(is_nan, llvm_ir.INT64)
            builder.store(builder.add(builder.load(nan_count), increment), nan_count)
    return builder.load(nan_count)


@subroutine
def _sort_lanes(values: np.ndarray, size: int) -> None:
    """Sort each lane of the first `size` vectors, by Batcher's merge exchange network."""
    top = 1
    while 2 * top < size:
        top *= 2
    bit = top
    while bit > 0:
        span, distance, match = top, bit, 0
        while distance > 0:
            i = match
            while i + distance < size:
                _compare_exchange(values, i, i + distance)
                i += 1
                i += (i & bit) ^ match  # Skips the run of indices whose `bit` differs from `match`.
            distance, span, match = span - bit, span >> 1, bit
        bit >>= 1


@define_intrinsic(types.void)
def _compare_exchange(builder: Any, values: ArrayOperand, first: Int64, second: Int64) -> None:
    """Put each lane's minimum of two vectors in the first, and its maximum in the second."""
    addresses = [
        llvm_ir.add_offsets(builder, values.address, (i, 8 * LANES)) for i in (first, second)
    ]
    a, b = (llvm_ir.load(builder, address, VECTOR) for address in addresses)
    llvm_ir.store(builder, addresses[0], builder.select(builder.fcmp_ordered("<", a, b), a, b))
    llvm_ir.store(builder, addresses[1], builder.select(builder.fcmp_ordered(">", b, a), b, a))
