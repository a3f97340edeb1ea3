"""Tiles, and the loader that fills them from any input layout and dtype.

A tile holds a few hundred rows, shifted and converted, with `tile[j, r]` for column j of row r.
Vectors then run along the rows, so no lanes are wasted for a small or odd column count. The loader
takes addresses, not typed arrays, so a kernel is compiled once for every kind of input.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.columns import STORAGE_DTYPES, Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Float64,
    Int64,
    define_intrinsic,
    kernel,
    lazy_subroutine,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import (
    CACHE_LINE,
    LANE_BYTES,
    MICROTILE_ROWS,
    cast_pointer,
    prefetch,
    transpose_microtile,
)

# Kernels may round a row count up to a multiple of this: four of the widest vectors.
ROW_MULTIPLE = 64
_CONVERSION_LANES = 8
_FLOAT_DTYPE_COUNT, _DTYPE_COUNT = 2, len(STORAGE_DTYPES)


def allocate_tile(column_count: int, row_count: int, dtype: Any) -> np.ndarray:
    """Return a zeroed tile of at least `row_count` rows, whose columns start on cache lines."""
    capacity = max(1, -(-row_count // ROW_MULTIPLE)) * ROW_MULTIPLE
    # One line of padding, or columns a power of two apart would evict each other from the cache.
    pitch = capacity + CACHE_LINE // np.dtype(dtype).itemsize
    return allocate_aligned_zeros((column_count, pitch), dtype)


def allocate_float64_tile(columns: Columns) -> np.ndarray:
    """Return a tile that fits in the L2 cache, with an extra column for the weights."""
    max_rows = 512 if columns.n_columns <= 96 else 256
    return allocate_tile(columns.n_columns + 1, min(max_rows, columns.n_rows), np.float64)


@subroutine
def get_tile_capacity(tile: np.ndarray) -> int:
    return tile.shape[1] - CACHE_LINE // tile.itemsize


@lazy_subroutine
def load_tile(
    layout: np.ndarray,
    start: int,
    row_count: int,
    shift: np.ndarray,
    scale: float,
    tile: np.ndarray,
) -> None:
    """Set `tile[j, r] = (table[start + r, j] - shift[j]) * scale` for `row_count` rows.

    With a float32 tile, the shift of a float32 column must be a float32 value.
    """
    first = 0
    for panel in range(len(layout)):
        row_stride, column_stride = layout[panel, 1], layout[panel, 2]
        column_count, dtype_code = layout[panel, 3], layout[panel, 4]
        address = layout[panel, 0] + start * row_stride
        item_size = 4 if dtype_code == 0 else 8
        transposed_rows = 0
        if (
            dtype_code <= 1
            and column_stride == item_size
            and column_count * item_size >= LANE_BYTES
        ):
            transposed_rows = row_count - row_count % MICROTILE_ROWS
            for r in range(0, transposed_rows, MICROTILE_ROWS):
                for b in range(0, column_count, LANE_BYTES // item_size):
                    # The last microtile overlaps the previous one, so that it is full.
                    j = min(b, column_count - LANE_BYTES // item_size)
                    source = address + r * row_stride + j * item_size
                    # Sixteen interleaved rows defeat the hardware prefetcher.
                    prefetch_address = (
                        address
                        + (r + 2 * MICROTILE_ROWS) * row_stride
                        + b * item_size * MICROTILE_ROWS
                    )
                    for line in range(0, MICROTILE_ROWS * LANE_BYTES, CACHE_LINE):
                        prefetch(prefetch_address + line)
                    if dtype_code == 0:
                        transpose_microtile(
                            source, row_stride, np.float32, shift, scale, tile, first + j, r
                        )
                    else:
                        transpose_microtile(
                            source, row_stride, np.float64, shift, scale, tile, first + j, r
                        )
        if transposed_rows < row_count:
            for j in range(column_count):
                source = address + j * column_stride
                _load_column(
                    source,
                    row_stride,
                    dtype_code,
                    shift[first + j],
                    scale,
                    tile,
                    first + j,
                    transposed_rows,
                    row_count,
                )
        first += column_count


@subroutine
def find_column_addresses(
    layout: np.ndarray, start: int, row_count: int, addresses: np.ndarray
) -> None:
    """Fill `addresses` with one range of `row_count` values per column, which together cover the
    rows."""
    first = 0
    for panel in range(len(layout)):
        row_stride, column_stride, column_count = (
            layout[panel, 1],
            layout[panel, 2],
            layout[panel, 3],
        )
        step = row_count * column_stride if column_stride < row_stride else column_stride
        for j in range(column_count):
            addresses[first + j] = layout[panel, 0] + start * row_stride + j * step
        first += column_count


@lazy_subroutine
def _load_column(
    address: int,
    stride: int,
    dtype_code: int,
    shift: float,
    scale: float,
    tile: np.ndarray,
    j: int,
    start: int,
    stop: int,
) -> None:
    if dtype_code == 0 and stride == 4 and address % 4 == 0:
        floats = cast_pointer(address, np.float32)
        tile_shift, tile_scale = tile.dtype.type(shift), tile.dtype.type(scale)
        for r in range(np.uint64(start), np.uint64(stop)):  # No check for negative indices.
            tile[j, r] = (floats[r] - tile_shift) * tile_scale
        return
    source, out = address + start * stride, tile[j, start:stop]
    if dtype_code < _FLOAT_DTYPE_COUNT:
        _convert_values(_FLOAT_DTYPE_COUNT, source, stride, dtype_code, shift, scale, out)
    else:
        _convert_integers(source, stride, dtype_code, shift, scale, out)


@lazy_subroutine
def _convert_integers(
    address: int, stride: int, dtype_code: int, shift: float, scale: float, out: np.ndarray
) -> None:
    _convert_values(_DTYPE_COUNT, address, stride, dtype_code, shift, scale, out)


@define_intrinsic(types.void)
def _convert_values(
    builder: Any,
    dtype_count: int,
    address: Int64,
    stride: Int64,
    dtype_code: Int64,
    shift: Float64,
    scale: Float64,
    out: ArrayOperand,
) -> None:
    """Fill the vector `out` with `(value - shift) * scale`, computed in float64.

    `dtype_code` must be less than the constant `dtype_count`.
    """
    (length,), out_size = out.shape, llvm_ir.get_byte_size(out.element)

    def emit_loop(
        dtype: np.dtype, start: ir.Value, stop: ir.Value, lane_count: int, step: Any = None
    ) -> None:
        with cgutils.for_range_slice(builder, start, stop, stop.type(lane_count)) as (r, _):
            source = llvm_ir.add_offsets(builder, address, (r, stride))
            values = load_as_float64(builder, source, dtype, lane_count, step)
            values = builder.fsub(values, llvm_ir.splat(builder, shift, lane_count))
            values = builder.fmul(values, llvm_ir.splat(builder, scale, lane_count))
            target = llvm_ir.add_offsets(builder, out.address, (r, out_size))
            llvm_ir.store(builder, target, llvm_ir.convert(builder, values, out.element))

    zero, vector_stop = length.type(0), builder.and_(length, length.type(-_CONVERSION_LANES))
    for dtype in emit_dtype_switch(builder, dtype_code, dtype_count):
        is_contiguous = builder.icmp_signed("==", stride, stride.type(dtype.itemsize))
        with builder.if_else(is_contiguous) as (contiguous, strided):
            with contiguous:
                emit_loop(dtype, zero, vector_stop, _CONVERSION_LANES)
            with strided:
                emit_loop(dtype, zero, vector_stop, _CONVERSION_LANES // 2, stride)
        emit_loop(dtype, vector_stop, length, 1)


def emit_dtype_switch(builder: Any, dtype_code: ir.Value, dtype_count: int) -> Iterator[np.dtype]:
    """Emit a switch on `dtype_code` over the first `dtype_count` of `STORAGE_DTYPES`.

    The caller's loop body emits the case of each dtype that this yields.
    """
    end = builder.append_basic_block()
    switch = builder.switch(dtype_code, end)
    for code, dtype in enumerate(STORAGE_DTYPES[:dtype_count]):
        switch.add_case(dtype_code.type(code), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield dtype
        builder.branch(end)
    builder.position_at_end(end)


def load_as_float64(
    builder: Any, address: ir.Value, dtype: np.dtype, lane_count: int, stride: Any = None
) -> ir.Value:
    """Emit a load of `lane_count` values of `dtype`, consecutive by default, as float64."""
    element = {"f": ir.FloatType(), "d": llvm_ir.DOUBLE}.get(
        dtype.char, ir.IntType(8 * dtype.itemsize)
    )
    convert = {"f": builder.fpext, "i": builder.sitofp}.get(dtype.kind, builder.uitofp)
    vector = ir.VectorType(element, lane_count)
    values = llvm_ir.load(builder, address, vector) if stride is None else vector(None)
    for lane in range(0 if stride is None else lane_count):
        value = llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, address, (lane, stride)), element
        )
        values = builder.insert_element(values, value, llvm_ir.INT32(lane))
    return convert(values, ir.VectorType(llvm_ir.DOUBLE, lane_count))


@define_intrinsic(types.float64)
def read_number(builder: Any, address: Int64, dtype_code: Int64) -> Any:
    """Return the value of dtype `STORAGE_DTYPES[dtype_code]` at `address`, as float64."""
    result = cgutils.alloca_once(builder, llvm_ir.DOUBLE)
    for dtype in emit_dtype_switch(builder, dtype_code, _DTYPE_COUNT):
        vector = load_as_float64(builder, address, dtype, 1)
        builder.store(builder.extract_element(vector, llvm_ir.INT32(0)), result)
    return builder.load(result)


def build_vector_layout(vector: np.ndarray | None) -> np.ndarray:
    """Return the layout of a vector, such as the weights. That of None has no entries."""
    return (
        np.empty((0, 5), np.int64) if vector is None else Columns((vector[:, None],)).build_layout()
    )


@subroutine
def load_vector(layout: np.ndarray, start: int, row_count: int, tile: np.ndarray, j: int) -> None:
    """Fill column `j` of the tile from a `build_vector_layout`, or with ones if that is empty."""
    if len(layout):
        stride, dtype_code = layout[0, 1], layout[0, 4]
        _load_column(
            layout[0, 0] + start * stride,
            stride,
            dtype_code,
            0.0,
            1.0,
            tile,
            j,
            np.int64(0),
            row_count,
        )
    else:
        for r in range(row_count):
            tile[j, r] = 1


@kernel
def load_design(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    start: int,
    row_count: int,
    shift: np.ndarray,
    scale: float,
    tile: np.ndarray,
) -> None:
    """Fill the tile with `scale * sqrt(weight) * [table - shift, 1]`, and with zeros below that."""
    ones_column = len(shift)
    load_tile(layout, start, row_count, shift, scale, tile)
    load_vector(weights_layout, start, row_count, tile, ones_column)
    if len(weights_layout):
        for r in range(row_count):
            tile[ones_column, r] = np.sqrt(tile[ones_column, r])
        for j in range(ones_column):
            for r in range(row_count):
                tile[j, r] *= tile[ones_column, r]
    for r in range(row_count):
        tile[ones_column, r] *= tile.dtype.type(scale)
    for j in range(ones_column + 1):
        for r in range(row_count, get_tile_capacity(tile)):
            tile[j, r] = 0


def sample_rows(columns: Columns, max_rows: int) -> np.ndarray:
    if columns.is_sparse:
        columns = columns.sample_evenly(max_rows).to_dense()
    layout, row_count = columns.build_layout(), min(max_rows, columns.n_rows)
    layout[:, 1] *= max(1, columns.n_rows // max_rows)
    tile, zero_shift = (
        allocate_tile(columns.n_columns + 1, row_count, np.float64),
        np.zeros(columns.n_columns),
    )
    load_design(layout, build_vector_layout(None), 0, row_count, zero_shift, 1.0, tile)
    return tile[:-1, :row_count]
