"""Scores of the pairs of rows on which two clusterings agree."""

from fractions import Fraction
from typing import Any

import numpy as np

from dmlstats._engine.inputs.table_types import as_table
from dmlstats._solvers.classification.labels import build_label_data, reduce_labels
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.label_sums import LabelSums, encode_combinations
from dmlstats._warnings import warn
from dmlstats.devices.deferred import run_eagerly
from dmlstats.metrics._cluster_arguments import check_cluster_labels


def rand_score(labels_true: Any, labels_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the fraction of pairs of rows that two clusterings both join or both separate.

    Parameters
    ----------
    labels_true, labels_pred : array, Series or Dask collection of shape (n_samples,)
        Each row's cluster. The two need not use the same labels.
    sample_weight : array, Series, Dask collection or number, optional
        Frequency weights: how many times each row counts. A pair counts with the product of its
        weights, and a row whose weight is at most 1 forms no pair with itself.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.rand_score([0, 0, 1, 1], ["a", "a", "a", "b"])
    0.5
    """
    total, true, predicted, both = _count_pairs(labels_true, labels_pred, sample_weight)
    return float((total - (true + predicted - 2 * both)) / total) if total else 1.0


def adjusted_rand_score(labels_true: Any, labels_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the Rand index, scaled to 1 for equal clusterings and about 0 for independent ones.

    The parameters are those of `rand_score`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.adjusted_rand_score([0, 0, 1, 1], [1, 1, 0, 0])
    1.0
    >>> metrics.adjusted_rand_score([0, 0, 1, 1], [0, 1, 0, 1])
    -0.5
    """
    total, true, predicted, both = _count_pairs(labels_true, labels_pred, sample_weight)
    if true == predicted == both:
        return 1.0
    by_chance = 2 * true * predicted
    return float((2 * both * total - by_chance) / ((true + predicted) * total - by_chance))


def _count_pairs(labels_true: Any, labels_pred: Any, sample_weight: Any) -> list[Fraction]:
    """Count all ordered pairs, and those that the first, the second and both clusterings join."""
    columns = {"labels_true": labels_true, "labels_pred": labels_pred}
    data = build_label_data({n: as_table(c, n) for n, c in columns.items()}, sample_weight)
    if data.rows.n_rows == 0:
        return [Fraction(0)] * 4
    cells = reduce_labels(data, _count_combinations)
    total = _count_pairs_within(cells.totals.sum(axis=0, keepdims=True))
    if sample_weight is not None and not total:
        raise ValueError(
            "sample_weight leaves no pair of rows: at least 2 rows need a positive weight."
        )
    for name, labels in zip(columns, cells.labels, strict=True):
        if labels.dtype.kind == "f" and (labels % 1).any():
            warn(f"{name} has fractional values. Each distinct value counts as a cluster.")
    margins = (cells.marginalize(index, name).totals for index, name in enumerate(columns))
    return [total, *map(_count_pairs_within, (*margins, cells.totals))]


@run_eagerly
def _count_combinations(block: Block) -> LabelSums:
    """Sum the weights w, and w × min(w, 1): the part of w² that pairs an occurrence with itself."""
    codes, labels = encode_combinations(check_cluster_labels(block).keys, block.device)
    sums = [block.device.sum_group_weights(codes, len(labels[0]), block.weights)] * 2
    if block.weights is not None:
        weights = block.weights.astype(np.float64)
        self_pairs = weights * np.minimum(weights, 1)
        sums[1] = block.device.sum_group_weights(codes, len(labels[0]), self_pairs)
    return LabelSums(
        labels, np.column_stack(sums), "The combination of labels_true and labels_pred"
    )


def _count_pairs_within(group_sums: np.ndarray) -> Fraction:
    """Return the groups' sum of size² − self-pairs. For integer weights it is exact."""
    sizes, self_pairs = group_sums.T
    if (sizes % 1).any() or (sizes != self_pairs).any():
        return Fraction((sizes**2 - self_pairs).sum())
    sizes, repeats = np.unique(sizes, return_counts=True)
    pairs = zip(map(int, sizes), repeats.tolist(), strict=True)
    return Fraction(sum(repeat * size * (size - 1) for size, repeat in pairs))
