"""The GPU benchmark's jobs for least squares, with formulas that solve from one Gram matrix."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.linear_model import enet_path

import dmlstats
from benchmarks.suites.gpu_estimator_jobs import EstimatorJobs, apply_affine, predict_linear
from benchmarks.suites.gpu_job import (
    GRAM_BOUND,
    ITERATIVE_TOLERANCE,
    GpuJob,
    count_gram_operations,
)
from benchmarks.suites.gpu_libraries import Library
from dmlstats import linear_model
from dmlstats.decomposition import PCA
from dmlstats.model_selection import GridSearchCV, cross_val_score
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler

REGRESSION = ("X", "y")
FOLD_COUNT = 5
RIDGE_ALPHAS = (1.0, 1e4, 1e7)
LASSO_ALPHAS = np.geomspace(0.3, 0.003, 20)


def compute_gram(xp: Library, X: Any, y: Any, weights: Any = None) -> np.ndarray:
    """Return the uncentered Gram matrix of the columns of X, then y, then a column of ones."""
    if weights is None:
        weighted_X, weighted_y, total = X, y, len(X)
    else:
        weighted_X, weighted_y, total = X * weights[:, None], y * weights, float(weights.sum())
    gram = np.empty((X.shape[1] + 2,) * 2)
    gram[:-2, :-2] = xp.download(X.T @ weighted_X)
    gram[-2, :-2] = gram[:-2, -2] = xp.download(weighted_y @ X)
    gram[-1, :-2] = gram[:-2, -1] = xp.download(xp.reduce_columns(weighted_X, "sum"))
    y_sum = float(weighted_y.sum())
    gram[-2:, -2:] = [[float((weighted_y * y).sum()), y_sum], [y_sum, total]]
    return gram


def center_gram(gram: np.ndarray) -> np.ndarray:
    return gram[:-1, :-1] - np.outer(gram[-1, :-1], gram[-1, :-1]) / gram[-1, -1]


def solve_ridge(gram: np.ndarray, alpha: Any = 0.0) -> np.ndarray:
    scatter = center_gram(gram)
    return np.linalg.solve(scatter[:-1, :-1] + alpha * np.eye(len(gram) - 2), scatter[:-1, -1])


def solve_path(gram: np.ndarray, alphas: Any, l1_ratio: float, centers: bool = True) -> np.ndarray:
    """Return a column of coefficients for each alpha, from a small table with the same moments."""
    scatter = center_gram(gram) if centers else gram[:-1, :-1]
    table = np.linalg.cholesky(scatter * len(scatter) / gram[-1, -1]).T
    options = {"alphas": alphas, "l1_ratio": l1_ratio, "tol": 1e-9, "max_iter": 10**5}
    return enet_path(table[:, :-1], table[:, -1], **options)[1]


def split_folds(xp: Library, X: Any, y: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the Gram matrices of the training rows and the test rows of each fold."""
    size, remainder = divmod(len(X), FOLD_COUNT)
    bounds = pairwise(fold * size + min(fold, remainder) for fold in range(FOLD_COUNT + 1))
    tests = [compute_gram(xp, X[start:stop], y[start:stop]) for start, stop in bounds]
    return [(sum(tests) - test, test) for test in tests]


def compute_test_error(train: np.ndarray, test: np.ndarray, coef: np.ndarray) -> float:
    """Return the mean squared error on the test rows."""
    residual = np.append(-coef, 1)
    residual = np.append(residual, -residual @ train[-1, :-1] / train[-1, -1])
    return residual @ test @ residual / test[-1, -1]


def score_ridge_folds(xp: Library, X: Any, y: Any, alphas: Any) -> np.ndarray:
    def compute_score(train: np.ndarray, test: np.ndarray, alpha: float) -> float:
        variance = center_gram(test)[-1, -1] / test[-1, -1]
        return 1 - compute_test_error(train, test, solve_ridge(train, alpha)) / variance

    folds = split_folds(xp, X, y)
    return np.array([[compute_score(*fold, alpha) for fold in folds] for alpha in alphas])


def compute_path_errors(xp: Library, X: Any, y: Any, l1_ratio: float) -> np.ndarray:
    return np.transpose([
        [compute_test_error(train, test, c) for c in solve_path(train, LASSO_ALPHAS, l1_ratio).T]
        for train, test in split_folds(xp, X, y)
    ])  # fmt: skip


def score_leave_one_out(xp: Library, X: Any, y: Any) -> float:
    gram = compute_gram(xp, X, y)
    mean, scatter = gram[-1, :-1] / len(X), center_gram(gram)
    eigenvalues, axes = np.linalg.eigh(scatter[:-1, :-1])
    inverses = 1 / np.add.outer(eigenvalues, RIDGE_ALPHAS)
    coef = (scatter[-1, :-1] @ axes)[:, np.newaxis] * inverses
    rotated = apply_affine(xp, X, axes, -mean[:-1] @ axes)
    errors = apply_affine(xp, rotated, coef, np.full(len(RIDGE_ALPHAS), mean[-1])) - y[:, None]
    rotated *= rotated
    errors /= apply_affine(xp, rotated, -inverses, np.full(len(RIDGE_ALPHAS), 1 - 1 / len(X)))
    return -xp.download(xp.reduce_columns(errors * errors, "sum")).min() / len(X)


