"""Sparse rows from the occurrences of terms, their sums by term, and their TF-IDF weighting.

The occurrences of row r are those from `row_starts[r]` to `row_starts[r + 1]`.
"""

from dataclasses import replace

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, ordered_kernel
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays
from dmlstats.devices.csr_view import SparsePanel

# Ranking a row by all its pairs is vectorized, and faster than a sort up to this length.
_MAX_RANKED_LENGTH = 96
_NORM_ORDERS = {None: 0, "l1": 1, "l2": 2}


def count_occurrences(
    columns: np.ndarray,
    row_starts: np.ndarray,
    column_count: int,
    is_negative: np.ndarray | None = None,
) -> SparsePanel:
    """Return how often each row has each of the int32 `columns`, of which -1 is skipped.

    An occurrence with `is_negative` counts as -1. A sum of 0 is stored.
    """
    keys = columns.view(np.uint32) << 1
    if is_negative is not None:
        keys |= is_negative
    lengths = np.diff(row_starts)
    for row in np.flatnonzero(lengths > _MAX_RANKED_LENGTH).tolist():
        keys[row_starts[row] : row_starts[row + 1]].sort()
    values, indices = np.empty(len(keys) + 1), np.empty(len(keys) + 1, np.int32)
    starts = np.zeros_like(row_starts)
    _sort_short_rows(keys, row_starts, np.empty((2, _MAX_RANKED_LENGTH + 8), np.uint32))
    _sum_runs(keys, row_starts, values, indices, starts)
    return SparsePanel(values[: starts[-1]], indices[: starts[-1]], starts, column_count)


def add_term_counts(
    terms: np.ndarray,
    row_starts: np.ndarray,
    first_row: int,
    weights: np.ndarray | None,
    sums: np.ndarray,
) -> None:
    """Add the rows' weights to `sums[term]`: once per row in column 0, and per occurrence in 1.

    Column 2 has the number of the last row with the term, plus 1. These rows count from
    `first_row`, in `weights` too.
    """
    _add_term_counts(terms, row_starts, first_row, as_read_only(weights, np.float64), sums)


def scale_rows(panel: SparsePanel, factors: np.ndarray | None, norm: str | None) -> SparsePanel:
    """Multiply each column by its factor, and then divide each nonzero row by its `norm`."""
    out = np.empty(panel.stored_count, panel.dtype)
    _scale_rows(*get_csr_arrays(panel), as_read_only(factors, np.float64), _NORM_ORDERS[norm], out)
    indices, starts = panel.indices[panel.stored_slice], panel.starts - panel.starts[0]
    return replace(panel, values=out, indices=indices, starts=starts)


@kernel
def _sort_short_rows(keys: np.ndarray, row_starts: np.ndarray, scratch: np.ndarray) -> None:
    """Move each key to its rank. Equal keys have one rank, and a second loop fills their range."""
    for row in range(len(row_starts) - 1):
        start, length = row_starts[row], row_starts[row + 1] - row_starts[row]
        if length > _MAX_RANKED_LENGTH:
            continue
        for i in range(length):
            scratch[0, i], scratch[1, i] = keys[np.uint64(start + i)], 0
        for i in range(8):
            scratch[0, np.uint64(length + i)] = 0xFFFFFFFF
        for i in range(length):
            key, rank = scratch[0, i], np.uint32(0)
            for j in range(0, length, 8):
                for lane in range(8):
                    rank = np.uint32(rank + (scratch[0, np.uint64(j + lane)] < key))
            scratch[1, rank] = key
        key = np.uint32(0)
        for i in range(length):
            key = max(key, scratch[1, i])
            keys[np.uint64(start + i)] = key


@kernel
def _sum_runs(
    keys: np.ndarray,
    row_starts: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
) -> None:
    """A key is twice its column, plus 1 if it counts as -1. The column -1 sorts last."""
    count = 0
    for row in range(len(row_starts) - 1):
        previous, total = -1, 0
        for i in range(row_starts[row], row_starts[row + 1]):
            key = int(np.int64(keys[np.uint64(i)]))
            if key >> 1 == 0x7FFFFFFF:
                break
            is_new = key >> 1 != previous
            count += is_new
            previous, total = key >> 1, total * (not is_new) + 1 - 2 * (key & 1)
            values[np.uint64(count - 1)], indices[np.uint64(count - 1)] = total, previous
        starts[row + 1] = count


@kernel
def _add_term_counts(
    terms: np.ndarray, row_starts: np.ndarray, first_row: int, weights: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(row_starts) - 1):
        weight, mark = weights[first_row + row] if len(weights) else 1.0, first_row + row + 1.0
        for i in range(row_starts[row], row_starts[row + 1]):
            term = np.uint32(terms[np.uint64(i)])
            sums[term, 0] += weight * (sums[term, 2] != mark)
            sums[term, 1] += weight
            sums[term, 2] = mark


@ordered_kernel
def _scale_rows(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    order: int,
    out: np.ndarray,
) -> None:
    for row in range(len(starts) - 1):
        total = 0.0
        for i in range(starts[row], starts[row + 1]):
            value = values[i] * (factors[indices[i]] if len(factors) else 1.0)
            out[i - starts[0]] = value
            total += value * value if order == 2 else abs(value)
        if order and total:
            norm = np.sqrt(total) if order == 2 else total
            for i in range(starts[row] - starts[0], starts[row + 1] - starts[0]):
                out[i] /= norm
