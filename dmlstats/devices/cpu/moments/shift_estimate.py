"""The shift for stable sums: a winsorized mean of each column, from a few rows."""

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import ordered_kernel
from dmlstats.devices.cpu.loaders.dense_sparse_split import split_dense_sparse
from dmlstats.devices.cpu.loaders.tiles import read_number

_SAMPLE_ROWS = 63


def estimate_shift(columns: Columns) -> np.ndarray:
    """Return a value near each column's mean, or 0 for a sparse column that is mostly zeros."""
    if not columns.is_sparse:
        return columns.round_shift(_estimate_dense_shift(columns))
    shift = np.zeros(columns.n_columns)
    sample = split_dense_sparse(columns.sample_evenly(_SAMPLE_ROWS), np.ones(len(shift), bool))
    if len(sample.dense_indices):
        shift[sample.dense_indices] = _estimate_dense_shift(sample.dense)
    return columns.round_shift(shift)


def _estimate_dense_shift(columns: Columns) -> np.ndarray:
    """Return the winsorized means of evenly spaced rows: finite, and exact for equal values."""
    out, step = np.zeros(columns.n_columns), max(1, columns.n_rows // _SAMPLE_ROWS)
    _write_winsorized_means(
        columns.build_layout(), step, np.empty(min(_SAMPLE_ROWS, columns.n_rows)), out
    )
    return out


@ordered_kernel
def _write_winsorized_means(
    layout: np.ndarray, step: int, values: np.ndarray, out: np.ndarray
) -> None:
    """Average the finite values. If there are 32 or more, clip three at each end first."""
    column = -1
    for panel in range(len(layout)):
        stride, dtype_code = layout[panel, 1] * step, layout[panel, 4]
        for j in range(layout[panel, 3]):
            column, address, finite_count = column + 1, layout[panel, 0] + j * layout[panel, 2], 0
            for r in range(len(values)):
                values[finite_count] = read_number(address + r * stride, dtype_code)
                if np.isfinite(values[finite_count]):
                    finite_count += 1
            if finite_count == 0:
                continue
            # The four smallest values in ascending order, and the four largest in descending order.
            a = b = c = d = np.inf
            w = x = y = z = -np.inf
            for r in range(finite_count):
                v = values[r]
                a, b, c, d = min(a, v), min(b, max(a, v)), min(c, max(b, v)), min(d, max(c, v))
                w, x, y, z = max(w, v), max(x, min(w, v)), max(y, min(x, v)), max(z, min(y, v))
            low, high, total = (d, z, 0.0) if finite_count >= 32 else (a, w, 0.0)
            for r in range(finite_count):
                total += min(max(values[r], low), high) - low
            out[column] = low + total / finite_count if np.isfinite(total) else low
