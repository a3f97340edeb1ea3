"""Logistic regression and the other generalized linear models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import JobInput
from benchmarks.implementations import (
    get_linear_coefficients,
    make_intelex_peer,
    make_supervised_fit,
    patch_dask_ml_lbfgs,
    with_float64_input,
)
from benchmarks.job import Implementation, Job
from benchmarks.jobs.sparse import PER_ROW
from benchmarks.peer_process import run_in_peer_process

ALPHA = 1e-4
N_CLASSES = 5
# The peers' defaults stop too far from the optimum to be within tolerance.
TUNED = {"tol": 1e-7, "max_iter": 5000}
NEWTON = {"solver": "newton-cholesky"}


def standardize(y: NDArray) -> NDArray:
    return (y - y.mean()) / y.std()


def with_class_labels(class_count: int) -> Callable[[JobInput], JobInput]:
    def prepare(data: JobInput) -> JobInput:
        noisy = standardize(data.y) + 0.5 * np.random.default_rng(2).logistic(size=len(data.y))
        return JobInput(
            data.X, np.quantile(noisy, np.arange(1, class_count) / class_count).searchsorted(noisy)
        )

    return prepare


def with_tweedie_target(power: float) -> Callable[[JobInput], JobInput]:
    def prepare(data: JobInput) -> JobInput:
        rng, mean = np.random.default_rng(2), np.exp(0.5 * standardize(data.y))
        counts = 1 if power == 2 else rng.poisson(mean)
        y = counts if power == 1 else rng.gamma(2 * counts, mean / 2 if power == 2 else 0.5)
        return JobInput(data.X, y.astype(data.X.dtype))

    return prepare


def with_standardized_features(
    prepare: Callable[[JobInput], JobInput],
) -> Callable[[JobInput], JobInput]:
    """L-BFGS, which the peers use by default, converges fastest on standardized columns."""

    def standardize_and_prepare(data: JobInput) -> JobInput:
        X = data.X - data.X.mean(axis=0, dtype=np.float64).astype(data.X.dtype)
        X /= np.sqrt(np.einsum("ij,ij->j", X, X, dtype=np.float64) / len(X)).astype(X.dtype)
        return prepare(JobInput(X, data.y))

    return standardize_and_prepare


def make_glum_fit(family: str, alpha: float | None = None, **overrides: Any) -> Implementation:
    """Without `alpha`, the penalty is that of C=1."""

    def fit(data: JobInput) -> Any:
        parameters = {
            "family": family,
            "alpha": alpha or 1 / len(data.y),
            "l1_ratio": 0,
        } | overrides
        return make_supervised_fit("glum.GeneralizedLinearRegressor", **parameters)(data)

    return fit


def make_glm_job(
    name: str, parameters: dict[str, Any], peers: dict[str, Implementation], **fields: Any
) -> Job:
    peer_path, score_count = f"sklearn.linear_model.{name}", fields.pop("score_count", 1)
    newton = NEWTON if fields.pop("newton", True) else {}
    peers = {"scikit-learn": make_supervised_fit(peer_path, **parameters), **peers}
    if newton:
        peers["scikit-learn, Newton"] = make_supervised_fit(peer_path, **parameters, **newton)
    else:
        peers["scikit-learn, tuned"] = make_supervised_fit(peer_path, **parameters, **TUNED)
    exact = make_supervised_fit(
        peer_path, **parameters, **newton, tol=1e-10 if newton else 1e-12, max_iter=10_000
    )
    common = {
        "candidate": make_supervised_fit(f"dmlstats.linear_model.{name}", **parameters),
        "exact": with_float64_input(exact),
        "extract_values": get_linear_coefficients,
        "tolerance": 1e-4,
        # One evaluation of the loss and its gradient, although every method needs more.
        "operations": lambda shape: 4 * score_count * shape.n * shape.p,
        "values_per_row": lambda p: p + 1,
        "speedup": 3,
        "shapes": ("4Mx64", "2000x20"),
    }
    return Job(peers=peers, **(common | fields))


def make_regressor_job(name: str, family: str, **parameters: Any) -> Job:
    power = parameters.get("power", 1 if family == "poisson" else 2)
    peers = {"glum": make_glum_fit(family, ALPHA)}
    return make_glm_job(
        name, {"alpha": ALPHA, **parameters}, peers, prepare=with_tweedie_target(power)
    )


def make_sparse_job(name: str, parameters: dict[str, Any], prepare: Any, shape: str) -> Job:
    fields = {"sparse": PER_ROW, "speedup": 2, "shapes": (shape,), "newton": False}
    return make_glm_job(name, parameters, {}, prepare=prepare, **fields)


INTELEX = make_intelex_peer(make_supervised_fit("sklearnex.linear_model.LogisticRegression"))
L1_ALPHA = 0.01


def fit_dmlstats_lasso(data: JobInput) -> Any:
    strength = 1 / (L1_ALPHA * len(data.y))
    return make_supervised_fit("dmlstats.linear_model.LogisticRegression", C=strength, l1_ratio=1)(
        data
    )


def fit_dask_ml_logistic(data: JobInput) -> Any:
    with patch_dask_ml_lbfgs():
        return make_supervised_fit("dask_ml.linear_model.LogisticRegression", solver="lbfgs")(data)


def fit_reference_lasso(data: JobInput) -> Any:
    return with_float64_input(make_glum_fit("binomial", L1_ALPHA, l1_ratio=1, gradient_tol=1e-10))(
        data
    )


JOBS: dict[str, Job] = {
    "logistic-fit": make_glm_job(
        "LogisticRegression",
        {},
        {"glum": make_glum_fit("binomial"), **INTELEX},
        prepare=with_class_labels(2),
        speedup=5,
        dask_peers={"dask-ml": fit_dask_ml_logistic},
    ),
    "logistic-standard-fit": make_glm_job(
        "LogisticRegression",
        {},
        {"glum": make_glum_fit("binomial"), **INTELEX},
        prepare=with_standardized_features(with_class_labels(2)),
        speedup=5,
    ),
    "logistic-l1-fit": Job(
        candidate=fit_dmlstats_lasso,
        peers={"glum": make_glum_fit("binomial", L1_ALPHA, l1_ratio=1)},
        exact=partial(run_in_peer_process, fit_reference_lasso),
        prepare=with_class_labels(2),
        extract_values=get_linear_coefficients,
        tolerance=1e-4,
        operations=lambda shape: 4 * shape.n * shape.p,
        speedup=3,
        shapes=("1Mx64",),
    ),
    "multinomial-fit": make_glm_job(
        "LogisticRegression",
        {},
        INTELEX,
        prepare=with_class_labels(N_CLASSES),
        score_count=N_CLASSES,
    ),
    "poisson-fit": make_regressor_job("PoissonRegressor", "poisson"),
    "gamma-fit": make_regressor_job("GammaRegressor", "gamma"),
    "tweedie-fit": make_regressor_job("TweedieRegressor", "tweedie(1.5)", power=1.5),
    "sparse-logistic-fit": make_sparse_job(
        "LogisticRegression", {}, with_class_labels(2), "1Mx500"
    ),
    "wide-logistic-fit": make_sparse_job(
        "LogisticRegression", {}, with_class_labels(2), "1Mx200000"
    ),
    "wide-poisson-fit": make_sparse_job(
        "PoissonRegressor", {"alpha": 1e-6}, with_tweedie_target(1), "1Mx200000"
    ),
}
