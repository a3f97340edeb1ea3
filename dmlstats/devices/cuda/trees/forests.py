"""The launchers of `kernels/forest_rows.cu` and `kernels/forest_splits.cu`.

A tree grows one level at a time. A warp searches each node, and builds a small node's histograms
itself. A larger node's rows are divided into tasks, whose sums are added in global memory.
"""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dmlstats.devices import device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    get_max_shared_bytes,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.trees.row_index import view_words
from dmlstats.devices.kernel_api.forests import (
    ABSOLUTE_ERROR,
    BIN_COUNT,
    BITMAP_WORDS,
    CATEGORICAL,
    NODE,
    Record,
    RowGroups,
    TreeArrays,
    keep_best_splits,
)

_ROWS, _LEVEL = np.dtype("i8, i8, i8, i8"), np.dtype("i8, i8, i8, i8, i8, i8")
_NODE_WORDS, _FINISHED_NODE, _SIGN_BIT = NODE.itemsize // 8, -2, np.uint64(1 << 63)
# The search's shared memory, apart from its histogram.
_SCRATCH_BYTES = 10 * BIN_COUNT
# A task has this many rows for each value in a cell, so that adding its histogram costs little.
_TASK_ROWS_PER_CELL_VALUE = 2 * BIN_COUNT
# Several waves of blocks, since their nodes differ in size.
_BLOCKS_PER_SM = 128


class _Level:
    """The arrays of the kernels' `Level`, for one tree's nodes at one depth."""

    def __init__(self, settings: Record, nodes: Array, slots: Array, tasks: Array) -> None:
        self.settings, self.nodes, self.slots, self.tasks = settings, nodes, slots, tasks
        self.measures = cupy.zeros((len(slots), 1 + 2 * int(settings["target_count"])), np.uint64)
        total_length = int(settings["cell_width"] + settings["channel_count"])
        self.totals = cupy.zeros((len(slots), total_length), np.int64)

    def launch(
        self, instance: str, item_count: int, rows: Sequence[Array], *arguments: Any, **options: int
    ) -> None:
        """Queue a kernel whose blocks are warps that loop over `item_count` items."""
        arrays = self.nodes, self.slots, self.measures, self.totals, self.tasks
        level = np.array((*(array.data.ptr for array in arrays), len(self.tasks)), _LEVEL)
        grid = (count_row_blocks(item_count, 1, blocks_per_sm=_BLOCKS_PER_SM),)
        settings = np.array(self.settings)
        launch(instance, grid, settings, level, _pack_rows(rows), *arguments, threads=32, **options)

    def build_histograms(self, rows: Sequence[Array], slot_count: int, positions: range) -> Array:
        size = BIN_COUNT * int(self.settings["cell_width"])
        histograms = cupy.zeros((slot_count, len(positions) * size), np.uint64)
        if histograms.size:
            self.launch(
                "build_forest_histograms", len(self.tasks) * len(positions), rows, positions.start,
                positions.stop, histograms, shared_bytes=8 * size,
            )  # fmt: skip
        return histograms


def _pack_rows(rows: Sequence[Array]) -> np.ndarray:
    """Return the kernels' `Rows`, from the first four members of a `RowGroups`."""
    return np.array(tuple(array.data.ptr for array in rows[:4]), _ROWS)


def _count_search_bytes(settings: Record) -> int:
    return _SCRATCH_BYTES + 8 * BIN_COUNT * int(settings["cell_width"])


def _count_task_rows(settings: Record) -> int:
    return _TASK_ROWS_PER_CELL_VALUE * int(settings["cell_width"])


def can_grow_forest(settings: Record) -> bool:
    """Medians do not follow from histograms, and one histogram must fit in shared memory."""
    fits = _count_search_bytes(settings) <= get_max_shared_bytes()
    return fits and settings["criterion"] != ABSOLUTE_ERROR


