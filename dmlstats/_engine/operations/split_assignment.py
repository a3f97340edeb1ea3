"""The assignment of rows to folds, and the key column through which blocks receive it.

A train-test split also counts as folds: 0 for training, 1 for testing and 2 for unused rows.
`key` selects the strata or groups in one of several tables, which are paired by position.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dmlstats._engine.inputs.column_selection import Selection, get_partition_length
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.group_codes import encode_groups
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array, Columns

# The interval at which a partition's cumulative fold sizes are stored.
_PAGE_ROWS = 2**16


class FoldSelector(NamedTuple):
    """Selects the rows of `fold` or, with `is_complement`, those of all other folds."""

    fold: int
    is_complement: bool = False

    def select_rows(self, fold_ids: Array, sizes: np.ndarray | None = None) -> Array:
        """Return the row indices on the device of `fold_ids`. `sizes` spares a GPU a wait."""
        row_count = None if sizes is None else self.count_rows(sizes)
        return device_of(fold_ids).select_rows(fold_ids, self.fold, self.is_complement, row_count)

    def select_contiguous_rows(self, sizes: np.ndarray, namespace: Any = np) -> Array:
        """Return the row indices where the folds are consecutive ranges with these `sizes`."""
        start, size = int(sizes[: self.fold].sum()), int(sizes[self.fold])
        if not self.is_complement:
            return namespace.arange(start, start + size)
        rows = namespace.arange(self.count_rows(sizes))
        rows[start:] += size
        return rows

    def count_rows(self, sizes: np.ndarray) -> int:
        """Return the number of selected rows, given the size of each fold."""
        return int(sizes.sum() - sizes[self.fold] if self.is_complement else sizes[self.fold])


class Split(NamedTuple):
    train: FoldSelector
    test: FoldSelector


@dataclass(frozen=True)
class FoldAssignment(ABC):
    """Assigns each row to a fold. `sizes` has the number of rows in each fold."""

    sizes: np.ndarray
    needs_partition_index: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, block: Block) -> Array:
        """Return each row's fold, on the block's device, for a block from `apply_to_partition`.

        Raises `ValueError` if the rows are not those that were counted.
        """

    @property
    def is_contiguous(self) -> bool:
        """Whether the first rows are fold 0, the next are fold 1, and so on."""
        return False

    def get_fold_edges(self, block: Block) -> np.ndarray:
        """Return the boundaries of contiguous folds, relative to the block's first row."""
        raise NotImplementedError

    def count_partition_rows(self, partition: int) -> np.ndarray | None:
        """Return one partition's `sizes`, or None if they depend on the data."""
        return None


def apply_to_partition[T](
    function: Callable[[Block], T], key: Selection | None, index: int | None, *partitions: Any
) -> T:
    """Call `function` on partition `index`, as a block with no features and at most one key.

    `partitions` has that partition of each table. The columns of `key` are combined into one key.
    The block is on the device that holds the key or, without a key, the first table.
    """
    partition = partitions[key.table if key else 0]
    device = device_of(partition[0] if isinstance(partition, list) else partition)
    with device.make_current():
        block = make_featureless_block(index, get_partition_length(partition), device)
        if key is None:
            return function(block)
        keys = key.encode_keys(key.take(partitions, index), slice(None), device)
        if len(keys) > 1:
            codes, groups = encode_groups(block, keys)
            keys = [Keys(codes, groups.to_numpy(), key.origin.role)]
        return function(replace(block, keys=tuple(keys)))


def make_featureless_block(
    partition: int | None, row_count: int, device: Device | None = None
) -> Block:
    features = (device or cpu_device()).allocate((row_count, 0), np.float64)
    return Block(Columns((features,)), partition=partition)


def _count_fold_rows(fold_ids: Array, fold_count: int) -> np.ndarray:
    """Return the number of rows in each fold, on the host."""
    if isinstance(fold_ids, np.ndarray):
        return np.bincount(fold_ids, minlength=fold_count)
    folds, counts = device_of(fold_ids).count_codes(fold_ids, fold_count)
    return np.bincount(folds, counts, fold_count).astype(np.int64)


