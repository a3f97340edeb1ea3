"""Launchers for sums and extremes of columns. Thread blocks' results merge in a fixed order."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table, fold_rows
from dmlstats.devices.cuda.grouped import compute_grouped_power_sums
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    launch,
    plan_element_grid,
)
from dmlstats.devices.deferred import deliver_result

_PAIRED_COLUMNS = 16
_PAIRED_ROWS = 112


def estimate_shift(columns: Columns) -> Array:
    shift, table = cupy.empty(columns.n_columns, np.float64), Table.from_columns(columns)
    launch("estimate_shift", plan_element_grid(32 * len(shift)), table.argument, shift)
    return deliver_result(shift)


def compute_shifted_sums(columns: Columns, shift: Array, weights: Array | None) -> Array:
    return deliver_result(_reduce_columns(columns, shift, weights, degree=2).sum(axis=0))


def compute_min_max(columns: Columns, weights: Array | None) -> Array:
    partials = _reduce_columns(columns, None, weights, degree=0)
    return deliver_result(_merge_with_bounds(partials))


def compute_power_sums(
    columns: Columns, shift: Array, weights: Array | None, groups: Array | None, bounds: bool = True
) -> Array:
    if groups is not None:
        return compute_grouped_power_sums(columns, shift, weights, groups)
    partials = _reduce_columns(columns, shift[0], weights, degree=4)
    return deliver_result(_merge_with_bounds(partials))[:, None]


def _reduce_columns(
    columns: Columns, shift: Array | None, weights: Array | None, degree: int
) -> Array:
    """Queue `reduce_columns`, and return its results as an array of (replica, field, column)."""
    column_count, with_bounds = columns.n_columns, degree != 2
    folded = fold_rows(columns) if weights is None else [columns]
    tables = [Table.from_columns(view, None, weights) for view in folded]
    plans = [table.plan_windows() for table in tables]
    replica_counts = [
        grid[1] * (table.column_count // column_count)
        for table, (grid, _) in zip(tables, plans, strict=True)
    ]
    field_count = (degree and degree + 2) + 2 * with_bounds
    partials = cupy.empty((sum(replica_counts), field_count, column_count), np.float64)
    shift = None if shift is None else cupy.asarray(shift, np.float64, "C")
    instance, start = format_instance_name("reduce_columns", degree, with_bounds), 0
    for table, (grid, window_quads), replica_count in zip(
        tables, plans, replica_counts, strict=True
    ):
        arguments = table.argument, window_quads, np.int32(column_count), shift, partials[start:]
        launch(instance, grid, *arguments)
        start += replica_count
    return partials


def _merge_with_bounds(partials: Array) -> Array:
    merged = partials.sum(axis=0)
    merged[-2], merged[-1] = partials[:, -2].min(axis=0), partials[:, -1].max(axis=0)
    return merged


def compute_pairwise_sums(
    columns: Columns, shift: np.ndarray, weights: Array | None, pair_mask: np.ndarray
) -> np.ndarray:
    column_count = len(shift)
    starts = np.arange(0, column_count, _PAIRED_COLUMNS)
    by_window = np.logical_or.reduceat(np.logical_or.reduceat(pair_mask, starts), starts, axis=1)
    window_pairs = np.argwhere(np.tril(by_window))
    if len(window_pairs) == 0:
        return deliver_result(cupy.zeros((4, column_count, column_count), np.float64))
    table = Table.from_columns(columns, weights=weights, multiple=_PAIRED_COLUMNS)
    # Counted over all pairs of windows, selected or not, which bounds the partial sums' memory.
    row_blocks = count_row_blocks(
        table.row_count, _PAIRED_ROWS, len(starts) * (len(starts) + 1) // 2
    )
    partials = cupy.zeros((row_blocks, 4, column_count, column_count), np.float64)
    launch(
        "pairwise_sums", (len(window_pairs), row_blocks), table.argument,
        cupy.asarray(window_pairs, np.int32, "C"), cupy.asarray(shift, np.float64, "C"),
        cupy.asarray(pair_mask, np.bool_, "C"), partials,
    )  # fmt: skip
    return deliver_result(partials.sum(axis=0))
