"""Conversion of what kernels cannot read in place: to numbers, to codes, or to sparse panels."""

__lazy_modules__ = ["dmlstats.devices.cpu.loaders.csr_validation"]

from collections.abc import Callable, Sequence
from datetime import date, time, timedelta
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from dmlstats._summaries.core.block import Keys
from dmlstats._summaries.counts.value_counts import filter_key_values
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import STORAGE_DTYPES, Array
from dmlstats.devices.cpu.loaders.csr_validation import inspect_indices
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.large_integers import convert_nullable_integers

_NON_NUMERIC_TYPES = (str, bytes, date, time, timedelta, np.datetime64, np.timedelta64, pd.Period)
NUMERIC_INFERRED_TYPES = {
    "integer",
    "floating",
    "mixed-integer-float",
    "decimal",
    "boolean",
    "empty",
}
_KERNEL_DTYPES = frozenset(STORAGE_DTYPES)
_MASKED_OR_EXTENSION_TYPES = np.ma.MaskedArray, pd.api.extensions.ExtensionArray
_NULLABLE_TYPES = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray


def unwrap_numeric_array(column: Any) -> Any:
    """Return nullable or Arrow numbers as a NumPy view, if they have one chunk and no null."""
    if isinstance(column, _NULLABLE_TYPES):
        return column if column.isna().any() else column.to_numpy(column.dtype.numpy_dtype)
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "iuf":
        values = pyarrow.array(column)
        if isinstance(values, pyarrow.Array) and not values.null_count:
            return values.to_numpy()
    return column


def as_panel(values: Any, describe: Callable[[int], str]) -> Array:
    """Return an array of any library as a two-dimensional array that kernels read.

    Missing values become NaN. `describe` names a column, by its index in `values`, in an error.
    """
    is_unwrapped = not isinstance(values, _MASKED_OR_EXTENSION_TYPES)
    if is_unwrapped and (values.dtype.kind in "biuf" or values.dtype.name == "bfloat16"):
        values = values if values.dtype in _KERNEL_DTYPES else values.astype(np.float64)
        return values if values.ndim == 2 else values[:, None]
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {describe(0)} has type {values.dtype}.")
    if isinstance(values, np.ma.MaskedArray):
        panel = as_panel(np.asarray(values), describe)
        return np.where(np.ma.getmaskarray(values).reshape(panel.shape), np.nan, panel)
    if values.ndim == 2:
        columns = [_convert_to_floats(column, describe(j)) for j, column in enumerate(values.T)]
        return np.array(columns).T
    return _convert_to_floats(values, describe(0))[:, None]


def _convert_to_floats(column: Any, name: str) -> np.ndarray:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        column = column.remove_unused_categories()
        return np.append(_convert_to_floats(column.categories.array, name), np.nan)[column.codes]
    if isinstance(dtype, pd.ArrowDtype) and pyarrow.types.is_decimal(dtype.pyarrow_dtype):
        return _convert_to_floats(column.astype("float64[pyarrow]"), name)
    if dtype.kind in "iu":
        integers = column.to_numpy(getattr(dtype, "numpy_dtype", dtype), na_value=0)
        return convert_nullable_integers(integers, np.asarray(column.isna()))
    if dtype.kind in "bf":
        is_float32 = getattr(dtype, "numpy_dtype", None) == np.float32
        return column.to_numpy(np.float32 if is_float32 else np.float64, na_value=np.nan)
    is_present = ~np.asarray(pd.isna(column))
    # As objects, NumPy's dates would turn into integers.
    values = (
        column[is_present][:1] if dtype.kind in "mM" else np.asarray(column[is_present], object)
    )
    if dtype.kind in "mM" or pd.api.types.infer_dtype(values) not in NUMERIC_INFERRED_TYPES:
        _check_not_text_or_dates(values, name)
    floats = np.full(len(column), np.nan)
    try:
        floats[is_present] = np.asarray(values, object).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} holds something that is not a number: {error}") from None
    return floats


