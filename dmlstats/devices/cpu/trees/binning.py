"""The conversion of values to bins."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import Float64, Int64, define_intrinsic, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.loaders.tiles import allocate_float64_tile, get_tile_capacity, load_tile
from dmlstats.devices.kernel_api.trees import MISSING_BIN

# A search compares a value with this many edges at a time, twice.
_FAN_OUT = 16


def assign_bins(columns: Columns, edges: np.ndarray) -> np.ndarray:
    bins = np.empty((columns.n_columns, columns.n_rows), np.uint8)
    layout, shift = columns.build_layout(), np.zeros(columns.n_columns)
    _write_bins(layout, shift, build_search_table(edges), allocate_float64_tile(columns), bins)
    return bins.T


def build_search_table(edges: np.ndarray) -> np.ndarray:
    """Return, for each row of `edges`, the last edge of each group and then all the groups."""
    table = allocate_aligned_zeros((len(edges), 1 + _FAN_OUT, _FAN_OUT))
    table[:, 1:] = np.append(edges, edges[:, -1:], axis=1).reshape(-1, _FAN_OUT, _FAN_OUT)
    table[:, 0] = table[:, 1:, -1]
    return table


@kernel
def _write_bins(
    layout: np.ndarray, shift: np.ndarray, table: np.ndarray, tile: np.ndarray, bins: np.ndarray
) -> None:
    column_count, row_count = bins.shape
    capacity = get_tile_capacity(tile)
    for start in range(0, row_count, capacity):
        length = min(capacity, row_count - start)
        load_tile(layout, start, length, shift, 1.0, tile)
        for column in range(column_count):
            values, out = get_row_pointer(tile, column), get_row_pointer(bins, column)
            search_bins(table, column, values, length, out, start)


@subroutine
def search_bins(
    table: np.ndarray, index: int, values: Any, length: int, out: Any, start: int
) -> None:
    """Set `out[start + r]` to the number of edges of `table[index]` below `values[r]`."""
    address, group_bytes = np.int64(table.ctypes.data) + index * table.strides[0], table.strides[1]
    if table[index, 0, 0] == np.inf:  # All edges are in the first group.
        for r in range(length):
            count = _count_lower_edges(address + group_bytes, values[r])
            out[start + r] = MISSING_BIN if np.isnan(values[r]) else count
        return
    for r in range(length):
        out[start + r] = _count_lower_edges(address, values[r])
    for r in range(length):
        group = np.int64(out[start + r])
        count = _count_lower_edges(address + (1 + group) * group_bytes, values[r])
        out[start + r] = MISSING_BIN if np.isnan(values[r]) else _FAN_OUT * group + count


@define_intrinsic(types.int64)
def _count_lower_edges(builder: Any, address: Int64, value: Float64) -> Any:
    edges = llvm_ir.load(builder, address, ir.VectorType(llvm_ir.DOUBLE, _FAN_OUT))
    is_lower = builder.fcmp_ordered("<", edges, llvm_ir.splat(builder, value, _FAN_OUT))
    return builder.ctpop(
        builder.zext(builder.bitcast(is_lower, ir.IntType(_FAN_OUT)), llvm_ir.INT64)
    )
