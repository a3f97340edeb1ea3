"""Columns of a partition, selected without copying them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from dmlstats._engine.inputs.arrow_conversion import convert_column
from dmlstats._engine.inputs.column_conversion import (
    as_keys,
    as_panel,
    slice_csr_rows,
    unwrap_numeric_array,
)
from dmlstats._engine.inputs.column_ops import RawPanel, UnusedPanel, get_column_views
from dmlstats._engine.inputs.table_types import as_array, is_sparse
from dmlstats._summaries.core.block import Keys, Origin, describe_partition
from dmlstats.devices import Device
from dmlstats.devices.columns import Columns


def get_partition_length(partition: Any) -> int:
    """Return the row count of a partition, which is a list if its columns are split over chunks."""
    return (partition[0] if isinstance(partition, list) else partition).shape[0]


@dataclass(frozen=True)
class Selection:
    """The columns of table number `table` that have one role. Without `labels`, all of them do.

    With `dtypes`, which the table declares for them, they are raw: blocks get what kernels cannot
    read as `RawPanel`s. The columns at `unused_indices` need not be in the table. With `is_array`,
    columns that have labels still would not be a frame in scikit-learn.
    """

    table: int
    labels: tuple[Hashable, ...] | None
    n_columns: int
    origin: Origin
    dtypes: tuple[Any, ...] | None = None
    unused_indices: frozenset[int] = frozenset()
    is_array: bool = False

    @property
    def is_frame(self) -> bool:
        return self.labels is not None and not self.is_array

    @property
    def is_raw(self) -> bool:
        return self.dtypes is not None

    @property
    def used_labels(self) -> list[Hashable]:
        return [label for j, label in enumerate(self.labels or ()) if j not in self.unused_indices]

    def describe_column(self, partition_index: int | None, column_index: int) -> str:
        name = self.origin.describe(column_index, self.n_columns)
        return name + describe_partition(partition_index)

    def take(self, partitions: Sequence[Any], index: int | None) -> list[Any]:
        """Return the unconverted arrays, of any library, of the columns in partition `index`."""
        partition, role = partitions[self.table], self.origin.role
        if self.n_columns == 0:
            return [np.empty((get_partition_length(partition), 0))]
        if isinstance(partition, pd.DataFrame) and self.unused_indices:
            arrays = list(self._take_used_columns(partition, index))
        elif isinstance(partition, pd.DataFrame):
            arrays = _take_frame_columns(partition, self.labels, index)
        elif isinstance(
            partition, pyarrow.Table
        ):  # A frame would take as long as the batch's read.
            arrays = [
                UnusedPanel((len(partition), 1))
                if column_index in self.unused_indices
                else convert_column(partition[label], self.is_raw)
                for column_index, label in enumerate(self.labels or ())
            ]
        elif isinstance(partition, pd.Series):
            arrays = [_get_series_array(partition)]
        else:
            chunks = partition if isinstance(partition, list) else [partition]
            arrays = [array for chunk in chunks if _count_columns(array := as_array(chunk, role))]
        if (column_count := sum(map(_count_columns, arrays))) != self.n_columns:
            raise ValueError(
                f"{role} should have {self.n_columns} columns, but has {column_count}"
                f"{describe_partition(index)}."
            )
        # A raw column may be passed through, and must then keep its dtype.
        return arrays if self.is_raw else list(map(unwrap_numeric_array, arrays))

    def _take_used_columns(self, frame: pd.DataFrame, index: int | None) -> Iterator[Any]:
        all_labels = self.labels or ()
        for is_unused, group in groupby(range(self.n_columns), self.unused_indices.__contains__):
            labels = tuple(all_labels[column_index] for column_index in group)
            if is_unused:
                yield UnusedPanel((len(frame), len(labels)))
            else:
                yield from _take_frame_columns(frame, labels, index)

    def convert(self, arrays: list[Any], rows: slice, index: int | None) -> Columns:
        """Return `rows` of the result of `take`, as panels that kernels read or as raw ones."""

        def describe_column(column_index: int) -> str:
            return self.describe_column(index, start + column_index)

        panels, start = list[Any](), 0
        for array in arrays:
            if is_sparse(array):
                panels.append(slice_csr_rows(array, rows, "X" + describe_partition(index)))
            elif isinstance(array, UnusedPanel):
                panels.append(array[rows])
            elif self.is_raw and _is_conversion_lossy(array):
                panels += [RawPanel(column[rows]) for column in _split_columns(array)]
            else:
                panels.append(as_panel(array[rows], describe_column))
            start += _count_columns(array)
        return Columns(tuple(panels))

    def encode_keys(self, arrays: list[Any], rows: slice, device: Device) -> list[Keys]:
        """Return `rows` of each column in the result of `take`, as codes and their labels."""
        columns = [column for array in arrays for column in _split_columns(array)]
        return [
            as_keys(column[rows], self.describe_column(None, column_index), device)
            for column_index, column in enumerate(columns)
        ]


class VectorSelection(Selection):
    """One column, which scikit-learn would pass on as a one-dimensional array or a Series."""


def _is_conversion_lossy(array: Any) -> bool:
    """Return whether conversion to numbers could fail, or lose the digits of large integers."""
    is_non_numeric = type(array) is np.ndarray and array.dtype.kind not in "biufcV"
    return is_non_numeric or isinstance(array, pd.api.extensions.ExtensionArray)


def _take_frame_columns(
    frame: pd.DataFrame, labels: tuple[Hashable, ...] | None, index: int | None
) -> list[Any]:
    frame_labels = frame.columns.tolist()
    if labels is None or tuple(frame_labels) == labels:
        indices = list(range(len(frame_labels)))
    else:
        index_by_label = {label: j for j, label in enumerate(frame_labels)}
        if missing := [label for label in labels if label not in index_by_label]:
            raise ValueError(f"column {missing[0]!r} is missing{describe_partition(index)}.")
        indices = [index_by_label[label] for label in labels]
    if len(indices) > 4 and is_single_array(frame):
        return get_column_views(frame.to_numpy(), np.array(indices))
    if len(indices) == len(frame_labels):
        frame = frame.copy(deep=False)
        frame.columns = pd.RangeIndex(len(indices))  # Each Series would look its name up in Arrow.
        columns = [column for _, column in frame.items()]
        return [_get_series_array(columns[j]) for j in indices]
    return [_get_series_array(frame.iloc[:, j]) for j in indices]


def is_single_array(frame: pd.DataFrame) -> bool:
    """Return whether `to_numpy` gives a view, which is faster than a Series for each column."""
    first, *_ = dtypes = frame.dtypes.tolist()
    is_numeric = isinstance(first, np.dtype) and first.kind in "biuf"
    # The dtypes' classes are compared, since the hash of a dtype would read all its categories.
    if not is_numeric or len(set(map(type, dtypes))) > 1:
        return False
    row = frame.iloc[:1]
    return np.may_share_memory(row.to_numpy(), row.to_numpy())


def _get_series_array(column: pd.Series) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _count_columns(array: Any) -> int:
    return array.shape[1] if array.ndim == 2 else 1


def _split_columns(array: Any) -> Any:
    return array.T if array.ndim == 2 else [array]
