"""The growth of a tree from rows in this process, and its conversion to the stored form."""

from dataclasses import dataclass

import numpy as np

from dmlstats._solvers.forests.forest import Forest
from dmlstats._solvers.forests.parameters import ForestParameters
from dmlstats._solvers.trees.binning import Binning
from dmlstats.devices import Device
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.forests.flatten import (
    BinBounds,
    FlatNodes,
    flatten_tree,
    prune_weak_subtrees,
    write_category_sets,
)
from dmlstats.devices.kernel_api.forests import (
    BITMAP_WORDS,
    CATEGORICAL,
    NODE,
    Record,
    TreeArrays,
    count_max_nodes,
)
from dmlstats.devices.tree_ensemble import CATEGORY_WORD_BITS, IS_CATEGORICAL, LEAF

# A node's bytes in a `Forest`, apart from its values.
_STORED_NODE_BYTES = 49


@dataclass(frozen=True)
class TreeBuilder:
    """What all the trees of one fit share. `device` is the one on which this rank grows them."""

    parameters: ForestParameters
    settings: Record
    feature_kinds: np.ndarray
    bounds: BinBounds
    device: Device

    @classmethod
    def create(
        cls, parameters: ForestParameters, settings: Record, binning: Binning, device: Device
    ) -> "TreeBuilder":
        values = np.full(binning.padded_edges.shape, np.nan)
        for column, distinct in enumerate(binning.distinct_values):
            if distinct is not None:
                values[column, : len(distinct)] = distinct
        category_counts = np.zeros(binning.features[-1] + 1, np.int64)
        category_counts[binning.encoder.features] = [*map(len, binning.encoder.categories)]
        features = binning.features.astype(np.int64)
        bounds = BinBounds(
            features, np.array(binning.padded_edges), values, category_counts[features]
        )
        return cls(parameters, settings, parameters.get_feature_kinds(binning), bounds, device)

    @property
    def has_categories(self) -> bool:
        return CATEGORICAL in self.feature_kinds

    @property
    def row_bytes(self) -> int:
        """The size of a row's bins, targets and weight."""
        return int(self.settings["feature_count"] + 8 * self.settings["target_count"] + 8)

    @property
    def stored_node_bytes(self) -> int:
        return _STORED_NODE_BYTES + 8 * int(self.settings["channel_count"])

    def estimate_working_bytes(self, row_count: int) -> int:
        """Return a bound on the memory that one thread needs to grow a tree from so many rows."""
        node_bytes = (
            NODE.itemsize + self.stored_node_bytes + 8 * int(self.settings["channel_count"])
        )
        node_bytes += 8 * BITMAP_WORDS * self.has_categories
        buffer_bytes = 48 + 24 * int(self.settings["target_count"])
        if self.device.type != "cpu":  # The histograms of a level, and a second copy of the nodes.
            buffer_bytes += 4 * int(self.settings["feature_count"])
            node_bytes *= 2
        return row_count * buffer_bytes + count_max_nodes(self.settings, row_count) * node_bytes

    def allocate_tree(self, node_count: int) -> TreeArrays:
        return TreeArrays.allocate(node_count, self.settings, self.feature_kinds)

    def scale_settings(self, root_weight: float) -> Record:
        """Return the settings of a tree whose rows have this weight."""
        settings, parameters = self.settings.copy(), self.parameters
        settings["min_leaf_weight"] = parameters.min_weight_fraction_leaf * root_weight
        settings["min_gain"] = parameters.min_impurity_decrease * root_weight
        return settings

    def grow(self, settings: Record, root: Record, *rows: Array) -> TreeArrays:
        """Return the subtree of `root`. `rows` are the bins, the targets and the weights."""
        arrays = map(self.device.to_device, rows)
        return self.device.grow_subtree(settings, self.feature_kinds, root, *arrays)

    def finish(self, tree: TreeArrays, weight_unit: float) -> Forest:
        """Return the pruned tree in the stored form."""
        if self.parameters.ccp_alpha:
            prune_weak_subtrees(tree.nodes, self.parameters.ccp_alpha * tree.nodes["weight"][0])
        flat, sources = FlatNodes.allocate(*tree.values.shape), np.empty(len(tree.nodes), np.int32)
        count = flatten_tree(tree.nodes, tree.values, self.bounds, weight_unit, sources, flat)
        if count < len(tree.nodes):
            flat = FlatNodes(*(array[:count].copy() for array in flat))
        if not self.has_categories:
            return Forest.from_nodes(flat)
        indices = np.flatnonzero(flat.flags & IS_CATEGORICAL)
        flat.thresholds[indices] = np.arange(len(indices))
        columns = tree.nodes["feature"][sources[indices]]
        lengths = -(-self.bounds.category_counts[columns] // CATEGORY_WORD_BITS)
        starts = np.cumulative_sum(lengths, include_initial=True)
        words = np.zeros(starts[-1], np.uint32)
        write_category_sets(columns, tree.left_bins[sources[indices]], self.bounds, words)
        return Forest.from_nodes(flat, starts, words)


def create_root(seed: int) -> Record:
    root = np.zeros(1, NODE)[0]
    root["key"], root["feature"] = seed, LEAF
    root["lower_bound"], root["upper_bound"] = -np.inf, np.inf
    return root
