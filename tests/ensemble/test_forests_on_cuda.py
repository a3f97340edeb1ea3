"""A forest that grows on a GPU equals the CPU's to the last bit."""

from unittest import mock

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from dmlstats.devices import cpu_device
from dmlstats.ensemble import RandomForestClassifier, RandomForestRegressor
from tests.ensemble.test_forest_partitions import (
    CASES,
    FRAME,
    LABELS,
    SMALL_BUDGET,
    X,
    Y,
    assert_same_model,
    fit_case,
)
from tests.input_formats import to_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")


@pytest.fixture(autouse=True)
def small_tasks(cuda, monkeypatch):
    """Give the top nodes of a small table several tasks each."""
    monkeypatch.setattr("dmlstats.devices.cuda.trees.forests._TASK_ROWS_PER_CELL_VALUE", 25)


def forbid_growth_on_the_cpu():
    kernels = "grow_subtree", "group_rows_by_leaf", "measure_row_groups", "add_node_sums"
    return mock.patch.multiple(type(cpu_device()), **dict.fromkeys(kernels))


def assert_same_model_on_a_gpu(model, table, y):
    expected = clone(model).fit(table, y)
    with forbid_growth_on_the_cpu():
        assert_same_model(model.fit(to_gpu(table), to_gpu(y)), expected)


def check_ragged_shapes(device):
    table = np.column_stack([np.arange(1101) % 200, np.arange(1101) % 7]).astype(float)
    y = (table[:, 0] > 90) + 2.0 * (table[:, 1] == 3)
    for memory_budget in None, 2**18:
        model = RandomForestRegressor(1, bootstrap=False, categorical_features=[1])
        model._memory_budget = memory_budget
        model.fit(device.to_device(table), device.to_device(y))
        assert_array_equal(model.predict(table), y)


@pytest.mark.parametrize("memory_budget", [None, SMALL_BUDGET], ids=["gathered", "distributed"])
@pytest.mark.parametrize("name", [name for name in CASES if name != "isolation"])
def test_every_kind_of_tree_grows_on_the_gpu(name, memory_budget):
    expected = fit_case(name, FRAME)
    with dask.config.set({"dmlstats.device": "cuda"}), forbid_growth_on_the_cpu():
        assert_same_model(fit_case(name, FRAME, memory_budget), expected)


def test_large_nodes_search_beyond_max_features_until_a_feature_varies():
    table = np.column_stack([np.zeros((len(X), 68)), X[:, :2]])
    model = RandomForestRegressor(2, max_features=1, max_depth=5, random_state=0)
    assert_same_model_on_a_gpu(model, table, Y)
    assert model[0].get_depth() == 5


def test_more_categories_than_bins_and_lanes_are_sorted_as_on_the_cpu():
    table = np.column_stack([np.arange(len(X)) % 300, np.where(X[:, 0] > 1, np.nan, X[:, 3])])
    model = RandomForestClassifier(1, max_depth=4, categorical_features=[0, 1], random_state=0)
    assert_same_model_on_a_gpu(model, table, LABELS)


def test_entropy_of_two_classes_and_limits_on_weights_and_gains_apply_on_the_gpu():
    limits = {"min_weight_fraction_leaf": 0.02, "min_impurity_decrease": 0.005}
    model = RandomForestClassifier(1, criterion="entropy", random_state=0, **limits)
    assert_same_model_on_a_gpu(model, X, LABELS.clip(0, 1))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (RandomForestRegressor(criterion="absolute_error"), Y),
        (RandomForestClassifier(), np.arange(len(X)) % 150),
    ],
    ids=["medians", "histograms beyond shared memory"],
)
def test_other_trees_of_gpu_rows_grow_on_the_cpu(model, y):
    model = clone(model).set_params(n_estimators=1, max_depth=2, random_state=0)
    assert_same_model(clone(model).fit(to_gpu(X), to_gpu(y)), model.fit(X, y))
