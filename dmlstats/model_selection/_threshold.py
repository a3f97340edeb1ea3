"""The decision threshold of a binary classifier, tuned by cross-validation."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import sklearn.model_selection
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.responses import (
    SCORE_METHODS,
    Response,
    ResponseTransform,
    get_positive_index,
    select_method,
)
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.classification.labels import check_block_labels, get_label_indices
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._validation import (
    check_flags,
    check_numbers,
    check_option,
    is_integer,
    make_parameter_error,
)
from dmlstats.devices.columns import Array
from dmlstats.metrics._arguments import PredictedRows
from dmlstats.model_selection._cross_validate import fit_folds
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_classifier import MetaClassifier, count_classes
from dmlstats.model_selection._meta_estimator import (
    as_pass_estimator,
    delegate_method,
    is_applied_in_passes,
)
from dmlstats.model_selection._scorers import (
    LABEL_METRICS,
    MetricScorer,
    check_gathered_size,
    create_scoring_dataset,
    parse_scoring,
)
from dmlstats.model_selection._splitters import StratifiedShuffleSplit

# A fold's thresholds, and for each one the weights by true class and by predicted class.
type Confusions = tuple[np.ndarray, np.ndarray]


class TunedThresholdClassifierCV(
    MetaClassifier, sklearn.model_selection.TunedThresholdClassifierCV
):
    """A binary classifier whose decision threshold maximizes a cross-validated score.

    After the fits, two passes score all thresholds on all folds.

    Parameters
    ----------
    estimator : classifier or pipeline
    scoring : str or result of `make_scorer`, default="balanced_accuracy"
        A metric of predicted labels. Its `pos_label` is the class of the scores above a threshold.
    response_method : {"auto", "predict_proba", "decision_function"}, default="auto"
        "auto" is the first of the two that the estimator has.
    thresholds : int or array, default=100
        The thresholds, or how many are spaced evenly over the range of the scores.
    cv : int, float, splitter, list of (train, test) indices or "prefit", optional
        As for `GridSearchCV`. A float is the test fraction of one stratified split. With "prefit",
        the estimator is fitted already, and all rows tune the threshold.
    refit : bool, default=True
        Whether to fit the estimator to all rows. False needs a single split.
    n_jobs : int, optional
        As for `GridSearchCV`.
    random_state : int, RandomState or Generator, optional
        For a float `cv`.
    store_cv_results : bool, default=False

    Attributes
    ----------
    estimator_ : classifier
    best_threshold_, best_score_ : float
    cv_results_ : dict
        With `store_cv_results`, the "thresholds" and their mean "scores".
    classes_ : ndarray

    Examples
    --------
    >>> from dmlstats.datasets import load_breast_cancer
    >>> from dmlstats.discriminant_analysis import LinearDiscriminantAnalysis
    >>> from dmlstats.model_selection import TunedThresholdClassifierCV
    >>> X, y = load_breast_cancer(return_X_y=True, chunks=200)
    >>> tuned = TunedThresholdClassifierCV(LinearDiscriminantAnalysis()).fit(X, y)
    >>> round(tuned.best_score_, 2)
    0.97
    """

    _reference_class = sklearn.model_selection.TunedThresholdClassifierCV
    _stored_fields = declare_fields(
        "estimator_", "best_threshold_", "best_score_", "cv_results_", pos_label="_pos_label"
    )
    _transient_attributes = ("_curve_scorer",)

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, **params: Any
    ) -> Self:
        """Tune the threshold. On failure, this object is unchanged.

        The arguments are those of `GridSearchCV.fit`.
        """
        self._check_parameters()
        scorer = parse_scoring(self.scoring, self.estimator).get("score")
        if not isinstance(scorer, MetricScorer):
            raise make_parameter_error(self, "scoring", "a name or a result of make_scorer")
        arguments = FitArguments.from_keywords(X, y, groups, params, sample_weight=sample_weight)
        arguments.check_groups(self.cv)
        if arguments.needs_scikit_learn([self.estimator]):
            self._fit_by_scikit_learn(**arguments.resolve_tables(), **params)
        else:
            self._tune_threshold(scorer, arguments)
        self._pos_label = scorer.pos_label
        return self

    @with_resource_parameters
    def _tune_threshold(self, scorer: MetricScorer, arguments: FitArguments) -> None:
        classes, _ = count_classes(arguments)
        if len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported, but y has {len(classes)} classes."
            )
        index = get_positive_index(classes, scorer.pos_label)
        count = partial(_count_confusions, self._select_method(), self.thresholds, index)
        estimator, confusions = self._count_on_folds(count, arguments)
        curves = [each for each, _ in confusions]
        if any(np.isclose(each[0], each[-1]) for each in curves):
            raise ValueError(
                "The estimator makes constant predictions, or thresholds has only one value, so no "
                "threshold is better than another."
            )
        thresholds = np.asarray(self.thresholds, np.float64)
        if is_integer(self.thresholds):
            thresholds = np.linspace(np.min(curves), np.max(curves), self.thresholds)
        score = partial(_score_confusion, scorer, classes, "sample_weight" in arguments.columns)
        scores = np.mean(
            [np.interp(thresholds, x, list(map(score, tables))) for x, tables in confusions], axis=0
        )
        fitted = {"estimator_": estimator, "best_score_": float(scores.max())}
        fitted["best_threshold_"] = float(thresholds[scores.argmax()])
        if self.store_cv_results:
            fitted["cv_results_"] = {"thresholds": thresholds, "scores": scores}
        self._replace_fit(fitted)

    def _count_on_folds(
        self, count: Callable[..., Algorithm[Confusions]], arguments: FitArguments
    ) -> tuple[Any, list[Confusions]]:
        """Return the final estimator, and the result of `count` for each fold's test rows."""
        if _is_prefit(cv := self.cv):
            check_is_fitted(self.estimator)
            model = as_pass_estimator(self.estimator)
            data = create_scoring_dataset(model, arguments.X, arguments.y, **arguments.columns)
            return self.estimator, [data.run(partial(count, model, data.get_schema()))]
        if isinstance(cv, Real) and 0 < float(cv) < 1:
            cv = StratifiedShuffleSplit(1, test_size=float(cv), random_state=self.random_state)
        cv = arguments.resolve_cv(cv, self.estimator)
        if not self.refit and cv.n_splits > 1:
            raise ValueError(f"cv has {cv.n_splits} folds, so refit cannot be False.")
        models, refit = fit_folds(self.estimator, cv, arguments, self.refit)
        members = list(map(as_pass_estimator, models))
        with arguments.open_fitted_folds(members, cv) as (data, schema, folds):
            algorithms = [partial(count, model, schema) for model in members]
            confusions = data.run(partial(folds.run_on_test_sets, algorithms))
        return refit if self.refit else models[0], confusions

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Predict the positive class where the score reaches `best_threshold_`.

        For Dask input the result is lazy.
        """
        check_is_fitted(self)
        if not (isinstance(X, Dataset) or is_dask(X) or is_applied_in_passes(self, X)):
            return sklearn.model_selection.FixedThresholdClassifier(
                self.estimator_, threshold=self.best_threshold_, pos_label=self._pos_label,
                response_method=self.response_method,
            ).predict(X)  # fmt: skip
        data = self._create_dataset(X)
        return self._build_transform(data).compute_rows(data, [self._get_target_name()])

    predict_proba = delegate_method("predict_proba")
    predict_log_proba = delegate_method("predict_log_proba")
    decision_function = delegate_method("decision_function")

    def _build_response(self, data: Dataset, method: str) -> Response:
        return Response.from_estimator(self._get_adapted_member(), data, method)

    def _build_transform(self, data: Dataset) -> ResponseTransform:
        response = self._build_response(data, self._select_method())
        index = get_positive_index(self.classes_, self._pos_label)
        write = partial(_write_labels, response.output, index, self.best_threshold_)
        return ResponseTransform(
            [response], Output(write, 1, np.dtype(np.intp), True, self.classes_)
        )

    def _build_predict_output(self, data: Dataset) -> Output:
        return self._build_transform(data).output

    def _build_proba_output(self, data: Dataset) -> Output:
        return self._build_response(data, "predict_proba").output

    def _build_decision_output(self, data: Dataset) -> Output:
        return self._build_response(data, "decision_function").output

    def _select_method(self) -> str:
        method = self.response_method
        return select_method(self.estimator, SCORE_METHODS if method == "auto" else [method])

    def _get_fitted_member(self) -> Any:
        return self.estimator_

    def _check_parameters(self) -> None:
        self._check_estimator()
        check_flags(self, "refit", "store_cv_results")
        check_option(self.response_method, "response_method", ("auto", *SCORE_METHODS))
        if not (is_integer(self.thresholds) or np.ndim(self.thresholds) == 1):
            raise make_parameter_error(self, "thresholds", "a positive integer or a list")
        check_numbers(self.thresholds, "thresholds")
        if _is_prefit(self.cv) and self.refit:
            raise ValueError("With cv='prefit', refit cannot be True. Pass refit=False.")


def _is_prefit(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "prefit"


def _write_labels(response: Output, index: int, threshold: float, block: Block, out: Array) -> None:
    scores = response.compute_block(block).astype(np.float64, copy=False)
    # A decision function has one column, for the second class.
    positive = scores[:, index] if scores.shape[1] == 2 else (2 * index - 1) * scores[:, 0]
    out[:, 0] = (positive >= threshold) == bool(index)


def _count_confusions(
    method: str, thresholds: Any, index: int, model: Any, schema: Dataset, rows: LazyRows
) -> Algorithm[Confusions]:
    """Count the test rows of one model, whose positive class is `classes_[index]`."""
    rows = Response.from_estimator(model, schema, method).as_transform().map_rows(rows)
    predicted = PredictedRows(rows, model.classes_).select_positive_scores(model.classes_[index])
    rows = predicted.rows.map(move_to_host).cache()
    if is_integer(thresholds):
        extremes = yield from rows.reduce(MinMax.from_finite_block)
        thresholds = np.linspace(extremes.minimum[0], extremes.maximum[0], thresholds)
    thresholds = np.sort(np.asarray(thresholds, np.float64))
    weights = (yield from rows.reduce(partial(_sum_weights, model.classes_, thresholds))).values
    below, above = weights.cumsum(axis=0)[:-1], weights[::-1].cumsum(axis=0)[-2::-1]
    return thresholds, np.stack([below, above] if index else [above, below], axis=2)


def _sum_weights(classes: np.ndarray, thresholds: np.ndarray, block: Block) -> ArraySum:
    """Return each class's weight below the first threshold, and from each one to the next."""
    key = check_block_labels(block).keys[0]
    if ((indices := get_label_indices(classes, key.values)) < 0).any():
        raise ValueError(
            f"y has the labels {key.values.tolist()}, but the estimator has {classes.tolist()}."
        )
    codes = 2 * thresholds.searchsorted(block.X.panels[0][:, 0], "right") + indices[key.codes]
    weights = block.device.sum_group_weights(codes, 2 * len(thresholds) + 2, block.weights)
    return ArraySum(weights.reshape(-1, 2))


def _score_confusion(
    scorer: MetricScorer, classes: np.ndarray, is_weighted: bool, confusion: np.ndarray
) -> float:
    """Return the score of the rows that a 2×2 confusion matrix counts."""
    cells = confusion.nonzero()
    function = scorer.native_function or partial(scorer.function, **scorer.options)
    if is_weighted or scorer.name in LABEL_METRICS:
        labels = (classes[indices] for indices in cells)
        return scorer.sign * float(function(*labels, sample_weight=confusion[cells]))
    check_gathered_size(int(confusion.sum()), 1, scorer)
    labels = (classes[indices].repeat(confusion[cells].astype(int)) for indices in cells)
    return scorer.sign * float(function(*labels))
