"""Statistics by group, counts and hypothesis tests, against pandas and SciPy."""

import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

from dmlstats import stats
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats.devices import cpu_device
from tests.engine.test_reads import READS, counted  # noqa: F401
from tests.error_metrics import count_correct_digits
from tests.input_formats import make_dask_frame, make_frame


@pytest.fixture(autouse=True)
def _disable_string_conversion():
    with dask.config.set({"dataframe.convert-string": False}):
        yield


@pytest.fixture
def frame(rng):
    def draw_labels(*labels, dtype=None):
        return pd.Series(rng.choice(np.array(labels, object), 90)).astype(dtype)

    values = np.where(rng.random((90, 2)) < 0.1, np.nan, rng.normal(size=(90, 2)))
    return make_frame(values).assign(
        text=draw_labels("oak", "elm", None, dtype="str"),
        small=draw_labels(-3, 5, 0, dtype="int8"),
        large=draw_labels(10**15, -7, dtype="int64"),
        flag=draw_labels(True, False, dtype=bool),
        real=draw_labels(0.5, np.nan, 2, dtype=float),
        nullable=draw_labels(4, None, 1, dtype="Int64"),
        level=draw_labels(
            "low", "high", None, dtype=pd.CategoricalDtype(["low", "mid", "high"], True)
        ),
        day=draw_labels("2020-01-02", "2019-05-05", None, dtype="datetime64[ns]"),
    )


KEYS = ["text", "small", "large", "flag", "real", "nullable", "level", "day"]


def test_groups_match_pandas_for_every_input_format(input_format, rng):
    X, by = rng.normal(size=(60, 5)), rng.integers(0, 4, 60).astype(float)
    passed, labels = input_format(X, by)
    if isinstance(passed, pd.DataFrame) and isinstance(labels, pd.Series):
        labels = labels.set_axis(passed.index)
    actual, expected = stats.var(passed, by=labels), make_frame(X).groupby(by).var()
    assert list(actual.index) == list(expected.index)
    assert_allclose(actual, expected, rtol=1e-12)
    assert stats.value_counts(labels).to_dict() == pd.Series(by).value_counts().to_dict()


@pytest.mark.parametrize("by", [*KEYS, ["text", "small"], ["level", "nullable", "flag"]], ids=str)
def test_result_layout_matches_pandas(frame, by):
    table = frame[["c0", "c1", *np.atleast_1d(by)]]
    grouped = table.groupby(by, observed=True)
    assert_frame_equal(stats.mean(table, by=by), grouped.mean())
    assert_frame_equal(stats.std(make_dask_frame((0, 1, 49, 40), table), by=by), grouped.std())
    keys = [frame[name] for name in np.atleast_1d(by)]
    assert_series_equal(stats.var(frame["c0"], by=keys, ddof=0), grouped["c0"].var(ddof=0))


