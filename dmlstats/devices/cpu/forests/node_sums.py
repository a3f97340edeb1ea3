"""The sums over a node's rows: its extremes, totals and histograms, and its value from those."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import ArrayOperand, Float64, Int64, define_intrinsic
from dmlstats.devices.cpu.forests.records import (
    NodeRows,
    Pointer,
    Scratch,
    compute_log,
    compute_x_log_x,
    exact_kernel,
    exact_subroutine,
)
from dmlstats.devices.kernel_api.forests import BIN_COUNT, BITMAP_WORDS, ENTROPY, POISSON, Record

# With fewer rows, marking their bins costs less than looking at every cell.
MAX_MARKED_ROWS = 160
_PREFETCH_ROWS = 16
# A smaller range of targets has no finite reciprocal.
_MIN_RANGE = 1e-300


@define_intrinsic(types.void)
def _add_pair(builder: Any, cells: ArrayOperand, index: Int64, a: Float64, b: Float64) -> None:
    """Add `a` to `cells[index]` and `b` to the next value, in one vector operation."""
    address = llvm_ir.add_offsets(builder, cells.address, (index, 8))
    pair = builder.insert_element(llvm_ir.splat(builder, a, 2), b, llvm_ir.INT32(1))
    old = llvm_ir.load(builder, address, ir.VectorType(llvm_ir.DOUBLE, 2))
    llvm_ir.store(builder, address, builder.fadd(old, pair))


@define_intrinsic(types.void)
def prefetch_byte(builder: Any, values: ArrayOperand, index: Int64) -> None:
    llvm_ir.prefetch(builder, builder.add(values.address, index))


@exact_subroutine
def find_extremes(settings: Record, rows: NodeRows, extremes: Pointer) -> float:
    """Set the targets' minima and maxima, and return the rows' weight."""
    target_count, weight = settings.target_count, 0.0
    for t in range(target_count):
        low, high, weight = np.inf, -np.inf, 0.0
        for i in range(rows.row_count):
            target = rows.targets[i * target_count + t]
            low, high = target if target < low else low, target if target > high else high
            weight += rows.weights[i]
        extremes[t], extremes[target_count + t] = low, high
    return weight


@exact_subroutine
def get_target_range(settings: Record, extremes: Pointer, target: int) -> tuple[float, float]:
    """Return the origin and the length of the range that the node maps to [0, 1]."""
    origin = 0.0 if settings.criterion == POISSON else extremes[target]
    return origin, max(extremes[settings.target_count + target] - origin, _MIN_RANGE)


@exact_subroutine
def sum_channels(
    settings: Record, rows: NodeRows, extremes: Pointer, node_weight: float, totals: Pointer
) -> None:
    """Set the rows' `amounts` and `totals`. The weight and extremes are those of the whole node."""
    target_count, width = settings.target_count, settings.cell_width
    if settings.is_one_hot:
        for k in range(settings.channel_count):
            totals[1 + k] = 0
        for i in range(rows.row_count):
            for j in range(i * target_count, (i + 1) * target_count):
                rows.amounts[j] = rows.weights[i]
                totals[1 + int(rows.targets[j])] += rows.weights[i]
        return
    # Adding and subtracting this rounds to a grid on which sums up to the node's weight are exact.
    rounder = 4 * node_weight
    for t in range(target_count):
        origin, length = get_target_range(settings, extremes, t)
        inverse, total, impurity_total = 1 / length, 0.0, 0.0
        for i in range(rows.row_count):
            fraction = (rows.targets[i * target_count + t] - origin) * inverse
            amount = rows.weights[i] * fraction
            factor = (
                compute_log(max(fraction, _MIN_RANGE))
                if settings.criterion == POISSON
                else fraction
            )
            impurity_total += amount * factor + rounder - rounder
            rows.amounts[i * target_count + t] = amount = amount + rounder - rounder
            total += amount
        totals[1 + t], totals[width + t] = total, impurity_total


@exact_subroutine
def compute_log_likelihood(
    settings: Record, scratch: Scratch, sums: Pointer, first: int, weight: float
) -> float:
    """Return the entropy or Poisson criterion's score of the channel sums from `sums[first]` on."""
    score = 0.0
    if settings.criterion == POISSON:
        for k in range(settings.channel_count):
            total = sums[first + k]
            score += scratch.scales[k] * total * compute_log(max(total / weight, _MIN_RANGE))
        return score
    for k in range(settings.channel_count):
        score += compute_x_log_x(scratch, sums[first + k])
    if not settings.is_one_hot:
        score += compute_x_log_x(scratch, weight - sums[first])
    return score - settings.target_count * compute_x_log_x(scratch, weight)


