"""The ROC and precision-recall curves, whole or thinned, and the area under a curve."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.statistics.ranking import RangePlan, RankStatistic
from dmlstats._solvers.statistics.value_ranges import Thresholds, ValueRange
from dmlstats._validation import check_flag, check_integer
from dmlstats._warnings import warn
from dmlstats.metrics._arguments import (
    create_score_dataset,
    resolve_positive_label,
    warn_undefined,
)
from dmlstats.metrics._binary_problems import (
    check_discrete_labels,
    evaluate_ranking,
    find_group,
    shift_integer_scores,
)

# Three float64 numbers, in the ranges' results, in their concatenation and in the returned arrays.
_BYTES_PER_POINT = 72

type _Curve = tuple[np.ndarray, np.ndarray, np.ndarray]


def roc_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = True,
    max_points: int | None = None,
) -> _Curve:
    """Return the false and true positive rates at each distinct score, in descending order.

    It is exact, and reads the data as `roc_auc_score` does.

    Parameters
    ----------
    y_true, y_score, sample_weight
        As for `roc_auc_score`, with one column each.
    pos_label : label, optional
        The positive class. The default is 1, for the labels 0 and 1, or −1 and 1.
    drop_intermediate : bool, default=True
        Whether to leave out the points that lie in the middle between their neighbors.
    max_points : int, optional
        Thins the curve to at most this many of its exact points, evenly spaced in the sum of the
        two rates. Memory then does not depend on the number of rows.

    Returns
    -------
    fpr, tpr, thresholds : ndarray
        The rates of the rows that score at least the threshold. The first threshold is infinite.

    Examples
    --------
    >>> from dmlstats.metrics import roc_curve
    >>> roc_curve([0, 1, 0, 1], [0.1, 0.4, 0.4, 0.8])
    (array([0. , 0. , 0.5, 1. ]), array([0. , 0.5, 1. , 1. ]), array([inf, 0.8, 0.4, 0.1]))
    """
    check_flag(drop_intermediate, "drop_intermediate")
    curve, _ = compute_curve(y_true, y_score, pos_label, sample_weight, max_points)
    return convert_to_rates(curve, drop_intermediate)


def convert_to_rates(curve: Thresholds, drop_intermediate: bool) -> _Curve:
    if drop_intermediate and len(curve.values) > 2:
        steps = np.diff(curve.weights[:, 1:])
        is_changed = steps[:, 1:] != steps[:, :-1]
        curve = _keep_inner_points(curve, is_changed[0] | is_changed[1])
    totals = curve.weights[:, -1]
    for name, total in zip(("negative", "positive"), totals, strict=True):
        if total == 0:
            warn_undefined(f"No {name} samples in y_true, so their rate is NaN.")
    false, true = curve.weights / np.where(totals > 0, totals, np.nan)[:, None]
    return false, true, np.append(np.inf, curve.values)


def precision_recall_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = False,
    max_points: int | None = None,
) -> _Curve:
    """Return the precision and the recall at each distinct score, in ascending order.

    Parameters
    ----------
    y_true, y_score, pos_label, sample_weight, max_points
        As for `roc_curve`.
    drop_intermediate : bool, default=False
        Whether to leave out the points that have the recall of both their neighbors.

    Returns
    -------
    precision, recall, thresholds : ndarray
        Of the rows that score at least the threshold. A last point, of precision 1 and recall 0,
        has no threshold.

    Examples
    --------
    >>> from dmlstats.metrics import precision_recall_curve
    >>> precision_recall_curve([0, 1, 0, 1], [0.4, 0.4, 0.4, 0.8])
    (array([0.5, 1. , 1. ]), array([1. , 0.5, 0. ]), array([0.4, 0.8]))
    """
    check_flag(drop_intermediate, "drop_intermediate")
    curve, _ = compute_curve(y_true, y_score, pos_label, sample_weight, max_points)
    return convert_to_precisions(curve, drop_intermediate)


def convert_to_precisions(curve: Thresholds, drop_intermediate: bool) -> _Curve:
    if drop_intermediate and len(curve.values) > 2:
        curve = _keep_inner_points(curve, curve.weights[1, 3:] != curve.weights[1, 1:-2])
    false, true = curve.weights[:, ::-1]
    precision, recall = true + false, true / (true[0] or 1)
    np.divide(true[:-1], precision[:-1], out=precision[:-1])
    precision[-1] = 1
    if true[0] == 0:
        warn("No positive class found in y_true, so the recall is 1 at every threshold.")
        recall[:-1] = 1
    return precision, recall, curve.values[::-1]


def compute_curve(
    y_true: Any,
    y_score: Any,
    pos_label: Any,
    sample_weight: Any,
    max_points: int | None,
    measure: Callable[[Thresholds], float] = lambda thresholds: 0,
) -> tuple[Thresholds, float]:
    """Return the thinned thresholds of all rows, and the sum of `measure` of the ranges' own."""
    if max_points is not None:
        check_integer(max_points, "max_points", min_value=3)
    data = create_score_dataset(y_true, y_score, "y_score", sample_weight)
    if data.rows.n_features != 1:
        raise ValueError(
            f"y_score has {data.rows.n_features} columns, but must hold only the positive class's "
            "scores, such as y_score[:, 1]."
        )
    source, origin = shift_integer_scores(data)
    positive_label = 1 if pos_label is None else pos_label
    summarize = partial(_summarize_range, positive_label, max_points, measure)
    statistic = RankStatistic(summarize, partial(_check_groups, pos_label))
    if max_points is None:
        statistic = replace(statistic, check_plan=_check_curve_size)
    parts, measures = zip(*evaluate_ranking(source, statistic, lambda r: r.results[0]), strict=True)
    curve = _thin_curve(_join_ranges(parts[::-1]), max_points)
    return replace(curve, values=curve.values + origin) if origin.any() else curve, sum(measures)


