"""Grows one tree at a time over the rows of all ranks, from summed histograms."""

__lazy_modules__ = ["dmlstats._solvers.trees.frontier"]

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.rank_program import RankContext
from dmlstats._engine.core.resources import get_spare_memory
from dmlstats._solvers.trees.binning import Binning
from dmlstats._solvers.trees.frontier import Frontier, find_allowed_columns
from dmlstats._solvers.trees.histogram_pool import create_histogram_pool
from dmlstats._solvers.trees.training_table import TrainingTable
from dmlstats.devices.kernel_api.trees import MISSING_BIN, HistogramLayout, SplitRules
from dmlstats.devices.tree_ensemble import LEAF, TreeEnsemble

# The histograms that a rank holds, in batches. Half are for nodes that wait for their split.
_POOL_BATCHES = 6
# A batch takes at most this fraction of the spare memory, which is measured only for a large one.
_SPARE_MEMORY_FRACTION, _MAX_UNCHECKED_BYTES = 1 / 24, 2**23
_NO_RESTRICTION = np.empty((0, 2, 0), bool)


@dataclass(frozen=True)
class FeatureRules:
    """The features that a node may split on.

    All features on a path from the root are in one of the `groups`, a bool array with a row for
    each, if there are any. Otherwise a path has at most `max_path_features` distinct ones. Each
    node draws a `fraction` of the features that remain.
    """

    monotonic_signs: np.ndarray
    groups: np.ndarray
    max_path_features: int
    fraction: float

    @property
    def is_restrictive(self) -> bool:
        is_limited = self.max_path_features < len(self.monotonic_signs)
        return len(self.groups) > 0 or is_limited or self.fraction < 1


@dataclass(frozen=True)
class TreeSettings:
    max_leaves: int | None
    max_depth: int | None
    min_leaf_rows: int
    l2_regularization: float
    features: FeatureRules


class GrownTree(NamedTuple):
    """`nodes` are numbered by level. The rows of `terminals[i]` are in the leaf `leaves[i]`.

    The terminals are nodes of the shards, which may have been split further than the tree.
    """

    nodes: np.ndarray
    terminals: np.ndarray
    leaves: np.ndarray


