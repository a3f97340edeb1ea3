"""Launchers for the sums behind metrics."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table, describe_column
from dmlstats.devices.cuda.launch import count_row_blocks, format_instance_name, launch
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.deferred import deliver_result, deliver_scalar

# A thread takes at least this many rows, unless there are too few for one block.
_ROWS_PER_THREAD = 16
# More lanes to a row would spend their time on adding up its sum.
_MAX_PROBABILITY_LANES = 8
# Each lane repeats a row's label check and logarithm, so it reads at least this much of the row.
_MIN_PROBABILITY_LANE_BYTES = 16


def sum_errors(
    predictions: Columns,
    targets: Columns,
    weights: Array | None,
    squared: bool,
    shift: Array | None = None,
) -> Array:
    pair_count = targets.n_columns
    table = Table.from_columns(predictions.hstack(targets), weights=weights)
    shift = None if shift is None else cupy.asarray(shift, np.float64, "C")
    lane_count = _count_row_lanes(predictions, 32)
    window_count, tile_rows = -(-pair_count // lane_count), THREADS // lane_count * _ROWS_PER_THREAD
    row_blocks = count_row_blocks(table.row_count, tile_rows, window_count)
    partials = cupy.empty((row_blocks, 4, pair_count), np.float64)
    arguments = table.argument, shift, np.bool_(squared), np.int32(lane_count), partials
    launch(
        format_instance_name("sum_errors", weights is not None),
        (window_count, row_blocks),
        *arguments,
    )
    return deliver_result(partials.sum(axis=0))[: 1 if shift is None else 4]


def count_matches(first: Array, second: Array, weights: Array | None) -> Array:
    tile_rows = THREADS * _ROWS_PER_THREAD
    partials = cupy.empty(count_row_blocks(len(first), tile_rows), np.float64)
    columns = map(describe_column, (first, second, weights))
    launch("count_matches", partials.shape, *columns, len(first), partials)
    return deliver_scalar(partials.sum(), float)


def sum_log_probabilities(
    probabilities: Columns, classes: Array, weights: Array | None, epsilon: float
) -> Array:
    table = Table.from_columns(probabilities, weights=weights)
    lane_count = _count_row_lanes(
        probabilities, _MAX_PROBABILITY_LANES, _MIN_PROBABILITY_LANE_BYTES
    )
    block_count = count_row_blocks(table.row_count, THREADS // lane_count * _ROWS_PER_THREAD)
    partials = cupy.empty((block_count, 3), np.float64)
    arguments = table.argument, describe_column(classes), epsilon, np.int32(lane_count), partials
    launch("sum_log_probabilities", (block_count,), *arguments)
    return deliver_result(partials.sum(axis=0))


def _count_row_lanes(columns: Columns, max_lane_count: int, min_lane_bytes: int = 1) -> int:
    """Return how many adjacent lanes should read across a row: a power of two."""
    _, row_stride, column_stride, column_count, _ = columns.build_layout()[0].tolist()
    is_row_major = abs(column_stride) < abs(row_stride)
    lane_count = max(
        min(column_count, column_count * abs(column_stride) // min_lane_bytes, max_lane_count), 1
    )
    return 1 << lane_count.bit_length() - 1 if is_row_major else 1
