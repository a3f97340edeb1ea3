"""Results in the layout of their input, and groups in the order of pandas' `groupby`."""

from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import get_column_labels, is_labeled


def get_column_index(data: Dataset) -> pd.Index:
    """Return the labels of the columns that were summarized, or for an array their positions."""
    labels, features = get_column_labels(data.tables[0]), data.reader.X
    if labels is None:
        return pd.RangeIndex(features.n_columns)
    return labels if len(labels) == features.n_columns else labels[labels.isin(features.labels)]


def format_per_column(data: Dataset, values: np.ndarray) -> Any:
    if data.tables[0].ndim == 1:
        return values[0]
    return pd.Series(values, get_column_index(data)) if is_labeled(data.tables[0]) else values


def format_per_pair(data: Dataset, values: np.ndarray) -> Any:
    """Return a square matrix as a number, an array or a DataFrame, like X."""
    return (
        values[0, 0]
        if data.tables[0].ndim == 1
        else format_rows(data, values, get_column_index(data))
    )


def to_pandas_result(data: Dataset, values: np.ndarray, index: Any) -> Any:
    """Return a row of values for each label: a Series where X is a single column."""
    if data.tables[0].ndim == 1:
        name = data.tables[0].name if is_labeled(data.tables[0]) else None
        return pd.Series(values[:, 0], index, name=name)
    return pd.DataFrame(values, index, get_column_index(data), copy=False)


def format_rows(data: Dataset, values: np.ndarray, index: Any) -> Any:
    """Return a row of values for each label, in NumPy unless X has labels."""
    if is_labeled(data.tables[0]):
        return to_pandas_result(data, values, index)
    return values[:, 0] if data.tables[0].ndim == 1 else values


def append_index_level(outer: pd.Index, inner: Any) -> pd.MultiIndex:
    """Return an index in which each label of `outer` has all those of `inner`."""
    levels = [outer.get_level_values(i).repeat(len(inner)) for i in range(outer.nlevels)]
    return pd.MultiIndex.from_arrays([*levels, np.tile(inner, len(outer))])


def get_key_names_and_dtypes(data: Dataset) -> list[tuple[Any, Any]]:
    """Return the name of each key, or None if it has none, and its type."""
    return [
        (name, table.dtype if get_column_labels(table) is None else table.dtypes[name])
        for key in data.reader.keys
        for table in [data.tables[key.table]]
        for name in key.labels or [None] * key.n_columns
    ]


def get_groupby_order(data: Dataset, groups: pd.Index) -> tuple[pd.Index, np.ndarray | slice]:
    """Return sorted `groups` as `groupby` lists them, and the indexer that reorders their rows.

    The index has the keys' names and dtypes, and categories keep their declared order.
    """
    names, dtypes = zip(*get_key_names_and_dtypes(data), strict=True)
    index = groups.set_names(names)
    if not any(isinstance(dtype, pd.api.extensions.ExtensionDtype) for dtype in dtypes):
        return index, slice(None)
    levels = [index.get_level_values(i) for i in range(len(dtypes))]
    levels = [
        _cast_level(level, dtype) if bins is None else bins.take(level.to_numpy(np.intp))
        for level, dtype, bins in zip(levels, dtypes, _list_time_bins(data), strict=True)
    ]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    if any(isinstance(level, pd.CategoricalIndex) for level in levels):
        return index.sort_values(return_indexer=True)
    return index, slice(None)


def list_result_groups(data: Dataset, groups: pd.Index) -> tuple[pd.Index, np.ndarray | slice]:
    """Do `get_groupby_order`, but list all the bins of a single `Grouper`, as pandas does.

    The indexer, which is for `take_groups`, is -1 for an empty bin.
    """
    bins, *other_keys = _list_time_bins(data)
    if bins is None or other_keys:
        return get_groupby_order(data, groups)
    return bins, groups.get_indexer(np.arange(len(bins)))


def take_groups(
    values: np.ndarray, indexer: np.ndarray | slice, fill_value: Any = np.nan
) -> np.ndarray:
    """Return the rows of `values` at `indexer`, and `fill_value` where that is -1."""
    if isinstance(indexer, np.ndarray) and (indexer < 0).any():
        values = np.concatenate([values, np.full((1, *values.shape[1:]), fill_value)])
    return values[indexer]


def _list_time_bins(data: Dataset) -> list[pd.Index | None]:
    """Return the bins of each key, or None for a key that has no frequency."""
    time_bins = getattr(data, "time_bins", {})
    return [
        time_bins.get(key.origin.role) for key in data.reader.keys for _ in range(key.n_columns)
    ]


def _cast_level(level: pd.Index, dtype: Any) -> pd.Index:
    if isinstance(dtype, pd.CategoricalDtype):
        # Dask may not know a column's categories.
        return level.astype(dtype if level.isin(dtype.categories).all() else "category")
    return level.astype(dtype) if isinstance(dtype, pd.api.extensions.ExtensionDtype) else level
