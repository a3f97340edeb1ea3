"""The fit of logistic regression and the other generalized linear models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import move_block
from dmlstats._solvers.direct.affine import project_rows
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._solvers.direct.solver_selection import compute_qr_factor, count_rows, is_wide
from dmlstats._solvers.glm.families import CategoricalFamily, NullModel, TweedieFamily
from dmlstats._solvers.glm.likelihood import sum_target_terms
from dmlstats._solvers.glm.newton import WarmStart, minimize_class_shifts, minimize_newton
from dmlstats._solvers.glm.objective import Iterate, Objective
from dmlstats._solvers.glm.warm_start import (
    choose_sample_size,
    compute_warm_start,
    estimate_center,
    run_on_block,
)
from dmlstats._solvers.linear.direct_least_squares import prepare_r_factor
from dmlstats._solvers.optimize.lbfgs import minimize
from dmlstats._solvers.optimize.line_search import IterationCallback, Solution
from dmlstats._solvers.optimize.pivoted_cholesky import (
    NULL_SPACE_TOL,
    scale_to_unit_diagonal,
)
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.moments.gram import Comoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._summaries.rows.row_samples import RowSample, SamplePlan
from dmlstats.devices import cpu_device, cuda_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.large_integers import MIN_LARGE_INTEGER

# Beyond these, the passes of L-BFGS cost less than Hessians: a Gram matrix per pair of classes.
_MAX_NEWTON_COEFFICIENTS, _MAX_NEWTON_SCORES = 1100, 16
# Newton's method takes more without a penalty, since the standard errors need the Hessian, and
# with an L1 penalty below `_MIN_LBFGS_L1`, which L-BFGS cannot resolve.
MAX_UNPENALIZED_COEFFICIENTS, _MIN_LBFGS_L1 = 2048, 1e-8
# By item size: the gradient that features leave which differ by little more than their rounding.
_GRADIENT_TOLS = {4: 1e-8, 8: 1e-10}


@dataclass(frozen=True)
class GlmFit:
    """The scores are `[X − center, 1] @ solution.x.T`.

    After an unpenalized Newton fit, the Hessian of `final_iterate` is the Fisher information. With
    a `basis`, that iterate is in rotated coordinates: x is `final_iterate.x @ basis.T`.
    `target_sums` are the terms of the log-likelihood that depend only on the targets.
    """

    null_model: NullModel
    center: np.ndarray
    solution: Solution
    final_iterate: Iterate | None = None
    basis: np.ndarray | None = None
    target_sums: np.ndarray | None = None


@dataclass(frozen=True)
class GlmProblem:
    """Minimize the mean loss + alpha × (l1_ratio Σ|coef| + (1 − l1_ratio) Σcoef² / 2).

    With `is_loss_summed`, the sum of the losses replaces their mean. With `intercept_scaling`, the
    intercept is the penalized coefficient of a constant feature of that value. `start` has a row of
    coefficients and an intercept for each score, and is the first iterate if it beats the null
    model. `report` is an `IterationCallback` that receives fits.
    """

    family: CategoricalFamily | TweedieFamily
    fit_intercept: bool
    alpha: float
    l1_ratio: float
    is_loss_summed: bool
    tol: float
    max_iter: int
    seed: int = 0
    intercept_scaling: float | None = None
    start: np.ndarray | None = None
    report: Callable[[GlmFit], bool] | None = None

    def __call__(self, rows: LazyRows) -> Algorithm[GlmFit]:
        if (scaling := self.intercept_scaling) is not None:
            rows = rows.map(partial(_append_constant, scaling), n_features=rows.n_features + 1)
            restore = partial(_move_constant_to_intercept, scaling)
            inner = replace(
                self._chain_report(restore), fit_intercept=False, intercept_scaling=None
            )
            return restore((yield from inner(rows)))
        rows = rows.cache()
        unrotated = yield from self._fit(rows)
        if not unrotated.solution.is_collinear or (self.alpha and self.l1_ratio):
            return unrotated
        rows, axes = yield from rotate_features(rows, unrotated.center, self.fit_intercept)
        restore = partial(_undo_rotation, axes, unrotated.center)
        return restore((yield from self._chain_report(restore)._fit(rows)))

    def _chain_report(self, restore: Callable[[GlmFit], GlmFit]) -> "GlmProblem":
        """Return the problem for transformed features, whose fits `restore` converts back."""
        report = self.report
        return replace(self, start=None, report=report and (lambda fit: report(restore(fit))))

    def _fit(self, rows: LazyRows) -> Algorithm[GlmFit]:
        max_features = _MAX_NEWTON_COEFFICIENTS if self.alpha else MAX_UNPENALIZED_COEFFICIENTS
        if is_wide(rows) or rows.n_features >= max_features:
            first_pass = self._fit_null_model(rows, _compute_feature_moments)
            return (yield from self._fit_by_lbfgs(rows, *(yield from first_pass)))
        if rows.is_in_memory:
            rows = yield from count_rows(rows)
        is_stratified = isinstance(self.family, CategoricalFamily)
        plan = SamplePlan(choose_sample_size(rows), rows.n_rows, is_stratified, self.seed)
        null_model, sample = yield from self._fit_null_model(
            rows.with_partition_indices(), partial(RowSample.from_block, plan)
        )
        block = _build_sample_block(sample, null_model, rows.dtype)
        objective = self._build_objective(rows, null_model, estimate_center(block))
        if np.abs(objective.center).max(initial=0) >= MIN_LARGE_INTEGER:
            origin = find_integer_origin(*block.device.compute_min_max(block.X, None))
            if origin.any():
                return (yield from self._fit_from_origin(rows, origin))
        if not _is_newton_cheaper(objective):
            comoments = yield from objective.rows.reduce(_compute_feature_gram, matrix_count=1)
            return (yield from self._fit_by_lbfgs(rows, null_model, comoments.moments, comoments))
        if (start_x := (yield from self._choose_start(objective))) is not None:
            return (yield from self._fit_by_newton(objective, WarmStart(start_x)))
        if sample.complete:
            return run_on_block(block, objective, self._fit_by_newton, WarmStart(objective.null_x))
        # Only for rows in memory does this code run in the process that sampled the first block.
        has_gpu = rows.is_in_memory and sample.gpu_index is not None
        device = cuda_device(sample.gpu_index or 0) if has_gpu else cpu_device()
        with device.make_current():
            start = compute_warm_start(move_block(block, device), objective)
        return (yield from self._fit_by_newton(objective, start))

    def _fit_from_origin(self, rows: LazyRows, origin: np.ndarray) -> Algorithm[GlmFit]:
        """Fit `X − origin`, since a float64 sample of X itself has lost its variance."""
        restore = partial(_undo_shift, origin)
        shifted = rows.map(partial(subtract_origin, origin))
        return restore((yield from self._chain_report(restore)._fit(shifted)))

    def _choose_start(self, objective: Objective) -> Algorithm[np.ndarray | None]:
        """Return `start` about the objective's center, if its value is below the null model's."""
        if self.start is None or self.start.shape != objective.null_x.shape:
            return None
        if not np.isfinite(x := self.start.copy()).all():
            return None
        x[:, -1] = (x[:, -1] + x[:, :-1] @ objective.center) * self.fit_intercept
        x = objective.center_classes(x)
        evaluations = (objective.evaluate(point, False) for point in (x, objective.null_x))
        start, null = yield from run_in_shared_passes(evaluations)
        return x if start.value < null.value else None

    def _build_callback(
        self, objective: Objective, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> IterationCallback | None:
        """Return `report` for a solver whose iterates `convert` turns into the objective's x."""
        if (report := self.report) is None:
            return None
        create_fit = partial(GlmFit, objective.null_model, objective.center)
        return lambda solution: report(create_fit(replace(solution, x=convert(solution.x))))

    def _fit_null_model(
        self, rows: LazyRows, summarize: Callable[[Block], Any]
    ) -> Algorithm[tuple[NullModel, Any]]:
        """Return the model without features, and the result of `summarize` from the same pass."""
        summary: Any = yield from rows.reduce(
            partial(_summarize_all, [self.family.summarize_targets, summarize])
        )
        target_summary, feature_summary = summary.members
        return self.family.fit_null_model(target_summary, self.fit_intercept), feature_summary

    def _build_objective(
        self, rows: LazyRows, null_model: NullModel, center: np.ndarray
    ) -> Objective:
        # Rounded to the features' type, so that float32 kernels subtract it exactly.
        center = (np.nan_to_num(center) * self.fit_intercept).astype(rows.dtype).astype(float)
        alpha = self.alpha / null_model.weight if self.is_loss_summed else self.alpha
        alphas = np.append(np.full(rows.n_features, alpha), 0)
        l1, l2 = alphas * self.l1_ratio, alphas * (1 - self.l1_ratio)
        if null_model.encode_targets is not None:
            rows = rows.map(null_model.encode_targets, n_targets=1)
        return Objective(rows, null_model, center, l1, l2, self.fit_intercept)

    def _fit_by_newton(self, objective: Objective, start: WarmStart) -> Algorithm[GlmFit]:
        start = replace(start, use_float32=start.use_float32 and self.tol >= 1e-5)
        solution = yield from minimize_newton(
            objective, start, self.tol / 10, self.max_iter, report=self._build_callback(objective)
        )
        null_model = objective.null_model
        if objective.is_penalized:
            return GlmFit(null_model, objective.center, solution)
        fisher_model = replace(null_model, loss=null_model.loss._replace(expected=True))
        evaluation = replace(objective, null_model=fisher_model).evaluate(
            solution.x, True, start.use_float32 and solution.converged
        )
        final_iterate, sums = yield from run_in_shared_passes(
            [evaluation, sum_target_terms(null_model.loss, objective.rows)]
        )
        return GlmFit(null_model, objective.center, solution, final_iterate, target_sums=sums)

    def _fit_by_lbfgs(
        self,
        rows: LazyRows,
        null_model: NullModel,
        moments: Moments,
        comoments: Comoments | None = None,
    ) -> Algorithm[GlmFit]:
        """Run L-BFGS on standardized features or, given `comoments`, on whitened ones."""
        objective = self._build_objective(rows, null_model, moments.mean)
        l2, whitening = objective.l2, None
        mean_curvature = null_model.curvatures.mean()
        class_factors = null_model.curvatures[:, None] / mean_curvature
        mean = moments.compute_mean_offset(objective.center)
        # An L1 penalty couples the classes' coefficients, so they must have the same scale.
        factors = np.ones_like(class_factors) if objective.has_l1 else class_factors
        diagonal = factors * mean_curvature * (moments.compute_variance(0) + mean**2) + l2[:-1]
        # Without curvature, a column of zeros is left out of the solver's vectors.
        diagonal[:, (moments.sum_of_squares == 0) & (moments.mean == 0)] = 0
        if comoments is not None and not objective.has_l1:
            gram = mean_curvature * (comoments.products / comoments.weight + np.outer(mean, mean))
            whitening = _compute_whitening(gram + np.diag(l2[:-1]))
            whitened_l2 = np.minimum(l2[:-1] @ whitening**2, 1)
            diagonal, l2 = (
                class_factors * (1 - whitened_l2) + whitened_l2,
                np.append(whitened_l2, 0),
            )
        curvature = np.column_stack([diagonal, null_model.curvatures * self.fit_intercept])
        del moments, mean, diagonal  # For millions of features, these vectors are large.
        # The distance is weighted by the curvature, which is small for a rare class.
        tol = self.tol * max(np.sqrt(class_factors.min()), 1e-3)
        smooth, latest = replace(objective, l1=0 * objective.l1), None

        def undo_whitening(z: np.ndarray) -> np.ndarray:
            return objective.center_classes(_transform_coefficients(whitening, z))

        def evaluate(z: np.ndarray) -> Algorithm[tuple[float, np.ndarray]]:
            nonlocal latest
            latest = yield from smooth.evaluate(undo_whitening(z), False, previous=latest)
            gradient = smooth.compute_smooth_gradient(latest)
            transposed = None if whitening is None else whitening.T
            return latest.value, _transform_coefficients(transposed, gradient)

        gradient_tol = _GRADIENT_TOLS[objective.rows.dtype.itemsize] * np.sqrt(
            objective.value_scale
        )
        if (start := (yield from self._choose_start(objective))) is None:
            start = objective.null_x
        elif whitening is not None:
            start = _transform_coefficients(lapack.dtrtri(whitening)[0], start)
        else:  # A coordinate without curvature would keep its start.
            start = np.where(curvature > 0, start, objective.null_x)
        solution, value = yield from minimize(
            evaluate, start, l1=objective.l1, curvature=curvature, tol=tol,
            max_iter=self.max_iter, l2=l2, gradient_tol=gradient_tol,
            normalize=partial(minimize_class_shifts, objective) if objective.has_l1 else None,
            report=self._build_callback(objective, undo_whitening),
        )  # fmt: skip
        x = undo_whitening(solution.x)
        # A misclassified row has a loss of at least log 2.
        may_be_separable = null_model.classes is not None and not objective.is_penalized
        is_separable = may_be_separable and value < np.log(2) / max(null_model.weight, 1e6)
        solution = Solution(
            x, solution.n_iter, solution.converged and not is_separable, is_separable
        )
        return GlmFit(null_model, objective.center, solution)


