"""The kinds of table that the engine reads, lazy or persisted, and conversion of input to them."""

import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import pyarrow
from dask.core import flatten
from pandas.api.extensions import ExtensionArray

from dmlstats._dask_internals import get_deferred_source, get_meta, get_output_nodes, is_future
from dmlstats._engine.inputs.arrow_conversion import (
    LIBRARY_ATTRIBUTE,
    Library,
    convert_column,
    convert_to_pandas,
)
from dmlstats._engine.inputs.table_sources import ArrowSource, DuckDBSource, PolarsSource
from dmlstats._engine.inputs.unsupported_types import check_supported_type, create_non_table_error
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array

# A NumPy, CuPy, CSR or pandas array, a DataFrame or Series, or a Dask collection of those.
type Table = Any

_PANDAS_TYPES = pd.DataFrame, pd.Series
# Neither lazy nor sparse. A call on a small table spends much of its time on such checks.
_COMMON_TYPES = frozenset([np.ndarray, *_PANDAS_TYPES])
# By id, the indexes that the conversion to pandas gave to Arrow and Polars tables.
_generated_indexes: WeakValueDictionary[int, pd.Index] = WeakValueDictionary()
_SOURCE_CLASSES: dict[tuple[str, str], Any] = {
    ("polars", "LazyFrame"): PolarsSource,
    ("pyarrow.dataset", "Dataset"): ArrowSource,
    ("duckdb", "DuckDBPyRelation"): DuckDBSource,
}


def _is_instance(data: object, module: str, *names: str) -> bool:
    """Check a type without importing its module, which would be slow and cannot be needed."""
    if type(data) in _COMMON_TYPES or (module_object := sys.modules.get(module)) is None:
        return False
    for name in names:  # noqa: SIM110  Faster than a generator, and each public call makes many.
        if isinstance(data, getattr(module_object, name, ())):
            return True
    return False


def is_dask_array(data: object) -> bool:
    return _is_instance(data, "dask.array", "Array")


def is_dask_frame(data: object) -> bool:
    return _is_instance(data, "dask.dataframe", "DataFrame", "Series")


def is_dask(data: object) -> bool:
    return type(data) not in _COMMON_TYPES and (is_dask_array(data) or is_dask_frame(data))


def is_sparse(data: object) -> bool:
    """Return whether this is a SciPy sparse matrix, or a Dask array of them."""
    is_common = type(data) in _COMMON_TYPES
    return not is_common and _is_instance(get_meta(data), "scipy.sparse", "sparray", "spmatrix")


def is_lazy(data: Any) -> bool:
    """Return whether this is a Dask collection, or a table that `as_table` would make one of."""
    if _is_instance(data, "xarray", "DataArray", "Variable"):
        return data.chunks is not None
    return is_dask(data) or any(_is_instance(data, *name) for name in _SOURCE_CLASSES)


def is_arrow(data: object) -> bool:
    """Return whether this is an Arrow table or column in memory."""
    return _is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")


def is_polars(data: object) -> bool:
    """Return whether this is a Polars table or column in memory."""
    return _is_instance(data, "polars", "DataFrame", "Series")


def is_numpy_or_pandas(data: object) -> bool:
    """Return whether this is held by pandas or by NumPy without a mask, through Dask or not."""
    return is_labeled(data) or type(get_meta(data)) is np.ndarray


def are_on_one_gpu(tables: Sequence[Table]) -> bool:
    """Return whether all the tables are arrays in one GPU's memory, through Dask or not."""
    device, *other_devices = {device_of(get_meta(table)) for table in tables}
    return device.type == "cuda" and not other_devices


def is_labeled(data: object) -> bool:
    return type(data) is not np.ndarray and (isinstance(data, _PANDAS_TYPES) or is_dask_frame(data))


def has_index(table: Table) -> bool:
    """Return whether the table came with a pandas index, through Dask or not."""
    if is_dask_frame(table):
        return get_deferred_source(table) is None
    return is_labeled(table) and id(table.index) not in _generated_indexes


def get_library(table: Table) -> Library:
    """Return the library of the argument that became `table`, or from which it was selected."""
    return get_meta(table).attrs.get(LIBRARY_ATTRIBUTE, "pandas") if is_labeled(table) else "pandas"


