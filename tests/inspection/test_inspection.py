import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import inspection, linear_model

from dmlstats.compose import make_column_transformer
from dmlstats.inspection import _permutation_importance, partial_dependence, permutation_importance
from dmlstats.linear_model import FixedEffectsRegression, LinearRegression, LogisticRegression
from dmlstats.naive_bayes import GaussianNB
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder, PolynomialFeatures
from tests.input_formats import compute_to_host, make_dask_array, make_dask_frame

RNG = np.random.default_rng(0)
X = np.column_stack([np.sort(RNG.normal(size=120)), RNG.normal(size=(120, 3))])
Y, WEIGHTS = X @ [2, 1, 0, 0] + RNG.normal(size=120), RNG.integers(0, 4, 120).astype(float)
TABLE = pd.DataFrame(
    {"tree": RNG.choice(["ash", "elm", "oak"], 120), "age": RNG.integers(9, 90, 120), "x": X[:, 0]}
).assign(y=lambda table: Y + 3 * (table["tree"] == "oak") + table["age"] / 30)


def fit_pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["tree"]), ("passthrough", ["age"]))
    return make_pipeline(columns, LinearRegression()).fit(TABLE, "y")


def compute_score(model, X, y, sample_weight=None):
    return model.score(X, y, sample_weight)


def test_importances_do_not_depend_on_the_input_format(input_format):
    features, y = input_format(X, Y)
    model, options = LinearRegression().fit(features, y), {"n_repeats": 2, "random_state": 0}
    expected = permutation_importance(LinearRegression().fit(X, Y), X, Y, **options)
    actual = permutation_importance(model, features, y, **options)
    assert_allclose(actual.importances, expected.importances, atol=1e-5)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_sorted_feature_is_permuted_across_partitions(is_sampled, rng, monkeypatch):
    if is_sampled:
        monkeypatch.setattr(_permutation_importance, "MAX_LAZY_DONOR_VALUES", 1)
    features = np.column_stack([np.linspace(-1, 1, 10_000), rng.uniform(-1, 1, 10_000)])
    y = features @ [2, 1]
    lazy = make_dask_array([1000] * 10, features)
    result = permutation_importance(LinearRegression().fit(features, y), lazy, y, random_state=0)
    # The squared error grows by twice the variance of the feature's term.
    assert_allclose(result.importances_mean, [2 * 4 / 5, 2 * 1 / 5], rtol=0.03)


@pytest.mark.parametrize("scoring", [None, compute_score])
def test_sampled_donors_keep_rare_values(scoring, rng, monkeypatch):
    monkeypatch.setattr(_permutation_importance, "MAX_LAZY_DONOR_VALUES", 1)
    row_count = 60_000
    table = pd.DataFrame({"flag": 0, "x": rng.normal(size=row_count), "label": "a"})
    table.loc[[5, 6], "flag"], table.loc[7, "x"], table.loc[8, "label"] = 1, 1e4, "b"
    terms = pd.DataFrame(
        {"flag": table["flag"], "x": table["x"] / 1e4, "label": table["label"] == "b"}
    )
    table["y"] = terms.sum(axis=1).astype(float)
    columns = make_column_transformer(
        (OneHotEncoder(drop="first"), ["label"]), remainder="passthrough"
    )
    model = make_pipeline(columns, LinearRegression()).fit(table, "y")
    with dask.config.set(scheduler="sync"):
        frame = make_dask_frame((20_000, 0, 40_000), table)
        result = permutation_importance(
            model, frame, "y", scoring=scoring, n_repeats=1, random_state=0
        )
    assert_allclose(result.importances_mean, 2 * terms.var() / table["y"].var(), rtol=0.01)


def test_each_repeat_scores_a_permutation_of_one_column():
    seen = []

    def record_table(model, features, y):
        seen.append(features.compute())
        return {"first": seen[-1][0, 0]}

    lazy, model = make_dask_array((50, 0, 70), X), LinearRegression().fit(X, Y)
    result = permutation_importance(model, lazy, Y, scoring=record_table, n_repeats=1)
    assert result["first"].importances.ravel().tolist() == [X[0, 0] - seen[1][0, 0], 0, 0, 0]
    for index, table in enumerate(seen[1:]):
        assert (table != X).any(axis=0).tolist() == [j == index for j in range(4)]
        assert_array_equal(np.sort(table, axis=0), np.sort(X, axis=0))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (LinearRegression(), Y),
        (LogisticRegression(), np.digitize(Y, [-1, 1])),
        (make_pipeline(PolynomialFeatures(), GaussianNB()), Y > 0),
    ],
)
def test_shared_passes_give_the_scores_of_permuted_tables(model, y, recorded_passes):
    options = {"n_repeats": 2, "random_state": 0, "sample_weight": WEIGHTS, "max_samples": 1.0}
    lazy, model = make_dask_array((50, 70), X), model.fit(X, y)
    with dask.config.set(scheduler="sync"):
        expected = permutation_importance(model, lazy, y, scoring=compute_score, **options)
    recorded_passes.clear()
    actual = permutation_importance(model, X, y, **options)
    assert_allclose(actual.importances, expected.importances, atol=1e-12)
    assert len(recorded_passes) == 1


