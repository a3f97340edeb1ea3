"""Weighted sums within each group of rows, and row counts within each partition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats._summaries.core.group_codes import (
    GroupedSummary,
    align_groups,
    count_labels,
    encode_groups,
    is_identity,
)
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices.arrays import colocate, get_namespace, sum_arrays
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume


@dataclass(frozen=True)
class GroupSums(GroupedSummary):
    """Additive statistics, with one row of `totals` for each group."""

    groups: pd.Index
    totals: Array

    @classmethod
    def from_block(cls, block: Block, nonnegative: bool = False) -> Self:
        """Return each group's weight, and then its weighted sum of each feature.

        With `nonnegative`, a negative value makes at least one of the sums NaN.
        """
        codes, groups = encode_groups(block)
        if block.X.n_columns:
            arguments = block.X, codes, len(groups), block.weights, nonnegative
            return cls(groups, block.device.compute_grouped_totals(*arguments))
        if block.weights is None and len(block.keys) == 1:
            return cls(groups, count_labels(block.keys[0], block.device)[:, None])
        return cls(
            groups, block.device.sum_group_weights(codes, len(groups), block.weights)[:, None]
        )

    @classmethod
    def from_counts(cls, block: Block, caller: str) -> Self:
        """Do `from_block`, and raise unless the features are finite and not negative."""
        counts = cls.from_block(block, nonnegative=True)
        if not assume(np.isfinite(counts.totals)):
            block.check_finite()
            minima = block.device.compute_min_max(block.X, None)[0]
            if minima.min() < 0:
                column = block.origins[0].describe(int(minima.argmin()), len(minima))
                raise ValueError(
                    f"Negative values in data passed to {caller}: {column} has {minima.min():g}"
                    f"{describe_partition(block.partition)}, but features must be counts."
                )
            block.check_overflow(counts.totals[:, 1:].max(axis=0))
        return counts

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        groups, indexers = yield from align_groups(
            [summary.groups for summary in summaries], reducer
        )
        arrays = colocate(*(summary.totals for summary in summaries))
        is_complete = [is_identity(indexer, len(groups)) for indexer in indexers]
        if all(is_complete):
            return cls(groups, *(yield from reducer.allreduce_sum(sum_arrays(arrays))))
        totals = get_namespace(*arrays).zeros((len(groups), arrays[0].shape[1]))
        for array, indexer, has_all_groups in zip(arrays, indexers, is_complete, strict=True):
            totals[slice(None) if has_all_groups else indexer] += array  # A slice saves two copies.
        return cls(groups, *(yield from reducer.allreduce_sum(totals)))

    @property
    def weight(self) -> np.ndarray:
        """The weight of each group's rows."""
        return self.totals[:, 0]


@dataclass(frozen=True)
class PartitionCounts(NonAdditiveSummary):
    """Each partition's labels, in the order of first appearance, and their counts.

    A block must be a whole partition. The result is on the host.
    """

    partitions: dict[int, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Count the rows by their key, which must not be missing, or else under one label."""
        if block.X.n_rows == 0:
            return cls({})
        if not block.keys:
            return cls({block.partition_index: (np.zeros(1), np.array([block.X.n_rows]))})
        (key,) = block.keys
        codes, counts = block.device.count_codes(key.codes, len(key.values))
        return cls({block.partition_index: (key.values[codes], counts)})

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls(
            {index: counts for summary in summaries for index, counts in summary.partitions.items()}
        )
