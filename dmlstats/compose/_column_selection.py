"""Resolves column specifications: names, indices, slices, masks and selector functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import create_empty_frame, to_numpy_dtype
from dmlstats._estimator.table_format import uses_only_schema
from dmlstats._estimator.transformer import get_column_dtypes

_TEXT_DTYPES = object, str, "object", "O", "str", "string"


class make_column_selector:  # The name is scikit-learn's.
    """Selects columns for a `ColumnTransformer` by name and dtype, without reading any rows.

    Parameters
    ----------
    pattern : str, optional
        A regular expression that a column's name must contain.
    dtype_include, dtype_exclude : type, str or list of those, optional
        As for `pandas.DataFrame.select_dtypes`. `object` and "string" both stand for all text,
        however it is stored, so that a table gives the same columns from any reader.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.compose import make_column_selector
    >>> df = pd.DataFrame({"tree": ["ash"], "height": [20.0], "age": [80]})
    >>> make_column_selector(dtype_include="number")(df)
    ['height', 'age']
    """

    __module__ = "dmlstats.compose"

    def __init__(
        self, pattern: str | None = None, *, dtype_include: Any = None, dtype_exclude: Any = None
    ) -> None:
        self.pattern = pattern
        self.dtype_include = dtype_include
        self.dtype_exclude = dtype_exclude

    def __call__(self, df: Any) -> list[Any]:
        if not hasattr(df, "iloc"):
            raise ValueError(
                "make_column_selector can only be applied to pandas dataframes, or Dask ones."
            )
        table = create_empty_frame(df.dtypes.tolist(), df.columns)
        mask = np.ones(table.shape[1], bool)
        if self.dtype_include is not None:
            mask &= _match_dtypes(table, self.dtype_include)
        if self.dtype_exclude is not None:
            mask &= ~_match_dtypes(table, self.dtype_exclude)
        if self.pattern is not None:
            mask &= table.columns.astype(str).str.contains(self.pattern)
        return table.columns[mask].tolist()

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"make_column_selector({', '.join(arguments)})"


def _match_dtypes(table: pd.DataFrame, patterns: Any) -> np.ndarray:
    mask = np.zeros(table.shape[1], bool)
    # Nullable and Arrow types count as NumPy's too.
    numpy_dtypes = [
        dtype if to_numpy_dtype(dtype).kind == "O" else to_numpy_dtype(dtype)
        for dtype in table.dtypes
    ]
    frames = table, create_empty_frame(numpy_dtypes, table.columns)
    for pattern in patterns if isinstance(patterns, list | tuple | set) else [patterns]:
        if isinstance(pattern, type | str) and pattern in _TEXT_DTYPES:
            mask |= [pd.api.types.is_string_dtype(dtype) for dtype in table.dtypes]
        else:
            for frame in frames:
                mask |= table.columns.isin(frame.select_dtypes(pattern).columns)
    return mask


def is_by_name(columns: Any) -> bool:
    items = [columns.start, columns.stop] if isinstance(columns, slice) else np.ravel(columns)
    return any(isinstance(item, str) for item in items)


def resolve_column_indices(columns: Any, data: Dataset) -> list[int]:
    """Return the indices of the features that names, integers, a slice or a mask select."""
    feature_count = data.reader.X.n_columns
    if isinstance(columns, slice):
        start, stop = columns.start, columns.stop
        start = _look_up_names([start], data)[0] if isinstance(start, str) else start
        stop = _look_up_names([stop], data)[0] + 1 if isinstance(stop, str) else stop
        return list(range(feature_count)[start : stop : columns.step])
    items: list[Any] = (
        [] if columns is None else [columns] if np.isscalar(columns) else list(columns)
    )
    if all(isinstance(item, str) for item in items):
        return _look_up_names(items, data)
    if all(isinstance(item, bool | np.bool_) for item in items) and len(items) == feature_count:
        return np.flatnonzero(items).tolist()
    if not all(isinstance(item, int | np.integer) and type(item) is not bool for item in items):
        raise ValueError(
            f"No valid specification of the columns: got {columns!r:.200}. Give names, positions, "
            f"a slice, or a mask of the {feature_count} features."
        )
    if not all(-feature_count <= item < feature_count for item in items):
        raise ValueError(
            f"All features must be in [0, {feature_count - 1}] or [-{feature_count}, 0]: "
            f"got {items}."
        )
    return [int(item) % feature_count for item in items]


def _look_up_names(requested: list[str], data: Dataset) -> list[int]:
    names = data.reader.X.origin.names
    if names is None and requested:
        raise ValueError("Specifying the columns using strings is only supported for dataframes.")
    index_by_name = {name: index for index, name in enumerate(names or ())}
    if unknown := [name for name in requested if name not in index_by_name]:
        raise ValueError(
            f"{unknown[0]!r} is not a column of the dataframe, or it is the target or the weights. "
            f"The features are {list(names or ())!r:.400}."
        )
    return [index_by_name[name] for name in requested]


def select_from_schema(columns: Any, data: Dataset) -> tuple[Any, list[int]] | None:
    """Return the selected columns and their indices, or None if a selector needs the rows."""
    if not callable(columns):
        return columns, resolve_column_indices(columns, data)
    labels, dtypes = data.reader.X.labels, get_column_dtypes(data)
    table: Any = (
        np.empty((0, len(dtypes)), dtypes[0])
        if labels is None
        else create_empty_frame(dtypes, labels)
    )
    if type(columns) is compose.make_column_selector:  # Its `object` misses Dask's strings.
        columns = make_column_selector(
            columns.pattern,
            dtype_include=columns.dtype_include,
            dtype_exclude=columns.dtype_exclude,
        )
    if isinstance(columns, make_column_selector):
        selection = columns(table)
        return selection, table.columns.get_indexer_for(selection).tolist()
    return select_from_table(columns, table, data) if uses_only_schema(columns, table) else None


def select_from_table(
    selector: Callable[[Any], Any], table: Any, data: Dataset
) -> tuple[Any, list[int]]:
    """Return a selector's result for a table, and the indices that it selects."""
    selection = selector(table)
    if isinstance(table, pd.DataFrame) and _is_by_label(selector, selection, table):
        return selection, [table.columns.get_loc(label) for label in _list_items(selection)]
    return selection, resolve_column_indices(selection, data)


