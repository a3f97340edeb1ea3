"""The kernel interface for k-means: distances from rows to a few centers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.columns import Array, Columns


@dataclass(frozen=True)
class Centers:
    """Points in float64, which kernels read as `shifted`: minus `shift`, in the working `dtype`.

    A column is shifted only if its points are close together and far from zero. That subtraction is
    exact for rows near the points, so a tight cluster keeps its precision at any offset. If no such
    column's offset is much larger than the points' spread, none is shifted.
    """

    points: np.ndarray
    shift: np.ndarray
    dtype: np.dtype

    @classmethod
    def from_points(cls, points: np.ndarray, dtype: Any = np.float64) -> Centers:
        """Prepare points for rows whose values fit in `dtype`. That may round them."""
        from dmlstats.devices.cpu.kmeans.center_setup import (
            round_points,  # Numba is slow to import.
        )

        points, shift = np.array(points, np.float64, order="C"), np.zeros(points.shape[1])
        use_float32 = round_points(points, dtype == np.float32, shift)
        return cls(points, shift, np.dtype(np.float32 if use_float32 else np.float64))

    @property
    def shifted(self) -> np.ndarray:
        return (self.points - self.shift).astype(self.dtype, copy=False)

    @cached_property
    def transposed(self) -> np.ndarray:
        """The transposed points, padded to whole cache lines, for products with sparse rows."""
        center_count, column_count = self.points.shape
        out = allocate_aligned_zeros((column_count, center_count + -center_count % 8))
        out[:, :center_count] = self.points.T
        return out

    @cached_property
    def squared_norms(self) -> np.ndarray:
        return np.einsum("kj,kj->k", self.points, self.points)


class AssignmentSums(NamedTuple):
    """For each center, Σw and Σw (row − center) over its rows; and Σw distance² over all rows."""

    weight: np.ndarray
    residual: np.ndarray
    inertia: float


class KMeansKernels(ABC):
    """A base of `Device`. NaN or infinity in the table propagates to the distances and inertia."""

    # The number of distances that `write_center_distances` computes at a time. They fit in a cache.
    distance_chunk_size = 2**16

    @abstractmethod
    def assign_and_sum(
        self,
        columns: Columns,
        centers: Centers,
        weights: Array | None,
        labels: Array | None = None,
        distances: Array | None = None,
    ) -> AssignmentSums:
        """Assign each row to its nearest center, and compute the sums in the same read.

        A tie goes to the first center. The int32 `labels` receive each row's center, and the
        float64 `distances` its squared distance. Both are contiguous.
        """

    def find_nearest_centers(
        self,
        columns: Columns,
        centers: Centers,
        weights: Array | None,
        labels: Array | None = None,
        distances: Array | None = None,
    ) -> Array:
        """Do `assign_and_sum`, but return only the inertia, which lets a device skip the sums."""
        return self.assign_and_sum(columns, centers, weights, labels, distances).inertia

    @abstractmethod
    def compute_center_distances(self, columns: Columns, centers: Centers) -> Array:
        """Return the squared distance from each row to each center."""

    def write_center_distances(self, columns: Columns, centers: Centers, out: Array) -> Array:
        """Write each row's distance to each center, and return whether all squares are finite."""
        step, is_finite = max(64, self.distance_chunk_size // out.shape[1]), True
        for start in range(0, len(out), step):
            squares = self.compute_center_distances(
                columns.slice_rows(start, start + step), centers
            )
            is_finite = np.isfinite(squares.max()) & is_finite
            out[start : start + step] = np.sqrt(squares, out=squares)
        return is_finite
