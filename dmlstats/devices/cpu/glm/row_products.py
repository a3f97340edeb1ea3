"""SIMD products of row-major floats with one vector, which read the rows in place.

Vectors run along a row. Its last vector overlaps the previous one, so that it is full.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import VECTOR_BYTES, ArrayOperand, Int64, define_intrinsic
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, sum_vectors
from dmlstats.devices.cpu.loaders.tiles import emit_dtype_switch

# The rows that share each load of the operands.
BLOCK_ROWS = 4
# The fields of the operands, which have a value for each lane of a row's vectors.
SHIFT, FACTOR, SUM = range(3)
# Shorter rows are faster in a tile, whose vectors run along the columns.
_MIN_ROW_LENGTH = 16


def can_read_rows(columns: Columns, dtype: np.dtype) -> bool:
    """Return whether the table is one panel of long, contiguous rows that `dtype` holds exactly."""
    panel = columns.panels[0]
    is_exact = panel.dtype in (np.float32, dtype) and len(columns.panels) == 1
    return is_exact and panel.shape[1] >= _MIN_ROW_LENGTH and panel.strides[1] == panel.itemsize


def pack_operands(shift: np.ndarray, factors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the operands for rows of `len(shift)` values. Overlapping lanes have the factor 0."""
    lane_count = VECTOR_BYTES // dtype.itemsize
    overlap = -len(shift) % lane_count
    last = len(shift) + overlap - lane_count
    operands = np.zeros((3, last + lane_count), dtype)
    operands[SHIFT, :last], operands[SHIFT, last:] = shift[:last], shift[-lane_count:]
    operands[FACTOR, :last], operands[FACTOR, last + overlap :] = factors[:last], factors[last:]
    return operands


def _emit_vector_loop(
    builder: Any, rows: Any, operands: ArrayOperand
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Emit a loop over the vectors of a block of rows, for each source dtype.

    `rows` has the first address, the stride, the number of rows left, the column count, the dtype
    code and an address from which half as many bytes as the block has are prefetched. The caller's
    loop body gets the address of the vector's `SHIFT` operands, and each row's shifted values.
    """
    first, stride, row_count, column_count, dtype_code, upcoming = cgutils.unpack_tuple(
        builder, rows
    )
    item_size = llvm_ir.get_byte_size(operands.element)
    vector = ir.VectorType(operands.element, VECTOR_BYTES // item_size)
    sources = [first]
    for a in map(llvm_ir.INT64, range(1, BLOCK_ROWS)):  # The first row replaces any past the end.
        is_present = builder.icmp_signed("<", a, row_count)
        sources.append(
            builder.select(is_present, llvm_ir.add_offsets(builder, first, (a, stride)), first)
        )
    step = llvm_ir.INT64(vector.count)
    last = builder.sub(column_count, step)
    for dtype in emit_dtype_switch(builder, dtype_code, item_size // 4):
        stored = ir.VectorType(
            ir.FloatType() if dtype == np.float32 else llvm_ir.DOUBLE, vector.count
        )
        with cgutils.for_range_slice(builder, llvm_ir.INT64(0), column_count, step) as (lane, _):
            prefetched_size = BLOCK_ROWS * dtype.itemsize // 2
            for line in range(0, vector.count * prefetched_size, CACHE_LINE):
                steps = (lane, prefetched_size), (line, 1)
                llvm_ir.prefetch(builder, llvm_ir.add_offsets(builder, upcoming, *steps))
            j = builder.select(builder.icmp_signed("<", lane, last), lane, last)
            address = llvm_ir.add_offsets(builder, operands.address, (lane, item_size))
            shift = llvm_ir.load(builder, address, vector)
            values = (
                llvm_ir.load(
                    builder, llvm_ir.add_offsets(builder, row, (j, dtype.itemsize)), stored
                )
                for row in sources
            )
            yield address, [builder.fsub(builder.fpext(value, vector), shift) for value in values]


@define_intrinsic(types.void)
def multiply_rows(
    builder: Any, rows: Any, operands: ArrayOperand, scores: ArrayOperand, r: Int64
) -> None:
    """Set `scores[0, r + a] = (row a − SHIFT) @ FACTOR` for a block of rows."""
    item_size = llvm_ir.get_byte_size(operands.element)
    vector = ir.VectorType(operands.element, VECTOR_BYTES // item_size)
    (totals,) = llvm_ir.allocate_accumulators(builder, vector, 1, BLOCK_ROWS)
    for address, shifted in _emit_vector_loop(builder, rows, operands):
        factor_address = llvm_ir.add_offsets(builder, address, (FACTOR, operands.pitch))
        factor = llvm_ir.load(builder, factor_address, vector)
        for total, values in zip(totals, shifted, strict=True):
            llvm_ir.add_product(builder, total, values, factor)
    target = llvm_ir.add_offsets(builder, scores.address, (r, item_size))
    llvm_ir.store(builder, target, sum_vectors(builder, [*map(builder.load, totals)]))


@define_intrinsic(types.void)
def add_scaled_rows(
    builder: Any, rows: Any, operands: ArrayOperand, scores: ArrayOperand, r: Int64
) -> None:
    """Add `scores[0, r + a] * (row a − SHIFT)` to `SUM` for a block of rows."""
    item_size = llvm_ir.get_byte_size(operands.element)
    vector = ir.VectorType(operands.element, VECTOR_BYTES // item_size)
    addresses = (
        llvm_ir.add_offsets(builder, scores.address, (r, item_size), (a, item_size))
        for a in range(BLOCK_ROWS)
    )
    scales = [
        llvm_ir.splat(builder, llvm_ir.load(builder, address, operands.element), vector.count)
        for address in addresses
    ]
    for address, shifted in _emit_vector_loop(builder, rows, operands):
        # The block is summed first, so that few roundings have the size of the total.
        total = cgutils.alloca_once_value(builder, builder.fmul(shifted[0], scales[0]))
        for values, scale in zip(shifted[1:], scales[1:], strict=True):
            llvm_ir.add_product(builder, total, values, scale)
        target = llvm_ir.add_offsets(builder, address, (SUM, operands.pitch))
        previous = llvm_ir.load(builder, target, vector)
        llvm_ir.store(builder, target, builder.fadd(previous, builder.load(total)))
