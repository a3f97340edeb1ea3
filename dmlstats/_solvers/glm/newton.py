"""Newton's method with a backtracking line search, in which an accepted step costs one pass.

A Hessian costs several times as much as a gradient. So if a sample has given a reliable Hessian
approximation, the steps use that, with BFGS updates, as long as they contract quickly. Otherwise a
pass computes the exact Hessian: in every iteration or, if it is expensive, whenever the contraction
has slowed, and to confirm convergence.
"""

__lazy_modules__ = ["dmlstats._solvers.optimize.coordinate_descent"]

from dataclasses import dataclass

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._solvers.glm.objective import Iterate, Objective
from dmlstats._solvers.optimize.coordinate_descent import solve_descent_path
from dmlstats._solvers.optimize.line_search import (
    SUFFICIENT_DECREASE,
    IterationCallback,
    Solution,
    compute_backtracking_factor,
    step_to_first_zero,
)
from dmlstats._solvers.optimize.pivoted_cholesky import (
    PivotedCholesky,
    are_spectrally_close,
    scale_to_unit_diagonal,
)

_MAX_LINE_SEARCH_STEPS = 40
# A Hessian approximation is dropped once a step is longer than this fraction of the previous one.
_MAX_CONTRACTION = 0.4
# An expensive Hessian is reused for one step per this many coefficients, which costs as much.
_COEFFICIENTS_PER_REUSE = 16
# A short step does not prove convergence while the Hessian changes by this factor per iteration.
_MAX_HESSIAN_CHANGE = 1.25
# After this many iterations without a lower predicted decrease, only rounding error is left.
_MAX_ITER_NO_CHANGE = 8
# The relative rounding error of the value.
_FLOAT32_VALUE_NOISE, _FLOAT64_VALUE_NOISE = 1e-6, 1e-12
# The relative predicted decreases below which slow progress shows the limit of float32, an
# unbounded objective, and the limit of float64.
_FLOAT32_LIMIT, _UNBOUNDED_LIMIT, _FLOAT64_LIMIT = 1e-9, 1e-11, 1e-18
# Along linearly dependent features, rounding leaves a gradient below this.
_MAX_NULL_GRADIENT = 1e-13
# For a unit diagonal, a curvature above this is not rounding error.
_MIN_RESOLVED_CURVATURE = 1e-9
# In the null space, the terms of the penalty's gradient must cancel to this fraction.
_PENALTY_GRADIENT_TOL = 1e-4
# Dependent features with a larger standard deviation are checked with a QR factorization.
_MAX_DEPENDENT_STD = 1e10
# Keeps rounding error from moving x along directions in which the objective is constant.
_DAMPING = 1e-13
_MAX_SWEEPS = 1000


@dataclass(frozen=True)
class HessianApproximation:
    """The Hessian of a sample of the rows, and a basis of its null space as columns."""

    hessian: np.ndarray
    null_space: np.ndarray

    def has_null_gradient(self, iterate: Iterate, value_scale: float) -> bool:
        """Return whether the gradient has a component in the null space, as for a rare category."""
        gradient = iterate.gradient.ravel()
        return bool(
            gradient[self.hessian.diagonal() == 0].any()
            or (np.abs(gradient @ self.null_space) > 1e-9 * np.sqrt(value_scale)).any()
        )


@dataclass(frozen=True)
class WarmStart:
    """The first iterate. The null model replaces it if its value is not below `max_value`."""

    x: np.ndarray
    approximation: HessianApproximation | None = None
    use_float32: bool = False
    max_value: float = np.inf


