"""The nearest rows by a Minkowski distance other than the Euclidean, or by any given distances."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import KDTree

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, ordered_kernel, subroutine
from dmlstats.devices.cpu.neighbors.heap import is_farther, replace_heap_root, sort_heap

# A transposed tile of this many points and 32 columns fills the L1 cache.
_TILE_ROWS = 128
# With more columns or fewer rows, a k-d tree prunes too little to beat the vectorized scan.
_MAX_TREE_COLUMNS, _MIN_TREE_ROWS = 8, 2048

# Each query's distances and row indices, by distance and then by index.
type Neighbors = tuple[np.ndarray, np.ndarray]


def build_minkowski_tree(points: np.ndarray, power: float) -> KDTree | None:
    """Return a tree for `find_minkowski_neighbors`, or None if a scan is faster."""
    row_count, column_count = points.shape
    if power < 1 or column_count > _MAX_TREE_COLUMNS or row_count < _MIN_TREE_ROWS:
        return None
    return KDTree(points, leafsize=32, balanced_tree=False)


def find_minkowski_neighbors(
    points: np.ndarray, queries: np.ndarray, k: int, power: float, tree: KDTree | None = None
) -> Neighbors:
    if tree is None or k >= len(points):
        distances, rows = _create_heaps(len(queries), k)
        padded_queries = np.pad(queries, [(0, 0), (0, -queries.shape[1] % 4)])
        _scan_points(as_read_only(points), as_read_only(padded_queries), power, distances, rows)
        _sort_heaps(distances, rows)
        return distances if power in (1, np.inf) else distances ** (1 / power), rows
    distances, rows = tree.query(queries, k + 1, p=power)
    order = np.lexsort((rows, distances))
    distances, rows = (np.take_along_axis(values, order, 1) for values in (distances, rows))
    # Among rows that tie for the last rank, the tree may have missed those of the lowest index.
    if len(tied := np.flatnonzero(distances[:, -1] == distances[:, -2])):
        distances[tied, :k], rows[tied, :k] = find_minkowski_neighbors(
            points, queries[tied], k, power
        )
    return distances[:, :k], rows[:, :k]


def select_nearest(query_count: int, k: int, matrices: Iterable[np.ndarray]) -> Neighbors:
    """Return the smallest entries of each row of `matrices`, which are stacked side by side."""
    (distances, rows), first_row = _create_heaps(query_count, k), 0
    for matrix in matrices:
        _push_matrix(as_read_only(matrix, np.float64), first_row, distances, rows)
        first_row += matrix.shape[1]
    _sort_heaps(distances, rows)
    return distances, rows


def _create_heaps(query_count: int, k: int) -> Neighbors:
    return np.full((query_count, k), np.inf), np.full((query_count, k), np.iinfo(np.int64).max)


@subroutine
def _push_row(values: np.ndarray, first_row: int, distances: np.ndarray, rows: np.ndarray) -> None:
    candidate_count, limit = 0, distances[0]
    for index in range(len(values)):  # This loop is vectorized, and usually finds none.
        candidate_count += values[index] <= limit
    for index in range(len(values) if candidate_count else 0):
        if is_farther(distances[0], rows[0], values[index], first_row + index):
            replace_heap_root(distances, rows, len(rows), values[index], first_row + index)


@kernel
def _push_matrix(
    matrix: np.ndarray, first_row: int, distances: np.ndarray, rows: np.ndarray
) -> None:
    for query in range(len(matrix)):
        _push_row(matrix[query], first_row, distances[query], rows[query])


@kernel
def _sort_heaps(distances: np.ndarray, rows: np.ndarray) -> None:
    for query in range(len(rows)):
        sort_heap(distances[query], rows[query], rows.shape[1])


@ordered_kernel
def _scan_points(
    points: np.ndarray, queries: np.ndarray, power: float, distances: np.ndarray, rows: np.ndarray
) -> None:
    """Push each query's Σ |difference| ** power, or the maximum for ∞, onto its heap.

    A tile is transposed, so that vectors run along the points and each sum is in column order.
    The queries have zeros up to a multiple of 4 columns, which one pass over the sums takes.
    """
    tile, sums = np.zeros((queries.shape[1], _TILE_ROWS)), np.empty(_TILE_ROWS)
    for start in range(0, len(points), _TILE_ROWS):
        row_count = min(_TILE_ROWS, len(points) - start)
        for i in range(row_count):
            for j in range(points.shape[1]):
                tile[j, i] = points[start + i, j]
        for query in range(len(queries)):
            for i in range(_TILE_ROWS):
                sums[i] = 0
            for j in range(0, len(tile), 4):
                a, b = queries[query, j], queries[query, j + 1]
                c, d = queries[query, j + 2], queries[query, j + 3]
                if power == 1:
                    for i in range(_TILE_ROWS):
                        total = sums[i] + abs(tile[j, i] - a) + abs(tile[j + 1, i] - b)
                        sums[i] = total + abs(tile[j + 2, i] - c) + abs(tile[j + 3, i] - d)
                elif power == np.inf:
                    for i in range(_TILE_ROWS):
                        total = max(sums[i], abs(tile[j, i] - a), abs(tile[j + 1, i] - b))
                        sums[i] = max(total, abs(tile[j + 2, i] - c), abs(tile[j + 3, i] - d))
                else:
                    for column in range(j, min(j + 4, points.shape[1])):
                        for i in range(row_count):
                            sums[i] += abs(tile[column, i] - queries[query, column]) ** power
            _push_row(sums[:row_count], start, distances[query], rows[query])
