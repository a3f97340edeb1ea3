"""The kernel interface for nearest-neighbor search."""

import math
from abc import ABC, abstractmethod
from typing import Any

from dmlstats.devices.columns import Array


class NeighborKernels(ABC):
    """A base of `Device`. Points, queries and results are C-contiguous.

    Points and queries may be on the host or on the device. Results are where the queries are.
    """

    @abstractmethod
    def find_neighbors(
        self, points: Array, queries: Array, k: int, structure: Any = None, limit: float = math.inf
    ) -> tuple[Array, Array]:
        """Return the squared distances and the row indices of each query's k nearest points.

        They are sorted by distance, and then by row. A distance is summed in float64 from the
        pair's differences, so it does not depend on the other points. `points` is float32 or
        float64, with at least `k` rows, and `queries` is float64. `structure` is from
        `prepare_search`. In place of a point whose squared distance is at least `limit`, a device
        may return `limit` and any row.
        """

    @abstractmethod
    def prepare_search(self, points: Array, threads: int = 1) -> Any:
        """Return an index that speeds up `find_neighbors` for `points` on this device, or None."""
