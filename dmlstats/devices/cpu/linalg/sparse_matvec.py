"""Products of a CSR panel and of its transpose with a dense matrix, accumulated in float64."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
)
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, get_row_pointer
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays
from dmlstats.devices.csr_view import SparsePanel

# Prefetch distances in stored values: for rows of the dense matrix, and for the CSR arrays.
_MATRIX_PREFETCH_DISTANCE, _CSR_PREFETCH_DISTANCE = 64, 256
# Prefetching the rows of a matrix up to this size only adds instructions.
_CACHED_BYTES = 2**17
_EMPTY_MATRIX = np.empty((0, 0))


def multiply_fused(
    panel: SparsePanel,
    shift: np.ndarray,
    matrix: np.ndarray | None,
    weights: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray | None,
) -> None:
    """Do `normal_product._multiply_fused`. `shift` is applied to the sums, not the rows."""
    nonzero = np.flatnonzero(shift != 0)
    shifted = slice(None) if 4 * len(nonzero) > len(shift) else nonzero
    if matrix is not None and len(nonzero):
        scores -= np.einsum("j,jk", shift[shifted], matrix[shifted])
    source = as_read_only(_EMPTY_MATRIX if matrix is None else matrix, np.float64)
    _multiply_fused(
        *get_csr_arrays(panel), source, weights, scores, _EMPTY_MATRIX if out is None else out
    )
    if out is not None and len(nonzero):
        out[shifted] -= shift[shifted, None] * np.einsum("rk->k", scores)


@kernel
def _multiply_fused(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    matrix: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    """Apply all three steps to one row at a time. An empty operand skips its step."""
    for r in range(len(scores)):
        row_scores = get_row_pointer(scores, r)
        if len(matrix):
            add_row_product(values, indices, starts, r, matrix, row_scores)
        for k in range(scores.shape[1] if len(weights) else 0):
            row_scores[k] *= weights[r]
        if len(out):
            add_outer_product(values, indices, starts, r, out, row_scores)


def multiply_sparse(
    panel: SparsePanel, matrix: np.ndarray, bias: np.ndarray, out: np.ndarray, accumulate: bool
) -> bool:
    """Write or add `panel @ matrix + bias` to `out`. Return whether any product is not finite."""
    operands = *get_csr_arrays(panel), as_read_only(matrix)
    if len(bias) == 1:
        return _multiply_vector(*operands, float(bias[0]), out[:, 0], accumulate)
    return _multiply_matrix(*operands, as_read_only(bias, np.float64), out, accumulate)


@kernel
def _multiply_vector(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    column: np.ndarray,
    bias: float,
    out: np.ndarray,
    accumulate: bool,
) -> bool:
    factors, has_non_finite = column.ravel(), False
    for r in range(len(out)):
        total = 0.0
        for i in range(starts[r], starts[r + 1]):
            total += np.float64(values[i]) * factors[indices[i]]
        has_non_finite |= not np.isfinite(total)
        out[r] = total + bias + (out[r] if accumulate else 0.0)
    return has_non_finite


@kernel
def _multiply_matrix(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
) -> bool:
    sums, has_non_finite = np.zeros((1, len(bias))), False
    for r in range(len(out)):
        add_row_product(values, indices, starts, r, matrix, get_row_pointer(sums, 0))
        # Even a zero factor propagates NaN and infinity, so the first output reveals them all.
        has_non_finite |= not np.isfinite(sums[0, 0])
        for k in range(len(bias)):
            out[r, k], sums[0, k] = sums[0, k] + bias[k] + (out[r, k] if accumulate else 0.0), 0
    return has_non_finite


def scale_columns(
    panel: SparsePanel, factors: np.ndarray, dtype: np.dtype
) -> tuple[SparsePanel, bool]:
    """Return `panel * factors` in `dtype`, and whether `panel` contains infinity."""
    values, indices, _ = get_csr_arrays(panel)
    stored, out = panel.stored_slice, np.empty(panel.stored_count, dtype)
    has_infinity = _scale_values(
        values[stored], indices[stored], as_read_only(factors, np.float64), out
    )
    scaled = SparsePanel(out, panel.indices[stored], panel.starts - stored.start, len(factors))
    return scaled, has_infinity


@kernel
def _scale_values(
    values: np.ndarray, indices: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> bool:
    has_infinity = False
    for i in range(len(out)):
        has_infinity |= np.isinf(values[i])
        out[i] = values[i] * factors[indices[i]]
    return has_infinity


class _RowEmitter:
    """Emits the loops of one CSR row against a dense matrix, for the two intrinsics below."""

    def __init__(
        self,
        builder: Any,
        values: ArrayOperand,
        indices: ArrayOperand,
        starts: ArrayOperand,
        r: Int64,
        matrix: ArrayOperand,
        scores: ArrayOperand,
    ) -> None:
        self.builder, self.scores, self.score_count = builder, scores.address, matrix.shape[1]
        self.values, self.indices, self.matrix = values, indices, matrix
        rows = r, builder.add(r, llvm_ir.INT64(1)), builder.sub(starts.shape[0], llvm_ir.INT64(1))
        self.start, self.stop, end = (
            llvm_ir.load(
                builder, llvm_ir.add_offsets(builder, starts.address, (row, 8)), llvm_ir.INT64
            )
            for row in rows
        )
        # Prefetching reads indices, and must not read past the last one.
        remaining, limit = builder.sub(end, self.stop), llvm_ir.INT64(_MATRIX_PREFETCH_DISTANCE)
        self.distance = builder.select(builder.icmp_signed("<", remaining, limit), remaining, limit)

    def iterate_vectors(self) -> Iterator[tuple[ir.Value, ir.Value, ir.VectorType]]:
        """Emit loops over the scores, widest vectors first. Yield the index, address and type."""
        builder, start = self.builder, llvm_ir.INT64(0)
        for lane_count in 16, 8, 4, 2, 1:
            stop = builder.and_(self.score_count, start.type(-lane_count))
            with cgutils.for_range_slice(builder, start, stop, start.type(lane_count)) as (k, _):
                address = llvm_ir.add_offsets(builder, self.scores, (k, 8))
                yield k, address, ir.VectorType(llvm_ir.DOUBLE, lane_count)
            start = stop

    def iterate_entries(self, k: ir.Value, lane_count: int) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Emit loops over the row. Yield the address of `matrix[index, k]` and the broadcast value.

        A load may wait for the addresses of all earlier stores, so four entries are loaded first.
        """
        builder, (value_type, values, value_size, _) = self.builder, self.values
        indices, (element, matrix, pitch, shape) = self.indices.address, self.matrix
        is_large = builder.icmp_signed(">", builder.mul(shape[0], pitch), pitch.type(_CACHED_BYTES))
        matrix = llvm_ir.add_offsets(builder, matrix, (k, llvm_ir.get_byte_size(element)))

        def get_address(*terms: Any) -> ir.Value:
            address = llvm_ir.add_offsets(builder, indices, *((term, 4) for term in terms))
            index = builder.zext(llvm_ir.load(builder, address, llvm_ir.INT32), llvm_ir.INT64)
            return llvm_ir.add_offsets(builder, matrix, (index, pitch))

        def load_value(*terms: Any) -> ir.Value:
            address = llvm_ir.add_offsets(builder, values, *((term, value_size) for term in terms))
            value = builder.fpext(llvm_ir.load(builder, address, value_type), llvm_ir.DOUBLE)
            return llvm_ir.splat(builder, value, lane_count)

        remainder = builder.and_(builder.sub(self.stop, self.start), llvm_ir.INT64(3))
        middle = builder.sub(self.stop, remainder)
        for start, stop, step in (self.start, middle, 4), (middle, self.stop, 1):
            with cgutils.for_range_slice(builder, start, stop, llvm_ir.INT64(step)) as (i, _):
                for array, size in ((values, value_size), (indices, 4)) if step > 1 else ():
                    prefetch_address = llvm_ir.add_offsets(
                        builder, array, (i, size), (_CSR_PREFETCH_DISTANCE, size)
                    )
                    llvm_ir.prefetch(builder, prefetch_address, non_temporal=True)
                with builder.if_then(is_large):
                    for a in range(step if lane_count > 1 else 0):
                        prefetch_address = get_address(i, a, self.distance)
                        for line in range(
                            0, lane_count * llvm_ir.get_byte_size(element), CACHE_LINE
                        ):
                            llvm_ir.prefetch(
                                builder, llvm_ir.add_offsets(builder, prefetch_address, (line, 1))
                            )
                yield from [(get_address(i, a), load_value(i, a)) for a in range(step)]


