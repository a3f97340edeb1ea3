"""The binned table, and the rows of each node.

Rows are divided into stripes of 2¹⁶, so that an index has 16 bits and a stripe's column, gradients
and scores fit in the L2 cache. In each stripe, a node's rows are one ascending segment of `rows`.

| array | layout |
|---|---|
| `bins` | uint64 (rows, words): row-major, eight columns to a word. Histograms read it. |
| `columns` | uint8 (columns, rows). Partitioning reads it. |
| `rows` | uint16 (rows,): indices within the stripe. |
| `segments` | int32 (nodes, stripes, 2): the start and stop of a node's rows within the stripe. |
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    ArrayOperand,
    Int64,
    define_intrinsic,
    nonallocating_kernel,
    subroutine,
)
from dmlstats.devices.cpu.threads import run_on_threads
from dmlstats.devices.kernel_api.trees import Shard

STRIPE_ROWS = 2**16
_INITIAL_NODE_COUNT = 128
_TRANSPOSED_ROWS = 512
_GROUP_ROWS = 8
# A stripe's rows that go right, a group of padding, and a mask for each group.
_SCRATCH_LENGTH = STRIPE_ROWS + _GROUP_ROWS + STRIPE_ROWS // _GROUP_ROWS


def _list_shuffles() -> np.ndarray:
    """Return, for each mask of a group's rows, the byte orders that put either side first."""
    goes_left = np.arange(2**_GROUP_ROWS)[:, None] >> np.arange(_GROUP_ROWS) & 1
    orders = np.stack([1 - goes_left, goes_left], axis=1).argsort(kind="stable")
    return (2 * orders[..., None] + np.arange(2)).astype(np.uint8)


_SHUFFLES = _list_shuffles()


