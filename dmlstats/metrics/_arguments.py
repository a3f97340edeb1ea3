"""The arguments that metrics share, and the evaluation of a metric inside another algorithm."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host, take_columns
from dmlstats._engine.inputs.table_types import as_table, get_column_labels, is_sparse
from dmlstats._solvers.classification.labels import check_single_label_column
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._warnings import warn
from dmlstats.devices.columns import Columns


@dataclass(frozen=True)
class PredictedRows:
    """Rows whose features are a model's results, and whose targets or first key are the truth.

    Predicted labels are indices into `classes`, and scores have a column for each class, or only
    for the second of two. A metric that gets this object as `y_true` returns an algorithm.
    """

    rows: LazyRows
    classes: Any

    def select_positive_scores(self, pos_label: Any) -> "PredictedRows":
        """Return these rows with only the scores of `pos_label`, if there are two classes."""
        if len(self.classes) != 2:
            return self
        is_first = pos_label is not None and pos_label == self.classes[0]
        select = partial(_select_class_scores, 0 if is_first else 1)
        return replace(self, rows=self.rows.map(select, n_features=1))


type MetricInput = Dataset | PredictedRows


def _select_class_scores(index: int, block: Block) -> Block:
    if block.X.n_columns == 2:
        return replace(block, X=take_columns(block.X, [index]))
    if index == 1:
        return block
    negated = Affine(np.zeros(1), -np.ones(1), np.zeros(1)).evaluate(block)
    return replace(block, X=Columns((negated,)))


def build_metric_algorithm(
    metric: Callable[..., Any], classes: Any, rows: LazyRows, **options: Any
) -> Algorithm[Any]:
    """Return the algorithm of a public `metric` with its keyword `options`. See `PredictedRows`."""
    return metric(PredictedRows(rows, classes), None, **options)


def evaluate_metric[T](
    source: MetricInput, algorithm: Callable[[LazyRows], Algorithm[T]], finish: Callable[[T], Any]
) -> Any:
    """Return `finish` of the algorithm's result, or for `PredictedRows` an algorithm that does.

    For a dataset, `finish` runs in the caller's process, so that its warnings reach the caller.
    """
    if isinstance(source, Dataset):
        return finish(source.run(algorithm))
    return _finish_algorithm(algorithm(source.rows), finish)


def _finish_algorithm[T](algorithm: Algorithm[T], finish: Callable[[T], Any]) -> Algorithm[Any]:
    return finish((yield from algorithm))


def warn_undefined(message: str) -> None:
    from sklearn.exceptions import UndefinedMetricWarning  # Slow to import.

    warn(message, UndefinedMetricWarning)


def convert_arguments(y_true: Any, predictions: Any, name: str) -> tuple[Any, Any]:
    """Return both as tables, or a list of labels could be parsed as the names of columns."""
    if y_true is None or predictions is None:
        raise ValueError(f"The metric needs both y_true and {name}, but one is None.")
    return _as_dense_table(y_true, "y_true"), _as_dense_table(predictions, name)


def _as_dense_table(data: Any, name: str) -> Any:
    """Do `as_table`, and convert a sparse indicator matrix."""
    if not (is_sparse(data) and data.ndim == 2 and data.shape[1] > 1):
        return as_table(data, name)
    nbytes = prod(data.shape) * data.dtype.itemsize
    check_memory_limit(nbytes, f"{name} as a dense matrix", "Score fewer rows or labels at a time.")
    return data.toarray()


def count_columns(table: Any) -> int:
    if (labels := get_column_labels(table)) is not None:
        return len(labels)
    return table.shape[1] if table.ndim == 2 else 1


def create_paired_dataset(y_true: Any, predictions: Any, name: str, sample_weight: Any) -> Dataset:
    """Return data whose features are the predictions, with a target for each."""
    y_true, predictions = convert_arguments(y_true, predictions, name)
    if (counts := (count_columns(y_true), count_columns(predictions)))[0] != counts[1]:
        raise ValueError(
            f"y_true and {name} have different number of output ({counts[0]}!={counts[1]})."
        )
    return Dataset.from_arguments(predictions, y_true, sample_weight, names=(name, "y_true"))


def create_score_dataset(
    y_true: Any, scores: Any, name: str, sample_weight: Any, allow_indicators: bool = False
) -> Dataset:
    """Return data whose features are the scores, and whose one key is the true labels.

    With `allow_indicators`, several columns in `y_true` become the targets instead.
    """
    y_true, scores = convert_arguments(y_true, scores, name)
    if allow_indicators and count_columns(y_true) > 1:
        return create_paired_dataset(y_true, scores, name, sample_weight)
    labels = {"y_true": y_true}
    data = Dataset.from_arguments(scores, weights=sample_weight, keys=labels, names=(name, "y"))
    check_single_label_column(data)
    return data


def has_indicators(source: MetricInput) -> bool:
    """Return whether a classification's truth is a column of 0 and 1 for each label."""
    return isinstance(source, Dataset) and not source.reader.keys


