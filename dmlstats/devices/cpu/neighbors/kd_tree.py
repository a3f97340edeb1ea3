"""A k-d tree, which for few columns computes only a small fraction of the distances.

SciPy's tree breaks ties by its layout and sums distances in another order, so its results would
depend on the partitions.

A leaf's points are pushed onto the heap nearest first, so that few are replaced again. For that,
each has a sort key: the leading bits of its squared distance, and then its index in the batch.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    define_intrinsic,
    kernel,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.neighbors.heap import add_square, is_farther, replace_heap_root, sort_heap
from dmlstats.devices.cpu.threads import run_in_order

LEAF_ROWS = 64
# A split at a given position may misplace rows within 1/32 of the node's rows from it.
_SPLIT_PRECISION = 32
_MIN_ROWS_PER_THREAD = 2**15
_SAMPLE_SIZE = 32
# Multiples of the golden ratio are evenly spread, but cannot alias with periodic rows.
_SAMPLE_POSITIONS = np.arange(1, _SAMPLE_SIZE + 1) * (5**0.5 - 1) / 2 % 1
# The number of points whose keys are compared together, and of those in one distance vector.
_BATCH_POINTS, _VECTOR_POINTS = 64, 16
# A later key's distance is at least this fraction of an earlier one's, unless both are below
# `_MIN_DISTANCE`.
_KEY_PRECISION, _MIN_DISTANCE = 1 - 2.0**-13, 1e-300


class KdTree(NamedTuple):
    """Points in leaf order, and their original `rows`.

    The tree is complete: node i has the children 2i and 2i + 1, and the root is 1. `boxes[i, j]`
    holds the minimum of column j in each child, and then the maxima. Leaf i has the points from
    `edges[i]` to `edges[i + 1]`, and may be empty. Each leaf is column-major.
    """

    leaves: np.ndarray
    rows: np.ndarray
    edges: np.ndarray
    boxes: np.ndarray

    @classmethod
    def from_points(
        cls, points: np.ndarray, threads: int = 1, fills_leaves: bool = False
    ) -> KdTree:
        """With `fills_leaves`, the leaves are as `from_order` describes."""
        rows, edges = _divide_into_leaves(np.arange(len(points), dtype=np.int64), fills_leaves)
        leaf_count = len(edges) - 1

        def split_subtree(first: int, span: int, last_span: int) -> None:
            subtree_edges = edges[first : first + span + 1]
            sample = np.empty((points.shape[1], _SAMPLE_SIZE))
            _split_nodes(points, rows, subtree_edges, last_span, fills_leaves, sample)

        subtree_count = min(threads, 1 + len(points) // _MIN_ROWS_PER_THREAD)
        span = leaf_count >> (subtree_count - 1).bit_length()
        split_subtree(0, leaf_count, span)
        jobs = (partial(split_subtree, first, span, 1) for first in range(0, leaf_count, span))
        list(run_in_order(jobs, threads))
        return cls._from_leaves(points, rows, edges)

    @classmethod
    def from_order(cls, points: np.ndarray, rows: np.ndarray) -> KdTree:
        """Put `rows` in order into leaves of `LEAF_ROWS`, repeating the last row to fill its leaf.

        The boxes are small if `rows` follow the leaves of another tree.
        """
        return cls._from_leaves(points, *_divide_into_leaves(rows, True))

    @classmethod
    def _from_leaves(cls, points: np.ndarray, rows: np.ndarray, edges: np.ndarray) -> KdTree:
        # The last vector may read `_VECTOR_POINTS` values past the end.
        leaves = np.zeros((len(rows) * points.shape[1] + _VECTOR_POINTS, 1), points.dtype)
        tree = cls(leaves, rows, edges, np.zeros((len(edges) - 1, points.shape[1], 4)))
        _write_leaves_and_boxes(points, *tree)
        return tree

    def search(self, queries: np.ndarray, distances: np.ndarray, rows: np.ndarray) -> None:
        """Push each query's nearest points onto its heap in `distances` and `rows`, and sort them.

        The points must have at most `MAX_SEQUENTIAL_COLUMNS` columns.
        """
        stack, stack_distances = np.empty(64, np.int64), np.empty(64)
        squares, keys = np.empty(_BATCH_POINTS), np.empty(_BATCH_POINTS, np.uint32)
        _search_tree(*self, queries, stack, stack_distances, squares, keys, distances, rows)


def _divide_into_leaves(rows: np.ndarray, fills_leaves: bool) -> tuple[np.ndarray, np.ndarray]:
    leaf_count = 1 << ((len(rows) - 1) // LEAF_ROWS).bit_length()
    if fills_leaves:
        rows = np.append(rows, rows[-1:].repeat(-len(rows) % LEAF_ROWS))
    return rows, np.minimum(np.arange(leaf_count + 1, dtype=np.int64) * LEAF_ROWS, len(rows))


@kernel
def _split_nodes(
    points: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
    last_span: int,
    keeps_edges: bool,
    sample: np.ndarray,
) -> None:
    """Split a node into subtrees of `last_span` leaves. Depth-first order reuses cached rows.

    With `keeps_edges`, a quickselect moves the rows to the given `edges`.
    """
    for first in range(0, len(edges) - 1, 2 * last_span):
        span = first & -first if first else len(edges) - 1
        while span > last_span:
            start, stop = edges[first], edges[first + span]
            span //= 2
            if start == stop:
                edges[first + span] = stop
                continue
            column = _choose_column(points, rows, start, stop, sample)
            if not keeps_edges:
                edges[first + span] = _partition_rows(points, rows, start, stop, column, sample)
                continue
            edge, tolerance = edges[first + span], (stop - start) // _SPLIT_PRECISION
            while start < edge < stop and stop - start > tolerance:
                boundary = _partition_rows(points, rows, start, stop, column, sample)
                if not start < boundary < stop:
                    break
                start, stop = (boundary, stop) if boundary <= edge else (start, boundary)


@subroutine
def _choose_column(
    points: np.ndarray, rows: np.ndarray, start: int, stop: int, sample: np.ndarray
) -> int:
    """Return the column with the largest spread in a sample of `rows[start:stop]`."""
    for i in range(_SAMPLE_SIZE):
        point = get_row_pointer(
            points, rows[start + np.int64(_SAMPLE_POSITIONS[i] * (stop - start))]
        )
        for j in range(len(sample)):
            sample[j, i] = point[j]
    column, max_spread = 0, -1.0
    for j in range(len(sample)):
        spread = 0.0
        for i in range(_SAMPLE_SIZE // 2):
            spread += abs(sample[j, i] - sample[j, i + _SAMPLE_SIZE // 2])
        if spread > max_spread:
            column, max_spread = j, spread
    return column


@subroutine
def _partition_rows(
    points: np.ndarray, rows: np.ndarray, start: int, stop: int, column: int, sample: np.ndarray
) -> int:
    """Partition `rows[start:stop]` at a sample's median of `column`, and return the boundary."""
    for i in range(_SAMPLE_SIZE):
        row = rows[start + np.int64(_SAMPLE_POSITIONS[i] * (stop - start))]
        sample[0, i] = get_row_pointer(points, row)[column]
    pivot, tie_fraction = _find_median(get_row_pointer(sample, 0))
    last_tie = start + np.int64(tie_fraction * (stop - start))
    # In batches and without a branch, so that neither the loads nor the swaps wait.
    boundary = np.uint64(start)
    for batch in range(start, stop, 64):
        row_count, left_mask = min(64, stop - batch), np.int64(0)
        for i in range(row_count):
            key = get_row_pointer(points, rows[np.uint64(batch + i)])[column]
            left_mask |= np.int64((key < pivot) | ((key == pivot) & (batch + i < last_tie))) << i
        for position in range(np.uint64(batch), np.uint64(batch + row_count)):
            rows[position], rows[boundary] = rows[boundary], rows[position]
            boundary += np.uint64(left_mask & 1)
            left_mask >>= 1
    return int(np.int64(boundary))


