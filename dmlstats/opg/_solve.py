"""Symmetric eigenproblems, solved on rank 0, and the SVD and least squares of tall matrices."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import lapack

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.decomposition.pca import PcaProblem
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem
from dmlstats.opg._gather import gather, gather_rows
from dmlstats.opg._matrix import Matrix, check_aligned, check_matrix, copy_to_device_of
from dmlstats.opg._passes import run_matrix_algorithm, write_blocks
from dmlstats.opg._statistics import cast_target_columns
from dmlstats.opg._storage import create_matrix_like

Eigenpairs = tuple[np.ndarray, np.ndarray]


def eig_dc(A: Matrix) -> Eigenpairs:
    """Return the eigenvalues and eigenvectors of a symmetric matrix, by divide and conquer.

    Rank 0 gathers the matrix and solves in float64. Every rank gets the result.

    Parameters
    ----------
    A : Matrix of shape (n, n)
        Finite, and symmetric up to rounding.

    Returns
    -------
    values : ndarray of shape (n,)
        In ascending order.
    vectors : ndarray of shape (n, n)
        Column i belongs to value i.

    Examples
    --------
    >>> from dmlstats import opg
    >>> values, vectors = opg.run(opg.eig_dc, [[2, 1], [1, 2]])[0]
    >>> values
    array([1., 3.])
    """
    return _solve_on_root(np.linalg.eigh, A)


def eig_jacobi(A: Matrix) -> Eigenpairs:
    """Return the eigenvalues and eigenvectors of a symmetric matrix, by Jacobi rotations.

    This is slower than `eig_dc`, but finds even the tiny eigenvalues of a badly scaled positive
    definite matrix to full relative accuracy.

    Parameters
    ----------
    A : Matrix of shape (n, n)
        Finite, and symmetric up to rounding.

    Returns
    -------
    values, vectors : ndarray
        As in `eig_dc`.

    Examples
    --------
    >>> from dmlstats import opg
    >>> values, vectors = opg.run(opg.eig_jacobi, [[1, 2], [2, 1]])[0]
    >>> values
    array([-1.,  3.])
    """
    return _solve_on_root(_solve_jacobi, A)


def _solve_jacobi(matrix: np.ndarray) -> Eigenpairs:
    """Run one-sided Jacobi on a Cholesky factor, whose right singular vectors are eigenvectors."""
    if not matrix.any():
        return np.zeros(len(matrix)), np.eye(len(matrix))
    shift = 0.0
    factor, indefinite = lapack.dpotrf(matrix.T)
    if indefinite:
        # Singular vectors would mix the eigenvectors of λ and −λ.
        shift = 2 * np.abs(matrix).sum(axis=0).max()
        factor, _ = lapack.dpotrf(matrix.T + shift * np.eye(len(matrix)))
    # joba: accuracy for any column scaling. jobu: no left vectors. jobr: keep tiny values.
    values, _, vectors, scaling, _, failed = lapack.dgejsv(factor, joba=0, jobu=3, jobr=0)
    if failed:
        raise np.linalg.LinAlgError("the Jacobi method did not converge. Use eig_dc.")
    order = np.argsort(values)
    return (values[order] * (scaling[0] / scaling[1])) ** 2 - shift, vectors[:, order]


def _solve_on_root(method: Callable[[np.ndarray], Eigenpairs], A: Matrix) -> Eigenpairs:
    check_matrix(A)
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"A must be square, got shape {A.shape}.")
    outcome: Eigenpairs | ValueError | None = None
    if (matrix := gather(A)) is not None:
        try:
            _check_symmetric(matrix)
            values, vectors = method(matrix.astype(np.float64))
            outcome = values.astype(A.dtype), vectors.astype(A.dtype)
        except ValueError as error:  # Broadcast, so that every rank raises it.
            outcome = error
    result = A.comm.broadcast_object(outcome).wait()
    if isinstance(result, ValueError):
        raise result
    return result


def _check_symmetric(matrix: np.ndarray) -> None:
    if not np.isfinite(matrix).all():
        raise ValueError("A must be finite, but it holds NaN or infinity.")
    asymmetry = np.abs(matrix - matrix.T)
    # A tolerance for float32, in which a float64 matrix may have been computed.
    if asymmetry.max() > 1e-4 * np.abs(matrix).max():
        i, j = np.unravel_index(asymmetry.argmax(), matrix.shape)
        raise ValueError(
            f"A must be symmetric, but A[{i}, {j}] is {matrix[i, j]:g} and A[{j}, {i}] is "
            f"{matrix[j, i]:g}."
        )


def svd_eig(A: Matrix) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Return the thin singular value decomposition, ``A = U @ diag(S) @ Vt``.

    `S` and `Vt` come from the eigenpairs of ``A.T @ A``, or from a QR factorization where those
    would lose digits. `U` is ``A @ Vt.T / S``, with new orthonormal columns where `S` is zero.

    Parameters
    ----------
    A : Matrix of shape (n, p)
        Finite, with at least one row. Below, k is min(n, p).

    Returns
    -------
    U : Matrix of shape (n, k)
        With the parts and the layout of `A`.
    S : ndarray of shape (k,)
        In descending order, on every rank.
    Vt : ndarray of shape (k, p)
        On every rank. The largest entry of each row is positive.

    Examples
    --------
    >>> from dmlstats import opg
    >>> U, S, Vt = opg.run(opg.svd_eig, [[3, 0], [0, 4], [0, 0]])[0]
    >>> U.shape, S
    ((3, 2), array([4., 3.]))
    """
    _check_not_empty(A)
    S, Vt = run_matrix_algorithm(_compute_singular_pairs, A)
    scaled = Vt.T / np.where(S > 0, S, np.inf)
    project = partial(write_blocks, Affine(np.zeros(A.shape[1]), scaled, np.zeros(len(S))), A)
    U = create_matrix_like(A, len(S), A.dtype, lambda _, part, out: project(part, out))
    if not S.all():
        _complete_basis(U, int(np.count_nonzero(S)))
    return U, S.astype(A.dtype), Vt.astype(A.dtype)


