"""The table of `describe`, for columns of numbers, times and labels."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import (
    describe_feature,
    panel_to_keys,
    take_columns,
)
from dmlstats._engine.inputs.table_types import (
    Table,
    as_table,
    create_empty_frame,
    get_column_labels,
    is_dask,
    to_numpy_dtype,
)
from dmlstats._solvers.statistics.quantiles import Quantiles, compute_quantiles
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.group_codes import check_group_count
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.higher_moments import HigherMoments
from dmlstats._validation import check_flag, check_numbers
from dmlstats.stats._arguments import (
    StatisticDataset,
    check_weight_sum,
    create_keyed_dataset,
    find_boolean_columns,
    find_named_columns,
    find_numeric_columns,
    list_dtypes,
    select_columns,
)
from dmlstats.stats._group_keys import resolve_keys
from dmlstats.stats._results import (
    append_index_level,
    get_column_index,
    list_result_groups,
    take_groups,
    to_pandas_result,
)
from dmlstats.stats._times import (
    TimeDtypes,
    TimeExtremes,
    convert_counts,
    convert_times,
    find_time_dtypes,
    is_time_dtype,
)

_COUNT_NAMES, _LABEL_NAMES = ["count", "missing"], ["unique", "top", "freq"]


def describe(
    X: Any,
    *,
    percentiles: Any = (0.25, 0.5, 0.75),
    include: Any = None,
    exclude: Any = None,
    by: Any = None,
    weights: Any = None,
    skipna: bool = True,
) -> Any:
    """Return the count, the missing count and the main statistics of each column.

    Numbers have mean, std, min, quartiles, max, skew and kurtosis. Durations lack the last two,
    and dates also std. Text, categories and booleans have unique, the number of distinct values,
    top, the most frequent one, and freq, its count. It reads as often as `quantile`.

    Parameters
    ----------
    X, by, weights, skipna
        As for `quantile`.
    percentiles : sequence of floats in [0, 1], default=(0.25, 0.5, 0.75)
        The quantiles to show.
    include, exclude : dtype or list of dtypes, optional
        The columns of a frame to describe, as in `select_dtypes`. `include` may also be "all". The
        default is the numbers, dates and durations, or else the booleans as numbers, or else all.

    Returns
    -------
    DataFrame, or Series for a single column
        A row for each statistic. With `by`, a row for each group, and a column for each pair of
        a column and a statistic.

    Examples
    --------
    >>> from dmlstats import stats
    >>> stats.describe([2, None, 4, None, 9])[["count", "missing", "mean", "50%"]].to_dict()
    {'count': 3.0, 'missing': 2.0, 'mean': 5.0, '50%': 4.0}
    >>> stats.describe(["oak", "elm", "oak"]).to_dict()
    {'count': 3.0, 'missing': 0.0, 'unique': 2.0, 'top': 'oak', 'freq': 2.0}
    """
    q = np.unique(check_numbers(percentiles, "percentiles", min_value=0, max_value=1))
    check_flag(skipna, "skipna")
    keys = resolve_keys(X := as_table(X, "X"), by)
    names = [weights, *keys.columns.values(), *keys.binned_labels]
    X, label_columns = _select_described_columns(X, include, exclude, names)
    has_labels = bool(np.any(label_columns))
    raw = has_labels or any(map(is_time_dtype, list_dtypes(X)))
    data = create_keyed_dataset(X, weights, keys, raw)
    if get_column_labels(X) is not None and has_labels:
        is_label = get_column_index(data).isin(X.columns[label_columns])
    else:
        is_label = np.full(data.rows.n_features, has_labels)
    summarize = partial(_summarize_columns, q, is_label, data.time_dtypes, raw, by is not None)
    return _format_description(data, q, is_label, skipna, data.run(summarize))


def _select_described_columns(
    X: Table, include: Any, exclude: Any, arguments: list[Any]
) -> tuple[Table, Any]:
    """Return the described columns and those that `arguments` name, and which hold labels."""
    is_default = include is None and exclude is None
    includes_all = isinstance(include, str) and include == "all"
    if includes_all and exclude is not None:
        raise ValueError(f"exclude must be None when include='all', got {exclude!r:.80}.")
    if get_column_labels(X) is None:
        return X, _has_labels(X) or (not is_default and types.is_bool_dtype(X.dtype))
    is_named, dtypes = find_named_columns(X, *arguments), list_dtypes(X)
    is_ordered = find_numeric_columns(X) | np.array(list(map(is_time_dtype, dtypes)), bool)
    if is_default:
        is_ordered = is_ordered if (is_ordered & ~is_named).any() else find_boolean_columns(X)
        is_selected = is_ordered | (not (is_ordered & ~is_named).any())
    else:
        is_ordered &= [not isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes]
        is_selected = np.ones(len(dtypes), bool)
        if include is not None and not includes_all:
            is_selected &= _match_dtypes(dtypes, include)
        if exclude is not None:
            is_selected &= ~_match_dtypes(dtypes, exclude)
        if not (is_selected & ~is_named).any():
            raise ValueError(
                f"No column matches include={include!r:.80} and exclude={exclude!r:.80}. The "
                f"dtypes are {sorted(set(map(str, dtypes)))}."
            )
    is_included = is_selected | is_named
    return select_columns(X, is_included), (~is_ordered & ~is_named)[is_included]


def _has_labels(X: Table) -> bool:
    """Return whether a column or an array holds text, or categories that are not numbers."""
    if isinstance(X.dtype, pd.CategoricalDtype):
        return not types.is_any_real_numeric_dtype(X.dtype.categories)
    if types.is_object_dtype(X.dtype):
        return not is_dask(X) and types.infer_dtype(np.ravel(X)) == "string"
    return types.is_string_dtype(X.dtype) or X.dtype.kind == "T"


def _match_dtypes(dtypes: list[Any], selector: Any) -> np.ndarray:
    """Return a mask of the dtypes that `select_dtypes` selects, in any of their spellings.

    Dask, Arrow and Polars have other dtypes than pandas for the same values.
    """

    def list_spellings(dtype: Any) -> list[Any]:
        if not types.is_object_dtype(dtype) and types.is_string_dtype(dtype):
            return [np.dtype(object), pd.StringDtype(), pd.StringDtype(na_value=np.nan)]
        if is_time_dtype(dtype):
            return [dtype, *find_time_dtypes([dtype]).values()]
        return [dtype, to_numpy_dtype(dtype)] if dtype.kind in "biuf" else [dtype]

    pairs = [(i, spelling) for i, dtype in enumerate(dtypes) for spelling in list_spellings(dtype)]
    indices, spellings = zip(*pairs, strict=True)
    with warnings.catch_warnings(action="ignore"):  # pandas deprecates "object" for its own text.
        matches = create_empty_frame(spellings, indices).select_dtypes(selector).columns
    return np.isin(np.arange(len(dtypes)), matches)


def _summarize_columns(
    q: np.ndarray,
    is_label: np.ndarray,
    time_dtypes: TimeDtypes,
    is_raw: bool,
    is_grouped: bool,
    rows: LazyRows,
) -> Algorithm[dict[Any, Any]]:
    """Return the summaries of the numbers and times by name, and others by column index."""
    algorithms: dict[Any, Algorithm[Any]] = {}
    if len(indices := np.flatnonzero(~is_label)):
        convert = partial(_take_numbers, indices, time_dtypes)
        numbers = rows.map(convert, n_features=len(indices)) if is_raw else rows
        summarize = partial(HigherMoments.from_block, is_grouped=is_grouped)
        algorithms["moments"] = numbers.reduce(summarize)
        algorithms["quantiles"] = compute_quantiles(numbers, q, is_grouped)
    if is_label.any():
        algorithms["totals"] = rows.reduce(partial(_count_labels, None))
    for index in np.flatnonzero(is_label).tolist():
        algorithms[index] = rows.reduce(partial(_count_labels, index))
    for index in time_dtypes:
        algorithms[index] = rows.reduce(partial(TimeExtremes.from_block, index))
    summaries = yield from run_in_shared_passes(list(algorithms.values()))
    return dict(zip(algorithms, summaries, strict=True))


def _take_numbers(indices: np.ndarray, time_dtypes: TimeDtypes, block: Block) -> Block:
    """Return the features at `indices` as numbers. Errors name them as they are in `block`."""
    origin, new_indices = block.origins[0], {index: i for i, index in enumerate(indices.tolist())}
    names = origin.names and tuple(origin.names[index] for index in new_indices)
    origins = replace(origin, names=names), block.origins[1]
    block = replace(block, X=take_columns(block.X, indices), origins=origins)
    return convert_times({new_indices[i]: dtype for i, dtype in time_dtypes.items()}, block)


def _count_labels(index: int | None, block: Block) -> GroupSums:
    """Return the weight of each group, or of each label of the feature `index` in each group."""
    keys = block.keys
    if not keys:
        codes = block.device.to_device(np.zeros(block.X.n_rows, np.int64))
        keys = (Keys(codes, np.zeros(1, np.int64), "by"),)
    if index is not None:
        (panel,), name = take_columns(block.X, [index]).panels, describe_feature(block, index)
        keys += (labels := panel_to_keys(panel, name, block),)
        check_group_count(labels.values, name)
    return GroupSums.from_block(replace(block, X=take_columns(block.X, []), keys=keys))


def _describe_labels(counts: GroupSums, totals: GroupSums) -> pd.DataFrame:
    """Return the statistics of a column of labels, with a row for each group of `totals`."""
    counts = counts.sort_by_label()
    pairs, weights = counts.groups[counts.weight > 0], counts.weight[counts.weight > 0]
    table = pd.DataFrame({"top": pairs.get_level_values(-1).astype(object), "freq": weights})
    groups = table["freq"].groupby(totals.groups.get_indexer(pairs.droplevel(-1)))
    table = table.iloc[groups.idxmax()].set_axis(groups.size().index)
    table = table.assign(count=groups.sum(), unique=groups.size().astype(float))
    table = table.reindex(range(len(totals.groups))).fillna({"count": 0, "unique": 0})
    # With fractional weights, the two sums round differently.
    is_complete = np.isclose(totals.weight, table["count"], rtol=1e-12, atol=0)
    return table.assign(missing=np.where(is_complete, 0, totals.weight - table["count"]))


def _describe_numbers(
    data: StatisticDataset, moments: HigherMoments, quantiles: Quantiles, q: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each statistic's values, by group and column."""
    requirement = "1 for the standard deviation, which has ddof=1"
    check_weight_sum(data, moments.weight_sum, moments.central_moments[0], 1, requirement)
    minimum, maximum = moments.extremes
    levels = (f"{100 * level:.12g}%" for level in q)
    return {
        "count": moments.weight_sum,
        "missing": moments.missing_weight,
        "mean": moments.mean,
        "std": moments.compute_std(),
        "min": minimum,
        **dict(zip(levels, quantiles.interpolate().transpose(2, 0, 1), strict=True)),
        "max": maximum,
        "skew": moments.compute_skew(),
        "kurtosis": moments.compute_kurtosis(),
    }


