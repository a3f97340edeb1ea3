"""The base of classifiers."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory, Estimator
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.classification.decision_scores import ClassScores
from dmlstats._solvers.classification.labels import (
    check_block_labels,
    check_single_label_column,
    compute_accuracy,
)
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block
from dmlstats._validation import is_in_range
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.linalg import ScoreOutput


class Classifier(ClassifierMixin, Estimator):
    """Computes predictions and probabilities from a score for each class.

    A subclass implements `_build_classifier_algorithm`, `_build_score_writer` and
    `_set_fitted_attributes`, which must call `_set_classes`.
    """

    _stored_fields = declare_fields(
        "classes_", target_name="_target_name", fitted_dtype="_fitted_dtype"
    )
    _target_type = "labels"
    classes_: np.ndarray
    # The defaults are for a model whose coefficients a user has assigned.
    _target_name: Any = None
    _fitted_dtype = "float64"

    @abstractmethod
    def _build_classifier_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        """Return the fit algorithm. Its blocks have the validated labels as their only key."""

    @abstractmethod
    def _build_score_writer(self) -> Callable[[Block, Array], None]:
        """Return a function that writes each row's class scores, for `ClassScores`."""

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict each row's class. Dask input gives a lazy result, with its partitions and index.

        For CuPy input the result is on the GPU if the classes are numbers.
        """
        data = self._create_dataset(X)
        return compute_output(data, self._build_predict_output(data), lambda: [self._target_name])

    @with_resource_parameters
    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_proba_output(data), self._list_class_names)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logs of `predict_proba`, accurate even where that rounds to 0."""
        return self._predict_per_class(X, ScoreOutput.LOG_PROBABILITIES)

    @with_resource_parameters
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, in one pass. The arguments are those of `fit`."""
        data = self._create_dataset_with_target(X, y, sample_weight)
        return data.run(self._build_score_algorithm(data))

    def _build_predict_output(self, data: Dataset) -> Output:
        return Output(
            self._build_class_scores().write_best_class,
            1,
            np.dtype(np.intp),
            True,
            self._class_labels,
        )

    def _build_proba_output(self, data: Dataset) -> Output:
        return self._build_per_class_output(data, ScoreOutput.PROBABILITIES)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        check_single_label_column(data)
        return partial(_score_accuracy, self._build_class_scores())

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return add_label_checks(data, self._build_classifier_algorithm(data))

    def _build_class_scores(self) -> ClassScores:
        return ClassScores(self._build_score_writer(), self._class_labels)

    @with_resource_parameters
    def _predict_per_class(self, X: Any, output: ScoreOutput) -> Any:
        data = self._create_dataset(X)
        return compute_output(
            data, self._build_per_class_output(data, output), self._list_class_names
        )

    def _build_per_class_output(self, data: Dataset, output: ScoreOutput) -> Output:
        return Output(
            partial(self._build_class_scores().write_output, output),
            len(self.classes_),
            self._get_output_dtype(data),
        )

    def _list_class_names(self) -> list[str]:
        return list_class_names(self._class_labels)

    @property
    def _class_labels(self) -> np.ndarray:
        """`classes_` as an array, since a user may have assigned a list."""
        return np.asarray(self.classes_)

    def _get_output_dtype(self, data: Dataset) -> np.dtype:
        return np.result_type(data.reader.dtype, self._fitted_dtype)

    def _set_classes(self, data: Dataset, classes: pd.Index) -> None:
        target = data.reader.keys[0]
        labels = classes.to_numpy(copy=True)
        self.classes_ = labels.astype(str) if data.has_text_key else labels
        self._target_name = target.origin.names[0] if target.origin.names else None
        self._fitted_dtype = data.reader.dtype.name

    def _validate_priors(self, name: str) -> np.ndarray | None:
        if (priors := getattr(self, name)) is None:
            return None
        is_valid = np.ndim(priors) == 1 and is_in_range(priors) and np.any(priors)
        self._require_parameter(
            name, is_valid, "None, or a non-negative probability for each class"
        )
        return np.array(priors, np.float64)


class LinearClassifier(Classifier):
    """Its affine map gives the class scores, or for two classes the log-odds of the second."""

    _build_affine_map: Callable[[], Affine]

    def decision_function(self, X: Any) -> Any:
        """Return each class's score, or for two classes the log-odds of the second.

        For Dask input the result is lazy.
        """
        data = self._create_dataset(X)
        names = self._list_class_names() if len(self.classes_) > 2 else [self._target_name]
        return compute_output(data, self._build_decision_output(data), lambda: names)

    def _build_decision_output(self, data: Dataset) -> Output:
        affine = self._build_affine_map()
        return Output(
            affine, len(affine.bias), self._get_output_dtype(data), flat=len(affine.bias) == 1
        )

    def _build_score_writer(self) -> Affine:
        return self._build_affine_map()


def add_label_checks(data: Dataset, algorithm: AlgorithmFactory[Any]) -> AlgorithmFactory[Any]:
    """Return `algorithm` preceded by the checks that y holds class labels."""
    check_single_label_column(data)
    return partial(run_with_label_checks, algorithm)


def run_with_label_checks(algorithm: AlgorithmFactory[Any], rows: LazyRows) -> Algorithm[Any]:
    return algorithm(rows.map(check_block_labels))


def _score_accuracy(scores: ClassScores, rows: LazyRows) -> Algorithm[float]:
    return compute_accuracy((yield from rows.reduce(scores.summarize_agreement)))


def list_class_names(classes: np.ndarray) -> list[str]:
    """Return the labels of a lazy frame's column for each class. Parquet takes only text."""
    return list(map(str, classes.tolist()))
