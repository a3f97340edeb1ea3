"""The three radius searches of DBSCAN, between two k-d trees with full leaves.

A leaf of queries descends the tree of points as one box. At a leaf of points, a cheap filter
selects the queries that can have a neighbor there, and only those get exact distances. Arrays with
a value for each point have a row for each leaf. A kernel handles the query leaves from `start` to
`stop`, and `is_self` says that both trees are the same.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.cpu.codegen.jit import nonallocating_kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import (
    clear_lowest_bit,
    count_trailing_zeros,
    get_row_pointer,
)
from dmlstats.devices.cpu.dbscan.leaf_distances import (
    Ball,
    compare_boxes,
    find_near_box,
    find_near_point,
)
from dmlstats.devices.cpu.dbscan.union_find import find_root, join_sets
from dmlstats.devices.cpu.neighbors.brute_force import BLOCK_POINTS, GROUP_QUERIES, prefilter_block
from dmlstats.devices.cpu.neighbors.kd_tree import LEAF_ROWS

_ALL_POINTS = -1
_GROUPS_PER_LEAF = LEAF_ROWS // GROUP_QUERIES
# With more columns, a box rules out too few queries to save time before the product.
_MAX_BOX_FILTER_COLUMNS = 12


class Search(NamedTuple):
    """The operands of a search, and one thread's scratch arrays.

    `points` and `queries` have the shape (leaves, columns, 64), and their boxes are a `KdTree`'s.
    `packed_queries` and `groups` are the operands of `prefilter_block`, or empty to skip it.
    """

    ball: Ball
    is_self: bool
    points: np.ndarray
    boxes: np.ndarray
    groups: np.ndarray
    queries: np.ndarray
    query_boxes: np.ndarray
    packed_queries: np.ndarray
    stack: np.ndarray
    tile: np.ndarray
    masks: np.ndarray


@subroutine
def _push_start_nodes(search: Search, query_leaf: int, skips_later_leaves: bool) -> int:
    """Fill the stack so that a tree's own leaf comes first, and then ever larger siblings."""
    node, depth = np.int64(1), 0
    span = len(search.boxes) // 2 if search.is_self else 0
    while span:
        node = 2 * node + (query_leaf & span != 0)
        if node & 1 or not skips_later_leaves:
            search.stack[depth] = node ^ 1
            depth += 1
        span //= 2
    search.stack[depth] = node
    return depth + 1


@subroutine
def _push_children(stack: Any, depth: int, node: int) -> int:
    stack[depth], stack[depth + 1] = 2 * node + 1, 2 * node
    return depth + 2


@partial(subroutine, inline="always")
def _compare_nodes(search: Search, query_leaf: int, node: int) -> tuple[bool, bool]:
    query_node = len(search.query_boxes) + query_leaf
    pair = get_row_pointer(search.boxes, node >> 1)
    query_pair = get_row_pointer(search.query_boxes, query_node >> 1)
    return compare_boxes(pair, node & 1, query_pair, query_node & 1, search.ball)


@subroutine
def _filter_queries(search: Search, query_leaf: int, active: Any, leaf: int) -> Any:
    """Return the mask of the `active` queries that can have a neighbor in `leaf`."""
    column_count, node = search.ball.column_count, len(search.boxes) + leaf
    if active and (column_count <= _MAX_BOX_FILTER_COLUMNS or not len(search.groups)):
        queries = get_row_pointer(search.queries, query_leaf)
        pair = get_row_pointer(search.boxes, node >> 1)
        active &= find_near_box(queries, pair, node & 1, search.ball)
    if not len(search.groups):
        return active
    candidates = np.int64(0)
    while active:
        block_queries, row_count = active, 0
        while active and row_count < BLOCK_POINTS:
            row = LEAF_ROWS * query_leaf + count_trailing_zeros(active)
            source = get_row_pointer(search.packed_queries, row)
            target = get_row_pointer(search.tile, row_count)
            for j in range(column_count + 1):
                target[j] = source[j]
            active = clear_lowest_bit(active)
            row_count += 1
        for group in range(_GROUPS_PER_LEAF * leaf, _GROUPS_PER_LEAF * (leaf + 1)):
            if prefilter_block(search.tile, 0, search.groups, group, column_count, search.masks):
                remaining = block_queries
                for r in range(row_count):
                    candidates |= remaining & -remaining if search.masks[0, r] else 0
                    remaining = clear_lowest_bit(remaining)
    return candidates


