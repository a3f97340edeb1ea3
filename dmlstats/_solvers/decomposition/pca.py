"""Principal axes from the Gram matrix, an R factor or block Lanczos, and their Gaussian density."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.decomposition.rank_selection import select_rank_by_evidence
from dmlstats._solvers.direct.affine import Affine, project_rows
from dmlstats._solvers.direct.integer_origin import subtract_origin
from dmlstats._solvers.direct.solver_selection import (
    check_matrix_fits,
    compute_float64_gram,
    get_direct_tolerance,
    has_few_rows,
    is_wide,
    solve_accurately,
)
from dmlstats._solvers.direct.svd import (
    compute_svd,
    find_resolved_values,
    get_error_scale,
    is_graded,
)
from dmlstats._solvers.matrix_free.block_lanczos import compute_leading_eigenpairs
from dmlstats._solvers.matrix_free.design_operator import DesignOperator
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.gram import DISCRETE_MARGIN, Comoments
from dmlstats._summaries.moments.mean_variance import Moments, get_degrees_of_freedom
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Array, Columns

_EPS, _TINY = np.finfo(np.float64).eps, np.finfo(np.float64).tiny
# An error within this factor of that of an SVD of X does not justify a second pass.
_SVD_ERROR_FACTOR = 100
# A product of uncorrelated columns has small partial sums, and this fraction of the error variance.
_UNCORRELATED_ERROR_VARIANCE = 1 / 32
# For a larger n_components / n_features, a Krylov basis is about as large as the R factor.
_MAX_LANCZOS_FRACTION = 1 / 8
# A projection on a larger fraction of the axes costs about as much as the whole Gram matrix.
_MAX_REFINED_FRACTION = 1 / 4
# Beyond this ratio of column norms, the largest one's rounding error hides the others' axes.
_MAX_NORM_RATIO = 1e11
# The distance from the axes' span is a difference, which loses as many digits as this ratio has.
MAX_VARIANCE_RATIO = 1e5


@dataclass(frozen=True)
class PcaFit:
    """The leading `axes` as rows, and their Gram `eigenvalues` in descending order.

    `centered_squares` are the scores' sums of squares about their means. `noise_eigenvalue` is the
    mean of the other eigenvalues, up to min(n_samples, n_features). Only the direct solver gives a
    `factor`.
    """

    axes: np.ndarray
    eigenvalues: np.ndarray
    centered_squares: np.ndarray
    noise_eigenvalue: float
    moments: Moments
    factor: QRFactor | None = None
    converged: bool = True


@dataclass(frozen=True)
class PcaProblem:
    """Find `n_components` axes: a count, a fraction of the variance to exceed, "mle" or None (all).

    Unless `centered`, the axes are the right singular vectors of X itself.
    """

    n_components: int | float | str | None = None
    centered: bool = True

    def fit(self, seed: int, rows: LazyRows) -> Algorithm[PcaFit]:
        """Use block Lanczos, seeded by `seed`, for a few axes of wide data, else `fit_direct`."""
        k, p = self.n_components, rows.n_features
        is_direct_cheaper = not is_wide(rows) or has_few_rows(rows)
        if not isinstance(k, int) or k > _MAX_LANCZOS_FRACTION * p or is_direct_cheaper:
            return (yield from self.fit_direct(rows))
        check_matrix_fits(k, p, f"{k:,} components", "Reduce n_components.")
        design = yield from DesignOperator.from_rows(rows.cache(), self.centered)
        # The axes of sparse rows are dense, so this many take about as much memory as the factor.
        if has_few_rows(design.rows) or 2 * k > (design.rows.n_rows or 0):
            return (yield from self.fit_direct(design.rows))
        sample_count = self._count_samples(design.n_rows, design.weight)
        _check_column_scales(design.gram_diagonal[:p], k)
        pairs = yield from compute_leading_eigenpairs(design, k, seed)
        axes, squares = normalize_signs(pairs.vectors), pairs.values
        if not self.centered:
            squares = squares - design.weight * (axes @ design.mean[:p]) ** 2
            if (squares < 1e-8 * pairs.values).any():  # The difference has cancelled.
                products = yield from replace(design, centered=True).multiply_gram(axes.T)
                squares = np.maximum(np.einsum("kj,jk->k", axes, products), 0)
        remainder = max(design.gram_diagonal[:p].sum() - pairs.values.sum(), 0)
        noise = remainder / (min(sample_count, p) - k) if sample_count > k else 0.0
        return PcaFit(axes, pairs.values, squares, noise, design.moments, None, pairs.converged)

    def fit_direct(self, rows: LazyRows) -> Algorithm[PcaFit]:
        self._check_n_components(rows.n_features, "n_features")
        return solve_accurately(rows, self, self._refine_gram)

    def solve(self, rows: LazyRows, factor: QRFactor) -> PcaFit:
        factor.check_extreme_rows(factor.r_factor.shape[1])
        _, values, axes = compute_svd(factor.get_r_factor(self.centered))
        return self._select_axes(factor, values**2, axes)

    def try_gram(self, rows: LazyRows, comoments: Comoments) -> tuple[Callable[[], PcaFit], float]:
        gram, rtol = comoments.products, get_direct_tolerance(rows.dtype)
        if not self.centered:
            gram = gram + comoments.weight * np.outer(*[comoments.moments.mean] * 2)
        norms = np.sqrt(gram.diagonal())
        if is_graded(norms):  # An eigensolver would lose the small eigenvalues.
            r_factor = QRFactor.from_comoments(comoments).get_r_factor(self.centered)
            _, values, axes = compute_svd(
                np.pad(r_factor, [(0, len(gram) - len(r_factor)), (0, 0)])
            )
            eigenvalues = values**2
        else:
            eigenvalues, axes = compute_eigenpairs(gram)
        sensitivities, tolerances = self._analyze_errors(comoments, eigenvalues, axes, rtol, norms)

        def get_solution() -> PcaFit:
            factor = QRFactor.from_comoments(comoments)
            # The eigensolver's error is relative to the largest eigenvalue, whatever the scales.
            if (_EPS * eigenvalues[0] > tolerances).any():
                return self.solve(rows, factor)
            return self._select_axes(factor, eigenvalues, axes)

        with np.errstate(over="ignore"):
            return get_solution, rtol * float((sensitivities / tolerances).max(initial=0))

    def _analyze_errors(
        self,
        comoments: Comoments,
        eigenvalues: np.ndarray,
        axes: np.ndarray,
        rtol: float,
        norms: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sensitivity and the tolerance of each requested axis with each axis."""
        k = self._count_components(comoments.n_rows, comoments.weight, eigenvalues)
        sensitivities = _compute_sensitivities(comoments.products, axes, k)
        return sensitivities, _compute_tolerances(eigenvalues, k, rtol, norms)

    def _refine_gram(self, rows: LazyRows, comoments: Comoments) -> Algorithm[Comoments]:
        """Recompute in float64 the products of the axes that rounding errors could rotate.

        Usually those are a few axes with close variances, and the rows are projected on them.
        """
        gram, rtol = comoments.products, get_direct_tolerance(rows.dtype)
        if not self.centered or is_graded(norms := np.sqrt(gram.diagonal())):
            return (yield from compute_float64_gram(rows))
        eigenvalues, axes = compute_eigenpairs(gram)
        sensitivities, tolerances = self._analyze_errors(comoments, eigenvalues, axes, rtol, norms)
        basis = axes[np.union1d(*np.nonzero(comoments.error * sensitivities > tolerances))]
        if not 0 < len(basis) <= _MAX_REFINED_FRACTION * len(gram):
            return (yield from compute_float64_gram(rows))
        exact = yield from compute_float64_gram(project_rows(rows, comoments.moments.mean, basis.T))
        correction = basis.T @ (exact.products - basis @ gram @ basis.T) @ basis
        return replace(comoments, products=gram + (correction + correction.T) / 2)

    def _check_n_components(self, limit: int, name: str) -> None:
        if isinstance(self.n_components, int) and self.n_components > limit:
            raise ValueError(f"n_components={self.n_components} must be at most {name}={limit}.")

    def _count_samples(self, row_count: int, weight: float) -> int:
        """Return the number of samples that the rows represent. Raise if there are too few."""
        if self.centered and np.isnan(get_degrees_of_freedom(weight, 1)):
            raise ValueError(
                f"Variance requires more than 1 sample, got sum(sample_weight)={weight:g}. "
                "sample_weight holds frequency weights; rescale it so that its sum exceeds 1."
            )
        sample_count = max(row_count, round(weight))
        self._check_n_components(sample_count, "n_samples")
        return sample_count

    def _count_components(self, row_count: int, weight: float, eigenvalues: np.ndarray) -> int:
        max_count = min(self._count_samples(row_count, weight), len(eigenvalues))
        if isinstance(self.n_components, str):
            return select_rank_by_evidence(eigenvalues, weight)
        if not isinstance(self.n_components, float):
            return self.n_components or max_count
        threshold = self.n_components * eigenvalues.sum()
        return min(int(np.searchsorted(np.cumsum(eigenvalues), threshold, "right")) + 1, max_count)

    def _select_axes(self, factor: QRFactor, eigenvalues: np.ndarray, axes: np.ndarray) -> PcaFit:
        p, moments = axes.shape[1], factor.moments
        norms = np.sqrt(moments.compute_sum_of_squares(self.centered))
        is_resolved = find_resolved_values(np.sqrt(eigenvalues), axes, norms)
        rank = int(is_resolved.sum())
        eigenvalues = np.pad(eigenvalues[is_resolved], (0, p - rank))
        k = self._count_components(factor.n_rows, factor.weight, eigenvalues)
        axes = normalize_signs(axes[is_resolved][:k])
        if k > rank:
            # Any basis of the null space is valid, but it must not depend on rounding errors.
            random_axes = np.random.default_rng(0).standard_normal((k - rank, p))
            basis = np.linalg.qr(np.vstack([axes, random_axes]).T)[0]
            axes = np.vstack([axes, normalize_signs(basis[:, rank:].T)])
        squares = (
            eigenvalues[:k] if self.centered else ((factor.r_factor @ axes.T) ** 2).sum(axis=0)
        )
        discarded = eigenvalues[k : self._count_samples(factor.n_rows, factor.weight)]
        noise = float(discarded.mean()) if len(discarded) else 0.0
        return PcaFit(axes, eigenvalues[:k], squares, noise, moments, factor)


