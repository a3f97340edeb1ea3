"""CuPy input gives what NumPy input gives."""

import numpy as np
import pytest
import sklearn.linear_model
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit

from dmlstats import metrics
from dmlstats._solvers.glm import driver
from dmlstats.linear_model import Lasso, LassoCV, LinearRegression, LogisticRegression, RidgeCV
from tests.linear_model.problems import make_regression


@pytest.fixture
def host_and_gpu_data(cuda, rng):
    host = *make_regression(rng, 131), rng.random(131)
    return host, tuple(map(cuda.to_device, host))


@pytest.mark.parametrize(
    "model",
    [Lasso(0.1), LassoCV(alphas=5), RidgeCV(), RidgeCV(cv=ShuffleSplit(2, random_state=0))],
    ids=repr,
)
def test_penalized_fits_match_the_cpu(model, host_and_gpu_data):
    expected, actual = (clone(model).fit(*data) for data in host_and_gpu_data)
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-9)
    assert getattr(actual, "best_score_", 0) == pytest.approx(getattr(expected, "best_score_", 0))
    assert actual.score(*host_and_gpu_data[1]) == pytest.approx(
        expected.score(*host_and_gpu_data[0])
    )


@pytest.mark.parametrize(
    "options", [{"cov_type": "HC1"}, {"cov_type": "cluster", "groups": np.arange(131) % 7}]
)
def test_inference_after_partial_fit_matches_the_cpu(options, host_and_gpu_data):
    def compute_statistics(X, y, weights):
        model = LinearRegression(weight_type="precision").fit(X[:50], y[:50], weights[:50])
        model.partial_fit(X[50:], y[50:], weights[50:])
        return [model.aic_, *model.summary(X, y, weights, **options)["std_err"]]

    assert_allclose(
        compute_statistics(*host_and_gpu_data[1]),
        compute_statistics(*host_and_gpu_data[0]),
        rtol=1e-9,
    )


@pytest.mark.parametrize("metric", [metrics.mean_absolute_error, metrics.r2_score])
def test_metrics_match_the_cpu(metric, host_and_gpu_data):
    expected, actual = (
        metric(y, X[:, 0], sample_weight=weights) for X, y, weights in host_and_gpu_data
    )
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("class_count", [2, 3])
def test_the_fit_on_a_sample_runs_on_the_gpu(cuda, rng, monkeypatch, class_count):
    devices, compute_warm_start = [], driver.compute_warm_start
    monkeypatch.setattr("dmlstats._solvers.glm.warm_start._MAX_UNSAMPLED_ELEMENTS", 0)
    monkeypatch.setattr(
        driver,
        "compute_warm_start",
        lambda block, *arguments: (
            devices.append(block.device) or compute_warm_start(block, *arguments)
        ),
    )
    X = rng.normal(size=(6000, 3))
    y = np.digitize(X @ [1, -1, 0.5] + rng.logistic(size=6000), [0, 1][: class_count - 1])

    model = LogisticRegression(tol=1e-8).fit(cuda.to_device(X), cuda.to_device(y))

    assert devices == [cuda]
    reference = sklearn.linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    np.testing.assert_allclose(model.coef_, reference.fit(X, y).coef_, atol=1e-6)
