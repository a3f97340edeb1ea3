"""Adapters that let "passthrough", frozen estimators and other libraries' estimators be steps.

An adapter acts as a dmlstats estimator. It is created for each use, and never stored.
"""

from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.arrow_conversion import convert_from_pandas
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import get_common_dtype
from dmlstats._estimator.base import AlgorithmFactory, Estimator
from dmlstats._estimator.fusion import get_step_tags
from dmlstats._estimator.transformer import (
    Step,
    build_step,
    get_column_dtypes,
    is_frame_output,
    match_columns,
)


def run_no_pass(rows: LazyRows) -> Algorithm[None]:
    yield from ()


class Adapter(Estimator):
    """A step whose fit reads no rows."""

    _accepts_raw_columns: Any = True

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return run_no_pass

    def _set_fitted_attributes(self, data: Dataset, result: Any) -> None:
        """Do nothing, since there is no result."""

    def transform(self, data: Dataset) -> Any:
        step = self._build_step(data.get_schema())
        result = step.compute_transform(data, lambda: step.output_names)
        if step.is_frame and isinstance(result, np.ndarray):
            X = data.tables[0]
            index = X.index if isinstance(X, pd.DataFrame) else None
            result = pd.DataFrame(result, index, step.output_names)
        is_requested = is_frame_output(self.inner)
        return result if is_requested else convert_from_pandas(result, data.library)

    def __sklearn_tags__(self) -> Tags:
        return super().__sklearn_tags__() if self.inner is None else get_step_tags(self.inner)


class PassthroughAdapter(Adapter):
    _accepts_sparse = _accepts_nan = True

    def _build_step(self, data: Dataset) -> Step:
        features, sparse = data.reader.X, data.rows.sparse
        return Step(
            attrgetter("X"), features.n_columns, get_common_dtype(get_column_dtypes(data)),
            features.origin.names, features.dtypes, nonzeros_per_row=0 if sparse else None,
            is_sparse=sparse, is_frame=features.is_frame,
        )  # fmt: skip


class InputAdapter(PassthroughAdapter):
    """Presents a table as an earlier step's output, whose columns have `names` if it has none."""

    def __init__(self, names: tuple[str, ...] | None, is_vector: bool) -> None:
        super().__init__(None)
        self.names = names
        self.is_vector = is_vector

    def _build_step(self, data: Dataset) -> Step:
        step = super()._build_step(data)
        return replace(step, names=step.names or self.names, is_vector=self.is_vector)


class FrozenAdapter(Adapter):
    """A fitted dmlstats estimator inside a `FrozenEstimator`."""

    def _check_parameters(self) -> None:
        check_is_fitted(self.inner.estimator)

    @property
    def _target_types(self) -> set[str | None]:
        return {None} if hasattr(self.inner, "transform") else self.inner.estimator._target_types

    @property
    def _accepts_offset(self) -> bool:
        return self.inner.estimator._accepts_offset

    def _get_vectorizer(self) -> Any:
        return self.inner.estimator._get_vectorizer()

    def _get_feature_schema(self) -> FeatureSchema:
        return self.inner.estimator._get_feature_schema()

    def _build_step(self, data: Dataset) -> Step:
        return build_step(self.inner.estimator, replace(data, is_cross_fitted=False))

    def _get_score_consumers(self) -> list[Any]:
        return self.inner.estimator._get_score_consumers()

    def _get_final_estimator(self, data: Dataset) -> tuple[Estimator, Dataset]:
        data = match_columns(self.inner.estimator, replace(data, is_cross_fitted=False))
        return self.inner.estimator._get_final_estimator(data)
