import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model as reference_models
from sklearn import model_selection as reference_selection
from sklearn import pipeline as reference_pipeline
from sklearn import preprocessing as reference
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

import dmlstats
from dmlstats import model_selection
from dmlstats._engine.core import resources
from dmlstats.cluster import KMeans
from dmlstats.compose import TransformedTargetRegressor, make_column_transformer
from dmlstats.linear_model import LinearRegression, Ridge
from dmlstats.pipeline import make_pipeline, make_union
from dmlstats.preprocessing import StandardScaler, TargetEncoder
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_frame, make_ragged_lengths, write_parquet

ROW_COUNT = 90
LENGTHS = make_ragged_lengths(ROW_COUNT)
FEATURES = ["shop", "city"]


@pytest.fixture
def frame(rng):
    shop = rng.integers(0, 25, ROW_COUNT)
    return pd.DataFrame(
        {
            "shop": shop,
            "city": rng.choice(np.array(["Bern", "Oslo", "Riga", np.nan], object), ROW_COUNT),
            "y": rng.normal(size=ROW_COUNT) + shop % 3,
        }
    )


def make_target(frame, kind):
    ranks = frame["y"].rank().astype(int)
    targets = {
        "continuous": frame["y"],
        "binary": (ranks > 60).map({False: "no", True: "yes"}),
        "multiclass": ranks // 31 * 10,
        "whole floats": ranks // 31 * 10.0,
    }
    return targets[kind]


@pytest.mark.parametrize("kind", ["continuous", "binary", "multiclass", "whole floats"])
@pytest.mark.parametrize("smooth", ["auto", 0.0, 3.0])
def test_encodings_agree_with_scikit_learn(frame, kind, smooth):
    X, y = frame[FEATURES], make_target(frame, kind)
    options = {"smooth": smooth, "cv": reference_selection.KFold(3)}
    model, expected = TargetEncoder(**options), reference.TargetEncoder(**options)
    assert_allclose(model.fit_transform(X, y), expected.fit_transform(X, y), atol=1e-13)
    assert model.target_type_ == expected.target_type_
    assert_array_equal(model.classes_, expected.classes_)
    assert_array_equal(model.get_feature_names_out(), expected.get_feature_names_out())
    assert_allclose(model.target_mean_, expected.target_mean_)
    assert_allclose(np.hstack(model.encodings_), np.hstack(expected.encodings_), atol=1e-13)
    new_rows = X[:4].assign(shop=[3, 99, 4, -1], city=["Rome", "Oslo", np.nan, "Bern"])
    assert_allclose(model.transform(new_rows), expected.transform(new_rows), atol=1e-13)


