"""L-BFGS for a smooth convex function, and its orthant-wise form for one plus an L1 penalty.

In one orthant the penalty is linear. So each step applies L-BFGS to the free coordinates, and sets
those that would change sign to zero.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._engine.core.resources import get_spare_memory
from dmlstats._solvers.optimize.line_search import (
    SUFFICIENT_DECREASE,
    IterationCallback,
    Solution,
    compute_backtracking_factor,
)
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices import cpu_device

# The distance to the minimum is only an estimate, so it must be this factor below `tol`.
_SAFETY_FACTOR = 10
# Objective values with a smaller relative difference may differ by float32 rounding alone.
_VALUE_NOISE = 1e-6
_MAX_LINE_SEARCH_STEPS = 25
# A gradient below this fraction of the L1 penalty hides no direction that only the penalty decides.
_L1_GRADIENT_FRACTION = 1e-3
# After this many iterations without a lower value or gradient norm, only rounding error is left.
_MAX_ITER_NO_CHANGE = 20
_MIN_CHECKED_VECTOR_BYTES = 2**21
# The vectors of the checkpoints, the line search and a pass, which the history must leave room for.
_WORKING_VECTOR_COUNT = 16


@dataclass(frozen=True)
class _Iterate:
    """A point `z` in coordinates of unit curvature.

    `value` and the minimum-norm `subgradient` include the L1 penalty. `gradient` does not.
    """

    z: np.ndarray
    value: float
    gradient: np.ndarray
    subgradient: np.ndarray


def minimize(
    evaluate: Callable[[np.ndarray], Algorithm[tuple[float, np.ndarray]]],
    start: np.ndarray,
    *,
    l1: np.ndarray | float = 0.0,
    curvature: np.ndarray | float = 1.0,
    tol: float = 1e-4,
    max_iter: int = 1000,
    positive: bool = False,
    l2: np.ndarray | float = 0.0,
    gradient_tol: float = np.inf,
    normalize: Callable[[np.ndarray], np.ndarray] | None = None,
    report: IterationCallback | None = None,
) -> Algorithm[tuple[Solution, float]]:
    """Minimize `evaluate(x) + Σ l1 |x|`, for x ≥ 0 if `positive`. Also return the minimum value.

    `evaluate` returns the smooth term's value and gradient; a value that is not finite shortens the
    step. `curvature` approximates the diagonal of its Hessian, and a coordinate with zero curvature
    stays at `start`. `tol` bounds the relative distance to the minimum, with each coordinate scaled
    to unit curvature. That distance is estimated as the gradient norm over the lowest curvature
    observed.

    The steps may have missed a much flatter direction, as with nearly collinear features. So the
    iteration also continues until the curvature `l2`, which an L2 penalty guarantees, bounds the
    distance. Without that, each scaled gradient must be below `gradient_tol` and far below `l1`.
    `normalize` minimizes the penalties along the directions in which the loss is constant.
    """
    # The iterates have only the coordinates that move.
    curvature = np.broadcast_to(curvature, start.shape).ravel()
    moving = slice(None) if (curvature > 0).all() else np.flatnonzero(curvature > 0)

    def take_moving(values: np.ndarray | float) -> np.ndarray:
        return np.broadcast_to(values, start.shape).ravel()[moving]

    scale = np.sqrt(curvature[moving])
    inverse_scale = 1 / scale
    scaled_l2, scaled_l1 = take_moving(l2) * inverse_scale**2, None
    # The coordinates that a step may not take across zero. None skips that work if there are none.
    is_constrained = None
    gradient_tols: np.ndarray | float = gradient_tol
    if positive or take_moving(l1).any():
        scaled_l1 = take_moving(l1) * inverse_scale
        is_constrained = positive | (scaled_l1 > 0)
        gradient_tols = np.minimum(
            gradient_tol, np.where(scaled_l1 > 0, _L1_GRADIENT_FRACTION * scaled_l1, np.inf)
        )

    def restore_scale(z: np.ndarray) -> np.ndarray:
        x = start.astype(np.float64, "C")
        x.ravel()[moving] = z * inverse_scale
        return x

    def evaluate_iterate(z: np.ndarray) -> Algorithm[_Iterate]:
        x = restore_scale(z)
        if normalize is not None:
            z = take_moving(x := normalize(x)) * scale
        value, gradient = yield from evaluate(x)
        return _build_iterate(
            z, float(value), take_moving(gradient), inverse_scale, scaled_l1, positive
        )

    def is_within_tolerance(iterate: _Iterate) -> bool:
        max_distance = tol * np.abs(iterate.z).max(where=scaled_l2 > 0, initial=0)
        unpenalized_tols = np.maximum(max_distance / _SAFETY_FACTOR, gradient_tols)
        max_gradient = np.where(scaled_l2 > 0, max_distance * scaled_l2, unpenalized_tols)
        return bool((np.abs(iterate.subgradient) <= max_gradient).all())

    current = yield from evaluate_iterate(take_moving(start) * scale)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(
        maxlen=_choose_history_length(start.size, scale.nbytes)
    )
    curvatures: deque[float] = deque(maxlen=50)
    older_checkpoint = checkpoint = current
    n_iter, stalled_count, min_value, min_gradient_norm = 0, 0, np.inf, np.inf
    while True:
        gradient_norm = _compute_norm(current.subgradient)
        # The path from a much older iterate follows the flat directions, which converge last.
        min_curvature = (
            min(*curvatures, _compute_secant_curvature(current, older_checkpoint), 1)
            if curvatures
            else 1e-6
        )
        z_norm = max(_compute_norm(current.z), 1e-4 * np.sqrt(abs(current.value)))
        error = gradient_norm / (max(min_curvature, 1e-14) * z_norm) if gradient_norm else 0.0
        has_improved = current.value < min_value or gradient_norm < min_gradient_norm
        stalled_count = 0 if has_improved else stalled_count + 1
        min_value = min(current.value, min_value)
        min_gradient_norm = min(gradient_norm, min_gradient_norm)
        is_stationary = is_within_tolerance(current)
        is_converged = is_stationary and _SAFETY_FACTOR * error <= tol
        if is_converged or n_iter == max_iter or stalled_count == _MAX_ITER_NO_CHANGE:
            break
        if report and history and report(last := Solution(restore_scale(current.z), n_iter, True)):
            return last, current.value
        direction = _compute_direction(current, history, is_constrained)
        trial = yield from _search_line(evaluate_iterate, current, direction, is_constrained)
        if trial is None:
            if not history:
                break
            history.clear()
            continue
        n_iter += 1
        history.append((trial.z - current.z, trial.gradient - current.gradient))
        curvatures.append(_compute_secant_curvature(trial, current))
        current = trial
        if n_iter.bit_count() == 1:
            older_checkpoint, checkpoint = checkpoint, current
    x = restore_scale(current.z)
    is_stationary |= n_iter < max_iter and bool((abs(current.subgradient) <= gradient_tols).all())
    return Solution(x, n_iter, bool(error <= tol and is_stationary)), current.value


def _choose_history_length(coordinate_count: int, vector_bytes: int) -> int:
    """Return how many pairs of vectors to store. Call it after a pass has filled the caches."""
    if coordinate_count <= 20_000:
        return 30
    if vector_bytes < _MIN_CHECKED_VECTOR_BYTES:
        return 10
    spare_vectors = get_spare_memory(cpu_device()) // vector_bytes - _WORKING_VECTOR_COUNT
    return min(max(spare_vectors // 2, 3), 10)


def dot(*vectors: np.ndarray) -> float:
    """Return the sum of the elementwise product, without BLAS: its threads would slow a pass."""
    return float(np.einsum(",".join("i" * len(vectors)), *vectors))


def _compute_norm(vector: np.ndarray) -> float:
    return dot(vector, vector) ** 0.5


@ignore_fp_errors
def _build_iterate(
    z: np.ndarray,
    value: float,
    gradient: np.ndarray,
    inverse_scale: np.ndarray,
    l1: np.ndarray | None,
    positive: bool,
) -> _Iterate:
    gradient = gradient * inverse_scale
    if l1 is None:
        return _Iterate(z, value, gradient, gradient)
    at_zero = np.minimum(gradient + l1, 0) + (0 if positive else np.maximum(gradient - l1, 0))
    subgradient = np.where(z == 0, at_zero, gradient + np.copysign(l1, z))
    return _Iterate(z, value + dot(l1, np.abs(z)), gradient, subgradient)


def _compute_secant_curvature(a: _Iterate, b: _Iterate) -> float:
    """Return the mean curvature between two iterates, or 1 if rounding made it nonpositive."""
    step = a.z - b.z
    product = dot(step, a.gradient - b.gradient)
    return product / dot(step, step) if product > 0 else 1.0


def _compute_direction(
    current: _Iterate,
    history: Iterable[tuple[np.ndarray, np.ndarray]],
    is_constrained: np.ndarray | None,
) -> np.ndarray:
    z, subgradient = current.z, current.subgradient
    if is_constrained is None:
        return _apply_inverse_hessian(-subgradient, history)
    free = np.flatnonzero((z != 0) | (subgradient != 0) | ~is_constrained)
    direction = np.zeros(len(z))
    direction[free] = _apply_inverse_hessian(
        -subgradient[free], [(s[free], y[free]) for s, y in history]
    )
    direction[is_constrained & (z == 0) & (direction * subgradient > 0)] = 0
    return direction


def _apply_inverse_hessian(
    vector: np.ndarray, history: Iterable[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Run the two-loop recursion in place, for pairs of a step s and its gradient change y."""
    pairs = [(s, y, sy) for s, y in history if (sy := dot(s, y)) > 1e-14 * dot(s, s)]
    alphas = []
    for s, y, sy in reversed(pairs):
        alphas.append(dot(s, vector) / sy)
        vector -= alphas[-1] * y
    if pairs:
        _, y, sy = pairs[-1]
        vector *= sy / dot(y, y)
    for (s, y, sy), alpha in zip(pairs, reversed(alphas), strict=True):
        vector += (alpha - dot(y, vector) / sy) * s
    return vector


