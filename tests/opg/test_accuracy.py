"""Cases that need many rows or special values, but no second rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from dmlstats import opg


def test_float32_sums_over_many_rows_do_not_drift(rng):
    X = rng.normal(3, 1, (400_000, 8)).astype(np.float32)
    y, exact = X[:, 0] ** 2, X.astype(np.float64)

    def compute_results(A, b):
        return opg.mm_ata(A), opg.mv_atb(A, b), opg.lstsq_eig(A, b), opg.svd_eig(A)

    ((gram, products, x, (U, S, Vt)),) = opg.run(compute_results, X, y)
    assert_allclose(gram, exact.T @ exact, rtol=2e-7)
    assert_allclose(products, exact.T @ y, rtol=2e-7)
    assert_allclose(x, linalg.lstsq(exact, y.astype(float))[0], rtol=1e-5)
    assert_allclose(S, linalg.svdvals(exact), rtol=1e-5)
    assert_allclose(U.compute() * S @ Vt, X, atol=1e-5)


def test_centering_float32_data_uses_all_digits_of_the_mean(rng):
    X = rng.normal(1e6, 1, (1000, 2)).astype(np.float32)
    centered = opg.run(lambda A: opg.mean_center(A, opg.mean(A)), X).compute()
    assert centered.dtype == np.float32
    assert_allclose(centered.mean(axis=0, dtype=float), 0, atol=1e-6)


def test_svd_finds_singular_values_whose_squares_are_lost_in_rounding(rng):
    left, right = linalg.orth(rng.normal(size=(200, 4))), linalg.orth(rng.normal(size=(4, 4)))
    values = np.array([1, 1e-3, 1e-6, 1e-10])
    assert_allclose(opg.run(opg.svd_eig, left * values @ right)[0][1], values, rtol=1e-5)


def test_jacobi_finds_tiny_eigenvalues_of_a_graded_matrix():
    scales = np.array([1e-20, 1e-10, 1.0])
    S = (0.9 * np.eye(3) + 0.1) * np.outer(scales, scales)
    # With such steep grading, the eigenvalues are the pivots of elimination from the large end.
    pivots = np.linalg.cholesky(S[::-1, ::-1]).diagonal()[::-1] ** 2
    assert_allclose(opg.run(opg.eig_jacobi, S)[0][0], pivots, rtol=1e-13)


def test_solvers_name_the_column_that_is_not_finite():
    X = np.array([[1, 2], [3, np.nan], [5, 7]])
    with pytest.raises(ValueError, match="column 1 of A has missing values"):
        opg.run(opg.svd_eig, X)
    with pytest.raises(ValueError, match="b contains infinity"):
        opg.run(opg.lstsq_eig, X[:, 0], [1, np.inf, 2])
