"""The training and test sets of cross-validation, for searches and for the linear CV estimators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.tokenize import compute_token
from dmlstats._engine.operations.split_assignment import FoldIdColumn, FoldIds, FoldSelector
from dmlstats._solvers.cross_validation.split_strategies import KFoldStrategy
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.row_subsets import take_panel_rows, take_rows
from dmlstats.devices import Device
from dmlstats.devices.columns import Array


@dataclass(frozen=True)
class FoldRows:
    """Selects rows from blocks whose key `key_index` is `FoldIds`. Calling it filters a block."""

    selector: FoldSelector
    n_rows: int | None
    key_index: int = -1

    def select_rows(self, block: Block) -> slice | Array:
        return cast(FoldIds, block.keys[self.key_index]).select_rows(self.selector)

    def __call__(self, block: Block) -> Block:
        start = self.selector.count_rows(cast(FoldIds, block.keys[self.key_index]).earlier_sizes)
        return _filter_rows(drop_fold_ids(block), self.select_rows(block), start)


@dataclass(frozen=True)
class IndexedRows:
    """Selects rows by their sorted `indices`, which may repeat. Calling it filters a block."""

    indices: np.ndarray

    @property
    def n_rows(self) -> int:
        return len(self.indices)

    def select_rows(self, block: Block) -> np.ndarray:
        # A table in memory has one partition, so it needs no row offsets.
        start = block.row_offset.start if block.row_offset else block.start_in_partition
        low, high = self.indices.searchsorted([start, start + block.X.n_rows])
        return self.indices[low:high] - start

    def __call__(self, block: Block) -> Block:
        start = int(self.indices.searchsorted(block.start_in_partition))
        return _filter_rows(block, block.device.to_device(self.select_rows(block)), start)

    @cached_property
    def _token(self) -> str:
        return compute_token(self.indices)

    def __dask_tokenize__(self) -> str:
        return self._token


type RowSet = FoldRows | IndexedRows


@dataclass(frozen=True)
class Folds:
    """The training set and the test set of each fold.

    `strategy` is set if the blocks have no `FoldIds` key yet, and get it from their row offsets.
    """

    train_sets: Sequence[RowSet]
    test_sets: Sequence[RowSet]
    n_rows: int | None
    strategy: KFoldStrategy | None = None

    @classmethod
    def from_columns(cls, columns: Sequence[FoldIdColumn]) -> Folds:
        """Return the folds of blocks whose last keys come from `columns`."""
        row_sets = [
            [FoldRows(side, side.count_rows(column.assignment.sizes), index) for side in split]
            for index, column in enumerate(columns, -len(columns))
            for split in column.splits
        ]
        train_sets, test_sets = zip(*row_sets, strict=True)
        return cls(train_sets, test_sets, int(columns[0].assignment.sizes.sum()))

    @classmethod
    def from_strategy(cls, strategy: KFoldStrategy) -> Folds:
        """Return unstratified folds, for rows that have not been counted."""
        train_sets, test_sets = (
            [FoldRows(FoldSelector(k, is_complement), None) for k in range(strategy.n_splits)]
            for is_complement in (True, False)
        )
        return cls(train_sets, test_sets, None, strategy)

    @classmethod
    def from_indices(cls, pairs: Iterable[tuple[Any, Any]], n_rows: int) -> Folds:
        """Return the folds that (train, test) pairs of indices or boolean masks select."""
        create_row_set = partial(_create_indexed_rows, np.arange(n_rows))
        try:
            row_sets = [(create_row_set(train), create_row_set(test)) for train, test in pairs]
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"cv must yield (train, test) pairs of row indices of X, but: {error}"
            ) from None
        if not row_sets:
            raise ValueError("cv yields no folds. If it is a generator, it may be exhausted.")
        return cls([train for train, _ in row_sets], [test for _, test in row_sets], n_rows)

    @property
    def n_splits(self) -> int:
        return len(self.test_sets)

    @property
    def has_fold_ids(self) -> bool:
        return isinstance(self.test_sets[0], FoldRows)

    @cached_property
    def is_partition(self) -> bool:
        """Whether the test sets partition the rows, and each training set is a complement."""
        if isinstance(train_set := self.train_sets[0], FoldRows):
            return train_set.selector.is_complement
        pairs = zip(self.train_sets, self.test_sets, strict=True)
        return all(map(self.is_row_partition, [self.test_sets, *pairs]))

    def is_row_partition(self, row_sets: Sequence[Any]) -> bool:
        if len(row_sets) < 2 or sum(row_set.n_rows for row_set in row_sets) != self.n_rows:
            return False
        indices = np.concatenate([row_set.indices for row_set in row_sets])
        return bool(np.bincount(indices, minlength=len(indices)).all())

    def run_on_test_sets[T](
        self, algorithms: Sequence[Callable[[LazyRows], Algorithm[T]]], rows: LazyRows
    ) -> Algorithm[list[T]]:
        """Run each fold's algorithm on its test rows, in shared passes."""
        return run_in_shared_passes(
            algorithm(rows.map(test_set, n_rows=test_set.n_rows))
            for algorithm, test_set in zip(algorithms, self.test_sets, strict=True)
        )

    def prepare_rows(self, rows: LazyRows) -> LazyRows:
        """Return `rows` with the key or the row offsets that `select_rows` reads."""
        if self.strategy is not None:
            return rows.with_row_offsets().map(self.strategy.append_fold_ids)
        return rows if self.has_fold_ids else rows.with_row_offsets()


def drop_fold_ids(block: Block) -> Block:
    return replace(block, keys=tuple(key for key in block.keys if not isinstance(key, FoldIds)))


def _create_indexed_rows(all_indices: np.ndarray, rows: Any) -> IndexedRows:
    return IndexedRows(np.sort(all_indices[np.asarray(rows)]) if len(rows) else all_indices[:0])


def _filter_rows(block: Block, rows: slice | Array, start_in_partition: int) -> Block:
    keys = tuple(_filter_key(key, rows, block.device) for key in block.keys)
    return replace(take_rows(block, rows), keys=keys, start_in_partition=start_in_partition)


def _filter_key(key: Keys, rows: slice | Array, device: Device) -> Keys:
    """Return the key of `rows`, without the unused labels, which a fit would take for classes."""
    key = replace(key, codes=take_panel_rows(device, rows, key.codes))
    if len(key.codes) == 0:
        return replace(key, values=key.values[:0])
    codes, used, _ = device.encode_labels(key.codes)
    return key if used.min() < 0 else replace(key, codes=codes, values=key.values[used])
