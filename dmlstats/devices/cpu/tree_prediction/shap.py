"""Exact path-dependent TreeSHAP values, by Gaussian quadrature.

On the path to a leaf, let z be the fraction of the training weight that passes a feature's tests,
and o be 1 if the row passes them. The leaf adds to that feature's Shapley value

    value × (o − z) × ∫ ∏ (z' (1 − t) + o' t) dt  over [0, 1],

where the product is over the path's other features. The integrand is a polynomial, so Gauss-
Legendre quadrature is exact, and all its factors are positive. One depth-first traversal passes the
products down and their sums up, in a time of nodes × points per row. Vectors run along the rows.
"""

from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, ordered_kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.tree_prediction.layout import (
    FLAG_BITS,
    PackedTrees,
    goes_right,
    iterate_tiles,
    pack_trees,
)
from dmlstats.devices.tree_ensemble import IS_CATEGORICAL, LEAF, TreeEnsemble

_TILE_ROWS, _MAX_PATH_ELEMENTS = 128, 2**21


class Paths(NamedTuple):
    """`fractions` has each node's share of its parent's weight. The quadrature has `points` and
    `point_weights`. `expected_value` is the output when no feature is known."""

    fractions: np.ndarray
    points: np.ndarray
    point_weights: np.ndarray
    expected_value: np.ndarray


