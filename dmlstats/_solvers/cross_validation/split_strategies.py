"""Strategies that assign rows to folds: k-fold, stratified and grouped.

A strategy counts the rows once, and creates a `FoldAssignment` from those counts. That assigns any
partition's rows without reading another. It depends on the seed and on the order of the rows, not
on their partitioning. Blocks are whole partitions, on any device, with the strata or groups as
their only key.
"""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dmlstats._engine.operations.split_assignment import (
    FoldAssignment,
    FoldIds,
    FoldRanges,
    FoldSelector,
    Split,
)
from dmlstats._solvers.classification.labels import check_block_labels, check_class_count
from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.core.group_codes import count_labels, remap_codes
from dmlstats._summaries.counts.group_sums import GroupSums, PartitionCounts
from dmlstats._summaries.quantiles.bucket_counts import create_data_changed_error
from dmlstats._warnings import warn
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array

# The rows of a shuffled split are already a random subset, so a fixed seed suffices. Users are
# unlikely to pass this one, so the permutation differs from that of the split.
_SHUFFLED_ROWS_SEED = 0x5EED_F01D


@dataclass(frozen=True)
class StratumOffsets:
    """The strata, in the order of first appearance, and the ordinals that each partition holds.

    A row's ordinal is its index among the rows of its stratum. Each column of `ranges` has a
    partition, a stratum, the first ordinal and the number of ordinals.
    """

    labels: pd.Index
    totals: np.ndarray
    ranges: np.ndarray

    @classmethod
    def from_counts(cls, counts: PartitionCounts) -> StratumOffsets:
        indices = sorted(counts.partitions)
        first, *other_indexes = (
            pd.Index(counts.partitions[i][0], tupleize_cols=False) for i in indices
        )
        strata, labels = np.arange(len(first)), first
        if other_indexes:
            strata, labels = first.append(other_indexes).factorize()
        check_class_count(len(labels))
        totals, ranges = np.zeros(len(labels), np.int64), []
        for index in indices:
            sizes = counts.partitions[index][1]
            present, strata = strata[: len(sizes)], strata[len(sizes) :]
            ranges.append([np.full(len(sizes), index), present, totals[present], sizes])
            totals[present] += sizes
        return cls(labels, totals, np.hstack(ranges))

    def get_partition_ranges(self, index: int) -> np.ndarray:
        """Return a partition's strata, their first ordinals and their row counts."""
        return self.ranges[1:, slice(*self.ranges[0].searchsorted([index, index + 1]))]

    def get_rarest_label(self) -> Any:
        return self.labels.tolist()[self.totals.argmin()]


@dataclass(frozen=True)
class OrdinalAssignment(FoldAssignment):
    """Splits the ordinals of stratum s at `edges[s]`, after the permutation `keys[s]` if any."""

    offsets: StratumOffsets
    edges: np.ndarray
    keys: np.ndarray

    @classmethod
    def from_sizes(
        cls, offsets: StratumOffsets, sizes: np.ndarray, seed: int | None
    ) -> OrdinalAssignment:
        """Assign `sizes[s, k]` rows of stratum s to fold k."""
        edges = np.cumulative_sum(sizes, axis=1, dtype=np.int64, include_initial=True)
        keys = np.random.SeedSequence(seed or 0).generate_state(len(sizes), np.uint64)
        return cls(sizes.sum(axis=0), offsets, edges, keys[:0] if seed is None else keys)

    def __call__(self, block: Block) -> Array:
        strata = None
        if block.keys:
            strata = _map_labels(block, self.offsets.labels, np.arange(len(self.edges)))
        return self._assign_folds(block.partition_index, strata, block.X.n_rows, block.device)

    @property
    def is_contiguous(self) -> bool:
        return len(self.edges) == 1 and not len(self.keys)

    def get_fold_edges(self, block: Block) -> np.ndarray:
        _, start, row_count = self.offsets.get_partition_ranges(block.partition_index).sum(axis=1)
        if row_count != block.X.n_rows:
            raise create_data_changed_error()
        return (self.edges[0] - start).clip(0, row_count)

    def count_partition_rows(self, partition: int) -> np.ndarray:
        strata, _, counts = self.offsets.get_partition_ranges(partition)
        fold_ids = self._assign_folds(partition, strata.repeat(counts), counts.sum(), cpu_device())
        return np.bincount(fold_ids, minlength=len(self.sizes))

    def _assign_folds(
        self, partition: int, strata: Array | None, row_count: int, device: Device
    ) -> Array:
        present_strata, first_ordinals, counts = self.offsets.get_partition_ranges(partition)
        ordinals = np.zeros(len(self.edges), np.int64)
        ordinals[present_strata] = first_ordinals
        fold_ids = device.assign_splits(strata, row_count, ordinals, self.edges, self.keys)
        ordinals[present_strata] -= first_ordinals + counts
        if ordinals.any():
            raise create_data_changed_error()
        return fold_ids


@dataclass(frozen=True)
class GroupAssignment(FoldAssignment):
    """Assigns the rows of `groups[i]` to the fold `fold_ids[i]`."""

    groups: pd.Index
    fold_ids: np.ndarray
    needs_partition_index = False

    def __call__(self, block: Block) -> Array:
        return _map_labels(block, self.groups, self.fold_ids)


def _map_labels(block: Block, labels: pd.Index, values: np.ndarray) -> Array:
    """Return `values[i]` for each row whose key is `labels[i]`."""
    key = _get_checked_key(block)
    indices = labels.get_indexer_for(pd.Index(key.values, tupleize_cols=False))
    if (indices < 0).any():
        raise create_data_changed_error()
    return remap_codes(key.codes, values[indices], block.device)


