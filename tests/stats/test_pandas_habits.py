"""Dates, durations, labels in `describe`, `numeric_only`, index levels and `pd.Grouper`."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

from dmlstats import metrics, stats
from dmlstats.naive_bayes import GaussianNB
from tests.input_formats import make_dask_frame, make_ragged_lengths


def create_frame(row_count=60):
    """Return unsorted rows that span a change to summer time, and have a gap of two months."""
    rng = np.random.default_rng(0)
    hours = rng.integers(0, 24 * 30, row_count) + 24 * 90 * (rng.random(row_count) < 0.2)
    day = pd.Series(pd.Timestamp("2025-03-10 05:00") + pd.to_timedelta(hours, "h")).dt.as_unit("s")
    frame = pd.DataFrame(
        {
            "mass": rng.normal(size=row_count),
            "day": day,
            "local": day.dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo").dt.as_unit("ms"),
            "delay": pd.to_timedelta(rng.integers(-99, 99, row_count), "m").as_unit("s"),
            "city": rng.choice(["oslo", "riga", "bern"], row_count, p=[0.7, 0.2, 0.1]),
            "grade": pd.Categorical(rng.choice([3, 1], row_count, p=[0.8, 0.2]), [3, 2, 1]),
            "is_late": rng.random(row_count) < 0.2,
        }
    )
    frame.loc[[0, 7], ["mass", "day", "local", "delay", "city"]] = None
    return frame


FRAME = create_frame()
TIMES = ["day", "local", "delay"]


def convert_to_dask(frame):
    return make_dask_frame(make_ragged_lengths(len(frame)), frame)


@pytest.fixture(params=["pandas", "Dask"])
def convert(request):
    return convert_to_dask if request.param == "Dask" else lambda frame: frame


@pytest.mark.parametrize("name", ["mean", "median", "std", "quantile"])
def test_statistics_of_times_match_pandas(convert, name):
    function, q = getattr(stats, name), [[0.25, 0.5]] * (name == "quantile")
    frame = FRAME[["mass", *TIMES, "city"]]
    for label in TIMES:
        assert np.all(function(convert(frame[label]), *q) == getattr(frame[label], name)(*q))
    expected = getattr(frame[TIMES], name)(*q)
    assert_array_equal(function(convert(frame[TIMES]), *q), expected)
    expected = getattr(frame.groupby("city"), name)(*q)
    assert_frame_equal(function(convert(frame), *q, by="city"), expected, check_index_type=False)


def test_times_in_other_containers(cuda):
    days = FRAME["day"].dropna()
    assert stats.mean(days.to_numpy()[:, None].repeat(2, 1)).tolist() == [days.mean()] * 2
    assert stats.median(np.array(["2025-01-01", "2025-01-03"], "M8[D]")) == pd.Timestamp(
        "2025-01-02"
    )
    local = pl.from_pandas(FRAME[["local"]])
    for table in local, local.lazy():
        assert stats.mean(table)["local"] == FRAME["local"].mean()
    assert stats.mean(local["local"]) == FRAME["local"].mean()
    dates = local.select(pl.col("local").dt.date())
    assert stats.quantile(dates, 0)["local"] == pd.Timestamp(FRAME["local"].min().date())
    assert stats.mean(FRAME["day"], skipna=False) is pd.NaT
    with dask.config.set({"dmlstats.device": "cuda"}):
        assert stats.mean(days[:2], weights=[3, 1]) == days[:2].repeat([3, 1]).mean()


def assert_describes_as_pandas(actual, expected):
    assert list(actual.columns) == list(expected.columns)
    assert [name for name in actual.index if name in ("count", "unique", "top")] == [
        name for name in expected.index if name in ("count", "unique", "top")
    ]
    for (name, label), value in expected.stack().items():
        cell = actual.loc[name, label]
        is_equal = cell == (pytest.approx(value) if isinstance(value, float) else value)
        assert pd.isna(cell) if pd.isna(value) else is_equal, (name, label)


@pytest.mark.parametrize(
    "options",
    [
        {"include": "all"},
        {"include": ["str", "bool"]},
        {"include": ["category", "datetimetz"]},
        {"exclude": "number"},
        {"include": "number", "exclude": "timedelta"},
    ],
    ids=str,
)
def test_describe_selects_and_counts_as_pandas(convert, options):
    assert_describes_as_pandas(stats.describe(convert(FRAME), **options), FRAME.describe(**options))


def test_describe_defaults(convert):
    frame = FRAME.drop(columns="grade")
    expected = frame.describe(include=["number", "datetime", "datetimetz"])
    assert_describes_as_pandas(stats.describe(convert(frame)), expected)
    assert_describes_as_pandas(stats.describe(convert(frame[["city"]])), frame[["city"]].describe())
    assert stats.describe(convert(frame["city"]))[["missing", "top"]].tolist() == [2, "oslo"]
    assert list(stats.describe(convert(frame), include="object")) == ["city"]


def test_describe_takes_polars_types_and_runs_on_workers(on_cluster):
    frame = FRAME.drop(columns="grade").astype({"delay": "m8[ms]"})
    for X in pl.from_pandas(frame).lazy(), convert_to_dask(frame).persist():
        options = {"exclude": ["float", "datetime"]}
        assert_describes_as_pandas(stats.describe(X, **options), frame.describe(**options))
    grouper = pd.Grouper(key="local", freq="W")
    expected = frame[["local", "mass"]].groupby(grouper).mean()
    for X in pl.from_pandas(frame).lazy(), convert_to_dask(frame):
        assert_frame_equal(
            stats.mean(X, by=grouper, numeric_only=True)[["mass"]], expected, check_freq=False
        )


def test_describe_by_group_counts_weights_as_repeated_rows(convert):
    frame = FRAME[["city", "day", "is_late"]].assign(weight=np.arange(len(FRAME)) % 3)
    actual = stats.describe(convert(frame), include="all", by="is_late", weights="weight")
    rows = frame.loc[frame.index.repeat(frame.pop("weight"))]
    for label, group in rows.groupby("is_late"):
        expected = group[["city", "day"]].describe(include="all")
        assert_describes_as_pandas(actual.loc[label].unstack(0, sort=False), expected)
        assert actual.loc[label, ("city", "missing")] == group["city"].isna().sum()


def test_extremes_in_nanoseconds_are_exact(convert):
    times = pd.Series(pd.to_datetime(1_750_000_000 * 10**9 + np.array([77, 1, 5, 3] * 2)))
    summary = stats.describe(convert(times))
    assert (summary["min"], summary["max"]) == (times.min(), times.max())
    assert times.min() <= summary["50%"] <= times.max()


@pytest.mark.parametrize(
    "name", ["mean", "var", "std", "median", "quantile", "skew", "kurtosis", "cov", "corr"]
)
def test_numeric_only_matches_pandas(name):
    actual = getattr(stats, name)(FRAME, numeric_only=True)
    expected = getattr(FRAME[["mass", "is_late"]].astype(float), name)()
    assert list(actual.index) == list(FRAME.mean(numeric_only=True).index)
    assert_allclose(actual, expected)
    query = pl.from_pandas(FRAME[["mass", "city", "is_late"]]).lazy()
    assert_allclose(getattr(stats, name)(query, numeric_only=True), expected)


@pytest.mark.parametrize(
    "by",
    ["city", ["city", "is_late"], pd.Grouper(level=0, sort=True), pd.Grouper(key="is_late")],
    ids=str,
)
def test_index_levels_are_keys(convert, by):
    frame = FRAME.set_index("city")[["mass", "is_late"]]
    actual = stats.mean(convert(frame), by=by)
    assert_frame_equal(actual, frame.groupby(by).mean(), check_index_type=False)


def test_levels_of_a_multiindex_are_keys():
    column = FRAME.set_index(["city", "day"])["mass"]
    for by in ["day", "city"], pd.Grouper(level="day", freq="MS"), pd.Grouper(level=0, sort=True):
        assert_series_equal(stats.mean(column, by=by), column.groupby(by).mean(), check_freq=False)


@pytest.mark.parametrize(
    "options",
    [
        {"key": "day", "freq": "3D"},
        {"key": "day", "freq": "2ME"},
        {"key": "day", "freq": "100h", "origin": "end"},
        {"key": "local", "freq": "D"},
        {"key": "local", "freq": "2W-TUE"},
        {"key": "local", "freq": "35h", "closed": "right", "label": "right", "offset": "2h"},
        {"key": "delay", "freq": "7min"},
    ],
    ids=str,
)
def test_time_bins_match_pandas(convert, options):
    frame, grouper = FRAME[["mass", options["key"]]], pd.Grouper(**options)
    expected = frame.dropna().groupby(grouper).mean()
    assert_frame_equal(stats.mean(convert(frame), by=grouper), expected)


def test_time_bins_in_other_statistics_and_with_other_keys(convert):
    frame = FRAME[["mass", "local", "city"]].dropna()
    series, grouper = frame.set_index("local")["mass"], pd.Grouper(freq="10D")
    groups = series.groupby(grouper)
    assert_series_equal(stats.median(convert(series), by=grouper), groups.median())
    expected = groups.describe()
    assert expected["count"].min() == 0
    assert_frame_equal(stats.describe(convert(series), by=grouper)[expected.columns], expected)
    by = [pd.Grouper(key="local", freq="MS"), "city"]
    expected = frame.groupby(by).var()
    assert_frame_equal(stats.var(convert(frame), by=by), expected, check_index_type=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean(FRAME, by=pd.Grouper(key="day", freq="ms")), "the limit is 1,000,000"),
        (lambda: stats.mean(FRAME, by=pd.Grouper(key="mass", freq="D")), "needs dates"),
        (lambda: stats.mean(FRAME, by=pd.Grouper(key="week", freq="D")), "names column 'week'"),
        (lambda: stats.mean(FRAME, by=pd.Grouper(key="city", dropna=False)), "dropna=False"),
        (lambda: stats.mean([1, 2], by=pd.Grouper(freq="D")), "needs X to be a DataFrame"),
        (lambda: stats.var(FRAME["day"]), "holds dates"),
        (lambda: stats.mean(FRAME, numeric_only=None), "numeric_only must be"),
        (lambda: stats.describe(FRAME, include="complex"), "No column matches"),
        (lambda: stats.describe(FRAME, include="all", exclude="str"), "exclude must be None"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_lazy_probabilities_go_to_parquet_and_to_metrics(tmp_path):
    frame = FRAME[["mass", "grade"]].dropna().astype({"grade": int})
    model, lazy = GaussianNB().fit(frame, "grade"), convert_to_dask(frame)
    model.predict_proba(lazy).to_parquet(tmp_path)
    expected = sklearn.metrics.log_loss(frame["grade"], model.predict_proba(frame))
    for probabilities in model.predict_proba(lazy), dd.read_parquet(tmp_path):
        assert list(probabilities.columns) == ["1", "3"]
        assert metrics.log_loss(lazy["grade"], probabilities) == pytest.approx(expected)
        with pytest.raises(ValueError, match="order of the classes"):
            metrics.log_loss(lazy["grade"], probabilities[["3", "1"]])
