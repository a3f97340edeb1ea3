"""Offsets, extreme rows, tight clusters, tiny scales and components that collapse or are empty."""

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.mixture import GaussianMixture
from tests.input_formats import make_dask_array
from tests.mixture.problems import COVARIANCE_TYPES, assert_same_fit, create_start, draw_clusters

X, LABELS = draw_clusters()
pytestmark = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


def assert_components_are_the_clusters(model, values, labels):
    """Compare with the moments of separate clusters, each about one of its own rows."""
    groups = [values[labels == label].astype(float) for label in range(model.n_components)]
    components = model.predict(np.array([group[0] for group in groups], values.dtype))
    assert_array_equal(model.predict(values), components[labels])
    matrices = np.array([np.cov((group - group[0]).T, bias=True) for group in groups])
    matrices += model.reg_covar * np.eye(values.shape[1])
    variances = matrices.diagonal(0, 1, 2)
    expected = {
        "full": matrices,
        "tied": np.average(matrices, axis=0, weights=list(map(len, groups))),
        "diag": variances,
        "spherical": variances.mean(axis=1),
    }[model.covariance_type]
    order = slice(None) if model.covariance_type == "tied" else components
    tolerance = 2e-7 if values.dtype == np.float32 else 1e-9
    assert_allclose(model.covariances_[order], expected, rtol=tolerance, atol=1e-18)


def test_float32_far_from_zero_gives_the_fit_near_zero(covariance_type):
    far = (X + 20_000).astype(np.float32)
    near = far - np.float64(20_000)
    model = GaussianMixture(**create_start(far[:3], covariance_type)).fit(far)
    expected = sklearn.mixture.GaussianMixture(**create_start(near[:3], covariance_type)).fit(near)
    assert model.covariances_.dtype == model.means_.dtype == np.float32
    assert_allclose(model.covariances_, expected.covariances_, rtol=2e-7)
    assert_allclose(model.score_samples(far), expected.score_samples(near), rtol=2e-7)


@pytest.mark.parametrize(("dtype", "distance"), [(np.float32, 20_000), (np.float64, 1e10)])
def test_tight_clusters_far_apart_keep_their_covariances(covariance_type, dtype, distance):
    values = (X + distance * LABELS[:, None]).astype(dtype)
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    assert_components_are_the_clusters(model.fit(make_dask_array((50, 70), values)), values, LABELS)


def test_an_extreme_row_leaves_the_other_component_exact(covariance_type):
    values, labels = X.astype(np.float32), np.zeros(len(X), int)
    values[7], labels[7] = 1e30, 1
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(values)
    assert_components_are_the_clusters(model, values, labels)


def test_an_extreme_row_in_a_component_with_others_is_isolated_or_an_error(covariance_type):
    values, labels = X.copy(), np.zeros(len(X), int)
    values[7], labels[7] = [3e12, 1e12, -7e12, 2e12], 1
    model = GaussianMixture(**create_start(X[:2], covariance_type))
    if covariance_type != "tied":  # A shared matrix grows with the row, and never releases it.
        assert_components_are_the_clusters(model.fit(values), values, labels)
    if covariance_type in ("full", "tied"):
        with pytest.raises(ValueError, match="remove its extreme rows"):
            GaussianMixture(covariance_type=covariance_type).fit(values)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_distant_initial_mean_costs_no_digits(covariance_type):
    start = create_start(np.full((1, 4), 1e40), covariance_type, max_iter=1)
    assert_components_are_the_clusters(GaussianMixture(**start).fit(X), X, 0 * LABELS)


def test_tiny_weights_and_units_are_not_flushed(covariance_type):
    def fit(scale, weight):
        start = create_start(X[:3] * scale, covariance_type, reg_covar=0)
        start["precisions_init"] = start["precisions_init"] / scale**2
        model = GaussianMixture(**start).fit(X * scale, sample_weight=np.full(len(X), weight))
        return model.covariances_ / scale**2

    for scale, weight in (1e-153, 1), (1, 1e-306):
        assert_allclose(fit(scale, weight), fit(1, 1), rtol=1e-9)


def test_an_empty_component_is_scikit_learns(covariance_type):
    start = create_start([X[0], X[1], np.full(4, 100)], covariance_type)
    model = GaussianMixture(**start).fit(X)
    assert model.weights_[2] < 1e-10 or covariance_type == "tied"
    assert_same_fit(model, sklearn.mixture.GaussianMixture(**start).fit(X), tolerance=1e-7)


def test_a_collapsed_component_names_reg_covar(covariance_type):
    values = np.vstack([X, np.full((7, 4), 100.1)])
    if is_tied := covariance_type == "tied":
        values[: len(X), 0] = 0.3
    model = GaussianMixture(**create_start([X[0], np.full(4, 99)], covariance_type, reg_covar=0))
    subject = "the components" if is_tied else "component 1"
    with pytest.raises(ValueError, match=f"reg_covar=0.0: {subject} collapsed"):
        model.fit(values)
