"""Spearman's correlation and the rank tests, against pandas and SciPy."""

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats import stats
from dmlstats.devices.cpu.quantiles.ranks import sort_with_order
from tests.input_formats import make_dask_array, make_dask_frame, make_ragged_lengths

TESTS = ["mannwhitneyu", "kruskal", "ks_2samp"]
ALTERNATIVES = ["two-sided", "less", "greater"]


def make_lazy(table):
    make = make_dask_array if isinstance(table, np.ndarray) else make_dask_frame
    return make(make_ragged_lengths(len(table)), table)


@pytest.fixture
def frame(rng):
    """Columns with no ties, with many, and with infinities, then two with missing values."""
    table = pd.DataFrame(rng.normal(size=(120, 5)) + rng.normal(size=(120, 1)), columns=[*"abcde"])
    table["b"] = table["b"].round()
    table["c"] = table["c"].where(abs(table["c"]) < 2, table["c"] * np.inf)
    table[["d", "e"]] = table[["d", "e"]].round(1).mask(rng.random((120, 2)) < 0.2)
    return table


@given(kind=st.sampled_from(["spread", "close", "dense", "tied"]), seed=st.integers(0, 2))
def test_sorting_orders_values_that_differ_only_in_their_last_bits(kind, seed):
    rng = np.random.default_rng(seed)
    steps = rng.integers(0, {"spread": 2**52, "close": 2**20, "dense": 2**9, "tied": 2}[kind], 3000)
    values = rng.choice([-1, 1], 3000) * (1 + steps * 2.0**-52)
    values[rng.choice(3000, 6)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    actual, order = sort_with_order(values)
    assert_array_equal(actual, np.sort(values[~np.isnan(values)]))
    assert_array_equal(values[order], actual)
    assert len(set(order)) == len(order)


def test_statistics_match_scipy_for_every_input_format(input_format, rng):
    X, groups = rng.normal(size=(60, 4)).round(1), rng.integers(0, 2, 60)
    table = input_format(X)
    expected = scipy.stats.spearmanr(X).statistic
    assert_allclose(stats.corr(table, method="spearman"), expected, atol=1e-14)
    expected = scipy.stats.mannwhitneyu(X[groups == 0], X[groups == 1])
    assert_allclose(stats.mannwhitneyu(table, by=groups), expected, rtol=1e-12)


@pytest.mark.parametrize("convert", [pd.DataFrame, make_lazy])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_spearman_ranks_each_pair_within_its_rows(frame, convert, is_weighted, short_ranges, rng):
    counts = rng.integers(0, 3, len(frame)) if is_weighted else 1
    # pandas would take the infinities for missing values.
    expected = frame.clip(-99, 99).loc[frame.index.repeat(counts)].corr("spearman")
    actual = stats.corr(convert(frame.assign(w=counts / 3)), method="spearman", weights="w")
    pd.testing.assert_frame_equal(actual, expected, atol=1e-14, rtol=0)


def test_workers_return_the_ranks_to_their_partitions(on_cluster, frame, short_ranges):
    actual = stats.corr(make_lazy(frame[[*"abd"]]), method="spearman", skipna=False)
    assert_allclose(actual.iloc[:2, :2], frame[[*"ab"]].corr("spearman"), atol=1e-14)
    assert actual["d"].isna().all()


@pytest.mark.parametrize("convert", [np.asarray, make_lazy])
def test_spearman_of_constant_empty_and_large_integer_columns(convert, short_ranges, rng):
    X = np.column_stack([rng.random(50), np.full(50, 0.1), np.full(50, np.nan)])
    actual = stats.corr(convert(X), method="spearman", weights=rng.random(50))
    assert_array_equal(actual, np.where(np.diag([1, 0, 0]), 1, np.nan))
    small = rng.integers(0, 100, (50, 2))
    actual = stats.corr(convert(small + 2**62), method="spearman")
    assert actual[0, 1] == pytest.approx(scipy.stats.spearmanr(small).statistic, rel=1e-13)


@pytest.mark.parametrize("convert", [pd.DataFrame, make_lazy])
@pytest.mark.parametrize("name", TESTS)
def test_groups_with_ties_weights_and_missing_values(name, frame, convert, short_ranges, rng):
    categories = ["z", "a", "m"] if name == "kruskal" else ["z", "a"]
    groups = pd.Categorical(rng.choice([*categories, None], len(frame)), categories)
    frame = frame.assign(g=groups, w=rng.integers(0, 3, len(frame)))
    actual = getattr(stats, name)(convert(frame), by="g", weights="w")
    for column in "abcde":
        rows = frame.loc[frame.index.repeat(frame["w"])].dropna(subset=column)
        expected = getattr(scipy.stats, name)(*(x for _, x in rows.groupby("g")[column]))
        assert_allclose([actual.statistic[column], actual.pvalue[column]], expected, rtol=1e-11)
    is_nan = getattr(stats, name)(frame, by="g", weights="w", skipna=False).pvalue.isna()
    assert is_nan.tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize("name", TESTS)
def test_separate_samples_may_differ_in_kind_and_column_order(name, short_ranges, rng):
    first, second = (pd.DataFrame(rng.random((n, 2)), columns=["a", "b"]) for n in (90, 41))
    expected = getattr(scipy.stats, name)(first, second)
    for sample in first, make_lazy(first):
        actual = getattr(stats, name)(samples=[sample, second[["b", "a"]]])
        assert_allclose(tuple(actual), tuple(expected), rtol=1e-11)


@pytest.mark.parametrize("alternative", ALTERNATIVES)
@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("mannwhitneyu", (7, 30), {}),
        ("mannwhitneyu", (21, 13), {"method": "exact"}),
        ("mannwhitneyu", (9, 30), {}),
        ("mannwhitneyu", (7, 30), {"method": "asymptotic", "use_continuity": False}),
        ("ks_2samp", (31, 50), {}),
        ("ks_2samp", (31, 50), {"method": "asymp"}),
        ("ks_2samp", (10_001, 53), {}),
    ],
)
def test_each_method_has_the_p_value_of_scipy(name, sizes, options, alternative, rng):
    samples = [rng.normal(0.3 * index, size=size) for index, size in enumerate(sizes)]
    actual = getattr(stats, name)(samples=samples, alternative=alternative, **options)
    expected = getattr(scipy.stats, name)(*samples, alternative=alternative, **options)
    assert_allclose(tuple(actual), tuple(expected), rtol=1e-10)
    if name == "ks_2samp" and actual.statistic > 0:
        assert actual.statistic_location == expected.statistic_location
        assert actual.statistic_sign == expected.statistic_sign


