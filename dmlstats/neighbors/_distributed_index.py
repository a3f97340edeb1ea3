"""Neighbor searches as a cross join of query partitions and shards of the training rows.

A search returns a table whose rows are those of `NeighborLists.to_table`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from dmlstats._dask_internals import has_disk_shuffle
from dmlstats._engine.core.resources import get_default_client
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.map_partitions import count_partitions
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.table_types import Table, get_known_row_count, is_dask
from dmlstats._engine.operations.cross_join import PartitionSummaries
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._solvers.neighbors.local_index import LocalIndex
from dmlstats._solvers.neighbors.radius_search import NeighborPairs, find_within_radius
from dmlstats._solvers.neighbors.training_rows import (
    check_gather_size,
    compute_row_bytes,
    count_training_rows,
)
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import GatheredRows, NeighborLists
from dmlstats.devices import Device, cpu_device, device_of

# With fewer queries, a brute-force search takes less time than building a k-d tree.
_MIN_TREE_QUERIES = 300
# A larger index enters the graph once, instead of being part of every task.
_MAX_INLINE_INDEX_BYTES = 2**20

# An index of consecutive training rows, and the device that processed them.
type _Shard = tuple[LocalIndex, Device]


@dataclass(frozen=True)
class DistributedIndex:
    """Training rows that stay in a Dask collection.

    `row_counts` has each partition's number of rows with positive weight.
    """

    partitions: PartitionSummaries
    row_counts: list[int]
    row_bytes: int
    payload_size: int
    classes: list[pd.Index]
    metric: DistanceMetric

    @classmethod
    def from_dataset(cls, data: Dataset, has_labels: bool, metric: DistanceMetric) -> Self:
        """Validate and count the rows, in one pass."""
        (row_counts, lengths), classes = data.run(
            lambda rows: count_training_rows(has_labels, rows.map(metric.prepare_block))
        )
        partitions = PartitionSummaries.from_training_data(
            data,
            partial(_gather_block, metric, has_labels),
            partial(_gather_block, metric, False),
        )
        partitions = partitions if row_counts == lengths else partitions.with_lengths(row_counts)
        payload_size = 1 + (len(classes) or data.rows.n_targets)
        return cls(
            partitions, row_counts, compute_row_bytes(data.rows), payload_size, classes, metric
        )

    @property
    def n_rows(self) -> int:
        return sum(self.row_counts)

    def gather_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and their payload, or raise if they cannot fit in this process."""
        check_gather_size(self.n_rows, self.row_bytes)
        return _concat_rows(self.classes, self.n_rows, self.partitions.gather())

    def search(self, k: int, data: Dataset | None) -> Table:
        """Search for the rows of `data` or, with None, for each training row among the others."""
        excludes_self = data is None
        queries, groups = self.create_join_operands(data)
        return queries.cross_join(
            groups,
            partial(_search_shard, k + excludes_self),
            partial(_to_table, excludes_self),
            k * (2 + self.payload_size),
            self.row_counts if excludes_self else None,
        )

    def create_join_operands(
        self, data: Dataset | None
    ) -> tuple[PartitionSummaries, LazyPartitions]:
        """Return the queries, which are the training rows without `data`, and groups of shards."""
        queries = self.partitions if data is None else _gather_queries(self.metric, data)
        query_count = None if data is None else get_known_row_count(data.tables[0])
        uses_tree = query_count is None or query_count >= _MIN_TREE_QUERIES
        build_shard = partial(_build_shard, self.classes, self.metric, uses_tree)
        groups = self.partitions.create_groups(
            self.row_counts, self.row_bytes, build_shard, queries
        )
        return queries, groups

    def check_row_order(self) -> None:
        if has_disk_shuffle(self.partitions.summaries.graph):
            raise ValueError(
                "The fitted rows have no positions: they come from a merge, set_index or shuffle "
                "through disk, whose row order differs between reads. Persist the data and fit "
                "again."
            )


