"""Features that hold labels instead of numbers: their extraction, and the lookup of labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.inputs.column_ops import as_numbers, move_to_host, panel_to_keys, take_columns
from dmlstats._summaries.core.block import Block, Origin, describe_partition
from dmlstats._summaries.counts.label_sums import check_labels_present

# A lookup table for integers may have this many entries for each label.
_MAX_TABLE_RATIO = 4


def extract_label_columns(indices: Sequence[int], block: Block) -> Block:
    """Return the block on the host, with its features at `indices` as its first keys."""
    block, origin, count = move_to_host(block), block.origins[0], block.X.n_columns
    keys = tuple(
        panel_to_keys(take_columns(block.X, [j]).panels[0], origin.describe(j, count), block)
        for j in indices
    )
    check_labels_present(keys, block, "label")
    for key in keys:
        if key.values.dtype.kind == "f" and np.isinf(key.values).any():
            raise ValueError(f"{key.name} contains infinity{describe_partition(block.partition)}.")
    others = [j for j in range(count) if j not in indices]
    names = tuple(origin.names[j] if origin.names else f"x{j}" for j in others)
    origins = Origin(origin.role, names), block.origins[1]
    X = take_columns(block.X, others)
    return as_numbers(replace(block, X=X, keys=keys + block.keys, origins=origins))


def read_label_columns(indices: tuple[int, ...], rows: LazyRows) -> LazyRows:
    """Return `rows` after `extract_label_columns`."""
    extract, feature_count = partial(extract_label_columns, indices), rows.n_features - len(indices)
    return rows.map(extract, n_features=feature_count, dtype=np.dtype(np.float64))


def build_label_index(levels: Sequence[np.ndarray], names: Sequence[str | None]) -> pd.Index:
    """Return the index with one array of labels for each of its levels."""
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], name=names[0], tupleize_cols=False)


@dataclass(frozen=True)
class LabelLookup:
    """Finds labels, on any thread, among the distinct ones that `levels` hold together."""

    levels: tuple[np.ndarray, ...]

    def __reduce__(self) -> tuple[type, tuple]:
        return LabelLookup, (self.levels,)  # Without the cached tables.

    @cached_property
    def _index(self) -> pd.Index:
        index = build_label_index(self.levels, [None] * len(self.levels))
        index.get_indexer(index[:1])  # pandas builds its hash table on first use, without a lock.
        return index

    @cached_property
    def _table(self) -> tuple[int, np.ndarray] | None:
        """For integers in a small range: the smallest, and each one's position, then −1."""
        labels = self.levels[0]
        if len(self.levels) > 1 or labels.dtype.kind != "i":
            return None
        first, last = int(labels.min()), int(labels.max())
        if last - first > _MAX_TABLE_RATIO * len(labels):
            return None
        table = np.full(last - first + 2, -1, np.int32)
        table[labels.astype(np.int64) - first] = np.arange(len(labels))
        return first, table

    def find_positions(self, labels: pd.Index) -> np.ndarray:
        """Return the int32 position of each of `labels`, or −1."""
        if labels.dtype.kind != "i" or self._table is None:
            return self._index.get_indexer(labels).astype(np.int32)
        first, table = self._table
        # As an unsigned number, a negative offset is beyond the table too.
        offsets = (labels.to_numpy(np.int64) - first).view(np.uint64)
        return table[np.minimum(offsets, len(table) - 1).view(np.int64)]


def raise_unknown_label(name: str, labels: pd.Index, block: Block, remedy: str) -> None:
    raise ValueError(
        f"{name} has the label {labels[:1].tolist()[0]!r}{describe_partition(block.partition)}, "
        f"which no row of the fit had. {remedy}"
    )
