"""Scores that compare the spread within clusters with the distances between their means."""

__lazy_modules__ = ["scipy.spatial.distance"]

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats.devices.indicator_panel import expand_indicators
from dmlstats.devices.large_integers import subtract_exactly
from dmlstats.metrics._cluster_arguments import (
    check_cluster_count,
    check_cluster_labels,
    create_cluster_dataset,
)

_MAX_DISTANCES = 2**20
# The time is quadratic in the number of clusters.
_MAX_COMPARED_CLUSTERS = 100_000


def calinski_harabasz_score(X: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """Return the variance between clusters over that within them, in one pass. Higher is better.

    It is 1 if every cluster's rows are equal.

    Parameters
    ----------
    X : array, DataFrame or Dask collection of shape (n_samples, n_features)
    labels : array, Series, Dask collection or column name
        Each row's cluster. A column that it names is not a feature.
    sample_weight : array, Series, Dask collection, column name or number, optional
        Frequency weights: how many times each row counts.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.calinski_harabasz_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    50.0
    """
    clusters = _create_dense_dataset(X, labels, sample_weight).run(_compute_cluster_moments)
    moments, weights = clusters.moments, clusters.weight
    if (within := moments.sum_of_squares.sum()) == 0:
        return 1.0
    between = weights @ (moments.subtract_mean(clusters.merge_groups()) ** 2).sum(axis=1)
    return float(between / (len(weights) - 1) / (within / (weights.sum() - len(weights))))


def davies_bouldin_score(X: Any, labels: Any, *, sample_weight: Any = None) -> float:
    """Return the mean over clusters of the similarity to the most similar one. Lower is better.

    Two clusters' similarity is the sum of their radii over the distance between their means, or 0
    for equal means. A radius is the rows' mean distance from their mean. This takes two passes. The
    parameters are those of `calinski_harabasz_score`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.davies_bouldin_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    0.2
    """
    clusters, radii = _create_dense_dataset(X, labels, sample_weight).run(_compute_radii)
    moments, step = clusters.moments, max(1, _MAX_DISTANCES // len(radii))
    means = moments.compute_mean_offset(np.median(moments.origin, axis=0))
    similarities = []
    for start in range(0, len(radii), step):
        distances = cdist(means[start : start + step], means)
        distances[distances == 0] = np.inf
        similarities.append(((radii[start : start + step, None] + radii) / distances).max(axis=1))
    return float(np.concatenate(similarities).mean())


def _create_dense_dataset(X: Any, labels: Any, sample_weight: Any) -> Dataset:
    if (data := create_cluster_dataset(X, labels, sample_weight)).rows.sparse:
        raise TypeError("This score needs dense data. Use X.toarray(), or silhouette_score.")
    return data


def _compute_cluster_moments(rows: LazyRows) -> Algorithm[GroupedMoments]:
    """Return the moments of the clusters that have any weight."""
    clusters = yield from rows.map(check_cluster_labels).reduce(GroupedMoments.from_finite_block)
    is_used, moments = clusters.weight > 0, clusters.moments
    check_cluster_count(int(is_used.sum()), clusters.weight.sum())
    fields = {name: values[is_used] for name, values in vars(moments).items()}
    return GroupedMoments(clusters.groups[is_used], replace(moments, **fields))


def _compute_radii(rows: LazyRows) -> Algorithm[tuple[GroupedMoments, np.ndarray]]:
    clusters = yield from _compute_cluster_moments(rows := rows.expect_more_passes())
    if len(clusters.groups) > _MAX_COMPARED_CLUSTERS:
        raise ValueError(
            f"labels has {len(clusters.groups):,} clusters, but davies_bouldin_score compares at "
            f"most {_MAX_COMPARED_CLUSTERS:,}. Use calinski_harabasz_score."
        )
    totals = yield from rows.reduce(partial(_sum_distances, clusters))
    return clusters, totals.values / clusters.weight


def _sum_distances(clusters: GroupedMoments, block: Block) -> ArraySum:
    """Return each cluster's weighted sum of the distances from its rows to its mean."""
    device, moments = block.device, clusters.moments
    if not block.X.n_rows:
        return ArraySum(np.zeros(len(clusters.groups)))
    indices = device.to_device(get_label_indices(clusters.groups, block.keys[0].values))
    codes, squares = indices[block.keys[0].codes], device.allocate(block.X.n_rows, np.float64)
    origins, offsets = map(device.to_device, (moments.origin, moments.offset))
    step = max(64, device.distance_chunk_size // max(panel.shape[1] for panel in block.X.panels))
    for start in range(0, len(codes), step):
        chunk_codes, total = codes[start : start + step], 0.0
        for span, panel in block.X.slice_rows(start, start + step).iterate_panels():
            differences = subtract_exactly(expand_indicators(panel), origins[:, span][chunk_codes])
            differences -= offsets[:, span][chunk_codes]
            differences *= differences
            total = differences.sum(axis=1) + total
        squares[start : start + step] = total
    weighted = block.multiply_weights(np.sqrt(squares)).weights
    return ArraySum(device.sum_group_weights(codes, len(clusters.groups), weighted))
