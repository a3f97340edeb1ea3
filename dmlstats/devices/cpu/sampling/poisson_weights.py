"""Sums under Poisson weights that depend only on a seed, the global row and the replicate.

A tile of weights stays in the L2 cache, while the rows' products multiply it.
"""

import math

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import multiply_tile
from dmlstats.devices.cpu.sampling.splits import hash_integer

# A tile has whole microtiles for any vector size, and a pitch that is not a power of two.
_TILE_ROWS, _TILE_REPLICATES, _WIDTH_MULTIPLE = 64, 352, 32
_RANGE = 2.0**32
# Poisson(1) is the number of these that a uniform 16-bit integer is below. They are signed, since
# AVX2 has no unsigned comparison. Rounding them changes the mean and the variance by under 1e-3.
_UNIT_THRESHOLDS = tuple(
    np.int16(round(2**16 * (0.5 - sum(1 / math.factorial(j) for j in range(k + 1)) / math.e)))
    for k in range(8)
)
# Beyond this mean, a skewed normal variable with the same three moments replaces a Poisson one.
_MAX_EXACT_MEAN = 64.0


def sum_weighted_products(
    values: np.ndarray,
    pairs: np.ndarray,
    means: np.ndarray | None,
    first_row: int,
    seed: int,
    replicate_count: int,
) -> np.ndarray:
    """Return Σ draw × `values[row, i]` × `values[row, j]` for each replicate and (i, j) of `pairs`.

    A row's draws have its entry of `means` as their mean, or 1. `first_row` is the global index of
    the first row.
    """
    tile_count = -(-replicate_count // _TILE_REPLICATES)
    width = -(-replicate_count // tile_count // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    sums = np.zeros((tile_count, len(pairs), width))
    arguments = as_read_only(values), as_read_only(pairs, np.int64), as_read_only(means, np.float64)
    _sum_tiles(*arguments, np.uint64((seed + first_row) % 2**64), sums)
    return np.concatenate(sums, axis=1).T[:replicate_count]


@subroutine
def _draw_integer(key: np.uint64, counter: int) -> np.int32:
    """Hash `counter` with both halves of `key`, in 32-bit arithmetic, which vectorizes."""
    value = np.uint32(np.uint32(counter) * np.uint32(0x9E3779B1) + np.uint32(key))
    value = np.uint32(np.uint32(value ^ value >> np.uint32(16)) * np.uint32(0x21F0AAAD))
    value = np.uint32(value ^ np.uint32(key >> np.uint64(32)))
    value = np.uint32(np.uint32(value ^ value >> np.uint32(15)) * np.uint32(0x735A2D97))
    return np.int32(value ^ value >> np.uint32(15))


@subroutine
def _draw_unit_poisson(keys: np.ndarray, first: int, bits: np.ndarray, out: np.ndarray) -> None:
    """Fill the flat `out` with a row for each key, in loops that each have one vector type."""
    for r in range(len(keys)):
        key = keys[r]
        for index in range(bits.shape[1]):
            bits[r, index] = _draw_integer(key, first // 2 + index)
    halves = bits.reshape(-1).view(np.int16)
    for index in range(2 * len(keys) * bits.shape[1]):
        value, count = halves[index], np.int16(0)
        for k in range(len(_UNIT_THRESHOLDS)):
            count = np.int16(count + np.int16(value < _UNIT_THRESHOLDS[k]))
        halves[index] = count
    for index in range(2 * len(keys) * bits.shape[1]):
        out[index] = halves[index]


@subroutine
def _draw_poisson(
    mean: float, key: np.uint64, first: int, uniforms: np.ndarray, out: np.ndarray
) -> None:
    for index in range(len(out)):
        uniforms[index], out[index] = (_draw_integer(key, first + index) + 0.5) / _RANGE + 0.5, 0.0
    if mean > _MAX_EXACT_MEAN:
        for index in range(len(out)):
            angle = 2 * np.pi / _RANGE * _draw_integer(~key, first + index)
            normal = math.sqrt(-2 * math.log(uniforms[index])) * math.cos(angle)
            out[index] = mean + math.sqrt(mean) * normal + (normal * normal - 1) / 6
        return
    probability, count = math.exp(-mean), 0
    tail = 1 - probability
    while tail * _RANGE > 1:
        for index in range(len(out)):
            out[index] += uniforms[index] < tail
        count += 1
        probability *= mean / count
        tail -= probability


@kernel
def _sum_tiles(
    values: np.ndarray, pairs: np.ndarray, means: np.ndarray, first_key: np.uint64, sums: np.ndarray
) -> None:
    tile_count, pair_count, width = sums.shape
    products, draws = np.zeros((pair_count, _TILE_ROWS)), np.zeros((_TILE_ROWS, width))
    tile_sums, uniforms = np.empty((pair_count, width)), np.empty(width)
    keys, bits = np.empty(_TILE_ROWS, np.uint64), np.empty((_TILE_ROWS, width // 2), np.int32)
    for start in range(0, len(values), _TILE_ROWS):
        row_count = min(_TILE_ROWS, len(values) - start)
        for pair in range(pair_count):
            i, j = pairs[pair, 0], pairs[pair, 1]
            for r in range(_TILE_ROWS):
                products[pair, r] = (
                    values[start + r, i] * values[start + r, j] if r < row_count else 0
                )
        for r in range(row_count):
            key = hash_integer(first_key + np.uint64(start + r))
            keys[r] = key ^ key >> np.uint64(32)
        for tile in range(tile_count):
            _draw_unit_poisson(keys[:row_count], tile * width, bits, draws.reshape(-1))
            for r in range(row_count if len(means) else 0):
                if means[start + r] != 1:
                    _draw_poisson(means[start + r], keys[r], tile * width, uniforms, draws[r])
            multiply_tile(products, draws, width, tile_sums)
            for pair in range(pair_count):
                for index in range(width):
                    sums[tile, pair, index] += tile_sums[pair, index]
