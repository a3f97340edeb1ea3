"""Launchers for splits and folds."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns, is_column_major
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.cuda.windows import BATCH_ROWS, WARP_SIZE, describe_array, launch_windows

_CHUNKS_PER_BLOCK = THREADS // WARP_SIZE
# The chunk kernels wait on memory, so they run with as many warps as a multiprocessor holds.
_BLOCKS_PER_SM = 8
# For all the chunks together, unless one block's chunks alone need more.
_MAX_COUNTERS = 2**22
_WORD_BYTES = 16, 8, 4


def _plan_chunks(row_count: int, code_count: int = 1) -> tuple[int, int]:
    """Return the number of blocks, and the rows in the chunk of one warp."""
    block_count = count_row_blocks(row_count, THREADS * BATCH_ROWS, blocks_per_sm=_BLOCKS_PER_SM)
    block_count = max(1, min(block_count, _MAX_COUNTERS // (code_count * _CHUNKS_PER_BLOCK)))
    return block_count, WARP_SIZE * -(-row_count // (block_count * THREADS))


def _count_chunk_codes(
    codes: Table, initial_counts: np.ndarray, first_rows: Array | None = None
) -> Array:
    """Return `initial_counts` plus each code's count before each chunk, and after the last."""
    code_count = len(initial_counts)
    block_count, chunk_rows = _plan_chunks(codes.row_count, code_count)
    counts = cupy.zeros((1 + block_count * _CHUNKS_PER_BLOCK, code_count), np.int64)
    counts[0].set(initial_counts)
    arguments = chunk_rows, codes.argument, code_count, counts[1:], first_rows
    launch("count_codes", (block_count,), *arguments)
    return cupy.ascontiguousarray(counts.cumsum(axis=0))


def count_codes(codes: Array, code_count: int) -> tuple[np.ndarray, np.ndarray]:
    if len(codes) == 0:
        return np.empty(0, np.intp), np.empty(0, np.int64)
    table = Table.from_columns(Columns((codes[:, None],)))
    results = cupy.asarray(np.full((2, code_count), len(codes), np.int64))
    results[1] = _count_chunk_codes(table, np.zeros(code_count, np.int64), results[0])[-1]
    first_rows, counts = results.get()
    distinct_codes = first_rows.argsort()[: np.count_nonzero(counts)]
    return distinct_codes, counts[distinct_codes]


def assign_splits(
    strata: Array | None, row_count: int, ranks: np.ndarray, edges: np.ndarray, keys: np.ndarray
) -> Array:
    split_ids = cupy.empty(row_count, np.int32)
    if row_count == 0:
        return split_ids
    if strata is None:
        table = Table.from_columns(Columns((split_ids[:, None][:, :0],)))
        chunk_ranks = cupy.asarray(ranks.copy())
        ranks[0] += row_count
    else:
        table = Table.from_columns(Columns((strata[:, None],)))
        chunk_ranks = _count_chunk_codes(table, ranks.copy())
    block_count, chunk_rows = _plan_chunks(row_count, len(ranks))
    launch(
        "assign_splits", (block_count,), chunk_rows, table.argument, len(ranks), chunk_ranks,
        cupy.asarray(edges, order="C"), np.int32(edges.shape[1] - 1),
        cupy.asarray(keys) if len(keys) else None, split_ids,
    )  # fmt: skip
    if strata is not None:
        ranks[:] = chunk_ranks[-1].get()
    return split_ids


def select_rows(
    split_ids: Array, split_id: int, is_outside: bool, selected_count: int | None = None
) -> Array:
    block_count, chunk_rows = _plan_chunks(len(split_ids))
    split_ids = cupy.asarray(split_ids, np.int32, "C")
    arguments = chunk_rows, len(split_ids), split_ids, np.int32(split_id), np.bool_(is_outside)
    counts = cupy.empty(block_count * _CHUNKS_PER_BLOCK, np.int64)
    launch("select_rows", (block_count,), *arguments, counts, None)
    counts = counts.cumsum()
    rows = cupy.empty(int(counts[-1]) if selected_count is None else selected_count, np.int64)
    if len(rows):
        launch("select_rows", (block_count,), *arguments, counts, rows)
    return rows


def permute_rows(rows: Array, key: np.uint64) -> Array:
    out = cupy.empty(len(rows), np.int64)
    launch("permute_rows", plan_element_grid(len(rows)), rows, len(rows), key, out)
    return out


def take_rows(array: Array, indices: Array) -> Array:
    indices = cupy.asarray(indices, np.int64, "C")
    source = array[:, None] if array.ndim == 1 else array
    if source.ndim > 2 or (word_bytes := _choose_word_bytes(source)) is None:
        return array[indices]
    order = "F" if is_column_major(source) else "C"
    out = cupy.empty((len(indices), source.shape[1]), array.dtype, order)
    instance = format_instance_name("take_rows", word_bytes)
    launch_windows(
        instance, out, describe_array(source, word_bytes), indices, word_bytes=word_bytes
    )
    return out[:, 0] if array.ndim == 1 else out


def _choose_word_bytes(array: Array) -> int | None:
    """Return the largest word in which the kernel can read the rows of a 2D array, if any."""
    (row_stride, column_stride), itemsize = array.strides, array.itemsize
    is_contiguous = column_stride == itemsize and not is_column_major(array)
    contiguous_bytes = array.shape[1] * itemsize if is_contiguous else itemsize
    alignment = array.data.ptr | row_stride | contiguous_bytes
    sizes = (size for size in _WORD_BYTES if size == itemsize or is_contiguous)
    return next((size for size in sizes if alignment % size == 0), None)
