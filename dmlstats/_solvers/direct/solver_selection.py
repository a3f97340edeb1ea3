"""The choice of solver: matrix-free for wide data, or else direct.

A direct solver starts from a Gram matrix, and falls back to float64 products or a QR factorization
if its error bound requires that.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import can_fit_summary
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._summaries.moments.gram import FLOAT64_ERROR, Comoments
from dmlstats._summaries.moments.qr_factor import QRFactor

# At this feature count, a dense Gram matrix takes as long as a few dozen reads of X from disk.
MAX_DENSE_FEATURES = 4096
# A pass over sparse rows in memory is so fast that the O(p³) direct solve soon dominates.
_MAX_SPARSE_FEATURES = 1024
# The QR factor of this many rows, and its SVD, cost about as much as an iterative fit.
_MAX_FLAT_FACTOR_ROWS = 64
# Up to this column count, the QR factor of sparse rows costs less than a second streamed pass.
_MAX_SPARSE_QR_COLUMNS = 256


def is_wide(rows: LazyRows, max_dense_features: int = MAX_DENSE_FEATURES) -> bool:
    """Return whether a p×p summary of `rows` takes too much time or memory."""
    max_sparse_features = _MAX_SPARSE_FEATURES if rows.is_in_memory else MAX_DENSE_FEATURES
    max_features = max_sparse_features if rows.sparse else max_dense_features
    return rows.n_features > max_features or not can_fit_summary(rows.n_columns**2)


def has_few_rows(rows: LazyRows) -> bool:
    """Return whether the rows are dense and so few that their n×p QR factor is cheap for any p."""
    return (
        not rows.sparse
        and rows.n_rows is not None
        and rows.n_rows <= _MAX_FLAT_FACTOR_ROWS
        and can_fit_summary(rows.n_rows * rows.n_columns)
    )


def check_matrix_fits(row_count: int, column_count: int, description: str, hint: str) -> None:
    """Raise `ValueError` if a dense matrix of this shape exceeds the memory limit."""
    if not can_fit_summary(row_count * column_count):
        raise ValueError(
            f"Too many columns: {description} would need a dense {row_count:,} × {column_count:,} "
            f"matrix, and there is not enough memory to work on one. {hint}"
        )


def count_rows(rows: LazyRows) -> Algorithm[LazyRows]:
    """Return `rows` with `n_rows` set. That takes a pass if it is unknown."""
    if rows.n_rows is not None:
        return rows
    return replace(rows, n_rows=(yield from rows.reduce(RowCount.from_block)).n_rows)


def count_rows_if_too_wide(rows: LazyRows) -> Algorithm[LazyRows]:
    """Do `count_rows` if a p×p matrix exceeds the memory limit, since an n×p one may not."""
    return rows if can_fit_summary(rows.n_columns**2) else (yield from count_rows(rows))


def get_direct_tolerance(dtype: np.dtype) -> float:
    """Return the largest relative error of a direct solver for input of type `dtype`."""
    return 1e-5 if dtype == np.float32 else 1e-9


def solve_accurately(
    rows: LazyRows,
    problem: Any,
    refine_gram: Callable[[LazyRows, Comoments], Algorithm[Comoments]] | None = None,
) -> Algorithm[Any]:
    """Solve from the Gram matrix, and make a second pass only if its rounding error is too large.

    `problem.try_gram(rows, comoments)` returns a function that gives the solution from the Gram
    matrix, and the factor by which that solution amplifies the matrix's relative error.
    `problem.solve(rows, factor)` works from a QR factor. `refine_gram` replaces
    `compute_float64_gram` for a problem that needs only a part of the matrix in float64.
    """
    rows, tolerance = (yield from count_rows_if_too_wide(rows)), get_direct_tolerance(rows.dtype)
    is_singular = rows.n_rows is not None and rows.n_rows <= rows.n_features
    # Sparse input is often one-hot, and so collinear: it would need the second pass.
    is_qr_cheaper = (
        rows.sparse and not rows.is_in_memory and rows.n_columns <= _MAX_SPARSE_QR_COLUMNS
    )
    if not (is_singular or is_qr_cheaper):
        comoments = yield from rows.reduce(Comoments.from_finite_block, matrix_count=1)
        get_solution, amplification = problem.try_gram(rows, comoments)
        if comoments.error * amplification <= tolerance:
            return get_solution()
        is_estimate_reliable = comoments.error * amplification < 0.1
        if is_estimate_reliable and 10 * FLOAT64_ERROR * amplification <= tolerance:
            refine = refine_gram(rows, comoments) if refine_gram else compute_float64_gram(rows)
            return problem.try_gram(rows, (yield from refine))[0]()
    return problem.solve(rows, (yield from compute_qr_factor(rows)))


def compute_float64_gram(rows: LazyRows) -> Algorithm[Comoments]:
    """Compute the Gram matrix with float64 products, whatever the input's type, in one pass."""
    return rows.reduce(partial(Comoments.from_finite_block, precise=True), matrix_count=1)


def compute_qr_factor(rows: LazyRows, previous_row_count: int = 0) -> Algorithm[QRFactor]:
    """Compute the R factor in one pass. It is n×p if there are fewer rows than features.

    `previous_row_count` is that of a factor with which the caller will merge the result.
    """
    rows = yield from count_rows_if_too_wide(rows)
    if rows.n_rows is None or previous_row_count + rows.n_rows >= rows.n_features:
        return (yield from rows.reduce(QRFactor.from_block, matrix_count=1))
    check_matrix_fits(
        previous_row_count + rows.n_rows, rows.n_columns, "an exact solution",
        "Use fit() instead of partial_fit(), or reduce n_components, to select an iterative solver "
        "that does not allocate this matrix.",
    )  # fmt: skip
    return (yield from rows.reduce(QRFactor.from_block))
