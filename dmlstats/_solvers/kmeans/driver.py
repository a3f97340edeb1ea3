"""A whole k-means fit: several starts in shared passes, of which the best is returned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._solvers.kmeans.initialization import (
    init_random,
    init_scalable_kmeans_plusplus,
    init_with_function,
)
from dmlstats._solvers.kmeans.lloyd import Clustering, LloydIterate, run_lloyd
from dmlstats.devices import Device

# Starts whose inertias are this close have the same clusters, so rounding must not choose one.
_INERTIA_RTOL = 1e-7


@dataclass(frozen=True)
class KMeansProblem:
    """The parameters of `KMeans`, validated. Calling it runs the fit.

    `storage_device` is a GPU only if the fit runs in the process that holds the rows there.
    """

    n_clusters: int
    init: str | np.ndarray | Callable[..., Any]
    n_init: int
    max_iter: int
    tol: float
    seed: int
    storage_device: Device

    def __call__(self, rows: LazyRows, with_labels: bool = False) -> Algorithm[Clustering]:
        rows = rows.cache()
        best = yield from self._run_starts(rows, with_labels)
        if not (origin := find_origin(best.centers, rows)).any():
            return best
        shifted = (
            replace(self, init=self.init - origin) if isinstance(self.init, np.ndarray) else self
        )
        rows = rows.map(partial(subtract_origin, origin))
        best = yield from shifted._run_starts(rows, with_labels)
        centers = origin + best.centers
        return replace(best, centers=centers, remainders=origin - centers + best.centers)

    def _run_starts(self, rows: LazyRows, with_labels: bool) -> Algorithm[Clustering]:
        results = yield from run_in_shared_passes(
            self._run_start(rows, index, with_labels) for index in range(self.n_init)
        )
        max_inertia = min(result.inertia for result in results) * (1 + _INERTIA_RTOL)
        return next(result for result in results if result.inertia <= max_inertia)

    def _run_start(self, rows: LazyRows, index: int, with_labels: bool) -> Algorithm[Clustering]:
        checkpoint = Checkpoint(self, rows.transforms, index)
        (start,) = checkpoint.load() or [LloydIterate((yield from self._initialize(rows, index)))]
        return (yield from run_lloyd(rows, start, self.max_iter, self.tol, with_labels, checkpoint))

    def _initialize(self, rows: LazyRows, index: int) -> Algorithm[np.ndarray]:
        if isinstance(self.init, np.ndarray):
            return self.init
        arguments = rows.with_partition_indices(), self.n_clusters, (self.seed, index)
        if callable(self.init):
            return (yield from init_with_function(*arguments, self.init))
        if self.init == "random":
            return (yield from init_random(*arguments))
        return (yield from init_scalable_kmeans_plusplus(*arguments, self.storage_device))


def find_origin(centers: np.ndarray, rows: LazyRows) -> np.ndarray:
    """Return what to subtract from the rows, so that float64 centers resolve large integers."""
    if rows.dtype == np.float32:
        return np.zeros(rows.n_features)
    return find_integer_origin(centers.min(axis=0), centers.max(axis=0))
