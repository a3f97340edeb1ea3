"""A step's state survives a refit only through `warm_start`, and never comes from one block."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from dmlstats.linear_model import Lasso
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler


def test_warm_start_continues_inside_a_pipeline(rng):
    X = rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 30))
    y, scaled = X @ rng.normal(size=30), StandardScaler().fit_transform(X)
    expected, actual = (Lasso(1e-3, max_iter=1, tol=1e-12, warm_start=True) for _ in range(2))
    model = make_pipeline(StandardScaler(), make_pipeline(actual))
    with pytest.warns(ConvergenceWarning):  # noqa: PT031
        first_coef = expected.fit(scaled, y).coef_
        expected.fit(scaled, y)
        model.fit(X, y).fit(X, y)
    assert not np.allclose(first_coef, expected.coef_, atol=1e-3)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-7)


def test_state_in_a_class_attribute_is_rejected_on_dask(rng):
    class Center(TransformerMixin, BaseEstimator):
        mean = 0

        def fit(self, X, y=None):
            type(self).mean = np.mean(X, axis=0)
            return self

        def transform(self, X):
            return X - self.mean

    with pytest.raises(TypeError, match="learns from the rows"):
        make_pipeline(Center()).fit(da.from_array(rng.normal(size=(20, 2)), (10, 2)))
