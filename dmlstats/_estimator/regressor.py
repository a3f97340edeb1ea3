"""The base of regressors."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import DataConversionWarning

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory, Estimator, replace_features
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.statistics.regression_errors import compute_r_squared_terms
from dmlstats._warnings import warn


class Regressor(RegressorMixin, Estimator):
    """Provides `predict` and `score` to a subclass that implements `_build_predict_output`."""

    _stored_fields = declare_fields(target_names="_target_names")
    _target_type = "numbers"

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict the targets. Dask input gives a lazy result, with its partitions and index."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_predict_output(data), lambda: self._target_names)

    @with_resource_parameters
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the targets, in one pass. The arguments are those of `fit`."""
        data = self._create_dataset_with_target(X, y, sample_weight)
        return data.run(self._build_score_algorithm(data))

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        output = replace(self._build_predict_output(data), dtype=np.dtype(np.float64))
        return partial(score_r_squared, output)

    def _set_input_attributes(self, data: Dataset) -> None:
        super()._set_input_attributes(data)
        assert data.reader.y is not None
        default_names = [None] if data.has_flat_target else range(data.reader.y.n_columns)
        self._target_names: list[Any] = list(data.reader.y.origin.names or default_names)


def check_single_target(data: Dataset) -> None:
    if data.reader.y and (column_count := data.reader.y.n_columns) > 1:
        raise ValueError(
            f"y should be a 1d array, with one value per row, but it has {column_count} columns."
        )


def warn_if_column_target(data: Dataset) -> None:
    if not data.has_flat_target:
        warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning)


def score_r_squared(output: Output, rows: LazyRows) -> Algorithm[float]:
    predicted = rows.map(
        partial(replace_features, output), n_features=output.n_columns, sparse=False
    )
    return (yield from compute_r_squared_terms(predicted)).compute_mean_score()