def should_broadcast(index: LocalIndex, data: Dataset) -> bool:
    """Return whether a cluster would otherwise send a large index with each partition's task."""
    X = data.tables[0]
    has_tasks = is_dask(X) and count_partitions(X) > 1 and get_default_client() is not None
    return has_tasks and index.points.nbytes > _MAX_INLINE_INDEX_BYTES


def search_broadcast_index(index: LocalIndex, k: int, data: Dataset) -> Table:
    """Search for the rows of `data` in one copy of the index on each worker."""
    return _gather_queries(index.metric, data).cross_join(
        _create_single_group(index),
        partial(_search_shard, k),
        partial(_to_table, False),
        k * (2 + index.payload.shape[1]),
    )


def search_within_radius(
    index: LocalIndex | DistributedIndex,
    radius: np.ndarray,
    by_distance: bool,
    data: Dataset | None,
) -> Table:
    """Return a `NeighborPairs.to_table`. Without `data`, the queries are the training rows."""
    search = partial(_search_shard_within_radius, radius)
    finalize, lengths = partial(_pairs_to_table, by_distance, data is None), None
    if isinstance(index, DistributedIndex):
        index.check_row_order()
        queries, groups = index.create_join_operands(data)
        lengths = index.row_counts if data is None else None
    elif data is None:
        return finalize(0, find_within_radius(index, radius, index.points, device_of(index.points)))
    elif is_dask(data.tables[0]):
        queries, groups = _gather_queries(index.metric, data), _create_single_group(index)
    else:
        gathered = data.reduce(partial(_gather_block, index.metric, False))
        return finalize(0, search(gathered, (index, cpu_device())))
    if radius.ndim and is_dask(queries.tables[0]):
        raise ValueError("radius must be one number for Dask queries, got an array.")
    return queries.cross_join(groups, search, finalize, 2, lengths, object)


def _gather_block(metric: DistanceMetric, has_labels: bool, block: Block) -> GatheredRows:
    return GatheredRows.from_block(metric.prepare_block(block), has_labels)


def _gather_queries(metric: DistanceMetric, data: Dataset) -> PartitionSummaries:
    return PartitionSummaries.from_features(data, partial(_gather_block, metric, False))


def _create_single_group(index: LocalIndex) -> LazyPartitions:
    return LazyPartitions.from_values([[(index, cpu_device())]])


def _concat_rows(
    classes: list[pd.Index], row_count: int, gathered: GatheredRows
) -> tuple[np.ndarray, np.ndarray]:
    payload, actual_classes = gathered.concat_payload(classes)
    if len(payload) != row_count or [*map(len, actual_classes)] != [*map(len, classes)]:
        raise ValueError(
            "The indexed rows have changed since the fit, so the result would be wrong. Fit "
            "again, and persist the data or keep its files unchanged while the model is in use."
        )
    return gathered.concat_points(), payload


def _build_shard(
    classes: list[pd.Index],
    metric: DistanceMetric,
    uses_tree: bool,
    start: int,
    stop: int,
    gathered: GatheredRows,
) -> _Shard:
    points, payload = _concat_rows(classes, stop - start, gathered)
    return LocalIndex(points, payload, metric, start, uses_tree), gathered.device


def _search_shard(k: int, queries: GatheredRows, shard: _Shard) -> NeighborLists:
    return shard[0].find_nearest(k, queries.concat_points(), _select_device(queries, shard))


def _search_shard_within_radius(
    radius: np.ndarray, queries: GatheredRows, shard: _Shard
) -> NeighborPairs:
    device = _select_device(queries, shard)
    return find_within_radius(shard[0], radius, queries.concat_points(), device)


def _select_device(queries: GatheredRows, shard: _Shard) -> Device:
    return queries.device if shard[1].type == "cpu" else shard[1]


def _pairs_to_table(
    by_distance: bool, excludes_self: bool, first_row: int, pairs: NeighborPairs
) -> np.ndarray:
    return (pairs.exclude_self(first_row) if excludes_self else pairs).to_table(by_distance)


def _to_table(excludes_self: bool, first_row: int, neighbors: NeighborLists) -> np.ndarray:
    return (neighbors.exclude_self(first_row) if excludes_self else neighbors).to_table()
