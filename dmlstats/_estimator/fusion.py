"""Decides which estimators run inside a pass, and which need their own public methods."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Tags, get_tags

from dmlstats._engine.inputs.table_types import is_lazy
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.callbacks import has_callbacks

_PUBLIC_METHODS = (
    "fit", "transform", "fit_transform", "predict", "predict_proba", "decision_function", "score",
)  # fmt: skip


def is_passthrough(step: Any) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def is_drop(step: Any) -> bool:
    return isinstance(step, str) and step == "drop"


def unfreeze_step(step: Any) -> Any:
    return step.estimator if isinstance(step, FrozenEstimator) else step


def is_external(step: Any) -> bool:
    """Return whether a step, frozen or not, is an object from outside dmlstats."""
    return not (isinstance(unfreeze_step(step), Estimator) or is_passthrough(step) or is_drop(step))


def is_native_estimator(estimator: Any) -> bool:
    """Return whether an estimator's algorithms do what its public methods do."""
    return isinstance(estimator, Estimator) and not any(
        name in vars(cls)
        for cls in type(estimator).__mro__
        if cls.__module__.partition(".")[0] not in ("dmlstats", "sklearn")
        for name in _PUBLIC_METHODS
    )


def is_fusable(estimator: Any, X: Any) -> bool:
    """Return whether an estimator, with all its steps, is fitted and applied to X inside passes."""
    if not is_native_estimator(estimator) or has_callbacks(estimator):
        return False
    return estimator._is_fusable(X) and has_fusable_steps(estimator, X)


def has_fusable_steps(estimator: Estimator, X: Any) -> bool:
    steps = estimator._list_steps() if hasattr(estimator, "_list_steps") else ()
    return all(is_fusable_step(step, X) for step in steps)


def is_fusable_step(step: Any, X: Any) -> bool:
    """Return whether a step of a composite, whose input is X, runs on blocks.

    An external step must on lazy input. In memory it does only if that cannot change its results.
    """
    if not is_external(step):
        return is_passthrough(step) or is_drop(step) or is_fusable(unfreeze_step(step), X)
    if is_lazy(X):
        return True
    if needs_fit(step) or not hasattr(step, "transform"):
        return False
    if hasattr(X, "__dlpack__") and not isinstance(X, np.ndarray):  # Such as an array on a GPU.
        return True
    is_row_function = not may_mix_rows(step) and get_step_tags(step).input_tags.two_d_array
    return is_row_function and len(getattr(X, "shape", ())) == 2


def get_step_tags(step: Any) -> Tags:
    """Return a step's tags, or the defaults for an object that has none."""
    has_tags = hasattr(step, "__sklearn_tags__") and not isinstance(step, type)
    return get_tags(step if has_tags else BaseEstimator())


def needs_fit(step: Any) -> bool:
    """Return whether a step is external, and is neither frozen nor tagged as stateless."""
    is_frozen = isinstance(step, FrozenEstimator)
    return is_external(step) and not is_frozen and get_step_tags(step).requires_fit


def is_from_scikit_learn(step: Any) -> bool:
    return type(step).__module__.startswith("sklearn.")


def may_mix_rows(step: Any) -> bool:
    """Return whether an estimator, or one inside it, runs code that may read whole columns."""
    step = unfreeze_step(step)
    if type(step) is FunctionTransformer:
        function = step.func
        return not (function is None or (isinstance(function, np.ufunc) and not function.signature))
    if not (is_from_scikit_learn(step) or is_native_estimator(step)):
        return True
    parameters = step.get_params().values()
    return any(may_mix_rows(value) for value in parameters if hasattr(value, "fit"))
