"""The errors for arguments that are not tables, with the way to convert each."""

import os
from collections.abc import Iterator, Mapping, MappingView, Set
from typing import Any

import pandas as pd

_GROUP_BY_HINT = "Pass the table itself, and its keys as by=."
# By top-level package and class name. None stands for all the classes of a package.
_HINTS = {
    ("dask", "Bag"): "Convert it with to_dataframe().",
    ("dask", "Delayed"): "Wrap it with dask.dataframe.from_delayed or dask.array.from_delayed.",
    ("dask", "GroupBy"): _GROUP_BY_HINT,
    ("distributed", "Future"): "Call result(), or wrap it with dask.dataframe.from_delayed.",
    ("ibis", None): "Convert it with to_pyarrow(), or write it with to_parquet() and open that.",
    ("pandas", "GroupBy"): _GROUP_BY_HINT,
    ("polars", "Expr"): "Pass a column's name, or frame.select(expression).",
    ("polars", "GroupBy"): _GROUP_BY_HINT,
    ("polars", "LazyGroupBy"): _GROUP_BY_HINT,
    ("pyarrow", "ParquetDataset"): "Open the files with pyarrow.dataset.dataset(path).",
    ("pyarrow", "ParquetFile"): "Open the file with pyarrow.dataset.dataset(path).",
    ("pyarrow", "RecordBatchReader"): (
        "It can be read only once. Convert it with read_all(), or write it with "
        "pyarrow.dataset.write_dataset and open that dataset."
    ),
    ("pyarrow", "Scanner"): "Pass the dataset, after dataset.filter(...) if needed.",
    ("pyspark", None): "Convert it with toArrow(), or write it to Parquet and open that.",
    ("xarray", "Dataset"): "Convert it with to_dask_dataframe(), or select one variable.",
}
_DEFAULT_HINT = "Convert it with numpy.asarray or pandas.DataFrame."


def check_supported_type(data: Any, role: str) -> None:
    """Raise for a type that a conversion to NumPy would misread, consume or load whole."""
    if type(data) is not list and (hint := _find_hint(data)) is not None:
        raise _create_type_error(data, role, hint)


def create_non_table_error(data: Any, role: str) -> Exception:
    """Return the error for `data` in which NumPy finds no dimensions."""
    if pd.api.types.is_scalar(data) or getattr(data, "ndim", None) == 0:
        hint = " Open a file with dask.dataframe.read_csv or read_parquet." * isinstance(data, str)
        return ValueError(
            f"{role} must be a table or a column, got the single value {data!r:.80}.{hint}"
        )
    return _create_type_error(data, role, _DEFAULT_HINT)


def _find_hint(data: Any) -> str | None:
    for base in type(data).__mro__:
        package = base.__module__.partition(".")[0]
        if hint := _HINTS.get((package, base.__name__)) or _HINTS.get((package, None)):
            return hint
    if isinstance(data, os.PathLike):
        return "Open it with dask.dataframe.read_csv or read_parquet."
    if isinstance(data, Mapping):
        return "Convert it with pandas.DataFrame or pandas.Series."
    return "Convert it with list()." if isinstance(data, Iterator | Set | MappingView) else None


def _create_type_error(data: Any, role: str, hint: str) -> TypeError:
    package, name = type(data).__module__.partition(".")[0], type(data).__name__
    type_name = name if package == "builtins" else f"{package}.{name}"
    return TypeError(f"{role} has the unsupported type {type_name}. {hint}")
