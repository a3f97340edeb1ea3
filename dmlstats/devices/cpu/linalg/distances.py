"""Squared distances from rows to a few centers, summed from their differences."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    VECTOR_BYTES,
    ArrayOperand,
    Boolean,
    Int64,
    define_intrinsic,
    kernel,
)
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, load_tile

# A register block has this many centers, and two vectors of a tile's rows.
_BLOCK_CENTERS, _BLOCK_BYTES = 4, 2 * VECTOR_BYTES
_TILE_ROWS = 128


def write_distances(
    columns: Columns,
    shift: np.ndarray,
    terms: list[np.ndarray],
    out: np.ndarray,
    first_row: int = 0,
) -> None:
    """Write each row's squared distance to center k to the C-contiguous `out[k, first_row:]`.

    `terms` has the shifted centers, and optionally the factors of their squared differences.
    """
    padded_terms = np.zeros(
        (len(terms), len(out) + -len(out) % _BLOCK_CENTERS, len(shift)), out.dtype
    )
    padded_terms[:, : len(out)] = terms
    tile = allocate_tile(len(shift) + _BLOCK_CENTERS, _TILE_ROWS, out.dtype)
    _write_distances(
        columns.build_layout(), columns.n_rows, shift, padded_terms, tile, out, first_row
    )


@kernel
def _write_distances(
    layout: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    terms: np.ndarray,
    tile: np.ndarray,
    out: np.ndarray,
    first_row: int,
) -> None:
    for start in range(0, total_rows, _TILE_ROWS):
        row_count = min(_TILE_ROWS, total_rows - start)
        load_tile(layout, start, row_count, shift, 1.0, tile)
        for k in range(0, len(out), _BLOCK_CENTERS):
            for r in range(0, row_count, _BLOCK_BYTES // tile.itemsize):
                _compute_block(tile, r, terms, k, len(shift), len(terms) > 1)
            for a in range(min(_BLOCK_CENTERS, len(out) - k)):
                for r in range(row_count):
                    out[k + a, np.uint64(first_row + start + r)] = tile[len(shift) + a, r]


@define_intrinsic(types.void)
def _compute_block(
    builder: Any,
    tile: ArrayOperand,
    r: Int64,
    terms: ArrayOperand,
    k: Int64,
    column_count: Int64,
    is_scaled: Boolean,
) -> None:
    """Set two vectors of `tile[column_count + a, r:]` to the rows' distances from center k + a."""
    item_size = llvm_ir.get_byte_size(tile.element)
    vector = ir.VectorType(tile.element, _BLOCK_BYTES // item_size)
    first = llvm_ir.add_offsets(builder, tile.address, (r, item_size))
    row_bytes = builder.mul(column_count, llvm_ir.INT64(item_size))
    (sums,) = llvm_ir.allocate_accumulators(builder, vector, 1, _BLOCK_CENTERS)

    def load_term(term: int, a: int, j: ir.Value) -> ir.Value:
        steps = (term, terms.pitch), (k, row_bytes), (a, row_bytes), (j, item_size)
        value = llvm_ir.load(
            builder, llvm_ir.add_offsets(builder, terms.address, *steps), tile.element
        )
        return llvm_ir.splat(builder, value, vector.count)

    with builder.if_else(is_scaled) as branches:
        for branch, has_factors in zip(branches, (True, False), strict=True):
            with branch, cgutils.for_range(builder, column_count) as loop:
                values = llvm_ir.load(
                    builder, llvm_ir.add_offsets(builder, first, (loop.index, tile.pitch)), vector
                )
                for a, total in enumerate(sums):
                    d = builder.fsub(values, load_term(0, a, loop.index))
                    scaled = builder.fmul(d, load_term(1, a, loop.index)) if has_factors else d
                    llvm_ir.add_product(builder, total, d, scaled)
    for a, total in enumerate(sums):
        target = llvm_ir.add_offsets(builder, first, (column_count, tile.pitch), (a, tile.pitch))
        llvm_ir.store(builder, target, builder.load(total))
