"""The conversion of an argument to a column of documents, and the documents of a block."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow
from dask.base import is_dask_collection

from dmlstats._engine.inputs.arrow_conversion import convert_column
from dmlstats._engine.inputs.column_ops import RawPanel, describe_feature, iterate_columns
from dmlstats._engine.inputs.table_types import as_table, is_arrow, is_lazy, is_polars
from dmlstats._summaries.core.block import Block, Keys, describe_partition

# A `large_string` array, or a NumPy array of any objects. No document is missing.
type Documents = pyarrow.Array | np.ndarray


def as_document_table(X: Any) -> Any:
    """Return a table with one row for each document. An iterator is consumed."""
    if isinstance(X, str | bytes):
        raise ValueError(
            "Iterable over raw text documents expected, string object received. Pass [X] for one "
            "document."
        )
    if (is_arrow(X) or is_polars(X)) and not hasattr(X, "columns"):
        with suppress(pyarrow.ArrowInvalid):  # Polars has types that Arrow lacks.
            column = convert_column(pyarrow.chunked_array(X), is_raw=True)
            return pd.Series(column, name=getattr(X, "name", None) or None, copy=False)
    if isinstance(X, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(X, copy=False)
    if type(X).__module__ == "dask.bag.core":
        return _convert_bag(X)
    is_iterable = isinstance(X, Iterable) and not is_table(X)
    return _to_object_array(X) if is_iterable else as_table(X, "X")


def is_table(X: Any) -> bool:
    """Return whether X has rows of its own, and is not only an iterable of documents."""
    if is_lazy(X) or is_dask_collection(X) or isinstance(X, Mapping):
        return True
    return any(hasattr(X, name) for name in ("shape", "columns", "__arrow_c_stream__"))


def _to_object_array(values: Iterable[Any]) -> np.ndarray:
    """Return one element for each value, even if that is a list."""
    return np.fromiter(values, object)


def _convert_bag(bag: Any) -> Any:
    import dask.array as da

    convert = dask.delayed(_to_object_array, pure=True)
    chunks = [da.from_delayed(convert(part), (np.nan,), object) for part in bag.to_delayed()]
    return da.concatenate(chunks, allow_unknown_chunksizes=True)


def read_documents(block: Block, index: int = 0) -> Documents:
    """Return column `index` of a block on the host. Raise if a document is missing."""
    panel = list(iterate_columns(block.X))[index]
    column = panel.column if isinstance(panel, RawPanel) else panel[:, 0]
    if isinstance(column, Keys):  # A fold's rows.
        has_missing = column.has_missing_labels()
        column = column.values if has_missing else column.values[column.codes]
    else:
        has_missing = pd.isna(column).any()
    if has_missing:
        raise ValueError(
            f"{describe_column(block, index)} has a missing document, None or NaN. Drop those "
            "rows, or fill them in, as with fillna('')."
        )
    if not isinstance(column, pd.arrays.ArrowExtensionArray):
        return np.asarray(column, object)
    array = pyarrow.chunked_array(pyarrow.array(column))
    if array.type not in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        return _to_object_array(array.to_pylist())
    array = array.cast(pyarrow.large_string())
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def describe_column(block: Block, index: int = 0) -> str:
    return describe_feature(block, index) + describe_partition(block.partition)
