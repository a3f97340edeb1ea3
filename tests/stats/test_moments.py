import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from tests.error_metrics import compute_relative_error, count_correct_digits
from tests.input_formats import make_dask_array, make_dask_frame, make_frame, make_ragged_lengths

ALL = ["mean", "var", "std", "cov", "corr"]
UNIVARIATE = ["Lew", "Lottery", "Mavro", "Michelso", "PiDigits", *(f"NumAcc{i}" for i in "1234")]


def test_statistics_match_pandas_for_every_input_format(input_format, dataset):
    X = dataset[0]
    passed, frame = input_format(X), pd.DataFrame(X)
    assert_allclose(stats.mean(passed), frame.mean(), rtol=1e-12, atol=1e-16)
    assert_allclose(stats.var(passed), frame.var(), rtol=1e-12)
    assert_allclose(stats.corr(passed), frame.corr(), atol=1e-12)


@pytest.mark.parametrize("name", ALL)
def test_missing_values_are_skipped_as_in_pandas(name, rng):
    frame = make_frame(rng.normal(5, 2, (300, 7)))
    frame.iloc[:, :4] = frame.iloc[:, :4].mask(rng.random((300, 4)) < 0.3)
    frame.loc[:120, "c0"] = np.nan
    frame["none"], frame["one"] = np.nan, np.where(np.arange(300) == 200, 1.0, np.nan)
    assert_equal = (
        pd.testing.assert_frame_equal if name in ("cov", "corr") else pd.testing.assert_series_equal
    )
    for table in (frame, make_dask_frame(make_ragged_lengths(300), frame)):
        assert_equal(getattr(stats, name)(table), getattr(frame, name)(), rtol=1e-12, atol=1e-14)


def test_pairs_are_centered_on_the_rows_that_they_share(rng):
    x = np.append(np.zeros(500), 1e9 + rng.normal(size=500))
    y = np.append(np.full(500, np.nan), x[500:] - 1e9 + rng.normal(size=500))
    constant_on_shared_rows = np.append(rng.normal(size=500), np.full(500, 0.1))
    X = np.column_stack([x, y, constant_on_shared_rows])
    for table in (X, make_dask_array((300, 400, 300), X)):
        assert_allclose(stats.cov(table)[0, 1], np.cov(x[500:] - 1e9, y[500:])[0, 1], rtol=1e-12)
        assert stats.cov(table)[1, 2] == 0
        assert np.isnan(stats.corr(table)[1, 2])


@pytest.mark.parametrize("name", ALL)
def test_without_skipna_a_missing_value_affects_only_its_column(name, rng):
    X = rng.normal(size=(50, 3))
    X[7, 1] = np.nan
    expected = {
        "mean": X.mean(0), "var": X.var(0, ddof=1), "std": X.std(0, ddof=1),
        "cov": np.cov(X.T), "corr": np.corrcoef(X.T),
    }[name]  # fmt: skip
    for table in (X, make_dask_array((5, 20, 25), X)):
        assert_allclose(getattr(stats, name)(table, skipna=False), expected, rtol=1e-12)


def test_an_infinity_gives_an_infinite_mean_and_no_variance():
    X = make_dask_array((2, 1, 1), [[1, 1, 1], [np.inf, -np.inf, 2], [2, np.inf, 3], [3, 0, 4]])
    assert_array_equal(stats.mean(X), [np.inf, np.nan, 2.5])
    assert_allclose(stats.var(X), [np.nan, np.nan, 5 / 3])
    assert_array_equal(np.isnan(stats.cov(X)).sum(axis=0), [3, 3, 2])


@pytest.mark.parametrize("name", ALL)
def test_weights_are_frequencies(name, rng):
    frame = make_frame(rng.normal(size=(90, 4))).mask(rng.random((90, 4)) < 0.1)
    weights = rng.integers(0, 4, 90)
    frame.loc[weights == 0, "c0"] = 1e30
    expected = getattr(frame.loc[frame.index.repeat(weights)], name)()
    function, lazy = (
        getattr(stats, name),
        make_dask_frame(make_ragged_lengths(90), frame.assign(w=weights)),
    )
    assert_allclose(function(frame, weights=weights), expected, rtol=1e-11)
    assert_allclose(function(lazy, weights="w"), expected, rtol=1e-11)
    assert list(function(lazy, weights="w").index) == list(frame.columns)


