"""The parameters `monotonic_cst` and `interaction_cst` of tree models."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._validation import is_integer, make_parameter_error

_SIGNS = -1, 0, 1
_MAX_PATH_FEATURES = {"no_interactions": 1, "pairwise": 2}
_MAX_REPORTED_NAMES = 5


def parse_monotonic_signs(
    estimator: Any, features: Selection, categorical_features: np.ndarray
) -> np.ndarray:
    """Return the estimator's `monotonic_cst` as an int8 sign for each feature."""
    constraints = estimator.monotonic_cst
    if constraints is None:
        return np.zeros(features.n_columns, np.int8)
    if isinstance(constraints, Mapping):
        constraints = _order_by_name(constraints, features.origin.names, type(estimator).__name__)
    if (signs := np.asarray(constraints)).ndim == 0:
        raise make_parameter_error(estimator, "monotonic_cst", "None, an array or a dict")
    if unexpected := sorted({x for x in signs.ravel().tolist() if x not in _SIGNS}, key=str):
        raise ValueError(
            f"monotonic_cst must be an array-like of -1, 0 or 1. Observed values: {unexpected}."
        )
    if signs.shape != (features.n_columns,):
        raise ValueError(
            f"monotonic_cst has shape {signs.shape} but the input data X has "
            f"{features.n_columns} features."
        )
    if len(constrained := categorical_features[signs[categorical_features] != 0]):
        name = features.describe_column(None, int(constrained[0]))
        raise ValueError(
            f"Categorical features cannot have monotonic constraints, but monotonic_cst has one "
            f"for {name}."
        )
    return signs.astype(np.int8)


def _order_by_name(
    signs: Mapping[str, int], names: tuple[str, ...] | None, estimator_name: str
) -> list[int]:
    if names is None:
        raise ValueError(
            f"{estimator_name} was not fitted on data with feature names. Pass monotonic_cst as "
            "an integer array instead."
        )
    if unknown := sorted(set(signs) - set(names), key=str):
        reported = unknown[:_MAX_REPORTED_NAMES] + ["..."] * (len(unknown) > _MAX_REPORTED_NAMES)
        raise ValueError(
            f"monotonic_cst contains {len(unknown)} unexpected feature names: {reported}."
        )
    for name, sign in signs.items():
        if sign not in _SIGNS:
            raise ValueError(f"monotonic_cst[{name!r}] must be either -1, 0 or 1. Got {sign!r}.")
    return [signs.get(name, 0) for name in names]


def parse_interaction_groups(estimator: Any, feature_count: int) -> tuple[np.ndarray, int]:
    """Return `interaction_cst` as the `groups` and `max_path_features` of `FeatureRules`."""
    constraints, no_groups = estimator.interaction_cst, np.empty((0, feature_count), bool)
    if constraints is None:
        return no_groups, feature_count
    if isinstance(constraints, str) and constraints in _MAX_PATH_FEATURES:
        return no_groups, _MAX_PATH_FEATURES[constraints]
    if not isinstance(constraints, list | tuple):
        requirement = "None, 'pairwise', 'no_interactions', or a list of sets of feature indices"
        raise make_parameter_error(estimator, "interaction_cst", requirement)
    # The last group has the features that no other lists.
    groups = np.zeros((len(constraints) + 1, feature_count), bool)
    for mask, group in zip(groups, constraints, strict=False):
        if not np.iterable(group):
            raise ValueError(
                "Interaction constraints must be a sequence of tuples or lists, got "
                f"interaction_cst={constraints!r:.200}."
            )
        if not all(is_integer(index, 0) and index < feature_count for index in group):
            raise ValueError(
                "Interaction constraints must consist of integer indices in [0, n_features - 1] = "
                f"[0, {feature_count - 1}], specifying the position of features, but "
                f"interaction_cst has {group!r:.200}."
            )
        mask[list(group)] = True
    groups[-1] = ~groups.any(axis=0)
    return groups, feature_count
