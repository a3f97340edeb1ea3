"""The affine map of `transform` and `predict`: shift, multiply and add, in one read.

Scaling and single-output prediction read spans in place, since filling a tile would double their
time. A span is one column, or whole rows of a row-major panel. Other input goes through tiles.
"""

from typing import Any

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import kernel, lazy_subroutine, subroutine
from dmlstats.devices.cpu.codegen.simd import cast_pointer, multiply_tile
from dmlstats.devices.cpu.linalg.sparse_matvec import multiply_sparse
from dmlstats.devices.cpu.loaders.dense_sparse_split import iterate_dense_chunks, split_dense_sparse
from dmlstats.devices.cpu.loaders.in_place import FLOAT32, FLOAT64, INT32, INT64, ITEM_SIZES
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, get_tile_capacity, load_tile

_TILE_BYTES = 128 * 1024
# Below this many rows, the setup costs more than it saves.
_MIN_ROWS = 4096
# Per-column values are repeated to at least this length, so that vectors are always full.
_MIN_REPEAT_LENGTH = 256
# Shorter rows waste vector lanes, so a product reads them column by column.
_MIN_ROW_LENGTH = 5


def apply_affine(
    columns: Columns, shift: np.ndarray, matrix: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> bool:
    if columns.is_sparse:
        return _apply_to_mixed_panels(columns, shift, matrix, bias, out)
    if (may_have_non_finite := _try_apply_in_place(columns, shift, matrix, bias, out)) is not None:
        return may_have_non_finite
    is_diagonal = matrix.ndim == 1
    cached_rows = _TILE_BYTES // (max(len(shift), len(bias)) * matrix.itemsize)
    capacity = min(columns.n_rows, 512, max(128, cached_rows))
    tile = allocate_tile(len(shift), capacity, matrix.dtype)
    result = tile if is_diagonal else allocate_tile(len(bias), capacity, matrix.dtype)
    factors = np.array(matrix.T, order="C", ndmin=2)
    return _apply_to_tiles(
        columns.build_layout(), columns.n_rows, shift, factors, bias.astype(matrix.dtype),
        is_diagonal, tile, result, *flatten_output(out),
    )  # fmt: skip


def _apply_to_mixed_panels(
    columns: Columns, shift: np.ndarray, matrix: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> bool:
    if not len(out):
        return False
    if matrix.ndim == 1:
        chunks = iterate_dense_chunks(columns)
        return (
            sum(apply_affine(chunk, shift, matrix, bias, out[rows]) for rows, chunk in chunks) > 0
        )
    dense, dense_indices, sparse, sparse_slice, sparse_shift = split_dense_sparse(
        columns, shift, use_sample=True
    )
    if sparse_shift.any():
        bias = bias - np.einsum("j,jk", sparse_shift, matrix[sparse_slice])
    has_dense = len(dense_indices) > 0
    may_have_non_finite = has_dense and apply_affine(
        dense, shift[dense_indices], matrix[dense_indices], np.zeros_like(bias), out
    )
    return (
        multiply_sparse(sparse, matrix[sparse_slice], bias, out, has_dense) or may_have_non_finite
    )


@kernel
def _apply_to_tiles(
    layout: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    factors: np.ndarray,
    bias: np.ndarray,
    is_diagonal: bool,
    tile: np.ndarray,
    result: np.ndarray,
    out: np.ndarray,
    row_step: int,
    column_step: int,
) -> bool:
    """Write the map of every tile to `out`, and return whether the input may be non-finite.

    `tile` and `result` share the L2 cache. For a diagonal matrix they are the same array.
    """
    capacity, output_count = get_tile_capacity(tile), len(bias)
    may_have_non_finite = False
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        load_tile(layout, start, row_count, shift, 1.0, tile)
        if is_diagonal:
            for k in range(output_count):
                factor = factors[0, k]
                for r in range(row_count):
                    may_have_non_finite |= np.isinf(result[k, r])
                    result[k, r] *= factor
        else:
            multiply_tile(factors, tile, row_count, result)
            # Even a zero factor propagates NaN and infinity, so the first output reveals them all.
            for r in range(row_count):
                may_have_non_finite |= not np.isfinite(result[0, r])
        if row_step == 1:
            for k in range(output_count):
                first, constant = np.uint64(start + k * column_step), bias[k]
                for r in range(row_count):
                    out[first + np.uint64(r)] = result[k, r] + constant
        else:
            for r in range(row_count):
                first = np.uint64((start + r) * row_step)
                for k in range(output_count):
                    out[first + np.uint64(k)] = result[k, r] + bias[k]
    return may_have_non_finite


def _try_apply_in_place(
    columns: Columns, shift: np.ndarray, matrix: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> bool | None:
    """Do `Device.apply_affine` for a diagonal or one-column matrix, or return None."""
    if columns.n_rows < _MIN_ROWS or (matrix.ndim == 2 and len(bias) > 1):
        return None
    flat, row_step, column_step = flatten_output(out)
    factors, bias = matrix.astype(np.float64).ravel(), bias.astype(np.float64)
    if matrix.ndim == 2:
        if row_step != 1 or out.dtype.char not in "fd":
            return None
        if (spans := _find_spans(columns, INT32, _MIN_ROW_LENGTH)) is None:
            return None
        return _multiply_spans(spans, shift, factors, bias[0], np.empty(_MIN_ROWS), flat)
    # Each span must be contiguous, and in the same order as the output.
    if (spans := _find_spans(columns, FLOAT64, 2)) is None or (spans[:, 2:4] != row_step).any():
        return None
    repeated = np.empty((3, _MIN_REPEAT_LENGTH + row_step))
    return _scale_spans(spans, len(out), shift, factors, bias, repeated, flat, column_step)


def flatten_output(out: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return a matrix's memory as a vector, and its two steps, so that one kernel writes any
    order."""
    row_step, column_step = (stride // out.itemsize for stride in out.strides)
    if out.flags.forc:
        return out.ravel("K"), row_step, column_step
    length = (len(out) - 1) * row_step + (out.shape[1] - 1) * column_step + 1
    return np.lib.stride_tricks.as_strided(out, (length,), (out.itemsize,)), row_step, column_step


def _find_spans(columns: Columns, max_dtype_code: int, min_row_length: int) -> np.ndarray | None:
    """Return each span's address, first column, column count, row step and dtype code, or None."""
    spans, first = [], 0
    for (
        address,
        row_stride,
        column_stride,
        column_count,
        dtype_code,
    ) in columns.build_layout().tolist():
        if dtype_code > max_dtype_code or (address | row_stride | column_stride) % (
            item_size := ITEM_SIZES[dtype_code]
        ):
            return None
        step = row_stride // item_size
        if column_stride == item_size and column_count >= min_row_length:
            spans.append((address, first, column_count, step, dtype_code))
        else:
            spans += [
                (address + j * column_stride, first + j, 1, step, dtype_code)
                for j in range(column_count)
            ]
        first += column_count
    return np.array(spans, np.int64)


@subroutine
def _repeat_values(values: np.ndarray, first: int, column_count: int, out: np.ndarray) -> int:
    """Repeat a span's per-column `values` along `out`, and return the filled length."""
    repeat_length = (_MIN_REPEAT_LENGTH + column_count - 1) // column_count * column_count
    for start in range(0, repeat_length, column_count):
        for j in range(column_count):
            out[start + j] = values[first + j]
    return repeat_length


@kernel
def _scale_spans(
    spans: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    factors: np.ndarray,
    bias: np.ndarray,
    repeated: np.ndarray,
    out: np.ndarray,
    column_step: int,
) -> bool:
    """Write `(table − shift) * factors + bias` to `out`, which has the table's memory order.

    Returns whether the table contains infinity.
    """
    has_infinity = False
    for index in range(len(spans)):
        address, first, column_count = spans[index, 0], spans[index, 1], spans[index, 2]
        repeat_length = _repeat_values(shift, first, column_count, repeated[0])
        _repeat_values(factors, first, column_count, repeated[1])
        _repeat_values(bias, first, column_count, repeated[2])
        target = cast_pointer(out.ctypes.data + first * column_step * out.itemsize, out.dtype.type)
        if spans[index, 4] == FLOAT32:
            has_infinity |= _scale_span(
                cast_pointer(address, np.float32),
                total_rows * column_count,
                repeat_length,
                repeated,
                target,
            )
        else:
            has_infinity |= _scale_span(
                cast_pointer(address, np.float64),
                total_rows * column_count,
                repeat_length,
                repeated,
                target,
            )
    return has_infinity


@lazy_subroutine
def _scale_span(
    values: Any, length: int, repeat_length: int, repeated: np.ndarray, out: Any
) -> bool:
    has_infinity = False
    for start in range(0, length, repeat_length):
        for i in range(min(repeat_length, length - start)):
            has_infinity |= np.isinf(values[start + i])
            out[start + i] = (values[start + i] - repeated[0, i]) * repeated[1, i] + repeated[2, i]
    return has_infinity


@kernel
def _multiply_spans(
    spans: np.ndarray,
    shift: np.ndarray,
    factors: np.ndarray,
    bias: float,
    buffer: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Sum in float64, `len(buffer)` rows at a time, so that the sums stay in the cache."""
    may_have_non_finite = False
    for start in range(0, len(out), len(buffer)):
        sums = buffer[: len(out) - start]
        for r in range(len(sums)):
            sums[r] = 0
        index = 0
        while index < len(spans):
            dtype_code = spans[index, 4]
            address = spans[index, 0] + start * spans[index, 3] * ITEM_SIZES[dtype_code]
            terms = spans, np.int64(index), shift, factors, sums
            if dtype_code == FLOAT32:
                index += _add_terms(cast_pointer(address, np.float32), *terms)
            elif dtype_code == FLOAT64:
                index += _add_terms(cast_pointer(address, np.float64), *terms)
            elif dtype_code == INT64:
                index += _add_terms(cast_pointer(address, np.int64), *terms)
            else:
                index += _add_terms(cast_pointer(address, np.int32), *terms)
        for r in range(len(sums)):
            may_have_non_finite |= not np.isfinite(sums[r])
            out[np.uint64(start + r)] = sums[r] + bias
    return may_have_non_finite


@lazy_subroutine
def _add_terms(
    values: Any,
    spans: np.ndarray,
    index: int,
    shift: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
) -> int:
    """Add the products of a row-major span, or of up to four like columns. Return the span
    count."""
    first, column_count, step, dtype_code = (
        spans[index, 1],
        spans[index, 2],
        spans[index, 3],
        spans[index, 4],
    )
    if column_count > 1:
        _add_row_products(values, step, shift[first : first + column_count], factors[first:], out)
        return 1
    term_count, max_terms = 1, min(4, len(spans) - index)
    while term_count < max_terms and spans[index + term_count, 2] == 1:
        if spans[index + term_count, 3] != step or spans[index + term_count, 4] != dtype_code:
            break
        term_count += 1
    offset_a, shift_a, a = _get_column_term(spans, index, np.int64(0), term_count, shift, factors)
    offset_b, shift_b, b = _get_column_term(spans, index, np.int64(1), term_count, shift, factors)
    offset_c, shift_c, c = _get_column_term(spans, index, np.int64(2), term_count, shift, factors)
    offset_d, shift_d, d = _get_column_term(spans, index, np.int64(3), term_count, shift, factors)
    for r in range(len(out)):
        base = r * step
        out[r] += (
            a * (values[base + offset_a] - shift_a)
            + b * (values[base + offset_b] - shift_b)
            + (c * (values[base + offset_c] - shift_c) + d * (values[base + offset_d] - shift_d))
        )
    return term_count


@subroutine
def _get_column_term(
    spans: np.ndarray, index: int, k: int, term_count: int, shift: np.ndarray, factors: np.ndarray
) -> tuple[int, float, float]:
    """Return term k's offset, shift and factor. Repeated columns each get a fraction of the
    factor."""
    source, fraction = (
        index + k % term_count,
        0.25 if term_count == 1 else 0.5 if k % term_count + term_count < 4 else 1.0,
    )
    offset = (spans[source, 0] - spans[index, 0]) // ITEM_SIZES[spans[index, 4]]
    return offset, shift[spans[source, 1]], fraction * factors[spans[source, 1]]


@lazy_subroutine
def _add_row_products(
    values: Any, step: int, shift: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Process four distant rows together, which share each load of `shift` and `factors`."""
    quarter = (len(out) + 3) // 4
    for r in range(quarter):
        # A row past the end is replaced by row r.
        r_b = r + quarter if r + quarter < len(out) else r
        r_c = r + 2 * quarter if r + 2 * quarter < len(out) else r
        r_d = r + 3 * quarter if r + 3 * quarter < len(out) else r
        a, b, c, d = out[r], out[r_b], out[r_c], out[r_d]
        for j in range(len(shift)):
            a += (values[r * step + j] - shift[j]) * factors[j]
            b += (values[r_b * step + j] - shift[j]) * factors[j]
            c += (values[r_c * step + j] - shift[j]) * factors[j]
            d += (values[r_d * step + j] - shift[j]) * factors[j]
        out[r], out[r_b], out[r_c], out[r_d] = a, b, c, d
