"""The centered Gram matrix, of complete rows or with pairwise deletion of missing values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats._summaries.moments.mean_variance import (
    Moments,
    compute_with_stable_shift,
    get_degrees_of_freedom,
    ignore_fp_errors,
    recenter_moments,
    stack_moments,
)
from dmlstats.devices.arrays import is_on_gpu, sum_arrays, to_scalar
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume, assume_elementwise

# Errors of a product, relative to the two columns' norms: of the whole sum in float64, and of one
# tile in float32. The tiles' errors are independent, so that the total's is far smaller.
FLOAT64_ERROR = 4e-15
_FLOAT32_TILE_ERROR = 2e-7
# Columns with few distinct values round worse than `Comoments.error` expects.
DISCRETE_MARGIN = 4
# Float32 squares of values below this lose digits to underflow.
_FLOAT32_TINY = 1e-12


@dataclass(frozen=True)
class Comoments(Summary):
    """The centered Gram matrix of the features and then the targets, with their moments.

    `n_rows` counts the rows with positive weight. For each column, `error_variance` is the variance
    of the float32 rounding error in its sum of squares, and `float32_counts` counts its float32
    values.
    """

    n_rows: int
    moments: Moments
    products: np.ndarray
    error_variance: np.ndarray
    float32_counts: np.ndarray

    @classmethod
    def from_finite_block(cls, block: Block, precise: bool = False) -> Self:
        """Summarize a block, and raise for NaN, infinity and overflow."""
        comoments = cls.from_block(block, precise)
        if not comoments.moments.assume_finite(allow_nan=True):
            block.check_finite()
            block.check_overflow(comoments.moments.sum_of_squares)
        return comoments

    @classmethod
    def from_block(cls, block: Block, precise: bool = False) -> Self:
        """Summarize a block, leaving NaN in the row and column of a column that is not finite."""
        if block.is_in_memory and not precise:
            dtype = block.device.choose_accumulation_dtype(block.columns, block.dtype)
            if dtype == np.float32:
                comoments = cls._compute_in_dtype(dtype, block)
                if comoments._assume_float32_range(block.X.n_rows):
                    return comoments
        return cls._compute_in_dtype(np.dtype(np.float64), block)

    @classmethod
    @ignore_fp_errors
    def _compute_in_dtype(cls, dtype: np.dtype, block: Block) -> Self:
        columns, total_weight = block.columns, block.sum_weights()

        def summarize_about(shift: Array) -> tuple[Moments, tuple[Array, Array]]:
            gram, squared_tile_sums = block.device.compute_shifted_gram(
                columns, shift, block.weights, dtype
            )
            total, squares, zeros = (
                gram[-1, :-1],
                gram.diagonal()[:-1],
                np.zeros_like(squared_tile_sums),
            )
            moments = Moments.from_sums(shift, zeros + total_weight, total, squares, zeros)
            return moments, (gram, squared_tile_sums)

        moments, (gram, squared_tile_sums) = compute_with_stable_shift(block, summarize_about)
        products = _center_products(moments, gram[:-1, :-1])
        error_variance = (
            squared_tile_sums * _FLOAT32_TILE_ERROR**2
            if dtype == np.float32
            else moments.missing_weight
        )
        return cls(block.count_rows(), moments, products, error_variance, block.count_float32())

    def _assume_float32_range(self, row_count: int) -> bool:
        moments = self.moments
        has_tiny_squares = moments.sum_of_squares < row_count * _FLOAT32_TINY**2
        has_tiny_origin = (moments.origin != 0) & (np.abs(moments.origin) < _FLOAT32_TINY)
        varies = (moments.sum_of_squares > 0) | (moments.offset != 0) | has_tiny_origin
        has_tiny_weights = moments.weight_sum[0] < row_count * _FLOAT32_TINY
        return assume(
            np.isfinite(moments.sum_of_squares) & ~(has_tiny_weights | (has_tiny_squares & varies))
        )

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        fields = zip(
            *((s.n_rows, s.products, s.error_variance, s.float32_counts) for s in summaries),
            strict=True,
        )
        row_count, products, error_variance, float32_counts = map(sum_arrays, fields)
        if is_single := len(summaries) == reducer.size == 1:
            moment_arrays = summaries[0].moments.get_fields()
        else:
            stacks = stack_moments([summary.moments for summary in summaries])
            recentered = yield from recenter_moments(stacks, reducer)
            moment_arrays, between = (
                recentered.sums,
                _sum_outer_products(recentered.compute_gram_corrections()),
            )
            between += products
            products = between
        (
            row_count,
            products,
            error_variance,
            float32_counts,
            *arrays,
        ) = yield from reducer.allreduce_sum(
            row_count, products, error_variance, float32_counts, *moment_arrays
        )
        moments = Moments(*arrays) if is_single else Moments.from_sums(*arrays)
        products = products if is_single else _center_products(moments, products)
        return cls(to_scalar(row_count, int), moments, products, error_variance, float32_counts)

    @property
    def weight(self) -> float:
        return float(self.moments.weight_sum[0])

    @property
    def error(self) -> float:
        """The expected rounding error of a product, relative to the norms of its two columns."""
        varying = self.moments.sum_of_squares > 0
        relative = np.sqrt(self.error_variance[varying]) / self.moments.sum_of_squares[varying]
        return FLOAT64_ERROR + float(relative.max(initial=0))


def _sum_outer_products(vectors: Array) -> Array:
    if is_on_gpu(vectors):
        return (vectors[:, :, None] * vectors[:, None]).sum(axis=0)
    return np.einsum("ki,kj->ij", vectors, vectors)  # BLAS's threads would spin afterward.


def _center_products(moments: Moments, gram: Array) -> Array:
    """Move products from `moments.origin` to the mean.

    The result has the diagonal `moments.sum_of_squares`, and exact zeros for constant columns.
    """
    if is_on_gpu(gram):
        from dmlstats.devices.cuda.centering import center_products  # It needs CuPy.

        return center_products(gram, moments.weight_sum, moments.offset, moments.sum_of_squares)
    correction = np.sqrt(moments.weight_sum) * moments.offset
    products = correction[:, None] * -correction
    products += gram
    if not (varies := moments.sum_of_squares != 0).all():
        products *= varies[:, None] & varies
    np.fill_diagonal(products, moments.sum_of_squares)
    return products


def _is_not_nan(values: Array) -> Array:
    return ~np.isnan(values)


def _center_pair_products(moments: Moments, products: Array) -> Array:
    return products - moments.weight_sum * (moments.offset * moments.offset.T)


@dataclass(frozen=True)
class PairwiseComoments(Summary):
    """Products of each pair of columns, centered on the rows in which both have a value.

    Entry `[i, j]` of `moments` describes column i over those rows. While no value is missing,
    that is the same for every j, and only `complete` is stored.
    """

    complete: Comoments | None
    pairs: tuple[Moments, np.ndarray] | None = None

    @classmethod
    @ignore_fp_errors
    def from_block(cls, block: Block) -> Self:
        comoments = Comoments.from_block(block)
        if assume_elementwise(_is_not_nan, comoments.moments.sum_of_squares):
            return cls(comoments)
        has_missing = np.isnan(comoments.moments.sum_of_squares)
        column_moments, products = cls(comoments).expand_pairs()
        pair_mask = has_missing | has_missing[:, None]
        complete_sums = (
            column_moments.weight_sum,
            column_moments.weight_sum * column_moments.offset,
            column_moments.recenter_sum_of_squares(column_moments.origin),
        )

        def summarize_about(shift: np.ndarray) -> tuple[Moments, np.ndarray]:
            *pair_sums, shifted_products = block.device.compute_pairwise_sums(
                block.columns, shift, block.weights, pair_mask
            )
            weight, total, squares = np.where(pair_mask, pair_sums, complete_sums)
            origin = np.where(pair_mask, shift, column_moments.origin)
            return Moments.from_sums(origin, weight, total, squares, 0 * weight), shifted_products

        moments, shifted_products = compute_with_stable_shift(
            block, summarize_about, column_moments.origin
        )
        return cls(
            None,
            (
                moments,
                np.where(pair_mask, _center_pair_products(moments, shifted_products), products),
            ),
        )

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        complete = [summary.complete for summary in summaries if summary.complete is not None]
        if all((yield from reducer.allgather(len(complete) == len(summaries)))):
            return cls((yield from Comoments.merge_steps(complete, reducer)))
        all_moments, all_products = zip(
            *(summary.expand_pairs() for summary in summaries), strict=True
        )
        recentered = yield from recenter_moments(stack_moments(all_moments), reducer)
        corrections = (vector * vector.T for vector in recentered.compute_gram_corrections())
        products, *sums = yield from reducer.allreduce_sum(
            sum_arrays([*all_products, sum(corrections)]), *recentered.sums
        )
        moments = Moments.from_sums(*sums)
        return cls(None, (moments, _center_pair_products(moments, products)))

    def expand_pairs(self) -> tuple[Moments, np.ndarray]:
        """Return the moments and the products, all as square matrices."""
        if self.pairs is not None:
            return self.pairs
        assert self.complete is not None
        products = self.complete.products
        fields = self.complete.moments.get_fields()
        return Moments(
            *(np.broadcast_to(field[:, None], products.shape) for field in fields)
        ), products

    @ignore_fp_errors
    def compute_covariance(self, ddof: float) -> np.ndarray:
        moments, products = self.expand_pairs()
        is_constant = moments.sum_of_squares == 0
        products = np.where(is_constant | is_constant.T, 0 * products, products)
        return products / get_degrees_of_freedom(moments.weight_sum, ddof)

    @ignore_fp_errors
    def compute_correlation(self) -> np.ndarray:
        moments, products = self.expand_pairs()
        norms = np.sqrt(np.where(moments.sum_of_squares > 0, moments.sum_of_squares, np.nan))
        correlation = np.clip(products / (norms * norms.T), -1, 1)
        np.fill_diagonal(correlation, norms.diagonal() / norms.diagonal())
        return correlation
