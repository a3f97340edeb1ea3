"""Brute-force search: a float32 product prefilters all pairs, and the exact distance decides.

With a = query − center and b = point − center, a point is within the squared distance T only if
|b|²/2 − a·b ≤ (T − |a|²)/2. Rounding changes the left side by less than 1.5 (p + 4) · 2⁻²⁴ times
|a|² + |b|², so both norms are reduced by a larger fraction. No neighbor can then be lost: data
that float32 cannot resolve only has more candidates.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    ArrayOperand,
    Int64,
    define_intrinsic,
    kernel,
)
from dmlstats.devices.cpu.codegen.simd import (
    clear_lowest_bit,
    count_trailing_zeros,
    get_row_pointer,
)
from dmlstats.devices.cpu.neighbors.heap import (
    compute_squared_distance,
    replace_heap_root,
    sort_heap,
)

# The sums of a block of points with two vectors of queries fill 3/4 of the registers.
BLOCK_POINTS = 3 * VECTOR_REGISTERS // 8
GROUP_QUERIES = 2 * VECTOR_BYTES // 4
# A tile of points and a group of queries share the L1 cache.
_TILE_BYTES = 12 * 1024
# Up to this many queries, the exact distances cost less than one group's products.
_MAX_UNFILTERED_QUERIES = 3
_SAMPLE_SIZE = 8
# The range of squared norms in which the float32 error bound holds.
MIN_SQUARE, MAX_SQUARE = 1e-30, 1e30


def search_brute_force(
    points: np.ndarray, queries: np.ndarray, distances: np.ndarray, rows: np.ndarray
) -> None:
    """Push each query's nearest points onto its heap in `distances` and `rows`, and sort the
    heaps."""
    if len(queries) <= _MAX_UNFILTERED_QUERIES:
        _search_unfiltered(points, queries, distances, rows)
        return
    column_count, group_count = points.shape[1], -(-len(queries) // GROUP_QUERIES)
    # Neighbors are near the queries, so centering on their median keeps the relevant norms small.
    center = estimate_median(queries)
    spread = np.abs(points[:: max(1, len(points) // _SAMPLE_SIZE)] - center).max(axis=1)
    scale = choose_scale(np.sort(spread)[len(spread) // 2])
    tile = np.zeros(
        (
            BLOCK_POINTS * max(1, _TILE_BYTES // (4 * BLOCK_POINTS * column_count)),
            column_count + 1,
        ),
        np.float32,
    )
    groups = allocate_aligned_zeros((group_count, column_count + 1, GROUP_QUERIES), np.float32)
    norms, masks = np.empty(len(queries)), np.empty((1, BLOCK_POINTS), np.int64)
    factors = scale, compute_error_margin(column_count)
    _search_prefiltered(
        points, queries, center, *factors, tile, groups, norms, masks, distances, rows
    )


def estimate_median(rows: np.ndarray) -> np.ndarray:
    sample = np.sort(rows[:: max(1, len(rows) // _SAMPLE_SIZE)], axis=0)
    return sample[len(sample) // 2]


def choose_scale(distance: float) -> float:
    """Return a power of two that scales `distance` to about 1."""
    return 2.0 ** -min(max(math.frexp(distance)[1], -400), 400)


def compute_error_margin(column_count: int) -> float:
    """Return the fraction by which the prefilter reduces the squared norms."""
    return (column_count + 8) * 2.0**-22


@kernel
def _search_unfiltered(
    points: np.ndarray, queries: np.ndarray, distances: np.ndarray, rows: np.ndarray
) -> None:
    k = distances.shape[1]
    for row in range(len(points)):
        for query in range(len(queries)):
            distance = compute_squared_distance(points, row, queries, query)
            if distance < distances[query, 0]:
                replace_heap_root(
                    get_row_pointer(distances, query),
                    get_row_pointer(rows, query),
                    k,
                    distance,
                    row,
                )
    for query in range(len(queries)):
        sort_heap(get_row_pointer(distances, query), get_row_pointer(rows, query), k)


@kernel
def _search_prefiltered(
    points: np.ndarray,
    queries: np.ndarray,
    center: np.ndarray,
    scale: float,
    error_margin: float,
    tile: np.ndarray,
    groups: np.ndarray,
    norms: np.ndarray,
    masks: np.ndarray,
    distances: np.ndarray,
    rows: np.ndarray,
) -> None:
    """`tile[r]` holds b and then |b|²/2; `groups[g, :, lane]` holds −a and then its limit."""
    (point_count, column_count), k = points.shape, distances.shape[1]
    for query in range(len(queries)):
        norm = 0.0
        for j in range(column_count):
            value = (center[j] - queries[query, j]) * scale
            groups[query // GROUP_QUERIES, j, query % GROUP_QUERIES] = value
            norm += value * value
        norms[query] = (1 - error_margin) * norm if norm < MAX_SQUARE else -np.inf
        radius = distances[query, 0] * (scale * scale * (1 + error_margin)) + MIN_SQUARE
        limit = (radius - norms[query]) / 2
        groups[query // GROUP_QUERIES, column_count, query % GROUP_QUERIES] = limit
    for lane in range(len(queries) - GROUP_QUERIES * (len(groups) - 1), GROUP_QUERIES):
        groups[len(groups) - 1, column_count, lane] = -np.inf
    for start in range(0, point_count, len(tile)):
        row_count = min(len(tile), point_count - start)
        for r in range(row_count):
            point, shifted, square = (
                get_row_pointer(points, start + r),
                get_row_pointer(tile, r),
                np.float32(0),
            )
            for j in range(column_count):
                rounded = np.float32((point[j] - center[j]) * scale)
                shifted[j] = rounded
                square += rounded * rounded
            shifted[column_count] = (
                (1 - error_margin) * square / 2 if square < MAX_SQUARE else np.nan
            )
        for group in range(len(groups)):
            for block_start in range(0, row_count, BLOCK_POINTS):
                if not prefilter_block(tile, block_start, groups, group, column_count, masks):
                    continue
                for r in range(min(BLOCK_POINTS, row_count - block_start)):
                    row, mask = start + block_start + r, masks[0, r]
                    while mask:
                        lane = count_trailing_zeros(mask)
                        mask = clear_lowest_bit(mask)
                        query = group * GROUP_QUERIES + lane
                        if query >= len(queries):
                            break
                        heap = get_row_pointer(distances, query)
                        distance = compute_squared_distance(points, row, queries, query)
                        if distance < heap[0]:
                            replace_heap_root(heap, get_row_pointer(rows, query), k, distance, row)
                            radius = heap[0] * (scale * scale * (1 + error_margin)) + MIN_SQUARE
                            # Later rows lose ties, so no row can replace one of k exact duplicates.
                            limit = (radius - norms[query]) / 2 if heap[0] else -np.inf
                            groups[group, column_count, lane] = limit
    for query in range(len(queries)):
        sort_heap(get_row_pointer(distances, query), get_row_pointer(rows, query), k)


@define_intrinsic(types.boolean)
def prefilter_block(
    builder: Any,
    tile: ArrayOperand,
    block_start: Int64,
    groups: ArrayOperand,
    group: Int64,
    column_count: Int64,
    masks: ArrayOperand,
) -> Any:
    """Return whether a block of points holds a candidate for any query of a group.

    If so, `masks` has a bit for each such pair. A NaN makes a candidate.
    """
    vector = ir.VectorType(tile.element, GROUP_QUERIES)

    def load_point_value(r: int, j: ir.Value) -> ir.Value:
        address = llvm_ir.add_offsets(
            builder, tile.address, (block_start, tile.pitch), (r, tile.pitch), (j, 4)
        )
        return llvm_ir.splat(builder, llvm_ir.load(builder, address, tile.element), GROUP_QUERIES)

    def load_query_values(j: ir.Value) -> ir.Value:
        address = llvm_ir.add_offsets(
            builder, groups.address, (group, groups.pitch), (j, 4 * GROUP_QUERIES)
        )
        return llvm_ir.load(builder, address, vector)

    sums = [
        cgutils.alloca_once_value(builder, load_point_value(r, column_count))
        for r in range(BLOCK_POINTS)
    ]
    with cgutils.for_range(builder, column_count) as loop:
        queries = load_query_values(loop.index)
        for r, total in enumerate(sums):
            llvm_ir.add_product(builder, total, load_point_value(r, loop.index), queries)
    limits = load_query_values(column_count)
    tests = [builder.fcmp_unordered("<=", builder.load(total), limits) for total in sums]
    bits = ir.IntType(GROUP_QUERIES)
    has_candidate = builder.icmp_unsigned(
        "!=", builder.bitcast(reduce(builder.or_, tests), bits), bits(0)
    )
    with builder.if_then(has_candidate, likely=False):
        for r, test in enumerate(tests):
            mask = builder.zext(builder.bitcast(test, bits), llvm_ir.INT64)
            llvm_ir.store(builder, llvm_ir.add_offsets(builder, masks.address, (r, 8)), mask)
    return has_candidate
