"""The E step and the sums of the M step, in one read of the rows."""

from contextlib import nullcontext

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import VECTOR_BYTES, kernel, lazy_subroutine, subroutine
from dmlstats.devices.cpu.codegen.simd import REGISTER_BLOCK, add_dot_products, get_row_pointer
from dmlstats.devices.cpu.codegen.vector_math import exponentiate, take_logarithms
from dmlstats.devices.cpu.denormals import flush_denormals
from dmlstats.devices.cpu.loaders.tiles import build_vector_layout, get_tile_capacity
from dmlstats.devices.cpu.mixture.scores import (
    PackedComponents,
    Tiles,
    allocate_tiles,
    pack_components,
    score_tile,
    write_scores,
)
from dmlstats.devices.kernel_api.mixture import (
    Components,
    MixtureKernels,
    ResponsibilitySums,
    ScatterType,
)

_DIAGONALS, _GRAMS, _POOLED_GRAM = range(3)
_LANE_COUNT = VECTOR_BYTES // 8
# Multiplied by this, any gap between two scores underflows the lower one's responsibility.
_HARD_SHARPNESS = 1e300
# Beside weights and standard deviations above this, a term below 2.2e-308 is far below rounding.
_MIN_FLUSHED_SCALE = 1e-75


class CpuMixtureKernels(MixtureKernels):
    def compute_component_scores(self, columns: Columns, components: Components) -> np.ndarray:
        packed = pack_components(components)
        out = np.empty((len(packed.means), columns.n_rows))
        tiles = allocate_tiles(columns, packed, len(packed.whitening))
        write_scores(columns.build_layout(), build_vector_layout(None), packed, tiles, out)
        return out

    def sum_components(
        self,
        columns: Columns,
        components: Components,
        weights: np.ndarray | None,
        origins: np.ndarray,
        scatter_type: ScatterType,
    ) -> tuple[float, ResponsibilitySums]:
        (k, p), packed = origins.shape, pack_components(components)
        if scatter_type == "diag":
            mode, size, shape = _DIAGONALS, p, (k, 3, p)
        else:
            is_pooled = scatter_type == "tied" and (p + k) ** 2 < k * p**2
            mode, size = (_POOLED_GRAM, p + k) if is_pooled else (_GRAMS, p + 1)
            padded_size = size + -size % REGISTER_BLOCK
            shape = 1 if is_pooled else k, padded_size, padded_size
        out, tiles = np.zeros(shape), allocate_tiles(columns, packed, shape[2])
        with flush_denormals() if _can_flush(components, weights) else nullcontext():
            log_likelihood = _add_component_sums(
                columns.build_layout(), build_vector_layout(weights), columns.n_rows, packed, tiles,
                _HARD_SHARPNESS if components.is_hard else 1.0,
                np.array(origins, np.float64, order="C"), mode, out,
            )  # fmt: skip
        if mode == _DIAGONALS:
            return log_likelihood, ResponsibilitySums(out[:, 0, 0], out[:, 1], out[:, 2])
        grams = np.where(np.tri(size, dtype=bool), out[:, :size, :size], out.mT[:, :size, :size])
        if mode == _GRAMS:
            return log_likelihood, ResponsibilitySums.from_grams(grams, scatter_type)
        return log_likelihood, _expand_pooled_gram(grams[0], origins)


def _can_flush(components: Components, weights: np.ndarray | None) -> bool:
    """Return whether denormal terms are too small to change any parameter."""
    if components.is_hard or np.abs(components.factors).max() * _MIN_FLUSHED_SCALE > 1:
        return False
    return weights is None or bool(weights.max() >= _MIN_FLUSHED_SCALE)


def _expand_pooled_gram(gram: np.ndarray, origins: np.ndarray) -> ResponsibilitySums:
    """Return the tied sums from the Gram matrix of `[e, r]`, where e = Σₖ rₖ dₖ.

    With δₖₗ = originₗ − originₖ, a row has dₖ = e + Σₗ rₗ δₖₗ, and
    Σₖ rₖ dₖ dₖ′ = e e′ + Σₖ Σₗ rₖ rₗ δₖₗ δₖₗ′ / 2. No term of the latter cancels another.
    """
    p = origins.shape[1]
    scatter, residual, overlaps = gram[:p, :p], gram[p:, :p], gram[p:, p:]
    for k, origin in enumerate(origins):
        differences = origins - origin
        weighted = overlaps[k, :, None] * differences
        residual[k] += weighted.sum(axis=0)
        scatter += np.einsum("li,lj->ij", weighted[:k], differences[:k])  # BLAS would use threads.
    return ResponsibilitySums(overlaps.sum(axis=1), residual, scatter[None])


@kernel
def _add_component_sums(
    layout: np.ndarray,
    weights_layout: np.ndarray,
    total_rows: int,
    packed: PackedComponents,
    tiles: Tiles,
    sharpness: float,
    origins: np.ndarray,
    mode: int,
    out: np.ndarray,
) -> float:
    """Add each tile's sums to `out`, and return the log-likelihood. Grams get a lower triangle."""
    rows, scores, design, _ = tiles
    capacity, log_likelihood = get_tile_capacity(rows), 0.0
    row_terms, indices = np.empty((3, capacity)), np.empty(capacity, np.uint64)
    for start in range(0, total_rows, capacity):
        row_count = min(capacity, total_rows - start)
        score_tile(layout, weights_layout, start, row_count, packed, tiles)
        log_likelihood += _convert_scores(rows, row_count, sharpness, row_terms, scores)
        for k in range(len(out)):
            if mode == _DIAGONALS:
                _add_diagonal_sums(rows, scores, row_count, origins, k, out)
                continue
            if mode == _GRAMS:
                length = _fill_design(rows, scores, row_count, origins, k, indices, design)
            else:
                length = _fill_pooled_design(rows, scores, row_count, origins, row_terms, design)
            _add_gram(design, length, out[k])
    return log_likelihood


