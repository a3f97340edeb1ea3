"""Scattered additions and gathered subtractions of whole rows, indexed by codes."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel


def add_rows(values: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Add each row of `values` to the row of the C-ordered `out` that its code selects."""
    _add_rows(as_read_only(values, np.float64), as_read_only(codes, np.int64), out)


@kernel
def _add_rows(values: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(codes)):
        code = np.uint64(codes[row])
        for column in range(values.shape[1]):
            out[code, column] += values[row, column]


def subtract_rows(table: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Subtract `table[codes]` from the C-ordered `out`."""
    _subtract_rows(as_read_only(table, np.float64), as_read_only(codes, np.int32), out)


@kernel
def _subtract_rows(table: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        for column in range(table.shape[1]):
            out[row, column] -= table[code, column]
