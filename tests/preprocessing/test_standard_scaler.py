import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing as reference

from dmlstats.datasets import load_boston
from dmlstats.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from tests.error_metrics import compute_relative_error
from tests.input_formats import compute_to_host, make_dask_frame, make_frame


def test_scaling_matches_scikit_learn_on_real_data(dataset):
    assert_scaled_as_by_scikit_learn(dataset[0], dataset[0])


def test_scaling_matches_scikit_learn_however_data_is_passed(input_format):
    X = load_boston(return_X_y=True)[0]
    assert_scaled_as_by_scikit_learn(X, input_format(X))


def assert_scaled_as_by_scikit_learn(X, table):
    model, expected = StandardScaler(), reference.StandardScaler().fit(X)
    scaled = model.fit_transform(table)
    assert_allclose(model.scale_, expected.scale_, rtol=1e-12)
    assert model.n_samples_seen_ == len(X)
    assert compute_relative_error(compute_to_host(scaled), expected.transform(X)) < 1e-12
    assert compute_relative_error(compute_to_host(model.inverse_transform(scaled)), X) < 1e-12


@pytest.mark.parametrize("with_mean", [True, False])
@pytest.mark.parametrize("with_std", [True, False])
def test_options_weights_and_missing_values_match_scikit_learn(with_mean, with_std, rng):
    X, weights = rng.normal(3, 2, (70, 5)), rng.random(70)
    X[rng.random(X.shape) < 0.1] = np.nan
    options = {"with_mean": with_mean, "with_std": with_std}
    model = StandardScaler(**options).fit(X, sample_weight=weights)
    expected = reference.StandardScaler(**options).fit(X, sample_weight=weights)
    assert_allclose(model.transform(X), expected.transform(X), rtol=1e-11)
    assert_allclose(model.n_samples_seen_, weights @ ~np.isnan(X))
    assert (model.mean_ is None, model.scale_ is None) == (expected.mean_ is None, not with_std)


def test_float32_far_from_zero_is_centered_exactly(rng):
    X = rng.normal(1e6, 1, (200_000, 5)).astype(np.float32)
    scaled = StandardScaler().fit_transform(X)
    assert scaled.dtype == np.float32
    assert compute_relative_error(scaled, reference.scale(X.astype(float) - 1e6)) < 1e-7


def test_constant_and_empty_columns_do_not_affect_the_others(rng):
    X = np.column_stack([np.full(9, 0.1), np.full(9, np.nan), 1e-20 * rng.normal(size=9)])
    scaled = StandardScaler().fit_transform(X)
    assert_array_equal(scaled[:, :2], np.tile([0, np.nan], (9, 1)))
    assert scaled[:, 2].std() == pytest.approx(1)


def test_an_infinity_is_rejected_in_a_transform_too():
    with pytest.raises(ValueError, match="column 1 of X contains infinity"):
        StandardScaler().fit([[0, 1], [1, 2]]).transform([[np.nan, np.inf]])


def test_set_output_labels_in_memory_results_and_leaves_dask_lazy(rng):
    frame = make_frame(rng.normal(size=(6, 2)), index=list("abcdef"))
    model = StandardScaler().set_output(transform="pandas")
    expected = reference.StandardScaler().set_output(transform="pandas").fit_transform(frame)
    pd.testing.assert_frame_equal(model.fit_transform(frame.assign(y=1), "y"), expected)
    lazy = model.transform(make_dask_frame((2, 4), frame))
    assert lazy.npartitions == 2
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_index_type=False)


def test_partial_fits_equal_one_fit(rng):
    frame = make_frame(rng.normal(1e6, 1, (60, 3))).mask(rng.random((60, 3)) < 0.2)
    model = (
        StandardScaler()
        .partial_fit(frame[:1])
        .partial_fit(make_dask_frame((20, 39), frame[1:].iloc[:, ::-1]))
    )
    assert_allclose(model.var_, (frame - 1e6).var(ddof=0), rtol=1e-12)
    assert_array_equal(model.n_samples_seen_, frame.count())
    with pytest.raises(ValueError, match="X lacks 'c2'"):
        model.partial_fit(frame.rename(columns={"c2": "other"}))
    assert_array_equal(model.n_samples_seen_, frame.count())


@pytest.mark.parametrize("cls", [StandardScaler, MinMaxScaler, RobustScaler])
def test_rounding_is_not_scaled_up(cls):
    assert cls().fit(np.resize([0.3, 0.1 + 0.2], (50, 1))).scale_ == 1


def test_output_is_inverted_for_any_labels(rng):
    frame = pd.DataFrame(rng.normal(size=(6, 3)), columns=[10, 20, 30])
    model = StandardScaler().fit(frame)
    assert_allclose(
        model.inverse_transform(model.transform(make_dask_frame((2, 4), frame))).compute(), frame
    )
