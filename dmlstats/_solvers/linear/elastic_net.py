"""The elastic net by coordinate descent on the Gram matrix: one fit, or a path of penalties.

On wide data the problem is solved exactly on a working set of columns. One Gram product then finds
the other columns that violate the optimality conditions, and they replace the inactive ones until
none is left. If the working set would grow too large, orthant-wise L-BFGS continues instead.
"""

__lazy_modules__ = ["dmlstats._solvers.optimize.coordinate_descent"]

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.direct.solver_selection import (
    check_matrix_fits,
    compute_float64_gram,
    is_wide,
)
from dmlstats._solvers.linear.conjugate_gradient import solve_conjugate_gradient
from dmlstats._solvers.linear.direct_least_squares import LinearFit, compute_intercepts
from dmlstats._solvers.linear.fold_summaries import as_qr_factor
from dmlstats._solvers.matrix_free.design_operator import DesignOperator
from dmlstats._solvers.optimize.active_set import refine_active_set
from dmlstats._solvers.optimize.coordinate_descent import solve_descent_path
from dmlstats._solvers.optimize.lbfgs import minimize
from dmlstats._solvers.optimize.pivoted_cholesky import scale_to_unit_diagonal
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.gram import FLOAT64_ERROR, Comoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._summaries.moments.qr_factor import QRFactor

# The relative error that float32 products may cause: a tenth of an iterative solver's tolerance.
MAX_ROUNDING_ERROR = 1e-5
# A column that is this close to the span of others keeps six digits in a float64 Gram matrix.
_MIN_GRAM_DISTANCE = 6e-5
# Bounds how far a weak penalty tightens the tolerance, which must stay above the rounding error.
_MIN_RELATIVE_PENALTY = 1e-6
_INITIAL_WORKING_SET_SIZE = 128
# A column whose correlation exceeds this fraction of the L1 penalty is likely to become active.
_CANDIDATE_THRESHOLD = 0.8
# The Gram matrix of more of the densest sparse columns costs more than the passes that it saves.
_MAX_SPARSE_WORKING_SET_SIZE = 512


@dataclass(frozen=True)
class Path:
    """For each of `alphas`, a column of `coef`, its iteration count and its duality gap."""

    alphas: np.ndarray
    coef: np.ndarray
    n_iters: np.ndarray
    dual_gaps: np.ndarray
    converged: bool


@dataclass(frozen=True)
class ElasticNetFit:
    """The fit, with an iteration count and a duality gap for each target."""

    linear_fit: LinearFit
    n_iters: list[int]
    dual_gaps: np.ndarray

    @classmethod
    def from_paths(cls, paths: list[Path], moments: Moments, factor: QRFactor | None) -> Self:
        """Combine the targets' paths, which have one alpha each."""
        coef, converged = np.hstack([p.coef for p in paths]), all(p.converged for p in paths)
        n_iters, gaps = [int(p.n_iters[0]) for p in paths], np.hstack([p.dual_gaps for p in paths])
        return cls(LinearFit(coef, moments, factor, converged=converged), n_iters, gaps)


@dataclass(frozen=True)
class NormalEquations:
    """The weighted means of XᵀX, yᵀX and y², with X divided by `scale` to a unit diagonal."""

    gram: np.ndarray
    target_products: np.ndarray
    target_squares: np.ndarray
    scale: np.ndarray
    summary: QRFactor | Comoments

    @classmethod
    def from_summary(cls, summary: QRFactor | Comoments, p: int, centered: bool) -> Self:
        means = summary.products / summary.weight
        if not centered:
            means += np.outer(*[summary.moments.mean] * 2)
        gram, scale = scale_to_unit_diagonal(means[:p, :p])
        np.fill_diagonal(gram, 1)
        return cls(gram, means[p:, :p] / scale, means.diagonal()[p:], scale, summary)

    @property
    def correlations(self) -> np.ndarray:
        """The mean product of each unscaled feature with the first target."""
        return self.target_products[0] * self.scale


