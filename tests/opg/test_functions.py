"""Every function against NumPy and SciPy. The checks run on the ranks, so each rank makes them."""

from dataclasses import replace
from functools import wraps
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from dmlstats import opg
from dmlstats.collectives import current


def run_on_every_rank(check):
    """Turn `check(matrix_format)` into a test over all rank counts, dtypes and layouts."""

    @wraps(check, assigned=["__name__"])
    def test(run_on_ranks):
        run_on_ranks(check)

    del test.__wrapped__  # Or pytest would take `matrix_format` for a fixture.
    return test


@run_on_every_rank
def test_statistics_are_accurate_far_from_zero(matrix_format):
    X = matrix_format.round_values(matrix_format.draw_array(101, 4) + 1e5)
    A, point = matrix_format.distribute(X), np.arange(4) + 1e5
    assert_allclose(opg.mean(A), X.mean(axis=0), rtol=1e-14)
    for sample in (True, False):
        assert_allclose(opg.var(A, sample=sample), X.var(axis=0, ddof=sample), rtol=1e-9)
        matrix_format.assert_close(opg.cov(A, sample), np.cov(X.T, ddof=int(sample)), np.float64)
    assert_allclose(opg.var(A, point), ((X - point) ** 2).sum(axis=0) / 100, rtol=1e-9)
    assert_allclose(opg.cov(A, return_mean=True)[1], X.mean(axis=0), rtol=1e-14)
    assert_array_equal(opg.all_gather(A), X)


@run_on_every_rank
def test_products_and_norms(matrix_format):
    X, Y, Z = (
        matrix_format.draw_array(101, 7),
        matrix_format.draw_array(7, 3, seed=1),
        matrix_format.draw_array(101, 7, seed=2),
    )
    A, B, rank = matrix_format.distribute(X), matrix_format.distribute(Z), current().rank
    matrix_format.assert_close(opg.mm_ata(A), X.T @ X)
    matrix_format.assert_close(opg.mv_atb(A, matrix_format.distribute(Z[:, 0])), X.T @ Z[:, 0])
    matrix_format.assert_close(opg.mv_atb(A, B), X.T @ Z)
    matrix_format.assert_close(opg.col_norm2(A), np.linalg.norm(X, axis=0))
    matrix_format.assert_close(opg.col_norm2(A, squared=True), (X**2).sum(axis=0))
    product = opg.gemm(A, matrix_format.distribute(Y))
    assert product.descriptor == replace(A.descriptor, n_cols=3)
    matrix_format.assert_close(product, X @ Y)
    with mock.patch("dmlstats.opg._statistics._ROW_BLOCK_BYTES", 48):
        matrix_format.assert_close(opg.gemm(A, matrix_format.distribute(Y)), X @ Y)
    error, last = pytest.approx(np.mean((X - Z) ** 2), rel=1e-12), current().size - 1
    assert opg.mean_squared_error(A, B, root=last) == error
    assert opg.mean_squared_error(A, B, last, broadcast=False) == (error if rank == last else None)


@run_on_every_rank
def test_nan_propagates_as_in_numpy_and_empty_matrices_are_valid(matrix_format):
    X, Y = matrix_format.draw_array(50, 3), matrix_format.draw_array(3, 2)
    X[20, 1] = np.nan
    A, empty = matrix_format.distribute(X), matrix_format.distribute(X[:0])
    matrix_format.assert_close(opg.mean(A), X.mean(axis=0), np.float64)
    matrix_format.assert_close(opg.var(A), X.var(axis=0, ddof=1), np.float64)
    matrix_format.assert_close(opg.cov(A), np.cov(X.T), np.float64)
    matrix_format.assert_close(opg.mm_ata(A), X.T @ X)
    matrix_format.assert_close(opg.col_norm2(A), np.linalg.norm(X, axis=0))
    matrix_format.assert_close(opg.gemm(A, matrix_format.distribute(Y)), X @ Y)
    for undefined in (opg.mean(empty), opg.cov(empty), opg.var(matrix_format.distribute(X[:1]))):
        assert np.isnan(undefined).all()
    assert np.isnan(opg.mean_squared_error(empty, empty))
    for product in (opg.mm_ata(empty), opg.mv_atb(empty, empty)):
        assert_array_equal(product, np.zeros((3, 3)))
    assert opg.all_gather(empty).shape == (0, 3)


