"""The R factor of each group's rows, by Householder reflections on one tile at a time."""

import math

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine

# A tile of a few columns stays in the L1 cache.
_TILE_ROWS = 128


def compute_grouped_qr(values: np.ndarray, codes: np.ndarray, group_count: int) -> np.ndarray:
    """Return a square upper triangular factor of the rows of `values` that have each code."""
    factors = np.zeros((group_count, values.shape[1], values.shape[1]))
    ends = np.bincount(codes, minlength=group_count).cumsum()
    _factor_groups(as_read_only(values, np.float64), as_read_only(codes, np.int64), ends, factors)
    return factors


@kernel
def _factor_groups(
    values: np.ndarray, codes: np.ndarray, bounds: np.ndarray, factors: np.ndarray
) -> None:
    """`bounds` has each group's end in the sorted rows, and is left with its start."""
    order, tile = np.empty(len(codes), np.uint64), np.empty((values.shape[1], _TILE_ROWS))
    for row in range(len(codes) - 1, -1, -1):
        code = np.uint64(codes[row])
        bounds[code] -= 1
        order[np.uint64(bounds[code])] = row
    for group in range(len(bounds)):
        stop = bounds[group + 1] if group + 1 < len(bounds) else len(codes)
        for start in range(bounds[group], stop, _TILE_ROWS):
            row_count = min(_TILE_ROWS, stop - start)
            for r in range(row_count):
                row = order[start + r]
                for column in range(len(tile)):
                    tile[column, r] = values[row, column]
            _reflect_tile(factors[group], tile, row_count)


@subroutine
def _reflect_tile(factor: np.ndarray, tile: np.ndarray, row_count: int) -> None:
    """Update `factor` with the rows of the transposed `tile`, which this overwrites."""
    for j in range(len(tile)):
        squares = 0.0
        for r in range(row_count):
            squares += tile[j, r] * tile[j, r]
        if squares == 0:
            continue
        diagonal = -math.copysign(math.sqrt(factor[j, j] ** 2 + squares), factor[j, j])
        head, factor[j, j] = factor[j, j] - diagonal, diagonal
        for k in range(j + 1, len(tile)):
            product = head * factor[j, k]
            for r in range(row_count):
                product += tile[j, r] * tile[k, r]
            step = product / (diagonal * head)
            factor[j, k] += step * head
            for r in range(row_count):
                tile[k, r] += step * tile[j, r]
