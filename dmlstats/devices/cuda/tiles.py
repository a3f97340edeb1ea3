"""Shifted copies of row ranges in GPU memory, as inputs for cuBLAS and cuSOLVER."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import format_instance_name, launch

# The GPU then works on a tile for longer than Python takes to queue the next.
_TILE_BYTES = 2**27


def scale_columns(
    table: Table,
    out: Array,
    factor_and_bias: tuple[Any, Any] | None = None,
    is_non_finite: Array | None = None,
    flags_nan: bool = False,
) -> None:
    """Queue `out = table * factor + bias`. Infinity, or with `flags_nan` NaN, sets the flag."""
    terms = None
    if factor_and_bias is not None:
        terms = np.zeros((2, 4 * table.quad_count))
        terms[0, : out.shape[1]], terms[1, : out.shape[1]] = factor_and_bias
        terms = cupy.asarray(terms)
    grid, window_quads = table.plan_windows()
    launch(
        format_instance_name("scale_columns", out.dtype), grid, table.argument, window_quads, terms,
        np.int32(out.shape[1]), out, *(stride // out.itemsize for stride in out.strides),
        np.bool_(flags_nan), is_non_finite,
    )  # fmt: skip


def load_tile(table: Table, dtype: Any = np.float64) -> Array:
    """Return the table times the root of its weights, in C order and with its padding."""
    tile = cupy.empty((table.row_count, 4 * table.quad_count), dtype)
    scale_columns(table, tile)
    return tile


def slice_tiles(row_count: int, column_count: int) -> Iterator[slice]:
    """Return each tile's rows. Each starts on a multiple of 4, which keeps columns aligned."""
    step = 4 * max(1, _TILE_BYTES // (4 * 8 * column_count))
    return (slice(start, start + step) for start in range(0, row_count, step))


def load_design_tiles(
    columns: Columns, shift: np.ndarray, weights: Array | None
) -> Iterator[Array]:
    """Yield `sqrt(weights) * [table − shift, 1]` in float64, tile by tile, padded with zeros."""
    for rows in slice_tiles(columns.n_rows, len(shift) + 1):
        tile_weights = None if weights is None else weights[rows]
        yield load_tile(
            Table.from_columns(
                columns.slice_rows(rows.start, rows.stop), shift, tile_weights, ones=True
            )
        )


def sample_rows(columns: Columns, sample_size: int) -> np.ndarray:
    step = max(1, columns.n_rows // sample_size)
    strided = Columns(tuple(panel[: sample_size * step : step] for panel in columns.panels))
    return load_tile(Table.from_columns(strided)).get()[:, : columns.n_columns].T
