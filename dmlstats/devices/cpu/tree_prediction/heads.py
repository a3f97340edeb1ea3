"""The heads of trees: the splits that many rows reach, evaluated for a vector of rows at once.

A split costs about 0.07 cycles a row in this form, and a scalar step about 2.5, so it is faster to
test every row at each split that more than 1 row in 35 reaches. A row's position in a head is a
byte, and so are the *codes* that the splits test. A numeric code is a value's rank among up to 254
thresholds of its feature. A categorical code has the directions of 7 splits as its bits.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, get_row_pointer
from dmlstats.devices.cpu.tree_prediction.layout import PackedTrees, goes_right, pack_trees
from dmlstats.devices.cpu.trees.binning import build_search_table, search_bins
from dmlstats.devices.kernel_api.trees import MISSING_BIN
from dmlstats.devices.tree_ensemble import (
    CATEGORY_WORD_BITS,
    IS_CATEGORICAL,
    LEAF,
    MISSING_GOES_LEFT,
    TreeEnsemble,
)

# A row at position `node` moves to `left + (((code + offset) & mask) > bound)`, in signed bytes.
# `offset` also wraps the code of NaN around to the lowest one, where missing values go left.
_TEST = np.dtype(
    [("code_row", "i8"), *((name, "u1") for name in ("node", "left", "offset", "mask", "bound"))],
    align=True,
)
_VECTOR_ROWS = 128
_MAX_SPLITS, _MIN_ROW_FRACTION = 127, 1 / 35
# A tree of up to this many nodes is all head, which saves the scalar pass over its rows.
_MAX_WHOLE_TREE_NODES = 127
_THRESHOLDS_PER_CODE, _SETS_PER_CODE, _SIGN_BIT = MISSING_BIN - 1, 7, 128
# Computing a numeric code takes as long as this many scalar steps.
_STEPS_PER_CODE = 1
_MIN_ROWS = 32


class TreeHeads(NamedTuple):
    """Tree t's tests start at `test_starts[t]`, and its positions at `2 * test_starts[t] + t`.

    `position_nodes` has each position's node, and `remaining_depths[t]` bounds the number of steps
    from there to a leaf. `code_columns` has the tile's column of each code: first those of
    `search_table`, and then the categorical ones, whose tables end with the code of missing values.
    """

    tests: np.ndarray
    test_starts: np.ndarray
    position_nodes: np.ndarray
    remaining_depths: np.ndarray
    code_columns: np.ndarray
    search_table: np.ndarray
    table_starts: np.ndarray
    category_tables: np.ndarray


def get_heads(trees: TreeEnsemble, row_count: int) -> TreeHeads:
    """Return the heads to use for `row_count` rows. They are empty where they would not gain."""
    return trees.get_cached(_build_heads, _MAX_SPLITS if row_count >= _MIN_ROWS else 0)


def allocate_codes(heads: TreeHeads, row_count: int) -> np.ndarray:
    """Return an array with a row for each code, and a last one for the rows' positions."""
    pitch = -(-max(row_count, 1) // _VECTOR_ROWS) * _VECTOR_ROWS + CACHE_LINE
    return allocate_aligned_zeros((len(heads.code_columns) + 1, pitch), np.uint8)


def _build_heads(trees: TreeEnsemble, max_splits: int) -> TreeHeads:
    packed = trees.get_cached(pack_trees)
    capacity = min(trees.node_count // 2, max_splits * trees.tree_count)
    tests, splits = np.zeros(capacity, _TEST), np.empty(capacity, int)
    starts, depths = np.zeros(trees.tree_count + 1, int), np.zeros(trees.tree_count, int)
    positions = np.empty(2 * capacity + trees.tree_count, np.uint32)
    arrays = map(as_read_only, (trees.features, trees.weights))
    saved_steps = _select_splits(
        packed, *arrays, max_splits, tests, splits, starts, positions, depths
    )
    tests, splits = tests[: starts[-1]], splits[: starts[-1]]
    is_categorical = trees.flags[splits] & IS_CATEGORICAL != 0
    features, edges = _encode_thresholds(trees, splits, np.flatnonzero(~is_categorical), tests)
    if saved_steps < _STEPS_PER_CODE * len(features):
        return trees.get_cached(_build_heads, 0)
    set_features, *tables = _encode_sets(
        trees, splits, np.flatnonzero(is_categorical), len(features), tests
    )
    columns = np.concatenate([features, set_features]).astype(int) + 1
    fields = tests, starts, positions, depths, columns, build_search_table(edges), *tables
    return TreeHeads(*map(as_read_only, fields))


def _encode_thresholds(
    trees: TreeEnsemble, splits: np.ndarray, indices: np.ndarray, tests: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Complete the numeric tests at `indices`. Return each code's feature and edges."""
    nodes = splits[indices]
    thresholds, ranks = np.unique(trees.thresholds[nodes], return_inverse=True)
    key_base = max(len(thresholds), 1)
    keys, inverse = np.unique(trees.features[nodes] * np.int64(key_base) + ranks, False, True)
    code_rows, slots, features = _assign_codes(keys // key_base, _THRESHOLDS_PER_CODE)
    edges = np.full((len(features), MISSING_BIN), np.inf)
    edges[code_rows, slots] = thresholds[keys % key_base]
    offsets = _SIGN_BIT + (trees.flags[nodes] & MISSING_GOES_LEFT)
    tests["code_row"][indices], tests["mask"][indices] = code_rows[inverse], 255
    tests["offset"][indices], tests["bound"][indices] = offsets, (slots[inverse] + offsets) % 256
    return features, edges


def _encode_sets(
    trees: TreeEnsemble, splits: np.ndarray, indices: np.ndarray, first_row: int, tests: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Complete the categorical tests at `indices`. Return each code's feature, and the tables."""
    indices = indices[np.argsort(trees.features[splits[indices]], kind="stable")]
    nodes = splits[indices]
    code_rows, bits, features = _assign_codes(trees.features[nodes], _SETS_PER_CODE)
    tests["code_row"][indices], tests["mask"][indices] = first_row + code_rows, 1 << bits
    word_counts = np.zeros(len(features), int)
    set_lengths = np.diff(trees.category_starts)[trees.thresholds[nodes].astype(int)]
    np.maximum.at(word_counts, code_rows, set_lengths)
    starts = np.cumulative_sum(CATEGORY_WORD_BITS * word_counts + 1, include_initial=True)
    tables = np.zeros(starts[-1], np.uint8)
    if len(nodes):
        _fill_category_tables(trees.get_cached(pack_trees), nodes, code_rows, bits, starts, tables)
    return features, starts, tables


def _assign_codes(
    sorted_features: np.ndarray, slot_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each entry's code and its slot in that code, and each code's feature."""
    ranks = np.arange(len(sorted_features)) - np.searchsorted(sorted_features, sorted_features)
    slots = ranks % slot_count
    return np.cumsum(slots == 0) - 1, slots, sorted_features[slots == 0]


@kernel
def _select_splits(
    packed: PackedTrees,
    features: np.ndarray,
    weights: np.ndarray,
    max_splits: int,
    tests: np.ndarray,
    splits: np.ndarray,
    test_starts: np.ndarray,
    position_nodes: np.ndarray,
    remaining_depths: np.ndarray,
) -> float:
    """Number each head breadth first. Return the mean number of steps that a row takes in them."""
    depths, step_count, test = np.zeros(2 * _MAX_SPLITS + 1, np.int64), 0.0, 0
    for tree in range(len(remaining_depths)):
        root, first = packed.tree_starts[tree], 2 * test + tree
        is_small = packed.tree_starts[tree + 1] - root <= _MAX_WHOLE_TREE_NODES
        position_nodes[first], position, position_count = 0, -1, 1
        while (position := position + 1) < position_count:
            node, depth = root + position_nodes[first + position], depths[position]
            if features[node] == LEAF:
                continue
            fraction = weights[node] / weights[root] if weights[root] > 0 else 0.0
            if position_count > 2 * max_splits or not (is_small or fraction > _MIN_ROW_FRACTION):
                remaining_depths[tree] = max(remaining_depths[tree], packed.depths[tree] - depth)
                continue
            splits[test], tests[test].node, tests[test].left = node, position, position_count
            for side in range(2):
                position_nodes[first + position_count] = packed.nodes[node].left_child + side
                depths[position_count] = depth + 1
                position_count += 1
            step_count, test = step_count + fraction, test + 1
        test_starts[tree + 1] = test
    return step_count


@kernel
def _fill_category_tables(
    packed: PackedTrees,
    nodes: np.ndarray,
    code_rows: np.ndarray,
    bits: np.ndarray,
    table_starts: np.ndarray,
    tables: np.ndarray,
) -> None:
    starts = get_row_pointer(packed.category_starts, 0)
    words = get_row_pointer(packed.category_words, 0)
    for i in range(len(nodes)):
        node, first = packed.nodes[nodes[i]], table_starts[code_rows[i]]
        for value in range(table_starts[code_rows[i] + 1] - first):
            direction = goes_right(node.threshold, node.test, float(value), starts, words)
            tables[first + value] |= direction << bits[i]


@kernel
def encode_tile(heads: TreeHeads, tile: np.ndarray, row_count: int, codes: np.ndarray) -> None:
    numeric_count, categories = len(heads.search_table), np.empty(row_count, np.uint32)
    previous_column = previous_length = -1
    for code in range(len(heads.code_columns)):
        column, out = heads.code_columns[code], get_row_pointer(codes, code)
        values = get_row_pointer(tile, column)
        if code < numeric_count:
            search_bins(heads.search_table, code, values, row_count, out, np.int64(0))
            continue
        first = heads.table_starts[code - numeric_count]
        length = heads.table_starts[code - numeric_count + 1] - first - 1
        if column != previous_column or length != previous_length:
            previous_column, previous_length = column, length
            for r in range(row_count):
                category = np.int32(values[r] if 0 <= values[r] < length else length)
                categories[r] = category if category == values[r] else length
        table = get_row_pointer(heads.category_tables, first)
        for r in range(row_count):
            out[r] = table[categories[r]]


@subroutine
def route_through_head(heads: TreeHeads, tree: int, codes: np.ndarray, nodes: np.ndarray) -> None:
    """Set `nodes[r]` to the node at which row r leaves the tree's head."""
    positions, first = get_row_pointer(codes, len(codes) - 1), heads.test_starts[tree]
    for r in range(len(nodes)):
        positions[r] = 0
    for index in range(first, heads.test_starts[tree + 1]):
        test = heads.tests[index]
        operands = test.node, test.left, test.offset, test.mask, test.bound
        row_codes = get_row_pointer(codes, test.code_row)
        for start in range(0, len(nodes), _VECTOR_ROWS):
            _apply_test(positions, row_codes, start, operands)
    position_nodes = get_row_pointer(heads.position_nodes, 2 * first + tree)
    for r in range(len(nodes)):
        nodes[r] = position_nodes[positions[r]]


@define_intrinsic(types.void)
def _apply_test(builder: Any, positions: Any, codes: Any, start: Int64, operands: Any) -> None:
    node, left, offset, mask, bound = (
        llvm_ir.splat(builder, builder.extract_value(operands, i), _VECTOR_ROWS) for i in range(5)
    )
    vector_type, address = ir.VectorType(positions.element, _VECTOR_ROWS), positions.address
    address = builder.add(address, start)
    code = llvm_ir.load(builder, builder.add(codes.address, start), vector_type)
    is_right = builder.icmp_signed(">", builder.and_(builder.add(code, offset), mask), bound)
    child = builder.add(left, builder.zext(is_right, vector_type))
    position = llvm_ir.load(builder, address, vector_type)
    is_here = builder.icmp_signed("==", position, node)
    llvm_ir.store(builder, address, builder.select(is_here, child, position))
