"""SIMD microkernels in LLVM vector IR, which LLVM lowers for any CPU.

Numba's loops keep neither a block of sums nor a transpose in registers. Functions that take a
`builder` run while a kernel is compiled, so their Python loops are unrolled.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    ArrayOperand,
    Float64,
    Int64,
    define_intrinsic,
    intrinsic,
    subroutine,
    unpack_operand,
)

# A square of accumulators, one side of its operands and one more vector must fit in registers.
REGISTER_BLOCK = 3 if VECTOR_REGISTERS == 16 else 5
# Shuffles are cheap only inside 16-byte lanes.
LANE_BYTES = 16
CACHE_LINE = 64
# The rows that `transpose_microtile` moves: a cache line of float32.
MICROTILE_ROWS = 16
# The vectors of rows that `_multiply_microtile` maps.
MICROTILE_VECTORS = 4


def sum_vectors(builder: Any, vectors: list[ir.Value]) -> ir.Value:
    """Return a vector whose element i is the horizontal sum of `vectors[i]`."""
    lane_size = LANE_BYTES // llvm_ir.get_byte_size(vectors[0].type.element)
    while (lane_count := vectors[0].type.count) > lane_size:
        halves = range(lane_count // 2), range(lane_count // 2, lane_count)
        vectors = [
            builder.fadd(*(llvm_ir.shuffle(builder, v, v, h) for h in halves)) for v in vectors
        ]
    padded_count = max(lane_size, 1 << (len(vectors) - 1).bit_length())
    vectors = vectors + [vectors[0].type(None)] * (padded_count - len(vectors))
    pairs = range(0, 2 * lane_size, 2), range(1, 2 * lane_size, 2)
    for _ in range(lane_size.bit_length() - 1):
        vectors = [
            builder.fadd(*(llvm_ir.shuffle(builder, vectors[i], vectors[i + 1], n) for n in pairs))
            for i in range(0, len(vectors), 2)
        ]
    return llvm_ir.concatenate(builder, vectors)


def transpose_lanes(builder: Any, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose the square that each 16-byte lane of `vectors` forms."""
    size, lane_count = len(vectors), vectors[0].type.count
    half = size // 2
    interleavings = [
        [
            lane + start + i + other
            for lane in range(0, lane_count, size)
            for i in range(half)
            for other in (0, lane_count)
        ]
        for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [
            llvm_ir.shuffle(builder, vectors[i], vectors[i + half], indices)
            for i in range(half)
            for indices in interleavings
        ]
    return vectors


@define_intrinsic(types.int64)
def count_trailing_zeros(builder: Any, mask: Int64) -> Any:
    """Return the index of the lowest set bit of a nonzero `mask`."""
    return builder.cttz(mask, cgutils.true_bit)


@define_intrinsic(types.int64)
def clear_lowest_bit(builder: Any, mask: Int64) -> Any:
    """Return `mask & (mask - 1)`. Numba's own subtraction is undefined if only bit 63 is set."""
    return builder.and_(mask, builder.sub(mask, mask.type(1)))


@intrinsic
def get_row_pointer(_: Any, matrix: Any, row: Any) -> Any:
    """Return a pointer to `matrix[row]`. Unlike a view, it needs no reference counting."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        element, base, pitch, _ = unpack_operand(context, builder, signature.args[0], arguments[0])
        address = llvm_ir.add_offsets(builder, base, (arguments[1], pitch))
        return builder.inttoptr(address, element.as_pointer())

    return types.CPointer(matrix.dtype)(matrix, types.int64), build


@define_intrinsic(types.void)
def prefetch(builder: Any, address: Int64) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    llvm_ir.prefetch(builder, address)


@intrinsic
def cast_pointer(_: Any, address: Any, scalar_type: Any) -> Any:
    """Return `address` as a pointer."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(scalar_type.instance_type)(types.int64, scalar_type), build


@define_intrinsic(types.void)
def transpose_microtile(
    builder: Any,
    source: Int64,
    stride: Int64,
    source_element: Any,
    shift: ArrayOperand,
    scale: Float64,
    out: ArrayOperand,
    j: Int64,
    r: Int64,
) -> None:
    """Set `out[j + b, r + a] = (source[a, b] - shift[j + b]) * scale` for one microtile.

    `source` is the address of `MICROTILE_ROWS` rows, `stride` bytes apart, of one lane each.
    """
    working_element = max(source_element, out.element, key=llvm_ir.get_byte_size)
    lane_size, lane_count = (
        LANE_BYTES // llvm_ir.get_byte_size(source_element),
        VECTOR_BYTES // llvm_ir.get_byte_size(source_element),
    )

    def broadcast(scalar: ir.Value) -> ir.Value:
        return llvm_ir.splat(builder, builder.fptrunc(scalar, working_element), lane_count)

    lane = ir.VectorType(source_element, lane_size)
    rows = [
        llvm_ir.load(builder, llvm_ir.add_offsets(builder, source, (a, stride)), lane)
        for a in range(MICROTILE_ROWS)
    ]
    shifts = [
        broadcast(
            llvm_ir.load(
                builder, llvm_ir.add_offsets(builder, shift.address, (j, 8), (b, 8)), llvm_ir.DOUBLE
            )
        )
        for b in range(lane_size)
    ]
    corner = llvm_ir.add_offsets(
        builder, out.address, (j, out.pitch), (r, llvm_ir.get_byte_size(out.element))
    )
    for a in range(0, MICROTILE_ROWS, lane_count):
        stacked = [
            llvm_ir.concatenate(builder, rows[a + i : a + lane_count : lane_size])
            for i in range(lane_size)
        ]
        for b, column in enumerate(transpose_lanes(builder, stacked)):
            shifted = builder.fsub(llvm_ir.convert(builder, column, working_element), shifts[b])
            value = llvm_ir.convert(builder, builder.fmul(shifted, broadcast(scale)), out.element)
            llvm_ir.store(
                builder,
                llvm_ir.add_offsets(
                    builder, corner, (b, out.pitch), (a, llvm_ir.get_byte_size(out.element))
                ),
                value,
            )


@define_intrinsic(types.void)
def add_dot_products(
    builder: Any,
    tile: ArrayOperand,
    i: Int64,
    j: Int64,
    length: Int64,
    scale: Float64,
    out: ArrayOperand,
    prefetch_address: Int64,
    block_rows: int,
) -> None:
    """Add `scale * tile[i + a, :length] @ tile[j + b, :length]` to `out[i + a, j + b]`.

    `a` is below `block_rows`, a constant of at most `REGISTER_BLOCK`, and `b` is below
    `REGISTER_BLOCK`. `length` is a multiple of the vector length, and `out` is float64. The loop
    also prefetches `length` values from `prefetch_address`, which overlaps their read with it.
    """
    vector = ir.VectorType(tile.element, VECTOR_BYTES // llvm_ir.get_byte_size(tile.element))
    sums = llvm_ir.allocate_accumulators(builder, vector, block_rows, REGISTER_BLOCK)
    end = builder.mul(length, llvm_ir.INT64(llvm_ir.get_byte_size(tile.element)))
    with cgutils.for_range_slice(builder, end.type(0), end, end.type(VECTOR_BYTES)) as (
        offset,
        _,
    ):

        def load_operand(first: ir.Value, k: int) -> ir.Value:
            address = llvm_ir.add_offsets(
                builder, tile.address, (first, tile.pitch), (k, tile.pitch), (offset, 1)
            )
            return llvm_ir.load(builder, address, vector)

        llvm_ir.prefetch(builder, builder.add(prefetch_address, offset))
        lefts = [load_operand(i, a) for a in range(len(sums))]
        for b in range(REGISTER_BLOCK):
            right = load_operand(j, b)
            for a, left in enumerate(lefts):
                llvm_ir.add_product(builder, sums[a][b], left, right)
    for a, totals in enumerate(sums):
        row = sum_vectors(builder, [builder.load(total) for total in totals])
        row = llvm_ir.shuffle(builder, row, row, range(REGISTER_BLOCK))
        row = llvm_ir.convert(builder, row, llvm_ir.DOUBLE)
        row = builder.fmul(row, llvm_ir.splat(builder, scale, REGISTER_BLOCK))
        target = llvm_ir.add_offsets(builder, out.address, (i, out.pitch), (a, out.pitch), (j, 8))
        llvm_ir.store(builder, target, builder.fadd(llvm_ir.load(builder, target, row.type), row))


@subroutine
def multiply_tile(matrix: np.ndarray, tile: np.ndarray, row_count: int, out: np.ndarray) -> None:
    """Set `out[k, r] = matrix[k] @ tile[:, r]`, for `row_count` rounded up to whole microtiles."""
    remainder_start = len(matrix) - len(matrix) % REGISTER_BLOCK
    for r in range(0, row_count, MICROTILE_VECTORS * VECTOR_BYTES // tile.itemsize):
        for k in range(0, remainder_start, REGISTER_BLOCK):
            _multiply_microtile(matrix, k, tile, r, out, REGISTER_BLOCK)
        for k in range(remainder_start, len(matrix)):
            _multiply_microtile(matrix, k, tile, r, out, 1)


@define_intrinsic(types.void)
def _multiply_microtile(
    builder: Any,
    matrix: ArrayOperand,
    k: Int64,
    tile: ArrayOperand,
    r: Int64,
    out: ArrayOperand,
    outputs: int,
) -> None:
    """Set `out[k + a, r + b] = matrix[k + a] @ tile[:, r + b]`.

    `a` is below `outputs`, a constant of at most `REGISTER_BLOCK`, and `b` covers
    `MICROTILE_VECTORS` vectors.
    """
    size = llvm_ir.get_byte_size(matrix.element)
    vector = ir.VectorType(matrix.element, VECTOR_BYTES // size)
    sums = llvm_ir.allocate_accumulators(builder, vector, outputs, MICROTILE_VECTORS)
    with cgutils.for_range(builder, builder.udiv(matrix.pitch, llvm_ir.INT64(size))) as loop:
        first = llvm_ir.add_offsets(builder, matrix.address, (k, matrix.pitch), (loop.index, size))
        factors = [
            llvm_ir.splat(
                builder,
                llvm_ir.load(
                    builder, llvm_ir.add_offsets(builder, first, (a, matrix.pitch)), matrix.element
                ),
                vector.count,
            )
            for a in range(len(sums))
        ]
        for b in range(MICROTILE_VECTORS):
            address = llvm_ir.add_offsets(
                builder, tile.address, (loop.index, tile.pitch), (r, size), (b, VECTOR_BYTES)
            )
            values = llvm_ir.load(builder, address, vector)
            for a, factor in enumerate(factors):
                llvm_ir.add_product(builder, sums[a][b], factor, values)
    for a, row in enumerate(sums):
        start = llvm_ir.add_offsets(builder, out.address, (k, out.pitch), (a, out.pitch), (r, size))
        for b, total in enumerate(row):
            llvm_ir.store(
                builder,
                llvm_ir.add_offsets(builder, start, (b, VECTOR_BYTES)),
                builder.load(total),
            )