def _list_items(selection: Any) -> list[Any]:
    return list(selection) if pd.api.types.is_list_like(selection) else [selection]


def _is_by_label(selector: Callable[[Any], Any], selection: Any, table: pd.DataFrame) -> bool:
    """Return whether a selection holds labels that are not all text, rather than positions.

    Integers could be either. They are labels if they follow the labels when those are shifted.
    """
    items, labels = _list_items(selection), table.columns
    if isinstance(selection, slice) or all(
        isinstance(item, str | bool | np.bool_) for item in items
    ):
        return False
    if not all(item in labels for item in items):
        return False
    if isinstance(selection, pd.Index) or not all(map(pd.api.types.is_integer, items)):
        return True
    if [labels.get_loc(item) for item in items] == items:
        return True
    # A multiple of every small number, so that the labels' remainders stay the same.
    shift = 2**16 * 3**4 * 5**4 * 7**2 * 11 * 13
    shifted = table.rename(
        columns=lambda label: label + shift if pd.api.types.is_integer(label) else label
    )
    try:
        shifted_items = _list_items(selector(shifted))
    except Exception:  # It looks up a label.
        shifted_items = []
    if shifted_items == items:
        return False
    if shifted_items and all(item in shifted.columns for item in shifted_items):
        return True
    if not all(-len(labels) <= item < len(labels) for item in items):
        return True
    raise ValueError(
        f"The column selector {selector!r:.80} returned {items!r:.200}, which could be labels or "
        "positions. Return a boolean mask, or a pandas Index of labels."
    )
