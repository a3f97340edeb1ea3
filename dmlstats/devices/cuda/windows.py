"""Launching the kernels that have the thread layout of `kernels/windows.cuh`."""

from typing import Any

import numpy as np

from dmlstats.devices.columns import Array, is_column_major
from dmlstats.devices.cuda.launch import count_row_blocks, launch
from dmlstats.devices.cuda.sources import THREADS

BATCH_ROWS = 8
WARP_SIZE = 32
# Several waves of blocks, so that the last wave leaves few multiprocessors idle.
_BLOCKS_PER_SM = 24
_STRIDED_ARRAY = np.dtype("i8, i8, i8, i8, i8")


def describe_array(array: Array, word_bytes: int | None = None) -> np.ndarray:
    """Return a 2D array as a `StridedArray`. With `word_bytes`, contiguous rows are regrouped."""
    (row_count, column_count), (row_stride, column_stride) = array.shape, array.strides
    if word_bytes not in (None, array.itemsize):
        column_count, column_stride = column_count * array.itemsize // word_bytes, word_bytes
    fields = array.data.ptr, row_stride, column_stride, row_count, column_count
    return np.array(fields, _STRIDED_ARRAY)


def launch_windows(
    instance: str, out: Array, *arguments: Any, word_bytes: int | None = None, shared_bytes: int = 0
) -> None:
    """Queue a kernel whose first parameters are the window and `out`, unless `out` is empty."""
    if out.size == 0:
        return
    description = describe_array(out, word_bytes)
    row_count, column_count = description.item()[3:]
    window = 1 if is_column_major(out) else column_count
    if window > THREADS:
        window = WARP_SIZE * -(-column_count // (WARP_SIZE * -(-column_count // THREADS)))
    window_count = -(-column_count // window)
    batch_rows = THREADS // window * BATCH_ROWS
    grid = window_count, count_row_blocks(row_count, batch_rows, window_count, _BLOCKS_PER_SM)
    launch(instance, grid, np.int32(window), description, *arguments, shared_bytes=shared_bytes)