def _compute_singular_pairs(rows: LazyRows) -> Algorithm[tuple[np.ndarray, np.ndarray]]:
    fit = yield from PcaProblem(centered=False).fit_direct(rows)
    return np.sqrt(fit.eigenvalues), fit.axes


def _complete_basis(U: Matrix, rank: int) -> None:
    """Replace the zero columns from `rank` on with orthonormal ones.

    They are built within the first k rows, so that all their other rows stay zero.
    """
    k = U.shape[1]
    top = gather_rows(U, 0, k, root=0)
    basis = None if top is None else np.linalg.qr(top[:, :rank].astype(float), "complete")[0]
    basis = U.comm.broadcast(basis).wait()
    for index, part in zip(U.indices, U.parts, strict=True):
        rows = basis[slice(*U.descriptor.offsets[index : index + 2]), rank:]
        part[: len(rows), rank:] = copy_to_device_of(part, rows)


def lstsq_eig(A: Matrix, b: Matrix) -> np.ndarray:
    """Return the `x` of least norm that minimizes ``|A @ x - b|``, on every rank.

    It comes from ``A.T @ A``, or from a QR factorization where that would lose digits. The rank is
    determined on scaled columns, so a column's unit does not matter.

    Parameters
    ----------
    A : Matrix
        Finite, with at least one row.
    b : Matrix
        Finite, with the parts of `A`.

    Returns
    -------
    ndarray of shape (n_cols,), or (n_cols, k) if `b` has k > 1 columns

    Examples
    --------
    >>> from dmlstats import opg
    >>> opg.run(opg.lstsq_eig, [[1, 0], [0, 2], [1, 2]], [1, 4, 5])
    [array([1., 2.])]
    """
    _check_not_empty(A)
    check_aligned(A, b, "b")
    return cast_target_columns(run_matrix_algorithm(_fit_coefficients, A, b), A, b)


def _fit_coefficients(rows: LazyRows) -> Algorithm[np.ndarray]:
    return (yield from LeastSquaresProblem(fit_intercept=False).fit_direct(rows)).coef


def _check_not_empty(A: Matrix) -> None:
    check_matrix(A)
    if A.shape[0] == 0:
        raise ValueError(f"A needs at least one row, got shape {A.shape}.")
