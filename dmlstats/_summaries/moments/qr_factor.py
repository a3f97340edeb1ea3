"""The R factor of the centered data, which retains the digits that a Gram matrix loses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import lapack

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.gram import Comoments
from dmlstats._summaries.moments.mean_variance import Moments, ignore_fp_errors
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread
from dmlstats.devices.deferred import run_eagerly

# With fewer columns, a QR of the densified sparse block is faster.
_MIN_SPARSE_COLUMNS = 32
# On fewer rows, cuSOLVER's QR takes less time than the extra launches.
_MIN_GPU_ROWS = 2**14
_MIN_ROWS_PER_COLUMN = 8
# Along an eigenvector with this fraction of the largest eigenvalue, float64 retains ten digits.
_SMALL_EIGENVALUE_RATIO = 1e-4
_PROJECTION_CHUNK_ELEMENTS = 2**21
_SAMPLED_ROWS = 31
# Beyond this ratio of a column's spread to its typical value, a QR keeps under four digits.
MAX_RESOLVED_RATIO = 1e11
# A column whose root mean square exceeds its typical value this many times has extreme rows.
MAX_SIZE_RATIO = 1e4


@dataclass(frozen=True)
class QRFactor(NonAdditiveSummary):
    """R of the QR factorization of the centered features and then the targets.

    `r_factor.T @ r_factor` is the centered Gram matrix. It has fewer rows than columns if the data
    has. `n_rows` counts the rows with positive weight, and `float32_counts` each column's float32
    values. `typical_sizes` is the median magnitude of a sample of each column's nonzero values, or
    NaN.
    """

    n_rows: int
    moments: Moments
    r_factor: np.ndarray
    float32_counts: np.ndarray
    typical_sizes: np.ndarray

    _stored_fields: ClassVar = {
        "row_count": "n_rows",
        "moments": ("moments", Moments),
        "r_factor": "r_factor",
        "float32_counts": "float32_counts",
        "typical_magnitudes": "typical_sizes",
    }

    @classmethod
    @run_eagerly
    def from_block(cls, block: Block) -> Self:
        row_count, column_count = block.X.n_rows, block.columns.n_columns
        typical_sizes = estimate_typical_sizes(block)
        is_large_sparse = block.X.is_sparse and column_count >= _MIN_SPARSE_COLUMNS
        is_large_on_gpu = block.device.type != "cpu" and row_count >= _MIN_GPU_ROWS
        if (
            is_large_sparse or is_large_on_gpu
        ) and column_count <= row_count / _MIN_ROWS_PER_COLUMN:
            with limit_blas_to_one_thread():
                return replace(cls._from_products(block), typical_sizes=typical_sizes)
        moments = Moments.from_finite_block(block)
        shift = block.columns.round_shift(moments.origin + moments.offset)
        r_factor = block.device.compute_shifted_qr(block.columns, shift, block.weights)[1:, 1:]
        r_factor = r_factor * (moments.sum_of_squares > 0)
        return cls(block.count_rows(), moments, r_factor, block.count_float32(), typical_sizes)

    @classmethod
    def _from_products(cls, block: Block) -> Self:
        """Factor from Gram matrices, since a QR would densify sparse rows and is slow on a GPU.

        A Gram matrix loses digits only along the few eigenvectors with small eigenvalues, such as
        the sum of a set of one-hot columns. The rows' coordinates on those are computed and
        multiplied as additional columns, so that their errors are relative to their own magnitude.
        """
        comoments = Comoments.from_finite_block(block, precise=True)
        norms = np.sqrt(comoments.moments.sum_of_squares)
        varying = np.flatnonzero(norms)
        varying_norms = norms[varying]
        eigenvalues, eigenvectors = np.linalg.eigh(
            comoments.products[np.ix_(varying, varying)] / varying_norms / varying_norms[:, None]
        )
        small_count = int(
            (eigenvalues < _SMALL_EIGENVALUE_RATIO * eigenvalues.max(initial=0)).sum()
        )
        if small_count == 0:
            return cls.from_comoments(comoments)
        directions = np.zeros((len(norms), len(varying)))
        directions[varying] = eigenvectors / varying_norms[:, None]
        chunks = split_into_cache_sized_chunks(block, small_count, _PROJECTION_CHUNK_ELEMENTS)
        center, small_directions = comoments.moments.mean, directions[:, :small_count]
        augmented = reduce(
            Comoments.merge_pair,
            (_summarize_with_coordinates(chunk, center, small_directions) for chunk in chunks),
        )
        # The Gram matrix of the coordinates on all eigenvectors, in ascending eigenvalue order.
        products, measured = np.diag(eigenvalues), augmented.products[len(norms) :]
        products[:small_count] = measured[:, : len(norms)] @ directions
        products[:, :small_count] = products[:small_count].T.copy()
        products[:small_count, :small_count] = measured[:, len(norms) :]
        root = _factor_cholesky(products, augmented.error)
        rows = np.zeros((len(norms), len(norms)))
        rows[: len(root), varying] = root @ eigenvectors.T * varying_norms
        return cls._from_r_factor(comoments, compute_r_factor(rows))

    @classmethod
    def from_comoments(cls, comoments: Comoments) -> Self:
        """Factor by Cholesky. The result is only as accurate as the products were."""
        return cls._from_r_factor(comoments, _factor_cholesky(comoments.products, comoments.error))

    @classmethod
    def _from_r_factor(cls, comoments: Comoments, r_factor: np.ndarray) -> Self:
        unknown_sizes = np.full(r_factor.shape[1], np.nan)
        return cls(
            comoments.n_rows, comoments.moments, r_factor, comoments.float32_counts, unknown_sizes
        )

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if len(summaries) == 1:
            return summaries[0]
        moments = Moments.merge([summary.moments for summary in summaries])
        corrections = [summary.moments.compute_gram_correction(moments) for summary in summaries]
        r_factor = compute_r_factor(*(summary.r_factor for summary in summaries), *corrections)
        row_count = sum(summary.n_rows for summary in summaries)
        float32_counts = np.sum([summary.float32_counts for summary in summaries], axis=0)
        return cls(
            row_count,
            moments,
            r_factor * (moments.sum_of_squares > 0),
            float32_counts,
            _merge_sizes(summaries),
        )

    def check_extreme_rows(self, feature_count: int, indices: np.ndarray | None = None) -> None:
        """Raise if extreme rows make features dependent in float64 that other rows separate.

        `indices` are those of the features in the caller's table, if it has others.
        """
        norms = np.sqrt(self.moments.sum_of_squares[:feature_count])
        limits = MAX_RESOLVED_RATIO * self.typical_sizes[:feature_count] * np.sqrt(self.weight)
        if len(columns := np.flatnonzero(norms > limits)) < 2:
            return
        singular_values = np.linalg.svd(
            self.r_factor[:, columns] / norms[columns], compute_uv=False
        )
        if singular_values.min() < 1 / MAX_RESOLVED_RATIO:
            columns = columns if indices is None else indices[columns]
            raise ValueError(
                f"The features at indices {columns.tolist()} share rows whose values exceed the "
                f"others by over {MAX_RESOLVED_RATIO:.0e} times, so float64 cannot separate these "
                "features. Replace or drop those values, which may be codes for missing data."
            )

    @property
    def weight(self) -> float:
        return float(self.moments.weight_sum[0])

    @property
    def products(self) -> np.ndarray:
        return self.r_factor.T @ self.r_factor

    def get_r_factor(self, centered: bool) -> np.ndarray:
        """Return R of the centered data, or else compute that of the uncentered data."""
        if centered:
            return self.r_factor
        mean_row = np.sqrt(self.weight) * self.moments.mean
        if len(self.r_factor) < len(mean_row):
            return compute_r_factor(mean_row, self.r_factor)
        # An update takes quadratic time, where a new factorization would take cubic time.
        return lapack.dtpqrt(0, 1, self.r_factor, mean_row[None])[0]


def estimate_typical_sizes(block: Block) -> np.ndarray:
    sizes = abs(block.device.sample_rows(block.columns, _SAMPLED_ROWS))
    # NaN sorts last, and also represents a column without any nonzero value.
    sizes = np.sort(
        np.pad(np.where(sizes > 0, sizes, np.nan), [(0, 0), (0, 1)], constant_values=np.nan)
    )
    counts = (sizes > 0).sum(axis=1)
    return sizes[np.arange(len(sizes)), np.maximum(counts - 1, 0) // 2]


@ignore_fp_errors
def _merge_sizes(summaries: Sequence[QRFactor]) -> np.ndarray:
    """Return the geometric mean of the summaries' known typical sizes, weighted by their rows."""
    logs = np.log([summary.typical_sizes for summary in summaries])
    row_counts = np.array([[summary.n_rows] for summary in summaries]) * np.isfinite(logs)
    return np.exp(np.nansum(row_counts * logs, axis=0) / row_counts.sum(axis=0))


