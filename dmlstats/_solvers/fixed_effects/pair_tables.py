"""The summed weights of the level pairs of two factors, and the components that they connect."""

__lazy_modules__ = ["dmlstats.devices.cpu.fixed_effects.graph"]

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats.devices.cpu.fixed_effects.graph import (
    Edges,
    build_adjacency,
    compress_paths,
    join_nodes,
    list_edges,
)


def list_weighted_edges(left: np.ndarray, right: np.ndarray, weights: np.ndarray | None) -> "Edges":
    """Return an edge for each row of positive weight."""
    if weights is None or weights.all():
        return Edges(left, right, weights)
    rows = np.flatnonzero(weights)
    return Edges(left[rows], right[rows], weights[rows])


@dataclass(frozen=True)
class PairTable(NonAdditiveSummary):
    """The edges between the levels of two factors, or None if there are over `max_edges`.

    Parallel edges are summed only where that is cheap or necessary, since it takes a sort.
    """

    chunks: "tuple[Edges, ...] | None"
    shape: tuple[int, int]
    max_edges: int

    @classmethod
    def from_edges(cls, edges: "Edges", shape: tuple[int, int], max_edges: int) -> Self:
        table = cls((edges,), shape, max_edges)
        is_long = len(edges.left) > min(2 * shape[0] * shape[1], max_edges)
        return table._sum_parallel_edges() if is_long else table

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if any(summary.chunks is None for summary in summaries):
            return replace(summaries[0], chunks=None)
        chunks = tuple(chunk for summary in summaries for chunk in summary.chunks or ())
        table = replace(summaries[0], chunks=chunks)
        is_long = sum(len(chunk.left) for chunk in chunks) > table.max_edges
        return table._sum_parallel_edges() if is_long else table

    def _sum_parallel_edges(self) -> Self:
        adjacency = build_adjacency(self.chunks or (), self.shape)
        # With less than half of the room left, every later merge would sort again.
        fits = adjacency.nnz <= self.max_edges // 2
        return replace(self, chunks=(list_edges(adjacency),) if fits else None)


@dataclass(frozen=True)
class Components(NonAdditiveSummary):
    """The component of each level of the right factor and then of the left one.

    A component is labeled by its first level in the right factor.
    """

    labels: np.ndarray

    @classmethod
    def from_edges(cls, chunks: "Iterable[Edges]", shape: tuple[int, int]) -> Self:
        parents = np.arange(sum(shape), dtype=np.int32)
        for edges in chunks:
            join_nodes(parents, edges, shape[1])
        compress_paths(parents)
        return cls(parents)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        parents = summaries[0].labels.copy()
        nodes = np.arange(len(parents), dtype=np.int32)
        for summary in summaries[1:]:
            join_nodes(parents, Edges(nodes, summary.labels))
        compress_paths(parents)
        return cls(parents)
