"""Kernels that route rows through trees.

Below a tree's head, the rows of a tile descend one level at a time. Their steps are independent
and have no branch, so the processor overlaps their cache misses.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import get_row_pointer, prefetch
from dmlstats.devices.cpu.tree_prediction.heads import (
    TreeHeads,
    allocate_codes,
    encode_tile,
    get_heads,
    route_through_head,
)
from dmlstats.devices.cpu.tree_prediction.layout import (
    FLAG_BITS,
    PackedTrees,
    goes_right,
    iterate_tiles,
    pack_trees,
)
from dmlstats.devices.cpu.tree_prediction.shap import compute_shap_values
from dmlstats.devices.kernel_api.tree_prediction import TreePredictionKernels
from dmlstats.devices.tree_ensemble import TreeEnsemble

# A tile should stay in the L2 cache, but it should have enough rows to reuse a large tree's nodes.
_MIN_TILE_ROWS, _MAX_TILE_ROWS, _NODES_PER_ROW = 1024, 8192, 8
_MAX_TILE_RESULTS = 2**20
# Finished rows are removed once fewer than this fraction of the rows descend.
_MIN_MOVED_FRACTION = 0.6
_PREFETCH_ROWS = 32


class CpuTreePredictionKernels(TreePredictionKernels):
    compute_shap_values = staticmethod(compute_shap_values)

    def sum_leaf_values(self, columns: Columns, trees: TreeEnsemble, out: np.ndarray) -> None:
        packed = trees.get_cached(pack_trees)
        arrays = [*map(as_read_only, (trees.values, trees.tree_outputs, trees.baseline))]
        for rows, heads, tile, codes, has_nan in _iterate_encoded_tiles(columns, trees, out):
            sums = np.empty((rows.stop - rows.start, trees.output_count))
            _sum_tile(packed, heads, tile, codes, has_nan, *arrays, sums)
            np.divide(sums, trees.divisor, out=out[rows], casting="same_kind")

    def find_leaves(self, columns: Columns, trees: TreeEnsemble, out: np.ndarray) -> None:
        packed = trees.get_cached(pack_trees)
        for rows, heads, tile, codes, has_nan in _iterate_encoded_tiles(columns, trees, out):
            leaves = np.empty((trees.tree_count, rows.stop - rows.start), np.uint32)
            _find_tile_leaves(packed, heads, tile, codes, has_nan, leaves)
            out[rows] = leaves.T


def _iterate_encoded_tiles(
    columns: Columns, trees: TreeEnsemble, out: np.ndarray
) -> Iterator[tuple[slice, TreeHeads, np.ndarray, np.ndarray, bool]]:
    heads, max_rows = get_heads(trees, columns.n_rows), _get_tile_rows(trees, out)
    codes = allocate_codes(heads, min(max_rows, columns.n_rows))
    for rows, tile, has_nan in iterate_tiles(columns, max_rows):
        if len(heads.tests):
            encode_tile(heads, tile, rows.stop - rows.start, codes)
        yield rows, heads, tile, codes, has_nan


def _get_tile_rows(trees: TreeEnsemble, out: np.ndarray) -> int:
    row_count = trees.node_count // (_NODES_PER_ROW * max(trees.tree_count, 1))
    row_count = min(max(row_count, _MIN_TILE_ROWS), _MAX_TILE_ROWS)
    return min(row_count, _MAX_TILE_RESULTS // max(out.shape[1], 1))


@kernel
def _sum_tile(
    packed: PackedTrees,
    heads: TreeHeads,
    tile: np.ndarray,
    codes: np.ndarray,
    has_nan: bool,
    values: np.ndarray,
    tree_outputs: np.ndarray,
    baseline: np.ndarray,
    sums: np.ndarray,
) -> None:
    (row_count, output_count), totals = sums.shape, get_row_pointer(sums, 0)
    leaves, unfinished = np.empty(row_count, np.uint32), np.empty((2, row_count), np.uint32)
    for output in range(output_count):
        for row in range(row_count):
            sums[row, output] = baseline[output]
    for tree in range(len(tree_outputs)):
        _route_rows(packed, heads, tree, tile, codes, has_nan, leaves, unfinished)
        root, first = np.uint64(packed.tree_starts[tree]), tree_outputs[tree]
        if values.shape[1] == 1:
            for row in range(row_count):
                totals[row * output_count + first] += packed.nodes[root + leaves[row]].threshold
            continue
        for row in range(row_count):
            later_leaf = np.int64(root + leaves[min(row + _PREFETCH_ROWS, row_count - 1)])
            address = np.int64(values.ctypes.data) + later_leaf * values.strides[0]
            prefetch(address)
            prefetch(address + values.strides[0] - 1)
            leaf_values = get_row_pointer(values, np.int64(root + leaves[row]))
            for k in range(values.shape[1]):
                totals[row * output_count + first + k] += leaf_values[k]


@kernel
def _find_tile_leaves(
    packed: PackedTrees,
    heads: TreeHeads,
    tile: np.ndarray,
    codes: np.ndarray,
    has_nan: bool,
    leaves: np.ndarray,
) -> None:
    unfinished = np.empty((2, leaves.shape[1]), np.uint32)
    for tree in range(len(leaves)):
        _route_rows(packed, heads, tree, tile, codes, has_nan, leaves[tree], unfinished)


@subroutine
def _route_rows(
    packed: PackedTrees,
    heads: TreeHeads,
    tree: int,
    tile: np.ndarray,
    codes: np.ndarray,
    has_nan: bool,
    leaves: np.ndarray,
    unfinished: np.ndarray,
) -> None:
    """Set each row's entry of `leaves`. `unfinished` is scratch space."""
    route_through_head(heads, tree, codes, leaves)
    level_count = heads.remaining_depths[tree]
    if level_count == 0:
        return
    nodes = packed.nodes[packed.tree_starts[tree] :]
    starts = get_row_pointer(packed.category_starts, 0)
    words = get_row_pointer(packed.category_words, 0)
    values, pitch, count = get_row_pointer(tile, 0), tile.shape[1], len(leaves)
    is_plain = not has_nan and len(packed.category_words) == 0
    rows, indices = get_row_pointer(unfinished, 0), get_row_pointer(unfinished, 1)
    for row in range(count):
        rows[row], indices[row] = row, leaves[row]
    while count:
        moved_count = count
        while level_count and moved_count > _MIN_MOVED_FRACTION * count:
            level_count, moved_count = level_count - 1, 0
            for i in range(count):
                later_index = np.int64(indices[min(i + _PREFETCH_ROWS, count - 1)])
                prefetch(np.int64(nodes.ctypes.data) + later_index * nodes.itemsize)
                index, row = indices[i], np.int64(rows[i])  # type: ignore[assignment]
                if is_plain:
                    indices[i] = child = _descend_plainly(nodes[index], values, pitch, row)
                else:
                    indices[i] = child = _descend(nodes[index], values, pitch, row, starts, words)
                moved_count += child != index
        for i in range(count):
            leaves[rows[i]] = indices[i]
        if level_count == 0 or moved_count == 0:
            return
        previous_count, count = count, 0
        for i in range(previous_count):
            index = indices[i]
            rows[count], indices[count] = rows[i], index
            count += nodes[index].left_child != index


@subroutine
def _descend_plainly(node: Any, values: Any, pitch: int, row: int) -> int:
    """Return the row's next node, if no value is missing and no feature is categorical."""
    return node.left_child + (values[(node.test >> FLAG_BITS) * pitch + row] > node.threshold)


@subroutine
def _descend(node: Any, values: Any, pitch: int, row: int, category_starts: Any, words: Any) -> int:
    value = values[(node.test >> FLAG_BITS) * pitch + row]
    return node.left_child + goes_right(node.threshold, node.test, value, category_starts, words)
