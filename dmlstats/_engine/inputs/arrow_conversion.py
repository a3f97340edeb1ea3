"""Conversion between pandas, in which the engine reads frames, and Arrow or Polars."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow

# The library of a caller's table, in which per-row results and a step's input are returned.
type Library = Literal["pandas", "polars", "pyarrow"]
# The key of a converted frame's `attrs`, which its selections inherit, that has its `Library`.
LIBRARY_ATTRIBUTE = "dmlstats-library"


def convert_to_pandas(table: pyarrow.Table) -> pd.DataFrame:
    """Return a frame of the table's Arrow columns, in which only dictionaries are copied."""
    if (schema := _normalize_schema(table.schema)) != table.schema:
        table = table.cast(schema)
    frame = table.to_pandas(types_mapper=_get_pandas_dtype, use_threads=False)
    if table.schema.pandas_metadata is None:
        # An unordered dictionary lists its values in their order of appearance.
        for index, arrow_type in enumerate(schema.types):
            if is_unordered_dictionary(arrow_type):
                column = frame.iloc[:, index].array
                frame.isetitem(index, column.reorder_categories(column.categories.sort_values()))
    return frame


def convert_column(column: pyarrow.ChunkedArray, is_raw: bool) -> Any:
    """Return a column as `convert_to_pandas` would or, unless `is_raw`, numbers as a view."""
    is_number = pyarrow.types.is_floating(column.type) or pyarrow.types.is_integer(column.type)
    if is_number and not is_raw and not column.null_count:
        return column.to_numpy()
    if is_number:
        return pd.arrays.ArrowExtensionArray(column)
    return convert_to_pandas(pyarrow.table({"column": column}))["column"].array


def take_arrow_rows(data: Any, rows: np.ndarray) -> Any:
    """Return `rows` of an Arrow table or column. Arrow's own `take` rejects string views."""
    if hasattr(data, "schema"):
        return data.cast(_normalize_schema(data.schema)).take(rows).cast(data.schema)
    return data.cast(_normalize_type(data.type)).take(rows).cast(data.type)


def _normalize_schema(schema: pyarrow.Schema) -> pyarrow.Schema:
    fields = [field.with_type(_normalize_type(field.type)) for field in schema]
    return pyarrow.schema(fields, schema.metadata)


def _normalize_type(arrow_type: pyarrow.DataType) -> pyarrow.DataType:
    """Return a type that pandas can use, which string views are not."""
    if pyarrow.types.is_dictionary(arrow_type):
        value_type = _normalize_type(arrow_type.value_type)
        return pyarrow.dictionary(arrow_type.index_type, value_type, arrow_type.ordered)
    return pyarrow.large_string() if pyarrow.types.is_string_view(arrow_type) else arrow_type


def is_unordered_dictionary(arrow_type: pyarrow.DataType) -> bool:
    return pyarrow.types.is_dictionary(arrow_type) and not arrow_type.ordered


def _get_pandas_dtype(arrow_type: pyarrow.DataType) -> pd.ArrowDtype | None:
    return None if pyarrow.types.is_dictionary(arrow_type) else pd.ArrowDtype(arrow_type)


def convert_from_pandas(table: Any, library: Library) -> Any:
    """Return a pandas frame or Series in `library`, without its index, and an array as it is."""
    if library == "pandas" or not isinstance(table, pd.DataFrame | pd.Series):
        return table
    if table.ndim == 1:
        frame = convert_from_pandas(
            table.to_frame("" if table.name is None else table.name), library
        )
        return frame.to_series() if library == "polars" else frame.column(0)
    # NaN stays NaN in a float column, as it does in Polars' own conversion from NumPy.
    columns = [
        pyarrow.array(column.to_numpy() if _is_numpy_number(column.dtype) else column)
        for _, column in table.items()
    ]
    arrow_table = pyarrow.table(columns, list(map(str, table.columns)))
    return _convert_to_polars(arrow_table, table) if library == "polars" else arrow_table


def _is_numpy_number(dtype: Any) -> bool:
    return dtype.kind in "biuf" and not isinstance(dtype, pd.api.extensions.ExtensionDtype)


def _convert_to_polars(table: pyarrow.Table, frame: pd.DataFrame) -> Any:
    """Return `table` with an `Enum` for each column of ordered text categories in `frame`."""
    import polars

    enums = {
        name: polars.Enum(dtype.categories.tolist())
        for name, dtype in zip(table.column_names, frame.dtypes, strict=True)
        if getattr(dtype, "ordered", False) and dtype.categories.inferred_type == "string"
    }
    result = polars.DataFrame(table)
    return result.cast(enums) if enums else result
