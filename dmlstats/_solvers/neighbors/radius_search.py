"""The rows within a radius of each query, by nearest-neighbor searches with a growing k."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.neighbors.distance_metric import MISSING_VALUE
from dmlstats._solvers.neighbors.local_index import LocalIndex
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats.devices import Device

_MIN_K, _K_GROWTH = 8, 4
# The first queries choose k for the others.
_PILOT_QUERY_COUNT = 64
# The limit on queries × k in one search.
_MAX_SEARCH_NEIGHBORS = 2**21
# A pair has three numbers, which are concatenated and then sorted.
_BYTES_PER_PAIR = 3 * 3 * 8


@dataclass(frozen=True)
class NeighborPairs(NonAdditiveSummary):
    """The query index, row index and distance of each pair, in any order."""

    query_count: int
    queries: np.ndarray
    rows: np.ndarray
    distances: np.ndarray

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        columns = zip(*((s.queries, s.rows, s.distances) for s in summaries), strict=True)
        return cls(summaries[0].query_count, *map(np.concatenate, columns))

    def __sizeof__(self) -> int:  # Dask's workers use this to decide when to spill.
        return 3 * self.rows.nbytes

    def exclude_self(self, first_row: int) -> Self:
        """Drop each query's own row, where the queries are the rows from `first_row` on."""
        return self._take(self.rows != self.queries + first_row)

    def to_table(self, by_distance: bool) -> np.ndarray:
        """Return an object array with each query's array of distances, and of row indices."""
        order = np.argsort(self.queries * (self.rows.max(initial=0) + 1) + self.rows)
        if by_distance:  # This sort is stable, so ties stay in order of row index.
            order = order[np.lexsort((self.distances[order], self.queries[order]))]
        pairs = self._take(order)
        ends = np.bincount(self.queries, minlength=self.query_count).cumsum().tolist()
        table = np.empty((self.query_count, 2), object)
        for query, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            table[query, 0], table[query, 1] = pairs.distances[start:stop], pairs.rows[start:stop]
        return table

    def _take(self, selection: np.ndarray) -> Self:
        queries, rows, distances = (a[selection] for a in (self.queries, self.rows, self.distances))
        return replace(self, queries=queries, rows=rows, distances=distances)


def find_within_radius(
    index: LocalIndex, radius: np.ndarray, queries: np.ndarray, device: Device
) -> NeighborPairs:
    """Return the pairs whose distance is at most `radius`, or raise once they exceed the memory.

    `radius` is one number, or one for each query.
    """
    if radius.shape not in ((), (len(queries),)):
        raise ValueError(f"radius has {len(radius)} numbers, but there are {len(queries)} queries.")
    radii = np.broadcast_to(np.minimum(radius, MISSING_VALUE / 2), len(queries))
    index = replace(index, key_limit=index.metric.compute_key_limit(radii.max(initial=0)))
    no_indices = np.empty(0, np.int64)
    results = [NeighborPairs(len(queries), no_indices, no_indices, np.empty(0))]
    start, batch_size, initial_k, pair_count = 0, _PILOT_QUERY_COUNT, _MIN_K, 0
    while start < len(queries) and index.n_rows:
        batch = np.arange(start, min(start + batch_size, len(queries)))
        counts, searches = np.zeros(len(batch), np.int64), [(batch, initial_k)]
        while searches:
            pending, k = searches.pop()
            if len(pending) > 1 and len(pending) * k > _MAX_SEARCH_NEIGHBORS:
                searches += [(half, k) for half in np.array_split(pending, 2)]
                continue
            neighbors = index.find_nearest(k, queries[pending], device)
            distances = index.metric.convert_keys(neighbors.keys)
            is_within = distances <= radii[pending, None]
            if k < index.n_rows and (is_incomplete := is_within[:, -1].copy()).any():
                searches.append((pending[is_incomplete], _K_GROWTH * k))
                is_within[is_incomplete] = False
            counts[pending - start] = neighbor_counts = is_within.sum(axis=1)
            rows = neighbors.row_indices[is_within].astype(np.int64)
            results.append(
                NeighborPairs(
                    len(queries), pending.repeat(neighbor_counts), rows, distances[is_within]
                )
            )
            pair_count += len(rows)
            check_memory_limit(
                pair_count * _BYTES_PER_PAIR,
                f"A search with radius={radius.max():g}, having found {pair_count:,} pairs so far,",
                "Reduce radius, or pass the queries as a Dask collection with small partitions.",
            )
        start, initial_k = start + len(batch), max(_MIN_K, int(np.quantile(counts, 0.9)) + 1)
        batch_size = max(_PILOT_QUERY_COUNT, _MAX_SEARCH_NEIGHBORS // initial_k)
    return NeighborPairs.merge(results)
