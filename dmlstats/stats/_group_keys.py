"""The argument `by`: columns of labels, names of columns or of index levels, and `pd.Grouper`."""

from copy import copy
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

from dmlstats._dask_internals import get_meta
from dmlstats._engine.inputs.column_roles import parse_column_names, resolve_column
from dmlstats._engine.inputs.table_types import (
    Table,
    get_column_labels,
    get_library,
    is_dask,
    is_labeled,
)
from dmlstats._summaries.core.group_codes import MAX_GROUPS
from dmlstats.stats._times import is_time_dtype, to_time_index

# A longer list is a column of labels.
_MAX_KEY_COUNT = 32


class GroupKeys(NamedTuple):
    """The keys in `by`.

    Attributes
    ----------
    columns : dict
        Each key's data or column name, by the name that error messages use.
    time_bins : dict
        The labels of all the bins of each key that has a frequency, by the key's name in
        `columns`. That key holds indices into them.
    binned_labels : list
        The columns of X from which those keys were computed.
    """

    columns: dict[str, Any]
    time_bins: dict[str, pd.Index]
    binned_labels: list[Any]


def resolve_keys(X: Table, by: Any) -> GroupKeys:
    """Return the keys in `by`. On Dask, a `Grouper` with a frequency reads its column once."""
    keys = GroupKeys({}, {}, [])
    for role, key in _split_keys(X, by).items():
        if isinstance(key, pd.Grouper):
            keys.columns[role] = _resolve_grouper(X, key, role, keys)
        else:
            keys.columns[role] = _select_level(X, key) if _is_level_name(X, key) else key
    return keys._replace(columns=align_keys(X, keys.columns))


def _split_keys(X: Table, by: Any) -> dict[str, Any]:
    def is_key(item: Any) -> bool:
        return isinstance(item, list | pd.Grouper) or bool(getattr(item, "ndim", 0))

    if isinstance(by, list | tuple) and 0 < len(by) <= _MAX_KEY_COUNT:
        others = [item for item in by if not _is_level_name(X, item)]
        are_names = len(others) < len(by) and (not others or parse_column_names(X, others))
        if are_names or any(map(is_key, by)):
            return {f"by[{index}]": key for index, key in enumerate(by)}
    return {} if by is None else {"by": by}


def _is_level_name(X: Table, key: Any) -> bool:
    """Return whether `key` names a level of the index of X, and no column."""
    if not (isinstance(key, str) and is_labeled(X) and key in get_meta(X).index.names):
        return False
    return (labels := get_column_labels(X)) is None or key not in labels


def _select_level(X: Table, level: Any) -> Table:
    if not is_dask(X):
        return pd.Series(values := X.index.get_level_values(level), X.index, name=values.name)
    select = partial(_select_level, level=level)
    return X.map_partitions(select, meta=select(get_meta(X)), enforce_metadata=False)


def _resolve_grouper(X: Table, grouper: pd.Grouper, role: str, keys: GroupKeys) -> Any:
    """Return the key of a `Grouper`, and add its bins to `keys` if it has a frequency."""
    if not is_labeled(X):
        raise ValueError(f"{role} is a Grouper, which needs X to be a DataFrame or a Series.")
    if not grouper.dropna:
        raise ValueError(f"{role} has dropna=False, but rows without a label are always left out.")
    is_column = grouper.key is not None and not _is_level_name(X, grouper.key)
    if is_column:
        column = resolve_column(X, grouper.key, role)
    elif grouper.key is None and grouper.level is None and get_meta(X).index.nlevels > 1:
        raise ValueError(f"{role} needs level=, because the index of X has several levels.")
    else:
        column = _select_level(X, grouper.key or grouper.level or 0)
    if grouper.freq is None:
        return grouper.key if is_column else column
    if not (is_time_dtype(column.dtype) or isinstance(column.dtype, pd.PeriodDtype)):
        raise TypeError(
            f"{role} has freq={grouper.freq.freqstr!r}, which needs dates or durations, but its "
            f"key has type {column.dtype}. Convert it with to_datetime."
        )
    keys.binned_labels.extend([grouper.key] * is_column)
    keys.time_bins[role], indices = _bin_times(column, grouper, role)
    return indices


