"""The kernel interface for metrics."""

from abc import ABC, abstractmethod

from dmlstats.devices.columns import Array, Columns


class MetricKernels(ABC):
    """A base of `Device`. All sums are taken in float64."""

    @abstractmethod
    def sum_errors(
        self,
        predictions: Columns,
        targets: Columns,
        weights: Array | None,
        squared: bool,
        shift: Array | None = None,
    ) -> Array:
        """Return a row with each target's weighted sum of squared or absolute errors.

        With a `shift` and d = target − shift, rows of Σw, Σwd and Σwd² follow. NaN or infinity in
        a column makes its sum of errors NaN or infinite.
        """

    @abstractmethod
    def count_matches(self, first: Array, second: Array, weights: Array | None) -> Array:
        """Return the weight of the rows in which two integer or boolean columns are equal."""

    @abstractmethod
    def sum_log_probabilities(
        self, probabilities: Columns, classes: Array, weights: Array | None, epsilon: float
    ) -> Array:
        """Return Σw log p, and two flags that are positive if set.

        p is `probabilities[row, classes[row]]`, clipped to [`epsilon`, 1 − `epsilon`]. A single
        column is that of class 1, and its complement that of class 0. The flags say whether any
        row's sum is further from 1 than √`epsilon`, and whether any value is not in [0, 1]. A GPU
        also sets the latter for a class that has no column.
        """
