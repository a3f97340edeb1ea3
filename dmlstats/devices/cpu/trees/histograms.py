"""Histograms of the rows of many nodes.

A counter is a vector of two int64: the gradient, and the Hessian above a row count. One addition
thus updates a cell. The rows are gathered into a tile, which is then read once for every four
columns: their counters take 16 KiB, and stay in the L1 cache, where those of a whole row would not.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    Int64,
    define_intrinsic,
    nonallocating_kernel,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, get_row_pointer
from dmlstats.devices.cpu.threads import run_on_threads
from dmlstats.devices.cpu.trees.row_index import STRIPE_ROWS
from dmlstats.devices.kernel_api.trees import HESSIAN_BITS, MISSING_BIN, HistogramLayout, Shard

_COUNT_BITS = 63 - HESSIAN_BITS
_TILE_ROWS = 1024
_TILE_PITCH = 8 * _TILE_ROWS + CACHE_LINE
_GROUP_COLUMNS = 4
# The words of a row that one pass of the gather copies.
_CHUNK_WORDS = 4
# Padded, or the same bin of all columns would share one set of the cache.
_COUNTERS_PER_COLUMN = 256 + 12
# The rows that are added between two prefetches.
_STEP_ROWS = 4
_COUNTER = ir.VectorType(llvm_ir.INT64, 2)
# Adding this to an integer of magnitude below 2⁵¹ leaves that integer in the low bits.
_INTEGER_BIAS = 1.5 * 2**52
# Writing a histogram takes about as long as adding this many rows to it.
_ROWS_PER_FLUSH_COST = 768
_MIN_CELLS_PER_THREAD = 2**18
# All threads share a node with this many rows for each, up to this many nodes in one call.
_MIN_SHARED_ROWS, _MAX_SHARED_NODES = 2**14, 16


def build_histograms(
    shard: Shard,
    output: int,
    layout: HistogramLayout,
    node_indices: np.ndarray,
    slots: np.ndarray,
    histograms: np.ndarray,
    adds: bool,
    thread_count: int,
) -> None:
    capacity = len(node_indices) + (_MAX_SHARED_NODES + 1) * thread_count
    jobs = np.empty((capacity, 5), np.int64)
    sizes, partial_slots = np.empty((2, capacity), np.int64)
    job_count, partial_count, thread_count = _plan_jobs(
        shard["segments"], node_indices, slots, len(layout.starts), thread_count, sizes, jobs,
        partial_slots,
    )  # fmt: skip
    partial_sums = np.empty((partial_count, *histograms.shape[1:]))

    def run_thread(thread: int, _: int) -> None:
        counters = np.zeros((len(layout.starts) - 1, _COUNTERS_PER_COLUMN, 2), np.int64)
        indices = np.zeros(_TILE_ROWS, np.uint32)
        tile = np.empty((shard["bins"].shape[1], _TILE_PITCH // 8), np.uint64)
        addends = np.empty((_TILE_ROWS + _STEP_ROWS, 2), np.int64)
        sums = np.empty((2, MISSING_BIN + 1), np.uint64)
        _run_jobs(
            thread, jobs[:job_count], shard["bins"], shard["gradients"][output], shard["rows"],
            shard["segments"], layout.starts, histograms, adds, partial_sums, counters, indices,
            tile, addends, sums,
        )  # fmt: skip

    run_on_threads(run_thread, thread_count)
    for index in range(partial_count):
        histograms[partial_slots[index]] += partial_sums[index]


@nonallocating_kernel
def _plan_jobs(
    segments: np.ndarray,
    node_indices: np.ndarray,
    slots: np.ndarray,
    row_width: int,
    thread_count: int,
    sizes: np.ndarray,
    jobs: np.ndarray,
    partial_slots: np.ndarray,
) -> tuple[int, int, int]:
    """Write the jobs and the slot of each partial sum. Return their counts, and that of threads.

    A job is a thread, a node, a range of the node's rows, and a slot or the complement of a partial
    sum's index. Large nodes are divided equally, since a row's cost depends on its node's density.
    Each thread also gets an equal range of the other nodes' rows.
    """
    total_cost = job_count = partial_count = offset = 0
    for i in range(len(node_indices)):
        sizes[i] = 0
        for stripe in range(segments.shape[1]):
            sizes[i] += segments[node_indices[i], stripe, 1] - segments[node_indices[i], stripe, 0]
        total_cost += sizes[i] + _ROWS_PER_FLUSH_COST
    thread_count = min(thread_count, 1 + total_cost * row_width // _MIN_CELLS_PER_THREAD)
    min_shared_size = max(thread_count * _MIN_SHARED_ROWS, total_cost // _MAX_SHARED_NODES)
    for i in range(len(node_indices)):
        total_cost -= (sizes[i] + _ROWS_PER_FLUSH_COST) * (sizes[i] > min_shared_size)
    for i in range(len(node_indices)):
        is_shared = sizes[i] > min_shared_size
        start, cost = (0, sizes[i]) if is_shared else (offset, total_cost)
        offset += (sizes[i] + _ROWS_PER_FLUSH_COST) * (not is_shared)
        for thread in range(thread_count):
            first = cost * thread // thread_count - start
            last = cost * (thread + 1) // thread_count - start
            if last > 0 and first < max(sizes[i], 1) and first < last:
                job, job_count = jobs[job_count], job_count + 1
                job[0], job[1], job[4] = thread, node_indices[i], slots[i]
                job[2], job[3] = max(first, 0), min(last, sizes[i])
                if first > 0:
                    job[4], partial_slots[partial_count] = ~partial_count, slots[i]
                    partial_count += 1
    return job_count, partial_count, thread_count


@nonallocating_kernel
def _run_jobs(
    thread: int,
    jobs: np.ndarray,
    bins: np.ndarray,
    gradients: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    starts: np.ndarray,
    histograms: np.ndarray,
    adds: bool,
    partial_sums: np.ndarray,
    counters: np.ndarray,
    indices: np.ndarray,
    tile: np.ndarray,
    addends: np.ndarray,
    sums: np.ndarray,
) -> None:
    # The tile has `length` rows for `target`. They are added once the next rows are known, so the
    # loop ends with an empty job. Literals would compile the subroutines again.
    target, has_sums, length, unflushed_count = 0, adds, np.int64(0), -1
    for j in range(len(jobs) + 1):
        node = first = last = stripe = seen_count = 0
        if j < len(jobs):
            if jobs[j, 0] != thread:
                continue
            node, first, last = jobs[j, 1], jobs[j, 2], jobs[j, 3]
        for position in range(first, max(last, first + 1), _TILE_ROWS):
            count, stop = np.int64(0), min(position + _TILE_ROWS, last)
            while position + count < stop:
                base, segment_start = stripe * STRIPE_ROWS, segments[node, stripe, 0]
                size = segments[node, stripe, 1] - segment_start
                skipped_count = position + count - seen_count
                copied_count = max(min(size, stop - seen_count) - skipped_count, 0)
                source = np.uint64(base + segment_start + skipped_count)
                for r in range(np.uint64(copied_count)):
                    indices[np.uint64(count) + r] = np.uint64(base) + rows[source + r]
                count += copied_count
                if seen_count + size <= stop:
                    stripe, seen_count = stripe + 1, seen_count + size
            _add_tile(tile, addends, length, counters, bins, gradients, indices, count)
            is_full = unflushed_count + _TILE_ROWS >= 2**_COUNT_BITS
            if unflushed_count >= 0 and (position == first or is_full):
                out = histograms[target] if target >= 0 else partial_sums[~target]
                _flush_counters(counters, starts, has_sums, sums, out)
                has_sums, unflushed_count = True, 0
            if position == first and j < len(jobs):
                target, has_sums, unflushed_count = jobs[j, 4], adds and jobs[j, 4] >= 0, 0
            _gather_rows(bins, gradients, indices, count, tile, addends)
            length, unflushed_count = count, unflushed_count + int(count)


@define_intrinsic(types.void)
def _gather_rows(
    builder: Any, bins: Any, gradients: Any, indices: Any, count: Int64, tile: Any, addends: Any
) -> None:
    """Copy the rows `indices[:count]` to `tile`, and convert their gradients to `addends`.

    A row that is not sampled adds zeros, and so do those that complete the last step.
    """
    chunk_bytes, pair_type = llvm_ir.INT64(8 * _CHUNK_WORDS), ir.VectorType(ir.FloatType(), 2)
    bias = ir.VectorType(llvm_ir.DOUBLE, 2)([_INTEGER_BIAS] * 2)
    with cgutils.for_range(builder, count) as loop:
        row = _load_index(builder, indices, loop.index)
        pair_address = llvm_ir.add_offsets(builder, gradients.address, (row, 8))
        pair = builder.fpext(llvm_ir.load(builder, pair_address, pair_type), bias.type)
        biased = builder.bitcast(builder.fadd(pair, bias), _COUNTER)
        integers = builder.sub(biased, builder.bitcast(bias, _COUNTER))
        addend = builder.add(builder.shl(integers, _COUNTER([0, _COUNT_BITS])), _COUNTER([0, 1]))
        hessian = llvm_ir.shuffle(builder, integers, integers, [1, 1])
        is_sampled = builder.icmp_signed(">=", hessian, _COUNTER(None))
        llvm_ir.store(
            builder,
            llvm_ir.add_offsets(builder, addends.address, (loop.index, 16)),
            builder.select(is_sampled, addend, _COUNTER(None)),
        )
    for step in range(_STEP_ROWS):
        address = llvm_ir.add_offsets(builder, addends.address, (count, 16), (step, 16))
        llvm_ir.store(builder, address, _COUNTER(None))
    with cgutils.for_range_slice(builder, count.type(0), bins.pitch, chunk_bytes) as (
        offset,
        chunk,
    ):
        word_count = builder.lshr(builder.sub(bins.pitch, offset), count.type(3))
        for width in _iterate_widths(builder, word_count, _CHUNK_WORDS):
            with cgutils.for_range(builder, count) as loop:
                row = _load_index(builder, indices, loop.index)
                source = llvm_ir.add_offsets(builder, bins.address, (row, bins.pitch), (offset, 1))
                steps = (loop.index, 8), (chunk, _CHUNK_WORDS * _TILE_PITCH)
                target = llvm_ir.add_offsets(builder, tile.address, *steps)
                for word in range(width):
                    address = llvm_ir.add_offsets(builder, source, (word, 8))
                    value = llvm_ir.load(builder, address, llvm_ir.INT64)
                    address = llvm_ir.add_offsets(builder, target, (word, _TILE_PITCH))
                    llvm_ir.store(builder, address, value)


def _iterate_widths(builder: Any, count: Any, max_width: int) -> Iterator[int]:
    """Yield each width, inside a branch that runs if it equals `min(count, max_width)`."""
    for width in range(1, max_width + 1):
        comparison = ">=" if width == max_width else "=="
        with builder.if_then(builder.icmp_signed(comparison, count, count.type(width))):
            yield width


def _load_index(builder: Any, indices: Any, position: Any) -> Any:
    address = llvm_ir.add_offsets(builder, indices.address, (position, 4))
    return builder.zext(llvm_ir.load(builder, address, llvm_ir.INT32), llvm_ir.INT64)


@subroutine
def _add_tile(
    tile: np.ndarray,
    addends: np.ndarray,
    length: int,
    counters: np.ndarray,
    bins: np.ndarray,
    gradients: np.ndarray,
    next_indices: np.ndarray,
    next_count: int,
) -> None:
    """Add the tile to the counters, and meanwhile prefetch the next rows.

    The additions never wait for memory, so they hide the latency of all those prefetches. Each
    group of columns prefetches one cache line for an equal range of the rows.
    """
    step_count, row_bytes = -(-length // _STEP_ROWS), bins.strides[0]
    group_count = -(-len(counters) // _GROUP_COLUMNS)
    line_count = 1 + (row_bytes + CACHE_LINE - 9) // CACHE_LINE * (CACHE_LINE % row_bytes > 0)
    range_count = group_count // line_count
    # In units of 2⁻¹⁶ rows.
    stride = (next_count << 16) // (range_count * max(step_count, 1))
    for group in range(group_count):
        first, line = _GROUP_COLUMNS * group, group % line_count
        _add_group(
            tile.ctypes.data + first // 8 * _TILE_PITCH + first % 8, addends, step_count,
            counters.ctypes.data + first * counters.strides[0], len(counters) - first,
            bins, min(line * CACHE_LINE, row_bytes - 1), gradients, next_indices,
            min(group // line_count, range_count - 1) * step_count * stride, stride,
        )  # fmt: skip


@define_intrinsic(types.void)
def _add_group(
    builder: Any,
    tile: Int64,
    addends: Any,
    step_count: Int64,
    counters: Int64,
    column_count: Int64,
    bins: Any,
    line_offset: Int64,
    gradients: Any,
    next_indices: Any,
    start: Int64,
    stride: Int64,
) -> None:
    """Add rows to the counters of up to a group of columns. `tile` and `counters` are addresses.

    Step i prefetches the row `next_indices[start + i * stride >> 16]`.
    """

    def add_rows(first: Any, width: int) -> None:
        # All bins are loaded before any store, and as words, since the loads are the bottleneck.
        offsets = [llvm_ir.add_offsets(builder, first, (r, 8)) for r in range(_STEP_ROWS)]
        words = [llvm_ir.load(builder, builder.add(tile, o), llvm_ir.INT32) for o in offsets]
        for offset, word in zip(offsets, words, strict=True):
            address = llvm_ir.add_offsets(builder, addends.address, (offset, 2))
            addend = llvm_ir.load(builder, address, _COUNTER)
            for column in range(width):
                shifted = builder.lshr(builder.zext(word, llvm_ir.INT64), first.type(8 * column))
                index = builder.and_(shifted, first.type(255))
                steps = (index, 16), (column, 16 * _COUNTERS_PER_COLUMN)
                address = llvm_ir.add_offsets(builder, counters, *steps)
                total = builder.add(llvm_ir.load(builder, address, _COUNTER), addend)
                llvm_ir.store(builder, address, total)

    for width in _iterate_widths(builder, column_count, _GROUP_COLUMNS):
        with cgutils.for_range(builder, step_count) as loop:
            position = llvm_ir.add_offsets(builder, start, (loop.index, stride))
            row = _load_index(builder, next_indices, builder.lshr(position, start.type(16)))
            steps = (row, bins.pitch), (line_offset, 1)
            llvm_ir.prefetch(builder, llvm_ir.add_offsets(builder, bins.address, *steps))
            llvm_ir.prefetch(builder, llvm_ir.add_offsets(builder, gradients.address, (row, 8)))
            add_rows(builder.mul(loop.index, start.type(8 * _STEP_ROWS)), width)


@subroutine
def _flush_counters(
    counters: np.ndarray, starts: np.ndarray, adds: bool, sums: np.ndarray, out: np.ndarray
) -> None:
    """Write or add the counters' cumulative sums to a histogram, and zero the counters."""
    for column in range(len(starts) - 1):
        start, size = np.uint64(starts[column]), np.uint64(starts[column + 1] - starts[column])
        _accumulate_counters(counters.ctypes.data + column * counters.strides[0], size, sums)
        gradients, hessians = get_row_pointer(out, 0), get_row_pointer(out, 1)
        counts = get_row_pointer(out, 2)
        for index in range(size):
            cell, packed = start + index, sums[1, index]
            gradient = _convert_to_float(sums[0, index])
            hessian = _convert_to_float(packed >> np.uint64(_COUNT_BITS))
            count = _convert_to_float(packed & np.uint64(2**_COUNT_BITS - 1))
            if adds:
                gradient, hessian = gradient + gradients[cell], hessian + hessians[cell]
                count += counts[cell]
            gradients[cell], hessians[cell], counts[cell] = gradient, hessian, count


