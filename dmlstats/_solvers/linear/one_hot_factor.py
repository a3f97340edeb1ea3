"""The R factor of a wide design with few nonzeros in each row, such as one-hot columns.

Its Gram matrix is sparse, so blocks summarize and merge it cheaply, and only one dense Cholesky
factorization follows. That alone would lose digits, and could not tell dependent columns from
nearly dependent ones. So one more pass measures the residuals of the targets and of the columns
that seem dependent, and corrects the factor (the corrected seminormal equations).
"""

__lazy_modules__ = [
    "dmlstats.devices.cpu.loaders.dense_sparse_split",
    "dmlstats.devices.cpu.loaders.sparsify",
    "scipy.sparse",
]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.sparse import csr_array, diags_array, hstack

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import can_fit_summary
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.matrix_free.design_operator import DesignOperator
from dmlstats._summaries.core.base import ArraySum, NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.cpu.loaders.sparsify import convert_to_csr
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.large_integers import MIN_LARGE_INTEGER

# With fewer features, the general solver is fast. Lazy dense rows need twice as many, so that the
# Gram matrix would cost far more than the read that finds out whether they are mostly zero.
_MIN_FEATURES = 1024
_MAX_NONZEROS_PER_ROW, _SAMPLED_ROWS = 48, 16
# For a unit diagonal: what lets a singular matrix be factored, and the least independent pivot.
_REGULARIZATION, _MIN_SQUARED_PIVOT = 1e-13, 1e-7
# One correction squares the relative error, which is about this times the machine epsilon.
_MAX_CONDITION_NUMBER = 1e9
_MAX_CHUNK_ELEMENTS = 2**20
_EPS = np.finfo(np.float64).eps


def try_one_hot_factor(rows: LazyRows) -> Algorithm[QRFactor | None]:
    """Return the factor of `[X, y]`, or None if the design does not suit this method."""
    min_features = _MIN_FEATURES * (1 if rows.sparse or rows.is_in_memory else 2)
    is_flat = rows.n_rows is not None and rows.n_rows <= rows.n_features
    if rows.n_features <= min_features or is_flat or not can_fit_summary(rows.n_columns**2):
        return None
    row_count, nonzero_count = (yield from rows.reduce(_estimate_nonzeros)).values
    if row_count <= rows.n_features or nonzero_count > _MAX_NONZEROS_PER_ROW * row_count:
        return None
    rows = rows if rows.sparse else rows.map(_sparsify, sparse=True)
    design = yield from DesignOperator.from_rows(rows.cache(), centered=True)
    if (design.typical_fractions < 1).any():
        return None
    # Only a column that is mostly nonzero can have a mean beyond its standard deviation. Kernels
    # need a float32 shift for a float32 column.
    shift = np.where(design.weight * design.mean**2 > design.gram_diagonal, design.mean, 0.0)
    shift = (shift * (design.gram_diagonal > 0)).astype(np.float32).astype(np.float64)
    gram = yield from design.rows.reduce(partial(_summarize_gram, shift))
    return (yield from _factor_gram(design, gram.matrix, shift))


def _estimate_nonzeros(block: Block) -> ArraySum:
    """Return the counts of rows and nonzeros. The latter is infinite for an unsuitable block."""
    row_count, dense = block.X.n_rows, [p for p in block.X.panels if not isinstance(p, SparsePanel)]
    count: float = sum(p.stored_count for p in block.X.panels if isinstance(p, SparsePanel))
    if block.device.type != "cpu":
        count = np.inf
    elif dense and row_count:
        sample = block.device.sample_rows(Columns(tuple(dense)), _SAMPLED_ROWS)
        has_large_integers = (abs(sample) >= MIN_LARGE_INTEGER).any()
        count += (
            np.inf if has_large_integers else np.count_nonzero(sample) * row_count / sample.shape[1]
        )
    return ArraySum(np.array([row_count, count], np.float64))


def _sparsify(block: Block) -> Block:
    if block.X.is_sparse:
        return block
    return replace(block, X=Columns((SparsePanel.from_scipy(convert_to_csr(block.X)),)))


@dataclass(frozen=True)
class _SparseGram(NonAdditiveSummary):
    """The weighted Gram matrix of `[X, y] − shift`."""

    matrix: Any

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls(sum((summary.matrix for summary in summaries[1:]), summaries[0].matrix))


def _summarize_gram(shift: np.ndarray, block: Block) -> _SparseGram:
    # Not a classmethod: cloudpickle sends those by value, and cannot pickle their lazy imports.
    shifted, others = np.flatnonzero(shift), np.flatnonzero(shift == 0)
    if block.X.n_rows == 0:
        return _SparseGram(csr_array((len(shift),) * 2))
    rows = convert_to_sparse_panel(block.columns).to_scipy().astype(np.float64)
    if len(shifted):
        dense = replace(block, X=take_columns(block.columns, shifted).to_dense(), y=None)
        centered = Affine(shift[shifted], np.ones(len(shifted)), 0 * shift[shifted]).evaluate(dense)
        rows = hstack([rows[:, others], csr_array(centered)], "csr")
        rows = rows[:, np.argsort(np.append(others, shifted))]
    return _SparseGram(
        rows.T @ (rows if block.weights is None else diags_array(block.weights) @ rows)
    )


