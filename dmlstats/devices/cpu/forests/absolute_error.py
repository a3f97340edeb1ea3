"""The absolute error criterion, whose medians need the rows and not only their histograms."""

import numpy as np

from dmlstats.devices.cpu.forests.node_sums import get_target_range
from dmlstats.devices.cpu.forests.records import NodeRows, Pointer, Scratch, exact_subroutine
from dmlstats.devices.kernel_api.forests import BIN_COUNT, Record


@exact_subroutine
def set_median(
    settings: Record, node: Record, rows: NodeRows, value: Pointer, target_order: np.ndarray
) -> None:
    """Set the node's value and impurity, and `target_order[t]` to its rows sorted by target t."""
    error, targets = 0.0, np.empty(rows.row_count)
    for t in range(settings.target_count):
        for i in range(rows.row_count):
            targets[i] = rows.targets[i * settings.target_count + t]
        order = np.argsort(targets)
        rank, weight = 0, rows.weights[order[0]]
        while 2 * weight < node.weight:
            rank += 1
            weight += rows.weights[order[rank]]
        value[t] = (targets[order[rank]] + targets[order[rank + (2 * weight == node.weight)]]) / 2
        for i in range(rows.row_count):
            target_order[t, i] = order[i]
            error += rows.weights[i] * abs(targets[i] - value[t])
        value[t] = min(max(value[t], node.lower_bound), node.upper_bound)
    node.impurity = error / node.weight * settings.impurity_scale


@exact_subroutine
def score_absolute_errors(
    settings: Record,
    scratch: Scratch,
    rows: NodeRows,
    target_order: np.ndarray,
    feature: int,
    bin_count: int,
) -> None:
    """Set `bin_scores[i]` to minus the children's errors, if `bin_order[: i + 1]` goes left."""
    row_count, target_count = rows.row_count, settings.target_count
    first_of_bin = np.empty(BIN_COUNT, np.int64)
    # By rank from 1: the next row of the same bin, and the neighbors among the remaining rows.
    links = np.empty((3, row_count + 2), np.int64)
    weights, amounts = np.empty(row_count + 1), np.empty(row_count + 1)
    for i in range(bin_count):
        scratch.bin_scores[i] = 0
    for t in range(target_count):
        for i in range(bin_count):
            first_of_bin[scratch.bin_order[i]] = 0
        for rank in range(1, row_count + 1):
            i = target_order[t, rank - 1]
            weights[rank], amounts[rank] = rows.weights[i], rows.amounts[i * target_count + t]
            index = rows.bins[rows.indices[i] * settings.feature_count + feature]
            links[0, rank], first_of_bin[index] = first_of_bin[index], rank
        length = get_target_range(settings, scratch.extremes, t)[1]
        for side in range(2):
            _subtract_errors(
                scratch, first_of_bin, links, weights, amounts, bin_count, side, length
            )


@exact_subroutine
def _subtract_errors(
    scratch: Scratch,
    first_of_bin: np.ndarray,
    links: np.ndarray,
    weights: np.ndarray,
    amounts: np.ndarray,
    bin_count: int,
    is_right: int,
    length: float,
) -> None:
    """Score one child of every split, by removing one bin after another from a sorted list."""
    weight = total = lower_weight = lower_sum = 0.0
    for rank in range(1, len(weights)):
        links[1, rank], links[2, rank] = rank - 1, rank + 1
        weight, total = weight + weights[rank], total + amounts[rank]
    median, links[2, 0] = 0, 1  # `lower_weight` and `lower_sum` cover the ranks up to `median`.
    for step in range(bin_count - 1):
        last = step if is_right else bin_count - 2 - step
        rank = first_of_bin[scratch.bin_order[last + 1 - is_right]]
        while rank:
            previous, following = links[1, rank], links[2, rank]
            links[2, previous], links[1, following] = following, previous
            weight, total = weight - weights[rank], total - amounts[rank]
            if rank <= median:
                lower_weight, lower_sum = lower_weight - weights[rank], lower_sum - amounts[rank]
            median, rank = previous if rank == median else median, links[0, rank]
        while 2 * lower_weight < weight:
            median = links[2, median]
            lower_weight, lower_sum = lower_weight + weights[median], lower_sum + amounts[median]
        while 2 * (lower_weight - weights[median]) >= weight:
            lower_weight, lower_sum = lower_weight - weights[median], lower_sum - amounts[median]
            median = links[1, median]
        center = amounts[median] / weights[median]
        error = center * (2 * lower_weight - weight) + total - 2 * lower_sum
        scratch.bin_scores[last] -= length * error
        upper = links[2, median] if 2 * lower_weight == weight else median
        middle = (center + amounts[upper] / weights[upper]) / 2
        scratch.bin_scores[(1 + is_right) * BIN_COUNT + last] = middle