class TreeGrower:
    """Splits a batch of nodes in each round, with one sum of the smaller children's histograms.

    With `max_leaves`, a round splits all nodes that best-first growth is expected to reach. The
    tree keeps those that it does reach, so it does not depend on the batches.
    """

    def __init__(
        self, context: RankContext, table: TrainingTable, binning: Binning, settings: TreeSettings
    ) -> None:
        self._context, self._table, self._settings = context, table, settings
        self._features = binning.features
        starts = np.cumulative_sum(binning.bin_counts + 1, include_initial=True)
        signs = settings.features.monotonic_signs[binning.features]
        self._layout = HistogramLayout(starts, binning.is_categorical, signs)
        max_depth = min(settings.max_depth or table.row_count, table.row_count)
        max_leaves = min(table.row_count // settings.min_leaf_rows, 2 ** min(max_depth, 62))
        leaf_limit = 0  # Unless it can be reached, since best-first growth takes more rounds.
        if settings.max_leaves and settings.max_leaves < max_leaves:
            leaf_limit = max_leaves = settings.max_leaves
        batch_size, child_gain_ratio = self._plan_batches(24 * starts[-1], max_leaves)
        slot_count = min(_POOL_BATCHES * batch_size, 2 * (max_leaves + batch_size))
        self._histograms = create_histogram_pool(
            context, table, self._layout, slot_count, 2 * batch_size
        )
        limits = batch_size, max_depth, leaf_limit
        self._frontier = Frontier(limits, slot_count, child_gain_ratio, table.has_missing, signs)

    def _plan_batches(self, histogram_bytes: int, max_leaves: int) -> tuple[int, float]:
        """Return a batch size and a `child_gain_ratio`, which must be equal on all ranks."""
        device, useful_count = self._table.device, max(max_leaves // 2, 1)
        nbytes = min(device.histogram_batch_bytes, useful_count * histogram_bytes)
        if nbytes > _MAX_UNCHECKED_BYTES:
            nbytes = min(nbytes, int(_SPARE_MEMORY_FRACTION * get_spare_memory(device)))
        plan = max(int(nbytes // histogram_bytes), 1), device.child_gain_ratio
        return min(self._context.allgather(plan))

    def grow(self, output: int, sums: np.ndarray, units: np.ndarray, key: int) -> GrownTree:
        """Fit a tree to the gradients of `output`, whose `sums` are in `units`. `key` seeds it."""
        settings, table, thread_count = self._settings, self._table, self._context.thread_count
        gradient_unit, hessian_unit = units.tolist()
        rules = SplitRules(
            gradient_unit, hessian_unit, settings.l2_regularization, float(settings.min_leaf_rows)
        )
        frontier, parents = self._frontier, None
        pairs, built, slots = frontier.reset()
        root = frontier.nodes[0]
        root["sums"], root["lower"], root["upper"] = sums, -np.inf, np.inf
        root["path_key"], root["is_splittable"] = key, sums[2] >= 2 * settings.min_leaf_rows
        while parents is None or len(parents):
            for position, shard in enumerate(table.shards):
                if parents is None:
                    table.device.reset_rows(shard)
                else:
                    table.device.partition_rows(shard, frontier.nodes, parents, thread_count)
                if len(built):
                    self._histograms.build(shard, output, built, slots, position > 0)
            if len(built):
                self._search_splits(frontier.nodes, pairs, slots, rules)
            parents, pairs, built, slots = frontier.advance(pairs, rules)
        tree, terminals, leaves = frontier.prune()
        # The root's value is 0, so its gain has included that of a tree without a split.
        tree["gain"][0] -= (sums[0] * units[0]) * (
            sums[0] * units[0] / (sums[1] * units[1] + settings.l2_regularization + 1e-15)
        )
        return GrownTree(tree, terminals, leaves)

    def _search_splits(
        self, nodes: np.ndarray, pairs: np.ndarray, slots: np.ndarray, rules: SplitRules
    ) -> None:
        features, is_allowed = self._settings.features, _NO_RESTRICTION
        if features.is_restrictive:
            is_allowed = find_allowed_columns(
                nodes, pairs, self._features, features.groups, features.max_path_features,
                features.fraction,
            )  # fmt: skip
        self._histograms.find_splits(rules, nodes, pairs, slots, is_allowed)

    def restore(self, nodes: np.ndarray) -> GrownTree:
        """Partition the rows by the `nodes` of a tree that was grown earlier."""
        table, is_leaf = self._table, nodes["left"] == 0
        parents, leaves = (np.flatnonzero(mask).astype(np.int32) for mask in (~is_leaf, is_leaf))
        level_starts = nodes["depth"][parents].searchsorted(np.arange(nodes["depth"][-1] + 1))
        for shard in table.shards:
            table.device.reset_rows(shard)
            for start, stop in pairwise(level_starts):
                table.device.partition_rows(
                    shard, nodes, parents[start:stop], self._context.thread_count
                )
        return GrownTree(nodes, leaves, leaves)


def convert_tree(nodes: np.ndarray, output: int, binning: Binning) -> TreeEnsemble:
    """Return a grown tree in the stored form, which tests features instead of their bins."""
    is_split = nodes["left"] > 0
    columns, bins = nodes["column"] * is_split, nodes["bin"] * is_split
    left_bins = nodes["left_bins"]
    left_categories: dict[int, np.ndarray] = {}
    for column in np.unique(columns[is_split & binning.is_categorical[columns]]).tolist():
        indices = np.flatnonzero(is_split & (columns == column))
        goes_left = np.unpackbits(left_bins[indices], axis=1, bitorder="little").view(bool)
        masks = goes_left[:, binning.category_bins[column]]
        left_categories |= zip(indices.tolist(), masks, strict=True)
    return TreeEnsemble.from_nodes(
        features=np.where(is_split, binning.features[columns], LEAF),
        thresholds=np.where(is_split, binning.padded_edges[columns, bins], 0),
        left_children=nodes["left"],
        missing_goes_left=is_split & left_bins[:, MISSING_BIN >> 3] >> (MISSING_BIN & 7),
        weights=nodes["sums"][:, 2],
        gains=np.where(is_split, nodes["gain"].clip(0), 0),
        values=np.where(is_split, 0, nodes["value"]),
        left_categories=left_categories,
        output=output,
    )
