"""Searches over pipelines and iterative models."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn.compose
import sklearn.impute
import sklearn.linear_model
import sklearn.model_selection
import sklearn.pipeline
import sklearn.preprocessing
from numpy.testing import assert_allclose
from sklearn.exceptions import FitFailedWarning

import dmlstats
from dmlstats.cluster import KMeans
from dmlstats.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from dmlstats.model_selection import GridSearchCV, KFold, cross_val_score
from tests.input_formats import make_dask_array, make_dask_frame, make_frame

GRID = {"ridge__alpha": [0.1, 3, 100]}


@pytest.fixture
def table(rng):
    table = make_frame(rng.normal(size=(150, 2))).assign(kind=rng.choice(list("abcd"), 150))
    table["y"] = table["c0"] + 2 * (table["kind"] == "b") + rng.normal(size=150)
    table.loc[::7, "c1"] = np.nan
    table.loc[0, "kind"] = "once"
    return table


def build_pipeline(library, handle_unknown="ignore"):
    chain, steps = library.pipeline.make_pipeline, library.preprocessing
    columns = library.compose.make_column_transformer(
        (chain(library.impute.SimpleImputer(), steps.StandardScaler()), ["c0", "c1"]),
        (steps.OneHotEncoder(handle_unknown=handle_unknown), ["kind"]),
    )
    return chain(columns, library.linear_model.Ridge())


@pytest.mark.parametrize(("cache", "n_reads"), [(False, 8), ("auto", 2)])
def test_a_search_over_a_pipeline_is_scikit_learns_in_few_reads(cache, n_reads, table):
    cv, reads = KFold(shuffle=True, random_state=0), []
    frame = dd.from_map(
        lambda i: reads.append(i) or table[50 * i : 50 * i + 50], range(3), meta=table[:0]
    )
    with dask.config.set({"dmlstats.cache": cache}):
        actual = GridSearchCV(build_pipeline(dmlstats), GRID, cv=cv).fit(frame, "y")
    assert sorted(reads) == sorted([0, 1, 2] * n_reads)
    reference = sklearn.model_selection.GridSearchCV(build_pipeline(sklearn), GRID, cv=cv)
    reference.fit(table.drop(columns="y"), table["y"])
    for name in "mean_test_score", "std_test_score":
        assert_allclose(actual.cv_results_[name], reference.cv_results_[name], 1e-8)
    assert_allclose(actual.predict(table), reference.predict(table), 1e-8)


def make_list_converter(dtype):
    return lambda numbers: pd.Series([[0] * n for n in numbers], dtype=dtype)


def make_overlapping_intervals(numbers):
    return pd.Categorical.from_codes(numbers, pd.IntervalIndex.from_arrays([0, 1, 2], [3, 3, 3]))


TEXT = pd.ArrowDtype(pa.string())
# How to make a column of the numbers 0 to 2, and how to get them back from its dtype.
COLUMNS = {
    "categories that Dask does not know": (pd.Series, lambda x: x.cat.as_ordered()),
    "dates": (lambda n: pd.to_datetime(n, unit="s", utc=True), lambda x: x.dt.second),
    "periods": (lambda n: pd.to_datetime(n, unit="s").to_period("s"), lambda x: x.dt.second),
    "lists": (make_list_converter(object), lambda x: x.map(len)),
    "Arrow lists": (
        make_list_converter(pd.ArrowDtype(pa.list_(pa.int8()))),
        lambda x: x.list.len(),
    ),
    "Arrow text": (lambda n: pd.array(n.astype(str), TEXT), lambda x: x if x.dtype == TEXT else 0),
    "intervals that overlap": (make_overlapping_intervals, lambda x: x.cat.codes),
}


@pytest.mark.parametrize(("make", "use"), COLUMNS.values(), ids=COLUMNS)
def test_a_function_gets_a_folds_rows_in_their_original_dtype(make, use, rng):
    numbers = rng.integers(3, size=40)
    table = pd.DataFrame({"x": make(numbers)})
    if make is pd.Series:
        table = make_dask_frame((15, 25), table).astype("category")
    step = sklearn.preprocessing.FunctionTransformer(lambda frame: use(frame["x"]).astype(float))
    model = dmlstats.pipeline.make_pipeline(step, LinearRegression())
    folds = KFold(2, shuffle=True, random_state=0)
    assert_allclose(cross_val_score(model, table, 1.0 + numbers, cv=folds, error_score="raise"), 1)


def test_each_fold_is_preprocessed_once_for_all_candidates(table, recorded_passes):
    counts = []
    for grid in {}, GRID:
        recorded_passes.clear()
        GridSearchCV(build_pipeline(dmlstats), grid).fit(table, "y")
        counts.append([len(requests) for requests in recorded_passes])
    # Three passes fit the folds, one scores them, and three refit.
    assert counts == [[10, 5, 5, score_count, 2, 1, 1] for score_count in (5, 15)]


def test_a_category_of_the_test_rows_alone_is_unseen(table):
    with pytest.warns(FitFailedWarning, match="'once'"):
        scores = cross_val_score(build_pipeline(dmlstats, "error"), table, "y")
    assert list(np.isnan(scores)) == [True, False, False, False, False]


def test_held_out_rows_do_not_affect_a_fit(table):
    def compute_training_score(frame):
        search = GridSearchCV(build_pipeline(dmlstats), {}, return_train_score=True, error_score=0)
        return search.fit(frame, "y").cv_results_["split0_train_score"]

    changed = table.copy()
    changed.loc[:29, ["c0", "c1", "y", "kind"]] = 1e6, -1e6, 1e9, "new"
    assert_allclose(compute_training_score(changed), compute_training_score(table), 1e-12)


def test_an_iterative_search_is_scikit_learns(rng):
    X = rng.normal(size=(120, 3))
    y, grid = X[:, 0] + rng.normal(size=120) > 0, {"C": [0.01, 1.0]}
    options = {"scoring": "neg_log_loss", "cv": 3}
    exact = [
        sklearn.model_selection.cross_val_score(
            sklearn.linear_model.LogisticRegression(C=C, tol=1e-10), X, y, **options
        ).mean()
        for C in grid["C"]
    ]
    actual = GridSearchCV(LogisticRegression(), grid, **options).fit(
        make_dask_array((50, 70), X), y
    )
    assert_allclose(actual.cv_results_["mean_test_score"], exact, 1e-4)
    assert_allclose(actual.best_estimator_.coef_, LogisticRegression().fit(X, y).coef_, atol=1e-4)


def test_an_offset_goes_with_its_rows(rng):
    table = make_frame(rng.normal(size=(60, 2))).assign(t=rng.normal(size=60))
    table["y"] = rng.poisson(np.exp(table["c0"] / 2 + table["t"]))
    errors = []
    for train, test in KFold(2).split_data(table):
        model = PoissonRegressor().fit(train, "y", offset="t")
        errors.append(abs(model.predict(test, offset="t") - test["y"]).mean())
    options = {"offset": "t", "cv": 2, "scoring": "neg_mean_absolute_error"}
    actual = cross_val_score(PoissonRegressor(), make_dask_frame((20, 40), table), "y", **options)
    assert_allclose(-actual, errors, 1e-4)
    search = GridSearchCV(PoissonRegressor(), {}, cv=2, scoring=lambda *_, offset: 0)
    expected = PoissonRegressor().fit(table, "y", offset="t").predict(table)
    assert_allclose(search.fit(table, "y", offset="t").predict(table), expected)


def test_a_clusterer_is_searched_by_its_score_method_and_gets_its_labels():
    X = np.tile([0.0, 10.0, 20.0], 6)[:, None]
    search = GridSearchCV(KMeans(random_state=0), {"n_clusters": [1, 3]}, cv=2).fit(X)
    assert_allclose(search.cv_results_["mean_test_score"], [-600, 0], atol=1e-9)
    assert len(set(search.best_estimator_.labels_)) == 3


def test_a_search_can_be_the_last_step_of_a_pipeline(table):
    table, make_pipeline = table[["c0", "y"]], dmlstats.pipeline.make_pipeline
    actual, expected = (
        make_pipeline(dmlstats.impute.SimpleImputer(), last).fit(table, "y").predict(table)
        for last in (GridSearchCV(Ridge(), {"alpha": [3]}), Ridge(3))
    )
    assert_allclose(actual, expected)
