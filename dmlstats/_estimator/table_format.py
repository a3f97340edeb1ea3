"""The tables that code from outside dmlstats receives: a block's rows, an example, or no rows."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.loaders.dense_sparse_split"]

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.inputs.column_ops import columns_to_frame, move_columns
from dmlstats._engine.inputs.table_types import get_common_dtype
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel

# Attributes that do not depend on the rows, and methods that only select columns by those.
_SCHEMA_ATTRIBUTES = {"columns", "dtypes", "dtype", "name", "ndim"}
_SCHEMA_METHODS = {"select_dtypes", "filter", "drop"}


@dataclass(frozen=True)
class TableFormat:
    """A CSR matrix if `is_sparse`, a DataFrame if there are `labels`, and otherwise an array."""

    dtypes: tuple[Any, ...]
    labels: Sequence[Any] | None
    is_sparse: bool

    def convert_columns(self, columns: Columns) -> Any:
        """Return a copy on the host, which the function may change in place."""
        columns = move_columns(columns, cpu_device())
        if self.is_sparse:
            return convert_to_sparse_panel(columns).to_scipy().copy()
        columns = columns.to_dense()
        if self.labels is None and all(type(panel) is np.ndarray for panel in columns.panels):
            return np.hstack(columns.panels)
        return self._convert_frame(columns_to_frame(columns, self.dtypes))

    def create_example(self, row_count: int) -> Any:
        """Return a table of 0 or 1 rows, whose values are 1 in each column's dtype."""
        if self.is_sparse:
            return self.convert_columns(Columns((np.ones((row_count, len(self.dtypes))),)))
        frame = pd.DataFrame(dict(enumerate(map(_create_example_column, self.dtypes))))
        return self._convert_frame(frame[:row_count])

    def _convert_frame(self, frame: pd.DataFrame) -> Any:
        if self.labels is None:
            return frame.to_numpy(get_common_dtype(self.dtypes), copy=True, na_value=np.nan)
        return frame.set_axis(list(self.labels), axis=1).copy()


def _create_example_column(dtype: Any) -> pd.Series:
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Series(pd.Categorical(dtype.categories[:1].tolist() or ["1"]))
    try:
        return pd.Series([1 if dtype.kind in "biufmM" else "1"]).astype(dtype)
    except (TypeError, ValueError, NotImplementedError):  # Periods, intervals and lists.
        return pd.Series([], dtype=dtype).reindex([0])


def uses_only_schema(function: Callable[..., Any], *tables: Any) -> bool:
    """Return whether `function` works on the names and dtypes of `tables`, and reads no rows."""
    row_reads: list[str] = []
    try:
        function(*(SchemaView(table, row_reads) for table in tables))
    except Exception:  # With real rows, the function either works or raises its own error.
        return False
    return not row_reads


class SchemaView:
    """A table without rows, which records in `row_reads` each access that depends on rows."""

    def __init__(self, table: Any, row_reads: list[str]) -> None:
        self._table, self._row_reads = table, row_reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self._table)

    @property
    def shape(self) -> tuple[Any, ...]:
        return SchemaView(None, self._row_reads), *self._table.shape[1:]

    def __getattr__(self, name: str) -> Any:
        if name in _SCHEMA_ATTRIBUTES:
            return getattr(self._table, name)
        if name in _SCHEMA_METHODS:
            method = getattr(self._table, name)
            return lambda *args, **kwargs: SchemaView(method(*args, **kwargs), self._row_reads)
        if hasattr(self._table, name):
            self._record_row_read()
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> SchemaView:
        if not isinstance(self._table, pd.DataFrame):
            self._record_row_read()
        return SchemaView(self._table[key], self._row_reads)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._table, pd.DataFrame):
            self._record_row_read()
        return iter(self._table)

    def _record_row_read(self, *_: Any, **__: Any) -> Any:
        self._row_reads.append("")
        raise TypeError("The function reads rows, but it was given only names and dtypes.")

    __len__ = __bool__ = __eq__ = __ne__ = __array__ = _record_row_read
    __hash__ = None  # type: ignore[assignment]