@define_intrinsic(types.void)
def add_row_product(
    builder: Any,
    values: ArrayOperand,
    indices: ArrayOperand,
    starts: ArrayOperand,
    r: Int64,
    matrix: ArrayOperand,
    scores: ArrayOperand,
) -> None:
    """Add `csr[r] @ matrix` to the float64 values at the pointer `scores`."""
    row = _RowEmitter(builder, values, indices, starts, r, matrix, scores)
    for k, target, vector in row.iterate_vectors():
        (sums,) = llvm_ir.allocate_accumulators(builder, vector, 1, 2)
        for i, (address, value) in enumerate(row.iterate_entries(k, vector.count)):
            factors = llvm_ir.load(builder, address, ir.VectorType(matrix.element, vector.count))
            factors = llvm_ir.convert(builder, factors, llvm_ir.DOUBLE)
            llvm_ir.add_product(builder, sums[i % 2], value, factors)
        total = builder.fadd(*map(builder.load, sums))
        llvm_ir.store(builder, target, builder.fadd(llvm_ir.load(builder, target, vector), total))


@define_intrinsic(types.void)
def add_outer_product(
    builder: Any,
    values: ArrayOperand,
    indices: ArrayOperand,
    starts: ArrayOperand,
    r: Int64,
    out: ArrayOperand,
    scores: ArrayOperand,
) -> None:
    """Add the outer product of `csr[r]` and the values at the pointer `scores` to float64 `out`."""
    row = _RowEmitter(builder, values, indices, starts, r, out, scores)
    for k, source, vector in row.iterate_vectors():
        factors = llvm_ir.load(builder, source, vector)
        for address, value in row.iterate_entries(k, vector.count):
            product = builder.fmul(value, factors, flags=["contract"])
            total = builder.fadd(
                llvm_ir.load(builder, address, vector), product, flags=["contract"]
            )
            llvm_ir.store(builder, address, total)
