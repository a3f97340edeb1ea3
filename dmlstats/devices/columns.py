"""A table as kernels read it: horizontally stacked panels.

A panel is a two-dimensional group of columns with one dtype and one memory layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.indicator_panel import IndicatorPanel

# A NumPy array, or its equivalent on another device.
type Array = Any

# The dtypes that kernels read in place. A dtype's index is its code in a layout.
STORAGE_DTYPES = tuple(
    np.dtype(code) for code in ["f4", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"]
)
_CODES = {dtype: code for code, dtype in enumerate(STORAGE_DTYPES)}
# The codes of the columns that a GPU's kernels compute instead of reading them.
ZERO_CODE, ONE_CODE, INDICATOR_CODE = range(len(STORAGE_DTYPES), len(STORAGE_DTYPES) + 3)


def is_column_major(array: Array) -> bool:
    if isinstance(array, IndicatorPanel):  # Its codes are read down the rows.
        return True
    return array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1])


def _get_address(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


@dataclass(frozen=True)
class Columns:
    """Panels with the same rows, each with its own layout and dtype.

    An array is one panel and a frame has one for each column, so neither is ever copied. On the
    CPU, a panel may also be a `SparsePanel`, and on a GPU an `IndicatorPanel`.
    """

    panels: tuple[Array, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self.panels,)  # The cached layout has addresses of this process.

    @property
    def n_rows(self) -> int:
        return len(self.panels[0])

    @cached_property
    def n_columns(self) -> int:
        return sum(panel.shape[1] for panel in self.panels)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether any panel is sparse."""
        return any(isinstance(panel, SparsePanel) for panel in self.panels)

    @property
    def indicator_count(self) -> int:
        """The number of columns in `IndicatorPanel`s."""
        return sum(panel.shape[1] for panel in self.panels if isinstance(panel, IndicatorPanel))

    def iterate_panels(self) -> Iterator[tuple[slice, Array]]:
        """Yield the column range of each panel, and the panel."""
        first = 0
        for panel in self.panels:
            yield slice(first, first + panel.shape[1]), panel
            first += panel.shape[1]

    def hstack(self, other: Columns | None) -> Columns:
        return self if other is None else Columns(self.panels + other.panels)

    def slice_rows(self, start: int, stop: int) -> Columns:
        return Columns(tuple(panel[start:stop] for panel in self.panels))

    def sample_evenly(self, max_rows: int) -> Columns:
        """Return up to `max_rows` evenly spaced rows."""
        step = max(1, self.n_rows // max_rows)
        return Columns(tuple(panel[: step * max_rows : step] for panel in self.panels))

    def to_dense(self) -> Columns:
        """Return the columns with each `SparsePanel` converted to an array."""
        return Columns(
            tuple(
                panel.to_dense() if isinstance(panel, SparsePanel) else panel
                for panel in self.panels
            )
        )

    def round_shift(self, shift: Array) -> Array:
        """Round `shift[column]` to float32 for each float32 column, as kernels require."""
        is_float32 = [panel.dtype == np.float32 for panel in self.panels]
        if all(is_float32):
            return shift.astype(np.float32, "C").astype(np.float64)
        if not any(is_float32):
            return shift.astype(np.float64, "C", copy=False)
        column_counts = [panel.shape[1] for panel in self.panels]
        indices = np.flatnonzero(np.repeat(is_float32, column_counts))
        rounded = shift.astype(np.float64, "C")
        rounded[indices] = rounded[indices].astype(np.float32)
        return rounded

    def build_layout(self) -> np.ndarray:
        """Return each panel's address, row stride, column stride, column count and dtype code.

        Panels that are adjacent in memory, such as the columns of a frame made from one array,
        become one entry. The addresses are valid only while this object lives. An `IndicatorPanel`
        has the address of its codes, and its first category instead of a column stride.
        """
        return self._layout.copy()

    @cached_property
    def _layout(self) -> np.ndarray:
        if self.is_sparse:
            raise TypeError("This kernel does not support sparse columns. Pass dense data.")
        entries: list[list[int]] = []
        for panel in self.panels:
            if isinstance(panel, IndicatorPanel):
                codes, first, column_count = panel.codes, panel.categories.start, panel.shape[1]
                entries.append(
                    [_get_address(codes), codes.strides[0], first, column_count, INDICATOR_CODE]
                )
                continue
            address, code = _get_address(panel), _CODES[panel.dtype]
            row_stride, column_stride = panel.strides
            column_count = panel.shape[1]
            if column_count == 1:
                column_stride = panel.itemsize
            last = entries[-1] if entries else None
            if last and [last[0] + last[2] * last[3], *last[1:3], last[4]] == [
                address, row_stride, column_stride, code,
            ]:  # fmt: skip
                last[3] += column_count
            else:
                entries.append([address, row_stride, column_stride, column_count, code])
        return np.array(entries, dtype=np.int64).reshape(-1, 5)