def get_column_labels(table: Table) -> pd.Index | None:
    """Return the labels of a frame's columns, or None for a Series or an array."""
    return table.columns if is_labeled(table) and table.ndim == 2 else None


def convert_foreign_table(data: Any, role: str) -> Any:
    """Return another library's table as a pandas or Dask one, and other supported `data` as it is.

    Nothing lazy is read. Queries have no type for one column, so except as X, a query of one column
    becomes a Series.
    """
    if type(data) in _COMMON_TYPES or data is None:
        return data
    if _is_instance(data, "narwhals", "DataFrame", "LazyFrame", "Series"):
        data = data.to_native()
    if _is_instance(data, "xarray", "DataArray", "Variable"):
        return data.data
    for (module, class_name), source_class in _SOURCE_CLASSES.items():
        if _is_instance(data, module, class_name):
            data = source_class(data).to_frame()
    if is_labeled(data):
        is_query = role != "X" and get_deferred_source(data) is not None
        is_column = is_query and data.ndim == 2 and len(data.columns) == 1
        return data[data.columns[0]] if is_column else data
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        return _convert_arrow_table(data)
    if is_sparse(data):  # A DOK matrix is a dict.
        return data
    if role == "X" and isinstance(data, dict):
        return _convert_dict(data)
    check_supported_type(data, role)
    return data


def as_table(data: Any, role: str) -> Table:
    """Return `data` as a table of one or two dimensions, without a copy where possible."""
    if is_labeled(data := convert_foreign_table(data, role)):
        return data
    if is_dask_array(data):
        has_unknown_columns = data.ndim == 2 and np.isnan(data.shape[1])
        table = data.copy().compute_chunk_sizes() if has_unknown_columns else data
    else:
        table = as_array(data, role)
    if table.ndim == 0:
        raise create_non_table_error(data, role)
    if table.ndim > 2:
        raise ValueError(f"Found array with dim {table.ndim}, but {role} may have 2 at most.")
    return table


