"""The search for a node's best split in its histograms."""

import numpy as np

from dmlstats.devices.cpu.codegen.simd import clear_lowest_bit, count_trailing_zeros
from dmlstats.devices.cpu.forests.absolute_error import score_absolute_errors
from dmlstats.devices.cpu.forests.node_sums import compute_log_likelihood, get_target_range
from dmlstats.devices.cpu.forests.records import NodeRows, Pointer, Scratch, exact_subroutine
from dmlstats.devices.kernel_api.forests import (
    ABSOLUTE_ERROR,
    BIN_COUNT,
    BITMAP_WORDS,
    CATEGORICAL,
    POISSON,
    SQUARED_ERROR,
    Record,
)
from dmlstats.devices.kernel_api.trees import MISSING_BIN
from dmlstats.devices.tree_ensemble import LEAF


@exact_subroutine
def search_histograms(
    settings: Record,
    scratch: Scratch,
    node: Record,
    left_bins: Pointer | None,
    start: int,
    stop: int,
    is_marked: bool,
    has_varied: bool,
    rows: NodeRows | None,
    target_order: np.ndarray | None,
) -> bool:
    """Improve the node's split with `feature_order[start:stop]`, and clear their histograms.

    Return whether any feature so far has varied in the node. Those after `max_features` count only
    until one has. `node.gain` holds the best score. `left_bins` is None if no feature is
    categorical. Only the absolute error needs `rows` and `target_order`.
    """
    order, width = scratch.bin_order, settings.cell_width
    for j in range(stop - start):
        first = j * BIN_COUNT * width
        count = _list_bins(scratch, j, first, width, is_marked)
        if count > 1 and (start + j < settings.max_features or not has_varied):
            has_varied, feature = True, scratch.feature_order[start + j]
            has_missing, kind = order[count - 1] == MISSING_BIN, scratch.feature_kinds[feature]
            is_categorical = kind == CATEGORICAL
            if left_bins is not None:  # noqa: SIM102  Numba removes the branch for None.
                if is_categorical:
                    _sort_categories(settings, scratch, first, count)
            for is_missing_first in range(1 + (has_missing and not is_categorical)):
                if is_missing_first:
                    for i in range(count - 1, 0, -1):
                        order[i] = order[i - 1]
                    order[0] = MISSING_BIN
                if target_order is not None:
                    score_absolute_errors(settings, scratch, rows, target_order, feature, count)
                direction = 0 if is_categorical else kind
                last = _scan_bins(
                    settings, scratch, node, first, count, is_missing_first, direction
                )
                if last < 0:
                    continue
                node.feature, node.is_categorical = feature, is_categorical
                node.last_left_bin, node.first_right_bin = order[last], order[last + 1]
                if has_missing:
                    node.missing_goes_left = is_missing_first == 1
                if left_bins is not None:  # noqa: SIM102
                    if is_categorical:
                        _set_left_bins(node, order, last, count, left_bins)
        for i in range(count):
            cell = first + order[i] * width
            scratch.histograms[cell] = scratch.histograms[cell + 1] = 0
            for k in range(2, width):
                scratch.histograms[cell + k] = 0
    return has_varied


@exact_subroutine
def finish_split(settings: Record, scratch: Scratch, node: Record) -> None:
    """Convert the best score to a gain, and make the node a leaf if that is too small."""
    if settings.criterion == SQUARED_ERROR:
        gain = node.gain / node.weight * (scratch.scales[0] if settings.channel_count == 1 else 1)
    elif settings.criterion == ABSOLUTE_ERROR:
        gain = node.gain + node.impurity * node.weight / settings.impurity_scale
    else:
        totals, first = scratch.totals, np.int64(1)
        gain = node.gain - compute_log_likelihood(settings, scratch, totals, first, node.weight)
    node.gain = max(gain, 0.0) * settings.impurity_scale
    if node.gain < settings.min_gain:
        node.feature = LEAF


@exact_subroutine
def _list_bins(scratch: Scratch, index: int, first: int, width: int, is_marked: bool) -> int:
    """Write the ascending bins that have rows to `bin_order`, and return their number."""
    count = 0
    if is_marked:
        for w in range(BITMAP_WORDS):
            word = np.int64(scratch.bitmaps[index * BITMAP_WORDS + w])
            scratch.bitmaps[index * BITMAP_WORDS + w] = 0
            while word:
                scratch.bin_order[count] = 64 * w + count_trailing_zeros(word)
                word = clear_lowest_bit(word)
                count += 1
        return count
    for b in range(BIN_COUNT):
        scratch.bin_order[count] = b
        count += scratch.histograms[first + b * width] > 0
    return count


