"""The counts from which the metrics of predicted labels follow, for one or many labels a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host, take_columns
from dmlstats._solvers.classification.labels import (
    build_label_data,
    get_label_indices,
    reduce_labels,
    summarize_agreement,
)
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    convert_arguments,
    count_columns,
    create_paired_dataset,
    evaluate_metric,
    has_indicators,
    read_indicators,
)

# A row's three counts are packed into one 64-bit code, as an index into an array of this shape.
_CODE_SHAPE = (2**20,) * 3


@dataclass(frozen=True)
class Agreement:
    """`totals` has each label's weight in the truth, in the predictions, and in both at once.

    For multilabel input, `row_counts` has the distinct triples of those three counts within a row,
    and `row_weights` the weight of the rows with each.
    """

    labels: pd.Index
    totals: np.ndarray
    row_counts: np.ndarray | None = None
    row_weights: np.ndarray | None = None

    def select_labels(self, labels: pd.Index | None) -> "Agreement":
        """Return the totals of `labels`, which are 0 for one that does not occur."""
        if labels is None:
            return self
        totals = np.vstack([self.totals, np.zeros(3)])[get_label_indices(self.labels, labels)]
        return replace(self, labels=labels, totals=totals)


def create_label_input(
    y_true: Any, y_pred: Any, sample_weight: Any, allow_indicators: bool = True
) -> MetricInput:
    """Return data whose keys are the labels, or whose targets and features are indicators."""
    if isinstance(y_true, PredictedRows):
        return y_true
    y_true, y_pred = convert_arguments(y_true, y_pred, "y_pred")
    if allow_indicators and min(count_columns(y_true), count_columns(y_pred)) > 1:
        return create_paired_dataset(y_true, y_pred, "y_pred", sample_weight)
    return build_label_data({"y_true": y_true, "y_pred": y_pred}, sample_weight)


def evaluate_agreement(
    source: MetricInput, finish: Callable[[Agreement], Any], labels: pd.Index | None = None
) -> Any:
    """Do `evaluate_metric` for an `Agreement`. `labels` selects among columns of indicators."""
    if isinstance(source, PredictedRows):
        summarize = partial(_summarize_predictions, source.classes)
        algorithm = partial(LazyRows.reduce, summarize=summarize)
        return evaluate_metric(source, algorithm, lambda sums: finish(_drop_absent_labels(sums)))
    if has_indicators(source):
        return finish(_count_indicators(source, labels))
    sums = reduce_labels(source, summarize_agreement)
    return finish(Agreement(sums.groups, sums.totals))


def _summarize_predictions(classes: np.ndarray, block: Block) -> GroupSums:
    predicted = Keys(block.X.panels[0][:, 0], classes, "the predictions")
    return summarize_agreement(replace(block, keys=(block.keys[0], predicted)))


def _drop_absent_labels(sums: GroupSums) -> Agreement:
    is_present = sums.totals.any(axis=1)
    return Agreement(sums.groups[is_present], sums.totals[is_present])


def _count_indicators(data: Dataset, labels: pd.Index | None) -> Agreement:
    all_labels = pd.RangeIndex(data.rows.n_features)
    labels = all_labels if labels is None else labels
    if not labels.isin(all_labels).all():
        raise ValueError(
            f"With multilabel input, labels must be column indices in [0, {len(all_labels)}), got "
            f"{labels.tolist()!r:.80}."
        )
    summary: Any = data.reduce(partial(_summarize_indicators, labels.to_numpy(np.intp)))
    by_label, by_row = summary.members
    row_counts = np.transpose(np.unravel_index(by_row.groups, _CODE_SHAPE))
    return Agreement(labels, by_label.totals, row_counts, by_row.weight)


def _summarize_indicators(columns: np.ndarray, block: Block) -> SummaryTuple:
    block = move_to_host(block)
    true = read_indicators(take_columns(block.targets, columns), "y_true")
    predicted = read_indicators(take_columns(block.X, columns), "y_pred")
    weights = block.download_weights(slice(None), len(true))
    matrices = true, predicted, true & predicted
    totals = np.column_stack([np.einsum("i,ij->j", weights, matrix) for matrix in matrices])
    counts = tuple(matrix.sum(axis=1) for matrix in matrices)
    indices, codes = pd.factorize(np.ravel_multi_index(counts, _CODE_SHAPE))
    by_row = GroupSums(pd.Index(codes), np.bincount(indices, weights, len(codes))[:, None])
    return SummaryTuple((GroupSums(pd.RangeIndex(len(columns)), totals), by_row))