def as_array(data: Any, role: str) -> Array:
    if isinstance(data, np.ndarray):
        if data.dtype.kind == "T":  # pandas has no counterpart of `StringDType`.
            return data.astype(object)
        return data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    if _is_instance(data, "cupy", "ndarray"):
        return data
    if is_sparse(data):
        if role != "X":
            raise TypeError(f"Sparse data was passed for {role}, but dense data is required.")
        if data.shape[-1] >= 2**31:
            raise ValueError(f"X has {data.shape[-1]:,} columns, but the limit is 2³¹ − 1.")
        return data.tocsr() if data.ndim == 2 else data.toarray()
    if _is_instance(data, "cupyx.scipy.sparse", "spmatrix"):
        raise TypeError(f"{role} is a sparse matrix on a GPU. Copy it to the host with .get().")
    if (column := _as_extension_array(data)) is not None:
        return column
    if hasattr(data, "__dlpack__") and not hasattr(data, "to_pandas"):
        return device_of(data).adopt(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{role} is not a table with rows of equal length: {error}") from None
    # NumPy turns a whole list into text for one string in it, which would hide the invalid value.
    return np.asarray(data, dtype=object) if array.dtype.kind in "SU" else array


def _as_extension_array(data: Any) -> ExtensionArray | None:
    """Return a column as a pandas array if NumPy would lose information, and otherwise None.

    NumPy has no order of categories and no time zones, and it turns integers with a missing value
    into floats.
    """
    if isinstance(data, pd.Index) and not isinstance(data.dtype, np.dtype):
        data = data.array
    if isinstance(data, ExtensionArray):
        has_missing_integers = data.dtype.kind in "iu" and data.isna().any()
        is_categorical = isinstance(data, pd.Categorical)
        has_time_zone = getattr(getattr(data.dtype, "pyarrow_dtype", data.dtype), "tz", None)
        return data if is_categorical or has_missing_integers or has_time_zone else None
    has_arrow_data = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    if not has_arrow_data or hasattr(data, "columns") or is_labeled(data):
        return None
    try:
        column = pyarrow.chunked_array(data)
    except pyarrow.ArrowInvalid:  # Polars has types that Arrow lacks.
        return None
    has_missing_integers = pyarrow.types.is_integer(column.type) and column.null_count
    has_time_zone = getattr(column.type, "tz", None)
    if pyarrow.types.is_dictionary(column.type) or has_missing_integers or has_time_zone:
        return convert_column(column, is_raw=True)
    return None


def _convert_arrow_table(data: Any) -> pd.DataFrame:
    frame = convert_to_pandas(table := pyarrow.table(data))
    frame.attrs[LIBRARY_ATTRIBUTE] = "polars" if is_polars(data) else "pyarrow"
    if table.schema.pandas_metadata is None:
        _generated_indexes[id(frame.index)] = frame.index
    return frame


def _convert_dict(data: dict[Any, Any]) -> pd.DataFrame:
    """Return a dict of columns as a frame, and a dict of single values as one row."""
    is_row = not any(map(pd.api.types.is_list_like, data.values()))
    try:
        return pd.DataFrame([data] if is_row else data)
    except ValueError as error:
        raise ValueError(
            f"X is a dict, which must hold one row's values or columns of equal length: {error}"
        ) from None


def create_empty_frame(dtypes: Any, labels: Any) -> pd.DataFrame:
    """Return a frame without rows. Its labels may repeat."""
    columns = {index: pd.Series([], dtype=dtype) for index, dtype in enumerate(dtypes)}
    return pd.DataFrame(columns).set_axis(list(labels), axis=1)


def get_known_row_count(table: Table) -> int | None:
    """Return the number of rows, or None if that needs a read."""
    return None if is_dask_frame(table) or np.isnan(table.shape[0]) else int(table.shape[0])


def to_numpy_dtype(dtype: Any) -> np.dtype:
    """Return the NumPy dtype for a pandas dtype: that of its numbers or dates, or else object."""
    if isinstance(dtype, np.dtype):
        return dtype
    numpy_dtype = getattr(dtype, "numpy_dtype", None)
    return (
        numpy_dtype
        if numpy_dtype is not None and numpy_dtype.kind in "biufmM"
        else np.dtype(object)
    )


def get_common_dtype(dtypes: Any) -> np.dtype:
    """Return the dtype of one array that holds such columns. Nullable numbers need NaN."""
    unique_dtypes = set(dtypes) or {np.dtype(np.float64)}
    numpy_dtypes = [to_numpy_dtype(dtype) for dtype in unique_dtypes]
    if not all(dtype.kind in "biuf" for dtype in numpy_dtypes):
        return np.dtype(object)
    if all(isinstance(dtype, np.dtype) for dtype in unique_dtypes):
        return np.result_type(*numpy_dtypes)
    return get_float_dtype(numpy_dtypes)


def get_float_dtype(dtypes: Any) -> np.dtype:
    """Return float32 where the columns' common type is that, as scikit-learn does, or float64."""
    numpy_dtypes = {getattr(dtype, "numpy_dtype", dtype) for dtype in set(dtypes)}
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in numpy_dtypes)
    return np.dtype(
        np.float32 if is_numeric and np.result_type(*numpy_dtypes) == np.float32 else np.float64
    )


def get_persisted_partitions(table: Table) -> list[Any] | None:
    """Return a Dask collection's partitions, as futures or as data, or None if any is lazy.

    A partition is a list where its columns are split over chunks.
    For a selection of a persisted frame's columns, these are the partitions of the whole frame.
    """
    nodes, step = get_output_nodes(table)
    examples = dict(zip(map(type, nodes), nodes, strict=True)).values()
    if not nodes or not (all(map(is_future, examples)) or all(map(_is_data, examples))):
        return None
    return nodes if step == 1 else [nodes[i : i + step] for i in range(0, len(nodes), step)]


def get_first_future(partitions: list[Any]) -> Any:
    """Return the first future in nested lists of persisted partitions, or None if they are data."""
    first = next(flatten(partitions))
    return first if is_future(first) else None


def _is_data(value: object) -> bool:
    is_array = hasattr(value, "__dlpack__") or is_sparse(value)
    return is_array or isinstance(value, pd.DataFrame | pd.Series)


def drop_missing_partitions(table: Table) -> Table:
    """Repair a frame whose `npartitions` exceeds its keys, on which even `compute` fails.

    Persisting some columns of a Parquet table gives one, when Dask merges its small files.
    """
    partitions = get_persisted_partitions(table) if is_dask_frame(table) else None
    if partitions is None or len(partitions) == table.npartitions:
        return table
    return table.partitions[: len(partitions)]
