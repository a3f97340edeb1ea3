"""DBSCAN on one cloud of rows, whose center is a cluster and whose edge is border and noise."""

from functools import cache
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.data import JobInput, Shape, draw
from benchmarks.implementations import import_object, make_intelex_peer, with_float64_input
from benchmarks.job import Implementation, Job

MIN_SAMPLES, TYPICAL_NEIGHBORS = 10, 20


@cache
def choose_eps(shape: Shape) -> float:
    """Return the radius in which a typical row has 20 neighbors. The warm-up computes it."""
    X = draw(shape, "float32").X
    distances = [np.partition(cdist(row[None], X)[0], TYPICAL_NEIGHBORS) for row in X[:31]]
    return 1.001 * np.median([row[TYPICAL_NEIGHBORS] for row in distances])


def make_clustering(library: str) -> Implementation:
    def fit_model(data: JobInput) -> Any:
        eps = choose_eps(Shape(len(data.X), data.X.shape[1]))
        model = import_object(f"{library}.cluster.DBSCAN")(eps, min_samples=MIN_SAMPLES, n_jobs=-1)
        return model.fit(data.X)

    return fit_model


def count_row_kinds(model: Any) -> np.ndarray:
    """Return the numbers of core rows, noise rows and clusters."""
    labels = np.asarray(model.labels_)
    return np.array([len(model.core_sample_indices_), (labels < 0).sum(), labels.max() + 1])


def make_dbscan_job(speedup: float, *shapes: str, **other_peers: Implementation) -> Job:
    return Job(
        candidate=make_clustering("dmlstats"),
        peers={"scikit-learn": make_clustering("sklearn"), **other_peers},
        operations=lambda shape: 0,
        exact=with_float64_input(make_clustering("sklearn")),
        extract_values=count_row_kinds,
        speedup=speedup,
        shapes=shapes,
    )


JOBS = {
    # scikit-learn-intelex compares all pairs, which takes minutes for a million rows.
    "dbscan-few-columns": make_dbscan_job(10, "1Mx2", "1Mx3"),
    "dbscan": make_dbscan_job(
        2, "200kx32", "2000x20", **make_intelex_peer(make_clustering("sklearnex"))
    ),
}
