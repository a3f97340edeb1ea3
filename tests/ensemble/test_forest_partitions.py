"""A forest is the same for any input, partitioning, cluster and way of growing it."""

import pickle
from functools import cache, partial
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold

import dmlstats
from dmlstats._engine.core import checkpoints
from dmlstats._engine.core.resources import limit_threads
from dmlstats._engine.executors import spmd
from dmlstats._engine.graph import map_partitions
from dmlstats._engine.inputs import block_reader
from dmlstats._estimator.base import create_training_dataset
from dmlstats._solvers.forests import out_of_bag
from dmlstats._solvers.forests.top_levels import DistributedTree
from dmlstats._solvers.forests.tree_builder import TreeBuilder
from dmlstats.ensemble import (
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    _random_forest_base,
)
from dmlstats.metrics import r2_score
from dmlstats.model_selection import GridSearchCV
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    make_ragged_lengths,
    to_gpu,
)

_rng = np.random.default_rng(0)
X = _rng.normal(size=(600, 5))
X[:, 3] = _rng.integers(7, size=len(X))
Y = X[:, 0] * X[:, 1] + X[:, 3] % 3 + _rng.standard_t(2, len(X))
LABELS = np.digitize(Y, [0, 2])
FRAME = make_frame(np.where(_rng.random(X.shape) < 0.1, np.nan, X)).assign(
    y=Y, z=np.exp(X[:, 2]), label=LABELS, flag=Y > 1, w=_rng.exponential(size=len(X)).round(1)
)
FRAME["c4"] = FRAME["c4"] > 2  # It is constant in most nodes.
FEATURES = list(FRAME.columns[:5])
# Each has its target and its weights.
CASES = {
    "regressor": (RandomForestRegressor(max_features=2, oob_score=True), "y", "w"),
    "no bootstrap": (RandomForestRegressor(bootstrap=False, min_samples_leaf=3), ["y", "z"], "w"),
    "poisson": (RandomForestRegressor(criterion="poisson", max_depth=4, ccp_alpha=0.01), "z", None),
    "best first": (RandomForestClassifier(max_leaf_nodes=20, max_features=1), "label", None),
    "monotonic": (RandomForestClassifier(monotonic_cst=[1, -1, 0, 0, 0]), "flag", None),
    "categories": (
        RandomForestClassifier(
            criterion="entropy", categorical_features=[3], class_weight="balanced_subsample"
        ),
        ["label", "flag"],
        "w",
    ),
    "isolation": (IsolationForest(max_samples=50, contamination=0.1, bootstrap=True), None, "w"),
}
# It holds the rows of a small subtree, and the histograms of one feature at a time.
SMALL_BUDGET = 150_000


def fit_case(name, frame, memory_budget=None, **parameters):
    prototype, target, weights = CASES[name]
    model = clone(prototype).set_params(n_estimators=3, random_state=0, **parameters)
    model._memory_budget = memory_budget
    return model.fit(frame[FEATURES], target and frame[target], weights and frame[weights])


def assert_same_model(actual, expected):
    actual, expected = (model.__getstate__()["fields"] for model in (actual, expected))
    node_fields = "trees", "node_row_counts", "node_impurities"
    for name in *node_fields, "oob_prediction_", "oob_score_", "offset_":
        np.testing.assert_equal(actual.get(name), expected.get(name))


pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")


@pytest.mark.parametrize("memory_budget", [None, SMALL_BUDGET], ids=["gathered", "distributed"])
@pytest.mark.parametrize("name", CASES)
def test_partitions_workers_and_memory_do_not_change_a_bit(on_cluster, name, memory_budget):
    frame = make_dask_frame(make_ragged_lengths(len(X)), FRAME)
    frame = frame.persist() if memory_budget else frame
    assert_same_model(fit_case(name, frame, memory_budget), fit_case(name, FRAME, n_jobs=1))


def test_the_small_budget_uses_histograms_and_subtrees(monkeypatch):
    depths, grow_subtree = [], DistributedTree._grow_subtree

    def record_depth(tree, index, chunks):
        index, subtree = grow_subtree(tree, index, chunks)
        depths.append(subtree.nodes["depth"][0])
        return index, subtree

    monkeypatch.setattr(DistributedTree, "_grow_subtree", record_depth)
    assert_same_model(fit_case("regressor", FRAME, SMALL_BUDGET), fit_case("regressor", FRAME))
    assert min(depths) > 0