def _append_constant(value: float, block: Block) -> Block:
    column = block.device.allocate((block.X.n_rows, 1), block.dtype)
    column[...] = value
    return replace(block, X=block.X.hstack(Columns((column,))))


def _move_constant_to_intercept(value: float, fit: GlmFit) -> GlmFit:
    x = fit.solution.x[:, :-1].copy()
    x[:, -1] *= value
    return GlmFit(fit.null_model, fit.center[:-1], replace(fit.solution, x=x))


def _undo_rotation(axes: np.ndarray, center: np.ndarray, fit: GlmFit) -> GlmFit:
    basis = np.block([[axes, np.zeros((len(axes), 1))], [-fit.center, 1]])
    solution = replace(fit.solution, x=fit.solution.x @ basis.T)
    return replace(fit, center=center, solution=solution, basis=basis)


def _undo_shift(origin: np.ndarray, fit: GlmFit) -> GlmFit:
    center, x = origin + fit.center, fit.solution.x.copy()
    x[:, -1] += x[:, :-1] @ (center - origin - fit.center)
    return replace(fit, center=center, solution=replace(fit.solution, x=x))


def _is_newton_cheaper(objective: Objective) -> bool:
    x = objective.null_x
    if not objective.is_penalized or 0 < objective.l1.max() < _MIN_LBFGS_L1:
        return x.size <= MAX_UNPENALIZED_COEFFICIENTS
    return x.size <= _MAX_NEWTON_COEFFICIENTS and len(x) <= _MAX_NEWTON_SCORES


