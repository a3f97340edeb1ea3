"""Pooled covariances that are the mean of a separate estimate for each class."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats._summaries.rows.knn_candidates import GatheredRows, download_columns

# Takes the rows, the rows minus their class means, the classes' moments and their priors.
type CovarianceAlgorithm = Callable[
    [LazyRows, LazyRows, GroupedMoments, np.ndarray], Algorithm[np.ndarray]
]


def compute_ledoit_wolf_covariance(
    rows: LazyRows, centered: LazyRows, grouped: GroupedMoments, priors: np.ndarray
) -> Algorithm[np.ndarray]:
    """Shrink each class's standardized covariance as Ledoit and Wolf (2004) do, from one pass."""
    p, scales = rows.n_features, np.sqrt(np.nan_to_num(grouped.moments.compute_variance(0)))
    scales[scales == 0] = 1
    summarize = partial(_sum_standardized_products, grouped, scales)
    sums = (yield from centered.reduce(summarize, matrix_count=len(priors))).values
    pooled = np.zeros((p, p))
    for k in np.flatnonzero(priors):
        weight = grouped.weight[k]
        correlations, fourth_moment = sums[k, :-1].reshape(p, p) / weight, sums[k, -1] / weight
        target = np.eye(p) * correlations.trace() / p
        distance = ((correlations - target) ** 2).sum()
        sampling_error = (fourth_moment - (correlations**2).sum()) / weight
        shrinkage = np.clip(sampling_error / distance, 0, 1) if distance else 0.0
        shrunk = (1 - shrinkage) * correlations + shrinkage * target
        pooled += priors[k] * shrunk * np.outer(scales[k], scales[k])
    return pooled


def _sum_standardized_products(
    grouped: GroupedMoments, scales: np.ndarray, block: Block
) -> ArraySum:
    """Return a row for each class: Σ w z zᵀ flattened, and then Σ w |z|⁴."""
    (key,), device = block.keys, block.device
    classes = get_label_indices(grouped.groups, key.values)[device.to_host(key.codes)]
    values = download_columns(block.X, device)
    weights = block.download_weights(slice(None), len(values))
    sums = np.zeros((len(scales), scales.shape[1] ** 2 + 1))
    for k in np.unique(classes[weights > 0]):
        is_member = (classes == k) & (weights > 0)
        z, w = values[is_member] / scales[k], weights[is_member]
        sums[k, :-1] = ((z.T * w) @ z).ravel()
        sums[k, -1] = w @ np.einsum("ij,ij->i", z, z) ** 2
    return ArraySum(sums)


def fit_covariance_estimator(
    estimator: Any, rows: LazyRows, centered: LazyRows, grouped: GroupedMoments, priors: np.ndarray
) -> Algorithm[np.ndarray]:
    """Gather the unweighted rows, and fit a copy of `estimator` to those of each class."""
    row_count = round(grouped.weight.sum())
    check_memory_limit(
        3 * 8 * row_count * (rows.n_features + 2),
        f"Gathering {row_count:,} rows for covariance_estimator",
        "Use shrinkage='auto', which gathers none.",
    )
    gather = partial(GatheredRows.from_block, has_labels=True)
    gathered = yield from rows.with_partition_indices().reduce(gather)
    points, classes = gathered.concat_points(), gathered.concat_payload([grouped.groups])[0][:, 1]
    pooled = np.zeros((rows.n_features, rows.n_features))
    for k in np.flatnonzero(priors):
        (fitted := deepcopy(estimator)).fit(points[classes == k])
        if not hasattr(fitted, "covariance_"):
            raise ValueError(f"{type(fitted).__name__} does not have a covariance_ attribute.")
        pooled += priors[k] * np.atleast_2d(fitted.covariance_)
    return pooled
