"""Gaussian mixtures, for a fixed number of iterations or to convergence, and cluster scores."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.data import JobInput
from benchmarks.implementations import import_object, make_fit, with_float64_input
from benchmarks.job import Implementation, Job
from benchmarks.jobs.kmeans import get_first_rows

DMLSTATS, SKLEARN = (f"{library}.mixture.GaussianMixture" for library in ("dmlstats", "sklearn"))
COMPONENT_COUNT, ITERATIONS = 8, 5
SHAPES = ("1Mx16", "2000x16")


def make_iterations(path: str, covariance_type: str) -> Implementation:
    def run_job(data: JobInput) -> Any:
        k, p = (means := get_first_rows(data.X, COMPONENT_COUNT)).shape
        precisions = {"full": [np.eye(p)] * k, "tied": np.eye(p), "diag": np.ones((k, p))}
        model = import_object(path)(
            k, covariance_type=covariance_type, tol=0, max_iter=ITERATIONS, means_init=means,
            weights_init=np.full(k, 1 / k, means.dtype),
            precisions_init=np.array(precisions[covariance_type], means.dtype),
        )  # fmt: skip
        with warnings.catch_warnings(action="ignore"):  # It does not converge.
            return model.fit(data.X)

    return run_job


def make_iterations_job(covariance_type: str) -> Job:
    def count_operations(shape: Any) -> float:
        counts = {"full": shape.p * COMPONENT_COUNT, "tied": shape.p, "diag": 2 * COMPONENT_COUNT}
        return 2 * shape.n * shape.p * counts[covariance_type] * ITERATIONS

    peer = make_iterations(SKLEARN, covariance_type)
    return Job(
        make_iterations(DMLSTATS, covariance_type),
        {"scikit-learn": peer},
        count_operations,
        exact=with_float64_input(peer),
        extract_values=lambda model: np.array(model.lower_bound_),
        values_per_row=lambda p: p * ITERATIONS,
        speedup=5,
        tolerance=1e-4,
        shapes=SHAPES,
    )


def assign_clusters(data: JobInput) -> JobInput:
    return JobInput(data.X, np.digitize(data.y, np.linspace(-3, 3, COMPONENT_COUNT - 1)))


def make_score_job(name: str, shapes: tuple[str, ...], **fields: Any) -> Job:
    def make_call(library: str) -> Implementation:
        return lambda data: import_object(f"{library}.metrics.{name}")(data.X, data.y)

    fields = {"operations": lambda shape: 0, "prepare": assign_clusters} | fields
    peer = make_call("sklearn")
    return Job(
        make_call("dmlstats"), {"scikit-learn": peer}, exact=with_float64_input(peer),
        shapes=shapes, **fields,
    )  # fmt: skip


def add_clusters(data: JobInput) -> JobInput:
    """Move each row to one of `COMPONENT_COUNT` clusters, which overlap slightly."""
    rng, X = np.random.default_rng(0), data.X
    centers = rng.normal(size=(COMPONENT_COUNT, X.shape[1])) * np.asarray(X[:1000]).std(axis=0)
    offsets = 1.5 * centers[rng.integers(COMPONENT_COUNT, size=len(X))]
    return JobInput(X + offsets.astype(np.asarray(X[:1]).dtype), data.y)


_OPTIONS = {"n_components": COMPONENT_COUNT, "random_state": 0}
JOBS = {f"mixture-{name}": make_iterations_job(name) for name in ("full", "tied", "diag")}
JOBS["mixture-fit"] = replace(
    JOBS["mixture-full"],
    candidate=make_fit(DMLSTATS, **_OPTIONS),
    peers={"scikit-learn": make_fit(SKLEARN, **_OPTIONS)},
    exact=with_float64_input(make_fit(SKLEARN, **_OPTIONS)),
    prepare=add_clusters,
    operations=lambda shape: 2 * shape.n * shape.p**2 * COMPONENT_COUNT,
    values_per_row=lambda p: p,
    tolerance=0.02,  # The libraries start from different centers.
)
JOBS["mixture-predict-proba"] = JOBS["mixture-full"].for_method(
    "predict_proba",
    exact=lambda data: make_iterations(SKLEARN, "full")(data.head()).predict_proba(data.X),
    operations=lambda shape: shape.n * shape.p**2 * COMPONENT_COUNT,
    values_per_row=lambda p: p + COMPONENT_COUNT,
    tolerance=1e-3,
)
JOBS["silhouette"] = make_score_job(
    "silhouette_score", ("20kx16",), operations=lambda shape: 2 * shape.n**2 * shape.p
)
JOBS["calinski-harabasz"] = make_score_job("calinski_harabasz_score", SHAPES)
JOBS["davies-bouldin"] = make_score_job("davies_bouldin_score", SHAPES)
