"""Launchers for generalized linear models."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda import projection
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import count_row_blocks, format_instance_name, launch
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.cuda.tiles import load_tile, slice_tiles
from dmlstats.devices.deferred import deliver_result
from dmlstats.devices.kernel_api.glm import Loss, Outcomes

# The kernels' `Loss`.
_LOSS = np.dtype("f8, i4, i4")
# A warp's registers hold the gradient of this many columns for 8 classes, or of half for 16.
_MAX_MULTINOMIAL_COLUMNS, _MAX_MULTINOMIAL_CLASSES = 128, 16


def compute_fused_glm_sums(
    columns: Columns,
    shift: np.ndarray,
    terms: np.ndarray,
    dtype: np.dtype,
    loss: Loss,
    outcomes: Outcomes,
    curvatures: Array | None,
) -> tuple[Array, Array]:
    outcome_table = _describe_outcomes(outcomes)
    if len(terms) == 1:
        table = Table.from_columns(columns, shift)
        tile_rows = THREADS // table.quad_count * 4 * (12 // dtype.itemsize)
        partials = cupy.empty((count_row_blocks(table.row_count, tile_rows), 2 + terms.size))
        launch(
            format_instance_name("sum_glm", dtype), (len(partials),), table.argument,
            cupy.asarray(terms, np.float64, "C"), outcome_table.argument, _describe_loss(loss),
            curvatures, partials,
        )  # fmt: skip
    else:
        table = Table.from_columns(columns, shift, multiple=projection.COLUMN_MULTIPLE)
        block_count = projection.count_blocks(table, blocks_per_sm=3)
        partials = cupy.empty((block_count * projection.BLOCK_WARPS, 2 + terms.size))
        launch(
            format_instance_name("sum_multinomial", projection.count_tiles(len(terms))),
            (block_count,), table.argument,
            projection.upload_matrix(table, terms[:, :-1].T, terms[:, -1]), np.int32(len(terms)),
            outcome_table.argument, curvatures, partials, threads=projection.BLOCK_THREADS,
        )  # fmt: skip
    sums = deliver_result(partials.sum(axis=0))
    return sums[:2], sums[2:].reshape(terms.shape)


def differentiate_loss(
    scores: Array, loss: Loss, outcomes: Outcomes, curvatures: Array | None
) -> Array:
    outcome_table = _describe_outcomes(outcomes)
    partials = cupy.empty((count_row_blocks(len(scores), THREADS), 2))
    launch(
        "compute_slopes", (len(partials),), scores, np.int32(scores.shape[1]),
        outcome_table.argument, _describe_loss(loss), curvatures, partials,
    )  # fmt: skip
    return deliver_result(partials.sum(axis=0))


def _describe_outcomes(outcomes: Outcomes) -> Table:
    panels = tuple(column[:, None] for column in outcomes[:2] if column is not None)
    return Table.from_columns(Columns(panels), weights=outcomes.weights)


def _describe_loss(loss: Loss) -> np.ndarray:
    return np.array((loss.power, loss.kind, loss.is_observed), _LOSS)


def can_fuse_glm(columns: Columns, score_count: int) -> bool:
    if score_count == 1:
        return columns.n_columns <= 4 * THREADS
    max_columns = _MAX_MULTINOMIAL_COLUMNS // projection.count_tiles(score_count)
    return score_count <= _MAX_MULTINOMIAL_CLASSES and columns.n_columns <= max_columns


def compute_multinomial_hessian(columns: Columns, shift: np.ndarray, curvatures: Array) -> Array:
    """Return the Hessian in the shape (classes, columns + 1, classes, columns + 1).

    `curvatures` comes from `compute_glm_sums`. The block of two different classes is minus the Gram
    matrix of `[table − shift, 1]`, weighted by the product of their curvatures. A diagonal block is
    the sum of the other Gram matrices in its row, so nothing cancels.
    """
    class_count, term_count = curvatures.shape[1], columns.n_columns + 1
    products = cupy.zeros((class_count * term_count, class_count * term_count))
    for rows in slice_tiles(columns.n_rows, len(products)):
        tile = load_tile(
            Table.from_columns(columns.slice_rows(rows.start, rows.stop), shift, ones=True)
        )
        expanded = (curvatures[rows, :, None] * tile[:, None, :term_count]).reshape(len(tile), -1)
        products += expanded.T @ expanded
    identity = cupy.asarray(np.eye(class_count)[:, None, :, None])
    pairs = products.reshape(class_count, term_count, class_count, term_count) * (1 - identity)
    return deliver_result(identity * pairs.sum(axis=2, keepdims=True) - pairs)
