"""The kernel interface for groups of rows and for classes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlstats.devices.columns import Array, Columns


class EncodedLabels(NamedTuple):
    """Row r has the label `values[codes[r]]`, or none where the code is -1.

    `codes` are int32 or int64, on the device. `values` are distinct, and on the host. So is
    `counts`, the number of rows of each value, which is None unless it came at no extra cost.
    """

    codes: Array
    values: np.ndarray
    counts: np.ndarray | None


class LabelCounts(NamedTuple):
    """The labels of each column, and the row count of each combination: one axis per column."""

    values: list[np.ndarray]
    counts: np.ndarray


class GroupKernels(ABC):
    """A base of `Device`. `codes` hold each row's group, from 0, or -1 to skip the row."""

    @abstractmethod
    def compute_grouped_sums(
        self,
        columns: Columns,
        codes: Array,
        group_count: int,
        weights: Array | None,
        origin: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return five float64 arrays of shape (groups, columns), with d = value − origin.

        They are the origin, then Σw, Σwd and Σwd² over the values that are not NaN, then Σw over
        the NaNs. The default origin is one of the group's own values, or 0 if that is not finite
        or the column is sparse.
        """

    @abstractmethod
    def compute_grouped_totals(
        self,
        columns: Columns,
        codes: Array,
        group_count: int,
        weights: Array | None,
        nonnegative: bool = False,
    ) -> np.ndarray:
        """Return each group's weight, and then its weighted sum of each column, in float64.

        With `nonnegative`, a negative value makes at least one of the sums NaN.
        """

    @abstractmethod
    def encode_labels(self, column: Array) -> EncodedLabels:
        """Return the codes of a column, in which NaN is a missing label."""

    def count_combinations(self, columns: Sequence[Array]) -> LabelCounts | None:
        """Count the labels of one or two columns without encoding them, or else return None.

        A GPU does so for integer values in a small range, if no label is missing.
        """
        return None

    @abstractmethod
    def sum_group_weights(
        self, codes: Array, group_count: int, weights: Array | None
    ) -> np.ndarray:
        """Return the total weight of each group, in float64."""

    @abstractmethod
    def write_scaled_distances(
        self,
        columns: Columns,
        centers: np.ndarray,
        scales: np.ndarray,
        out: Array,
        bias: np.ndarray | None = None,
    ) -> bool:
        """Write Σⱼ `scales[k, j]` (`table[r, j]` − `centers[k, j]`)² + `bias[k]` to `out[r, k]`.

        All scales have one sign, and `out` is an F-contiguous float64 array. Returns whether
        the table may contain NaN or infinity.
        """