def grow_subtree(
    settings: Record,
    feature_kinds: np.ndarray,
    root: Record,
    bins: Array,
    targets: Array,
    weights: Array,
) -> TreeArrays:
    indices = cupy.flatnonzero(weights)
    rows = [bins, indices.astype(np.int32), weights[indices], targets[indices]]
    child_rows = [bins, *map(cupy.empty_like, rows[1:])]
    roots, task_rows = np.array([root]), _count_task_rows(settings)
    roots["row_count"], roots["first_row"] = len(indices), 0
    del indices
    nodes, counters = cupy.asarray(view_words(roots)), cupy.asarray([1, 0, 0, 0], np.int32)
    kinds, levels = cupy.asarray(feature_kinds, np.int8), list[TreeArrays]()
    first_child, max_leaf_nodes = 0, int(settings["max_leaf_nodes"])
    while True:
        slots = cupy.empty(len(nodes), np.int32)
        tasks = cupy.empty((len(nodes) + len(rows[1]) // task_rows, 3), np.int32)
        fields = nodes.data.ptr, slots.data.ptr, 0, 0, tasks.data.ptr, 0
        grid = plan_element_grid(len(nodes))
        launch("plan_forest_tasks", grid, np.array(fields, _LEVEL), task_rows, counters)
        node_count, task_count, slot_count, _ = counters.get().tolist()
        if not node_count:
            break
        level = _Level(settings, nodes[:node_count], slots[:node_count], tasks[:task_count])
        if max_leaf_nodes:
            level.slots[_find_pruned_nodes(levels, level, max_leaf_nodes)] = _FINISHED_NODE
        first_child += node_count
        values = cupy.zeros((node_count, int(settings["channel_count"])))
        bitmap_count = node_count if CATEGORICAL in feature_kinds else 1
        left_bins = cupy.zeros((bitmap_count, BITMAP_WORDS), np.uint64)
        nodes = cupy.empty((2 * node_count, _NODE_WORDS), np.int64)
        counters = _search_level(
            level, rows, kinds, slot_count, values, left_bins, nodes, first_child
        )
        level.launch(
            "partition_forest_rows", task_count, rows, left_bins, nodes, first_child,
            _pack_rows(child_rows),
        )  # fmt: skip
        rows, child_rows = child_rows, rows
        levels.append(_download_level(level, feature_kinds, values, left_bins))
    tree = TreeArrays.concatenate(levels)
    if max_leaf_nodes:
        keep_best_splits(tree.nodes, max_leaf_nodes)
    return tree if CATEGORICAL in feature_kinds else tree._replace(left_bins=tree.left_bins[:1])


def _search_level(
    level: _Level, rows: Sequence[Array], feature_kinds: Array, slot_count: int, *outputs: Any
) -> Array:
    """Set the nodes and the last arguments of `search_forest_nodes`, and return its counters."""
    settings, counters = level.settings, cupy.zeros(4, np.int32)
    level.launch("measure_forest_nodes", len(level.tasks), rows)
    level.launch("sum_forest_channels", len(level.tasks), rows)
    positions = range(settings["max_features"])
    while positions:
        histograms = level.build_histograms(rows, slot_count, positions)
        level.launch(
            "search_forest_nodes", len(level.nodes), rows, len(level.nodes), feature_kinds,
            positions.start, positions.stop, histograms, *outputs, counters,
            shared_bytes=_count_search_bytes(settings),
        )  # fmt: skip
        positions = range(positions.stop, settings["feature_count"])
        if positions and not (slot_count and counters.get()[-1]):  # No node is unfinished.
            break
    return counters


def _download_level(
    level: _Level, feature_kinds: np.ndarray, values: Array, left_bins: Array
) -> TreeArrays:
    out, copy = (
        TreeArrays.allocate(len(values), level.settings, feature_kinds),
        device_of(values).copy,
    )
    copy(level.nodes, view_words(out.nodes))
    copy(values, out.values)
    if CATEGORICAL in feature_kinds:
        copy(left_bins, out.left_bins)
    return out


def _find_pruned_nodes(levels: list[TreeArrays], level: _Level, max_leaf_nodes: int) -> np.ndarray:
    """Return the indices of the nodes in `level` that best-first growth would not create."""
    new_nodes = level.nodes.get().view(NODE)[:, 0]
    nodes = np.concatenate([*(tree.nodes for tree in levels), new_nodes])
    leaves = np.array(keep_best_splits(nodes, max_leaf_nodes), np.intp)
    return np.setdiff1d(np.arange(len(new_nodes)), leaves - (len(nodes) - len(new_nodes)))


def group_rows_by_leaf(
    tree: TreeArrays, groups: np.ndarray, bins: Array, targets: Array, weights: Array
) -> RowGroups:
    row_groups = cupy.empty(len(bins), np.int32)
    launch(
        "find_row_groups", plan_element_grid(len(bins)), bins, *bins.shape, weights,
        *map(cupy.asarray, (view_words(tree.nodes), tree.left_bins, groups)), row_groups,
    )  # fmt: skip
    order = cupy.argsort(row_groups)
    bounds = cupy.arange(int(groups.max()) + 2, dtype=np.int32)
    starts = cupy.searchsorted(row_groups[order], bounds).get()
    order = order[int(starts[0]) :]
    indices = order.astype(np.int32)
    return RowGroups(bins, indices, weights[order], targets[order], starts - starts[0])


def _create_group_level(settings: Record, rows: RowGroups, nodes: np.ndarray) -> _Level:
    """Return a level in which node g has the rows of group g, and slot g."""
    starts, step = rows.starts, _count_task_rows(settings)
    firsts = np.union1d(starts, np.arange(0, starts[-1], step))
    tasks = np.column_stack(
        [starts.searchsorted(firsts[:-1], "right") - 1, firsts[:-1], firsts[1:]]
    )
    slots = cupy.arange(len(nodes), dtype=np.int32)
    return _Level(settings, cupy.asarray(view_words(nodes)), slots, cupy.asarray(tasks, np.int32))


def measure_row_groups(settings: Record, rows: RowGroups) -> tuple[np.ndarray, np.ndarray]:
    level = _create_group_level(settings, rows, np.zeros(len(rows.starts) - 1, NODE))
    level.launch("measure_forest_nodes", len(level.tasks), rows)
    measures = level.measures.get()[np.diff(rows.starts) > 0]
    keys = measures[:, 1:]
    extremes = np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64)
    extremes[:, : settings["target_count"]] *= -1
    return measures[:, 0].astype(np.float64), extremes


def add_node_sums(
    settings: Record,
    rows: RowGroups,
    nodes: np.ndarray,
    extremes: np.ndarray,
    positions: range,
    sums: Array,
) -> None:
    level = _create_group_level(settings, rows, nodes)
    bits = (extremes * np.repeat([-1, 1], settings["target_count"])).view(np.uint64)
    keys = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    level.measures = cupy.asarray(np.column_stack([nodes["weight"].astype(np.uint64), keys]))
    level.launch("sum_forest_channels", len(level.tasks), rows)
    histograms = level.build_histograms(rows, len(nodes), positions)
    units, total_length = cupy.asarray(np.spacing(2 * nodes["weight"])), level.totals.shape[1]
    sums[:, :total_length] += level.totals * units[:, None]
    sums[:, total_length:] += histograms * units[:, None]
