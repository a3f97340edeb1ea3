"""The exact distance and the max-heap of the k nearest rows, which all searches share."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    define_intrinsic,
    subroutine,
)

# Partial sums of a distance. The number is the same on every CPU, and so are the bits.
_LANES = 8
# Up to this many columns are summed sequentially, which vectors along the points can reproduce.
MAX_SEQUENTIAL_COLUMNS = 16
# Numba adds its fastmath flags to instructions that have none, which would allow reordering.
STRICT_FLAGS = ["nsz"]


def add_square(builder: Any, total: ir.Value, points: ir.Value, query: ir.Value) -> None:
    """Emit `total += (points - query) ** 2` for vectors, in float64 and with no step fused."""
    difference = builder.fsub(
        llvm_ir.convert(builder, points, llvm_ir.DOUBLE), query, flags=STRICT_FLAGS
    )
    square = builder.fmul(difference, difference, flags=STRICT_FLAGS)
    builder.store(builder.fadd(builder.load(total), square, flags=STRICT_FLAGS), total)


@define_intrinsic(types.float64)
def compute_squared_distance(
    builder: Any, points: ArrayOperand, row: Int64, queries: ArrayOperand, query: Int64
) -> Any:
    """Return the float64 sum of `(points[row] - queries[query]) ** 2`, in one fixed order."""
    point = llvm_ir.add_offsets(builder, points.address, (row, points.pitch))
    target = llvm_ir.add_offsets(builder, queries.address, (query, queries.pitch))
    column_count = points.shape[1]

    def sum_columns(start: ir.Value, stop: ir.Value, lane_count: int) -> ir.Value:
        vector = ir.VectorType(llvm_ir.DOUBLE, lane_count)
        accumulator = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range_slice(builder, start, stop, llvm_ir.INT64(lane_count)) as (j, _):
            address = llvm_ir.add_offsets(
                builder, point, (j, llvm_ir.get_byte_size(points.element))
            )
            point_values = llvm_ir.load(builder, address, ir.VectorType(points.element, lane_count))
            query_values = llvm_ir.load(
                builder, llvm_ir.add_offsets(builder, target, (j, 8)), vector
            )
            add_square(builder, accumulator, point_values, query_values)
        total = builder.load(accumulator)
        while (size := total.type.count) > 1:
            halves = range(size // 2), range(size // 2, size)
            half_vectors = (llvm_ir.shuffle(builder, total, total, half) for half in halves)
            total = builder.fadd(*half_vectors, flags=STRICT_FLAGS)
        return builder.extract_element(total, llvm_ir.INT32(0))

    is_wide = builder.icmp_signed(">", column_count, llvm_ir.INT64(MAX_SEQUENTIAL_COLUMNS))
    vectorized_columns = builder.select(
        is_wide, builder.and_(column_count, llvm_ir.INT64(-_LANES)), llvm_ir.INT64(0)
    )
    partial_sums = (
        sum_columns(llvm_ir.INT64(0), vectorized_columns, _LANES),
        sum_columns(vectorized_columns, column_count, 1),
    )
    return builder.fadd(*partial_sums, flags=STRICT_FLAGS)


@subroutine
def is_farther(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (row > other_row))


@subroutine
def replace_heap_root(distances: Any, rows: Any, size: int, distance: float, row: int) -> None:
    """Replace the root, which is the farthest row of a heap of `size` rows, and sift it down."""
    parent = np.int64(0)
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size:
            child += np.int64(
                is_farther(distances[child + 1], rows[child + 1], distances[child], rows[child])
            )
        if not is_farther(distances[child], rows[child], distance, row):
            break
        distances[parent], rows[parent] = distances[child], rows[child]
        parent = child
    distances[parent], rows[parent] = distance, row


@subroutine
def sort_heap(distances: Any, rows: Any, size: int) -> None:
    for last in range(size - 1, 0, -1):
        distance, row = distances[last], rows[last]
        distances[last], rows[last] = distances[0], rows[0]
        replace_heap_root(distances, rows, last, distance, row)
