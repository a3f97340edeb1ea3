"""The base of classifiers that post-process the scores of another classifier."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import Tags, get_tags

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import resolve_column
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.external_steps import score_accuracy
from dmlstats._estimator.responses import SCORE_METHODS
from dmlstats._solvers.classification.labels import (
    build_label_data,
    check_classes,
    reduce_labels,
    sum_label_weights,
)
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_estimator import MetaEstimator
from dmlstats.model_selection._scorers import parse_scoring, score_tables


class MetaClassifier(MetaEstimator):
    """A subclass implements `predict` and `_build_predict_output`."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. The arguments are those of `fit`."""
        arguments = FitArguments.from_keywords(X, y, None, {}, sample_weight=sample_weight)
        scorer = parse_scoring("accuracy", self)["score"]
        return score_tables(scorer, self, **arguments.resolve_tables())

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        return partial(score_accuracy, self._build_predict_output(data))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is None:  # scikit-learn's LinearSVC.
            tags.input_tags.sparse = True
        else:
            inner = get_tags(self.estimator).input_tags
            tags.input_tags.sparse, tags.input_tags.allow_nan = inner.sparse, inner.allow_nan
        return tags

    def _get_target_name(self) -> Any:
        return getattr(self._get_fitted_member(), "_target_name", None)

    def _check_estimator(self) -> None:
        has_scores = any(hasattr(self.estimator, name) for name in SCORE_METHODS)
        self._require_parameter(
            "estimator", has_scores, "a classifier with predict_proba or decision_function"
        )


def count_classes(arguments: FitArguments) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of y, which must be at least two, and their row counts."""
    if arguments.y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    data = build_label_data({"y": resolve_column(arguments.X, arguments.y, "y")}, None)
    counts = reduce_labels(data, sum_label_weights).sort_by_label()
    check_classes(counts.groups, counts.weight)
    classes = counts.groups.to_numpy(copy=True)
    return classes.astype(str) if data.has_text_key else classes, counts.weight.astype(np.int64)
