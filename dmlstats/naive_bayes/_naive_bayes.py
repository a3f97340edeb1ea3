"""The naive Bayes models, whose fit is one mergeable summary for each class."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import Tags

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import TransformChain
from dmlstats._estimator.base import (
    create_training_dataset,
    restore_precision,
    roll_back_on_failure,
)
from dmlstats._estimator.classifier import Classifier, add_label_checks
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.classification.decision_scores import GaussianClassScores, compute_log
from dmlstats._solvers.classification.labels import (
    check_class_count,
    check_classes,
    check_label_list,
    compute_class_priors,
    get_label_indices,
)
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.mean_variance import GroupedMoments, Moments
from dmlstats._validation import check_flags, check_nonnegative, is_in_range
from dmlstats._warnings import warn
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.linalg import ScoreOutput

# The engine needs the summary's size before the pass that counts the classes.
_ASSUMED_CLASS_COUNT = 32
_MIN_ALPHA = 1e-10
# Replaces −∞, which would give NaN when it is multiplied by a count of 0.
_LOG_OF_ZERO = -1e200


@dataclass(frozen=True)
class NaiveBayesProblem:
    """Summarize each class in one pass, and return the summary and the priors.

    `previous` summarizes the rows of earlier calls. If classes are declared, it has them all.
    """

    summarize: Callable[[Block], Any]
    priors: np.ndarray | None
    previous: Any = None
    has_declared_classes: bool = False

    def __call__(self, rows: LazyRows) -> Algorithm[tuple[Any, np.ndarray]]:
        summary = yield from rows.reduce(
            self.summarize, element_count=_ASSUMED_CLASS_COUNT * rows.n_features
        )
        if self.has_declared_classes:
            classes = self.previous.groups
            indices = get_label_indices(classes, summary.groups)
            if (indices < 0).any():
                raise ValueError(
                    f"The target labels {summary.groups[indices < 0].tolist()!r:.80} in y do not "
                    f"exist in the initial classes that were declared, {classes.tolist()!r:.200}."
                )
            summary = replace(summary, groups=classes[indices])
        summary = (
            summary.sort_by_label() if self.previous is None else self.previous.merge_pair(summary)
        )
        if self.has_declared_classes:
            check_class_count(len(summary.groups))
        else:
            check_classes(summary.groups, summary.weight)
        return summary, compute_class_priors(self.priors, summary.weight)


class NaiveBayes(Classifier):
    _stored_fields = declare_fields("class_count_", has_declared_classes="_has_declared_classes")
    _class_summary: Any
    _has_declared_classes: bool

    @abstractmethod
    def _build_classifier_algorithm(self, data: Dataset) -> NaiveBayesProblem: ...

    @abstractmethod
    def _restore_summary(self, classes: pd.Index, stored: Any, feature_count: int) -> Any:
        """Return the summary whose `_class_summary` is `stored`, or an empty one for None."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to the fit, in one pass. The result is that of one fit on all the rows so far.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. If this fails, the model stays as it was.
        classes : list, optional
            All the classes. With it, the first call may have only one class, and any other label is
            an error from then on. Without it, new classes are added as they occur.
        """
        self._check_parameters()
        is_fitted = hasattr(self, "classes_")
        declared = None if classes is None else check_label_list(classes, "classes").sort_values()
        if declared is not None and len(declared) < 2:
            raise ValueError(f"classes must list at least 2 classes, got {classes!r}.")
        if is_fitted and declared is not None and declared.tolist() != self.classes_.tolist():
            raise ValueError(
                f"classes={classes!r:.200} is not the same as the classes so far, {self.classes_}."
            )
        data = create_training_dataset(
            [self], X, y, sample_weight, self._get_feature_schema() if is_fitted else None
        )
        labels = pd.Index(self.classes_) if is_fitted else declared
        has_declared_classes = declared is not None or (is_fitted and self._has_declared_classes)
        problem = self._build_classifier_algorithm(data)
        if labels is not None:
            stored = self._class_summary if is_fitted else None
            previous = self._restore_summary(labels, stored, data.rows.n_features)
            problem = replace(problem, previous=previous, has_declared_classes=has_declared_classes)
        with roll_back_on_failure([self]):
            commit = self._set_fitted_attributes if is_fitted else self._commit_fit
            commit(data, data.run(add_label_checks(data, problem)))
            self._has_declared_classes = has_declared_classes
        return self

    def predict_joint_log_proba(self, X: Any) -> Any:
        """Return log P(row, class) for each of `classes_`. For Dask input the result is lazy."""
        return self._predict_per_class(X, ScoreOutput.SCORES)

    def _set_summary(self, data: Dataset, summary: Any, stored: Any) -> None:
        self._set_classes(data, summary.groups)
        self.class_count_, self._class_summary = summary.weight.copy(), stored
        self._has_declared_classes = False


class GaussianNB(NaiveBayes):
    """Naive Bayes with a normal distribution for each class and column, in one pass.

    Parameters
    ----------
    priors : array of shape (n_classes,), optional
        The classes' probabilities, which sum to 1. The default is their fractions of the rows.
    var_smoothing : float, default=1e-9
        The fraction of the largest column variance that is added to every variance.

    Attributes
    ----------
    classes_, class_count_, class_prior_ : ndarray of shape (n_classes,)
    theta_, var_ : ndarray of shape (n_classes, n_features)
        The means and the smoothed variances.
    epsilon_ : float
        What was added to the variances. It accounts for the weights, and for all calls.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.naive_bayes import GaussianNB
    >>> GaussianNB().fit([[0], [1], [8], [9]], ["low", "low", "high", "high"]).predict([[7]])
    array(['high'], dtype=object)
    """

    _stored_fields = declare_fields(
        "class_prior_",
        "theta_",
        "var_",
        "epsilon_",
        class_moments=("_class_summary", Moments),
        priors="_priors",
        means="_means",
        variances="_variances",
    )

    def __init__(self, *, priors: Any = None, var_smoothing: float = 1e-9) -> None:
        self.priors = priors
        self.var_smoothing = var_smoothing

    def _check_parameters(self) -> None:
        check_nonnegative(self, "var_smoothing")
        priors = self._validate_priors("priors")
        self._require_parameter(
            "priors", priors is None or np.isclose(priors.sum(), 1), "probabilities whose sum is 1"
        )

    def _build_classifier_algorithm(self, data: Dataset) -> NaiveBayesProblem:
        return NaiveBayesProblem(GroupedMoments.from_finite_block, self._validate_priors("priors"))

    def _restore_summary(
        self, classes: pd.Index, stored: Moments | None, feature_count: int
    ) -> GroupedMoments:
        moments = Moments(*np.zeros((5, len(classes), feature_count))) if stored is None else stored
        return GroupedMoments(classes, moments)

    def _set_fitted_attributes(
        self, data: Dataset, result: tuple[GroupedMoments, np.ndarray]
    ) -> None:
        (grouped, priors), dtype = result, data.reader.dtype
        moments = grouped.moments
        self._set_summary(data, grouped, moments)
        self.epsilon_ = self.var_smoothing * grouped.merge_groups().compute_variance(0).max()
        # A class without rows has zeros, as in scikit-learn.
        means, variances = np.nan_to_num([moments.mean, moments.compute_variance(0)])
        arrays = priors, means, variances + self.epsilon_
        self._priors, self._means, self._variances = arrays
        self.class_prior_, self.theta_, self.var_ = (a.astype(dtype) for a in arrays)

    def _build_score_writer(self) -> Callable[[Block, Array], None]:
        priors, means, variances = map(
            restore_precision,
            (self.class_prior_, self.theta_, self.var_),
            (self._priors, self._means, self._variances),
        )
        variances = np.where(priors[:, None] > 0, variances, 1.0)
        if not variances.all():
            k, column = np.argwhere(variances == 0)[0]
            raise ValueError(
                f"Column {column} has no variance in class {self.classes_.tolist()[k]!r}, so there "
                "is no density. Fit X with a nonconstant column and var_smoothing > 0."
            )
        # A class without rows has a mean of 0, which must not count in the range.
        possible_means = means[priors > 0]
        origin = find_integer_origin(possible_means.min(axis=0), possible_means.max(axis=0))
        if not origin.any():
            return GaussianClassScores(priors, means, variances)
        remainders = np.where(means == self._means, self._class_summary.mean_remainder, 0)
        scores = GaussianClassScores(priors, means - origin + remainders, variances)
        return TransformChain((partial(subtract_origin, origin),), scores)


class MultinomialNB(NaiveBayes):
    """Naive Bayes for counts, such as those of words, in one pass. X may be sparse.

    Parameters
    ----------
    alpha : float or array of shape (n_features,), default=1.0
        The smoothing term, which is added to each class's count of each feature.
    force_alpha : bool, default=True
        If False, an `alpha` below 1e-10 is raised to that.
    fit_prior : bool, default=True
        Whether the priors are the classes' fractions of the rows, and not uniform.
    class_prior : array of shape (n_classes,), optional
        Overrides `fit_prior`.

    Attributes
    ----------
    classes_, class_count_, class_log_prior_ : ndarray of shape (n_classes,)
    feature_count_, feature_log_prob_ : ndarray of shape (n_classes, n_features)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.naive_bayes import MultinomialNB
    >>> MultinomialNB().fit([[3, 0], [0, 3]], [7, 3]).predict_proba([[1, 0]])
    array([[0.2, 0.8]])
    """

    _stored_fields = declare_fields(
        "feature_count_", "class_log_prior_", "feature_log_prob_", class_sums="_class_summary"
    )

    _accepts_sparse = True

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Any = None,
    ) -> None:
        self.alpha = alpha
        self.force_alpha = force_alpha
        self.fit_prior = fit_prior
        self.class_prior = class_prior

    def _check_parameters(self) -> None:
        check_flags(self, "force_alpha", "fit_prior")
        self._validate_priors("class_prior")
        self._require_parameter(
            "alpha",
            is_in_range(self.alpha),
            "a finite number of at least 0, or one for each feature",
        )

    def _build_classifier_algorithm(self, data: Dataset) -> NaiveBayesProblem:
        self._require_parameter(
            "alpha",
            np.shape(self.alpha) in ((), (data.rows.n_features,)),
            f"one number or n_features={data.rows.n_features} of them",
        )
        return NaiveBayesProblem(
            partial(GroupSums.from_counts, caller="MultinomialNB"),
            self._validate_priors("class_prior"),
        )

    def _restore_summary(
        self, classes: pd.Index, stored: np.ndarray | None, feature_count: int
    ) -> GroupSums:
        return GroupSums(
            classes, np.zeros((len(classes), 1 + feature_count)) if stored is None else stored
        )

    def _set_fitted_attributes(self, data: Dataset, result: tuple[GroupSums, np.ndarray]) -> None:
        counts, priors = result
        self._set_summary(data, counts, counts.totals)
        self._fitted_dtype = "float64"
        self.feature_count_ = counts.totals[:, 1:].copy()
        is_uniform = self.class_prior is None and not self.fit_prior
        self.class_log_prior_ = compute_log(
            np.full(len(priors), 1 / len(priors)) if is_uniform else priors
        )
        alpha = np.maximum(self.alpha, 0 if self.force_alpha else _MIN_ALPHA)
        if np.any(alpha != self.alpha):
            warn(
                f"alpha too small will result in numeric errors, setting alpha = {_MIN_ALPHA:.1e}. "
                "Set force_alpha=True to keep it."
            )
        smoothed = self.feature_count_ + alpha
        totals = smoothed.sum(axis=1, keepdims=True)
        self.feature_log_prob_ = compute_log(smoothed / np.where(totals > 0, totals, 1))

    def _build_score_writer(self) -> Affine:
        matrix = np.maximum(self.feature_log_prob_.T, _LOG_OF_ZERO, order="C")
        return Affine(np.zeros(len(matrix)), matrix, self.class_log_prior_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.classifier_tags.poor_score = True  # On the checks' blobs, which are not counts.
        return tags
