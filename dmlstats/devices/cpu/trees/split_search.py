"""The best split of each node, from its cumulative histogram."""

from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import (
    nonallocating_kernel,
    strict_lazy_subroutine,
    strict_subroutine,
)
from dmlstats.devices.cpu.threads import run_on_threads
from dmlstats.devices.kernel_api.trees import (
    MIN_CATEGORY_SUPPORT,
    MIN_HESSIAN,
    MISSING_BIN,
    HistogramLayout,
    SplitRules,
)

_MIN_CELLS_PER_THREAD = 2**14


def find_splits(
    histograms: np.ndarray,
    layout: HistogramLayout,
    rules: SplitRules,
    nodes: np.ndarray,
    pairs: np.ndarray,
    is_allowed: np.ndarray,
    thread_count: int,
) -> None:
    useful_count = min(len(pairs), 1 + len(pairs) * histograms.shape[2] // _MIN_CELLS_PER_THREAD)
    thread_count = min(thread_count, useful_count)
    scratch = np.empty((thread_count, 4, MISSING_BIN + 1))
    orders = np.empty((thread_count, MISSING_BIN + 1), np.int64)
    run_on_threads(
        _search_pairs, thread_count, histograms, *layout, tuple(rules), nodes, pairs, is_allowed,
        scratch, orders,
    )  # fmt: skip


@strict_subroutine
def compute_node_value(
    gradient: float, hessian: float, l2_regularization: float, lower: float, upper: float
) -> float:
    value = -gradient / (hessian + l2_regularization + 1e-15)
    value = lower if value < lower else value
    return upper if value > upper else value


@nonallocating_kernel
def _search_pairs(
    thread: int,
    thread_count: int,
    histograms: np.ndarray,
    starts: np.ndarray,
    is_categorical: np.ndarray,
    monotonic_signs: np.ndarray,
    rules: tuple[float, float, float, float],
    nodes: np.ndarray,
    pairs: np.ndarray,
    is_allowed: np.ndarray,
    scratch: np.ndarray,
    orders: np.ndarray,
) -> None:
    """Go through a pair column by column, so that its cells are read from memory once."""
    candidates, gains, order = scratch[thread], scratch[thread, 3], orders[thread]
    for i in range(thread, len(pairs), thread_count):
        built = histograms[nodes[pairs[i, 0]].slot]
        for column in range(len(starts) - 1):
            start, stop = starts[column], starts[column + 1]
            for side in range(2):
                if pairs[i, side] < 0 or not nodes[pairs[i, side]].is_splittable:
                    continue
                node = nodes[pairs[i, side]]
                cells = histograms[node.slot]
                if side == 1:
                    for channel in range(3):
                        for cell in range(np.uint64(start), np.uint64(stop)):
                            cells[channel, cell] -= built[channel, cell]
                if column == 0:
                    node.gain = 0.0
                if len(is_allowed) and not is_allowed[i, side, column]:
                    continue
                if is_categorical[column]:
                    _search_categories(
                        cells, start, stop, column, rules, node, candidates, order, gains
                    )
                else:
                    sign = monotonic_signs[column]
                    _search_thresholds(cells, start, stop, column, sign, rules, node, gains)


@strict_subroutine
def _search_thresholds(
    cells: np.ndarray,
    start: int,
    stop: int,
    column: int,
    sign: int,
    rules: tuple[float, float, float, float],
    node: Any,
    gains: np.ndarray,
) -> None:
    has_missing = cells[2, stop - 1] > cells[2, stop - 2]
    for missing_goes_left in range(1 + has_missing):
        extra = (
            (cells[0, stop - 1] - cells[0, stop - 2]) * missing_goes_left,
            (cells[1, stop - 1] - cells[1, stop - 2]) * missing_goes_left,
            (cells[2, stop - 1] - cells[2, stop - 2]) * missing_goes_left,
        )
        count = stop - start - 1 - missing_goes_left
        best = _improve_split(cells, start, count, extra, sign, rules, node, gains)
        if best >= 0:
            node.column, node.bin = column, best
            for byte in range(32):
                node.left_bins[byte] = (1 << min(max(best + 1 - 8 * byte, 0), 8)) - 1
            node.left_bins[MISSING_BIN >> 3] |= missing_goes_left << (MISSING_BIN & 7)


@strict_lazy_subroutine
def _search_categories(
    cells: np.ndarray,
    start: int,
    stop: int,
    column: int,
    rules: tuple[float, float, float, float],
    node: Any,
    candidates: np.ndarray,
    order: np.ndarray,
    gains: np.ndarray,
) -> None:
    gradient_unit, hessian_unit = rules[0], rules[1]
    rows_per_hessian, means, used_count = node.sums[2] / (node.sums[1] * hessian_unit), gains, 0
    for index in range(stop - start):
        hessian = _get_bin_sum(cells, 1, start, index) * hessian_unit
        if hessian * rows_per_hessian >= MIN_CATEGORY_SUPPORT:
            gradient = _get_bin_sum(cells, 0, start, index) * gradient_unit
            mean, position = gradient / (hessian + MIN_CATEGORY_SUPPORT), used_count
            while position and means[position - 1] > mean:
                means[position], order[position] = means[position - 1], order[position - 1]
                position -= 1
            means[position], order[position] = mean, index
            used_count += 1
    if used_count < 2:
        return
    for is_reversed in range(2):
        first, step = (used_count - 1, -1) if is_reversed else (0, 1)
        count = (used_count + 1) // 2 - is_reversed
        for channel in range(3):
            total = 0.0
            for i in range(count):
                total += _get_bin_sum(cells, channel, start, order[first + step * i])
                candidates[channel, i] = total
        # A literal 0 would compile the subroutine a second time.
        zero, no_sign = np.int64(0), np.int8(0)
        best = _improve_split(candidates, zero, count, (0.0, 0.0, 0.0), no_sign, rules, node, gains)
        if best >= 0:
            node.column, node.bin = column, 0
            node.left_bins[:] = 0
            for i in range(best + 1):
                index = order[first + step * i]
                index = MISSING_BIN if index == stop - start - 1 else index
                node.left_bins[index >> 3] |= 1 << (index & 7)


@strict_subroutine
def _get_bin_sum(cells: np.ndarray, channel: int, start: int, index: int) -> float:
    return cells[channel, start + index] - (cells[channel, start + index - 1] if index else 0.0)


@strict_subroutine
def _improve_split(
    cells: np.ndarray,
    start: int,
    count: int,
    extra: tuple[float, float, float],
    sign: int,
    rules: tuple[float, float, float, float],
    node: Any,
    gains: np.ndarray,
) -> int:
    """Try the left sums `cells[:, start + i] + extra`. Return the i that beats the node, or -1."""
    gradient_unit, hessian_unit, l2_regularization, min_rows = rules
    gradient, hessian, row_count = node.sums[0], node.sums[1], node.sums[2]
    lower, upper, best_gain = node.lower, node.upper, node.gain
    node_loss = gradient * gradient_unit * node.value
    if lower == -np.inf and upper == np.inf:
        # Most columns cannot win, which a bound without divisions shows. It is in quantized units.
        offset = (l2_regularization + 1e-15) / hessian_unit
        bound = (best_gain - node_loss) / gradient_unit * hessian_unit / gradient_unit * (1 - 1e-9)
        candidate_count = 0
        for i in range(np.uint64(count)):
            cell = np.uint64(start) + i
            left_sum, left_curvature = cells[0, cell] + extra[0], cells[1, cell] + extra[1]
            right_sum, right_curvature = gradient - left_sum, hessian - left_curvature + offset
            left_curvature += offset
            score = left_sum * left_sum * right_curvature + right_sum * right_sum * left_curvature
            left_rows = cells[2, cell] + extra[2]
            has_rows = (left_rows >= min_rows) & (left_rows <= row_count - min_rows)
            is_worse = score < bound * left_curvature * right_curvature
            candidate_count += has_rows > is_worse
        if candidate_count == 0:
            return -1
    better_count = 0
    for i in range(np.uint64(count)):
        cell = np.uint64(start) + i
        left_gradient, left_hessian = cells[0, cell] + extra[0], cells[1, cell] + extra[1]
        left_rows = cells[2, cell] + extra[2]
        right_gradient = (gradient - left_gradient) * gradient_unit
        right_hessian = (hessian - left_hessian) * hessian_unit
        left_gradient, left_hessian = left_gradient * gradient_unit, left_hessian * hessian_unit
        left = compute_node_value(left_gradient, left_hessian, l2_regularization, lower, upper)
        right = compute_node_value(right_gradient, right_hessian, l2_regularization, lower, upper)
        is_valid = (
            (left_rows >= min_rows)
            & (left_rows <= row_count - min_rows)
            & (left_hessian >= MIN_HESSIAN)
            & (right_hessian >= MIN_HESSIAN)
            & ((right - left) * sign >= 0)
        )
        gain = node_loss - left_gradient * left - right_gradient * right
        gains[i] = gain = gain if is_valid else 0.0
        better_count += gain > best_gain
    if better_count == 0:
        return -1
    best = 0
    for index in range(count):
        if gains[index] > best_gain:
            best, best_gain = index, gains[index]
    node.gain = best_gain
    for channel in range(3):
        node.left_sums[channel] = cells[channel, start + best] + extra[channel]
    return best
