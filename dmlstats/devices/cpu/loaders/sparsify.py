"""The conversion of dense columns that are mostly zero to a sparse matrix, in one read."""

import numpy as np
from scipy import sparse

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import kernel
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, get_tile_capacity, load_tile

# With thousands of columns, a tile of this many rows stays in the L3 cache.
_TILE_ROWS = 128


def convert_to_csr(columns: Columns) -> sparse.csr_array:
    """Return dense panels as one float64 matrix. NaN is stored."""
    layout, shape = columns.build_layout(), (columns.n_rows, columns.n_columns)
    tile, shift = allocate_tile(shape[1], _TILE_ROWS, np.float64), np.zeros(shape[1])
    parts, start = [np.empty((3, 0))], 0
    while start < shape[0]:
        entries = np.empty((3, 2 * tile.size))
        start, count = _list_entries(layout, start, shape[0], shift, tile, entries)
        parts.append(entries[:, :count].copy())
    rows, indices, values = np.hstack(parts)
    return sparse.csr_array((values, (rows.astype(np.int32), indices.astype(np.int32))), shape)


@kernel
def _list_entries(
    layout: np.ndarray, start: int, stop: int, shift: np.ndarray, tile: np.ndarray, out: np.ndarray
) -> tuple[int, int]:
    """Write the row, column and value of each nonzero while `out` has room for a full tile.

    Returns the first row that is left, and the number of entries.
    """
    capacity, count = get_tile_capacity(tile), 0
    while start < stop and count + capacity * len(tile) <= out.shape[1]:
        row_count = min(capacity, stop - start)
        load_tile(layout, start, row_count, shift, 1.0, tile)
        for j in range(len(tile)):
            magnitude = 0.0
            for r in range(row_count):
                magnitude += abs(tile[j, r])
            for r in range(row_count if magnitude != 0 else 0):
                if tile[j, r] != 0:
                    out[0, count], out[1, count], out[2, count] = start + r, j, tile[j, r]
                    count += 1
        start += row_count
    return start, count
