"""The GPU benchmark's jobs for Gaussian mixtures, with their formulas."""

import warnings
from statistics import median
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from benchmarks.suites.gpu_estimator_jobs import (
    LABEL_TOLERANCE,
    PROBABILITY_TOLERANCE,
    EstimatorJobs,
    apply_affine,
)
from benchmarks.suites.gpu_job import ITERATIVE_TOLERANCE
from benchmarks.suites.gpu_libraries import PASS_TIMER, Library
from dmlstats.mixture import GaussianMixture

COMPONENT_COUNT, ITERATION_COUNT, REG_COVAR = 4, 2, 0.1


def compute_scores(xp: Library, X: Any, *parameters: np.ndarray) -> Any:
    """Return each row's log of each component's weight times its density."""
    scores = []
    for weight, mean, factor in zip(*(array.astype(float) for array in parameters), strict=True):
        squares = apply_affine(xp, X, factor, -mean @ factor)
        squares *= squares
        bias = np.log(weight) + np.log(factor.diagonal() / np.sqrt(2 * np.pi)).sum()
        scores.append(float(bias) - squares.sum(1) / 2)
    return xp.stack(scores, 1)


def compute_model_scores(xp: Library, model: Any, X: Any) -> Any:
    return compute_scores(xp, X, model.weights_, model.means_, model.precisions_cholesky_)


def compute_log_likelihoods(xp: Library, model: Any, X: Any) -> Any:
    scores = compute_model_scores(xp, model, X)
    maxima = scores[xp.create_range(len(X)), scores.argmax(1)]
    return maxima + xp.log(xp.exp(scores - maxima[:, None]).sum(1))


def create_start(first_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    identities = np.stack([np.eye(first_rows.shape[1])] * COMPONENT_COUNT)
    return np.full(COMPONENT_COUNT, 1 / COMPONENT_COUNT), first_rows.astype(float), identities


def fit_by_formula(xp: Library, X: Any) -> np.ndarray:
    weights, means, factors = create_start(xp.download(X[:COMPONENT_COUNT]))
    for _ in range(ITERATION_COUNT):
        with PASS_TIMER.time_pass():
            responsibilities = xp.apply_softmax(compute_scores(xp, X, weights, means, factors))
            totals = xp.download(xp.reduce_columns(responsibilities, "sum"))
            weights, means = totals / len(X), xp.download(responsibilities.T @ X) / totals[:, None]
            for k, mean in enumerate(means):
                design = X - xp.upload(mean, X)
                design *= xp.sqrt(responsibilities[:, k : k + 1])
                covariance = xp.download(design.T @ design) / totals[k]
                triangle = np.linalg.cholesky(covariance + REG_COVAR * np.eye(len(mean)))
                factors[k] = np.linalg.inv(triangle).T
    return means


def fit_model(X: Any) -> GaussianMixture:
    weights, means, precisions = create_start(X[:COMPONENT_COUNT].get())
    model = GaussianMixture(
        COMPONENT_COUNT, tol=0, reg_covar=REG_COVAR, max_iter=ITERATION_COUNT,
        weights_init=weights, means_init=means, precisions_init=precisions,
    )  # fmt: skip
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X)


def count_score_operations(row_count: int, column_count: int) -> float:
    return row_count * column_count * (column_count + 1) * COMPONENT_COUNT


_MIXTURE = EstimatorJobs(GaussianMixture())
_METHOD_FIELDS: dict[str, Any] = {
    "train": lambda get_arrays: fit_model(get_arrays(("X",))[0][: _MIXTURE.training_rows]),
    "count_operations": count_score_operations,
    "max_transfer_ratio": None,
}

JOBS = [
    _MIXTURE.create_fit_job(
        "means_",
        fit_by_formula,
        f" with {COMPONENT_COUNT} components (one iteration)",
        call=fit_model,
        tolerance=ITERATIVE_TOLERANCE,
        pass_statistic=median,
        count_operations=lambda *shape: 2 * count_score_operations(*shape),
    ),
    _MIXTURE.create_method_job(
        "predict",
        lambda *arguments: compute_model_scores(*arguments).argmax(1),
        tolerance=LABEL_TOLERANCE,
        **_METHOD_FIELDS,
    ),
    _MIXTURE.create_method_job(
        "predict_proba",
        lambda xp, *arguments: xp.apply_softmax(compute_model_scores(xp, *arguments)),
        tolerance=PROBABILITY_TOLERANCE,
        **_METHOD_FIELDS,
    ),
    _MIXTURE.create_method_job(
        "score",
        lambda *arguments: float(compute_log_likelihoods(*arguments).mean()),
        **_METHOD_FIELDS,
    ),
]
