"""The compiled bookkeeping of a growing tree: which nodes to split next, and which to keep.

Every rank runs it on equal sums, and so takes the same steps.
"""

import math
from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import (
    kernel,
    nonallocating_kernel,
    strict_subroutine,
    subroutine,
)
from dmlstats.devices.cpu.trees.split_search import compute_node_value
from dmlstats.devices.kernel_api.trees import MISSING_BIN, NODE, SplitRules

# The entries of a tree's `counts`.
_NODE_COUNT, _FREE_SLOT_COUNT, _SPLIT_COUNT = range(3)
# A leaf that may be split. `node` is -1 if it does not exist yet. The earlier of equal gains wins.
_QUEUE_ENTRY = np.dtype(
    [("gain", np.float64), ("node", np.int64), ("position", np.int64), ("serial_number", np.int64)]
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@subroutine
def _mix_key(key: np.uint64, value: int) -> np.uint64:
    key = (key + np.uint64(value + 1)) * _MULTIPLIER
    key = (key ^ key >> np.uint64(29)) * _MULTIPLIER
    return key ^ key >> np.uint64(32)


class Frontier:
    """The nodes of one tree at a time, and the slots of their histograms.

    `limits` are the batch size, the depth, and the number of leaves or 0.
    """

    def __init__(
        self,
        limits: tuple[int, int, int],
        slot_count: int,
        child_gain_ratio: float,
        has_missing: np.ndarray,
        monotonic_signs: np.ndarray,
    ) -> None:
        batch_size, _, max_leaves = self._limits = limits
        self._settings = child_gain_ratio, has_missing, monotonic_signs
        self.nodes = np.zeros(1 + 4 * batch_size, NODE)
        self._order = np.empty(len(self.nodes), np.int32)
        self._counts, self._free_slots = np.empty(3, np.int64), np.empty(slot_count, np.int32)
        self._parents, self._built, self._slots = np.empty((3, 2 * batch_size), np.int32)
        self._pairs = np.empty((2 * batch_size, 2), np.int32)
        self._queue = np.empty(2 * max_leaves, _QUEUE_ENTRY)

    def reset(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Start a tree with a blank root in slot 0. Return the last three results of `advance`."""
        self.nodes[:1] = 0
        self._free_slots[:] = np.arange(len(self._free_slots))[::-1]
        self._counts[:] = 1, len(self._free_slots) - 1, 0
        self._pairs[0], self._built[0], self._slots[0] = (0, -1), 0, 0
        return self._pairs[:1], self._built[:1], self._slots[:1]

    def advance(self, searched_pairs: np.ndarray, rules: SplitRules) -> tuple[np.ndarray, ...]:
        """Choose up to a batch of nodes, and create their children.

        Returns the chosen nodes, the `pairs` for `find_splits`, and the nodes and slots for
        `build_histograms`. The next call overwrites them.
        """
        if self._counts[_NODE_COUNT] + 2 * self._limits[0] > len(self.nodes):
            self.nodes = np.resize(self.nodes, 2 * len(self.nodes))
            self._order = np.empty(len(self.nodes), np.int32)
        parent_count, count = _advance_frontier(
            self.nodes, self._counts, self._free_slots, searched_pairs, self._limits, tuple(rules),
            *self._settings, self._queue, self._order, self._parents, self._pairs, self._built,
            self._slots,
        )  # fmt: skip
        return (
            self._parents[:parent_count], self._pairs[:count], self._built[:count],
            self._slots[:count],
        )  # fmt: skip

    def prune(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keep the splits of best-first growth, once `advance` chooses no more nodes.

        Returns the kept nodes, numbered level by level, and then the nodes that were not
        partitioned with the new index of the leaf that each is in.
        """
        node_count, _, split_count = self._counts.tolist()
        nodes, is_retained = self.nodes[:node_count], np.zeros(node_count, bool)
        is_retained[self._order[:split_count]] = True
        retained, lefts = np.zeros((2, 2 * split_count + 1), np.int32)
        new_indices = np.full(node_count, -1, np.int32)
        _number_nodes(nodes, is_retained, retained, lefts, new_indices)
        tree, terminals = nodes.take(retained), np.flatnonzero(nodes["left"] == 0).astype(np.int32)
        tree["left"] = lefts
        return tree, terminals, new_indices[terminals]


@nonallocating_kernel
def _advance_frontier(
    nodes: np.ndarray,
    counts: np.ndarray,
    free_slots: np.ndarray,
    searched_pairs: np.ndarray,
    limits: tuple[int, int, int],
    rules: tuple[float, float, float, float],
    child_gain_ratio: float,
    has_missing: np.ndarray,
    monotonic_signs: np.ndarray,
    queue: np.ndarray,
    order: np.ndarray,
    parents: np.ndarray,
    pairs: np.ndarray,
    built: np.ndarray,
    slots: np.ndarray,
) -> tuple[int, int]:
    """Do `Frontier.advance`, and return the numbers of parents and of pairs."""
    batch_size, max_depth, max_leaves = limits
    for i in range(2 * len(searched_pairs)):
        index = searched_pairs[i >> 1, i & 1]
        # The next batch may need two slots for each node.
        if index >= 0 and (nodes[index].gain <= 0 or counts[_FREE_SLOT_COUNT] < 2 * batch_size):
            _release_slot(nodes[index], counts, free_slots)
    split_count = _order_splits(nodes, counts[_NODE_COUNT], child_gain_ratio, queue, order)
    counts[_SPLIT_COUNT], parent_count, pair_count = split_count, 0, 0
    for position in range(split_count):
        parent = order[position]
        if nodes[parent].left != 0 or parent_count == batch_size:
            continue
        parents[parent_count], parent_count = parent, parent_count + 1
        depth_limit = 0 if position == max_leaves - 2 else max_depth  # The last split.
        left = _create_children(
            nodes, parent, counts, depth_limit, rules, has_missing, monotonic_signs
        )
        smaller = left + (nodes[left + 1].sums[2] < nodes[left].sums[2])
        larger = 2 * left + 1 - smaller
        if nodes[parent].slot >= 0 and nodes[larger].is_splittable:
            nodes[larger].slot, nodes[parent].slot = nodes[parent].slot, -1
            pairs[pair_count, 0], pairs[pair_count, 1] = smaller, larger
            pair_count += 1
            continue
        _release_slot(nodes[parent], counts, free_slots)
        for child in smaller, larger:
            if nodes[child].is_splittable:
                pairs[pair_count, 0], pairs[pair_count, 1] = child, -1
                pair_count += 1
    for i in range(pair_count):
        counts[_FREE_SLOT_COUNT] -= 1
        built[i], slots[i] = pairs[i, 0], free_slots[counts[_FREE_SLOT_COUNT]]
        nodes[built[i]].slot = slots[i]
    return parent_count, pair_count


@subroutine
def _release_slot(node: Any, counts: np.ndarray, free_slots: np.ndarray) -> None:
    if node.slot >= 0:
        free_slots[counts[_FREE_SLOT_COUNT]], node.slot = node.slot, -1
        counts[_FREE_SLOT_COUNT] += 1


@strict_subroutine
def _order_splits(
    nodes: np.ndarray,
    node_count: int,
    child_gain_ratio: float,
    queue: np.ndarray,
    order: np.ndarray,
) -> int:
    """Write the known splits that the tree is expected to have, and return their number.

    Without a limit on the leaves, `queue` is empty. These are then all of them, newest first, so
    that few histograms are live. Otherwise they are in best-first order, with assumed gains for
    children that do not exist yet.
    """
    count = 0
    if len(queue) == 0:
        for index in range(node_count - 1, -1, -1):
            order[count] = index
            count += nodes[index].gain > 0
        return count
    size = len(queue) // 2
    for position in range(len(queue)):
        queue[position].gain = 0.0
    _set_entry(queue, size, nodes[0].gain, np.int64(0), np.int64(0))
    for step in range(1, size):
        best = queue[1]
        gain, index, position = best.gain, best.node, best.position
        if gain <= 0:
            break
        left = nodes[index].left if index >= 0 else 0
        order[count] = index
        count += index >= 0
        for side in range(2):
            _set_entry(
                queue,
                size + step if side else position,
                nodes[left + side].gain if left else gain * child_gain_ratio,
                left + side if left else -1,
                2 * step + side,
            )
    return count


@subroutine
def _set_entry(
    queue: np.ndarray, position: int, gain: float, node: int, serial_number: int
) -> None:
    """Set a leaf of the tournament tree `queue`, whose entry 1 then has the highest gain."""
    entry = queue[position]
    entry.gain, entry.node, entry.position, entry.serial_number = (
        gain,
        node,
        position,
        serial_number,
    )
    while position > 1:
        position >>= 1
        first, second = queue[2 * position], queue[2 * position + 1]
        is_tied = second.gain == first.gain and second.serial_number < first.serial_number
        queue[position] = queue[2 * position + (second.gain > first.gain or is_tied)]


@strict_subroutine
def _create_children(
    nodes: np.ndarray,
    index: int,
    counts: np.ndarray,
    max_depth: int,
    rules: tuple[float, float, float, float],
    has_missing: np.ndarray,
    monotonic_signs: np.ndarray,
) -> int:
    gradient_unit, hessian_unit, l2_regularization, min_rows = rules
    parent, left = nodes[index], counts[_NODE_COUNT]
    parent.left, counts[_NODE_COUNT] = left, left + 2
    if not has_missing[parent.column] and 2 * parent.left_sums[2] > parent.sums[2]:
        parent.left_bins[MISSING_BIN >> 3] |= 1 << (MISSING_BIN & 7)  # To the larger child.
    for side in range(2):
        child = nodes[left + side]
        for channel in range(3):
            left_sum = parent.left_sums[channel]
            child.sums[channel] = parent.sums[channel] - left_sum if side else left_sum
        child.lower, child.upper = parent.lower, parent.upper
        child.value = compute_node_value(
            child.sums[0] * gradient_unit, child.sums[1] * hessian_unit, l2_regularization,
            parent.lower, parent.upper,
        )  # fmt: skip
        child.gain, child.left, child.slot = 0.0, 0, -1
        child.parent, child.depth = index, parent.depth + 1
        child.path_key = _mix_key(parent.path_key, side)
        child.is_splittable = child.depth < max_depth and child.sums[2] >= 2 * min_rows
    sign = monotonic_signs[parent.column]
    if sign != 0:
        middle = (nodes[left].value + nodes[left + 1].value) / 2
        nodes[left + (sign < 0)].upper = nodes[left + (sign > 0)].lower = middle
    return left


@nonallocating_kernel
def _number_nodes(
    nodes: np.ndarray,
    is_retained: np.ndarray,
    retained: np.ndarray,
    lefts: np.ndarray,
    new_indices: np.ndarray,
) -> None:
    """List the kept nodes breadth first. Every other node gets its kept ancestor's new index."""
    count = 1
    for position in range(len(retained)):
        node = retained[position]
        new_indices[node] = position
        if is_retained[node]:
            lefts[position], left = count, nodes[node].left
            retained[count], retained[count + 1] = left, left + 1
            count += 2
    for index in range(len(nodes)):
        if new_indices[index] < 0:
            new_indices[index] = new_indices[nodes[index].parent]


@kernel
def find_allowed_columns(
    nodes: np.ndarray,
    pairs: np.ndarray,
    features: np.ndarray,
    groups: np.ndarray,
    max_path_features: int,
    feature_fraction: float,
) -> np.ndarray:
    """Return `is_allowed` for `find_splits`. See `FeatureRules`. `features` is by column."""
    feature_count = features[-1] + 1
    is_allowed = np.zeros((len(pairs), 2, len(features)), np.bool_)
    is_on_path, is_candidate = np.empty((2, feature_count), np.bool_)
    path = np.empty(feature_count, np.int64)
    for i in range(len(pairs)):
        for side in range(1 + (pairs[i, 1] >= 0)):
            is_on_path[:], path_length, index = False, 0, pairs[i, side]
            while index:
                index = nodes[index].parent
                feature = features[nodes[index].column]
                if not is_on_path[feature]:
                    is_on_path[feature], path[path_length] = True, feature
                    path_length += 1
            for feature in range(feature_count):
                is_open = len(groups) == 0 and path_length < max_path_features
                is_candidate[feature] = is_open or is_on_path[feature]
            for group in groups:
                member_count = 0
                for position in range(path_length):
                    member_count += group[path[position]]
                if member_count == path_length:
                    for feature in range(feature_count):
                        is_candidate[feature] |= group[feature]
            _sample_features(is_candidate, feature_fraction, nodes[pairs[i, side]].path_key)
            for column in range(len(features)):
                is_allowed[i, side, column] = is_candidate[features[column]]
    return is_allowed


@strict_subroutine
def _sample_features(is_candidate: np.ndarray, fraction: float, key: np.uint64) -> None:
    """Keep a uniformly random `fraction` of the candidates, rounded up, by selection sampling."""
    remaining_count = 0
    for flag in is_candidate:
        remaining_count += flag
    needed_count = math.ceil(fraction * remaining_count)
    for feature in range(len(is_candidate)):
        if is_candidate[feature]:
            draw = np.int64(_mix_key(key, feature + 2) % np.uint64(remaining_count))
            is_candidate[feature] = draw < needed_count
            needed_count -= is_candidate[feature]
            remaining_count -= 1
