"""K-means: a fixed number of iterations from given centers, complete fits, and the fitted model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from benchmarks.data import JobInput, Shape
from benchmarks.implementations import (
    import_object,
    make_fit,
    make_intelex_peer,
    with_float64_input,
)
from benchmarks.job import Implementation, Job
from benchmarks.jobs.sparse import derive_method_job, make_sparse_job

DMLSTATS, SKLEARN, INTELEX, DASK_ML = (
    f"{library}.cluster.KMeans" for library in ("dmlstats", "sklearn", "sklearnex", "dask_ml")
)
ITERATIONS, N_CLUSTERS = 20, 16
SHAPES = ("4Mx64", "4Mx3", "4Mx16", "2Mx37", "500kx256", "2000x20")
SLOW_SHAPES = ("1Mx64", "2000x20")


def get_first_rows(X: Any, cluster_count: int) -> NDArray:
    rows = X.head(cluster_count) if hasattr(X, "head") else X[:cluster_count]
    return rows.toarray() if sp.issparse(rows) else np.array(rows)


def make_iterations(
    path: str, cluster_count: int, iterations: int, **parameters: Any
) -> Implementation:
    def run_job(data: JobInput) -> Any:
        start = {"init": get_first_rows(data.X, cluster_count), "max_iter": iterations, "tol": 0}
        return import_object(path)(cluster_count, **start, **parameters).fit(data.X)

    return run_job


def with_stored_rows(fit_model: Implementation) -> Implementation:
    """Store the training rows on the model, so that `compute_inertia` can recompute it."""

    def run_job(data: JobInput) -> Any:
        model = fit_model(data)
        model.training_rows = data.X
        return model

    return run_job


def make_faiss_fit(cluster_count: int, iterations: int | None = None) -> Implementation:
    """Train on all the rows: from the first ones for some iterations, or else by its defaults."""

    def run_job(data: JobInput) -> Any:
        n_rows, feature_count = data.X.shape
        options = {"max_points_per_centroid": n_rows, "min_points_per_centroid": 1}
        model = import_object("faiss.Kmeans")(
            feature_count, cluster_count, niter=iterations or 25, **options
        )
        start = get_first_rows(data.X, cluster_count).astype(np.float32) if iterations else None
        model.train(data.X, init_centroids=start)
        return model

    return run_job


def compute_inertia(model: Any) -> NDArray:
    """Return the inertia. Centers are not compared, since rounding reassigns a few rows."""
    if hasattr(model, "fitted_on"):
        # dask-ml's `inertia_` may add up distances, not their squares. This is not timed.
        nearest = model.transform(model.training_rows).min(axis=1).astype(np.float64)
        return np.array([(nearest**2).sum().compute()])
    return np.array([model.obj[-1] if hasattr(model, "obj") else model.inertia_], np.float64)


def make_operation_counter(cluster_count: int, passes: int) -> Callable[[Shape], float]:
    return lambda shape: 2 * shape.n * shape.p * cluster_count * passes


def make_cost_fields(cluster_count: int, passes: int) -> dict[str, Any]:
    return {
        "operations": make_operation_counter(cluster_count, passes),
        "values_per_row": lambda p: p * passes,
    }


def make_iterations_job(
    cluster_count: int, shapes: tuple[str, ...], iterations: int = ITERATIONS
) -> Job:
    peer = make_iterations(SKLEARN, cluster_count, iterations, n_init=1)
    return Job(
        candidate=make_iterations(DMLSTATS, cluster_count, iterations),
        peers={
            "scikit-learn": peer,
            **make_intelex_peer(make_iterations(INTELEX, cluster_count, iterations, n_init=1)),
            "FAISS": make_faiss_fit(cluster_count, iterations),
        },
        dask_peers={
            "dask-ml": with_stored_rows(make_iterations(DASK_ML, cluster_count, iterations))
        },
        exact=with_float64_input(peer),
        extract_values=compute_inertia,
        tolerance=1e-4,
        shapes=shapes,
        **make_cost_fields(cluster_count, iterations + 1),
    )


def to_blobs(data: JobInput) -> JobInput:
    """Move the rows into groups so far apart that every good start ends in the same clusters."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 300, (N_CLUSTERS, data.X.shape[1])).astype(data.X.dtype)
    return JobInput(data.X + centers[rng.integers(N_CLUSTERS, size=len(data.X))], data.y)


def make_full_fit_job(tolerance: float, **fields: Any) -> Job:
    def make_default_fit(path: str) -> Implementation:
        return make_fit(path, n_clusters=N_CLUSTERS, random_state=0)

    return Job(
        candidate=make_default_fit(DMLSTATS),
        peers={
            "scikit-learn": make_default_fit(SKLEARN),
            **make_intelex_peer(make_default_fit(INTELEX)),
            "FAISS": make_faiss_fit(N_CLUSTERS),
        },
        dask_peers={"dask-ml": with_stored_rows(make_default_fit(DASK_ML))},
        exact=with_float64_input(make_default_fit(SKLEARN)),
        extract_values=compute_inertia,
        tolerance=tolerance,
        speedup=1,
        **make_cost_fields(N_CLUSTERS, 2),
        **fields,
    )


def make_method_job(method: str, **changes: Any) -> Job:
    job = make_iterations_job(N_CLUSTERS, ("4Mx64", "2000x20"), iterations=1)
    peers = {name: peer for name, peer in job.peers.items() if name != "FAISS"}
    return derive_method_job(job, method, peers=peers, **make_cost_fields(N_CLUSTERS, 1), **changes)


SPARSE_ITERATIONS = 5
SKLEARN_ON_SPARSE = make_iterations(SKLEARN, N_CLUSTERS, SPARSE_ITERATIONS, n_init=1)

JOBS: dict[str, Job] = {
    "kmeans-iterations": make_iterations_job(N_CLUSTERS, SHAPES),
    "kmeans-iterations-2": make_iterations_job(2, SLOW_SHAPES, iterations=10),
    "kmeans-iterations-12": make_iterations_job(12, ("3Mx72",)),
    "kmeans-iterations-256": make_iterations_job(256, ("250kx64", "2000x20"), iterations=10),
    # Without clear clusters, each initialization ends in a different local optimum.
    "kmeans-fit": make_full_fit_job(2e-2, shapes=("250kx64", "2000x20")),
    "kmeans-fit-blobs": make_full_fit_job(1e-4, shapes=SLOW_SHAPES, prepare=to_blobs),
    # A row on the border of two clusters may get either label, so the cluster sizes are compared.
    "kmeans-predict": make_method_job(
        "predict", extract_values=lambda labels: np.bincount(np.asarray(labels)), tolerance=1e-4
    ),
    "kmeans-transform": make_method_job("transform"),
    "sparse-kmeans-iterations": make_sparse_job(
        candidate=make_iterations(DMLSTATS, N_CLUSTERS, SPARSE_ITERATIONS),
        peers={"scikit-learn": SKLEARN_ON_SPARSE},
        exact=with_float64_input(SKLEARN_ON_SPARSE),
        extract_values=compute_inertia,
        tolerance=1e-4,
        **make_cost_fields(N_CLUSTERS, SPARSE_ITERATIONS + 1),
    ),
}
