"""Linear discriminant analysis, from the class means and the within-class scatter matrix."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.classification.class_covariances import CovarianceAlgorithm
from dmlstats._solvers.classification.decision_scores import compute_log
from dmlstats._solvers.classification.labels import (
    check_classes,
    compute_class_priors,
    get_label_indices,
)
from dmlstats._solvers.decomposition.pca import normalize_signs
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin
from dmlstats._solvers.direct.solver_selection import compute_float64_gram, get_direct_tolerance
from dmlstats._solvers.matrix_free.design_operator import find_typical_fractions
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.gram import FLOAT64_ERROR, Comoments
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Columns


@dataclass(frozen=True)
class LdaFit:
    """`scores` gives each class's log-probability, up to a constant for each row."""

    classes: pd.Index
    priors: np.ndarray
    means: np.ndarray
    scores: Affine
    scalings: np.ndarray
    variance_ratios: np.ndarray
    covariance: np.ndarray | None


@dataclass(frozen=True)
class LdaProblem:
    """`estimate_covariance` replaces the empirical covariance."""

    priors: np.ndarray | None
    n_components: int | None
    tol: float
    store_covariance: bool
    shrinkage: float | None
    estimate_covariance: CovarianceAlgorithm | None = None

    def __call__(self, rows: LazyRows) -> Algorithm[LdaFit]:
        total, grouped = yield from run_in_shared_passes(
            [
                rows.reduce(Comoments.from_finite_block, matrix_count=1),
                rows.reduce(GroupedMoments.from_finite_block),
            ]
        )
        grouped = grouped.sort_by_label()
        priors = self._compute_priors(grouped)
        norms, weight = np.sqrt(grouped.moments.sum_of_squares.sum(axis=0)), total.weight
        centered = rows.map(partial(_subtract_class_means, grouped))

        values, axes = yield from _decompose_within_scatter(centered, total, grouped, norms)

        covariance, needs_covariance = None, self.store_covariance or self.shrinkage is not None
        if self.estimate_covariance is not None:
            covariance = yield from self.estimate_covariance(rows, centered, grouped, priors)
        elif needs_covariance and self.priors is None:
            covariance = np.zeros_like(total.products)
            covariance[np.ix_(norms > 0, norms > 0)] = axes * values @ axes.T
            covariance *= np.outer(norms, norms) / weight
        elif needs_covariance:
            class_weights = priors / np.where(grouped.weight > 0, grouped.weight, 1)
            weighted = centered.map(partial(_apply_class_weights, grouped.groups, class_weights))
            covariance = (yield from compute_float64_gram(weighted)).products

        if covariance is not None and (self.shrinkage is not None or self.estimate_covariance):
            shrinkage = self.shrinkage or 0.0
            shrinkage_target = np.eye(len(norms)) * covariance.diagonal().mean()
            covariance = (1 - shrinkage) * covariance + shrinkage * shrinkage_target
            norms, weight = np.sqrt(covariance.diagonal()), 1.0
            values, axes = _decompose_scatter(covariance, norms)

        tolerances = np.full(len(values), self.tol)
        if (values <= self.tol**2).any():
            # Extreme rows inflate `norms`, so `tol` is relative to such columns' typical values.
            fractions = yield from find_typical_fractions(rows, total.moments)
            tolerances *= np.linalg.norm(axes * fractions[norms > 0, None], axis=0)
        rank_mask = values > np.maximum(tolerances, len(norms) * np.finfo(float).eps) ** 2
        whitening = np.zeros((len(norms), int(rank_mask.sum())))
        whitening[norms > 0] = (
            axes[:, rank_mask] * np.sqrt(weight / values[rank_mask]) / norms[norms > 0, None]
        )
        return self._solve(
            grouped, priors, whitening, covariance if self.store_covariance else None
        )

    def _compute_priors(self, grouped: GroupedMoments) -> np.ndarray:
        classes, weights = grouped.groups, grouped.weight
        check_classes(classes, weights)
        max_components = min(len(classes) - 1, grouped.moments.sum_of_squares.shape[1])
        if (self.n_components or 0) > max_components:
            raise ValueError(
                "n_components cannot be larger than min(n_features, n_classes - 1) = "
                f"{max_components}, got {self.n_components}."
            )
        if not grouped.moments.sum_of_squares.any():
            raise ValueError(
                "No column varies within any class, so there is no covariance. The number of "
                "samples must be more than the number of classes, not counting duplicates."
            )
        priors = compute_class_priors(self.priors, weights)
        if (is_empty := (priors > 0) & (weights == 0)).any():
            raise ValueError(f"Class {classes[is_empty].tolist()[0]!r} has a prior but no weight.")
        return priors

    def _solve(
        self,
        grouped: GroupedMoments,
        priors: np.ndarray,
        whitening: np.ndarray,
        covariance: np.ndarray | None,
    ) -> LdaFit:
        """Compute the principal axes of the whitened class means, and the scores along them."""
        if whitening.size == 0:
            raise ValueError(f"tol={self.tol} exceeds all singular values of X. Reduce tol.")
        moments = grouped.moments
        center = priors @ np.nan_to_num(moments.mean)
        offsets = moments.compute_mean_offset(center)
        center_remainder = priors @ offsets  # The exact center minus its float64 value.
        whitened = (offsets - center_remainder) @ whitening
        _, singular_values, axes = np.linalg.svd(
            np.sqrt(priors)[:, None] * whitened, full_matrices=False
        )
        rank = max(
            1, min(int((singular_values > self.tol * singular_values[0]).sum()), len(priors) - 1)
        )
        scalings = normalize_signs(axes[:rank] @ whitening.T).T
        projected = (offsets - center_remainder) @ scalings
        matrix = scalings @ projected.T
        bias = compute_log(priors) - 0.5 * (projected**2).sum(axis=1) - center_remainder @ matrix
        component_count = self.n_components or len(priors) - 1
        variance_ratios = (singular_values**2 / ((singular_values**2).sum() or 1))[:component_count]
        return LdaFit(
            grouped.groups,
            priors,
            moments.mean,
            Affine(center, matrix, bias),
            scalings,
            variance_ratios,
            covariance,
        )