@subroutine
def _find_median(sample: Any) -> tuple[float, float]:
    """Return a sample's median, and the fraction of its ties that belong to the lower half."""
    for candidate in range(_SAMPLE_SIZE):
        value, below_count, equal_count = sample[candidate], 0, 0
        for i in range(_SAMPLE_SIZE):
            below_count += sample[i] < value
            equal_count += sample[i] == value
        if below_count <= _SAMPLE_SIZE // 2 < below_count + equal_count:
            break
    return value, (_SAMPLE_SIZE // 2 - below_count) / equal_count


@kernel
def _write_leaves_and_boxes(
    points: np.ndarray, leaves: np.ndarray, rows: np.ndarray, edges: np.ndarray, boxes: np.ndarray
) -> None:
    leaf_count, column_count, _ = boxes.shape
    for node in range(2 * leaf_count - 1, 0, -1):
        for j in range(column_count):
            minimum, maximum = np.inf, -np.inf
            if node >= leaf_count:
                start, stop = edges[node - leaf_count], edges[node - leaf_count + 1]
                column = get_row_pointer(leaves, start * column_count + j * (stop - start))
                for i in range(stop - start):
                    value = column[i] = get_row_pointer(points, rows[np.uint64(start + i)])[j]
                    minimum, maximum = min(minimum, value), max(maximum, value)
            else:
                for child in range(2):
                    minimum = min(minimum, boxes[node, j, child])
                    maximum = max(maximum, boxes[node, j, 2 + child])
            boxes[node // 2, j, node % 2], boxes[node // 2, j, 2 + node % 2] = minimum, maximum


@define_intrinsic(types.UniTuple(types.float64, 2))
def _compute_box_distances(
    builder: Any, box: ArrayOperand, query: ArrayOperand, column_count: Int64
) -> Any:
    """Return the squared distances to a node's two boxes: lower bounds for their points."""
    pair = ir.VectorType(llvm_ir.DOUBLE, 2)
    total = cgutils.alloca_once_value(builder, pair(None))
    with cgutils.for_range(builder, column_count) as loop:
        value = llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, query.address, (loop.index, 8)), llvm_ir.DOUBLE
        )
        clipped = values = llvm_ir.splat(builder, value, 2)
        for side, test in enumerate("><"):
            bound = llvm_ir.load(
                builder,
                llvm_ir.add_offsets(builder, box.address, (loop.index, 32), (side, 16)),
                pair,
            )
            clipped = builder.select(builder.fcmp_ordered(test, bound, clipped), bound, clipped)
        add_square(builder, total, clipped, values)
    distances = [builder.extract_element(builder.load(total), llvm_ir.INT32(i)) for i in (0, 1)]
    return cgutils.pack_array(builder, distances)


