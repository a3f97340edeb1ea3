"""Runs a pipeline step by step, where a step needs its own public methods or its own arguments.

Consecutive steps that run on blocks still share their passes, as one inner pipeline. On Dask input
the tables between the stages are lazy.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import pipeline
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.inputs.table_types import as_table, is_labeled, is_lazy
from dmlstats._estimator.base import Estimator, roll_back_on_failure
from dmlstats._estimator.callbacks import has_callbacks
from dmlstats._estimator.composite import set_table_attributes
from dmlstats._estimator.eager_steps import (
    FIT_METHODS,
    MethodArguments,
    NamedArray,
    fit_transform_step,
    get_weight_arguments,
    select_fitted_columns,
    split_named_columns,
)
from dmlstats._estimator.fusion import is_external, is_fusable_step, is_passthrough
from dmlstats._estimator.nested import check_routing_enabled, get_requests, route_arguments
from dmlstats._estimator.output_schema import find_output_names, set_recorded_schema
from dmlstats._estimator.step_adapters import InputAdapter

# The arguments that the passes of a fit carry beside the rows.
_ROW_ARGUMENTS = {"sample_weight", "offset"}


def fit_sequentially(
    model: Any, method: str, X: Any, y: Any, sample_weight: Any, offset: Any, params: dict[str, Any]
) -> Any:
    """Return the result of the pipeline `model`'s fit method `method`."""
    model._check_steps()
    last_name, last = model.steps[-1]
    uses_routing = model._uses_routing(params)
    offset_key = "offset" if uses_routing else f"{last_name}__offset"
    params = params if offset is None else {offset_key: offset, **params}
    per_row = {key: params[key] for key in params if key.rpartition("__")[2] in _ROW_ARGUMENTS}
    X, columns = split_named_columns(X, {"y": y, "sample_weight": sample_weight, **per_row})
    y, sample_weight = columns.pop("y", None), columns.pop("sample_weight", None)
    offset, params = params.get(offset_key), params | columns
    if uses_routing and sample_weight is not None:
        params, sample_weight = params | {"sample_weight": sample_weight}, None
    has_table_options = uses_routing or model.memory is not None or model.verbose
    with roll_back_on_failure([model]):
        set_table_attributes(model, X)
        if has_callbacks(model) or (has_table_options and not is_lazy(X)):
            result = _fit_with_scikit_learn(model, method, X, y, sample_weight, params)
        else:
            arguments = (
                process_routing(model, method, **params)
                if uses_routing
                else _split_step_arguments(model, params)
            )
            runner = StageRunner(model, arguments)
            result = runner.fit(method, X, y, sample_weight, model.transform_input or ())
    if isinstance(offset, str) and hasattr(last, "_offset_name"):
        last._offset_name = offset  # Predictions read it from the same column.
    return result


def apply_sequentially(
    model: Any, method: str, X: Any, columns: dict[str, Any], params: dict[str, Any]
) -> Any:
    """Return the result of a fitted pipeline's `method`. `columns` are for the last step."""
    check_is_fitted(model)
    X, columns = split_named_columns(X, columns)
    X = select_fitted_columns(X, model)
    y = (columns.pop("y", None),) if method == "score" else ()
    if model._uses_routing(params):
        runner = StageRunner(model, process_routing(model, method, **columns, **params))
        return runner.apply(method, X, *y)
    if not method.startswith("predict"):
        check_routing_enabled(model, method, params)
    if method == "score":
        columns = route_arguments(model[-1], "score", columns)
    runner = StageRunner(model, {model.steps[-1][0]: {method: params}})
    return runner.apply(method, X, *y, **columns)


def _fit_with_scikit_learn(
    model: Any, method: str, X: Any, y: Any, sample_weight: Any, params: dict[str, Any]
) -> Any:
    """Use scikit-learn's own loop, which has the cache, the log, the callbacks and the router."""
    for name, step in model.steps:
        if is_external(step):
            if is_lazy(X):
                raise TypeError(
                    f"Step {name!r} is not from dmlstats, so a pipeline with callbacks would pass "
                    "it all the Dask input. Remove the callbacks, or pass data in memory."
                )
            set_recorded_schema(step, None)
        if not is_passthrough(step):
            weights = get_weight_arguments(step, sample_weight, not hasattr(step, "transform"))
            params = {f"{name}__{key}": value for key, value in weights.items()} | params
    return getattr(pipeline.Pipeline, method)(model, X, y, **params)


def _split_step_arguments(model: Any, params: dict[str, Any]) -> dict[str, MethodArguments]:
    arguments: dict[str, dict[str, Any]] = {}
    for key, value in params.items():
        name, _, parameter = key.partition("__")
        if not parameter or name not in model.named_steps:
            raise ValueError(
                f"Pipeline.fit does not accept the {key} parameter. Name a step's argument as "
                f"step__parameter, with one of the steps {list(model.named_steps)}."
            )
        arguments.setdefault(name, {})[parameter] = value
    return {name: dict.fromkeys(FIT_METHODS, values) for name, values in arguments.items()}


@dataclass(frozen=True)
class Stage:
    """The steps `names`, as one estimator. `is_fused` says that it is an inner pipeline."""

    names: list[str]
    estimator: Any
    is_fused: bool

    def prepare_input(self, X: Any) -> Any:
        """Return X, with two dimensions if the engine will read it."""
        if not (self.is_fused and is_vector(X)):
            return X
        return X.to_frame() if is_labeled(X) else as_table(X, "X")[:, None]


