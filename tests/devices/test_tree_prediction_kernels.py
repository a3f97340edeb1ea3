"""Every device's tree traversal against a recursive one in Python."""

from itertools import combinations
from math import comb

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.tree_prediction.heads import get_heads
from dmlstats.devices.cpu.tree_prediction.traversal import CpuTreePredictionKernels
from dmlstats.devices.tree_ensemble import TreeEnsemble
from tests.devices.test_kernel_contracts import upload_column_major, upload_row_major

SPECIAL_VALUES = [np.nan, np.inf, -np.inf, -1, 0.5, 39, 40, 64, 1e30]
CATEGORY_COUNT = 40


def draw_tree(rng, column_count, split_count, value_count):
    """Return the arguments of `TreeEnsemble.from_nodes` for a tree of random shape."""
    node_count = 2 * split_count + 1
    features, left_children = np.full(node_count, -1), np.zeros(node_count, int)
    for child in range(1, node_count, 2):
        node = rng.choice(np.flatnonzero(features[:child] < 0))
        features[node], left_children[node] = rng.integers(column_count), child
    categorical_nodes = np.flatnonzero((features >= 0) & (features % 3 == 1))
    return {
        "features": features,
        "thresholds": rng.integers(CATEGORY_COUNT, size=node_count),
        "left_children": left_children,
        "missing_goes_left": rng.random(node_count) < 0.5,
        "weights": np.ones(node_count),
        "gains": np.ones(node_count),
        "values": rng.normal(size=(node_count, value_count)),
        "left_categories": {node: rng.random(CATEGORY_COUNT) < 0.5 for node in categorical_nodes},
    }


def find_child(tree, row, node):
    value, goes_left = row[tree["features"][node]], tree["missing_goes_left"][node]
    if node in tree["left_categories"]:
        if value in range(CATEGORY_COUNT):
            goes_left = tree["left_categories"][node][int(value)]
    elif not np.isnan(value):
        goes_left = value <= tree["thresholds"][node]
    return tree["left_children"][node] + (not goes_left)


def find_leaf(tree, row, node=0):
    return node if tree["features"][node] < 0 else find_leaf(tree, row, find_child(tree, row, node))


def compute_expectation(tree, row, known_features, node=0):
    """Return the tree's mean output if the other features follow the training weights."""
    if tree["features"][node] < 0:
        return tree["values"][node]
    if tree["features"][node] in known_features:
        return compute_expectation(tree, row, known_features, find_child(tree, row, node))
    children = tree["left_children"][node] + np.arange(2)
    values = [compute_expectation(tree, row, known_features, child) for child in children]
    return np.average(values, 0, tree["weights"][children])


def compute_shapley_values(tree, row):
    """Return the values by their definition, from every subset of the features."""
    subsets = [frozenset(s) for k in range(len(row) + 1) for s in combinations(range(len(row)), k)]
    outputs = {subset: compute_expectation(tree, row, subset) for subset in subsets}
    return [
        sum(
            (outputs[subset | {j}] - outputs[subset]) / (len(row) * comb(len(row) - 1, len(subset)))
            for subset in subsets
            if j not in subset
        )
        for j in range(len(row))
    ]


def check_traversal(device, shape, value_count, output_count, dtype, upload):
    rng = np.random.default_rng(shape)
    X = rng.integers(CATEGORY_COUNT, size=shape).astype(dtype)
    X = np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL_VALUES, shape).astype(dtype), X)
    nodes = [
        draw_tree(rng, shape[1], split_count, value_count)
        | {"output": index % (output_count - value_count + 1)}
        for index, split_count in enumerate([0, 1, 30, 5, 90, 2, 17])
    ]
    baseline = rng.normal(size=output_count)
    trees = TreeEnsemble.concatenate([TreeEnsemble.from_nodes(**n) for n in nodes], baseline, 7)
    expected_leaves = np.array([[find_leaf(tree, row) for tree in nodes] for row in X.tolist()])
    expected_sums = np.tile(baseline, (len(X), 1))
    for tree, leaves in zip(nodes, expected_leaves.T, strict=True):
        expected_sums[:, tree["output"] :][:, :value_count] += tree["values"][leaves]

    columns = Columns(tuple(upload(device, X)))
    leaves = device.allocate(expected_leaves.shape, np.int64)
    device.find_leaves(columns, trees, leaves)
    assert_array_equal(device.to_host(leaves), expected_leaves)
    sums = device.allocate(expected_sums.shape, dtype, "F")
    device.sum_leaf_values(columns, trees, sums)
    assert_array_equal(device.to_host(sums), (expected_sums / 7).astype(dtype))


CASES = [
    ((1, 1), 1, 1, np.float64, upload_row_major),
    ((301, 7), 1, 3, np.float32, upload_row_major),
    ((131, 90), 4, 4, np.float64, upload_column_major),
]


@pytest.mark.parametrize("case", CASES, ids=["one value", "boosting", "wide forest"])
def test_rows_reach_the_leaves_of_a_recursive_traversal(device, case):
    check_traversal(device, *case)


def test_heads_reach_the_same_leaves_with_several_codes_for_a_feature():
    rng = np.random.default_rng(0)
    grid = np.append(rng.normal(size=900), [np.inf, -np.inf])
    nodes = [draw_tree(rng, 2, split_count, 1) for split_count in [60] * 25 + [300] * 3]
    for tree in nodes:
        tree["thresholds"] = rng.choice(grid, len(tree["features"]))
        tree["weights"] = 0.97 ** np.arange(len(tree["features"]))
    trees = TreeEnsemble.concatenate([TreeEnsemble.from_nodes(**n) for n in nodes], 0)
    X = np.column_stack([rng.choice(grid, 300), rng.integers(CATEGORY_COUNT, size=300)])
    X = np.where(rng.random(X.shape) < 0.2, rng.choice(SPECIAL_VALUES, X.shape), X)
    heads = get_heads(trees, len(X))
    assert len(heads.search_table) > 1
    assert heads.remaining_depths.any()

    leaves = np.empty((len(X), len(nodes)), np.int64)
    CpuTreePredictionKernels().find_leaves(Columns((X,)), trees, leaves)
    assert_array_equal(leaves, [[find_leaf(tree, row) for tree in nodes] for row in X.tolist()])


@pytest.mark.parametrize(("value_count", "output_count"), [(1, 2), (3, 3)])
def test_shap_values_equal_the_definition(device, value_count, output_count):
    rng = np.random.default_rng(value_count)
    X = rng.integers(CATEGORY_COUNT, size=(6, 5)).astype(np.float64)
    X = np.where(rng.random(X.shape) < 0.2, rng.choice(SPECIAL_VALUES, X.shape), X)
    nodes, expected = [], np.zeros((*X.shape, output_count))
    for index, split_count in enumerate([0, 1, 40, 7]):
        tree, output = draw_tree(rng, 5, split_count, value_count), index % 2 * (value_count == 1)
        tree["weights"] = rng.exponential(size=2 * split_count + 1)
        tree["weights"][3::14] = 0
        nodes.append(TreeEnsemble.from_nodes(**tree, output=output))
        expected[..., output : output + value_count] += [compute_shapley_values(tree, x) for x in X]
    trees = TreeEnsemble.concatenate(nodes, np.ones(output_count), 4)
    values = device.allocate((len(X), 5 * output_count), np.float64)
    device.compute_shap_values(Columns(tuple(upload_row_major(device, X))), trees, values)
    assert_allclose(device.to_host(values).reshape(expected.shape), expected / 4, atol=1e-14)


def check_ragged_shapes(device):
    for case in CASES:
        check_traversal(device, *case)