@pytest.mark.parametrize("ddof", [0, 1, 2.5])
def test_ddof_changes_the_divisor(ddof, rng):
    X = rng.normal(size=(20, 3))
    assert_allclose(stats.std(X, ddof=ddof), X.std(0, ddof=ddof), rtol=1e-13)
    assert_allclose(stats.cov(X, ddof=ddof), np.cov(X.T) * 19 / (20 - ddof), rtol=1e-12)
    assert np.isnan(stats.var(X, ddof=20)).all()


@given(st.data())
def test_any_partitioning_gives_the_same_result(data):
    rows = data.draw(
        st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(lambda r: sum(r) > 1)
    )
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    X = rng.normal(
        data.draw(st.sampled_from([0, 1e8])), 1, (sum(rows), data.draw(st.integers(1, 9)))
    )
    X[rng.random(X.shape) < data.draw(st.sampled_from([0, 0.1]))] = np.nan
    for function in (stats.mean, stats.var, stats.cov):
        assert_allclose(function(make_dask_array(rows, X)), function(X), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", UNIVARIATE)
def test_nist_means_and_deviations_have_seven_digits(name, nist):
    values, certified = nist("univariate", name)
    for table in (
        values,
        make_dask_array((1, 1, len(values) // 3, len(values) - 2 - len(values) // 3), values),
    ):
        assert count_correct_digits(stats.mean(table), certified["mean"]) >= 7
        assert count_correct_digits(stats.std(table), certified["std"]) >= 7


def test_float32_far_from_zero_keeps_its_variance(rng):
    X = rng.normal(1e6, 1, (1_000_000, 3)).astype(np.float32)
    expected = np.cov(X.astype(float).T)
    assert_allclose(stats.var(X), np.diag(expected), rtol=1e-12)
    assert compute_relative_error(stats.cov(X), expected) < 1e-7


def test_float32_sums_do_not_lose_small_terms():
    assert stats.mean(make_dask_array((4, 4), np.float32([2**24] + [1] * 7))) == 2097152.875


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e25])
def test_float32_squares_neither_underflow_nor_overflow(scale, rng):
    X = (rng.normal(size=(100_000, 8)) * np.append(np.ones(7), scale)).astype(np.float32)
    assert_allclose(np.diag(stats.cov(X)), X.astype(float).var(0, ddof=1), rtol=1e-7)


def test_an_unrepresentative_shift_sample_costs_no_digits(rng):
    X = rng.normal(1e4, 1, (63 * 4000, 8)).astype(np.float32)
    X[::4000] = 0
    # Only 63 float32 products carry the variance, so their rounding cannot average out.
    assert compute_relative_error(stats.cov(X), np.cov(X.astype(float).T)) < 1e-6


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_nullable_columns(dtype):
    column = make_dask_frame((2, 2, 1), pd.Series([2, None, 4, None, 9], dtype=dtype))
    assert (stats.mean(column), stats.var(column)) == (5, pytest.approx(13, rel=1e-15))


def test_masked_values_are_missing():
    X = np.ma.masked_equal([[1, 2], [-999, 4], [3, 6]], -999)
    assert_array_equal(stats.mean(X), [2, 4])


@pytest.mark.parametrize("dtype", [*"bhilBHIL?", "f2", "g"])
def test_every_numeric_type_converts_without_overflow(dtype, rng):
    info = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else None
    X = (
        rng.integers(info.min, info.max, (99, 5), dtype)
        if info
        else rng.integers(0, 2, (99, 5)).astype(dtype)
    )
    for table in (X, np.asfortranarray(X)):
        assert_allclose(stats.cov(table), np.cov(X.astype(float).T), rtol=1e-11)


@pytest.mark.parametrize("value", [0.1, -1e9 / 3, 1e-200])
def test_a_constant_column_has_variance_exactly_zero(value, rng):
    X = np.column_stack([np.full(999, value), 1e-20 * rng.normal(size=999)])
    weights = rng.random(999)
    for table in (X, make_dask_array(make_ragged_lengths(999), X)):
        assert stats.mean(table, weights=weights)[0] == value
        assert stats.var(table, weights=weights)[0] == 0
        assert not stats.cov(table, weights=weights)[0].any()
        assert_allclose(stats.var(table)[1], X[:, 1].var(ddof=1), rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"ddof": -1}, "ddof must"), ({"ddof": "1"}, "ddof must"), ({"skipna": None}, "skipna must")],
)
def test_a_wrong_parameter_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        stats.var([1, 2], **arguments)
