"""DBSCAN on a cluster: each step runs within every region, and then between pairs of regions.

Only the rows that are within `eps` of another region are copied, and a task holds at most two
regions' rows, whatever `eps` is. All steps are deterministic Dask tasks, so the scheduler computes
again what a lost worker held, also after the fit. The client holds a few numbers per component.
"""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.dbscan.union_find"]

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlstats._engine.core.resources import get_memory_limit
from dmlstats._engine.graph.map_partitions import collect_partitions
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._solvers.dbscan.local import (
    NO_LABEL,
    UNDECIDED,
    Rows,
    encode_labels,
    estimate_row_bytes,
    find_components,
    label_rows,
    number_sets,
)
from dmlstats._solvers.dbscan.neighborhood import Index, Neighborhood, compute_box
from dmlstats._solvers.dbscan.regions import Region, create_tasks
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.cpu.dbscan.union_find import join_pairs

# A worker's tasks together use this fraction of its memory, and each at most this many bytes.
_MEMORY_FRACTION, _MAX_REGION_BYTES = 0.25, 2**31
# A region of fewer values takes less time than scheduling its tasks.
_MIN_REGION_VALUES = 2**17
_SAMPLED_CORE_ROWS = 32


def count_regions(client: Any, row_count: int, column_count: int) -> int:
    """Return how many regions keep all threads busy, within the workers' memory."""
    threads = list(client.nthreads().values()) or [1]
    max_bytes = min(_MEMORY_FRACTION * get_memory_limit(client) / max(threads), _MAX_REGION_BYTES)
    min_count = -(-row_count * estimate_row_bytes(column_count) // int(max_bytes))
    useful_count = row_count * column_count // _MIN_REGION_VALUES
    return max(min_count, min(useful_count, min_count + -min_count % sum(threads)))


class _Subset(NamedTuple):
    """Some of a region's points, their `indices` in it, and optionally a value for each."""

    indices: np.ndarray
    points: np.ndarray
    values: Any
    device: Device

    @classmethod
    def from_rows(cls, rows: Rows, indices: np.ndarray, values: np.ndarray | None) -> _Subset:
        """`values` has an entry for each of `rows`."""
        return cls(np.arange(len(rows.points)), rows.points, values, rows.device).take(indices)

    def take(self, indices: np.ndarray) -> _Subset:
        values = None if self.values is None else self.values[indices]
        return _Subset(self.indices[indices], self.points.take(indices, 0), values, self.device)


class _Operand(NamedTuple):
    """One side of a search: for each region, a box and a function of its rows and state."""

    boxes: Sequence[np.ndarray]
    selectors: Sequence[Callable[[Rows, np.ndarray], _Subset]]


class _ComponentSummary(NamedTuple):
    """The boxes of a region's core and undecided rows, and a sample of the core rows."""

    core_box: np.ndarray
    undecided_box: np.ndarray
    first_rows: np.ndarray
    sample: _Subset


@dataclass(frozen=True)
class RegionClustering:
    """The steps of a fit. `regions` are persisted, and a state has an array for each of them."""

    client: Any
    neighborhood: Neighborhood
    regions: LazyPartitions

    def compute_codes(self) -> LazyPartitions:
        """Return each region's row numbers and codes, lazily."""
        components = self._find_components()
        summaries = collect_partitions(_summarize_components, [self.regions, components], "boxes")
        core_boxes = [summary.core_box for summary in summaries]
        labels, cluster_count = self._join_components(components, summaries)
        undecided_boxes = [summary.undecided_box for summary in summaries]
        queries = _Operand(undecided_boxes, [_select_undecided] * len(summaries))
        points = _Operand(core_boxes, [partial(_select_core, values) for values in labels])
        pairs = self._find_pairs(undecided_boxes, core_boxes)
        finish = partial(_compute_region_codes, self.neighborhood, cluster_count)
        functions = [partial(finish, values) for values in labels]
        updates = self._search_pairs(_find_min_labels, pairs, queries, points, components)
        return self._apply_updates(functions, components, pairs, updates)

    def _find_components(self) -> LazyPartitions:
        """Return the state that has each row's component within its region."""
        count, select_pending = len(self.regions.keys), partial(_select_pending, self.neighborhood)
        functions = [partial(_sum_region_weights, self.neighborhood)] * count
        totals = self.regions.map_each(functions).persist(self.client)
        summarize = partial(_summarize_totals, self.neighborhood)
        summaries = collect_partitions(summarize, [self.regions, totals], "boxes")
        pending_boxes, boxes = zip(*summaries, strict=True)
        queries = _Operand(pending_boxes, [select_pending] * count)
        points = _Operand(boxes, [_select_all] * count)
        pairs = self._find_pairs(pending_boxes, boxes)
        updates = self._search_pairs(_sum_weights, pairs, queries, points, totals)
        finish = [partial(_find_region_components, self.neighborhood)] * count
        return self._apply_updates(finish, totals, pairs, updates).persist(self.client)

    def _join_components(
        self, components: LazyPartitions, summaries: list[_ComponentSummary]
    ) -> tuple[list[np.ndarray], int]:
        """Return the cluster of each region's components, and the number of clusters."""
        # Elements are in the order of first rows, so a root is its cluster's first component.
        first_rows = [summary.first_rows for summary in summaries]
        ranks = np.concatenate(first_rows).argsort().argsort()
        elements = np.split(ranks, np.cumsum(list(map(len, first_rows)))[:-1])
        forest = np.arange(len(ranks))
        # Where `eps` joins everything, the samples show it, and no pair needs a search.
        samples = [summary.sample for summary in summaries]
        sample = np.concatenate([s.points for s in samples])
        values = np.concatenate([e[s.values] for e, s in zip(elements, samples, strict=True)])
        index = self.neighborhood.choose_index(sample, cpu_device())(sample)
        index.join_sets(index, values, values, forest)
        roots = [set(np.unique(forest[values])[:2].tolist()) for values in elements]
        boxes = [summary.core_box for summary in summaries]
        pairs = self._find_pairs(boxes, boxes)
        pairs = [(a, b) for a, b in pairs if a < b and len(roots[a] | roots[b]) > 1]
        operand = _Operand(boxes, [partial(_select_core, forest[values]) for values in elements])
        if (
            edges := self._search_pairs(_find_edges, pairs, operand, operand, components)
        ) is not None:
            join_pairs(forest, *np.hstack(collect_partitions(np.asarray, [edges], "edges")))
        labels, cluster_count = number_sets(forest)
        return [labels[values] for values in elements], cluster_count

    def _find_pairs(
        self, query_boxes: Sequence[np.ndarray], point_boxes: Sequence[np.ndarray]
    ) -> list[tuple[int, int]]:
        """Return the pairs of different regions whose queries and points can be neighbors."""
        lows, highs = np.stack(point_boxes, axis=1)
        near = [self.neighborhood.find_near_boxes(lows, highs, box).tolist() for box in query_boxes]
        return [(a, b) for a, others in enumerate(near) for b in others if a != b]

    def _search_pairs(
        self,
        search: Callable[..., Any],
        pairs: list[tuple[int, int]],
        queries: _Operand,
        points: _Operand,
        state: LazyPartitions,
    ) -> LazyPartitions | None:
        """Return the result of `search` for each pair, lazily, or None if there is no pair."""
        if not pairs:
            return None
        partner_boxes = defaultdict[tuple[int, bool], list[np.ndarray]](list)
        for a, b in pairs:  # If both operands are the same, one subset serves both.
            partner_boxes[a, queries is points].append(points.boxes[b])
            partner_boxes[b, True].append(queries.boxes[a])
        calls = []
        for (region, is_points), boxes in partner_boxes.items():
            select = (points if is_points else queries).selectors[region]
            function = partial(_select_boundary, self.neighborhood, select, boxes)
            calls.append((function, (self.regions.keys[region], state.keys[region])))
        subsets = create_tasks("boundary", calls, self.regions, state)
        keys = dict(zip(partner_boxes, subsets.keys, strict=True))
        function = partial(_search_pair, self.neighborhood, search)
        calls = [(function, (keys[a, queries is points], keys[b, True])) for a, b in pairs]
        return create_tasks("pair", calls, subsets)

    def _apply_updates(
        self,
        functions: Sequence[Callable[..., Any]],
        state: LazyPartitions,
        pairs: list[tuple[int, int]],
        updates: LazyPartitions | None,
    ) -> LazyPartitions:
        """Return each region's function of its rows, its state and the results for its queries."""
        keys = list(map(list, zip(self.regions.keys, state.keys, strict=True)))
        for (region, _), key in zip(pairs, updates.keys if updates else (), strict=True):
            keys[region].append(key)
        calls = zip(functions, keys, strict=True)
        return create_tasks("update", calls, self.regions, state, *filter(None, [updates]))


# The indices of some of a region's rows, and a value for each.
type _Update = tuple[np.ndarray, np.ndarray]


def _sum_region_weights(neighborhood: Neighborhood, region: Region) -> np.ndarray:
    rows = region.rows
    index = neighborhood.choose_index(rows.points, rows.device)(rows.points)
    return index.sum_weights(index, rows.weights, neighborhood.min_samples)


def _summarize_totals(
    neighborhood: Neighborhood, region: Region, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    pending = _select_pending(neighborhood, region.rows, totals)
    return compute_box(pending.points), compute_box(region.rows.points)


def _find_region_components(
    neighborhood: Neighborhood, region: Region, own_totals: np.ndarray, *updates: _Update
) -> np.ndarray:
    rows, totals = region.rows, own_totals.copy()
    for indices, weights in updates:
        totals[indices] += weights
    create_index = neighborhood.choose_index(rows.points, rows.device)
    core_index = create_index(rows.points.compress(totals >= neighborhood.min_samples, axis=0))
    return find_components(neighborhood, rows, totals, core_index)[0].astype(np.int32)


def _summarize_components(region: Region, components: np.ndarray) -> _ComponentSummary:
    core = _Subset.from_rows(region.rows, np.flatnonzero(components >= 0), components)
    undecided = _select_undecided(region.rows, components)
    # Components are numbered in the order in which they first appear.
    is_first = np.diff(np.maximum.accumulate(components.clip(-1)), prepend=-1) > 0
    sample = core.take(np.arange(0, len(core.points), len(core.points) // _SAMPLED_CORE_ROWS + 1))
    boxes = compute_box(core.points), compute_box(undecided.points)
    return _ComponentSummary(*boxes, region.row_numbers[is_first], sample)


def _compute_region_codes(
    neighborhood: Neighborhood,
    cluster_count: int,
    component_labels: np.ndarray,
    region: Region,
    components: np.ndarray,
    *updates: _Update,
) -> _Update:
    rows, is_core = region.rows, components >= 0
    create_index = neighborhood.choose_index(rows.points, rows.device)
    core_index = create_index(rows.points.compress(is_core, axis=0))
    undecided_index = create_index(rows.points.compress(components == UNDECIDED, axis=0))
    labels = label_rows(components, component_labels, core_index, undecided_index)
    for indices, other_labels in updates:
        labels[indices] = np.minimum(labels[indices], other_labels)
    return region.row_numbers, encode_labels(labels, is_core, cluster_count)


def _select_all(rows: Rows, _: np.ndarray) -> _Subset:
    return _Subset(np.arange(len(rows.points)), rows.points, rows.weights, rows.device)


def _select_pending(neighborhood: Neighborhood, rows: Rows, totals: np.ndarray) -> _Subset:
    return _Subset.from_rows(rows, np.flatnonzero(totals < neighborhood.min_samples), None)


def _select_undecided(rows: Rows, components: np.ndarray) -> _Subset:
    return _Subset.from_rows(rows, np.flatnonzero(components == UNDECIDED), None)


def _select_core(component_values: np.ndarray, rows: Rows, components: np.ndarray) -> _Subset:
    core = _Subset.from_rows(rows, np.flatnonzero(components >= 0), components)
    return core._replace(values=component_values[core.values])


def _select_boundary(
    neighborhood: Neighborhood,
    select: Callable[[Rows, np.ndarray], _Subset],
    boxes: list[np.ndarray],
    region: Region,
    state: np.ndarray,
) -> _Subset:
    return _keep_near_boxes(neighborhood, select(region.rows, state), boxes)


def _keep_near_boxes(neighborhood: Neighborhood, rows: _Subset, boxes: list[np.ndarray]) -> _Subset:
    is_near = np.zeros(len(rows.points), bool)
    for box in boxes:
        is_near[neighborhood.find_near_boxes(rows.points, rows.points, box)] = True
        if is_near.all():
            return rows
    return rows.take(np.flatnonzero(is_near))


def _search_pair(
    neighborhood: Neighborhood, search: Callable[..., Any], queries: _Subset, points: _Subset
) -> Any:
    queries = _keep_near_boxes(neighborhood, queries, [compute_box(points.points)])
    points = _keep_near_boxes(neighborhood, points, [compute_box(queries.points)])
    create_index = neighborhood.choose_index(points.points, points.device)
    indexes = create_index(queries.points), create_index(points.points)
    return search(neighborhood, queries, points, *indexes)


def _sum_weights(
    neighborhood: Neighborhood, queries: _Subset, points: _Subset, query_index: Index, index: Index
) -> _Update:
    totals = index.sum_weights(query_index, points.values, neighborhood.min_samples)
    return queries.indices[is_found := totals > 0], totals[is_found]


def _find_min_labels(
    _: Neighborhood, queries: _Subset, points: _Subset, query_index: Index, index: Index
) -> _Update:
    labels = index.find_min_labels(query_index, points.values, NO_LABEL)
    return queries.indices[is_found := labels != NO_LABEL], labels[is_found]


def _find_edges(
    _: Neighborhood, queries: _Subset, points: _Subset, query_index: Index, index: Index
) -> np.ndarray:
    """Return two rows of elements, whose columns join the components that have neighbors."""
    elements, local = np.unique(np.append(points.values, queries.values), return_inverse=True)
    forest = np.arange(len(elements))
    index.join_sets(query_index, *np.split(local, [len(points.points)]), forest)
    return np.stack([elements, elements[forest]])[:, forest != np.arange(len(forest))]
