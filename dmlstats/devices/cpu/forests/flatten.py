"""The conversion of a tree over bins to the stored form, with cost-complexity pruning."""

from typing import NamedTuple

import numpy as np

from dmlstats.devices.cpu.forests.records import exact_kernel, exact_subroutine
from dmlstats.devices.kernel_api.forests import Record
from dmlstats.devices.kernel_api.trees import MISSING_BIN
from dmlstats.devices.tree_ensemble import (
    CATEGORY_WORD_BITS,
    IS_CATEGORICAL,
    LEAF,
    MISSING_GOES_LEFT,
)


class BinBounds(NamedTuple):
    """For each column of bins: its feature, each bin's upper edge, each bin's only value or NaN,
    and the feature's number of categories."""

    features: np.ndarray
    edges: np.ndarray
    values: np.ndarray
    category_counts: np.ndarray


class FlatNodes(NamedTuple):
    """The node arrays of a `TreeEnsemble`, and two that only describe a forest's trees."""

    features: np.ndarray
    thresholds: np.ndarray
    left_children: np.ndarray
    flags: np.ndarray
    weights: np.ndarray
    gains: np.ndarray
    values: np.ndarray
    row_counts: np.ndarray
    impurities: np.ndarray

    @classmethod
    def allocate(cls, node_count: int, channel_count: int) -> "FlatNodes":
        vectors = [np.zeros(node_count, dtype) for dtype in ("i4", "f8", "i4", "u1", "f8", "f8")]
        values, row_counts = np.empty((node_count, channel_count)), np.empty(node_count, np.int64)
        return cls._make([*vectors, values, row_counts, np.empty(node_count)])


@exact_kernel
def prune_weak_subtrees(nodes: np.ndarray, leaf_cost: float) -> None:
    """Keep the smallest subtree that minimizes the weighted impurity plus `leaf_cost` per leaf."""
    benefits = np.zeros(len(nodes))
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.feature != LEAF:
            benefit = node.gain - leaf_cost + benefits[node.left_child]
            benefits[index] = max(benefit + benefits[node.left_child + 1], 0)
            if benefits[index] == 0:
                node.feature = LEAF


@exact_kernel
def flatten_tree(
    nodes: np.ndarray,
    values: np.ndarray,
    bounds: BinBounds,
    weight_unit: float,
    sources: np.ndarray,
    out: FlatNodes,
) -> int:
    """Write the reachable nodes in an order that depends only on the tree, and return their number.

    `sources` gets each one's index in `nodes`.
    """
    stack, stack_length, count = np.zeros(len(nodes), np.int32), 1, 1
    sources[0] = 0
    while stack_length:
        stack_length -= 1
        index = stack[stack_length]
        node = nodes[sources[index]]
        out.weights[index], out.row_counts[index] = node.weight * weight_unit, node.row_count
        out.features[index], out.impurities[index] = LEAF, node.impurity
        for k in range(values.shape[1]):
            out.values[index, k] = values[sources[index], k]
        if node.feature == LEAF:
            continue
        out.features[index], out.left_children[index] = bounds.features[node.feature], count
        out.gains[index], out.thresholds[index] = (
            node.gain * weight_unit,
            _get_threshold(node, bounds),
        )
        out.flags[index] = (
            MISSING_GOES_LEFT * node.missing_goes_left + IS_CATEGORICAL * node.is_categorical
        )
        sources[count], sources[count + 1] = node.left_child, node.left_child + 1
        stack[stack_length], stack[stack_length + 1] = count + 1, count
        stack_length, count = stack_length + 2, count + 2
    return count


@exact_subroutine
def _get_threshold(node: Record, bounds: BinBounds) -> float:
    """Return the middle of the gap between the two children's rows."""
    column, left, right = node.feature, node.last_left_bin, node.first_right_bin
    if node.is_categorical or right == MISSING_BIN:
        return np.inf
    low, high = bounds.edges[column, left], bounds.edges[column, right - 1]
    middle = bounds.values[column, left] / 2 + bounds.values[column, right] / 2
    return middle if low <= middle <= high else min(max(low / 2 + high / 2, low), high)


@exact_kernel
def write_category_sets(
    columns: np.ndarray, left_bins: np.ndarray, bounds: BinBounds, out: np.ndarray
) -> None:
    """Convert bitmaps of the bins of `columns` to consecutive bitmaps of all category codes."""
    position = 0
    for index in range(len(columns)):
        edges, category_count = bounds.edges[columns[index]], bounds.category_counts[columns[index]]
        code_bin = 0
        for code in range(-(-category_count // CATEGORY_WORD_BITS) * CATEGORY_WORD_BITS):
            code_bin = code_bin + (code > edges[code_bin]) if code < category_count else MISSING_BIN
            bit = np.int64(left_bins[index, code_bin >> 6]) >> (code_bin & 63) & 1
            out[position // CATEGORY_WORD_BITS] |= bit << position % CATEGORY_WORD_BITS
            position += 1
