"""Applies an estimator from another library to blocks, as a transformer or as a fitted model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host, panel_to_keys
from dmlstats._engine.inputs.column_selection import VectorSelection
from dmlstats._engine.inputs.table_types import get_common_dtype
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory, Estimator
from dmlstats._estimator.classifier import list_class_names
from dmlstats._estimator.external_method import ExternalMethod
from dmlstats._estimator.fusion import (
    get_step_tags,
    is_from_scikit_learn,
    is_passthrough,
    may_mix_rows,
    needs_fit,
    unfreeze_step,
)
from dmlstats._estimator.output_schema import (
    ObservedSchema,
    OutputSchema,
    find_output_names,
    get_recorded_schema,
    set_recorded_schema,
)
from dmlstats._estimator.regressor import score_r_squared
from dmlstats._estimator.stateless_steps import (
    check_state_after_table,
    check_stateless,
    create_stateful_error,
    fit_stateless,
)
from dmlstats._estimator.step_adapters import (
    Adapter,
    FrozenAdapter,
    PassthroughAdapter,
    run_no_pass,
)
from dmlstats._estimator.table_format import TableFormat
from dmlstats._estimator.transformer import (
    Step,
    get_column_dtypes,
    is_frame_output,
)
from dmlstats._solvers.classification.labels import compute_accuracy, summarize_agreement
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats.devices.columns import Array


def adapt_step(name: str, step: Any) -> Estimator:
    """Return `step`, or the adapter through which it acts as a dmlstats estimator."""
    if isinstance(step, Estimator):
        return step
    if is_passthrough(step):
        return PassthroughAdapter(None)
    if isinstance(unfreeze_step(step), Estimator):
        return FrozenAdapter(step)
    return ExternalAdapter(step, name)


class ExternalAdapter(Adapter):
    """An estimator from outside dmlstats. A fit requires it to be frozen or stateless."""

    def __init__(self, inner: Any, name: str = "") -> None:
        super().__init__(inner)
        self.name = name

    @property
    def _accepts_raw_columns(self) -> bool:
        tags = get_step_tags(self.inner)
        is_unknown = not is_from_scikit_learn(self.inner) or tags.requires_fit
        accepts_labels = tags.input_tags.string or tags.input_tags.categorical
        return is_unknown or tags.no_validation or accepts_labels

    @property
    def _target_types(self) -> set[str | None]:
        estimator_type = get_step_tags(self.inner).estimator_type or ""
        return {{"classifier": "labels", "regressor": "numbers"}.get(estimator_type)}

    def _check_parameters(self) -> None:
        if isinstance(self.inner, FrozenEstimator):
            check_is_fitted(self.inner)
        elif not hasattr(self.inner, "transform") or (
            needs_fit(self.inner) and is_from_scikit_learn(self.inner)
        ):
            raise create_stateful_error(self.name, self.inner)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[OutputSchema | None]:
        self._check_parameters()
        if not hasattr(self.inner, "transform"):
            return run_no_pass
        if is_untagged := needs_fit(self.inner):
            check_stateless(self.name, self.inner, self._bind_method(data).create_example())
        (fitted := clone(self))._fit_inner(data)  # Raises any error before the first pass.
        method = fitted._bind_method(data)
        # The columns that a function makes of text, as by splitting it, depend on the values.
        reads_text = method.may_mix_rows and get_common_dtype(get_column_dtypes(data)).kind == "O"
        if not (is_untagged or reads_text or method.find_example_schema() is None):
            return run_no_pass
        return partial(_observe_schema, partial(_summarize_output, self.name, method, is_untagged))

    def _set_fitted_attributes(self, data: Dataset, schema: OutputSchema | None) -> None:
        self._fit_inner(data)
        set_recorded_schema(self.inner, schema)

    def _fit_inner(self, data: Dataset) -> None:
        if not isinstance(self.inner, FrozenEstimator):
            vars(self.inner).pop("feature_names_in_", None)
            fit_stateless(self.inner, self._bind_method(data).create_example())

    def _bind_method(self, data: Dataset, name: str = "transform") -> ExternalMethod:
        features, tags = data.reader.X, get_step_tags(self.inner)
        labels: Any = tuple(getattr(self.inner, "feature_names_in_", ())) or None
        if features.is_frame or data.rows.sparse:
            labels = features.labels if features.is_frame else None
        input_format = TableFormat(get_column_dtypes(data), labels, data.rows.sparse)
        is_vector = features.n_columns == 1 and not tags.input_tags.two_d_array
        if isinstance(features, VectorSelection) and not hasattr(self.inner, "feature_names_in_"):
            is_vector = is_vector or may_mix_rows(self.inner) or tags.no_validation
        return ExternalMethod(
            self.inner, name, input_format, is_vector, may_mix_rows(self.inner), data.library
        )

    def _build_step(self, data: Dataset, method_name: str = "transform") -> Step:
        method, input_names = self._bind_method(data, method_name), data.reader.X.origin.names
        schema = self._find_schema(method)
        count, dtypes, sparse = schema.column_count, schema.column_dtypes, schema.is_sparse
        return Step(
            replace(method, schema=schema), count, get_common_dtype(dtypes),
            schema.names or find_output_names(self.inner, input_names, count), dtypes,
            nonzeros_per_row=0 if sparse else None, is_sparse=sparse,
            is_frame=schema.names is not None or is_frame_output(self.inner),
            max_output_width=0 if sparse else count, needs_whole_table=method.may_mix_rows,
            is_vector=schema.is_vector,
        )  # fmt: skip

    def _find_schema(self, method: ExternalMethod) -> OutputSchema:
        recorded = get_recorded_schema(self.inner) if method.name == "transform" else None
        if recorded and get_common_dtype(method.input_format.dtypes).kind == "O":
            return recorded
        # The example has this input's dtypes, which may differ from those of the fit.
        example = method.find_example_schema()
        if example and (recorded is None or recorded.column_count == example.column_count):
            return example
        if recorded:
            return recorded
        if "transform" not in method.name:
            return self._get_default_schema(method.name)
        with suppress(AttributeError):
            return OutputSchema(len(self.inner.get_feature_names_out()), (np.dtype(np.float64),))
        raise ValueError(
            f"{method.description} fails on an example row, so its columns are unknown. Fit the "
            "pipeline first, which observes them."
        )

    def _get_default_schema(self, method_name: str) -> OutputSchema:
        """Return the schema of a prediction by scikit-learn's conventions, for one target."""
        classes = self._get_classes()
        if method_name == "predict" and len(classes):
            return OutputSchema(1, (classes.dtype,), is_vector=True)
        is_per_class = "proba" in method_name or (
            method_name == "decision_function" and len(classes) > 2
        )
        count = max(len(classes), 1) if is_per_class else 1
        return OutputSchema(count, (np.dtype(np.float64),), is_vector=not is_per_class)

    def predict(self, data: Dataset) -> Any:
        return self._compute_result(data, self._build_predict_output(data))

    def predict_proba(self, data: Dataset) -> Any:
        return self._compute_result(data, self._build_proba_output(data))

    def predict_log_proba(self, data: Dataset) -> Any:
        return self._compute_result(data, self._build_method_output(data, "predict_log_proba"))

    def decision_function(self, data: Dataset) -> Any:
        return self._compute_result(data, self._build_decision_output(data))

    def score_samples(self, data: Dataset) -> Any:
        return self._compute_result(data, self._build_method_output(data, "score_samples"))

    def _compute_result(self, data: Dataset, output: Output) -> Any:
        names: list[Any] = [None] if output.flat else list(map(str, range(output.n_columns)))
        if not output.flat and len(classes := self._get_classes()) == output.n_columns:
            names = list_class_names(classes)
        return compute_output(data, output, lambda: names)

    def _get_classes(self) -> np.ndarray:
        """Return the classes of a classifier with one target, and otherwise an empty array."""
        classes = getattr(self.inner, "classes_", None) if is_classifier(self.inner) else None
        return classes if isinstance(classes, np.ndarray) else np.empty(0)

    def _build_predict_output(self, data: Dataset) -> Output:
        if not len(classes := self._get_classes()):
            return self._build_method_output(data, "predict")
        write = partial(_write_class_indices, self._build_step(data, "predict"), pd.Index(classes))
        return Output(write, 1, np.dtype(np.intp), True, classes)

    def _build_proba_output(self, data: Dataset) -> Output:
        return self._build_method_output(data, "predict_proba")

    def _build_decision_output(self, data: Dataset) -> Output:
        return self._build_method_output(data, "decision_function")

    def _build_method_output(self, data: Dataset, method_name: str) -> Output:
        step = self._build_step(data, method_name)
        dtype = step.dtype if step.dtype.kind in "biuf" else np.dtype(np.float64)
        return Output(step._write_result, step.n_columns, dtype, flat=step.is_vector)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        model = unfreeze_step(self.inner)
        while isinstance(model, Pipeline):
            model = unfreeze_step(model[-1])
        score, output = getattr(type(model), "score", None), self._build_predict_output(data)
        if score is RegressorMixin.score:
            return partial(score_r_squared, replace(output, dtype=np.dtype(np.float64)))
        if score is ClassifierMixin.score and output.labels is not None:
            return partial(score_accuracy, output)
        raise TypeError(
            f"{type(model).__name__}.score needs all the rows in memory. Pass the predictions to "
            "a function of dmlstats.metrics instead."
        )