@exact_subroutine
def set_value(settings: Record, scratch: Scratch, node: Record, value: Pointer) -> None:
    """Set the node's value and impurity, and the channels' scales, from its extremes and totals."""
    totals, weight, impurity = scratch.totals, node.weight, 0.0
    for k in range(settings.channel_count):
        value[k] = second_moment = mean = totals[1 + k] / weight
        if not settings.is_one_hot:
            origin, length = get_target_range(settings, scratch.extremes, k)
            is_constant = scratch.extremes[k] == scratch.extremes[settings.target_count + k]
            unbounded = scratch.extremes[k] if is_constant else origin + length * mean
            value[k] = min(max(unbounded, node.lower_bound), node.upper_bound)
            scratch.scales[k] = length if settings.criterion == POISSON else length * length
            second_moment = totals[settings.cell_width + k] / weight
        if settings.criterion != ENTROPY:
            squared_mean = 0 if settings.criterion == POISSON else mean * mean
            impurity += scratch.scales[k] * (second_moment - squared_mean)
    if settings.criterion == ENTROPY or settings.criterion == POISSON:
        impurity -= compute_log_likelihood(settings, scratch, totals, np.int64(1), weight) / weight
    node.impurity = max(impurity, 0.0) * settings.impurity_scale


@exact_kernel
def is_splittable(settings: Record, node: Record, extremes: Pointer) -> bool:
    is_constant = True
    for t in range(settings.target_count):
        is_constant &= extremes[t] == extremes[settings.target_count + t]
    return (
        not is_constant
        and node.depth < settings.max_depth
        and node.row_count >= settings.min_samples_split
        and node.weight >= 2 * settings.min_leaf_weight
    )


@exact_subroutine
def fill_histograms(
    settings: Record, rows: NodeRows, features: Pointer, start: int, stop: int, out: Pointer
) -> None:
    """Add the rows to the histograms of `features[start:stop]`, which are consecutive in `out`."""
    width, target_count, count_offset = (
        settings.cell_width, settings.target_count, settings.count_offset,
    )  # fmt: skip
    row_length, has_one_sum = settings.feature_count, settings.channel_count == 1
    for i in range(rows.row_count):
        ahead = rows.indices[min(i + _PREFETCH_ROWS, rows.row_count - 1)] * row_length
        prefetch_byte(rows.bins, ahead)
        prefetch_byte(rows.bins, ahead + row_length - 1)
        row, weight = rows.indices[i] * row_length, rows.weights[i]
        if width == 2:
            amount = rows.amounts[i]
            for j in range(stop - start):
                cell = j * BIN_COUNT + rows.bins[row + features[start + j]]
                _add_pair(out, 2 * cell, weight, amount)
            continue
        amount = rows.amounts[i * target_count]
        channel = 1 + int(rows.targets[i * target_count]) if settings.is_one_hot else 1
        for j in range(stop - start):
            cell = (j * BIN_COUNT + rows.bins[row + features[start + j]]) * width
            if has_one_sum:
                _add_pair(out, cell, weight, amount)
            else:
                out[cell] += weight
                out[cell + channel] += amount
            if count_offset:
                out[cell + count_offset] += 1
        for t in range(1, target_count):
            amount = rows.amounts[i * target_count + t]
            channel = 1 + (int(rows.targets[i * target_count + t]) if settings.is_one_hot else t)
            for j in range(stop - start):
                cell = (j * BIN_COUNT + rows.bins[row + features[start + j]]) * width
                out[cell + channel] += amount


@exact_subroutine
def mark_bins(
    settings: Record, rows: NodeRows, features: Pointer, start: int, stop: int, bitmaps: Pointer
) -> None:
    """Set the bit of each bin that the rows have. Listing those bits then sorts the bins."""
    for i in range(rows.row_count):
        row = rows.indices[i] * settings.feature_count
        for j in range(stop - start):
            index = rows.bins[row + features[start + j]]
            bitmaps[j * BITMAP_WORDS + (index >> 6)] |= np.uint64(1) << np.uint64(index & 63)
