"""The CPU's implementation of `ForestKernels`."""

__lazy_modules__ = [
    "dmlstats.devices.cpu.forests.growth",
    "dmlstats.devices.cpu.forests.records",
    "dmlstats.devices.cpu.forests.top_levels",
]

import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.codegen.jit import as_read_only
from dmlstats.devices.cpu.forests.growth import RowBuffers, collect_rows, grow_tree
from dmlstats.devices.cpu.forests.records import Scratch
from dmlstats.devices.cpu.forests.top_levels import add_group_sums, group_rows
from dmlstats.devices.kernel_api.forests import (
    ABSOLUTE_ERROR,
    CATEGORICAL,
    ForestKernels,
    Record,
    RowGroups,
    TreeArrays,
    count_max_nodes,
)


class CpuForestKernels(ForestKernels):
    def can_grow_forest(self, settings: Record) -> bool:
        return True

    def grow_subtree(
        self,
        settings: Record,
        feature_kinds: np.ndarray,
        root: Record,
        bins: Array,
        targets: Array,
        weights: Array,
    ) -> TreeArrays:
        row_count, target_count = int(np.count_nonzero(weights)), targets.shape[1]
        buffers = RowBuffers.allocate(row_count, target_count)
        collect_rows(weights, targets, buffers)
        node_count = count_max_nodes(settings, row_count, int(root["depth"]))
        tree = TreeArrays.allocate(node_count, settings, feature_kinds)
        tree.nodes[0] = root
        tree.nodes["row_count"][0], tree.nodes["first_row"][0] = row_count, 0
        is_absolute = settings["criterion"] == ABSOLUTE_ERROR
        node_count = grow_tree(
            settings, Scratch.allocate(settings, feature_kinds), as_read_only(bins), buffers,
            tree.nodes, tree.values, tree.left_bins if CATEGORICAL in feature_kinds else None,
            np.empty((target_count, row_count), np.int64) if is_absolute else None,
        )  # fmt: skip
        return TreeArrays(*(array[:node_count] for array in tree))

    def group_rows_by_leaf(
        self, tree: TreeArrays, groups: np.ndarray, bins: Array, targets: Array, weights: Array
    ) -> RowGroups:
        buffers = RowBuffers.allocate(int(np.count_nonzero(weights)), targets.shape[1])
        bins, targets = as_read_only(bins), as_read_only(targets)
        starts = group_rows(bins, weights, targets, tree.nodes, tree.left_bins, groups, buffers)
        indices, weights, targets = (array[: starts[-1]] for array in buffers[:3])
        return RowGroups(bins, indices, weights, targets, starts)

    def measure_row_groups(
        self, settings: Record, rows: RowGroups
    ) -> tuple[np.ndarray, np.ndarray]:
        starts = rows.starts[np.flatnonzero(np.diff(rows.starts))]
        extremes = [ufunc.reduceat(rows.targets, starts) for ufunc in (np.minimum, np.maximum)]
        return np.add.reduceat(rows.weights, starts), np.hstack(extremes)

    def add_node_sums(
        self,
        settings: Record,
        rows: RowGroups,
        nodes: np.ndarray,
        extremes: np.ndarray,
        positions: range,
        sums: Array,
    ) -> None:
        buffers = RowBuffers(rows.indices, rows.weights, rows.targets, np.empty_like(rows.targets))
        add_group_sums(
            settings, rows.bins, buffers, rows.starts, nodes, extremes, positions.start,
            positions.stop, np.arange(settings["feature_count"], dtype=np.int32),
            np.zeros(settings["cell_width"] + settings["channel_count"]), sums,
        )  # fmt: skip
