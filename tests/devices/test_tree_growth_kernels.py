"""Every device's kernels for growing trees, against NumPy and against the CPU's split search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp, softmax

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.trees import (
    MISSING_BIN,
    NODE,
    HistogramLayout,
    Loss,
    Objective,
    SplitRules,
    hash_keys,
)

BIN_COUNTS = [255, 2, 40, 255, 1, 7]


def create_shard(device, bins, **arrays):
    shard = {name: device.to_device(array) for name, array in arrays.items()}
    tables = [device.to_device(np.asfortranarray(part)) for part in np.array_split(bins, 2)]
    shard |= device.create_row_index(tables, 2)
    device.reset_rows(shard)
    return shard


def check_bins(device, shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape).round(2)
    X[rng.random(shape) < 0.2] = np.nan
    X[:2, 0] = -np.inf, np.inf
    edges = np.sort(rng.normal(size=(shape[1], MISSING_BIN)).round(2))
    edges[:, -1] = edges[0, 5:] = np.inf
    expected = np.where(np.isnan(X), MISSING_BIN, (edges < X[:, :, None]).sum(axis=2))
    actual = device.assign_bins(Columns((device.to_device(X),)), edges)
    assert_array_equal(device.to_host(actual), expected)


def test_a_bin_is_the_number_of_lower_edges(device):
    check_bins(device, (301, 3))


def differentiate(loss, scores, y):
    """Return the gradients, the Hessians and the loss. The quantile is 0.3."""
    if loss == Loss.MULTINOMIAL:
        p, is_label = softmax(scores, axis=0), np.arange(len(scores))[:, None] == y
        return p - is_label, p * (1 - p), logsumexp(scores, axis=0) - (scores * is_label).sum(0)
    s, ones = scores, np.ones_like(scores)
    return {
        Loss.SQUARED_ERROR: (s - y, ones, (s - y) ** 2 / 2),
        Loss.ABSOLUTE_ERROR: (np.sign(s - y), ones, abs(s - y)),
        Loss.QUANTILE: ((s > y) - 0.3, ones, np.maximum(0.7 * (s - y), 0.3 * (y - s))),
        Loss.POISSON: (np.exp(s) - y, np.exp(s), np.exp(s) - y * s),
        Loss.GAMMA: (1 - y / np.exp(s), y / np.exp(s), s + y / np.exp(s)),
        Loss.BINOMIAL: (expit(s) - y, expit(s) * expit(-s), np.logaddexp(0, s) - y * s),
    }[loss]


def check_gradients(device, loss, row_count):
    rng, output_count = np.random.default_rng(0), 3 if loss == Loss.MULTINOMIAL else 1
    scores = rng.normal(0, 2, (output_count, row_count))
    y = rng.integers(max(output_count, 2), size=row_count).astype(float)
    weights, is_validation = rng.uniform(0.5, 2, row_count), rng.random(row_count) < 0.2
    keys = hash_keys(np.arange(row_count, dtype=np.uint32))
    shard = create_shard(
        device, np.zeros((row_count, 1), np.uint8), scores=scores, targets=y, weights=weights,
        is_validation=is_validation, row_keys=keys,
        gradients=np.empty((output_count, row_count, 2), np.float32),
    )  # fmt: skip
    scales = 2.0 ** (20 + np.arange(2 * output_count + 3))
    objective = Objective(loss, 0.3, 12345, 3 * 2**30)
    sums = device.to_host(device.compute_gradients(shard, objective, scales, 2))

    is_sampled = ~is_validation & (hash_keys(keys ^ np.uint32(12345)) < 3 * 2**30)
    *derivatives, losses = differentiate(loss, scores, y)
    scaled = np.stack(derivatives, axis=2) * scales[:-3].reshape(-1, 1, 2) * weights[:, None]
    actual = device.to_host(shard["gradients"]).astype(float)
    assert_allclose(actual[:, is_sampled], scaled[:, is_sampled], rtol=2**-24, atol=0.51)
    assert (actual[:, ~is_sampled] == [0, -1]).all()
    assert_array_equal(sums[:-3, 0], actual[:, is_sampled].sum(axis=1).ravel())
    assert_allclose(sums[:-3, 1], abs(scaled[:, is_sampled]).sum(axis=1).ravel(), atol=row_count)
    expected_losses = np.bincount(is_validation, losses.ravel() * weights, 2) * scales[-3:-1]
    assert_allclose(sums[-3:-1, 0], expected_losses, atol=row_count / 2)
    assert sums[-1, 0] == is_sampled.sum()


@pytest.mark.parametrize("loss", Loss, ids=lambda loss: loss.name)
def test_gradients_follow_their_formulas(device, loss):
    check_gradients(device, loss, 2500)


def compute_histogram(layout, bins, gradients):
    bins, gradients = bins[gradients[:, 1] >= 0], gradients[gradients[:, 1] >= 0].astype(float)
    return np.hstack(
        [
            [
                np.bincount(np.minimum(column, size - 1, dtype=int), terms, size).cumsum()
                for terms in (*gradients.T, None)
            ]
            for column, size in zip(bins.T, np.diff(layout.starts), strict=True)
        ]
    )


def draw_table(rng, row_count, column_count):
    """Return bins, their layout, and gradients that use nearly all the bits that they may."""
    bin_counts = np.resize(BIN_COUNTS, column_count)
    bins = rng.integers(bin_counts, size=(row_count, column_count))
    effects = rng.normal(size=(column_count, 256))[np.arange(column_count), bins].mean(axis=1)
    bins[(rng.random(bins.shape) < 0.1) & (np.arange(column_count) % 5 != 1)] = MISSING_BIN
    pairs = np.column_stack([effects + 0.1 * rng.normal(size=row_count), rng.random(row_count)])
    gradients = np.floor(pairs / abs(pairs).sum(axis=0) * [2**50.9, 2**45.9]).astype(np.float32)
    gradients[rng.random(row_count) < 0.1] = 0, -1
    columns = np.arange(column_count)
    layout = HistogramLayout(
        np.append(0, (bin_counts + 1).cumsum()), columns % 4 >= 2, (columns % 3 - 1).astype("i1")
    )
    return bins.astype(np.uint8), layout, gradients


def check_growth(device, row_count, column_count, depth):
    rng = np.random.default_rng(row_count)
    bins, layout, gradients = draw_table(rng, row_count, column_count)
    scores, y = rng.normal(size=(2, row_count))
    shard = create_shard(
        device, bins, scores=scores[None].copy(), targets=y, weights=np.empty(0),
        is_validation=np.zeros(row_count, bool), row_keys=np.empty(0, np.uint32),
        gradients=gradients[None].copy(),
    )  # fmt: skip
    rules = SplitRules(row_count / 2**51, row_count / 2**45, 0.5, 3.0)
    nodes, row_nodes = np.zeros(2 ** (depth + 1), NODE), np.zeros(row_count, int)
    nodes["lower"], nodes["upper"], nodes["is_splittable"] = -0.9, 1.1, True
    histograms = device.allocate((len(nodes), 3, int(layout.starts[-1])), np.float64)
    pairs, node_count = np.array([[0, -1]], np.int32), 1
    for level in range(depth):
        built, indices = pairs[:, 0].copy(), pairs[pairs >= 0]
        device.build_histograms(shard, 0, layout, built, built, histograms, False, 2)
        nodes["slot"][built] = built
        expected = {
            node: compute_histogram(layout, bins[row_nodes == node], gradients[row_nodes == node])
            for node in indices
        }
        for node, histogram in expected.items():
            nodes["sums"][node] = gradient, hessian, _ = histogram[:, -1]
            value = -gradient * rules.gradient_unit / (hessian * rules.hessian_unit + 0.5)
            nodes["value"][node] = np.clip(value, -0.9, 1.1)
        is_allowed = rng.random((len(pairs) * (level % 2), 2, column_count)) < 0.7
        expected_nodes, host_histograms = nodes.copy(), device.to_host(histograms).copy()
        cpu_device().find_splits(
            host_histograms, layout, rules, expected_nodes, pairs, is_allowed, 1
        )
        device.find_splits(histograms, layout, rules, nodes, pairs, is_allowed, 2)
        assert_array_equal(nodes, expected_nodes)
        host_histograms = device.to_host(histograms)
        for node, histogram in expected.items():
            assert_array_equal(host_histograms[nodes["slot"][node]], histogram)

        parents = indices[nodes["gain"][indices] > 0]
        assert len(parents)
        children = node_count + 2 * np.arange(len(parents), dtype=np.int32)
        nodes["left"][parents], nodes["slot"][children + 1] = children, nodes["slot"][parents]
        pairs, node_count = np.column_stack([children, children + 1]), children[-1] + 2
        device.partition_rows(shard, nodes[:node_count], parents, 2)
        for node, parent in zip(parents, nodes[parents], strict=True):
            goes_left = np.unpackbits(parent["left_bins"], bitorder="little")
            rows = row_nodes == node
            row_nodes[rows] = parent["left"] + 1 - goes_left[bins[rows, parent["column"]]].view("?")

    leaves, slots = np.unique(row_nodes).astype(np.int32), np.zeros(1, np.int32)
    for index in range(len(leaves)):
        node = leaves[index : index + 1]
        device.build_histograms(shard, 0, layout, node, slots, histograms, index > 0, 2)
    assert_array_equal(device.to_host(histograms[0]), compute_histogram(layout, bins, gradients))

    groups, prefixes = leaves % 2, np.array([[0xBF, 0x40], [0x3F, 0xC0]], np.uint64)
    sums = device.sum_residual_digits(shard, leaves, groups, prefixes, 48, 2)
    bits = (y - scores).view(np.uint64)
    keys = (np.where(y < scores, ~bits, bits | np.uint64(2**63)) >> np.uint64(48)).astype(int)
    totals = np.bincount(row_nodes % 2 << 16 | keys, gradients[:, 1].clip(0), 2**17)
    expected_sums = totals.reshape(2, 256, 256)[[[0], [1]], prefixes]
    assert_array_equal(device.to_host(sums), expected_sums)

    device.add_leaf_values(shard, leaves, leaves / 3, shard["scores"][0], 2)
    assert_array_equal(device.to_host(shard["scores"][0]), scores + row_nodes / 3)


@pytest.mark.parametrize(
    ("row_count", "column_count", "depth"), [(700, 6, 4), (9000, 35, 3), (600_000, 1, 1)]
)
def test_a_tree_grows_with_exact_sums(device, row_count, column_count, depth):
    check_growth(device, row_count, column_count, depth)


def check_ragged_shapes(device):
    check_bins(device, (7, 2))
    check_gradients(device, Loss.MULTINOMIAL, 33)
    check_growth(device, 301, 5, 2)
    check_growth(device, 2100, 9, 1)
