"""`Block`: a range of rows, as summaries and transforms receive it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from dmlstats.devices import Device, device_of
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import deliver_scalar, is_deferring
from dmlstats.devices.kernel_api.grouped import EncodedLabels

_SCAN_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Origin:
    """The argument and the column names that a group of columns came from, for error messages."""

    role: str  # "X", "y" or the name of the weights' parameter.
    names: tuple[str, ...] | None

    def describe(self, column: int, column_count: int) -> str:
        if self.names is None:
            table = "the target y" if self.role == "y" else self.role
            return f"column {column} of {table}" if column_count > 1 or self.role == "X" else table
        name = f"column {self.names[column]!r}"
        return {"X": name, "y": f"the target y ({name})"}.get(self.role, f"{self.role} ({name})")


def describe_partition(partition: int | None) -> str:
    if partition is None:
        return ""
    return f" (partition {partition})" if partition >= 0 else f" (partition {~partition} or later)"


@dataclass(frozen=True)
class Keys:
    """A column of labels: row r has `values[codes[r]]`, or none where the code is -1.

    The codes are on the block's device, and hold only in this block. `name` is for errors.
    `counts`, if known, has each value's number of rows. `replace` drops it, as codes may change.
    """

    codes: Array
    values: np.ndarray
    name: str
    counts: np.ndarray | None = field(default=None, init=False)

    @classmethod
    def from_labels(cls, labels: EncodedLabels, name: str) -> Self:
        keys = cls(labels.codes, labels.values, name)
        object.__setattr__(keys, "counts", labels.counts)
        return keys

    @property
    def index(self) -> pd.Index:
        """`values` as a flat index, in which a tuple is one label."""
        return pd.Index(self.values, tupleize_cols=False)

    def has_missing_labels(self) -> bool:
        if self.counts is not None:
            return bool(self.counts.sum() < len(self.codes))
        return len(self.codes) > 0 and int(self.codes.min()) < 0


class RowOffset(NamedTuple):
    """The index of a block's first row in the whole table, and that table's row count."""

    start: int
    total: int


@dataclass(frozen=True)
class Block:
    """Features, with the targets, weights and keys of the same rows.

    `dtype` is float32 if that represents all the features exactly. `is_in_memory` says that another
    pass would be cheap, so that a summary may try float32 arithmetic first. `start_in_partition`
    is the index of the first row within the partition. Coalesced partitions have a negative index.
    `is_whole_table` says that no other block holds rows of the same table in memory.
    """

    X: Columns
    y: Columns | None = None
    weights: Array | None = None
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009  It is immutable.
    is_in_memory: bool = False
    partition: int | None = None
    origins: tuple[Origin, Origin] = (Origin("X", None), Origin("y", None))
    keys: tuple[Keys, ...] = ()
    row_offset: RowOffset | None = None
    start_in_partition: int = 0
    is_whole_table: bool = False

    @property
    def partition_index(self) -> int:
        """The partition, for whatever depends on where the rows are stored, such as a draw."""
        if (self.partition or 0) < 0:
            raise RuntimeError(
                "This block has the rows of several partitions. The algorithm must call "
                "LazyRows.with_partition_indices() to use Block.partition_index."
            )
        return self.partition or 0

    @property
    def targets(self) -> Columns:
        """`y`, for an algorithm that requires it."""
        assert self.y is not None
        return self.y

    @cached_property
    def device(self) -> Device:
        return device_of(self.X.panels[0])

    @cached_property
    def columns(self) -> Columns:
        """The features, then the targets."""
        return self.X.hstack(self.y)

    def multiply_weights(self, factors: Array) -> Self:
        """Return the block with each row's weight multiplied by its entry of `factors`."""
        return replace(self, weights=factors if self.weights is None else factors * self.weights)

    def count_float32(self) -> np.ndarray:
        """Return, for each of `columns`, how many of its values are stored as float32."""
        panels = self.columns.panels
        counts = [len(panel) * (panel.dtype == np.float32) for panel in panels]
        return np.repeat(counts, [panel.shape[1] for panel in panels])

    def download_weights(self, rows: slice | Array, row_count: int) -> np.ndarray:
        """Return the weights of the `row_count` rows that `rows` selects, on the host."""
        return (
            np.ones(row_count) if self.weights is None else self.device.to_host(self.weights[rows])
        )

    def allocate_result(self, shape: int | tuple[int, ...]) -> Array:
        """Return float64 zeros on the device that holds this block's delivered results."""
        stays_on_gpu = is_deferring() and self.device.type != "cpu"
        return (get_namespace(self.X.panels[0]) if stays_on_gpu else np).zeros(shape)

    def count_rows(self) -> int:
        """Return the number of rows with positive weight, as a delivered result."""
        if self.weights is None:
            return self.X.n_rows
        return deliver_scalar(np.count_nonzero(self.weights > 0), int)

    def sum_weights(self) -> float:
        """Return the sum of the weights, as a delivered result."""
        return deliver_scalar(self.X.n_rows if self.weights is None else self.weights.sum(), float)

    def check_finite(self, allow_nan: bool = False) -> None:
        """Raise an error that names the first column with NaN or infinity, if there is one.

        This reads the block again, so call it only when a result is not finite.
        """
        location = describe_partition(self.partition)
        for columns, origin in zip((self.X, self.y), self.origins, strict=True):
            if columns is None:
                continue
            has_nan, has_infinity = self._find_non_finite(columns)
            if has_nan.any() and not allow_nan:
                name = origin.describe(int(has_nan.argmax()), columns.n_columns)
                raise ValueError(
                    f"{name} has missing values, NaN{location}. Drop those rows, or fill them in."
                )
            if has_infinity.any():
                name = origin.describe(int(has_infinity.argmax()), columns.n_columns)
                raise ValueError(
                    f"{name} contains infinity{location}. Drop or replace those values."
                )

    def _find_non_finite(self, columns: Columns) -> np.ndarray:
        """Return masks of the columns that contain NaN, and of those that contain infinity."""
        if columns.is_sparse and len(columns.panels) > 1:
            return np.hstack([self._find_non_finite(Columns((p,))) for p in columns.panels])
        masks = np.zeros((2, columns.n_columns), bool)
        if isinstance(panel := columns.panels[0], SparsePanel):
            values, indices = panel.values[panel.stored_slice], panel.indices[panel.stored_slice]
            masks[0, indices[np.isnan(values)]] = masks[1, indices[np.isinf(values)]] = True
            return masks
        step = max(1, _SCAN_CHUNK_ELEMENTS // max(columns.n_columns, 1))
        for start in range(0, columns.n_rows, step):
            values = self.device.sample_rows(columns.slice_rows(start, start + step), step)
            masks |= np.isnan(values).any(axis=1), np.isinf(values).any(axis=1)
        return masks

    def check_overflow(self, sum_of_squares: np.ndarray) -> None:
        """Raise for a column of finite values whose sum of squares is not finite."""
        for origin, is_finite in zip(
            self.origins, np.split(np.isfinite(sum_of_squares), [self.X.n_columns]), strict=True
        ):
            if not is_finite.all():
                name = origin.describe(int(is_finite.argmin()), len(is_finite))
                raise ValueError(
                    f"{name} has values too large to square in float64"
                    f"{describe_partition(self.partition)}. Rescale it."
                )