@dataclass(frozen=True)
class ElasticNetProblem:
    """Minimize half the mean squared error + alpha × (l1_ratio Σ|coef| + the rest × Σcoef² / 2).

    The methods for paths ignore `alpha`. Their `alphas` is an array, or the size of a grid whose
    last / first is `eps`. `start` has a direct solve's first iterate, by feature and target.
    """

    l1_ratio: float
    fit_intercept: bool
    positive: bool
    tol: float
    max_iter: int
    alpha: float = 0.0
    start: np.ndarray | None = None

    def fit_direct(self, rows: LazyRows) -> Algorithm[ElasticNetFit]:
        p, alpha = rows.n_features, self.alpha
        if rows.n_rows is None or rows.n_rows > p:  # Otherwise the Gram matrix is singular.
            comoments = yield from rows.reduce(Comoments.from_finite_block, matrix_count=1)
            factor = as_qr_factor(comoments)
            if comoments.error > FLOAT64_ERROR:
                if not self.needs_qr(factor, p, alpha, comoments.error):
                    fit = self.solve(rows, factor)
                    if self.is_accurate(fit.linear_fit.coef, alpha, factor, comoments.error):
                        return fit
                factor = as_qr_factor((yield from compute_float64_gram(rows)))
            if not self.needs_qr(factor, p, alpha):
                return self.solve(rows, factor)
        return self.solve(rows, (yield from rows.reduce(QRFactor.from_block, matrix_count=1)))

    def solve(self, rows: LazyRows, factor: QRFactor) -> ElasticNetFit:
        p, alphas = rows.n_features, np.array([self.alpha])
        check_matrix_fits(p, p, "an exact elastic net", "Use fit() instead of partial_fit().")
        equations = NormalEquations.from_summary(factor, p, self.fit_intercept)
        starts: Any = [None] * rows.n_targets if self.start is None else self.start.T
        paths = [self.solve_path(equations, alphas, k, start) for k, start in enumerate(starts)]
        return ElasticNetFit.from_paths(paths, factor.moments, factor)

    def fit_path(
        self, alphas: np.ndarray | int, eps: float, rows: LazyRows, start: np.ndarray | None = None
    ) -> Algorithm[Path]:
        """Fit each alpha in descending order. `start` is a warm start for the first."""
        comoments, p = (yield from compute_float64_gram(rows)), rows.n_features
        equations = NormalEquations.from_summary(comoments, p, self.fit_intercept)
        grid = self.build_alpha_grid(equations.correlations, alphas, eps)
        if self.needs_qr(comoments, p, grid[-1]):
            factor = yield from rows.reduce(QRFactor.from_block, matrix_count=1)
            equations = NormalEquations.from_summary(factor, p, self.fit_intercept)
        return self.solve_path(equations, grid, start=start)

    def build_alpha_grid(
        self, correlations: np.ndarray, alphas: np.ndarray | int, eps: float
    ) -> np.ndarray:
        """Return descending alphas. A grid starts at the smallest one for which coef is zero."""
        if isinstance(alphas, np.ndarray):
            return np.sort(alphas)[::-1]
        max_alpha = (correlations if self.positive else np.abs(correlations)).max() / self.l1_ratio
        if not max_alpha > (resolution := np.finfo(np.float64).resolution):
            return np.full(alphas, resolution)
        return np.geomspace(max_alpha, max_alpha * eps, alphas)

    def solve_path(
        self,
        equations: NormalEquations,
        alphas: np.ndarray,
        target: int = 0,
        start: np.ndarray | None = None,
    ) -> Path:
        gram, scale, factor = equations.gram, equations.scale, equations.summary
        products, mean_square = equations.target_products[target], equations.target_squares[target]
        l1, l2, p = alphas * self.l1_ratio, alphas * (1 - self.l1_ratio), len(scale)
        start, target_norm = scale * (0 if start is None else start), np.sqrt(mean_square)
        scaled_l1, scaled_l2 = l1[:, None] / scale, l2[:, None] / scale**2
        # The objective's relative error is at most a correlation's relative excess over its l1.
        tol = self.tol * np.clip(scaled_l1.min(), _MIN_RELATIVE_PENALTY * target_norm, target_norm)
        scaled_coef, n_iters, converged = solve_descent_path(
            gram, start, products - gram @ start, scaled_l1, scaled_l2, self.positive, tol,
            self.max_iter,
        )  # fmt: skip
        if isinstance(factor, QRFactor) and self.needs_qr(factor, p, alphas[-1]):
            factor.check_extreme_rows(p)
            root = factor.get_r_factor(self.fit_intercept) / np.sqrt(factor.weight)
            for k, coef in enumerate(scaled_coef):
                scaled_coef[k] = refine_active_set(
                    root[:, :p] / scale, root[:, p + target], scaled_l1[k], scaled_l2[k], coef,
                    self.positive, self.tol,
                )  # fmt: skip
        coef, correlations = scaled_coef.T / scale[:, None], products - scaled_coef @ gram
        target_correlations = mean_square - scaled_coef @ products
        gaps = self.compute_dual_gaps(coef, alphas, (correlations * scale).T, target_correlations)
        return Path(alphas, coef, n_iters, gaps, converged)

    def compute_dual_gaps(
        self,
        coef: np.ndarray,
        alphas: np.ndarray,
        correlations: np.ndarray,
        target_correlations: np.ndarray,
    ) -> np.ndarray:
        """Return the duality gap of each column of `coef`.

        The correlations are the mean products of the residual with each feature, and with y.
        """
        l1, l2 = alphas * self.l1_ratio, alphas * (1 - self.l1_ratio)
        squared_errors = target_correlations - np.einsum("jk,jk->k", coef, correlations)
        dual = correlations - l2 * coef
        dual = np.maximum(dual, 0) if self.positive else np.abs(dual)
        dual_norm = dual.max(axis=0)
        # Multiplied by this factor, the residual is a feasible point of the dual problem.
        shrinkage = np.divide(l1, dual_norm, out=np.ones_like(l1), where=dual_norm > l1)
        gaps = (1 + shrinkage**2) / 2 * (squared_errors + l2 * (coef**2).sum(axis=0))
        gaps += l1 * np.abs(coef).sum(axis=0) - shrinkage * target_correlations
        ridge_gaps = (dual**2).sum(axis=0) / np.where(l2 > 0, 2 * l2, 1)
        return np.where(l1 > 0, np.maximum(gaps, 0), ridge_gaps)

    def needs_qr(
        self, summary: QRFactor | Comoments, p: int, alpha: float, error: float = FLOAT64_ERROR
    ) -> bool:
        """Return whether the penalty leaves a direction free that the Gram matrix cannot resolve.

        Two columns that share an extreme row have one. `error` is that of the summary's products.
        """
        norms = np.sqrt(summary.moments.compute_sum_of_squares(self.fit_intercept))
        nonzero = np.flatnonzero(norms[:p])
        # Relative to the largest gradient that a column can have, and to its curvature.
        l1 = alpha * self.l1_ratio * summary.weight / norms[nonzero]
        l2 = alpha * (1 - self.l1_ratio) * summary.weight / norms[nonzero] ** 2
        limit, target_norm = _MIN_GRAM_DISTANCE * np.sqrt(error / FLOAT64_ERROR), norms[p:].max()
        is_free = (l1 < limit * target_norm) & (l2 < limit**2)
        if not len(free := nonzero[is_free]):
            return False
        columns = as_qr_factor(summary).get_r_factor(self.fit_intercept)[:, free] / norms[free]
        pivots = abs(np.linalg.qr(columns, "r").diagonal())
        distance = pivots.min() if len(pivots) == len(free) else 0.0
        max_gradient = max(distance, np.sqrt(error)) * target_norm
        return bool(distance < limit and l1[is_free].min() < max_gradient)

    def is_accurate(self, coef: np.ndarray, alpha: float, factor: QRFactor, error: float) -> bool:
        """Return whether a relative `error` in the Gram matrix changes the fit negligibly."""
        p, moments = len(coef), factor.moments
        equations = NormalEquations.from_summary(factor, p, self.fit_intercept)
        scale, scaled_coef = equations.scale, coef * equations.scale[:, None]
        noise = error * np.sqrt(equations.target_squares + (scaled_coef**2).sum(axis=0))
        # A column near the threshold could be active but for that noise.
        bounds = np.abs(equations.target_products.T - equations.gram @ scaled_coef) + 4 * noise
        may_be_active = (bounds >= alpha * self.l1_ratio / scale[:, None]).any(axis=1)
        if not len(active := np.flatnonzero(may_be_active & (moments.sum_of_squares[:p] > 0))):
            return True
        ridge = alpha * (1 - self.l1_ratio) / scale[active] ** 2
        try:
            inverse = np.linalg.inv(equations.gram[np.ix_(active, active)] + np.diag(ridge))
        except np.linalg.LinAlgError:
            return False
        sensitivity = inverse / scale[active, None]
        coef_errors = np.linalg.norm(sensitivity, axis=1).max() * noise
        intercept_errors = np.linalg.norm(moments.mean[active] @ sensitivity) * noise
        intercept_scale = np.maximum(
            np.abs(compute_intercepts(moments, coef)), np.sqrt(equations.target_squares)
        )
        return bool(
            (coef_errors <= MAX_ROUNDING_ERROR * np.abs(coef).max(axis=0)).all()
            and (
                self.fit_intercept * intercept_errors <= MAX_ROUNDING_ERROR * intercept_scale
            ).all()
        )