def describe_paths(trees: TreeEnsemble) -> Paths:
    fractions, expected = np.ones(trees.node_count), trees.baseline.copy()
    arrays = (
        trees.tree_starts, trees.tree_outputs, trees.features, trees.left_children, trees.weights,
        trees.values,
    )  # fmt: skip
    max_feature_count = _measure_paths(*map(as_read_only, arrays), fractions, expected)
    points, weights = np.polynomial.legendre.leggauss(max((max_feature_count + 1) // 2, 1))
    return Paths(fractions, (points + 1) / 2, weights / 2, expected / trees.divisor)


@kernel
def _measure_paths(
    tree_starts: np.ndarray,
    tree_outputs: np.ndarray,
    features: np.ndarray,
    left_children: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    fractions: np.ndarray,
    expected: np.ndarray,
) -> int:
    """Set `fractions`, add to `expected`, and return the most distinct features on any path."""
    max_count = 0
    for tree in range(len(tree_outputs)):
        root, node_count = tree_starts[tree], tree_starts[tree + 1] - tree_starts[tree]
        parents, counts = np.zeros(node_count, np.int64), np.zeros(node_count, np.int64)
        shares = np.ones(node_count)
        for index in range(node_count):
            if features[root + index] == LEAF:
                for k in range(values.shape[1]):
                    expected[tree_outputs[tree] + k] += shares[index] * values[root + index, k]
                continue
            ancestor, is_new, left = index, True, left_children[root + index]
            while ancestor and is_new:
                ancestor = parents[ancestor]
                is_new = features[root + ancestor] != features[root + index]
            total = weights[root + left] + weights[root + left + 1]
            for child in range(left, left + 2):
                fractions[root + child] = weights[root + child] / total if total else 0.5
                shares[child] = shares[index] * fractions[root + child]
                parents[child], counts[child] = index, counts[index] + is_new
            max_count = max(max_count, counts[left])
    return max_count


def compute_shap_values(columns: Columns, trees: TreeEnsemble, out: np.ndarray) -> None:
    packed, paths = trees.get_cached(pack_trees), trees.get_cached(describe_paths)
    level_count, point_count = packed.depths.max(initial=0) + 1, len(paths.points)
    row_size = level_count * point_count * (1 + trees.values.shape[1]) + out.shape[1]
    arrays = [*map(as_read_only, (trees.values, trees.tree_outputs))]
    for rows, tile, _ in iterate_tiles(columns, min(_TILE_ROWS, _MAX_PATH_ELEMENTS // row_size)):
        sums = np.zeros((columns.n_columns, trees.output_count, rows.stop - rows.start))
        _explain_tile(packed, paths, tile, *arrays, level_count, sums)
        np.divide(sums.reshape(out.shape[1], -1).T, trees.divisor, out[rows], casting="same_kind")


@ordered_kernel
def _explain_tile(
    packed: PackedTrees,
    paths: Paths,
    tile: np.ndarray,
    values: np.ndarray,
    tree_outputs: np.ndarray,
    level_count: int,
    out: np.ndarray,
) -> None:
    """Add to `out[feature, output, row]`.

    Each level describes the edge into the current path's node at that depth: its feature, the
    feature's z and o so far, and the level of the feature's previous edge, or 0.
    """
    row_count, point_count, value_count = out.shape[2], len(paths.points), values.shape[1]
    path, columns = np.zeros(level_count, np.int64), np.zeros(level_count, np.int64)
    previous_levels, shares = np.zeros(level_count, np.int64), np.ones(level_count)
    passes, products = (
        np.ones((level_count, row_count)),
        np.ones((level_count * point_count, row_count)),
    )
    sums = np.zeros((level_count * value_count * point_count, row_count))
    starts = get_row_pointer(packed.category_starts, 0)
    words = get_row_pointer(packed.category_words, 0)
    for tree in range(len(tree_outputs)):
        root, level, is_descending = packed.tree_starts[tree], 0, True
        path[0] = root
        while level or (is_descending and packed.depths[tree]):
            node = packed.nodes[path[level]]
            is_leaf = node.test >> FLAG_BITS == 0
            if is_descending and not is_leaf:
                parent, level, is_right = node, level + 1, False
                columns[level], previous = node.test >> FLAG_BITS, level - 1
                while previous and columns[previous] != columns[level]:
                    previous -= 1
                previous_levels[level] = previous
            else:
                parent = packed.nodes[path[level - 1]]
                is_right = path[level] > root + parent.left_child
                previous, feature = previous_levels[level], columns[level] - 1
                for k in range(value_count):
                    first = (level * value_count + k) * point_count
                    _leave_node(
                        paths, shares, passes, level, previous,
                        get_row_pointer(products, level * point_count)
                        if is_leaf
                        else get_row_pointer(sums, first),
                        values[path[level], k] if is_leaf else 1.0,
                        get_row_pointer(sums, first - value_count * point_count),
                        is_right,
                        get_row_pointer(out[feature], tree_outputs[tree] + k),
                    )  # fmt: skip
                if is_right:
                    level, is_descending = level - 1, False
                    continue
                is_right = True
            path[level], is_descending = root + parent.left_child + is_right, True
            fraction = paths.fractions[path[level]]
            shares[level] = shares[previous] * fraction
            current, earlier = get_row_pointer(passes, level), get_row_pointer(passes, previous)
            row_values = get_row_pointer(tile, columns[level])
            threshold, test = parent.threshold, parent.test
            if is_right:
                for r in range(row_count):
                    current[r] = earlier[r] - current[r]
            elif test & IS_CATEGORICAL:
                for r in range(row_count):
                    is_left = not goes_right(threshold, test, row_values[r], starts, words)
                    current[r] = earlier[r] * is_left
            else:
                for r in range(row_count):  # Without the branch for categories, this is vectorized.
                    flags = test & ~IS_CATEGORICAL
                    is_left = not goes_right(threshold, flags, row_values[r], starts, words)
                    current[r] = earlier[r] if is_left else 0.0
            _enter_node(paths, shares, passes, level, previous, products, fraction)


@subroutine
def _enter_node(
    paths: Paths,
    shares: np.ndarray,
    passes: np.ndarray,
    level: int,
    previous: int,
    products: np.ndarray,
    fraction: float,
) -> None:
    """Set the level's products: its parent's, with the feature's factor replaced."""
    current, earlier = get_row_pointer(passes, level), get_row_pointer(passes, previous)
    share, previous_share, point_count = shares[level], shares[previous], len(paths.points)
    for q in range(point_count):
        t, row = paths.points[q], level * point_count + q
        inverse = 1 / (previous_share * (1 - t) + t)
        if_passed, if_failed = (share * (1 - t) + t) * inverse, share * (1 - t) * inverse
        source, target = (
            get_row_pointer(products, row - point_count),
            get_row_pointer(products, row),
        )
        for r in range(passes.shape[1]):
            ratio = if_failed if earlier[r] else fraction
            target[r] = source[r] * (if_passed if current[r] else ratio)


@subroutine
def _leave_node(
    paths: Paths,
    shares: np.ndarray,
    passes: np.ndarray,
    level: int,
    previous: int,
    sums: Any,
    scale: float,
    parent_sums: Any,
    is_right: bool,
    out: Any,
) -> None:
    """Add the node's `scale * sums` to its parent's, and its edge's term to `out`.

    The term replaces that of the feature's previous edge, for the leaves below this node. `sums`,
    `parent_sums` and `out` are pointers.
    """
    current, earlier = get_row_pointer(passes, level), get_row_pointer(passes, previous)
    share, previous_share, row_count = shares[level], shares[previous], passes.shape[1]
    for q in range(len(paths.points)):
        t, weight, first = paths.points[q], paths.point_weights[q], q * row_count
        replaced = (1 - previous_share) / (previous_share * (1 - t) + t)
        if_passed = weight * ((1 - share) / (share * (1 - t) + t) - replaced)
        if_failed = weight * (-1 / (1 - t) - replaced)
        for r in range(row_count):
            total = scale * sums[first + r]
            out[r] += total * (if_passed if current[r] else if_failed * earlier[r])
            parent_sums[first + r] = total + (parent_sums[first + r] if is_right else 0.0)