def compute_eigenpairs(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, descending, and the eigenvectors as rows. Zero columns stay exact."""
    is_nonzero = gram.diagonal() > 0
    size = int(is_nonzero.sum())
    values, vectors = np.linalg.eigh(
        gram if is_nonzero.all() else gram[np.ix_(is_nonzero, is_nonzero)]
    )
    eigenvalues, axes = np.zeros(len(gram)), np.zeros(gram.shape)
    eigenvalues[:size], axes[:size, is_nonzero] = np.maximum(values[::-1], 0), vectors.T[::-1]
    axes[np.arange(size, len(gram)), ~is_nonzero] = 1
    return eigenvalues, axes


def normalize_signs(axes: np.ndarray) -> np.ndarray:
    """Make each row's largest entry positive, or the first of several equal up to rounding."""
    sizes = np.abs(axes)
    largest = (sizes >= sizes.max(axis=1, keepdims=True, initial=0) * (1 - 1e-12)).argmax(axis=1)
    return axes * np.sign(axes[np.arange(len(axes)), largest])[:, None]


def _compute_sensitivities(gram: np.ndarray, axes: np.ndarray, k: int) -> np.ndarray:
    """Return the error of `axes[:k] @ gram @ axes.T` for a relative error of 1 in each product."""
    scale = max(gram.diagonal().max(), _TINY)
    loadings, gram = axes**2, gram / scale
    norms = loadings @ gram.diagonal()
    variance = loadings[:k] @ gram**2 @ loadings.T
    variance += _UNCORRELATED_ERROR_VARIANCE * np.outer(norms[:k], norms)
    variance[np.diag_indices(k)] *= DISCRETE_MARGIN**2
    return scale * np.sqrt(variance)


def _compute_tolerances(
    eigenvalues: np.ndarray, k: int, rtol: float, norms: np.ndarray
) -> np.ndarray:
    """Return the largest acceptable error of each entry of `axes[:k] @ gram @ axes.T`.

    An error on the diagonal changes an eigenvalue. Any other rotates an axis by error / gap.
    """
    tolerances = rtol * np.abs(eigenvalues[:k, None] - eigenvalues)
    tolerances[np.diag_indices(k)] = rtol * eigenvalues[:k]
    values = np.sqrt(eigenvalues)
    error = _EPS * (get_error_scale(norms) if is_graded(norms) else values[0])
    svd_errors = error * (values[:k, None] + values + error)
    return np.maximum(tolerances, np.maximum(_SVD_ERROR_FACTOR * svd_errors, _TINY))


def _check_column_scales(diagonal: np.ndarray, component_count: int) -> None:
    largest = np.sqrt(np.sort(diagonal[diagonal > 0])[::-1][:component_count])
    if len(largest) and largest[0] > _MAX_NORM_RATIO * largest[-1]:
        raise ValueError(
            f"The feature at index {diagonal.argmax()} has {largest[0] / largest[-1]:.0e} times "
            "the scale of the others, so an iterative fit cannot resolve n_components="
            f"{component_count} in float64. Scale the features, for example with StandardScaler."
        )


@dataclass(frozen=True)
class GaussianDensity:
    """The squared Mahalanobis distance is `precision × |x − center|² + project(x)² @ weights`.

    x is the row minus `origin`. The determinant is that of the covariance.
    """

    origin: np.ndarray
    project: Affine
    weights: np.ndarray
    precision: float
    log_determinant: float

    def __call__(self, block: Block, out: Array) -> None:
        device, center, start = block.device, self.project.center, 0
        constant = self.log_determinant + len(center) * np.log(2 * np.pi)
        for chunk in split_into_cache_sized_chunks(
            subtract_origin(self.origin, block), len(self.weights), 2**18
        ):
            terms = self.project.evaluate(chunk)
            terms *= terms
            terms *= device.to_device(self.weights)
            distances = terms.sum(axis=1, keepdims=True)
            if self.precision:
                scales = np.full((1, len(center)), self.precision)
                device.write_scaled_distances(chunk.X, center[None], scales, terms[:, :1])
                distances += terms[:, :1]
            out[start : (start := start + len(terms))] = -0.5 * (distances + constant)

    def compute_mean(self, rows: LazyRows) -> Algorithm[float]:
        return float((yield from rows.reduce(self._summarize)).mean[0])

    def _summarize(self, block: Block) -> Moments:
        self(block, logs := block.device.allocate((block.X.n_rows, 1), np.float64))
        return Moments.from_block(replace(block, X=Columns((logs,)), y=None))