def minimize_newton(
    objective: Objective,
    start: WarmStart,
    tol: float,
    max_iter: int,
    is_rough: bool = False,
    report: IterationCallback | None = None,
) -> Algorithm[Solution]:
    """Minimize until x is within `tol`, relative to its largest standardized coefficient.

    Steps are also short while an outlier, or a category with one outcome, has all the curvature
    in some direction and is losing it. Unless `is_rough`, that is ruled out before returning.
    """
    current = yield from _evaluate_start(objective, start)
    use_float32, may_reuse = current.use_float32, objective.has_expensive_hessian
    hessian, score_scale = current.hessian, objective.null_model.score_scale
    if hessian is None and start.approximation:
        hessian = start.approximation.hessian
    first_exact = previous_exact = None  # The first is without the penalty, the previous with it.
    previous_length, min_decrease, stalled_count, hessian_age = np.inf, np.inf, 0, 0
    for n_iter in range(1, max_iter + 1):
        assert hessian is not None
        is_exact, regularized = current.hessian is not None, objective.regularize_hessian(hessian)
        if first_exact is None:
            feature_scales = _compute_feature_scales(regularized, current.x.shape)
            first_exact = current.hessian
        step, null_space = _compute_step(objective, current, hessian, regularized)
        predicted_decrease = objective.predict_decrease(current, step)
        length = np.abs(step * feature_scales).max()
        contraction, previous_length = length / previous_length, length or np.inf
        x_norm = max(np.abs(current.x * feature_scales)[:, :-1].max(initial=0), 0.01 * score_scale)
        if first_exact is None:
            # The last step is taken without a pass, and leaves about this fraction of its length.
            remaining = 1 if n_iter == 1 else min(max(2 * contraction, 0.1), 1)
            is_done = is_short = remaining * length <= tol * min(x_norm, 10 * score_scale)
        else:
            is_short = length <= tol * x_norm
            is_done = is_short and is_rough
        has_lost_curvature = False
        if first_exact is not None and is_exact and not is_done:
            decrease = predicted_decrease / (objective.value_scale + abs(current.value))
            stalled_count = stalled_count + 1 if min_decrease <= decrease < _UNBOUNDED_LIMIT else 0
            min_decrease, is_slow = min(decrease, min_decrease), contraction > 0.5
            use_float32 = use_float32 and bool(decrease > _FLOAT32_LIMIT or not is_slow)
            if is_short or (is_slow and decrease < _FLOAT64_LIMIT):
                is_done = previous_exact is not None and are_spectrally_close(
                    regularized, previous_exact, _MAX_HESSIAN_CHANGE, 1e-12
                )
                if not is_done and (may_reuse or previous_exact is None):
                    max_change = (_MAX_HESSIAN_CHANGE - 1) / 2
                    is_done = not (yield from objective.count_changed_scores(step, max_change))
            has_lost_curvature = objective.may_be_unbounded and bool(
                step.ravel() @ first_exact @ step.ravel() > 1e4 * predicted_decrease
            )
            if has_lost_curvature and is_slow and not is_done and decrease < _UNBOUNDED_LIMIT:
                return Solution(current.x, n_iter, False, is_unbounded=True)
            previous_exact = regularized
        if is_done:
            if is_rough or not null_space.size:
                return Solution(current.x + step, n_iter, True)
            return _check_singular_optimum(
                objective, current, step, n_iter, null_space, first_exact
            )

        trial, hessian_age = None, 0 if is_exact else hessian_age + 1
        is_recent = first_exact is not None and hessian_age * _COEFFICIENTS_PER_REUSE < step.size
        is_reused = may_reuse and is_recent
        if stalled_count < _MAX_ITER_NO_CHANGE and (is_exact or is_reused or contraction < 1):
            with_hessian = is_short or (
                not is_reused and (is_exact or contraction > _MAX_CONTRACTION)
            )
            trial = yield from _search_line(
                objective, current, step, predicted_decrease, bool(with_hessian), use_float32
            )
        if trial is None and is_exact:
            return Solution(current.x, n_iter, False, is_unbounded=has_lost_curvature)
        if trial is None:
            trial = yield from objective.evaluate(current.x, True, use_float32, current)
        hessian = _update_bfgs(hessian, current, trial) if trial.hessian is None else trial.hessian
        current, use_float32 = trial, trial.use_float32
        if report and n_iter < max_iter and report(reached := Solution(current.x, n_iter, True)):
            return reached
    return Solution(current.x, max_iter, False)


def _evaluate_start(objective: Objective, start: WarmStart) -> Algorithm[Iterate]:
    iterate = yield from objective.evaluate(start.x, start.approximation is None, start.use_float32)
    if not iterate.value < start.max_value:  # Some rows outside the sample have a huge loss.
        iterate = yield from objective.evaluate(objective.null_x, True, start.use_float32)
    elif start.approximation and start.approximation.has_null_gradient(
        iterate, objective.value_scale
    ):
        iterate = yield from objective.evaluate(iterate.x, True, start.use_float32)
    if not np.isfinite(iterate.value):
        raise ValueError(
            "The loss is not finite at coef=0: some predicted means are <= 0 or overflow. Set "
            "link='log' and fit_intercept=True, and check offset."
        )
    return iterate