@pytest.mark.parametrize("name", ["regressor", "categories"])
def test_a_level_may_take_several_batches_of_nodes_and_features(name):
    """The budget holds one histogram, so a node has a split before its search is complete."""
    assert_same_model(
        fit_case(name, FRAME, 10_000, max_depth=3), fit_case(name, FRAME, max_depth=3)
    )


def test_the_out_of_bag_pass_may_have_other_blocks_than_the_fit(monkeypatch):
    expected, boundaries = fit_case("regressor", FRAME), [0, 400, 600]
    evaluate = _random_forest_base.evaluate_out_of_bag

    def evaluate_on_other_blocks(*arguments):
        boundaries[:] = 0, 7, 301, 590, 600
        return evaluate(*arguments)

    monkeypatch.setattr(block_reader, "compute_block_boundaries", lambda *_: boundaries)
    monkeypatch.setattr(_random_forest_base, "evaluate_out_of_bag", evaluate_on_other_blocks)
    assert_same_model(fit_case("regressor", make_dask_frame([600], FRAME)), expected)


def test_an_out_of_bag_score_of_more_rows_than_fit_in_memory_is_streamed(monkeypatch):
    expected = fit_case("regressor", FRAME).oob_score_
    monkeypatch.setattr(out_of_bag, "can_fit_summary", lambda _: False)
    model = fit_case("regressor", make_dask_frame([200, 0, 400], FRAME))
    assert model.oob_score_ == pytest.approx(expected, rel=1e-12)
    assert not hasattr(model, "oob_prediction_")


@pytest.mark.parametrize("cls", [RandomForestRegressor, RandomForestClassifier])
def test_an_out_of_bag_score_refuses_rows_whose_order_changes_between_reads(cls, rng):
    frame = make_dask_frame([300, 300], FRAME).map_partitions(
        lambda partition: partition.sample(frac=1, random_state=rng), meta=FRAME
    )
    with (
        dask.config.set({"dmlstats.cache": False, "scheduler": "synchronous"}),
        pytest.raises(ValueError, match="oob_score needs the rows in the order"),
    ):
        cls(2, oob_score=True).fit(frame[[*FEATURES, "label"]], "label")


@cache
def fit_on_arrays(cls):
    return cls(n_estimators=2, random_state=0).fit(X, LABELS)


def test_every_input_gives_the_same_forest_and_predictions(input_format):
    expected = fit_on_arrays(RandomForestClassifier)
    table, labels = input_format(X, LABELS)
    model = clone(expected).fit(table, labels)
    assert_same_model(model, expected)
    assert_array_equal(compute_to_host(model.predict_proba(table)), expected.predict_proba(X))


@pytest.mark.parametrize("cls", [RandomForestRegressor, RandomForestClassifier, IsolationForest])
def test_results_for_rows_on_a_gpu_stay_there(cuda, cls):
    expected, table = fit_on_arrays(cls), to_gpu(X)
    model = clone(expected).fit(table, to_gpu(LABELS))
    assert_same_model(model, expected)
    for method in "predict", "apply", "shap_values":
        result = getattr(model, method)(table[:40])
        assert cuda.holds(result)
        assert_array_equal(compute_to_host(result), getattr(expected, method)(X[:40]))


@pytest.mark.parametrize("cls", [RandomForestRegressor, RandomForestClassifier, IsolationForest])
def test_shap_values_sum_to_the_output_and_are_lazy(cls):
    model = pickle.loads(pickle.dumps(fit_on_arrays(cls)))
    values = model.shap_values(X)
    if cls is IsolationForest:
        expected = -np.log2(-model.score_samples(X))
    else:
        expected = model.predict(X) if cls is RandomForestRegressor else model.predict_proba(X)
    assert_allclose(values.sum(axis=1) + model.expected_value_, expected, atol=1e-13)
    lengths = make_ragged_lengths(len(X))
    for table in make_dask_array(lengths, X), make_dask_frame(lengths, pd.DataFrame(X)):
        assert_array_equal(model.shap_values(table).compute(), values)


