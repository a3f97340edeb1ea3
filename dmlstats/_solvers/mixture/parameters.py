"""A mixture's parameters in float64, their estimates from sums, and their precision factors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from dmlstats._summaries.rows.component_sums import ComponentSums
from dmlstats.devices.kernel_api.mixture import Components, ScatterType

type CovarianceType = Literal["full", "tied", "diag", "spherical"]

# As in scikit-learn, each component gets this fraction of a row's weight, so that none has 0.
_PRIOR_WEIGHT = 10 * np.finfo(np.float64).eps
# The prior weight pulls a mean toward 0. That only applies to a component of less than this
# fraction of a row, since it would move a tight one that is far from 0 off its rows.
_MAX_EMPTY_WEIGHT = 1e-4
# An origin this many variances from the mean costs the covariance five digits.
_MAX_SQUARED_OFFSET = 1e5
# Relative to a column's variance: a squared pivot that is only rounding error, and its replacement.
_MIN_SQUARED_PIVOT, _INFLATION = 8 * np.finfo(np.float64).eps, 1e-12


class Estimates(NamedTuple):
    """The result of an M step. If not `is_accurate`, the sums must be taken about `means`."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    is_accurate: bool


class MixtureParameters(NamedTuple):
    """Arrays in scikit-learn's shapes. A precision is `factor @ factor.T`, or a factor squared."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray


@dataclass(frozen=True)
class CovarianceModel:
    """The operations that depend on `covariance_type`."""

    covariance_type: CovarianceType
    reg_covar: float = 0.0

    @property
    def has_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    @property
    def scatter_type(self) -> ScatterType:
        return "diag" if self.covariance_type == "spherical" else self.covariance_type

    def get_shape(self, component_count: int, feature_count: int) -> tuple[int, ...]:
        """Return the shape of the covariances, the precisions and their factors."""
        k, p = component_count, feature_count
        shapes = {"full": (k, p, p), "tied": (p, p), "diag": (k, p), "spherical": (k,)}
        return shapes[self.covariance_type]

    def count_parameters(self, component_count: int, feature_count: int) -> int:
        """Return the number of free parameters in the weights, the means and the covariances."""
        count = int(np.prod(self.get_shape(component_count, feature_count)))
        if self.has_matrices:
            count = count // feature_count * (feature_count + 1) // 2
        return count + component_count * (feature_count + 1) - 1

    def create_regularization(self, component_count: int, feature_count: int) -> np.ndarray:
        """Return the covariances of components that each have one row."""
        zeros = np.zeros(self.get_shape(component_count, feature_count))
        return zeros + self.reg_covar * (np.eye(feature_count) if self.has_matrices else 1)

    def estimate_parameters(self, sums: ComponentSums, origins: np.ndarray) -> Estimates:
        """Return the parameters that maximize the expected likelihood."""
        row_weight = sums.weight.sum() / sums.n_rows
        weight = sums.weight + _PRIOR_WEIGHT * row_weight
        is_empty = sums.weight < _MAX_EMPTY_WEIGHT * row_weight
        divisor = np.where(is_empty, weight, sums.weight)[:, None]
        offsets = (sums.residual - (divisor - sums.weight[:, None]) * origins) / divisor
        # About the new means: Σ r (d − offset)(d − offset)′ = Σ r dd′ − (offset c′ + c offset′).
        terms = sums.residual - 0.5 * sums.weight[:, None] * offsets
        fractions = weight / weight.sum()
        squared_offsets = np.where(is_empty[:, None], 0, offsets) ** 2
        if self.covariance_type == "full":
            products = offsets[:, :, None] * terms[:, None]
            covariances = (sums.scatter - (products + products.mT)) / divisor[:, None]
        elif self.covariance_type == "tied":
            products = offsets.T @ terms
            covariances = (sums.scatter[0] - (products + products.T)) / sums.weight.sum()
            squared_offsets *= fractions[:, None]
        else:
            covariances = (sums.scatter - 2 * offsets * terms) / divisor
        variances = covariances.diagonal(0, -2, -1) if self.has_matrices else covariances
        means = origins + offsets
        is_far = squared_offsets > _MAX_SQUARED_OFFSET * (variances.clip(0) + self.reg_covar)
        if self.covariance_type == "spherical":
            covariances = covariances.mean(axis=1)
        covariances += self.create_regularization(*origins.shape)
        return Estimates(fractions, means, covariances, not (is_far & (means != origins)).any())

    def factor_covariances(self, covariances: np.ndarray, is_final: bool = False) -> np.ndarray:
        """Return the factors of their inverses, or raise if a component has collapsed.

        An extreme row can leave a matrix only rounding error in its other directions. Unless it
        `is_final`, such a matrix is inflated, since EM usually moves that row to its own component.
        """
        if not self.has_matrices:
            if not (is_positive := covariances > 0).all():
                raise self._create_collapse_error(np.argwhere(~is_positive)[0, 0])
            return 1 / np.sqrt(covariances)
        matrices = covariances.reshape(-1, *covariances.shape[-2:])
        factors = np.empty(matrices.shape)
        for index, matrix in enumerate(matrices):
            triangle = _factor_matrix(matrix)
            if triangle is None and self.reg_covar and not is_final:
                triangle = _factor_matrix(matrix + np.diag(_INFLATION * matrix.diagonal()))
            if triangle is None:
                raise self._create_collapse_error(index)
            factors[index] = dtrtri(triangle)[0]
        return factors.reshape(covariances.shape)

    def _create_collapse_error(self, index: int) -> ValueError:
        subject = "the components" if self.covariance_type == "tied" else f"component {index}"
        return ValueError(
            f"The fit found a singular covariance with reg_covar={self.reg_covar}: "
            f"{subject} collapsed onto equal rows, or onto rows that span too few dimensions. "
            "Increase reg_covar, reduce n_components, or scale X and remove its extreme rows."
        )

    def factor_precisions(self, precisions: np.ndarray) -> np.ndarray:
        if not self.has_matrices:
            return np.sqrt(precisions)
        # Reversing both axes turns a lower triangle into an upper one.
        return np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]

    def compute_precisions(self, factors: np.ndarray) -> np.ndarray:
        return factors @ factors.mT if self.has_matrices else factors**2

    def compute_covariances(self, factors: np.ndarray) -> np.ndarray:
        if not self.has_matrices:
            return factors**-2
        inverses = np.linalg.inv(factors)
        return inverses.mT @ inverses

    def build_components(self, parameters: MixtureParameters) -> Components:
        """Return components whose scores are the logs of their weights times their densities."""
        weights, means, factors = parameters
        feature_count = means.shape[1]
        if self.has_matrices:
            factors = factors.reshape(-1, feature_count, feature_count)
            diagonals = factors.diagonal(0, 1, 2)
        else:
            factors = diagonals = factors.reshape(len(means), -1) * np.ones(feature_count)
        with np.errstate(divide="ignore"):
            bias = np.log(weights) + np.log(diagonals).sum(axis=1)
        return Components(means, factors, bias - feature_count / 2 * np.log(2 * np.pi))


def _factor_matrix(matrix: np.ndarray) -> np.ndarray | None:
    """Return the upper Cholesky factor, or None if the matrix is singular within rounding."""
    triangle, status = dpotrf(matrix)
    is_singular = (
        status or (triangle.diagonal() ** 2 < _MIN_SQUARED_PIVOT * matrix.diagonal()).any()
    )
    return None if is_singular else triangle