@run_on_every_rank
def test_both_eigensolvers_agree_with_eigh(matrix_format):
    square = matrix_format.draw_array(9, 9)
    swap = np.array([[0.0, 1], [1, 0]])  # Its eigenvalues differ in sign alone.
    for S in map(
        matrix_format.round_values, [square + square.T, square @ square.T, swap, np.zeros((3, 3))]
    ):
        for method in (opg.eig_dc, opg.eig_jacobi):
            values, vectors = method(matrix_format.distribute(S))
            matrix_format.assert_close(values, linalg.eigvalsh(S))
            matrix_format.assert_close(vectors * values @ vectors.T, S)
            matrix_format.assert_close(vectors.T @ vectors, np.eye(len(S)))


@run_on_every_rank
def test_svd_is_thin_descending_and_orthonormal(matrix_format):
    tall = matrix_format.draw_array(60, 4)
    repeated = np.hstack([tall[:, :2], tall[:, :2], np.zeros((60, 1))])
    for X in map(
        matrix_format.round_values, [tall, tall + 1e3, tall * 1e-12, tall.T, tall[:1], repeated]
    ):
        A = matrix_format.distribute(X)
        U, S, Vt = opg.svd_eig(A)
        expected = linalg.svdvals(X)
        assert_allclose(S, expected, rtol=matrix_format.tolerance, atol=1e-14 * expected[0])
        assert U.descriptor == replace(A.descriptor, n_cols=min(X.shape))
        U = opg.all_gather(U)
        matrix_format.assert_close(U * S @ Vt, X)
        matrix_format.assert_close(U.T @ U, np.eye(len(S)))
        matrix_format.assert_close(Vt @ Vt.T, np.eye(len(S)))


@run_on_every_rank
def test_least_squares_has_no_absolute_threshold_and_gives_the_minimum_norm(matrix_format):
    tall, Y = matrix_format.draw_array(60, 4), matrix_format.draw_array(60, 2, seed=1)
    powers = np.vander(np.linspace(0, 1, 60), 7)
    for X in map(
        matrix_format.round_values, [tall, tall * 1e-12, powers, np.hstack([tall, tall]), tall[:3]]
    ):
        y = Y[: len(X), 0]
        expected = np.linalg.lstsq(X, y)[0]
        matrix_format.assert_close(
            opg.lstsq_eig(matrix_format.distribute(X), matrix_format.distribute(y)), expected
        )
    matrix_format.assert_close(
        opg.lstsq_eig(matrix_format.distribute(tall), matrix_format.distribute(Y)),
        linalg.lstsq(tall, Y)[0],
    )


@run_on_every_rank
def test_elementwise_functions_return_new_matrices_or_write_to_out(matrix_format):
    X, v, w = matrix_format.draw_array(40, 3), np.array([2.0, 0, 1e-20]), np.arange(40.0) % 3
    A = matrix_format.distribute(X)
    matrix_format.assert_close(opg.mean_center(A, v), X - v)
    matrix_format.assert_close(opg.mean_add(A, v), X + v)
    matrix_format.assert_close(opg.multiply(A, v), X * v)
    assert_allclose(
        opg.all_gather(opg.divide_skip_zero(A, v)), X / [2, 1, 1e-20], matrix_format.tolerance
    )
    for per_row in (w, matrix_format.distribute(w)):
        matrix_format.assert_close(opg.multiply(A, per_row, axis=0), X * w[:, None])
        zeroed = opg.divide_skip_zero(A, per_row, 0, return_zero=True)
        matrix_format.assert_close(zeroed, X / np.where(w, w, np.inf)[:, None])
    out = opg.allocate(A.descriptor, A.dtype)
    assert opg.multiply(A, v, out=out) is out
    matrix_format.assert_close(out, X * v)
    assert_array_equal(opg.all_gather(A), X)
    opg.mean_add(A, v, out=A)
    opg.mean_add(A, v, out=opg.Matrix([part[:] for part in A.parts], A.descriptor, A.dtype))
    matrix_format.assert_close(A, X + 2 * v)


@run_on_every_rank
def test_gathers_and_scalar_sums_reach_the_expected_ranks(matrix_format):
    X, rank, size = matrix_format.draw_array(400, 3), current().rank, current().size
    A, root = matrix_format.distribute(X), size // 2
    gathered, part = opg.gather(A, root), opg.gather_part(A, 3, root)
    if rank == root:
        assert gathered.flags[matrix_format.layout.value]
        assert_array_equal(gathered, X)
        assert_array_equal(part, X[40:100])
    else:
        assert gathered is part is None
    assert_array_equal(opg.all_gather_part(A, 8), X[360:])
    assert opg.all_gather_part(A, 2).shape == (0, 3)
    for values in (X, X[:5]):
        text = opg.format_matrix(values.astype(matrix_format.dtype), "X")
        assert opg.format_matrix(matrix_format.distribute(values), "X") == text
        assert text.endswith(str(values.astype(matrix_format.dtype)))
    total = size * (size - 1) // 2
    assert opg.allreduce_single_sum(matrix_format.dtype(rank) if rank else 0) == total
    expected = total + size * 2**60 if rank == root else None
    assert opg.reduce_single_sum(rank + 2**60, root) == expected


