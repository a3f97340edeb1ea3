"""The SVD of a small dense matrix, accurate whatever the scales of its columns."""

import numpy as np
from scipy.linalg import lapack

_EPS = np.finfo(np.float64).eps
# The usual SVD errs relative to the largest column. Up to this ratio of norms, 11 digits remain.
_MAX_NORM_RATIO = 1e5


def is_graded(norms: np.ndarray) -> bool:
    """Return whether columns of these norms differ too much in scale for the usual SVD."""
    return bool(get_error_scale(norms) < norms.max(initial=0))


def get_error_scale(norms: np.ndarray) -> float:
    """Return the norm to which `compute_svd`'s error in its smallest values is relative."""
    nonzero = norms[norms > 0]
    return float(min(nonzero.max(), _MAX_NORM_RATIO * nonzero.min())) if len(nonzero) else 0.0


def compute_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thin SVD, as `numpy.linalg.svd` does."""
    is_flat = matrix.shape[1] > len(matrix)
    tall = matrix.T if is_flat else matrix  # Jacobi needs that, and the usual SVD is faster on it.
    if matrix.size and is_graded(np.linalg.norm(matrix, axis=0)):
        # One-sided Jacobi, with rows and columns pivoted ('F') and no perturbation ('N').
        values, left, right, scales, _, status = lapack.dgejsv(tall, joba=2, jobp=0)
        if status:
            raise np.linalg.LinAlgError(f"The Jacobi SVD did not converge: info={status}.")
        values, right = values * (scales[0] / scales[1]), right.T
    else:
        left, values, right = np.linalg.svd(tall, full_matrices=False)
    return (right.T, values, left.T) if is_flat else (left, values, right)


def find_resolved_values(values: np.ndarray, axes: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Return which singular values exceed the rounding of the columns that their axes combine."""
    rounding = 64 * _EPS * np.sqrt(len(norms)) * np.linalg.norm(axes * norms, axis=1)
    return values > np.maximum(rounding, np.sqrt(len(norms)) * _EPS * get_error_scale(norms))


def decompose_ridge(
    r_factor: np.ndarray, p: int, alphas: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the axes of X, 1 / (eigenvalue + alpha) with a row per alpha, and `axes @ Xᵀy`.

    `r_factor` is that of `[X, y]`, with `p` features. The second result is 0 for unresolved axes.
    """
    left, values, axes = compute_svd(r_factor[:p, :p])
    is_resolved = find_resolved_values(values, axes, np.linalg.norm(r_factor[:p, :p], axis=0))
    shrinkage = is_resolved / (np.where(is_resolved, values, 1) ** 2 + np.reshape(alphas, (-1, 1)))
    return axes, shrinkage, values[:, None] * (left.T @ r_factor[:p, p:])
