"""The distinct values of one column, and how often each occurs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.core.group_codes import (
    MAX_GROUPS,
    align_group_indexes,
    check_group_count,
    count_labels,
    remap_codes,
)
from dmlstats.devices import Device
from dmlstats.devices.deferred import run_eagerly


@dataclass(frozen=True)
class ValueCounts(NonAdditiveSummary):
    """The `labels` of the column `name` that have positive weight, and their `weights`.

    `missing` is the weight of the rows without a label, and `n_rows` counts the rows with positive
    weight. Merging sorts the labels.
    """

    name: str
    labels: pd.Index
    weights: np.ndarray
    missing: float
    n_rows: int

    @classmethod
    @run_eagerly
    def from_block(cls, keys: Keys, block: Block) -> Self:
        keys = normalize_keys(keys, block)
        if block.weights is None:
            weights = count_labels(keys, block.device)
            missing = len(keys.codes) - weights.sum()
        else:
            # Adding 1 gives the missing value, whose code is -1, a bin too.
            sums = block.device.sum_group_weights(
                keys.codes + 1, len(keys.values) + 1, block.weights
            )
            missing, weights = sums[0], sums[1:]
        is_present = weights > 0
        labels = pd.Index(
            check_group_count(keys.values[is_present], keys.name), tupleize_cols=False
        )
        return cls(keys.name, labels, weights[is_present], float(missing), block.count_rows())

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        name = summaries[0].name
        if len(summaries) > 2 and sum(len(summary.labels) for summary in summaries) > MAX_GROUPS:
            # A pairwise merge exceeds `MAX_GROUPS` before it has copied all the labels.
            return reduce(cls.merge_pair, summaries)
        labels, indexers = _align_labels(
            to_comparable_dtypes(*(summary.labels for summary in summaries)), name
        )
        weights = np.zeros(len(labels))
        for summary, indexer in zip(summaries, indexers, strict=True):
            weights[indexer] += summary.weights
        missing, row_count = (
            sum(summary.missing for summary in summaries),
            sum(summary.n_rows for summary in summaries),
        )
        return cls(name, labels, weights, missing, row_count)

    def sort_by_label(self) -> Self:
        return self if self.labels.is_monotonic_increasing else self.merge([self])


def _align_labels(indexes: Sequence[pd.Index], name: str) -> tuple[pd.Index, list[np.ndarray]]:
    """Do `align_group_indexes` for labels of the column `name`, which must have one kind."""
    samples = (index if index.dtype == object else index[:1] for index in indexes)
    examples = {_get_label_type(label): label for index in samples for label in index.tolist()}
    if len(examples) > 1:
        raise create_mixed_types_error(name, *examples.values())
    if Real in examples and any(index.dtype == object for index in indexes):
        # pandas would convert large integers among these objects to floats.
        labels = pd.Index(sorted({x for index in indexes for x in index.tolist()}), dtype=object)
        return labels, [labels.get_indexer(index.astype(object)) for index in indexes]
    if str not in examples:
        return align_group_indexes(indexes, name)
    # Unlike `get_indexer`, `factorize` creates no Python objects from Arrow strings.
    first, *other_indexes = (index for index in indexes if len(index))
    codes, labels = first.append(other_indexes).factorize()
    order = check_group_count(labels, name).argsort()
    stops = np.cumsum([*map(len, indexes[:-1])], dtype=int)
    return labels[order], np.split(order.argsort()[codes], stops)


def _get_label_type(label: Any) -> type:
    return next((base for base in (str, Real) if isinstance(label, base)), type(label))


def normalize_keys(keys: Keys, block: Block) -> Keys:
    """Return keys whose values are `normalize_labels`, with NaN as a missing label."""
    if (values := normalize_labels(keys.values)) is not keys.values:
        keys = Keys(keys.codes, values, keys.name)
    if values.dtype.kind != "f":
        return keys
    if np.isinf(values).any():
        location = describe_partition(block.partition)
        raise ValueError(f"{keys.name} contains infinity{location}. Drop or replace those values.")
    return filter_key_values(keys, ~np.isnan(values), block.device)


def filter_key_values(keys: Keys, value_mask: np.ndarray, device: Device) -> Keys:
    """Return keys in which the values where `value_mask` is False count as missing."""
    if value_mask.all():
        return keys
    mapping = np.append(np.where(value_mask, value_mask.cumsum() - 1, -1), -1)
    return Keys(remap_codes(keys.codes, mapping, device), keys.values[value_mask], keys.name)


def normalize_labels(values: np.ndarray) -> np.ndarray:
    """Return text as objects, and numbers in a numeric type if one holds them exactly."""
    if values.dtype.kind in "SUT":
        return values.astype(object)
    if values.dtype == np.float16:  # pandas has no index of these.
        return values.astype(np.float32)
    if values.dtype != object or not len(values) or isinstance(values[0], str):
        return values
    if all(isinstance(value, np.datetime64 | np.timedelta64) for value in values):
        return np.array(list(values))
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type in ("floating", "decimal", "mixed-integer-float", "integer", "boolean"):
        numbers = values.astype(float) if inferred_type == "decimal" else np.array(values.tolist())
        if inferred_type == "decimal" or (numbers.astype(object) == values).all():
            return numbers
    return values


def to_object_array(labels: np.ndarray) -> np.ndarray:
    """Return labels as objects. NumPy would make integers of dates in nanoseconds."""
    return pd.Index(labels).to_numpy(object) if labels.dtype.kind in "mM" else labels.astype(object)


def to_comparable_dtypes(*labels: Any) -> Sequence[Any]:
    """Return arrays or indexes of labels in types that compare without rounding large integers."""
    nonempty = [array for array in labels if len(array)]
    if len({array.dtype.kind for array in nonempty}) > 1 and any(map(has_large_integers, nonempty)):
        return [array.astype(object) for array in labels]
    return labels


def has_large_integers(labels: Any) -> bool:
    """Return whether any label is an integer that float64 may round."""
    has_integers = labels.dtype.kind in "iu" and len(labels) > 0
    return has_integers and max(int(labels.max()), -int(labels.min())) > 2**53


def create_mixed_types_error(name: str, *examples: Any) -> ValueError:
    description = " and ".join(f"{example!r:.80}" for example in examples)
    return ValueError(
        f"{name} holds values of different kinds, such as {description}. Give it one dtype in all "
        "partitions, for example with the reader's dtype argument."
    )
