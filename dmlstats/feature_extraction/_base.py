"""The bases of the transformers whose result is always sparse."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import get_column_labels
from dmlstats._engine.operations.row_outputs import compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.step_adapters import run_no_pass
from dmlstats._estimator.transformer import Step, Transformer
from dmlstats._solvers.text.documents import as_document_table, is_table
from dmlstats._validation import check_flags, is_integer

_MAX_COLUMN_COUNT = 2**31 - 1


class SparseTransformer(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Its `_build_transform_output` returns a `SparseOutput`, so it has no `set_output`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options | {"auto_wrap_output_keys": None})

    def _apply_output_setting(self, X: Any, compute_result: Callable[[], Any]) -> Any:
        return compute_result()

    def _transform(self, data: Dataset) -> Any:
        return compute_output(data, self._build_transform_output(data), list)

    def _build_step(self, data: Dataset) -> Step:
        return replace(super()._build_step(data), is_frame=False)


class DocumentTransformer(SparseTransformer):
    """Its X is a column of documents, or an iterable of them. It has no `n_features_in_`."""

    _accepts_raw_columns = True
    dtype: Any

    def _get_vectorizer(self) -> Self:
        return self

    def _as_document_table(self, X: Any) -> Any:
        return as_document_table(X)

    def _check_parameters(self) -> None:
        try:
            dtype = np.dtype(self.dtype)
        except TypeError:
            dtype = np.dtype(object)
        self._require_parameter(
            "dtype",
            dtype.kind in "biu" or dtype in (np.float32, np.float64),
            "bool, an integer type, float32 or float64",
        )

    def _check_documents(self, data: Dataset) -> None:
        features = data.reader.X
        if features.n_columns != 1:
            names = f": {list(features.origin.names)!r:.200}" if features.origin.names else ""
            raise ValueError(
                f"{type(self).__name__} takes one column of documents, but X has "
                f"{features.n_columns} columns{names}. Pass one, or select it by name in a "
                "ColumnTransformer."
            )

    def _set_input_attributes(self, data: Dataset) -> None:
        super()._set_input_attributes(data)
        for name in "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)

    def _get_feature_schema(self) -> Any:
        """Return the schema that selects the fitted columns from a frame, if they had names."""
        check_is_fitted(self)
        if (names := self._column_names) is None or self._has_derived_names:
            return None
        return FeatureSchema(type(self).__name__, len(names), names)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags


class HashingTransformer(DocumentTransformer):
    """Its columns are hashes, so a fit reads no rows and is optional."""

    n_features: int
    alternate_sign: bool

    def fit(self, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """Check the parameters, without reading X. Of a frame, note which columns to transform.

        A column that `y` or `sample_weight` names is not one of them.
        """
        if isinstance(X, str) or is_table(X):
            X = self._as_document_table(X)
        is_frame = get_column_labels(X) is not None
        tables = (X, y, sample_weight) if is_frame else (np.empty(1, object), None, None)
        return self._run_fit(self._build_fit_algorithm, *tables)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Do `fit`, then `transform`."""
        return super().fit_transform(self._as_document_table(X), y, sample_weight)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "alternate_sign")
        self._require_parameter(
            "n_features",
            is_integer(self.n_features) and self.n_features <= _MAX_COLUMN_COUNT,
            f"an integer in [1, {_MAX_COLUMN_COUNT}]",
        )

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[None]:
        self._check_documents(data)
        return run_no_pass

    def _set_fitted_attributes(self, data: Dataset, result: None) -> None:
        """Do nothing, since there is no result."""

    def _get_step_names(self) -> None:
        return None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
