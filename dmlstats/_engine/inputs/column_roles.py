"""The roles of the arguments' columns: features, targets, offset, weights and keys."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.inputs.block_reader import BlockReader, check_weights
from dmlstats._engine.inputs.column_selection import Selection, VectorSelection
from dmlstats._engine.inputs.table_types import (
    Table,
    as_table,
    drop_missing_partitions,
    get_column_labels,
    get_float_dtype,
    get_known_row_count,
    is_labeled,
)
from dmlstats._settings import get_setting
from dmlstats._summaries.core.block import Origin
from dmlstats._warnings import warn


@dataclass(frozen=True)
class FeatureSchema:
    """The features that a fitted estimator needs. `names` are its frame's labels, as text.

    It does not use the features at `unused_indices`. With `has_derived_names`, the names came from
    the earlier steps of a pipeline, so a caller need not know them.
    """

    estimator_name: str
    feature_count: int
    names: Sequence[str] | None
    unused_indices: frozenset[int] = frozenset()
    has_derived_names: bool = False


def parse_column_names(X: Any, value: Any) -> list[Hashable] | None:
    """Return the column labels that `value` gives instead of data, or None if it is data."""
    if not isinstance(value, list | tuple):
        return [value] if isinstance(value, str | int | np.integer) else None
    if (labels := get_column_labels(X)) is None or not 0 < len(value) <= max(len(labels), 2):
        return None
    if not all(isinstance(item, str | int | tuple) for item in value):
        return None
    if isinstance(value, tuple) and value in set(labels):
        return [value]
    # Data has one value for each row and may repeat values, which may happen to be column names.
    conditions = set(labels).issuperset(value), len(value) != get_known_row_count(X)
    are_names = any(conditions) if all(isinstance(item, str) for item in value) else all(conditions)
    return list(value) if are_names and len(set(value)) == len(value) else None


def resolve_column(X: Any, value: Any, role: str) -> Any:
    """Return the columns of X that `value` names, or else `value` itself."""
    if (names := parse_column_names(X, value)) is None:
        return value
    _check_column_names(names, get_column_labels(X), role)
    return X[names] if isinstance(value, list) or names[1:] else X[names[0]]


def assign_roles(
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    keys: Mapping[str, Any],
    role_names: tuple[str, str, str],
    expected: FeatureSchema | None,
    ignore_y: bool,
    raw: bool,
) -> tuple[BlockReader, list[Table]]:
    """Return the distinct tables, X's first, and the reader that finds each role in them.

    `role_names` are the parameter names of X, y and the weights. With `keys`, X may be None: then
    there are no features.
    """
    X_name, y_name, weights_name = role_names
    X = None if X is None and keys else drop_missing_partitions(as_table(X, X_name))
    tables, labels, named_labels = [] if X is None else [X], get_column_labels(X), list[Hashable]()

    def select_role(value: Any, role: str, is_used: bool = True) -> Selection | None:
        if (names := parse_column_names(X, value)) is not None:
            named_labels.extend(_check_column_names(names, labels, role))
            return _select_labels(0, names, role) if is_used else None
        if value is None or not is_used:
            return None
        tables.append(drop_missing_partitions(as_table(value, role)))
        return _select_table(len(tables) - 1, tables[-1], role)

    def select_vector(value: Any, role: str) -> Selection | None:
        if (selection := select_role(value, role)) and (column_count := selection.n_columns) != 1:
            raise ValueError(f"{role} must be 1D, one value for each row, got {column_count}.")
        return selection

    key_columns = tuple(filter(None, (select_role(value, role) for role, value in keys.items())))
    targets, offset = select_role(y, y_name, not ignore_y), select_vector(offset, "offset")
    if is_scalar := isinstance(weights, Real):
        check_weights(np.array([float(weights)]), weights_name)
    weights = float(weights) if is_scalar else select_vector(weights, weights_name)
    features = Selection(0, (), 0, Origin("X", None)) if X is None else _select_table(0, X, X_name)
    if labels is not None and named_labels:
        check_unique_names(labels)
        feature_labels = [label for label in labels if label not in named_labels]
        features = _select_labels(0, feature_labels, X_name)
    if raw and X is not None and X.ndim == 1:  # Such as documents, which may have any name.
        features = VectorSelection(**vars(features))
    elif expected is not None:
        features = _match_columns(features, labels is not None, expected)
    for role in filter(None, (None if X is None else features, targets, *key_columns)):
        if role.n_columns == 0:
            row_count = "n" if is_labeled(tables[role.table]) else tables[role.table].shape[0]
            raise ValueError(
                f"{role.origin.role} has no columns: 0 feature(s) (shape=({row_count}, 0)) while a "
                "minimum of 1 is required."
            )
    if (device := get_setting("device")) not in ("auto", "cpu", "cuda"):
        raise ValueError(f"dmlstats.device must be 'auto', 'cpu' or 'cuda', got {device!r}.")
    dtypes = [np.dtype(np.float64)] if X is None else _get_feature_dtypes(X, features)
    if raw:
        features = replace(features, dtypes=tuple(dtypes) * (features.n_columns // len(dtypes)))
    options: dict[str, Any] = {"keys": key_columns, "device": device, "offset": offset}
    return BlockReader(features, targets, weights, get_float_dtype(dtypes), **options), tables


def _check_column_names(
    names: list[Hashable], labels: pd.Index | None, role: str
) -> list[Hashable]:
    if labels is None:
        raise ValueError(f"{role}={names[0]!r} names a column, but X is not a DataFrame.")
    for name in names:
        if name not in labels.to_flat_index():
            raise ValueError(
                f"{role} names column {name!r}, but X has only {_format_labels(labels)}."
            )
    return names


def check_unique_names(labels: Sequence[Hashable]) -> None:
    index = pd.Index(labels, tupleize_cols=False)
    if not index.is_unique:
        duplicates = _format_labels(index[index.duplicated()].unique())
        raise ValueError(f"Expected unique column names, but X repeats {duplicates}. Rename them.")


def _format_labels(labels: Sequence[Hashable], max_count: int = 12) -> str:
    suffix = f" and {len(labels) - max_count} more" if len(labels) > max_count else ""
    return ", ".join(map(repr, labels[:max_count])) + suffix


def _select_labels(table: int, labels: Sequence[Hashable], role: str) -> Selection:
    return Selection(table, tuple(labels), len(labels), Origin(role, tuple(map(str, labels))))


def _select_table(index: int, table: Table, role: str) -> Selection:
    labels = get_column_labels(table)
    if labels is not None:
        return _select_labels(index, labels.tolist(), role)
    if is_labeled(table) and table.name is not None:
        return _select_labels(index, [table.name], role)
    return Selection(index, None, table.shape[1] if table.ndim == 2 else 1, Origin(role, None))


def _has_default_names(names: Sequence[str] | None) -> bool:
    """Return whether `names` is None, or only the column numbers that pandas gives by default."""
    return names is None or all(name == str(i) for i, name in enumerate(names))


def _match_columns(features: Selection, is_frame: bool, expected: FeatureSchema) -> Selection:
    """Select the fitted columns by name if both sides have names, and by position otherwise."""
    names = features.origin.names if is_frame else None
    if names is not None and expected.names is not None and features.labels is not None:
        label_by_name = dict(zip(names, features.labels, strict=True))
        missing = [
            name
            for index, name in enumerate(expected.names)
            if name not in label_by_name and index not in expected.unused_indices
        ]
        if not missing:
            if len(label_by_name) < len(names):
                check_unique_names([name for name in names if name in expected.names])
            selection = _select_labels(
                0, [label_by_name.get(name, name) for name in expected.names], "X"
            )
            return (
                replace(selection, unused_indices=expected.unused_indices)
                if expected.unused_indices
                else selection
            )
        if not _has_default_names(names) and not _has_default_names(expected.names):
            raise ValueError(
                f"X lacks {_format_labels(missing)}, which {expected.estimator_name} was fitted "
                f"with. It has {_format_labels(names)}."
            )
    if features.n_columns != expected.feature_count:
        raise ValueError(
            f"X has {features.n_columns} features, but {expected.estimator_name} is expecting "
            f"{expected.feature_count} features as input."
        )
    if (
        not expected.has_derived_names
        and _has_default_names(names)
        and not _has_default_names(expected.names)
    ):
        warn(
            f"X does not have valid feature names, but {expected.estimator_name} was fitted with "
            "feature names. Columns are taken in order."
        )
    return features


def _get_feature_dtypes(table: Table, features: Selection) -> list[Any]:
    """Return the dtype of each feature of a frame, or the one dtype of any other table."""
    if get_column_labels(table) is None:
        if table.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: X has type {table.dtype}.")
        return [table.dtype]
    dtype_by_label = dict(zip(table.columns.tolist(), table.dtypes.tolist(), strict=True))
    return [dtype_by_label.get(label, np.dtype(bool)) for label in features.labels or ()]
