"""SIMD power sums, minima and maxima of each column, in one in-place read."""

from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Float64,
    Int64,
    as_read_only,
    define_intrinsic,
    kernel,
    lazy_subroutine,
    subroutine,
)
from dmlstats.devices.cpu.codegen.lazy_binding import Constant
from dmlstats.devices.cpu.loaders.in_place import (
    FLOAT64,
    ITEM_SIZES,
    LANES,
    VECTOR,
    copy_and_pad,
    count_rows_per_repeat,
    get_item_size,
    get_vector_offset,
    iterate_spans,
)
from dmlstats.devices.cpu.loaders.tiles import emit_dtype_switch, load_as_float64

# The fields of `Device.compute_power_sums` after the five powers, and all eight for no rows.
_MISSING, _MIN, _MAX = 5, 6, 7
EMPTY_SUMS = (0.0,) * 6 + (np.inf, -np.inf)
# A span is read as distant streams, for which memory bandwidth is 50 % higher than for one. They
# also share each update of the sums. Six were faster than four or seven.
_STREAMS, _PREFETCH_BYTES = 6, 512
# A long repeat has less overhead per value, but more per span.
_SHORT_REPEAT, _LONG_REPEAT, _LONG_SPAN = 32, 256, 2**18


def compute_column_sums(
    columns: Columns,
    shift: np.ndarray,
    weights: np.ndarray | None,
    degree: int,
    bounds: bool = False,
) -> np.ndarray:
    """Return `Device.compute_power_sums` of dense columns, without groups.

    Powers are summed up to `degree`: 2, 4, or 0 for none. The minimum and maximum need `bounds`.
    """
    out, shift, weights = (
        np.empty((len(shift), 8)),
        as_read_only(shift),
        as_read_only(weights, np.float64),
    )
    out[:] = EMPTY_SUMS
    for rows, spans in iterate_spans(columns, max(columns.n_rows, 1)):
        _add_spans(spans, shift, weights[rows], degree, bounds, out)
    if len(weights):  # Panels sum the weights in different orders, but equal sums must stay equal.
        is_complete = out[:, _MISSING] == 0
        out[is_complete, 0] = out[is_complete, 0].max(initial=0)
    return out.T


