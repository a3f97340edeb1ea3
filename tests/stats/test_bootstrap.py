import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.linear_model import OLS

from dmlstats import stats
from tests.input_formats import make_dask_array, make_dask_frame, make_frame
from tests.linear_model.problems import make_counting_input

OPTIONS = {"n_resamples": 40, "random_state": 3}


def recover_draws(row_count, weights=None, **options):
    """Return each replicate's counts of the rows, divided by their sum."""
    return stats.bootstrap(np.eye(row_count), weights=weights, **options).bootstrap_distribution.T


def test_every_input_format_gives_the_same_replicates(input_format, rng):
    X, y = rng.normal(size=(60, 4)), rng.normal(size=60)
    expected = stats.bootstrap(X, y, **OPTIONS).bootstrap_distribution
    actual = stats.bootstrap(*input_format(X, y), **OPTIONS).bootstrap_distribution
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_replicate_is_a_weighted_fit(fit_intercept, weight_type, rng):
    X, weights = rng.normal(size=(300, 2)), rng.choice([0, 0.5, 1, 3, 100], 300)
    X[:, 0] += 1e5 * fit_intercept + 2
    y, options = X @ [1, 2] + rng.normal(size=300), OPTIONS | {"weight_type": weight_type}
    draws = recover_draws(300, weights, **options).clip(0)
    lazy = make_dask_array((100, 0, 200), X)
    result = stats.bootstrap(lazy, y, weights=weights, fit_intercept=fit_intercept, **options)
    design = np.column_stack([np.ones(300), X])[:, not fit_intercept :]
    expected = [
        np.linalg.lstsq(design * root[:, None], y * root, 1e-15)[0]
        for root in np.sqrt([weights, *draws])
    ]
    assert_allclose([result.statistic, *result.bootstrap_distribution.T], expected, 1e-6)
    assert_allclose(
        stats.bootstrap(lazy, weights=weights, **options).bootstrap_distribution.T, draws @ X
    )


@pytest.mark.parametrize("mean", [0.3, 1, 7, 64, 500])
def test_draws_are_independent_and_poisson(mean):
    # A row whose draw is constant to 1e-7 gives the scale of the other rows' shares.
    shares = recover_draws(
        301, np.append(np.full(300, mean), 1e15), n_resamples=600, random_state=0
    )
    draws = shares[:, :-1] / shares[:, -1:] * 1e15
    counts = np.bincount(draws.round().astype(int).ravel())
    assert (
        abs(
            counts.cumsum() / draws.size - scipy.stats.poisson(mean).cdf(np.arange(len(counts)))
        ).max()
        < 0.004
    )
    for samples in draws, draws.T:
        correlations = np.corrcoef(samples)[np.triu_indices(len(samples), 1)]
        assert correlations.std() * np.sqrt(samples.shape[1]) == pytest.approx(1, abs=0.02)


def test_errors_and_intervals_agree_with_theory_and_scipy(rng):
    x = rng.exponential(size=500)
    for method in "percentile", "basic":
        result = stats.bootstrap(
            x, n_resamples=4000, confidence_level=0.9, method=method, random_state=0
        )
        expected = scipy.stats.bootstrap(
            (x,),
            np.mean,
            n_resamples=0,
            confidence_level=0.9,
            method=method,
            bootstrap_result=result,
        )
        assert_allclose(result.confidence_interval, expected.confidence_interval)
    assert result.standard_error == pytest.approx(scipy.stats.sem(x), rel=0.04)
    frame = pd.DataFrame({"x": x, "y": x + rng.normal(size=500) * np.sqrt(x)})
    result = stats.bootstrap(frame, "y", n_resamples=4000, method="normal", random_state=0)
    expected = OLS(frame["y"], np.column_stack([np.ones(500), x])).fit(cov_type="HC0")
    assert [*result.statistic.index] == ["intercept", "x"]
    assert_allclose(result.standard_error, expected.bse, 0.07)
    assert_allclose(np.transpose(result.confidence_interval), expected.conf_int(), atol=0.02)


def test_missing_and_constant_columns(rng):
    frame = make_frame(rng.normal(size=(50, 3))).assign(c1=0.1, c2=np.nan)
    frame.loc[:24, "c0"] = np.nan
    result = stats.bootstrap(make_dask_frame((20, 20, 10), frame), **OPTIONS)
    draws = recover_draws(50, **OPTIONS)[:, 25:]
    assert_allclose(result.bootstrap_distribution[0], draws @ frame["c0"][25:] / draws.sum(axis=1))
    assert_array_equal(result.standard_error[["c1", "c2"]], [0, np.nan])
    assert np.isnan(stats.bootstrap(frame, skipna=False).standard_error["c0"])


def test_unidentified_terms_are_nan_in_each_replicate(rng):
    x = rng.normal(size=(50, 2))
    X = np.column_stack([x, x[:, 1], np.arange(50) == 7])
    result = stats.bootstrap(X, rng.normal(size=50), **OPTIONS)
    assert np.isnan(result.standard_error).tolist() == [False, False, True, True, False]
    assert_array_equal(
        np.isnan(result.bootstrap_distribution[4]), recover_draws(50, **OPTIONS)[:, 7] < 1e-9
    )


def test_all_replicates_take_one_read():
    X, y, count_reads = make_counting_input()
    stats.bootstrap(X, y, **OPTIONS)
    assert count_reads() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_resamples": 1}, "n_resamples must be"),
        ({"n_resamples": 2**31}, "Reduce n_resamples"),
        ({"confidence_level": 95.0}, "confidence_level must be"),
        ({"method": "BCa"}, "method must be"),
        ({"random_state": "a"}, "random_state must be"),
        ({"weights": 0.1}, "weight_type='precision'"),
        ({"y": np.ones((10, 2))}, "y must be one column"),
        ({"y": np.full(10, np.nan)}, "target y has missing values"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        stats.bootstrap(np.arange(10.0), **options)
