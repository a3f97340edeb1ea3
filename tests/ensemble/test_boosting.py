"""The results of gradient boosting in memory, against scikit-learn and from first principles."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as reference
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss, roc_auc_score

from dmlstats.ensemble import HistGradientBoostingClassifier as Classifier
from dmlstats.ensemble import HistGradientBoostingRegressor as Regressor
from tests.ensemble.boosting_data import (
    assert_same_model,
    draw_continuous_table,
    draw_discrete_table,
)

TARGETS = {
    "real": lambda y: y,
    "positive": np.exp,
    "counts": lambda y: np.exp(y / 2).round(),
    "binary": lambda y: y > 1,
    "classes": lambda y: np.digitize(y, [0, 1, 2]),
}


def fit_reference(model, *arguments, **options):
    parameters = model.get_params()
    del parameters["subsample"]
    return getattr(reference, type(model).__name__)(**parameters).fit(*arguments, **options)


def get_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


@pytest.mark.parametrize(
    ("model", "target", "is_weighted"),
    [
        (Regressor(min_samples_leaf=5), "real", False),
        (Regressor(categorical_features=[4], l2_regularization=3.0), "real", True),
        (Regressor(max_leaf_nodes=None, max_bins=16), "real", False),
        (Regressor(max_leaf_nodes=7, max_depth=3, max_bins=16), "real", True),
        (Regressor("absolute_error"), "real", False),
        (Regressor("quantile", quantile=0.3), "real", False),
        (Regressor("quantile", quantile=0.9), "real", True),
        (Regressor("gamma"), "positive", False),
        (Regressor("poisson"), "counts", True),
        (Regressor(monotonic_cst=[1, -1, 0, 0, 0]), "real", False),
        (Regressor(interaction_cst=[{0, 1}, {1, 2}]), "real", False),
        (Regressor(interaction_cst="no_interactions"), "real", False),
        (Classifier(interaction_cst="pairwise", class_weight="balanced"), "binary", False),
        (Classifier(early_stopping=True, validation_fraction=None), "binary", True),
        (Classifier(max_depth=4, class_weight={0: 3.0, 2: 0.5}), "classes", True),
    ],
    ids=str,
)
def test_the_trees_equal_those_of_scikit_learn(model, target, is_weighted, rng):
    X, y = draw_discrete_table()
    y, weights = TARGETS[target](y), rng.uniform(0.5, 2, len(y)) if is_weighted else None
    model = clone(model).set_params(max_iter=6).fit(X, y, weights)
    expected, X_new = fit_reference(model, X, y, weights), draw_discrete_table(seed=1)[0] + 0.25
    X_new[:, 4] = np.floor(X_new[:, 4])
    assert_allclose(get_scores(model, X_new), get_scores(expected, X_new), rtol=0, atol=1e-9)
    assert_allclose(model.train_score_, expected.train_score_, rtol=1e-9)


@pytest.mark.parametrize("scoring", ["loss", None, "neg_log_loss"])
def test_early_stopping_on_explicit_validation_rows_equals_that_of_scikit_learn(scoring, rng):
    (X, y), (X_val, y_val) = draw_discrete_table(), draw_discrete_table(200, seed=1)
    y, y_val = np.where(y > 1, "high", "low"), np.where(y_val > 1, "high", "low")
    validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": rng.uniform(0, 2, 200)}
    model = Classifier(scoring=scoring, learning_rate=0.4, n_iter_no_change=3).fit(
        X, y, **validation
    )
    expected = fit_reference(model, X, y, **validation)
    assert model.n_iter_ == expected.n_iter_ < 100
    assert_allclose(model.validation_score_, expected.validation_score_, rtol=1e-9)
    assert_allclose(model.train_score_, expected.train_score_, rtol=1e-9)


def test_the_validation_rows_are_stratified_and_are_not_trained_on():
    y, labels = np.repeat([0, 1, 2], [150, 49, 1]), []

    def record_labels(model, X, y):
        labels.append(y)
        return model.score(X, y)

    X = np.arange(200.0)[:, None]
    options = {"validation_fraction": 0.2, "early_stopping": True, "scoring": record_labels}
    model = Classifier(max_iter=1, **options).fit(X, y)
    assert [np.bincount(part, minlength=3).tolist() for part in labels[:2]] == [
        [120, 39, 1],
        [30, 10, 0],
    ]
    assert model._trees.weights[0] == 160


def test_a_warm_start_continues_the_same_model():
    X, y = draw_discrete_table()
    options = {"subsample": 0.7, "max_features": 0.6, "categorical_features": [4]}
    model = Classifier(max_iter=7, early_stopping=True, random_state=0, **options)
    resumed = clone(model).set_params(max_iter=3, warm_start=True).fit(X, TARGETS["classes"](y))
    resumed = pickle.loads(pickle.dumps(resumed)).set_params(max_iter=7, random_state=1)
    assert_same_model(resumed.fit(X, TARGETS["classes"](y)), model.fit(X, TARGETS["classes"](y)))


def test_a_warm_start_on_other_rows_fits_the_residuals_of_the_old_trees():
    X, y = draw_continuous_table(600)
    model = Regressor(max_iter=3, warm_start=True).fit(X[:300], y[:300])
    residuals = y[300:] - model.predict(3 * X[300:])
    model.set_params(max_iter=4, learning_rate=1.0).fit(3 * X[300:], y[300:])
    tree = Regressor(max_iter=1, learning_rate=1.0).fit(3 * X[300:], residuals)
    assert_allclose(
        y[300:] - model.predict(3 * X[300:]), residuals - tree.predict(3 * X[300:]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (Regressor("gamma"), "positive", "predict"),
        (Classifier(), "binary", "decision_function"),
        (Classifier(), "classes", "predict_proba"),
        (Classifier(), "classes", "predict"),
    ],
)
def test_each_stage_is_the_result_of_a_shorter_fit(model, target, method):
    X, y = draw_discrete_table(200)
    X, y = pd.DataFrame(X).add_prefix("x"), TARGETS[target](y)
    models = [clone(model).set_params(max_iter=count).fit(X, y) for count in (1, 2, 3)]
    for stage, expected in zip(getattr(models[-1], f"staged_{method}")(X), models, strict=True):
        assert_array_equal(stage, getattr(expected, method)(X), strict=True)


def test_subsample_draws_other_rows_for_each_tree_and_updates_all_scores():
    X, y = draw_continuous_table(4000)
    options = {"early_stopping": True, "validation_fraction": None, "random_state": 0}
    model = Regressor(max_iter=5, subsample=0.25, **options).fit(X, y)
    row_counts = model._trees.weights[model._trees.tree_starts[:-1]]
    assert_allclose(row_counts, 1000, atol=4 * np.sqrt(4000 * 0.25 * 0.75))
    assert len(set(row_counts)) > 1
    assert_allclose(-model.train_score_[-1], np.mean((y - model.predict(X)) ** 2) / 2)


def test_max_features_draws_each_feature_equally_often():
    X, y = draw_continuous_table(200)
    options = {"max_iter": 400, "max_depth": 1, "learning_rate": 1e-3, "random_state": 0}
    trees = Regressor(max_features=0.25, **options).fit(X, y)._trees
    assert_allclose(np.bincount(trees.features[trees.tree_starts[:-1]]), 100, atol=35)


def test_a_row_of_weight_zero_is_ignored(rng):
    X, y = draw_continuous_table(600)
    is_retained = rng.random(600) < 0.7
    model = Regressor(max_iter=4).fit(X, np.where(is_retained, y, 1e30), is_retained * 1.0)
    assert_allclose(
        model.predict(X), Regressor(max_iter=4).fit(X[is_retained], y[is_retained]).predict(X)
    )


@pytest.mark.parametrize("outlier", [1e6, 1e10])
def test_an_extreme_target_does_not_erase_the_others(outlier):
    """The outlier's leaf is apart from the others, whose errors must converge all the same."""
    X, y = draw_continuous_table(3000)
    X = X.round(1)
    X[:20], y[0] = 100, outlier
    model = Regressor(max_iter=60, learning_rate=0.5).fit(X, y)
    errors = [np.std(y[20:] - m.predict(X[20:])) for m in (model, fit_reference(model, X, y))]
    assert errors[0] < 1.05 * errors[1] < 0.3 * y[20:].std()


