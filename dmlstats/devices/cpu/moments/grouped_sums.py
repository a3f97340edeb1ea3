"""Sums by group, their centering and merging, and scaled distances to the centers of classes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    Float64,
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
    strict_subroutine,
)
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, prefetch
from dmlstats.devices.cpu.elementwise.label_codes import encode_labels
from dmlstats.devices.cpu.linalg.distances import write_distances
from dmlstats.devices.cpu.loaders.dense_sparse_split import iterate_dense_chunks, split_dense_sparse
from dmlstats.devices.cpu.loaders.in_place import FLOAT64
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, get_tile_capacity, load_tile
from dmlstats.devices.cpu.moments.sparse_sums import add_sparse_totals, write_sparse_sums
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.kernel_api.grouped import GroupKernels

# One vector updates the sums of this many columns.
_LANES = 4
_ORIGIN, _WEIGHT, _TOTAL, _SQUARES, _MISSING = range(5)
# Larger sums are evicted before their group's next row, so they are prefetched.
_MAX_CACHED_BYTES = 2**18
_PREFETCH_ROWS = 8
_Fields = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class CpuGroupKernels(GroupKernels):
    encode_labels = staticmethod(encode_labels)

    def compute_grouped_sums(
        self,
        columns: Columns,
        codes: np.ndarray,
        group_count: int,
        weights: np.ndarray | None,
        origin: np.ndarray | None = None,
    ) -> np.ndarray:
        column_count = columns.n_columns
        if columns.is_sparse:
            dense, dense_indices, sparse, span, _ = split_dense_sparse(columns)
            out = np.empty((5, group_count, column_count))
            out[0] = 0 if origin is None else origin
            write_sparse_sums(sparse, out[0, :, span], weights, codes, out[1:, :, span])
            if len(dense_indices):
                origin = None if origin is None else out[0][:, dense_indices]
                out[:, :, dense_indices] = self.compute_grouped_sums(
                    dense, codes, group_count, weights, origin
                )
            return out
        sums = allocate_aligned_zeros((group_count, 5, column_count + -column_count % _LANES))
        sums[:, _ORIGIN, :column_count] = np.nan if origin is None else origin
        tile = allocate_tile(
            column_count, min(columns.n_rows, 256 if column_count <= 128 else 128), np.float64
        )
        vectors = as_read_only(codes, np.intp), as_read_only(weights, np.float64)
        _add_grouped_sums(columns.build_layout(), *vectors, tile, sums)
        sums[:, _ORIGIN][np.isnan(sums[:, _ORIGIN])] = 0  # The group has no value in the column.
        return sums.transpose(1, 0, 2)[:, :, :column_count]

    def compute_grouped_totals(
        self,
        columns: Columns,
        codes: np.ndarray,
        group_count: int,
        weights: np.ndarray | None,
        nonnegative: bool = False,
    ) -> np.ndarray:
        if nonnegative and any(map(_has_negative_values, columns.panels)):
            return np.full((group_count, 1 + columns.n_columns), np.nan)
        if not columns.is_sparse:
            zeros = np.zeros((group_count, columns.n_columns))
            _, weight, total, _, missing = self.compute_grouped_sums(
                columns, codes, group_count, weights, zeros
            )
            total[missing > 0] = np.nan
            return np.hstack([weight[:, :1] + missing[:, :1], total])
        dense, dense_indices, sparse, span, _ = split_dense_sparse(columns)
        out = np.zeros((group_count, 1 + columns.n_columns))
        out[:, 0] = self.sum_group_weights(codes, group_count, weights)
        add_sparse_totals(sparse, weights, codes, out, 1 + span.start)
        if len(dense_indices):
            out[:, 1 + dense_indices] = self.compute_grouped_totals(
                dense, codes, group_count, weights
            )[:, 1:]
        return out

    def sum_group_weights(
        self, codes: np.ndarray, group_count: int, weights: np.ndarray | None
    ) -> np.ndarray:
        out = np.zeros((group_count + 1, 4 if group_count < 1024 else 1))
        _add_group_weights(as_read_only(codes, np.intp), as_read_only(weights, np.float64), out)
        return out[1:].sum(axis=1)

    def write_scaled_distances(
        self,
        columns: Columns,
        centers: np.ndarray,
        scales: np.ndarray,
        out: np.ndarray,
        bias: np.ndarray | None = None,
    ) -> bool:
        zero_shift = np.zeros(columns.n_columns)
        for rows, chunk in iterate_dense_chunks(columns):
            write_distances(chunk, zero_shift, [centers, scales], out.T, rows.start or 0)
        may_have_non_finite = not np.isfinite(out[:, 0]).all()
        if bias is not None:
            out += bias
        return may_have_non_finite


def _has_negative_values(panel: np.ndarray | SparsePanel) -> bool:
    values = panel.values[panel.stored_slice] if isinstance(panel, SparsePanel) else panel
    return bool(values.dtype.kind in "if" and values.size and values.min() < 0)


@define_intrinsic(types.void)
def _add_vector(
    builder: Any, address: Int64, offsets: Any, weight: Float64, sums: Int64, field_stride: Int64
) -> None:
    """Add the float64 values at `values + offsets` to their sums, and initialize unset origins.

    `sums` is the address of the origins, and the other fields follow `field_stride` bytes apart.
    """
    vector = ir.VectorType(llvm_ir.DOUBLE, _LANES)
    values = zero = vector(None)
    for lane, offset in enumerate(cgutils.unpack_tuple(builder, offsets)):
        value = llvm_ir.load(builder, builder.add(address, offset), llvm_ir.DOUBLE)
        values = builder.insert_element(values, value, llvm_ir.INT32(lane))
    weight = llvm_ir.splat(builder, weight, _LANES)

    def is_nan(numbers: ir.Value) -> ir.Value:
        return builder.fcmp_unordered("uno", numbers, numbers)

    def add_to_field(field: int, term: ir.Value) -> None:
        target = llvm_ir.add_offsets(builder, sums, (field, field_stride))
        total = builder.fadd(llvm_ir.load(builder, target, vector), term, flags=["contract"])
        llvm_ir.store(builder, target, total)

    def add_powers(term: ir.Value, shifted: ir.Value) -> None:
        for field in _WEIGHT, _TOTAL, _SQUARES:
            add_to_field(field, term)
            term = builder.fmul(term, shifted, flags=["contract"])

    origin = llvm_ir.load(builder, sums, vector)
    shifted = builder.fsub(values, origin)
    nan_mask = builder.bitcast(is_nan(shifted), ir.IntType(_LANES))
    with builder.if_else(cgutils.is_null(builder, nan_mask), True) as (without_nan, with_nan):
        with without_nan:
            add_powers(weight, shifted)
        with with_nan:
            is_missing, is_non_finite = is_nan(values), is_nan(builder.fsub(values, values))
            is_infinite = builder.xor(is_missing, is_non_finite)
            origin = builder.select(
                is_nan(origin), builder.select(is_infinite, zero, values), origin
            )
            llvm_ir.store(builder, sums, origin)
            add_to_field(_MISSING, builder.select(is_missing, weight, zero))
            shifted = builder.select(is_missing, zero, builder.fsub(values, origin))
            add_powers(builder.select(is_missing, zero, weight), shifted)


@kernel
def _add_grouped_sums(
    layout: np.ndarray, codes: np.ndarray, weights: np.ndarray, tile: np.ndarray, sums: np.ndarray
) -> None:
    """Add to `sums[group, field, column]`, in which an unset origin is NaN.

    A group's sums are contiguous, so a row touches few cache lines for any number of groups.
    A single float64 panel is read in place, and any other table through the tile.
    """
    column_count, total_rows, sums_address = len(tile), len(codes), np.int64(sums.ctypes.data)
    group_stride, field_stride, zero_shift = sums.strides[0], sums.strides[1], np.zeros(len(tile))
    exceeds_cache = sums.size * 8 > _MAX_CACHED_BYTES
    is_in_place = len(layout) == 1 and layout[0, 4] == FLOAT64
    row_stride, pitch = (layout[0, 1], layout[0, 2]) if is_in_place else (8, tile.strides[0])
    # The last vector may repeat a column, whose duplicate sums go to the padding.
    full_offsets, last_lane = (0, pitch, 2 * pitch, 3 * pitch), (column_count - 1) % _LANES
    last_offsets = 0, min(1, last_lane) * pitch, min(2, last_lane) * pitch, last_lane * pitch
    next_group = codes[0] if total_rows else -1
    for start in range(0, total_rows, get_tile_capacity(tile)):
        row_count, base = (
            min(get_tile_capacity(tile), total_rows - start),
            layout[0, 0] + start * row_stride,
        )
        if not is_in_place:
            load_tile(layout, start, row_count, zero_shift, 1.0, tile)
            base = np.int64(tile.ctypes.data)
        for row in range(start, start + row_count):
            # Loaded a row early, or it would wait for the addresses of this row's stores.
            group, next_group = next_group, codes[np.uint64(min(row + 1, total_rows - 1))]
            if exceeds_cache:
                later_group = codes[min(row + _PREFETCH_ROWS, total_rows - 1)]
                for line in range(0, _MISSING * field_stride, CACHE_LINE):
                    prefetch(sums_address + later_group * group_stride + line)
            weight = weights[np.uint64(row)] if len(weights) else 1.0
            if group < 0 or weight == 0:
                continue
            values, target = base + (row - start) * row_stride, sums_address + group * group_stride
            for j in range(0, column_count, _LANES):
                address, is_full = values + j * pitch, j < column_count - _LANES
                # Each row prefetches one of a vector's columns, in rotation.
                prefetch(
                    address
                    + 32 * row_stride
                    + (row & 3 if is_full else min(row & 3, last_lane)) * pitch
                )
                _add_vector(
                    address,
                    full_offsets if is_full else last_offsets,
                    weight,
                    target + 8 * j,
                    field_stride,
                )


@kernel
def _add_group_weights(codes: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add each row's weight, or 1 if `weights` is empty, to `out[code + 1]`.

    Consecutive rows use different columns of `out`, which breaks the dependency between additions.
    """
    column_mask, remainder_start = out.shape[1] - 1, len(codes) - len(codes) % 4
    for batch in range(remainder_start // 4):
        r = 4 * batch
        # Loaded first, or each would wait for the address of the store before it.
        groups = codes[r], codes[r + 1], codes[r + 2], codes[r + 3]
        for k in range(4):
            out[np.uint64(groups[k] + 1), np.uint64(k & column_mask)] += (
                weights[r + k] if len(weights) else 1.0
            )
    for r in range(remainder_start, len(codes)):
        out[codes[r] + 1, 0] += weights[r] if len(weights) else 1.0


@kernel
def center_sums(sums: np.ndarray, max_cancellation: float) -> bool:
    """Do `Moments.from_sums` in place on `Device.compute_grouped_sums`, in one loop.

    Returns whether centering shrank any sum of squares by a factor of over `max_cancellation`.
    """
    has_cancellation = False
    for g in range(sums.shape[1]):
        for j in range(sums.shape[2]):
            weight, total, squares = sums[1, g, j], sums[2, g, j], sums[3, g, j]
            offset = total / weight if weight > 0 else 0.0
            centered = squares - total * offset
            has_cancellation |= squares > max_cancellation * centered
            sums[2, g, j], sums[3, g, j] = offset, 0.0 if centered < 1e-12 * squares else centered
    return has_cancellation


@strict_subroutine
def _subtract_center(origin: float, offset: float, center: float) -> float:
    # Reassociation would add `offset` first, and so round it away.
    return (origin - center) + offset


@kernel
def merge_moments(fields: _Fields, group_indices: np.ndarray, out: np.ndarray) -> None:
    """Merge row i of the `fields` of `Moments` into `out[group_indices[i], field, column]`.

    The side with more weight provides the origin, so that it stays near the mean.
    """
    for i, g in enumerate(group_indices):
        for j in range(out.shape[2]):
            out[g, 4, j] += fields[4][i, j]
            old_weight, new_weight = out[g, 0, j], fields[0][i, j]
            if new_weight == 0:
                continue
            center = out[g, 1, j] if old_weight >= new_weight else fields[1][i, j]
            new_offset = _subtract_center(fields[1][i, j], fields[2][i, j], center)
            old_offset = (
                _subtract_center(out[g, 1, j], out[g, 2, j], center) if old_weight else new_offset
            )
            old_fraction, new_fraction = (
                old_weight / (old_weight + new_weight),
                new_weight / (old_weight + new_weight),
            )
            out[g, 0, j], out[g, 1, j] = old_weight + new_weight, center
            out[g, 2, j] = (
                old_fraction * old_offset + new_fraction * new_offset if old_weight else new_offset
            )
            out[g, 3, j] += (
                fields[3][i, j] + old_weight * new_fraction * (new_offset - old_offset) ** 2
            )
