"""SIMD microkernels for the distances between rows and centers.

Rows are read in place, and vectors run along the centers. If the centers are too few to fill a
vector, each takes `depth` lanes, for that many adjacent columns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    VECTOR_BYTES,
    VECTOR_REGISTERS,
    ArrayOperand,
    Boolean,
    Int64,
    define_intrinsic,
)
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, LANE_BYTES, sum_vectors, transpose_lanes

# A register block has this many rows, and a group of centers that fills this many vectors.
BLOCK_ROWS, GROUP_VECTORS = 4 if VECTOR_REGISTERS == 16 else 8, 2
# A batch of rows is still in the L1 cache when its residuals are summed.
BATCH_ROWS = 32
# The fields of a tile of per-row results.
DISTANCE, LABEL, SECOND, WEIGHT = range(4)


def _get_vector_type(element: ir.Type, byte_count: int = VECTOR_BYTES) -> ir.VectorType:
    return ir.VectorType(element, byte_count // llvm_ir.get_byte_size(element))


def _load_vectors(
    builder: Any, first: ir.Value, vector: ir.Type, vector_count: int
) -> list[ir.Value]:
    addresses = (
        llvm_ir.add_offsets(builder, first, (b, VECTOR_BYTES)) for b in range(vector_count)
    )
    return [llvm_ir.load(builder, address, vector) for address in addresses]


def _load_row_address(builder: Any, sources: ArrayOperand, r: ir.Value, offset: Any) -> ir.Value:
    address = llvm_ir.add_offsets(builder, sources.address, (r, 8), (offset, 8))
    return llvm_ir.load(builder, address, llvm_ir.INT64)


def _compute_scores(
    builder: Any,
    rows: list[ir.Value],
    column_count: ir.Value,
    terms: ir.Value,
    vector: ir.VectorType,
    depth: int,
    use_differences: ir.Value,
    get_upcoming_row: Callable[[ir.Value], ir.Value],
) -> list[list[ir.Value]]:
    """Emit each row's squared distances, or its scores, as `depth` partial sums per center."""
    item_size, step_bytes = llvm_ir.get_byte_size(vector.element), GROUP_VECTORS * VECTOR_BYTES
    constants = _load_vectors(builder, terms, vector, GROUP_VECTORS)
    sums = [[cgutils.alloca_once_value(builder, start) for start in constants] for _ in rows]
    last = llvm_ir.add_offsets(builder, column_count, (-1, depth))
    last_index = builder.udiv(builder.sub(column_count, llvm_ir.INT64(1)), llvm_ir.INT64(depth))

    def emit_loop(get_operands: Callable[[ir.Value, ir.Value], list[ir.Value]]) -> None:
        def emit_step(index: ir.Value, j: ir.Value) -> None:
            step = llvm_ir.add_offsets(builder, terms, (index, step_bytes), (1, step_bytes))
            factors = _load_vectors(builder, step, vector, GROUP_VECTORS)
            for row, totals in zip(rows, sums, strict=True):
                address = llvm_ir.add_offsets(builder, row, (j, item_size))
                loaded = llvm_ir.load(builder, address, ir.VectorType(vector.element, depth))
                values = llvm_ir.shuffle(
                    builder, loaded, loaded, [i % depth for i in range(vector.count)]
                )
                for total, factor in zip(totals, factors, strict=True):
                    llvm_ir.add_product(builder, total, *get_operands(values, factor))

        emit_step(last_index, last)  # It may overlap the one before it.
        with cgutils.for_range(builder, last_index) as loop:
            # The steps prefetch the upcoming rows in turn.
            turn = builder.urem(loop.index, llvm_ir.INT64(len(rows)))
            upcoming = llvm_ir.add_offsets(
                builder, get_upcoming_row(turn), (builder.sub(loop.index, turn), depth * item_size)
            )
            for line in range(0, len(rows) * depth * item_size, CACHE_LINE):
                llvm_ir.prefetch(builder, llvm_ir.add_offsets(builder, upcoming, (line, 1)))
            emit_step(loop.index, builder.mul(loop.index, llvm_ir.INT64(depth)))

    with builder.if_else(use_differences) as (by_differences, by_scores):
        with by_differences:
            emit_loop(lambda values, centers: [builder.fsub(values, centers)] * 2)
        with by_scores:
            emit_loop(lambda values, factors: [values, factors])
    return [[builder.load(total) for total in totals] for totals in sums]


def _reduce_by_center(builder: Any, sums: list[list[ir.Value]], depth: int) -> list[ir.Value]:
    """Reduce the partial sums of one 16-byte lane of rows to one vector per center."""
    lane_size, lane_count = len(sums), sums[0][0].type.count
    slice_length, centers = max(depth, lane_size), []
    for b in range(GROUP_VECTORS):
        for first in range(0, lane_count, slice_length):
            slices = [
                llvm_ir.shuffle(builder, s[b], s[b], range(first, first + slice_length))
                for s in sums
            ]
            partial_sums = (
                [sum_vectors(builder, slices)]
                if depth >= lane_size
                else transpose_lanes(builder, slices)
            )
            while len(partial_sums) > slice_length // depth:
                partial_sums = list(map(builder.fadd, partial_sums[::2], partial_sums[1::2]))
            centers += partial_sums
    return centers


