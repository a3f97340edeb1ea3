"""The kernel interface for column sums, higher moments, minima and maxima."""

from abc import ABC, abstractmethod

import numpy as np

from dmlstats.devices.columns import Array, Columns


class MomentKernels(ABC):
    """A base of `Device`. All sums are float64, and rows of weight 0 are skipped."""

    @abstractmethod
    def sample_rows(self, columns: Columns, max_rows: int) -> np.ndarray:
        """Return up to `max_rows` evenly spaced rows, transposed, as float64."""

    @abstractmethod
    def estimate_shift(self, columns: Columns) -> Array:
        """Return a finite value near each column's mean, from a few rows, as a valid shift."""

    @abstractmethod
    def compute_shifted_sums(
        self, columns: Columns, shift: np.ndarray, weights: Array | None
    ) -> np.ndarray:
        """Return four sums for each column, with d = value − shift.

        They are Σw, Σwd and Σwd² over the values that are not NaN, and then Σw over the NaNs.
        """

    @abstractmethod
    def compute_pairwise_sums(
        self, columns: Columns, shift: np.ndarray, weights: Array | None, pair_mask: np.ndarray
    ) -> np.ndarray:
        """Return four sums for each column pair in `pair_mask`, over the rows where neither is NaN.

        With dᵢⱼ = column i − shift[i, j] they are Σw, Σwdᵢⱼ, Σwdᵢⱼ² and Σwdᵢⱼdⱼᵢ.
        """

    @abstractmethod
    def compute_power_sums(
        self,
        columns: Columns,
        shift: np.ndarray,
        weights: Array | None,
        groups: Array | None,
        bounds: bool = True,
    ) -> np.ndarray:
        """Return eight numbers for each group and column, with d = value − shift[group, column].

        They are Σwdᵏ for k from 0 to 4, Σw over the NaNs, the minimum and the maximum. The last two
        are ∞ and −∞ if there is no value, and may be so without `bounds`. `groups` holds each row's
        group as int64, with -1 to skip the row, or is None if all rows are in group 0.
        """

    @abstractmethod
    def compute_min_max(self, columns: Columns, weights: Array | None) -> np.ndarray:
        """Return the last two of each column's `compute_power_sums`."""
