"""The choice of neighbor search: a k-d tree for few columns, and brute force otherwise."""

import math

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only
from dmlstats.devices.cpu.neighbors.brute_force import search_brute_force
from dmlstats.devices.cpu.neighbors.heap import MAX_SEQUENTIAL_COLUMNS
from dmlstats.devices.cpu.neighbors.kd_tree import KdTree
from dmlstats.devices.kernel_api.neighbors import NeighborKernels

# On normal data, a tree is faster from about this many points, times a factor per column.
_TREE_POINTS, _TREE_FACTOR = 50, 2.4


class CpuNeighborKernels(NeighborKernels):
    def find_neighbors(
        self,
        points: np.ndarray,
        queries: np.ndarray,
        k: int,
        structure: KdTree | None = None,
        limit: float = math.inf,
    ) -> tuple[np.ndarray, np.ndarray]:
        heaps = np.full((len(queries), k), limit), np.zeros((len(queries), k), np.int64)
        if structure is None:
            search_brute_force(as_read_only(points), as_read_only(queries), *heaps)
        else:
            structure.search(as_read_only(queries), *heaps)
        return heaps

    def prepare_search(self, points: np.ndarray, threads: int = 1) -> KdTree | None:
        max_columns = min(
            math.log(max(len(points) / _TREE_POINTS, 1), _TREE_FACTOR), MAX_SEQUENTIAL_COLUMNS
        )
        return (
            KdTree.from_points(as_read_only(points), threads)
            if points.shape[1] <= max_columns
            else None
        )
