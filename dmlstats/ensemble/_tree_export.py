"""The conversion of a forest's tree to scikit-learn's `Tree`, for its plots and exports."""

from typing import Any

import numpy as np

from dmlstats._solvers.forests.forest import Forest
from dmlstats._solvers.forests.probabilities import complete_probabilities, list_class_ranges
from dmlstats.devices.tree_ensemble import IS_CATEGORICAL, LEAF, MISSING_GOES_LEFT

# scikit-learn's markers for a leaf's children, and for its feature and threshold.
_NO_CHILD, _UNDEFINED = -1, -2


def export_tree(forest: Forest, category_counts: np.ndarray, class_counts: list[int] | None) -> Any:
    """Return a forest's only tree. `category_counts` has -1 for each numerical feature."""
    from sklearn.tree._tree import NODE_DTYPE, Tree  # No public function builds a tree.

    trees = forest.trees
    nodes, is_leaf = np.zeros(trees.node_count, NODE_DTYPE), trees.features == LEAF
    is_categorical = trees.flags & IS_CATEGORICAL != 0
    nodes["left_child"] = np.where(is_leaf, _NO_CHILD, trees.left_children)
    nodes["right_child"] = np.where(is_leaf, _NO_CHILD, trees.left_children + 1)
    nodes["feature"] = np.where(is_leaf, _UNDEFINED, trees.features)
    nodes["threshold"] = np.where(is_leaf | is_categorical, _UNDEFINED, trees.thresholds)
    nodes["split_kind"] = np.where(is_leaf, -1, is_categorical)
    nodes["missing_go_to_left"] = trees.flags & MISSING_GOES_LEFT
    nodes["impurity"], nodes["n_node_samples"] = forest.impurities, forest.row_counts
    nodes["weighted_n_node_samples"] = trees.weights
    bitsets = nodes["left_cat_bitset"]
    if category_counts.max() > 8 * bitsets[0].nbytes:
        raise ValueError(
            f"estimators_ is not available for a feature of {category_counts.max():,} categories: "
            f"scikit-learn's trees hold at most {8 * bitsets[0].nbytes}."
        )
    for node in np.flatnonzero(is_categorical):
        first, stop = trees.category_starts[int(trees.thresholds[node]) :][:2]
        bitsets[node, : stop - first] = trees.category_words[first:stop]
    counts = class_counts or [1] * trees.output_count
    columns = complete_probabilities(trees.values, counts)
    values = np.zeros((len(nodes), len(counts), max(counts)))
    for target, indices in enumerate(list_class_ranges(counts)):
        values[:, target, : counts[target]] = columns[:, indices]
    depth, level = 0, np.flatnonzero(~is_leaf[:1])
    while len(level):
        children = np.append(nodes["left_child"][level], nodes["right_child"][level])
        depth, level = depth + 1, children[~is_leaf[children]]
    tree = Tree(len(category_counts), np.array(counts, np.intp), len(counts), category_counts)
    tree.__setstate__(
        {"max_depth": depth, "node_count": len(nodes), "nodes": nodes, "values": values}
    )
    return tree
