"""The selection of several ranks from a segment, with optional weights."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import ordered_kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import clear_lowest_bit, count_trailing_zeros

_MASK_BITS = 64
# From this length, a pivot from a sample saves more comparisons than it costs.
_MIN_SAMPLED_LENGTH, _SAMPLE_SIZE = 512, 32
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@ordered_kernel
def select_values(
    values: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    ranks: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out[i, k]` as in `Device.select_ranks`, for `ranks` of at least 0.

    `order[i]` sorts `ranks[i]`. Ranges of the segments are partitioned in place at random pivots,
    and only those that contain a rank are continued. A stack entry has a range's bounds, its range
    of `order[i]` and the weight before it. Entries contain different ranks, so the stack is never
    deeper than the number of ranks.
    """
    rank_count, state = ranks.shape[1], np.uint64(1)
    stack_weights, sample = np.empty(rank_count + 1), np.empty(_SAMPLE_SIZE)
    stack = np.empty((rank_count + 1, 4), np.int64)
    for i in range(len(indices)):
        low, high, first, last = starts[indices[i]], starts[indices[i] + 1], 0, rank_count
        weight_below, stack_size = 0.0, 0
        while first < last or stack_size:
            if first == last:
                stack_size -= 1
                low, high, weight_below = (
                    stack[stack_size, 0],
                    stack[stack_size, 1],
                    stack_weights[stack_size],
                )
                first, last = stack[stack_size, 2], stack[stack_size, 3]
            state = state * _MULTIPLIER + _INCREMENT
            if high - low < _MIN_SAMPLED_LENGTH:
                pivot = _choose_pivot(values, low, high, state)
            else:
                rank = ranks[i, order[i, (first + last) // 2]] - weight_below
                fraction = 0.5 if len(weights) else rank / (high - low)
                pivot = _estimate_pivot(values, low, high, fraction, state, sample)
            boundary = _partition(values, weights, low, high, pivot) if high - low > 1 else high
            # If no value is below the pivot, its ties are split off, and need no more work.
            is_tied = boundary in (low, high)
            if boundary == low:
                bound = np.nextafter(pivot, np.inf)
                boundary = (
                    high if pivot == np.inf else _partition(values, weights, low, high, bound)
                )
            cumulative_weight = weight_below + (
                weights[low:boundary].sum() if len(weights) else boundary - low
            )
            middle = first
            while middle < last and (
                boundary == high or ranks[i, order[i, middle]] < cumulative_weight
            ):
                middle += 1
            if is_tied:
                for k in range(first, middle):
                    out[i, order[i, k]] = pivot
            if is_tied or middle == first:
                low, first, weight_below = boundary, middle, cumulative_weight
                continue
            if middle < last:
                stack[stack_size, 0], stack[stack_size, 1], stack_weights[stack_size] = (
                    boundary,
                    high,
                    cumulative_weight,
                )
                stack[stack_size, 2], stack[stack_size, 3] = middle, last
                stack_size += 1
            high, last = boundary, middle


@subroutine
def _choose_pivot(values: np.ndarray, low: int, high: int, state: np.uint64) -> float:
    """Return the median of three values, whose indices come from the bits of `state`."""
    length, mask = np.uint64(high - low), np.uint64(2**20 - 1)
    a = values[np.uint64(low) + ((state >> np.uint64(44)) * length >> np.uint64(20))]
    b = values[np.uint64(low) + (((state >> np.uint64(24)) & mask) * length >> np.uint64(20))]
    c = values[np.uint64(low) + (((state >> np.uint64(4)) & mask) * length >> np.uint64(20))]
    return np.float64(max(min(a, b), min(max(a, b), c)))


@subroutine
def _estimate_pivot(
    values: np.ndarray, low: int, high: int, fraction: float, state: np.uint64, sample: np.ndarray
) -> float:
    """Return a value between the quantile `fraction` and the median, probably near the former.

    The next range then has that quantile and few other values, as in Floyd and Rivest's method.
    """
    for k in range(_SAMPLE_SIZE):
        state = state * _MULTIPLIER + _INCREMENT
        offset = (state >> np.uint64(32)) * np.uint64(high - low) >> np.uint64(32)
        sample[k] = values[np.uint64(low) + offset]
    rank, pivot = _SAMPLE_SIZE * (0.8 * min(fraction, 1.0) + 0.1), -np.inf
    for k in range(_SAMPLE_SIZE):
        lower_count = 0
        for other in range(_SAMPLE_SIZE):
            lower_count += sample[other] < sample[k]
        pivot = max(pivot, sample[k] if lower_count <= rank else -np.inf)
    return pivot


@subroutine
def _partition(
    values: np.ndarray, weights: np.ndarray, low: int, high: int, bound: float
) -> np.int64:
    """Move the values below `bound` to the front, and return where they end.

    Vectors compare a run of values at each end, and bit masks select the pairs to swap. So no
    branch depends on one value, and no load waits for the address of an earlier store.
    """
    left_mask = right_mask = 0
    while high - low >= 2 * _MASK_BITS:
        right = high - _MASK_BITS
        if left_mask == 0:
            left_mask = ~_build_mask(values, low, np.int64(_MASK_BITS), bound)
        if right_mask == 0:
            right_mask = _build_mask(values, right, np.int64(_MASK_BITS), bound)
        while (left_mask != 0) & (right_mask != 0):
            first, second = count_trailing_zeros(left_mask), count_trailing_zeros(right_mask)
            _swap_values(values, weights, low + first, right + second)
            left_mask, right_mask = clear_lowest_bit(left_mask), clear_lowest_bit(right_mask)
        low, high = low + _MASK_BITS * (left_mask == 0), high - _MASK_BITS * (right_mask == 0)
    boundary = np.int64(low)
    for start in range(low, high, _MASK_BITS):
        mask = _build_mask(values, start, min(_MASK_BITS, high - start), bound)
        while mask:
            _swap_values(values, weights, start + count_trailing_zeros(mask), boundary)
            boundary, mask = boundary + 1, clear_lowest_bit(mask)
    return boundary


@subroutine
def _build_mask(values: np.ndarray, start: int, length: int, bound: float) -> np.int64:
    """Return a mask whose bit k says that `values[start + k]` is below `bound`."""
    mask = np.uint64(0)
    for k in range(np.uint64(length)):
        mask |= np.uint64(values[np.uint64(start) + k] < bound) << k
    return np.int64(mask)


@subroutine
def _swap_values(values: np.ndarray, weights: np.ndarray, first: int, second: int) -> None:
    i, j = np.uint64(first), np.uint64(second)
    values[i], values[j] = values[j], values[i]
    if len(weights):
        weights[i], weights[j] = weights[j], weights[i]
