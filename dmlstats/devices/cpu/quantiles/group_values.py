"""All of a table's values in segments, one for each group and column. Each is copied only once."""

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, prefetch
from dmlstats.devices.cpu.loaders.tiles import read_number
from dmlstats.devices.kernel_api.quantiles import BucketResult, Segments

# This many rows of a row-major panel stay in the L1 cache while their columns are read.
_CHUNK_ROWS = 32


def collect_all_values(
    columns: Columns, weights: np.ndarray | None, groups: np.ndarray | None, group_count: int
) -> BucketResult:
    """Do `Device.bucketize` for no edges, with the one bucket collected."""
    column_count = columns.n_columns
    if groups is None and weights is None:
        order, starts = np.arange(columns.n_rows), np.array([0, columns.n_rows])
    else:
        groups = np.zeros(columns.n_rows, np.int64) if groups is None else groups
        groups = groups if weights is None else np.where(weights > 0, groups, -1)
        order, starts = sort_rows_by_group(as_read_only(groups, np.int64), group_count)

    def gather_table(table: Columns) -> np.ndarray:
        out = np.empty(len(order) * column_count)
        gather_segments(table.build_layout(), order, starts, column_count, out)
        return out

    values = gather_table(columns)
    counts, bucket_weights = (
        np.diff(starts).repeat(column_count),
        np.zeros((group_count, column_count, 2)),
    )
    min_weights, value_weights = np.ones((group_count, column_count)), np.empty(0)
    if weights is not None:
        value_weights = gather_table(
            Columns((np.broadcast_to(weights, (column_count, len(weights))).T,))
        )
    if weights is not None or np.isnan(values.min(initial=0)):
        length = _drop_missing(
            values, value_weights, counts, bucket_weights.reshape(-1, 2), min_weights.ravel()
        )
        values, value_weights = values[:length], value_weights[:length]
    else:
        bucket_weights[..., 0] = counts.reshape(group_count, column_count)
    collected = Segments(
        values, None if weights is None else value_weights, counts, bucket_weights[..., 0].ravel()
    )
    return BucketResult(bucket_weights, min_weights, collected)


@kernel
def sort_rows_by_group(groups: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with a group of at least 0, sorted by group, and each group's start."""
    starts = np.zeros(group_count + 2, np.int64)
    for group in groups:
        if group >= 0:
            starts[group + 2] += 1
    for group in range(group_count):
        starts[group + 2] += starts[group + 1]
    order = np.empty(starts[-1], np.int64)
    for row, group in enumerate(groups):
        if group >= 0:
            order[starts[group + 1]] = row
            starts[group + 1] += 1
    return order, starts[:-1]


@kernel
def gather_segments(
    layout: np.ndarray, order: np.ndarray, starts: np.ndarray, column_count: int, out: np.ndarray
) -> None:
    """Fill the segments. Rows are read out of order, so a column-major panel goes column by
    column."""
    first = 0
    for panel in range(len(layout)):
        row_stride, column_stride = layout[panel, 1], layout[panel, 2]
        panel_columns, dtype_code = layout[panel, 3], layout[panel, 4]
        is_row_major = abs(column_stride) < abs(row_stride)
        column_step, row_step = (
            (panel_columns, _CHUNK_ROWS) if is_row_major else (1, max(len(order), 1))
        )
        for column in range(0, panel_columns, column_step):
            address = layout[panel, 0] + column * column_stride
            for group in range(len(starts) - 1):
                low, high = starts[group], starts[group + 1]
                for start in range(low, high, row_step):
                    stop = min(start + row_step, high)
                    for row in range(
                        stop, min(2 * stop - start, len(order)) if is_row_major else 0
                    ):
                        for line in range(0, panel_columns * column_stride, CACHE_LINE):
                            prefetch(address + order[row] * row_stride + line)
                    for j in range(column_step):
                        source = address + j * column_stride
                        target_offset = np.uint64(
                            low * column_count + (first + column + j) * (high - low) - low
                        )
                        for i in range(np.uint64(start), np.uint64(stop)):
                            out[target_offset + i] = read_number(
                                source + order[i] * row_stride, dtype_code
                            )
        first += panel_columns


@kernel
def _drop_missing(
    values: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    bucket_weights: np.ndarray,
    min_weights: np.ndarray,
) -> np.int64:
    """Remove NaN in place, sum each segment's weights, and return the remaining length."""
    length = start = np.uint64(0)
    for segment in range(len(counts)):
        first, stop, present_weight, missing_weight, min_weight = (
            length,
            start + np.uint64(counts[segment]),
            0.0,
            0.0,
            1.0,
        )
        for i in range(start, stop):
            value, weight = values[i], weights[i] if len(weights) else 1.0
            is_missing = np.isnan(value)
            values[length] = value
            if len(weights):
                weights[length] = weight
                min_weight = min_weight if is_missing else min(min_weight, weight)
            present_weight, missing_weight = (
                present_weight + weight * (not is_missing),
                missing_weight + weight * is_missing,
            )
            length += np.uint64(not is_missing)
        bucket_weights[segment, 0], bucket_weights[segment, 1], min_weights[segment] = (
            present_weight,
            missing_weight,
            min_weight,
        )
        counts[segment], start = length - first, stop
    return np.int64(length)