def read_indicators(columns: Columns, name: str) -> np.ndarray:
    """Return host columns of 0 and 1 as one boolean matrix."""
    for panel in columns.panels:
        if (is_invalid := (panel != 0) & (panel != 1)).any():
            raise ValueError(
                f"{name} has several columns, so it must be a multilabel indicator matrix of 0 "
                f"and 1, but it has the value {panel[is_invalid][0]}."
            )
    return np.hstack([panel != 0 for panel in columns.panels])


def sum_indicator_rows(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: LazyRows
) -> Algorithm[tuple[Any, float]]:
    """Return the weighted sum of each row's `function(indicators, features)`, and the weight."""
    sums = (yield from rows.reduce(partial(_sum_indicator_rows, function))).values
    return sums[1:].squeeze()[()], sums[0]


def _sum_indicator_rows(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], block: Block
) -> ArraySum:
    block = move_to_host(block)
    weights = block.download_weights(slice(None), block.X.n_rows)
    features, is_used = np.hstack(block.X.panels, dtype=np.float64), weights > 0
    if not np.isfinite(features).all():
        block.check_finite()
    results = function(read_indicators(block.targets, "y_true")[is_used], features[is_used])
    return ArraySum(np.append(weights.sum(), weights[is_used] @ results))


def check_column_order(source: MetricInput, classes: pd.Index, name: str) -> None:
    """Raise if the score columns are labeled with the classes, in another order than theirs."""
    if not isinstance(source, Dataset):
        return
    # A Dask DataFrame of probabilities has the classes' text as its labels.
    labels, expected = (list(map(str, x)) for x in (source.reader.X.labels or (), classes))
    keys: list[list[Any]] = [labels, expected]
    if classes.dtype.kind in "biuf":  # y_true may have 1.0 or True where the model had 1.
        with suppress(ValueError):
            keys = [[float({"False": 0, "True": 1}.get(x, x)) for x in texts] for texts in keys]
    if keys[0] != keys[1] and set(keys[0]) == set(keys[1]):
        raise ValueError(
            f"The columns of {name} must be in the order of the classes, {expected!r:.80}, but "
            f"they are {labels!r:.80}. Reorder them, or pass an array to pair them by position."
        )


def resolve_positive_label(labels: pd.Index, pos_label: Any) -> Any:
    """Return `pos_label`, whose default of 1 needs `labels` among 0 and 1, or −1 and 1."""
    present = set(labels.tolist())
    if pos_label is None and not (present <= {0, 1} or present <= {-1, 1}):
        raise ValueError(
            f"y_true takes value in {labels.tolist()!r:.80} and pos_label is not specified. Pass "
            "pos_label, or use the labels 0 and 1, or -1 and 1."
        )
    if pos_label is not None and len(labels) >= 2 and pos_label not in present:
        raise ValueError(
            f"pos_label={pos_label!r} is not a valid label. It should be one of "
            f"{labels.to_numpy()!s:.80}."
        )
    return 1 if pos_label is None else pos_label
