"""Validation of class labels, and matching of labels from different sources."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._engine.inputs.column_ops import allocate_empty_panel
from dmlstats._engine.inputs.table_types import are_on_one_gpu
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.core.group_codes import align_group_indexes, remap_codes
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.counts.value_counts import ValueCounts
from dmlstats.devices.columns import Columns

MAX_CLASS_COUNT = 10_000
# Up to this class count, one confusion matrix is faster than two counts of single labels.
_MAX_CONFUSION_MATRIX_CLASSES = 64


def build_label_data(
    columns: Mapping[str, Any],
    weights: Any,
    weights_name: str = "sample_weight",
    X: Any = None,
    is_single_column: bool = True,
) -> Dataset:
    """Return a dataset whose keys are `columns`, of one column each if `is_single_column`."""
    for name, column in columns.items():
        if column is None:
            raise ValueError(f"{name} must hold a label for each row, got None.")
    data = Dataset.from_arguments(X, weights=weights, keys=columns, weights_name=weights_name)
    if is_single_column:
        check_single_label_column(data)
    return data


def read_keys_as_numbers(data: Dataset) -> Dataset:
    """Return data whose features are its first key, and whose targets are any second one."""
    first, *other_keys = data.reader.keys
    second = other_keys[0] if other_keys else None
    return replace(data, reader=replace(data.reader, X=first, y=second, keys=(), by_group=False))


def reduce_labels[T: Summary](data: Dataset, summarize: Callable[[Block], T]) -> T:
    """Return a summary of data that has only keys. It must not depend on the rows' order."""
    column_counts = [role.n_columns for role in data.reader.keys]
    if (
        column_counts in ([1], [1, 1])
        and data.reader.weights is None
        and are_on_one_gpu(data.tables)
    ):
        return read_keys_as_numbers(data).run(
            lambda rows: rows.map(_collapse_labels).reduce(summarize)
        )
    return data.run(partial(LazyRows.reduce, summarize=summarize))


def _collapse_labels(block: Block) -> Block:
    """Return a block whose keys are the feature and any target.

    If the device can count them in one kernel call, it has one weighted row for each combination.
    """
    columns = [panel[:, 0] for panel in block.columns.panels]
    names = [origin.describe(0, 1) for origin in block.origins]
    if (labels := block.device.count_combinations(columns)) is None:
        keys = tuple(map(partial(as_keys, device=block.device), columns, names))
        return replace(block, X=Columns((block.X.panels[0][:, :0],)), y=None, keys=keys)
    codes = labels.counts.nonzero()
    weights = labels.counts[codes].astype(np.float64)
    keys = tuple(map(Keys, codes, labels.values, names))
    no_features = Columns((np.empty((len(weights), 0)),))
    return replace(block, X=no_features, y=None, weights=weights, keys=keys)


def check_single_label_column(data: Dataset) -> None:
    for role in data.reader.keys:
        if role.n_columns != 1:
            raise ValueError(
                f"{role.origin.role} should be a 1d array, with one label per row, but it has "
                f"{role.n_columns} columns."
            )


def check_block_labels(block: Block, require_integers: bool = True) -> Block:
    """Return `block` after checking that its keys are valid labels."""
    for key in block.keys:
        location = describe_partition(block.partition)
        if key.has_missing_labels():
            raise ValueError(f"{key.name} has missing values, NaN{location}. Drop those rows.")
        values = key.values
        if values.dtype == object:
            values = np.array([value for value in values if isinstance(value, float)])
        is_checked = require_integers and values.dtype.kind == "f"
        if is_checked and np.isinf(values).any():
            raise ValueError(
                f"Input {key.name} contains infinity or a value too large for a class label"
                f"{location}. Drop those rows."
            )
        if is_checked and (is_fractional := values != values.round()).any():
            raise ValueError(
                f"Unknown label type: {key.name} is continuous, with values such as "
                f"{values[is_fractional.argmax()]}{location}, but class labels are required. "
                "Bin it, or use a regressor."
            )
        check_class_count(len(key.values))
    return block


def check_class_count(n_classes: int) -> None:
    if n_classes > MAX_CLASS_COUNT:
        raise ValueError(
            f"There are over {MAX_CLASS_COUNT:,} classes, which is the limit. If y is "
            "continuous, use a regressor."
        )


def check_label_list(labels: Any, name: str) -> pd.Index:
    """Return the parameter `name` as an index. It must list distinct labels, none missing."""
    if np.ndim(labels) != 1 or len(labels) == 0:
        raise ValueError(f"{name} must list at least one label, got {labels!r:.80}.")
    index = pd.Index(labels.tolist() if hasattr(labels, "tolist") else labels)
    if not index.is_unique or index.hasnans:
        raise ValueError(
            f"Parameter {name!r} must be unique: list distinct labels, none missing, got "
            f"{labels!r:.80}."
        )
    return index