def _check_not_text_or_dates(values: Any, name: str) -> None:
    """Raise for text and dates, showing if possible a value that does not even look numeric."""
    invalid_values = [value for value in values if isinstance(value, _NON_NUMERIC_TYPES)]
    if not invalid_values:
        return
    if not isinstance(invalid_values[0], str | bytes):
        raise ValueError(
            f"{name} holds dates or times, such as {invalid_values[0]}, where numbers are needed. "
            "Convert it or leave it out."
        )
    is_unparsable = pd.to_numeric(pd.Series(invalid_values, dtype=object), errors="coerce").isna()
    example = invalid_values[int(is_unparsable.argmax())]
    example = example.item() if isinstance(example, np.generic) else example
    hint = (
        "" if is_unparsable.any() else " Dask makes text of object columns, so convert those first."
    )
    raise ValueError(
        f"{name} holds text, such as {example!r:.80}, where numbers are needed. "
        f"Convert it, encode it or leave it out.{hint}"
    )


def as_keys(column: Any, name: str, device: Device | None = None) -> Keys:
    """Encode a column. The codes are on the host, unless `device` holds the column."""
    if isinstance(column, np.ma.MaskedArray):
        column = pd.Series(column).array
    if isinstance(column, pd.Categorical):
        codes, used_codes, _ = cpu_device().encode_labels(column.codes)
        keys = filter_key_values(Keys(codes, used_codes, name), used_codes >= 0, cpu_device())
        codes, values = keys.codes, column.categories[keys.values]
    elif isinstance(column, pd.api.extensions.ExtensionArray):
        codes, values = pd.factorize(column)
    else:
        if device is None or not device.holds(column):
            column, device = device_of(column).to_host(column), cpu_device()
        # pandas has no index of float16, nor of another machine's byte order.
        dtype = np.float32 if column.dtype == np.float16 else column.dtype.newbyteorder("=")
        return Keys.from_labels(device.encode_labels(column.astype(dtype, copy=False)), name)
    return Keys(codes, np.asarray(values), name)


def slice_csr_rows(matrix: Any, rows: slice, name: str) -> SparsePanel:
    """Return validated `rows` of a CSR matrix. They are copied only if not in canonical form."""
    if matrix.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {matrix.dtype}.")
    start, stop, _ = rows.indices(matrix.shape[0])
    starts = matrix.indptr[start : stop + 1].astype(np.int64)
    n_stored, n_columns = min(len(matrix.data), len(matrix.indices)), matrix.shape[1]
    is_monotonic = len(starts) == stop - start + 1 and (starts[1:] >= starts[:-1]).all()
    if not is_monotonic or starts[0] < 0 or starts[-1] > n_stored:
        raise ValueError(f"{name} is a broken CSR matrix: its indptr does not fit its data.")
    stored_slice = slice(starts[0], starts[-1])
    starts -= starts[0]
    indices = np.ascontiguousarray(matrix.indices[stored_slice])
    min_index, max_index, is_sorted = (
        inspect_indices(indices, starts) if len(indices) else (0, -1, True)
    )
    if min_index < 0 or max_index >= n_columns:
        raise ValueError(
            f"{name} is a broken CSR matrix: it has {n_columns} columns, but a value in column "
            f"{min_index if min_index < 0 else max_index}."
        )
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    values = np.ascontiguousarray(matrix.data[stored_slice], dtype)
    panel = SparsePanel(values, indices.astype(np.int32, copy=False), starts, n_columns)
    if is_sorted:
        return panel
    canonical = panel.to_scipy().copy()
    canonical.sum_duplicates()
    return SparsePanel.from_scipy(canonical)


def concat_sparse_panels(
    panels: Sequence[SparsePanel], dtype: np.dtype, container: Callable[..., Any], thread_count: int
) -> Any:
    """Return the panels' rows as one new CSR matrix. SciPy's `vstack` would use one thread."""
    ends = np.cumsum([panel.stored_slice.stop - panel.stored_slice.start for panel in panels])
    index_dtype = np.int32 if ends[-1] < 2**31 else np.int64
    values, indices = np.empty(ends[-1], dtype), np.empty(ends[-1], index_dtype)

    def copy_panel(panel: SparsePanel, end: int) -> np.ndarray:
        starts = panel.starts + (end - panel.starts[-1])
        values[starts[0] : end] = panel.values[panel.stored_slice]
        indices[starts[0] : end] = panel.indices[panel.stored_slice]
        return starts[1:]

    jobs = (partial(copy_panel, panel, end) for panel, end in zip(panels, ends, strict=True))
    starts = np.concatenate([[0], *run_in_order(jobs, thread_count)], dtype=index_dtype)
    return container((values, indices, starts), shape=(len(starts) - 1, panels[0].n_columns))