def _build_correlations(
    gram: Any, means: np.ndarray, scales: np.ndarray, diagonal: float
) -> np.ndarray:
    """Return the centered `gram` in Fortran order, with rows and columns multiplied by `scales`."""
    matrix = np.outer(means * scales, -means * scales).T
    entries = gram.tocoo()
    matrix[entries.row, entries.col] += entries.data * scales[entries.row] * scales[entries.col]
    np.fill_diagonal(matrix, diagonal)
    return matrix


def _factor_gram(
    design: DesignOperator, gram: Any, shift: np.ndarray
) -> Algorithm[QRFactor | None]:
    """Return a factor with an exact row of zeros for each column that depends on earlier ones."""
    p, norms = design.rows.n_features, np.sqrt(design.gram_diagonal)
    scales = np.divide(1, norms, out=0 * norms, where=norms > 0)
    means = np.sqrt(design.weight) * design.moments.compute_mean_offset(shift)
    correlations = _build_correlations(gram, means, scales, 1 + _REGULARIZATION)
    root, info = lapack.dpotrf(correlations[:p, :p], clean=False)
    is_basic = np.append(root.diagonal() ** 2 >= _MIN_SQUARED_PIVOT, np.zeros(len(norms) - p, bool))
    is_basic &= norms > 0
    # The other columns are regressed on the basic ones, and have unit vectors in `root`.
    others = np.flatnonzero(~is_basic & ((norms > 0) | (np.arange(len(norms)) >= p)))
    products = correlations[:, others] * is_basic[:, None]
    del root, correlations
    correlations = _build_correlations(gram, means, scales * is_basic, 1)
    root, basic_info = lapack.dpotrf(correlations, overwrite_a=True)
    if info or basic_info or lapack.dpocon(root, 1.0)[0] * _MAX_CONDITION_NUMBER < 1:
        return None
    solve = partial(solve_triangular, root, check_finite=False)
    columns = solve(products, trans="T")
    residual_map = -solve(columns)
    residual_map[others, np.arange(len(others))] = 1
    matrix = residual_map * scales[:, None]
    products, squares = yield from _measure_residuals(design, shift, matrix)
    corrections = solve(products * (scales * is_basic)[:, None], trans="T")
    columns += corrections
    squares = np.maximum(squares - (corrections**2).sum(axis=0), 0)
    # A dependent feature has no residual, and no part along the rows of later features.
    is_later, is_feature = np.arange(len(norms))[:, None] > others, others < p
    remainders = np.sqrt(squares + ((columns * is_later) ** 2).sum(axis=0))
    noise = 64 * _EPS * np.sqrt(p) * np.linalg.norm(residual_map, axis=0)
    if (remainders > noise)[is_feature].any():
        return None
    root[:, others] = columns * ~is_later
    # This drops the products of different targets' residuals, which no linear model uses.
    root[others, others] = np.sqrt(squares) * ~is_feature
    root *= norms
    return QRFactor(design.n_rows, design.moments, root, 0 * norms, np.nan * norms)


def _measure_residuals(
    design: DesignOperator, shift: np.ndarray, matrix: np.ndarray
) -> Algorithm[tuple[np.ndarray, np.ndarray]]:
    """Return the centered products of `[X, y] @ matrix` with the columns, and with itself."""
    offsets = design.moments.compute_mean_offset(shift)
    summarize = partial(_sum_residual_products, Affine(shift, matrix, -offsets @ matrix))
    sums = (yield from design.rows.reduce(summarize, element_count=matrix.size)).values
    products, totals, squares = sums[:-2], sums[-2], sums[-1]
    return products - np.outer(offsets, totals), squares - totals**2 / design.weight


def _sum_residual_products(to_residuals: Affine, block: Block) -> ArraySum:
    """Return the residuals' products with the shifted columns, with ones, and with themselves."""
    column_count, residual_count = to_residuals.matrix.shape
    sums = np.zeros((column_count + 2, residual_count))
    block = replace(block, X=block.columns, y=None)
    for chunk in split_into_cache_sized_chunks(block, residual_count, _MAX_CHUNK_ELEMENTS):
        residuals = to_residuals.evaluate(chunk)
        weighted = residuals if chunk.weights is None else residuals * chunk.weights[:, None]
        sums[:-2] += chunk.device.multiply_transposed(chunk.X, to_residuals.center, weighted)
        sums[-2:] += weighted.sum(axis=0), np.einsum("ij,ij->j", weighted, residuals)
    return ArraySum(sums)
