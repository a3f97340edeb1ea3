"""`opg.run`: persist and align the collections, start the ranks, and assemble their results.

Unlike the tables of a `Dataset`, the collections may have different row counts. Those with equal
counts are aligned, by the same rules as in `AlignedTables`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask import threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph

from dmlstats._engine.core.resources import get_current_worker, get_default_client
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.graph.map_partitions import (
    get_known_lengths,
    repartition_to_lengths,
    to_lazy_partitions,
)
from dmlstats._engine.graph.row_order import SeparateShufflesError, count_lengths
from dmlstats._engine.graph.task_graph import LazyPartitions, create_unique_name
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.table_types import (
    Table,
    get_first_future,
    get_persisted_partitions,
    is_dask,
)
from dmlstats._settings import get_setting
from dmlstats.collectives import current, inside_rank, run_single_rank
from dmlstats.devices import cuda_device, device_of
from dmlstats.opg._matrix import Layout, Matrix, PartDescriptor
from dmlstats.opg._rank_partitions import (
    LocalTable,
    MisalignedLengths,
    PartitionStore,
    TableLocation,
    activate_rank_device,
    call_with_local_tables,
)

type Path = tuple[Any, ...]
type RankFunction = Callable[[list[LocalTable], PartitionStore], Any]


def run(function: Callable[..., Any], *collections: Any) -> Any:
    """Call `function(*matrices)` once on each rank.

    The ranks are the running workers of the cluster that holds the data, or else of Dask's default
    client. With no cluster there is one rank, in this process.

    Parameters
    ----------
    function : callable
        Gets one read-only `Matrix` for each collection. It is never run twice.
    *collections : Dask array or DataFrame, or in-memory table
        Lazy ones are persisted for the call. Those with equally many rows get the same parts and
        owners. A one-dimensional one is one column. Float32 stays, and all else becomes float64.

    Returns
    -------
    list or dask.array.Array
        The ranks' results, in rank order; or, if they return a `Matrix`, one Dask array whose parts
        stay on the workers. It has no lineage: losing a part is an error. A `Matrix` inside tuples,
        lists and dicts becomes the same Dask array in every rank's result.

    Raises
    ------
    dmlstats.collectives.RankLostError
        If a worker is lost after the function has started.
    RuntimeError
        Inside a rank or a Dask task.
    Exception
        The first error that a rank raised.

    Examples
    --------
    >>> import dask.array as da
    >>> from dmlstats import opg
    >>> X = da.arange(6, chunks=4)
    >>> opg.run(opg.mean, X)
    [array([2.5])]
    >>> opg.run(lambda A: opg.mean_center(A, opg.mean(A)), X).compute().T
    array([[-2.5, -1.5, -0.5,  0.5,  1.5,  2.5]])
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}.")
    main = partial(_run_on_rank, function, get_setting("device"))
    results, stored = zip(*_launch(main, collections), strict=True)
    arrays = _build_dask_arrays(stored)
    if () in arrays:
        return arrays[()]
    return [
        _replace_nested(result, _Placeholder, lambda _, path: arrays[path]) for result in results
    ]


class _Placeholder:
    """Replaces a `Matrix` in a rank's result."""


@dataclass(frozen=True)
class _StoredMatrix:
    """Handles to one rank's parts of a returned matrix, by part index."""

    descriptor: PartDescriptor
    dtype: np.dtype
    parts: dict[int, Any]
    on_gpu: bool


def _run_on_rank(
    function: Callable[..., Any], device: str, tables: list[LocalTable], store: PartitionStore
) -> tuple[Any, dict[Path, _StoredMatrix]]:
    stored: dict[Path, _StoredMatrix] = {}

    def store_matrix(A: Matrix, path: Path) -> _Placeholder:
        handles, on_gpu = {}, False
        for index, part in zip(A.indices, A.views, strict=True):
            handles[index], on_gpu = store.store_on_worker(part), device_of(part).type == "cuda"
        stored[path] = _StoredMatrix(A.descriptor, A.dtype, handles, on_gpu)
        return _Placeholder()

    with activate_rank_device(tables, device):
        result = function(*map(_build_matrix, tables))
    return _replace_nested(result, Matrix, store_matrix), stored


