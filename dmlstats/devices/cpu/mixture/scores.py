"""The scores of a tile's rows under each component, from their differences to its mean."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen import llvm_ir
from dmlstats.devices.cpu.codegen.jit import (
    VECTOR_BYTES,
    ArrayOperand,
    Int64,
    define_intrinsic,
    kernel,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import get_row_pointer, multiply_tile
from dmlstats.devices.cpu.loaders.tiles import (
    allocate_tile,
    get_tile_capacity,
    load_tile,
    load_vector,
)
from dmlstats.devices.kernel_api.mixture import Components

# A register block has this many columns of a factor, and two vectors of a tile's rows.
_PANEL_WIDTH, _BLOCK_ROWS = 4, 2 * VECTOR_BYTES // 8
# A shared factor whitens rows about the first mean. The rounding error of that is relative to the
# other means' distance from it, so they must lie within this many standard deviations.
_MAX_WHITENED_MEAN = 1e4
# A few tiles of this many values fit in the L2 cache.
_TILE_VALUES, _MIN_TILE_ROWS, _MAX_TILE_ROWS = 2**14, 128, 512


class PackedComponents(NamedTuple):
    """The arguments of `score_tile`. `factors` has a row for each component, or for each panel.

    If `whitening` is not empty, `means` and `factors` apply to `whitening @ (row − shift)`.
    """

    means: np.ndarray
    factors: np.ndarray
    bias: np.ndarray
    shift: np.ndarray
    whitening: np.ndarray


def pack_components(components: Components) -> PackedComponents:
    means, factors, whitening = components.means, components.factors, np.empty((0, 0))
    shift, column_count = means[0], means.shape[1]
    if not components.is_diagonal:
        whitened_means = (means - shift) @ factors[0]
        if len(factors) < len(means) and np.abs(whitened_means).max() <= _MAX_WHITENED_MEAN:
            means, factors, whitening = whitened_means, np.ones(means.shape), factors[0].T
        else:
            panels = components.pack_factors(column_count, _PANEL_WIDTH)
            factors = panels.reshape(-1, column_count * _PANEL_WIDTH)
    # New arrays have the same flags, for which the kernels are compiled once.
    arrays = means, factors, components.bias, shift, whitening
    return PackedComponents(*(np.array(array, np.float64, order="C") for array in arrays))


class Tiles(NamedTuple):
    """A thread's scratch arrays. `rows` ends with the weights."""

    rows: np.ndarray
    scores: np.ndarray
    design: np.ndarray
    whitened: np.ndarray


def allocate_tiles(columns: Columns, packed: PackedComponents, design_size: int) -> Tiles:
    component_count, column_count = packed.means.shape
    capacity = _TILE_VALUES // max(column_count, component_count)
    capacity = min(max(capacity, _MIN_TILE_ROWS), _MAX_TILE_ROWS, columns.n_rows)
    sizes = column_count + 1, component_count, design_size, len(packed.whitening)
    return Tiles(*(allocate_tile(size, capacity, np.float64) for size in sizes))


@subroutine
def score_tile(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    start: int,
    row_count: int,
    packed: PackedComponents,
    tiles: Tiles,
) -> None:
    """Load `tiles.rows`, and set `tiles.scores[k, r]`. This may overwrite `tiles.design`."""
    means, factors, bias, shift, whitening = packed
    rows, scores, design, whitened = tiles
    column_count = len(shift)
    load_tile(layout, start, row_count, np.zeros(column_count), 1.0, rows)
    load_vector(weights_layout, start, row_count, rows, column_count)
    if len(whitening):
        for j in range(column_count):
            for r in range(row_count):
                design[j, r] = rows[j, r] - shift[j]
        multiply_tile(whitening, design, row_count, whitened)
        rows = whitened
    for k in range(len(means)):
        mean, squares = get_row_pointer(means, k), get_row_pointer(scores, k)
        for r in range(row_count):
            squares[r] = 0
        if factors.shape[1] == column_count:
            for j in range(column_count):
                center, factor, values = mean[j], factors[k, j], get_row_pointer(rows, j)
                for r in range(row_count):
                    deviation = (values[r] - center) * factor
                    squares[r] += deviation * deviation
        else:
            panel_count = len(factors) // len(means)
            for index in range(panel_count):
                panel = get_row_pointer(factors, k * panel_count + index)
                depth = min(column_count, _PANEL_WIDTH * (index + 1))  # The rest is zero.
                for r in range(0, row_count, _BLOCK_ROWS):
                    _add_squared_products(rows, r, mean, panel, depth, squares)
        offset = bias[k]
        for r in range(row_count):
            squares[r] = offset - 0.5 * squares[r]


@define_intrinsic(types.void)
def _add_squared_products(
    builder: Any,
    tile: ArrayOperand,
    r: Int64,
    mean: ArrayOperand,
    panel: ArrayOperand,
    depth: Int64,
    out: ArrayOperand,
) -> None:
    """Add `|(tile[:depth, r + b] − mean) @ panel|²` to `out[r + b]`, for b below `_BLOCK_ROWS`."""
    vector = ir.VectorType(llvm_ir.DOUBLE, _BLOCK_ROWS)
    (sums,) = llvm_ir.allocate_accumulators(builder, vector, 1, _PANEL_WIDTH)

    def broadcast(base: ir.Value, *steps: tuple[Any, Any]) -> ir.Value:
        value = llvm_ir.load(builder, llvm_ir.add_offsets(builder, base, *steps), llvm_ir.DOUBLE)
        return llvm_ir.splat(builder, value, _BLOCK_ROWS)

    with cgutils.for_range(builder, depth) as loop:
        address = llvm_ir.add_offsets(builder, tile.address, (loop.index, tile.pitch), (r, 8))
        values = llvm_ir.load(builder, address, vector)
        difference = builder.fsub(values, broadcast(mean.address, (loop.index, 8)))
        for a, total in enumerate(sums):
            factor = broadcast(panel.address, (loop.index, 8 * _PANEL_WIDTH), (a, 8))
            llvm_ir.add_product(builder, total, difference, factor)
    target = llvm_ir.add_offsets(builder, out.address, (r, 8))
    squares = cgutils.alloca_once_value(builder, llvm_ir.load(builder, target, vector))
    for total in sums:
        llvm_ir.add_product(builder, squares, builder.load(total), builder.load(total))
    llvm_ir.store(builder, target, builder.load(squares))


@kernel
def write_scores(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    packed: PackedComponents,
    tiles: Tiles,
    out: np.ndarray,
) -> None:
    capacity = get_tile_capacity(tiles.rows)
    for start in range(0, out.shape[1], capacity):
        row_count = min(capacity, out.shape[1] - start)
        score_tile(layout, weights_layout, start, row_count, packed, tiles)
        for k in range(len(out)):
            for r in range(row_count):
                out[k, np.uint64(start + r)] = tiles.scores[k, r]