def test_the_held_out_loss_of_a_heavy_tailed_target_is_that_of_scikit_learn(rng):
    X = rng.normal(size=(12_000, 4))
    y = np.exp(X[:, 0] + X[:, 1] * X[:, 2] / 2) + rng.standard_t(1.5, len(X))
    for loss, power in ("squared_error", 2), ("absolute_error", 1):
        model = Regressor(loss, max_iter=20, max_leaf_nodes=15, early_stopping=False)
        fits = model.fit(X[:6000], y[:6000]), fit_reference(model, X[:6000], y[:6000])
        actual, expected = (np.mean(abs(fit.predict(X) - y)[6000:] ** power) for fit in fits)
        assert actual < 1.01 * expected


@pytest.mark.parametrize("unit", [2.0**-200, 2.0**200])
def test_the_unit_of_the_target_does_not_matter(unit):
    X, y = draw_discrete_table()
    expected = Regressor(max_iter=4).fit(X, y).predict(X)
    assert_array_equal(Regressor(max_iter=4).fit(X, y * unit).predict(X), expected * unit)


def test_a_class_of_one_in_100_000_is_learned(rng):
    X = rng.integers(0, 100, (300_000, 2)).astype(np.float32)
    y = np.zeros(len(X), bool)
    y[np.flatnonzero((X > 96).all(axis=1))[:3]] = True
    model = Classifier(max_iter=8, l2_regularization=1.0, early_stopping=False).fit(X, y)
    probabilities, expected = model.predict_proba(X), fit_reference(model, X, y).predict_proba(X)
    assert log_loss(y, probabilities) == pytest.approx(log_loss(y, expected), rel=1e-4)
    assert roc_auc_score(y, probabilities[:, 1]) > 0.99