def _get_checked_key(block: Block) -> Keys:
    (key,) = block.keys
    if key.has_missing_labels():
        location = describe_partition(block.partition)
        raise ValueError(f"{key.name} has missing values, NaN{location}. Drop those rows.")
    return key


@dataclass(frozen=True)
class SplitStrategy(ABC):
    """A `seed` of None means no shuffle. `role` names the parameter with the labels, if any."""

    role: ClassVar[str] = ""
    seed: int | None

    @property
    def order_seed(self) -> int | None:
        """The seed that permutes the rows of each set, or None if they keep their order."""
        return None

    def adapt_to_shuffled_rows(self) -> Self:
        """Return the strategy for rows that have the shuffle mark but keep their stored order."""
        return replace(self, seed=_SHUFFLED_ROWS_SEED) if self.seed is None else self

    def count_rows(self, block: Block) -> Summary:
        return PartitionCounts.from_block(check_block_labels(block))

    @abstractmethod
    def create_assignments(self, counts: Any) -> Sequence[FoldAssignment]:
        """Return the assignments, given the merged `count_rows` of at least one row."""

    @abstractmethod
    def list_splits(self) -> list[Split]:
        """Return the training and test sets that each assignment has."""


@dataclass(frozen=True)
class FoldStrategy(SplitStrategy):
    """The strategy of the splitter class that is named `splitter_name`."""

    splitter_name: ClassVar[str]
    n_splits: int

    def list_splits(self) -> list[Split]:
        return [Split(FoldSelector(k, True), FoldSelector(k)) for k in range(self.n_splits)]

    def _check_n_splits(self, available_count: int, unit: str) -> None:
        if self.n_splits > available_count:
            raise ValueError(
                f"Cannot have number of splits n_splits={self.n_splits} greater than the number "
                f"of {unit}: n_{unit}={available_count}."
            )


class KFoldStrategy(FoldStrategy):
    """Folds whose sizes differ by at most one row, in total and within each stratum."""

    splitter_name = "KFold"

    def create_assignments(self, counts: PartitionCounts) -> list[OrdinalAssignment]:
        return [self._divide_strata(StratumOffsets.from_counts(counts))]

    def append_fold_ids(self, block: Block) -> Block:
        """Append the key of the folds to a block. Its `row_offset` replaces the counts."""
        assert block.row_offset is not None
        (start, total), row_count, device = block.row_offset, block.X.n_rows, block.device
        ranges = np.array([[0], [0], [start], [row_count]])
        assignment = self._divide_strata(
            StratumOffsets(pd.RangeIndex(1), np.array([total]), ranges)
        )
        if assignment.is_contiguous:
            key: Keys = FoldRanges.from_edges(assignment.edges[0] - start, 0, row_count, device)
        else:
            codes = assignment(replace(block, keys=(), partition=0))
            key = FoldIds.from_codes(codes, assignment, np.zeros(self.n_splits, int), device)
        return replace(block, keys=(*block.keys, key))

    def _divide_strata(self, offsets: StratumOffsets) -> OrdinalAssignment:
        totals, n_splits = offsets.totals, self.n_splits
        self._check_n_splits(totals.sum(), "samples")
        if totals.max() < n_splits:
            raise ValueError(
                f"n_splits={n_splits} cannot be greater than the number of members in each class."
            )
        if totals.min() < n_splits:
            warn(
                f"The least populated class in y, {offsets.get_rarest_label()!r}, has only "
                f"{totals.min()} members, which is less than n_splits={n_splits}."
            )
        # The sizes are those of a round-robin assignment of the rows, sorted by stratum.
        ends = np.cumulative_sum(totals, include_initial=True)[:, None]
        sizes = np.diff(-((np.arange(n_splits) - ends) // n_splits), axis=0)
        return OrdinalAssignment.from_sizes(offsets, sizes, self.seed)


class StratifiedKFoldStrategy(KFoldStrategy):
    role, splitter_name = "y", "StratifiedKFold"


class GroupKFoldStrategy(FoldStrategy):
    """Folds of whole groups, with balanced row counts or, if shuffled, balanced group counts."""

    role, splitter_name = "groups", "GroupKFold"

    def adapt_to_shuffled_rows(self) -> Self:
        return self

    def count_rows(self, block: Block) -> GroupSums:
        key = _get_checked_key(block)
        counts = count_labels(key, block.device)
        return GroupSums(pd.Index(key.values, tupleize_cols=False), counts[:, None])

    def create_assignments(self, counts: GroupSums) -> list[GroupAssignment]:
        counts = counts.sort_by_label()
        group_sizes = counts.weight.astype(np.int64)
        self._check_n_splits(len(group_sizes), "groups")
        fold_ids = np.empty(len(group_sizes), np.int32)
        if self.seed is None:
            order = group_sizes.argsort(kind="stable")[::-1]
            fold_ids[order] = _assign_greedily(group_sizes[order].tolist(), self.n_splits)
        else:
            order = np.random.default_rng(self.seed).permutation(len(group_sizes))
            fold_ids[order] = np.arange(len(group_sizes)) % self.n_splits
        sizes = np.bincount(fold_ids, group_sizes).astype(np.int64)
        return [GroupAssignment(sizes, counts.groups, fold_ids)]


def _assign_greedily(group_sizes: list[int], n_splits: int) -> list[int]:
    """Assign each group, in order, to the fold that has the fewest rows so far."""
    heap, fold_ids = [(0, fold) for fold in range(n_splits)], []
    for group_size in group_sizes:
        fold_size, fold = heap[0]
        heapq.heapreplace(heap, (fold_size + group_size, fold))
        fold_ids.append(fold)
    return fold_ids
