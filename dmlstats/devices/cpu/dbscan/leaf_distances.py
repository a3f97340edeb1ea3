"""Minkowski distances between the points and boxes of k-d trees with full leaves.

A distance is compared as its key: Σ |difference| ** power, or the largest difference for ∞. Every
key is summed in float64 in column order, with no step fused. Rounding is monotonic, so a box's key
bounds those of its points exactly. A mask has one bit for each of a leaf's 64 points.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Float64,
    Int64,
    define_intrinsic,
    strict_subroutine,
)
from dmlstats.devices.cpu.neighbors.heap import STRICT_FLAGS
from dmlstats.devices.cpu.neighbors.kd_tree import LEAF_ROWS

# Enough independent sums to hide the latency of an addition.
_VECTOR_POINTS = 16


class Ball(NamedTuple):
    """A neighborhood: the points whose key, for a Minkowski `power`, is at most `limit`."""

    column_count: int
    power: float
    limit: float


@strict_subroutine
def compare_boxes(
    pair: Any, child: int, other_pair: Any, other_child: int, ball: Ball
) -> tuple[bool, bool]:
    """Return whether any and whether all points of two boxes can be neighbors.

    A pair points to a row of `KdTree.boxes`.
    """
    min_key = max_key = 0.0
    for j in range(0, 4 * ball.column_count, 4):
        low, high = pair[j + child], pair[j + 2 + child]
        other_low, other_high = other_pair[j + other_child], other_pair[j + 2 + other_child]
        gap = max(low - other_high, other_low - high, 0.0)
        span = max(high - other_low, other_high - low)
        if ball.power == 2:
            min_key, max_key = min_key + gap * gap, max_key + span * span
        elif ball.power == 1:
            min_key, max_key = min_key + gap, max_key + span
        elif ball.power == np.inf:
            min_key, max_key = max(min_key, gap), max(max_key, span)
        else:
            min_key, max_key = min_key + gap**ball.power, max_key + span**ball.power
    return min_key <= ball.limit, max_key <= ball.limit


@strict_subroutine
def find_near_point(leaf: Any, other_leaf: Any, index: int, ball: Ball) -> int:
    """Return the mask of a leaf's neighbors of the point `index` of `other_leaf`."""
    return _compare_with_point(leaf, other_leaf, index, ball.column_count, ball.power, ball.limit)


@strict_subroutine
def find_near_box(leaf: Any, pair: Any, child: int, ball: Ball) -> int:
    """Return the mask of a leaf's points that can have a neighbor in a box."""
    return _compare_with_box(leaf, pair, child, ball.column_count, ball.power, ball.limit)


def _load_splat(builder: Any, array: ArrayOperand, *steps: tuple[Any, int]) -> ir.Value:
    address = llvm_ir.add_offsets(builder, array.address, *steps)
    return llvm_ir.splat(builder, llvm_ir.load(builder, address, llvm_ir.DOUBLE), _VECTOR_POINTS)


def _select_first(builder: Any, test: str, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(test, first, second), first, second)


@define_intrinsic(types.int64)
def _compare_with_point(
    builder: Any,
    leaf: ArrayOperand,
    other_leaf: ArrayOperand,
    index: Int64,
    column_count: Int64,
    power: Float64,
    limit: Float64,
) -> Any:
    def load_coordinate(j: ir.Value, _: ir.Value) -> ir.Value:
        return _load_splat(builder, other_leaf, (j, 8 * LEAF_ROWS), (index, 8))

    return _emit_comparison(builder, leaf, load_coordinate, column_count, power, limit)


@define_intrinsic(types.int64)
def _compare_with_box(
    builder: Any,
    leaf: ArrayOperand,
    pair: ArrayOperand,
    child: Int64,
    column_count: Int64,
    power: Float64,
    limit: Float64,
) -> Any:
    def clip_values(j: ir.Value, values: ir.Value) -> ir.Value:
        for side, test in enumerate("><"):
            bound = _load_splat(builder, pair, (j, 32), (side, 16), (child, 8))
            values = _select_first(builder, test, bound, values)
        return values

    return _emit_comparison(builder, leaf, clip_values, column_count, power, limit)


def _emit_comparison(
    builder: Any,
    leaf: ArrayOperand,
    get_target: Callable[[ir.Value, ir.Value], ir.Value],
    column_count: ir.Value,
    power: ir.Value,
    limit: ir.Value,
) -> ir.Value:
    """Return the mask of a leaf's points within `limit` of `get_target(column, their values)`."""
    vector = ir.VectorType(llvm_ir.DOUBLE, _VECTOR_POINTS)
    mask = cgutils.alloca_once_value(builder, llvm_ir.INT64(0))

    def call_intrinsic(name: str, *operands: ir.Value) -> ir.Value:
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * len(operands)),
            f"llvm.{name}.v{_VECTOR_POINTS}f64",
        )
        return builder.call(function, operands, fastmath=STRICT_FLAGS)

    def add_term(known_power: float | None, key: ir.Value, difference: ir.Value) -> ir.Value:
        if known_power == 2:
            term = builder.fmul(difference, difference, flags=STRICT_FLAGS)
        else:
            term = call_intrinsic("fabs", difference)
        if known_power is None:
            term = call_intrinsic("pow", term, llvm_ir.splat(builder, power, _VECTOR_POINTS))
        if known_power == np.inf:
            return _select_first(builder, ">", term, key)
        return builder.fadd(key, term, flags=STRICT_FLAGS)

    def emit_loops(known_power: float | None) -> None:
        bounds = map(llvm_ir.INT64, (0, LEAF_ROWS, _VECTOR_POINTS))
        with cgutils.for_range_slice(builder, *bounds) as (i, _):
            key = cgutils.alloca_once_value(builder, vector(None))
            with cgutils.for_range(builder, column_count) as loop:
                steps = (loop.index, 8 * LEAF_ROWS), (i, 8)
                values = llvm_ir.load(
                    builder, llvm_ir.add_offsets(builder, leaf.address, *steps), vector
                )
                target = get_target(loop.index, values)
                difference = builder.fsub(values, target, flags=STRICT_FLAGS)
                builder.store(add_term(known_power, builder.load(key), difference), key)
            limits = llvm_ir.splat(builder, limit, _VECTOR_POINTS)
            is_near = builder.fcmp_ordered("<=", builder.load(key), limits)
            bits = builder.zext(builder.bitcast(is_near, ir.IntType(_VECTOR_POINTS)), llvm_ir.INT64)
            builder.store(builder.or_(builder.load(mask), builder.shl(bits, i)), mask)

    def emit_branches(powers: tuple[float, ...]) -> None:
        if not powers:
            return emit_loops(None)
        is_match = builder.fcmp_ordered("==", power, llvm_ir.DOUBLE(powers[0]))
        with builder.if_else(is_match) as (matched, unmatched):
            with matched:
                emit_loops(powers[0])
            with unmatched:
                return emit_branches(powers[1:])

    emit_branches((2.0, 1.0, np.inf))
    return builder.load(mask)