def _compute_step(
    objective: Objective, current: Iterate, hessian: np.ndarray, regularized: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step to the minimum of the quadratic model, and that model's null space."""
    if objective.has_l1:
        return compute_proximal_step(objective, current, hessian, regularized)
    factor = PivotedCholesky.from_matrix(regularized)
    step = factor.solve(-objective.compute_smooth_gradient(current).ravel())
    return objective.center_classes(step.reshape(current.x.shape)), factor.compute_null_space()


def _compute_feature_scales(hessian: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return each column's root mean square, with the rows weighted by their curvatures."""
    diagonal = np.maximum(hessian.diagonal().reshape(shape), np.finfo(float).tiny)
    return np.sqrt(diagonal) / np.sqrt(diagonal[:, -1:])


def _search_line(
    objective: Objective,
    current: Iterate,
    step: np.ndarray,
    predicted_decrease: float,
    with_hessian: bool,
    use_float32: bool,
) -> Algorithm[Iterate | None]:
    """Backtrack until the decrease is sufficient. A step without the exact Hessian gets one try."""
    # This depends on the input's type, since the switch from float32 to float64 changes the value.
    noise = _FLOAT32_VALUE_NOISE if objective.rows.dtype == np.float32 else _FLOAT64_VALUE_NOISE
    max_increase, step_length = noise * (objective.value_scale + abs(current.value)), 1.0
    for _ in range(1 if current.hessian is None else _MAX_LINE_SEARCH_STEPS):
        x = current.x + step_length * step
        trial = yield from objective.evaluate(x, with_hessian, use_float32, current)
        change, decrease = trial.value - current.value, step_length * predicted_decrease
        if change <= max_increase - SUFFICIENT_DECREASE * decrease:
            return trial
        step_length *= compute_backtracking_factor(change, decrease, 0.1)
    return None


def _update_bfgs(hessian: np.ndarray, current: Iterate, trial: Iterate) -> np.ndarray:
    """Return the BFGS update, unless the secant and the model's curvature differ by 4 times."""
    s, y = (trial.x - current.x).ravel(), (trial.gradient - current.gradient).ravel()
    predicted_y = hessian @ s
    observed, predicted = s @ y, s @ predicted_y
    if not 0 < predicted / 4 < observed < 4 * predicted:
        return hessian
    return hessian + np.outer(y, y / observed) - np.outer(predicted_y, predicted_y / predicted)


def _check_singular_optimum(
    objective: Objective,
    current: Iterate,
    step: np.ndarray,
    n_iter: int,
    null_space: np.ndarray,
    first_exact: np.ndarray | None,
) -> Solution:
    """Return the solution after the last, short `step`, where the Hessian has a `null_space`.

    No step has a component in it. That is correct for dependent features. It is not if the gradient
    has one, or if the first exact Hessian had curvature there that the rows have since lost.
    """
    x, is_huge = current.x + step, False
    if first_exact is not None:
        curvatures = np.einsum("ij,ij->j", null_space, first_exact @ null_space)
        if (curvatures > _MIN_RESOLVED_CURVATURE * (first_exact.diagonal() @ null_space**2)).any():
            return Solution(x, n_iter, False, is_unbounded=objective.may_be_unbounded)
        # A large enough value that two features share leaves no gradient, but a QR detects it.
        is_huge = first_exact.diagonal()[null_space.any(axis=1)].max() > _MAX_DEPENDENT_STD**2
    max_gradient = _MAX_NULL_GRADIENT * np.sqrt(objective.value_scale)
    if is_huge or (np.abs(current.gradient.ravel() @ null_space) > max_gradient).any():
        return Solution(x, n_iter, False, is_collinear=True)
    if not objective.has_l1:
        return Solution(_minimize_norm(objective, x, null_space), n_iter, True)
    gradient = objective.compute_penalty_gradient(x).ravel()
    tolerances = _PENALTY_GRADIENT_TOL * abs(gradient) @ abs(null_space)
    return Solution(x, n_iter, bool((abs(gradient @ null_space) <= tolerances).all()))


def _minimize_norm(objective: Objective, x: np.ndarray, null_space: np.ndarray) -> np.ndarray:
    """Return the equivalent x that an L2 penalty selects, even one too weak for the Hessian."""
    basis = np.array([objective.center_classes(vector.reshape(x.shape)) for vector in null_space.T])
    penalized = basis[..., :-1].reshape(len(basis), -1)
    norms = np.maximum(np.linalg.norm(penalized, axis=1), np.finfo(float).tiny)
    coordinates = np.linalg.lstsq(penalized.T / norms, x[:, :-1].ravel())[0] / norms
    return x - np.tensordot(coordinates, basis, 1)


def compute_proximal_step(
    objective: Objective, current: Iterate, hessian: np.ndarray, regularized: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step, and the null space of the Hessian on the active set."""
    x, has_l1 = current.x, objective.l1 > 0
    minimum = minimize_class_shifts(objective, _solve_by_descent(objective, current, regularized))
    l2 = np.tile(objective.l2, len(x))[:, None]
    # For each column of x, the entry of the class with the largest curvature.
    pivots = hessian.diagonal().reshape(x.shape).argmax(axis=0), np.arange(x.shape[1])
    while True:
        basis, loss_basis = _build_active_basis((minimum != 0) | ~has_l1, has_l1, pivots)
        step = minimum - x
        step -= step[pivots] * (len(x) > 1)
        gradient = (current.gradient.ravel() + hessian @ step.ravel()) @ loss_basis
        gradient += objective.compute_penalty_gradient(minimum).ravel() @ basis
        reduced_hessian = loss_basis.T @ hessian @ loss_basis + basis.T @ (l2 * basis)
        factor = PivotedCholesky.from_matrix(reduced_hessian)
        correction = (basis @ factor.solve(-gradient)).reshape(x.shape)
        if step_to_first_zero(minimum, correction, np.sign(minimum) * has_l1) is None:
            return objective.center_classes(minimum - x), basis @ factor.compute_null_space()


def _build_active_basis(
    is_active: np.ndarray, has_l1: np.ndarray, pivots: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis of the active coefficients as columns, and an equivalent one for the loss.

    In each column of a multinomial's x, the pivot class moves only together with all active ones.
    For the loss that equals the opposite move of the inactive classes, whose curvature can be
    computed without cancellation.
    """
    basis, loss_basis = np.eye(is_active.size), np.eye(is_active.size)
    is_in_basis = is_active.copy()
    if len(is_active) > 1:
        indices = np.arange(is_active.size).reshape(is_active.shape)
        basis[indices, indices[pivots]] = is_active
        loss_basis[indices, indices[pivots]] = is_active - 1
        is_in_basis[pivots] &= has_l1
    return basis[:, is_in_basis.ravel()], loss_basis[:, is_in_basis.ravel()]


def _solve_by_descent(objective: Objective, current: Iterate, hessian: np.ndarray) -> np.ndarray:
    x, (gram, scale) = current.x, scale_to_unit_diagonal(hessian)
    gram *= 1 - _DAMPING
    np.fill_diagonal(gram, 1)
    l1, tol = np.tile(objective.l1, (1, len(x))) / scale, 1e-12 * np.sqrt(objective.value_scale)
    gradient = objective.compute_smooth_gradient(current).ravel() / scale
    path = solve_descent_path(
        gram, x.ravel() * scale, -gradient, l1, 0 * l1, False, tol, _MAX_SWEEPS
    )[0]
    return (path / scale).reshape(x.shape)


def minimize_class_shifts(objective: Objective, x: np.ndarray) -> np.ndarray:
    """Add to each column of a multinomial's x the constant that minimizes a penalty with L1.

    It changes no probability, so only the penalty decides it, and a weak penalty is lost in the
    rounding error of the gradient.
    """
    score_count, l1, l2 = len(x), objective.l1, objective.l2
    if score_count == 1:
        return x
    # The best shift is the median of the kinks and of the minima of the parabolas between them.
    l1_over_l2 = np.divide(l1, l2, out=np.full(len(l1), np.finfo(float).max), where=l2 > 0)
    mean_signs = np.arange(-score_count, score_count + 1, 2)[:, None] / score_count
    minima = x.mean(axis=0) * (l2 > 0) + mean_signs * l1_over_l2
    return x - np.median(np.vstack([x, minima]), axis=0) * (l1 > 0)
