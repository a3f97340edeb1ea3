"""Dask graphs over the partitions of several tables, paired by position."""

import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.utils import get_default_shuffle_method

from dmlstats._dask_internals import get_meta, replace_disk_shuffles
from dmlstats._engine.graph.task_graph import LazyPartitions, create_unique_name
from dmlstats._engine.inputs.coalesce import concat_rows
from dmlstats._engine.inputs.column_selection import get_partition_length
from dmlstats._engine.inputs.table_types import Table, is_dask, is_dask_array, is_dask_frame

_COLLECT_FAN_IN = 256
_MAX_TASK_ARRAY_BYTES = 2**22


def count_partitions(table: Table) -> int:
    return table.numblocks[0] if is_dask_array(table) else table.npartitions


def get_known_lengths(table: Table) -> list[int] | None:
    """Return the row count of each partition, or None if that needs a read."""
    if not is_dask(table):
        return [table.shape[0]]
    return None if is_dask_frame(table) or np.isnan(table.shape[0]) else list(table.chunks[0])


def map_partitions_by_position(
    function: Callable[..., Any], tables: Sequence[Table | LazyPartitions], purpose: str
) -> LazyPartitions:
    """Return `function(index, *partitions)` for tables that have equally many partitions.

    Tables of one kind go through Dask's own blockwise operations, which fuse the function with
    the read and share a read between tables.
    """
    call = _IndexedCall(function, name := create_unique_name(purpose))
    if all(map(is_dask_frame, tables)):
        import dask.dataframe as dd

        options = {"align_dataframes": False, "enforce_metadata": False, "meta": (None, object)}
        with disable_file_merging():
            frame = dd.map_partitions(call, *tables, token=name, **options)
            return LazyPartitions.from_delayed(frame.to_delayed())
    if all(map(is_dask_array, tables)):
        return to_lazy_partitions(_map_arrays(call, tables, np.empty(0, object)))
    inputs = list(map(to_lazy_partitions, tables))
    keys = zip(*(partitions.keys for partitions in inputs), strict=True)
    tasks = [Task((name, i), function, i, *map(TaskRef, row)) for i, row in enumerate(keys)]
    return LazyPartitions.from_tasks(tasks, *inputs)


def collect_partitions(
    function: Callable[..., Any], tables: Sequence[Table | LazyPartitions], purpose: str
) -> list[Any]:
    """Compute `function(*partitions)` for each position, and return the results in order."""
    results = map_partitions_by_position(partial(_call_into_list, function), tables, purpose)
    return results.reduce(concat_lists, _COLLECT_FAN_IN)


def _call_into_list(function: Callable[..., Any], _: int, *partitions: Any) -> list[Any]:
    return [function(*partitions)]


def concat_lists[T](lists: Sequence[list[T]]) -> list[T]:
    return [item for items in lists for item in items]


def map_to_array(function: Callable[..., Any], array: Any, meta: Any) -> Any:
    """Return an array whose partitions are `function(index, partition)`. `meta` has no rows."""
    return _map_arrays(_IndexedCall(function, create_unique_name("apply")), [array], meta)


def map_to_frame(function: Callable[..., Any], frame: Any, meta: Any) -> Any:
    """Return a frame whose partitions are `function(index, partition)`, with the same index."""
    call = _IndexedCall(function, create_unique_name("apply"))
    arguments = (call,) if (shared := _share_if_large(call)) is None else (_call_shared, shared)
    return prevent_projection(frame).map_partitions(
        *arguments, meta=meta, enforce_metadata=False, token="dmlstats-apply"
    )


def prevent_projection(frame: Any) -> Any:
    """Return `frame` after a step that shows Dask's optimizer that all its columns are in use.

    For `X.assign(p=result)[["p", "y"]]` it would otherwise build a second X with fewer columns,
    whose disk shuffle leaves the rows in another order.
    """
    return frame.map_partitions(return_partition, meta=get_meta(frame), enforce_metadata=False)


def return_partition(partition: Any) -> Any:
    return partition


@dataclass(frozen=True, repr=False)  # Dask would print the function to name it.
class _IndexedCall:
    """Passes `function` the partition's index, which Dask gives differently to each collection."""

    function: Callable[..., Any]
    name: str

    def __call__(self, *partitions: Any, partition_info: Any = None) -> Any:
        return self.function(partition_info["number"], *partitions)

    def call_on_chunks(self, block_id: tuple[int], *partitions: Any) -> Any:
        return self.function(block_id[0], *partitions)

    def __dask_tokenize__(self) -> str:
        return self.name  # Each call has keys of its own, and the function is not hashed.


def _share_if_large(call: _IndexedCall) -> Any:
    """Return `call` as a key of its own if it holds large arrays, such as a forest, or else None.

    A worker then receives them once, and not with every task.
    """
    buffers: list[pickle.PickleBuffer] = []
    with suppress(pickle.PicklingError, TypeError):  # A local scheduler needs no pickle.
        cloudpickle.dumps(call, 5, buffers.append)
    if sum(memoryview(buffer).nbytes for buffer in buffers) <= _MAX_TASK_ARRAY_BYTES:
        return None
    key = f"function-{call.name}"
    return Delayed(key, {key: DataNode(key, call)})


