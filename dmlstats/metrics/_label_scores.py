"""Scores of each label, and their averages: precision, recall, F-scores and the Jaccard index."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._solvers.classification.labels import check_label_list
from dmlstats._validation import check_option, make_argument_error
from dmlstats._warnings import warn
from dmlstats.metrics._agreement import Agreement, create_label_input, evaluate_agreement
from dmlstats.metrics._arguments import resolve_positive_label, warn_undefined

SCORE_NAMES = "precision", "recall", "f-score"
# What is absent where each score's denominator is 0.
_DENOMINATORS = {
    "precision": "predicted",
    "recall": "actual",
    "f-score": "actual or predicted",
    "jaccard": "actual or predicted",
}


@dataclass(frozen=True)
class ScoreOptions:
    """The validated parameters of `precision_recall_fscore_support`."""

    average: str | None
    labels: pd.Index | None
    pos_label: Any
    zero_division: str | float
    beta: float = 1.0

    @classmethod
    def from_arguments(
        cls, average: Any, labels: Any, pos_label: Any, zero_division: Any, beta: Any = 1.0
    ) -> "ScoreOptions":
        check_option(average, "average", (None, "binary", "micro", "macro", "weighted", "samples"))
        if not (isinstance(beta, Real) and float(beta) >= 0):
            raise make_argument_error(beta, "beta", "a number of at least 0")
        if zero_division == zero_division:  # NaN equals no option.
            check_option(zero_division, "zero_division", ("warn", 0, 1, np.nan))
        if average != "binary" and pos_label not in (None, 1):
            warn(f"pos_label={pos_label!r} is ignored unless average='binary'. Use labels.")
        labels = None if labels is None else check_label_list(labels, "labels")
        return cls(average, labels, pos_label, zero_division, float(beta))

    def compute_score(self, agreement: Agreement, name: str, warns: bool = True) -> Any:
        """Return the score `name`: an array with one for each label, or their average."""
        counts, weights = self._select_counts(agreement)
        true, predicted, matches = counts.T
        if name == "f-score" and not np.isinf(self.beta):
            numerator = (1 + self.beta**2) * matches
            denominator = self.beta**2 * true + predicted
        else:
            denominators = {"precision": predicted, "jaccard": true + predicted - matches}
            numerator, denominator = matches, denominators.get(name, true)
        if self.zero_division == "warn" and warns and not denominator.all():
            unit = "row" if self.average == "samples" else "label"
            warn_undefined(
                f"{name.capitalize()} is ill-defined for a {unit} with no {_DENOMINATORS[name]} "
                "positives, and counts as 0. Set zero_division to choose the value."
            )
        fallback = 0.0 if self.zero_division == "warn" else float(self.zero_division)
        scores = np.full(len(counts), fallback)
        np.divide(numerator, denominator, out=scores, where=denominator > 0)
        return scores if self.average is None else _average_scores(scores, weights)

    def _select_counts(self, agreement: Agreement) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a row of true, predicted and matching counts for each score, and its weight."""
        if self.average == "samples":
            if agreement.row_counts is None:
                raise ValueError("average='samples' needs multilabel input, a column a label.")
            return agreement.row_counts, agreement.row_weights
        labels = self._get_positive_label(agreement) if self.average == "binary" else self.labels
        totals = agreement.select_labels(labels).totals
        if self.average == "micro":
            return totals.sum(axis=0, keepdims=True), None
        return totals, totals[:, 0] if self.average == "weighted" else None

    def _get_positive_label(self, agreement: Agreement) -> pd.Index:
        is_multilabel = agreement.row_counts is not None
        if is_multilabel or len(agreement.labels) > 2:
            raise ValueError(
                f"Target is {'multilabel-indicator' if is_multilabel else 'multiclass'} but "
                f"average='binary'. It has {len(agreement.labels)} labels: choose 'micro', "
                "'macro', 'weighted' or None."
            )
        return pd.Index([resolve_positive_label(agreement.labels, self.pos_label)])


def _average_scores(scores: np.ndarray, weights: np.ndarray | None) -> float:
    is_defined = ~np.isnan(scores)
    if weights is not None and weights[is_defined].any():
        return float(np.average(scores[is_defined], weights=weights[is_defined]))
    return float(scores[is_defined].mean()) if is_defined.any() else np.nan


