"""The kernel interface for growing trees from histograms.

Every sum is of integers, and stays below 2⁵¹. It is then exact in int64 and in float64, in any
order, so the trees do not depend on how rows are divided among threads, shards and ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dmlstats.devices.columns import Array, Columns

# The bin of NaN. The bins of other values are below it.
MISSING_BIN = 255
# The sums of the magnitudes of all rows' gradients, and of their Hessians, have at most these bits.
GRADIENT_BITS, HESSIAN_BITS = 51, 46
# A child needs this sum of Hessians, which bounds its value.
MIN_HESSIAN = 1e-3
# A category needs about this many rows in a node to go left. It also shrinks the category's mean.
MIN_CATEGORY_SUPPORT = 10.0
# The values of one digit of `sum_residual_digits`.
DIGIT_COUNT = 256

# A node of a growing tree. The table of nodes is on the host, and node 0 is the root.
NODE = np.dtype(
    [
        ("sums", np.float64, 3),  # Of the quantized gradients and Hessians, and the row count.
        ("value", np.float64),
        ("lower", np.float64),  # The bounds on its children's values.
        ("upper", np.float64),
        # `find_splits` sets the following five.
        ("gain", np.float64),
        ("left_sums", np.float64, 3),
        ("left_bins", np.uint8, 32),  # Bin b goes left if bit b % 8 of byte b // 8 is set.
        ("column", np.int32),
        ("bin", np.int32),  # The last bin that goes left, unless the column is categorical.
        ("left", np.int32),  # The left child, or 0. The right child is the next node.
        ("parent", np.int32),
        ("depth", np.int32),
        ("slot", np.int32),  # The index of its histogram, or -1.
        ("path_key", np.uint64),  # A hash of the turns from the root, which keys its draws.
        ("is_splittable", np.bool_),  # Whether its depth and row count allow a split.
    ],
    align=True,
)

# Contiguous arrays on a device, for some rows. The caller provides these:
#   targets: float64 (rows,), the class's index for a classifier.
#   weights: float64 (rows,), positive. It is empty if all are 1.
#   is_validation: bool (rows,). Such a row gets scores, but is in no histogram.
#   row_keys: uint32 (rows,), a hash of the row's number. It is empty without subsampling.
#   scores: float64 (outputs, rows).
#   gradients: float32 (outputs, rows, 2), for `compute_gradients`.
# `create_row_index` adds the device's own. A kernel may add or replace entries. The caller may move
# all of them to the host or to disk between calls.
type Shard = dict[str, Array]


class Loss(IntEnum):
    """A loss of the score s and the target y, with the gradient g and the Hessian h in s."""

    SQUARED_ERROR = 0  # (s − y)²/2; g = s − y; h = 1.
    ABSOLUTE_ERROR = 1  # |s − y|; g = 1 if s > y else −1; h = 1.
    QUANTILE = 2  # g (s − y); g = 1 − quantile if s > y else −quantile; h = 1.
    POISSON = 3  # exp(s) − y s; g = exp(s) − y; h = exp(s).
    GAMMA = 4  # s + y exp(−s); g = 1 − h; h = y exp(−s).
    BINOMIAL = 5  # log(1 + exp(s)) − y s; g = p − y; h = p (1 − p), with p = sigmoid(s).
    MULTINOMIAL = 6  # −log p[y]; g[k] = p[k] − (k = y); h[k] = p[k] (1 − p[k]), p = softmax(s).


class Objective(NamedTuple):
    """A training row is sampled if `hash_keys(row_key ^ sample_seed) < sample_threshold`."""

    loss: Loss
    quantile: float
    sample_seed: int = 0
    sample_threshold: int = 2**32


class HistogramLayout(NamedTuple):
    """The columns of a binned table, as host arrays that do not change during a fit.

    A histogram is a float64 array of shape (3, `starts[-1]`): the sums of gradients, of Hessians
    and of ones. Column j has the cells from `starts[j]` up to `starts[j + 1]`: one for each bin,
    and a last one for `MISSING_BIN`. They are cumulative, so the last has the node's total.
    """

    starts: np.ndarray  # int64 (columns + 1,)
    is_categorical: np.ndarray  # bool (columns,)
    monotonic_signs: np.ndarray  # int8 (columns,): the sign of right value − left value, or 0.


class SplitRules(NamedTuple):
    """The units are powers of two, which convert quantized sums back to real ones."""

    gradient_unit: float
    hessian_unit: float
    l2_regularization: float
    min_leaf_rows: float


def hash_keys(keys: Array) -> Array:
    """Return a bijective hash of uint32 values: the finalizer of MurmurHash3."""
    keys = (keys ^ (keys >> 16)) * np.uint32(0x85EBCA6B)
    keys = (keys ^ (keys >> 13)) * np.uint32(0xC2B2AE35)
    return keys ^ (keys >> 16)


class TreeGrowthKernels(ABC):
    """A base of `Device`. One call serves many nodes.

    `nodes` is an array of `NODE`. It and all lists of node indices, which are int32, are on the
    host. A kernel may use `thread_count` threads.
    """

    # The bytes of the histograms to build in one call.
    histogram_batch_bytes = 2**25
    # With `max_leaf_nodes`, the gain that an unknown child is assumed to have, as a fraction of its
    # parent's. A lower one takes fewer calls, but splits more nodes that the tree does not keep.
    child_gain_ratio = 0.6

    @abstractmethod
    def assign_bins(self, columns: Columns, edges: np.ndarray) -> Array:
        """Return a uint8 table in F order: how many edges are below each value, or `MISSING_BIN`.

        `edges` is a float64 host array of shape (columns, 255). Each row ascends, and is padded
        with at least one +inf. Values are compared as float64.
        """

    @abstractmethod
    def create_row_index(self, tables: Sequence[Array], thread_count: int) -> Shard:
        """Return the device's own arrays for the concatenated results of `assign_bins`.

        They hold the bins, and the rows of each node.
        """

    @abstractmethod
    def compute_gradients(
        self, shard: Shard, objective: Objective, scales: np.ndarray, thread_count: int
    ) -> Array:
        """Set `shard["gradients"]`, and return float64 sums of shape (2 outputs + 3, 2).

        Channel 2k is the gradient of output k, and 2k + 1 its Hessian, over the sampled rows. The
        last three are the loss of the training rows, that of the validation rows, and 1 for each
        sampled row, which is not weighted. With x = value × weight × `scales[channel]`, the sums
        are those of q and of ceil(|x|). For a loss q = rint(x), and otherwise rint(float32(x)).

        `gradients[k, row]` receives both q, or (0, −1) if the row is not sampled. If any second
        sum is too large, the caller repeats the call with other scales.
        """

    @abstractmethod
    def reset_rows(self, shard: Shard) -> None:
        """Start a tree: put all rows in node 0."""

    @abstractmethod
    def partition_rows(
        self, shard: Shard, nodes: np.ndarray, parents: np.ndarray, thread_count: int
    ) -> None:
        """Move the rows of each of `parents` to its children, by `column` and `left_bins`."""

    @abstractmethod
    def build_histograms(
        self,
        shard: Shard,
        output: int,
        layout: HistogramLayout,
        node_indices: np.ndarray,
        slots: np.ndarray,
        histograms: Array,
        adds: bool,
        thread_count: int,
    ) -> None:
        """Set `histograms[slots[i]]` from the sampled rows of node `node_indices[i]`, or add to it.

        `histograms` has the shape (slots, 3, cells). See `HistogramLayout`.
        """

    @abstractmethod
    def find_splits(
        self,
        histograms: Array,
        layout: HistogramLayout,
        rules: SplitRules,
        nodes: np.ndarray,
        pairs: np.ndarray,
        is_allowed: np.ndarray,
        thread_count: int,
    ) -> None:
        """Complete histograms by subtraction, and set the best split of each splittable node.

        `pairs[i]` is a node whose histogram was built, and then -1 or its sibling. The sibling's
        slot holds their parent's histogram, from which this subtracts the first node's. The bool
        `is_allowed[i, side, column]` restricts the columns, unless it is empty.

        With G and H as real sums, a child's value is −G / (H + l2 + 1e-15), clipped to the node's
        bounds. The gain is G × value of the node, minus that of the left child, minus that of the
        right. Operations are neither reordered nor fused, since every rank must get the same bits.
        Each child needs `min_leaf_rows` and `MIN_HESSIAN`. The first of equal gains wins, and
        `gain` is 0 if none is positive. In each column, the candidates are, in this order:

        - Numerical: the bins up to b go left, for each b. Then, if the node has missing values,
          the same with those on the left, for each b but the last.
        - Categorical: of the bins, including the missing one, whose H × rows / (the node's H) is at
          least `MIN_CATEGORY_SUPPORT`, the u in a stable order of G / (H + that constant). The
          first i go left, for i up to m = (u + 1) // 2. Then the last i do, for i up to m − 1.
        """

    @abstractmethod
    def add_leaf_values(
        self,
        shard: Shard,
        node_indices: np.ndarray,
        values: np.ndarray,
        out: Array,
        thread_count: int,
    ) -> None:
        """Add the host's float64 `values[i]` to `out[row]`, for the rows of `node_indices[i]`.

        The nodes are all those that have not been partitioned.
        """

    @abstractmethod
    def sum_residual_digits(
        self,
        shard: Shard,
        node_indices: np.ndarray,
        leaves: np.ndarray,
        prefixes: np.ndarray,
        shift: int,
        thread_count: int,
    ) -> Array:
        """Return one step of a radix selection among the residuals of each leaf's sampled rows.

        The rows of `node_indices[i]`, as for `add_leaf_values`, belong to leaf `leaves[i]`. A row's
        key is the bits of target − score + 0.0, all flipped if negative, and otherwise with the
        sign set. `prefixes` is a uint64 host array of shape (leaves, 2). In the float64 result,
        `[leaf, j, d]` sums the quantized Hessians of rows with `key >> shift == prefix * 256 + d`.
        """