def create_row_index(tables: Sequence[np.ndarray], thread_count: int) -> Shard:
    row_count, column_count = sum(map(len, tables)), tables[0].shape[1]
    columns = np.empty((column_count, row_count), np.uint8)
    np.concatenate([table.T for table in tables], axis=1, out=columns)
    bins = allocate_aligned_zeros((row_count, -(-column_count // 8)), np.uint64)
    stripe_count = -(-row_count // STRIPE_ROWS)
    thread_count = min(thread_count, stripe_count)
    words = np.empty((thread_count, _TRANSPOSED_ROWS), np.uint64)
    run_on_threads(_transpose_columns, thread_count, columns, bins, words)
    segments = np.zeros((_INITIAL_NODE_COUNT, stripe_count, 2), np.int32)
    segments[0, :, 1] = np.minimum(row_count - STRIPE_ROWS * np.arange(stripe_count), STRIPE_ROWS)
    rows = np.empty(row_count, np.uint16)
    return {"bins": bins, "columns": columns, "rows": rows, "segments": segments}


@nonallocating_kernel
def _transpose_columns(
    thread: int, thread_count: int, columns: np.ndarray, bins: np.ndarray, scratch: np.ndarray
) -> None:
    words = scratch[thread]
    stop = len(bins) * (thread + 1) // thread_count
    for start in range(len(bins) * thread // thread_count, stop, _TRANSPOSED_ROWS):
        out = bins[start : min(start + _TRANSPOSED_ROWS, stop)]
        for word in range(bins.shape[1]):
            for r in range(len(out)):
                words[r] = 0
            for byte in range(min(8, len(columns) - 8 * word)):
                values = columns[8 * word + byte, start:]
                for r in range(len(out)):
                    words[r] |= np.uint64(values[r]) << np.uint64(8 * byte)
            for r in range(len(out)):
                out[r, word] = words[r]


def reset_rows(shard: Shard) -> None:
    _write_row_numbers(shard["rows"])


@nonallocating_kernel
def _write_row_numbers(rows: np.ndarray) -> None:
    for row in range(len(rows)):
        rows[row] = np.uint16(row)


def partition_rows(shard: Shard, nodes: np.ndarray, parents: np.ndarray, thread_count: int) -> None:
    segments = shard["segments"]
    if len(segments) < len(nodes):
        shard["segments"] = segments = np.resize(segments, (2 * len(nodes), *segments.shape[1:]))
    thread_count = min(thread_count, segments.shape[1])
    goes_left = np.unpackbits(nodes["left_bins"][parents], axis=1, bitorder="little")
    scratch = np.empty((thread_count, _SCRATCH_LENGTH), np.uint16)
    run_on_threads(
        _partition_stripes, thread_count, shard["columns"], shard["rows"], segments, nodes, parents,
        goes_left, scratch,
    )  # fmt: skip


@nonallocating_kernel
def _partition_stripes(
    thread: int,
    thread_count: int,
    columns: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    nodes: np.ndarray,
    parents: np.ndarray,
    goes_left: np.ndarray,
    scratch: np.ndarray,
) -> None:
    for stripe in range(thread, segments.shape[1], thread_count):
        first = stripe * STRIPE_ROWS
        for i in range(len(parents)):
            node = nodes[parents[i]]
            start, stop = segments[parents[i], stripe, 0], segments[parents[i], stripe, 1]
            segment, column = rows[first + start : first + stop], columns[node.column, first:]
            middle = start + _partition_segment(segment, column, goes_left[i], scratch[thread])
            segments[node.left, stripe, 0], segments[node.left, stripe, 1] = start, middle
            segments[node.left + 1, stripe, 0], segments[node.left + 1, stripe, 1] = middle, stop


@subroutine
def _partition_segment(
    segment: np.ndarray, column: np.ndarray, goes_left: np.ndarray, scratch: np.ndarray
) -> int:
    """Partition stably and without branches, and return the number of rows that go left.

    The directions come first: the addresses of the stores would otherwise wait for three loads.
    """
    group_count, masks = len(segment) // _GROUP_ROWS, scratch[STRIPE_ROWS + _GROUP_ROWS :]
    for group in range(np.uint64(group_count)):
        mask = np.uint64(0)
        for lane in range(_GROUP_ROWS):
            row = segment[group * np.uint64(_GROUP_ROWS) + np.uint64(lane)]
            mask += np.uint64(goes_left[column[row]]) << np.uint64(lane)
        masks[group] = mask
    left_count = 0
    for group in range(group_count):
        left_count += _partition_group(
            segment, group * _GROUP_ROWS, left_count, masks[np.uint64(group)], _SHUFFLES, scratch
        )
    for i in range(group_count * _GROUP_ROWS, len(segment)):
        row = segment[i]
        segment[left_count] = scratch[i - left_count] = row
        left_count += goes_left[column[row]]
    for i in range(np.uint64(len(segment) - left_count)):
        segment[np.uint64(left_count) + i] = scratch[i]
    return left_count


@define_intrinsic(types.int64)
def _partition_group(
    builder: Any,
    segment: ArrayOperand,
    start: Int64,
    left_count: Int64,
    mask: Int64,
    shuffles: ArrayOperand,
    scratch: ArrayOperand,
) -> Any:
    """Append a group's rows to the left ones in `segment`, and to the right ones in `scratch`.

    Whole vectors are stored, and later groups overwrite their unused lanes. Returns the number of
    rows that went left.
    """
    vector = ir.VectorType(ir.IntType(8), 2 * _GROUP_ROWS)
    rows = llvm_ir.load(builder, llvm_ir.add_offsets(builder, segment.address, (start, 2)), vector)
    targets = (segment, left_count), (scratch, builder.sub(start, left_count))
    for side, (array, count) in enumerate(targets):
        steps = (mask, 2 * vector.count), (side, vector.count)
        indices = llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, shuffles.address, *steps), vector
        )
        packed = vector(None)
        for lane in map(llvm_ir.INT32, range(vector.count)):  # LLVM makes this one byte shuffle.
            byte = builder.extract_element(rows, builder.extract_element(indices, lane))
            packed = builder.insert_element(packed, byte, lane)
        llvm_ir.store(builder, llvm_ir.add_offsets(builder, array.address, (count, 2)), packed)
    return builder.ctpop(mask)


def add_leaf_values(
    shard: Shard, node_indices: np.ndarray, values: np.ndarray, out: np.ndarray, thread_count: int
) -> None:
    segments = shard["segments"]
    thread_count = min(thread_count, segments.shape[1])
    owners = np.empty((thread_count, min(len(out), STRIPE_ROWS)), np.uint32)
    run_on_threads(
        _add_to_stripes, thread_count, shard["rows"], segments, node_indices, values, out, owners
    )


@nonallocating_kernel
def _add_to_stripes(
    thread: int,
    thread_count: int,
    rows: np.ndarray,
    segments: np.ndarray,
    node_indices: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Scatter 4-byte indices, and add sequentially: random updates would wait for memory."""
    owners = scratch[thread]
    for stripe in range(thread, segments.shape[1], thread_count):
        first = stripe * STRIPE_ROWS
        stripe_rows, stripe_out = rows[first:], out[first : first + STRIPE_ROWS]
        for i in range(len(node_indices)):
            start, stop = segments[node_indices[i], stripe, 0], segments[node_indices[i], stripe, 1]
            for position in range(np.uint64(start), np.uint64(stop)):
                owners[stripe_rows[position]] = i
        for row in range(len(stripe_out)):
            stripe_out[row] += values[owners[row]]
