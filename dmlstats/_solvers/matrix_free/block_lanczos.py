"""The leading eigenpairs of a Gram matrix, by block Lanczos with thick restarts."""

from dataclasses import dataclass, replace

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._solvers.matrix_free.design_operator import DesignOperator

MAX_PASSES = 1000
# Bounds the sine of each eigenvector's error, which is its residual norm over its spectral gap.
_MAX_ANGLE_ERROR = 5e-5
# Eigenvalues with a smaller relative gap count as equal: any basis of their eigenspace is accepted.
_MIN_RELATIVE_GAP = 1e-3
# In memory, more passes with a small block take less arithmetic than few with a large one.
_MAX_IN_MEMORY_BLOCK_SIZE = 16
_STREAMED_OVERSAMPLING = 22
# Eigenvalues below these fractions of the typical trace, or of the largest, are rounding error.
_MIN_TRACE_FRACTION, _MIN_EIGENVALUE_RATIO = 1e-22, 1e-30


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenvalues in descending order, and their eigenvectors as rows.

    The first `resolved_count` are well above the rounding error of the Gram products.
    """

    values: np.ndarray
    vectors: np.ndarray
    converged: bool
    resolved_count: int


def compute_leading_eigenpairs(
    design: DesignOperator, pair_count: int, seed: int
) -> Algorithm[Eigenpairs]:
    """`pair_count` must be well below the number of features."""
    rows, rng, p = design.rows, np.random.default_rng(seed), design.rows.n_features
    diagonal = design.gram_diagonal[:p]
    if not diagonal.any():
        return Eigenpairs(np.zeros(pair_count), np.eye(pair_count, p), True, pair_count)
    full_block_size = -(-(pair_count + 2) // 4) * 4
    block_size = (
        min(full_block_size, _MAX_IN_MEMORY_BLOCK_SIZE)
        if rows.is_in_memory
        else pair_count + _STREAMED_OVERSAMPLING
    )
    # A sparse product is no faster per vector in a large block.
    if rows.sparse and rows.is_in_memory:
        block_size = min(block_size, 2 if pair_count < 8 else 4 * (1 + pair_count // 16))
    dtype = np.dtype(np.float64) if rows.sparse else rows.dtype
    locked = Eigenpairs(np.empty(0), np.empty((0, p)), True, 0)

    # Leading eigenvectors tend to lie in the largest columns. Half of a start vector's variance
    # goes to those, which saves passes. The other half is uniform, so that none is hard to find.
    relative_sizes = (diagonal / diagonal.max()) ** 2
    start_scale = np.sqrt(relative_sizes + relative_sizes.mean())

    def draw_start(vector_count: int) -> np.ndarray:
        return np.asarray((rng.random((vector_count, p)) - 0.5) * start_scale)

    pairs = yield from _run_lanczos(design, pair_count, rng, locked, draw_start(block_size), dtype)
    # A block finds at most `block_size` copies of a repeated eigenvalue.
    leading_values = pairs.values[: max(pair_count - block_size, 0)]
    if (pairs.values[block_size - 1 : -1] > (1 - 2 * _MAX_ANGLE_ERROR) * leading_values).any():
        pairs = yield from _run_lanczos(
            design, pair_count, rng, locked, draw_start(full_block_size), dtype
        )
    while pairs.resolved_count < pair_count and (
        dtype == np.float32 or pairs.resolved_count > locked.resolved_count
    ):
        # Deflating the resolved pairs keeps their rounding error out of the smaller ones.
        locked, dtype = locked if dtype == np.float32 else pairs, np.dtype(np.float64)
        padding = draw_start(full_block_size - pair_count)
        start = np.vstack([pairs.vectors[locked.resolved_count :], padding])
        fully_shifted = replace(design, shift_threshold=0)
        pairs = yield from _run_lanczos(fully_shifted, pair_count, rng, locked, start, dtype)
    return replace(pairs, converged=pairs.converged and pairs.resolved_count == pair_count)


def _run_lanczos(
    design: DesignOperator,
    pair_count: int,
    rng: np.random.Generator,
    locked: Eigenpairs,
    start: np.ndarray,
    dtype: np.dtype,
) -> Algorithm[Eigenpairs]:
    """Return the resolved pairs of `locked`, and new ones up to a total of `pair_count`."""
    (block_size, p), locked_count = start.shape, locked.resolved_count
    locked_values, locked_vectors = locked.values[:locked_count], locked.vectors[:locked_count]
    k = pair_count - locked_count
    restart_size = k + max(block_size, k // 2)
    capacity = min(restart_size + max(8 * block_size, k, 64), p - block_size - locked_count)
    subspace, projection = np.empty((locked_count + capacity, p)), np.zeros((capacity, capacity))
    subspace[:locked_count], basis = locked_vectors, subspace[locked_count:]
    # The rounding error of each basis vector's product is proportional to that product's norm.
    product_norms = np.zeros(capacity)
    # The matrix is multiplied by scale², so that no power of an eigenvalue overflows or underflows.
    scale = np.exp2(-np.round(np.log2(design.gram_diagonal[:p].max()) / 2))
    diagonal = design.moments.sum_of_squares[:p] * scale**2
    min_value = max(
        _MIN_TRACE_FRACTION * p * (np.median(diagonal[diagonal > 0]) if diagonal.any() else 0),
        _MIN_EIGENVALUE_RATIO * (locked_values * scale**2).max(initial=0),
    )
    block, size = _orthonormalize(start, locked_vectors, rng), 0
    for pass_count in range(1, MAX_PASSES + 1):
        new_rows = slice(size, size := size + block_size)
        basis[new_rows], span = block, subspace[: locked_count + size]
        scaled_block = np.multiply(block.T, scale).astype(dtype, copy=False)
        products = np.multiply((yield from design.multiply_gram(scaled_block)).T, scale, order="C")
        coordinates = products @ span.T
        residuals, coordinates = products - coordinates @ span, coordinates[:, locked_count:]
        projection[new_rows, :size], residual_gram = coordinates, residuals @ residuals.T
        values, ritz = (array[..., ::-1] for array in np.linalg.eigh(projection[:size, :size]))
        if not design.centered:  # The mean's term is computed in float64, not by the kernels.
            mean = basis[:size] @ design.mean[:p] * scale
            coordinates = coordinates - design.weight * np.outer(mean[new_rows], mean)
        product_norms[new_rows] = np.sqrt((coordinates**2).sum(axis=1) + residual_gram.diagonal())
        if size > k:
            last_rows = ritz[new_rows, :k]
            errors = np.sqrt(np.abs(np.einsum("ak,ak->k", last_rows, residual_gram @ last_rows)))
            gaps = np.maximum(values[:k] - values[k], _MIN_RELATIVE_GAP * values[:k])
            tolerances = np.maximum(_MAX_ANGLE_ERROR * gaps, min_value)
            noise = np.finfo(dtype).eps * np.sqrt(product_norms[:size] ** 2 @ ritz[:, :k] ** 2)
            noise += 16 * np.finfo(np.float64).eps * values[0]
            # A pair that may be deflated must converge fully, or its error would hide small ones.
            is_dominant = values[:k] > 1e9 * values[k - 1]
            converged = bool((errors <= np.maximum(tolerances * ~is_dominant, noise)).all())
            if converged or pass_count == MAX_PASSES:
                break
        block = _orthonormalize(residuals, span, rng)
        if size + block_size > capacity:
            retained = ritz[:, :restart_size].T.copy()
            basis[:restart_size] = retained @ basis[:size]
            product_norms[:restart_size] = np.sqrt(retained**2 @ product_norms[:size] ** 2)
            size = restart_size
            projection[:size, :size] = np.diag(values[:size])
    return Eigenpairs(
        np.append(locked_values, np.where(values[:k] > min_value, values[:k] / scale**2, 0)),
        np.vstack([locked_vectors, ritz[:, :k].T.copy() @ basis[:size]]),
        converged and locked.converged,
        locked_count + int(np.append(noise > tolerances, True).argmax()),
    )


def _orthonormalize(vectors: np.ndarray, basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return orthonormal rows that span `vectors`, which are nearly orthogonal to `basis`."""
    values, rotation = np.linalg.eigh(vectors @ vectors.T)
    if values[0] > 1e-10 * values[-1]:
        vectors = np.ascontiguousarray((rotation / np.sqrt(values)).T[::-1]) @ vectors
    else:  # The block is rank deficient, so random vectors complete it.
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        noise = 1e-14 / np.sqrt(vectors.shape[1]) * rng.standard_normal(vectors.shape)
        vectors = vectors / np.where(norms > 0, norms, 1) + noise
        vectors = np.linalg.qr((vectors - vectors @ basis.T @ basis).T)[0].T
    # Reorthogonalize, since normalizing small residuals has amplified their rounding error.
    vectors -= vectors @ basis.T @ basis
    return np.asarray(np.linalg.inv(np.linalg.cholesky(vectors @ vectors.T)) @ vectors)
