"""The nearest-neighbors classifier, for one column of labels or several."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_dask_frame
from dmlstats._engine.operations.query_results import check_stable_order, convert_query_result
from dmlstats._engine.operations.row_outputs import (
    Output,
    compute_output,
    compute_unconverted_output,
)
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.classifier import Classifier, list_class_names, run_with_label_checks
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._solvers.classification.decision_scores import ClassScores
from dmlstats._solvers.classification.multi_output import concat_classes, score_subset_accuracy
from dmlstats._solvers.neighbors.local_index import Postprocess
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import NeighborLists
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array
from dmlstats.neighbors._base import NeighborsModel, VotingModel, check_target_columns

# A method of `NeighborVoter`, which takes the class count of the neighbors' first target.
type _Vote = Callable[[int, NeighborLists], Array]


@dataclass(frozen=True)
class _VoteScores(ClassScores):
    """`write_best` finds each row's class without a score for every class."""

    write_best: Callable[[Block, Array], None]

    def write_best_class(self, block: Block, out: Array) -> None:
        self.write_best(block, out)


class KNeighborsClassifier(MultiOutputMixin, VotingModel, Classifier):
    """The class with the most votes among the exact nearest neighbors. Ties go to the first class.

    A fit copies rows that are in memory, and keeps a Dask collection as it is. Pickling gathers it.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        With "distance", a vote counts by the inverse of its distance, and rows at distance 0
        decide alone. A function maps an array of distances to their weights.
    algorithm, leaf_size, p, metric, metric_params, n_jobs
        As for `NearestNeighbors`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        If y has several columns, a list with an array for each.
    outputs_2d_ : bool
    effective_metric_, effective_metric_params_, n_samples_fit_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from dmlstats.neighbors import KNeighborsClassifier
    >>> model = KNeighborsClassifier(4).fit([[0], [1], [2], [8], [9]], [0, 0, 0, 1, 1])
    >>> model.predict([[3]]), model.predict_proba([[3]])
    (array([0]), array([[0.75, 0.25]]))
    """

    classes_: Any

    @property
    def outputs_2d_(self) -> bool:
        """Whether y had several columns."""
        check_is_fitted(self)
        return isinstance(self.classes_, list)

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict each row's class. Dask input gives a lazy result, with its partitions and index.

        With None, each fitted row is predicted from the others.
        """
        model, data = self._prepare_search(X)
        return compute_output(data, model._build_predict_output(data), self._list_target_names)

    @with_resource_parameters
    def predict_proba(self, X: Any) -> Any:
        """Return the fraction of the votes for each of `classes_`. X is as for `predict`.

        If y had several columns, the result is a list with the fractions for each.
        """
        if self.outputs_2d_:
            return self._predict_for_each_column(X, self._voter.compute_class_probabilities)
        return Classifier.predict_proba(*self._prepare_search(X))

    @with_resource_parameters
    def predict_log_proba(self, X: Any) -> Any:
        """Return the logs of `predict_proba`, which are −∞ for a class without votes."""
        if self.outputs_2d_:
            return self._predict_for_each_column(X, self._voter.compute_class_log_probabilities)
        return Classifier.predict_log_proba(*self._prepare_search(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _predict_for_each_column(self, X: Any, vote: _Vote) -> list[Any]:
        """Return the result of `vote` for each column of y, from one search."""
        model, data = self._prepare_search(X)
        check_stable_order(data.tables.query)
        counts = list(map(len, self.classes_))
        output = model._build_output(partial(_vote_by_column, vote, counts), sum(counts))
        combined = compute_unconverted_output(data, output, lambda: range(sum(counts)))
        results = []
        for bounds, classes in zip(pairwise([0, *accumulate(counts)]), self.classes_, strict=True):
            if is_dask_frame(combined):
                names = dict(zip(range(*bounds), list_class_names(classes), strict=True))
                result = combined[list(names)].rename(columns=names)
                results.append(convert_query_result(result, data.tables.query))
            else:
                results.append(combined[:, slice(*bounds)])
        return results

    def _list_target_names(self) -> list[Any]:
        return self._target_name if self.outputs_2d_ else [self._target_name]

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return partial(run_with_label_checks, self._build_classifier_algorithm(data))

    def _build_classifier_algorithm(self, data: Dataset) -> Callable[[LazyRows], Algorithm[Any]]:
        return NeighborsModel._build_fit_algorithm(self, data)

    def _set_target_attributes(self, data: Dataset, classes: list[pd.Index]) -> None:
        fitted_classes = []
        for index in classes:
            self._set_classes(data, index)
            fitted_classes.append(self.classes_)
        if len(classes) > 1:
            self.classes_ = fitted_classes
            self._target_name = list(data.reader.keys[0].origin.names or range(len(classes)))

    def _build_predict_output(self, data: Dataset) -> Output:
        if not self.outputs_2d_:
            return super()._build_predict_output(data)
        classes, counts = self.classes_, list(map(len, self.classes_))
        offsets = np.cumsum([0, *counts[:-1]])
        choose = partial(_vote_by_column, self._voter.choose_classes, counts)
        output = self._build_output(partial(_add_offsets, choose, offsets), len(counts), np.intp)
        return replace(output, labels=concat_classes(classes))

    def _check_score_target(self, data: Dataset) -> None:
        check_target_columns(data.reader.keys[0], self._list_target_names())

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        if not self.outputs_2d_:
            return super()._build_score_algorithm(data)
        self._check_score_target(data)
        return partial(score_subset_accuracy, self._build_predict_output(data), self.classes_)

    def _build_score_writer(self) -> Callable[[Block, Array], None]:
        return self._build_class_scores().write

    def _build_class_scores(self) -> ClassScores:
        index, voter, class_count = self._get_local_index(), self._voter, len(self.classes_)
        write_scores, write_best = (
            self._build_writer(index, partial(postprocess, class_count))
            for postprocess in (voter.compute_class_scores, voter.choose_classes)
        )
        return _VoteScores(write_scores, self.classes_, write_best)

    def _build_proba_output(self, data: Dataset) -> Output:
        if self.outputs_2d_:
            raise ValueError(
                "y has several columns, so predict_proba returns a list, which another estimator "
                "cannot use inside its passes. Use one classifier for each column."
            )
        # This avoids the logarithms, whose rounding would make equal probabilities differ.
        class_count = len(self.classes_)
        return self._build_output(
            partial(self._voter.compute_class_probabilities, class_count), class_count
        )

    def _get_output_dtype(self, data: Dataset) -> np.dtype:
        return np.dtype(np.float64)


def _vote_by_column(vote: _Vote, class_counts: list[int], neighbors: NeighborLists) -> Array:
    return np.hstack(
        [vote(count, neighbors.select_target(j)) for j, count in enumerate(class_counts)]
    )


def _add_offsets(choose: Postprocess, offsets: np.ndarray, neighbors: NeighborLists) -> Array:
    """Return the chosen classes as indices into the concatenation of all columns' classes."""
    indices = choose(neighbors)
    return indices + get_namespace(indices).asarray(offsets)
