"""Calls the public methods of a composite's steps on whole tables, as scikit-learn does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import narwhals
import numpy as np
from sklearn.utils.validation import has_fit_parameter

from dmlstats._engine.inputs.arrow_conversion import convert_from_pandas
from dmlstats._engine.inputs.column_roles import parse_column_names, resolve_column
from dmlstats._engine.inputs.table_types import as_table, is_dask, is_lazy
from dmlstats._estimator.fusion import is_external
from dmlstats._estimator.nested import requests_weights
from dmlstats._estimator.output_schema import OutputSchema, set_recorded_schema

# The keyword arguments for a step, by the name of its method.
type MethodArguments = Mapping[str, Mapping[str, Any]]
FIT_METHODS = "fit", "fit_transform", "fit_predict"


class NamedArray(np.ndarray):
    """An earlier step's output, whose columns a `ColumnTransformer` may select by these `names`."""

    names: tuple[str, ...]

    @classmethod
    def from_array(cls, array: Any, names: tuple[str, ...]) -> "NamedArray":
        view = array.view(cls)
        view.names = names
        return view


def split_named_columns(X: Any, columns: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return X without the columns that the values of `columns` name, and those values as data.

    Values that are None are left out. With X in memory, the others are in memory too.
    """
    X = as_table(X, "X") if is_lazy(X) and not is_dask(X) else X
    columns = {role: value for role, value in columns.items() if value is not None}
    if any(parse_column_names(X, value) for value in columns.values()):
        table = as_table(X, "X")
        labels = [name for value in columns.values() for name in parse_column_names(X, value) or ()]
        columns = {role: resolve_column(table, value, role) for role, value in columns.items()}
        X = _select_columns(X, [label for label in table.columns if label not in labels])
    if not is_lazy(X):
        columns = {role: v.compute() if is_dask(v) else v for role, v in columns.items()}
    return X, columns


def select_fitted_columns(X: Any, model: Any) -> Any:
    """Return the columns of a frame that a fit had, in its order. Return any other X unchanged."""
    names = model._column_names
    if names is not None and isinstance(X, dict):
        X = convert_from_pandas(as_table(X, "X"), model._library)
    elif names is not None and is_lazy(X):
        X = as_table(X, "X")
    if names is None or not hasattr(X, "columns"):
        return X
    labels = {str(label): label for label in getattr(X, "column_names", X.columns)}
    if list(labels) == names or not labels.keys() >= set(names):
        return X
    return _select_columns(X, [labels[name] for name in names])


def _select_columns(X: Any, labels: list[Any]) -> Any:
    if narwhals.dependencies.is_polars_dataframe(X) or narwhals.dependencies.is_pyarrow_table(X):
        return X.select(labels)
    return as_table(X, "X")[labels]


def get_weight_arguments(step: Any, sample_weight: Any, is_final_model: bool) -> dict[str, Any]:
    """Return the weights for a step's fit, unless it declines them or is a transformer without.

    A model always gets them, so that one that cannot use them raises.
    """
    if sample_weight is None or not requests_weights(step, "fit"):
        return {}
    takes_weights = is_final_model or has_fit_parameter(step, "sample_weight")
    return {"sample_weight": sample_weight} if takes_weights else {}


def fit_transform_step(step: Any, X: Any, y: Any, arguments: MethodArguments) -> Any:
    """Fit a transformer and return its output, whose schema an external one keeps for Dask."""
    if hasattr(step, "fit_transform"):
        output = step.fit_transform(X, y, **arguments.get("fit_transform", {}))
    else:
        step.fit(X, y, **arguments.get("fit", {}))
        output = step.transform(X, **arguments.get("transform", {}))
    if is_external(step):
        set_recorded_schema(step, None)
        with suppress(TypeError, ValueError):  # An output need not be a table.
            set_recorded_schema(step, OutputSchema.from_output(output))
    return output
