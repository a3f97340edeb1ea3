"""Launchers for `transform` and `predict`."""

from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import STORAGE_DTYPES, Array, Columns
from dmlstats.devices.cuda import projection
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import format_instance_name, launch
from dmlstats.devices.cuda.tiles import load_tile, scale_columns, slice_tiles
from dmlstats.devices.deferred import assume, deliver_result
from dmlstats.devices.kernel_api.linalg import ScoreOutput

MAX_FUSED_SCORES = 32
# The kernels' `ScoreTarget`.
_SCORE_TARGET = np.dtype("i8, i8, i8, i4, i4, i4, i4")


def apply_affine(
    columns: Columns,
    shift: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    out: Array,
    output: ScoreOutput = ScoreOutput.SCORES,
) -> bool:
    is_non_finite = cupy.zeros(1, np.bool_)
    if matrix.ndim == 2 and len(bias) <= MAX_FUSED_SCORES:
        table = Table.from_columns(columns, shift, multiple=projection.COLUMN_MULTIPLE)
        instance = format_instance_name("project_rows", projection.count_tiles(len(bias)))
        terms = projection.upload_matrix(table, matrix, bias)
        _launch_scores(instance, table, (terms,), len(bias), out, output, is_non_finite)
        return _read_flag(is_non_finite)
    result = out if out.dtype.kind == "f" else cupy.empty(out.shape, matrix.dtype)
    if matrix.ndim == 1:
        scale_columns(Table.from_columns(columns, shift), result, (matrix, bias), is_non_finite)
    else:
        _project_with_cublas(columns, shift, matrix, bias, result, is_non_finite)
    if result is not out:
        out[...] = result
    return _read_flag(is_non_finite)


def _project_with_cublas(
    columns: Columns,
    shift: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    out: Array,
    is_non_finite: Array,
) -> None:
    padded = cupy.asarray(np.pad(matrix, ((0, -len(matrix) % 4), (0, 0))))
    for rows in slice_tiles(columns.n_rows, max(matrix.shape)):
        table = Table.from_columns(columns.slice_rows(rows.start, rows.stop), shift)
        products = Columns((load_tile(table, matrix.dtype) @ padded,))
        scale_columns(Table.from_columns(products), out[rows], (1, bias), is_non_finite, True)


def write_scaled_distances(
    columns: Columns,
    centers: np.ndarray,
    scales: np.ndarray,
    out: Array,
    bias: np.ndarray | None = None,
    output: ScoreOutput = ScoreOutput.SCORES,
) -> bool:
    # Subtracting this shift is exact for the centers and for rows near them. The kernel's other
    # rounding is then relative to the centers' spread, and not to their distance from zero.
    low, high = centers.min(axis=0), centers.max(axis=0)
    shift = np.where(np.minimum(abs(low), abs(high)) > high - low, low, 0.0)
    table = Table.from_columns(columns, shift, multiple=projection.COLUMN_MULTIPLE)
    terms = np.zeros((len(centers), 2, 4 * table.quad_count))
    terms[:, 0, : len(shift)] = roots = np.sqrt(abs(scales))
    terms[:, 1, : len(shift)] = (centers - shift) * roots
    pairs = terms.reshape(len(centers), 2, -1, 4, 4).transpose(2, 0, 4, 3, 1)
    bias = np.zeros(len(centers)) if bias is None else bias
    sign, is_non_finite = -1.0 if scales.sum() < 0 else 1.0, cupy.zeros(1, np.bool_)
    for start in range(0, len(centers), MAX_FUSED_SCORES):
        chunk = slice(start, start + MAX_FUSED_SCORES)
        arguments = cupy.asarray(np.concatenate([pairs[:, chunk], bias[chunk]], axis=None)), sign
        score_count = len(bias[chunk])
        _launch_scores(
            "measure_distances", table, arguments, score_count, out[:, chunk], output, is_non_finite
        )
    return _read_flag(is_non_finite)


def _launch_scores(
    instance: str,
    table: Table,
    arguments: tuple[Any, ...],
    score_count: int,
    out: Array,
    output: ScoreOutput,
    is_non_finite: Array,
) -> None:
    steps, code = (
        (stride // out.itemsize for stride in out.strides),
        STORAGE_DTYPES.index(out.dtype),
    )
    # The kernels' launch bounds allow one block fewer where the accumulators are many.
    block_count = projection.count_blocks(table, blocks_per_sm=4 if score_count <= 16 else 3)
    fields = out.data.ptr, *steps, code, output, score_count, out.shape[1]
    launch(
        instance, (block_count,), table.argument, *arguments,
        np.array(fields, _SCORE_TARGET), is_non_finite, threads=projection.BLOCK_THREADS,
    )  # fmt: skip


def _read_flag(flag: Array) -> bool:
    return not assume(~deliver_result(flag))
