"""The launchers of `kernels/kmeans.cu`."""

from collections.abc import Iterator

import cupy
import numpy as np

from dmlstats.devices.arrays import sum_arrays, to_scalar
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.grouped import compute_grouped_sums
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    get_max_shared_bytes,
    launch,
)
from dmlstats.devices.cuda.screening import MAX_TILES, TILE_POINTS, PackedPoints, choose_origin
from dmlstats.devices.cuda.tiles import load_tile, slice_tiles
from dmlstats.devices.deferred import deliver_result
from dmlstats.devices.kernel_api.kmeans import AssignmentSums, Centers

# As in the kernels: their threads, and their blocks on a multiprocessor with few and more tiles.
_BLOCK_ROWS = 128
_BLOCKS_PER_SM, _MAX_TILES_BLOCKS_PER_SM = 4, 3
# A weight and a label for each row.
_ROW_STATE_BYTES = 12
# Each center costs a search of every tile. More than this many are summed in a second read.
_MAX_FUSED_CENTERS = 128
_MIN_TILES = 2


def _count_tile_bytes(column_count: int, dtype: np.dtype) -> int:
    vector_count = -(-column_count // 4) * dtype.itemsize // 4
    return _BLOCK_ROWS * 16 * (vector_count | 1)


def _fits_shared_memory(column_count: int, dtype: np.dtype, sum_count: int = 0) -> bool:
    other_bytes = 8 * sum_count + _BLOCK_ROWS * _ROW_STATE_BYTES
    return _count_tile_bytes(column_count, dtype) + other_bytes <= get_max_shared_bytes()


def _count_blocks(table: Table, shared_bytes: int, blocks_per_sm: int) -> int:
    while blocks_per_sm > 1 and get_max_shared_bytes(blocks_per_sm) < shared_bytes:
        blocks_per_sm -= 1
    return count_row_blocks(table.row_count, _BLOCK_ROWS, blocks_per_sm=blocks_per_sm)


def _split_rows(
    columns: Columns, centers: Centers, weights: Array | None
) -> Iterator[tuple[slice, Table]]:
    """Yield the whole table, or dense copies of its rows if the kernels cannot read it in place."""
    shift = centers.shift if centers.shift.any() else None
    table = Table.from_columns(columns, shift, weights)
    is_staged = _fits_shared_memory(columns.n_columns, centers.dtype)
    if is_staged or (shift is None and table.is_dense(centers.dtype)):
        yield slice(None), table
        return
    for rows in slice_tiles(columns.n_rows, columns.n_columns):
        source = Table.from_columns(columns.slice_rows(rows.start, rows.stop), shift)
        dense = load_tile(source, centers.dtype)
        yield rows, Table.from_columns(Columns((dense,)), weights=_slice_rows(weights, rows))


def _slice_rows(array: Array | None, rows: slice) -> Array | None:
    return None if array is None else array[rows]


def _upload_centers(centers: Centers) -> tuple[Array, Array]:
    """Return the shifted centers and an origin for screening, both padded to whole quads."""
    center_count, column_count = centers.points.shape
    values = np.zeros((center_count + 1, column_count + -column_count % 4), centers.dtype)
    values[:-1, :column_count] = centers.shifted
    values[-1] = choose_origin(values[:-1])
    uploaded = cupy.asarray(values)
    return uploaded[:-1], uploaded[-1]


def _assign_rows(
    columns: Columns,
    centers: Centers,
    weights: Array | None,
    labels: Array | None,
    distances: Array | None,
    sum_count: int = 0,
) -> Array:
    """Return `sum_count` cluster sums, and then the inertia, as a delivered result."""
    dtype, (points, origin) = centers.dtype, _upload_centers(centers)
    packed = PackedPoints.from_points(points, origin)
    is_staged = _fits_shared_memory(columns.n_columns, dtype)
    has_few_centers = is_staged and len(points) <= 2 * _MIN_TILES * TILE_POINTS
    tile_count = _MIN_TILES if has_few_centers else MAX_TILES[dtype.itemsize]
    blocks_per_sm = _BLOCKS_PER_SM if has_few_centers else _MAX_TILES_BLOCKS_PER_SM
    shared_bytes = 8 * sum_count + _BLOCK_ROWS * _ROW_STATE_BYTES
    shared_bytes += _count_tile_bytes(columns.n_columns, dtype) if is_staged else 0
    sums = []
    for rows, table in _split_rows(columns, centers, weights):
        block_count = _count_blocks(table, shared_bytes, blocks_per_sm)
        partials = cupy.empty((block_count, sum_count + 1), np.float64)
        launch(
            format_instance_name("assign_rows", dtype, tile_count, is_staged), (block_count,),
            table.argument, points, packed.argument, np.int32(sum_count),
            _slice_rows(labels, rows), _slice_rows(distances, rows), partials,
            threads=_BLOCK_ROWS, shared_bytes=shared_bytes,
        )  # fmt: skip
        sums.append(partials.sum(axis=0))
    return deliver_result(sum_arrays(sums))


def find_nearest_centers(
    columns: Columns,
    centers: Centers,
    weights: Array | None,
    labels: Array | None = None,
    distances: Array | None = None,
) -> Array:
    return to_scalar(_assign_rows(columns, centers, weights, labels, distances)[-1], float)


def assign_and_sum(
    columns: Columns,
    centers: Centers,
    weights: Array | None,
    labels: Array | None = None,
    distances: Array | None = None,
) -> AssignmentSums:
    center_count, column_count = centers.points.shape
    pitch = column_count + -column_count % 4 + 2
    sum_count = center_count * pitch
    if center_count <= _MAX_FUSED_CENTERS and _fits_shared_memory(
        column_count, centers.dtype, sum_count
    ):
        sums = _assign_rows(columns, centers, weights, labels, distances, sum_count)
        by_center, inertia = sums[:-1].reshape(center_count, pitch), sums[-1]
        weight, residual = by_center[:, -2], by_center[:, :column_count]
        return AssignmentSums(weight, residual, to_scalar(inertia, float))
    labels = cupy.empty(columns.n_rows, np.int32) if labels is None else labels
    inertia = find_nearest_centers(columns, centers, weights, labels, distances)
    sums = compute_grouped_sums(columns, labels, center_count, weights, centers.points)
    return AssignmentSums(sums[1][:, 0], sums[2], inertia)


def launch_center_distances(
    table: Table, points: Array, out: Array, is_finite: Array, takes_root: bool
) -> None:
    """Queue `center_distances` for a table from `_split_rows`, or any dense, unshifted one."""
    is_staged = _fits_shared_memory(table.column_count, points.dtype)
    shared_bytes = _count_tile_bytes(table.column_count, points.dtype) if is_staged else 0
    launch(
        format_instance_name("center_distances", points.dtype, is_staged),
        (_count_blocks(table, shared_bytes, _BLOCKS_PER_SM),), table.argument, points,
        np.int32(len(points)), np.bool_(takes_root), out,
        *(stride // out.itemsize for stride in out.strides), is_finite,
        threads=_BLOCK_ROWS, shared_bytes=shared_bytes,
    )  # fmt: skip


def write_center_distances(
    columns: Columns, centers: Centers, out: Array, takes_root: bool
) -> Array:
    """Fill `out`, which has the centers' dtype, and return a flag on the GPU for all finite."""
    points, _ = _upload_centers(centers)
    is_finite = cupy.ones(1, np.bool_)
    for rows, table in _split_rows(columns, centers, None):
        launch_center_distances(table, points, out[rows], is_finite, takes_root)
    return is_finite


def compute_center_distances(columns: Columns, centers: Centers) -> Array:
    out = cupy.empty((columns.n_rows, len(centers.points)), centers.dtype)
    write_center_distances(columns, centers, out, takes_root=False)
    return out