def _update_minimum(
    builder: Any, scores: list[ir.Value], group: ir.Value, addresses: list[ir.Value]
) -> None:
    """Update the minimum scores, their labels and the second smallest, which are at `addresses`."""
    lane = scores[0].type
    minimum, label, second = (llvm_ir.load(builder, address, lane) for address in addresses)
    first = builder.sitofp(builder.mul(group, llvm_ir.INT64(len(scores))), lane.element)
    for k, score in enumerate(scores):
        candidate = builder.fadd(
            llvm_ir.splat(builder, first, lane.count), lane([float(k)] * lane.count)
        )
        larger = builder.select(builder.fcmp_ordered(">", score, minimum), score, minimum)
        second = builder.select(builder.fcmp_ordered("<", larger, second), larger, second)
        is_nearer = builder.fcmp_ordered("<", score, minimum)
        minimum, label = (
            builder.select(is_nearer, score, minimum),
            builder.select(is_nearer, candidate, label),
        )
    for address, value in zip(addresses, (minimum, label, second), strict=True):
        llvm_ir.store(builder, address, value)


@define_intrinsic(types.void)
def update_nearest(
    builder: Any,
    sources: ArrayOperand,
    column_count: Int64,
    terms: ArrayOperand,
    group: Int64,
    depth: Int64,
    use_differences: Boolean,
    results: ArrayOperand,
    r: Int64,
    upcoming: Int64,
) -> None:
    """Update the `DISTANCE`, `LABEL` and `SECOND` results from `r` on, for a block and a group.

    `sources` has the rows' addresses, and `terms` is from `pack_centers`. The loop also prefetches
    the block of rows from `sources[upcoming]` on.
    """
    vector, item_size = _get_vector_type(terms.element), llvm_ir.get_byte_size(terms.element)
    lane_size = LANE_BYTES // item_size
    group_terms = llvm_ir.add_offsets(builder, terms.address, (group, terms.pitch))
    rows = [_load_row_address(builder, sources, r, a) for a in range(BLOCK_ROWS)]
    get_upcoming_row = partial(_load_row_address, builder, sources, upcoming)
    for a in range(BLOCK_ROWS):  # The loop may not reach a row's last cache line.
        end = llvm_ir.add_offsets(builder, get_upcoming_row(a), (column_count, item_size), (-1, 1))
        llvm_ir.prefetch(builder, end)
    for case_depth in (2**power for power in range(vector.count.bit_length())):
        with builder.if_then(builder.icmp_signed("==", depth, llvm_ir.INT64(case_depth))):
            sums = _compute_scores(
                builder,
                rows,
                column_count,
                group_terms,
                vector,
                case_depth,
                use_differences,
                get_upcoming_row,
            )
            for a in range(0, BLOCK_ROWS, lane_size):
                first = llvm_ir.add_offsets(
                    builder, results.address, (r, item_size), (a, item_size)
                )
                addresses = [
                    llvm_ir.add_offsets(builder, first, (row, results.pitch))
                    for row in (DISTANCE, LABEL, SECOND)
                ]
                _update_minimum(
                    builder,
                    _reduce_by_center(builder, sums[a : a + lane_size], case_depth),
                    group,
                    addresses,
                )