def fit_elastic_net(problem: ElasticNetProblem, rows: LazyRows) -> Algorithm[ElasticNetFit]:
    if not is_wide(rows):
        return (yield from problem.fit_direct(rows))
    design = yield from DesignOperator.from_rows(rows.cache(), problem.fit_intercept)
    return (yield from solve_wide_elastic_net(problem, problem.alpha, design))


def fit_elastic_net_path(
    problem: ElasticNetProblem, alphas: np.ndarray | int, eps: float, rows: LazyRows
) -> Algorithm[Path]:
    if not is_wide(rows):
        start = None if problem.start is None else problem.start[:, 0]
        return (yield from problem.fit_path(alphas, eps, rows, start))
    design = yield from DesignOperator.from_rows(rows.cache(), problem.fit_intercept)
    grid = problem.build_alpha_grid((yield from compute_correlations(design)), alphas, eps)
    return (yield from solve_wide_path(problem, design, grid))


def solve_wide_elastic_net(
    problem: ElasticNetProblem, alphas: np.ndarray | float, design: DesignOperator
) -> Algorithm[ElasticNetFit]:
    """Fit all targets in shared passes. `alphas` is one penalty, or one for each target."""
    paths = yield from run_in_shared_passes(
        solve_wide_path(problem, design, np.array([alpha]), k)
        for k, alpha in enumerate(np.broadcast_to(alphas, design.rows.n_targets))
    )
    return ElasticNetFit.from_paths(paths, design.moments, None)