def _build_matrix(table: LocalTable) -> Matrix:
    reader = table.location.reader
    parts: Any = zip(table.owners, table.lengths, strict=True)
    layout = Layout.COLUMN_MAJOR if table.is_column_major else Layout.ROW_MAJOR
    descriptor = PartDescriptor(
        sum(table.lengths), reader.X.n_columns, parts, current().rank, layout
    )
    return Matrix(table, descriptor, reader.dtype)


def _build_dask_arrays(stored: tuple[dict[Path, _StoredMatrix], ...]) -> dict[Path, Any]:
    """Return one Dask array for each returned matrix, by its path in the result."""
    signatures = [
        {path: (matrix.descriptor, matrix.dtype) for path, matrix in by_path.items()}
        for by_path in stored
    ]
    for rank, by_path in enumerate(signatures):
        if by_path != signatures[0]:
            raise ValueError(
                "every rank must return the same matrices at the same positions, but rank 0 "
                f"returned {signatures[0] or 'none'} and rank {rank} {by_path or 'none'}."
            )
    return {path: _build_dask_array([by_path[path] for by_path in stored]) for path in stored[0]}


def _build_dask_array(by_rank: list[_StoredMatrix]) -> Any:
    import dask.array as da

    descriptor, name = by_rank[0].descriptor, create_unique_name("matrix")
    meta = np.empty((0, descriptor.n_cols), by_rank[0].dtype)
    if any(matrix.on_gpu for matrix in by_rank):
        with suppress(ImportError, RuntimeError):  # The client may have no GPU.
            meta = cuda_device(0).to_device(meta)
    graph = {(name, index, 0): part for matrix in by_rank for index, part in matrix.parts.items()}
    chunks = tuple(size for _, size in descriptor.parts) or (0,), (descriptor.n_cols,)
    return da.Array(graph or {(name, 0, 0): meta}, name, chunks, meta=meta)


def _replace_nested(
    value: Any, item_type: type, convert: Callable[[Any, Path], Any], path: Path = ()
) -> Any:
    """Return `value` with each `item_type` in it converted. Other containers are not copied."""
    if isinstance(value, item_type):
        return convert(value, path)
    if not isinstance(value, tuple | list | dict):
        return value
    changed = {
        key: new_item
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        if (new_item := _replace_nested(item, item_type, convert, (*path, key))) is not item
    }
    if not changed:
        return value
    rebuilt = list(value) if isinstance(value, tuple) else copy(value)
    for key, new_item in changed.items():
        rebuilt[key] = new_item
    return getattr(value, "_make", tuple)(rebuilt) if isinstance(value, tuple) else rebuilt


@dataclass(frozen=True)
class _Input:
    """A table, with its partitions' `lengths` and computed `partitions` once those are known."""

    table: Table | LazyPartitions
    reader: BlockReader
    lengths: list[int] | None
    partitions: list[Any] | None

    @classmethod
    def from_table(cls, table: Table) -> _Input:
        partitions = get_persisted_partitions(table) if is_dask(table) else [table]
        reader = Dataset.from_arguments(table).reader
        return cls(table, reader, get_known_lengths(table), partitions)

    @property
    def client(self) -> Any:
        future = get_first_future(self.partitions) if self.partitions else None
        return future and future.client


def _launch(function: RankFunction, collections: Sequence[Any]) -> list[Any]:
    """Call `function(tables, store)` at most once on each rank, and return the results.

    The ranks are the workers of the data's cluster or of the default one, or else this process.
    """
    if inside_rank() or get_current_worker() is not None:
        raise RuntimeError(
            "opg.run cannot be called inside a rank or a Dask task, which its ranks would wait "
            "for. Inside a rank, call the function directly."
        )
    tables = [Dataset.from_arguments(collection).tables[0] for collection in collections]
    inputs = list(map(_Input.from_table, _share_row_order(tables)))
    client = next((item.client for item in inputs if item.client), None) or get_default_client()
    # Unknown lengths are assumed to match until the ranks have counted them.
    inputs = _persist(client, _repartition(client, inputs))
    results = _start_ranks(client, function, inputs)
    if not isinstance(results[0], MisalignedLengths):
        return results
    inputs = [
        replace(item, lengths=lengths)
        for item, lengths in zip(inputs, results[0].lengths, strict=True)
    ]
    return _start_ranks(client, function, _persist(client, _repartition(client, inputs)))