def _format_description(
    data: StatisticDataset,
    q: np.ndarray,
    is_label: np.ndarray,
    skipna: bool,
    summaries: dict[Any, Any],
) -> Any:
    """Return the result of `describe` for that of `_summarize_columns`."""
    numbers, is_grouped = {}, bool(data.reader.keys)
    grouped = summaries["moments" if "moments" in summaries else "totals"].sort_by_label()
    if "moments" in summaries:
        numbers = _describe_numbers(data, grouped, summaries["quantiles"], q)
    names = pd.Index([*_COUNT_NAMES, *_LABEL_NAMES * bool(is_label.any()), *list(numbers)[2:]])
    groups = grouped.groups if is_grouped else pd.RangeIndex(1)
    # By group, column and statistic. `objects` has the values that are not floats.
    table = np.full((len(groups), len(is_label), len(names)), np.nan)
    objects: dict[tuple[int, str], pd.Index] = {}
    for name, values in numbers.items():
        table[:, ~is_label, names.get_loc(name)] = values
    for column in np.flatnonzero(is_label).tolist():
        labels = _describe_labels(summaries[column], summaries["totals"].sort_by_label())
        objects[column, "top"] = pd.Index(labels.pop("top"), object, tupleize_cols=False)
        table[:, column, names.get_indexer(labels.columns)] = labels
    for column in data.time_dtypes:
        statistics = dict(zip(names, table[:, column].T, strict=True))
        extremes = summaries[column].extremes.reindex(groups)
        for name, times in _describe_times(data, column, statistics, extremes).items():
            objects[column, name] = times
        table[:, column, 2:] = np.nan
    is_invalid = (table[..., 1] > 0) & (not skipna)
    table[is_invalid, 2:] = np.nan
    objects = {key: values.where(~is_invalid[:, key[0]]) for key, values in objects.items()}
    if is_grouped:
        return _format_groups(data, groups, names, table, objects)
    result = pd.DataFrame(table[0].T, names, get_column_index(data))
    for column in {column for column, _ in objects}:
        pairs = zip(names, table[0, column].tolist(), strict=True)
        cells = [objects.get((column, name), [value])[0] for name, value in pairs]
        result.isetitem(column, pd.Series(cells, names, object))
    return result if data.tables[0].ndim == 2 else to_pandas_result(data, result.to_numpy(), names)


