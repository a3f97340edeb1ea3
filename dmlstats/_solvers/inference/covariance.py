"""The covariance of a linear predictor's parameters, in square-root form."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from dmlstats._summaries.moments.mean_variance import ignore_fp_errors

# An eigenvalue below this fraction of the largest is rounding error, and may have either sign.
_RANK_TOL = 1e-15


@dataclass(frozen=True)
class Covariance:
    """`root @ diag(eigenvalues) @ root.T`, which keeps digits that the product loses.

    For each output, the parameters are its value at `center` and then its coefficients. Without an
    intercept, `center` and the first parameter are 0. `root` whitens the design, and `eigenvalues`
    are those of the whitened covariance. With two-way clusters, some may be negative.

    The data identify the linear combination `c` of the parameters unless `abs(c @ null_space)`
    exceeds `abs(c) @ null_tolerance` in some column.
    """

    center: np.ndarray
    root: np.ndarray
    eigenvalues: np.ndarray
    null_space: np.ndarray
    null_tolerance: np.ndarray

    _stored_fields: ClassVar = {
        name: name for name in ("center", "root", "eigenvalues", "null_space", "null_tolerance")
    }

    @property
    def rank(self) -> int:
        return self.root.shape[1]

    def split_by_output(self, matrix: np.ndarray) -> np.ndarray:
        """Return a view of a matrix with a row per parameter, with a first axis for the outputs."""
        size = len(self.center) + 1
        return matrix.reshape(len(matrix) // size, size, matrix.shape[1])

    def scale(self, factor: float) -> Self:
        """Return the covariance times `factor`."""
        return replace(self, eigenvalues=self.eigenvalues * factor)

    def with_meat(self, meat: np.ndarray) -> Self:
        """Return the sandwich `root @ meat @ root.T`."""
        values, vectors = np.linalg.eigh(meat)
        values[abs(values) < _RANK_TOL * abs(values).max(initial=0)] = 0
        return replace(self, root=self.root @ vectors, eigenvalues=values)

    def to_terms(self, has_intercept: bool) -> Self:
        """Return the covariance of each output's intercept, if it has one, and coefficients."""

        def move_origin(matrix: np.ndarray, origin: np.ndarray) -> np.ndarray:
            blocks = self.split_by_output(matrix).copy()
            blocks[:, 0] += origin @ blocks[:, 1:]
            return np.concatenate(blocks[:, not has_intercept :])

        return replace(
            self,
            center=0 * self.center,
            root=move_origin(self.root, -self.center),
            null_space=move_origin(self.null_space, -self.center),
            null_tolerance=move_origin(self.null_tolerance, abs(self.center)),
        )

    def combine(self, contrasts: np.ndarray) -> Self:
        """Return the covariance of `contrasts @ parameters`."""
        return replace(
            self,
            root=contrasts @ self.root,
            null_space=contrasts @ self.null_space,
            null_tolerance=abs(contrasts) @ self.null_tolerance,
        )

    def find_unidentified(self) -> np.ndarray:
        return (abs(self.null_space) > self.null_tolerance).any(axis=1)

    @ignore_fp_errors
    def compute_standard_errors(self) -> np.ndarray:
        """Return each parameter's error: NaN if it is unidentified, or its variance is negative."""
        variances = np.einsum("ij,ij,j->i", self.root, self.root, self.eigenvalues)
        return np.where(self.find_unidentified(), np.nan, np.sqrt(variances))

    def compute_matrix(self) -> np.ndarray:
        """Return the matrix, with NaN in the row and the column of an unidentified parameter."""
        is_unidentified = self.find_unidentified()
        matrix = (self.root * self.eigenvalues) @ self.root.T
        return np.where(is_unidentified | is_unidentified[:, None], np.nan, matrix)
