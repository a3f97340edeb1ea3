"""Random forests in memory, against scikit-learn's trees and direct calculations."""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import accuracy_score, log_loss, mean_absolute_error, r2_score

from dmlstats._engine.core import resources
from dmlstats._solvers.forests import random_forest, size_checks
from dmlstats.ensemble import RandomForestClassifier, RandomForestRegressor

_rng = np.random.default_rng(0)
# Fewer distinct values than bins, all exact in float32.
X, QUERIES = np.split(_rng.integers(-60, 60, (700, 4)) / 4, [400])
SIGNAL = X[:, 0] * np.sign(X[:, 1]) + X[:, 2] / 2 + 3 * _rng.normal(size=len(X))
WEIGHTS = _rng.uniform(0.5, 3, len(X))
MISSING = np.where(_rng.random(X.shape) < 0.15, np.nan, X)
TARGETS = {
    "numbers": SIGNAL,
    "counts": np.exp(SIGNAL / 10),
    "two numbers": np.column_stack([SIGNAL, 2 * X[:, 3] + _rng.normal(size=len(X))]),
    "two classes": SIGNAL > 0,
    "four classes": np.digitize(SIGNAL, [-6, 0, 6]),
    "two labels": np.column_stack([SIGNAL > 0, np.digitize(SIGNAL + X[:, 3], [-5, 5])]),
}


def get_forest_class(target):
    return (
        RandomForestClassifier if target.endswith(("classes", "labels")) else RandomForestRegressor
    )


def compute_outputs(model, X):
    outputs = model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)
    return np.hstack(outputs) if isinstance(outputs, list) else outputs


def describe_nodes(tree):
    return [np.sort(tree.impurity), np.sort(tree.weighted_n_node_samples), tree.max_depth]


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("numbers", {}),
        ("numbers", {"min_samples_leaf": 9, "max_depth": None}),
        ("numbers", {"min_samples_split": 0.1, "min_weight_fraction_leaf": 0.02, "max_depth": 9}),
        ("numbers", {"max_leaf_nodes": 13, "max_depth": None}),
        ("numbers", {"min_impurity_decrease": 0.5, "max_depth": None}),
        ("numbers", {"ccp_alpha": 0.6, "max_depth": None}),
        ("numbers", {"monotonic_cst": [1, 0, 1, -1], "min_samples_leaf": 5}),
        ("numbers", {"criterion": "absolute_error"}),
        ("numbers", {"criterion": "absolute_error", "monotonic_cst": [1, 0, 1, -1]}),
        ("counts", {"criterion": "poisson"}),
        ("two numbers", {}),
        ("two numbers", {"criterion": "absolute_error"}),
        ("two classes", {"ccp_alpha": 0.01}),
        ("two classes", {"criterion": "entropy", "min_samples_leaf": 20}),
        ("two classes", {"monotonic_cst": [1, 0, 1, 0], "min_samples_leaf": 20}),
        ("four classes", {"class_weight": {0: 3, 1: 1, 2: 1, 3: 0.5}, "min_samples_leaf": 8}),
        ("four classes", {"criterion": "log_loss", "min_impurity_decrease": 0.03}),
        ("two labels", {"min_samples_leaf": 8}),
    ],
    ids=str,
)
@pytest.mark.parametrize("table", [X, MISSING], ids=["complete", "missing"])
def test_a_tree_of_all_rows_and_features_equals_scikit_learns(table, target, parameters):
    """Random weights and leaves of several rows prevent ties, which are broken at random."""
    cls, y = get_forest_class(target), TARGETS[target]
    parameters = {"max_depth": 3, "min_weight_fraction_leaf": 0.015, "random_state": 0} | parameters
    model = cls(1, bootstrap=False, max_features=None, **parameters).fit(table, y, WEIGHTS)
    reference_class = getattr(sklearn.tree, cls.__name__.replace("RandomForest", "DecisionTree"))
    reference = reference_class(**parameters).fit(table, y, WEIGHTS)
    queries = np.vstack([table, QUERIES])
    assert_allclose(compute_outputs(model, queries), compute_outputs(reference, queries), atol=1e-9)
    assert_allclose(compute_outputs(model[0], queries), compute_outputs(model, queries))
    assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-9)
    pairs = zip(describe_nodes(model[0].tree_), describe_nodes(reference.tree_), strict=True)
    for actual, expected in pairs:
        assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("target", ["numbers", "four classes"])
