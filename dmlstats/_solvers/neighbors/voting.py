"""Predictions from the weighted votes of each query's neighbors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dmlstats._solvers.classification.decision_scores import compute_log
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._summaries.rows.knn_candidates import NeighborLists
from dmlstats.devices import device_of
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array

# With more classes, sorting a query's neighbors is faster than summing every class's votes.
_MAX_CLASSES_PER_NEIGHBOR = 16


@dataclass(frozen=True)
class NeighborVoter:
    """Combines the neighbors' targets. `weighting` is the estimators' `weights` parameter."""

    weighting: str | Callable[[np.ndarray], np.ndarray] | None
    metric: DistanceMetric

    def average_targets(self, neighbors: NeighborLists) -> Array:
        votes = self._compute_votes(neighbors)
        return (votes[..., None] * neighbors.targets).sum(axis=1) / votes.sum(axis=1, keepdims=True)

    def compute_class_probabilities(self, class_count: int, neighbors: NeighborLists) -> Array:
        totals = self._sum_votes(neighbors, neighbors.targets[..., 0], class_count)
        return totals / totals.sum(axis=1, keepdims=True)

    def compute_class_log_probabilities(self, class_count: int, neighbors: NeighborLists) -> Array:
        return compute_log(self.compute_class_probabilities(class_count, neighbors))

    def compute_class_scores(self, class_count: int, neighbors: NeighborLists) -> Array:
        return compute_log(self._sum_votes(neighbors, neighbors.targets[..., 0], class_count))

    def choose_classes(self, class_count: int, neighbors: NeighborLists) -> Array:
        """Return a column with the first of the classes that have the most votes."""
        classes = neighbors.targets[..., 0].astype(np.intp)
        if class_count <= _MAX_CLASSES_PER_NEIGHBOR * neighbors.k:
            return self._sum_votes(neighbors, classes, class_count).argmax(axis=1)[:, None]
        # Each query's classes are numbered from 0, in order, so that the cost depends only on k.
        xp, order = get_namespace(classes), classes.argsort(axis=1)
        queries, codes = xp.arange(len(classes))[:, None], xp.zeros_like(classes)
        sorted_classes = classes[queries, order]
        codes[queries, order[:, 1:]] = (sorted_classes[:, 1:] > sorted_classes[:, :-1]).cumsum(
            axis=1
        )
        best_codes = self._sum_votes(neighbors, codes, neighbors.k).argmax(axis=1)[:, None]
        return classes[queries, (codes == best_codes).argmax(axis=1)[:, None]]

    def _sum_votes(self, neighbors: NeighborLists, codes: Array, code_count: int) -> Array:
        """Return each query's total vote for each code, given the code of each neighbor."""
        votes = self._compute_votes(neighbors)
        xp, size = get_namespace(votes), len(votes) * code_count
        indices = codes.astype(np.intp, copy=False) + xp.arange(0, size, code_count)[:, None]
        if xp is np:
            return np.bincount(indices.ravel(), votes.ravel(), size).reshape(-1, code_count)
        # CuPy's `bincount` adds with atomics, in an order that varies.
        totals = xp.zeros(size)
        for rank in range(votes.shape[1]):
            totals[indices[:, rank]] += votes[:, rank]
        return totals.reshape(-1, code_count)

    def _compute_votes(self, neighbors: NeighborLists) -> Array:
        # A row of weight w represents w copies, of which only those among the first k count.
        frequencies = neighbors.weights.copy()
        xp = get_namespace(frequencies)
        if frequencies.size and frequencies.max() > 1:
            preceding_weights = xp.zeros(frequencies.shape)
            preceding_weights[:, 1:] = frequencies[:, :-1].cumsum(axis=1)
            frequencies = np.minimum(np.maximum(neighbors.k - preceding_weights, 0), frequencies)
        if self.weighting in ("uniform", None):
            return frequencies
        distances = self.metric.convert_keys(neighbors.keys)
        if not callable(self.weighting):
            # Relative to the nearest, so that rows at distance 0 share the whole vote.
            is_zero = distances == 0
            return frequencies * ((distances[:, :1] + is_zero) / (distances + is_zero))
        # The caller's function takes a NumPy array.
        votes = frequencies * xp.asarray(self.weighting(device_of(distances).to_host(distances)))
        if not (np.isfinite(votes).all() and (votes >= 0).all() and votes.any(axis=1).all()):
            raise ValueError(
                "The weights function must return finite, nonnegative weights, with a positive one "
                "for some neighbor of each query."
            )
        return votes
