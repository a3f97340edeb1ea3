"""Sparse columns, as the CPU's kernels read them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SparsePanel:
    """Rows in CSR form. Unlike in SciPy, a row range is a view.

    Row r has `values[starts[r]:starts[r + 1]]`, float32 or float64, in the columns that the same
    range of `indices` holds, which are int32, ascending and distinct. `starts` is int64, and need
    not begin at 0. A stored value may be 0.
    """

    values: np.ndarray
    indices: np.ndarray
    starts: np.ndarray
    n_columns: int
    ndim = 2

    @classmethod
    def from_scipy(cls, matrix: Any) -> SparsePanel:
        """Return a canonical SciPy CSR matrix as a panel, copying only to convert a dtype."""
        first, last = matrix.indptr[[0, -1]]
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        return cls(
            np.ascontiguousarray(matrix.data[first:last], dtype),
            np.ascontiguousarray(matrix.indices[first:last], np.int32),
            np.subtract(matrix.indptr, first, dtype=np.int64),
            matrix.shape[1],
        )

    @classmethod
    def from_indices(cls, indices: np.ndarray, column_count: int, dtype: np.dtype) -> SparsePanel:
        """Return rows with ones in the ascending columns `indices[r]`, skipping negative ones."""
        (row_count, row_length), indices = indices.shape, indices.ravel()
        if indices.min(initial=0) >= 0:
            starts = np.arange(0, (row_count + 1) * row_length, row_length)
        else:
            is_stored = indices >= 0
            starts = np.append(0, is_stored.cumsum()[row_length - 1 :: row_length])
            indices = indices[is_stored]
        return cls(np.ones(len(indices), dtype), indices, starts, column_count)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_columns

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def stored_slice(self) -> slice:
        """The range of these rows in `values` and `indices`."""
        return slice(int(self.starts[0]), int(self.starts[-1]))

    @property
    def stored_count(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> SparsePanel:
        """Return a view for a contiguous slice, and a copy for a step, a mask or indices."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            return replace(self, starts=self.starts[start : max(start, stop) + 1])
        row_starts = self.starts[:-1][rows]
        counts = self.starts[1:][rows] - row_starts
        starts = np.concatenate([[0], np.cumsum(counts)])
        positions = np.repeat(row_starts - starts[:-1], counts)
        positions += np.arange(len(positions))
        return SparsePanel(self.values[positions], self.indices[positions], starts, self.n_columns)

    def to_dense(self) -> np.ndarray:
        """Return the rows as an array. Use it only for a few rows."""
        out, stored = np.zeros(self.shape, self.dtype), self.stored_slice
        rows = np.repeat(np.arange(len(self)), np.diff(self.starts))
        out[rows, self.indices[stored]] = self.values[stored]
        return out

    def to_scipy(self) -> Any:
        """Return a `csr_array` that shares the values."""
        from scipy.sparse import csr_array

        starts = self.starts - self.starts[0]
        starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts
        return csr_array(
            (self.values[self.stored_slice], self.indices[self.stored_slice], starts), self.shape
        )
