"""The kernel interface for growing the trees of a random forest, and its records.

Every sum over rows is exact, so a tree depends neither on the order of its rows nor on where they
are stored. Weights are integers that sum to at most `MAX_TOTAL_WEIGHT`. Each node maps its own
range of targets to [0, 1] and rounds the weighted results to a grid, so an outlier costs precision
only in the nodes that contain it.

A histogram has one cell for each bin: the weight, the sum of each channel, and with
`min_samples_leaf` above 1 the row count. A channel is a target, or a class if `is_one_hot`.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.trees import MISSING_BIN
from dmlstats.devices.tree_ensemble import LEAF

BIN_COUNT = MISSING_BIN + 1
BITMAP_WORDS = BIN_COUNT // 64
MAX_TOTAL_WEIGHT = 2**50
# The Gini impurity is the squared error of the classes' indicators.
SQUARED_ERROR, ENTROPY, POISSON, ABSOLUTE_ERROR = range(4)

SETTINGS = np.dtype(
    [
        ("criterion", "i8"),
        ("is_one_hot", "i8"),  # The targets are the indices of channels.
        ("feature_count", "i8"),
        ("target_count", "i8"),
        ("channel_count", "i8"),
        ("cell_width", "i8"),
        ("count_offset", "i8"),  # The row count's index in a cell, or 0 if it has none.
        ("max_features", "i8"),
        ("max_depth", "i8"),
        ("max_leaf_nodes", "i8"),  # 0 for no limit.
        ("min_samples_split", "i8"),
        ("min_samples_leaf", "i8"),
        ("min_leaf_weight", "f8"),
        ("min_gain", "f8"),
        ("impurity_scale", "f8"),  # Converts a sum over the channels to scikit-learn's impurity.
    ]
)

# A split sends the bins up to `last_left_bin` left. The node's next bin is `first_right_bin`.
NODE = np.dtype(
    [
        ("key", "u8"),  # A hash of the tree's seed and the node's path, which seeds its draws.
        ("row_count", "i8"),
        ("weight", "f8"),
        ("impurity", "f8"),
        ("gain", "f8"),  # The weight times the decrease in impurity.
        ("lower_bound", "f8"),  # Monotonic constraints bound the node's value.
        ("upper_bound", "f8"),
        ("child_bound", "f8"),  # The bound between the children's values.
        ("first_row", "i4"),
        ("depth", "i4"),
        ("feature", "i4"),
        ("left_child", "i4"),
        ("last_left_bin", "u1"),
        ("first_right_bin", "u1"),
        ("missing_goes_left", "?"),
        ("is_categorical", "?"),
    ],
    align=True,
)

# The entry of `feature_kinds` for a categorical feature. The others are monotonic directions.
CATEGORICAL = 2

# An element of a structured NumPy array.
type Record = Any


class TreeArrays(NamedTuple):
    """A tree over bins. `left_bins[node]` is a bitmap, and has one row if no feature needs it."""

    nodes: np.ndarray
    values: np.ndarray
    left_bins: np.ndarray

    @classmethod
    def allocate(cls, node_count: int, settings: Record, feature_kinds: np.ndarray) -> "TreeArrays":
        return cls(
            np.zeros(node_count, NODE),
            np.zeros((node_count, settings["channel_count"])),
            np.zeros((node_count if CATEGORICAL in feature_kinds else 1, BITMAP_WORDS), np.uint64),
        )

    @classmethod
    def concatenate(cls, trees: Sequence["TreeArrays"]) -> "TreeArrays":
        return cls(*map(np.concatenate, zip(*trees, strict=True)))


class RowGroups(NamedTuple):
    """Rows sorted by group. Group g has the positions from `starts[g]` to `starts[g + 1]`.

    The row at position i has the bins `bins[indices[i]]`. Only `starts` is on the host.
    """

    bins: Array
    indices: Array
    weights: Array
    targets: Array
    starts: np.ndarray


class ForestKernels(ABC):
    """A base of `Device`. Every device gives the same bits.

    `bins` is row-major uint8, `targets` is row-major float64, and `weights` are whole numbers in
    float64. These are on the device. Rows of weight 0 are left out. Records are on the host.
    """

    @abstractmethod
    def can_grow_forest(self, settings: Record) -> bool:
        """Return whether the other kernels support these settings."""

    @abstractmethod
    def grow_subtree(
        self,
        settings: Record,
        feature_kinds: np.ndarray,
        root: Record,
        bins: Array,
        targets: Array,
        weights: Array,
    ) -> TreeArrays:
        """Return the tree of these rows, on the host. `root` has its key, depth and bounds.

        Children follow their parent, and some nodes may be unreachable.
        """

    @abstractmethod
    def group_rows_by_leaf(
        self, tree: TreeArrays, groups: np.ndarray, bins: Array, targets: Array, weights: Array
    ) -> RowGroups:
        """Sort the rows by the int32 `groups[leaf]`, and leave out group -1."""

    @abstractmethod
    def measure_row_groups(
        self, settings: Record, rows: RowGroups
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the extremes of each group that has rows.

        A group's extremes are each target's minimum, and then each one's maximum.
        """

    @abstractmethod
    def add_node_sums(
        self,
        settings: Record,
        rows: RowGroups,
        nodes: np.ndarray,
        extremes: np.ndarray,
        positions: range,
        sums: Array,
    ) -> None:
        """Add the rows of group g to `sums[g]`. `nodes[g]` and `extremes[g]` cover all ranks.

        A row of `sums` has the node's cell, each channel's term of the impurity, and the histograms
        of the features at `positions` in the node's random order. Only splittable nodes have those.
        """


def count_max_nodes(settings: Record, row_count: int, depth: int = 0) -> int:
    """Return a bound on the nodes of a subtree whose root is at `depth`."""
    leaf_count = min(
        max(row_count // int(settings["min_samples_leaf"]), 1),
        2 ** min(int(settings["max_depth"]) - depth, 62),
        int(settings["max_leaf_nodes"]) or row_count,
    )
    return 2 * leaf_count - 1


def keep_best_splits(nodes: np.ndarray, max_leaf_nodes: int) -> list[int]:
    """Undo the splits that best-first growth would not make, and return the remaining leaves."""
    leaves: list[int] = []
    heap: list[tuple[float, int, int]] = []
    children: Sequence[int] = [0]
    while True:
        for index in children:
            if nodes["feature"][index] == LEAF:
                leaves.append(index)
            else:
                heapq.heappush(heap, (-nodes["gain"][index], -int(nodes["key"][index]), index))
        if not heap or len(heap) + len(leaves) == max_leaf_nodes:
            break
        left = int(nodes["left_child"][heapq.heappop(heap)[-1]])
        children = left, left + 1
    nodes["feature"][[index for *_, index in heap]] = LEAF
    return leaves