def test_a_few_values_among_very_many_get_the_limit_of_the_exact_p_value(monkeypatch, rng):
    samples = [rng.normal(1, size=3), rng.normal(size=2000)]
    monkeypatch.setattr("dmlstats.stats._rank_tests._MAX_EXACT_ADDITIONS", 0)
    expected = scipy.stats.mannwhitneyu(*samples).pvalue
    assert stats.mannwhitneyu(samples=samples).pvalue == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("alternative", "method"),
    [
        ("two-sided", "auto"),
        ("two-sided", "approx"),
        ("two-sided", "asymp"),
        ("less", "auto"),
        ("greater", "auto"),
    ],
)
def test_one_sample_against_a_distribution(alternative, method, rng):
    X, counts = rng.normal(1, 2, (3000, 2)), rng.integers(0, 3, 3000)
    X[:, 1] = X[:, 1].round(2)
    arguments = scipy.stats.norm.cdf, (1, 2), alternative, method
    for weights in None, counts:
        expected = scipy.stats.ks_1samp(X if weights is None else X.repeat(weights, 0), *arguments)
        actual = stats.ks_1samp(X, *arguments, weights=weights)
        assert_allclose(tuple(actual), tuple(expected), rtol=1e-10)
        assert_array_equal(actual.statistic_location, expected.statistic_location)
        assert_array_equal(actual.statistic_sign, expected.statistic_sign)


