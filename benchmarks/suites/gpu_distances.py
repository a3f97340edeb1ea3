"""The GPU benchmark's jobs for k-means and neighbors, with their formulas."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from statistics import median
from typing import Any

import numpy as np

from benchmarks.suites.gpu_estimator_jobs import LABEL_TOLERANCE, EstimatorJobs, apply_affine
from benchmarks.suites.gpu_functions import compute_accuracy, compute_r2
from benchmarks.suites.gpu_inputs import CLASS_COUNT, POINTS, POINTS_PER_QUERY
from benchmarks.suites.gpu_job import GpuJob
from benchmarks.suites.gpu_libraries import PASS_TIMER, Library
from dmlstats import neighbors
from dmlstats.cluster import KMeans

CLUSTER_COUNT, NEIGHBOR_COUNT = 16, 10
ITERATION_COUNT = 5
# A row that is equidistant within rounding may go to either center, and so moves both.
CENTER_TOLERANCE = 1e-3
_TILE_VALUES = 2**29


def split_into_tiles(X: Any, column_count: int) -> list[Any]:
    step = max(_TILE_VALUES // column_count, 1)
    return [X[start : start + step] for start in range(0, len(X), step)]


def compute_center_scores(xp: Library, X: Any, centers: np.ndarray) -> Any:
    """Return the squared distances to the centers, less the squared norms of the rows."""
    centers = centers.astype(float)
    return apply_affine(xp, X, -2 * centers.T, np.sum(centers**2, axis=1))


def assign_rows(xp: Library, X: Any, centers: np.ndarray) -> Any:
    tiles = split_into_tiles(X, len(centers))
    return xp.concatenate([compute_center_scores(xp, tile, centers).argmin(1) for tile in tiles])


def fit_lloyd(xp: Library, X: Any, cluster_count: int) -> np.ndarray:
    centers = xp.download(X[:cluster_count])
    for _ in range(ITERATION_COUNT):
        with PASS_TIMER.time_pass():
            labels = assign_rows(xp, X, centers)
            sums = xp.download(xp.sum_by_group(X, labels, cluster_count))
            centers = sums / xp.download(xp.bincount(labels, minlength=cluster_count))[:, None]
    xp.copy_to_host(xp.cast(assign_rows(xp, X, centers), "int32"))  # A fit also gives `labels_`.
    return centers


def compute_squared_distances(xp: Library, model: Any, X: Any) -> Any:
    scores = compute_center_scores(xp, X, model.cluster_centers_)
    scores += (X * X).sum(1)[:, None]
    return scores


def score_clusters(xp: Library, model: Any, X: Any) -> float:
    squares = compute_squared_distances(xp, model, X)
    return -float(squares[xp.create_range(len(X)), squares.argmin(1)].sum())


def create_kmeans_fit_jobs(cluster_count: int, **iteration_target: Any) -> Iterator[GpuJob]:
    def fit(X: Any) -> Any:
        centers = X[:cluster_count].get()
        return KMeans(cluster_count, init=centers, max_iter=ITERATION_COUNT, tol=0).fit(X)

    def count_operations(row_count: int, column_count: int) -> float:
        return 2 * row_count * column_count * cluster_count

    create_job = partial(
        CLUSTERS.create_fit_job,
        "cluster_centers_",
        partial(fit_lloyd, cluster_count=cluster_count),
        call=fit,
        tolerance=CENTER_TOLERANCE,
    )
    yield create_job(
        f" with {cluster_count} centers (one iteration)",
        pass_statistic=median,
        count_operations=count_operations,
        **iteration_target,
    )
    yield create_job(
        f" with {cluster_count} centers ({ITERATION_COUNT} iterations)",
        read_count=ITERATION_COUNT + 1,
        count_operations=lambda *shape: (ITERATION_COUNT + 1) * count_operations(*shape),
    )


def search_neighbors(xp: Library, queries: Any, points: Any) -> tuple[Any, Any]:
    """Return the squared distances less the queries' squared norms, and the indices."""
    norms = (points * points).sum(1)
    nearest = [
        xp.select_smallest(xp.apply_affine(-2 * tile, points.T, norms), NEIGHBOR_COUNT)
        for tile in split_into_tiles(queries, len(points))
    ]
    return tuple(xp.concatenate(parts) for parts in zip(*nearest, strict=True))


def compute_neighbor_distances(xp: Library, model: Any, queries: Any, points: Any, *_: Any) -> Any:
    return xp.sqrt(search_neighbors(xp, queries, points)[0] + (queries * queries).sum(1)[:, None])


def count_votes(xp: Library, model: Any, queries: Any, points: Any, labels: Any) -> Any:
    votes = labels[search_neighbors(xp, queries, points)[1]]
    return (votes[:, :, None] == xp.create_range(CLASS_COUNT)).sum(1)


def predict_by_vote(*arguments: Any) -> Any:
    return count_votes(*arguments).argmax(1)


def predict_by_mean(xp: Library, model: Any, queries: Any, points: Any, y: Any) -> Any:
    return y[search_neighbors(xp, queries, points)[1]].mean(1)


def create_neighbor_jobs(
    estimator_type: Any, *target: str, score: Any = None, **formulas: Any
) -> Iterator[GpuJob]:
    """`formulas` are by method name. `score` is the metric that compares `predict` with targets."""
    jobs = EstimatorJobs(
        estimator_type(n_neighbors=NEIGHBOR_COUNT), ("X", *target), training_rows=None
    )
    create_job = partial(
        jobs.create_method_job,
        roles=("queries", *jobs.roles),
        layout=POINTS,
        max_transfer_ratio=None,
        count_operations=lambda row_count, column_count: (
            2 * column_count * POINTS_PER_QUERY * row_count**2
        ),
    )
    # The fitted rows are a NumPy array.
    yield jobs.create_fit_job(
        "n_samples_fit_", lambda xp, X, *_: len(xp.copy_to_host(X)), layout=POINTS
    )
    yield create_job("kneighbors", compute_neighbor_distances, get_answer=itemgetter(0))
    for method, formula in formulas.items():
        yield create_job(method, formula)
    if score:
        yield create_job(
            "score",
            lambda xp, model, queries, y, *fitted: score(
                xp, y, formulas["predict"](xp, model, queries, *fitted)
            ),
            roles=("queries", f"query_{target[0]}", *jobs.roles),
        )


CLUSTERS = EstimatorJobs(KMeans(CLUSTER_COUNT, max_iter=3, random_state=0))

JOBS = [
    *create_kmeans_fit_jobs(CLUSTER_COUNT, max_transfer_ratio=2),
    *create_kmeans_fit_jobs(256),
    CLUSTERS.create_method_job(
        "predict",
        lambda xp, model, X: assign_rows(xp, X, model.cluster_centers_),
        tolerance=LABEL_TOLERANCE,
    ),
    CLUSTERS.create_method_job(
        "transform",
        lambda xp, *arguments: xp.sqrt(compute_squared_distances(xp, *arguments).clip(0, None)),
    ),
    CLUSTERS.create_method_job("score", score_clusters),
    *create_neighbor_jobs(neighbors.NearestNeighbors),
    *create_neighbor_jobs(
        neighbors.KNeighborsClassifier,
        "label",
        score=compute_accuracy,
        predict=predict_by_vote,
        predict_proba=lambda *arguments: count_votes(*arguments) / NEIGHBOR_COUNT,
    ),
    *create_neighbor_jobs(
        neighbors.KNeighborsRegressor, "y", score=compute_r2, predict=predict_by_mean
    ),
]