@dataclass(frozen=True)
class FoldIds(Keys):
    """A key whose codes are the rows' folds.

    `earlier_sizes` counts each fold's rows in the earlier blocks of the partition, and `sizes`
    those in this block. On the CPU, `sizes` may be None.
    """

    earlier_sizes: np.ndarray
    sizes: Any

    @classmethod
    def from_codes(
        cls, codes: Array, assignment: FoldAssignment, earlier_sizes: np.ndarray, device: Device
    ) -> FoldIds:
        fold_count, sizes = len(assignment.sizes), None
        if device.type != "cpu":
            has_all_rows = len(codes) == assignment.sizes.sum()
            sizes = assignment.sizes if has_all_rows else _count_fold_rows(codes, fold_count)
        codes = codes if device.holds(codes) else device_of(codes).to_host(codes)
        return cls(codes, np.arange(fold_count), "the folds", earlier_sizes, sizes)

    def select_rows(self, selector: FoldSelector) -> slice | Array:
        """Return the selected row indices, or a slice where they are known to be contiguous."""
        if self.sizes is None:
            rows = selector.select_rows(self.codes)
            start, stop = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
            return slice(start, stop) if stop - start == len(rows) else rows
        if (row_count := selector.count_rows(self.sizes)) in (0, len(self.codes)):
            return slice(0, row_count)
        return selector.select_rows(self.codes, self.sizes)


class FoldRanges(FoldIds):
    """The key for contiguous folds. `sizes` locates them, so `codes` is an empty array."""

    @classmethod
    def from_edges(cls, edges: np.ndarray, start: int, stop: int, device: Device) -> FoldRanges:
        """Return the key of the rows from `start` to `stop`, given the folds' boundaries."""
        sizes = np.diff(edges.clip(0, start)), np.diff(edges.clip(start, stop))
        return cls(device.allocate(0, np.int32), np.arange(len(edges) - 1), "the folds", *sizes)

    def select_rows(self, selector: FoldSelector) -> slice | Array:
        row_count = selector.count_rows(self.sizes)
        start, size = int(self.sizes[: selector.fold].sum()), int(self.sizes[selector.fold])
        if not selector.is_complement:
            return slice(start, start + size)
        if size == 0 or start == row_count:
            return slice(0, row_count)
        if start == 0:
            return slice(size, size + row_count)
        return selector.select_contiguous_rows(self.sizes, get_namespace(self.codes))


@dataclass(frozen=True, kw_only=True)
class FoldIdColumn(Selection):
    """A key column that no table holds: each row's fold, computed for one partition at a time.

    It replaces the selection `key`, whose columns are still read. `splits` select its folds.
    """

    key: Selection | None
    assignment: FoldAssignment
    splits: tuple[Split, ...]

    @property
    def needs_partition_index(self) -> bool:
        return self.assignment.needs_partition_index

    def take(self, partitions: Sequence[Any], index: int | None) -> list[Any]:
        """Return the edges of contiguous folds, or else the fold ids and their cumulative counts.

        There is one array of counts for each `_PAGE_ROWS` rows.
        """
        if self.assignment.is_contiguous:
            return [
                apply_to_partition(self.assignment.get_fold_edges, self.key, index, *partitions)
            ]
        fold_ids = apply_to_partition(self.assignment, self.key, index, *partitions)
        fold_count = len(self.assignment.sizes)
        # A GPU counts any number of rows in about the time of one launch, so it needs no pages.
        starts = range(0, len(fold_ids), _PAGE_ROWS) if isinstance(fold_ids, np.ndarray) else ()
        counts = [_count_fold_rows(fold_ids[i : i + _PAGE_ROWS], fold_count) for i in starts]
        return [fold_ids, *np.cumsum([np.zeros(fold_count, int), *counts], axis=0)]

    def encode_keys(self, arrays: list[Any], rows: slice, device: Device) -> list[Keys]:
        if self.assignment.is_contiguous:
            # The reader passes an empty array for its block of no rows.
            edges = np.resize(arrays[0], len(self.assignment.sizes) + 1).astype(np.int64)
            return [FoldRanges.from_edges(edges, rows.start, rows.stop, device)]
        fold_ids = arrays[0].ravel().astype(np.int32, copy=False)
        page = max(min(rows.start // _PAGE_ROWS, len(arrays) - 2), 0)
        page_ids = fold_ids[page * _PAGE_ROWS : rows.start]
        earlier_sizes = _count_fold_rows(page_ids, len(self.assignment.sizes))
        earlier_sizes += arrays[1 + page] if page else 0
        return [FoldIds.from_codes(fold_ids[rows], self.assignment, earlier_sizes, device)]
