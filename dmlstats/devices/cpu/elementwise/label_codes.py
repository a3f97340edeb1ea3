"""Codes for columns of labels."""

import numpy as np
import pandas as pd

from dmlstats.devices.kernel_api.grouped import EncodedLabels

# A lookup table may have this many entries, or one for each row.
_MIN_TABLE_SIZE = 4096
_LEADING_ROWS = 4096


def encode_labels(column: np.ndarray) -> EncodedLabels:
    """Encode integer values in a small range by a lookup table, and any others by hashing."""
    if column.dtype.kind in "biuf" and len(column):
        minimum, maximum = float(column.min()), float(column.max())
        if maximum - minimum < max(len(column), _MIN_TABLE_SIZE) and max(maximum, -minimum) < 2**53:
            integers = column.astype(np.intp, copy=False)
            if column.dtype.kind != "f" or (integers == column).all():
                codes = integers - int(minimum) if minimum else integers
                is_present = _mark_present(codes, int(maximum - minimum) + 1)
                if not is_present.all():
                    codes = (is_present.cumsum() - 1)[codes]
                values = np.flatnonzero(is_present) + int(minimum)
                return EncodedLabels(codes, values.astype(column.dtype), None)
    codes, values = pd.factorize(column)
    return EncodedLabels(codes, values, None)


def _mark_present(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return which codes occur. A few labels usually all occur in the first rows."""
    is_present = np.zeros(code_count, bool)
    is_present[codes[:_LEADING_ROWS]] = True
    if not is_present.all():
        is_present[codes[_LEADING_ROWS:]] = True
    return is_present
