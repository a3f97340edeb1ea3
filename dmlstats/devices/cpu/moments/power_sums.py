"""Weighted sums of powers of shifted values, minima and maxima, for dense and sparse columns."""

from functools import reduce

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.loaders.dense_sparse_split import (
    iterate_dense_chunks,
    slice_optional,
    split_dense_sparse,
)
from dmlstats.devices.cpu.loaders.tiles import (
    allocate_float64_tile,
    build_vector_layout,
    get_tile_capacity,
    load_tile,
    load_vector,
)
from dmlstats.devices.cpu.moments.column_sums_simd import EMPTY_SUMS, compute_column_sums
from dmlstats.devices.cpu.moments.sparse_sums import compute_sparse_min_max, write_sparse_sums


def compute_shifted_sums(
    columns: Columns, shift: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    if not columns.is_sparse:
        return compute_column_sums(columns, shift, weights, degree=2)[[0, 1, 2, 5]]
    # A count of zeros is exact, but their weight is a difference, which may cancel.
    dense, dense_indices, sparse, span, _ = split_dense_sparse(
        columns, None if weights is None else shift, weights
    )
    out = np.empty((4, len(shift)))
    write_sparse_sums(sparse, shift[None, span], weights, None, out[:, None, span])
    if len(dense_indices):
        out[:, dense_indices] = compute_shifted_sums(dense, shift[dense_indices], weights)
    return out


def compute_min_max(columns: Columns, weights: np.ndarray | None) -> np.ndarray:
    if not columns.is_sparse:
        return compute_column_sums(
            columns, np.zeros(columns.n_columns), weights, degree=0, bounds=True
        )[6:]
    dense, dense_indices, sparse, span, _ = split_dense_sparse(columns)
    out = np.empty((2, columns.n_columns))
    out[:, span] = compute_sparse_min_max(sparse, weights)
    if len(dense_indices):
        out[:, dense_indices] = compute_min_max(dense, weights)
    return out


def compute_power_sums(
    columns: Columns,
    shift: np.ndarray,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    bounds: bool = True,
) -> np.ndarray:
    if groups is None:
        chunk_sums = (
            compute_column_sums(chunk, shift[0], slice_optional(weights, rows), 4, bounds)
            for rows, chunk in iterate_dense_chunks(columns)
        )
        return reduce(_merge_power_sums, chunk_sums)[:, None]
    out, tile = np.tile(EMPTY_SUMS, (*shift.shape, 1)), allocate_float64_tile(columns)
    for rows, chunk in iterate_dense_chunks(columns):
        vectors = (
            as_read_only(slice_optional(weights, rows), np.float64),
            as_read_only(groups[rows], np.int64),
        )
        _add_grouped_powers(chunk.build_layout(), as_read_only(shift), *vectors, tile, out)
    return out.transpose(2, 0, 1)


def _merge_power_sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vstack([a[:6] + b[:6], np.minimum(a[6], b[6]), np.maximum(a[7], b[7])])


@kernel
def _add_grouped_powers(
    layout: np.ndarray,
    shift: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    tile: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out[group, column]`, whose eight fields share a cache line."""
    zero_shift = np.zeros(shift.shape[1])
    for start in range(0, len(groups), get_tile_capacity(tile)):
        row_count = min(get_tile_capacity(tile), len(groups) - start)
        load_tile(layout, start, row_count, zero_shift, 1.0, tile)
        for r in range(row_count):
            group, weight = groups[start + r], weights[start + r] if len(weights) else 1.0
            for j in range(len(zero_shift) if group >= 0 and weight > 0 else 0):
                value, term = tile[j, r], weight
                if np.isnan(value):
                    out[group, j, 5] += weight
                    continue
                d = value - shift[group, j]
                for k in range(5):
                    out[group, j, k] += term
                    term *= d
                out[group, j, 6] = min(out[group, j, 6], value)
                out[group, j, 7] = max(out[group, j, 7], value)


def compute_pairwise_sums(
    columns: Columns, shift: np.ndarray, weights: np.ndarray | None, pair_mask: np.ndarray
) -> np.ndarray:
    out, tile = np.zeros((4, *shift.shape)), allocate_float64_tile(columns)
    for rows, chunk in iterate_dense_chunks(columns):
        layouts = chunk.build_layout(), build_vector_layout(slice_optional(weights, rows))
        _add_pairwise_sums(*layouts, chunk.n_rows, shift, pair_mask, tile, out)
    return out


@kernel
def _add_pairwise_sums(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    pair_mask: np.ndarray,
    tile: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the sums of each pair of columns in `pair_mask`, over the rows where neither is NaN."""
    capacity, column_count, zero_shift = get_tile_capacity(tile), len(shift), np.zeros(len(shift))
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        load_tile(layout, start, row_count, zero_shift, 1.0, tile)
        load_vector(weights_layout, start, row_count, tile, column_count)
        for i in range(column_count):
            for j in range(i + 1):
                if not pair_mask[i, j]:
                    continue
                shift_i, shift_j = shift[i, j], shift[j, i]
                weight_sum = sum_i = sum_j = squares_i = squares_j = product = 0.0
                for r in range(row_count):
                    a, b, weight = tile[i, r] - shift_i, tile[j, r] - shift_j, tile[column_count, r]
                    if np.isnan(a) | np.isnan(b) | (weight == 0):
                        a = b = weight = 0.0
                    weight_sum += weight
                    sum_i += weight * a
                    sum_j += weight * b
                    squares_i += weight * a * a
                    squares_j += weight * b * b
                    product += weight * a * b
                out[0, i, j] = out[0, j, i] = out[0, i, j] + weight_sum
                out[3, i, j] = out[3, j, i] = out[3, i, j] + product
                out[1, i, j] += sum_i
                out[2, i, j] += squares_i
                if i != j:
                    out[1, j, i] += sum_j
                    out[2, j, i] += squares_j
