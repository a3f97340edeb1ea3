"""The base of regressors for which some columns of X hold labels."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.regressor import (
    Regressor,
    check_single_target,
    score_r_squared,
    warn_if_column_target,
)
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.linear.label_columns import extract_label_columns
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_options, is_integer
from dmlstats.linear_model._ols_inference import WEIGHT_TYPES


class LabeledRegressor(Regressor):
    """The parameter named `_label_parameter` selects the columns of labels. It has one target."""

    _stored_fields = declare_fields(label_indices="_label_indices")
    _accepts_raw_columns = True
    _label_parameter: ClassVar[str]
    handle_unknown: str
    weight_type: str

    def _list_label_columns(self) -> list[Any]:
        columns = getattr(self, self._label_parameter)
        return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]

    def _check_parameters(self) -> None:
        columns = self._list_label_columns()
        self._require_parameter(
            self._label_parameter,
            columns and all(isinstance(item, str) or is_integer(item, 0) for item in columns),
            "a column name or index, or a nonempty list of them",
        )
        check_options(self, weight_type=WEIGHT_TYPES, handle_unknown=("nan", "ignore", "error"))

    def _find_label_indices(self, data: Dataset) -> tuple[int, ...]:
        features, indices = data.reader.X, []
        names = features.origin.names or ()
        for column in self._list_label_columns():
            if str(column) in names:
                indices.append(names.index(str(column)))
            elif not isinstance(column, str) and column < features.n_columns:
                indices.append(int(column))
            else:
                raise ValueError(
                    f"{self._label_parameter} names column {column!r}, but X has "
                    + (
                        f"the features {list(names)!r:.300}."
                        if names
                        else f"{features.n_columns} feature(s) without names."
                    )
                )
        self._require_parameter(
            self._label_parameter, len(set(indices)) == len(indices), "distinct columns"
        )
        return tuple(indices)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        check_single_target(data)
        warn_if_column_target(data)
        return self._build_labeled_algorithm(self._find_label_indices(data))

    @abstractmethod
    def _build_labeled_algorithm(self, label_indices: tuple[int, ...]) -> AlgorithmFactory[Any]:
        """Return the fit algorithm, given the indices of the features that hold labels."""

    def _set_input_attributes(self, data: Dataset) -> None:
        super()._set_input_attributes(data)
        self._label_indices = self._find_label_indices(data)

    def _split_column_names(self) -> tuple[list[str], list[str]]:
        """Return the names of the columns of labels, and those of the other features."""
        names = self._column_names or [f"x{j}" for j in range(self.n_features_in_)]
        others = [name for j, name in enumerate(names) if j not in self._label_indices]
        return [names[j] for j in self._label_indices], others

    @abstractmethod
    def _build_writer(self, handle_unknown: str) -> Callable[[Block, np.ndarray], None]:
        """Return a function that predicts a block on the host, whose labels are its first keys."""

    def _build_output(self, handle_unknown: str) -> Output:
        output = Output(self._build_writer(handle_unknown), 1, np.dtype(np.float64), flat=True)
        return output.prepend_transforms((partial(extract_label_columns, self._label_indices),))

    def _build_predict_output(self, data: Dataset) -> Output:
        return self._build_output(self.handle_unknown)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        check_single_target(data)
        # The error for a NaN prediction would not name the label that caused it.
        output = self._build_output(
            "error" if self.handle_unknown == "nan" else self.handle_unknown
        )
        return partial(score_r_squared, output)
