"""The design matrix as a linear operator: its moments, and Gram products that take a pass each."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import (
    Moments,
    ignore_fp_errors,
    is_constant_to_rounding,
)
from dmlstats._summaries.moments.qr_factor import (
    MAX_RESOLVED_RATIO,
    MAX_SIZE_RATIO,
    QRFactor,
    estimate_typical_sizes,
)
from dmlstats.devices.arrays import allocate_aligned_zeros, pack_arrays
from dmlstats.devices.deferred import run_eagerly

# The QR factor of this many columns costs about as much as an iterative fit.
_MAX_CHECKED_COLUMNS = 1024


@dataclass(frozen=True)
class DesignOperator:
    """The matrix `[X, y]`, minus its column means if `centered`.

    `n_rows` counts the rows with a nonzero weight, and `rows.n_rows` all rows. The kernels shift
    only the columns whose mean is over `shift_threshold` standard deviations from zero. A bias term
    centers the others. `typical_fractions` are below 1 for the columns that have extreme rows.
    """

    rows: LazyRows
    n_rows: int
    moments: Moments
    centered: bool
    typical_fractions: np.ndarray
    shift_threshold: float = 8

    @classmethod
    def from_rows(cls, rows: LazyRows, centered: bool) -> Algorithm[Self]:
        """Make the first pass, which raises `ValueError` for values that are not finite."""
        summary: Any = yield from rows.reduce(_summarize_block)
        counts, moments = summary.members
        row_count, weighted_row_count = map(int, counts.values)
        fractions = yield from find_typical_fractions(rows, moments)
        return cls(
            replace(rows, n_rows=row_count), weighted_row_count, moments, centered, fractions
        )

    @property
    def weight(self) -> float:
        return float(self.moments.weight_sum[0])

    @cached_property
    def mean(self) -> np.ndarray:
        return self.moments.mean

    @cached_property
    def gram_diagonal(self) -> np.ndarray:
        sum_of_squares = self.moments.sum_of_squares * self._is_varying
        return sum_of_squares if self.centered else sum_of_squares + self.weight * self.mean**2

    @cached_property
    def _is_varying(self) -> np.ndarray:
        return ~is_constant_to_rounding(
            np.sqrt(self.moments.sum_of_squares / self.weight), self.mean
        )

    @cached_property
    def _shift(self) -> np.ndarray:
        needs_shift = (
            self.weight * self.mean**2 > self.shift_threshold**2 * self.moments.sum_of_squares
        )
        if self.rows.sparse:  # A shift densifies the column, and a constant column is not used.
            needs_shift &= self._is_varying
        return np.where(needs_shift, self.mean, 0.0)

    @cached_property
    def _shifted_mean(self) -> np.ndarray:
        return self.moments.compute_mean_offset(self._shift)

    def multiply_gram(self, matrix: np.ndarray, loss: float | None = None) -> Algorithm[np.ndarray]:
        """Return `Xᵀ W X @ matrix`, with `[X, y]` for X if `matrix` has rows for the targets.

        The kernels compute the centered product in the type of `matrix`. The mean's term is added
        here, in float64. `loss` is for the progress bar.
        """
        columns = slice(len(matrix))
        is_varying, shift = self._is_varying[columns, None], self._shift[columns]
        masked = allocate_aligned_zeros(matrix.shape, matrix.dtype)
        np.multiply(matrix, is_varying, out=masked)
        bias = -np.einsum("j,jk", self._shifted_mean[columns], masked)
        summarize = partial(_multiply_block, shift if shift.any() else None, masked, bias)
        product = (
            yield from self.rows.reduce(summarize, loss=loss, element_count=matrix.size)
        ).values
        if not is_varying.all():
            product = product * is_varying
        if self.centered:
            return product
        mean = self.mean[columns]
        return product + np.outer(self.weight * mean, np.einsum("j,jk", mean, matrix))

    def build_residual_map(self, coef: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the matrix M for which `[X, y] @ M` is `X @ coef − y[:, targets]`."""
        return np.vstack([coef, -np.eye(self.rows.n_targets)[:, targets]])

    def compute_residual_sum_of_squares(
        self, coef: np.ndarray, training: Self, targets: np.ndarray
    ) -> Algorithm[np.ndarray]:
        """Return the weighted sum for each column of `coef`, with the intercept of `training`."""
        residual_map = self.build_residual_map(coef, targets)
        products = yield from self.multiply_gram(residual_map)
        sum_of_squares = np.einsum("jk,jk->k", residual_map, products)
        bias = np.einsum("j,jk", self.moments.subtract_mean(training.moments), residual_map)
        return np.maximum(sum_of_squares, 0) + self.centered * self.weight * bias**2


