"""The arguments of metrics of probabilities, and their validation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.classification.labels import check_label_list, get_label_indices
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats._summaries.core.group_codes import align_group_indexes
from dmlstats._warnings import warn
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import run_eagerly
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    create_score_dataset,
    has_indicators,
    sum_indicator_rows,
)

UNNORMALIZED_WARNING = "The y_proba values do not sum to one. Pass probabilities."
_MAX_ROUNDING_PER_COLUMN = 0.005


def create_probability_input(
    y_true: Any, y_proba: Any, sample_weight: Any, labels: Any
) -> tuple[MetricInput, pd.Index | None]:
    """Return the rows to score, and the classes if they are known before a read."""
    if isinstance(y_true, PredictedRows):
        return y_true, pd.Index(y_true.classes)
    data = create_score_dataset(y_true, y_proba, "y_proba", sample_weight, allow_indicators=True)
    column_count = data.rows.n_features
    if labels is None or has_indicators(data):
        return data, None
    classes = align_group_indexes([listed_labels := check_label_list(labels, "labels")])[0]
    check_column_count(classes, max(column_count, 2), "labels")
    if not classes.equals(listed_labels):
        warn(f"labels is not sorted. The columns of y_proba are taken as {classes.tolist()}.")
    return data, classes


def sum_indicator_losses(
    data: Dataset, function: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[float, float]:
    """Do `sum_indicator_rows` for features that must be the probabilities of all the classes."""
    return data.run(lambda rows: sum_indicator_rows(function, rows.map(_check_probabilities)))


def _check_probabilities(block: Block) -> Block:
    if (block := move_to_host(block)).X.n_rows:
        check_probability_range(block, "y_proba")
        check_row_sums(block)
    return block


def check_column_count(classes: pd.Index, class_count: int, name: str) -> None:
    if len(classes) != class_count:
        raise ValueError(
            f"{name} and y_proba have a different number of classes: {len(classes)} and "
            f"{class_count}. Pass one label for each column as labels."
        )


def find_class_columns(classes: pd.Index, labels: pd.Index) -> np.ndarray:
    """Return the index in `classes` of each of the true `labels`."""
    columns = get_label_indices(classes, labels)
    if (columns < 0).any():
        raise ValueError(f"y_true has {labels[columns < 0].tolist()!r:.80}, which labels lacks.")
    return columns


@run_eagerly
def check_probability_range(block: Block, name: str) -> None:
    """Raise for a feature outside [0, 1]. This reads the block again."""
    block.check_finite()
    minima, maxima = block.device.compute_min_max(block.X, None)
    if minima.min() < 0 or maxima.max() > 1:
        raise ValueError(
            f"{name} must hold probabilities in [0, 1], but its values range from "
            f"{minima.min():g} to {maxima.max():g}{describe_partition(block.partition)}."
        )


def get_probabilities(block: Block) -> Array:
    """Return a float64 array with a column for each class."""
    if (column_count := block.X.n_columns) == 1:
        return Affine(np.zeros(1), np.array([[-1.0, 1.0]]), np.array([1.0, 0.0])).evaluate(block)
    zeros = np.zeros(column_count)
    return Affine(zeros, zeros + 1, zeros).evaluate(block)


def check_row_sums(block: Block) -> bool:
    """Return whether each row's sum is 1, and raise if not even rounding to 0.01 explains one."""
    column_count = block.X.n_columns
    excess = Affine(np.zeros(column_count), np.ones((column_count, 1)), -np.ones(1)).evaluate(block)
    worst = max(float(excess.min()), float(excess.max()), key=abs)
    if abs(worst) > _MAX_ROUNDING_PER_COLUMN * column_count + np.finfo(np.float32).eps:
        raise ValueError(
            f"Each row of y_proba must sum to 1, but one sums to {1 + worst:g}"
            f"{describe_partition(block.partition)}. Divide each row by its sum."
        )
    return bool(abs(worst) <= np.finfo(block.dtype).eps ** 0.5)