def test_shap_values_of_a_frame_have_its_columns_and_index():
    frame = FRAME[[*FEATURES, "flag"]].assign(c3=FRAME["c3"].astype(str), c2=0.0)[::-1]
    model = RandomForestClassifier(2, categorical_features="from_dtype").fit(frame, "flag")
    values = model.shap_values(make_dask_frame((200, 400), frame)).compute()
    assert (list(values), list(values.index)) == (FEATURES, list(frame.index))
    assert_array_equal(values["c2"], 0)
    probabilities = model.predict_proba(frame)[:, 1]
    assert_allclose(values.sum(axis=1) + model.expected_value_, probabilities, atol=1e-13)


@pytest.mark.parametrize("is_frame", [False, True])
def test_a_large_forest_is_one_key_of_the_lazy_predictions(on_cluster, monkeypatch, is_frame):
    monkeypatch.setattr(map_partitions, "_MAX_TASK_ARRAY_BYTES", 1000)
    model, lengths = fit_on_arrays(RandomForestRegressor), make_ragged_lengths(len(X))
    table = make_dask_frame(lengths, pd.DataFrame(X)) if is_frame else make_dask_array(lengths, X)
    predictions = model.predict(table)
    values = [getattr(node, "value", None) for node in predictions.__dask_graph__().values()]
    assert sum(isinstance(value, map_partitions._IndexedCall) for value in values) == 1
    assert_array_equal(predictions.compute(), model.predict(X))
    assert_allclose(r2_score(LABELS, predictions), model.score(X, LABELS))


def test_a_restarted_fit_grows_only_the_trees_that_it_had_not_saved(monkeypatch):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", 0)
    model, saved = RandomForestRegressor(5, random_state=0), {}
    data = create_training_dataset([model], X, Y, None)
    algorithm = partial(model._build_fit_algorithm(data), data.rows)

    def run_fit():
        store = checkpoints.CheckpointStore(dict(saved), saved.__setitem__)
        with mock.patch.object(
            TreeBuilder, "grow", autospec=True, side_effect=TreeBuilder.grow
        ) as grow:
            fit = spmd.run_on_this_rank(algorithm, data.reader, {0: [X, Y]}, checkpoint_store=store)
        return fit.forest.trees.values, grow.call_count

    with limit_threads(1):
        expected, _ = run_fit()
        saved.popitem(), saved.popitem()
        values, grown_count = run_fit()
    assert_array_equal(values, expected)
    assert grown_count == 2


def test_a_forest_learns_from_partitions_that_each_hold_one_class():
    table = make_dask_array(
        (30,) * 3, np.linspace(0, 1, 90)[:, None] + np.repeat([[0], [9], [18]], 30, 0)
    )
    labels = make_dask_array((30,) * 3, np.repeat(["a", "b", "c"], 30))
    model = RandomForestClassifier(5, random_state=0).fit(table, labels)
    assert_array_equal(model.predict_proba([[0], [9.5], [19]]), np.eye(3))


@pytest.mark.parametrize("y", [LABELS, np.column_stack([LABELS, Y > 1])], ids=["one", "two"])
def test_a_search_of_pipelines_scores_the_forest_of_each_fold(y):
    forest = RandomForestClassifier(2, random_state=0)
    grid, lengths = {"randomforestclassifier__max_depth": [2, 5]}, (250, 350)
    search = GridSearchCV(make_pipeline(StandardScaler(), forest), grid, cv=KFold(2), refit=False)
    search.fit(make_dask_array(lengths, X), make_dask_array(lengths, y))
    expected = [
        clone(forest).set_params(max_depth=depth).fit(X[300:], y[300:]).score(X[:300], y[:300])
        for depth in (2, 5)
    ]
    assert_allclose(search.cv_results_["split0_test_score"], expected)


def test_forests_are_fitted_together():
    classes = RandomForestRegressor, RandomForestClassifier, IsolationForest
    tables = [make_dask_array((250, 350), values) for values in (X, LABELS)]
    for model in dmlstats.fit_together([clone(fit_on_arrays(cls)) for cls in classes], *tables):
        assert_same_model(model, fit_on_arrays(type(model)))
