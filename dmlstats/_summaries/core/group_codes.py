"""The group code of each row, and the alignment of the groups of different blocks."""

from collections.abc import Sequence, Sized
from typing import Any, Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array

MAX_GROUPS = 1_000_000
_DEFAULT_NAME = "The input"


class GroupedSummary(Summary):
    """A summary of each of its `groups`, which merging sorts. A block's may be in any order.

    If a subclass allows `groups` to be None, all rows then form a single group.
    """

    groups: pd.Index

    def sort_by_label(self) -> Self:
        """Return this summary with its groups sorted."""
        is_sorted = self.groups is None or self.groups.is_monotonic_increasing
        return self if is_sorted else self.merge([self])


def encode_groups(block: Block, keys: Sequence[Keys] | None = None) -> tuple[Array, pd.Index]:
    """Return each row's group code, or -1 where a key is missing, and the label of each code.

    With several `keys`, each combination that occurs is a group. The default is `block.keys`.
    """
    first, *other_keys = keys = block.keys if keys is None else keys
    if not other_keys:
        return first.codes, check_group_count(first.index)
    codes, level_codes = first.codes, [np.arange(len(first.values))]
    for key in other_keys:
        # Codes of -1 become digits of 0, so that each combination has a distinct number.
        base = len(key.values) + 1
        combined = np.multiply(codes, base, dtype=np.int64)
        combined += key.codes
        combined += base + 1
        codes, combinations, _ = block.device.encode_labels(combined)
        prefixes, digits = np.divmod(combinations, base)
        is_complete = (prefixes > 0) & (digits > 0)
        codes = remap_codes(
            codes, np.where(is_complete, is_complete.cumsum() - 1, -1), block.device
        )
        prefixes, digits = prefixes[is_complete] - 1, digits[is_complete] - 1
        level_codes = [*(level[prefixes] for level in level_codes), digits]
    levels = [key.index for key in keys]
    if all(level.is_monotonic_increasing for level in levels):
        return codes, check_group_count(pd.MultiIndex(levels, level_codes, verify_integrity=False))
    labels = [level[indices] for level, indices in zip(levels, level_codes, strict=True)]
    return codes, check_group_count(pd.MultiIndex.from_arrays(labels))


def encode_optional_groups(
    block: Block, is_grouped: bool
) -> tuple[Array | None, pd.Index | None, int]:
    """Return each row's int64 group code, the groups and their number, which is 1 if ungrouped."""
    if not is_grouped:
        return None, None, 1
    codes, groups = encode_groups(block)
    return codes.astype(np.int64, copy=False), groups, len(groups)


def count_labels(keys: Keys, device: Device) -> Array:
    """Return the number of rows of each of the keys' values, in float64."""
    if keys.counts is not None:
        return keys.counts.astype(np.float64)
    return device.sum_group_weights(keys.codes, len(keys.values), None)


def remap_codes(codes: Array, mapping: np.ndarray, device: Device) -> Array:
    """Return `mapping[codes]` on the device, or `codes` itself if `mapping` is the identity."""
    return codes if is_identity(mapping, len(mapping)) else device.to_device(mapping)[codes]


def is_identity(indexer: np.ndarray, length: int) -> bool:
    """Return whether `indexer` selects all of `length` elements, in order."""
    return np.array_equal(indexer, np.arange(length))


def align_group_indexes(
    indexes: Sequence[Any], name: str = _DEFAULT_NAME
) -> tuple[pd.Index, list[np.ndarray]]:
    """Return the sorted union of `indexes`, and each one's indexer into it.

    `indexes` are all None for ungrouped summaries. Error messages call the labels `name`.
    """
    if indexes[0] is None:
        return None, [np.zeros(1, np.intp)] * len(indexes)
    if all(index.dtype == np.int64 for index in indexes):
        codes, labels, _ = cpu_device().encode_labels(np.concatenate(indexes))
        if (union := check_group_count(pd.Index(labels), name)).is_monotonic_increasing:
            return union, np.split(codes, np.cumsum([*map(len, indexes[:-1])], dtype=int))
    return (union := _compute_union(indexes, name)), _get_indexers(union, indexes)


def align_groups(
    indexes: Sequence[Any], reducer: Reducer
) -> Merge[tuple[pd.Index, list[np.ndarray]]]:
    """Do `align_group_indexes` with the union of all ranks' indexes."""
    if reducer.size == 1 or indexes[0] is None:
        return align_group_indexes(indexes)
    union = _compute_union((yield from reducer.allgather(_compute_union(indexes))))
    return union, _get_indexers(union, indexes)


def check_group_count[T: Sized](groups: T, name: str = _DEFAULT_NAME) -> T:
    """Return `groups`, or raise if there are more than `MAX_GROUPS`."""
    if len(groups) > MAX_GROUPS:
        raise ValueError(
            f"{name} has over {MAX_GROUPS:,} distinct values, which is the limit. Leave out a "
            "column that identifies rows, and round or bin a continuous one."
        )
    return groups


def _get_indexers(union: pd.Index, indexes: Sequence[pd.Index]) -> list[np.ndarray]:
    return [
        union.get_indexer(index)
        if len(index) and not index.equals(union)
        else np.arange(len(index))
        for index in indexes
    ]


def _compute_union(indexes: Sequence[pd.Index], name: str = _DEFAULT_NAME) -> pd.Index:
    # The index of an empty block has an arbitrary dtype.
    first, *other_indexes = [index for index in indexes if len(index)] or indexes[:1]
    other_indexes = [
        index for index in other_indexes if not index.identical(first) or index.dtype != first.dtype
    ]
    union = (
        check_group_count(first.append(other_indexes).unique(), name) if other_indexes else first
    )
    try:
        return union.sort_values()
    except TypeError:
        examples = " and ".join(map(repr, {type(label): label for label in union}.values()))
        raise ValueError(
            f"{name} has labels that cannot be sorted, such as {examples}. Labels must be of one "
            "kind."
        ) from None