def test_each_tree_is_grown_from_its_bootstrap_sample(target):
    cls, y = get_forest_class(target), TARGETS[target]
    parameters = {"max_depth": 2, "max_features": None, "random_state": 0}
    model = cls(3, max_samples=0.8, **parameters).fit(X, y)
    for tree, rows in zip(model, model.estimators_samples_, strict=True):
        assert len(rows) == 320 > len(set(rows))
        expected = clone(tree).fit(X[rows], y[rows])
        assert_allclose(compute_outputs(tree, QUERIES), compute_outputs(expected, QUERIES))


def test_a_large_bootstrap_sample_is_uniform():
    row_count = 20_000
    model = RandomForestRegressor(5, max_depth=1, random_state=0)
    model.fit(np.zeros((row_count, 1)), np.zeros(row_count))
    counts = np.array([np.bincount(rows, None, row_count) for rows in model.estimators_samples_])
    assert_array_equal(counts.sum(axis=1), row_count)
    assert_allclose(np.bincount(counts.ravel())[:3] / counts.size, np.exp(-1) / [1, 1, 2], 0.02)
    assert np.abs(np.corrcoef(counts) - np.eye(5)).max() < 0.03


def test_integer_weights_equal_repeated_rows(rng):
    counts = rng.integers(4, size=len(X))
    model = RandomForestRegressor(4, max_samples=1.0, max_features=2, random_state=0)
    expected = clone(model).fit(X.repeat(counts, axis=0), SIGNAL.repeat(counts)).predict(QUERIES)
    assert_allclose(model.fit(X, SIGNAL, counts).predict(QUERIES), expected, atol=1e-9)
    assert not hasattr(model, "estimators_samples_")


def test_a_fraction_of_a_tiny_or_huge_total_weight_is_reported():
    model = RandomForestRegressor(1, max_samples=0.5)
    with pytest.warns(UserWarning, match="gives each tree only 1 draw"):
        model.fit(X, SIGNAL, 1 / len(X))
    with pytest.raises(ValueError, match="gives each tree 200,000,000,000 draws"):
        model.fit(X, SIGNAL, 1e9)


def test_the_held_out_loss_is_that_of_scikit_learn_on_continuous_features(rng):
    table = rng.normal(size=(8000, 6))
    y = table[:, 0] * table[:, 1] + table[:, 2] + rng.normal(size=8000) > 0
    losses = [
        log_loss(y[2000:], model.fit(table[:2000], y[:2000]).predict_proba(table[2000:]))
        for cls in (RandomForestClassifier, sklearn.ensemble.RandomForestClassifier)
        for model in [cls(100, min_samples_leaf=5, random_state=0)]
    ]
    assert losses[0] < 1.01 * losses[1]


@pytest.mark.parametrize("outlier", [1e6, 1e18])
def test_one_extreme_target_costs_the_other_rows_no_precision(outlier):
    y = np.append(outlier, SIGNAL[1:] + 1e6)
    model = RandomForestRegressor(1, bootstrap=False).fit(X, y)
    assert_array_equal(model.predict(X), y)
    model.set_params(min_samples_leaf=10).fit(X, y)
    means = pd.Series(y).groupby(model.apply(X)[:, 0]).transform("mean")
    assert_allclose(model.predict(X), means, rtol=1e-13)


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample"])
def test_a_class_of_one_row_in_100_000_is_found(class_weight):
    table = np.arange(100_000)[:, None] % [7, 10] + (np.arange(100_000) == 5)[:, None] * 20.0
    model = RandomForestClassifier(9, class_weight=class_weight, max_samples=3.0, random_state=0)
    assert_array_equal(model.fit(table, table[:, 0] > 10).predict(table[:7]), np.arange(7) == 5)


def test_balanced_class_weights_equalize_the_classes():
    y = TARGETS["four classes"].clip(2)
    for class_weight, bootstrap in ("balanced", False), ("balanced_subsample", True):
        model = RandomForestClassifier(
            2, max_depth=1, bootstrap=bootstrap, class_weight=class_weight
        )
        for tree in model.fit(X, y, WEIGHTS):
            assert_allclose(tree.tree_.value[0], [[0.5, 0.5]], rtol=1e-9)


def test_infinite_values_are_extremes():
    table = np.array([[-np.inf], [-1], [1], [np.inf], [np.nan]])
    model = RandomForestRegressor(1, bootstrap=False).fit(table, np.arange(5))
    assert_array_equal(model.predict([*table, [-1e300], [1e300]]), [0, 1, 2, 3, 4, 1, 2])


def test_constant_features_do_not_end_the_growth():
    table = np.column_stack([np.zeros((len(X), 20)), X])
    model = RandomForestRegressor(2, max_features=1, bootstrap=False).fit(table, SIGNAL)
    assert_array_equal(model.predict(table), SIGNAL)


