"""The log loss of predicted probabilities."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._engine.inputs.table_types import are_on_one_gpu
from dmlstats._solvers.classification.labels import check_block_labels, get_label_indices
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.group_codes import align_group_indexes, remap_codes
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._validation import check_flag
from dmlstats._warnings import warn
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import assume
from dmlstats.metrics._arguments import check_column_order, evaluate_metric, has_indicators
from dmlstats.metrics._probabilities import (
    UNNORMALIZED_WARNING,
    check_column_count,
    check_probability_range,
    check_row_sums,
    create_probability_input,
    find_class_columns,
    get_probabilities,
    sum_indicator_losses,
)

_SAMPLED_ROWS = 2**16


def log_loss(
    y_true: Any,
    y_proba: Any = None,
    *,
    normalize: bool = True,
    sample_weight: Any = None,
    labels: Any = None,
    y_pred: Any = "deprecated",
) -> float:
    """Return the mean of −log of the probability that was given to each row's true label.

    Parameters
    ----------
    y_true : array, Series or Dask collection
        Labels of any type, one a row, or a column of 0 and 1 for each.
    y_proba : array, Series, DataFrame or Dask collection
        A column for each label, in sorted order, or for two labels just the second's column.
        Values are clipped to [eps, 1 - eps] for the machine epsilon of their dtype.
    normalize : bool, default=True
        If False, return the sum.
    sample_weight : array, Series or Dask collection, optional
    labels : list, optional
        All the labels, for when some do not occur in `y_true`.
    y_pred : deprecated
        The former name of `y_proba`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> round(metrics.log_loss(["no", "yes"], [[0.5, 0.5], [0.5, 0.5]]), 4)
    0.6931
    """
    check_flag(normalize, "normalize")
    if not (isinstance(y_pred, str) and y_pred == "deprecated"):
        if y_proba is not None:
            raise ValueError("Cannot use both `y_pred` and `y_proba`, which is its new name.")
        warn("`y_pred` was renamed to `y_proba`.", FutureWarning)
        y_proba = y_pred
    source, classes = create_probability_input(y_true, y_proba, sample_weight, labels)
    if isinstance(source, Dataset) and has_indicators(source):
        losses = partial(_compute_row_losses, float(np.finfo(source.rows.dtype).eps))
        total, weight = sum_indicator_losses(source, losses)
        return float(total / weight if normalize else total)
    class_count = max(source.rows.n_features, 2)
    summarize = partial(_summarize_log_loss, classes)
    if classes is None and isinstance(source, Dataset) and are_on_one_gpu(source.tables):
        source = replace(source, reader=replace(source.reader, y=source.reader.keys[0], keys=()))
        summarize = partial(_sum_logs_of_targets, class_count)

    def finish(sums: Any) -> float:
        observed_classes = sums.members[0].groups if classes is None else classes
        check_column_count(observed_classes, class_count, "y_true")
        check_column_order(source, observed_classes, "y_proba")
        return _compute_log_loss(sums, observed_classes, normalize)

    return evaluate_metric(source, partial(LazyRows.reduce, summarize=summarize), finish)


def _compute_row_losses(epsilon: float, indicators: np.ndarray, probabilities: np.ndarray) -> Any:
    return -(indicators * np.log(probabilities.clip(epsilon, 1 - epsilon))).sum(axis=1)


def _compute_log_loss(summary: Any, classes: pd.Index, normalize: bool) -> float:
    resolved, pending = summary.members
    weight, total, is_unnormalized = resolved.totals.sum(axis=0)
    if is_unnormalized:
        warn(UNNORMALIZED_WARNING)
    columns = 1 + get_label_indices(classes, pending.groups)
    total += pending.totals[np.arange(len(columns)), columns].sum()
    return float(-total / weight if normalize else -total)


def _summarize_log_loss(classes: pd.Index | None, block: Block) -> SummaryTuple:
    """Sum the logs in each label's column if `classes` determines it, or else in every column.

    The first summary lists the labels. Its columns add up to the weight, the known logs, and a flag
    for rows that do not sum to 1. The second has the logs whose column is not yet known.
    """
    return _sum_logs(classes, check_block_labels(block))


def _sum_logs_of_targets(class_count: int, block: Block) -> SummaryTuple:
    """Return the `_summarize_log_loss` of a block whose target holds the labels.

    If its first rows have all of 0 to `class_count` − 1, any other label is an error, which a GPU's
    kernel detects. So the labels are their own codes, and need no read to encode them.
    """
    column, name = block.targets.panels[0][:, 0], block.origins[1].describe(0, 1)
    block = replace(block, y=None)
    if block.device.type == "cuda" and column.dtype.kind in "biu":
        values = block.device.encode_labels(column[:_SAMPLED_ROWS]).values
        if np.array_equal(values, np.arange(class_count)):
            with suppress(ValueError):  # With encoded labels, the error names its true cause.
                return _sum_logs(None, replace(block, keys=(Keys(column, values, name),)))
    return _summarize_log_loss(None, replace(block, keys=(as_keys(column, name, block.device),)))


def _sum_logs(classes: pd.Index | None, block: Block) -> SummaryTuple:
    (key,), device = block.keys, block.device
    labels, class_count = key.index, max(block.X.n_columns, 2)
    if classes is None and len(labels) >= class_count:
        check_column_count(classes := align_group_indexes([labels])[0], class_count, "y_true")
    # Without the classes, only the flags of the kernel's result are used.
    columns = np.arange(len(labels)) if classes is None else find_class_columns(classes, labels)
    epsilon = float(np.finfo(block.dtype).eps)
    row_classes = remap_codes(key.codes, columns, device)
    sums = device.sum_log_probabilities(block.X, row_classes, block.weights, epsilon)
    if not assume(sums[2] == 0):
        check_probability_range(block, "y_proba")
        raise ValueError("y_true has a label without a column in y_proba.")
    if not assume(sums[1] == 0):
        check_row_sums(block)
    totals = block.allocate_result((len(labels), 3))
    totals[:1, 0], totals[:1, 1:] = block.sum_weights(), sums[:2]
    if classes is None:
        totals[:1, 1] = 0
        logs = np.log(get_probabilities(block).clip(epsilon, 1 - epsilon))
        pending = GroupSums.from_block(replace(block, X=Columns((logs,))))
    else:
        pending = GroupSums(labels[:0], np.zeros((0, 1 + class_count)))
    return SummaryTuple((GroupSums(labels, totals).sort_by_label(), pending))
