"""Detects a function whose result for one row depends on the other rows of its table."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.inputs.coalesce import concat_rows
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._estimator.table_format import TableFormat

_MAX_SAMPLED_ROWS = 128
# BLAS rounds by the table's shape, and a function may work in float32.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-5


def call_with_row_check(
    function: Callable[[Any], Any], table: Any, input_format: TableFormat, description: object
) -> Any:
    """Return `function(table)`, or raise if a sample of the rows gives other results."""
    sample = _take_rows(table, rows := _sample_rows(table))  # Before any change in place.
    output = function(table)
    if output.shape[0] == table.shape[0] and (
        mismatch := _find_row_dependence(function, input_format, sample, _take_rows(output, rows))
    ):
        raise ValueError(
            f"{description} returns {mismatch[0]!r:.80} or {mismatch[1]!r:.80} for one row, "
            "depending on the other rows. On a Dask collection it gets one block at a time, so it "
            "must treat rows independently. Use a scaler, an imputer or an encoder, or compute "
            "the column beforehand."
        )
    return output


def _sample_rows(table: Any) -> np.ndarray:
    """Return each column's first row with a missing value, then up to half the rows, shuffled."""
    row_count = table.shape[0]
    size = min(-(-row_count // 2), _MAX_SAMPLED_ROWS)
    rows = np.random.default_rng(row_count).choice(row_count, size, replace=False)
    if is_sparse(table):
        return rows
    is_missing = np.asarray(pd.isna(table))
    return pd.unique(np.append(is_missing[:, is_missing.any(axis=0)].argmax(axis=0), rows))


def _find_row_dependence(
    function: Callable[[Any], Any], input_format: TableFormat, sample: Any, expected: Any
) -> tuple[Any, Any] | None:
    """Return two different results for one row of `sample`, whose block gave `expected`."""
    indices, concat = np.arange(sample.shape[0]), partial(concat_rows, ignore_index=True)

    def check_subset() -> tuple[Any, Any]:
        return function(_take_rows(sample, indices[:1])), _take_rows(expected, indices[:1])

    def check_anchor() -> tuple[Any, Any]:
        # Every block has this row, which exposes a statistic that is constant within blocks.
        anchor = _set_numbers_to_one(_take_rows(sample, indices[:1]))
        return function(concat([sample, anchor])), concat([expected, function(anchor)])

    def check_other_labels() -> tuple[Any, Any]:
        example = input_format.create_example(1)
        for index, dtype in enumerate(sample.dtypes):
            if isinstance(dtype, pd.CategoricalDtype):  # It can hold only its own categories.
                example.isetitem(index, sample.iloc[:1, index])
        return _take_rows(function(concat([sample, example])), indices), expected

    checks = [check_subset, check_anchor, *[check_other_labels] * _has_label_columns(sample)]
    # The call on `sample` itself comes last, since it may modify it.
    for check in *checks, lambda: (function(sample), expected):
        # A function may fail on a subset of the rows, or on the synthetic ones.
        with suppress(Exception), np.errstate(all="ignore"):
            if mismatch := _find_difference(*check()):
                return mismatch
    return None


def _take_rows(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, pd.DataFrame):
        return table.take(rows).reset_index(drop=True)
    return (table.tocsr() if is_sparse(table) else table)[rows]


def _has_label_columns(table: Any) -> bool:
    return isinstance(table, pd.DataFrame) and any(
        dtype.kind not in "iuf" for dtype in table.dtypes
    )


def _set_numbers_to_one(row: Any) -> Any:
    if isinstance(row, pd.DataFrame):
        row.iloc[:, [dtype.kind in "iuf" for dtype in row.dtypes]] = 1
    elif is_sparse(row):
        row.data[:] = 1
    elif row.dtype.kind in "iuf":
        row[:] = 1
    return row


def _find_difference(actual: Any, expected: Any) -> tuple[Any, Any] | None:
    """Return the first pair of values that differ, in time linear in the stored values."""
    if actual.shape != expected.shape:
        return None
    if is_sparse(actual):
        actual, expected = actual.tocsr(), expected.tocsr()
        if (indices := (actual != expected).nonzero())[0].size == 0:
            return None
        return _compare_values(
            np.ravel(actual[indices]), np.ravel(expected[indices]), abs(expected.data)
        )
    if _has_label_columns(actual):
        pairs = ((actual.iloc[:, j], expected.iloc[:, j]) for j in range(actual.shape[1]))
        return next(filter(None, (_find_difference(*pair) for pair in pairs)), None)
    return _compare_values(np.ravel(actual), np.ravel(expected), np.ravel(expected))


def _compare_values(
    actual: np.ndarray, expected: np.ndarray, magnitudes: np.ndarray
) -> tuple[Any, Any] | None:
    is_missing = pd.isna(actual), pd.isna(expected)
    differs = is_missing[0] != is_missing[1]
    is_present = ~(is_missing[0] | is_missing[1])
    left, right = actual[is_present], expected[is_present]
    if pd.api.types.infer_dtype(right) in ("floating", "integer", "mixed-integer-float"):
        # Results in small units get a tolerance in those units.
        scale = min(abs(magnitudes[~pd.isna(magnitudes)].astype(float)).max(initial=0), 1)
        tolerances = _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE * scale
        differs[is_present] = ~np.isclose(left.astype(float), right.astype(float), *tolerances)
    else:
        differs[is_present] = left != right
    return (actual[differs].tolist()[0], expected[differs].tolist()[0]) if differs.any() else None