@pytest.mark.parametrize("category_count", [12, 600])
def test_text_columns_are_split_into_sets_of_categories(rng, category_count):
    codes = np.arange(1800) % category_count
    frame = pd.DataFrame({"kind": [f"k{code}" for code in codes], "noise": rng.random(1800)})
    y = rng.integers(3, size=category_count)[codes]
    frame.loc[:1, "kind"], y[:2] = None, 3
    model = RandomForestClassifier(
        1, bootstrap=False, max_features=None, categorical_features="from_dtype"
    )
    assert_array_equal(model.fit(frame[["kind"]], y).predict(frame), y)
    assert_array_equal(model.predict(pd.DataFrame({"kind": ["new"]})), [3])
    if category_count == 12:
        assert model.fit(frame, y)[0].get_n_leaves() == 4


def test_a_split_of_categories_is_the_best_of_all_subsets(rng):
    codes = rng.integers(6, size=200)
    y = rng.normal(size=6)[codes] + rng.normal(size=200)
    subsets = (subset >> codes & 1 for subset in range(1, 32))
    best = min(y[s == 0].var() * sum(s == 0) + y[s == 1].var() * sum(s) for s in subsets)
    model = RandomForestRegressor(1, max_depth=1, bootstrap=False, categorical_features=[0])
    errors = model.fit(codes[:, None], y).predict(codes[:, None]) - y
    assert_allclose(errors @ errors, best)


@pytest.mark.parametrize("target", ["two numbers", "two classes", "four classes"])
def test_out_of_bag_results_come_from_the_trees_that_lack_each_row(target):
    cls, y = get_forest_class(target), TARGETS[target]
    with pytest.warns(UserWarning, match="do not have OOB scores"):
        model = cls(6, oob_score=True, random_state=0).fit(X, y)
    masks = np.array([~np.isin(range(len(X)), rows) for rows in model.estimators_samples_])
    outputs, covered = [compute_outputs(tree, X) for tree in model], masks.any(axis=0)
    expected = np.einsum("tr,trk->rk", masks, outputs) / masks.sum(axis=0).clip(1)[:, None]
    is_regressor = cls is RandomForestRegressor
    assert_allclose(
        model.oob_prediction_ if is_regressor else model.oob_decision_function_,
        expected,
        atol=1e-12,
    )
    predicted = expected[covered] if is_regressor else expected[covered].argmax(axis=1)
    score = r2_score if is_regressor else accuracy_score
    assert_allclose(model.oob_score_, score(y[covered], predicted))
    with warnings.catch_warnings(action="ignore"):
        model.set_params(oob_score=mean_absolute_error).fit(X, y)
    assert_allclose(model.oob_score_, mean_absolute_error(y[covered], predicted))


def test_a_warm_start_gives_the_forest_of_one_fit():
    y = TARGETS["four classes"]
    expected = RandomForestClassifier(5, random_state=0).fit(X, y).predict_proba(QUERIES)
    model = RandomForestClassifier(2, random_state=0, warm_start=True).fit(X, y)
    assert len(model.estimators_) == 2
    assert_array_equal(model.set_params(n_estimators=5).fit(X, y).predict_proba(QUERIES), expected)
    assert len(model.estimators_) == 5
    model.set_params(n_estimators=6)
    with pytest.raises(ValueError, match=r"y has previously unseen labels, \[4\]"):
        model.fit(X, y + 1)
    with pytest.raises(ValueError, match="must have the 4 features of the earlier fit"):
        model.fit(X[:, :3], y)
    assert model.fit(X, y.clip(1)).n_classes_ == 4


def test_decision_paths_and_leaves_are_those_of_the_single_trees():
    model = RandomForestRegressor(3, max_depth=5, random_state=0).fit(MISSING, SIGNAL)
    indicator, starts = model.decision_path(MISSING)
    expected = sp.hstack([tree.decision_path(MISSING) for tree in model])
    assert_array_equal(indicator.toarray(), expected.toarray())
    assert_array_equal(np.diff(starts), [tree.tree_.node_count for tree in model])
    assert_array_equal(model.apply(MISSING).T, [tree.apply(MISSING) for tree in model])


def test_sparse_rows_give_the_dense_forest():
    table, model = X * (X > 5), RandomForestRegressor(3, random_state=0)
    expected = clone(model).fit(table, SIGNAL).predict(table)
    assert_array_equal(
        model.fit(sp.csr_array(table), SIGNAL).predict(sp.csc_array(table)), expected
    )