@kernel
def _search_tree(
    leaves: np.ndarray,
    point_rows: np.ndarray,
    edges: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    stack: np.ndarray,
    stack_distances: np.ndarray,
    squares: np.ndarray,
    keys: np.ndarray,
    distances: np.ndarray,
    rows: np.ndarray,
) -> None:
    leaf_count, column_count, k = len(boxes), boxes.shape[1], distances.shape[1]
    for query in range(len(queries)):
        target, heap, heap_rows = (
            get_row_pointer(queries, query),
            get_row_pointer(distances, query),
            get_row_pointer(rows, query),
        )
        stack[0], stack_distances[0], depth = 1, 0.0, 1
        while depth:
            depth -= 1
            node, box_distance = stack[np.uint64(depth)], stack_distances[np.uint64(depth)]
            while node < leaf_count and box_distance <= heap[0]:
                left, right = _compute_box_distances(
                    get_row_pointer(boxes, node), target, column_count
                )
                node, box_distance = 2 * node + (right < left), min(left, right)
                stack[np.uint64(depth)], stack_distances[np.uint64(depth)] = (
                    node ^ 1,
                    max(left, right),
                )
                depth += 1
            if box_distance > heap[0]:
                continue
            start, stop = edges[node - leaf_count], edges[node - leaf_count + 1]
            for first in range(start, stop, _BATCH_POINTS):
                row_count, key = min(_BATCH_POINTS, stop - first), np.int64(-1)
                batch_points = get_row_pointer(leaves, start * column_count + first - start)
                _compute_leaf_distances(
                    batch_points, stop - start, row_count, target, column_count, squares, keys
                )
                for _ in range(row_count):
                    key = _find_next_key(keys, key)
                    index = key & (_BATCH_POINTS - 1)
                    distance = squares[index]
                    if distance * _KEY_PRECISION > heap[0] + _MIN_DISTANCE:
                        break
                    row = point_rows[np.uint64(first + index)]
                    if is_farther(heap[0], heap_rows[0], distance, row):
                        replace_heap_root(heap, heap_rows, k, distance, row)
        sort_heap(heap, heap_rows, k)


