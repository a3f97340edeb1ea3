"""Weighted sums of elementwise losses, and of probabilities in bins. Columns are on the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.vector_math import MAX_EXPONENT, exponentiate, take_logarithms

# Float64 copies of this many rows stay in the L2 cache, and a tile's temporaries in the L1 cache.
_CHUNK_ROWS, _TILE_ROWS = 2**15, 2**9
_EPSILON, _TINY = np.finfo(np.float64).eps, np.finfo(np.float64).tiny


def sum_losses(
    loss: str, parameter: float, predicted: np.ndarray, target: np.ndarray, weights: Any
) -> float:
    """Return the weighted sum of the "percentage", "pinball" or "deviance" `loss` of two columns.

    `parameter` is the pinball loss's quantile, or the deviance's power.
    """
    sum_chunk = {
        "percentage": _sum_percentage_errors,
        "pinball": partial(_sum_pinball_losses, float(parameter)),
        "deviance": partial(_sum_deviances, float(parameter)),
    }[loss]
    return sum(sum_chunk(*chunks) for _, chunks in _iterate_chunks(predicted, target, weights))


def add_probability_bins(
    edges: np.ndarray, codes: np.ndarray, probabilities: np.ndarray, weights: Any, out: np.ndarray
) -> bool:
    """Add each weight and weighted probability to `out[code, bin]`. Return if all are in [0, 1].

    A probability's bin is the number of `edges` below it.
    """
    padded_edges = np.full((1 << len(edges).bit_length()) - 1, np.inf)
    padded_edges[: len(edges)] = edges
    return all(
        _add_to_bins(padded_edges, as_read_only(codes[rows], np.intp), *chunks, out)
        for rows, chunks in _iterate_chunks(probabilities, weights)
    )


def _iterate_chunks(*columns: Any) -> Iterator[tuple[slice, list[np.ndarray]]]:
    """Yield row ranges with contiguous float64 values of each column. None gives an empty array."""
    arrays = [column for column in columns if column is not None]
    needs_copy = any(a.dtype != np.float64 or not a.flags.c_contiguous for a in arrays)
    step = _CHUNK_ROWS if needs_copy else max(len(arrays[0]), 1)
    for start in range(0, len(arrays[0]), step):
        rows = slice(start, start + step)
        yield rows, [as_read_only(c if c is None else c[rows], np.float64) for c in columns]


@kernel
def _sum_percentage_errors(predicted: np.ndarray, target: np.ndarray, weights: np.ndarray) -> float:
    total = 0.0
    for r in range(len(target)):
        loss = abs(predicted[r] - target[r]) / max(abs(target[r]), _EPSILON)
        total += loss * weights[r] if len(weights) else loss
    return total


@kernel
def _sum_pinball_losses(
    alpha: float, predicted: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> float:
    total = 0.0
    for r in range(len(target)):
        error = target[r] - predicted[r]
        loss = error * (alpha if error >= 0 else alpha - 1)
        total += loss * weights[r] if len(weights) else loss
    return total


@kernel
def _sum_deviances(
    power: float, predicted: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> float:
    """Return the Tweedie deviance for a `power` other than 0, or NaN for values outside its domain.

    It is computed from the ratio of target and prediction, a tile at a time, so that logarithms and
    exponentials run in vector loops.
    """
    total, scratch = 0.0, np.empty((2, _TILE_ROWS))
    min_target = -np.inf if power < 0 else 0.0 if power < 2 else 5e-324
    for start in range(0, len(target), _TILE_ROWS):
        y, mean = target[start : start + _TILE_ROWS], predicted[start : start + _TILE_ROWS]
        losses, scales, invalid_count = scratch[0, : len(y)], scratch[1, : len(y)], 0
        for r in range(len(y)):
            invalid_count += 1 - ((y[r] >= min_target) & (mean[r] > 0))
            losses[r] = y[r] / mean[r] if y[r] > 0 else 1.0
        if invalid_count:
            return np.nan
        _take_any_logarithms(losses)
        if power == 1:
            for r in range(len(y)):
                losses[r] = y[r] * losses[r] + (mean[r] - y[r])
        elif power == 2:
            for r in range(len(y)):
                losses[r] = (y[r] - mean[r]) / mean[r] - losses[r]
        else:
            for r in range(len(y)):
                scales[r] = mean[r]
            _take_any_logarithms(scales)
            _exponentiate_multiples(2 - power, scales)
            _exponentiate_multiples(2 - power, losses)
            factor = 1 / ((1 - power) * (2 - power))
            for r in range(len(y)):
                excess = (losses[r] if y[r] > 0 else 0.0) - 1
                losses[r] = scales[r] * factor * (excess - (2 - power) * (y[r] / mean[r] - 1))
        tile_weights = weights[start : start + _TILE_ROWS]
        for r in range(len(y)):
            total += losses[r] * tile_weights[r] if len(weights) else losses[r]
    return 2 * total


@subroutine
def _take_any_logarithms(values: np.ndarray) -> None:
    """Do `take_logarithms`, also for values outside its domain."""
    outlier_count = 0
    for r in range(len(values)):
        outlier_count += 1 - ((values[r] >= _TINY) & (values[r] < np.inf))
    if outlier_count == 0:
        take_logarithms(values)
    for r in range(len(values) if outlier_count else 0):
        values[r] = np.log(values[r])


@subroutine
def _exponentiate_multiples(factor: float, values: np.ndarray) -> None:
    """Replace values by exp(`factor` × value), without the clipping of `exponentiate`."""
    outlier_count = 0
    for r in range(len(values)):
        values[r] *= factor
        outlier_count += abs(values[r]) > MAX_EXPONENT
    if outlier_count == 0:
        exponentiate(values)
    for r in range(len(values) if outlier_count else 0):
        values[r] = np.exp(values[r])


@kernel
def _add_to_bins(
    edges: np.ndarray,
    codes: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Do `add_probability_bins` for 2ᵏ − 1 `edges`, whose binary search needs no branch."""
    is_valid = True
    for r in range(len(probabilities)):
        value, index, step = probabilities[r], np.uint64(0), np.uint64(len(edges) + 1)
        while step > 1:
            step >>= np.uint64(1)
            index += step & np.uint64(-np.int64(edges[index + step - np.uint64(1)] < value))
        weight, code = weights[r] if len(weights) else 1.0, np.uint64(codes[r])
        out[code, index, 0] += weight
        out[code, index, 1] += weight * value
        is_valid &= (value >= 0) & (value <= 1)
    return is_valid