def _observe_schema(
    summarize: Callable[[Block], ObservedSchema], rows: LazyRows
) -> Algorithm[OutputSchema | None]:
    return (yield from rows.expect_more_passes().reduce(summarize)).schema


def _summarize_output(
    name: str, method: ExternalMethod, is_untagged: bool, block: Block
) -> ObservedSchema:
    if block.X.n_rows == 0:
        return ObservedSchema(f"Step {name!r}", None)

    def read_table() -> Any:
        return method.prepare_input(method.input_format.convert_columns(block.X))

    if is_untagged:
        check_state_after_table(name, method.estimator, method.create_example(), read_table())
    schema = OutputSchema.from_output(method.estimator.transform(read_table()))
    return ObservedSchema(f"Step {name!r}", schema)


def _write_class_indices(step: Step, classes: pd.Index, block: Block, out: Array) -> None:
    predicted = move_to_host(step.apply_without_densifying(block))
    keys = panel_to_keys(predicted.X.panels[0], "the predictions", predicted)
    indices = np.append(classes.get_indexer(keys.index), -1)[keys.codes]
    if indices.min() < 0:
        raise ValueError(f"A prediction is not in classes_, {classes.tolist()!r:.200}.")
    out[:, 0] = block.device.to_device(indices)


def score_accuracy(output: Output, rows: LazyRows) -> Algorithm[float]:
    return compute_accuracy((yield from rows.reduce(partial(_summarize_predictions, output))))


def _summarize_predictions(output: Output, block: Block) -> GroupSums:
    assert output.labels is not None
    predicted = Keys(output.compute_block(block)[:, 0], output.labels, "the predictions")
    return summarize_agreement(replace(block, keys=(block.keys[0], predicted)))
