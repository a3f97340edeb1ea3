"""The steps of `grow_tree` as separate kernels, for nodes whose rows are in several partitions."""

import numpy as np

from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.forests.draws import draw_features, restore_features
from dmlstats.devices.cpu.forests.growth import RowBuffers, goes_left, select_rows
from dmlstats.devices.cpu.forests.node_sums import fill_histograms, set_value, sum_channels
from dmlstats.devices.cpu.forests.records import Scratch, exact_kernel, get_pointers
from dmlstats.devices.cpu.forests.split_search import finish_split, search_histograms
from dmlstats.devices.kernel_api.forests import Record
from dmlstats.devices.tree_ensemble import LEAF


@exact_kernel
def group_rows(
    bins: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    nodes: np.ndarray,
    left_bins: np.ndarray,
    groups: np.ndarray,
    buffers: RowBuffers,
) -> np.ndarray:
    """Sort the rows of positive weight into `buffers` by `groups[leaf]`, leaving out group -1.

    Return the first row of each group, and then the number of rows.
    """
    row_groups, starts = np.empty(len(bins), np.int32), np.zeros(groups.max() + 3, np.int64)
    for row in range(len(bins)):
        index = 0
        while weights[row] > 0 and nodes[index].feature != LEAF:
            node, node_bins = nodes[index], get_row_pointer(left_bins, index)
            index = node.left_child + 1 - goes_left(node, node_bins, bins[row, node.feature])
        row_groups[row] = group = groups[index] if weights[row] > 0 else -1
        starts[group + 2] += group >= 0
    for group in range(1, len(starts)):
        starts[group] += starts[group - 1]
    for row in range(len(bins)):
        if row_groups[row] >= 0:
            slot = starts[row_groups[row] + 1]
            starts[row_groups[row] + 1] += 1
            buffers.indices[slot], buffers.weights[slot] = row, weights[row]
            for t in range(targets.shape[1]):
                buffers.targets[slot, t] = targets[row, t]
    return starts[:-1]


@exact_kernel
def add_group_sums(
    settings: Record,
    bins: np.ndarray,
    buffers: RowBuffers,
    starts: np.ndarray,
    nodes: np.ndarray,
    extremes: np.ndarray,
    start: int,
    stop: int,
    feature_order: np.ndarray,
    totals: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Do `ForestKernels.add_node_sums`, with two arrays of a `Scratch`."""
    order, node_totals = get_row_pointer(feature_order, 0), get_row_pointer(totals, 0)
    for group in range(len(nodes)):
        node, out = nodes[group], sums[group]
        rows = select_rows(bins, buffers, starts[group], starts[group + 1] - starts[group])
        sum_channels(settings, rows, get_row_pointer(extremes, group), node.weight, node_totals)
        for k in range(len(totals)):
            out[k] += totals[k]
        if start < stop:
            draw_features(node.key, order, np.int64(0), stop, settings.feature_count)
            fill_histograms(settings, rows, order, start, stop, get_row_pointer(out, len(totals)))
            restore_features(order, stop)


@exact_kernel
def search_node_sums(
    settings: Record,
    arrays: Scratch,
    node: Record,
    value: np.ndarray,
    left_bins: np.ndarray,
    start: int,
    stop: int,
    has_varied: bool,
) -> tuple[bool, bool]:
    """Set the node's value, and search the histograms of `feature_order[start:stop]`.

    Return whether any feature has varied, and whether the search is complete.
    """
    scratch, node_bins = get_pointers(arrays), get_row_pointer(left_bins, 0)
    set_value(settings, scratch, node, get_row_pointer(value, 0))
    if start == stop:
        return False, True
    if start == 0:
        node.gain = -np.inf
    has_varied = search_histograms(
        settings, scratch, node, node_bins, start, stop, np.bool_(False), has_varied, None, None
    )
    is_complete = stop == settings.feature_count or (has_varied and stop >= settings.max_features)
    if is_complete:
        finish_split(settings, scratch, node)
    return has_varied, is_complete