def merge_labels(*labels: Any) -> tuple[pd.Index, list[np.ndarray]]:
    """Return the sorted union of some labels, and each argument's indices in it. True equals 1."""
    arrays = [np.asarray(values) for values in labels]
    if all(array.dtype.kind in "biuf" for array in arrays):
        union = np.unique(np.concatenate(arrays))
        if union.dtype == np.float64 and (np.abs(union) >= 2**53).any():
            # Signed and unsigned integers are promoted to float64, which merges large values.
            arrays = [array.astype(object) for array in arrays]
            union = np.unique(np.concatenate(arrays))
        return pd.Index(union), [union.searchsorted(array) for array in arrays]
    examples = [array[:1].tolist()[0] for array in arrays if len(array)]
    if any(isinstance(x, str) for x in examples) and any(isinstance(x, Real) for x in examples):
        raise ValueError(
            f"Mix of label input types (string and number), such as {examples!r:.80}. Labels must "
            "be of one kind."
        )
    return align_group_indexes([pd.Index(array, tupleize_cols=False) for array in arrays])


def get_label_indices(labels: Any, queries: Any) -> np.ndarray:
    """Return the index in `labels` of each of `queries`, or -1."""
    union, (label_codes, query_codes) = merge_labels(labels, queries)
    indices = np.full(len(union), -1)
    indices[label_codes] = np.arange(len(label_codes))
    return indices[query_codes]


def get_class_indices(classes: Any, labels: np.ndarray, name: str) -> np.ndarray:
    """Return each label's index in a fitted model's `classes`. An error names them `name`."""
    if ((indices := get_label_indices(classes, labels)) < 0).any():
        raise ValueError(
            f"{name} has previously unseen labels, {labels[indices < 0].tolist()!r:.200}. The "
            f"model's classes are {classes.tolist()!r:.200}."
        )
    return indices


def count_class_rows(block: Block) -> SummaryTuple:
    """Return the `ValueCounts` of each key, without weights: a class of weight 0 is still one."""
    block = replace(check_block_labels(block), weights=None)
    return SummaryTuple(tuple(ValueCounts.from_block(key, block) for key in block.keys))


def sum_label_weights(block: Block) -> GroupSums:
    no_features = Columns((allocate_empty_panel(block.X),))
    return GroupSums.from_block(check_block_labels(replace(block, X=no_features)))


def summarize_agreement(block: Block) -> GroupSums:
    """Return each label's weight in the first key, in the second, and in both at once."""
    device, (true, predicted) = block.device, check_block_labels(block).keys
    labels, indices = merge_labels(true.values, predicted.values)
    true_codes, predicted_codes = (
        remap_codes(key.codes, mapping, device)
        for key, mapping in zip(block.keys, indices, strict=True)
    )
    if (k := len(labels)) <= _MAX_CONFUSION_MATRIX_CLASSES:
        pair_codes = true_codes * k
        pair_codes += predicted_codes
        matrix = device.sum_group_weights(pair_codes, k**2, block.weights).reshape(k, k)
        return GroupSums(labels, np.stack([matrix.sum(1), matrix.sum(0), matrix.diagonal()]).T)
    outcomes = 2 * true_codes + (true_codes == predicted_codes)
    incorrect, correct = device.sum_group_weights(outcomes, 2 * k, block.weights).reshape(k, 2).T
    predicted_weights = device.sum_group_weights(predicted_codes, k, block.weights)
    return GroupSums(labels, np.column_stack([incorrect + correct, predicted_weights, correct]))


def compute_accuracy(agreement: GroupSums, normalize: bool = True) -> float:
    weight, _, correct_weight = agreement.totals.sum(axis=0)
    return float(correct_weight / weight if normalize else correct_weight)


def check_classes(classes: pd.Index, weights: np.ndarray) -> None:
    """Raise unless at least 2 classes have weight, and there are at most `MAX_CLASS_COUNT`."""
    check_class_count(len(classes))
    if (weights > 0).sum() < 2:
        raise ValueError(
            "A classifier needs rows of at least 2 classes, but y has only one class: "
            f"{classes[weights > 0].tolist()[0]!r}."
        )


def compute_class_priors(priors: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """Return `priors` or, if that is None, each class's fraction of the weight."""
    if priors is not None and len(priors) != len(weights):
        raise ValueError(
            f"Number of priors must match number of classes, but there are {len(priors)} priors "
            f"and {len(weights)} classes."
        )
    return weights / weights.sum() if priors is None else priors