@pytest.mark.parametrize("model", [Classifier(), Regressor("poisson")], ids=str)
def test_rare_events_without_a_signal_keep_a_loss_near_that_of_their_rate(model, rng):
    """Unlimited Newton steps give hundreds of rows a probability of 1, or a count of e ** 100."""
    X, y = rng.normal(size=(200_000, 2)), np.arange(100_000) == 7
    model = clone(model).set_params(max_iter=5, early_stopping=False).fit(X[:100_000], y)
    new = X[100_000:]
    rates = model.predict_proba(new)[:, 1] if is_classifier(model) else model.predict(new)
    assert rates.mean() < 1e-4


def test_infinities_are_extreme_values_and_nan_is_apart():
    X = np.array([-np.inf, -1e308, 0, 1e308, np.inf, np.nan])[:, None]
    model = Regressor(max_iter=1, learning_rate=1.0, min_samples_leaf=1).fit(X, np.arange(6.0))
    assert_allclose(model.predict(X), np.arange(6), atol=1e-6)


def test_text_and_categories_are_matched_by_value():
    frame = pd.DataFrame({"city": ["Lima", "Oslo", None, "Pune"] * 30, "x": 0.0})
    frame["size"] = pd.Categorical(["S", "M", "L"] * 40)
    y = np.tile([1.0, 2, 4, 8], 30) + np.tile([0, 16, 32], 40)
    model = Regressor(max_iter=40, learning_rate=0.5, min_samples_leaf=5).fit(frame, y)
    assert model.is_categorical_.tolist() == [True, False, True]
    new = pd.DataFrame({"city": pd.Categorical(["Pune", "Bern"]), "x": 0.0, "size": ["L", "M"]})
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(new), [40, 20], atol=1e-4)


def test_an_unseen_code_is_predicted_as_a_missing_value():
    X, y = np.tile([0, 1, np.nan], 30)[:, None], np.tile([1.0, 4, 8], 30)
    model = Regressor(categorical_features=[0], max_iter=30, learning_rate=0.5).fit(X, y)
    assert_allclose(model.predict([[-1.0], [np.nan], [1], [2]]), [8, 8, 4, 8], atol=1e-6)


def test_every_one_of_700_categories_gets_its_own_value(rng):
    effects, codes = rng.normal(size=700), np.arange(700).repeat(12)
    frame = pd.DataFrame({"id": [f"user {code}" for code in codes]})
    model = Regressor(max_iter=25, learning_rate=0.5, min_samples_leaf=5).fit(frame, effects[codes])
    assert_allclose(model.predict(frame), effects[codes], atol=0.02)
    assert_array_equal(model.feature_importances_, [1])


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (Regressor(), [0, np.nan, 1, 2], {}, "target y has missing values"),
        (Regressor(), [0, np.inf, 1, 2], {}, "target y contains infinity"),
        (Regressor(), np.ones((4, 2)), {}, "it has 2 columns"),
        (Regressor("gamma"), [0, 1, 1, 2], {}, "strictly positive y. It has the value 0"),
        (Regressor("poisson"), [0, 0, 0, 0], {}, "All of y is 0"),
        (Regressor("quantile"), [0, 1, 1, 2], {}, "'quantile' parameter .* got None"),
        (Regressor(subsample=0), [0, 1, 1, 2], {}, "'subsample' parameter"),
        (Regressor(), [0, 1e308, -1e308, 0], {}, "too large for float64"),
        (Regressor(early_stopping=True, validation_fraction=4), [0, 1, 1, 2], {}, "takes 4 of 4"),
        (Regressor(), [0, 1, 1, 2], {"y_val": [0]}, "X_val was not provided"),
        (Regressor(), [0, 1, 1, 2], {"X_val": [[0, 1]], "y_val": [0]}, "2 features"),
        (Classifier(), [0, 1, 1, 0], {"X_val": [[0]], "y_val": [2]}, r"y_val has .* \[2\]"),
        (Classifier(), [1, 1, 1, 1], {}, "only one class"),
        (Classifier(class_weight={0: 0, 1: 0}), [0, 1, 1, 0], {}, "weight of zero"),
        (Classifier(monotonic_cst=[1]), [0, 1, 1, 2], {}, "not supported for multiclass"),
    ],
)
def test_bad_input_is_named(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.arange(4.0)[:, None], y, **options)