def _search_line(
    evaluate_iterate: Callable[[np.ndarray], Algorithm[_Iterate]],
    current: _Iterate,
    direction: np.ndarray,
    is_constrained: np.ndarray | None,
) -> Algorithm[_Iterate | None]:
    """Backtrack from the full step, and return the first iterate with a sufficient decrease."""
    step_length = 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        z = current.z + step_length * direction
        if is_constrained is not None:
            z[is_constrained & (z * current.z < 0)] = 0
        step = z - current.z
        predicted_decrease = -dot(current.subgradient, step)
        if _compute_norm(step) <= 1e-15 * _compute_norm(z):
            break
        if not predicted_decrease > 0:  # The projected step is not a descent direction.
            step_length /= 2
            continue
        trial = yield from evaluate_iterate(z)
        change = trial.value - current.value
        if abs(change) <= _VALUE_NOISE * abs(current.value):
            # The values' difference has cancelled. The gradients give it exactly for a quadratic.
            change = dot(trial.gradient - current.gradient, step) / 2 - predicted_decrease
        is_sufficient = change <= -SUFFICIENT_DECREASE * predicted_decrease
        if is_sufficient and np.isfinite(trial.gradient).all():
            return trial
        step_length *= compute_backtracking_factor(change, predicted_decrease, 0.01)
    return None
