"""The samples and the trees of isolation forests."""

import numpy as np

from dmlstats.devices.cpu.forests.draws import draw_bits, draw_uniform
from dmlstats.devices.cpu.forests.flatten import FlatNodes
from dmlstats.devices.cpu.forests.records import exact_kernel, exact_subroutine
from dmlstats.devices.tree_ensemble import LEAF, MISSING_GOES_LEFT

_MAX_FLOAT = float(np.finfo(np.float64).max)


@exact_kernel
def find_first_arrivals(
    seed: np.uint64,
    first_row: int,
    weights: np.ndarray,
    repeats: bool,
    times: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fill a max-heap of infinite `times` with the earliest arrivals of these rows.

    Each row arrives at the times of a Poisson process whose rate is its weight, or only at the
    first unless it `repeats`. The earliest arrivals of all rows are a weighted sample.
    """
    key, size = draw_bits(seed, np.int64(0)), len(times)
    for row in range(len(weights)):
        uniform, time, count = draw_uniform(key, first_row + row), 0.0, np.int64(0)
        # The logarithm is rarely needed, since -log(1 - u) is at least u.
        while uniform < weights[row] * (times[0] - time):
            time -= np.log1p(-uniform) / weights[row]
            if time >= times[0]:
                break
            slot = 0
            while 2 * slot + 1 < size:
                child = 2 * slot + 1
                child += child + 1 < size and times[child + 1] > times[child]
                if times[child] <= time:
                    break
                times[slot], rows[slot], slot = times[child], rows[child], child
            times[slot], rows[slot] = time, first_row + row
            if not repeats:
                break
            uniform, count = draw_uniform(draw_bits(~key, first_row + row), count), count + 1


@exact_kernel
def grow_isolation_tree(
    seed: np.uint64, columns: np.ndarray, max_depth: int, out: FlatNodes
) -> int:
    """Split the rows of `columns[feature, row]` at random, and return the number of nodes.

    Each node's value is its depth.
    """
    key, order, features = (
        draw_bits(seed, np.int64(1)),
        np.arange(columns.shape[1]),
        np.arange(len(columns)),
    )
    starts, node_count, index = np.zeros(len(out.features), np.int64), 1, 0
    out.row_counts[0], out.values[0, 0] = len(order), 0
    while index < node_count:
        rows, node_key = order[starts[index] :][: out.row_counts[index]], draw_bits(key, index)
        out.features[index] = LEAF
        for attempt in range(len(features) * (len(rows) > 1 and out.values[index, 0] < max_depth)):
            chosen = attempt + int(draw_uniform(node_key, attempt + 2) * (len(features) - attempt))
            features[attempt], features[chosen] = features[chosen], features[attempt]
            left_count = _split_rows(node_key, columns[features[attempt]], rows, out, index)
            if left_count:
                out.features[index], out.left_children[index] = features[attempt], node_count
                starts[node_count], starts[node_count + 1] = (
                    starts[index],
                    starts[index] + left_count,
                )
                out.row_counts[node_count] = left_count
                out.row_counts[node_count + 1] = len(rows) - left_count
                out.values[node_count, 0] = out.values[node_count + 1, 0] = out.values[index, 0] + 1
                node_count += 2
                break
        index += 1
    return node_count


@exact_subroutine
def _split_rows(
    key: np.uint64, values: np.ndarray, rows: np.ndarray, out: FlatNodes, index: int
) -> int:
    """Move the left child's rows to the start, and return their number, or 0 for equal values."""
    low, high, has_missing = np.inf, -np.inf, False
    for row in rows:
        if values[row] == values[row]:
            low, high = min(low, values[row]), max(high, values[row])
        else:
            has_missing = True
    threshold, missing_goes_left = np.inf, False
    if low < high:
        fraction = draw_uniform(key, np.int64(0))
        threshold = (1 - fraction) * max(low, -_MAX_FLOAT) + fraction * min(high, _MAX_FLOAT)
        threshold = threshold if low <= threshold < high else low
        missing_goes_left = draw_uniform(key, np.int64(1)) < 0.5
    elif low > high or not has_missing:
        return 0
    left_count = 0
    for i in range(len(rows)):
        value = values[rows[i]]
        if value <= threshold or (value != value and missing_goes_left):
            rows[i], rows[left_count] = rows[left_count], rows[i]
            left_count += 1
    missing_goes_left = missing_goes_left if has_missing else 2 * left_count > len(rows)
    out.thresholds[index], out.flags[index] = threshold, MISSING_GOES_LEFT * missing_goes_left
    return left_count
