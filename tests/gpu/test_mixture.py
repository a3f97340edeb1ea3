"""Gaussian mixtures on GPU input, against scikit-learn."""

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose

from dmlstats.mixture import GaussianMixture
from tests.gpus import has_real_gpu
from tests.input_formats import to_gpu
from tests.mixture.problems import assert_same_fit, create_start, draw_clusters

ROW_COUNT = 100_003 if has_real_gpu() else 90


@pytest.mark.parametrize("covariance_type", ["full", "tied", "spherical"])
def test_the_fit_and_its_results_are_scikit_learns(cuda, covariance_type):
    X, _ = draw_clusters(ROW_COUNT, 19, spread=0.5)
    start = create_start(X[:3], covariance_type, tol=0.1, reg_covar=0.1)
    expected = sklearn.mixture.GaussianMixture(**start).fit(X)
    model = GaussianMixture(**start).fit(table := to_gpu(X))
    assert_same_fit(model, expected)
    for method in "predict", "predict_proba", "score_samples":
        result = getattr(model, method)(table)
        assert cuda.holds(result)
        assert_allclose(cuda.to_host(result), getattr(expected, method)(X), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("init_params", ["kmeans", "random"])
def test_a_start_in_float32_far_from_zero_is_that_of_the_cpu(cuda, init_params):
    X = (draw_clusters(ROW_COUNT, spread=20)[0] + 20_000).astype(np.float32)
    model = GaussianMixture(3, init_params=init_params, max_iter=0, random_state=0)
    expected = model.fit(X).score(X)
    assert_allclose(model.fit(to_gpu(X)).score(to_gpu(X)), expected, rtol=1e-9)


def test_a_missing_value_is_named(cuda):
    X, _ = draw_clusters(ROW_COUNT)
    X[-1, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 of X has missing values"):
        GaussianMixture(**create_start(X[:3])).fit(to_gpu(X))
