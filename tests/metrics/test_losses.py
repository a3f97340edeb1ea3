"""Relative and asymmetric losses and deviances, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as reference

from dmlstats import metrics
from tests.input_formats import make_dask_array, to_gpu

MULTIOUTPUT_LOSSES = {
    "mean_absolute_percentage_error": {},
    "mean_pinball_loss": {"alpha": 0.9},
    "mean_squared_log_error": {},
    "root_mean_squared_log_error": {},
    "explained_variance_score": {},
}


def test_losses_match_scikit_learn_for_every_input_format(input_format, rng):
    y_true, predicted = rng.gamma(2, size=(2, 60, 4))
    passed, weights = input_format(y_true, y_true[:, 0])
    actual = metrics.mean_pinball_loss(passed, input_format(predicted), sample_weight=weights)
    expected = reference.mean_pinball_loss(y_true, predicted, sample_weight=y_true[:, 0])
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", MULTIOUTPUT_LOSSES)
def test_each_output_has_its_weighted_loss_on_the_host_and_on_a_gpu(name, cuda, rng):
    y_true, predicted = rng.integers(0, 200, (2, 50, 2)).astype("u1")
    weights, options = rng.random(50), {"multioutput": "raw_values", **MULTIOUTPUT_LOSSES[name]}
    expected = getattr(reference, name)(
        1.0 * y_true, 1.0 * predicted, sample_weight=weights, **options
    )
    for convert in np.asarray, to_gpu:
        actual = getattr(metrics, name)(
            convert(y_true), convert(predicted), sample_weight=convert(weights), **options
        )
        assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("power", [-1.5, 0, 1, 1.5, 2, 3])
@pytest.mark.parametrize("scale", [1, 1e-70])
def test_deviances_on_their_whole_domain(power, scale, rng):
    y_true, predicted = rng.gamma(2, scale, (2, 1500))
    y_true[::7] *= -1 if power <= 0 else 0 if power < 2 else 1
    options = {"power": power, "sample_weight": rng.random(1500)}
    actual = metrics.mean_tweedie_deviance(y_true, make_dask_array((1, 1499), predicted), **options)
    assert_allclose(actual, reference.mean_tweedie_deviance(y_true, predicted, **options), 1e-12)
    assert metrics.mean_tweedie_deviance(predicted, predicted, power=power) == 0


def test_long_float32_columns_are_summed_in_float64(rng):
    y_true, predicted = rng.gamma(100, size=(2, 70_001)).astype("f4")
    for name in "mean_poisson_deviance", "mean_gamma_deviance", "max_error":
        expected = getattr(reference, name)(y_true.astype(float), predicted.astype(float))
        assert getattr(metrics, name)(y_true, predicted) == pytest.approx(expected, rel=1e-11)


def test_errors_of_large_integers_are_exact():
    assert metrics.max_error(np.array([2**62 + 1, -5]), np.array([2**62 + 8, 0], "u8")) == 7


@pytest.mark.parametrize(
    ("name", "y_true", "predicted", "options", "message"),
    [
        ("mean_poisson_deviance", [-1, 1], [1, 1], {}, "non-negative y and strictly positive"),
        ("mean_poisson_deviance", [1, 1], [0, 1], {}, "strictly positive y_pred"),
        ("mean_poisson_deviance", [1, np.nan], [1, 1], {}, "y_true has missing values"),
        ("mean_gamma_deviance", [0, 1], [1, 1], {}, "strictly positive y and y_pred"),
        ("mean_gamma_deviance", [1, 1], [1, np.inf], {}, "y_pred contains infinity"),
        ("mean_gamma_deviance", np.ones((2, 2)), np.ones((2, 2)), {}, "Multioutput"),
        ("mean_tweedie_deviance", [1], [1], {"power": 0.5}, "power must be"),
        ("mean_pinball_loss", [1], [1], {"alpha": 2}, "alpha must be"),
        ("mean_pinball_loss", [1], [np.nan], {}, "y_pred has missing values"),
        ("mean_absolute_percentage_error", [np.inf], [1], {}, "y_true contains infinity"),
        ("mean_squared_log_error", [-1], [1], {}, "-1 or less"),
        ("max_error", [1, np.nan], [1, 1], {}, "y_true has missing values"),
        ("explained_variance_score", [1, np.nan], [1, 1], {}, "y_true has missing values"),
    ],
)
def test_bad_input_is_named(name, y_true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(y_true, predicted, **options)