def _check_groups(pos_label: Any, groups: pd.Index) -> None:
    check_discrete_labels(groups)
    if len(groups) > 2 and pos_label is None:
        raise ValueError(
            f"multiclass format is not supported without pos_label: y_true has {len(groups)} "
            "labels."
        )
    resolve_positive_label(groups, pos_label)


def _check_curve_size(plan: RangePlan) -> None:
    sample = plan.sample.values
    point_count = plan.value_count * len(np.unique(sample)) // len(sample)
    check_memory_limit(
        _BYTES_PER_POINT * point_count,
        f"A curve of up to about {point_count:,} points",
        "Thin it with max_points, such as max_points=10_000.",
    )


def _summarize_range(
    pos_label: Any,
    max_points: int | None,
    measure: Callable[[Thresholds], float],
    value_range: ValueRange,
) -> tuple[Thresholds, float]:
    curve = Thresholds.from_range(value_range, find_group(value_range.groups, pos_label))
    return _thin_curve(curve, max_points), measure(curve)


def _join_ranges(parts: Sequence[Thresholds]) -> Thresholds:
    weights = np.hstack([np.zeros((2, 1)), *(part.weights[:, 1:] for part in parts)])
    # A range starts from a sum that was rounded differently than the end of the one before.
    if any((b.weights[:, 0] < a.weights[:, -1]).any() for a, b in pairwise(parts)):
        np.maximum.accumulate(weights, axis=1, out=weights)
    return Thresholds(np.concatenate([part.values for part in parts]), weights, weights[:, -1])


def _thin_curve(curve: Thresholds, max_points: int | None) -> Thresholds:
    """Keep the ends, and the first point in each of equal intervals of the sum of the rates."""
    if max_points is None or len(curve.values) < 3:
        return curve
    rates = curve.weights[:, 1:] / np.where(curve.totals > 0, curve.totals, 1)[:, None]
    interval_count = max_points - 2
    intervals = np.minimum((rates[0] + rates[1]) * (interval_count / 2), interval_count - 1).astype(
        int
    )
    return _keep_inner_points(curve, intervals[1:-1] > intervals[:-2])


def _keep_inner_points(curve: Thresholds, is_retained: np.ndarray) -> Thresholds:
    """Return the first and last points, and those between them for which `is_kept` is set."""
    indices = np.flatnonzero(np.concatenate([[True, True], is_retained, [True]]))
    return Thresholds(curve.values[indices[1:] - 1], curve.weights.take(indices, 1), curve.totals)


def auc(x: Any, y: Any) -> float:
    """Return the area under a curve in memory, whose `x` ascends or descends, by trapezoids.

    Examples
    --------
    >>> from dmlstats.metrics import auc
    >>> auc([0, 0.5, 1], [0, 1, 1])
    0.75
    """
    x, y = (np.ravel(values).astype(np.float64) for values in (x, y))
    if len(x) != len(y) or len(x) < 2:
        raise ValueError(
            f"At least 2 points are needed, in x and y of one length, got {len(x)} and {len(y)}."
        )
    steps = np.diff(x)
    if steps.min() < 0 < steps.max():
        raise ValueError("x is neither increasing nor decreasing. Sort the points by x.")
    return float((abs(steps) * (y[1:] + y[:-1])).sum() / 2)