def compute_correlations(design: DesignOperator) -> Algorithm[np.ndarray]:
    """Return the mean product of each feature with the only target."""
    return (yield from _correlate_residuals(design, np.zeros((design.rows.n_features, 1)), 0))[
        :-1, 0
    ]


def solve_wide_path(
    problem: ElasticNetProblem, design: DesignOperator, alphas: np.ndarray, target: int = 0
) -> Algorithm[Path]:
    p, correlations = design.rows.n_features, None
    if (alphas * problem.l1_ratio).any() or problem.positive:
        path, correlations = yield from _solve_on_working_set(problem, design, alphas, target)
    else:
        l2, targets = alphas * (1 - problem.l1_ratio), np.full(len(alphas), target)
        fit = yield from solve_conjugate_gradient(design, l2 * design.weight, targets)
        path = Path(alphas, fit.coef, np.ones(len(alphas), int), 0 * alphas, fit.converged)
    if correlations is None:
        correlations = yield from _correlate_residuals(design, path.coef, target)
    gaps = problem.compute_dual_gaps(path.coef, alphas, correlations[:p], correlations[p + target])
    return replace(path, dual_gaps=gaps)


def _correlate_residuals(
    design: DesignOperator, coef: np.ndarray, target: int, loss: float | None = None
) -> Algorithm[np.ndarray]:
    """Return the mean product of each column of `[X, y]` with `y[:, target] − X @ coef`."""
    residual_map = design.build_residual_map(coef, np.full(coef.shape[1], target))
    return (yield from design.multiply_gram(residual_map, loss)) / -design.weight


