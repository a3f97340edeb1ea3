"""DBSCAN's fitted attributes, from the rows' codes: arrays in memory, and lazy on Dask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.delayed import Delayed

from dmlstats._dask_internals import get_meta
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats._engine.graph.map_partitions import (
    collect_partitions,
    get_known_lengths,
    map_partitions_by_position,
    prevent_projection,
    repartition_to_lengths,
)
from dmlstats._engine.graph.row_order import mark_array, set_meta_mark
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.block_reader import BlockReader, BlockTask
from dmlstats._engine.inputs.column_selection import get_partition_length
from dmlstats._engine.inputs.table_types import is_dask_frame
from dmlstats._solvers.dbscan.local import decode_labels
from dmlstats._solvers.dbscan.regions import check_unchanged, create_tasks
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.row_samples import concat_rows, download_rows
from dmlstats.cluster._dbscan_lookup import (
    compute_code_table,
    has_variable_row_order,
    look_up_labels,
)
from dmlstats.devices import Device, device_of


class Results(NamedTuple):
    """Arrays of the labels, the core rows' indices and their features, in the fit's row order.

    For Dask input, `lazy_labels` is a collection of the same kind as X.
    """

    labels: Any
    core_indices: Any
    core_rows: Any
    row_count: int
    lazy_labels: Any = None


def create_results(data: Dataset, codes: np.ndarray) -> Results:
    core_indices = np.flatnonzero(codes >= 0)
    core_rows = _take_core_rows(_get_feature_reader(data), None, data.tables[0], codes)
    if not len(core_indices):  # As in scikit-learn, also for sparse X.
        core_rows = np.empty(core_rows.shape, core_rows.dtype)
    return Results(decode_labels(codes), core_indices, core_rows, len(codes))


def create_lazy_results(
    data: Dataset,
    source: Any,
    group_codes: LazyPartitions,
    group_lengths: list[int],
    lengths: list[int],
) -> Results:
    """Return results that have the partitions of X, once `group_codes` has been computed.

    `source` is the caller's X, before its row order was fixed in `data`.
    """
    X, reader = data.tables[0], _get_feature_reader(data)
    codes = repartition_to_lengths(group_codes, group_lengths, lengths)
    core_counts = collect_partitions(_count_core_rows, [codes], "count")
    starts = list(accumulate(lengths, initial=0))
    core_indices = codes.map_each([partial(_find_core_rows, start) for start in starts[:-1]])
    core_rows = map_partitions_by_position(partial(_take_core_rows, reader), [X, codes], "core")
    meta: Any = np.empty((0, reader.X.n_columns), reader.dtype)
    if data.rows.sparse:
        meta = _get_sparse_class(get_meta(X))(meta)
    device = device_of(get_meta(X))
    chunks: Any = get_known_lengths(X) or [np.nan] * len(lengths)
    partitions = codes.map_each([partial(_decode_to_device, device)] * len(lengths))
    labels = label_array = partitions.to_array(chunks, device.to_device(np.empty(0, np.intp)))
    if has_variable_row_order(source):
        table, look_up = compute_code_table(reader, X, codes), partial(look_up_labels, reader)
        labels = _map_to_labels(look_up, prevent_projection(source), table, data.has_shuffle_mark)
    elif is_dask_frame(X):
        labels = _create_positional_labels(data, group_codes, starts)
    elif data.has_shuffle_mark:
        labels = mark_array(labels)
    return Results(
        label_array,
        core_indices.to_array(core_counts, np.empty(0, np.intp)),
        core_rows.with_futures([X]).to_array(core_counts, meta),
        starts[-1],
        labels,
    )


def _create_positional_labels(data: Dataset, group_codes: LazyPartitions, starts: list[int]) -> Any:
    """Dask may yet merge small files, so the rows are counted in the labels' own expression."""
    X = prevent_projection(data.tables[0])
    merged = create_tasks("codes", [(_concat_codes, group_codes.keys)], group_codes)
    ends = X.map_partitions(_count_rows, meta=(None, np.int64), enforce_metadata=False).cumsum()
    label = partial(_label_partition, np.array(starts))
    return _map_to_labels(label, X, merged, data.has_shuffle_mark, ends)


def _map_to_labels(
    function: Callable[..., pd.Series], X: Any, codes: LazyPartitions, is_marked: bool, *others: Any
) -> Any:
    """Return the labels as a function of X's partitions, or `assign` would match them by index.

    An operand that does not derive from X must be a single key, so `codes` covers all rows.
    """
    operand = Delayed(key := codes.keys[0], codes.graph, layer=key[0])
    meta = set_meta_mark(pd.Series([], get_meta(X.index), np.intp, "cluster"), is_marked)
    options = {"enforce_metadata": False, "align_dataframes": False, "token": "dmlstats-labels"}
    return X.map_partitions(function, *others, operand, meta=meta, **options)


def _concat_codes(*codes: np.ndarray) -> np.ndarray:
    return np.concatenate(codes)


def _count_rows(partition: Any) -> pd.Series:
    return pd.Series([get_partition_length(partition)])


def _label_partition(
    starts: np.ndarray, partition: Any, end: pd.Series, codes: np.ndarray
) -> pd.Series:
    stop = int(end.iloc[0])
    check_unchanged(stop in starts)
    labels = decode_labels(codes[stop - get_partition_length(partition) : stop])
    index = partition.index if isinstance(partition, pd.DataFrame) else None
    return pd.Series(labels, index, name="cluster", copy=False)


def _decode_to_device(device: Device, codes: np.ndarray) -> Any:
    with device.activate():
        return device.to_device(decode_labels(codes))


def _count_core_rows(codes: np.ndarray) -> int:
    return int(np.count_nonzero(codes >= 0))


def _find_core_rows(first_row: int, codes: np.ndarray) -> np.ndarray:
    return np.flatnonzero(codes >= 0) + first_row


def _get_feature_reader(data: Dataset) -> BlockReader:
    return replace(data.table_reader, y=None, weights=None, keys=(), device="cpu")


def _get_sparse_class(table: Any) -> Any:
    return sp.csr_matrix if isinstance(table, sp.spmatrix) else sp.csr_array


def _take_core_rows(
    reader: BlockReader, index: int | None, partition: Any, codes: np.ndarray
) -> Any:
    """Return a copy of the core rows' features on the host, in CSR form if they are sparse."""

    def take_from_block(block: Block, task: BlockTask) -> Any:
        rows = np.flatnonzero(codes[task.rows] >= 0)
        return download_rows(block.X, rows, block.device, reader.dtype)

    check_unchanged(get_partition_length(partition) == len(codes))
    tasks = reader.split_into_blocks([partition], index, reader.get_task_thread_count())
    core_rows = concat_rows(list(map_block_tasks(tasks, take_from_block)))
    return _get_sparse_class(partition)(core_rows) if sp.issparse(core_rows) else core_rows