@given(sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_weights_are_frequencies_in_any_partitioning(sizes, seed):
    rng, sizes = np.random.default_rng(seed), [*sizes, 1]
    n = sum(sizes)
    table = make_frame(rng.normal(size=(n, 2))).assign(
        g=rng.integers(0, 9, n), w=rng.integers(1, 4, n)
    )
    expected = table.loc[table.index.repeat(table["w"])].drop(columns="w").groupby("g").var()
    assert_frame_equal(
        stats.var(make_dask_frame(sizes, table), by="g", weights="w"), expected, rtol=1e-11
    )


def test_many_groups_over_many_blocks(rng):
    X, by = rng.normal(1e6, 1, (600_000, 3)).astype(np.float32), rng.integers(0, 100_000, 600_000)
    expected = pd.DataFrame(X.astype(float) - 1e6).groupby(by).var()
    assert_frame_equal(stats.var(X, by=by), expected, rtol=1e-11)


def test_groups_without_values_give_nan_and_infinities_stay_in_their_group():
    x, by = [np.nan, np.inf, 1, 2, np.nan], list("abbcc")
    assert_allclose(stats.mean(make_dask_frame((2, 3), pd.Series(x)), by=by), [np.nan, np.inf, 2])
    assert_allclose(stats.mean(x, by=by, skipna=False), [np.nan, np.inf, np.nan])
    assert stats.mean([1, 2], by=[None, None]).empty


@pytest.mark.parametrize("key", KEYS)
def test_counts_match_pandas(frame, key):
    expected = frame[key].value_counts().astype("int64")
    actual = stats.value_counts(make_dask_frame((0, 50, 40), frame)[key])
    assert actual.is_monotonic_decreasing
    assert_series_equal(actual.sort_index(), expected.sort_index())
    label_columns = frame[key], frame["small"].rename("other")
    assert_frame_equal(
        stats.crosstab(*label_columns), pd.crosstab(*label_columns), check_index_type=False
    )


@pytest.mark.parametrize("normalize", [True, "index", "columns"])
def test_counts_take_weights_and_become_proportions(normalize, rng):
    a, b, w = rng.integers(0, 3, (3, 200))
    expected = pd.crosstab(a.repeat(w), b.repeat(w), normalize=normalize)
    assert_frame_equal(stats.crosstab(a, b, weights=w, normalize=normalize), expected)
    rows = make_frame(np.column_stack([a, b]))
    actual = stats.value_counts(rows, normalize=True)
    assert_series_equal(actual.sort_index(), rows.value_counts(normalize=True).sort_index())


def assert_ttest_equal(actual, expected):
    assert_allclose(list(actual), list(expected), rtol=1e-10)
    assert_allclose(actual.df, expected.df, rtol=1e-12)
    assert_allclose(actual.confidence_interval(0.9), expected.confidence_interval(0.9), rtol=1e-10)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_t_tests_match_scipy(frame, alternative):
    X, by = frame[["c0", "c1"]].to_numpy(), frame["flag"].to_numpy()
    options = {"alternative": alternative, "nan_policy": "omit"}
    expected = scipy.stats.ttest_1samp(X, 0.2, **options)
    assert_ttest_equal(stats.ttest_1samp(X, 0.2, alternative=alternative), expected)
    for equal_var in True, False:
        expected = scipy.stats.ttest_ind(X[~by], X[by], equal_var=equal_var, **options)
        actual = stats.ttest_ind(X, by=by, equal_var=equal_var, alternative=alternative)
        assert_ttest_equal(actual, expected)


def test_analysis_of_variance_matches_scipy_and_labels_its_results(frame):
    table = frame[["c0", "c1", "small"]].assign(constant=0.1, empty=np.nan)
    actual = stats.f_oneway(make_dask_frame((30, 60), table), by="small")
    samples = [rows[["c0", "c1"]].to_numpy() for _, rows in table.groupby("small")]
    expected = scipy.stats.f_oneway(*samples, nan_policy="omit")
    assert list(actual.pvalue.index) == ["c0", "c1", "constant", "empty"]
    assert_allclose(actual, np.hstack([expected, np.full((2, 2), np.nan)]), rtol=1e-10)


def test_analysis_of_variance_keeps_its_digits_far_from_zero(rng):
    x, by = rng.normal(size=3000) + 1e12, np.arange(3000) % 3
    expected = scipy.stats.f_oneway(*(x[by == g] - 1e12 for g in range(3)))
    assert (
        count_correct_digits(
            stats.f_oneway(make_dask_frame((900, 2100), pd.Series(x)), by=by), expected
        )
        > 10
    )


@pytest.mark.parametrize("correction", [True, False])
@pytest.mark.parametrize("other", ["flag", "small"])
def test_chi_squared_matches_scipy(frame, other, correction):
    actual = stats.chi2_contingency(frame["text"], frame[other], correction=correction)
    expected = scipy.stats.chi2_contingency(pd.crosstab(frame["text"], frame[other]), correction)
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_allclose(actual_field, expected_field, rtol=1e-12)


@pytest.mark.parametrize(
    "job",
    [
        lambda X, y: stats.std(X, by=y > 0),
        lambda X, y: stats.ttest_ind(X, by=y > 0),
        lambda X, y: stats.chi2_contingency(y > 0, y > 1),
    ],
)
def test_each_partition_is_read_once(job, counted):  # noqa: F811
    job(*counted)
    assert sorted(READS) == list(range(20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1, 2], by=[1]), "X has 2 rows, but by has 1"),
        (lambda: stats.mean([1, 2], by=["a", 1]), "Labels must be of one kind"),
        (lambda: stats.mean(make_frame(np.eye(2)), by="g"), "by names column 'g'"),
        (lambda: stats.ttest_ind([1, 2, 3], by=[1, 2, 3]), "compares 2 groups, but by has 3"),
        (lambda: stats.f_oneway([1, 2], by=[1, 1]), r"needs 2 groups, but by has only \[1\]"),
        (lambda: stats.ttest_1samp([1, 2], [0, 0]), "popmean must be"),
        (lambda: stats.ttest_1samp([1, 2], 0, alternative="more"), "alternative must be"),
        (lambda: stats.crosstab([1], None), "b must hold a label"),
        (lambda: stats.crosstab([[1, 2]], [1]), "a should be a 1d array"),
        (lambda: stats.chi2_contingency([None, 1], [1, None]), "No row has both"),
        (lambda: stats.value_counts(np.arange(1_000_001)), "over 1,000,000 distinct"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_statistics_load_no_heavy_library():
    script = "import sys, dmlstats.stats;assert not {'scipy.stats', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("by", ["level", "nullable", ["level", "text"], ["flag", "level"]], ids=str)
def test_order_statistics_list_groups_as_pandas_does(frame, by):
    table = frame[[*frame.columns[:2], *np.atleast_1d(by).tolist()]]
    groups = table.groupby(by, observed=True)
    for passed in table, make_dask_frame((40, 0, 50), table):
        assert_frame_equal(stats.median(passed, by=by), groups.median())
        assert_frame_equal(stats.quantile(passed, [0.9, 0.1], by=by), groups.quantile([0.9, 0.1]))
        expected = groups.describe()
        assert_frame_equal(stats.describe(passed, by=by)[expected.columns], expected)


@pytest.mark.parametrize("name", ["mean", "median", "describe"])
def test_a_list_of_keys_may_mix_names_columns_and_lists(frame, name):
    table = frame[[frame.columns[0], "text"]]
    actual = getattr(stats, name)(table, by=["text", frame["level"], frame["flag"].tolist()])
    groups = table.groupby(["text", frame["level"], frame["flag"].to_numpy()], observed=True)
    expected = getattr(groups, name)()
    assert_frame_equal(actual[expected.columns], expected)


def test_ttest_ind_subtracts_groups_in_the_order_of_their_categories():
    arm = pd.Series(pd.Categorical(["treated"] * 3 + ["control"] * 3, ["treated", "control"]))
    result = stats.ttest_ind([5, 6, 8, 1, 2, 3], by=arm, alternative="greater")
    expected = scipy.stats.ttest_ind([5, 6, 8], [1, 2, 3], alternative="greater")
    assert_allclose(tuple(result), tuple(expected))


def test_a_series_of_population_means_is_matched_by_label():
    table = pd.DataFrame({"a": [1, 3], "b": [10, 30]})
    result = stats.ttest_1samp(table, pd.Series({"b": 20, "a": 0}))
    assert_allclose(result.statistic, [2, 0])
    with pytest.raises(ValueError, match=r"lacks \['a'\]"):
        stats.ttest_1samp(table, pd.Series({"b": 20, "c": 0}))


def test_quantiles_lose_their_interpolation_as_the_smallest_weight_nears_zero():
    values, q = [1, 2, 3, 4], [0.1, 0.4, 0.9]
    nearly_equal = stats.quantile(values, q, weights=[1, 1, 1, 1 - 1e-9])
    assert_allclose(nearly_equal, np.quantile(values, q))
    uneven = [1, 1, 1, 1e-9]
    expected = np.quantile(values, q, weights=uneven, method="inverted_cdf")
    assert_allclose(stats.quantile(values, q, weights=uneven), expected)


@pytest.mark.parametrize(("group_count", "block_count"), [(10, 4), (50_000, 2)])
def test_many_groups_are_summarized_in_fewer_blocks(monkeypatch, rng, group_count, block_count):
    X, by = rng.random((300_000, 7)), rng.integers(group_count, size=300_000)
    blocks, summarize = [], GroupedMoments.from_block
    plan = cpu_device().plan_blocks(1)._replace(target_count=4, min_elements=2**19)
    monkeypatch.setattr(type(cpu_device()), "plan_blocks", lambda *_, **__: plan)
    monkeypatch.setattr(
        GroupedMoments, "from_block", lambda block: blocks.append(0) or summarize(block)
    )

    assert_allclose(stats.mean(X, by=by), pd.DataFrame(X).groupby(by).mean(), rtol=1e-12)
    assert len(blocks) == block_count
