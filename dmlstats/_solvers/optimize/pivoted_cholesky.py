"""The pivoted Cholesky factorization of a Hessian that may be singular."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack, solve_triangular

# For a unit diagonal. A smaller pivot is mostly the rounding error of float64 products.
_MIN_PIVOT = 5e-13
# An entry of a null vector below this fraction of the largest is rounding error.
NULL_SPACE_TOL = 1e-6


def scale_to_unit_diagonal(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix / outer(scale, scale)` and `scale`. Zeros on the diagonal stay zero."""
    diagonal = matrix.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    return matrix / scale / scale[:, None], scale


def are_spectrally_close(a: np.ndarray, b: np.ndarray, factor: float, margin: float) -> bool:
    """Return whether `a ≺ factor × b + margin × diag(a + b)`, and the same with a and b swapped."""
    scale = scale_to_unit_diagonal(a + b)[1]
    a, b = (matrix / scale / scale[:, None] for matrix in (a, b))
    ridge = margin * np.eye(len(a))
    return all(
        lapack.dpotrf(factor * upper - lower + ridge)[1] == 0 for upper, lower in [(a, b), (b, a)]
    )


@dataclass(frozen=True)
class PivotedCholesky:
    """`upper.T @ upper` is the matrix with a unit diagonal, permuted by `pivots`.

    `upper` has one row for each unit of rank.
    """

    upper: np.ndarray
    pivots: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        scaled, scale = scale_to_unit_diagonal(matrix)
        upper, pivots, rank, _ = lapack.dpstrf(scaled.T, tol=_MIN_PIVOT, overwrite_a=True)
        return cls(upper[:rank], pivots - 1, scale)

    @property
    def rank(self) -> int:
        return len(self.upper)

    def estimate_condition_number(self) -> float:
        """Estimate the condition number of the matrix with a unit diagonal."""
        reciprocal = lapack.dpocon(self.upper, 1.0)[0] if self.rank == len(self.pivots) else 0
        return 1 / reciprocal if reciprocal > 0 else np.inf

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return the basic solution, which is zero in the coordinates that depend on the others."""
        solution, basic = np.zeros(len(vector)), self.pivots[: self.rank]
        if rank := self.rank:
            solution[basic] = lapack.dpotrs(self.upper[:, :rank], (vector / self.scale)[basic])[0]
        return solution / self.scale

    def compute_null_space(self) -> np.ndarray:
        """Return a basis, as columns whose norm in the scaled coordinates is about 1."""
        rank, basis = self.rank, np.zeros((len(self.pivots), len(self.pivots) - self.rank))
        if basis.size:
            basis[self.pivots] = np.vstack(
                [-solve_triangular(*np.hsplit(self.upper, [rank])), np.eye(basis.shape[1])]
            )
            # Dividing by a tiny scale would amplify the rounding error of an unrelated coordinate.
            basis[np.abs(basis) < NULL_SPACE_TOL] = 0
        return basis / self.scale[:, None]

    def compute_inverse_root(self) -> np.ndarray:
        """Return `root`, for which `root @ root.T` is a generalized inverse of the matrix."""
        root = np.zeros((len(self.pivots), self.rank))
        root[self.pivots[: self.rank]] = solve_triangular(
            self.upper[:, : self.rank], np.eye(self.rank)
        )
        return root / self.scale[:, None]
