"""One-hot columns on a GPU, stored as their category codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlstats.devices.csr_view import SparsePanel

# The CPU's sparse kernels cost the same for any number of categories, but a GPU's Gram matrix costs
# columns² operations per row. At this column count, both take about 5 ns per row.
MAX_INDICATOR_COLUMNS = 512
# The limit for one block's one-hot columns as a float64 array, which is 1 GiB.
_MAX_EXPANDED_ELEMENTS = 2**27


@dataclass(frozen=True)
class IndicatorPanel:
    """Column j is 1 in the rows whose code is `categories[j]`, and 0 elsewhere.

    `codes` is a one-dimensional int32 array on a GPU, where kernels compute the columns as they
    load them. `categories` has a step of 1. `dtype` is float32 or float64.
    """

    codes: Any
    categories: range
    dtype: np.dtype
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.categories)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.codes.__dlpack_device__()

    def __getitem__(self, key: Any) -> Any:
        """Index as in an array. Unless the columns are a contiguous slice, the result is dense."""
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if isinstance(columns, slice) and columns.step in (None, 1):
            return replace(self, codes=self.codes[rows], categories=self.categories[columns])
        return self[rows]._compare_codes(np.array(self.categories)[columns])

    def to_dense(self) -> Any:
        """Return the columns as an array on the GPU."""
        return self._compare_codes(np.array(self.categories))

    def _compare_codes(self, categories: np.ndarray) -> Any:
        import cupy

        codes = self.codes[:, None] if categories.ndim else self.codes
        return (codes == cupy.asarray(categories, np.int32)).astype(self.dtype)


def download_indicators(panels: Sequence[IndicatorPanel]) -> SparsePanel:
    """Return adjacent panels of one dtype as one panel on the host. Only the codes are copied."""
    indices, column_count = np.empty((len(panels[0]), len(panels)), np.int32), 0
    for index, panel in enumerate(panels):
        codes, categories = panel.codes.get(), panel.categories
        is_stored = (codes >= categories.start) & (codes < categories.stop)
        indices[:, index] = np.where(is_stored, codes + (column_count - categories.start), -1)
        column_count += len(categories)
    return SparsePanel.from_indices(indices, column_count, panels[0].dtype)


def can_expand(row_count: int, column_count: int) -> bool:
    """Return whether a GPU should store a sparse result that codes cannot represent as an array."""
    has_few_columns = column_count <= MAX_INDICATOR_COLUMNS
    return has_few_columns and row_count * column_count <= _MAX_EXPANDED_ELEMENTS


def expand_indicators(panel: Any) -> Any:
    """Return an `IndicatorPanel` as an array, and any other panel unchanged."""
    return panel.to_dense() if isinstance(panel, IndicatorPanel) else panel
