"""SIMD counts of the values below a few narrow brackets, which also collect the values inside.

Vectors compare in float32, which has twice the lanes. Rounding is monotonic, so a value that is
outside a bracket in float32 is outside. The few other values are then compared exactly, one at a
time. If many of those are ties or NaN, float64 vectors count them instead.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import Int64, define_intrinsic, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import cast_pointer, clear_lowest_bit, count_trailing_zeros
from dmlstats.devices.cpu.loaders.in_place import (
    FLOAT64,
    ITEM_SIZES,
    LANES,
    VECTOR,
    copy_and_pad,
    count_rows_per_repeat,
    get_item_size,
    get_vector_offset,
)
from dmlstats.devices.cpu.loaders.tiles import emit_dtype_switch, load_as_float64, read_number

BELOW, ON_LOW, ON_HIGH, MISSING, INSIDE, ROWS = range(6)
# A task is one bracket of one vector slice. Each lane has the first five counts, and these.
_COLUMN, _LOW, _HIGH, _BITS = range(5, 9)
# A lane has a bit for each step.
_STEPS, _PREFETCH_BYTES = 32, 2048
# If more candidates than this are rejected, a task is faster in float64.
_MAX_REJECTED = 32


@kernel
def count_brackets(
    spans: np.ndarray, ends: np.ndarray, counts: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> Any:
    """Add to `counts[column, k]`, write the values inside `ends[column, k]`, and return their
    number.

    A column's brackets do not overlap. A value that equals both ends counts as `ON_LOW`. `ROWS` and
    `MISSING` are valid only for the first bracket.
    """
    collected_count, bracket_count = np.int64(0), ends.shape[1]
    values_address, columns_address = np.int64(values.ctypes.data), np.int64(columns.ctypes.data)
    for entry in range(len(spans)):
        dtype_code, total_rows, column_count = spans[entry, 2], spans[entry, 3], spans[entry, 4]
        repeat_rows = count_rows_per_repeat(column_count, LANES)
        repeat_length = repeat_rows * column_count
        slice_count, tail = -(-repeat_length // LANES), np.empty(repeat_length)
        tasks = np.empty((slice_count, bracket_count, _BITS + 1, LANES), np.int64)
        use_float64 = np.empty((slice_count, bracket_count), np.bool_)
        for span, first in enumerate(range(spans[entry, 5], spans[entry, 6], column_count)):
            for vector_slice in range(slice_count):
                for k in range(bracket_count):
                    task = (
                        np.int64(tasks.ctypes.data)
                        + (vector_slice * bracket_count + k) * tasks.strides[1]
                    )
                    use_float64[vector_slice, k] = False
                    fields, bounds = cast_pointer(task, np.int64), cast_pointer(task, np.float64)
                    for lane in range(LANES):
                        offset = get_vector_offset(vector_slice, repeat_length) + lane
                        j, is_new = (
                            first + (offset % column_count if column_count > 1 else 0),
                            offset >= vector_slice * LANES,
                        )
                        for field in range(_COLUMN):
                            fields[field * LANES + lane] = 0
                        # A lane that overlaps the previous vector slice gets an empty bracket.
                        fields[_COLUMN * LANES + lane] = j if is_new else -1
                        bounds[_LOW * LANES + lane] = ends[j, k, 0] if is_new else np.inf
                        bounds[_HIGH * LANES + lane] = ends[j, k, 1]
            row = 0
            while row < total_rows:
                source = (
                    spans[entry, 0]
                    + span * spans[entry, 1]
                    + row * column_count * get_item_size(dtype_code)
                )
                source_code, step_count = dtype_code, min(_STEPS, (total_rows - row) // repeat_rows)
                if step_count == 0:
                    copy_and_pad(source, dtype_code, (total_rows - row) * column_count, tail)
                    source, source_code, step_count = np.int64(tail.ctypes.data), FLOAT64, 1
                row, item_size, task = (
                    row + step_count * repeat_rows,
                    get_item_size(source_code),
                    np.int64(tasks.ctypes.data),
                )
                prefetch_address = source + max(
                    step_count * repeat_length * item_size, _PREFETCH_BYTES
                )
                for vector_slice in range(slice_count):
                    byte_offset = get_vector_offset(vector_slice, repeat_length) * item_size
                    source_slice = (
                        source + byte_offset,
                        source_code,
                        repeat_length * item_size,
                        step_count,
                        prefetch_address + byte_offset * step_count,
                    )
                    for k in range(bracket_count):
                        out = (
                            values_address + 8 * collected_count,
                            columns_address + 4 * collected_count,
                        )
                        task_collected, rejected_count = _process_task(
                            source_slice, use_float64[vector_slice, k], task, out
                        )
                        collected_count, task = (
                            collected_count + task_collected,
                            task + tasks.strides[1],
                        )
                        use_float64[vector_slice, k] |= rejected_count > _MAX_REJECTED
            for j in range(first, first + column_count):
                counts[j, 0, ROWS] += total_rows
                counts[j, 0, MISSING] -= row - total_rows  # The padding.
            for vector_slice in range(slice_count):
                for k in range(bracket_count):
                    for lane in range(
                        vector_slice * LANES - get_vector_offset(vector_slice, repeat_length), LANES
                    ):
                        j = tasks[vector_slice, k, _COLUMN, lane]
                        for field in range(_COLUMN):
                            counts[j, k, field] += tasks[vector_slice, k, field, lane]
    return collected_count


@subroutine
def _process_task(
    source_slice: Any, use_float64: bool, task: int, out: tuple[int, int]
) -> tuple[int, int]:
    """Write collected values and their columns to `out`. Return the collected and rejected
    counts."""
    if use_float64:
        _compare_vectors(True, source_slice, task)
    else:
        _compare_vectors(False, source_slice, task)
    fields, bounds = cast_pointer(task, np.int64), cast_pointer(task, np.float64)
    values, columns = cast_pointer(out[0], np.float64), cast_pointer(out[1], np.int32)
    first_address, dtype_code, stride, step_count, _ = source_slice
    collected_count, rejected_count, last_address, item_size = (
        0,
        0,
        first_address + (step_count - 1) * stride,
        get_item_size(dtype_code),
    )
    for pair in range(LANES // 2):
        word = fields[_BITS * LANES + pair]
        while word:
            bit, word = count_trailing_zeros(word), clear_lowest_bit(word)
            lane = 2 * pair + (bit >> 5)
            value = read_number(last_address - (bit & 31) * stride + lane * item_size, dtype_code)
            low, high = bounds[_LOW * LANES + lane], bounds[_HIGH * LANES + lane]
            if (value > low) & (value < high):
                values[collected_count], columns[collected_count] = (
                    value,
                    fields[_COLUMN * LANES + lane],
                )
                collected_count += 1
                fields[INSIDE * LANES + lane] += 1
                continue
            rejected_count += 1
            fields[BELOW * LANES + lane] += value < low
            fields[ON_LOW * LANES + lane] += value == low
            fields[ON_HIGH * LANES + lane] += (value > low) & (value == high)
            fields[MISSING * LANES + lane] += np.isnan(value)
    return collected_count, rejected_count


@define_intrinsic(types.void)
def _compare_vectors(builder: Any, use_float64: bool, source_slice: Any, task: Int64) -> None:
    """Add to a task's counts, and set a bit for each candidate that needs a scalar comparison.

    `source_slice` has the address, dtype code, stride and step count, and an address from which as
    many
    bytes are prefetched. The last step has the lowest of a lane's 32 bits.
    """
    int32_vector, int64_vector = (
        ir.VectorType(llvm_ir.INT32, LANES),
        ir.VectorType(llvm_ir.INT64, LANES),
    )
    float_vector = VECTOR if use_float64 else ir.VectorType(ir.FloatType(), LANES)
    address, dtype_code, stride, step_count, prefetch_address = cgutils.unpack_tuple(
        builder, source_slice
    )
    fields = [llvm_ir.add_offsets(builder, task, (field, 8 * LANES)) for field in range(_BITS + 1)]
    low, high = (
        builder.fptrunc(llvm_ir.load(builder, fields[f], VECTOR), float_vector)
        for f in (_LOW, _HIGH)
    )
    counter_count = INSIDE if use_float64 else 1
    bits, *counts = (
        cgutils.alloca_once_value(builder, int32_vector(None)) for _ in range(1 + counter_count)
    )
    for dtype in emit_dtype_switch(builder, dtype_code, len(ITEM_SIZES)):
        with cgutils.for_range(builder, step_count) as loop:
            step_bytes = LANES * dtype.itemsize
            llvm_ir.prefetch(
                builder,
                llvm_ir.add_offsets(builder, prefetch_address, (loop.index, step_bytes)),
            )
            source = llvm_ir.add_offsets(builder, address, (loop.index, stride))
            values = builder.fptrunc(load_as_float64(builder, source, dtype, LANES), float_vector)
            compare_ordered, compare_unordered = (
                partial(test, lhs=values) for test in (builder.fcmp_ordered, builder.fcmp_unordered)
            )
            # In the order of the counts. The first is the complement of `BELOW`.
            tests = [compare_unordered(">=", rhs=low), compare_ordered("==", rhs=low)]
            tests += (
                builder.and_(compare_ordered(">", rhs=low), compare_ordered("==", rhs=high)),
                compare_unordered("uno", rhs=values),
            )
            for counter, test in zip(counts, tests, strict=False):
                increment = builder.zext(test, int32_vector)
                builder.store(builder.add(builder.load(counter), increment), counter)
            if use_float64:
                is_candidate = builder.and_(
                    compare_ordered(">", rhs=low), compare_ordered("<", rhs=high)
                )
            else:
                is_candidate = builder.and_(tests[0], compare_unordered("<=", rhs=high))
            doubled = builder.add(builder.load(bits), builder.load(bits))
            builder.store(builder.sub(doubled, builder.sext(is_candidate, int32_vector)), bits)
    for field, counter in enumerate(counts):
        increment = builder.zext(builder.load(counter), int64_vector)
        increment = (
            builder.sub(llvm_ir.splat(builder, step_count, LANES), increment)
            if field == BELOW
            else increment
        )
        llvm_ir.store(
            builder,
            fields[field],
            builder.add(llvm_ir.load(builder, fields[field], int64_vector), increment),
        )
    llvm_ir.store(builder, fields[_BITS], builder.load(bits))