@nonallocating_kernel
def add_neighbor_weights(
    search: Search,
    start: int,
    stop: int,
    weights: np.ndarray,
    node_weights: np.ndarray,
    max_total: float,
    totals: np.ndarray,
) -> None:
    """Add each query's neighbors' weights to `totals`, until that reaches `max_total`."""
    leaf_count, stack = len(search.boxes), get_row_pointer(search.stack, 0)
    for query_leaf in range(start, stop):
        queries = get_row_pointer(search.queries, query_leaf)
        total = get_row_pointer(totals, query_leaf)
        depth, pending = _push_start_nodes(search, query_leaf, False), np.int64(_ALL_POINTS)
        while depth and pending:
            depth -= 1
            node = stack[depth]
            any_near, all_near = _compare_nodes(search, query_leaf, node)
            if not any_near:
                continue
            if all_near:
                pending = np.int64(0)
                for query in range(LEAF_ROWS):
                    total[query] += node_weights[node]
                    pending |= np.int64(total[query] < max_total) << query
            elif node < leaf_count:
                depth = _push_children(stack, depth, node)
            else:
                points = get_row_pointer(search.points, node - leaf_count)
                point_weights = get_row_pointer(weights, node - leaf_count)
                active = _filter_queries(search, query_leaf, pending, node - leaf_count)
                while active:
                    query = count_trailing_zeros(active)
                    active = clear_lowest_bit(active)
                    near, weight = (
                        find_near_point(points, queries, query, search.ball),
                        total[query],
                    )
                    while near and weight < max_total:
                        weight += point_weights[count_trailing_zeros(near)]
                        near = clear_lowest_bit(near)
                    total[query] = weight
                    pending &= ~(np.int64(weight >= max_total) << query)


@nonallocating_kernel
def lower_to_neighbor_labels(
    search: Search,
    start: int,
    stop: int,
    labels: np.ndarray,
    node_labels: np.ndarray,
    results: np.ndarray,
) -> None:
    """Lower `results` to the least label of each query's neighbors. A node has its least label."""
    leaf_count, stack = len(search.boxes), get_row_pointer(search.stack, 0)
    for query_leaf in range(start, stop):
        queries = get_row_pointer(search.queries, query_leaf)
        result = get_row_pointer(results, query_leaf)
        depth = _push_start_nodes(search, query_leaf, False)
        while depth:
            depth -= 1
            node = stack[depth]
            if not _compare_nodes(search, query_leaf, node)[0]:
                continue
            active = np.int64(0)
            for query in range(LEAF_ROWS):
                active |= np.int64(node_labels[node] < result[query]) << query
            if node < leaf_count:
                depth = _push_children(stack, depth, node) if active else depth
                continue
            points = get_row_pointer(search.points, node - leaf_count)
            point_labels = get_row_pointer(labels, node - leaf_count)
            active = _filter_queries(search, query_leaf, active, node - leaf_count)
            while active:
                query = count_trailing_zeros(active)
                active = clear_lowest_bit(active)
                near = find_near_point(points, queries, query, search.ball)
                while near:
                    result[query] = min(result[query], point_labels[count_trailing_zeros(near)])
                    near = clear_lowest_bit(near)


@subroutine
def _are_joined(parents: Any, first: int, second: int) -> bool:
    """Return whether two elements are in one set. -1 is in none."""
    return min(first, second) >= 0 and find_root(parents, first) == find_root(parents, second)