def _factor_cholesky(products: np.ndarray, error: float) -> np.ndarray:
    norms = np.sqrt(products.diagonal())
    inverse = 1 / np.where(norms > 0, norms, 1)
    correlation = products * inverse * inverse[:, None]
    np.fill_diagonal(correlation, 1)
    root, info = lapack.dpotrf(correlation)
    if info or root.diagonal().min() ** 2 < error:
        # Within the rounding error of `products`, some column is a combination of others.
        pivoted, order, rank, _ = lapack.dpstrf(correlation, tol=error)
        root = compute_r_factor(np.triu(pivoted)[:rank, np.argsort(order)])
    return root * norms


def _summarize_with_coordinates(
    block: Block, center: np.ndarray, directions: np.ndarray
) -> Comoments:
    """Return the comoments of the block's columns, and then of their coordinates."""
    columns, bias = block.columns, np.zeros(directions.shape[1])
    coordinates = block.device.allocate((columns.n_rows, len(bias)), np.float64, "F")
    block.device.apply_affine(columns, columns.round_shift(center), directions, bias, coordinates)
    return Comoments.from_block(replace(block, X=columns, y=Columns((coordinates,))), precise=True)


def compute_r_factor(*rows: np.ndarray) -> np.ndarray:
    """Return R of the QR factorization of the stacked rows."""
    return np.asarray(np.linalg.qr(np.vstack(rows), mode="r"))
