"""Cross-validation of the elastic net over a grid of L1 ratios and alphas."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._solvers.direct.solver_selection import is_wide
from dmlstats._solvers.linear.direct_least_squares import compute_residual_sum_of_squares
from dmlstats._solvers.linear.elastic_net import (
    MAX_ROUNDING_ERROR,
    ElasticNetFit,
    ElasticNetProblem,
    NormalEquations,
    compute_correlations,
    solve_wide_elastic_net,
    solve_wide_path,
)
from dmlstats._solvers.linear.fold_summaries import (
    as_qr_factor,
    create_fold_operators,
    summarize_folds,
)
from dmlstats._summaries.moments.gram import DISCRETE_MARGIN, FLOAT64_ERROR, Comoments
from dmlstats._summaries.moments.qr_factor import QRFactor


@dataclass(frozen=True)
class ElasticNetSearch:
    """The mean squared `errors` by L1 ratio, alpha and fold, and the refit at their best index.

    The fit counts as converged only if the paths of all folds have converged too.
    """

    alphas: np.ndarray
    errors: np.ndarray
    best_index: tuple[int, int]
    fit: ElasticNetFit


def search_elastic_net(
    problems: list[ElasticNetProblem],
    alphas: np.ndarray | int,
    eps: float,
    folds: Folds,
    rows: LazyRows,
    precise: bool = False,
) -> Algorithm[ElasticNetSearch]:
    """Cross-validate `problems`, which differ only in `l1_ratio`, and refit the best.

    Unless `precise`, products may be in float32. If that could change the result, the search is
    repeated with float64 products.
    """
    repeat_in_float64 = partial(search_elastic_net, problems, alphas, eps, folds, rows, True)
    error = FLOAT64_ERROR
    p, centered = rows.n_features, problems[0].fit_intercept
    total: Any
    splits: Any
    if is_matrix_free := is_wide(rows):
        total, splits = yield from create_fold_operators(folds, rows.cache(), centered)
        correlations = yield from compute_correlations(total)
    else:
        total, splits = yield from summarize_folds(
            folds, rows, precise=precise or not folds.is_partition
        )
        error = total.error if isinstance(total, Comoments) else error
        total = as_qr_factor(total)
        correlations = NormalEquations.from_summary(total, p, centered).correlations
    grids = np.array([problem.build_alpha_grid(correlations, alphas, eps) for problem in problems])
    if not is_matrix_free:
        if any(
            problem.needs_qr(total, p, grids[i, -1], error) for i, problem in enumerate(problems)
        ):
            if error > FLOAT64_ERROR:
                return (yield from repeat_in_float64())
            total, splits = yield from summarize_folds(folds, rows, use_qr=True)
        splits = (
            (NormalEquations.from_summary(training, p, centered), test) for training, test in splits
        )
    errors, converged = np.empty((*grids.shape, folds.n_splits)), True
    mean_coef = np.zeros((*grids.shape, p)) if error > FLOAT64_ERROR else None
    # The paths run in sequence, since each holds a coefficient for every feature and alpha.
    for fold, (training, test) in enumerate(splits):
        for i, problem in enumerate(problems):
            if is_matrix_free:
                path = yield from solve_wide_path(problem, training, grids[i])
                targets = np.zeros(grids.shape[1], int)
                sums = yield from test.compute_residual_sum_of_squares(path.coef, training, targets)
            else:
                path = problem.solve_path(training, grids[i])
                moments = training.summary.moments if centered else None
                sums = compute_residual_sum_of_squares(test, path.coef, moments)
            errors[i, :, fold] = sums / test.weight
            converged &= path.converged
            if mean_coef is not None:
                mean_coef[i] += path.coef.T / folds.n_splits
    i, k = divmod(int(errors.mean(axis=2).argmin()), grids.shape[1])
    if is_matrix_free:
        fit = yield from solve_wide_elastic_net(problems[i], grids[i, k], total)
    else:
        fit = replace(problems[i], alpha=grids[i, k]).solve(rows, total)
    if mean_coef is not None and not (
        _are_errors_accurate(errors, (i, k), mean_coef, total, centered, error)
        and problems[i].is_accurate(fit.linear_fit.coef, grids[i, k], total, error)
    ):
        return (yield from repeat_in_float64())
    linear_fit = replace(fit.linear_fit, converged=converged and fit.linear_fit.converged)
    return ElasticNetSearch(grids, errors, (i, k), replace(fit, linear_fit=linear_fit))


def _are_errors_accurate(
    errors: np.ndarray,
    best_index: tuple[int, int],
    coef: np.ndarray,
    total: QRFactor,
    centered: bool,
    gram_error: float,
) -> bool:
    """Return whether rounding changes neither the mean squared `errors` nor their `best_index`.

    `gram_error` is the relative error of the products of `total`, and `coef` the mean over the
    folds. A mean squared error is a quadratic form, so two similar fits have a similar error.
    """
    scales = np.sqrt(total.moments.compute_sum_of_squares(centered) / total.weight)
    scaled_coef, fold_count = coef * scales[:-1], errors.shape[2]
    norms = np.hypot(scales[-1], np.linalg.norm(scaled_coef, axis=2))
    noise = DISCRETE_MARGIN * gram_error * norms
    if not (np.sqrt(fold_count) * noise * norms <= MAX_ROUNDING_ERROR * errors.min(axis=2)).all():
        return False
    distances = np.linalg.norm(scaled_coef - scaled_coef[best_index], axis=2)
    mean_errors = errors.mean(axis=2)
    return bool((mean_errors - mean_errors[best_index] >= 2 * noise * distances).all())
