"""Launchers for products of a table with a few vectors."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda import projection
from dmlstats.devices.cuda.affine import apply_affine
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import format_instance_name, launch
from dmlstats.devices.deferred import deliver_result

# A launch reads the table once for this many factors.
_MAX_FUSED_FACTORS = 16
_STRIP_COLUMNS = 32


def multiply_transposed(columns: Columns, shift: np.ndarray, factors: Array) -> Array:
    table, factor_count = Table.from_columns(columns, shift), factors.shape[1]
    strip_count = -(-table.column_count // _STRIP_COLUMNS)
    grid = projection.count_blocks(table, strip_count), strip_count
    result = cupy.empty((factor_count, table.column_count), np.float64)
    for start in range(0, factor_count, _MAX_FUSED_FACTORS):
        chunk = slice(start, start + _MAX_FUSED_FACTORS)
        factor_table = Table.from_columns(Columns((factors[:, chunk],)), multiple=8)
        partials = cupy.empty((grid[0] * projection.BLOCK_WARPS, *result[chunk].shape), np.float64)
        launch(
            format_instance_name("multiply_transposed", factor_table.quad_count // 2), grid,
            table.argument, factor_table.argument, partials, threads=projection.BLOCK_THREADS,
        )  # fmt: skip
        partials.sum(axis=0, out=result[chunk])
    return deliver_result(result.T)


def compute_normal_product(
    columns: Columns, shift: np.ndarray, weights: Array | None, matrix: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    scores = cupy.empty((columns.n_rows, len(bias)), matrix.dtype, "F")
    if columns.n_rows:
        apply_affine(columns, shift, matrix, bias, scores)
    weighted = scores if weights is None else scores * weights[:, None]
    return multiply_transposed(columns, shift, weighted)