@define_intrinsic(types.void)
def _compute_leaf_distances(
    builder: Any,
    points: ArrayOperand,
    pitch: Int64,
    point_count: Int64,
    query: ArrayOperand,
    column_count: Int64,
    squares: ArrayOperand,
    keys: ArrayOperand,
) -> None:
    """Set the `squares` and uint32 `keys` of `point_count` points, with columns `pitch` apart."""
    words, item_size = (
        ir.VectorType(llvm_ir.INT32, _VECTOR_POINTS),
        llvm_ir.get_byte_size(points.element),
    )
    llvm_ir.store(
        builder, keys.address, ir.VectorType(llvm_ir.INT32, _BATCH_POINTS)([-1] * _BATCH_POINTS)
    )
    with cgutils.for_range_slice(
        builder, llvm_ir.INT64(0), point_count, llvm_ir.INT64(_VECTOR_POINTS)
    ) as (i, _):
        total = cgutils.alloca_once_value(
            builder, ir.VectorType(llvm_ir.DOUBLE, _VECTOR_POINTS)(None)
        )
        with cgutils.for_range(builder, column_count) as loop:
            value = llvm_ir.load(
                builder,
                llvm_ir.add_offsets(builder, query.address, (loop.index, 8)),
                llvm_ir.DOUBLE,
            )
            address = llvm_ir.add_offsets(
                builder,
                points.address,
                (llvm_ir.add_offsets(builder, i, (loop.index, pitch)), item_size),
            )
            column = llvm_ir.load(builder, address, ir.VectorType(points.element, _VECTOR_POINTS))
            add_square(builder, total, column, llvm_ir.splat(builder, value, _VECTOR_POINTS))
        llvm_ir.store(
            builder, llvm_ir.add_offsets(builder, squares.address, (i, 8)), builder.load(total)
        )
        bits = builder.bitcast(builder.load(total), ir.VectorType(llvm_ir.INT64, _VECTOR_POINTS))
        leading = builder.trunc(builder.lshr(bits, bits.type([32] * _VECTOR_POINTS)), words)
        start, end = (
            llvm_ir.splat(builder, builder.trunc(n, llvm_ir.INT32), _VECTOR_POINTS)
            for n in (i, point_count)
        )
        indices = builder.add(start, words(list(range(_VECTOR_POINTS))))
        sort_keys = builder.or_(
            builder.and_(leading, words([-_BATCH_POINTS] * _VECTOR_POINTS)), indices
        )
        is_past = builder.sext(builder.icmp_signed(">=", indices, end), words)
        llvm_ir.store(
            builder,
            llvm_ir.add_offsets(builder, keys.address, (i, 4)),
            builder.or_(sort_keys, is_past),
        )


@define_intrinsic(types.int64)
def _find_next_key(builder: Any, keys: ArrayOperand, last: Int64) -> Any:
    """Return the smallest key above `last`. Subtracting it wraps the other keys to the largest
    values."""
    words = ir.VectorType(llvm_ir.INT32, _BATCH_POINTS)
    floor = builder.trunc(builder.add(last, llvm_ir.INT64(1)), llvm_ir.INT32)
    above = builder.sub(
        llvm_ir.load(builder, keys.address, words), llvm_ir.splat(builder, floor, _BATCH_POINTS)
    )
    function_type, name = (
        ir.FunctionType(llvm_ir.INT32, [words]),
        f"llvm.vector.reduce.umin.v{_BATCH_POINTS}i32",
    )
    minimum = builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), [above]
    )
    return builder.zext(builder.add(minimum, floor), llvm_ir.INT64)