class StageRunner:
    """Divides a pipeline into stages, by the table that reaches each. It serves one call.

    `arguments` has the keyword arguments of the steps that have their own, by step and method.
    """

    def __init__(self, model: Any, arguments: Mapping[str, MethodArguments]) -> None:
        self.model, self.arguments = model, arguments
        self._pending = [(name, step) for name, step in model.steps if not is_passthrough(step)]
        self._input_names: tuple[str, ...] | None = None
        self._is_first = True
        # Not a user's subclass, whose constructor may differ.
        self._pipeline_class = next(
            cls for cls in type(model).__mro__ if cls.__module__ == __package__
        )

    def fit(
        self, method: str, X: Any, y: Any, sample_weight: Any, transform_input: Sequence[str]
    ) -> Any:
        """Fit every stage, and return the result of the last one's `method`."""
        fitted: list[Stage] = []
        while self._pending:
            stage = self._take_stage(X)
            is_last = not self._pending and not is_passthrough(self.model[-1])
            is_model = is_last and not hasattr(stage.estimator, "transform")
            weights = get_weight_arguments(stage.estimator, sample_weight, is_model)
            arguments = self._get_arguments(stage, weights, transform_input, fitted)
            table = stage.prepare_input(X)
            if (
                self._input_names
                and type(X) is np.ndarray
                and hasattr(stage.estimator, "_selects_by_name")
            ):
                table = NamedArray.from_array(X, self._input_names)
            if is_last and method != "fit_transform":
                return getattr(stage.estimator, method)(table, y, **arguments[method])
            output = fit_transform_step(stage.estimator, table, y, arguments)
            self._update_input_names(stage, X, output)
            X = output
            fitted.append(stage)
        return X

    def apply(self, method: str, X: Any, *arguments: Any, **options: Any) -> Any:
        """Transform X with all stages but the last, and return the result of that one's method."""
        while self._pending:
            stage = self._take_stage(X)
            step_arguments = self._get_step_arguments(stage.names[0])
            if not self._pending:
                call = getattr(stage.estimator, method)
                return call(
                    stage.prepare_input(X), *arguments, **options, **step_arguments.get(method, {})
                )
            X = stage.estimator.transform(
                stage.prepare_input(X), **step_arguments.get("transform", {})
            )
        return X

    def _get_step_arguments(self, name: str) -> MethodArguments:
        return self.arguments.get(name) or {}

    def _take_stage(self, X: Any) -> Stage:
        is_first, self._is_first = self._is_first, False
        steps = list(self._pop_fusable_steps(X))
        if not steps:
            name, step = self._pending.pop(0)
            if is_external(step) and is_lazy(X):
                raise TypeError(
                    f"Step {name!r} is not from dmlstats, so on Dask input it takes no arguments "
                    "of its own. Pass data in memory."
                )
            return Stage([name], step, False)
        names = [name for name, _ in steps]
        if not (is_first and isinstance(steps[0][1], Estimator)) or is_vector(X):
            adapter = InputAdapter(self._input_names, is_vector(X))
            steps.insert(0, (f"input of {names}", adapter))
        return Stage(names, self._pipeline_class(steps), True)

    def _pop_fusable_steps(self, X: Any) -> Iterator[tuple[str, Any]]:
        """Yield the next steps that share passes. One with its own weights shares none."""
        is_first = True
        while self._pending and is_fusable_step(self._pending[0][1], X):
            step_arguments = set().union(*self._get_step_arguments(self._pending[0][0]).values())
            is_routed = bool(get_requests(self._pending[0][1], "fit"))
            if step_arguments and (
                is_routed or not (is_first and step_arguments <= _ROW_ARGUMENTS)
            ):
                return
            yield self._pending.pop(0)
            if step_arguments:
                return
            is_first = False

    def _get_arguments(
        self,
        stage: Stage,
        weights: dict[str, Any],
        transform_input: Sequence[str],
        fitted: list[Stage],
    ) -> MethodArguments:
        def transform_table(table: Any) -> Any:
            if isinstance(table, tuple):
                return tuple(map(transform_table, table))
            for previous in fitted:
                table = previous.estimator.transform(previous.prepare_input(table))
            return table

        step_arguments = self._get_step_arguments(stage.names[0])
        tables = {
            name: transform_table(value)
            for name, value in step_arguments.get("fit", {}).items()
            if name in transform_input
        }
        arguments = {
            method: {**weights, **step_arguments.get(method, {}), **tables}
            for method in FIT_METHODS
        }
        return {**arguments, "transform": step_arguments.get("transform", {})}

    def _update_input_names(self, stage: Stage, X: Any, output: Any) -> None:
        """Keep the names of an array's columns, for the next steps that run on blocks."""
        names = tuple(map(str, X.columns)) if isinstance(X, pd.DataFrame) else self._input_names
        self._input_names = None
        if len(getattr(output, "shape", ())) == 2 and not hasattr(output, "columns"):
            self._input_names = find_output_names(stage.estimator, names, output.shape[1])


def is_vector(X: Any) -> bool:
    return len(getattr(X, "shape", ())) == 1