def _call_shared(partition: Any, call: _IndexedCall, partition_info: Any = None) -> Any:
    return call(partition, partition_info=partition_info)


def _map_arrays(call: _IndexedCall, arrays: Sequence[Any], meta: Any) -> Any:
    import dask.array as da

    from dmlstats._dask_internals import ArrayBlockIdDep

    function: Any = call.call_on_chunks
    operands: list[Any] = [ArrayBlockIdDep(arrays[0].chunks[:1]), ("row",)]
    if (shared := _share_if_large(call)) is not None:
        function, operands = _IndexedCall.call_on_chunks, [shared, None, *operands]
    for index, array in enumerate(arrays):
        operands += [array, ("row", f"column {index}")[: array.ndim]]
    new_axes = dict(zip(["column"], meta.shape[1:], strict=False))
    return da.blockwise(
        function, ("row", *new_axes), *operands, new_axes=new_axes, name=call.name,
        adjust_chunks={"row": arrays[0].chunks[0]}, align_arrays=False, meta=meta,
    )  # fmt: skip


def to_lazy_partitions(table: Table | LazyPartitions) -> LazyPartitions:
    if isinstance(table, LazyPartitions):
        return table
    if is_dask_frame(table):
        # A frame that is converted alone runs a shuffle of its own. Without a cluster, Dask's
        # default is the disk shuffle, which leaves the rows in a different order each time.
        with disable_file_merging(), prefer_task_shuffle():
            return LazyPartitions.from_delayed(replace_disk_shuffles(table).to_delayed())
    array = table.rechunk({1: -1}) if table.ndim == 2 else table
    # Optimizing would drop the annotations that tie tasks to workers or resources.
    is_annotated = any(layer.annotations for layer in array.dask.layers.values())
    return LazyPartitions.from_delayed(array.to_delayed(optimize_graph=not is_annotated).ravel())


def repartition_to_lengths(
    table: Table | LazyPartitions, lengths: list[int], target_lengths: list[int]
) -> Table | LazyPartitions:
    """Return the rows of `table` in partitions of `target_lengths`, which have the same sum."""
    row_ranges = pairwise(accumulate(target_lengths, initial=0))
    if not is_dask(table) and not isinstance(table, LazyPartitions):
        return LazyPartitions.from_values([slice_rows(table, *ends) for ends in row_ranges])
    if lengths == target_lengths:
        return table
    name, source = create_unique_name("repartition"), to_lazy_partitions(table)
    ends, tasks = np.cumsum(lengths), []
    for index, (start, stop) in enumerate(row_ranges):
        first = min(int(ends.searchsorted(start, "right")), len(ends) - 1)
        last = max(int(ends.searchsorted(stop, "left")), first)
        offset = int(ends[first]) - lengths[first]
        inputs = List(*map(TaskRef, source.keys[first : last + 1]))
        tasks.append(Task((name, index), _concat_row_range, inputs, start - offset, stop - offset))
    return LazyPartitions.from_tasks(tasks, source)


def slice_rows(partition: Any, start: int, stop: int) -> Any:
    is_pandas = isinstance(partition, pd.DataFrame | pd.Series)
    return (partition.iloc if is_pandas else partition)[start:stop]


def _concat_row_range(partitions: list[Any], start: int, stop: int) -> Any:
    """Return the rows from `start` to `stop` of consecutive partitions."""
    offsets = accumulate(map(get_partition_length, partitions), initial=0)
    slices = [
        slice_rows(partition, max(start - offset, 0), max(stop - offset, 0))
        for partition, offset in zip(partitions, offsets, strict=False)
    ]
    return concat_rows(list(filter(get_partition_length, slices)) or slices[:1])


_lock = threading.Lock()
_reference_counts: Counter[str] = Counter()
_active_overrides: dict[str, Any] = {}


@contextmanager
def override_config(
    key: str, value: Any, condition: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Set `key` if `condition()` holds, until the last thread that needs it has finished.

    `value` must be the same in every call. Where two `dask.config.set` overlap, the first undoes
    both, and the second restores the first's value.
    """
    with _lock:
        if key not in _active_overrides:
            _active_overrides[key] = dask.config.set({key: value} if condition() else {})
        _reference_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                _active_overrides.pop(key).__exit__(None, None, None)


def disable_file_merging() -> Any:
    """Stop Dask from merging small files, which it does differently for each set of columns."""
    return override_config("optimization.tune.active", False)


def prefer_task_shuffle() -> Any:
    """Have Dask shuffle through tasks where its default is through disk."""
    key = "dataframe.shuffle.method"
    return override_config(key, "tasks", condition=lambda: get_default_shuffle_method() == "disk")