@define_intrinsic(types.void)
def _accumulate_counters(builder: Any, counters: Int64, size: Int64, sums: Any) -> None:
    """Move one column's cumulative counters to `sums[:, :size]`, with the missing bin last."""
    zero = _COUNTER(None)
    total, last = cgutils.alloca_once_value(builder, zero), builder.sub(size, size.type(1))

    def move_counter(bin_index: Any, cell: Any) -> None:
        address = llvm_ir.add_offsets(builder, counters, (bin_index, 16))
        value = builder.add(builder.load(total), llvm_ir.load(builder, address, zero.type))
        builder.store(value, total)
        llvm_ir.store(builder, address, zero)
        for lane in range(2):
            target = llvm_ir.add_offsets(builder, sums.address, (lane, sums.pitch), (cell, 8))
            llvm_ir.store(builder, target, builder.extract_element(value, llvm_ir.INT32(lane)))

    with cgutils.for_range(builder, last) as loop:
        move_counter(loop.index, loop.index)
    move_counter(MISSING_BIN, last)


@define_intrinsic(types.float64)
def _convert_to_float(builder: Any, value: Int64) -> Any:
    """Convert an integer of magnitude below 2⁵¹ by two additions, which AVX2 can vectorize."""
    bias = np.float64(_INTEGER_BIAS)
    biased = builder.add(value, llvm_ir.INT64(int(bias.view(np.int64))))
    return builder.fsub(builder.bitcast(biased, llvm_ir.DOUBLE), llvm_ir.DOUBLE(float(bias)))
