"""The binned table and the rows of each node: the launchers of `kernels/tree_rows.cu`.

| array | layout |
|---|---|
| `bins` | uint8 (rows, columns), row-major, padded to whole windows of the histogram kernel. |
| `rows` | uint32 (2 × rows,): the kernels' `RowIndex`. |
| `segments` | int64 (nodes, 2): the start and stop of each node's positions. |
"""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    get_max_shared_bytes,
    launch,
    plan_element_grid,
)
from dmlstats.devices.kernel_api.trees import Shard

# The shared memory of the histogram kernel, for each column of its window.
COUNTER_BYTES_PER_COLUMN = 4096
_NARROW_WINDOW, _WIDE_WINDOW = 8, 32
_ROW_INDEX, _NODE_RANGES = np.dtype("i8, i8, i8"), np.dtype("i8, i8, i8, i8")
_INITIAL_NODE_COUNT = 2048
# Starting on a node takes a block about as long as this many rows.
NODE_COST = 2048
_BLOCKS_PER_SM = 8


def choose_window(column_count: int) -> int:
    """Return the number of columns whose counters a thread block holds."""
    fits = get_max_shared_bytes() >= _WIDE_WINDOW * COUNTER_BYTES_PER_COLUMN
    return _WIDE_WINDOW if fits and column_count > _NARROW_WINDOW else _NARROW_WINDOW


def assign_bins(columns: Columns, edges: np.ndarray) -> Array:
    bins, table = cupy.empty((len(edges), columns.n_rows), np.uint8), Table.from_columns(columns)
    grid = plan_element_grid(columns.n_rows)
    launch("assign_bins", grid, table.argument, cupy.asarray(edges), bins)
    return bins.T


def create_row_index(tables: Sequence[Array], thread_count: int) -> Shard:
    row_count, column_count = sum(map(len, tables)), tables[0].shape[1]
    pitch = column_count + -column_count % choose_window(column_count)
    bins, start = cupy.empty((row_count, pitch), np.uint8), 0
    for table in tables:
        bins[start : (start := start + len(table)), :column_count] = table
    segments = np.zeros((_INITIAL_NODE_COUNT, 2), np.int64)
    segments[0] = 2 * row_count, 3 * row_count
    rows = cupy.empty(2 * row_count, np.uint32)
    return {"bins": bins, "rows": rows, "segments": cupy.asarray(segments)}


def reset_rows(shard: Shard) -> None:
    """Do nothing: the root's rows are implicit."""


def count_blocks(shard: Shard) -> int:
    return count_row_blocks(len(shard["bins"]), NODE_COST, blocks_per_sm=_BLOCKS_PER_SM)


def view_words(nodes: np.ndarray) -> np.ndarray:
    """Return a row of integers for each node, since CuPy has no structured arrays."""
    return nodes.view(np.int64).reshape(len(nodes), -1)


def launch_on_nodes(
    instance: str,
    grid: tuple[int, ...],
    shard: Shard,
    node_indices: np.ndarray,
    *arguments: Any,
    parents: Array | None = None,
    **options: int,
) -> None:
    """Queue a kernel whose first parameters are the `RowIndex` and the `NodeRanges`."""
    fields = shard["rows"].data.ptr, shard["segments"].data.ptr, len(shard["bins"])
    index = np.array(fields, _ROW_INDEX)
    indices, offsets = cupy.asarray(node_indices, np.int32), cupy.empty(len(node_indices) + 1, "i8")
    ranges = np.array((indices.data.ptr, offsets.data.ptr, len(indices), NODE_COST), _NODE_RANGES)
    launch("plan_node_ranges", (1,), index, ranges, parents)
    launch(instance, grid, index, ranges, *arguments, **options)


def partition_rows(shard: Shard, nodes: np.ndarray, parents: np.ndarray, thread_count: int) -> None:
    if len(segments := shard["segments"]) < len(nodes):
        shard["segments"] = cupy.concatenate([segments, cupy.empty((len(nodes), 2), np.int64)])
    records, bins = cupy.asarray(view_words(nodes)[parents]), shard["bins"]
    launch_on_nodes(
        "partition_rows", (count_blocks(shard),), shard, parents, records, bins, bins.shape[1],
        parents=records,
    )  # fmt: skip


def add_leaf_values(
    shard: Shard, node_indices: np.ndarray, values: np.ndarray, out: Array, thread_count: int
) -> None:
    grid = (count_blocks(shard),)
    launch_on_nodes("add_leaf_values", grid, shard, node_indices, cupy.asarray(values), out)
