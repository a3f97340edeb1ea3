"""Verifies that an external transformer without a tag learns nothing from rows.

Either its `fit` reads only names and dtypes, or it reads rows and keeps nothing but the features'
names and count. In both cases, each block must then give it the state that an example row does.
"""

from copy import deepcopy
from typing import Any

import pandas as pd
from sklearn.base import clone

from dmlstats._engine.core.tokenize import compute_token
from dmlstats._estimator.fusion import needs_fit
from dmlstats._estimator.table_format import SchemaView, uses_only_schema

_ROW_INDEPENDENT_ATTRIBUTES = {"n_features_in_", "feature_names_in_", "_sklearn_output_config"}


def create_stateful_error(name: str, step: Any) -> TypeError:
    library = type(step).__module__.partition(".")[0]
    return TypeError(
        f"Step {name!r}, {type(step).__name__} from {library}, learns from the rows, so it cannot "
        "be fitted block by block. Use an estimator from dmlstats, pass data in memory, or fit "
        "the step beforehand and wrap it in sklearn.frozen.FrozenEstimator."
    )


def fit_stateless(step: Any, table: Any) -> Any:
    """Fit `step` in place, and return it. Unless it is tagged, reading the target raises."""
    step.fit(table, _create_unreadable_target() if needs_fit(step) else None)
    return step


def check_stateless(name: str, step: Any, example: Any) -> None:
    """Raise if a fit to the table `example` shows that `step` depends on its training rows."""

    def fit_to_schema(X: Any, y: Any) -> None:
        (fitted := clone(step, safe=False)).fit(X, y)
        deepcopy(fitted)  # Counts as a read, if the step has kept X or y.

    if uses_only_schema(fit_to_schema, example[:0], pd.Series([], dtype=float)):
        return
    unfitted = clone(step, safe=False)
    try:
        fitted = fit_stateless(deepcopy(unfitted), example)
    except Exception as error:  # It needs the target or more rows.
        raise create_stateful_error(name, step) from error
    parameters = unfitted.get_params(deep=False) if hasattr(unfitted, "get_params") else {}
    for attribute, value in vars(fitted).items():
        if attribute in _ROW_INDEPENDENT_ATTRIBUTES or ("fitted" in attribute and value is True):
            continue
        # Other rows could fill a container that the example leaves unchanged.
        is_container = attribute not in parameters and isinstance(value, list | dict | set)
        is_new = attribute not in vars(unfitted)
        if (
            is_new
            or is_container
            or compute_token(value) != compute_token(vars(unfitted)[attribute])
        ):
            raise create_stateful_error(name, step)


def check_state_after_table(name: str, step: Any, example: Any, table: Any) -> None:
    """Raise unless `step`, fitted to `table` and applied to it, has the state for `example`."""
    expected_token = _compute_state_token(fit_stateless(clone(step, safe=False), example))
    actual = clone(step, safe=False)
    if hasattr(actual, "fit_transform"):
        actual.fit_transform(table, _create_unreadable_target())
    else:
        fit_stateless(actual, table).transform(table)
    if _compute_state_token(actual) != expected_token:
        raise create_stateful_error(name, step)


def _compute_state_token(step: Any) -> Any:
    """Return a token of the step's attributes, and of the data attributes of a user's classes."""
    class_attributes = [
        value
        for cls in type(step).__mro__
        if cls.__module__.partition(".")[0] not in ("builtins", "sklearn")
        for name, value in vars(cls).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(value, "__get__"))
    ]
    return compute_token([vars(step), class_attributes])


def _create_unreadable_target() -> SchemaView:
    return SchemaView(pd.Series([], dtype=float), [])
