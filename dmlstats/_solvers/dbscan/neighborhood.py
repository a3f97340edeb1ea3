"""Which rows are neighbors, how much they weigh, and which index finds them."""

__lazy_modules__ = ["dmlstats.devices.cpu.dbscan.tree_index"]

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dmlstats._solvers.dbscan.scan_index import DeviceIndex, MatrixIndex
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._solvers.neighbors.local_index import compute_directions
from dmlstats.devices import Device
from dmlstats.devices.cpu.dbscan.tree_index import TreeIndex

# These metrics increase with the Euclidean distance between the rows, after `embed_rows`.
_EUCLIDEAN_METRICS = "euclidean", "sqeuclidean", "cosine", "haversine"
# The relative rounding error of a squared distance between orthogonal unit vectors.
_DIRECTION_ERROR = 2.0**-48
# A GPU's time grows with the number of pairs, so on long, narrow tables the CPU's tree is faster.
_MAX_GPU_ROWS_IF_NARROW, _MAX_NARROW_COLUMNS = 2**16, 7
# Sums of weights have this many bits below `min_samples`, so they are exact in float64.
_WEIGHT_BITS = 50

# A `TreeIndex` or a `ScanIndex`. Its queries must be of the same class.
type Index = Any


@dataclass(frozen=True)
class Neighborhood:
    """The parameters of DBSCAN.

    If `power` is not None, embedded rows are neighbors when their Minkowski key, Σ |difference| **
    `power`, is at most `limit`. Boxes then bound the distances.
    """

    metric: DistanceMetric
    eps: float
    min_samples: int

    @property
    def power(self) -> float | None:
        is_euclidean = self.metric.name in _EUCLIDEAN_METRICS and not self.metric.params
        return 2.0 if is_euclidean else self.metric.power

    @property
    def limit(self) -> float:
        name, eps, power = self.metric.name, self.eps, self.power
        if name == "cosine":
            limit = 2 * eps * (1 + _DIRECTION_ERROR)
        elif name == "haversine":
            limit = (2 * math.sin(eps / 2)) ** 2 if eps < math.pi else math.inf
        elif name == "sqeuclidean" or power in (None, math.inf):
            limit = eps
        else:
            with np.errstate(over="ignore"):
                limit = eps * eps if power == 2 else float(np.power(eps, power))
        return min(limit, sys.float_info.max)  # The key of an empty box is infinite.

    def embed_rows(self, rows: np.ndarray, first_row: int) -> np.ndarray:
        """Return the points for consecutive rows, of which the first has the number `first_row`."""
        if self.metric.name == "cosine":
            points = compute_directions(rows)
            if self.eps < 1:  # A zero row is at distance 1 from all others, even from zero rows.
                points[:, -1] *= 2 * np.arange(first_row + 1, first_row + 1 + len(rows))
            return points
        if self.metric.name == "haversine" and self.power:
            latitude, longitude = rows.T.astype(np.float64)
            radius = np.cos(latitude)
            coordinates = radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)
            return np.column_stack(coordinates)
        return rows

    def round_weights(self, weights: np.ndarray) -> np.ndarray:
        """Round up to a grid on which sums are exact, and so do not depend on their order.

        Weights such as three of 1/3 then still reach their intended sum.
        """
        step = 2.0 ** (self.min_samples.bit_length() - _WEIGHT_BITS)
        return np.ceil(np.minimum(weights, self.min_samples, dtype=np.float64) / step) * step

    def choose_index(
        self, points: np.ndarray, device: Device, threads: int = 1
    ) -> Callable[[np.ndarray], Index]:
        """Return the constructor of the indexes for `points`, their subsets and their queries."""
        if (power := self.power) is None:
            return partial(MatrixIndex, metric=self.metric, eps=self.eps, threads=threads)
        suits_gpu = len(points) <= _MAX_GPU_ROWS_IF_NARROW or points.shape[1] > _MAX_NARROW_COLUMNS
        if device.type != "cpu" and power == 2 and suits_gpu:
            return partial(DeviceIndex, limit=self.limit, device=device)
        return partial(TreeIndex, power=power, limit=self.limit, threads=threads)

    def find_near_boxes(self, lows: np.ndarray, highs: np.ndarray, box: np.ndarray) -> np.ndarray:
        """Return the indices of the boxes, or points, that can hold a neighbor of a point of `box`.

        `box` has a row of minima and a row of maxima, as from `compute_box`.
        """
        is_possible = (lows[:, 0] <= highs[:, 0]) & (box[0, 0] <= box[1, 0])
        indices = np.flatnonzero(is_possible)
        if (power := self.power) is None:
            return indices
        keys: Any = 0.0
        for j, (low, high) in enumerate(box.T):
            gaps = np.maximum(lows[indices, j] - high, low - highs[indices, j]).clip(0)
            with np.errstate(over="ignore"):
                keys = np.maximum(keys, gaps) if power == math.inf else keys + gaps**power
            is_near = keys <= self.limit * (1 + 1e-9)
            indices, keys = indices[is_near], keys[is_near]
        return indices


def compute_box(points: np.ndarray) -> np.ndarray:
    """Return the columns' float64 minima and maxima. Without points, the minima are the larger."""
    bounds = [(column.min(initial=np.inf), column.max(initial=-np.inf)) for column in points.T]
    return np.array(bounds, np.float64).T