def _bin_times(column: Table, grouper: pd.Grouper, role: str) -> tuple[pd.Index, Table]:
    """Return the labels of the bins that pandas gives the whole column, and each row's bin."""
    grouper = copy(grouper)
    grouper.key = grouper.level = None
    if is_dask(column):
        extremes = column.map_partitions(
            _find_extremes, meta=get_meta(column), enforce_metadata=False
        )
        bounds = to_time_index(_find_extremes(dask.compute(extremes)[0]).array)
    else:
        bounds = to_time_index(_find_extremes(column).array)
    if len(bounds) and isinstance(grouper.freq, pd.offsets.Tick) and is_time_dtype(bounds.dtype):
        bin_count = (bounds[1] - bounds[0]) // pd.Timedelta(grouper.freq)
        if bin_count > MAX_GROUPS:
            raise ValueError(
                f"{role} has freq={grouper.freq.freqstr!r}, which gives {bin_count:,} bins, but "
                f"the limit is {MAX_GROUPS:,}. Use longer bins."
            )
    bins = _count_per_bin(bounds, grouper).index.rename(column.name)
    assign = partial(_assign_bins, grouper, bounds, len(bins))
    if not is_dask(column):
        return bins, assign(column)
    return bins, column.map_partitions(
        assign, meta=assign(get_meta(column)), enforce_metadata=False
    )


def _find_extremes(times: pd.Series) -> pd.Series:
    """Return the earliest and the latest time, or no rows if all are missing."""
    present = times.dropna()
    return present.iloc[[present.argmin(), present.argmax()] if len(present) else []]


def _count_per_bin(times: pd.Index, grouper: pd.Grouper) -> pd.Series:
    return pd.DataFrame(index=times).groupby(copy(grouper)).size()


def _assign_bins(
    grouper: pd.Grouper, bounds: pd.Index, bin_count: int, column: pd.Series
) -> pd.Series:
    """Return each row's bin. The bins depend only on `bounds`, the whole column's extremes."""
    times, indices = to_time_index(column.array), np.full(len(column), -1)
    if (is_present := times.notna()).any():
        times = times[is_present].astype(bounds.dtype)
        ordered = times.append(bounds).sort_values()
        ends = _count_per_bin(ordered, grouper).to_numpy().cumsum()
        last_times = np.append(np.iinfo(np.int64).min, ordered.asi8)[ends]
        indices[is_present] = last_times.searchsorted(times.asi8)
    bins = pd.Categorical.from_codes(indices, pd.RangeIndex(bin_count), validate=False)
    return pd.Series(bins, column.index, name=column.name)


def align_keys(X: Any, keys: dict[str, Any], name: str = "X") -> dict[str, Any]:
    """Return `keys`, with pandas objects reordered to the index of X, as `groupby` does."""
    return {key_name: _align_key(X, key, name, key_name) for key_name, key in keys.items()}


def _align_key(X: Any, key: Any, name: str, key_name: str) -> Any:
    are_pandas = all(isinstance(table, pd.Series | pd.DataFrame) for table in (X, key))
    if not are_pandas or get_library(X) != "pandas" or key.index.equals(index := X.index):
        return key
    if not key.index.is_unique:
        problem = f"the index of {key_name} has duplicates"
    elif len(key) == len(index) and not index.is_unique:  # They may be meant by position.
        problem = f"the index of {name} has duplicates"
    elif (indices := key.index.get_indexer(index)).min(initial=0) < 0:
        problem = f"the index of {key_name} lacks {index[indices < 0][:3].tolist()}"
    else:
        return key.iloc[indices]
    raise ValueError(
        f"{name} and {key_name} have different indexes, and cannot be aligned: {problem}. Give "
        "them the same index, or pass the labels as an array to pair the rows by position."
    )
