"""The growth of one tree, or one subtree, from rows that are all in this process."""

from typing import NamedTuple

import numpy as np

from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.forests.absolute_error import set_median
from dmlstats.devices.cpu.forests.draws import draw_bits, draw_features, restore_features
from dmlstats.devices.cpu.forests.node_sums import (
    MAX_MARKED_ROWS,
    fill_histograms,
    find_extremes,
    is_splittable,
    mark_bins,
    prefetch_byte,
    set_value,
    sum_channels,
)
from dmlstats.devices.cpu.forests.records import (
    NodeRows,
    Pointer,
    Scratch,
    exact_kernel,
    exact_subroutine,
    get_pointers,
)
from dmlstats.devices.cpu.forests.split_search import finish_split, search_histograms
from dmlstats.devices.kernel_api.forests import CATEGORICAL, Record
from dmlstats.devices.kernel_api.trees import MISSING_BIN
from dmlstats.devices.tree_ensemble import LEAF

_PREFETCH_ROWS = 32


class RowBuffers(NamedTuple):
    """The rows of a tree, grouped by node. All but `amounts` have two halves, for even and odd
    depths, since a node's rows are copied to its children."""

    indices: np.ndarray
    weights: np.ndarray
    targets: np.ndarray
    amounts: np.ndarray

    @classmethod
    def allocate(cls, row_count: int, target_count: int) -> "RowBuffers":
        return cls(
            np.empty(2 * row_count, np.int32),
            np.empty(2 * row_count),
            np.empty((2 * row_count, target_count)),
            np.empty((row_count, target_count)),
        )


@exact_subroutine
def select_rows(bins: np.ndarray, buffers: RowBuffers, first: int, row_count: int) -> NodeRows:
    return NodeRows(
        get_row_pointer(bins, 0),
        get_row_pointer(buffers.indices, first),
        get_row_pointer(buffers.weights, first),
        get_row_pointer(buffers.targets, first),
        get_row_pointer(buffers.amounts, 0),
        row_count,
    )


@exact_kernel
def collect_rows(weights: np.ndarray, targets: np.ndarray, buffers: RowBuffers) -> int:
    """Copy the rows of positive weight to the start of `buffers`, and return their number."""
    count = 0
    for row in range(len(weights)):
        slot = np.uint64(count)
        buffers.indices[slot], buffers.weights[slot] = row, weights[row]
        for t in range(targets.shape[1]):
            buffers.targets[slot, t] = targets[row, t]
        count += weights[row] > 0
    return count


@exact_kernel
def grow_tree(
    settings: Record,
    arrays: Scratch,
    bins: np.ndarray,
    buffers: RowBuffers,
    nodes: np.ndarray,
    values: np.ndarray,
    left_bins: np.ndarray | None,
    target_order: np.ndarray | None,
) -> int:
    """Grow `nodes[0]`, whose rows start `buffers`, and return the number of nodes.

    The root needs its key, depth, bounds and row count. Growth is depth-first, which keeps a
    subtree's rows in the cache, or best-first with `max_leaf_nodes`. Passing None as `left_bins`
    or `target_order` leaves categories or the absolute error out of the compiled code.
    """
    scratch, half, group_size = get_pointers(arrays), len(buffers.amounts), len(arrays.histograms)
    queue, queue_length = np.empty(len(nodes), np.int32), np.int64(0)
    searched_count, node_count = 0, 1
    is_best_first = settings.max_leaf_nodes > 0
    while True:
        for index in range(searched_count, node_count):
            node = nodes[index]
            rows = select_rows(bins, buffers, node.first_row, node.row_count)
            node_bins = None if left_bins is None else get_row_pointer(left_bins, index)
            value = get_row_pointer(values, index)
            _search_node(settings, scratch, node, rows, value, node_bins, target_order, group_size)
            if node.feature != LEAF:
                _push_node(queue, queue_length, index, nodes, is_best_first)
                queue_length += 1
        searched_count = node_count
        if queue_length == 0 or node_count == 2 * settings.max_leaf_nodes - 1:
            break
        queue_length -= 1
        index = _pop_node(queue, queue_length, nodes, is_best_first)
        node, left, right = nodes[index], nodes[node_count], nodes[node_count + 1]
        node.left_child, node_count = node_count, node_count + 2
        initialize_children(node, left, right, scratch.feature_kinds[node.feature])
        left.first_row = node.first_row + (half if node.first_row < half else -half)
        left.row_count = _partition_rows(
            settings,
            node,
            None if left_bins is None else get_row_pointer(left_bins, index),
            select_rows(bins, buffers, node.first_row, node.row_count),
            select_rows(bins, buffers, left.first_row, node.row_count),
        )
        right.first_row = left.first_row + left.row_count
        right.row_count = node.row_count - left.row_count
    for i in range(queue_length):
        nodes[queue[i]].feature = LEAF
    return node_count