def test_one_lazy_sample_is_read_twice(short_ranges, rng):
    x, reads = rng.normal(size=200), []
    lazy = make_dask_array((50, 150), x).map_blocks(lambda b: reads.append(1) or b, meta=x[:0])
    with dask.config.set(scheduler="sync"):
        actual = stats.ks_1samp(lazy, scipy.stats.norm.cdf)
    assert_allclose(tuple(actual), tuple(scipy.stats.ks_1samp(x, scipy.stats.norm.cdf)), 1e-12)
    assert len(reads) == 2 * 2


def test_constant_and_empty_samples_give_nan():
    X, groups = np.array([[1, np.nan], [1, np.nan], [1, 2], [1, 3]]), [0, 0, 1, 1]
    assert_array_equal(stats.kruskal(X, by=groups), np.full((2, 2), np.nan))
    assert_array_equal(stats.mannwhitneyu(X, by=groups).statistic, [2, np.nan])
    assert_array_equal(tuple(stats.ks_2samp(X, by=groups)), [[0, np.nan], [1, np.nan]])


@pytest.mark.parametrize("alternative", ALTERNATIVES)
def test_paired_t_test_drops_a_pair_with_a_missing_value(frame, alternative, rng):
    counts = rng.integers(0, 3, len(frame))
    rows = frame.loc[frame.index.repeat(counts)].dropna(subset=["d", "e"])
    expected = scipy.stats.ttest_rel(rows["d"], rows["e"], alternative=alternative)
    lazy, options = make_lazy(frame), {"alternative": alternative, "weights": counts}
    actual = stats.ttest_rel(lazy["d"], lazy["e"], **options)
    assert_allclose([*actual, actual.df], [*expected, expected.df], rtol=1e-12)
    assert_allclose(actual.confidence_interval(), expected.confidence_interval(), rtol=1e-12)


def test_paired_frames_are_matched_by_column_name(rng):
    first, second = (pd.DataFrame(rng.random((20, 2)), columns=["a", "b"]) for _ in range(2))
    actual = stats.ttest_rel(first, second[["b", "a"]]).statistic
    assert_allclose(actual[["a", "b"]], scipy.stats.ttest_rel(first, second).statistic)
    with pytest.raises(ValueError, match="same columns"):
        stats.ttest_rel(first, second.rename(columns={"a": "c"}))


@pytest.mark.parametrize("bins", [4, [-1, 0, 0, 1, 2]])
@pytest.mark.parametrize("density", [False, True])
def test_histograms_of_groups_share_their_edges(frame, bins, density, rng):
    frame = frame[[*"bd"]].assign(g=rng.choice(["x", "y"], len(frame)), w=rng.random(len(frame)))
    counts, edges = stats.histogram(make_lazy(frame), bins, by="g", weights="w", density=density)
    for column in "bd":
        assert_array_equal(edges[column], np.histogram_bin_edges(frame[column].dropna(), bins))
        for group, rows in frame.dropna(subset=column).groupby("g"):
            with np.errstate(all="ignore"):
                expected, _ = np.histogram(
                    rows[column], edges[column], weights=rows["w"], density=density
                )
            assert_allclose(counts.loc[group, column], expected, atol=1e-13)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.corr([[1, 2]], method="kendall"), "method must be one of"),
        (lambda: stats.kruskal([1, 2], by=[0, 0]), "needs 2 groups"),
        (lambda: stats.ks_2samp([1, 2, 3], by=[0, 1, 2]), "compares 2 groups, but there are 3"),
        (lambda: stats.mannwhitneyu(samples=[[1], [2], [3]]), "compares 2 groups"),
        (
            lambda: stats.kruskal([1, 2, 3, 4], by=[0, 1] * 2, weights=0.25),
            "Weights are frequencies",
        ),
        (lambda: stats.ks_2samp([1, 2], by=[0, 1], weights=1.5, method="exact"), "whole weights"),
        (lambda: stats.mannwhitneyu([1, 2], by=[0, 1], weights=1.5, method="exact"), "whole"),
        (lambda: stats.ks_1samp([1, 2], "norm"), "cdf must be a function"),
        (lambda: stats.ttest_rel([1, 2], [1, 2, 3]), "2 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