def fit_scaled_ridge(xp: Library, X: Any, y: Any) -> np.ndarray:
    gram = compute_gram(xp, X, y)
    variances = center_gram(gram).diagonal()[:-1] / len(X)
    return solve_ridge(gram, variances) * np.sqrt(variances)


def predict_scaled(xp: Library, model: Any, X: Any) -> Any:
    coef = model[-1].coef_ / model[0].scale_
    return apply_affine(xp, X, coef, model[-1].intercept_ - model[0].mean_ @ coef)


def fit_ridge(xp: Library, *arrays: Any, alpha: float = 1.0) -> np.ndarray:
    return solve_ridge(compute_gram(xp, *arrays), alpha)


def create_linear_jobs(
    estimator: Any, attribute: str, formula: Any, predict: Any = predict_linear, **fields: Any
) -> Iterator[GpuJob]:
    jobs = EstimatorJobs(estimator, REGRESSION)
    yield jobs.create_fit_job(attribute, formula, **GRAM_BOUND | fields)
    yield from jobs.create_regressor_jobs(predict)


def create_net_jobs(single: Any, validated: Any, l1_ratio: float) -> Iterator[GpuJob]:
    yield from create_linear_jobs(
        single(alpha=0.01),
        "coef_",
        lambda xp, X, y: solve_path(compute_gram(xp, X, y), [0.01], l1_ratio)[:, 0],
        tolerance=ITERATIVE_TOLERANCE,
        max_limit_ratio=None,
    )
    yield from create_linear_jobs(
        validated(alphas=LASSO_ALPHAS, cv=FOLD_COUNT),
        "mse_path_",
        partial(compute_path_errors, l1_ratio=l1_ratio),
        tolerance=ITERATIVE_TOLERANCE,
        max_limit_ratio=None,
    )


JOBS = [
    *create_linear_jobs(linear_model.LinearRegression(), "coef_", partial(fit_ridge, alpha=0)),
    EstimatorJobs(linear_model.LinearRegression(), (*REGRESSION, "weights")).create_fit_job(
        "coef_", partial(fit_ridge, alpha=0), " with weights", **GRAM_BOUND
    ),
    *create_linear_jobs(linear_model.Ridge(), "coef_", fit_ridge),
    *create_linear_jobs(
        linear_model.RidgeCV(RIDGE_ALPHAS),
        "best_score_",
        score_leave_one_out,
        read_count=2,
        count_operations=lambda *shape: 3 * count_gram_operations(*shape),
        max_limit_ratio=None,
    ),
    *create_net_jobs(linear_model.Lasso, linear_model.LassoCV, 1.0),
    *create_net_jobs(linear_model.ElasticNet, linear_model.ElasticNetCV, 0.5),
    *create_linear_jobs(
        make_pipeline(StandardScaler(), linear_model.Ridge()),
        "named_steps.ridge.coef_",
        fit_scaled_ridge,
        predict_scaled,
        max_limit_ratio=None,
    ),
    *create_linear_jobs(
        GridSearchCV(linear_model.Ridge(), {"alpha": RIDGE_ALPHAS}, cv=FOLD_COUNT),
        "cv_results_",
        lambda xp, X, y: score_ridge_folds(xp, X, y, RIDGE_ALPHAS).mean(1),
        lambda xp, model, X: predict_linear(xp, model.best_estimator_, X),
        get_answer=lambda model: model.cv_results_["mean_test_score"],
        max_limit_ratio=None,
    ),
    GpuJob(
        "model_selection.cross_val_score",
        REGRESSION,
        partial(cross_val_score, linear_model.Ridge(), cv=FOLD_COUNT),
        lambda xp, X, y: score_ridge_folds(xp, X, y, [1.0])[0],
        count_operations=count_gram_operations,
    ),
    GpuJob(
        "linear_model.lasso_path",
        REGRESSION,
        partial(linear_model.lasso_path, alphas=LASSO_ALPHAS),
        lambda xp, X, y: solve_path(compute_gram(xp, X, y), LASSO_ALPHAS, 1.0, centers=False),
        get_answer=lambda path: path[1],
        tolerance=ITERATIVE_TOLERANCE,
        count_operations=count_gram_operations,
    ),
    GpuJob(
        "fit_together",
        REGRESSION,
        lambda X, y: dmlstats.fit_together([PCA(), linear_model.Ridge()], X, y),
        fit_ridge,
        get_answer=lambda models: models[1].coef_,
        count_operations=count_gram_operations,
    ),
]