@subroutine
def _find_outside_set(parents: Any, elements: Any, element: int) -> Any:
    """Return the mask of a leaf's `elements` that are not in the set of `element`."""
    root, outside = find_root(parents, element), np.int64(0)
    for index in range(LEAF_ROWS):
        outside |= np.int64(find_root(parents, elements[index]) != root) << index
    return outside


@subroutine
def _find_common_element(parents: Any, elements: Any) -> int:
    """Return one of a leaf's `elements` if they are all in one set, and otherwise -1."""
    root = find_root(parents, elements[0])
    for index in range(1, LEAF_ROWS):
        if find_root(parents, elements[index]) != root:
            return -1
    return root


@subroutine
def _join_within_leaf(parents: Any, elements: Any, points: Any, ball: Ball) -> None:
    """Join a leaf's neighbors by a graph search, which ends once it has reached every point."""
    unreached = np.int64(_ALL_POINTS)
    while unreached:
        seed, frontier = count_trailing_zeros(unreached), unreached & -unreached
        unreached ^= frontier
        while frontier and unreached:
            near = find_near_point(points, points, count_trailing_zeros(frontier), ball) & unreached
            frontier = clear_lowest_bit(frontier) | near
            unreached ^= near
            while near:
                join_sets(parents, elements[seed], elements[count_trailing_zeros(near)])
                near = clear_lowest_bit(near)


@nonallocating_kernel
def join_neighbors(
    search: Search,
    start: int,
    stop: int,
    point_elements: np.ndarray,
    query_elements: np.ndarray,
    node_elements: np.ndarray,
    forest: np.ndarray,
) -> None:
    """Join the sets of each query's and each of its neighbors' elements of a union-find `forest`.

    `node_elements` has an element of the set that is known to hold all of a node's points, or -1.
    Queries of that set skip the node, so the time does not grow with the number of neighbors.
    """
    leaf_count, stack = len(search.boxes), get_row_pointer(search.stack, 0)
    parents, known = get_row_pointer(forest, 0), get_row_pointer(node_elements, 0)
    for query_leaf in range(start, stop):
        queries = get_row_pointer(search.queries, query_leaf)
        leaf_elements = get_row_pointer(query_elements, query_leaf)
        depth = _push_start_nodes(search, query_leaf, True)
        if search.is_self:
            _join_within_leaf(parents, leaf_elements, queries, search.ball)
            depth -= 1
        query_common = _find_common_element(parents, leaf_elements)
        while depth:
            depth -= 1
            node = stack[depth]
            if node < leaf_count and known[node] < 0:
                is_merged = _are_joined(parents, known[2 * node], known[2 * node + 1])
                known[node] = known[2 * node] if is_merged else -1
            if _are_joined(parents, known[node], query_common):
                continue
            if not _compare_nodes(search, query_leaf, node)[0]:
                continue
            if node < leaf_count:
                depth = _push_children(stack, depth, node)
                continue
            points = get_row_pointer(search.points, node - leaf_count)
            elements = get_row_pointer(point_elements, node - leaf_count)
            if known[node] < 0:
                known[node] = _find_common_element(parents, elements)
            common = known[node]
            active: Any = np.int64(_ALL_POINTS)
            if common >= 0 and query_common < 0:
                active = _find_outside_set(parents, leaf_elements, common)
                query_common = -1 if active else common
            active = _filter_queries(search, query_leaf, active, node - leaf_count)
            while active:
                query = count_trailing_zeros(active)
                active = clear_lowest_bit(active)
                near = find_near_point(points, queries, query, search.ball)
                if near and common >= 0:  # One neighbor stands for the leaf.
                    near &= -near
                    active = 0 if query_common >= 0 else active
                while near:
                    join_sets(parents, leaf_elements[query], elements[count_trailing_zeros(near)])
                    near = clear_lowest_bit(near)