def _evaluate_score(
    name: str, y_true: Any, y_pred: Any, sample_weight: Any, options: ScoreOptions
) -> Any:
    source = create_label_input(y_true, y_pred, sample_weight)
    return evaluate_agreement(
        source, lambda agreement: options.compute_score(agreement, name), options.labels
    )


def precision_recall_fscore_support(
    y_true: Any,
    y_pred: Any,
    *,
    beta: float = 1.0,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = None,
    warn_for: Any = SCORE_NAMES,
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> tuple[Any, Any, Any, Any]:
    """Return the precision, recall, F-score and number of true rows of each label.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As for `accuracy_score`.
    beta : float, default=1.0
        How much more recall counts in the F-score than precision does.
    labels : list, optional
        The labels to report, in order. The default is all that occur, sorted. For multilabel
        input, they are column indices.
    pos_label : label, default=1
        The one label that `average="binary"` reports.
    average : {"binary", "micro", "macro", "weighted", "samples"}, optional
        Gives one number for each score and None for the support. "micro" sums the labels' counts,
        "macro" takes the mean of their scores, and "weighted" weights that by their support.
        "samples" takes the mean of the scores of the rows of multilabel input.
    warn_for : tuple of str
        The scores whose division by zero gives a warning.
    zero_division : "warn", 0, 1 or NaN, default="warn"
        The score where it would be 0/0. "warn" means 0. NaN is left out of averages.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.precision_recall_fscore_support([0, 1, 1, 0], [0, 1, 1, 1], average="binary")[1:]
    (1.0, 0.8, None)
    """
    average = None if isinstance(average, str) and average == "warn" else average
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division, beta)

    def finish(agreement: Agreement) -> tuple[Any, ...]:
        scores = [options.compute_score(agreement, name, name in warn_for) for name in SCORE_NAMES]
        support = agreement.select_labels(options.labels).totals[:, 0]
        support = support.astype(int if sample_weight is None else float)
        return *scores, support if average is None else None

    source = create_label_input(y_true, y_pred, sample_weight)
    return evaluate_agreement(source, finish, options.labels)


def precision_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> Any:
    """Return the fraction of the rows predicted as a label that have it.

    The parameters are those of `precision_recall_fscore_support`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.precision_score([0, 1, 1, 0], [0, 1, 1, 1])
    0.6666666666666666
    """
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division)
    return _evaluate_score("precision", y_true, y_pred, sample_weight, options)


def recall_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> Any:
    """Return the fraction of a label's rows that were predicted as it.

    The parameters are those of `precision_recall_fscore_support`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.recall_score([0, 1, 1, 0], [0, 1, 1, 1])
    1.0
    """
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division)
    return _evaluate_score("recall", y_true, y_pred, sample_weight, options)


def f1_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> Any:
    """Return the harmonic mean of precision and recall.

    The parameters are those of `precision_recall_fscore_support`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.f1_score([0, 1, 1, 0], [0, 1, 1, 1])
    0.8
    """
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division)
    return _evaluate_score("f-score", y_true, y_pred, sample_weight, options)


def fbeta_score(
    y_true: Any,
    y_pred: Any,
    *,
    beta: float,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> Any:
    """Return the harmonic mean of precision and recall, in which recall has the weight `beta`².

    The parameters are those of `precision_recall_fscore_support`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.fbeta_score([0, 1, 1, 0], [0, 1, 1, 1], beta=2)
    0.9090909090909091
    """
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division, beta)
    return _evaluate_score("f-score", y_true, y_pred, sample_weight, options)


def jaccard_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
) -> Any:
    """Return the intersection over the union of a label's true and predicted rows.

    The parameters are those of `precision_recall_fscore_support`.

    Examples
    --------
    >>> from dmlstats import metrics
    >>> metrics.jaccard_score([0, 1, 1, 0], [0, 1, 1, 1])
    0.6666666666666666
    """
    options = ScoreOptions.from_arguments(average, labels, pos_label, zero_division)
    return _evaluate_score("jaccard", y_true, y_pred, sample_weight, options)
