"""Gradient boosting with histograms."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.classifier import Classifier
from dmlstats._estimator.regressor import Regressor, check_single_target, warn_if_column_target
from dmlstats._solvers.classification.labels import check_single_label_column
from dmlstats._solvers.trees.boosting import BoostedModel
from dmlstats._summaries.core.block import Block
from dmlstats._validation import check_options, is_in_range
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.trees import Loss
from dmlstats.ensemble._base import Writer
from dmlstats.ensemble._boosting_base import LOG_LINK_LOSSES, BoostingBase

_FLOAT64 = np.dtype(np.float64)
_REGRESSION_LOSSES = "squared_error", "absolute_error", "poisson", "gamma", "quantile"


class HistGradientBoostingRegressor(BoostingBase, Regressor):
    """Gradient-boosted regression trees on binned features.

    With one seed, the model is the same for any partitions, workers and threads. Features may be
    missing, infinite, categorical or text.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson", "gamma", "quantile"}
        With "poisson" and "gamma", the trees add up to the log of the prediction.
    quantile : float, optional
        The quantile that the loss "quantile" estimates, between 0 and 1.
    learning_rate : float
        The factor of each tree's values.
    max_iter : int
        The maximum number of iterations.
    max_leaf_nodes : int or None
        The maximum number of leaves in a tree. The splits with the highest gain come first.
    max_depth : int or None
        The maximum number of splits from the root to a leaf.
    min_samples_leaf : int
        The minimum number of rows in a leaf, whatever their positive weights.
    l2_regularization : float
        The penalty on the squares of the leaves' values.
    max_features : float
        The fraction of the features that each node draws at random to split on.
    max_bins : int
        The maximum number of bins of a numerical feature, up to 255. Missing values have their own.
    categorical_features : "from_dtype", None, or array of indices, names or booleans
        The features whose values are categories. "from_dtype" selects a frame's columns of
        categories and of text. A category that the fit has not seen counts as missing.
    monotonic_cst : array or dict of -1, 0 and 1, optional
        For each feature, or by its name: whether the result must decrease or increase with it.
    interaction_cst : "pairwise", "no_interactions" or list of sets of indices, optional
        The features that may share a path from the root. Those in no set form one more.
    warm_start : bool
        Whether `fit` adds iterations to the fitted model, up to `max_iter` in all.
    early_stopping : "auto" or bool
        "auto" stops early if there are more than 10,000 rows, or if `fit` gets `X_val`.
    scoring : "loss", str, callable or None
        The score for early stopping: minus the loss, a scorer of scikit-learn, or `score`.
    validation_fraction : float, int or None
        The fraction or number of rows that early stopping holds out. None scores the training rows.
    n_iter_no_change : int
        The fit stops once this many iterations have not improved the score by `tol`.
    tol : float
    verbose : int
        Whether to show the progress bar, which has the training loss.
    random_state : int, RandomState or None
        The seed for the validation rows, `max_features` and `subsample`.
    subsample : float
        The probability that a training row is used in an iteration.

    Attributes
    ----------
    n_iter_, n_trees_per_iteration_ : int
    do_early_stopping_ : bool
    train_score_, validation_score_ : ndarray
        With early stopping, the score before the first iteration and after each. Otherwise empty.
    is_categorical_ : ndarray of bool, or None
    feature_importances_ : ndarray of shape (n_features,)

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> model = HistGradientBoostingRegressor(max_iter=30).fit(X, y)
    >>> round(model.score(X, y), 1)
    0.8
    """

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        quantile: float | None = None,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: Any = "from_dtype",
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        warm_start: bool = False,
        early_stopping: str | bool = "auto",
        scoring: Any = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Any = None,
        subsample: float = 1.0,
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.max_leaf_nodes = max_leaf_nodes
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.warm_start = warm_start
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.subsample = subsample

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each iteration."""
        return self._iterate_stages("predict", X)

    def _get_loss(self) -> tuple[Loss, float]:
        check_options(self, loss=_REGRESSION_LOSSES)
        if self.loss != "quantile":
            return Loss[self.loss.upper()], 0.0
        quantile: Any = self.quantile
        is_valid = is_in_range(quantile, max_ndim=0) and 0 < quantile < 1
        self._require_parameter("quantile", is_valid, "between 0 and 1 for loss='quantile'")
        return Loss.QUANTILE, float(quantile)

    def _check_target_shape(self, data: Dataset) -> None:
        check_single_target(data)
        warn_if_column_target(data)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[BoostedModel]:
        return self._build_plan(data)

    def _set_score_attributes(self, classes: pd.Index | None) -> None:
        self._target_names = [None]

    def _build_predict_output(self, data: Dataset) -> Output:
        write = self._build_raw_writer()
        if Loss[self._loss_name] in LOG_LINK_LOSSES:
            write = partial(_write_exponentials, write)
        return Output(write, 1, _FLOAT64, flat=True)


