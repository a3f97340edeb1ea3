"""The `scoring` parameter, and its evaluation inside passes or through public methods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import signature
from numbers import Number
from typing import Any

import dask
import numpy as np
import sklearn.metrics
from sklearn.base import is_classifier, is_regressor

import dmlstats.metrics
from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit, get_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._engine.inputs.table_types import is_dask, is_labeled
from dmlstats._estimator.base import Estimator, create_training_dataset
from dmlstats._estimator.nested import (
    drop_weights,
    get_requests,
    map_predictions,
    requests_weights,
    run_score,
)
from dmlstats._estimator.responses import get_positive_index, has_multiple_outputs, select_method
from dmlstats._summaries.core.block import Block
from dmlstats._warnings import warn
from dmlstats.metrics._arguments import build_metric_algorithm
from dmlstats.model_selection._meta_estimator import as_pass_estimator, is_applied_in_passes

# Our metrics that run inside passes, by the kind of response that they take.
LABEL_METRICS = {
    "accuracy_score", "balanced_accuracy_score", "f1_score", "fbeta_score", "jaccard_score",
    "matthews_corrcoef", "precision_score", "recall_score",
}  # fmt: skip
_SCORE_METRICS = {"average_precision_score", "brier_score_loss", "log_loss", "roc_auc_score"}
_REGRESSION_METRICS = {
    "explained_variance_score", "max_error", "mean_absolute_error",
    "mean_absolute_percentage_error", "mean_gamma_deviance", "mean_pinball_loss",
    "mean_poisson_deviance", "mean_squared_error", "mean_squared_log_error",
    "mean_tweedie_deviance", "r2_score", "root_mean_squared_error", "root_mean_squared_log_error",
}  # fmt: skip
_SCORER_CLASS = type(sklearn.metrics.get_scorer("r2"))


@dataclass(frozen=True)
class MetricScorer:
    """A result of `make_scorer`: `sign * function(y, response, **options)`.

    The response is that of the first of `methods` that the estimator has.
    """

    source: Any
    function: Callable[..., Any]
    options: dict[str, Any]
    sign: int
    methods: tuple[str, ...]

    @classmethod
    def from_scorer(cls, scorer: Any) -> "MetricScorer":
        """Read the arguments of `make_scorer`, for which scikit-learn has no public attributes."""
        methods = tuple(np.atleast_1d(scorer._response_method).tolist())
        return cls(scorer, scorer._score_func, scorer._kwargs, scorer._sign, methods)

    @cached_property
    def name(self) -> str:
        return _get_metric_name(self.function)

    @cached_property
    def pos_label(self) -> Any:
        parameter = signature(self.function).parameters.get("pos_label")
        return self.options.get("pos_label", parameter and parameter.default)

    @cached_property
    def native_function(self) -> Any:
        """Our metric of the same name with `options`, or None if none takes them.

        Where a score is 0/0 it gives no warning, which a fold on a worker could not deliver.
        """
        function = getattr(dmlstats.metrics, self.name, None)
        if function is None or not _accepts(function, **self.options):
            return None
        defaults = {"zero_division": 0} if _accepts(function, zero_division=0) else {}
        return partial(function, **defaults | self.options)

    def has_algorithm(self, estimator: Any) -> bool:
        is_prediction = self.methods == ("predict",)
        if has_multiple_outputs(estimator):
            return False
        if is_classifier(estimator):
            names = LABEL_METRICS if is_prediction else _SCORE_METRICS
        else:
            names = _REGRESSION_METRICS if is_prediction and is_regressor(estimator) else set()
        return self.name in names and self.native_function is not None


# None stands for the estimator's `score`. Any other callable is `scorer(estimator, X, y)`.
type Scorer = MetricScorer | Callable[..., Any] | None


def _get_metric_name(function: Any) -> str:
    """Return the name of a metric of scikit-learn's or ours, or "" for anything else."""
    name = getattr(function, "__name__", "")
    metrics = (getattr(module, name, None) for module in (sklearn.metrics, dmlstats.metrics))
    return name if function in metrics else ""


