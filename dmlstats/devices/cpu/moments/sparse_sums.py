"""Sums, minima and maxima of sparse columns, from their stored values alone.

The accumulators that one value updates share a cache line, which is prefetched: those of 200,000
columns are far larger than the L2 cache.
"""

from typing import Any

import numpy as np

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, ordered_kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, cast_pointer, get_row_pointer, prefetch
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays
from dmlstats.devices.csr_view import SparsePanel

_PREFETCH_DISTANCE = 24
# Larger totals are computed one group at a time.
_MAX_CACHED_BYTES = 2**20


def write_sparse_sums(
    panel: SparsePanel,
    origin: np.ndarray,
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """Write the last four of `Device.compute_grouped_sums`. Without `codes`, all are in group 0."""
    is_shifted = origin.any()
    sums = allocate_aligned_zeros((*origin.shape, 4 if is_shifted else 2))
    if is_shifted:
        sums[..., 3] = origin
    missing, group_weights = np.zeros(origin.shape), np.zeros((len(origin), 1))
    vectors = as_read_only(weights, np.float64), as_read_only(codes, np.intp)
    _add_stored_values(*get_csr_arrays(panel), *vectors, sums, missing, group_weights[:, 0])
    out[1:3], out[3] = sums.transpose(2, 0, 1)[:2], missing
    np.subtract(group_weights, missing, out[0])
    if is_shifted:
        correction = np.maximum(group_weights - sums[..., 2], 0) * origin  # For the implicit zeros.
        out[1] -= correction
        out[2] += correction * origin


@subroutine
def _get_accumulators(address: int, stride: int, indices: np.ndarray, i: int) -> Any:
    """Return a pointer to the accumulators of column `indices[i]`, and prefetch a later one's."""
    later = min(i + np.uint64(_PREFETCH_DISTANCE), np.uint64(len(indices) - 1))
    prefetch(address + stride * np.int64(indices[later]))
    return cast_pointer(address + stride * np.int64(indices[i]), np.float64)


@ordered_kernel
def _add_stored_values(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
    missing: np.ndarray,
    group_weights: np.ndarray,
) -> None:
    """Add Σwd and Σwd² to `sums[group, column]`. If entry 3 holds an origin, entry 2 gets Σw.

    A column's weight is summed in the same order as its group's, so that the implicit zeros of a
    full column have a weight of exactly 0.
    """
    is_shifted, stride = sums.shape[2] > 2, 8 * sums.shape[2]
    for r in range(len(starts) - 1):
        group, weight = codes[r] if len(codes) else 0, weights[r] if len(weights) else 1.0
        if group < 0 or weight == 0:
            continue
        group_weights[group] += weight
        address = np.int64(sums.ctypes.data) + group * sums.strides[0]
        for i in range(starts[r], starts[r + 1]):
            accumulators, d = _get_accumulators(address, stride, indices, i), np.float64(values[i])
            if is_shifted:
                d -= accumulators[3]
                accumulators[2] += weight
            if np.isnan(d):
                missing[group, indices[i]] += weight
            else:
                accumulators[0] += weight * d
                accumulators[1] += weight * d * d


def add_sparse_totals(
    panel: SparsePanel, weights: np.ndarray | None, codes: np.ndarray, out: np.ndarray, first: int
) -> None:
    """Add each group's weighted rows to `out[group, first:]`. `out` is C-contiguous float64."""
    if out.nbytes > _MAX_CACHED_BYTES:
        order = np.argsort(codes.astype(np.min_scalar_type(-len(out) - 1)), kind="stable")
    else:
        order = np.arange(len(codes))
    vectors = as_read_only(weights, np.float64), as_read_only(codes, np.intp)
    _add_totals(*get_csr_arrays(panel), *vectors, order, out, first)


@kernel
def _add_totals(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    codes: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    first: int,
) -> None:
    for position, r in enumerate(order):
        later = np.int64(starts[order[min(position + 4, len(order) - 1)]])
        for line in range(0, 3 * CACHE_LINE, CACHE_LINE):
            prefetch(np.int64(values.ctypes.data) + later * values.itemsize + line)
            prefetch(np.int64(indices.ctypes.data) + later * 4 + line)
        group, weight = codes[r], weights[r] if len(weights) else 1.0
        if group < 0 or weight == 0:
            continue
        totals = get_row_pointer(out, group)
        for i in range(starts[r], starts[r + 1]):
            totals[first + indices[i]] += weight * values[i]


def compute_sparse_min_max(panel: SparsePanel, weights: np.ndarray | None) -> np.ndarray:
    bounds = allocate_aligned_zeros((panel.n_columns, 4))
    _write_min_max(*get_csr_arrays(panel), as_read_only(weights, np.float64), bounds)
    return bounds.T[:2]


@kernel
def _write_min_max(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill the zeroed `out[column]` with the minimum, the maximum and the stored-value count."""
    for j in range(len(out)):
        out[j, 0], out[j, 1] = np.inf, -np.inf
    row_count = 0
    for r in range(len(starts) - 1):
        if len(weights) and weights[r] == 0:
            continue
        row_count += 1
        for i in range(starts[r], starts[r + 1]):
            bounds = _get_accumulators(np.int64(out.ctypes.data), 32, indices, i)
            value, minimum, maximum = np.float64(values[i]), bounds[0], bounds[1]
            bounds[0], bounds[1] = (
                value if value < minimum else minimum,
                value if value > maximum else maximum,
            )
            bounds[2] += 1
    for j in range(len(out)):
        if out[j, 2] < row_count:
            out[j, 0], out[j, 1] = min(out[j, 0], 0.0), max(out[j, 1], 0.0)
