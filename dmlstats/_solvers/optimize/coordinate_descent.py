"""Coordinate descent on a Gram matrix, with Newton steps on the active set.

Sweeps identify the nonzero coefficients, but converge slowly if the columns are correlated. With
the signs known, the problem is a linear system, which an updated Cholesky factor solves directly.
"""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel, subroutine

# Keeps the factor regular when the active columns are dependent. A step then follows the null
# vector until a coefficient reaches zero and leaves the active set.
_DAMPING = 1e-12
_RELATIVE_ROUNDING_ERROR = 4e-15


def solve_descent_path(
    gram: np.ndarray,
    start: np.ndarray,
    correlations: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    positive: bool,
    tol: float,
    max_iter: int,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Minimize ½ bᵀ gram b − cᵀ b + Σ l1 |b| + ½ Σ l2 b² for each row of `l1` and `l2`.

    `gram` has a unit diagonal, and `correlations` is c − gram @ start. Each solve starts from
    the previous solution, and ends when no subgradient exceeds `tol`. Returns the solutions, their
    sweep counts, and whether all converged.
    """
    p, coefs, sweep_counts = len(start), np.empty(l1.shape), np.zeros(len(l1), np.int64)
    workspace = np.empty((p, p)), np.empty(p, np.int64), np.vstack([start, np.zeros((3, p))])
    converged = _run_descent(
        gram, correlations, l1, l2, positive, tol, max_iter, *workspace, coefs, sweep_counts
    )
    return coefs, sweep_counts, converged


@kernel
def _run_descent(
    gram: np.ndarray,
    correlations: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    positive: bool,
    tol: float,
    max_iter: int,
    upper: np.ndarray,
    active_set: np.ndarray,
    work: np.ndarray,
    coefs: np.ndarray,
    sweep_counts: np.ndarray,
) -> bool:
    """`upper` is the Cholesky factor for the first `size` columns in `active_set`."""
    p, coef, size, converged = len(correlations), work[0], 0, True
    for k in range(len(coefs)):
        step_l1, step_l2 = l1[k], l2[k]
        if k > 0 and step_l2[0] != l2[k - 1, 0]:
            size = 0
        sweep_cost, is_optimal = 0.0, False
        if k == 0 and coef.any():  # A warm start may need no sweep.
            is_optimal = _is_optimal(correlations, step_l1, step_l2, positive, coef, tol)
        while not is_optimal and sweep_counts[k] < max_iter:
            active_count = _sweep_coordinates(gram, correlations, step_l1, step_l2, positive, coef)
            sweep_counts[k] += 1
            sweep_cost += 4.0 * p
            # Take a Newton step once the sweeps have cost about as much as updating the factor.
            if sweep_cost >= (active_count - size) * active_count / 4:
                size = _update_factor(gram, step_l2, coef, upper, active_set, size, work[1])
                size = _take_newton_steps(
                    gram, correlations, step_l1, step_l2, positive, upper, active_set, size, work
                )
                sweep_cost = 0.0
            is_optimal = _is_optimal(correlations, step_l1, step_l2, positive, coef, tol)
        converged &= is_optimal
        for j in range(p):
            coefs[k, j] = coef[j]
    return converged


@subroutine
def _subtract_multiple(factor: float, values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] -= factor * values[i]


@subroutine
def _sweep_coordinates(
    gram: np.ndarray,
    correlations: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    positive: bool,
    coef: np.ndarray,
) -> int:
    """Minimize along each coordinate in turn, and return the size of the active set."""
    active_count = 0
    for j in range(len(coef)):
        partial_correlation, minimizer = correlations[j] + coef[j], 0.0
        # The margin keeps the first solution of a path exactly zero.
        if (partial_correlation if positive else abs(partial_correlation)) > l1[j] * (1 + 1e-12):
            minimizer = (partial_correlation - np.copysign(l1[j], partial_correlation)) / (
                1 + l2[j]
            )
            active_count += 1
        if minimizer != coef[j]:
            _subtract_multiple(minimizer - coef[j], gram[j], correlations)
            coef[j] = minimizer
    return active_count


@subroutine
def _is_optimal(
    correlations: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    positive: bool,
    coef: np.ndarray,
    tol: float,
) -> bool:
    max_violation, total_tol = 0.0, tol
    for j in range(len(coef)):
        if coef[j] == 0:
            violation = (correlations[j] if positive else abs(correlations[j])) - l1[j] * (
                1 + 2e-12
            )
        else:
            violation = abs(correlations[j] - l2[j] * coef[j] - np.copysign(l1[j], coef[j]))
        max_violation = max(max_violation, violation)
        total_tol += _RELATIVE_ROUNDING_ERROR * (abs(coef[j]) + abs(correlations[j]))
    return max_violation <= total_tol


@subroutine
def _solve_lower(upper: np.ndarray, size: int, values: np.ndarray) -> None:
    for i in range(size):
        values[i] /= upper[i, i]
        _subtract_multiple(values[i], upper[i][i + 1 : size], values[i + 1 : size])


@subroutine
def _drop_zeros(coef: np.ndarray, upper: np.ndarray, active_set: np.ndarray, size: int) -> int:
    """Remove the columns with a zero coefficient from the factor, and return its new size."""
    for index in range(size - 1, -1, -1):
        if coef[active_set[index]] != 0:
            continue
        size -= 1
        for i in range(size + 1):
            for k in range(max(index, i - 1), size):
                upper[i, k] = upper[i, k + 1]
        for i in range(index, size):  # Givens rotations restore the triangular form.
            active_set[i] = active_set[i + 1]
            top, bottom = upper[i][i:size], upper[i + 1][i:size]
            radius = np.hypot(top[0], bottom[0])
            cos, sin = top[0] / radius, bottom[0] / radius
            for k in range(len(top)):
                top[k], bottom[k] = cos * top[k] + sin * bottom[k], cos * bottom[k] - sin * top[k]
    return size


@subroutine
def _update_factor(
    gram: np.ndarray,
    l2: np.ndarray,
    coef: np.ndarray,
    upper: np.ndarray,
    active_set: np.ndarray,
    size: int,
    column: np.ndarray,
) -> int:
    """Update the Cholesky factor to that of the active set, and return its size."""
    size = _drop_zeros(coef, upper, active_set, size)
    for j in range(len(coef)):
        is_in_factor = False
        for index in range(size):
            is_in_factor |= active_set[index] == j
        if is_in_factor or coef[j] == 0:
            continue
        for index in range(size):
            column[index] = gram[j, active_set[index]]
        _solve_lower(upper, size, column)
        pivot = 1 + l2[j] + _DAMPING
        for index in range(size):
            upper[index, size] = column[index]
            pivot -= column[index] * column[index]
        upper[size, size], active_set[size] = np.sqrt(max(pivot, _DAMPING)), j
        size += 1
    return size


@subroutine
def _take_newton_steps(
    gram: np.ndarray,
    correlations: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    positive: bool,
    upper: np.ndarray,
    active_set: np.ndarray,
    size: int,
    work: np.ndarray,
) -> int:
    """Minimize for the current signs, dropping each coefficient that reaches zero."""
    coef, residual, step, change = work[0], work[1], work[2], work[3]
    while True:
        for index in range(size):
            j = active_set[index]
            step[index] = residual[index] = (
                correlations[j] - l2[j] * coef[j] - np.copysign(l1[j], coef[j])
            )
        _solve_lower(upper, size, step)
        for j in range(len(change)):
            change[j] = 0
        for index in range(size - 1, -1, -1):
            row, solved, total = upper[index][index + 1 : size], step[index + 1 :], step[index]
            for k in range(len(row)):
                total -= row[k] * solved[k]
            step[index] = total / upper[index, index]
            _subtract_multiple(step[index], gram[active_set[index]], change)
        predicted_decrease = curvature = 0.0
        for index in range(size):
            j = active_set[index]
            predicted_decrease += residual[index] * step[index]
            curvature += step[index] * (l2[j] * step[index] - change[j])
        if not 0 < predicted_decrease < np.inf:
            return size
        # The curvature comes from `gram`, so an inaccurate factor cannot increase the objective.
        step_length, blocking = predicted_decrease / max(predicted_decrease, curvature), -1
        for index in range(size):
            j = active_set[index]
            if (positive or l1[j] > 0) and coef[j] * (coef[j] + step_length * step[index]) < 0:
                step_length, blocking = -coef[j] / step[index], j
        for index in range(size):
            coef[active_set[index]] += step_length * step[index]
        _subtract_multiple(-step_length, change, correlations)
        if blocking < 0:
            return size
        coef[blocking] = 0
        size = _drop_zeros(coef, upper, active_set, size)
