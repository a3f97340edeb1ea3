"""Splitting of tables by fold, without moving rows between partitions."""

__lazy_modules__ = ["dmlstats.devices.cpu.sampling.splits"]

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._dask_internals import get_meta
from dmlstats._engine.graph.alignment import AlignedTables, get_lengths
from dmlstats._engine.graph.row_order import mark_array, set_meta_mark
from dmlstats._engine.inputs.arrow_conversion import take_arrow_rows
from dmlstats._engine.inputs.column_selection import Selection, is_single_array
from dmlstats._engine.inputs.table_sources import SHUFFLE_MARK
from dmlstats._engine.inputs.table_types import (
    Table,
    is_arrow,
    is_dask,
    is_dask_array,
    is_labeled,
    is_polars,
)
from dmlstats._engine.operations.split_assignment import (
    FoldAssignment,
    FoldSelector,
    apply_to_partition,
    make_featureless_block,
)
from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.quantiles.bucket_counts import create_data_changed_error
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.sampling.splits import take_rows
from dmlstats.devices.cpu.threads import run_on_threads

# Assigning this many rows, only to compute an array's chunk sizes, takes a second or two.
_MAX_ROWS_WITH_KNOWN_CHUNKS = 10**8
_MIN_ELEMENTS_PER_THREAD = 2**19
_MERGE_FAN_IN = 32


def count_split_rows(
    tables: AlignedTables, key: Selection | None, summarize: Callable[[Block], Summary]
) -> Any:
    """Return the merged summary of `key` over the aligned partitions, and set `tables.lengths`.

    If the partitions match, this takes one read at most: of `key` and of one column of each frame.
    """
    summary, is_lazy = None, any(map(is_dask, tables))
    if is_lazy and key is not None:
        task = partial(apply_to_partition, summarize, key)
        summary = tables.reduce_partitions(task, _merge_summaries, _MERGE_FAN_IN, [key])
    if sum(lengths := tables.get_partition_lengths()) == 0:
        raise ValueError("There are no rows to split: n_samples=0.")
    if not is_lazy:
        return apply_to_partition(summarize, key, None, *tables)
    blocks = starmap(make_featureless_block, enumerate(lengths))
    return _merge_summaries(list(map(summarize, blocks))) if key is None else summary


def _merge_summaries(summaries: Sequence[Any]) -> Any:
    return summaries[0].merge(summaries)


def iterate_row_indices(
    tables: AlignedTables,
    key: Selection | None,
    assignment: FoldAssignment,
    selectors: Sequence[FoldSelector],
    order_seed: int | None,
) -> Iterator[Array]:
    """Yield each selector's row indices, for tables in memory. `order_seed` permutes them."""
    needs_ids = not assignment.is_contiguous or device_of(tables[0]).type != "cpu"
    fold_ids = apply_to_partition(assignment, key, None, *tables) if needs_ids else None
    for selector in selectors:
        if fold_ids is None:
            rows = selector.select_contiguous_rows(assignment.sizes)
        else:
            rows = selector.select_rows(fold_ids, assignment.sizes)
        if order_seed is not None:
            seeds = np.random.SeedSequence([order_seed, 1 + selector.fold])
            rows = device_of(rows).permute_rows(rows, seeds.generate_state(1, np.uint64)[0])
        yield rows


def split_lazily(
    tables: AlignedTables,
    key: Selection | None,
    assignment: FoldAssignment,
    selectors: Sequence[FoldSelector],
    table_count: int,
    is_shuffled: bool,
) -> list[list[Table]]:
    """Return each selector's rows of the first `table_count` tables, as Dask collections.

    The results are built on the present partitions. Dask's optimizer, which merges files
    differently for each set of columns, cannot change them and so move a row to another fold.
    """
    tables = tables.replace_tables(map(_prepare_table, tables))
    lengths = tables.get_partition_lengths()
    task = partial(_assign_partition, key, assignment, table_count)
    assigned = tables.map_partitions(task, "assign").with_futures(tables)
    sizes: list[Any] = [None] * len(lengths)
    if sum(lengths) <= _MAX_ROWS_WITH_KNOWN_CHUNKS and not all(
        map(is_labeled, tables[:table_count])
    ):
        sizes = list(map(assignment.count_partition_rows, range(len(lengths))))

    def build_collection(selector: FoldSelector, index: int) -> Table:
        table = tables[index]
        meta = get_meta(table) if is_dask(table) else take_table_rows(table, np.empty(0, np.intp))
        partitions = assigned.map_each([partial(_take_fold, index, selector)] * len(lengths))
        if is_labeled(table):
            is_aligned = is_dask(table) and (tables.lengths or [])[index] == lengths
            divisions = table.divisions if is_aligned and table.known_divisions else None
            name = SHUFFLE_MARK if is_shuffled else "frame"
            return partitions.to_frame(set_meta_mark(meta, is_shuffled), divisions, name)
        chunks = [np.nan if size is None else selector.count_rows(size) for size in sizes]
        array = partitions.to_array(chunks, _reshape_meta(meta, table.shape[1:]))
        return mark_array(array) if is_shuffled else array

    return [[build_collection(selector, i) for i in range(table_count)] for selector in selectors]


