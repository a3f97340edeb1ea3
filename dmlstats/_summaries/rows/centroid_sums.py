"""The assignment of rows to their nearest centers, and each cluster's sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices.arrays import sum_arrays, to_scalar
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume
from dmlstats.devices.kernel_api.kmeans import AssignmentSums, Centers


def assign_rows(
    block: Block, centers: Centers, labels: Array | None = None, distances: Array | None = None
) -> Array:
    """Write each row's nearest center and its squared distance, and return the inertia."""
    inertia = block.device.find_nearest_centers(block.X, centers, block.weights, labels, distances)
    if assume(np.isfinite(inertia)):
        return inertia
    return assign_rows(block, promote_centers(block, centers), labels, distances)


def sum_clusters(block: Block, centers: Centers, labels: Array | None) -> AssignmentSums:
    """Do `assign_rows`, and return each cluster's sums too."""
    sums = block.device.assign_and_sum(block.X, centers, block.weights, labels)
    if assume(np.isfinite(sums.inertia)):
        return sums
    return sum_clusters(block, promote_centers(block, centers), labels)


def compute_min_distances(block: Block, centers: Centers) -> Array:
    """Return each row's squared distance to its nearest center."""
    distances = block.device.allocate(block.X.n_rows, np.float64)
    assign_rows(block, centers, distances=distances)
    return distances


def write_distances(centers: Centers, block: Block, out: Array) -> None:
    """Write the distance from each row to each center."""
    if not assume(block.device.write_center_distances(block.X, centers, out)):
        write_distances(promote_centers(block, centers), block, out)


def compute_all_distances(block: Block, centers: Centers) -> Array:
    """Return the squared distance from each row to each center. Only for a few rows."""
    distances = block.device.compute_center_distances(block.X, centers)
    if assume(np.isfinite(distances.max())):
        return distances
    return compute_all_distances(block, promote_centers(block, centers))


def promote_centers(block: Block, centers: Centers) -> Centers:
    """Return `centers` in float64 after an overflow. Raise if float32 was not its cause."""
    replace(block, y=None).check_finite()
    if centers.dtype == np.float64:
        raise ValueError(
            f"X has values too large to square in float64{describe_partition(block.partition)}. "
            "Rescale it."
        )
    return replace(centers, dtype=np.dtype(np.float64))


@dataclass(frozen=True)
class ClusterSums(Summary):
    """Σw and Σw (row − center) for each center, and Σw distance² over all rows.

    `cpu_row_count` is the number of rows whose distances a CPU computed. `labels`, if requested,
    are those of this process's blocks, in order. They stay on the blocks' device.
    """

    n_rows: int
    cpu_row_count: int
    weight: np.ndarray
    residual: np.ndarray
    inertia: float
    labels: tuple[Array, ...] = ()

    @classmethod
    def from_block(cls, centers: Centers, with_labels: bool, block: Block) -> Self:
        n_rows = block.X.n_rows
        labels = block.device.allocate(n_rows, np.int32) if with_labels else None
        sums = sum_clusters(block, centers, labels)
        cpu_row_count = n_rows if block.device.type == "cpu" else 0
        return cls(n_rows, cpu_row_count, *sums, (labels,) if with_labels else ())

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        n_rows, cpu_row_count, weight, residual, inertia = yield from reducer.allreduce_sum(
            sum(summary.n_rows for summary in summaries),
            sum(summary.cpu_row_count for summary in summaries),
            sum_arrays([summary.weight for summary in summaries]),
            sum_arrays([summary.residual for summary in summaries]),
            sum_arrays([summary.inertia for summary in summaries]),
        )
        inertia = to_scalar(inertia, float)
        labels = tuple(block_labels for summary in summaries for block_labels in summary.labels)
        return cls(int(n_rows), int(cpu_row_count), weight, residual, inertia, labels)
