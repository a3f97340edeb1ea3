"""The Brier score, from the moments of each class's probabilities."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.classification.labels import check_block_labels
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import GroupedMoments
from dmlstats._validation import check_option
from dmlstats._warnings import warn
from dmlstats.devices.deferred import assume
from dmlstats.metrics._arguments import (
    check_column_order,
    evaluate_metric,
    has_indicators,
    resolve_positive_label,
)
from dmlstats.metrics._probabilities import (
    UNNORMALIZED_WARNING,
    check_column_count,
    check_probability_range,
    check_row_sums,
    create_probability_input,
    find_class_columns,
    sum_indicator_losses,
)


def brier_score_loss(
    y_true: Any,
    y_proba: Any,
    *,
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    scale_by_half: bool | str = "auto",
) -> float:
    """Return the mean squared distance between the probabilities and the one-hot true label.

    Parameters
    ----------
    y_true, sample_weight, labels
        As for `log_loss`.
    y_proba : array, Series, DataFrame or Dask collection
        A column for each label, in sorted order, or one column for `pos_label`.
    pos_label : label, optional
        The label of a single column. The default is 1, or the greater of two other numbers.
    scale_by_half : bool or "auto", default="auto"
        Whether to halve the score, so that it lies in [0, 1]. "auto" does so for two classes.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.brier_score_loss([0, 1], [0.5, 1.0])
    0.125
    """
    check_option(scale_by_half, "scale_by_half", ("auto", True, False))
    source, classes = create_probability_input(y_true, y_proba, sample_weight, labels)
    column_count = source.rows.n_features
    is_halved = column_count < 3 if scale_by_half == "auto" else scale_by_half
    if isinstance(source, Dataset) and has_indicators(source):
        total, weight = sum_indicator_losses(source, lambda y, p: ((y - p) ** 2).sum(axis=1))
        return float(total / weight / (2 if is_halved else 1))

    def finish(summary: Any) -> float:
        grouped, unnormalized_count = summary.members[0].sort_by_label(), summary.members[1].values
        if column_count == 1:
            expected = _flag_positive_label(grouped.groups, pos_label)[:, None]
        else:
            observed_classes = grouped.groups if classes is None else classes
            check_column_count(observed_classes, column_count, "y_true")
            check_column_order(source, observed_classes, "y_proba")
            columns = find_class_columns(observed_classes, grouped.groups)
            expected = columns[:, None] == np.arange(column_count)
        if unnormalized_count.any():
            warn(UNNORMALIZED_WARNING)
        moments = grouped.moments
        squares = moments.weight_sum * moments.compute_mean_offset(1.0 * expected) ** 2
        total = (moments.sum_of_squares + squares)[moments.weight_sum > 0].sum()
        # A single column has the same errors as its complement, which is left out.
        scale = (2 if column_count == 1 else 1) / (2 if is_halved else 1)
        return float(scale * total / moments.weight_sum[:, 0].sum())

    return evaluate_metric(source, partial(LazyRows.reduce, summarize=_summarize_classes), finish)


def _flag_positive_label(labels: pd.Index, pos_label: Any) -> np.ndarray:
    if len(labels) > 2:
        raise ValueError(
            f"y_true is multiclass, with {len(labels)} labels, but y_proba has one column. It "
            "needs one for each class."
        )
    if pos_label is None and labels.dtype.kind in "iuf" and not labels.isin([-1, 0, 1]).all():
        pos_label = labels[-1]
    pos_label = resolve_positive_label(labels, pos_label)
    return np.array([label == pos_label for label in labels])


def _summarize_classes(block: Block) -> SummaryTuple:
    """Return each label's moments, and whether some row does not sum to 1."""
    grouped = GroupedMoments.from_finite_block(check_block_labels(block))
    minima, maxima = block.device.compute_min_max(block.X, None)
    if not assume((minima >= 0) & (maxima <= 1)):
        check_probability_range(block, "y_proba")
    is_normalized = block.X.n_columns == 1 or block.X.n_rows == 0 or check_row_sums(block)
    return SummaryTuple((grouped, ArraySum(np.array([float(not is_normalized)]))))
