"""The arguments that the statistics share: X, `by`, `weights`, `skipna` and `ddof`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_conversion import NUMERIC_INFERRED_TYPES
from dmlstats._engine.inputs.column_roles import parse_column_names
from dmlstats._engine.inputs.table_types import Table, as_table, get_column_labels, is_dask
from dmlstats._validation import check_flag, check_number
from dmlstats.devices.columns import Array
from dmlstats.stats._group_keys import GroupKeys, resolve_keys
from dmlstats.stats._times import (
    TimeDtypes,
    convert_times,
    find_time_dtypes,
    get_duration_dtypes,
    is_time_dtype,
    restore_times,
)

# Normalized weights that were rounded may sum to this much.
_ROUNDING_MARGIN = 1.05


@dataclass(frozen=True)
class StatisticDataset(Dataset):
    """A dataset with the `time_bins` of `GroupKeys`, and with the dtypes of its times."""

    time_bins: Mapping[str, pd.Index] = field(default_factory=dict)
    time_dtypes: TimeDtypes = field(default_factory=dict)

    def restore_times(self, result: Any, as_durations: bool = False) -> Any:
        """Return a statistic with times in place of the counts that were summarized."""
        dtypes = get_duration_dtypes(self.time_dtypes) if as_durations else self.time_dtypes
        return restore_times(result, dtypes, self.tables[0].ndim == 1)


def use_group_blocks[D: Dataset](data: D) -> D:
    """Return `data` with longer blocks where its keys have many labels."""
    return replace(data, reader=replace(data.reader, by_group=True)) if data.reader.keys else data


def create_dataset(
    X: Any,
    weights: Any,
    skipna: Any,
    *,
    by: Any = None,
    ddof: Any = 0,
    numeric_only: Any = False,
    accepts_times: bool = False,
) -> StatisticDataset:
    """Validate the arguments. With `accepts_times`, blocks have times as counts of their unit."""
    check_flag(skipna, "skipna")
    check_flag(numeric_only, "numeric_only")
    check_number(ddof, "ddof", min_value=0)
    keys = resolve_keys(X := as_table(X, "X"), by)
    if numeric_only and get_column_labels(X) is not None:
        is_numeric = np.array(list(map(types.is_numeric_dtype, X.dtypes)), bool)
        is_numeric |= find_boolean_columns(X)  # pandas counts no Arrow booleans as numeric.
        is_named = find_named_columns(X, weights, *keys.columns.values())
        _check_any_selected(X, is_numeric, is_named)
        X = select_columns(X, is_numeric | is_named)
    has_times = accepts_times and any(map(is_time_dtype, list_dtypes(X)))
    data = create_keyed_dataset(X, weights, keys, raw=has_times)
    if not has_times:
        return data
    return data.with_transform(partial(convert_times, data.time_dtypes), data.reader, False)


def create_keyed_dataset(X: Table, weights: Any, keys: GroupKeys, raw: bool) -> StatisticDataset:
    """Return the dataset, whose columns are not converted to numbers if `raw`."""
    if keys.binned_labels:
        is_named = find_named_columns(X, weights, *keys.columns.values())
        X = select_columns(X, is_named | ~X.columns.isin(keys.binned_labels))
    data = StatisticDataset.from_arguments(
        X, weights=weights, keys=keys.columns, weights_name="weights", raw=raw
    )
    time_dtypes = find_time_dtypes(data.reader.X.dtypes or ())
    return use_group_blocks(replace(data, time_bins=keys.time_bins, time_dtypes=time_dtypes))


def check_weight_sum(
    data: Dataset, weight_sums: Array, variances: Array, minimum: float, requirement: str
) -> None:
    """Raise if `weights` are normalized, so that no sum of them exceeds 1 or `minimum`.

    Every result would be NaN, or far too large if the weights were rounded. `variances` are
    positive where values differ: a single row of weight 1 is no error. `requirement` explains
    `minimum`.
    """
    if data.reader.weights is None or not weight_sums.size:
        return
    max_sum = float(weight_sums.max())
    if max_sum <= _ROUNDING_MARGIN * min(minimum, 1) and (variances > 0).any():
        scope = " in the largest group" if data.reader.keys else ""
        raise ValueError(
            f"sum(weights) is {max_sum:g}{scope}, but must exceed {requirement}, beyond rounding. "
            "Weights are frequencies: scale them to sum to the number of observations."
        )


def list_dtypes(X: Table) -> list[Any]:
    """Return the dtype of each column of a frame, or the one dtype of any other table."""
    return [X.dtype] if get_column_labels(X) is None else X.dtypes.tolist()


def find_named_columns(X: Table, *arguments: Any) -> np.ndarray:
    """Return a mask of the columns of a frame that `arguments` name."""
    names = [name for argument in arguments for name in parse_column_names(X, argument) or ()]
    return X.columns.isin(names)


def select_columns(X: Table, mask: np.ndarray) -> Table:
    return X if mask.all() else X[list(X.columns[mask])]


def find_numeric_columns(X: Table) -> np.ndarray:
    """Return a mask of a frame's columns of numbers, also as objects or as categories."""

    def is_numeric(index: int, dtype: Any) -> bool:
        if isinstance(dtype, pd.CategoricalDtype):
            return types.is_any_real_numeric_dtype(dtype.categories)
        if not types.is_object_dtype(dtype):
            return types.is_numeric_dtype(dtype) and not types.is_bool_dtype(dtype)
        # Dask has a string dtype, so its objects are decimals. Conversion rejects any others.
        numeric_types = NUMERIC_INFERRED_TYPES - {"boolean"}
        return is_dask(X) or types.infer_dtype(X.iloc[:, index]) in numeric_types

    return np.array([is_numeric(*column) for column in enumerate(X.dtypes)], bool)


def find_boolean_columns(X: Table) -> np.ndarray:
    return np.array(list(map(types.is_bool_dtype, X.dtypes)), bool)


def select_numeric_columns(X: Any, *arguments: Any) -> Any:
    """Return a frame's numeric columns, or else its boolean ones, and those that `arguments`
    name."""
    if get_column_labels(X) is None:
        return X
    is_named, is_selected = find_named_columns(X, *arguments), find_numeric_columns(X)
    if not (is_selected & ~is_named).any():
        is_selected = find_boolean_columns(X)
    _check_any_selected(X, is_selected, is_named)
    return select_columns(X, is_selected | is_named)


def _check_any_selected(X: Table, is_selected: np.ndarray, is_named: np.ndarray) -> None:
    if not (is_selected & ~is_named).any() and not is_named.all():
        dtypes = {label: str(dtype) for label, dtype in X.dtypes[~is_named].items()}
        raise ValueError(
            f"X has no numeric columns: the dtypes are {dtypes!r:.300}. Convert a column with "
            "pandas.to_numeric, or use stats.value_counts for labels."
        )