def _prepare_table(table: Table) -> Table:
    """Return a table with whole rows in each chunk, and an array of a pandas dtype as a Series."""
    if is_dask_array(table) and table.ndim == 2:
        return table.rechunk({1: -1})
    # A Dask array cannot hold a pandas dtype.
    is_vector = table.ndim == 1 and not is_labeled(table)
    return pd.Series(table) if is_vector and not isinstance(table.dtype, np.dtype) else table


def _assign_partition(
    key: Selection | None,
    assignment: FoldAssignment,
    table_count: int,
    index: int,
    *partitions: Any,
) -> tuple[Any, ...]:
    """Return partition `index` of the first `table_count` tables, and then its fold ids."""
    partitions = tuple(item[0] if isinstance(item, list) else item for item in partitions)
    if len(set(get_lengths(*partitions))) > 1:
        raise create_data_changed_error()
    return *partitions[:table_count], apply_to_partition(assignment, key, index, *partitions)


def _take_fold(index: int, selector: FoldSelector, assigned: tuple[Any, ...]) -> Any:
    return take_table_rows(assigned[index], selector.select_rows(assigned[-1]))


def _reshape_meta(meta: Any, row_shape: tuple[int, ...]) -> Any:
    """Return an array of shape `(0, *row_shape)`. Dask's meta has length 0 on every axis."""
    if hasattr(meta, "strides"):
        return meta.reshape(0, *row_shape)
    return type(meta)((0, *row_shape), dtype=meta.dtype)


def take_table_rows(table: Any, rows: Array, threads: int = 1) -> Any:
    """Return a copy of some rows of a table in memory. `rows` may be on any device."""
    if is_polars(table) or is_arrow(table):
        rows = device_of(rows).to_host(rows)
        return table[rows] if is_polars(table) else take_arrow_rows(table, rows)
    if not (device := device_of(table)).holds(rows):
        rows = device.to_device(device_of(rows).to_host(rows))
    if device.type != "cpu":
        return device.take_rows(device.adopt(table), rows)
    if threads > 1:
        threads = min(threads, 1 + len(rows) * prod(table.shape[1:]) // _MIN_ELEMENTS_PER_THREAD)
    if threads > 1 and type(table) is pd.DataFrame and not table.attrs:
        return _take_frame_rows(table, rows, threads)
    if isinstance(table, pd.DataFrame | pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return table.take(rows)
    if not hasattr(table, "strides"):
        return table.tocsr()[rows]
    return take_rows(table, rows, threads)


def _take_frame_rows(frame: pd.DataFrame, rows: np.ndarray, thread_count: int) -> pd.DataFrame:
    """Do `frame.take(rows)` on several threads, each for a range of the columns."""
    index = frame.index.take(rows)
    if is_single_array(frame):
        values = take_rows(frame.to_numpy(), rows, thread_count)
        return pd.DataFrame(values, index, frame.columns, copy=False)
    values = frame.reset_index(drop=True)

    def take_columns(thread: int, _: int) -> pd.DataFrame:
        start, stop = (frame.shape[1] * i // thread_count for i in (thread, thread + 1))
        return values.iloc[:, start:stop].take(rows).reset_index(drop=True)

    result = pd.concat(run_on_threads(take_columns, thread_count), axis=1)
    result.index, result.columns = index, frame.columns
    return result
