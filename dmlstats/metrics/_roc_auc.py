"""The exact area under the ROC curve, from the weights of concordant pairs of classes."""

from functools import partial
from operator import truediv
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Which loads `scipy.stats` on first use.

from dmlstats._solvers.classification.labels import check_label_list, get_label_indices
from dmlstats._solvers.statistics.ranking import Ranking, RankStatistic
from dmlstats._solvers.statistics.value_ranges import Thresholds, ValueRange
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._validation import check_number, check_option, make_argument_error
from dmlstats.devices import device_of
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    check_column_order,
    create_score_dataset,
    evaluate_metric,
    has_indicators,
    sum_indicator_rows,
    warn_undefined,
)
from dmlstats.metrics._binary_problems import (
    average_problems,
    check_row_average,
    check_score_columns,
    evaluate_ranking,
    evaluate_stacked_problems,
    shift_integer_scores,
)
from dmlstats.metrics._probabilities import find_class_columns


def roc_auc_score(
    y_true: Any,
    y_score: Any,
    *,
    average: str | None = "macro",
    sample_weight: Any = None,
    max_fpr: float | None = None,
    multi_class: str = "raise",
    labels: Any = None,
) -> Any:
    """Return the exact area under the ROC curve.

    That is the probability that a row of the positive class scores higher than a negative one,
    with ties counting half. It is NaN, with a warning, if either class has no weight. Large Dask
    input is read twice and shuffled, not gathered.

    Parameters
    ----------
    y_true : array, pandas object or Dask collection of shape (n_samples[, n_labels])
        Labels of any type. Of two, the greater is the positive class. Multilabel input has a
        column of 0 and 1 for each label.
    y_score : array, pandas object or Dask collection of shape (n_samples[, n_classes])
        Finite scores for the positive class or, with more than two, for each in sorted order.
    average : {"macro", "weighted", "micro", "samples"} or None, default="macro"
        How to combine several columns: equally, by their positive weight, by ranking all scores
        together, by ranking within each row of multilabel input, or not at all.
    sample_weight : array, Series or Dask collection, optional
        How many times each row counts.
    max_fpr : float in (0, 1], optional
        Gives the area up to this false positive rate, rescaled so that chance scores 0.5. It needs
        two classes, or multilabel input.
    multi_class : {"raise", "ovr", "ovo"}, default="raise"
        With more than two classes, whether to score each against the rest, or each pair.
    labels : list, optional
        With more than two columns, the class of each in sorted order, if `y_true` lacks some.

    Examples
    --------
    >>> from dmlstats.metrics import roc_auc_score
    >>> roc_auc_score(["no", "no", "yes", "yes"], [0.1, 0.4, 0.4, 0.8])
    0.875
    """
    check_option(multi_class, "multi_class", ("raise", "ovr", "ovo"))
    check_option(average, "average", ("macro", "weighted", "micro", "samples", None))
    if max_fpr is not None and not 0 < check_number(max_fpr, "max_fpr") <= 1:
        raise make_argument_error(max_fpr, "max_fpr", "in (0, 1]")
    max_fpr = max_fpr or 1
    source: MetricInput
    if isinstance(y_true, PredictedRows):
        source, labels = y_true.select_positive_scores(None), y_true.classes
    else:
        source = create_score_dataset(y_true, y_score, "y_score", sample_weight, True)
    column_count, classes = source.rows.n_features, None
    if column_count > 2 and not has_indicators(source):
        classes = _check_multiclass_options(column_count, average, max_fpr, multi_class, labels)
    if column_count > 1 and average == "samples":
        check_row_average(source)
        if max_fpr < 1:
            raise ValueError(f"max_fpr={max_fpr} cannot be used with average='samples'.")
        algorithm = partial(sum_indicator_rows, _compute_row_areas)
        return evaluate_metric(source, algorithm, lambda sums: _warn_if_nan(float(truediv(*sums))))
    if has_indicators(source) or (column_count > 2 and average == "micro"):
        finish = partial(_average_areas, average, max_fpr)
        area = partial(sum_partial_area, max_fpr)
        return evaluate_stacked_problems(source, classes, average == "micro", area, finish)
    check_groups = partial(_check_groups, column_count, classes)
    if isinstance(source, PredictedRows):
        check_groups = partial(_check_test_classes, source.classes)
    statistic = RankStatistic(partial(_sum_pairs, classes), check_groups, runs_on_gpu=True)
    if max_fpr < 1:
        statistic = RankStatistic(partial(_sum_binary_partial_area, max_fpr), check_groups)

    def finish_ranking(ranking: Ranking[np.ndarray]) -> Any:
        check_column_order(source, ranking.groups if classes is None else classes, "y_score")
        weights, pairs = ranking.weights[:, 0], np.array([sum(sums) for sums in ranking.results])
        if column_count == 1:
            class_weights = np.append(weights, 0)[None, :2]
            return _average_areas("macro", max_fpr, pairs[:, 0], class_weights)
        if classes is not None:
            selection = np.eye(column_count)[find_class_columns(classes, ranking.groups)]
            weights, pairs = weights @ selection, pairs @ selection
        return _compute_multiclass_auc(weights, pairs, multi_class, average)

    return evaluate_ranking(shift_integer_scores(source)[0], statistic, finish_ranking)


