"""Finds the input features that a model treats as labels, which cannot be interpolated."""

from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

# For each column, the model's input feature that it holds, or None for a derived column.
type Sources = list[int | None]


def find_label_features(model: Any, feature_count: int) -> set[int]:
    labels: set[int | None] = set()
    _trace_columns(model, list(range(feature_count)), labels)
    return {index for index in labels if index is not None}


def _trace_columns(step: Any, sources: Sources, labels: set[int | None]) -> Sources:
    """Add the features that `step` treats as labels to `labels`. Return its outputs' sources.

    The result is empty if they are unknown.
    """
    if not sources or step is None or isinstance(step, str):
        return [] if step == "drop" else sources
    if isinstance(step, FrozenEstimator):
        return _trace_columns(step.estimator, sources, labels)
    if hasattr(step, "steps"):
        for _, member in step.steps:
            sources = _trace_columns(member, sources, labels)
        return sources
    if hasattr(step, "transformers_"):
        return _trace_branches(step, sources, labels)
    members = [member for _, member in getattr(step, "transformer_list", ())]
    members += [member.estimator for member in getattr(step, "calibrated_classifiers_", ())]
    members += [getattr(step, name, None) for name in ("best_estimator_", "regressor_")]
    for member in members:
        _trace_columns(member, sources, labels)
    if hasattr(step, "categories_"):
        labels.update(sources)
    mask = getattr(step, "is_categorical_", None)
    indices = *getattr(step, "_label_indices", ()), *np.flatnonzero([] if mask is None else mask)
    labels.update(sources[index] for index in indices)
    if getattr(step, "func", True) is None:  # The identity `FunctionTransformer`.
        return sources
    if not hasattr(step, "get_feature_names_out") or any(m is not None for m in members):
        return []
    source_by_name = dict(zip(_get_input_names(step, len(sources)), sources, strict=True))
    return [source_by_name.get(name) for name in step.get_feature_names_out()]


def _trace_branches(step: Any, sources: Sources, labels: set[int | None]) -> Sources:
    indices_by_name = getattr(step, "_column_indices", None) or step._transformer_to_input_indices
    outputs: Sources = []
    for name, member, _ in step.transformers_:
        selected = [sources[index] for index in indices_by_name[name] or ()]
        span = step.output_indices_[name]
        outputs += _trace_columns(member, selected, labels) or [None] * (span.stop - span.start)
    return outputs


def _get_input_names(step: Any, column_count: int) -> Any:
    return getattr(step, "feature_names_in_", [f"x{j}" for j in range(column_count)])
