"""The loss of a generalized linear model and its gradient, in one read."""

import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.codegen.jit import VECTOR_BYTES, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import REGISTER_BLOCK, add_dot_products, multiply_tile
from dmlstats.devices.cpu.glm.losses import FIRST_SCORE, OFFSET, TARGET, WEIGHT, differentiate_loss
from dmlstats.devices.cpu.glm.row_products import (
    BLOCK_ROWS,
    SUM,
    add_scaled_rows,
    can_read_rows,
    multiply_rows,
    pack_operands,
)
from dmlstats.devices.cpu.loaders.tiles import (
    allocate_tile,
    build_vector_layout,
    get_tile_capacity,
    load_tile,
    load_vector,
)
from dmlstats.devices.kernel_api.glm import GlmKernels, Loss, Outcomes

# A tile is read twice, from the L2 cache. With over `_MAX_COLUMNS`, not even a short one fits.
_TILE_BYTES = 128 * 1024
_MAX_COLUMNS = 1024
_MAX_ROWS = 512
# Rows that are read in place share the cache with the prefetched ones.
_IN_PLACE_BYTES = 64 * 1024
_EMPTY_MATRIX = np.empty((0, 0))


class CpuGlmKernels(GlmKernels):
    def _can_fuse_glm(self, columns: Columns, score_count: int) -> bool:
        return columns.n_columns <= _MAX_COLUMNS and not columns.is_sparse

    def _compute_fused_glm_sums(
        self,
        columns: Columns,
        shift: np.ndarray,
        terms: np.ndarray,
        dtype: np.dtype,
        loss: Loss,
        outcomes: Outcomes,
        curvatures: Array | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        score_count, column_count = len(terms), len(shift)
        first_score = -(-(column_count + 1) // REGISTER_BLOCK) * REGISTER_BLOCK
        tile_columns = first_score + -(-score_count // REGISTER_BLOCK) * REGISTER_BLOCK
        capacity = min(columns.n_rows, _MAX_ROWS, _TILE_BYTES // (tile_columns * dtype.itemsize))
        operands = np.empty((3, 0), dtype)
        if score_count == 1 and can_read_rows(columns, dtype):
            operands = pack_operands(shift, terms[0, :-1], dtype)
            capacity = min(capacity, _IN_PLACE_BYTES // operands[0].nbytes)
        tile = allocate_tile(tile_columns, capacity, dtype)
        tile[column_count] = 1
        totals, gradient = np.zeros(2), np.zeros((tile_columns, first_score))
        _add_loss_and_gradient(
            columns.build_layout(), columns.n_rows, shift, terms[:, :-1].astype(dtype, "C"),
            terms[:, -1].copy(), operands, tile, *_pack_loss_arguments(loss, outcomes, curvatures),
            allocate_tile(FIRST_SCORE + 2 * score_count, capacity, np.float64), totals, gradient,
        )  # fmt: skip
        return totals, gradient[first_score : first_score + score_count, : column_count + 1]

    def _differentiate_loss(
        self, scores: Array, loss: Loss, outcomes: Outcomes, curvatures: Array | None
    ) -> np.ndarray:
        workspace, totals = (
            allocate_tile(FIRST_SCORE + 2 * scores.shape[1], _MAX_ROWS, np.float64),
            np.zeros(2),
        )
        _differentiate_scores(
            scores.T, *_pack_loss_arguments(loss, outcomes, curvatures), workspace, totals
        )
        return totals


def _pack_loss_arguments(loss: Loss, outcomes: Outcomes, curvatures: Array | None) -> tuple:
    """Return the loss's parameters, the layouts of `outcomes`, and the transposed `curvatures`."""
    parameters = loss.kind, float(loss.power), loss.is_observed
    layouts = tuple(map(build_vector_layout, (outcomes.target, outcomes.weights, outcomes.offset)))
    return parameters, layouts, _EMPTY_MATRIX if curvatures is None else curvatures.T


@subroutine
def _differentiate_tile(
    parameters: tuple,
    layouts: tuple,
    curvatures: np.ndarray,
    start: int,
    row_count: int,
    workspace: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Load the rows' outcomes, and replace the scores in `workspace` by the loss's derivatives."""
    for field in range(TARGET, WEIGHT + 1 + len(layouts[OFFSET])):
        load_vector(layouts[field], start, row_count, workspace, field)
    for r in range(row_count * len(layouts[OFFSET])):
        workspace[FIRST_SCORE, r] += workspace[OFFSET, r]
    differentiate_loss(parameters[0], parameters[1], parameters[2], workspace, row_count, totals)
    for k in range(len(curvatures)):
        _copy_with_bias(
            workspace[FIRST_SCORE + len(curvatures) + k],
            0.0,
            curvatures[k, start : start + row_count],
        )


@subroutine
def _copy_with_bias(source: np.ndarray, bias: float, out: np.ndarray) -> None:
    for r in range(len(out)):
        out[r] = source[r] + bias


@kernel
def _differentiate_scores(
    scores: np.ndarray,
    parameters: tuple,
    layouts: tuple,
    curvatures: np.ndarray,
    workspace: np.ndarray,
    totals: np.ndarray,
) -> None:
    capacity, total_rows = get_tile_capacity(workspace), scores.shape[1]
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        for k in range(len(scores)):
            _copy_with_bias(scores[k, start:], 0.0, workspace[FIRST_SCORE + k, :row_count])
        _differentiate_tile(parameters, layouts, curvatures, start, row_count, workspace, totals)
        for k in range(len(scores)):
            _copy_with_bias(workspace[FIRST_SCORE + k], 0.0, scores[k, start : start + row_count])


@kernel
def _add_loss_and_gradient(
    layout: np.ndarray,
    total_rows: int,
    shift: np.ndarray,
    factors: np.ndarray,
    bias: np.ndarray,
    operands: np.ndarray,
    tile: np.ndarray,
    parameters: tuple,
    layouts: tuple,
    curvatures: np.ndarray,
    workspace: np.ndarray,
    totals: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add each tile's loss to `totals`, and its derivatives times its columns to `gradient`.

    The tile holds the shifted table, a column of ones, and then the scores, which are replaced by
    their derivatives. `gradient` has a row for each tile column. Products are summed in the tile's
    dtype within a tile, and in float64 across tiles. If `operands` from `pack_operands` has
    columns, the rows are read in place instead, and the tile holds only their scores.
    """
    capacity, score_count, first_score = get_tile_capacity(tile), len(bias), gradient.shape[1]
    lane_count, scores, cached = (
        VECTOR_BYTES // tile.itemsize,
        tile[first_score:],
        np.int64(tile.ctypes.data),
    )
    is_in_place, stride, column_count = operands.size > 0, layout[0, 1], len(shift)
    for start in range(0, total_rows, capacity):
        row_count, source = min(capacity, total_rows - start), layout[0, 0] + start * stride
        length = (row_count + lane_count - 1) // lane_count * lane_count
        if is_in_place:  # Each of the two products prefetches half of the next rows.
            for r in range(0, row_count, BLOCK_ROWS):
                upcoming = source + (capacity + r // 2) * stride
                rows = (
                    source + r * stride,
                    stride,
                    row_count - r,
                    column_count,
                    layout[0, 4],
                    upcoming,
                )
                multiply_rows(rows, operands, scores, r)
        else:
            load_tile(layout, start, row_count, shift, 1.0, tile)
            multiply_tile(factors, tile, row_count, scores)
        for k in range(score_count):
            _copy_with_bias(scores[k], bias[k], workspace[FIRST_SCORE + k, :row_count])
        _differentiate_tile(parameters, layouts, curvatures, start, row_count, workspace, totals)
        for k in range(score_count):
            _copy_with_bias(workspace[FIRST_SCORE + k], 0.0, scores[k, :row_count])
            for r in range(row_count, length + BLOCK_ROWS):
                scores[k, r] = 0
        if is_in_place:
            for r in range(0, row_count, BLOCK_ROWS):
                upcoming = source + (capacity + (capacity + r) // 2) * stride
                rows = (
                    source + r * stride,
                    stride,
                    row_count - r,
                    column_count,
                    layout[0, 4],
                    upcoming,
                )
                add_scaled_rows(rows, operands, scores, r)
            overlap, derivative_sum = operands.shape[1] - column_count, 0.0
            for j in range(column_count):
                lane = j + overlap * (j >= operands.shape[1] - lane_count)
                gradient[first_score, j] += operands[SUM, lane]
            for lane in range(operands.shape[1]):
                operands[SUM, lane] = 0
            for r in range(row_count):
                derivative_sum += scores[0, r]
            gradient[first_score, column_count] += derivative_sum
            continue
        for j in range(0, first_score, REGISTER_BLOCK):
            for i in range(first_score, len(tile), REGISTER_BLOCK):
                if score_count == 1:
                    add_dot_products(tile, i, j, length, 1.0, gradient, cached, 1)
                else:
                    add_dot_products(tile, i, j, length, 1.0, gradient, cached, REGISTER_BLOCK)