def _solve_on_working_set(
    problem: ElasticNetProblem, design: DesignOperator, alphas: np.ndarray, target: int
) -> Algorithm[tuple[Path, np.ndarray | None]]:
    """Return the path, and its `_correlate_residuals` if the last pass has computed them."""
    rows, p, l1 = design.rows, design.rows.n_features, alphas * problem.l1_ratio
    scale = np.sqrt(design.gram_diagonal / design.weight)
    tolerances = max(problem.tol, 1e-13) * scale[p + target] * scale[:p, None]
    tolerances *= design.typical_fractions[p + target]
    working_set = np.empty(0, np.intp)
    path = Path(alphas, np.zeros((p, len(alphas))), np.zeros(len(alphas), int), 0 * l1, True)
    while True:
        correlations = yield from _correlate_residuals(design, path.coef, target)
        dual = correlations[:p] if problem.positive else np.abs(correlations[:p])
        violation_count = int(np.delete((dual > l1 + tolerances).any(axis=1), working_set).sum())
        if violation_count == 0 or not path.converged:
            return path, correlations
        is_active = path.coef.any(axis=1)
        candidates = np.flatnonzero((dual > _CANDIDATE_THRESHOLD * l1).any(axis=1) & ~is_active)
        violations = (dual[candidates] - l1).max(axis=1) / scale[candidates]
        added_count = max(_INITIAL_WORKING_SET_SIZE, is_active.sum())
        added = candidates[np.argsort(-violations, kind="stable")[:added_count]]
        working_set = np.union1d(np.flatnonzero(is_active), added)
        select = partial(_select_working_set, working_set, target)
        working_rows = rows.map(select, n_features=len(working_set), n_targets=1)
        expected_size = max(len(working_set), violation_count / 4)
        if (rows.sparse and expected_size > _MAX_SPARSE_WORKING_SET_SIZE) or is_wide(working_rows):
            return (yield from _solve_by_lbfgs(problem, design, path, target)), None
        subpath = yield from problem.fit_path(alphas, 1.0, working_rows, path.coef[working_set, 0])
        path.coef[working_set] = subpath.coef
        path = replace(subpath, coef=path.coef, n_iters=path.n_iters + subpath.n_iters)


def _solve_by_lbfgs(
    problem: ElasticNetProblem, design: DesignOperator, path: Path, target: int
) -> Algorithm[Path]:
    """Continue from `path`, whose arrays are updated in place."""
    p, mean_squares, converged = len(path.coef), design.gram_diagonal / design.weight, True
    # `problem.tol` bounds a gradient. Its default maps to the iterative solvers' distance of 1e-4.
    tol = max(problem.tol, min(1e-4, 1e6 * problem.tol), 1e-9)
    gradient_tol = max(problem.tol, 1e-13) * np.sqrt(mean_squares[p + target])
    for k, alpha in enumerate(path.alphas):
        l2 = alpha * (1 - problem.l1_ratio)
        solution, _ = yield from minimize(
            _build_smooth_objective(design, l2, target), path.coef[:, max(k - 1, 0)],
            l1=alpha * problem.l1_ratio, curvature=(mean_squares[:p] + l2) * (mean_squares[:p] > 0),
            tol=tol, max_iter=problem.max_iter, positive=problem.positive,
            gradient_tol=gradient_tol,
        )  # fmt: skip
        path.coef[:, k] = solution.x
        path.n_iters[k] += solution.n_iter
        converged &= solution.converged
    return replace(path, converged=converged)


def _build_smooth_objective(
    design: DesignOperator, l2: float, target: int
) -> Callable[[np.ndarray], Algorithm[tuple[float, np.ndarray]]]:
    """Return the function that gives the value and gradient without the L1 penalty."""
    value: float | None = None

    def evaluate(coef: np.ndarray) -> Algorithm[tuple[float, np.ndarray]]:
        nonlocal value
        correlations = (yield from _correlate_residuals(design, coef[:, None], target, value))[:, 0]
        gradient = l2 * coef - correlations[: len(coef)]
        value = float(np.einsum("j,j", coef, gradient) + correlations[len(coef) + target]) / 2
        return value, gradient

    return evaluate


def _select_working_set(working_set: np.ndarray, target: int, block: Block) -> Block:
    take = block.device.take_columns
    return replace(block, X=take(block.X, working_set), y=take(block.targets, np.array([target])))