def _accepts(function: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
    try:
        signature(function).bind_partial(*arguments, **options)
    except TypeError:
        return False
    return True


def is_multimetric(scoring: Any) -> bool:
    return isinstance(scoring, list | tuple | set | dict)


def parse_scoring(scoring: Any, estimator: Any) -> dict[str, Scorer]:
    """Validate `scoring`, and return its scorers by name. A single one is named "score"."""
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        sklearn.metrics.check_scoring(estimator, scoring)  # Checks the collection and its names.
        items = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
        return {name: _parse_scorer(item, estimator) for name, item in items.items()}
    return {"score": _parse_scorer(scoring, estimator)}


def _parse_scorer(scoring: Any, estimator: Any) -> Scorer:
    if scoring is None:
        if not hasattr(estimator, "score"):
            raise TypeError(f"{type(estimator).__name__} has no score method. Pass scoring=.")
        return None
    if _get_metric_name(scoring):
        raise ValueError(
            f"scoring={scoring.__name__} is a metric of y_true and y_pred, and not a scorer of an "
            f"estimator, X and y. Pass make_scorer({scoring.__name__})."
        )
    if type(scorer := sklearn.metrics.get_scorer(scoring)) is not _SCORER_CLASS:
        return scorer
    scorer = MetricScorer.from_scorer(scorer)
    is_for_classifiers = isinstance(scoring, str) and scorer.name in LABEL_METRICS | _SCORE_METRICS
    if is_for_classifiers and is_regressor(estimator):
        raise ValueError(f"scoring={scoring!r} is for classifiers, which {estimator!r:.80} is not.")
    return scorer


def has_algorithm(scorer: Scorer, estimator: Any) -> bool:
    """Return whether `build_score_algorithm` supports the scorer."""
    return scorer.has_algorithm(estimator) if isinstance(scorer, MetricScorer) else scorer is None


def _requests_weights(scorer: Scorer, fitted: Any, has_offset: bool) -> bool:
    """A scorer's own request takes precedence over those of the estimator."""
    source = scorer.source if isinstance(scorer, MetricScorer) else scorer
    consumers = fitted._get_score_consumers() if isinstance(fitted, Estimator) else [fitted]
    if "sample_weight" in get_requests(source, "score"):
        consumers = [source]
    return all(requests_weights(consumer, "score", has_offset) for consumer in consumers)


def build_score_algorithm(
    scorer: Any, fitted: Any, data: Dataset, rows: LazyRows, is_weighted: bool = True
) -> Algorithm[float]:
    """Return the algorithm that scores an estimator. It holds only what predicting needs."""
    data = data.get_schema(rows)
    has_offset = data.reader.offset is not None
    if not (_requests_weights(scorer, fitted, has_offset) and is_weighted):
        data = drop_weights(data)
    data, rows = data.get_schema(), data.bind_transforms(rows)
    if scorer is None:
        return run_score(fitted, data, rows)
    method, classes = select_method(fitted, scorer.methods), getattr(fitted, "classes_", None)
    rows = map_predictions(fitted, data, rows, method)
    if has_offset:
        rows = rows.map(_drop_offset, n_targets=rows.n_targets - 1)
    return _apply_sign(scorer.sign, build_metric_algorithm(scorer.native_function, classes, rows))


def _drop_offset(block: Block) -> Block:
    return replace(block, y=take_columns(block.targets, range(block.targets.n_columns - 1)))


def _apply_sign(sign: int, algorithm: Algorithm[float]) -> Algorithm[float]:
    return sign * _as_number((yield from algorithm))


def create_scoring_dataset(fitted: Any, X: Any, y: Any, **columns: Any) -> Dataset:
    offset = columns.get("offset", getattr(fitted, "_offset_name", None))
    return create_training_dataset(
        [fitted], X, y, columns.get("sample_weight"), fitted._get_feature_schema(), offset=offset
    )


def score_tables(scorer: Scorer, fitted: Any, X: Any, y: Any, **columns: Any) -> Any:
    """Return any estimator's score on tables: a float, or the dict that a callable returns.

    `columns` are the weights and the offset, if given.
    """
    if scorer is not None and has_algorithm(scorer, fitted) and is_applied_in_passes(fitted, X):
        data = create_scoring_dataset(fitted := as_pass_estimator(fitted), X, y, **columns)
        return data.run(partial(build_score_algorithm, scorer, fitted, data.get_schema()))
    function = scorer.function if isinstance(scorer, MetricScorer) else scorer or fitted.score
    if "sample_weight" in columns:
        if not _requests_weights(scorer, fitted, "offset" in columns):
            del columns["sample_weight"]
        elif not _accepts(getattr(scorer, "native_function", None) or function, sample_weight=None):
            warn(f"The scorer {function!r:.80} does not support sample_weight, so it gets none.")
            del columns["sample_weight"]
    if scorer is None:
        return _as_number(fitted.score(X, y, **columns))
    if isinstance(scorer, MetricScorer):
        return scorer.sign * _as_number(_evaluate_metric(scorer, fitted, X, y, **columns))
    tables = (X,) if y is None and not _accepts(scorer, fitted, X, y) else (X, y)
    if isinstance(score := scorer(fitted, *tables, **columns), dict):
        return {name: _as_number(value) for name, value in score.items()}
    return _as_number(score)


def _evaluate_metric(
    scorer: MetricScorer, fitted: Any, X: Any, y: Any, offset: Any = None, **weights: Any
) -> Any:
    """Call a metric on the response of a public method. Only our metrics get lazy arguments."""
    method = select_method(fitted, scorer.methods)
    response = getattr(fitted, method)(X, **({} if offset is None else {"offset": offset}))
    if method == "predict_proba" and has_multiple_outputs(fitted):
        response = _stack_positive_probabilities(response)
    elif method != "predict" and is_classifier(fitted) and len(fitted.classes_) == 2:
        index = get_positive_index(fitted.classes_, scorer.pos_label)
        if response.ndim == 2:
            response = (response.iloc if is_labeled(response) else response)[:, index]
        elif index == 0:
            response = -response
    if scorer.native_function is not None:
        return scorer.native_function(y, response, **weights)
    if is_dask(response):
        row_count = sum(AlignedTables([X]).get_partition_lengths())
        check_gathered_size(row_count, response.shape[1] if response.ndim == 2 else 1, scorer)
        y, response, weights = dask.compute(y, response, weights)
        response = np.asarray(response)
    return scorer.function(y, response, **scorer.options, **weights)


def _stack_positive_probabilities(probabilities: list[Any]) -> Any:
    """Return a column for each label column of y, with the probability of its last class."""
    if not is_labeled(probabilities[0]):
        return np.stack([table[:, -1] for table in probabilities], axis=1)
    first, *others = (table.iloc[:, -1] for table in probabilities)
    return first.to_frame("0").assign(**{str(j): column for j, column in enumerate(others, 1)})


def check_gathered_size(row_count: int, column_count: int, scorer: MetricScorer) -> None:
    """Raise if y, the weights and a response, with a metric's copies, would not fit in memory."""
    check_memory_limit(
        4 * 8 * row_count * (column_count + 2),
        f"The scorer {scorer.source!r:.80} takes all {row_count:,} predictions at once, which",
        "Use a metric of dmlstats.metrics, or a callable scoring(estimator, X, y).",
        get_memory_limit,
    )


def _as_number(score: Any) -> float:
    score = score.compute() if dask.is_dask_collection(score) else score
    if not (isinstance(score, Number) or getattr(score, "size", None) == 1):
        raise ValueError(f"scoring must return a number, got {score!r:.80}.")
    return float(score.item() if hasattr(score, "item") else score)
