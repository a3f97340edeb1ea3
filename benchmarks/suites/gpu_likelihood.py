"""The GPU benchmark's jobs for GLMs, naive Bayes and discriminant analysis, with their formulas."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize

from benchmarks.suites.gpu_estimator_jobs import EstimatorJobs, apply_affine, predict_linear
from benchmarks.suites.gpu_functions import (
    compute_covariance,
    compute_group_means,
    compute_group_moments,
    compute_mean,
    compute_scatter,
)
from benchmarks.suites.gpu_inputs import CLASS_COUNT
from benchmarks.suites.gpu_job import (
    BANDWIDTH_BOUND,
    ITERATIVE_TOLERANCE,
    GpuJob,
    count_gram_operations,
)
from benchmarks.suites.gpu_libraries import PASS_TIMER, Library
from dmlstats import linear_model
from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
from dmlstats.naive_bayes import GaussianNB, MultinomialNB

TWEEDIE_ALPHA = 0.01
_MAX_NEWTON_STEPS, _MAX_EVALUATIONS = 20, 300
# By the input's item size: the relative size of the last Newton step, after which the error is
# about its square, and the gradient at which L-BFGS stops. A reference goes further than a peer.
_LAST_NEWTON_STEP = {4: 3e-3, 8: 1e-4}
_LAST_GRADIENT = {4: 1e-5, 8: 1e-8}


def fit_newton(
    xp: Library, X: Any, differentiate: Callable[..., Any], alpha: float, intercept: float
) -> np.ndarray:
    """Return the coefficients. `differentiate` gives each row's slope and curvature of the loss."""
    parameters = np.append(np.zeros(X.shape[1]), intercept)
    penalty = np.append(np.full(X.shape[1], alpha * len(X)), 0)
    hessian = np.empty((len(parameters),) * 2)
    for _ in range(_MAX_NEWTON_STEPS):
        with PASS_TIMER.time_pass():
            slopes, curvatures = differentiate(apply_affine(xp, X, parameters[:-1], parameters[-1]))
            gradient = np.append(xp.download(slopes @ X), float(slopes.sum()))
            hessian[:-1, :-1] = xp.download(X.T @ (X * curvatures[:, None]))
            hessian[-1] = np.append(xp.download(curvatures @ X), float(curvatures.sum()))
        hessian[:, -1] = hessian[-1]
        step = np.linalg.solve(hessian + np.diag(penalty), gradient + penalty * parameters)
        parameters -= step
        relative_step = np.abs(step[:-1]).max() / np.abs(parameters[:-1]).max()
        if relative_step < _LAST_NEWTON_STEP[X.dtype.itemsize]:
            break
    return parameters[:-1]


def fit_logistic(xp: Library, X: Any, labels: Any) -> np.ndarray:
    def differentiate(scores: Any) -> tuple[Any, Any]:
        probabilities = 1 / (1 + xp.exp(-scores))
        return probabilities - targets, probabilities * (1 - probabilities)

    targets = xp.cast(labels, X.dtype)
    return fit_newton(xp, X, differentiate, 1 / len(X), 0)[np.newaxis]


def fit_tweedie(xp: Library, X: Any, y: Any, power: float) -> np.ndarray:
    def differentiate(scores: Any) -> tuple[Any, Any]:
        fitted, observed = xp.exp((2 - power) * scores), y * xp.exp((1 - power) * scores)
        return fitted - observed, (2 - power) * fitted - (1 - power) * observed

    return fit_newton(xp, X, differentiate, TWEEDIE_ALPHA, np.log(float(y.sum()) / len(y)))


def fit_multinomial(xp: Library, X: Any, labels: Any) -> np.ndarray:
    """Return the coefficients from L-BFGS, on the parameters of whitened columns."""
    mean = compute_mean(xp, X)
    whitener = np.linalg.inv(np.linalg.cholesky(compute_covariance(xp, X))).T
    rows = xp.create_range(len(X))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = parameters.reshape(-1, CLASS_COUNT)
        coef = whitener @ parameters[:-1]
        residuals = xp.apply_softmax(apply_affine(xp, X, coef, parameters[-1] - mean @ coef))
        likelihoods = residuals[rows, labels]
        loss = 0.5 * np.sum(coef**2) - float(xp.cast(xp.log(likelihoods), "float64").sum())
        residuals[rows, labels] = likelihoods - 1
        totals = xp.download(xp.reduce_columns(residuals, "sum"))
        slopes = xp.download(X.T @ residuals) - np.outer(mean, totals) + coef
        return loss / len(X), np.vstack([whitener.T @ slopes, totals]).ravel() / len(X)

    start = np.zeros((len(mean) + 1) * CLASS_COUNT)
    options = {"gtol": _LAST_GRADIENT[X.dtype.itemsize], "ftol": 0, "maxfun": _MAX_EVALUATIONS}
    result = scipy.optimize.minimize(
        compute_loss, start, method="L-BFGS-B", jac=True, options=options
    )
    return (whitener @ result.x.reshape(-1, CLASS_COUNT)[:-1]).T


