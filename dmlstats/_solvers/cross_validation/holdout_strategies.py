"""Strategies whose training set is not the complement of the test set.

Each split has an assignment of its own, with a fold for each of its sets and for the unused rows.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from dmlstats._engine.operations.split_assignment import FoldSelector, Split
from dmlstats._solvers.cross_validation.split_strategies import (
    FoldStrategy,
    OrdinalAssignment,
    SplitStrategy,
    StratumOffsets,
)
from dmlstats._summaries.counts.group_sums import PartitionCounts


@dataclass(frozen=True)
class HoldoutStrategy(SplitStrategy):
    """Fold 0 is the training set, fold 1 is the test set, and fold 2 has the remaining rows."""

    role = "stratify"
    default_test_size: ClassVar[float] = 0.25
    train_size: float | int | None
    test_size: float | int | None

    @property
    def order_seed(self) -> int | None:
        return self.seed

    def list_splits(self) -> list[Split]:
        return [Split(FoldSelector(0), FoldSelector(1))]

    def create_assignments(self, counts: PartitionCounts) -> list[OrdinalAssignment]:
        offsets = StratumOffsets.from_counts(counts)
        return [self._assign_rows(offsets, seed) for seed in self._list_seeds()]

    def _list_seeds(self) -> list[int | None]:
        return [self.seed]

    def _assign_rows(self, offsets: StratumOffsets, seed: int | None) -> OrdinalAssignment:
        totals = offsets.totals
        n_train, n_test = self._resolve_sizes(int(totals.sum()))
        if totals.min() < 2:
            raise ValueError(
                f"The least populated class in {self.role}, {offsets.get_rarest_label()!r}, has "
                "only 1 member, which cannot be in both the train and the test set. Drop that "
                "class, or merge it with another."
            )
        if min(n_train, n_test) < len(totals):
            raise ValueError(
                f"The train_size = {n_train} and the test_size = {n_test} should each be greater "
                f"or equal to the number of classes = {len(totals)}."
            )
        tie_order = np.random.default_rng(seed).permutation(len(totals))
        train = _apportion_rows(n_train, totals, tie_order)
        test = _apportion_rows(n_test, totals - train, tie_order)
        sizes = np.column_stack([train, test, totals - train - test])
        return OrdinalAssignment.from_sizes(offsets, sizes, seed)

    def _resolve_sizes(self, n_rows: int) -> tuple[int, int]:
        train, test = self.train_size, self.test_size
        test = self.default_test_size if train is None and test is None else test
        n_train = math.floor(train * n_rows) if isinstance(train, float) else train
        n_test = math.ceil(test * n_rows) if isinstance(test, float) else test
        n_train = n_rows - (n_test or 0) if n_train is None else n_train
        n_test = n_rows - n_train if n_test is None else n_test
        if min(n_train, n_test) < 1 or n_train + n_test > n_rows:
            raise ValueError(
                f"With n_samples={n_rows}, test_size={test} and train_size={train}, the train or "
                "test set would be empty, or their sizes would exceed n_samples. Adjust test_size "
                "or train_size."
            )
        return n_train, n_test


def _apportion_rows(row_count: int, totals: np.ndarray, tie_order: np.ndarray) -> np.ndarray:
    """Divide `row_count` in proportion to `totals`, by the largest remainder method."""
    products = totals.astype(object) * row_count  # The product of two row counts can overflow.
    total = int(totals.sum())
    sizes, remainders = (products // total).astype(np.int64), (products % total).astype(np.int64)
    sizes[np.lexsort((tie_order, -remainders))[: row_count - sizes.sum()]] += 1
    return sizes


@dataclass(frozen=True)
class ShuffleSplitStrategy(HoldoutStrategy, FoldStrategy):
    """A shuffled holdout for each of `n_splits` seeds that derive from `seed`."""

    role, splitter_name, default_test_size = "", "ShuffleSplit", 0.1

    def _list_seeds(self) -> list[int | None]:
        return np.random.SeedSequence(self.seed).generate_state(self.n_splits, np.uint64).tolist()


class StratifiedShuffleSplitStrategy(ShuffleSplitStrategy):
    role, splitter_name = "y", "StratifiedShuffleSplit"


@dataclass(frozen=True)
class TimeSeriesStrategy(FoldStrategy):
    """The folds are consecutive: unused rows, training set, gap, test set and later rows."""

    splitter_name = "TimeSeriesSplit"
    max_train_size: int | None
    test_size: int | None
    gap: int

    def adapt_to_shuffled_rows(self) -> Self:
        return self

    def list_splits(self) -> list[Split]:
        return [Split(FoldSelector(1), FoldSelector(3))]

    def create_assignments(self, counts: PartitionCounts) -> list[OrdinalAssignment]:
        offsets = StratumOffsets.from_counts(counts)
        n_rows, n_splits = int(offsets.totals.sum()), self.n_splits
        if n_splits >= n_rows:
            raise ValueError(
                f"Cannot have number of folds={n_splits + 1} greater than the number of "
                f"samples={n_rows}. Reduce n_splits."
            )
        test_size = self.test_size or n_rows // (n_splits + 1)
        if (first_start := n_rows - n_splits * test_size) <= self.gap:
            raise ValueError(
                f"Too many splits: n_splits={n_splits} with test_size={test_size} and "
                f"gap={self.gap} leave the first training set none of the {n_rows} samples. Reduce "
                "one of them."
            )
        assignments = []
        for start in range(first_start, n_rows, test_size):
            train_stop = start - self.gap
            train_start = max(train_stop - (self.max_train_size or n_rows), 0)
            sizes = np.diff([[0, train_start, train_stop, start, start + test_size, n_rows]])
            assignments.append(OrdinalAssignment.from_sizes(offsets, sizes, None))
        return assignments
