"""Column statistics, products and norms. Sums over rows are in float64, and NaN propagates.

Statistics are returned in float64, and products and norms in the matrices' dtype.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmlstats._summaries.moments.gram import Comoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.columns import Array
from dmlstats.opg._gather import gather_rows
from dmlstats.opg._matrix import (
    Matrix,
    check_aligned,
    check_matrix,
    check_vector,
    copy_to_device_of,
)
from dmlstats.opg._passes import compute_summary, sum_over_rows
from dmlstats.opg._storage import create_matrix_like

# The size of the row block of gemm's right-hand side that a rank holds at a time.
_ROW_BLOCK_BYTES = 2**25


def mean(A: Matrix) -> np.ndarray:
    """Return the mean of each column, on every rank.

    Parameters
    ----------
    A : Matrix

    Returns
    -------
    ndarray of shape (n_cols,)

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.mean, [[1, 2], [3, 6]])
    [array([2., 4.])]
    """
    return compute_moments(A).mean


def var(A: Matrix, mu: ArrayLike | None = None, sample: bool = True) -> np.ndarray:
    """Return the variance of each column, on every rank.

    Parameters
    ----------
    A : Matrix
    mu : array_like of shape (n_cols,), optional
        The point from which deviations are measured, instead of the mean.
    sample : bool, default=True
        Whether to divide by ``n_rows - 1`` rather than by ``n_rows``.

    Returns
    -------
    ndarray of shape (n_cols,)

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.var, [[1, 2], [3, 6]])
    [array([2., 8.])]
    """
    check_matrix(A)
    center = None if mu is None else check_vector(mu, "mu", A, axis=1)
    moments = compute_moments(A)
    return (
        moments.sum_of_squares if center is None else moments.recenter_sum_of_squares(center)
    ) / _get_degrees_of_freedom(A, sample)


def cov(A: Matrix, sample: bool = True, return_mean: bool = False) -> Any:
    """Return the covariance matrix of the columns, on every rank.

    Parameters
    ----------
    A : Matrix
    sample : bool, default=True
        Whether to divide by ``n_rows - 1`` rather than by ``n_rows``.
    return_mean : bool, default=False
        Whether to return the means too, which the same pass computes.

    Returns
    -------
    covariance : ndarray of shape (n_cols, n_cols)
    mean : ndarray of shape (n_cols,)
        Only with `return_mean`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.cov, [[1, 2], [3, 6]])[0]
    array([[2., 4.],
           [4., 8.]])
    """
    comoments = compute_comoments(A)
    covariance = comoments.products / _get_degrees_of_freedom(A, sample)
    return (covariance, comoments.moments.mean) if return_mean else covariance


def compute_moments(A: Matrix) -> Moments:
    return compute_summary(A, Moments.from_block).propagate_nan()


def compute_comoments(A: Matrix) -> Comoments:
    return compute_summary(A, Comoments.from_block, matrix_count=1)


def _get_degrees_of_freedom(A: Matrix, sample: bool) -> float:
    divisor = A.shape[0] - bool(sample)
    return divisor if divisor > 0 else np.nan


def mm_ata(A: Matrix) -> np.ndarray:
    """Return ``A.T @ A``, on every rank.

    Parameters
    ----------
    A : Matrix

    Returns
    -------
    ndarray of shape (n_cols, n_cols)

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.mm_ata, [[1, 2], [3, 4]])[0]
    array([[10., 14.],
           [14., 20.]])
    """
    comoments = compute_comoments(A)
    mean = comoments.moments.compute_mean_offset(np.zeros(A.shape[1]))
    return (comoments.products + comoments.weight * np.outer(mean, mean)).astype(A.dtype)


def mv_atb(A: Matrix, b: Matrix) -> np.ndarray:
    """Return ``A.T @ b``, on every rank.

    Parameters
    ----------
    A : Matrix
    b : Matrix
        With the parts of `A`.

    Returns
    -------
    ndarray of shape (n_cols,), or (n_cols, k) if `b` has k > 1 columns

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.mv_atb, [[1, 2], [3, 4]], [1, 1])
    [array([4., 6.])]
    """
    check_aligned(A, b, "b")
    return cast_target_columns(sum_over_rows(lambda a, b: a.T @ b, A, b), A, b)


def cast_target_columns(columns: np.ndarray, A: Matrix, b: Matrix) -> np.ndarray:
    """Cast `columns` to the common dtype of `A` and `b`, and flatten it if `b` has one column."""
    return (columns[:, 0] if b.shape[1] == 1 else columns).astype(np.result_type(A.dtype, b.dtype))


def col_norm2(A: Matrix, squared: bool = False) -> np.ndarray:
    """Return the Euclidean norm of each column, on every rank.

    Parameters
    ----------
    A : Matrix
    squared : bool, default=False
        Whether to return the sums of squares instead.

    Returns
    -------
    ndarray of shape (n_cols,)

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.col_norm2, [[3, 0], [4, 2]])
    [array([5., 2.])]
    """
    sum_of_squares = compute_moments(A).recenter_sum_of_squares(np.zeros(A.shape[1]))
    return (sum_of_squares if squared else np.sqrt(sum_of_squares)).astype(A.dtype)


def gemm(X: Matrix, Y: Matrix) -> Matrix:
    """Return ``X @ Y``.

    Every rank receives `Y`, a bounded number of rows at a time.

    Parameters
    ----------
    X : Matrix of shape (n, k)
    Y : Matrix of shape (k, m)

    Returns
    -------
    Matrix of shape (n, m)
        With the parts and the layout of `X`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.gemm, [[1, 2]], [[1, 0, 1], [0, 1, 1]]).compute()
    array([[1., 2., 3.]])
    """
    check_matrix(X, "X")
    check_matrix(Y, "Y")
    inner_size, n_cols = Y.shape
    if X.shape[1] != inner_size:
        raise ValueError(f"Y needs a row for each column of X, got {Y.shape} and {X.shape}.")
    dtype = np.result_type(X.dtype, Y.dtype)
    block_row_count = max(1, _ROW_BLOCK_BYTES // (n_cols * dtype.itemsize))

    def multiply_block(
        start: int, row_block: np.ndarray, _: int, part: Array, out: Array = None
    ) -> Array:
        return np.matmul(
            part[:, start : start + block_row_count], copy_to_device_of(part, row_block), out
        )

    row_blocks = (
        (start, gather_rows(Y, start, min(start + block_row_count, inner_size)))
        for start in range(0, inner_size, block_row_count)
    )
    result = create_matrix_like(X, n_cols, dtype, partial(multiply_block, *next(row_blocks)))
    for start, row_block in row_blocks:
        for local_index, (part, out) in enumerate(zip(X.views, result.parts, strict=True)):
            out += multiply_block(start, row_block, local_index, part)
    return result


def mean_squared_error(A: Matrix, B: Matrix, root: int = 0, broadcast: bool = True) -> float | None:
    """Return the mean of ``(A - B) ** 2`` over all elements.

    Parameters
    ----------
    A, B : Matrix
        With the same shape and parts.
    root : int, default=0
    broadcast : bool, default=True
        Whether every rank gets the result, rather than `root` alone.

    Returns
    -------
    float or None

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.mean_squared_error, [[1, 2]], [[1, 4]])
    [2.0]
    """
    check_matrix(A)
    check_aligned(A, B, "B", A.shape[1])
    root = A.comm._check_root(root)
    total = sum_over_rows(lambda a, b: ((a - b) ** 2).sum(), A, B)
    is_receiver = broadcast or A.comm.rank == root
    return float(total) / (A.shape[0] * A.shape[1] or np.nan) if is_receiver else None