@pytest.mark.parametrize("memory_budget", [None, 2**18], ids=["gathered", "distributed"])
def test_a_forest_that_cannot_fit_is_refused_after_its_first_trees(monkeypatch, memory_budget):
    monkeypatch.setattr(resources, "get_memory_limit", lambda *_, **__: 2**30)
    model = RandomForestRegressor(100_000, min_samples_leaf=2)
    model._memory_budget = memory_budget
    with pytest.raises(ValueError, match="first, with max_depth=None and min_samples_leaf=2, need"):
        model.fit(X, SIGNAL)
    assert not hasattr(model, "n_features_in_")


def test_too_many_trees_are_refused_before_the_rows_are_read():
    with pytest.raises(ValueError, match="single leaves, with max_depth=3 and min_samples_leaf=1"):
        RandomForestRegressor(10**12, max_depth=3).fit(X, SIGNAL * np.nan)


@pytest.mark.parametrize("hash_count", [2**16, 2**12], ids=["counted", "estimated"])
def test_a_regression_forest_is_refused_before_any_tree_grows(rng, monkeypatch, hash_count):
    table, y = rng.normal(size=(20_000, 4)), rng.normal(size=20_000)
    leaf_count = RandomForestRegressor(1, random_state=0).fit(table, y)[0].get_n_leaves()
    monkeypatch.setattr(resources, "get_memory_limit", lambda *_, **__: 2**30)
    monkeypatch.setattr(size_checks, "_HASH_COUNT", hash_count)
    monkeypatch.setattr(random_forest, "_grow_trees", None)
    with pytest.raises(ValueError, match="max_depth=None and min_samples_leaf=1, need") as error:
        RandomForestRegressor(1000, random_state=0).fit(table, y)
    bound = int(re.search(r"of ([\d,]+) leaves", str(error.value))[1].replace(",", ""))
    assert (0.999 if hash_count > len(y) else 0.8) * leaf_count < bound <= leaf_count


@pytest.mark.parametrize(
    ("table", "y", "parameters"),
    [
        (X.round(-1), SIGNAL, {}),
        (X, np.sign(X[:, 0]), {}),
        (X, SIGNAL, {"max_samples": 20}),
        (X, SIGNAL, {"max_leaf_nodes": 20}),
        (X, SIGNAL, {"min_samples_split": 50}),
        (X, SIGNAL, {"min_impurity_decrease": 1}),
        (X, SIGNAL, {"ccp_alpha": 1}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_forest_that_fits_is_not_refused(monkeypatch, table, y, parameters):
    model = RandomForestRegressor(4, random_state=0, **parameters).fit(table, y)
    set_memory_limit(monkeypatch, model)
    assert_array_equal(clone(model).fit(table, y).predict(table), model.predict(table))


def test_a_large_first_subtree_does_not_fail_the_memory_check(rng, monkeypatch):
    """Only the first 2,000 rows have more than 24 distinct rows of bins."""
    table, y = rng.integers(0, 200, (20_000, 4)).astype(float), rng.normal(size=20_000)
    table[:2000, 0], table[2000:, 0], table[2000:, 1:] = 0, np.arange(18_000) % 24 + 1, 0
    y[2000:] += 10 * table[2000:, 0] + 100
    expected = RandomForestRegressor(1, random_state=0).fit(table, y)
    set_memory_limit(monkeypatch, expected)
    model = clone(expected)
    model._memory_budget = 2**20
    assert_array_equal(model.fit(table, y).predict(table), expected.predict(table))


def set_memory_limit(monkeypatch, model):
    """Allow 1.5 times what the fitted `model` needs, a fraction of what its rows could give."""
    limit = int(1.5 * 2.5 * max(model._get_forest().nbytes, 4 * size_checks._MIN_TREE_BYTES))
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(
        size_checks,
        "check_memory_limit",
        partial(resources.check_memory_limit, get_limit=lambda: limit),
    )


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"max_features": 1.5}, SIGNAL, "'max_features' parameter"),
        ({"min_samples_split": 1}, SIGNAL, "an integer of at least 2 or a float"),
        ({"criterion": "gini"}, SIGNAL, "'criterion' parameter"),
        ({"criterion": "poisson"}, SIGNAL, "y are negative"),
        ({"bootstrap": False, "max_samples": 5}, SIGNAL, "max_samples=5 cannot be set"),
        ({"monotonic_cst": [1, 0, 0, 0]}, TARGETS["two numbers"], "with multiple outputs"),
        ({}, MISSING[:, 0], "the target y has missing values"),
        ({}, SIGNAL * 1e200, "values beyond 1e"),
    ],
    ids=lambda value: str(value) if isinstance(value, str) else "",
)
def test_invalid_arguments_are_named(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        RandomForestRegressor(1, **parameters).fit(X, y)
