"""The flat node array: the stored form of every tree model, and the input of its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

# The entry of `features` for a leaf.
LEAF = -1
# The bits of `flags`.
MISSING_GOES_LEFT, IS_CATEGORICAL = 1, 2
CATEGORY_WORD_BITS = 32
_NODE_FIELDS = "features", "thresholds", "left_children", "flags", "weights", "gains", "values"


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """Binary trees whose nodes are concatenated, with one C-contiguous host array per field.

    The model's output is `(baseline + the sum of each tree's leaf values) / divisor`. The root is
    a tree's first node, children follow their parent, and every node is reachable from the root.

    Attributes
    ----------
    tree_starts : int64 array of shape (tree_count + 1,)
        Tree t has the nodes from `tree_starts[t]` up to `tree_starts[t + 1]`.
    tree_outputs : int32 array of shape (tree_count,)
        Tree t adds `values[leaf, j]` to the output `tree_outputs[t] + j`.
    features : int32 array
        The column that each node tests, or `LEAF`.
    thresholds : float64 array
        A row goes left if its value, as float64, is at most this. For a node that
        `IS_CATEGORICAL`, it is the index s of the node's category set.
    left_children : int32 array
        The index of the left child within its tree. The right child is the next node.
    flags : uint8 array
        `MISSING_GOES_LEFT` is the direction of NaN. It also applies to any value that is not the
        index of a bit of the node's category set.
    weights : float64 array
        The weight of the training rows that reached each node.
    gains : float64 array
        The decrease in the loss from each node's split, and 0 for a leaf.
    values : float64 array of shape (node_count, value_count)
        Only those of the leaves are used.
    category_starts, category_words : int64 array, uint32 array
        Set s is `category_words[category_starts[s]:category_starts[s + 1]]`. The category code c
        goes left if bit `c % 32` of its word `c // 32` is set.
    baseline : float64 array of shape (output_count,)
    divisor : float
    """

    tree_starts: np.ndarray
    tree_outputs: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    left_children: np.ndarray
    flags: np.ndarray
    weights: np.ndarray
    gains: np.ndarray
    values: np.ndarray
    category_starts: np.ndarray
    category_words: np.ndarray
    baseline: np.ndarray
    divisor: float = 1.0

    _stored_fields: ClassVar[Mapping[str, str]] = {
        name: name
        for name in (
            "tree_starts", "tree_outputs", *_NODE_FIELDS, "category_starts", "category_words",
            "baseline", "divisor",
        )
    }  # fmt: skip

    @classmethod
    def from_nodes(
        cls,
        *,
        features: Any,
        thresholds: Any,
        left_children: Any,
        missing_goes_left: Any,
        weights: Any,
        gains: Any,
        values: Any,
        left_categories: Mapping[int, np.ndarray] | None = None,
        output: int = 0,
    ) -> TreeEnsemble:
        """Return one tree, which adds its `values` to the outputs from `output` on.

        `left_categories[node][c]` says whether the code c goes left at a categorical node. Codes
        beyond that mask go in the direction of missing values.
        """
        node_count = len(features)
        thresholds = np.array(thresholds, np.float64)
        flags = np.asarray(missing_goes_left, bool) * np.uint8(MISSING_GOES_LEFT)
        values = np.ascontiguousarray(values, np.float64).reshape(node_count, -1)
        masks = dict(sorted((left_categories or {}).items()))
        nodes = np.fromiter(masks, np.intp)
        lengths = np.fromiter(map(len, masks.values()), np.int64)
        word_counts = -(-lengths // CATEGORY_WORD_BITS)
        bits = np.repeat(flags[nodes] != 0, word_counts * CATEGORY_WORD_BITS)
        shifts = (_compute_starts(word_counts) * CATEGORY_WORD_BITS - _compute_starts(lengths))[:-1]
        positions = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        bits[positions] = np.concatenate([np.empty(0, bool), *masks.values()])
        thresholds[nodes] = np.arange(len(nodes))
        flags[nodes] |= IS_CATEGORICAL
        return cls(
            tree_starts=np.array([0, node_count], np.int64),
            tree_outputs=np.array([output], np.int32),
            features=np.ascontiguousarray(features, np.int32),
            thresholds=thresholds,
            left_children=np.ascontiguousarray(left_children, np.int32),
            flags=flags,
            weights=np.ascontiguousarray(weights, np.float64),
            gains=np.ascontiguousarray(gains, np.float64),
            values=values,
            category_starts=_compute_starts(word_counts),
            category_words=np.packbits(bits, bitorder="little").view("<u4"),
            baseline=np.zeros(output + values.shape[1]),
        )

    @classmethod
    def concatenate(
        cls, parts: Sequence[TreeEnsemble], baseline: Any, divisor: float = 1.0
    ) -> TreeEnsemble:
        """Return the trees of at least one part, with a new `baseline` and `divisor`."""
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in (*_NODE_FIELDS, "tree_outputs", "category_words")
        }
        first_node = first_set = 0
        for part in parts:
            nodes = slice(first_node, first_node := first_node + part.node_count)
            if set_count := len(part.category_starts) - 1:
                arrays["thresholds"][nodes][part.flags & IS_CATEGORICAL != 0] += first_set
                first_set += set_count
        for name in "tree_starts", "category_starts":
            lengths = [np.diff(getattr(part, name)) for part in parts]
            arrays[name] = _compute_starts(np.concatenate(lengths))
        return cls(**arrays, baseline=np.array(baseline, np.float64, ndmin=1), divisor=divisor)

    @property
    def tree_count(self) -> int:
        return len(self.tree_outputs)

    @property
    def node_count(self) -> int:
        return len(self.features)

    @property
    def output_count(self) -> int:
        return len(self.baseline)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in (*_NODE_FIELDS, "category_words"))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the cache."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def get_cached[T](self, build: Callable[..., T], *arguments: Any) -> T:
        """Return `build(self, *arguments)`, computed once: a kernel's layout or a GPU's copy."""
        cache, key = vars(self).setdefault("_cache", {}), (build, *arguments)
        if key not in cache:
            cache[key] = build(self, *arguments)
        return cache[key]

    def slice_trees(self, start: int, stop: int) -> TreeEnsemble:
        """Return a view of the trees from `start` up to `stop`, with the same baseline."""
        starts = self.tree_starts[start : stop + 1]
        return replace(
            self,
            tree_starts=starts - starts[0],
            tree_outputs=self.tree_outputs[start:stop],
            **{name: getattr(self, name)[starts[0] : starts[-1]] for name in _NODE_FIELDS},
        )

    def sum_gains(self, feature_count: int) -> np.ndarray:
        """Return the total gain of the splits on each feature."""
        return np.bincount(self.features - LEAF, self.gains, feature_count + 1)[1:]


def _compute_starts(lengths: Any) -> np.ndarray:
    return np.cumulative_sum(np.asarray(lengths, np.int64), include_initial=True)
