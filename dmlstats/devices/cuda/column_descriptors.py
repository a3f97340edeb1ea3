"""Columns as `kernels/loader.cuh` reads them."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple, Self

import cupy
import numpy as np

from dmlstats.devices.columns import (
    INDICATOR_CODE,
    ONE_CODE,
    STORAGE_DTYPES,
    ZERO_CODE,
    Array,
    Columns,
)
from dmlstats.devices.cuda.launch import count_row_blocks
from dmlstats.devices.cuda.sources import THREADS

# The loader's `Column`, `Table` and `Access`.
_COLUMN = np.dtype(
    [("address", "i8"), ("stride", "i8"), ("code", "i4"), ("access", "i4"), ("category", "i4", 2)]
)
_TABLE = np.dtype("i8, i8, i8, i8, i8, i4, i4, i4, i4, i4, i4")
_SCALARS, _VECTORS_ACROSS, _VECTORS_DOWN = 1, 2, 3
# A block then reads 512 bytes or more of a row, or 128 bytes or more of a column.
_MAX_WINDOW_QUADS = 32
# Below this size, a second launch for the last rows costs more than vector loads save.
_MIN_FOLDED_VALUES = 2**21
# With these limits, the cached descriptors take at most 32 MiB, and the cached shifts 1 MiB.
_MAX_CACHED_LAYOUTS, _MAX_CACHED_SHIFTS, _MAX_CACHED_COLUMNS = 256, 32, 4096


@dataclass(frozen=True)
class Table:
    """A table's description on the GPU, which is valid only while its panels are alive.

    Kernels take `argument` by value. `quad_count` counts the groups of four columns, with padding.
    """

    argument: np.ndarray
    row_count: int
    column_count: int
    quad_count: int
    _referenced_arrays: tuple[Array, ...]

    @classmethod
    def from_columns(
        cls,
        columns: Columns,
        shift: Array | None = None,
        weights: Array | None = None,
        ones: bool = False,
        multiple: int = 4,
    ) -> Self:
        """Describe `columns − shift`, then any `ones`, then zeros up to a `multiple` of columns.

        `shift` may be on the host or on the GPU.
        """
        column_count, row_count = columns.n_columns, columns.n_rows
        padded_count = -(-(column_count + ones) // multiple) * multiple
        weights_layout = (
            b"" if weights is None else Columns((weights[:, None],)).build_layout().tobytes()
        )
        upload = _upload_cached if padded_count <= _MAX_CACHED_COLUMNS else _upload_descriptors
        stream_key = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        descriptors = upload(
            stream_key, columns.build_layout().tobytes(), weights_layout, ones, padded_count
        )
        if isinstance(shift, np.ndarray) and shift.size <= _MAX_CACHED_COLUMNS:
            shift = _upload_shift(stream_key, np.asarray(shift, np.float64).tobytes())
        elif shift is not None:
            shift = cupy.asarray(shift, np.float64, "C")
        fields = (
            descriptors.array.data.ptr, 0 if shift is None else shift.data.ptr,
            descriptors.dense_address, descriptors.dense_stride, row_count, column_count,
            padded_count // 4, descriptors.row_major_quads, descriptors.dense_quads,
            descriptors.dense_code, weights is not None,
        )  # fmt: skip
        argument = np.array(fields, _TABLE)
        return cls(argument, row_count, column_count, padded_count // 4, (descriptors.array, shift))

    def is_dense(self, dtype: np.dtype) -> bool:
        """Return whether all quads form one aligned row-major array of `dtype`."""
        *_, dense_quads, dense_code, _ = self.argument.item()
        return dense_quads == self.quad_count and dense_code == STORAGE_DTYPES.index(dtype)

    def plan_windows(self) -> tuple[tuple[int, int], np.int32]:
        """Return the grid, and the quads in a window, for threads that each read one quad."""
        window_count = -(-self.quad_count // _MAX_WINDOW_QUADS)
        window_quads = -(-self.quad_count // window_count)
        row_blocks = count_row_blocks(self.row_count, THREADS // window_quads * 4, window_count)
        return (window_count, row_blocks), np.int32(window_quads)


def fold_rows(columns: Columns) -> list[Columns]:
    """Return views whose column c continues column c % column_count, and which read faster.

    Several rows of a contiguous array form one row of whole, aligned quads. The remaining rows are
    a second view.
    """
    panel, factor = columns.panels[0], 4 // gcd(columns.n_columns, 4)
    is_single_array = len(columns.panels) == 1 and isinstance(panel, cupy.ndarray)
    is_contiguous = is_single_array and panel.flags.c_contiguous
    if factor == 1 or not is_contiguous or panel.size < _MIN_FOLDED_VALUES:
        return [columns]
    stop = len(panel) // factor * factor
    views = panel[:stop].reshape(-1, factor * panel.shape[1]), panel[stop:]
    return [Columns((view,)) for view in views if len(view)]


def describe_column(column: Array | None) -> np.ndarray:
    """Return the loader's `Column` for a vector, or ones for None. Kernels take it by value."""
    if column is None:
        return np.array((0, 0, ONE_CODE, 0, 0), _COLUMN)
    code = STORAGE_DTYPES.index(column.dtype)
    return np.array((column.data.ptr, column.strides[0], code, 0, 0), _COLUMN)


