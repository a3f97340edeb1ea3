"""Ordinary, ridge and nonnegative least squares from the R factor of `[X, y]`."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.optimize import nnls

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin
from dmlstats._solvers.direct.solver_selection import check_matrix_fits, is_wide, solve_accurately
from dmlstats._solvers.direct.svd import compute_svd, decompose_ridge
from dmlstats._summaries.moments.gram import DISCRETE_MARGIN, Comoments
from dmlstats._summaries.moments.mean_variance import Moments, is_constant_to_rounding
from dmlstats._summaries.moments.qr_factor import MAX_SIZE_RATIO, QRFactor, compute_r_factor

_EPS, _TINY = np.finfo(np.float64).eps, np.finfo(np.float64).tiny


@dataclass(frozen=True)
class LinearFit:
    """Coefficients, with a column for each target, and the moments of `[X, y]`.

    Only a direct solver gives `factor` and `rank`. `gram_error` is the relative error of the Gram
    matrix from which `factor` was computed, or 0 after a QR factorization.
    """

    coef: np.ndarray
    moments: Moments
    factor: QRFactor | None = None
    rank: int = 0
    gram_error: float = 0.0
    converged: bool = True


def compute_intercepts(moments: Moments, coef: np.ndarray) -> np.ndarray:
    """Return the intercept of each column of `coef`, given the moments of `[X, y]`."""
    mean, p = moments.mean, len(coef)
    return mean[p:] - mean[:p] @ coef


def build_shifted_predictor(
    moments: Moments, coef: np.ndarray, has_intercept: bool
) -> tuple[Affine, np.ndarray]:
    """Return the map from X to the predictions minus an origin, and that origin for each target.

    The origin is 0 unless a target is a large integer. `moments` are those of `[X, y]`.
    """
    p, origin = len(coef), find_integer_origin(moments.mean, moments.mean) * has_intercept
    bias = moments.compute_mean_offset(origin)[p:] - moments.mean_remainder[:p] @ coef
    return Affine(moments.mean[:p] * has_intercept, coef, bias * has_intercept), origin[p:]


def compute_residual_sum_of_squares(
    factor: QRFactor, coef: np.ndarray, training: Moments | None
) -> np.ndarray:
    """Return the weighted sum over the rows of `factor`, for each column of `coef`.

    The intercepts are those for the mean of `training`, or 0 if that is None.
    """
    p, mean_offset = len(coef), factor.moments.subtract_mean(training)
    centered_residuals = factor.r_factor[:, p:] - factor.r_factor[:, :p] @ coef
    mean_residuals = mean_offset[p:] - mean_offset[:p] @ coef
    return (centered_residuals**2).sum(axis=0) + factor.weight * mean_residuals**2


def prepare_r_factor(
    factor: QRFactor, p: int, centered: bool, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R factor to solve with, and the norm of each feature's input rounding error."""
    moments = factor.moments
    raw_norms = np.sqrt(moments.compute_sum_of_squares(centered=False))
    factor.check_extreme_rows(p)
    # An extreme row dominates a column's norm, but its rounding does not affect the other rows.
    max_norms = MAX_SIZE_RATIO * factor.typical_sizes * np.sqrt(factor.weight)
    epsilons = np.where(factor.float32_counts[:p], np.finfo(np.float32).eps, np.finfo(dtype).eps)
    input_errors = np.fmin(raw_norms, max_norms)[:p] * epsilons / 2
    if not centered:
        return factor.get_r_factor(False), input_errors
    is_constant = is_constant_to_rounding(
        np.sqrt(moments.sum_of_squares / moments.weight_sum),
        raw_norms / np.sqrt(moments.weight_sum),
    )
    is_constant[p:] = False
    return factor.r_factor * ~is_constant if is_constant.any() else factor.r_factor, input_errors