class HistGradientBoostingClassifier(BoostingBase, Classifier):
    """Gradient-boosted classification trees on binned features.

    With one seed, the model is the same for any partitions, workers and threads. Features may be
    missing, infinite, categorical or text. An iteration adds one tree for two classes, and
    otherwise one for each class.

    Parameters
    ----------
    loss : "log_loss"
    learning_rate : float
        The factor of each tree's values.
    max_iter : int
        The maximum number of iterations.
    max_leaf_nodes : int or None
        The maximum number of leaves in a tree. The splits with the highest gain come first.
    max_depth : int or None
        The maximum number of splits from the root to a leaf.
    min_samples_leaf : int
        The minimum number of rows in a leaf, whatever their positive weights.
    l2_regularization : float
        The penalty on the squares of the leaves' values.
    max_features : float
        The fraction of the features that each node draws at random to split on.
    max_bins : int
        The maximum number of bins of a numerical feature, up to 255. Missing values have their own.
    categorical_features : "from_dtype", None, or array of indices, names or booleans
        The features whose values are categories. "from_dtype" selects a frame's columns of
        categories and of text. A category that the fit has not seen counts as missing.
    monotonic_cst : array or dict of -1, 0 and 1, optional
        For each feature, or by its name: whether the result must decrease or increase with it.
    interaction_cst : "pairwise", "no_interactions" or list of sets of indices, optional
        The features that may share a path from the root. Those in no set form one more.
    warm_start : bool
        Whether `fit` adds iterations to the fitted model, up to `max_iter` in all.
    early_stopping : "auto" or bool
        "auto" stops early if there are more than 10,000 rows, or if `fit` gets `X_val`.
    scoring : "loss", str, callable or None
        The score for early stopping: minus the loss, a scorer of scikit-learn, or `score`.
    validation_fraction : float, int or None
        The fraction or number of rows that early stopping holds out. None scores the training rows.
    n_iter_no_change : int
        The fit stops once this many iterations have not improved the score by `tol`.
    tol : float
    verbose : int
        Whether to show the progress bar, which has the training loss.
    random_state : int, RandomState or None
        The seed for the validation rows, `max_features` and `subsample`.
    subsample : float
        The probability that a training row is used in an iteration.
    class_weight : dict or "balanced", optional
        A factor for the weights of each class. "balanced" is inverse to its number of rows.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_iter_, n_trees_per_iteration_ : int
    do_early_stopping_ : bool
    train_score_, validation_score_ : ndarray
        With early stopping, the score before the first iteration and after each. Otherwise empty.
    is_categorical_ : ndarray of bool, or None
    feature_importances_ : ndarray of shape (n_features,)

    Examples
    --------
    >>> from dmlstats.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True, chunks=600)
    >>> model = HistGradientBoostingClassifier(max_iter=10).fit(X, y)
    >>> model.n_trees_per_iteration_, model.score(X, y) > 0.95
    (10, True)
    """

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: Any = "from_dtype",
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        warm_start: bool = False,
        early_stopping: str | bool = "auto",
        scoring: Any = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Any = None,
        class_weight: Any = None,
        subsample: float = 1.0,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.max_leaf_nodes = max_leaf_nodes
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.warm_start = warm_start
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.class_weight = class_weight
        self.subsample = subsample

    def decision_function(self, X: Any) -> Any:
        """Return each class's score, or for two classes the log-odds of the second.

        For Dask input the result is lazy.
        """
        data = self._create_dataset(X)
        names = self.classes_.tolist() if len(self.classes_) > 2 else [self._target_name]
        return compute_output(data, self._build_decision_output(data), lambda: names)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each iteration."""
        return self._iterate_stages("predict", X)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict_proba` after each iteration."""
        return self._iterate_stages("predict_proba", X)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield the result of `decision_function` after each iteration."""
        return self._iterate_stages("decision_function", X)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        weights = self.class_weight
        is_valid = (
            is_in_range([0, *weights.values()])
            if isinstance(weights, dict)
            else (weights is None or (isinstance(weights, str) and weights == "balanced"))
        )
        requirement = "None, 'balanced', or a dict of non-negative weights"
        self._require_parameter("class_weight", is_valid, requirement)

    def _get_loss(self) -> tuple[Loss, float]:
        check_options(self, loss=("log_loss",))
        return Loss.BINOMIAL, 0.0

    def _check_target_shape(self, data: Dataset) -> None:
        check_single_label_column(data)

    def _build_classifier_algorithm(self, data: Dataset) -> AlgorithmFactory[BoostedModel]:
        return self._build_plan(data)

    def _set_fitted_attributes(self, data: Dataset, result: BoostedModel) -> None:
        super()._set_fitted_attributes(data, result)
        self._set_classes(data, result.classes)

    def _set_score_attributes(self, classes: pd.Index | None) -> None:
        self.classes_, self._target_name = np.asarray(classes), None

    def _get_output_dtype(self, data: Dataset) -> np.dtype:
        return _FLOAT64

    def _build_decision_output(self, data: Dataset) -> Output:
        count = len(self.classes_) if len(self.classes_) > 2 else 1
        return Output(self._build_raw_writer(), count, _FLOAT64, flat=count == 1)

    def _build_score_writer(self) -> Writer:
        write = self._build_raw_writer()
        return write if len(self.classes_) > 2 else partial(_write_binary_scores, write)


def _write_exponentials(write: Writer, block: Block, out: Array) -> None:
    write(block, out)
    np.exp(out, out=out)


def _write_binary_scores(write: Writer, block: Block, out: Array) -> None:
    out[:, 0] = 0
    write(block, out[:, 1:])