def _share_row_order(tables: list[Table]) -> list[Table]:
    """Return the tables after `AlignedTables` has paired those with equal row counts."""
    with suppress(SeparateShufflesError):  # Counting the rows costs a read, so it comes second.
        return AlignedTables(tables)
    row_counts, groups = [sum(count_lengths(table)) for table in tables], defaultdict(list)
    for row_count, table in zip(row_counts, tables, strict=True):
        groups[row_count].append(table)
    aligned = {row_count: iter(AlignedTables(group)) for row_count, group in groups.items()}
    return [next(aligned[row_count]) for row_count in row_counts]


def _repartition(client: Any, inputs: list[_Input]) -> list[_Input]:
    """Give tables of equal row counts the partitions of the one that would cost most to move."""
    inputs, targets = list(inputs), dict[int, list[int]]()
    sort_keys = [(not is_dask(i.table), not i.client, -i.reader.X.n_columns) for i in inputs]
    for index in sorted(range(len(inputs)), key=sort_keys.__getitem__):
        if (lengths := (item := inputs[index]).lengths) is None:
            continue
        is_partitioned = is_dask(item.table) or isinstance(item.table, LazyPartitions)
        is_scattered = client is not None and not is_partitioned
        if (row_count := sum(lengths)) not in targets:
            targets[row_count] = (
                _divide_among_workers(client, row_count) if is_scattered else lengths
            )
        if is_scattered or lengths != targets[row_count]:
            table = repartition_to_lengths(item.table, lengths, targets[row_count])
            inputs[index] = _Input(table, item.reader, targets[row_count], None)
    return inputs


def _divide_among_workers(client: Any, row_count: int) -> list[int]:
    partition_count = max(min(len(client.nthreads()), row_count), 1)
    return np.diff(np.arange(partition_count + 1) * row_count // partition_count).tolist()


def _persist(client: Any, inputs: list[_Input]) -> list[_Input]:
    """Compute, in one graph, every table that is not yet where the ranks will run."""
    lazy = {
        index: to_lazy_partitions(item.table)
        for index, item in enumerate(inputs)
        if item.partitions is None or (client is not None and item.client is None)
    }
    if not lazy:
        return inputs
    graph = HighLevelGraph.merge(*(partitions.graph for partitions in lazy.values()))
    get: Any = partial(client.get, sync=False) if client else get_scheduler() or threaded.get
    values = dict(zip(lazy, get(graph, [item.keys for item in lazy.values()]), strict=True))
    return [
        replace(item, partitions=list(values[index])) if index in values else item
        for index, item in enumerate(inputs)
    ]


def _start_ranks(client: Any, function: RankFunction, inputs: list[_Input]) -> list[Any]:
    partitions, locations = _zip_partitions(inputs)
    main: Any = partial(call_with_local_tables, function, locations)
    if client is None:
        return [run_single_rank(main, PartitionStore(partitions))]
    from dmlstats._engine.executors.rank_assignment import launch_on_partitions

    return launch_on_partitions(client, main, partitions, retry=False, uses_all_workers=True)


def _zip_partitions(inputs: list[_Input]) -> tuple[list[list[Any]], list[TableLocation]]:
    """Zip the partitions of tables that may be aligned, so that they get the same owners."""
    are_lengths_known = all(item.lengths is not None for item in inputs)
    groups: dict[Hashable, dict[int, Any]] = defaultdict(dict)
    # The holder of the first table's partition becomes the owner, so the widest table goes first.
    sort_keys = [(-item.reader.X.n_columns, not is_dask(item.table)) for item in inputs]
    for index in sorted(range(len(inputs)), key=sort_keys.__getitem__):
        item: Any = inputs[index]
        key = tuple(item.lengths) if are_lengths_known else len(item.partitions)
        groups[key][index] = item.partitions
    partitions: list[list[Any]] = []
    locations: list[Any] = [None] * len(inputs)
    for group in groups.values():
        start = len(partitions)
        partitions += map(list, zip(*group.values(), strict=True))
        for index_in_group, index in enumerate(group):
            item, indexes = inputs[index], range(start, len(partitions))
            locations[index] = TableLocation(item.reader, indexes, index_in_group, item.lengths)
    return partitions, locations
