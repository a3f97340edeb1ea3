"""`train_test_split`, and the splitting of any arrays by a strategy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, repeat
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._dask_internals import get_meta
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.inputs.arrow_conversion import convert_from_pandas
from dmlstats._engine.inputs.column_roles import resolve_column
from dmlstats._engine.inputs.table_types import (
    Table,
    as_array,
    as_table,
    convert_foreign_table,
    get_library,
    is_arrow,
    is_dask,
    is_polars,
    is_sparse,
)
from dmlstats._engine.operations.query_results import check_stable_order, convert_query_result
from dmlstats._engine.operations.split_tables import (
    count_split_rows,
    iterate_row_indices,
    split_lazily,
    take_table_rows,
)
from dmlstats._estimator.cross_validation import check_split_sizes, draw_seed
from dmlstats._solvers.cross_validation.holdout_strategies import HoldoutStrategy
from dmlstats._solvers.cross_validation.split_strategies import SplitStrategy
from dmlstats.devices import cpu_device, device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.threads import run_in_order

_SEQUENCE_TYPES = list, tuple, range
# Threads compute later splits ahead of their use, so their rows are limited in total.
_MIN_THREADED_ROWS, _MAX_CONCURRENT_ROWS = 2**15, 2**23


def as_splittable(data: Any) -> Table:
    """Return a table, or an array of any number of dimensions, whose rows can be taken."""
    if isinstance(data, _SEQUENCE_TYPES):
        return np.fromiter(data, object, len(data))
    if (isinstance(data, np.ndarray) and data.ndim) or isinstance(data, pd.Index):
        return data
    return data.tocsr() if is_sparse(data) and not is_dask(data) else as_table(data, "X")


def take_array_rows(array: Any, table: Table, rows: Array) -> Any:
    """Return `rows` of `table = as_splittable(array)`, in the caller's type."""
    source = array if is_polars(array) or is_arrow(array) else table
    result = take_table_rows(source, rows, get_thread_budget())
    if isinstance(array, _SEQUENCE_TYPES):
        return result.tolist()
    return convert_from_pandas(result, get_library(table))


def split_arrays(
    arrays: Sequence[Any], strategy: SplitStrategy, labels: Any, as_indices: bool = False
) -> Iterator[list[Any]]:
    """Return, for each split, the training and test rows of each array in turn.

    `labels` are the strata or groups, if any. With `as_indices`, there is one array, and its row
    indices replace its rows. The rows are counted before this returns.
    """
    originals, arrays = arrays, [convert_foreign_table(array, "X") for array in arrays]
    if as_indices:
        check_stable_order(arrays[0])
    if is_lazy := any(map(is_dask, arrays)):
        arrays = [np.asarray(a) if isinstance(a, _SEQUENCE_TYPES) else a for a in arrays]
    has_mark = any(map(has_shuffle_mark, arrays))
    strategy = strategy.adapt_to_shuffled_rows() if has_mark else strategy
    is_shuffled = (has_mark or strategy.order_seed is not None) and not as_indices
    selectors = [*chain(*strategy.list_splits())]
    row_shapes = [_get_flattened_shape(array, is_lazy) for array in arrays]
    arrays = [
        reshape_rows(array, shape and (prod(shape),))
        for array, shape in zip(arrays, row_shapes, strict=True)
    ]
    tables, key = list(map(as_splittable, arrays)), None
    if labels is not None:
        labels = convert_foreign_table(
            resolve_column(arrays[0], labels, strategy.role), strategy.role
        )
        if is_dask(labels) and not is_lazy:
            labels = AlignedTables([tables[0], labels])[1].compute()
        data = Dataset.from_arguments(None, keys={strategy.role: labels})
        key = replace(data.reader.keys[0], table=len(tables))
        tables += data.tables
    subsets: Iterable[list[Any]]
    with AlignedTables(tables).fix_row_order() as aligned:
        counts = count_split_rows(aligned, key, strategy.count_rows)
        assignments = strategy.create_assignments(counts)
        if is_lazy and as_indices:
            import dask.array as da

            lengths = aligned.get_partition_lengths()
            aligned[0] = da.arange(sum(lengths), chunks=(tuple(lengths),))
        if is_lazy:
            subsets = [
                subset
                for each in assignments
                for subset in split_lazily(aligned, key, each, selectors, len(arrays), is_shuffled)
            ]
        else:
            row_sets: Iterable[Iterable[Array]] = (
                iterate_row_indices(aligned, key, each, selectors, strategy.order_seed)
                for each in assignments
            )
            if len(assignments) > 1 and (thread_count := _choose_thread_count(tables)) > 1:
                row_sets = run_in_order((partial(list, sets) for sets in row_sets), thread_count)
            subsets = (
                [device_of(rows).to_host(rows)]
                if as_indices
                else list(map(take_array_rows, originals, tables, repeat(rows)))
                for rows in chain.from_iterable(row_sets)
            )
    if not as_indices:
        subsets = (list(map(reshape_rows, subset, row_shapes)) for subset in subsets)
    if is_lazy and not as_indices:
        subsets = (list(map(_restore_query_type, originals, arrays, subset)) for subset in subsets)
    return ([*chain(*zip(train, test, strict=True))] for train, test in batched(subsets, 2))


