"""Adjacency matrices, connected components and singletons, from lists of edges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine


class Edges(NamedTuple):
    """Edges between the int32 nodes `left` and `right`. Without `weights`, each has weight 1."""

    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray | None = None


def build_adjacency(chunks: Sequence[Edges], shape: tuple[int, int]) -> sparse.csr_array:
    """Sum parallel edges by a counting sort. Unlike SciPy, this does not sort within rows."""
    starts = np.zeros(shape[0] + 2, np.int32)
    for chunk in chunks:
        _count_nodes(as_read_only(chunk.left), starts[2:])
    np.cumsum(starts, out=starts)
    indices, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1])
    for left, right, chunk_weights in chunks:
        arrays = as_read_only(left), as_read_only(right), as_read_only(chunk_weights, np.float64)
        _scatter_edges(*arrays, starts[1:], indices, weights)
    count = _sum_parallel_edges(starts[:-1], indices, weights, np.full(shape[1], -1, np.int32))
    return sparse.csr_array((weights[:count], indices[:count], starts[:-1]), shape)


def list_edges(matrix: sparse.csr_array) -> Edges:
    rows = np.arange(matrix.shape[0], dtype=np.int32).repeat(np.diff(matrix.indptr))
    return Edges(rows, matrix.indices, matrix.data)


@kernel
def _count_nodes(nodes: np.ndarray, counts: np.ndarray) -> None:
    for node in nodes:
        counts[np.uint32(node)] += 1


@kernel
def _scatter_edges(
    left: np.ndarray,
    right: np.ndarray,
    weights: np.ndarray,
    cursors: np.ndarray,
    out_indices: np.ndarray,
    out_weights: np.ndarray,
) -> None:
    for edge in range(len(left)):
        node = np.uint32(left[edge])
        position = np.uint32(cursors[node])
        cursors[node] = position + 1
        out_indices[position] = right[edge]
        out_weights[position] = weights[edge] if len(weights) else 1.0


@kernel
def _sum_parallel_edges(
    starts: np.ndarray, indices: np.ndarray, weights: np.ndarray, positions: np.ndarray
) -> int:
    """Compact the rows in place. `positions` holds the latest output position of each column."""
    count = start = 0
    for row in range(len(starts) - 1):
        stop, row_start = starts[row + 1], count
        for entry in range(start, stop):
            column, weight = np.uint32(indices[np.uint32(entry)]), weights[np.uint32(entry)]
            if positions[column] >= row_start:
                weights[np.uint32(positions[column])] += weight
            else:
                positions[column] = count
                indices[np.uint32(count)], weights[np.uint32(count)] = column, weight
                count += 1
        start, starts[row + 1] = stop, count
    return count


@subroutine
def _find_root(parents: np.ndarray, node: np.uint32) -> np.uint32:
    parent = np.uint32(parents[node])
    while parents[parent] != parent:
        parents[node] = parents[parent]
        node = np.uint32(parents[parent])
        parent = np.uint32(parents[node])
    return parent


def join_nodes(parents: np.ndarray, edges: Edges, left_offset: int = 0) -> None:
    """Add edges to a union-find forest, in which a left node has `left_offset` added."""
    _join_nodes(parents, as_read_only(edges.left), as_read_only(edges.right), left_offset)


@kernel
def _join_nodes(parents: np.ndarray, left: np.ndarray, right: np.ndarray, left_offset: int) -> None:
    for edge in range(len(left)):
        first = _find_root(parents, np.uint32(left[edge] + left_offset))
        second = _find_root(parents, np.uint32(right[edge]))
        if first != second:
            parents[max(first, second)] = min(first, second)


@kernel
def compress_paths(parents: np.ndarray) -> None:
    """Replace each parent by the root, which is the smallest node of its component."""
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@kernel
def remove_singletons(counts: np.ndarray, level_sums: np.ndarray) -> None:
    """Remove each row that is alone in a level from `counts`, until there is none.

    For each level, `level_sums` has the sums of its rows' levels in all factors. For a level with
    one row, those are that row's levels, so the rows themselves are not needed.
    """
    stack, row = np.empty(len(counts), np.int64), np.empty(level_sums.shape[1])
    size = 0
    for level in range(len(counts)):
        if counts[level] == 1:
            stack[size], size = level, size + 1
    while size:
        size -= 1
        if counts[stack[size]] != 1:
            continue
        for factor in range(len(row)):
            row[factor] = level_sums[stack[size], factor]
        for value in row:
            level = int(value)
            counts[level] -= 1
            for factor in range(len(row)):
                level_sums[level, factor] -= row[factor]
            if counts[level] == 1:
                stack[size], size = level, size + 1