@dataclass(frozen=True)
class TriangularSystem:
    """`design @ (scale * coef) ≈ targets`, where `design` is triangular with columns of norm 1.

    It has only the features with `is_nonzero`, and `noise` is the rounding error of each.
    `condition_number` is that of the Gram matrix of `design`.
    """

    design: np.ndarray
    targets: np.ndarray
    is_nonzero: np.ndarray
    scale: np.ndarray
    noise: np.ndarray
    condition_number: float

    @classmethod
    def from_r_factor(
        cls, design: np.ndarray, targets: np.ndarray, alpha: float, input_errors: np.ndarray
    ) -> Self:
        is_nonzero = np.asarray(design.any(axis=0))
        p = int(is_nonzero.sum())
        has_zero_rows = len(design) == len(is_nonzero) and not design[~is_nonzero].any()
        if alpha == 0 and has_zero_rows and not is_nonzero.all():  # The rest is still triangular.
            design, targets = design[np.ix_(is_nonzero, is_nonzero)], targets[is_nonzero]
        elif alpha > 0 or not is_nonzero.all():
            stacked = np.hstack([design[:, is_nonzero], targets])
            is_ridge = alpha > 0 and p
            r_factor = _add_ridge_rows(stacked, p, alpha) if is_ridge else compute_r_factor(stacked)
            design, targets = r_factor[:p, :p], r_factor[:p, p:]
        scale = np.linalg.norm(design, axis=0)
        design = design / scale
        # A column with a large mean keeps few digits of its variance, but is not dropped for that.
        noise = np.minimum(input_errors[is_nonzero] / scale, 1e-3) + 64 * _EPS * np.sqrt(p)
        reciprocal = 1.0 if p == 0 else 0.0 if len(design) < p else lapack.dpocon(design, 1.0)[0]
        condition_number = 1 / reciprocal if reciprocal > 0 else np.inf
        return cls(design, targets, is_nonzero, scale, noise, condition_number)

    def solve(self, positive: bool) -> tuple[np.ndarray, int]:
        """Return the minimum-norm or the nonnegative coefficients, and the rank."""
        if len(self.scale) == 0:
            return self.targets[:0], 0
        coef, rank = self._solve_unconstrained()
        if positive:
            max_iter = 30 * len(self.scale)
            scaled = [nnls(self.design, target, maxiter=max_iter)[0] for target in self.targets.T]
            coef = np.transpose(scaled) / self.scale[:, None]
        return coef, rank

    def compute_inverse(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the inverse of `design` on its range, its null space and the error of that."""
        p = len(self.scale)
        if p == 0:
            return np.empty((0, 0)), np.empty((0, 0)), 1.0
        if not self._is_well_conditioned():
            if (deflated := self._deflate()) is not None:
                basic, is_basic, null_space, null_error = deflated
                return (
                    lapack.dtrtri(basic, overwrite_c=True)[0][:, is_basic],
                    null_space,
                    null_error,
                )
            _, values, right = np.linalg.svd(self.design)
            values = np.pad(values, (0, p - len(values)))
            if not (is_resolved := self._find_resolved(values, right)).all():
                inverse = right[is_resolved].T / values[is_resolved]
                return inverse, right[~is_resolved].T, _estimate_null_error(values, is_resolved)
        return lapack.dtrtri(self.design)[0], np.empty((p, 0)), 1.0

    def _solve_unconstrained(self) -> tuple[np.ndarray, int]:
        if not self._is_well_conditioned():
            if (deflated := self._deflate()) is not None:
                basic, is_basic, null_space, null_error = deflated
                coef = (
                    lapack.dtrtrs(basic, self.targets * is_basic[:, None])[0] / self.scale[:, None]
                )
                return self._minimize_norm(coef, null_space, null_error), int(is_basic.sum())
            left, values, right = compute_svd(self.design)
            is_resolved = self._find_resolved(values, right)
            if (rank := int(is_resolved.sum())) < len(self.scale):
                return self._solve_minimum_norm(left, values, right, is_resolved), rank
        return lapack.dtrtrs(self.design, self.targets)[0] / self.scale[:, None], len(self.scale)

    def _solve_minimum_norm(
        self, left: np.ndarray, values: np.ndarray, right: np.ndarray, is_resolved: np.ndarray
    ) -> np.ndarray:
        """Solve from the SVD of a rank-deficient `design`. The norm is that of `coef`, unscaled."""
        coordinates = left[:, is_resolved].T @ self.targets / values[is_resolved, None]
        # Both QR factorizations have their largest rows first, which keeps them accurate.
        if len(values) < len(self.scale):  # The thin SVD has the row space but not the null space.
            order = np.argsort(-self.scale)
            basis, r_factor = np.linalg.qr((right[is_resolved] * self.scale).T[order])
            coef = basis @ solve_triangular(r_factor, coordinates, trans="T", check_finite=False)
            return coef[np.argsort(order)]
        coef = right[is_resolved].T @ coordinates / self.scale[:, None]
        return self._minimize_norm(
            coef, right[~is_resolved].T, _estimate_null_error(values, is_resolved)
        )

    def _minimize_norm(
        self, coef: np.ndarray, null_space: np.ndarray, null_error: float
    ) -> np.ndarray:
        """Remove from `coef` its part in the null space of `design`, which this overwrites."""
        order = np.argsort(self.scale)
        # Dividing by a tiny scale would amplify the rounding error of an independent column.
        is_independent = np.linalg.norm(null_space, axis=1) < null_error
        null_space[is_independent] = 0
        basis = np.linalg.qr((null_space / self.scale[:, None])[order])[0]
        coef[order] -= basis @ (basis.T @ coef[order])
        return coef

    def _deflate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, float] | None:
        """Find the null space without an SVD, if rows of exact zeros account for all of it.

        Returns `design` with unit vectors for those rows' columns, the mask of the other columns,
        an orthonormal basis of the null space, and its error.
        """
        is_basic, p = np.asarray(self.design.any(axis=1)), len(self.scale)
        if len(is_basic) < p or is_basic.all():
            return None
        basic, dependent = np.array(self.design, order="F"), np.flatnonzero(~is_basic)
        basic[:, dependent] = 0
        basic[dependent, dependent] = 1
        reciprocal = lapack.dpocon(basic, 1.0)[0]
        if not reciprocal > 100 * self.noise.max() ** 2:
            return None
        null_space = -lapack.dtrtrs(basic, self.design[:, dependent])[0]
        null_space[dependent, np.arange(len(dependent))] = 1
        null_error = min(640 * _EPS * np.sqrt(p / reciprocal), 1e-4)
        return basic, is_basic, np.linalg.qr(null_space)[0], null_error

    def _is_well_conditioned(self) -> bool:
        return bool(100 * self.condition_number * self.noise.max() ** 2 < 1)

    def _find_resolved(self, values: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return which singular values exceed the noise along their right singular vectors."""
        return values > np.linalg.norm(right * self.noise, axis=1)


def _add_ridge_rows(matrix: np.ndarray, p: int, alpha: float) -> np.ndarray:
    """Return the R factor of `matrix` stacked with √alpha × the first `p` unit vectors."""
    penalty = np.diag(np.sqrt(alpha) * (np.arange(matrix.shape[1]) < p))
    return lapack.dtpqrt(0, min(len(penalty), 16), penalty, matrix)[0]


def _estimate_null_error(values: np.ndarray, is_resolved: np.ndarray) -> float:
    """Return the size below which an entry of a null vector is rounding error."""
    noise = max(values[~is_resolved].max(), 64 * _EPS)
    return float(min(10 * noise / values[is_resolved].min(), 1e-4))


# A mask of the targets that share an alpha, and their system.
type _Systems = list[tuple[np.ndarray, TriangularSystem]]


@dataclass(frozen=True)
class LeastSquaresProblem:
    """Minimize Σ weight × (y − X @ coef − intercept)² + alpha × |coef|², for each target."""

    alpha: np.ndarray | float = 0.0
    fit_intercept: bool = True
    positive: bool = False

    @property
    def needs_square_factor(self) -> bool:
        """Whether the direct solver needs a p×p matrix even for few rows."""
        return bool(self.positive and np.any(self.alpha))

    def fit_direct(self, rows: LazyRows) -> Algorithm[LinearFit]:
        return solve_accurately(rows, self)

    def solve(self, rows: LazyRows, factor: QRFactor) -> LinearFit:
        p = rows.n_features
        if np.any(self.alpha) and len(factor.r_factor) < p and is_wide(rows):
            if not self.needs_square_factor:
                return self._solve_ridge_by_svd(rows, factor)
            hint = "Use fit() instead of partial_fit(), to select an iterative solver."
            check_matrix_fits(p, p, "an exact solution with positive=True", hint)
        return self._solve_systems(rows, factor, self._build_systems(rows, factor), 0.0)

    def try_gram(
        self, rows: LazyRows, comoments: Comoments
    ) -> tuple[Callable[[], LinearFit], float]:
        """Return a function that gives the fit from `comoments`, and its error amplification."""
        factor, error = QRFactor.from_comoments(comoments), comoments.error
        systems = self._build_systems(rows, factor)
        amplification = DISCRETE_MARGIN * max(system.condition_number for _, system in systems)
        if amplification * error >= 1:
            return partial(self._solve_systems, rows, factor, systems, error), np.inf
        fit = self._solve_systems(rows, factor, systems, error)
        intercept_growth = _estimate_intercept_growth(fit) if self.fit_intercept else 1.0
        growth = max(intercept_growth, _estimate_residual_growth(factor, rows.n_features))
        return lambda: fit, amplification * growth

    def _solve_ridge_by_svd(self, rows: LazyRows, factor: QRFactor) -> LinearFit:
        """Solve in the row space of an n×p factor, without a p×p matrix."""
        p = rows.n_features
        r_factor, _ = prepare_r_factor(factor, p, self.fit_intercept, rows.dtype)
        axes, shrinkage, projections = decompose_ridge(r_factor, p, self.alpha)
        coef = axes.T @ (shrinkage.T * projections)
        return LinearFit(coef, factor.moments, factor, int(shrinkage.any(axis=0).sum()))

    def _build_systems(self, rows: LazyRows, factor: QRFactor) -> _Systems:
        p = rows.n_features
        r_factor, errors = prepare_r_factor(factor, p, self.fit_intercept, rows.dtype)
        design, targets = r_factor[:p, :p], r_factor[:p, p:]
        alphas = np.broadcast_to(self.alpha, rows.n_targets)
        return [
            (mask, TriangularSystem.from_r_factor(design, targets[:, mask], alpha, errors))
            for alpha in set(alphas.tolist())
            for mask in [alphas == alpha]
        ]

    def _solve_systems(
        self, rows: LazyRows, factor: QRFactor, systems: _Systems, gram_error: float
    ) -> LinearFit:
        coef, rank = np.zeros((rows.n_features, rows.n_targets)), 0
        for target_mask, system in systems:
            solution, rank = system.solve(self.positive)
            coef[system.is_nonzero[:, None] & target_mask] = solution.ravel()
        return LinearFit(coef, factor.moments, factor, rank, gram_error)


def _estimate_intercept_growth(fit: LinearFit) -> float:
    """Return the factor by which extrapolation to X = 0 amplifies the coefficients' error."""
    moments, p = fit.moments, len(fit.coef)
    std = np.sqrt(moments.sum_of_squares / moments.weight_sum)
    if not (is_varying := std[:p] > 0).any():
        return 1.0
    distances = moments.mean[:p][is_varying] / std[:p][is_varying]
    intercept_scale = np.maximum(abs(compute_intercepts(moments, fit.coef)), std[p:])
    ratios = std[p:] / np.maximum(intercept_scale, _TINY)
    return max(1.0, np.sqrt(distances @ distances / len(distances)) * ratios.max())


def _estimate_residual_growth(factor: QRFactor, p: int) -> float:
    """Return the factor by which errors grow if X explains only a small fraction of a target.

    Partial sums of products with the residual stay small, so their rounding error is only about
    0.05 of the usual.
    """
    total = np.sqrt(factor.moments.sum_of_squares[p:])
    explained = np.linalg.norm(factor.r_factor[:p, p:], axis=0)
    return float(0.05 * np.max(total / np.maximum(explained, _EPS * total + _TINY)))