def test_unlisted_categories_count_only_in_the_overall_mean(frame):
    options = {"categories": [[7, 9, 40]], "cv": reference_selection.KFold(3)}
    arguments = frame[["shop"]], frame["y"]
    expected = reference.TargetEncoder(**options).fit_transform(*arguments)
    # scikit-learn gives every unlisted row the last training set's mean, which has its own target.
    fold_means = frame["y"].to_numpy().reshape(3, -1).mean(axis=1)
    other_means = ((fold_means.sum() - fold_means) / 2).repeat(ROW_COUNT // 3)
    expected[:, 0] = np.where(frame["shop"].isin([7, 9]), expected[:, 0], other_means)
    assert_allclose(TargetEncoder(**options).fit_transform(*arguments), expected)


def test_every_input_format_gives_the_same_folds(input_format, rng):
    X, y = rng.integers(0, 4, (40, 4)).astype(float), rng.normal(size=40)
    actual = TargetEncoder().fit_transform(*input_format(X, y))
    assert_allclose(to_dense_array(actual), TargetEncoder().fit_transform(X, y), atol=1e-13)


TRANSFORMERS = {
    "alone": TargetEncoder(),
    "pipeline": make_pipeline(TargetEncoder(), "passthrough"),
    "columns": make_column_transformer((TargetEncoder(), ["city"]), (TargetEncoder(), ["shop"])),
    "nested": make_pipeline(
        make_union(make_pipeline(TargetEncoder())), reference.FunctionTransformer(np.negative)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_no_encoding_depends_on_the_target_of_its_row(frame, name):
    model = clone(TRANSFORMERS[name])
    expected = model.fit_transform(frame, "y")
    changed = frame.assign(y=frame["y"] + 100 * (frame.index == 17))
    for table in changed, make_dask_frame(LENGTHS, changed):
        actual = to_dense_array(model.fit_transform(table, "y"))
        is_unchanged = np.isclose(actual, expected, rtol=0, atol=1e-10).all(axis=1)
        assert is_unchanged[17]
        assert is_unchanged.sum() == ROW_COUNT // 5
    assert not np.allclose(model.transform(changed)[17], actual[17])


def test_files_and_queries_give_the_same_folds(frame, tmp_path):
    frame = frame.assign(unused="text" * 50)
    model = make_column_transformer((TargetEncoder(), FEATURES))
    expected = model.fit_transform(frame, "y")
    result = model.fit_transform(write_parquet(frame, tmp_path, 6), "y")
    assert_allclose(result.compute(), expected)
    assert_allclose(result[result.columns[0]].compute(), expected[:, 0])
    assert_allclose(model.fit_transform(pl.scan_parquet(tmp_path), "y").collect(), expected)


@pytest.mark.parametrize("storage", ["memory", "lazy", "persisted"])
def test_a_pipeline_trains_on_out_of_fold_encodings(frame, storage, on_cluster):
    features = TargetEncoder().fit_transform(frame, "y")
    expected = reference_models.LinearRegression().fit(features, frame["y"]).coef_
    table = frame if storage == "memory" else make_dask_frame(LENGTHS, frame)
    table = table.persist() if storage == "persisted" else table
    model = make_pipeline(TargetEncoder(), LinearRegression())
    nested = make_pipeline(make_column_transformer((clone(model[0]), FEATURES)), Ridge(1e-12))
    wrapped = TransformedTargetRegressor(clone(model))
    dmlstats.fit_together([model, nested, wrapped], table, "y")
    for pipeline in model, nested, wrapped.regressor_:
        assert_allclose(pipeline[-1].coef_, expected)
    assert_allclose(model.predict(frame), model[-1].predict(model[0].transform(frame)))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_cluster_labels_come_from_out_of_fold_encodings(frame, is_lazy):
    features = TargetEncoder().fit_transform(frame, "y")
    clusterer = KMeans(3, init=features[:3])
    expected = clone(clusterer).fit_predict(features)
    table = make_dask_frame(LENGTHS, frame) if is_lazy else frame
    for method in "fit", "fit_transform", "fit_predict":
        model = make_pipeline(TargetEncoder(), clone(clusterer))
        result = getattr(model, method)(table, "y")
        assert_array_equal(to_dense_array(model[-1].labels_), expected)
    assert_array_equal(to_dense_array(result), expected)
    assert not np.array_equal(model.predict(frame), expected)


def test_robust_standard_errors_use_the_out_of_fold_encodings(frame):
    features, y = TargetEncoder().fit_transform(frame, "y"), frame["y"]
    expected = LinearRegression().fit(features, y).summary(features, y, cov_type="HC1")
    model = make_pipeline(TargetEncoder(), LinearRegression()).fit(frame, "y")
    assert_allclose(model.summary(frame, "y", cov_type="HC1"), expected)


def test_a_shuffle_does_not_move_rows_between_the_passes(rng):
    frame = pd.DataFrame({"id": np.arange(400), "y": rng.normal(size=400)})
    table = dd.from_pandas(frame, npartitions=8).shuffle("id", shuffle_method="disk")
    model = make_pipeline(TargetEncoder(smooth=0.0), StandardScaler())
    with dask.config.set({"dmlstats.cache": False}):
        model.fit(table, "y")
    assert model[-1].scale_ < 0.1  # Out of fold, every id is unknown and gets about the mean.


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_search_cross_fits_within_each_training_set(frame, is_lazy):
    cv, grid = reference_selection.KFold(3), {"targetencoder__smooth": [1.0, "auto"]}
    steps = reference.TargetEncoder(cv=cv), reference_models.Ridge()
    expected = reference_selection.GridSearchCV(
        reference_pipeline.make_pipeline(*steps), grid, cv=2
    ).fit(frame[FEATURES], frame["y"])
    search = model_selection.GridSearchCV(make_pipeline(TargetEncoder(cv=cv), Ridge()), grid, cv=2)
    search.fit(make_dask_frame(LENGTHS, frame) if is_lazy else frame, "y")
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert_allclose(search.best_estimator_[-1].coef_, expected.best_estimator_[-1].coef_)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_search_as_a_step_gives_out_of_fold_encodings(frame, is_lazy):
    encoder = make_pipeline(TargetEncoder(), KMeans(2, random_state=0))
    search = model_selection.GridSearchCV(encoder, {"targetencoder__smooth": [0.0]}, cv=2)
    model = make_pipeline(search, StandardScaler())
    model.fit(make_dask_frame(LENGTHS, frame) if is_lazy else frame, "y")
    features = TargetEncoder(smooth=0.0).fit_transform(frame, "y")
    expected = search.best_estimator_[-1].transform(features)
    assert_allclose(model[-1].scale_, expected.std(axis=0))


def test_a_frozen_encoder_uses_the_means_of_all_rows(frame):
    encoder = TargetEncoder()
    encoder.fit_transform(frame, "y")
    union = make_union(FrozenEstimator(encoder), TargetEncoder())
    assert_array_equal(union.fit_transform(frame, "y")[:, :2], encoder.transform(frame))
    features = TargetEncoder().fit_transform(frame, "y")
    last = TargetEncoder().fit(features, frame["y"])
    model = make_pipeline(TargetEncoder(), FrozenEstimator(last))
    assert_array_equal(model.fit_transform(frame, "y"), last.transform(features))


@pytest.mark.parametrize(
    "cv",
    [
        model_selection.StratifiedKFold(3, shuffle=True, random_state=0),
        model_selection.GroupKFold(3),
        reference_selection.KFold(3, shuffle=True, random_state=0),
        reference_selection.LeaveOneGroupOut(),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_a_splitter_determines_the_folds(frame, cv):
    X, y = frame[FEATURES], make_target(frame, "binary")
    options = {"groups": frame["shop"] % 4} if "Group" in type(cv).__name__ else {}
    splits = list(cv.split(X, y, **options))
    expected = reference.TargetEncoder(cv=splits).fit_transform(X, y)
    assert_allclose(TargetEncoder(cv=splits).fit_transform(X, y), expected)
    tables = [X, make_dask_frame(LENGTHS, X)] if "dmlstats" in type(cv).__module__ else [X]
    for table in tables:
        actual = TargetEncoder(cv=cv).fit_transform(table, y, **options)
        assert_allclose(to_dense_array(actual), expected)
        if not options:
            model = make_pipeline(TargetEncoder(cv=cv), StandardScaler()).fit(table, y)
            assert_allclose(model[-1].scale_, expected.std(axis=0))


def test_unshuffled_folds_of_classes_are_stratified(frame):
    X, y = frame[FEATURES], make_target(frame, "multiclass").sort_values(ignore_index=True)
    expected = reference.TargetEncoder(cv=reference_selection.StratifiedKFold(3))
    actual = TargetEncoder(cv=3, shuffle=False).fit_transform(X, y)
    assert_allclose(actual, expected.fit_transform(X, y), atol=1e-13)


@pytest.mark.parametrize("kind", ["continuous", "multiclass"])
def test_weights_count_as_repeated_rows(frame, kind, rng):
    frame, weights = frame.assign(y=make_target(frame, kind)), rng.integers(0, 3, ROW_COUNT)
    repeated = frame.loc[frame.index.repeat(weights)]
    expected = reference.TargetEncoder().fit(repeated[FEATURES], repeated["y"])
    actual = TargetEncoder().fit(frame, "y", weights).transform(frame)
    assert_allclose(actual, expected.transform(frame[FEATURES]), atol=1e-13)


def test_a_target_far_from_zero_keeps_its_digits(frame):
    expected = TargetEncoder().fit_transform(frame, "y")
    actual = TargetEncoder().fit_transform(frame.assign(y=frame["y"] + 1e9), "y")
    assert_allclose(actual - 1e9, expected, atol=1e-6)


def test_one_fraction_in_any_partition_makes_the_target_continuous(frame):
    frame = frame.assign(y=np.append(np.arange(ROW_COUNT - 1) % 2, 0.5))
    model = TargetEncoder().fit(make_dask_frame(LENGTHS, frame), "y")
    assert model.target_type_ == "continuous"
    assert model.target_mean_ == pytest.approx(frame["y"].mean())


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, None, "requires y"),
        ({}, [0.5, np.nan, 1, 2], "target y has missing values"),
        ({}, ["a", None, "b", "a"], "missing values"),
        ({}, np.ones((4, 2)), "1d array"),
        ({"target_type": "binary"}, [0, 1, 2, 0], "y has 3 classes"),
        ({"target_type": "continuous"}, list("abab"), "holds text"),
        ({"smooth": -1}, [0, 1, 0, 1], "'smooth' parameter"),
        ({"cv": 5}, [0, 1, 0, 1], "n_splits=5"),
        ({"cv": model_selection.TimeSeriesSplit(2)}, [0, 1, 0, 1], "exactly once"),
        ({"cv": [([0, 1, 2], [2, 3]), ([2, 3], [0, 1])]}, [0, 1, 0, 1], "all the other rows"),
    ],
)
def test_bad_input_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        TargetEncoder(**{"cv": 2} | options).fit_transform([[0], [0], [1], [1]], y)


def test_too_many_classes_suggest_a_continuous_target():
    with pytest.raises(ValueError, match="target_type='continuous'"):
        TargetEncoder().fit(np.zeros((10_001, 1)), np.arange(10_001))


def test_sums_above_the_memory_limit_are_refused(monkeypatch, rng):
    monkeypatch.setattr(resources, "get_memory_limit", lambda client: 2**26)
    ids = np.arange(20_000)[:, None]  # 256 bytes × 5 folds × 3 sums each are 73 MiB.
    with pytest.raises(ValueError, match="Use fewer folds or columns"):
        TargetEncoder().fit_transform(ids, rng.normal(size=len(ids)))