def _summarize_block(block: Block) -> SummaryTuple:
    counts = ArraySum(pack_arrays([block.X.n_rows, block.count_rows()]))
    return SummaryTuple((counts, _compute_moments(block)))


@ignore_fp_errors
def _compute_moments(block: Block) -> Moments:
    """Compute the moments, on the CPU with the first row as the shift if that keeps 10 digits.

    A wide block has few rows, so estimating a better shift would take longer than the sums.
    """
    columns = block.columns
    if columns.n_rows and not columns.is_sparse and block.device.type == "cpu":
        shift = columns.round_shift(block.device.sample_rows(columns, 1)[:, 0])
        moments = Moments.from_sums(
            shift, *block.device.compute_shifted_sums(columns, shift, block.weights)
        )
        is_shift_close = moments.weight_sum * moments.offset**2 <= 1e6 * moments.sum_of_squares
        if is_shift_close.all() and moments.assume_finite():
            return moments
    return Moments.from_finite_block(block)


def _multiply_block(
    shift: np.ndarray | None, matrix: np.ndarray, bias: np.ndarray, block: Block
) -> ArraySum:
    """`bias` centers `X @ matrix`, so the product with Xᵀ does not depend on the shift."""
    columns = block.X if len(matrix) == block.X.n_columns else block.columns
    if shift is None:
        rounded_shift = np.zeros(len(matrix))
    else:
        rounded_shift = columns.round_shift(shift)
        bias = bias + np.einsum("j,jk", rounded_shift - shift, matrix)
    return ArraySum(
        block.device.compute_normal_product(columns, rounded_shift, block.weights, matrix, bias)
    )


def find_typical_fractions(rows: LazyRows, moments: Moments) -> Algorithm[np.ndarray]:
    """Return typical value / standard deviation for columns with extreme rows, and 1 for others.

    This takes a pass if two columns have a large standard deviation. It raises `ValueError` if
    extreme rows make features linearly dependent in float64.
    """
    stds = np.sqrt(moments.compute_variance(0))
    fractions, large = np.ones(len(stds)), np.flatnonzero(stds > MAX_SIZE_RATIO)
    if len(large) < 2:
        return fractions
    log_sums, row_counts = (yield from rows.reduce(partial(_sum_log_sizes, large))).values
    sizes = np.where(row_counts > 0, np.exp(log_sums / np.maximum(row_counts, 1)), np.inf)
    fractions[large] = np.where(stds[large] > MAX_SIZE_RATIO * sizes, sizes / stds[large], 1)
    unresolved = np.flatnonzero(fractions[: rows.n_features] < 1 / MAX_RESOLVED_RATIO)
    if 2 <= len(unresolved) <= _MAX_CHECKED_COLUMNS:
        factor = yield from rows.map(partial(_select_columns, unresolved)).reduce(
            QRFactor.from_block
        )
        factor.check_extreme_rows(len(unresolved), unresolved)
    return fractions


def _select_columns(indices: np.ndarray, block: Block) -> Block:
    return replace(block, X=block.device.take_columns(block.columns, indices), y=None)


@ignore_fp_errors
@run_eagerly
def _sum_log_sizes(indices: np.ndarray, block: Block) -> ArraySum:
    """Return each column's row count × log(typical size) and row count, or zeros if unknown."""
    logs = np.log(estimate_typical_sizes(_select_columns(indices, block)))
    return ArraySum(block.X.n_rows * np.array([np.nan_to_num(logs), np.isfinite(logs)]))
