"""The jobs in plain NumPy. Given float64 moments, these are also the reference results."""

from types import SimpleNamespace

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from benchmarks.data import Moments


def compute_blas_mean(X: NDArray) -> NDArray:
    X = np.asarray(X)
    return np.ones(len(X), X.dtype) @ X / len(X)


def compute_uncentered_var(X: NDArray, ddof: int = 1) -> tuple[NDArray, NDArray]:
    """Return the mean and the variance from raw sums, which needs no copy."""
    X = np.asarray(X)
    mean = compute_blas_mean(X)
    return mean, (np.einsum("ij,ij->j", X, X) - len(X) * mean**2) / (len(X) - ddof)


def compute_uncentered_moments(X: NDArray, y: NDArray | None = None) -> Moments:
    """Return moments from uncentered products in X's dtype, which is fast but less accurate."""
    X = np.asarray(X)
    n, mean = len(X), compute_blas_mean(X)
    xx = X.T @ X - n * np.outer(mean, mean)
    if y is None:
        return Moments(n, mean, 0.0, xx, np.zeros_like(mean))
    y = np.asarray(y)
    y_mean = y.mean()
    return Moments(n, mean, y_mean, xx, (y - y_mean) @ X)


def compute_covariance(moments: Moments) -> NDArray:
    return moments.xx / (moments.n - 1)


def compute_correlation(products: NDArray) -> NDArray:
    scale = np.sqrt(np.diag(products))
    return products / np.outer(scale, scale)


def build_scaler(mean: NDArray, var: NDArray) -> SimpleNamespace:
    scale = np.sqrt(var)

    def transform(X: NDArray) -> NDArray:
        scaled = np.asarray(X) - mean
        scaled /= scale
        return scaled

    return SimpleNamespace(mean_=mean, scale_=scale, transform=transform)


def build_pca(moments: Moments, n_components: int) -> SimpleNamespace:
    p = len(moments.mean)
    values, vectors = scipy.linalg.eigh(
        compute_covariance(moments), subset_by_index=(p - n_components, p - 1)
    )
    vectors = np.ascontiguousarray(vectors[:, ::-1])
    return SimpleNamespace(
        components_=vectors.T,
        explained_variance_=values[::-1],
        transform=lambda X: _apply_affine(X, vectors, -moments.mean @ vectors),
    )


def solve_least_squares(moments: Moments, alpha: float = 0.0) -> SimpleNamespace:
    penalty = alpha * np.eye(len(moments.mean), dtype=moments.xx.dtype)
    coef = scipy.linalg.cho_solve(scipy.linalg.cho_factor(moments.xx + penalty), moments.xy)
    intercept = moments.y_mean - moments.mean @ coef
    return SimpleNamespace(
        coef_=coef, intercept_=intercept, predict=lambda X: _apply_affine(X, coef, intercept)
    )


def _apply_affine(X: NDArray, matrix: NDArray, offset: NDArray) -> NDArray:
    result = np.asarray(X) @ matrix
    result += offset
    return result
