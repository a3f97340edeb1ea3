"""Metrics of predicted labels as a whole: accuracies, correlation and the confusion matrix."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import are_on_one_gpu, is_numpy_or_pandas
from dmlstats._solvers.classification.labels import (
    build_label_data,
    check_block_labels,
    check_class_count,
    check_label_list,
    get_label_indices,
    merge_labels,
    read_keys_as_numbers,
    reduce_labels,
)
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._validation import check_flag, check_option
from dmlstats._warnings import warn
from dmlstats.devices.arrays import pack_arrays
from dmlstats.metrics._agreement import Agreement, create_label_input, evaluate_agreement


def accuracy_score(
    y_true: Any, y_pred: Any, *, normalize: bool = True, sample_weight: Any = None
) -> float:
    """Return the fraction of rows whose label was predicted correctly.

    Parameters
    ----------
    y_true, y_pred : array, Series or Dask collection
        Labels of any type, one a row, paired by position. Multilabel input has a column of 0 and
        1 for each label, and a row is correct if all its columns are.
    normalize : bool, default=True
        If False, return the number of those rows, or their weight.
    sample_weight : array, Series or Dask collection, optional

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.accuracy_score(list("abba"), list("abaa"))
    0.75
    """
    check_flag(normalize, "normalize")
    source = create_label_input(y_true, y_pred, sample_weight)
    if not (isinstance(source, Dataset) and _has_integer_labels(source)):
        return evaluate_agreement(source, partial(_compute_accuracy, normalize))
    # Comparing integers that are read in place is much faster than encoding them.
    matches, weight = read_keys_as_numbers(source).reduce(_count_matches).values
    return float(matches / weight if normalize else matches)


def _has_integer_labels(data: Dataset) -> bool:
    dtypes = [getattr(data.tables[role.table], "dtype", None) for role in data.reader.keys]
    are_integers = bool(dtypes) and all(
        isinstance(dtype, np.dtype) and dtype.kind in "biu" and dtype.isnative for dtype in dtypes
    )
    return are_integers and (
        all(map(is_numpy_or_pandas, data.tables)) or are_on_one_gpu(data.tables)
    )


def _compute_accuracy(normalize: bool, agreement: Agreement) -> float:
    if agreement.row_counts is None or agreement.row_weights is None:
        weight, _, matches = agreement.totals.sum(axis=0)
    else:
        is_correct = np.ptp(agreement.row_counts, axis=1) == 0
        weight, matches = agreement.row_weights.sum(), agreement.row_weights[is_correct].sum()
    return float(matches / weight if normalize else matches)


def _count_matches(block: Block) -> ArraySum:
    true, predicted = (panel[:, 0] for panel in block.columns.panels)
    if "f" in (true.dtype.kind, predicted.dtype.kind):  # Missing values convert integers to floats.
        block.check_finite()
    matches = block.device.count_matches(true, predicted, block.weights)
    return ArraySum(pack_arrays([matches, block.sum_weights()]))


def _count_label_pairs(block: Block) -> GroupSums:
    return GroupSums.from_block(check_block_labels(block))


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    normalize: str | None = None,
) -> np.ndarray:
    """Return how often each true label, in the rows, was predicted as each label.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As for `accuracy_score`, with one label a row.
    labels : list, optional
        The labels to show, in order. The default is all that occur, sorted.
    normalize : {"true", "pred", "all"}, optional
        Normalizes each row, each column or the whole matrix to a sum of 1.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.confusion_matrix(list("abba"), list("abaa"))
    array([[2, 0],
           [1, 1]])
    """
    return compute_confusion_matrix(y_true, y_pred, labels, sample_weight, normalize)[1]


def compute_confusion_matrix(
    y_true: Any, y_pred: Any, labels: Any, sample_weight: Any, normalize: str | None
) -> tuple[pd.Index, np.ndarray]:
    """Return the labels of the `confusion_matrix`, and that matrix."""
    axes = {"true": 1, "pred": 0, "all": None}
    check_option(normalize, "normalize", (None, *axes))
    selected_labels = None if labels is None else check_label_list(labels, "labels")
    data = build_label_data({"y_true": y_true, "y_pred": y_pred}, sample_weight)
    pairs = reduce_labels(data, _count_label_pairs)
    selected_labels = (
        merge_labels(*pairs.groups.levels)[0] if selected_labels is None else selected_labels
    )
    check_class_count(len(selected_labels))
    rows, columns = (
        get_label_indices(selected_labels, level)[codes]
        for level, codes in zip(pairs.groups.levels, pairs.groups.codes, strict=True)
    )
    if (rows < 0).all():
        raise ValueError("At least one label specified must be in y_true.")
    is_selected = (rows >= 0) & (columns >= 0)
    if len(selected_labels) == 1 and labels is None:
        warn("A single label was found in the rows, so the matrix is 1 × 1. Pass all in labels.")
    weight_dtype = getattr(sample_weight, "dtype", None)
    is_integer = sample_weight is None or getattr(weight_dtype, "kind", "f") in "biu"
    is_integer &= bool(pairs.weight.sum() <= 2**53)
    matrix = np.zeros((len(selected_labels),) * 2, np.int64 if is_integer else np.float64)
    matrix[rows[is_selected], columns[is_selected]] = pairs.weight[is_selected]
    if normalize is None:
        return selected_labels, matrix
    totals = matrix.sum(axis=axes[normalize], keepdims=True)
    return selected_labels, matrix / np.where(totals > 0, totals, 1)


def balanced_accuracy_score(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, adjusted: bool = False
) -> float:
    """Return the mean of the recalls of the classes in `y_true`.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As for `accuracy_score`, with one label a row.
    adjusted : bool, default=False
        Whether to rescale the score so that random predictions get 0.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.balanced_accuracy_score([0, 0, 0, 1], [0, 0, 0, 0])
    0.5
    """
    check_flag(adjusted, "adjusted")
    source = create_label_input(y_true, y_pred, sample_weight, allow_indicators=False)
    return evaluate_agreement(source, partial(_compute_balanced_accuracy, adjusted))


def _compute_balanced_accuracy(adjusted: bool, agreement: Agreement) -> float:
    true, predicted, matches = agreement.totals.T
    if predicted[true == 0].any():
        warn("y_pred contains classes not in y_true")
    recalls = matches[true > 0] / true[true > 0]
    if not adjusted:
        return float(recalls.mean())
    return float((recalls.sum() - 1) / (len(recalls) - 1)) if len(recalls) > 1 else np.nan


def matthews_corrcoef(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the correlation of the one-hot true and predicted labels, or 0 if one is constant.

    The parameters are those of `accuracy_score`, with one label a row.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.matthews_corrcoef([0, 0, 1, 1], [1, 1, 0, 0])
    -1.0
    """
    source = create_label_input(y_true, y_pred, sample_weight, allow_indicators=False)
    return evaluate_agreement(source, _compute_matthews_correlation)


def _compute_matthews_correlation(agreement: Agreement) -> float:
    true, predicted, matches = agreement.totals.T
    if min(np.count_nonzero(true), np.count_nonzero(predicted)) < 2:
        return 0.0
    # Scaling by a power of two prevents overflow, and keeps counts exact.
    true, predicted, matches = np.ldexp([true, predicted, matches], -np.frexp(true.sum())[1])
    covariance = (matches * (true.sum() - true) - true * (predicted - matches)).sum()
    variances = [(weights * (weights.sum() - weights)).sum() for weights in (true, predicted)]
    return float(np.clip(covariance / np.sqrt(variances[0] * variances[1]), -1, 1))
