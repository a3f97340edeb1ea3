"""The fit statistics of ordinary least squares, and the covariance of its coefficients."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import subtract_target_origin
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._solvers.inference.likelihood import Likelihood, compute_normal_log_likelihood
from dmlstats._solvers.inference.sandwich import Sandwich
from dmlstats._solvers.linear.direct_least_squares import (
    LinearFit,
    TriangularSystem,
    build_shifted_predictor,
    compute_residual_sum_of_squares,
    prepare_r_factor,
)
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import (
    Moments,
    get_degrees_of_freedom,
    ignore_fp_errors,
)
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.deferred import assume, deliver_result

_MIN_NULL_ERROR = 1e-9


class MissingStatisticError(ValueError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and `dir` work on a model's lazy statistics."""


def check_weight_sum(
    statistic: str, observation_count: float, parameter_count: int, row_count: int
) -> None:
    """Raise if frequency weights leave no degree of freedom, although the rows would."""
    dof = get_degrees_of_freedom(observation_count, parameter_count)
    if np.isnan(dof) and parameter_count < row_count:
        raise MissingStatisticError(
            f"{statistic} needs sum(sample_weight) to exceed the {parameter_count} "
            f"parameters, but it is {observation_count:g}. Weights are frequencies: scale "
            "them to sum to the number of observations, or pass weight_type='precision'."
        )


def refine_residual_norms(fit: LinearFit, rows: LazyRows) -> Algorithm[LinearFit]:
    """Return `fit` with a factor that gives accurate residual norms. That may take a pass.

    A Gram matrix gives those norms as a difference, which cancels for a nearly perfect fit. The
    coefficients are still accurate, so a pass over the residuals is enough, and cheaper than a QR.
    """
    p, factor = rows.n_features, fit.factor
    if factor is None or fit.gram_error == 0:
        return fit
    residuals = factor.r_factor[:, p:] - factor.r_factor[:, :p] @ fit.coef
    norms = np.linalg.norm(residuals, axis=0)
    term_norms = np.sqrt(
        factor.moments.sum_of_squares[p:] + factor.moments.sum_of_squares[:p] @ fit.coef**2
    )
    # Residuals below the rounding error of the input have no meaning.
    rtol, resolution = (1e-5, 2**-23) if rows.dtype == np.float32 else (1e-8, 2**-52)
    tolerances = rtol * norms + resolution * term_norms
    if (fit.gram_error * term_norms**2 <= tolerances * (2 * norms + tolerances)).all():
        return fit
    to_residuals = partial(
        _replace_with_residuals, *build_shifted_predictor(factor.moments, fit.coef, True)
    )
    residual_rows = rows.map(to_residuals, n_features=rows.n_targets)
    sum_of_squares = (yield from residual_rows.reduce(Moments.from_block)).sum_of_squares
    remainders = np.sqrt(np.maximum(sum_of_squares - (residuals[:p] ** 2).sum(axis=0), 0))
    # This drops the products of different targets' residuals, which no linear model uses.
    r_factor = np.vstack([factor.r_factor[:p], np.pad(np.diag(remainders), [(0, 0), (p, 0)])])
    return replace(fit, factor=replace(factor, r_factor=r_factor))


def compute_residuals(predict: Affine, target_origin: np.ndarray, block: Block) -> Array:
    """Return `predict(X) − (y − target_origin)`."""
    residuals, block = predict.evaluate(block), subtract_target_origin(target_origin, block)
    for columns, panel in block.targets.iterate_panels():
        residuals[:, columns] -= panel
    if not assume(np.isfinite(residuals.sum())):
        block.check_finite()
    return residuals


def _replace_with_residuals(predict: Affine, target_origin: np.ndarray, block: Block) -> Block:
    residuals = compute_residuals(predict, target_origin, block)
    return replace(block, X=Columns((residuals,)), y=None, dtype=residuals.dtype)


def _compute_target_residuals(
    predict: Affine, target_origin: np.ndarray, index: int, block: Block
) -> Array:
    return compute_residuals(predict, target_origin, block)[:, index : index + 1]


def sum_log_weights(block: Block) -> ArraySum:
    """Return Σ log(weight) over the nonzero weights, a term of the likelihood for precisions."""
    total = 0 if block.weights is None else np.log(block.weights + (block.weights == 0)).sum()
    return ArraySum(deliver_result(pack_arrays([total])))


def build_system(factor: QRFactor, p: int, centered: bool, dtype: np.dtype) -> TriangularSystem:
    """Return the unpenalized system of the first `p` columns of `factor`."""
    r_factor, errors = prepare_r_factor(factor, p, centered, dtype)
    return TriangularSystem.from_r_factor(r_factor[:p, :p], r_factor[:p, p:], 0.0, errors)


