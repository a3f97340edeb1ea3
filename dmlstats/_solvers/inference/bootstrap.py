"""The Poisson bootstrap: all replicates of the means or of a Gram matrix, from one pass."""

__lazy_modules__ = ["dmlstats.devices.cpu.sampling.poisson_weights"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import check_memory_limit, get_thread_budget
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats._summaries.moments.mean_variance import Moments, ignore_fp_errors
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.cpu.sampling.poisson_weights import sum_weighted_products
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.deferred import run_eagerly

_CHUNK_ELEMENTS = 2**16
_WORKING_COPIES = 8
# A whitened Gram matrix is near the identity, and singular along a direction below this.
_MIN_EIGENVALUE = 1e-9


@dataclass(frozen=True)
class _Replicates(NonAdditiveSummary):
    """Each replicate's weight and sum of each column minus `shift`, and any of their products.

    The weight differs between columns that have missing values.
    """

    shift: np.ndarray
    weights: np.ndarray
    sums: np.ndarray
    products: np.ndarray | None

    def recenter(self, shift: np.ndarray) -> Self:
        change, products = self.shift - shift, self.products
        if products is not None:
            cross = (self.sums + self.weights * change / 2)[:, :, None] * change
            products = products + cross + cross.mT
        return type(self)(shift, self.weights, self.sums + self.weights * change, products)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        weights = np.array([summary.weights.sum(axis=0) for summary in summaries])
        shares = weights / np.maximum(weights.sum(axis=0), np.finfo(float).tiny)
        shift = (shares * [summary.shift for summary in summaries]).sum(axis=0)
        merged = summaries[0].recenter(shift)
        for part in (summary.recenter(shift) for summary in summaries[1:]):
            products = None if part.products is None else merged.products + part.products
            merged = cls(shift, merged.weights + part.weights, merged.sums + part.sums, products)
        return merged


@dataclass(frozen=True)
class Bootstrap:
    """A row of frequency weight w is drawn Poisson(w) times. One of precision w is drawn
    Poisson(1) times, and keeps its weight."""

    replicate_count: int
    seed: int
    has_precision_weights: bool

    def resample_means(
        self, skipna: bool, rows: LazyRows
    ) -> Algorithm[tuple[np.ndarray, np.ndarray, float]]:
        """Return the means, a row of means for each replicate, and the total weight."""
        summarize = partial(Moments.from_finite_block, allow_nan=True)
        moments, replicates = yield from self._reduce(rows, summarize, has_products=False)
        mean = (moments if skipna else moments.propagate_nan()).mean
        with np.errstate(all="ignore"):
            means = replicates.shift + replicates.sums / replicates.weights
        is_constant = (moments.sum_of_squares == 0) | np.isnan(mean)
        weight = float(moments.weight_sum[0] + moments.missing_weight[0])
        return mean, np.where(is_constant, mean, means), weight

    def resample_products(self, rows: LazyRows) -> Algorithm[tuple[QRFactor, _Replicates]]:
        """Return the factor of `[X, y]`, and the replicates for `solve_replicates`."""
        factor, replicates = yield from self._reduce(rows, QRFactor.from_block, has_products=True)
        return factor, replicates.recenter(factor.moments.mean)

    def _reduce(self, rows: LazyRows, summarize: Any, has_products: bool) -> Algorithm[list[Any]]:
        size = self.replicate_count * rows.n_columns * (2 + has_products * rows.n_columns)
        check_memory_limit(
            _WORKING_COPIES * 8 * size,
            f"n_resamples={self.replicate_count:,} for {rows.n_columns:,} columns",
            "Reduce n_resamples, or select fewer columns.",
        )
        rows = rows.with_row_offsets()
        resampling = rows.reduce(partial(self._resample_block, has_products), element_count=size)
        return run_in_shared_passes([rows.reduce(summarize), resampling])

    @run_eagerly
    @ignore_fp_errors
    def _resample_block(self, has_products: bool, block: Block) -> _Replicates:
        block, count = move_to_host(block), block.columns.n_columns
        moments = Moments.from_finite_block(block, allow_nan=not has_products)
        shift, has_missing = np.nan_to_num(moments.mean), bool(moments.missing_weight.any())
        # The columns of a chunk are the ones, the centered columns, and then any masks.
        if has_products:
            pairs = np.transpose(np.triu_indices(count + 1))
        else:
            pairs = np.arange(1 + count * (1 + has_missing))[:, None].repeat(2, axis=1)
            pairs[:, 0] = 0
        step = max(_CHUNK_ELEMENTS // count, 1024)

        def resample_chunk(start: int) -> np.ndarray:
            assert block.row_offset is not None
            chunk, first_row = (
                take_rows(block, slice(start, start + step)),
                block.row_offset.start + start,
            )
            values, means = _build_design(chunk, shift, has_missing), chunk.weights
            if self.has_precision_weights and means is not None:
                values, means = values * np.sqrt(means)[:, None], None
            return sum_weighted_products(
                values, pairs, means, first_row, self.seed, self.replicate_count
            )

        # A table that is too small to divide into blocks is still much work here.
        jobs = (partial(resample_chunk, start) for start in range(0, block.X.n_rows, step))
        results = run_in_order(jobs, get_thread_budget() if block.is_whole_table else 1)
        totals = sum(results, np.zeros((self.replicate_count, len(pairs))))
        weights = totals[:, count + 1 :] if has_missing else totals[:, :1].repeat(count, axis=1)
        products = None
        if has_products:
            products, (i, j) = np.empty((len(totals), count, count)), np.triu_indices(count)
            products[:, i, j] = products[:, j, i] = totals[:, count + 1 :]
        return _Replicates(shift, weights, totals[:, 1 : count + 1], products)


def _build_design(chunk: Block, shift: np.ndarray, has_missing: bool) -> np.ndarray:
    """Return the columns of ones, of `[X, y] − shift`, and with `has_missing` of their masks."""
    dense = replace(chunk, X=chunk.columns.to_dense(), y=None)
    centered = Affine(shift, np.ones(len(shift)), 0 * shift).evaluate(dense)
    is_present = ~np.isnan(centered)  # A row of weight 0 may have missing values in any case.
    columns = [np.ones(len(centered)), np.where(is_present, centered, 0)]
    return np.column_stack([*columns, is_present] if has_missing else columns)


@ignore_fp_errors
def solve_replicates(
    replicates: _Replicates, bread: Covariance, coef: np.ndarray, has_intercept: bool
) -> np.ndarray:
    """Return each replicate's terms minus those of the fit, or NaN for those it cannot identify.

    `bread` whitens the design, so that each system is near the identity. `coef` is the fit's.
    """
    count, size = replicates.sums.shape
    # The Gram matrices of `[1, X − mean, y − mean]`.
    grams = np.empty((count, size + 1, size + 1))
    grams[:, 0, 0], grams[:, 1:, 1:] = replicates.weights[:, 0], replicates.products
    grams[:, 0, 1:] = grams[:, 1:, 0] = replicates.sums
    # The whitened design and the residuals, as combinations of those columns.
    combinations = np.zeros((size + 1, bread.rank + 1))
    combinations[:-1, :-1], combinations[1:, -1] = bread.root, np.append(-coef, 1)
    if not has_intercept:
        combinations[0] += replicates.shift @ combinations[1:]
    systems = combinations.T @ grams @ combinations
    values, vectors = np.linalg.eigh(systems[:, :-1, :-1])
    is_null = values < _MIN_EIGENVALUE
    coordinates = np.where(is_null, 0, np.vecmat(systems[:, :-1, -1], vectors) / values)
    terms = bread.to_terms(has_intercept)
    loadings = terms.root @ vectors
    null_fractions = np.matvec(loadings**2, 1.0 * is_null) / (terms.root**2).sum(axis=1)
    is_unidentified = (null_fractions > _MIN_EIGENVALUE) | terms.find_unidentified()
    return np.where(is_unidentified, np.nan, np.matvec(loadings, coordinates))
