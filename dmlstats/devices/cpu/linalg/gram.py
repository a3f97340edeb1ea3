"""The weighted Gram matrix of shifted columns, in one read."""

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import VECTOR_BYTES, as_read_only, kernel
from dmlstats.devices.cpu.codegen.simd import REGISTER_BLOCK, add_dot_products, get_row_pointer
from dmlstats.devices.cpu.linalg.sparse_matvec import add_outer_product
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays, split_dense_sparse
from dmlstats.devices.cpu.loaders.tiles import (
    allocate_tile,
    build_vector_layout,
    find_column_addresses,
    get_tile_capacity,
    load_design,
    load_tile,
)
from dmlstats.devices.csr_view import SparsePanel

# This many columns of a tile stay in the L2 cache while the others stream past them.
_CACHED_COLUMNS = REGISTER_BLOCK * (48 // REGISTER_BLOCK)
_TILE_VECTORS = 128
_GOLDEN_RATIO = 0.6180339887498949
_SPARSE_TILE_ROWS = 256
# Partial sums restart after this many rows, or their rounding error would exceed that of tiles.
_MIN_CHUNK_ROWS = 2**14


def compute_shifted_gram(
    columns: Columns, shift: np.ndarray, weights: np.ndarray | None, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    if columns.is_sparse:
        return _compute_mixed_gram(columns, shift, weights, dtype)
    total_rows, size = columns.n_rows, columns.n_columns + 1
    padded_size = -(-size // REGISTER_BLOCK) * REGISTER_BLOCK
    gram, increments = np.zeros((padded_size, padded_size)), np.zeros((2, padded_size))
    tile = allocate_tile(
        padded_size, min(total_rows, _TILE_VECTORS * VECTOR_BYTES // dtype.itemsize), dtype
    )
    _add_products(
        columns.build_layout(), build_vector_layout(weights), total_rows, shift, tile,
        np.zeros(size - 1, np.int64), gram, increments,
    )  # fmt: skip
    return gram[:size, :size], increments[1, : size - 1]


def _compute_mixed_gram(
    columns: Columns, shift: np.ndarray, weights: np.ndarray | None, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Assemble the Gram matrix from its dense, sparse and cross terms. The last two use float64."""
    dense, dense_indices, sparse, sparse_slice, sparse_shift = split_dense_sparse(
        columns, shift, weights
    )
    gram, squared_increments = np.zeros((len(shift) + 1, len(shift) + 1)), np.zeros(len(shift))
    if len(dense_indices):
        dense_gram, squared_increments[dense_indices] = compute_shifted_gram(
            dense, shift[dense_indices], weights, dtype
        )
    else:
        dense_gram = np.array([[columns.n_rows if weights is None else weights.sum()]], np.float64)
    sparse_gram, cross = _compute_sparse_products(sparse, dense, shift[dense_indices], weights)
    if sparse_shift.any():
        sparse_gram -= np.outer(cross[:, -1], sparse_shift)
        cross -= np.outer(sparse_shift, dense_gram[-1])
        sparse_gram -= np.outer(sparse_shift, cross[:, -1])
    _mirror_lower_triangle(sparse_gram)
    design_indices = np.append(dense_indices, len(shift))
    gram[sparse_slice, sparse_slice] = sparse_gram
    gram[sparse_slice, design_indices], gram[design_indices, sparse_slice] = cross, cross.T
    gram[np.ix_(design_indices, design_indices)] = dense_gram
    return gram, squared_increments


@kernel
def _add_products(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    tile: np.ndarray,
    prefetch_addresses: np.ndarray,
    out: np.ndarray,
    increments: np.ndarray,
) -> None:
    """Add the Gram matrix of every tile of the design matrix to `out`, in float64.

    A tile is 128 vectors long. That amortizes the horizontal sums of each register block, keeps
    `_CACHED_COLUMNS` in the cache, and limits the float32 additions of a lane to 128.
    `increments[0]` is the diagonal so far, and `increments[1]` sums the squares of its increments.
    """
    capacity, size = get_tile_capacity(tile), len(tile)
    lane_count, block_count = VECTOR_BYTES // tile.itemsize, size // REGISTER_BLOCK
    # The prefetches of the next tile's columns are spaced evenly over the register blocks.
    interval = max(1, block_count * (block_count + 1) // 2 // len(prefetch_addresses))
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        # Columns with few distinct values would round alike in every float32 tile. A scale that
        # varies by tile makes those errors independent, so that they average out.
        scale = (
            np.float64(np.float32(1 + start // capacity * _GOLDEN_RATIO % 1))
            if tile.itemsize == 4
            else 1.0
        )
        load_design(layout, weights_layout, start, row_count, shift, scale, tile)
        find_column_addresses(layout, start + capacity, capacity, prefetch_addresses)
        length = (row_count + lane_count - 1) // lane_count * lane_count
        prefetch_column, elapsed = 0, 0
        for first in range(0, size, _CACHED_COLUMNS):
            for i in range(first, size, REGISTER_BLOCK):
                for j in range(first, min(i + 1, first + _CACHED_COLUMNS), REGISTER_BLOCK):
                    address = prefetch_addresses[prefetch_column]
                    add_dot_products(
                        tile, i, j, length, 1 / (scale * scale), out, address, REGISTER_BLOCK
                    )
                    elapsed += 1
                    if elapsed == interval and prefetch_column + 1 < len(prefetch_addresses):
                        prefetch_column, elapsed = prefetch_column + 1, 0
        for j in range(size):
            increment = out[j, j] - increments[0, j]
            increments[0, j] = out[j, j]
            increments[1, j] += increment * increment
    _mirror_lower_triangle(out)


@kernel
def _mirror_lower_triangle(matrix: np.ndarray) -> None:
    for first in range(0, len(matrix), _CACHED_COLUMNS):
        for i in range(first, len(matrix)):
            for j in range(first, min(i, first + _CACHED_COLUMNS)):
                matrix[j, i] = matrix[i, j]


def _compute_sparse_products(
    panel: SparsePanel, dense: Columns, shift: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted products of `panel` with itself and with `[dense − shift, 1]`.

    Only the lower triangle of the first is valid.
    """
    column_count, weights = panel.n_columns, as_read_only(weights, np.float64)
    gram, cross = np.zeros((column_count, column_count)), np.zeros((column_count, len(shift) + 1))
    tile = allocate_tile(len(shift) + 1, min(len(panel), _SPARSE_TILE_ROWS), np.float64)
    tile[len(shift)] = 1
    step = max(_MIN_CHUNK_ROWS, column_count**2 // 8)
    for start in range(0, len(panel), step):
        rows, layout = (
            slice(start, start + step),
            dense.slice_rows(start, start + step).build_layout(),
        )
        sums = (gram, cross) if start == 0 else (np.zeros_like(gram), np.zeros_like(cross))
        chunk = *get_csr_arrays(panel[rows]), weights[rows]
        _add_sparse_gram(*chunk, sums[0])
        _add_cross_products(*chunk, layout, shift, tile, sums[1])
        if start:
            gram += sums[0]
            cross += sums[1]
    return gram, cross


@kernel
def _add_sparse_gram(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Add each stored value's products with its row's values up to itself.

    Four values are processed together. They share the loads, but add a few upper-triangle products.
    """
    for r in range(len(starts) - 1):
        weight, first, stop = weights[r] if len(weights) else 1.0, starts[r], starts[r + 1]
        middle = first + (stop - first) % np.uint64(4)
        for i in range(first, middle):
            value, row = weight * values[i], get_row_pointer(gram, indices[i])
            for other in range(first, i + np.uint64(1)):
                row[indices[other]] += value * values[other]
        for i in range(middle, stop, np.uint64(4)):
            batch, columns = values[i:], indices[i:]
            a, b, c, d = weight * batch[0], weight * batch[1], weight * batch[2], weight * batch[3]
            row_a, row_b = get_row_pointer(gram, columns[0]), get_row_pointer(gram, columns[1])
            row_c, row_d = get_row_pointer(gram, columns[2]), get_row_pointer(gram, columns[3])
            for other in range(first, i + np.uint64(4)):
                j, value = indices[other], np.float64(values[other])
                row_a[j] += a * value
                row_b[j] += b * value
                row_c[j] += c * value
                row_d[j] += d * value


@kernel
def _add_cross_products(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    layout: np.ndarray,
    shift: np.ndarray,
    tile: np.ndarray,
    cross: np.ndarray,
) -> None:
    """Add each stored value times its row of the tile to its column's row of `cross`."""
    total_rows, capacity = len(starts) - 1, get_tile_capacity(tile)
    row = np.empty((1, len(tile)))
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        load_tile(layout, start, row_count, shift, 1.0, tile)
        for r in range(row_count):
            weight = weights[start + r] if len(weights) else 1.0
            for k in range(len(tile)):
                row[0, k] = weight * tile[k, r]
            add_outer_product(values, indices, starts, start + r, cross, get_row_pointer(row, 0))