def _describe_times(
    data: StatisticDataset, column: int, statistics: dict[str, np.ndarray], extremes: pd.DataFrame
) -> dict[str, pd.Index]:
    """Return the statistics of a column of times, from those of its counts."""
    dtype = data.time_dtypes[column]
    minimum, maximum = (pd.Index(extremes[name]) for name in ("min", "max"))
    times = {"min": minimum, "max": maximum}
    for name, counts in statistics.items():
        if name == "mean" or name.endswith("%"):
            # Rounding must not move a statistic past the exact extremes.
            values = convert_counts(counts, dtype)
            values = values.where(~(values < minimum), minimum)
            times[name] = values.where(~(values > maximum), maximum)
    if dtype.kind == "m":
        times["std"] = convert_counts(statistics["std"], dtype)
    return times


def _format_groups(
    data: StatisticDataset,
    groups: pd.Index,
    names: pd.Index,
    table: np.ndarray,
    objects: dict[tuple[int, str], pd.Index],
) -> pd.DataFrame:
    index, order = list_result_groups(data, groups)
    empty_values = np.where(names.isin([*_COUNT_NAMES, "unique"]), 0, np.nan)
    columns = (
        append_index_level(get_column_index(data), names) if data.tables[0].ndim == 2 else names
    )
    rows = take_groups(table, order, empty_values).reshape(-1, len(columns))
    result = pd.DataFrame(rows, index, columns)
    indices = take_groups(np.arange(len(groups)), order, -1)
    for (column, name), values in objects.items():
        cells = values.array.take(indices, allow_fill=True)
        result.isetitem(
            column * len(names) + names.get_loc(name), pd.Series(cells, index, values.dtype)
        )
    return result
