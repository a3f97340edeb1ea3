import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import decomposition as reference

from dmlstats.datasets import load_breast_cancer
from dmlstats.decomposition import PCA
from tests.error_metrics import compute_relative_error
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_ragged_lengths,
)

ATTRIBUTES = ["explained_variance_", "explained_variance_ratio_", "singular_values_"]


def fit_reference(X, *arguments, **options):
    return reference.PCA(*arguments, svd_solver="full", **options).fit(X.astype(float))


def assert_same_model(model, expected, tolerance=1e-9):
    assert model.n_components_ == expected.n_components_
    assert compute_relative_error(model.components_, expected.components_) < tolerance
    assert_allclose(model.mean_, expected.mean_, rtol=tolerance, atol=1e-15)
    for name in [*ATTRIBUTES, "noise_variance_"]:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=tolerance, err_msg=name)


def make_data_with_spectrum(rng, n, stds, dtype):
    rotation = np.linalg.qr(rng.normal(size=(len(stds),) * 2))[0]
    return (rng.normal(size=(n, len(stds))) * stds @ rotation + 3).astype(dtype)


def test_fits_match_scikit_learn_for_every_input_format(input_format):
    X = load_breast_cancer(return_X_y=True)[0][:, :12]
    assert_matches_scikit_learn(X, input_format(X))


def test_fits_match_scikit_learn_on_real_data(dataset):
    X = dataset[0]
    for input_X in X, make_dask_array(make_ragged_lengths(len(X)), X):
        assert_matches_scikit_learn(X, input_X)


def assert_matches_scikit_learn(X, input_X):
    model, expected = PCA(5).fit(input_X), fit_reference(X, 5)
    assert_same_model(model, expected)
    assert model.score(input_X) == pytest.approx(expected.score(X), rel=1e-6)
    scores = model.transform(input_X)
    assert compute_relative_error(compute_to_host(scores), expected.transform(X)) < 1e-9
    restored = expected.inverse_transform(expected.transform(X))
    assert compute_relative_error(compute_to_host(model.inverse_transform(scores)), restored) < 1e-9


@pytest.mark.parametrize("n_components", [None, 1, 0.5, 0.99, np.int64(3)])
@pytest.mark.parametrize("whiten", [False, True])
def test_options_match_scikit_learn(n_components, whiten, rng):
    X = make_data_with_spectrum(rng, 300, np.geomspace(5, 0.1, 8), float)
    model, expected = (
        PCA(n_components, whiten=whiten).fit(X),
        fit_reference(X, n_components, whiten=whiten),
    )
    assert_same_model(model, expected)
    scores = expected.transform(X)
    assert compute_relative_error(model.transform(X), scores) < 1e-9
    assert (
        compute_relative_error(model.inverse_transform(scores), expected.inverse_transform(scores))
        < 1e-9
    )


@pytest.mark.parametrize(
    ("dtype", "min_std", "n_components", "n_passes"),
    [
        ("f4", 0.2, None, 1),
        ("f4", 1e-4, 2, 1),
        ("f4", 1e-3, None, 2),
        ("f4", 1e-5, None, 2),
        ("f8", 0.05, None, 1),
        ("f8", 1e-6, 2, 1),
        ("f8", 1e-5, None, 2),
    ],
)
def test_small_components_are_as_accurate_as_an_svd(
    dtype, min_std, n_components, n_passes, rng, recorded_passes
):
    X = make_data_with_spectrum(rng, 200_000, np.geomspace(1, min_std, 10), dtype)
    model, expected = (
        PCA(n_components, whiten=True).fit(X),
        fit_reference(X, n_components, whiten=True),
    )
    assert len(recorded_passes) == n_passes
    assert_same_model(model, expected, tolerance=1e-5 if dtype == "f4" else 1e-9)
    assert (
        compute_relative_error(model.transform(X[:99]), expected.transform(X[:99].astype(float)))
        < 1e-5
    )
    assert model.components_.dtype == model.transform(X[:2]).dtype == dtype


@pytest.mark.parametrize("weight", [None, 2.0])
def test_only_components_with_close_variances_are_refined(rng, recorded_passes, weight):
    scores = np.linalg.qr(np.column_stack([np.ones(30_000), rng.normal(size=(30_000, 16))]))[0]
    stds = np.append([3, 2.0001, 2, 1.5], np.geomspace(1, 0.5, 12)) * 100
    axes = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    X = (scores[:, 1:] * stds @ axes + 5).astype(np.float32)
    model = PCA(4).fit(X, sample_weight=weight and np.full(len(X), weight))
    assert [request.column_count for (request,) in recorded_passes] == [16, 2]
    assert_same_model(model, fit_reference(X.repeat(int(weight or 1), axis=0), 4), 1e-5)


def test_columns_of_very_different_scales_need_no_second_pass(rng, recorded_passes):
    X = rng.normal(size=(5000, 6)) * [1e5, 1, 1e-2, 1e3, 10, 1e-1]
    assert_same_model(PCA().fit(X), fit_reference(X))
    assert len(recorded_passes) == 1


def test_constant_columns_have_no_variance_and_whiten_to_zero(rng, recorded_passes):
    X = np.insert(rng.normal(size=(100, 3)), [0, 2], 0.1, axis=1)
    model = PCA(whiten=True).fit(X)
    assert_allclose(
        model.explained_variance_[:3], fit_reference(X, 3).explained_variance_, rtol=1e-12
    )
    assert not model.explained_variance_[3:].any()
    assert not model.transform(X)[:, 3:].any()
    assert_allclose(model.components_ @ model.components_.T, np.eye(5), atol=1e-14)
    assert len(recorded_passes) == 1