def _check_multiclass_options(
    column_count: int, average: str | None, max_fpr: float, multi_class: str, labels: Any
) -> pd.Index | None:
    """Return the classes that `labels` lists."""
    if max_fpr < 1:
        raise ValueError(f"Partial AUC needs two classes: max_fpr must be None, got {max_fpr}.")
    if multi_class == "raise":
        raise ValueError(f"y_score has {column_count} columns: multi_class must be 'ovr' or 'ovo'.")
    averages = ("micro",) * (multi_class == "ovr") + ("macro", "weighted", None)
    if average not in averages:
        raise make_argument_error(average, "average", f"one of {averages} for multiclass problems")
    if multi_class == "ovo" and average is None:
        raise NotImplementedError(
            "average=None is not implemented for multi_class='ovo'. Use 'ovr'."
        )
    if labels is None:
        return None
    classes = check_label_list(labels, "labels")
    if len(classes) != column_count or not classes.is_monotonic_increasing:
        raise ValueError(
            f"labels must be ordered, with one for each of the {column_count} columns of y_score, "
            f"got {classes.tolist()!r:.80}."
        )
    return classes


def _check_groups(column_count: int, classes: pd.Index | None, groups: pd.Index) -> None:
    if classes is None:
        check_score_columns(column_count, groups)
    else:
        find_class_columns(classes, groups)


def _check_test_classes(classes: np.ndarray, groups: pd.Index) -> None:
    """Raise where the score would be NaN: a warning inside a search may not reach its caller."""
    if groups.tolist() != classes.tolist():
        raise ValueError(
            f"The test rows have the classes {groups.tolist()!r:.80}, but the model has "
            f"{classes.tolist()!r:.80}. Use stratified folds."
        )


def _sum_pairs(classes: pd.Index | None, value_range: ValueRange) -> np.ndarray:
    """Return, for each group, the weight of its pairs with a higher row of the column's class.

    Ties count half. A single column belongs to the last class.
    """
    segments, indices = value_range.segments, np.arange(len(value_range.below))
    positive = len(indices) - 1 if len(indices) <= 2 else value_range.column
    if classes is not None:
        positive = int(get_label_indices(value_range.groups, classes)[value_range.column])
    if positive < 0:
        return np.zeros(len(indices))
    pairs = device_of(segments.values).compute_u_statistics(segments, positive, indices)
    return pairs + segments.weight_sums[positive] * value_range.below


def _sum_binary_partial_area(max_fpr: float, value_range: ValueRange) -> np.ndarray:
    return np.array([sum_partial_area(max_fpr, Thresholds.from_range(value_range, 1))])


def sum_partial_area(max_fpr: float, thresholds: Thresholds) -> float:
    """Return the area under the range's true against false positive weights, up to `max_fpr`."""
    false, true = thresholds.weights
    stop = false.searchsorted(limit := max_fpr * thresholds.totals[0], "right")
    area = np.trapezoid(true[:stop], false[:stop])
    if 0 < stop < len(false):
        height = np.interp(limit, false[stop - 1 : stop + 1], true[stop - 1 : stop + 1])
        area += (limit - false[stop - 1]) * (true[stop - 1] + height) / 2
    return float(area)


@ignore_fp_errors
def _average_areas(
    average: str | None, max_fpr: float, areas: np.ndarray, class_weights: np.ndarray
) -> Any:
    """Normalize each problem's area by its negative and positive weight, and average them."""
    negative, positive = class_weights.T
    areas = np.where(class_weights.all(axis=1), areas / negative / positive, np.nan)
    if max_fpr < 1:  # McClish's standardization.
        areas = (1 + (areas - max_fpr**2 / 2) / (max_fpr - max_fpr**2 / 2)) / 2
    return average_problems(_warn_if_nan(areas), positive, average)


def _compute_multiclass_auc(
    weights: np.ndarray, pairs: np.ndarray, multi_class: str, average: str | None
) -> Any:
    """`pairs[j, k]` is the result of `_sum_pairs` for class k in column j."""
    is_other = ~np.eye(len(weights), dtype=bool)
    if multi_class == "ovr":
        class_weights = np.column_stack([is_other @ weights, weights])
        return _average_areas(average, 1, (pairs * is_other).sum(axis=1), class_weights)
    first, second = np.nonzero(is_other & (weights > 0) & (weights > 0)[:, None])
    if len(first) == 0:
        return _warn_if_nan(np.nan)
    areas = pairs[first, second] / weights[first] / weights[second]
    return average_problems(areas, weights[first] + weights[second], average)


@ignore_fp_errors
def _compute_row_areas(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    positives = is_positive.sum(axis=1)
    rank_sums = (scipy.stats.rankdata(scores, axis=1) * is_positive).sum(axis=1)
    return (rank_sums / positives - (positives + 1) / 2) / (scores.shape[1] - positives)


def _warn_if_nan[T](areas: T) -> T:
    if np.isnan(np.asarray(areas)).any():
        warn_undefined("Only one class is present in y_true, so the ROC AUC is NaN.")
    return areas