def test_a_callable_scores_a_shuffled_frame():
    table = pd.DataFrame({"key": np.arange(120) % 7, "x": X[:, 0], "y": X[:, 0]})
    with dask.config.set(scheduler="sync"):
        frame = make_dask_frame((50, 70), table).shuffle("key")
        model, options = LinearRegression().fit(table, "y"), {"n_repeats": 1, "random_state": 0}
        result = permutation_importance(model, frame, "y", scoring=compute_score, **options)
    assert_allclose(result.importances_mean[0], 0, atol=1e-12)
    assert 1.5 < result.importances_mean[1] < 2.5


def test_an_integer_fixed_effect_gets_its_levels_as_the_grid():
    table = TABLE[["age", "x", "y"]]
    model = FixedEffectsRegression("age").fit(table, "y")
    curve, effects = (
        partial_dependence(model, table, "age", grid_resolution=4),
        model.fixed_effects_["age"],
    )
    assert_array_equal(curve.grid_values[0], effects.index)
    assert_allclose(curve.average[0], table["y"].mean() + effects)


def test_importances_follow_the_columns_of_X():
    model, scoring = fit_pipeline(), ["r2", "neg_mean_absolute_error"]
    frame = make_dask_frame((50, 70), TABLE[["x", "y", "age", "tree"]])
    options = {"n_repeats": 40, "random_state": 0}
    actual = permutation_importance(model, frame, "y", scoring=scoring, max_samples=119, **options)
    expected = inspection.permutation_importance(
        model, TABLE[["x", "age", "tree"]], TABLE["y"], **options
    )
    assert list(actual) == scoring
    assert_allclose(actual["r2"].importances_mean, expected.importances_mean, atol=0.06)
    assert actual["r2"].importances_mean[0] == 0


def test_partial_dependence_is_scikit_learns(input_format):
    labels, options = np.digitize(Y, [-1, 1]), {"grid_resolution": 3, "kind": "both"}
    expected = inspection.partial_dependence(
        GaussianNB().fit(X, labels), X, [2, 0], sample_weight=WEIGHTS, **options
    )
    features, weights = input_format(X, WEIGHTS)
    model = GaussianNB().fit(*input_format(X, labels))
    actual = partial_dependence(model, features, [2, 0], sample_weight=weights, **options)
    assert dask.is_dask_collection(actual.individual) == dask.is_dask_collection(features)
    for key in "grid_values", "average", "individual":
        assert_allclose(compute_to_host(actual[key]), expected[key], atol=1e-5)


def test_text_and_integer_features_have_separate_curves():
    model, frame = fit_pipeline(), make_dask_frame((50, 0, 70), TABLE)
    curves = partial_dependence(model, frame, ["tree", "age"], grid_resolution=4, joint=False)
    assert curves[0].grid_values[0].tolist() == ["ash", "elm", "oak"]
    assert_allclose(curves[1].grid_values[0], np.linspace(*TABLE["age"].quantile([0.05, 0.95]), 4))
    for name, curve in zip(["tree", "age"], curves, strict=True):
        means = [model.predict(TABLE.assign(**{name: v})).mean() for v in curve.grid_values[0]]
        assert_allclose(curve.average, [means])


def test_a_model_of_scikit_learns_is_inspected_on_dask():
    model, lazy = linear_model.LogisticRegression().fit(X, Y > 0), make_dask_array((50, 70), X)
    options = {"features": 1, "custom_values": {1: [0.0, 2.5]}}
    expected = inspection.partial_dependence(model, X, **options).average
    assert_allclose(partial_dependence(model, lazy, **options).average, expected)
    actual = permutation_importance(model, lazy, Y > 0, n_repeats=1, random_state=0)
    assert actual.importances_mean.argmax() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": 4}, r"must be in \[0, 3\]"),
        ({"features": 0, "method": "recursion"}, "Pass method='brute'"),
        ({"features": [0, 1, 2], "grid_resolution": 110}, "1,331,000 points"),
        ({"features": 0, "percentiles": (0.9, 0.1)}, "two increasing numbers"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        partial_dependence(LinearRegression().fit(X, Y), X, **options)
