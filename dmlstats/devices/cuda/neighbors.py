"""The launcher of `kernels/neighbors.cu`."""

from itertools import count
from math import gcd

import cupy
import numpy as np

from dmlstats.devices.arrays import is_on_gpu
from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import (
    format_instance_name,
    get_multiprocessor_count,
    launch,
)
from dmlstats.devices.cuda.screening import MAX_TILES, TILE_POINTS, PackedPoints, choose_origin

# As in the kernel.
_BLOCK_WARPS, _BLOCKS_PER_SM = 4, 3
# Points that have not been prepared are uploaded and packed in batches of this many values.
_BATCH_VALUES = 2**25
_ORIGIN_SAMPLE_ROWS = 64
# Each split fills heaps of its own, which takes many exact distances.
_MIN_SPLIT_POINTS_PER_NEIGHBOR = 64
_MAX_HEAP_ENTRIES = 2**23


def prepare_search(points: Array, threads: int = 1) -> PackedPoints:
    sample = points[:: -(-len(points) // _ORIGIN_SAMPLE_ROWS)].get()
    origin = np.pad(choose_origin(sample), (0, -points.shape[1] % 4))
    return PackedPoints.from_points(points, cupy.asarray(origin))


def find_neighbors(
    points: Array,
    queries: Array,
    k: int,
    structure: PackedPoints | None = None,
    limit: float = np.inf,
) -> tuple[Array, Array]:
    gpu_queries = cupy.asarray(queries)
    if structure is not None:
        result = _select_nearest(*_search_splits(points, structure, gpu_queries, k), k)
    else:
        result = _search_batches(points, gpu_queries, k)
    return result if is_on_gpu(queries) else (result[0].get(), result[1].get())


def _search_batches(points: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """Search points of any number, on the host or on the GPU, in bounded memory."""
    step = max(1, _BATCH_VALUES // max(points.shape[1], 16))
    squared_distances, rows = cupy.empty((len(queries), 0)), cupy.empty((len(queries), 0), np.int64)
    for start in range(0, len(points), step):
        batch = cupy.asarray(points[start : start + step])
        batch_distances, batch_rows = _search_splits(batch, prepare_search(batch), queries, k)
        squared_distances = cupy.concatenate([squared_distances, batch_distances], axis=1)
        rows = cupy.concatenate([rows, batch_rows.astype(np.int64) + start], axis=1)
        squared_distances, rows = _select_nearest(squared_distances, rows, k)
    return squared_distances, rows


def _select_nearest(squared_distances: Array, rows: Array, k: int) -> tuple[Array, Array]:
    """Return each query's k nearest candidates, of which equally near ones must be in order."""
    if squared_distances.shape[1] > k:
        order = cupy.argsort(squared_distances, axis=1, kind="stable")[:, :k]
        squared_distances, rows = (
            cupy.take_along_axis(squared_distances, order, 1),
            cupy.take_along_axis(rows, order, 1),
        )
    return squared_distances, rows.astype(np.int64, copy=False)


def _search_splits(
    points: Array, packed: PackedPoints, queries: Array, k: int
) -> tuple[Array, Array]:
    """Return the k nearest points of each of several splits, concatenated along axis 1."""
    (query_count, column_count), tile_count = queries.shape, MAX_TILES[points.itemsize]
    centered = cupy.zeros((query_count, len(packed.origin)), points.dtype)
    centered[:, :column_count] = queries - packed.origin[:column_count]
    query_tiles = -(-query_count // 32)
    max_splits = min(
        get_multiprocessor_count() * _BLOCKS_PER_SM * _BLOCK_WARPS // query_tiles,
        len(points) // (_MIN_SPLIT_POINTS_PER_NEIGHBOR * k),
        _MAX_HEAP_ENTRIES // (query_count * k),
    )
    chunk_count = -(-len(points) // (TILE_POINTS * tile_count))
    split_chunks = -(-chunk_count // max(max_splits, 1))
    split_count = -(-chunk_count // split_chunks)
    # Steps of the golden ratio spread any number of visits evenly.
    chunk_step = next(s for s in count(int(0.618 * split_chunks)) if gcd(s, split_chunks) == 1)
    shape = query_count, split_count * k
    squared_distances, rows = cupy.empty(shape, np.float64), cupy.empty(shape, np.int32)
    sizes = query_count, column_count, k, split_count, split_chunks, chunk_step
    launch(
        format_instance_name("find_neighbors", points.dtype, tile_count),
        (-(-query_tiles * split_count // _BLOCK_WARPS),), packed.argument, points, queries,
        centered, *map(np.int32, sizes), squared_distances, rows, threads=32 * _BLOCK_WARPS,
    )  # fmt: skip
    return squared_distances, rows
