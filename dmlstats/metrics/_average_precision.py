"""The exact average precision."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Which loads `scipy.stats` on first use.

from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._solvers.statistics.ranking import Ranking, RankStatistic
from dmlstats._solvers.statistics.value_ranges import Thresholds, ValueRange
from dmlstats._validation import check_option
from dmlstats._warnings import warn
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    check_column_order,
    create_score_dataset,
    evaluate_metric,
    has_indicators,
    resolve_positive_label,
    sum_indicator_rows,
)
from dmlstats.metrics._binary_problems import (
    average_problems,
    check_row_average,
    check_score_columns,
    evaluate_ranking,
    evaluate_stacked_problems,
    find_group,
    shift_integer_scores,
)
from dmlstats.metrics._probabilities import find_class_columns

_NO_POSITIVE_WARNING = "No positive class found in y_true, so the average precision is 0."


def average_precision_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    pos_label: Any = 1,
    sample_weight: Any = None,
) -> Any:
    """Return the mean, over the positive rows, of the precision at each one's score.

    It is exact, and reads the data as `roc_auc_score` does. Without a positive row it is 0.

    Parameters
    ----------
    y_true, y_score, average, sample_weight
        As for `roc_auc_score`. Each of more than two classes is scored against the rest.
    pos_label : label, default=1
        The positive one of two classes.

    Examples
    --------
    >>> from dmlstats.metrics import average_precision_score
    >>> average_precision_score([0, 1, 0, 1], [0.1, 0.4, 0.4, 0.4])
    0.6666666666666666
    """
    check_option(average, "average", ("macro", "weighted", "micro", "samples", None))
    source: MetricInput
    if isinstance(y_true, PredictedRows):
        source = y_true.select_positive_scores(pos_label)
    else:
        source = create_score_dataset(y_true, y_score, "y_score", sample_weight, True)
    column_count = source.rows.n_features
    classes = pd.Index(source.classes) if isinstance(source, PredictedRows) else None
    if column_count > 1 and pos_label != 1:
        raise ValueError(f"With several columns, pos_label is fixed to 1, got {pos_label!r}.")
    if column_count > 1 and average == "samples":
        check_row_average(source)
        return evaluate_metric(
            source, partial(sum_indicator_rows, _compute_row_precisions), _average_row_precisions
        )
    if has_indicators(source) or (column_count > 1 and average == "micro"):
        return evaluate_stacked_problems(
            source, classes, average == "micro", sum_precisions,
            lambda sums, weights: _average_precisions(average, sums, weights[:, 1]),
        )  # fmt: skip
    positives = pd.Index([pos_label]) if column_count == 1 else classes

    def finish(ranking: Ranking[float]) -> Any:
        labels = ranking.groups if positives is None else positives
        check_column_order(source, labels, "y_score")
        weights = np.append(ranking.weights[:, 0], 0)[get_label_indices(ranking.groups, labels)]
        sums = np.array([sum(results) for results in ranking.results])
        return _average_precisions(average if column_count > 1 else "macro", sums, weights)

    check_groups = partial(_check_groups, column_count, positives)
    statistic = RankStatistic(partial(_summarize_range, positives), check_groups)
    return evaluate_ranking(shift_integer_scores(source)[0], statistic, finish)


def _check_groups(column_count: int, positives: pd.Index | None, groups: pd.Index) -> None:
    if positives is None or column_count == 1:
        check_score_columns(column_count, groups)
    if positives is not None and column_count == 1:
        resolve_positive_label(groups, positives.tolist()[0])
    elif positives is not None:
        find_class_columns(positives, groups)


def _summarize_range(positives: pd.Index | None, value_range: ValueRange) -> float:
    column = value_range.column
    positive = column if positives is None else find_group(value_range.groups, positives[column])
    return sum_precisions(Thresholds.from_range(value_range, positive))


def sum_precisions(thresholds: Thresholds) -> float:
    """Return the weighted sum of the precision at the score of each positive row."""
    false, true = thresholds.weights
    return float((np.diff(true) * (true[1:] / (true[1:] + false[1:]))).sum())


def _average_precisions(average: str | None, sums: np.ndarray, weights: np.ndarray) -> Any:
    if not weights.all():
        warn(_NO_POSITIVE_WARNING)
    return average_problems(sums / np.where(weights > 0, weights, 1), weights, average)


def _compute_row_precisions(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each row's average precision, and whether it has no positive label."""
    true, predicted = (
        scipy.stats.rankdata(values, "max", axis=1)
        for values in (np.where(is_positive, -scores, np.inf), -scores)
    )
    sums, counts = (true / predicted * is_positive).sum(axis=1), is_positive.sum(axis=1)
    return np.column_stack([sums / np.maximum(counts, 1), counts == 0])


def _average_row_precisions(sums: tuple[np.ndarray, float]) -> float:
    (total, undefined_weight), weight = sums
    if undefined_weight:
        warn(_NO_POSITIVE_WARNING)
    return float(total / weight)
