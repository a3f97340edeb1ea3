"""Whole rows with their labels and weights, gathered on the host in the table's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.row_samples import concat_rows, download_rows
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import run_eagerly


@dataclass(frozen=True)
class LabeledRows(NonAdditiveSummary):
    """Host rows, `values`, with their numbers in the table and the labels of their first key."""

    row_numbers: np.ndarray
    values: Any
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    @run_eagerly
    def from_block(cls, block: Block, columns: Columns, selection: np.ndarray | None) -> Self:
        """Take `columns` of all the rows, or of those whose numbers are the sorted `selection`."""
        assert block.row_offset is not None
        start, device, key = block.row_offset.start, block.device, block.keys[0]
        stop = start + block.X.n_rows
        if selection is None:
            numbers, rows = np.arange(start, stop), slice(None)
        else:
            numbers = selection[slice(*selection.searchsorted([start, stop]))]
            rows = device.to_device(numbers - start)
        return cls(
            numbers,
            download_rows(columns, rows, device, block.dtype),
            key.values[device.to_host(key.codes[rows])],
            block.download_weights(rows, len(numbers)),
        )

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        # The labels of an empty block have an arbitrary dtype.
        parts = [summary for summary in summaries if len(summary.labels)] or summaries[:1]
        if len(parts) == 1:
            return parts[0]
        numbers, labels, weights = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("row_numbers", "labels", "weights")
        )
        order, values = numbers.argsort(kind="stable"), concat_rows([part.values for part in parts])
        return cls(numbers[order], values[order], labels[order], weights[order])
