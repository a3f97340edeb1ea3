"""DBSCAN's searches without a tree, for any metric and on a GPU.

Tiles of points are compared with the queries that can still change. Tiles start small and take the
points in random order, so dense data is decided after few distances.
"""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.dbscan.union_find"]

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import ClassVar, Self

import numpy as np

from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats.devices import Device, device_of
from dmlstats.devices.cpu.dbscan.union_find import join_pairs
from dmlstats.devices.cpu.threads import run_in_order

_FIRST_TILE_ROWS = 16
# The limit on the pairs of one batch.
_MAX_PAIRS = 2**20
_FIRST_K, _K_GROWTH = 8, 8

# The rows of queries and the rows of their neighbors, in batches.
type Pairs = Iterator[tuple[np.ndarray, np.ndarray]]


class ScanIndex(ABC):
    """Has the methods of `TreeIndex`, for a subclass that finds the neighbors in one tile."""

    _max_tile_rows: ClassVar[int]

    def __init__(self, points: np.ndarray) -> None:
        self.points = points

    @abstractmethod
    def _find_pairs(
        self, tile: np.ndarray, queries: ScanIndex, pending: np.ndarray, needs_all: bool = True
    ) -> Pairs:
        """Compare the rows `tile` with the `pending` queries. One neighbor each may suffice."""

    def select_rows(self, is_selected: np.ndarray) -> Self:
        subset = copy(self)
        with (device := device_of(self.points)).activate():
            subset.points = self.points[device.to_device(np.flatnonzero(is_selected))]
        return subset

    def sum_weights(
        self, queries: ScanIndex, weights: np.ndarray | None, max_total: float
    ) -> np.ndarray:
        totals, pending = np.zeros(len(queries.points)), np.arange(len(queries.points))
        for tile in self._split_into_tiles(self._shuffle_rows()):
            for query_rows, rows in self._find_pairs(tile, queries, pending):
                np.add.at(totals, query_rows, 1.0 if weights is None else weights[rows])
            if not len(pending := pending[totals[pending] < max_total]):
                break
        return totals

    def find_min_labels(self, queries: ScanIndex, labels: np.ndarray, default: int) -> np.ndarray:
        results, pending = np.full(len(queries.points), default), np.arange(len(queries.points))
        for tile in self._split_into_tiles(labels.argsort()):
            for query_rows, rows in self._find_pairs(tile, queries, pending):
                np.minimum.at(results, query_rows, labels[rows])
            if not len(pending := pending[results[pending] == default]):
                break
        return results

    def find_components(self) -> np.ndarray:
        rows = np.arange(len(self.points))
        self.join_sets(self, rows, rows, forest := rows.copy())
        return forest

    def join_sets(
        self,
        queries: ScanIndex,
        elements: np.ndarray,
        query_elements: np.ndarray,
        forest: np.ndarray,
    ) -> None:
        """Take tiles from the largest set where possible: its own queries need no comparison."""
        remaining, size = self._shuffle_rows(), _FIRST_TILE_ROWS
        while len(remaining):
            pending = remaining if queries is self else np.arange(len(query_elements))
            roots = forest[elements[remaining]]
            members = np.flatnonzero(roots == (root := np.bincount(roots).argmax()))
            if is_one_set := 2 * len(members) >= min(size, len(remaining)):
                pending = pending[forest[query_elements[pending]] != root]
                chosen = members[: max(size, _MAX_PAIRS // len(pending)) if len(pending) else None]
            else:
                chosen = np.arange(min(size, len(remaining)))
            tile = remaining[chosen]
            for query_rows, rows in self._find_pairs(tile, queries, pending, not is_one_set):
                join_pairs(forest, query_elements[query_rows], elements[rows])
            remaining, size = np.delete(remaining, chosen), min(2 * size, self._max_tile_rows)

    def _shuffle_rows(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.points))

    def _split_into_tiles(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        size = _FIRST_TILE_ROWS
        while len(rows):
            yield rows[:size]
            rows, size = rows[size:], min(2 * size, self._max_tile_rows)


class MatrixIndex(ScanIndex):
    """Finds neighbors in the distance matrices of any metric, on the CPU."""

    _max_tile_rows = 2**10

    def __init__(
        self, points: np.ndarray, metric: DistanceMetric, eps: float, threads: int
    ) -> None:
        super().__init__(points)
        self._metric, self._eps = metric, eps
        self._threads = 1 if callable(metric.name) else threads  # A function holds the GIL.

    def _find_pairs(
        self, tile: np.ndarray, queries: ScanIndex, pending: np.ndarray, needs_all: bool = True
    ) -> Pairs:
        def compare_batch(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = queries.points[batch].astype(np.float64, copy=False)
            matrices = self._metric.compute_matrices(points, values, 0)
            is_near = np.hstack([matrix <= self._eps for matrix in matrices])
            if needs_all:
                rows, columns = is_near.nonzero()
                return batch[rows], tile[columns]
            has_neighbor = is_near.any(axis=1)
            return batch[has_neighbor], tile[is_near.argmax(axis=1)[has_neighbor]]

        points, batches = self.points[tile], _split_rows(pending, _MAX_PAIRS // len(tile))
        return run_in_order((partial(compare_batch, batch) for batch in batches), self._threads)


class DeviceIndex(ScanIndex):
    """Finds the neighbors within a squared Euclidean `limit` by a device's k-nearest search."""

    _max_tile_rows = 2**14

    def __init__(self, points: np.ndarray, limit: float, device: Device) -> None:
        with device.activate():
            super().__init__(device.to_device(points))
        self._limit, self._device = limit, device

    def _find_pairs(
        self, tile: np.ndarray, queries: ScanIndex, pending: np.ndarray, needs_all: bool = True
    ) -> Pairs:
        device, k = self._device, _FIRST_K if needs_all else 1
        if not len(pending):
            return
        with device.activate():
            points = self.points[device.to_device(tile)]
            structure = device.prepare_search(points)
        while len(pending):
            k, incomplete = min(k, len(tile)), []
            for batch in _split_rows(pending, _MAX_PAIRS // k):
                with device.activate():
                    values = queries.points[device.to_device(batch)].astype(np.float64, copy=False)
                    keys, columns = device.find_neighbors(points, values, k, structure)
                    entries = np.flatnonzero(keys <= self._limit)
                    columns, entries = map(device.to_host, (columns.ravel()[entries], entries))
                rows, ranks = np.divmod(entries, k)
                # A query whose k-th point is a neighbor is repeated with a larger k.
                is_incomplete = np.zeros(len(batch), bool)
                is_incomplete[rows[ranks == k - 1]] = needs_all and k < len(tile)
                incomplete.append(batch[is_incomplete])
                yield batch[rows[is_final := ~is_incomplete[rows]]], tile[columns[is_final]]
            pending, k = np.concatenate(incomplete), _K_GROWTH * k


def _split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    size = max(size, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