@exact_kernel
def initialize_children(node: Record, left: Record, right: Record, feature_kind: int) -> None:
    left.key, right.key = draw_bits(node.key, 0), draw_bits(node.key, 1)
    left.depth = right.depth = node.depth + 1
    left.feature = right.feature = LEAF
    left.lower_bound = right.lower_bound = node.lower_bound
    left.upper_bound = right.upper_bound = node.upper_bound
    if feature_kind == -1:
        left.lower_bound = right.upper_bound = node.child_bound
    elif feature_kind != 0 and feature_kind != CATEGORICAL:
        left.upper_bound = right.lower_bound = node.child_bound


@exact_subroutine
def goes_left(node: Record, left_bins: Pointer | None, index: int) -> bool:
    """Return whether the rows of a bin go to the node's left child."""
    if left_bins is not None:  # noqa: SIM102  Numba removes the branch for None.
        if node.is_categorical:
            return left_bins[index >> 6] >> np.uint64(index & 63) & np.uint64(1) != 0
    return (index <= node.last_left_bin) | ((index == MISSING_BIN) & node.missing_goes_left)


@exact_subroutine
def _search_node(
    settings: Record,
    scratch: Scratch,
    node: Record,
    rows: NodeRows,
    value: Pointer,
    left_bins: Pointer | None,
    target_order: np.ndarray | None,
    group_size: int,
) -> None:
    """Set the node's value, and its split if it has one."""
    node.feature, node.gain = LEAF, -np.inf
    node.weight = find_extremes(settings, rows, scratch.extremes)
    sum_channels(settings, rows, scratch.extremes, node.weight, scratch.totals)
    set_value(settings, scratch, node, value)
    if target_order is not None:
        set_median(settings, node, rows, value, target_order)
    if not is_splittable(settings, node, scratch.extremes):
        return
    order, is_marked = scratch.feature_order, rows.row_count <= MAX_MARKED_ROWS
    feature_count, max_features = settings.feature_count, settings.max_features
    start, has_varied = np.int64(0), np.bool_(False)  # A literal would be compiled separately.
    while start < max_features or (start < feature_count and not has_varied):
        limit = max_features if start < max_features else min(2 * start, feature_count)
        stop = min(start + group_size, limit)
        draw_features(node.key, order, start, stop, feature_count)
        fill_histograms(settings, rows, order, start, stop, scratch.histograms)
        if is_marked:
            mark_bins(settings, rows, order, start, stop, scratch.bitmaps)
        has_varied = search_histograms(
            settings, scratch, node, left_bins, start, stop, is_marked, has_varied, rows,
            target_order,
        )  # fmt: skip
        start = stop
    restore_features(order, start)
    finish_split(settings, scratch, node)


@exact_subroutine
def _partition_rows(
    settings: Record, node: Record, left_bins: Pointer | None, rows: NodeRows, out: NodeRows
) -> int:
    """Copy the left child's rows to the start of `out` and the others to its end, without a branch.

    Return the number of left rows.
    """
    row_length, target_count, feature = settings.feature_count, settings.target_count, node.feature
    left_count, last = 0, rows.row_count - 1
    for i in range(rows.row_count):
        prefetch_byte(rows.bins, rows.indices[min(i + _PREFETCH_ROWS, last)] * row_length + feature)
        row = rows.indices[i]
        is_left = int(goes_left(node, left_bins, rows.bins[row * row_length + feature]))
        slot = left_count + ((last - i) & (is_left - 1))
        left_count += is_left
        out.indices[slot], out.weights[slot] = row, rows.weights[i]
        out.targets[slot * target_count] = rows.targets[i * target_count]
        for t in range(1, target_count):
            out.targets[slot * target_count + t] = rows.targets[i * target_count + t]
    return left_count


@exact_subroutine
def _precedes(first: Record, second: Record) -> bool:
    return first.gain > second.gain or (first.gain == second.gain and first.key > second.key)


@exact_subroutine
def _push_node(
    queue: np.ndarray, length: int, index: int, nodes: np.ndarray, is_heap: bool
) -> None:
    """Add a node to a stack of `length` nodes, or to a heap whose first node has the best gain."""
    while is_heap and length and _precedes(nodes[index], nodes[queue[(length - 1) >> 1]]):
        queue[length] = queue[(length - 1) >> 1]
        length = (length - 1) >> 1
    queue[length] = index


@exact_subroutine
def _pop_node(queue: np.ndarray, new_length: int, nodes: np.ndarray, is_heap: bool) -> int:
    moved, best, slot = queue[new_length], queue[0], 0
    if not is_heap:
        return moved
    while 2 * slot + 1 < new_length:
        child = 2 * slot + 1
        child += child + 1 < new_length and _precedes(nodes[queue[child + 1]], nodes[queue[child]])
        if not _precedes(nodes[queue[child]], nodes[moved]):
            break
        queue[slot], slot = queue[child], child
    queue[slot] = moved
    return best
