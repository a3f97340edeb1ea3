"""Overlapping clusters, and initial parameters that both libraries can start from."""

import numpy as np
from numpy.testing import assert_allclose

COVARIANCE_TYPES = "full", "tied", "diag", "spherical"
ATTRIBUTES = "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"


def draw_clusters(row_count=120, column_count=4, spread=1.5):
    """Return rows of three correlated clusters, and their labels, which cycle."""
    rng, labels = np.random.default_rng(0), np.arange(row_count) % 3
    mixing = np.eye(column_count) + 0.3 * rng.normal(size=(column_count, column_count))
    centers = spread * rng.normal(size=(3, column_count))
    return rng.normal(size=(row_count, column_count)) @ mixing + centers[labels], labels


def create_start(means, covariance_type="full", **parameters):
    k, p = np.shape(means)
    precision = np.eye(p) + 0.1
    precisions = {
        "full": np.stack([precision] * k),
        "tied": precision,
        "diag": np.full((k, p), 0.5),
        "spherical": np.full(k, 2.0),
    }
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": means,
        "precisions_init": precisions[covariance_type],
        **parameters,
    }


def assert_same_fit(actual, expected, tolerance=1e-9):
    assert (actual.n_iter_, actual.converged_) == (expected.n_iter_, expected.converged_)
    for name in (*ATTRIBUTES, "lower_bound_", "lower_bounds_"):
        values = getattr(actual, name), getattr(expected, name)
        assert np.shape(values[0]) == np.shape(values[1])
        assert_allclose(*values, rtol=tolerance, atol=tolerance, err_msg=name)