class _Descriptors(NamedTuple):
    """The fields of the loader's `Table` that depend only on the memory layout."""

    array: Array
    row_major_quads: int
    dense_quads: int
    dense_address: int
    dense_stride: int
    dense_code: int


def _upload_descriptors(
    stream_key: Any, layout: bytes, weights_layout: bytes, ones: bool, padded_count: int
) -> _Descriptors:
    """`stream_key` only keys the cache: an upload is ordered only on the stream that queued it."""
    columns = _describe_columns(layout)
    descriptors = np.zeros(padded_count + 1, _COLUMN)
    descriptors["code"] = ZERO_CODE
    descriptors[: len(columns)] = columns
    descriptors["code"][len(columns) : len(columns) + ones] = ONE_CODE
    if weights_layout:
        descriptors[-1:] = _describe_columns(weights_layout)
    else:
        descriptors["code"][-1] = ONE_CODE
    quads = descriptors[: len(columns) // 4 * 4].reshape(-1, 4)
    row_major_quads = _choose_access(quads)
    first = descriptors[0]
    return _Descriptors(
        cupy.asarray(descriptors.view(np.int64)), row_major_quads, _count_dense_quads(quads),
        int(first["address"]), int(first["stride"]), int(first["code"]),
    )  # fmt: skip


_upload_cached = lru_cache(_MAX_CACHED_LAYOUTS)(_upload_descriptors)


@lru_cache(_MAX_CACHED_SHIFTS)
def _upload_shift(stream_key: Any, values: bytes) -> Array:
    """Upload float64 `values` once for all the blocks, passes and predictions that share them."""
    return cupy.asarray(np.frombuffer(values, np.float64).copy())


def _describe_columns(layout: bytes) -> np.ndarray:
    """Expand the panels of `Columns.build_layout` to one descriptor for each column."""
    panels = np.frombuffer(layout, np.int64).reshape(-1, 5)
    column_counts = panels[:, 3]
    address, row_stride, column_stride, _, code = panels.repeat(column_counts, axis=0).T
    index_in_panel = np.arange(len(code)) - (column_counts.cumsum() - column_counts).repeat(
        column_counts
    )
    descriptors = np.zeros(len(code), _COLUMN)
    is_indicator = code == INDICATOR_CODE
    descriptors["address"] = address + ~is_indicator * index_in_panel * column_stride
    descriptors["category"][:, 0] = is_indicator * (column_stride + index_in_panel)
    descriptors["stride"], descriptors["code"] = row_stride, code
    return descriptors


def _choose_access(quads: np.ndarray) -> int:
    """Mark the quads that have a faster access path, and return where the row-major ones end."""
    address, stride, code = quads["address"], quads["stride"], quads["code"]
    size = np.where(code == 0, 4, 8)
    regular = ((code <= 1) & (code == code[:, :1]) & (stride == stride[:, :1])).all(axis=1)
    adjacent = (address == address[:, :1] + size * np.arange(4)).all(axis=1)
    access = np.full(len(quads), _SCALARS)
    access[adjacent & ((address[:, 0] | stride[:, 0]) % 16 == 0)] = _VECTORS_ACROSS
    access[((stride == size) & (address % 16 == 0)).all(axis=1)] = _VECTORS_DOWN
    quads["access"][:, 0] = access * regular
    is_row_major = np.abs(address[:, 3] - address[:, 0]) < np.abs(stride[:, 0])
    by_rows = np.flatnonzero(is_row_major & (code[:, 0] != INDICATOR_CODE))
    return int(by_rows[-1]) + 1 if len(by_rows) else 0


def _count_dense_quads(quads: np.ndarray) -> int:
    """Return the number of leading quads that form one aligned row-major array."""
    first_columns, first = quads[:, 0], quads[:1, 0]
    expected_address = first["address"] + np.arange(len(first_columns)) * np.where(
        first["code"], 32, 16
    )
    is_dense = (first_columns["access"] == _VECTORS_ACROSS) & (
        first_columns["address"] == expected_address
    )
    is_dense &= (first_columns["code"] == first["code"]) & (
        first_columns["stride"] == first["stride"]
    )
    return int(np.logical_and.accumulate(is_dense).sum())
