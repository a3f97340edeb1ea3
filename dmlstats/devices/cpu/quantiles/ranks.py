"""Kernels on sorted float64 values on the host: their order, ranks, ties and cuts.

`weights` is None where every value has the weight 1.
"""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, ordered_kernel, subroutine

# With this as its highest set bit, a key is a positive normal float64, which NumPy sorts fastest.
_KEY_BITS = 61
# Shorter arrays are sorted as fast by `argsort`.
_MIN_PACKED_VALUES = 2**10
_MAX_MOVES_PER_VALUE = 16


def sort_with_order(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that are not NaN in ascending order, and the index of each.

    A SIMD sort of keys that hold a value's leading bits and its index is several times faster than
    `argsort`. An insertion sort then orders the few values that differ only in later bits.
    """
    values = as_read_only(values, np.float64)
    if len(values) >= _MIN_PACKED_VALUES:
        index_bits, order = len(values).bit_length(), np.empty(len(values), np.int64)
        order = order[: _pack_keys(values, values.view(np.int64), index_bits, order)]
        order.view(np.float64).sort()
        if _unpack_keys(values, index_bits, order, sorted_values := np.empty(len(order))):
            return sorted_values, order
    order = values.argsort()[: np.count_nonzero(values == values)]
    return values[order], order


@subroutine
def _make_monotonic(bits: int) -> int:
    """Return an integer that sorts as the float64 with these bits does."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


@kernel
def _pack_keys(values: np.ndarray, bits: np.ndarray, index_bits: int, out: np.ndarray) -> int:
    """Write the key of each value that is not NaN, and return their number."""
    low, high = 2**63 - 1, -(2**63 - 1)
    for i in range(len(values)):
        key = _make_monotonic(bits[i])
        low = min(low, key if values[i] == values[i] else low)
        high = max(high, key if values[i] == values[i] else high)
    shift, count = np.uint64(0), np.uint64(0)
    while (np.uint64(high - low) >> shift) >> np.uint64(_KEY_BITS - index_bits):
        shift += np.uint64(1)
    for i in range(len(values)):
        leading = np.int64(np.uint64(_make_monotonic(bits[i]) - low) >> shift)
        out[count] = (1 << _KEY_BITS) | (leading << index_bits) | i
        count += np.uint64(values[i] == values[i])
    return int(np.int64(count))


@kernel
def _unpack_keys(values: np.ndarray, index_bits: int, keys: np.ndarray, out: np.ndarray) -> bool:
    """Turn sorted keys into the order, and write the values. Return False if that takes long."""
    for i in range(len(keys)):
        keys[i] &= (1 << index_bits) - 1
        out[i] = values[np.uint64(keys[i])]
    remaining_moves = _MAX_MOVES_PER_VALUE * len(keys)
    for i in range(1, len(keys)):
        if out[i] < out[i - 1]:
            value, index, j = out[i], keys[i], i
            while j > 0 and value < out[j - 1]:
                out[j], keys[j] = out[j - 1], keys[j - 1]
                j -= 1
            out[j], keys[j] = value, index
            remaining_moves -= i - j
            if remaining_moves < 0:
                return False
    return True


def write_centered_ranks(
    values: np.ndarray,
    order: np.ndarray,
    weights: np.ndarray | None,
    offset: float,
    out: np.ndarray,
) -> tuple[float, float]:
    """Write `offset` + (weight below − weight above) / 2 of each value: its rank minus the mean.

    `values` and `order` come from `sort_with_order`. `weights` and `out` are in the original order.
    Returns Σ weight × rank², and Σ (t − 1)² over the distinct values' weights t, which is 0
    without ties.
    """
    cumulative = np.empty(0) if weights is None else weights[order]
    return _write_centered_ranks(values, order, cumulative, float(offset), out)


@ordered_kernel
def _write_centered_ranks(
    values: np.ndarray, order: np.ndarray, weights: np.ndarray, offset: float, out: np.ndarray
) -> tuple[float, float]:
    """Accumulate the sorted `weights` in place, so that a constant sample's rank is exactly 0."""
    for i in range(1, len(weights)):
        weights[i] += weights[i - 1]
    total = weights[-1] if len(weights) else float(len(values))
    length, start, one = np.uint64(len(values)), np.uint64(0), np.uint64(1)
    below = sum_of_squares = tie_measure = 0.0
    while start < length:
        stop = start + one
        while stop < length and values[stop] == values[start]:
            stop += one
        through = weights[stop - one] if len(weights) else float(np.int64(stop))
        rank = offset + (below - (total - through)) / 2
        sum_of_squares += (through - below) * rank * rank
        tie_measure += (through - below - 1) ** 2
        while start < stop:
            out[np.uint64(order[start])] = rank
            start += one
        below = through
    return sum_of_squares, tie_measure


@kernel
def cut_segments(values: np.ndarray, starts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return a row for each sorted segment: its start, its first index past each edge, its end."""
    out = np.empty((len(starts) - 1, len(edges) + 2), np.int64)
    for segment in range(len(out)):
        low = out[segment, 0] = starts[segment]
        for index in range(len(edges)):
            high = starts[segment + 1]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if values[middle] <= edges[index] else (low, middle)
            out[segment, index + 1] = low
        out[segment, -1] = starts[segment + 1]
    return out


def take_slices(array: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of each `array[starts[i]:stops[i]]`."""
    out = np.empty((stops - starts).sum())
    _copy_slices(as_read_only(array), as_read_only(starts), as_read_only(stops), out)
    return out


@kernel
def _copy_slices(array: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
    cursor = np.uint64(0)
    for index in range(len(starts)):
        start, length = np.uint64(starts[index]), np.uint64(stops[index] - starts[index])
        for i in range(length):
            out[cursor + i] = array[start + i]
        cursor += length


def sum_slices(array: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the sum of each `array[starts[i]:starts[i + 1]]`, for `starts` that cover it all."""
    sums, is_nonempty = np.zeros(len(starts) - 1), starts[1:] > starts[:-1]
    sums[is_nonempty] = np.add.reduceat(array, starts[:-1][is_nonempty])
    return sums


def accumulate_two_segments(
    values: np.ndarray, weights: np.ndarray | None, starts: np.ndarray, initial: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of two sorted segments, descending, and the cumulative weights.

    Those have a row for each segment: its `initial` weight, and then that up to each value.
    """
    distinct, cumulative = np.empty(len(values)), np.empty((2, len(values) + 1))
    cumulative[:, 0] = initial
    arrays = as_read_only(values), as_read_only(weights, np.float64)
    count = _accumulate_two_segments(*arrays, int(starts[1]), distinct, cumulative)
    return distinct[:count], cumulative[:, : count + 1]


@ordered_kernel
def _accumulate_two_segments(
    values: np.ndarray, weights: np.ndarray, boundary: int, distinct: np.ndarray, out: np.ndarray
) -> int:
    """Merge without branches, which random labels would mispredict."""
    i, j, count, previous = boundary - 1, len(values) - 1, 0, np.nan
    first_weight, second_weight = out[0, 0], out[1, 0]
    for _ in range(len(values)):
        is_first = (i >= 0) & (
            (j < boundary) | (values[np.uint64(max(i, 0))] > values[np.uint64(j)])
        )
        index = np.uint64(j + (i - j) * is_first)
        value, weight = values[index], weights[index] if len(weights) else 1.0
        first_weight += weight * is_first
        second_weight += weight * (1 - is_first)
        i, j = i - is_first, j - 1 + is_first
        count += value != previous
        distinct[np.uint64(count - 1)] = previous = value
        out[0, np.uint64(count)], out[1, np.uint64(count)] = first_weight, second_weight
    return count
