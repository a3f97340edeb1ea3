"""Small tables for the tests of gradient boosting, and an exact comparison of models."""

from dataclasses import fields

import numpy as np
from numpy.testing import assert_array_equal


def draw_discrete_table(row_count=600, seed=0):
    """Return five features with few distinct values and some NaN, and a noisy target."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, [40, 40, 40, 40, 12], (row_count, 5)).astype(float)
    y = np.sin(X[:, 0] / 5) * X[:, 1] / 20 + X[:, 4] % 3 + rng.normal(size=row_count)
    X[rng.random(X.shape) < 0.05] = np.nan
    return X, y


def draw_continuous_table(row_count, column_count=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return X, X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + rng.normal(size=row_count) / 3


def assert_same_model(actual, expected):
    """Assert that the trees and the scores of early stopping have the same bits."""
    for field in fields(expected._trees):
        arrays = getattr(actual._trees, field.name), getattr(expected._trees, field.name)
        assert_array_equal(*arrays, err_msg=field.name)
    assert_array_equal(actual.train_score_, expected.train_score_)
    assert_array_equal(actual.validation_score_, expected.validation_score_)