def predict_exponential(xp: Library, model: Any, X: Any) -> Any:
    return xp.exp(predict_linear(xp, model, X))


def score_tweedie(xp: Library, model: Any, X: Any, y: Any, power: float) -> float:
    """Return the explained fraction of the deviance."""

    def sum_deviance(mean: Any) -> float:
        ratio = y / mean
        if power == 1:
            return float((y * xp.log(ratio) - y + mean).sum())
        if power == 2:
            return float((ratio - 1 - xp.log(ratio)).sum())
        terms = (ratio ** (2 - power) - 1) / (2 - power) - (ratio - 1)
        return float((terms * mean ** (2 - power)).sum())

    return 1 - sum_deviance(predict_exponential(xp, model, X)) / sum_deviance(y.sum() / len(y))


def create_glm_fit_jobs(jobs: EstimatorJobs, formula: Any) -> Iterator[GpuJob]:
    fields = {"tolerance": ITERATIVE_TOLERANCE, "count_operations": count_gram_operations}
    yield jobs.create_fit_job("coef_", formula, **fields)
    yield jobs.create_fit_job(
        "coef_", formula, " (slowest pass)", pass_statistic=max, **BANDWIDTH_BOUND, **fields
    )


def create_tweedie_jobs(estimator: Any, power: float) -> Iterator[GpuJob]:
    jobs = EstimatorJobs(estimator.set_params(alpha=TWEEDIE_ALPHA), ("X", "positive"))
    yield from create_glm_fit_jobs(jobs, partial(fit_tweedie, power=power))
    yield jobs.create_method_job("predict", predict_exponential)
    yield jobs.create_method_job("score", partial(score_tweedie, power=power))


def compute_gaussian_scores(xp: Library, model: Any, X: Any) -> Any:
    means, variances = model.theta_.astype(float), model.var_.astype(float)
    offsets = np.log(model.class_prior_) - 0.5 * (np.log(variances) + means**2 / variances).sum(1)
    scores = apply_affine(xp, X, (means / variances).T, offsets)
    scores += (X * X) @ xp.upload(-0.5 / variances.T, X)
    return scores


def sum_class_counts(xp: Library, X: Any, labels: Any) -> np.ndarray:
    return xp.download(xp.sum_by_group(X, labels, CLASS_COUNT))


def fit_discriminants(xp: Library, X: Any, labels: Any) -> np.ndarray:
    sizes, means = compute_group_means(xp, X, labels)
    means -= (sizes * means).sum(0) / len(X)
    within = compute_scatter(xp, X) - means.T @ (sizes * means)
    return np.linalg.solve(within / len(X), means.T).T


def project_discriminants(xp: Library, model: Any, X: Any) -> Any:
    axes = model.scalings_[:, : CLASS_COUNT - 1]
    return apply_affine(xp, X, axes, -model.xbar_ @ axes)


CLASSIFICATION = ("X", "label")
LOGISTIC = EstimatorJobs(linear_model.LogisticRegression(), ("X", "binary"))
GAUSSIAN = EstimatorJobs(GaussianNB(), CLASSIFICATION)
MULTINOMIAL = EstimatorJobs(MultinomialNB(), ("counts", "label"))
DISCRIMINANTS = EstimatorJobs(LinearDiscriminantAnalysis(), CLASSIFICATION)

JOBS = [
    *create_glm_fit_jobs(LOGISTIC, fit_logistic),
    *LOGISTIC.create_classifier_jobs(predict_linear),
    EstimatorJobs(linear_model.LogisticRegression(), CLASSIFICATION).create_fit_job(
        "coef_", fit_multinomial, f" with {CLASS_COUNT} classes", tolerance=ITERATIVE_TOLERANCE
    ),
    *create_tweedie_jobs(linear_model.PoissonRegressor(), 1),
    *create_tweedie_jobs(linear_model.GammaRegressor(), 2),
    *create_tweedie_jobs(linear_model.TweedieRegressor(power=1.5), 1.5),
    GAUSSIAN.create_fit_job(
        "var_",
        lambda xp, X, labels: compute_group_moments(xp, X, labels)[2],
        get_answer=lambda model: model.var_ - model.epsilon_,
        **BANDWIDTH_BOUND,
    ),
    *GAUSSIAN.create_classifier_jobs(compute_gaussian_scores),
    MULTINOMIAL.create_fit_job("feature_count_", sum_class_counts, **BANDWIDTH_BOUND),
    *MULTINOMIAL.create_classifier_jobs(
        lambda xp, model, X: apply_affine(xp, X, model.feature_log_prob_.T, model.class_log_prior_)
    ),
    DISCRIMINANTS.create_fit_job(
        "coef_", fit_discriminants, count_operations=count_gram_operations
    ),
    DISCRIMINANTS.create_method_job("transform", project_discriminants),
    *DISCRIMINANTS.create_classifier_jobs(predict_linear),
]
