"""Work on every pair of a partition of queries and a group of another table's partitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, batched, chain, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from dmlstats._dask_internals import get_meta
from dmlstats._engine.core.algorithm import Request
from dmlstats._engine.core.progress import show_progress_bar
from dmlstats._engine.core.resources import get_default_client, get_memory_limit, get_thread_budget
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.local_pass import PassRunner, make_no_rows_error
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.graph.map_partitions import get_known_lengths, prevent_projection
from dmlstats._engine.graph.task_graph import LazyPartitions, Subgraph, create_unique_name
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.inputs.table_types import Table, is_dask, is_dask_array, is_dask_frame
from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats.devices import Device, device_of

# Small partitions are grouped up to this size, so that a task's work outweighs its overhead.
_GROUP_BYTES = 2**26
_TASKS_PER_THREAD = 4
_MERGE_FAN_IN = 8
# All the queries share one read of a table that takes at most this fraction of a process's memory.
_SHARED_MEMORY_FRACTION = 0.25
# A read may serve the few partitions that were split from it. A task that serves more is a shuffle.
_MAX_TASK_USES = 4

# Makes the result rows of a partition from its first row's number and its merged summary.
type Finalize = Callable[[int, Any], np.ndarray]


class _IndexedSummary(NamedTuple):
    summary: Any
    labels: pd.Index | None  # The index of a frame's partition.


@dataclass(frozen=True)
class PartitionSummaries:
    """One lazy summary for each partition of `tables`. Results have the type of the first table.

    For a frame, `summarize_frame(index, partition)` summarizes a partition's features.
    """

    summaries: LazyPartitions
    tables: Sequence[Table]
    summarize_frame: Callable[[int, Any], _IndexedSummary] | None = None

    @classmethod
    def from_features(
        cls, data: Dataset, summarize: Callable[[Block], Summary]
    ) -> PartitionSummaries:
        """Summarize the features alone. In memory, they are one partition, summarized at once."""
        X, reader = data.tables[0], replace(data.table_reader, y=None, weights=None, keys=())
        task = partial(_summarize_partition, reader, Request(summarize, data.rows.transforms))
        if is_dask(X):
            data = replace(data, tables=AlignedTables([X]))
            summaries = data.map_partitions(task, "queries", reads_all_columns=True)
            return cls(summaries, [X], task if is_dask_frame(X) else None)
        if X.shape[0] == 0:
            raise make_no_rows_error(reader.X.n_columns)
        return cls(LazyPartitions.from_values([task(None, X)]), [X])

    @classmethod
    def from_training_data(
        cls,
        data: Dataset,
        summarize: Callable[[Block], Summary],
        summarize_features: Callable[[Block], Summary],
    ) -> PartitionSummaries:
        """Summarize all tables of Dask input, after `data.run` has verified their alignment."""
        reader = replace(data.table_reader, is_in_memory=False)
        task = partial(_summarize_partition, reader, Request(summarize))
        features_reader = replace(data.table_reader, y=None, weights=None, keys=())
        frame_task = partial(_summarize_partition, features_reader, Request(summarize_features))
        is_frame = is_dask_frame(data.tables[0])
        return cls(data.map_partitions(task, "rows"), data.tables, frame_task if is_frame else None)

    def with_lengths(self, lengths: Sequence[int]) -> PartitionSummaries:
        """Return these summaries for results that are arrays with partitions of `lengths` rows."""
        import dask.array as da

        meta = get_meta(self.tables[0]) if is_dask_array(self.tables[0]) else np.empty((0, 1))
        array = da.empty((sum(lengths), 1), chunks=(tuple(lengths), 1))
        tables = [array.map_blocks(np.copy, meta=meta), *self.tables]
        return PartitionSummaries(self.summaries, tables)

    def gather(self) -> Any:
        """Return the summary of all partitions, in this process."""
        return self.summaries.reduce(_merge_summaries, _MERGE_FAN_IN).summary

    def create_groups(
        self,
        lengths: Sequence[int],
        row_bytes: int,
        prepare: Callable[[int, int, Any], Any],
        queries: PartitionSummaries,
    ) -> LazyPartitions:
        """Divide the partitions into groups, enough to keep all threads busy with `queries`.

        Each is an iterable of `prepare(start_row, stop_row, summary)` for ranges of partitions.
        If the table is too large to keep, a group reads them one at a time, in each iteration.
        """
        client, starts = get_default_client(), list(accumulate(lengths, initial=0))
        threads = [get_thread_budget()] if client is None else list(client.nthreads().values())
        query_count, nbytes = len(queries.summaries.keys), starts[-1] * row_bytes
        min_group_count = max(1, -(-_TASKS_PER_THREAD * sum(threads) // query_count))
        is_large = nbytes > _GROUP_BYTES and nbytes > _get_shared_memory_limit(client)
        # A frame's results are a function of its partitions, which one group lets Dask fuse.
        prefers_one = queries.summarize_frame is not None and (query_count > 1 or len(threads) <= 1)
        rereads = (query_count > 1 or prefers_one) and is_large and len(lengths) > _MAX_TASK_USES
        if rereads and (subgraphs := self.summaries.extract_subgraphs(_MAX_TASK_USES)):
            functions = [partial(prepare, *ends) for ends in pairwise(starts)]
            ranges = group_partitions(starts, 1 if prefers_one else min_group_count)
            groups = [_RereadGroup(subgraphs[indexes], functions[indexes]) for indexes in ranges]
            return LazyPartitions.from_values(groups, "group")
        group_count = max(min_group_count, -(-nbytes // _GROUP_BYTES))
        if prefers_one and is_large:  # Dask's planning of a frame is quadratic in the group count.
            task_bytes = _get_shared_memory_limit(client) / (2 * max(threads, default=1))
            group_count = min(group_count, math.ceil(nbytes / task_bytes))
        name, tasks = create_unique_name("group"), list[Task]()
        for indexes in group_partitions(starts, 1 if prefers_one and not is_large else group_count):
            function = partial(prepare, starts[indexes.start], starts[indexes.stop])
            inputs = List(*map(TaskRef, self.summaries.keys[indexes]))
            tasks.append(Task((name, len(tasks)), partial(_prepare_group, function), inputs))
        return LazyPartitions.from_tasks(tasks, self.summaries)

    def cross_join(
        self,
        groups: LazyPartitions,
        compare: Callable[[Any, Any], Summary],
        finalize: Finalize,
        n_columns: int,
        lengths: Sequence[int] | None = None,
        dtype: type = float,
    ) -> Table:
        """Return a table with the first table's partitions and index, lazy if that is.

        For each partition, `compare(summary, member)` is merged over all members of all `groups`.
        `finalize` gets the number of the partition's first row only if `lengths` is passed.
        """
        table, keys = self.tables[0], self.summaries.keys
        join = partial(_compare_with_group, compare)
        empty: np.ndarray = np.empty((0, n_columns), dtype)
        meta = pd.DataFrame(empty, get_meta(table.index)) if is_dask_frame(table) else None
        if self.summarize_frame is not None and (len(groups.keys) == 1 or len(keys) > 1):
            search = partial(_compare_frame_partition, self.summarize_frame, join)
            return _join_frame(table, groups, search, finalize, bool(lengths), meta)
        name, result_keys = create_unique_name("pair"), []
        tasks: list[Task] = []

        def add_task(function: Callable[..., Any], *arguments: Any) -> TaskRef:
            tasks.append(Task((name, len(tasks)), function, *arguments))
            return TaskRef(tasks[-1].key)

        device = device_of(empty if dtype is object else get_meta(table))
        to_table = _finalize_frame if is_dask_frame(table) else partial(_finalize_array, device)
        first_rows = accumulate(lengths, initial=0) if lengths else repeat(0)
        for key, first_row in zip(keys, first_rows, strict=False):
            results = [add_task(join, TaskRef(key), TaskRef(group)) for group in groups.keys]
            while len(results) > _MERGE_FAN_IN:
                results = [
                    add_task(_merge_summaries, List(*batch))
                    for batch in batched(results, _MERGE_FAN_IN)
                ]
            result_keys.append(add_task(partial(to_table, finalize, first_row), List(*results)).key)
        output = replace(LazyPartitions.from_tasks(tasks, self.summaries, groups), keys=result_keys)
        if meta is not None:
            return output.to_frame(meta, table.divisions)
        if is_dask(table):
            chunks: Any = get_known_lengths(table) or [np.nan] * len(keys)
            return output.to_array(chunks, device.to_device(empty))
        with show_progress_bar():
            return output.reduce(itemgetter(0), 2)


def replace_features(data: Dataset, table: Table) -> Dataset:
    """Return `data` with the columns of `table` as the features of its rows."""
    reader, tables = data.table_reader, list(data.tables)
    if labels := [role.labels or () for role in reader.selections[1:] if role.table == 0]:
        tables.append(tables[0][list(dict.fromkeys(chain(*labels)))])

    def relocate(role: Any) -> Any:
        is_in_first_table = isinstance(role, Selection) and role.table == 0
        return replace(role, table=len(tables) - 1) if is_in_first_table else role

    roles = {"y": relocate(reader.y), "weights": relocate(reader.weights)}
    keys = tuple(map(relocate, reader.keys))
    reader = replace(Dataset.from_arguments(table).reader, **roles, keys=keys)
    tables = AlignedTables([table, *tables[1:]])
    tables.query = data.tables.query
    return replace(data, reader=reader, tables=tables, transformed_rows=None, source_reader=None)


@dataclass(frozen=True)
class _RereadGroup:
    """Partitions that are read inside the task that iterates, so that Dask keeps none of them."""

    subgraphs: Sequence[Subgraph]
    functions: Sequence[Callable[[Any], Any]]

    def __iter__(self) -> Iterator[Any]:
        pairs = zip(self.subgraphs, self.functions, strict=True)
        return (prepare(subgraph.compute().summary) for subgraph, prepare in pairs)


def _get_shared_memory_limit(client: Any) -> float:
    return _SHARED_MEMORY_FRACTION * get_memory_limit(client)


def group_partitions(starts: list[int], max_count: int) -> list[slice]:
    """Return up to `max_count` ranges of partition indexes, with about as many rows each."""
    firsts = np.searchsorted(starts[:-1], np.arange(max_count) * (starts[-1] / max_count)).tolist()
    return [slice(*ends) for ends in pairwise(sorted({*firsts, len(starts) - 1}))]


def _summarize_partition(
    reader: BlockReader, request: Request, index: int | None, *partitions: Any
) -> _IndexedSummary:
    _, summary = PassRunner(1).run_pass(reader, {index: partitions}, [request]).members
    is_lazy_frame = index is not None and isinstance(partitions[0], pd.DataFrame)
    return _IndexedSummary(summary, partitions[0].index if is_lazy_frame else None)


def _merge_summaries(results: Sequence[_IndexedSummary]) -> _IndexedSummary:
    summaries = [result.summary for result in results]
    return _IndexedSummary(summaries[0].merge(summaries), results[0].labels)


def _prepare_group(prepare: Callable[[Any], Any], results: list[_IndexedSummary]) -> list[Any]:
    return [prepare(_merge_summaries(results).summary)]


def _compare_with_group(
    compare: Callable[[Any, Any], Summary], queries: _IndexedSummary, group: Iterable[Any]
) -> _IndexedSummary:
    summaries = map(partial(compare, queries.summary), group)
    return _IndexedSummary(reduce(Summary.merge_pair, summaries), queries.labels)


def _finalize_array(
    device: Device, finalize: Finalize, first_row: int, results: list[_IndexedSummary]
) -> Any:
    return device.to_device(finalize(first_row, _merge_summaries(results).summary))


def _finalize_frame(
    finalize: Finalize, first_row: int, results: list[_IndexedSummary]
) -> pd.DataFrame:
    summary, labels = _merge_summaries(results)
    return pd.DataFrame(finalize(first_row, summary), labels, copy=False)


def _join_frame(
    frame: Table,
    groups: LazyPartitions,
    search: Callable[..., _IndexedSummary],
    finalize: Finalize,
    needs_first_row: bool,
    meta: pd.DataFrame | None,
) -> Table:
    """Return results as a function of the frame's partitions, or `assign` would match by index."""

    def map_frames(
        function: Any, first: Table, *arguments: Any, meta: Any = (None, object)
    ) -> Table:
        options = {"meta": meta, "enforce_metadata": False, "align_dataframes": False}
        return first.map_partitions(function, *arguments, **options)

    def count_row_ends(results: Sequence[Table]) -> Table:
        # As a second use of each result, this also keeps Dask from fusing their searches into one
        # task, which would need all their groups in memory.
        return map_frames(_count_labels, *results, meta=(None, np.int64)).cumsum()

    frame = prevent_projection(frame)
    results = [map_frames(search, frame, Delayed(k, groups.graph, layer=k[0])) for k in groups.keys]
    while len(results) > _MERGE_FAN_IN:
        results = [
            map_frames(_merge_operands, count_row_ends(b), *b)
            for b in batched(results, _MERGE_FAN_IN)
        ]
    # Dask may yet merge small files, so the rows are counted in the same expression.
    ends = count_row_ends(results) if needs_first_row or len(results) > 1 else None
    return map_frames(partial(_finalize_operands, finalize), *results, ends, meta=meta)


def _compare_frame_partition(
    summarize: Callable[[int, Any], _IndexedSummary],
    join: Callable[[_IndexedSummary, Any], _IndexedSummary],
    partition: pd.DataFrame,
    group: Iterable[Any],
    partition_info: Any = None,
) -> _IndexedSummary:
    return join(summarize(partition_info["number"], partition), group)


def _count_labels(result: Any, *_: _IndexedSummary) -> pd.Series:
    return pd.Series([len(result.labels)])


def _merge_operands(_: pd.Series, *results: _IndexedSummary) -> _IndexedSummary:
    return _merge_summaries(results)


def _finalize_operands(finalize: Finalize, *operands: Any) -> pd.DataFrame:
    *results, end = operands
    first_row = 0 if end is None else int(end.iloc[0]) - len(results[0].labels)
    return _finalize_frame(finalize, first_row, results)