def test_more_columns_than_rows(rng):
    X = rng.normal(size=(6, 40))
    for table in (X, make_dask_frame((2, 4), pd.DataFrame(X))):
        assert_same_model(PCA(4).fit(table), fit_reference(X, 4))
        assert PCA().fit(table).n_components_ == 6


def test_weights_are_frequencies(rng):
    X, weights = rng.normal(size=(60, 5)), rng.integers(0, 4, 60)
    assert_same_model(
        PCA(3).fit(X, sample_weight=weights), fit_reference(X.repeat(weights, axis=0), 3)
    )


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(lambda r: sum(r) > 1),
    st.integers(0, 99),
)
def test_any_partitioning_gives_the_same_fit(rows, seed):
    X = np.random.default_rng(seed).normal(1e3, 1, (sum(rows), 4))
    partitioned, expected = PCA().fit(make_dask_array(rows, X)), PCA().fit(X)
    assert_allclose(partitioned.components_, expected.components_, atol=1e-9)
    assert_allclose(partitioned.explained_variance_, expected.explained_variance_, rtol=1e-9)


def test_the_row_count_need_not_be_known():
    model = PCA(2).fit(make_dask_frame((2, 2), pd.DataFrame([[3, 0], [-3, 0], [0, 1], [0, -1]])))
    assert_allclose(model.explained_variance_, [6, 2 / 3])
    assert_allclose(model.explained_variance_ratio_, [0.9, 0.1])


def test_signs_do_not_depend_on_the_call():
    X, model = make_dask_array((2, 1), [[3, -4], [0, 0], [-3, 4]]), PCA(1)
    for scores in (model.fit_transform(X), model.transform(X)):
        assert_allclose(scores.compute().ravel(), [-5, 0, 5], atol=1e-14)
    assert_allclose(model.components_, [[-0.6, 0.8]])


@pytest.mark.parametrize(
    ("n_components", "message"),
    [
        *((invalid, "'n_components' parameter") for invalid in (0, -1, 1.0, 2.5, "all", True)),
        (5, "at most n_features=4"),
        (4, "at most n_samples=3"),
    ],
)
def test_an_invalid_n_components_is_named(n_components, message):
    with pytest.raises(ValueError, match=message):
        PCA(n_components).fit(np.eye(3, 4))


def test_weights_that_sum_to_one_are_explained():
    with pytest.raises(ValueError, match="holds frequency weights"):
        PCA().fit(np.eye(4), sample_weight=np.full(4, 0.25))


@pytest.mark.parametrize("n_components", [2, None])
def test_the_gaussian_model_matches_scikit_learn(n_components, rng):
    X, new_X = (
        make_data_with_spectrum(rng, 300, np.geomspace(5, 0.1, 6), float),
        rng.normal(size=(40, 6)),
    )
    model, expected = PCA(n_components).fit(X), fit_reference(X, n_components)
    assert compute_relative_error(model.get_covariance(), expected.get_covariance()) < 1e-9
    assert compute_relative_error(model.get_precision(), expected.get_precision()) < 1e-9
    lazy = make_dask_array((15, 0, 25), new_X)
    assert_allclose(model.score_samples(lazy).compute(), expected.score_samples(new_X), rtol=1e-9)
    assert model.score(lazy) == pytest.approx(expected.score(new_X), rel=1e-9)


@pytest.mark.parametrize("largest", [100, 1e5])
def test_likelihoods_are_accurate_with_a_dominant_axis(largest, rng):
    X, weights = make_data_with_spectrum(rng, 300, [largest, 1, 1, 1], float), rng.random(300)
    model = PCA(1).fit(X)
    scores = (X - model.mean_) @ model.components_.T
    residuals = X - model.mean_ - scores @ model.components_
    variances = np.append(model.explained_variance_, [model.noise_variance_] * 3)
    distances = scores[:, 0] ** 2 / variances[0] + (residuals**2).sum(axis=1) / variances[1]
    expected = -(distances + np.log(2 * np.pi * variances).sum()) / 2
    assert_allclose(model.score_samples(X), expected, rtol=1e-10)
    assert model.score(X, None, weights) == pytest.approx(
        np.average(expected, None, weights), 1e-10
    )


def test_a_singular_model_has_no_likelihood():
    with pytest.raises(ValueError, match="direction without variance"):
        PCA().fit([[0, 1], [1, 1], [3, 1]]).score([[0, 1]])


def test_partial_fit_on_a_stored_model_matches_one_fit(rng):
    X, weights = (
        make_data_with_spectrum(rng, 300, np.geomspace(5, 0.01, 6), float),
        rng.integers(1, 3, 300),
    )
    X[200:] += 10
    model = pickle.loads(pickle.dumps(PCA(0.999).partial_fit(X[:200], None, weights[:200])))
    model.partial_fit(X[200:201], None, weights[200:201])
    model.partial_fit(make_dask_array((50, 49), X[201:]), None, weights[201:])
    assert_same_model(model, fit_reference(X.repeat(weights, axis=0), 0.999))
    assert model.n_samples_ == weights.sum()
