"""The nodes and the rows in the form that the CPU's traversal reads.

A node takes 16 bytes, so a step touches one cache line. Column 0 of a tile is NaN. A leaf tests
that column and is its own left child, so a step needs no branch to stop at a leaf.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, load_tile
from dmlstats.devices.tree_ensemble import (
    CATEGORY_WORD_BITS,
    IS_CATEGORICAL,
    LEAF,
    MISSING_GOES_LEFT,
    TreeEnsemble,
)

# `test` is the tile's column, shifted by `FLAG_BITS`, and the flags. A leaf's `threshold` is its
# first value.
PACKED_NODE = np.dtype([("threshold", "f8"), ("test", "u4"), ("left_child", "u4")])
FLAG_BITS = 2
_MAX_TILE_ELEMENTS = 2**20


class PackedTrees(NamedTuple):
    """`depths[t]` is the number of splits on tree t's longest path."""

    nodes: np.ndarray
    tree_starts: np.ndarray
    depths: np.ndarray
    category_starts: np.ndarray
    category_words: np.ndarray


def pack_trees(trees: TreeEnsemble) -> PackedTrees:
    nodes, depths = np.empty(trees.node_count, PACKED_NODE), np.empty(trees.tree_count, int)
    arrays = (
        trees.tree_starts, trees.features, trees.thresholds, trees.left_children, trees.flags,
        trees.values,
    )  # fmt: skip
    _pack_nodes(*map(as_read_only, arrays), nodes, depths)
    arrays = nodes, trees.tree_starts, depths, trees.category_starts, trees.category_words  # type: ignore[assignment]
    return PackedTrees(*map(as_read_only, arrays))


@kernel
def _pack_nodes(
    tree_starts: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    left_children: np.ndarray,
    flags: np.ndarray,
    values: np.ndarray,
    nodes: np.ndarray,
    depths: np.ndarray,
) -> None:
    for tree in range(len(depths)):
        root, node_count = tree_starts[tree], tree_starts[tree + 1] - tree_starts[tree]
        node_depths, max_depth = np.zeros(node_count, np.int64), 0
        for index in range(node_count):
            source, depth, node = root + index, node_depths[index], nodes[root + index]
            if features[source] == LEAF:
                node.threshold, node.left_child = values[source, 0], index
                node.test, max_depth = MISSING_GOES_LEFT, max(max_depth, depth)
                continue
            node.threshold, node.left_child = thresholds[source], left_children[source]
            node.test = (features[source] + 1) << FLAG_BITS | flags[source]
            node_depths[left_children[source]] = node_depths[left_children[source] + 1] = depth + 1
        depths[tree] = max_depth


@subroutine
def goes_right(threshold: float, test: int, value: float, category_starts: Any, words: Any) -> bool:
    """Return whether a row goes to a node's right child. `value` may be NaN.

    The category sets are passed as pointers, since arrays would be reference-counted at each step.
    """
    missing_goes_right = test & MISSING_GOES_LEFT == 0
    if test & IS_CATEGORICAL:
        first, stop = category_starts[int(threshold)], category_starts[int(threshold) + 1]
        if not (0 <= value < CATEGORY_WORD_BITS * (stop - first) and value == int(value)):
            return missing_goes_right
        code = np.uint32(value)
        return words[first + code // CATEGORY_WORD_BITS] >> code % 32 & 1 == 0
    return (value > threshold) | ((value != value) & missing_goes_right)


def iterate_tiles(columns: Columns, max_rows: int) -> Iterator[tuple[slice, np.ndarray, bool]]:
    """Yield ranges of rows, each with its tile and whether it has NaN. The tile is reused."""
    step = max(1, min(max_rows, columns.n_rows, _MAX_TILE_ELEMENTS // columns.n_columns))
    if step < CACHE_LINE:
        tile = np.empty((columns.n_columns + 1, step))
    else:
        tile = allocate_tile(columns.n_columns + 1, step, np.float64)
    tile[0], zero_shift = np.nan, np.zeros(columns.n_columns)
    layout = None if columns.is_sparse else columns.build_layout()
    for start in range(0, columns.n_rows, step):
        stop = min(start + step, columns.n_rows)
        if layout is None:
            dense = columns.slice_rows(start, stop).to_dense()
            has_nan = _load_rows(dense.build_layout(), 0, stop - start, zero_shift, tile[1:])
        else:
            has_nan = _load_rows(layout, start, stop - start, zero_shift, tile[1:])
        yield slice(start, stop), tile, has_nan


@kernel
def _load_rows(
    layout: np.ndarray, start: int, row_count: int, zero_shift: np.ndarray, tile: np.ndarray
) -> bool:
    load_tile(layout, start, row_count, zero_shift, 1.0, tile)
    nan_count = 0
    for j in range(len(tile)):
        for r in range(row_count):
            nan_count += tile[j, r] != tile[j, r]
    return nan_count > 0
