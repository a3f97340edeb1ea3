"""Lloyd's algorithm, which takes one pass for each iteration."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._solvers.kmeans.active_set import ActiveSet
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.centroid_sums import ClusterSums, assign_rows, compute_min_distances
from dmlstats._summaries.rows.row_samples import TopRows, make_block, to_dense_points
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.kmeans import Centers

_EPSILON = np.finfo(np.float64).eps


@dataclass(frozen=True)
class Clustering:
    """Centers, with their inertia, the number of nonempty clusters and optionally the labels.

    `remainders` are the exact centers minus `centers`, where float64 is too coarse for those.
    """

    centers: np.ndarray
    inertia: float
    nonempty_count: int
    n_iter: int
    labels: tuple[Array, ...]
    remainders: np.ndarray | float = 0.0


class LloydIterate(NamedTuple):
    """Everything that the next iteration needs. `previous` has the last pass's sums."""

    points: np.ndarray
    previous: ClusterSums | None = None
    variance: float = 0.0
    n_iter: int = 0


def prepare_centers(points: np.ndarray, rows: LazyRows) -> Centers:
    return Centers.from_points(points, np.float64 if rows.sparse else rows.dtype)


def check_row_count(n_rows: int | None, n_clusters: int) -> None:
    if n_rows is not None and n_rows < n_clusters:
        raise ValueError(
            f"There are more clusters than rows: n_samples={n_rows} should be >= "
            f"n_clusters={n_clusters}."
        )


def run_lloyd(
    rows: LazyRows,
    start: LloydIterate,
    max_iter: int,
    tol: float,
    with_labels: bool = False,
    checkpoint: Checkpoint | None = None,
) -> Algorithm[Clustering]:
    """Move each center to the mean of its rows, until no label changes or the moves are small.

    `tol` bounds the sum of the squared moves, relative to the columns' mean variance.
    """
    (points, previous, variance, n_iter), is_last = start, False
    active_set = ActiveSet(rows, with_labels)
    while True:
        centers = prepare_centers(points, rows)
        sums = yield from active_set.sum_clusters(centers, previous.inertia if previous else None)
        check_row_count(sums.n_rows, len(points))
        nonempty_count = np.count_nonzero(sums.weight)
        if is_last:
            break
        n_iter += 1
        # Twice, since a start that is far from all the rows gives the variance few digits.
        if n_iter <= 2 and tol:
            variance = _compute_mean_variance(centers, sums)
        if nonempty_count < len(points):
            means = yield from _relocate_empty_clusters(rows, centers, sums)
        else:
            means = sums.residual / sums.weight[:, None]
            means += centers.points
        moves = means - points
        squared_move = float(np.square(moves, out=moves).sum())
        if previous and _have_same_labels(previous, sums, centers, squared_move):
            break
        is_last = n_iter == max_iter or squared_move <= tol * variance
        points, previous = means, sums
        if checkpoint and checkpoint.is_due and not is_last:
            checkpoint.save(LloydIterate(points, previous, variance, n_iter))
    labels = yield from active_set.get_labels()
    return Clustering(centers.points, sums.inertia, int(nonempty_count), n_iter, labels)


def _compute_mean_offsets(sums: ClusterSums) -> np.ndarray:
    """Return each cluster's mean minus its center, or zero if the cluster is empty."""
    return sums.residual / np.where(sums.weight, sums.weight, np.inf)[:, None]


def _compute_mean_variance(centers: Centers, sums: ClusterSums) -> float:
    """Return the columns' mean variance: that within the clusters, plus that between them."""
    fractions, offsets = sums.weight / sums.weight.sum(), _compute_mean_offsets(sums)
    within = sums.inertia / sums.weight.sum() - np.einsum("k,kj,kj", fractions, offsets, offsets)
    offsets += centers.points - centers.shift
    offsets -= np.einsum("k,kj", fractions, offsets)
    return (max(within, 0) + np.einsum("k,kj,kj", fractions, offsets, offsets)) / offsets.shape[1]


def _have_same_labels(
    previous: ClusterSums, sums: ClusterSums, centers: Centers, squared_move: float
) -> bool:
    """Infer that two passes gave the same labels, from equal weights and a rounding-sized move."""
    if (previous.weight != sums.weight).any():
        return False
    sum_error = (2 * np.finfo(centers.dtype).eps) ** 2 * previous.inertia / sums.weight.sum()
    return bool(squared_move <= sum_error + (2 * _EPSILON) ** 2 * centers.squared_norms.sum())


def _relocate_empty_clusters(
    rows: LazyRows, centers: Centers, sums: ClusterSums
) -> Algorithm[np.ndarray]:
    """Return the means after each empty cluster has taken one of the farthest rows."""
    weight, residual, points = sums.weight.copy(), sums.residual.copy(), centers.points.copy()
    empty_clusters = np.flatnonzero(weight == 0)
    if sums.inertia > 0:
        summarize = partial(_find_farthest_rows, centers, len(empty_clusters))
        farthest = yield from rows.with_partition_indices().reduce(summarize)
        donors = np.empty(len(farthest.keys), np.int32)
        assign_rows(make_block(farthest.values), centers, donors)
        for cluster, donor, row, row_weight in zip(
            empty_clusters, donors, to_dense_points(farthest.values), farthest.weights, strict=False
        ):
            residual[donor] -= row_weight * (row - centers.points[donor])
            weight[donor] -= row_weight
            points[cluster], residual[cluster], weight[cluster] = row, 0, row_weight
    # The remaining weight of a cluster that lost all of its rows is rounding error.
    weight[weight <= 4 * _EPSILON * sums.weight] = 0
    points += _compute_mean_offsets(replace(sums, weight=weight, residual=residual))
    points[weight == 0] = points[weight.argmax()]
    return points


def _find_farthest_rows(centers: Centers, row_count: int, block: Block) -> TopRows:
    distances = compute_min_distances(block, centers)
    if block.weights is not None:
        distances *= block.weights > 0
    return TopRows.from_block(block, distances, row_count)
