"""Decompositions and linear models on tables too wide for a p×p summary.

A peer counts only if it is accurate, so each solver also runs with a tuned tolerance.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from benchmarks.data import JobInput
from benchmarks.implementations import (
    import_object,
    make_fit,
    make_supervised_fit,
    with_float64_input,
)
from benchmarks.job import Job
from benchmarks.jobs.core import N_COMPONENTS
from benchmarks.jobs.sparse import PER_ROW

KINDS: dict[str, dict[str, Any]] = {
    "wide": {"shapes": ("5000x50000",)},
    "wide-sparse": {"shapes": ("1Mx200000",), "sparse": PER_ROW},
}
LASSO_ALPHAS = {"wide": 0.25, "wide-sparse": 1e-4}
# Each takes seconds, since centering visits every row for each coefficient that changes.
MAX_SPARSE_LASSO_ITERATIONS = 3


def make_wide_job(kind: str, **fields: Any) -> Job:
    common: dict[str, Any] = {"operations": lambda shape: 4 * shape.n * shape.p, "tolerance": 1e-4}
    return Job(**(common | KINDS[kind] | fields))


def make_decomposition_job(kind: str, name: str, solver: str, power: str) -> Job:
    def make_peer(algorithm: str, **parameters: Any) -> Any:
        parameters |= {solver: algorithm, "n_components": N_COMPONENTS, "random_state": 0}
        return make_fit(f"sklearn.decomposition.{name}", **parameters)

    peers = {"arpack": make_peer("arpack"), "arpack, tuned": make_peer("arpack", tol=1e-2)}
    if kind == "wide" or name == "TruncatedSVD":
        peers["randomized"] = make_peer("randomized", **{power: 7})
    return make_wide_job(
        kind,
        candidate=make_fit(f"dmlstats.decomposition.{name}", n_components=N_COMPONENTS),
        peers=peers,
        exact=with_float64_input(make_peer("arpack")),
        extract_values=lambda model: np.abs(model.components_),
    )


def get_coefficients(model: Any) -> NDArray:
    return np.asarray(model.coef_)


def make_linear_job(
    kind: str, name: str, peers: dict[str, Any], exact: Any, **parameters: Any
) -> Job:
    peer_path = f"sklearn.linear_model.{name}"
    return make_wide_job(
        kind,
        candidate=make_supervised_fit(f"dmlstats.linear_model.{name}", **parameters),
        peers={
            peer: make_supervised_fit(peer_path, **parameters, **options)
            for peer, options in peers.items()
        },
        exact=with_float64_input(make_supervised_fit(peer_path, **parameters, **exact)),
        extract_values=get_coefficients,
    )


def make_ridge_job(kind: str) -> Job:
    # In float32 they may never reach the tolerance.
    stop = {"tol": 1e-6, "max_iter": 200}
    peers: dict[str, Any] = {s: {"solver": s, **stop} for s in ("sparse_cg", "lsqr")}
    if kind == "wide":
        peers["cholesky"] = {"solver": "cholesky"}
    return make_linear_job(kind, "Ridge", peers, {"solver": "lsqr", "tol": 1e-12})


def fit_reference_sparse_lasso(data: JobInput) -> Any:
    """Avoid the centering: a huge constant column is an intercept with a negligible penalty."""
    constant = scipy.sparse.csc_array(np.full((data.X.shape[0], 1), 1e6))
    X = scipy.sparse.hstack([constant, data.X.tocsc()], "csc", np.float64)
    options = {"fit_intercept": False, "tol": 1e-10, "max_iter": 200, "copy_X": False}
    model = import_object("sklearn.linear_model.Lasso")(LASSO_ALPHAS["wide-sparse"], **options)
    model.coef_ = model.fit(X, data.y.astype(np.float64)).coef_[1:]
    return model


def make_lasso_job(kind: str) -> Job:
    cap = {} if kind == "wide" else {"max_iter": MAX_SPARSE_LASSO_ITERATIONS}
    job = make_linear_job(kind, "Lasso", {"scikit-learn": cap}, {}, alpha=LASSO_ALPHAS[kind])
    if kind != "wide":
        return replace(job, exact=fit_reference_sparse_lasso)
    # On these correlated columns coordinate descent does not converge in minutes, but LARS does.
    lars = make_supervised_fit(
        "sklearn.linear_model.LassoLars", alpha=LASSO_ALPHAS[kind], max_iter=10_000
    )
    peers = {"scikit-learn": job.peers["scikit-learn"], "LARS": lars}
    return replace(job, peers=peers, exact=with_float64_input(lars), shapes=("1500x16000",))


JOBS: dict[str, Job] = {
    f"{kind}-{name}": job
    for kind in KINDS
    for name, job in {
        "pca": make_decomposition_job(kind, "PCA", "svd_solver", "iterated_power"),
        "svd": make_decomposition_job(kind, "TruncatedSVD", "algorithm", "n_iter"),
        "ridge": make_ridge_job(kind),
        "lasso": make_lasso_job(kind),
    }.items()
}
JOBS["wide-sparse-linear"] = make_linear_job(
    "wide-sparse", "LinearRegression", {"scikit-learn": {"tol": 1e-7}}, {"tol": 1e-12}
)