@run_on_every_rank
def test_random_values_depend_on_the_seed_and_the_part_alone(matrix_format):
    A = opg.allocate(matrix_format.distribute(np.ones((200, 5))).descriptor, matrix_format.dtype)
    assert not opg.all_gather(A).any()
    opg.randomize(A, 2, 3, seed=7)
    streams = map(np.random.default_rng, np.random.SeedSequence(7).spawn(9))
    sizes = [size for _, size in A.descriptor.parts]
    expected_parts = [
        stream.uniform(2, 3, (size, 5)) for stream, size in zip(streams, sizes, strict=True)
    ]
    assert_array_equal(opg.all_gather(A), matrix_format.round_values(np.vstack(expected_parts)))
    opg.randomize(A)
    first = opg.all_gather(A)
    opg.randomize(A)
    assert not np.array_equal(first, opg.all_gather(A))
    assert -1 <= first.min() < -0.9 < 0.9 < first.max() < 1
    assert len(np.unique(first, axis=0)) == 200
    opg.randomize(A, 1, 1 + 2 * float(np.finfo(matrix_format.dtype).eps), seed=0)
    assert opg.all_gather(A).max() == 1 + np.finfo(matrix_format.dtype).eps
    opg.reset(A)
    assert not opg.all_gather(A).any()


@run_on_every_rank
def test_invalid_arguments_raise_on_every_rank_and_leave_the_ranks_synchronized(matrix_format):
    X, size = matrix_format.draw_array(20, 3), current().size
    A, deallocated, short = (
        matrix_format.distribute(X),
        matrix_format.distribute(X),
        matrix_format.distribute(X[:10]),
    )
    opg.deallocate(deallocated)
    one_part = opg.allocate(replace(A.descriptor, parts=[(0, 20)]), matrix_format.dtype)
    flipped = opg.Matrix([part[::-1] for part in A.parts], A.descriptor, A.dtype)
    invalid_descriptor = replace(A.descriptor, parts=[(size, 20)])
    calls = {
        "A must be a Matrix, got ndarray": lambda: opg.mean(X),
        "A has been deallocated": lambda: opg.cov(deallocated),
        r"mu must have one entry for each column .* got \(2,\)": lambda: opg.var(A, [1, 2]),
        "v must have one entry for each row": lambda: opg.multiply(A, [1, 2, 3], axis=0),
        "v must hold real numbers": lambda: opg.multiply(A, list("abc")),
        "v must be a local array": lambda: opg.multiply(A, A),
        "axis must be 1": lambda: opg.multiply(A, X[0], axis=2),
        "out partly overlaps": lambda: opg.mean_add(A, X[0], out=flipped),
        r"out must have shape \(20, 3\)": lambda: opg.mean_add(A, X[0], out=short),
        "b must have the same parts as A": lambda: opg.lstsq_eig(A, one_part),
        "B must have shape": lambda: opg.mean_squared_error(A, matrix_format.distribute(X[:, 0])),
        "Y needs a row for each column of X": lambda: opg.gemm(A, A),
        "A must be square": lambda: opg.eig_dc(A),
        "A must be symmetric": lambda: opg.eig_jacobi(matrix_format.distribute(X[:3])),
        "A must be finite": lambda: opg.eig_dc(matrix_format.distribute(X[:3] * np.nan)),
        "A needs at least one row": lambda: opg.svd_eig(matrix_format.distribute(X[:0])),
        "root must be a rank": lambda: opg.gather(A, root=size),
        "index must be from 0 to 8": lambda: opg.all_gather_part(A, 9),
        "dtype must be float32 or float64": lambda: opg.allocate(A.descriptor, int),
        f"assigns a part to rank {size}": lambda: opg.allocate(invalid_descriptor, float),
        "low < high": lambda: opg.randomize(A, 1, 0),
        "seed must be a non-negative integer": lambda: opg.randomize(A, seed=-1),
        "x must be one real number": lambda: opg.allreduce_single_sum([1, 2]),
    }
    if size > 1:
        calls["the same rows"] = lambda: opg.all_gather_part(A, current().rank)
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()
    assert_array_equal(opg.all_gather(A), X)
