"""The bins resolve features with frequent values, long tails and values too rare to be sampled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats._solvers.trees import binning
from dmlstats._solvers.trees.bin_edges import compute_edges
from dmlstats.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

SINGLE_TREES = [
    HistGradientBoostingRegressor(
        max_iter=1, learning_rate=1.0, min_samples_leaf=1, max_leaf_nodes=None
    ),
    RandomForestRegressor(1, bootstrap=False),
]


@pytest.mark.parametrize("model", SINGLE_TREES, ids=["boosting", "forest"])
def test_a_frequent_value_leaves_the_other_bins_to_the_other_values(model):
    x = np.append(np.zeros(8000), np.linspace(-1, 1, 600))
    predictions = model.fit(x[:, None], x).predict(x[:, None])
    assert_allclose(predictions, x, atol=0.01)
    assert_allclose(predictions[:8000], 0, atol=1e-6)


@pytest.mark.parametrize("model", SINGLE_TREES, ids=["boosting", "forest"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_flag_that_the_sample_lacks_is_split_on(monkeypatch, model, dtype):
    monkeypatch.setattr(binning, "_MAX_SAMPLE_ROWS", 4)
    x = np.zeros(1000, dtype)
    x[[10, 500]] = -1, 1
    assert_allclose(model.fit(x[:, None], x).predict(x[:, None]), x, atol=1e-6)


def test_a_forest_separates_the_extremes_of_a_feature(rng):
    x = np.sort(rng.standard_cauchy(5000))
    model = RandomForestRegressor(1, bootstrap=False).fit(x[:, None], x)
    extremes = np.append(x[:8], x[-8:])
    assert_array_equal(model.predict(extremes[:, None]), extremes)


@pytest.mark.parametrize("sample_size", [20_000, 2000], ids=["all rows", "a tenth of the rows"])
def test_a_forest_resolves_a_long_tail(rng, monkeypatch, sample_size):
    """Without bins, the error of a tree on its training rows would be 0."""
    monkeypatch.setattr(binning, "_MAX_SAMPLE_ROWS", sample_size)
    x = rng.lognormal(size=(20_000, 1))
    assert RandomForestRegressor(1, bootstrap=False).fit(x, x[:, 0]).score(x, x[:, 0]) > 0.998


def test_a_forest_resolves_a_long_tail_of_repeated_integers(rng):
    """Most distinct values are in the tail, as with delays in minutes."""
    x = rng.lognormal(2, 1.3, (100_000, 1)).round()
    errors = RandomForestRegressor(1, bootstrap=False).fit(x, x[:, 0]).predict(x) - x[:, 0]
    assert (abs(errors) <= 0.1 * x[:, 0]).all()


@pytest.mark.parametrize("refines_tails", [False, True])
def test_weights_of_any_range_give_valid_edges(rng, refines_tails):
    for exponent_range in 1, 30, 300:
        weights = 10 ** rng.uniform(-exponent_range, exponent_range, 400)
        for ordered in weights, np.sort(weights), -np.sort(-weights):
            edges, _ = compute_edges(np.arange(400.0), ordered.cumsum(), 255, refines_tails, True)
            assert 0 < len(edges) < 255
            assert (edges[1:] > edges[:-1]).all()


@pytest.mark.parametrize("max_bins", [2, 3, 4, 17, 255])
def test_edges_ascend_fit_the_bins_and_treat_weights_as_repeats(rng, max_bins):
    refines_tails = max_bins == 255
    for distinct_count in rng.integers(1, 3 * max_bins, 30):
        distinct = np.sort(rng.normal(size=distinct_count))
        distinct[0], distinct[-1] = rng.choice([-np.inf, -9]), rng.choice([np.inf, 9])
        counts = rng.zipf(1.5, distinct_count).clip(max=2000)
        edges, _ = compute_edges(distinct.repeat(counts), None, max_bins, refines_tails, True)
        assert len(edges) < max_bins
        assert (edges[1:] > edges[:-1]).all()
        weighted, _ = compute_edges(distinct, counts.cumsum() / 1.0, max_bins, refines_tails, True)
        assert_array_equal(weighted, edges)
