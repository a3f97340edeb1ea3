"""The grid and the matrix layout of the kernels that use `kernels/projection.cuh`."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import count_row_blocks

BLOCK_WARPS = 4
BLOCK_THREADS = BLOCK_ROWS = 32 * BLOCK_WARPS
# Tables are padded to this many columns: four lanes share a row, with a quad each.
COLUMN_MULTIPLE = 16


def count_tiles(output_count: int) -> int:
    """Return the kernels' `TILES`: the groups of 8 outputs, rounded up to a power of two."""
    return 1 << max(-(-output_count // 8) - 1, 0).bit_length()


def count_blocks(table: Table, column_blocks: int = 1, blocks_per_sm: int = 4) -> int:
    return count_row_blocks(table.row_count, BLOCK_ROWS, column_blocks, blocks_per_sm)


def upload_matrix(table: Table, matrix: np.ndarray, bias: np.ndarray) -> Array:
    """Return a matrix as [quad][output][4], padded with zeros, and then its bias."""
    padded = np.zeros((4 * table.quad_count, 8 * count_tiles(len(bias))))
    padded[: len(matrix), : len(bias)] = matrix
    by_quad = padded.reshape(table.quad_count, 4, -1).mT
    return cupy.asarray(np.concatenate([by_quad, bias], axis=None))
