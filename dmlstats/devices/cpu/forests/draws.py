"""Counter-based random draws: bootstrap samples, and each node's order of features."""

import numpy as np

from dmlstats.devices.cpu.forests.records import Pointer, exact_kernel, exact_subroutine

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# A stratum's rows should fit in the L1 cache, and every block draws all the strata's sizes.
_STRATUM_DRAWS, _MAX_STRATUM_COUNT = 2**12, 2**12


@exact_subroutine
def draw_bits(key: np.uint64, index: int) -> np.uint64:
    """Return the 64 random bits at `index` in the SplitMix64 sequence of `key`."""
    bits = key + np.uint64(index + 1) * _INCREMENT
    bits = (bits ^ bits >> np.uint64(30)) * _MULTIPLIERS[0]
    bits = (bits ^ bits >> np.uint64(27)) * _MULTIPLIERS[1]
    return bits ^ bits >> np.uint64(31)


@exact_subroutine
def draw_uniform(key: np.uint64, index: int) -> float:
    return np.int64(draw_bits(key, index) >> np.uint64(11)) * 2.0**-53


@exact_kernel
def draw_features(key: np.uint64, order: Pointer, start: int, stop: int, count: int) -> None:
    """Continue a Fisher-Yates shuffle of `count` features, from index `start` up to `stop`."""
    for i in range(start, stop):
        j = i + (np.int64(draw_bits(key, i + 2) >> np.uint64(33)) * (count - i) >> 31)
        order[i], order[j] = order[j], order[i]


@exact_subroutine
def restore_features(order: Pointer, drawn_count: int) -> None:
    """Undo `draw_features`. Each entry that it changed has its own index among the drawn ones."""
    for i in range(drawn_count):
        if order[i] >= drawn_count:
            order[order[i]] = order[i]
        order[i] = i


def draw_bootstrap_counts(
    key: int, draw_count: int, total: float, offset: float, row_count: int, ends: np.ndarray
) -> np.ndarray:
    """Return how often each of some consecutive rows occurs in a sample with replacement.

    All rows are intervals of [0, `total`), as long as their integer weights, and each draw is a
    point. These rows start at `offset` and end at `offset + ends`, or have length 1 if `ends` is
    empty. The range is divided into strata, so only the points near these rows are generated.
    """
    stratum_count = min(1 << (draw_count // _STRATUM_DRAWS).bit_length(), _MAX_STRATUM_COUNT)
    sizes = np.array([draw_count])
    if stratum_count > 1:
        probabilities = np.full(stratum_count, 1 / stratum_count)
        sizes = np.random.default_rng(key).multinomial(draw_count, probabilities)
    counts = np.zeros(row_count)
    _count_points(np.uint64(key), sizes, float(total), float(offset), ends, counts)
    return counts


@exact_kernel
def _count_points(
    key: np.uint64,
    sizes: np.ndarray,
    total: float,
    offset: float,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    length, width = ends[-1] if len(ends) else len(out), total / len(sizes)
    for stratum in range(len(sizes)):
        low, high = np.floor(stratum * width) - offset, (stratum + 1) * width - offset
        if high < 0 or low >= length:
            continue
        first = _find_interval(ends, 0, len(ends), low)
        span = _find_interval(ends, 0, len(ends), high) + 1 - first
        stratum_key = draw_bits(~key, stratum)
        for i in range(sizes[stratum]):
            point = np.floor((stratum + draw_uniform(stratum_key, i)) * width)
            point = min(point, total - 1) - offset
            if 0 <= point < length:
                row = _find_interval(ends, first, span, point) if len(ends) else int(point)
                out[np.uint64(row)] += 1


@exact_subroutine
def _find_interval(ends: np.ndarray, first: int, count: int, point: float) -> int:
    """Return the first of `count` intervals that ends after `point`, or else the last."""
    while count > 1:
        half = count >> 1
        first += half * (ends[np.uint64(first + half - 1)] <= point)
        count -= half
    return first
