"""The regression of each column on the factors alone, by preconditioned conjugate gradients."""

from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._solvers.fixed_effects.normal_equations import NormalEquations

# Relative to a column's norm, a residual below this is the rounding error of its level sums.
_MIN_RELATIVE_RESIDUAL = 1e-13
# Well connected factors shrink the squared residual faster than this in each iteration.
_SLOW_RATE = 0.2


class Absorption(NamedTuple):
    """`effects` has a row for each level, and a column for each right-hand side."""

    effects: np.ndarray
    iteration_count: int
    converged: bool


def _dot_columns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("jk,jk->k", a, b)


def absorb_factors(
    equations: NormalEquations,
    sums: np.ndarray,
    sum_of_squares: np.ndarray,
    tol: float,
    max_iter: int,
) -> Algorithm[Absorption]:
    """Solve for the effects, given the centered columns' weighted `sums` by level.

    A column has converged when the norm of its preconditioned residual is below `tol` times that
    of the part that the factors do not explain. The diagonal preconditioner is replaced by a
    stronger one as soon as progress is slow.
    """
    first_weights, size = equations.first_weights[:, None], len(equations.first_weights)
    first_sums, solutions = sums[:size], np.zeros((len(sums) - size, sums.shape[1]))
    means = first_sums / first_weights
    if size == len(sums):
        return Absorption(means, 0, True)
    residuals = sums[size:] - (yield from equations.sum_by_others(means, solutions))
    unexplained = sum_of_squares - _dot_columns(means, first_sums)
    floors, other_weights = (
        _MIN_RELATIVE_RESIDUAL**2 * sum_of_squares,
        equations.other_weights[:, None],
    )
    active, directions, rho = np.arange(len(floors)), 0 * residuals, np.full(len(floors), np.inf)
    precondition, may_switch = None, True
    for iteration in range(max_iter + 1):
        steps = precondition(residuals) if precondition else residuals / other_weights
        previous_rho, rho = rho, _dot_columns(residuals, steps)
        is_active = rho > np.maximum(tol**2 * unexplained, floors)[active]
        if not is_active.all():
            active, rho, previous_rho, residuals, steps, directions = (
                array.compress(is_active, axis=-1)
                for array in (active, rho, previous_rho, residuals, steps, directions)
            )
        if len(active) == 0 or iteration == max_iter:
            break
        if may_switch and (rho > _SLOW_RATE * previous_rho).any():
            may_switch, precondition = False, equations.build_preconditioner()
            if precondition:
                steps = precondition(residuals)
                previous_rho, rho = np.inf * rho, _dot_columns(residuals, steps)
        directions = steps + rho / previous_rho * directions
        products = yield from equations.multiply_schur(directions)
        curvatures = _dot_columns(directions, products)
        lengths = np.divide(rho, curvatures, out=0 * rho, where=curvatures > 0)
        solutions[:, active] += lengths * directions
        residuals -= lengths * products
        unexplained[active] -= lengths * rho
    means -= (yield from equations.sum_by_first(solutions)) / first_weights
    return Absorption(np.vstack([means, solutions]), iteration, len(active) == 0)
