"""Arguments that could be misread: samples, indexes, normalized weights and Arrow columns."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from dmlstats import metrics, stats
from dmlstats.linear_model import LinearRegression, LogisticRegression
from dmlstats.model_selection import cross_val_score, train_test_split
from dmlstats.naive_bayes import GaussianNB
from dmlstats.neighbors import KNeighborsClassifier
from dmlstats.preprocessing import LabelEncoder

each_seed = pytest.mark.parametrize("seed", range(5))
each_test = pytest.mark.parametrize("test", [stats.ttest_ind, stats.f_oneway])
CONTAINERS = [np.asarray, np.ndarray.tolist, pd.DataFrame, lambda X: da.from_array(X, (7, -1))]


@each_seed
def test_separate_samples_of_any_lengths_match_scipy(seed):
    rng = np.random.default_rng(seed)
    samples = [rng.normal(size=(length, 2)) + 1e9 for length in rng.integers(3, 40, 4)]
    samples[1][0, 0] = np.nan
    passed = [CONTAINERS[rng.integers(len(CONTAINERS))](sample) for sample in samples]
    centered = [sample - 1e9 for sample in samples]
    for skipna, nan_policy in (True, "omit"), (False, "propagate"):
        expected = scipy.stats.f_oneway(*centered, nan_policy=nan_policy)
        assert_allclose(stats.f_oneway(samples=passed, skipna=skipna), expected, rtol=1e-9)
        options = {"equal_var": bool(seed % 2), "alternative": "less"}
        expected = scipy.stats.ttest_ind(*centered[:2], nan_policy=nan_policy, **options)
        actual = stats.ttest_ind(samples=passed[:2], skipna=skipna, **options)
        assert_allclose(tuple(actual), tuple(expected), rtol=1e-9)


def test_samples_have_their_own_weights_and_columns_are_matched_by_name(rng):
    first, second = (pd.DataFrame(rng.normal(size=(9, 2)), columns=["x", "y"]) for _ in range(2))
    counts = rng.integers(0, 4, (2, 9))
    expected = scipy.stats.ttest_ind(*map(np.repeat, (first.values, second.values), counts, (0, 0)))
    from_lists = stats.ttest_ind(samples=[first, second[["y", "x"]]], weights=list(counts))
    frames = first.assign(w=counts[0]), second.assign(w=counts[1])[["w", "y", "x"]]
    for actual in from_lists, stats.ttest_ind(samples=frames, weights="w"):
        assert_allclose(actual.statistic[["x", "y"]], expected.statistic)


@each_test
@pytest.mark.parametrize("container", [np.asarray, list, tuple, pd.Series, pl.Series, da.asarray])
def test_positional_data_is_not_read_as_labels(test, container):
    first, second = np.array([0, 1, 1, 0]), container([1, 0, 1, 1])
    for X in first, pd.Series(first), pd.DataFrame({0: first, 1: first}):
        with pytest.raises(TypeError, match=r"samples=\[a, b\].*by=labels"):
            test(X, second)
        with pytest.raises(TypeError, match="samples="):
            test(X, second, second)


@each_test
@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame])
def test_a_positional_name_selects_the_groups(test, container):
    table = container({"x": [1.0, 2, 4, 8], "arm": list("abab")})
    for name in "arm", ["arm"]:
        assert test(table, name).pvalue["x"] == test(samples=[[1, 4], [2, 8]]).pvalue


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": [1, 2]}, TypeError, "either samples, or both X and by"),
        ({"X": [1, 2], "samples": [[1], [2]]}, TypeError, "either samples"),
        ({"samples": np.eye(2)}, TypeError, "must be a list of samples, got ndarray"),
        ({"samples": [[1, 2]]}, ValueError, "needs 2 samples, but samples has 1"),
        ({"samples": [[1, 2]] * 3}, ValueError, "but samples has 3"),
        ({"samples": [[1, 2], np.eye(2)]}, ValueError, r"samples\[1\] has \[0, 1\]"),
        ({"samples": [[1, 2]] * 2, "weights": np.ones(2)}, ValueError, "each of the 2 samples"),
    ],
)
def test_invalid_samples_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        stats.ttest_ind(**arguments)


@each_seed
def test_pandas_labels_are_aligned_by_index(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(40, 2)), rng.permutation(100)[:40])
    first, second = (pd.Series(rng.integers(0, 2, 40), frame.index, name=name) for name in "ab")
    X = frame.sample(rng.integers(30, 41), random_state=seed)
    by = [first, second.sample(frac=1, random_state=rng)]
    for name in "mean", "var", "median", "describe":
        expected = getattr(X.groupby(by), name)()
        assert_frame_equal(getattr(stats, name)(X, by=by)[expected.columns], expected)
    expected = scipy.stats.ttest_ind(*(group for _, group in X.groupby(first)))
    assert_allclose(stats.ttest_ind(X, by=first).statistic, expected.statistic)
    assert_frame_equal(stats.crosstab(*by), pd.crosstab(*by))


def test_labels_beside_a_table_without_an_index_are_paired_by_position():
    labels = pd.Series(list("aab"), [2, 1, 0])
    for X in pl.DataFrame({"x": [1.0, 2, 6]}), np.array([[1.0], [2], [6]]):
        assert stats.mean(X, by=labels).to_numpy().tolist() == [[1.5], [6]]
        assert stats.describe(X, by=labels).xs("max", axis=1, level=1).iloc[:, 0].tolist() == [2, 6]


@pytest.mark.parametrize(("index", "problem"), [([1, 1, 0], "duplicates"), ([0, 1, 5], r"\[2\]")])
def test_indexes_that_cannot_be_aligned_are_an_error(index, problem):
    with pytest.raises(ValueError, match=f"X and by have different indexes.*{problem}"):
        stats.mean(pd.Series([1, 2, 3]), by=pd.Series(list("aab"), index))
    with pytest.raises(ValueError, match="X and by have different indexes"):
        stats.mean(pd.Series([1, 2, 3], index), by=pd.Series(list("aab")))


@each_seed
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weights_that_sum_to_one_are_an_error(seed, dtype):
    rng = np.random.default_rng(seed)
    X, weights, by = rng.normal(size=(20, 2)), rng.random(20).astype(dtype), np.arange(20) % 2
    weights /= weights.sum()
    calls = [(name, {}) for name in ("var", "std", "cov", "describe")]
    calls += [(name, {"by": by}) for name in ("var", "describe", "ttest_ind", "f_oneway")]
    for name, arguments in [*calls, ("ttest_1samp", {"popmean": 0})]:
        with pytest.raises(ValueError, match=r"sum\(weights\) is .*ddof=1"):
            getattr(stats, name)(X, weights=weights, **arguments)
    with pytest.raises(ValueError, match="ddof=1"):
        stats.ttest_ind(samples=[X, X + 1], weights=[weights, weights])
    for name in "skew", "kurtosis":
        with pytest.raises(ValueError, match=f"must exceed [23] for {name}"):
            getattr(stats, name)(X, weights=weights)
    expected = np.cov(X.T, aweights=weights.astype(float), ddof=0)
    assert_allclose(stats.cov(X, weights=weights, ddof=0), expected)
    assert_allclose(stats.var(X, weights=weights, ddof=0), expected.diagonal())


def test_a_group_with_weight_sum_below_one_has_no_variance():
    actual = stats.var([1, 3, 5, 9], by=list("aabb"), weights=[0.25, 0.25, 1, 1])
    assert_array_equal(actual, [np.nan, 8])


LEVELS = ["low", "medium", "high"]
ORDERED_COLUMNS = {
    "Polars": lambda labels: pl.Series(labels, dtype=pl.Enum(LEVELS)),
    "Arrow": lambda labels: pa.array(pd.Categorical(labels, LEVELS, ordered=True)),
    "pandas array": lambda labels: pd.Categorical(labels, LEVELS),
    "pandas index": lambda labels: pd.CategoricalIndex(labels, LEVELS),
}
INTEGER_COLUMNS = {
    "Polars": pl.Series,
    "Arrow": pa.array,
    "chunked Arrow": lambda values: pa.chunked_array([values[:5], values[5:]], pa.int64()),
    "pandas array": lambda values: pd.array(values, "Int64"),
}


@pytest.mark.parametrize("container", ORDERED_COLUMNS)
def test_categorical_columns_keep_their_order(container, rng):
    x, labels = rng.normal(size=30), rng.choice([*LEVELS, None], 30).tolist()
    expected = pd.Series(x).groupby(pd.Categorical(labels, LEVELS)).mean()
    for passed in x, da.from_array(x, 11), dd.from_array(x, 11):
        actual = stats.mean(passed, by=ORDERED_COLUMNS[container](labels))
        assert actual.index.tolist() == LEVELS
        assert_allclose(actual, expected)


def test_an_unordered_dictionary_is_sorted():
    labels = pl.Series(["z", "b", "m"], dtype=pl.Categorical)
    table = pl.DataFrame({"x": [1, 2, 3], "label": labels})
    expected = [("b", 2), ("m", 3), ("z", 1)]
    assert list(stats.mean(table, by="label")["x"].items()) == expected
    assert list(stats.mean(table["x"], by=labels).items()) == expected


@pytest.mark.parametrize("container", INTEGER_COLUMNS)
def test_large_integers_beside_a_null_stay_distinct(container, rng):
    values = [None, *(2**60 + rng.integers(0, 4, 29)).tolist()]
    column, expected = INTEGER_COLUMNS[container](values), pd.Series(values, dtype="Int64")
    assert stats.value_counts(column).to_dict() == expected.value_counts().to_dict()
    assert stats.mean(np.arange(30), by=column).index.tolist() == sorted(set(values[1:]))
    assert stats.mean(INTEGER_COLUMNS[container]([1, None, 2, 3, 4, 5])) == 3
    with pytest.raises(ValueError, match="missing values"):
        LinearRegression().fit(np.arange(30)[:, None], column)


@pytest.mark.parametrize("container", ORDERED_COLUMNS)
def test_categorical_columns_serve_as_targets(container, rng):
    X, labels = rng.normal(size=(30, 2)), np.resize(LEVELS, 30)
    y = ORDERED_COLUMNS[container](labels.tolist())
    for model in GaussianNB(), LogisticRegression(), KNeighborsClassifier():
        expected = model.fit(X, labels).predict(X)
        assert_array_equal(model.fit(X, y).predict(X), expected)
        assert (
            model.score(X, y) == metrics.accuracy_score(y, expected) == np.mean(expected == labels)
        )
    assert_array_equal(
        cross_val_score(GaussianNB(), X, y), cross_val_score(GaussianNB(), X, labels)
    )
    encoder = LabelEncoder()
    assert_array_equal(encoder.fit_transform(y), encoder.fit_transform(labels), strict=True)
    for passed in X, da.from_array(X, (11, -1)):
        actual = train_test_split(passed, y, stratify=y, random_state=0)[2]
        expected = train_test_split(passed, labels, stratify=labels, random_state=0)[2]
        assert_array_equal(np.asarray(actual), np.asarray(expected))


def test_normalized_weights_that_were_rounded_are_an_error():
    with pytest.raises(ValueError, match=r"sum\(weights\) is 1\.02.*ddof"):
        stats.var(np.arange(6.0), weights=np.full(6, 0.17))