@exact_subroutine
def _scan_bins(
    settings: Record,
    scratch: Scratch,
    node: Record,
    first: int,
    count: int,
    min_last: int,
    direction: int,
) -> int:
    """Return the last left index in `bin_order` of a split that beats `node.gain`, or -1.

    Missing values go to the heavier child, unless the caller knows better.
    """
    cells, width, count_offset = scratch.histograms, settings.cell_width, settings.count_offset
    is_simple = settings.channel_count == 1 and settings.criterion == SQUARED_ERROR
    weight, total, best_score = node.weight, scratch.totals[1], node.gain
    min_weight, min_rows = settings.min_leaf_weight, settings.min_samples_leaf * (count_offset > 0)
    max_rows = node.row_count - min_rows if count_offset else np.inf
    left_weight = left_sum = left_rows = best_weight = best_sum = 0.0
    best_last = -1
    if not is_simple:
        for k in range(settings.channel_count):
            scratch.side_sums[k] = 0
    for last in range(count - 1):
        cell = first + scratch.bin_order[last] * width
        left_weight += cells[cell]
        left_sum += cells[cell + 1]
        left_rows += cells[cell + count_offset]
        right_weight = weight - left_weight
        if is_simple:
            difference = left_sum * right_weight - (total - left_sum) * left_weight
            score = difference * difference / (left_weight * right_weight)
        elif settings.criterion == ABSOLUTE_ERROR:
            score = scratch.bin_scores[last]
        else:
            score = _score_channels(settings, scratch, cell, left_weight, right_weight)
        is_better = (
            (score > best_score)
            & (last >= min_last)
            & (min(left_weight, right_weight) >= min_weight)
            & (left_rows >= min_rows)
            & (left_rows <= max_rows)
        )
        if direction and is_better:
            left, right = _get_child_values(settings, scratch, last, weight, left_weight, left_sum)
            is_better = direction * (right - left) >= 0 and (
                node.lower_bound <= min(left, right) and max(left, right) <= node.upper_bound
            )
        if is_better:
            best_score, best_last, best_weight, best_sum = score, last, left_weight, left_sum
    if best_last >= 0:
        node.gain, node.missing_goes_left = best_score, 2 * best_weight > weight
        if direction:
            left, right = _get_child_values(
                settings, scratch, best_last, weight, best_weight, best_sum
            )
            node.child_bound = (left + right) / 2
    return best_last


@exact_subroutine
def _score_channels(
    settings: Record, scratch: Scratch, cell: int, left_weight: float, right_weight: float
) -> float:
    """Add a cell to the left child's sums, and return the split's score."""
    sums, channel_count, score = scratch.side_sums, settings.channel_count, 0.0
    for k in range(channel_count):
        sums[k] = left = sums[k] + scratch.histograms[cell + 1 + k]
        sums[channel_count + k] = right = scratch.totals[1 + k] - left
        difference = left * right_weight - right * left_weight
        score += difference * difference * scratch.scales[k]
        if settings.criterion == POISSON and min(left, right) <= 0:
            score = np.nan
    if settings.criterion == SQUARED_ERROR or score != score:
        return score / (left_weight * right_weight)
    score = compute_log_likelihood(settings, scratch, sums, np.int64(0), left_weight)
    return score + compute_log_likelihood(settings, scratch, sums, channel_count, right_weight)


@exact_subroutine
def _get_child_values(
    settings: Record,
    scratch: Scratch,
    last: int,
    weight: float,
    left_weight: float,
    left_sum: float,
) -> tuple[float, float]:
    left, right = left_sum / left_weight, (scratch.totals[1] - left_sum) / (weight - left_weight)
    if settings.criterion == ABSOLUTE_ERROR:
        left, right = scratch.bin_scores[BIN_COUNT + last], scratch.bin_scores[2 * BIN_COUNT + last]
    origin, length = get_target_range(settings, scratch.extremes, 0)
    return origin + length * left, origin + length * right


@exact_subroutine
def _sort_categories(settings: Record, scratch: Scratch, first: int, count: int) -> None:
    """Sort `bin_order` by the mean of the channel whose means differ most between the categories.

    With one channel, the best of all subsets is then a prefix.
    """
    cells, order, keys = scratch.histograms, scratch.bin_order, scratch.bin_scores
    width, channel, max_spread = settings.cell_width, 1, 0.0
    for k in range(1, settings.channel_count + 1):
        spread = weight = 0.0
        for i in range(count):
            cell = first + order[i] * width
            spread, weight = spread + cells[cell + k] ** 2 / cells[cell], weight + cells[cell]
        spread = (spread - scratch.totals[k] ** 2 / weight) * scratch.scales[k - 1]
        if spread > max_spread:
            channel, max_spread = k, spread
    for i in range(count):
        category, position = order[i], i
        key = cells[first + category * width + channel] / cells[first + category * width]
        while position and keys[position - 1] > key:
            keys[position], order[position] = keys[position - 1], order[position - 1]
            position -= 1
        keys[position], order[position] = key, category


@exact_subroutine
def _set_left_bins(node: Record, order: Pointer, last: int, count: int, out: Pointer) -> None:
    """Categories that the node lacks go in the direction of missing values."""
    for i in range(last + 1):
        node.missing_goes_left |= order[i] == MISSING_BIN
    for w in range(BITMAP_WORDS):
        out[w] = np.uint64(-1 if node.missing_goes_left else 0)
    for i in range(count):
        if (i <= last) != node.missing_goes_left:
            out[order[i] >> 6] ^= np.uint64(1) << np.uint64(order[i] & 63)
