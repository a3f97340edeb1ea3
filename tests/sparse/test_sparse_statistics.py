import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from dmlstats.devices.cpu.loaders import dense_sparse_split
from dmlstats.naive_bayes import MultinomialNB
from dmlstats.preprocessing import MaxAbsScaler, StandardScaler
from tests.sparse.tables import (
    make_edge_case_columns,
    make_lazy_csr,
    make_mostly_zeros,
    split_into_panels,
)


def compute_reference_covariance(X, weights=None):
    return np.cov(X - X[0], rowvar=False, fweights=weights)


def test_moments_are_as_accurate_as_dense_ones(sparse_input_format, rng):
    X, weights = make_edge_case_columns(600), rng.integers(0, 3, 600)
    sparse = sparse_input_format(X)
    assert_allclose(stats.mean(sparse), X.mean(axis=0), 1e-13)
    # With no absolute tolerance, the constant columns must come out as exactly 0.
    assert_allclose(stats.var(sparse), compute_reference_covariance(X).diagonal(), 1e-12)
    assert_allclose(
        stats.cov(sparse, weights=weights), compute_reference_covariance(X, weights), 1e-9
    )


@settings(max_examples=15)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(lambda rows: sum(rows) > 1))
def test_any_partitioning_gives_the_same_covariance(rows):
    X = make_edge_case_columns(sum(rows))
    assert_allclose(stats.cov(make_lazy_csr(X, rows)), compute_reference_covariance(X), 1e-9, 1e-13)


def test_a_column_that_is_full_only_where_rows_have_weight_stays_accurate(rng):
    weights = np.where(np.arange(5000) % 10 == 3, rng.random(5000), 0)
    X = np.where(weights > 0, [1.7e9 + rng.normal(size=5000), np.full(5000, 0.1)], 0).T
    expected = np.cov(X - X[3], rowvar=False, aweights=weights, ddof=0)
    assert_allclose(stats.cov(sp.csr_array(X), weights=weights, ddof=0), expected, 1e-11)
    assert_allclose(stats.var(sp.csr_array(X), weights=weights, ddof=0), expected.diagonal(), 1e-11)


def test_one_dense_row_with_all_the_weight_does_not_densify_the_others(monkeypatch):
    monkeypatch.setattr(dense_sparse_split, "_MIN_DENSIFY_ELEMENTS", 10_000)
    X, weights = np.zeros((1000, 300)), np.full(1000, 1e-6)
    X[0], weights[0] = np.arange(1, 301), 5
    assert (
        len(
            dense_sparse_split.split_dense_sparse(
                split_into_panels(X, "s"), X[0], weights
            ).dense_indices
        )
        == 10
    )
    expected = np.cov(X, rowvar=False, aweights=weights, ddof=0)
    assert_allclose(stats.cov(sp.csr_array(X), weights=weights, ddof=0), expected, 1e-9)
    assert_allclose(stats.var(sp.csr_array(X), weights=weights, ddof=0), expected.diagonal(), 1e-9)


def test_value_counts_rejects_a_sparse_matrix():
    with pytest.raises(TypeError, match="dense data is required"):
        stats.value_counts(sp.eye_array(3, format="csr"))


def test_float32_values_far_from_zero_keep_their_variance(rng):
    X = np.c_[rng.normal(1e6, 1, 300_000), make_mostly_zeros(300_000, 3)].astype(np.float32)
    expected = compute_reference_covariance(X.astype(float))
    assert_allclose(stats.var(sp.csr_array(X)), expected.diagonal(), 1e-10)
    assert_allclose(stats.cov(sp.csr_array(X)), expected, 1e-6, 1e-7)


def test_stored_nans_are_skipped_as_pandas_does():
    X = make_mostly_zeros(200, 4)
    X[::7, 1] = X[::5, 2] = np.nan
    for name in "mean", "var", "cov", "corr", "skew", "median":
        expected = getattr(pd.DataFrame(X), name)()
        assert_allclose(getattr(stats, name)(sp.csr_array(X)), expected, 1e-10, err_msg=name)


def test_groups_far_from_zero_keep_their_variance():
    X, by = make_edge_case_columns(500), np.arange(500) % 3
    assert_allclose(
        stats.var(make_lazy_csr(X), by=by), pd.DataFrame(X - X[0]).groupby(by).var(), 1e-11
    )


def test_order_statistics_count_the_zeros(monkeypatch):
    monkeypatch.setattr(dense_sparse_split, "_DENSE_CHUNK_ELEMENTS", 10_000)
    X, q, by = make_mostly_zeros(20_000, 3), [0.02, 0.5, 0.95], np.arange(20_000) % 2
    assert_array_equal(stats.quantile(sp.csr_array(X), q), np.quantile(X, q, axis=0))
    expected = pd.DataFrame(X).groupby(1 - by).quantile(0.95)
    assert_allclose(stats.quantile(sp.csr_array(X), 0.95, by=1 - by), expected, 1e-14)
    assert_array_equal(stats.histogram(sp.csr_array(X))[0][:, 1], np.histogram(X[:, 1])[0])


@pytest.mark.parametrize("name", ["median", "describe", "histogram", "kurtosis"])
def test_statistics_that_visit_every_zero_reject_a_wide_matrix(name):
    with pytest.raises(ValueError, match="sparse and has 10,001 columns"):
        getattr(stats, name)(sp.eye_array(10_001, format="csr"))


def test_a_matrix_without_stored_values_is_all_zeros():
    X = sp.csr_array((5, 3))
    assert not np.any([stats.mean(X), stats.var(X), *stats.cov(X)])


def test_200_000_columns_are_never_densified(rng):
    X = sp.random_array((3000, 200_000), density=1e-4, format="csr", rng=rng)
    y = np.arange(3000) % 3

    def run_sparse_operations(X):
        assert_allclose(stats.mean(X), X.mean(axis=0))
        StandardScaler(with_mean=False).fit_transform(X)
        MaxAbsScaler().fit_transform(X)
        assert MultinomialNB().fit(X, y).score(X, y) > 0.99 or X.shape[1] < 100

    run_sparse_operations(X[:, :50])  # Compiling takes memory too.
    tracemalloc.start()
    run_sparse_operations(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 8 * X.shape[1]
