"""The columns of a block: selection, transfer, copying, and those that are not yet converted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.inputs.column_conversion import as_keys, as_panel
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import STORAGE_DTYPES, Array, Columns, is_column_major
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.indicator_panel import IndicatorPanel, download_indicators, expand_indicators

_MIN_TRANSPOSED_ELEMENTS = 2**14


def iterate_columns(columns: Columns) -> Iterator[Array]:
    """Yield a panel for each column."""
    for panel in columns.panels:
        for index in range(panel.shape[1]):
            yield get_column_views(panel, np.array([index]))[0]


def take_columns(columns: Columns, indices: Sequence[int] | np.ndarray) -> Columns:
    """Return the columns at `indices`, in that order. Only sparse ones are copied."""
    index_array, column_counts = (
        np.asarray(indices, np.intp),
        [panel.shape[1] for panel in columns.panels],
    )
    if set(column_counts) == {1}:
        panels = [columns.panels[index] for index in index_array.tolist()]
    else:
        panels, starts = [], np.cumsum([0, *column_counts])
        panel_indices = starts.searchsorted(index_array, "right") - 1
        for start, stop in _find_ranges(panel_indices, step=0):
            panel_index = panel_indices[start]
            panels += get_column_views(
                columns.panels[panel_index], index_array[start:stop] - starts[panel_index]
            )
    return Columns(tuple(panels) or (allocate_empty_panel(columns),))


def allocate_empty_panel(columns: Columns) -> Array:
    """Return a panel with the rows and the device of `columns`, but no columns."""
    return device_of(columns.panels[0]).allocate((columns.n_rows, 0), np.float64)


def allocate_features(block: Block, column_count: int, dtype: np.dtype) -> Array:
    """Return an array for a step's result: column-major, unless a GPU's features are row-major.

    A GPU maps columns fastest when it does not also transpose them.
    """
    device, first = block.device, block.X.panels[0]
    is_gpu_matrix = device.type == "cuda" and device.holds(first) and first.shape[1] > 1
    order = "C" if is_gpu_matrix and not is_column_major(first) else "F"
    return device.allocate((block.X.n_rows, column_count), dtype, order)


def get_column_views(panel: Array, indices: np.ndarray) -> list[Array]:
    """Return the columns of `panel` at `indices`, in as few panels as their order allows."""
    if panel.shape[1] == 1:
        return [panel] * len(indices)
    ranges = _find_ranges(indices, step=1)
    if ranges == [(0, panel.shape[1])]:
        return [panel]
    if isinstance(panel, SparsePanel):
        return [SparsePanel.from_scipy(panel.to_scipy()[:, indices].sorted_indices())]
    return [panel[:, int(indices[start]) : int(indices[stop - 1]) + 1] for start, stop in ranges]


def _find_ranges(values: np.ndarray, step: int) -> list[tuple[int, int]]:
    """Return the bounds of the longest ranges in which `values` increase by `step`."""
    breaks = (values[1:] != values[:-1] + step).nonzero()[0] + 1
    return list(pairwise([0, *breaks.tolist(), len(values)])) if len(values) else []


def move_columns(columns: Columns, device: Device) -> Columns:
    """Return the columns on the host or on a GPU. A `SparsePanel` cannot move to a GPU."""
    if (source := device_of(columns.panels[0])) is device:
        return columns
    panels: list[Array] = []
    for panel_type, group in groupby(columns.panels, type):
        if hasattr(panel_type, "move_to"):  # Raw and unused columns.
            panels += [panel.move_to(device) for panel in group]
        elif panel_type is IndicatorPanel:
            by_dtype = groupby(group, lambda panel: panel.dtype)
            panels += [download_indicators(list(adjacent)) for _, adjacent in by_dtype]
        else:
            panels += device.stage(Columns(tuple(map(source.to_host, group)))).panels
    return Columns(tuple(panels))


def move_block(block: Block, device: Device) -> Block:
    """Return the block with all its arrays on a device. Some may be there already."""

    def move_array(array: Array) -> Array:
        return array if device.holds(array) else device.to_device(device_of(array).to_host(array))

    return replace(
        block,
        X=move_columns(block.X, device),
        y=None if block.y is None else move_columns(block.y, device),
        weights=None if block.weights is None else move_array(block.weights),
        keys=tuple(replace(key, codes=move_array(key.codes)) for key in block.keys),
    )


def move_to_host(block: Block) -> Block:
    return move_block(block, cpu_device())


def write_columns(columns: Columns, out: Array) -> None:
    """Copy numeric columns to `out`, a range of rows of an array on their device."""
    is_float = out.dtype in STORAGE_DTYPES[:2]
    if is_float and device_of(out).type == "cuda":
        from dmlstats.devices.cuda.column_maps import copy_columns

        copy_columns(columns, out)
        return
    is_large = out.size > _MIN_TRANSPOSED_ELEMENTS and is_float
    if is_large and len(columns.panels) > 2 and not (columns.is_sparse or is_column_major(out)):
        zeros = np.zeros(out.shape[1])  # The kernel transposes much faster than NumPy.
        device_of(out).apply_affine(columns, zeros, zeros + 1, zeros, out)
        return
    for column_slice, panel in columns.iterate_panels():
        if isinstance(panel, SparsePanel):
            rows = np.repeat(np.arange(len(panel)), np.diff(panel.starts))
            out[:, column_slice] = 0
            out[:, column_slice][rows, panel.indices[panel.stored_slice]] = panel.values[
                panel.stored_slice
            ]
        else:
            out[:, column_slice] = expand_indicators(panel)


class RawPanel:
    """One column that kernels cannot read: a host array of any library, or `Keys` on any device.

    Each conversion is made once, however many steps and folds ask for it.
    """

    ndim = 2

    def __init__(self, column: Any) -> None:
        self.column = column
        self._keys: Keys | None = column if isinstance(column, Keys) else None
        self._numbers: Array | None = None
        self.device = device_of(column.codes) if isinstance(column, Keys) else cpu_device()

    def __len__(self) -> int:
        return len(self.column.codes if isinstance(self.column, Keys) else self.column)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), 1

    @property
    def dtype(self) -> Any:
        return (self.column.values if isinstance(self.column, Keys) else self.column).dtype

    @property
    def nbytes(self) -> int:
        """An estimate, which allows for the conversions."""
        return 16 * len(self) + getattr(self.column, "nbytes", 0)

    def __getitem__(self, rows: Any) -> RawPanel:
        """Take rows. Text is encoded first, once for all folds, unless a slice costs nothing."""
        is_text = self.dtype.kind in "OSU" and not isinstance(self.column, pd.Categorical)
        should_encode = self._keys is not None or not isinstance(rows, slice)
        if isinstance(self.column, Keys) or (is_text and should_encode):
            with suppress(TypeError, NotImplementedError):  # For example, lists are not hashable.
                keys = self.to_keys("a column")
                return RawPanel(replace(keys, codes=keys.codes[rows]))
        return RawPanel(self.column[rows])

    def move_to(self, device: Device) -> RawPanel:
        if device is self.device:
            return self
        if device.type != "cpu":
            return StagedRawPanel(self, device)
        return RawPanel(replace(self.column, codes=self.device.to_host(self.column.codes)))

    def to_keys(self, name: str) -> Keys:
        """Return the column as labels. Some of their values may belong to no row."""
        if self._keys is None:
            try:
                self._keys = as_keys(self.column, name)
            except TypeError as error:
                raise TypeError(
                    f"The argument must be made of strings or numbers, but {name} has an {error}."
                ) from None
        return replace(self._keys, name=name)

    def to_series(self, dtype: Any) -> pd.Series:
        """Return the column for a frame. Labels get `dtype`, and the others keep their own."""
        if not isinstance(self.column, Keys):
            return pd.Series(self.column, dtype=self.column.dtype)
        values = pd.Series(self.column.values, dtype=self.column.values.dtype)
        if dtype.kind in "Of" or (isinstance(dtype, pd.ArrowDtype) and dtype.kind in "SU"):
            values = values.astype(dtype)
        array = values.array.take(self.column.codes, allow_fill=True)
        return pd.Series(array, dtype=values.dtype if values.dtype.kind == "O" else None)

    def to_numbers(self, name: str) -> Array:
        if self._numbers is None:
            if isinstance(self.column, Keys):
                values = as_panel(self.column.values, lambda _: name)
                numbers = self.device.to_device(np.append(values, np.nan))
                self._numbers = numbers[self.column.codes][:, None]
            else:
                self._numbers = as_panel(self.column, lambda _: name)
        return self._numbers


class StagedRawPanel(RawPanel):
    """A host column in a GPU block, or the `rows` of another `StagedRawPanel`.

    The host converts the column when a step first needs codes or numbers, and only those are
    uploaded. Rows are taken on the GPU, so all folds share one conversion and one upload.
    """

    def __init__(self, source: RawPanel, device: Device, rows: slice | Array | None = None) -> None:
        self._source, self._rows, self.device = source, rows, device
        self.column = self._keys = self._numbers = None

    def __len__(self) -> int:
        return _count_rows(len(self._source), slice(None) if self._rows is None else self._rows)

    @property
    def dtype(self) -> Any:
        return self._source.dtype

    def __getitem__(self, rows: Any) -> RawPanel:
        return StagedRawPanel(self, self.device, rows)

    def move_to(self, device: Device) -> RawPanel:
        if device is self.device:
            return self
        source, rows = self._source.move_to(device), self._rows
        if rows is None:
            return source
        return source[rows if isinstance(rows, slice) else self.device.to_host(rows)]

    def to_keys(self, name: str) -> Keys:
        if self._keys is None:
            keys = self._source.to_keys(name)
            codes = self._derive_array(keys.codes.astype(np.int32, copy=False))
            self._keys = replace(keys, codes=codes)
        return replace(self._keys, name=name)

    def to_numbers(self, name: str) -> Array:
        if self._numbers is None:
            self._numbers = self._derive_array(self._source.to_numbers(name))
        return self._numbers

    def _derive_array(self, source_array: Array) -> Array:
        return (
            self.device.to_device(source_array) if self._rows is None else source_array[self._rows]
        )


def _count_rows(row_count: int, rows: slice | Array) -> int:
    """Return how many of `row_count` rows a slice or an array of indices selects."""
    return len(range(row_count)[rows] if isinstance(rows, slice) else rows)


@dataclass(frozen=True)
class UnusedPanel:
    """A placeholder for columns that no step uses."""

    shape: tuple[int, int]
    device: Device = field(default_factory=cpu_device)
    ndim = 2
    nbytes = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> UnusedPanel:
        return replace(self, shape=(_count_rows(len(self), rows), self.shape[1]))

    def move_to(self, device: Device) -> UnusedPanel:
        return replace(self, device=device)


def as_numbers(block: Block) -> Block:
    """Return the block with features that kernels read. Missing values become NaN."""
    if not any(isinstance(panel, RawPanel) for panel in block.X.panels):
        return block
    panels = tuple(
        panel.to_numbers(
            describe_feature(block, column_slice.start) + describe_partition(block.partition)
        )
        if isinstance(panel, RawPanel)
        else panel
        for column_slice, panel in block.X.iterate_panels()
    )
    return replace(block, X=Columns(panels))


def columns_to_frame(columns: Columns, dtypes: Sequence[Any]) -> pd.DataFrame:
    """Return a frame of dense columns, labeled from 0, in `dtypes` where that cast is safe."""

    def to_series(panel: Array, dtype: Any) -> pd.Series:
        if isinstance(panel, RawPanel):
            return panel.to_series(dtype)
        values = pd.Series(device_of(panel).to_host(panel)[:, 0])
        is_safe = isinstance(dtype, np.dtype) and (dtype.kind in "fO" or values.dtype.kind == "b")
        return values.astype(dtype) if is_safe else values

    return pd.DataFrame(
        dict(enumerate(map(to_series, iterate_columns(columns), dtypes))), copy=False
    )


def panel_to_keys(panel: Array, name: str, block: Block) -> Keys:
    if isinstance(panel, RawPanel):
        return panel.to_keys(name)
    dense = panel.to_dense() if isinstance(panel, SparsePanel) else panel
    column = dense[:, 0]
    # A contiguous copy is faster, since encoding reads it several times.
    return as_keys(column if column.flags.c_contiguous else column.copy(), name, block.device)


def check_lossless_cast(block: Block, dtype: np.dtype) -> None:
    """Raise if a cast to `dtype`, an integer dtype that the table declared, changes a feature."""
    for column_slice, panel in block.X.iterate_panels():
        if isinstance(panel, SparsePanel | IndicatorPanel) or np.can_cast(panel.dtype, dtype):
            continue
        with np.errstate(invalid="ignore"):
            is_changed = panel.astype(dtype) != panel
        if bool(is_changed.any()):
            row, column = divmod(int(is_changed.argmax()), panel.shape[1])
            raise ValueError(
                f"{describe_feature(block, column_slice.start + column)} should be of type "
                f"{dtype}, but holds {float(panel[row, column])}"
                f"{describe_partition(block.partition)}. Convert it with astype(float) first."
            )


def describe_feature(block: Block, index: int) -> str:
    return block.origins[0].describe(index, block.X.n_columns)