@subroutine
def _convert_scores(
    rows: np.ndarray, row_count: int, sharpness: float, row_terms: np.ndarray, scores: np.ndarray
) -> float:
    """Replace each score by √(weight × responsibility), and return the log-likelihood."""
    maxima, totals, logarithms = row_terms[0], row_terms[1], row_terms[2]
    weights, log_likelihood = get_row_pointer(rows, len(rows) - 1), 0.0
    for r in range(row_count):
        maxima[r], totals[r] = -np.inf, 0.0
    for k in range(len(scores)):
        for r in range(row_count):
            maxima[r] = scores[k, r] if scores[k, r] > maxima[r] else maxima[r]
    for k in range(len(scores)):
        # The fourth power of this exponential reaches zero, although its argument is clipped.
        for r in range(row_count):
            scores[k, r] = (scores[k, r] - maxima[r]) * (sharpness / 4)
        exponentiate(scores[k, :row_count])
        for r in range(row_count):
            scores[k, r] *= scores[k, r]
            totals[r] += scores[k, r] * scores[k, r]
    for r in range(row_count):
        logarithms[r] = totals[r]
    take_logarithms(logarithms[:row_count])
    for r in range(row_count):
        log_likelihood += weights[r] * (maxima[r] + logarithms[r])
        totals[r] = np.sqrt(weights[r] / totals[r])
    for k in range(len(scores)):
        for r in range(row_count):
            root = scores[k, r]
            scores[k, r] = 0.0 if root * root == 0 else root * totals[r]
    return log_likelihood


@lazy_subroutine
def _add_diagonal_sums(
    rows: np.ndarray,
    roots: np.ndarray,
    row_count: int,
    origins: np.ndarray,
    k: int,
    out: np.ndarray,
) -> None:
    weight = 0.0
    for r in range(row_count):
        roots[k, r] *= roots[k, r]
        weight += roots[k, r]
    out[k, 0, 0] += weight
    for j in range(origins.shape[1]):
        origin, total, squares = origins[k, j], 0.0, 0.0
        for r in range(row_count):
            difference = rows[j, r] - origin
            term = roots[k, r] * difference
            total += term
            squares += term * difference
        out[k, 1, j] += total
        out[k, 2, j] += squares


@lazy_subroutine
def _fill_design(
    rows: np.ndarray,
    roots: np.ndarray,
    row_count: int,
    origins: np.ndarray,
    k: int,
    indices: np.ndarray,
    design: np.ndarray,
) -> int:
    """Write `root * [row − origin, 1]`, and return the row count. Sparse roots are compacted."""
    column_count, length = origins.shape[1], 0
    root, last_column = get_row_pointer(roots, k), get_row_pointer(design, column_count)
    for r in range(row_count):
        length += root[r] != 0
    if 2 * length > row_count:
        for j in range(column_count):
            origin = origins[k, j]
            for r in range(row_count):
                design[j, r] = (rows[j, r] - origin) * root[r]
        for r in range(row_count):
            last_column[r] = root[r]
        return row_count
    length = 0
    for r in range(row_count):
        indices[np.uint64(length)], last_column[length] = r, root[r]
        length += root[r] != 0
    for j in range(column_count):
        origin = origins[k, j]
        for r in range(length):
            design[j, r] = (rows[j, indices[r]] - origin) * last_column[r]
    return length


@lazy_subroutine
def _fill_pooled_design(
    rows: np.ndarray,
    roots: np.ndarray,
    row_count: int,
    origins: np.ndarray,
    row_terms: np.ndarray,
    design: np.ndarray,
) -> int:
    """Write `√weight * [e, r]` for `_expand_pooled_gram`, and return the row count."""
    column_count, scales = origins.shape[1], get_row_pointer(row_terms, 0)
    for r in range(row_count):
        weight = rows[column_count, r]
        scales[r] = 1 / np.sqrt(weight) if weight > 0 else 0.0
    for k in range(len(origins)):
        for r in range(row_count):
            design[column_count + k, r] = roots[k, r] * roots[k, r] * scales[r]
    for j in range(column_count):
        total = get_row_pointer(design, j)
        for r in range(row_count):
            total[r] = 0
        for k in range(len(origins)):
            origin, factors = origins[k, j], get_row_pointer(design, column_count + k)
            for r in range(row_count):
                total[r] += (rows[j, r] - origin) * factors[r]
    return row_count


@lazy_subroutine
def _add_gram(design: np.ndarray, row_count: int, out: np.ndarray) -> None:
    length = row_count + -row_count % _LANE_COUNT
    for j in range(len(design)):
        for r in range(row_count, length):
            design[j, r] = 0
    for i in range(0, len(design) if length else 0, REGISTER_BLOCK):
        for j in range(0, i + 1, REGISTER_BLOCK):
            add_dot_products(design, i, j, length, 1.0, out, design.ctypes.data, REGISTER_BLOCK)