def _choose_thread_count(tables: Sequence[Table]) -> int:
    row_count = tables[0].shape[0]
    if row_count < _MIN_THREADED_ROWS or {*map(device_of, tables)} != {cpu_device()}:
        return 1
    return min(get_thread_budget(), _MAX_CONCURRENT_ROWS // row_count)


def _get_flattened_shape(array: Any, is_lazy: bool) -> tuple[int, ...]:
    """Return the shape of a row if the array must be flattened to a table, and otherwise ()."""
    is_supported = getattr(array, "ndim", 0) <= 2 or (isinstance(array, np.ndarray) and not is_lazy)
    return () if is_supported else tuple(array.shape[1:])


def reshape_rows(array: Any, row_shape: tuple[int, ...]) -> Any:
    """Return the array with each row in `row_shape`, or unchanged if that is ()."""
    if not row_shape:
        return array
    if not is_dask(array):
        array = as_array(array, "X")
        return array.reshape(array.shape[0], *row_shape)
    # Dask's own `reshape` needs known chunk sizes.
    old_axes, new_axes = range(1, array.ndim), range(1, 1 + len(row_shape))
    return array.rechunk(dict.fromkeys(old_axes, -1)).map_blocks(
        reshape_rows, row_shape, drop_axis=list(old_axes), new_axis=list(new_axes),
        chunks=(array.chunks[0], *((size,) for size in row_shape)), meta=get_meta(array),
    )  # fmt: skip


def _restore_query_type(array: Any, table: Table, subset: Table) -> Any:
    return subset if is_dask(array) else convert_query_result(subset, table)


def train_test_split(
    *arrays: Any,
    test_size: float | None = None,
    train_size: float | None = None,
    random_state: Any = None,
    shuffle: bool = True,
    stratify: Any = None,
) -> list[Any]:
    """Split the rows of one or more collections into a training set and a test set.

    A row's set depends on the seed and on the order of the rows, not on their partitioning. In
    memory, a shuffle also permutes the rows of each set. Dask input gives lazy results, after one
    read to count the rows and strata where that is needed. Their rows keep their order and their
    partition, and after a shuffle any later folds or splits of them are drawn at random.

    Parameters
    ----------
    *arrays : arrays, sparse matrices, lists, pandas objects or Dask collections
        With equally many rows, which are paired by position. Arrays may have any dimensions.
    test_size, train_size : float or int, optional
        A fraction of the rows, or a row count. If only one is passed, the other is its
        complement. If neither is, `test_size` is 0.25.
    random_state : int, RandomState or Generator, optional
    shuffle : bool, default=True
        If False, the first rows are for training and the next for testing.
    stratify : array, pandas object, Dask collection, column name or list of names, optional
        Classes whose proportions must be the same in both sets. Names are columns of the first
        collection, and stay in it.

    Returns
    -------
    list
        The training and the test rows of the first collection, then of the next.

    Examples
    --------
    >>> from dmlstats.model_selection import train_test_split
    >>> train_test_split(list("abcdefgh"), test_size=0.25, shuffle=False)[1]
    ['g', 'h']
    >>> labels = [0] * 6 + [1] * 3
    >>> [sorted(rows) for rows in train_test_split(labels, test_size=3, stratify=labels)]
    [[0, 0, 0, 0, 1, 1], [0, 0, 1]]
    """
    if not arrays:
        raise ValueError("At least one array required as input.")
    sizes = check_split_sizes(train_size, test_size)
    strategy = HoldoutStrategy(draw_seed(shuffle, random_state), *sizes)
    if stratify is not None and not shuffle:
        raise ValueError("stratify needs shuffle=True, got shuffle=False.")
    return next(split_arrays(arrays, strategy, stratify))