def _summarize_all(summarizers: list[Callable[[Block], Any]], block: Block) -> SummaryTuple:
    return SummaryTuple(tuple(summarize(block) for summarize in summarizers))


def _compute_feature_moments(block: Block) -> Moments:
    return Moments.from_finite_block(replace(block, y=None))


def _compute_feature_gram(block: Block) -> Comoments:
    return Comoments.from_finite_block(replace(block, y=None), precise=True)


def _build_sample_block(sample: RowSample, null_model: NullModel, dtype: np.dtype) -> Block:
    block = Block(Columns((sample.X,)), Columns((sample.y,)), sample.weights, dtype, True)
    if sample.labels is None or null_model.encode_targets is None:
        return block
    key = Keys(sample.y[:, 0].astype(np.intp), sample.labels.to_numpy(), "y")
    return null_model.encode_targets(replace(block, keys=(key,)))


def _transform_coefficients(matrix: np.ndarray | None, x: np.ndarray) -> np.ndarray:
    """Multiply each row of `x`, without its intercept, by `matrix`. None is the identity."""
    if matrix is None:
        return x
    return np.column_stack([np.einsum("kj,ij->ki", x[:, :-1], matrix), x[:, -1]])


def _compute_whitening(gram: np.ndarray) -> np.ndarray:
    """Return a W for which `W.T @ gram @ W` is the identity outside the null space of `gram`."""
    scaled, scale = scale_to_unit_diagonal(gram)
    np.fill_diagonal(scaled, 1 + 1e-10)
    return lapack.dtrtri(lapack.dpotrf(scaled)[0])[0] / scale[:, None]


def rotate_features(
    rows: LazyRows, center: np.ndarray, centered: bool
) -> Algorithm[tuple[LazyRows, np.ndarray]]:
    """Return `(X − center) @ axes`, with zeros for columns of only rounding error, and `axes`."""
    p, factor = rows.n_features, (yield from compute_qr_factor(rows))
    r_factor, input_errors = prepare_r_factor(factor, p, centered, rows.dtype)
    r_factor = np.pad(r_factor[:p, :p], [(0, max(p - len(r_factor), 0)), (0, 0)])
    # The Jacobi SVD stays accurate for columns with a tiny scale.
    axes = lapack.dgejsv(r_factor, joba=0, jobu=3, jobv=0)[2]
    norms = np.linalg.norm(r_factor, axis=0)
    noise = np.minimum(input_errors, 1e-3 * norms) + 64 * np.finfo(float).eps * norms
    is_resolved = np.linalg.norm(r_factor @ axes, axis=0) > np.linalg.norm(axes.T * noise, axis=1)
    terms = abs(axes) * norms[:, None]
    axes[~is_resolved & (terms < NULL_SPACE_TOL * terms.max(axis=0)) & (terms > 0)] = 0
    return project_rows(rows, center, axes * is_resolved), axes
