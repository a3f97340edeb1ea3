"""The R factor of a tall table, by LAPACK's triangular-pentagonal QR of one tile at a time."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.loaders.dense_sparse_split import slice_optional
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, build_vector_layout, load_design
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread

_TILE_ROWS = 1024
_REFLECTOR_BLOCK_SIZE = 16


def compute_shifted_qr(
    columns: Columns, shift: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    total_rows, size = columns.n_rows, columns.n_columns + 1
    layout = None if columns.is_sparse else columns.build_layout()
    weights_layout = build_vector_layout(weights)
    step = total_rows if total_rows < size else _TILE_ROWS
    tile = allocate_tile(size + 1, min(step, total_rows), np.float64)

    def load_rows(start: int) -> int:
        row_count = min(step, total_rows - start)
        if layout is None:
            chunk = columns.slice_rows(start, start + row_count).to_dense()
            chunk_weights = build_vector_layout(slice_optional(weights, slice(start, None)))
            load_design(chunk.build_layout(), chunk_weights, 0, row_count, shift, 1.0, tile[1:])
        else:
            load_design(layout, weights_layout, start, row_count, shift, 1.0, tile[1:])
        tile[0] = tile[-1]  # The column of ones goes first, so that the rest of R is centered.
        return row_count

    with limit_blas_to_one_thread():
        if total_rows < size:
            return np.asarray(np.linalg.qr(tile[:size, : load_rows(0)].T, mode="r"))
        r_factor, block_size = np.zeros((size, size), order="F"), min(size, _REFLECTOR_BLOCK_SIZE)
        reflectors, workspace = np.empty((2, block_size * size))
        for start in range(0, total_rows, step):
            _call_dtpqrt(
                load_rows(start), size, 0, block_size, r_factor, size, tile, tile.shape[1],
                reflectors, block_size, workspace, 0,
            )  # fmt: skip
    return r_factor


@cache
def _load_dtpqrt() -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", "dtpqrt")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 12)(address)


def _call_dtpqrt(*arguments: np.ndarray | int) -> None:
    """Call SciPy's LAPACK routine directly, because its Python wrapper holds the GIL."""
    _load_dtpqrt()(*(
        value.ctypes.data if isinstance(value, np.ndarray) else ctypes.byref(ctypes.c_int(value))
        for value in arguments
    ))  # fmt: skip