def _decompose_within_scatter(
    centered: LazyRows, total: Comoments, grouped: GroupedMoments, norms: np.ndarray
) -> Algorithm[tuple[np.ndarray, np.ndarray]]:
    """Return its eigenpairs: as total − between scatter or, if that cancels, from another pass."""
    between = grouped.moments.compute_gram_correction(grouped.merge_groups())
    values, axes = _decompose_scatter(total.products - between.T @ between, norms)
    cancellation = (total.moments.sum_of_squares[norms > 0] / norms[norms > 0] ** 2).max()
    max_error = get_direct_tolerance(centered.dtype) * values.min()
    if total.error * (cancellation + values.max()) <= max_error:
        return values, axes
    is_estimate_reliable = total.error * cancellation < 0.1 * values.min()
    if is_estimate_reliable and 10 * FLOAT64_ERROR * values.max() <= max_error:
        within = yield from compute_float64_gram(centered)
        return _decompose_scatter(within.products, norms)
    factor = yield from centered.reduce(QRFactor.from_block, matrix_count=1)
    scaled = factor.r_factor[:, norms > 0] / norms[norms > 0]
    _, singular_values, axes = np.linalg.svd(scaled, full_matrices=False)
    return singular_values**2, axes.T


def _decompose_scatter(scatter: np.ndarray, norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs of the scatter of the columns that vary, each scaled to norm 1."""
    is_varying = norms > 0
    scaled = scatter[np.ix_(is_varying, is_varying)] / norms[is_varying] / norms[is_varying, None]
    np.fill_diagonal(scaled, 1)
    return np.linalg.eigh(scaled)


def _subtract_class_means(grouped: GroupedMoments, block: Block) -> Block:
    (key,), device, p = block.keys, block.device, block.X.n_columns
    indices = get_label_indices(grouped.groups, key.values)
    origins = grouped.moments.origin
    integer_origin = find_integer_origin(origins.min(axis=0), origins.max(axis=0))
    values = Affine(integer_origin, np.ones(p), np.zeros(p)).evaluate(block)
    for term in origins - integer_origin, grouped.moments.offset:
        values -= device.to_device(np.ascontiguousarray(term[indices].T))[:, key.codes].T
    return replace(block, X=Columns((values,)), dtype=values.dtype)


def _apply_class_weights(classes: pd.Index, class_weights: np.ndarray, block: Block) -> Block:
    factors = class_weights[get_label_indices(classes, block.keys[0].values)]
    return block.multiply_weights(block.device.to_device(factors)[block.keys[0].codes])