def compute_bread(system: TriangularSystem, moments: Moments, has_intercept: bool) -> Covariance:
    """Return a generalized inverse of XᵀWX: the covariance for a residual variance of 1."""
    p, root_weight = len(system.is_nonzero), np.sqrt(moments.weight_sum[0])
    inverse, null_basis, null_error = system.compute_inverse()
    varying, constant = (
        1 + np.flatnonzero(system.is_nonzero),
        1 + np.flatnonzero(~system.is_nonzero),
    )
    root = np.zeros((p + 1, has_intercept + inverse.shape[1]))
    root[varying, has_intercept:] = inverse / system.scale[:, None]
    center = moments.mean[:p] * has_intercept
    if has_intercept:
        root[0] = -moments.mean_remainder[:p] @ root[1:]
        root[0, 0] = 1 / root_weight
    # In units of standard deviations. The entries of independent columns are only rounding error.
    is_dependent = np.linalg.norm(null_basis, axis=1) >= null_error
    units, dimension = is_dependent * root_weight / system.scale, null_basis.shape[1]
    null_space, tolerance = np.zeros((2, p + 1, dimension + len(constant)))
    null_space[varying, :dimension] = null_basis * units[:, None]
    tolerance[varying, :dimension] = max(null_error, _MIN_NULL_ERROR) * units[:, None]
    tolerance[0, :dimension] = max(null_error, _MIN_NULL_ERROR)
    null_space[constant, dimension + np.arange(len(constant))] = 1
    tolerance[0, dimension:] = _MIN_NULL_ERROR * abs(center[constant - 1])
    return Covariance(center, root, np.ones(root.shape[1]), null_space, tolerance)


@dataclass(frozen=True)
class OlsInference:
    """The statistics of a least-squares fit, with an entry or a column for each target.

    Weights are frequencies or, if `has_precision_weights`, inverse variances of single rows.
    """

    factor: QRFactor
    coef: np.ndarray
    has_intercept: bool
    rank: int
    dtype: np.dtype
    has_precision_weights: bool
    log_weight_sum: float

    @property
    def observation_count(self) -> float:
        return self.factor.n_rows if self.has_precision_weights else self.factor.weight

    @property
    def parameter_count(self) -> int:
        return self.rank + self.has_intercept

    @property
    def residual_dof(self) -> float:
        """The residual degrees of freedom, or NaN if there are none."""
        dof = self.observation_count - self.parameter_count
        return dof if dof > 0 else np.nan

    def check_weight_sum(self, statistic: str) -> None:
        check_weight_sum(
            statistic, self.observation_count, self.parameter_count, self.factor.n_rows
        )

    @cached_property
    def _residual_sum_of_squares(self) -> np.ndarray:
        moments = self.factor.moments if self.has_intercept else None
        return compute_residual_sum_of_squares(self.factor, self.coef, moments)

    @cached_property
    def _system(self) -> TriangularSystem:
        return build_system(self.factor, len(self.coef), self.has_intercept, self.dtype)

    @cached_property
    def bread(self) -> Covariance:
        return compute_bread(self._system, self.factor.moments, self.has_intercept)

    @cached_property
    def _spans_constant(self) -> bool:
        """Whether the null model is the mean, as with a column of ones or a full set of dummies."""
        if self.has_intercept:
            return True
        centered = build_system(self.factor, len(self.coef), True, self.dtype)
        return centered.compute_inverse()[0].shape[1] < self.rank

    @property
    def _total_sum_of_squares(self) -> np.ndarray:
        totals = self.factor.moments.compute_sum_of_squares(self._spans_constant)[len(self.coef) :]
        return np.where(totals > 0, totals, np.nan)

    @property
    def residual_std(self) -> np.ndarray:
        return np.sqrt(self._residual_sum_of_squares / self.residual_dof)

    @property
    def r_squared(self) -> np.ndarray:
        return 1 - self._residual_sum_of_squares / self._total_sum_of_squares

    @property
    def adjusted_r_squared(self) -> np.ndarray:
        total_dof = self.observation_count - self._spans_constant
        return 1 - (1 - self.r_squared) * total_dof / self.residual_dof

    @property
    @ignore_fp_errors
    def f_statistic(self) -> np.ndarray:
        model_dof = self.parameter_count - self._spans_constant or np.nan
        explained = self._total_sum_of_squares - self._residual_sum_of_squares
        return explained / model_dof / self.residual_std**2

    @property
    def log_likelihood(self) -> np.ndarray:
        values = compute_normal_log_likelihood(
            self._residual_sum_of_squares, self.observation_count
        )
        return values + (self.log_weight_sum / 2 if self.has_precision_weights else 0)

    @property
    def aic(self) -> np.ndarray:
        return self._get_likelihood().aic

    @property
    def bic(self) -> np.ndarray:
        return self._get_likelihood().bic

    def _get_likelihood(self) -> Likelihood:
        return Likelihood.from_fit(
            self.log_likelihood, self.parameter_count, self.observation_count
        )

    def build_sandwich(self, target_index: int) -> Sandwich:
        predictor = build_shifted_predictor(self.factor.moments, self.coef, self.has_intercept)
        return Sandwich(
            self.bread,
            partial(_compute_target_residuals, *predictor, target_index),
            self.factor.weight,
            self.has_precision_weights,
            self._system.condition_number,
        )
