"""Sums for millions of labels, of which each block has only a few."""

__lazy_modules__ = ["dmlstats.devices.cpu.elementwise.scatter"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.elementwise.scatter import add_rows

MAX_LABELS = 10_000_000


def check_labels_present(keys: Sequence[Keys], block: Block, noun: str) -> None:
    """Raise if a row lacks a label. `noun` says what a label identifies."""
    for key in keys:
        if key.has_missing_labels():
            location = describe_partition(block.partition)
            raise ValueError(
                f"{key.name} has missing values, NaN{location}. Every row needs a {noun}."
            )


def encode_combinations(
    keys: Sequence[Keys], device: Device
) -> tuple[Array, tuple[np.ndarray, ...]]:
    """Return each row's code among the combinations of one or two keys, and their labels."""
    if len(keys) == 1:
        return keys[0].codes, (keys[0].values,)
    first, second = keys
    base = max(len(second.values), 1)
    codes, combined, _ = device.encode_labels(first.codes.astype(np.int64) * base + second.codes)
    return codes, (first.values[combined // base], second.values[combined % base])


@dataclass(frozen=True)
class LabelSums(NonAdditiveSummary):
    """A row of `totals` for each combination of one or two labels, in no particular order.

    `labels` has an array for each key. Unlike `GroupSums`, this needs no pandas index and no
    sorting, and ranks exchange only the labels that they have. `name` is for error messages.
    """

    labels: tuple[np.ndarray, ...]
    totals: np.ndarray
    name: str

    def __post_init__(self) -> None:
        if len(self.totals) > MAX_LABELS:
            raise ValueError(
                f"{self.name} has over {MAX_LABELS:,} distinct values, which is the limit."
            )

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        # The labels of an empty block have an arbitrary dtype.
        parts = [summary for summary in summaries if len(summary.totals)] or summaries[:1]
        if len(parts) == 1:
            return parts[0]
        labels = map(np.concatenate, zip(*(part.labels for part in parts), strict=True))
        return cls._aggregate([*labels], [part.totals for part in parts], parts[0].name)

    @classmethod
    def _aggregate(cls, labels: list[np.ndarray], totals: list[np.ndarray], name: str) -> Self:
        keys = [Keys.from_labels(cpu_device().encode_labels(column), name) for column in labels]
        codes, distinct = encode_combinations(keys, cpu_device())
        sums, start = np.zeros((len(distinct[0]), totals[0].shape[1])), 0
        for part in totals:
            add_rows(part, codes[start : start + len(part)], sums)
            start += len(part)
        return cls(distinct, sums, name)

    def marginalize(self, index: int, name: str) -> Self:
        """Return the sums by the key at `index` alone."""
        return self._aggregate([self.labels[index]], [self.totals], name)
