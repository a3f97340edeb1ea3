"""The kernel interface for Gram matrices, QR factors, affine maps and matrix-vector products."""

from abc import ABC, abstractmethod
from enum import IntEnum

import numpy as np

from dmlstats.devices.columns import Array, Columns


class ScoreOutput(IntEnum):
    """What a row's class scores become. A single score is the log-odds of the second class."""

    SCORES = 0
    BEST_CLASS = 1
    PROBABILITIES = 2
    LOG_PROBABILITIES = 3


class LinalgKernels(ABC):
    """A base of `Device`. On the CPU, any panel may be sparse."""

    # Up to this many scores, `apply_affine` and `write_scaled_distances` take a `ScoreOutput` as
    # `output=`.
    max_fused_scores = 0

    def choose_accumulation_dtype(self, columns: Columns, feature_dtype: np.dtype) -> np.dtype:
        """Return the dtype in which products of `feature_dtype` features are fastest.

        Small tables always get float64, because float32 would save no time.
        """
        is_large = columns.n_rows * columns.n_columns**2 > 2**22
        return np.dtype(np.float32 if feature_dtype == np.float32 and is_large else np.float64)

    @abstractmethod
    def compute_shifted_gram(
        self, columns: Columns, shift: np.ndarray, weights: Array | None, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted Gram matrix of `[table − shift, 1]`, and its squared increments.

        Tiles are multiplied in at least the precision of `dtype`, and added in float64. For each
        column, the second result sums the square of what each tile adds to the diagonal. The
        variance of the rounding error is proportional to it.
        """

    @abstractmethod
    def compute_shifted_qr(
        self, columns: Columns, shift: np.ndarray, weights: Array | None
    ) -> np.ndarray:
        """Return R of the float64 QR factorization of `sqrt(weights) * [1, table − shift]`."""

    @abstractmethod
    def apply_affine(
        self, columns: Columns, shift: np.ndarray, matrix: np.ndarray, bias: np.ndarray, out: Array
    ) -> bool:
        """Write `(table − shift) @ matrix + bias` to `out`, computed in the dtype of `matrix`.

        A one-dimensional `matrix` is a diagonal. `out` is a row range of an array in C or F order.
        Returns whether the table may contain infinity or, for a two-dimensional matrix, NaN.
        """

    @abstractmethod
    def multiply_transposed(
        self, columns: Columns, shift: np.ndarray, factors: Array
    ) -> np.ndarray:
        """Return `(table − shift).T @ factors`, computed in float64.

        `factors` is on the device, in C or F order, with a row for each row of the table.
        """

    @abstractmethod
    def compute_normal_product(
        self,
        columns: Columns,
        shift: np.ndarray,
        weights: Array | None,
        matrix: np.ndarray,
        bias: np.ndarray,
    ) -> np.ndarray:
        """Return `(table − shift).T @ (weights * ((table − shift) @ matrix + bias))` as float64.

        Products are computed in at least the precision of `matrix`.
        """

    def take_columns(self, columns: Columns, indices: np.ndarray) -> Columns:
        """Return the columns at the ascending `indices`. A partly selected panel is copied."""
        starts = np.cumsum([0, *(panel.shape[1] for panel in columns.panels)])
        bounds = np.searchsorted(indices, starts)
        return Columns(
            tuple(
                self._take_panel_columns(
                    columns.panels[i], indices[bounds[i] : bounds[i + 1]] - starts[i]
                )
                for i in np.flatnonzero(np.diff(bounds))
            )
        )

    def _take_panel_columns(self, panel: Array, indices: np.ndarray) -> Array:
        return panel if len(indices) == panel.shape[1] else panel[:, indices]
