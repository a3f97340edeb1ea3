"""Ordinary and ridge least squares by the conjugate gradient method on the normal equations.

A Jacobi preconditioner makes the pass count independent of the columns' scales and densities. But
it also moves the iterates out of the row space of X, along directions that only the penalty
decides. So it is used only if there are few such directions. With a penalty, a strict error bound
then covers them. Without one, the preconditioner is made uniform on the dependent columns.

The Lanczos estimate of the error misses directions that the iteration has not reached, such as the
difference of two nearly equal columns. So a solve also continues until the penalty bounds its
error, or until the residual is too small to hide such a direction.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._solvers.linear.direct_least_squares import LinearFit
from dmlstats._solvers.matrix_free.design_operator import DesignOperator
from dmlstats._solvers.optimize.lbfgs import dot

MAX_PASSES = 5000
# The relative tolerances for the penalty's strict error bound, and for the Lanczos estimate.
_ERROR_BOUND_TOL, _ERROR_ESTIMATE_TOL = 5e-5, 1e-5
# Below this fraction of the initial residual, only rounding error is left.
_MIN_RELATIVE_RESIDUAL = 1e-14
# An alpha below this fraction of the median Gram diagonal is indistinguishable from rounding error.
_MIN_RELATIVE_ALPHA = 1e-9
# Columns with this relative difference leave about that fraction of a standard error in the
# residual. Much below it, the rounding error of the products would hide the difference.
_MIN_COLUMN_DIFFERENCE = 1e-10
_MAX_STORED_RESIDUALS = 64


@dataclass
class _ConjugateGradient:
    """The iteration for one system `(Xᵀ W X + alpha) @ solution = residual`, from zero.

    It may end once the residual is below `residual_floor`. If that is None, the penalty must bound
    the error.
    """

    residual: np.ndarray
    alpha: float
    jacobi_diagonal: np.ndarray | None
    gram_diagonal: np.ndarray
    residual_floor: np.ndarray | float | None
    tol: float = _ERROR_ESTIMATE_TOL

    def __post_init__(self) -> None:
        p, jacobi, diagonal = len(self.residual), self.jacobi_diagonal, self.gram_diagonal
        self.preconditioner = np.ones(p) if jacobi is None else jacobi + self.alpha
        self.solution, self.direction = np.zeros(p), self.residual / self.preconditioner
        # The squared norm of the residual under the inverse preconditioner.
        self.rho = dot(self.residual, self.direction)
        self.inverse_diagonal = np.divide(1, diagonal, out=np.zeros(p), where=diagonal > 0)
        self.initial_squared_norm = dot(self.residual, self.residual, self.inverse_diagonal)
        self.stored_residuals = np.empty((0, p))
        self.step_lengths: list[float] = []
        self.betas: list[float] = []
        self.is_finished = self.converged = self.rho == 0

    def take_step(self, product: np.ndarray) -> None:
        """Do one iteration, given `product = Xᵀ W X @ direction`."""
        if (iteration := len(self.step_lengths)) < len(self.stored_residuals):
            self.stored_residuals[iteration] = self.residual / np.sqrt(self.rho)
        product = product + self.alpha * self.direction
        curvature = dot(self.direction, product)
        if not curvature > 0:
            self.is_finished = True
            return
        step_length = self.rho / curvature
        self.solution += step_length * self.direction
        self.residual -= step_length * product
        # Reorthogonalize, or rounding restores dominant directions, at the cost of a pass each.
        if len(basis := self.stored_residuals[: iteration + 1]):
            coordinates = np.einsum("kj,j->k", basis, self.residual / self.preconditioner)
            self.residual -= np.einsum("k,kj->j", coordinates, basis)
        preconditioned = self.residual / self.preconditioner
        previous_rho, self.rho = self.rho, dot(self.residual, preconditioned)
        self.step_lengths.append(step_length)
        self.betas.append(self.rho / previous_rho)
        self.direction = preconditioned + self.betas[-1] * self.direction
        self.is_finished = self.converged = self._has_converged()

    def _has_converged(self) -> bool:
        # The residual is standardized, so that a column with a tiny scale counts too.
        squared_norm = dot(self.residual, self.residual, self.inverse_diagonal)
        relative_residual = np.sqrt(squared_norm / self.initial_squared_norm)
        if relative_residual > 10 * self.tol:
            return False
        is_rounding_error = relative_residual < _MIN_RELATIVE_RESIDUAL
        max_residual = _ERROR_BOUND_TOL * self.alpha * np.sqrt(dot(self.solution, self.solution))
        if np.sqrt(dot(self.residual, self.residual)) > max_residual and (
            self.residual_floor is None
            or (not is_rounding_error and (np.abs(self.residual) > self.residual_floor).any())
        ):
            return False
        max_error = self.tol * np.sqrt(dot(self.solution, self.solution, self.preconditioner))
        return bool(
            is_rounding_error or np.sqrt(self.rho) <= max_error * self._compute_min_ritz_value()
        )

    def _compute_min_ritz_value(self) -> float:
        """Return the smallest eigenvalue of the tridiagonal Lanczos matrix of the steps."""
        inverse_lengths, betas = 1 / np.array(self.step_lengths), np.array(self.betas[:-1])
        diagonal = inverse_lengths + np.append(0, betas * inverse_lengths[:-1])
        off_diagonal = np.sqrt(betas) * inverse_lengths[:-1]
        return float(eigvalsh_tridiagonal(diagonal, off_diagonal, "i", (0, 0))[0])


def solve_conjugate_gradient(
    design: DesignOperator, alphas: np.ndarray | float, targets: np.ndarray | None = None
) -> Algorithm[LinearFit]:
    """Fit target `targets[k]` with the penalty `alphas[k]`, for all k in shared passes.

    `targets` defaults to all, and a scalar `alphas` applies to each.
    """
    targets = np.arange(design.rows.n_targets) if targets is None else targets
    p, alphas = design.rows.n_features, np.broadcast_to(alphas, len(targets))
    diagonal, coef = design.gram_diagonal[:p], np.zeros((p, len(alphas)))
    if not diagonal.any():
        return LinearFit(coef, design.moments)
    is_unpenalized = alphas <= _MIN_RELATIVE_ALPHA * np.median(diagonal[diagonal > 0])
    jacobi = unpenalized_jacobi = _choose_preconditioner(diagonal, design.n_rows)
    if jacobi is not None and is_unpenalized.any():
        is_tall = design.n_rows > np.count_nonzero(diagonal)
        unpenalized_jacobi = (yield from _equalize_dependent(design, jacobi)) if is_tall else None
    # An extreme target dominates the initial residual. A second solve starts without that term.
    for _ in range(2 if (design.typical_fractions[p + targets] < 1).any() else 1):
        products = yield from design.multiply_gram(design.build_residual_map(coef, targets))
        solvers = [
            _ConjugateGradient(
                -products[:p, k] - alpha * coef[:, k], alpha,
                unpenalized_jacobi if is_unpenalized[k] else jacobi, diagonal,
                _compute_residual_floor(design, alpha, targets[k])
                if is_unpenalized[k] or jacobi is None
                else None,
            )
            for k, alpha in enumerate(alphas)
        ]  # fmt: skip
        yield from _run_solvers(design, solvers)
        coef += np.column_stack([solver.solution for solver in solvers])
    return LinearFit(coef, design.moments, converged=all(solver.converged for solver in solvers))


def _compute_residual_floor(design: DesignOperator, alpha: float, target: int) -> np.ndarray:
    """Return, for each feature, the residual that rounding error accounts for.

    If `alpha` is 0, that includes the rounding of the input, as in the direct solver's rank.
    Columns with extreme rows count at the size of their typical values.
    """
    p, fractions = design.rows.n_features, design.typical_fractions
    norms = np.sqrt(design.gram_diagonal) * fractions
    raw_norms = np.sqrt(design.moments.compute_sum_of_squares(centered=False)) * fractions
    input_error = np.minimum(np.finfo(design.rows.dtype).eps * raw_norms[:p], 1e-3 * norms[:p])
    noise = np.maximum(0 if alpha else input_error, _MIN_COLUMN_DIFFERENCE * norms[:p])
    return np.asarray(noise * norms[p + target] / np.sqrt(design.n_rows))


def _choose_preconditioner(diagonal: np.ndarray, row_count: int) -> np.ndarray | None:
    """Return the Jacobi preconditioner, or None if `diagonal` is too uniform to need one."""
    nonzero = diagonal[diagonal > 0]
    if row_count > len(nonzero):
        floor, min_ratio = nonzero.min(), 4
    else:  # The largest columns span the column space, so the others need no scaling up.
        floor, min_ratio = np.partition(nonzero, -(row_count // 2 + 1))[-(row_count // 2 + 1)], 100
    return np.maximum(diagonal, floor) if nonzero.max() > min_ratio * floor else None


def _equalize_dependent(design: DesignOperator, jacobi: np.ndarray) -> Algorithm[np.ndarray]:
    """Return the preconditioner `jacobi` with one value for all linearly dependent columns.

    The solution has the minimum norm under the preconditioner, which is then also the minimum
    Euclidean norm. A solve for a known random solution recovers it in all the other columns.
    """
    diagonal, scale = design.gram_diagonal[: len(jacobi)], jacobi**-0.5
    expected = np.random.default_rng(0).standard_normal(len(scale)) * scale * (diagonal > 0)
    residual = (yield from design.multiply_gram(expected[:, None]))[:, 0].copy()
    tol = 1e-6 / np.sqrt(np.count_nonzero(diagonal))
    solver = _ConjugateGradient(residual, 0.0, jacobi, diagonal, np.inf, tol)
    yield from _run_solvers(design, [solver])
    is_dependent = np.abs(solver.solution - expected) > 1e-6 * scale
    if not is_dependent.any():
        return jacobi
    return np.where(is_dependent, np.quantile(jacobi[is_dependent], 0.9), jacobi)


def _run_solvers(design: DesignOperator, solvers: list[_ConjugateGradient]) -> Algorithm[None]:
    p = design.rows.n_features
    # Reorthogonalization must cost far less than a pass, in time and in memory.
    capacity = 0 if design.rows.sparse else min(design.n_rows // 4, 2**24 // p) // len(solvers)
    for solver in solvers:
        solver.stored_residuals = np.empty((min(_MAX_STORED_RESIDUALS, capacity), p))
    for _ in range(MAX_PASSES):
        if not (solvers := [solver for solver in solvers if not solver.is_finished]):
            return
        directions = np.column_stack([solver.direction for solver in solvers])
        products = yield from design.multiply_gram(directions)
        for solver, product in zip(solvers, products.T, strict=True):
            solver.take_step(product)
