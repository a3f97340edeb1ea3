"""Silhouette coefficients, from the distances of a block's rows to every cluster's rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._summaries.rows.row_samples import download_rows
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread, run_in_order
from dmlstats.devices.kernel_api.kmeans import Centers

# A chunk of queries meets this many of a cluster's rows at a time. A library's function gets more,
# since it checks its arguments in each call.
_KERNEL_POINTS, _LIBRARY_POINTS = 128, 2048
_LIBRARY_QUERIES = 512


@dataclass(frozen=True)
class ClusteredRows:
    """The rows with positive weight, sorted by cluster: cluster k is `bounds[k]:bounds[k + 1]`.

    With the metric "precomputed", `points` has each row's column in the matrix of distances.
    """

    points: Any
    weights: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    metric: str | Callable[..., float]
    params: Mapping[str, Any]

    def check_metric(self) -> None:
        """Raise for an invalid metric or argument, which a lazy result would report only later."""
        if not self._has_kernel and self.metric != "precomputed":
            self._measure_with_library(self.points[:1], self.points[-1:])

    def write_silhouettes(self, block: Block, out: Array) -> None:
        """Write the coefficient of each row of the block, whose first key is its cluster."""
        if self._has_kernel:
            step = 2 * block.device.distance_chunk_size // _KERNEL_POINTS
            out[:, 0] = self._compute_block(block, step)
        else:
            with limit_blas_to_one_thread():
                values = self._compute_block(move_to_host(block), _LIBRARY_QUERIES)
            out[:, 0] = device_of(out).to_device(values)

    @property
    def _has_kernel(self) -> bool:
        return self.metric in ("euclidean", "l2") and not (self.params or sp.issparse(self.points))

    def _compute_block(self, block: Block, step: int) -> Array:
        device, key = block.device, block.keys[0]
        codes = device.to_device(get_label_indices(self.labels, key.values))[key.codes]
        # One occurrence of a row is left out of its own cluster.
        counts = np.ones_like(codes) if block.weights is None else np.minimum(block.weights, 1)

        def compute_chunk(start: int) -> Array:
            rows, queries = slice(start, start + step), block.X.slice_rows(start, start + step)
            return self._compute_chunk(queries, codes[rows], counts[rows])

        # The engine sizes blocks for linear work, so a table in memory may be a single one.
        is_threaded = device.type == "cpu" and block.partition is None
        jobs = (partial(compute_chunk, start) for start in range(0, len(codes), step))
        return np.concatenate(list(run_in_order(jobs, get_thread_budget() if is_threaded else 1)))

    @ignore_fp_errors
    def _compute_chunk(self, queries: Columns, codes: Array, counts: Array) -> Array:
        namespace = get_namespace(codes)
        intra_distances, nearest = (
            namespace.full(len(codes), np.nan),
            namespace.full(len(codes), np.inf),
        )
        for k, (weight, totals) in enumerate(self._sum_distances(queries, device_of(codes))):
            is_member = codes == k
            nearest = np.where(is_member, nearest, np.minimum(nearest, totals / weight))
            intra_distances = np.where(is_member, totals / (weight - counts), intra_distances)
        if not np.isfinite(nearest).all():
            raise ValueError(
                f"metric={self.metric!r} gives NaN or infinity for some pairs of rows."
            )
        coefficients = (nearest - intra_distances) / np.maximum(intra_distances, nearest)
        return np.where(np.isfinite(coefficients), coefficients, 0.0)  # 0 / 0 for a lone row.

    def _sum_distances(self, queries: Columns, device: Device) -> Iterator[tuple[float, Array]]:
        """Yield each cluster's weight, and its rows' weighted sum of distances to each query."""
        if self._has_kernel:
            step, measure = _KERNEL_POINTS, partial(_measure_with_kernel, device, queries)
        else:
            values = download_rows(queries, slice(None), cpu_device(), np.float64)
            step, measure = _LIBRARY_POINTS, partial(self._measure_with_library, values)
        for first, stop in pairwise(self.bounds):
            totals = 0.0
            for start in range(first, stop, step):
                rows = slice(start, min(start + step, stop))
                distances, weights = measure(self.points[rows]), self.weights[rows]
                if (weights != 1).any():
                    distances *= device.to_device(weights)
                totals = distances.sum(axis=1) + totals
            yield float(self.weights[first:stop].sum()), totals

    def _measure_with_library(self, queries: Any, points: Any) -> np.ndarray:
        from sklearn.metrics import pairwise  # Slow to import.

        if self.metric == "precomputed":
            return queries[:, points].toarray() if sp.issparse(queries) else queries[:, points]
        dtype = bool if self.metric in pairwise.PAIRWISE_BOOLEAN_FUNCTIONS else np.float64
        tables = (table.astype(dtype, copy=False) for table in (queries, points))
        return pairwise.pairwise_distances(*tables, self.metric, **self.params)


def _measure_with_kernel(device: Device, queries: Columns, points: np.ndarray) -> Array:
    """Return Euclidean distances from float64 differences, which no offset makes inaccurate."""
    centers = Centers(points.astype(np.float64), np.zeros(points.shape[1]), np.dtype(np.float64))
    squares = device.compute_center_distances(queries, centers)
    return np.sqrt(squares, out=squares)
