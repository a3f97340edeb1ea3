"""A randomized Cholesky factorization of a graph Laplacian, after Kyng and Sachdeva (2016).

Eliminating a node joins all its neighbors in a clique. A random spanning tree with the same
expected Laplacian replaces that clique, so the number of edges never grows. The factor then
preconditions the Laplacian well, however poorly the graph is connected.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from dmlstats.devices.cpu.codegen.jit import kernel, subroutine
from dmlstats.devices.cpu.fixed_effects.graph import Edges, build_adjacency, list_edges

# A linear congruential generator, whose high bits are used.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@dataclass(frozen=True)
class LaplacianFactor:
    """`L D Lᵀ`, with the nodes in `order`. The negated columns of L below its unit diagonal are in
    CSC form. The last node of each component has an inverse pivot of 0."""

    order: np.ndarray
    starts: np.ndarray
    indices: np.ndarray
    fractions: np.ndarray
    inverse_pivots: np.ndarray

    @classmethod
    def from_bipartite_graph(cls, adjacency: sparse.csr_array) -> Self:
        """Factor the Laplacian that is left on the columns once the rows are eliminated."""
        size, edge_count = adjacency.shape[1], adjacency.nnz - adjacency.shape[0]
        nodes = np.empty((2, edge_count), np.int32)
        edges = Edges(nodes[0], nodes[1], np.empty(edge_count))
        _eliminate_rows(adjacency.indptr, adjacency.indices, adjacency.data, size, *edges)
        left, right, weights = list_edges(build_adjacency([edges], (size, size)))
        degrees = np.bincount(left, minlength=size) + np.bincount(right, minlength=size)
        order = np.argsort(degrees + np.random.default_rng(0).random(size))
        ranks = np.empty(size, np.int32)
        ranks[order] = np.arange(size)
        return cls(order, *_eliminate_nodes(ranks[left], ranks[right], weights, size))

    def solve(self, vector: np.ndarray) -> np.ndarray:
        permuted, solution = vector[self.order], np.empty_like(vector)
        _substitute(self.starts, self.indices, self.fractions, self.inverse_pivots, permuted)
        solution[self.order] = permuted
        return solution


@subroutine
def _sample_clique(
    nodes: np.ndarray,
    weights: np.ndarray,
    tails: np.ndarray,
    partners: np.ndarray,
    count: int,
    seed: int,
) -> None:
    """Join each of `count` neighbors but the last to a heavier one, drawn by weight.

    This sorts `nodes` and `weights`, and then replaces `weights` by those of the new edges.
    """
    gap = 1
    while 9 * gap < count:
        gap = 3 * gap + 1
    while gap:  # Shell sort needs no memory, and is linear for equal weights.
        for i in range(gap, count):
            node, weight, j = nodes[i], weights[i], i
            while j >= gap and weights[j - gap] > weight:
                nodes[j], weights[j] = nodes[j - gap], weights[j - gap]
                j -= gap
            nodes[j], weights[j] = node, weight
        gap //= 3
    total = 0.0
    for i in range(count - 1, -1, -1):
        total += weights[i]
        tails[i] = total
    state = np.uint64(seed) * _INCREMENT
    for i in range(count - 1):
        state = (state ^ state >> np.uint64(29)) * _MULTIPLIER + _INCREMENT
        target = np.int64(state >> np.uint64(11)) * 2.0**-53 * tails[i + 1]
        j, length = i + 1, count - i - 1
        while length > 1:
            half = length >> 1
            j += half * (tails[np.uint64(j + half)] > target)
            length -= half
        partners[i] = nodes[j]
        weights[i] *= tails[i + 1] / total


@kernel
def _eliminate_rows(
    starts: np.ndarray,
    indices: np.ndarray,
    entries: np.ndarray,
    column_count: int,
    left: np.ndarray,
    right: np.ndarray,
    out_weights: np.ndarray,
) -> None:
    """Write the sampled edges between the columns of a CSR matrix without an empty row."""
    nodes, partners = np.empty(column_count, np.int32), np.empty(column_count, np.int32)
    weights, tails = np.empty(column_count), np.empty(column_count)
    for row in range(len(starts) - 1):
        start, count = starts[row], np.int64(starts[row + 1] - starts[row])
        for i in range(count):
            nodes[i], weights[i] = indices[start + i], entries[start + i]
        _sample_clique(nodes, weights, tails, partners, count, row)
        for i in range(count - 1):
            edge = np.uint64(start - row + i)
            left[edge], right[edge] = min(nodes[i], partners[i]), max(nodes[i], partners[i])
            out_weights[edge] = weights[i]


@subroutine
def _extend(array: np.ndarray, length: int) -> np.ndarray:
    extended = np.empty(length, array.dtype)
    for index in range(len(array)):
        extended[index] = array[index]
    return extended


@kernel
def _eliminate_nodes(
    links: np.ndarray, targets: np.ndarray, edge_weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the factor of the graph with the edges (`links`, `targets`), which are overwritten.

    Each edge is in a linked list of its smaller node. New edges reuse the eliminated node's slots.
    """
    heads, positions = np.full(size, -1, np.int32), np.full(size, -1, np.int32)
    for edge in range(len(links)):
        node, targets[edge] = min(links[edge], targets[edge]), max(links[edge], targets[edge])
        links[edge], heads[node] = heads[node], edge
    nodes, partners = np.empty(size, np.int32), np.empty(size, np.int32)
    slots, weights, tails = np.empty(size, np.int32), np.empty(size), np.empty(size)
    starts, inverse_pivots = np.zeros(size + 1, np.int64), np.zeros(size)
    indices, fractions = np.empty(len(links), np.int32), np.empty(len(links))
    for node in range(size):
        edge, count, total = heads[node], np.int64(0), 0.0
        while edge >= 0:
            neighbor = targets[edge]
            if positions[neighbor] < 0:
                positions[neighbor] = count
                nodes[count], slots[count], weights[count] = neighbor, edge, 0.0
                count += 1
            weights[positions[neighbor]] += edge_weights[edge]
            total += edge_weights[edge]
            edge = links[edge]
        start = starts[node]
        starts[node + 1] = start + count
        if start + count > len(indices):
            indices = _extend(indices, 2 * (start + count))
            fractions = _extend(fractions, 2 * (start + count))
        for i in range(count):
            positions[nodes[i]] = -1
            indices[start + i], fractions[start + i] = nodes[i], weights[i] / total
        inverse_pivots[node] = 1 / total if count else 0.0
        _sample_clique(nodes, weights, tails, partners, count, node)
        for i in range(count - 1):
            edge, smaller = slots[i], min(nodes[i], partners[i])
            targets[edge], edge_weights[edge] = max(nodes[i], partners[i]), weights[i]
            links[edge], heads[smaller] = heads[smaller], edge
    return starts, indices, fractions, inverse_pivots


@kernel
def _substitute(
    starts: np.ndarray,
    indices: np.ndarray,
    fractions: np.ndarray,
    inverse_pivots: np.ndarray,
    vector: np.ndarray,
) -> None:
    for node in range(len(vector)):
        value = vector[node]
        for entry in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            vector[np.uint32(indices[entry])] += fractions[entry] * value
    for node in range(len(vector) - 1, -1, -1):
        value = vector[node] * inverse_pivots[node]
        for entry in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            value += fractions[entry] * vector[np.uint32(indices[entry])]
        vector[node] = value