@define_intrinsic(types.void)
def add_residuals(
    builder: Any,
    sources: ArrayOperand,
    column_count: Int64,
    points: ArrayOperand,
    sums: ArrayOperand,
    results: ArrayOperand,
    nearest: ArrayOperand,
    weights: ArrayOperand,
    totals: ArrayOperand,
    r: Int64,
    with_sums: bool,
) -> None:
    """For a block of rows, add `results[WEIGHT] * (row − center)` to that center's `sums`.

    From `r` on, `nearest` has the uint32 labels, the float64 `weights` are added to `totals`, and
    `results[DISTANCE]` gets the squared distances. `points` and `sums` have one shape, padded to
    whole vectors. Rows are read in whole vectors too, masked beyond `column_count`. Without the
    constant `with_sums`, only the distances are written.
    """
    vector, item_size = _get_vector_type(points.element), llvm_ir.get_byte_size(points.element)
    (squares,) = llvm_ir.allocate_accumulators(builder, vector, 1, BLOCK_ROWS)

    def load_row_value(a: int, address: ir.Value, value_type: ir.Type) -> ir.Value:
        step = llvm_ir.get_byte_size(value_type)
        return llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, address, (r, step), (a, step)), value_type
        )

    # Labels are read before any store, since a load waits for the addresses of earlier stores.
    block, scaled = (
        range(BLOCK_ROWS),
        llvm_ir.add_offsets(builder, results.address, (WEIGHT, results.pitch)),
    )
    labels = [
        builder.zext(load_row_value(a, nearest.address, llvm_ir.INT32), llvm_ir.INT64)
        for a in block
    ]
    scales = [
        llvm_ir.splat(builder, load_row_value(a, scaled, points.element), vector.count)
        for a in block
    ]
    rows = [_load_row_address(builder, sources, r, a) for a in block]
    for a in block if with_sums else ():
        address = llvm_ir.add_offsets(builder, totals.address, (labels[a], 8))
        old_total = llvm_ir.load(builder, address, llvm_ir.DOUBLE)
        llvm_ir.store(
            builder,
            address,
            builder.fadd(old_total, load_row_value(a, weights.address, llvm_ir.DOUBLE)),
        )

    def add_vector(index: ir.Value, mask: ir.Value | None = None) -> None:
        for a in block:
            address = llvm_ir.add_offsets(builder, rows[a], (index, VECTOR_BYTES))
            values = llvm_ir.load(builder, address, vector)
            if mask is not None:
                values = builder.select(mask, values, vector(None))
            center, target = (
                llvm_ir.add_offsets(
                    builder, first, (labels[a], points.pitch), (index, VECTOR_BYTES)
                )
                for first in (points.address, sums.address)
            )
            residual = builder.fsub(values, llvm_ir.load(builder, center, vector))
            llvm_ir.add_product(builder, squares[a], residual, residual)
            if with_sums:
                total = cgutils.alloca_once_value(builder, llvm_ir.load(builder, target, vector))
                llvm_ir.add_product(builder, total, residual, scales[a])
                llvm_ir.store(builder, target, builder.load(total))

    vector_count, remainder = (
        f(column_count, llvm_ir.INT64(vector.count)) for f in (builder.udiv, builder.urem)
    )
    with cgutils.for_range(builder, vector_count) as loop:
        add_vector(loop.index)
    with builder.if_then(cgutils.is_not_null(builder, remainder)):
        end = llvm_ir.splat(builder, builder.sitofp(remainder, points.element), vector.count)
        lanes = vector([float(lane) for lane in range(vector.count)])
        add_vector(vector_count, builder.fcmp_ordered("<", lanes, end))
    distances = sum_vectors(builder, [*map(builder.load, squares)])
    llvm_ir.store(
        builder,
        llvm_ir.add_offsets(builder, results.address, (DISTANCE, results.pitch), (r, item_size)),
        distances,
    )


@define_intrinsic(types.void)
def transpose_to_rows(
    builder: Any, addresses: ArrayOperand, r: Int64, offsets: ArrayOperand, out: ArrayOperand
) -> None:
    """Set `out[a, j]` to value `r + a` of the column at `addresses[j]`, minus `offsets[j]`.

    `out` has `BATCH_ROWS` rows, padded to whole vectors.
    """
    vector, lane = _get_vector_type(out.element), _get_vector_type(out.element, LANE_BYTES)
    item_size, lane_size = llvm_ir.get_byte_size(out.element), lane.count
    with cgutils.for_range(builder, builder.udiv(out.pitch, llvm_ir.INT64(VECTOR_BYTES))) as loop:
        first = builder.mul(loop.index, llvm_ir.INT64(vector.count))
        offset = llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, offsets.address, (first, item_size)), vector
        )
        starts = [
            llvm_ir.load(
                builder,
                llvm_ir.add_offsets(builder, addresses.address, (first, 8), (j, 8)),
                llvm_ir.INT64,
            )
            for j in range(vector.count)
        ]
        with cgutils.for_range(builder, llvm_ir.INT64(BATCH_ROWS // lane_size)) as microtile:
            a = builder.mul(microtile.index, llvm_ir.INT64(lane_size))
            steps = (r, item_size), (a, item_size)
            column_values = [
                llvm_ir.load(builder, llvm_ir.add_offsets(builder, s, *steps), lane) for s in starts
            ]
            stacked = [
                llvm_ir.concatenate(builder, column_values[j::lane_size]) for j in range(lane_size)
            ]
            for b, values in enumerate(transpose_lanes(builder, stacked)):
                address = llvm_ir.add_offsets(
                    builder, out.address, (a, out.pitch), (b, out.pitch), (first, item_size)
                )
                llvm_ir.store(builder, address, builder.fsub(values, offset))


@define_intrinsic(types.void)
def copy_vectors(builder: Any, source: Int64, target: Int64, byte_count: Int64) -> None:
    """Copy `byte_count` bytes, a multiple of `VECTOR_BYTES`, between two addresses."""
    vector, step = _get_vector_type(llvm_ir.INT32), llvm_ir.INT64(VECTOR_BYTES)
    with cgutils.for_range_slice(builder, llvm_ir.INT64(0), byte_count, step) as (offset, _):
        values = llvm_ir.load(builder, builder.add(source, offset), vector)
        llvm_ir.store(builder, builder.add(target, offset), values)
