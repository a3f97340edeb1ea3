"""In-place SIMD reads, for kernels whose time would double if they filled a tile.

A span is a contiguous range of memory: one column, or whole rows of a row-major panel. Its pattern
of columns repeats after `repeat_length` values, which are a few rows. A vector slice is `LANES`
adjacent offsets of that pattern, read in every repeat. So each lane stays in one column, and
vectors are full for any column count.
"""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from dmlstats.devices.columns import STORAGE_DTYPES, Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import subroutine
from dmlstats.devices.cpu.loaders.tiles import (
    allocate_tile,
    build_vector_layout,
    load_design,
    read_number,
)

# A cache line of float64.
LANES = 8
VECTOR = ir.VectorType(llvm_ir.DOUBLE, LANES)
# The first of `STORAGE_DTYPES` are read in place. The others go through a tile, which
# may exceed the L2 cache: each tile costs two calls from Python.
FLOAT32, FLOAT64, INT64, INT32 = range(4)
ITEM_SIZES = tuple(dtype.itemsize for dtype in STORAGE_DTYPES[: INT32 + 1])
_TILE_ELEMENTS = 2**17


def iterate_spans(columns: Columns, max_rows: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row ranges, each with a table of its spans, until every value has been in one span.

    An entry describes equally spaced spans: the first address, the stride between spans in bytes,
    the dtype code, the row count, the column count of one span, and the start and stop column.
    A table is valid until the next one is requested.
    """
    total_rows, first = columns.n_rows, 0
    contiguous, strided, strided_ranges = [], [], []
    for entry in columns.build_layout().tolist():
        address, row_stride, column_stride, column_count, dtype_code = entry
        item_size = ITEM_SIZES[dtype_code] if dtype_code < len(ITEM_SIZES) else None
        if row_stride == item_size:
            contiguous.append((address, column_stride, dtype_code, 1, first, first + column_count))
        elif (
            column_stride == item_size
            and row_stride == column_count * column_stride
            and column_count
        ):
            contiguous.append((address, 0, dtype_code, column_count, first, first + column_count))
        else:
            strided.append(entry)
            strided_ranges.append((first, first + column_count))
        first += column_count
    for start in range(0, total_rows if contiguous else 0, max_rows):
        row_count = min(max_rows, total_rows - start)
        spans = [
            (address + start * length * ITEM_SIZES[code], stride, code, row_count, length, *bounds)
            for address, stride, code, length, *bounds in contiguous
        ]
        yield slice(start, start + row_count), np.array(spans, np.int64)
    if strided:
        yield from _iterate_tile_spans(
            np.array(strided, np.int64), np.array(strided_ranges), total_rows
        )


def _iterate_tile_spans(
    layout: np.ndarray, column_ranges: np.ndarray, total_rows: int
) -> Iterator[tuple[slice, np.ndarray]]:
    column_counts = layout[:, 3]
    zero_shift, no_weights = np.zeros(column_counts.sum()), build_vector_layout(None)
    step = max(1, min(total_rows, max(256, _TILE_ELEMENTS // (len(zero_shift) + 1))))
    tile, spans = (
        allocate_tile(len(zero_shift) + 1, step, np.float64),
        np.empty((len(layout), 7), np.int64),
    )
    spans[:, 0] = tile.ctypes.data + (column_counts.cumsum() - column_counts) * tile.strides[0]
    spans[:, 1:5], spans[:, 5:] = (tile.strides[0], FLOAT64, 0, 1), column_ranges
    for start in range(0, total_rows, step):
        spans[:, 3] = row_count = min(step, total_rows - start)
        load_design(layout, no_weights, start, row_count, zero_shift, 1.0, tile)
        yield slice(start, start + row_count), spans


@subroutine
def count_rows_per_repeat(column_count: int, min_length: int) -> int:
    """Return the fewest rows with `min_length` values whose vectors overlap by at most 1/8."""
    row_count = -(-min_length // column_count)
    while 8 * (-row_count * column_count % LANES) > row_count * column_count:
        row_count += 1
    return row_count


@subroutine
def get_vector_offset(vector_slice: int, repeat_length: int) -> int:
    """Return a vector slice's offset. The last overlaps the previous one, so that it is full."""
    return min(vector_slice * LANES, repeat_length - LANES)


@subroutine
def get_item_size(dtype_code: int) -> int:
    return ITEM_SIZES[dtype_code]


@subroutine
def copy_and_pad(source: int, dtype_code: int, value_count: int, out: np.ndarray) -> None:
    """Copy `value_count` values from the address `source`, and fill the rest of `out` with NaN."""
    item_size = get_item_size(dtype_code)
    for i in range(len(out)):
        out[i] = read_number(source + i * item_size, dtype_code) if i < value_count else np.nan