@kernel
def _add_spans(
    spans: np.ndarray,
    shift: np.ndarray,
    weights: np.ndarray,
    degree: int,
    bounds: bool,
    out: np.ndarray,
) -> None:
    """Add to `out[column, field]`, through the partial `sums[vector_slice, field, lane]`.

    A span is first summed without NaN checks, and restarts with them if its sums become NaN.
    """
    is_weighted = len(weights) > 0
    for entry in range(len(spans)):
        dtype_code, total_rows, column_count = spans[entry, 2], spans[entry, 3], spans[entry, 4]
        min_length = _LONG_REPEAT if total_rows * column_count >= _LONG_SPAN else _SHORT_REPEAT
        repeat_rows, row_bytes = (
            count_rows_per_repeat(column_count, min_length),
            column_count * get_item_size(dtype_code),
        )
        repeat_length, stream_rows = (
            repeat_rows * column_count,
            total_rows // (_STREAMS * repeat_rows) * repeat_rows,
        )
        sums, shifts = np.empty((-(-repeat_length // LANES), 8, LANES)), np.empty(repeat_length)
        tail, lane_weights = (
            np.empty(_STREAMS * repeat_length),
            np.empty(_STREAMS * repeat_length + LANES),
        )
        weights_address = np.int64(lane_weights.ctypes.data)
        for span, first in enumerate(range(spans[entry, 5], spans[entry, 6], column_count)):
            address, skip_nan, row, iteration = (
                spans[entry, 0] + span * spans[entry, 1],
                False,
                0,
                0,
            )
            for r in range(repeat_rows):
                for j in range(column_count):
                    shifts[r * column_count + j], lane_weights[r * column_count + j] = (
                        shift[first + j],
                        1,
                    )
            while row <= stream_rows:
                for vector_slice in range(len(sums) if row == 0 else 0):
                    for field in range(8):
                        for lane in range(LANES):
                            sums[vector_slice, field, lane] = EMPTY_SUMS[field]
                streams = (
                    address + row * row_bytes,
                    dtype_code,
                    stream_rows * row_bytes,
                    repeat_length,
                )
                weight_streams = weights_address, 8 * repeat_length * is_weighted
                if row == stream_rows:  # The remaining rows, padded with rows of weight 0.
                    tail_start = _STREAMS * stream_rows
                    copy_and_pad(
                        address + tail_start * row_bytes,
                        dtype_code,
                        (total_rows - tail_start) * column_count,
                        tail,
                    )
                    for r in range(_STREAMS * repeat_rows):
                        weight = (
                            0
                            if tail_start + r >= total_rows
                            else weights[tail_start + r]
                            if is_weighted
                            else 1
                        )
                        _broadcast(weight, weights_address + 8 * r * column_count, column_count)
                    streams = np.int64(tail.ctypes.data), FLOAT64, 8 * repeat_length, repeat_length
                    weight_streams = weights_address, 8 * repeat_length
                    for j in range(first, first + column_count):
                        out[j, 0] += 0 if skip_nan or is_weighted else tail_start
                    skip_nan = True
                elif is_weighted and column_count == 1:
                    weight_streams = np.int64(weights.ctypes.data) + 8 * row, 8 * stream_rows
                elif is_weighted:
                    for stream in range(_STREAMS):
                        for r in range(repeat_rows):
                            target = weights_address + 8 * (
                                stream * repeat_length + r * column_count
                            )
                            _broadcast(
                                weights[row + stream * stream_rows + r], target, column_count
                            )
                row += repeat_rows
                if bounds and is_weighted:
                    _accumulate(0, True, streams, shifts, weight_streams, sums)
                elif bounds:
                    _accumulate(0, False, streams, shifts, None, sums)
                if degree == 2 and skip_nan:
                    _accumulate(2, True, streams, shifts, weight_streams, sums)
                elif degree == 2 and is_weighted:
                    _accumulate(2, False, streams, shifts, weight_streams, sums)
                elif degree == 2:
                    _accumulate(2, False, streams, shifts, None, sums)
                elif degree and skip_nan:
                    _accumulate(4, True, streams, shifts, weight_streams, sums)
                elif degree and is_weighted:
                    _accumulate(4, False, streams, shifts, weight_streams, sums)
                elif degree:
                    _accumulate(4, False, streams, shifts, None, sums)
                iteration += 1  # A column with NaN usually has many, so check early.
                if not skip_nan and (iteration % 64 == 1 or row == stream_rows) and _has_nan(sums):
                    skip_nan, row = True, 0
            _reduce_lanes(sums, repeat_rows, first, column_count, out)


@subroutine
def _has_nan(sums: np.ndarray) -> bool:
    total = 0.0
    for vector_slice in range(len(sums)):
        for lane in range(LANES):
            total += sums[vector_slice, 2, lane]
    return np.isnan(total)


@subroutine
def _reduce_lanes(
    sums: np.ndarray, repeat_rows: int, first: int, column_count: int, out: np.ndarray
) -> None:
    """Add each offset of a repeat to its column, only once where two vector slices overlap."""
    for row in range(repeat_rows):
        for j in range(first, first + column_count):
            offset = row * column_count + j - first
            vector_slice = offset // LANES
            lane = offset - get_vector_offset(vector_slice, repeat_rows * column_count)
            for field in range(_MIN):
                out[j, field] += sums[vector_slice, field, lane]
            out[j, _MIN] = min(out[j, _MIN], sums[vector_slice, _MIN, lane])
            out[j, _MAX] = max(out[j, _MAX], sums[vector_slice, _MAX, lane])


@define_intrinsic(types.void)
def _broadcast(builder: Any, value: Float64, address: Int64, value_count: Int64) -> None:
    """Write `value` `value_count` times from `address`, rounded up to whole vectors."""
    with cgutils.for_range_slice(
        builder, value_count.type(0), value_count, value_count.type(LANES)
    ) as (i, _):
        vector = llvm_ir.splat(builder, value, LANES)
        llvm_ir.store(builder, llvm_ir.add_offsets(builder, address, (i, 8)), vector)


@lazy_subroutine
def _accumulate(
    max_power: Constant,
    is_masked: Constant,
    streams: Any,
    shifts: np.ndarray,
    weight_streams: Any,
    sums: np.ndarray,
) -> None:
    """Compile only the variants of `_add_repeat` that run."""
    _add_repeat(max_power, is_masked, streams, shifts, weight_streams, sums)


@define_intrinsic(types.void)
def _add_repeat(
    builder: Any,
    max_power: int,
    is_masked: bool,
    streams: Any,
    shifts: ArrayOperand,
    weight_streams: Any,
    sums: ArrayOperand,
) -> None:
    """Add the powers up to the constant `max_power`, or for 0 the bounds, of one repeat per stream.

    `streams` has the first address, the dtype code, the stride between streams and the repeat
    length. `weight_streams` has the weights' first address and stride, or is None to skip the
    weight sum.
    Masking NaN and rows of weight 0 doubles the work, so it needs the constant `is_masked`.
    """
    is_weighted = weight_streams is not None
    powers = [*range(not is_weighted, max_power + 1), *[_MISSING] * is_masked]
    fields = powers if max_power else [_MIN, _MAX]
    address, dtype_code, stream_stride, repeat_length = cgutils.unpack_tuple(builder, streams)
    lanes = repeat_length.type(LANES)
    last, end = (
        builder.sub(repeat_length, lanes),
        builder.add(repeat_length, repeat_length.type(LANES - 1)),
    )
    for dtype in emit_dtype_switch(builder, dtype_code, len(ITEM_SIZES)):
        with cgutils.for_range(builder, builder.udiv(end, lanes)) as vector_slice:
            offset = builder.mul(vector_slice.index, lanes)
            offset = builder.select(builder.icmp_signed("<", offset, last), offset, last)
            shift = llvm_ir.load(
                builder, llvm_ir.add_offsets(builder, shifts.address, (offset, 8)), VECTOR
            )
            terms = []
            for stream in range(_STREAMS):
                source = llvm_ir.add_offsets(
                    builder, address, (stream, stream_stride), (offset, dtype.itemsize)
                )
                llvm_ir.prefetch(
                    builder, llvm_ir.add_offsets(builder, source, (1, _PREFETCH_BYTES))
                )
                values, weight = load_as_float64(builder, source, dtype, LANES), None
                if is_weighted:
                    first, weight_stride = cgutils.unpack_tuple(builder, weight_streams)
                    target = llvm_ir.add_offsets(
                        builder, first, (stream, weight_stride), (offset, 8)
                    )
                    weight = llvm_ir.load(builder, target, VECTOR)
                terms.append(_compute_terms(builder, values, shift, weight, is_masked))
            for field in fields:
                target = llvm_ir.add_offsets(
                    builder, sums.address, (vector_slice.index, sums.pitch), (field, 8 * LANES)
                )
                combine = partial(_combine_terms, builder, field)
                operands = [term[field] for term in terms]
                # In float32, an instruction compares twice as many lanes.
                if field >= _MIN and dtype == np.float32:
                    floats = ir.VectorType(ir.FloatType(), LANES)
                    rounded = (builder.fptrunc(operand, floats) for operand in operands)
                    operands = [
                        builder.fpext(reduce(combine, rounded, floats(EMPTY_SUMS[field])), VECTOR)
                    ]
                total = reduce(combine, operands, llvm_ir.load(builder, target, VECTOR))
                llvm_ir.store(builder, target, total)


def _compute_terms(
    builder: Any, values: Any, shift: Any, weight: Any, is_masked: bool
) -> dict[int, ir.Value]:
    """Return the term that `values` add to each field. LLVM eliminates the unused ones."""
    multiply = partial(builder.fmul, flags=["contract"])
    d, zero, terms = builder.fsub(values, shift), VECTOR(None), {0: weight}
    if is_masked:
        present_weight = builder.select(builder.fcmp_ordered("ord", values, values), weight, zero)
        is_used = builder.fcmp_ordered(">", present_weight, zero)
        values = builder.select(is_used, values, VECTOR([np.nan] * LANES))
        d, terms = (
            builder.select(is_used, d, zero),
            {0: present_weight, _MISSING: builder.fsub(weight, present_weight)},
        )
    first = d if weight is None else multiply(terms[0], d)
    second = multiply(first, d)
    third = multiply(second, d)
    # With a weight of 0, each product is 0 even where d² would overflow.
    powers = {1: first, 2: second, 3: third, 4: multiply(third, d)}
    return terms | powers | {_MIN: values, _MAX: values}


def _combine_terms(builder: Any, field: int, old: ir.Value, new: ir.Value) -> ir.Value:
    if field < _MIN:
        return builder.fadd(old, new, flags=["contract", "reassoc", "nsz"])
    return builder.select(builder.fcmp_ordered("<" if field == _MIN else ">", new, old), new, old)
