"""The scores of any classification as binary problems, and their ranking."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.classification.labels import (
    check_block_labels,
    get_label_indices,
    sum_label_weights,
)
from dmlstats._solvers.statistics.ranking import (
    Ranking,
    RankStatistic,
    map_rows,
    rank_datasets,
    rank_rows,
    subtract_integer_origin,
)
from dmlstats._solvers.statistics.value_ranges import Thresholds, ValueRange
from dmlstats._summaries.core.block import Block, Keys
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import assume
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    check_column_order,
    evaluate_metric,
    has_indicators,
    read_indicators,
)
from dmlstats.metrics._probabilities import find_class_columns

# The float64 values, codes, weights and copies that stacking and then ranking take for each score.
_ELEMENTS_PER_STACKED_SCORE = 8


def evaluate_ranking[T](
    source: MetricInput, statistic: RankStatistic[T], finish: Callable[[Ranking[T]], Any]
) -> Any:
    """Do `evaluate_metric` for the ranking of finite scores, whose groups are the true labels."""
    if isinstance(source, PredictedRows):
        source = replace(source, rows=source.rows.map(_check_scores))
        return evaluate_metric(source, partial(rank_rows, statistic), finish)
    return finish(rank_datasets([map_rows(source, _check_scores)], statistic))


def _check_scores(block: Block) -> Block:
    if not all(assume(np.isfinite(panel)) for panel in block.X.panels):
        block.check_finite()
    return check_block_labels(block, require_integers=False)


def shift_integer_scores(source: MetricInput) -> tuple[MetricInput, np.ndarray]:
    """Do `subtract_integer_origin` for the scores that a caller passed."""
    if isinstance(source, PredictedRows):
        return source, np.zeros(source.rows.n_features)
    (shifted,), origin = subtract_integer_origin([source])
    return shifted, origin


def find_group(groups: Any, label: Any) -> int:
    """Return the index of `label` in `groups`, or -1."""
    return int(get_label_indices(groups, pd.Index([label], tupleize_cols=False))[0])


def check_discrete_labels(classes: pd.Index) -> None:
    """Raise for more than two labels of which some are fractions."""
    if len(classes) > 2 and classes.dtype.kind == "f" and (classes % 1 != 0).any():
        raise ValueError(
            f"y_true is continuous, with values such as {classes[classes % 1 != 0][0]}. It must "
            "hold class labels."
        )


def check_score_columns(column_count: int, classes: pd.Index) -> None:
    """Raise unless there is one column for at most two classes, or else one for each."""
    check_discrete_labels(classes)
    if len(classes) == 2 and column_count == 2:
        raise ValueError(
            "y_score has 2 columns, but with two classes it must hold only the positive class's "
            "scores, such as y_score[:, 1]."
        )
    if column_count != (1 if len(classes) <= 2 else len(classes)):
        raise ValueError(
            f"y_true has {len(classes)} classes, but y_score has {column_count} column(s). "
            "`y_score` needs to be of shape `(n_samples, n_classes)`, or 1D for two classes."
        )


def evaluate_stacked_problems(
    source: MetricInput,
    classes: pd.Index | None,
    is_pooled: bool,
    function: Callable[[Thresholds], float],
    finish: Callable[[np.ndarray, np.ndarray], Any],
) -> Any:
    """Evaluate each column against its own indicator or class, or with `is_pooled` all at once.

    `finish` gets each problem's sum of `function`, and its negative and positive weight.
    """
    column_count, row_count = source.rows.n_features, source.rows.n_rows
    if isinstance(source, Dataset) and classes is None and not has_indicators(source):
        classes = source.reduce(sum_label_weights).sort_by_label().groups
        check_score_columns(column_count, classes)
    if classes is not None:
        check_column_order(source, classes, "y_score")
    stack = _StackColumns(classes, is_pooled, _ELEMENTS_PER_STACKED_SCORE * column_count)
    shape = {"n_features": 1, "n_targets": 0, "n_rows": row_count and row_count * column_count}
    if isinstance(source, Dataset):
        (data,) = [source] if is_pooled else subtract_integer_origin([source])[0]
        source = map_rows(data, stack, **shape)
    else:
        source = replace(source, rows=source.rows.map(stack, **shape))
    return evaluate_ranking(
        source,
        RankStatistic(partial(_summarize_stacked_range, function)),
        lambda ranking: finish(np.sum(ranking.results[0], axis=0), ranking.weights.reshape(-1, 2)),
    )


@dataclass(frozen=True)
class _StackColumns:
    """Stacks the scores into one column. Problem j has the groups 2j, of negatives, and 2j + 1."""

    classes: pd.Index | None
    is_pooled: bool
    elements_per_row: int

    def __call__(self, block: Block) -> Block:
        block = _check_scores(move_to_host(block))
        columns = np.arange(block.X.n_columns)
        if self.classes is None:
            is_positive = read_indicators(block.targets, "y_true")
        else:
            (key,) = block.keys
            is_positive = find_class_columns(self.classes, key.index)[key.codes, None] == columns
        problems = columns * (not self.is_pooled)
        codes = (2 * problems + is_positive).ravel()
        keys = Keys(codes, np.arange(2 * problems[-1] + 2), "y_true")
        weights = None if block.weights is None else block.weights.repeat(len(columns))
        scores = Columns((np.hstack(block.X.panels).reshape(-1, 1),))
        return replace(block, X=scores, y=None, weights=weights, keys=(keys,))


def _summarize_stacked_range(
    function: Callable[[Thresholds], float], value_range: ValueRange
) -> list[float]:
    negatives = range(0, len(value_range.below), 2)
    return [function(Thresholds.from_range(value_range, index + 1, index)) for index in negatives]


def average_problems(scores: np.ndarray, positive_weights: np.ndarray, average: str | None) -> Any:
    """Return the problems' scores, or their mean, in which a weight of 0 hides NaN."""
    if average is None:
        return scores
    if average != "weighted":
        return float(scores.mean())
    is_used = positive_weights > 0
    return (
        float(np.average(scores[is_used], weights=positive_weights[is_used]))
        if is_used.any()
        else 0.0
    )


def check_row_average(source: MetricInput) -> None:
    if not has_indicators(source):
        raise ValueError("average='samples' needs multilabel input, with a column for each label.")
