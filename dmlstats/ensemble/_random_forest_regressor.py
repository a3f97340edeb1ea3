"""The random forest for numeric targets."""

from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.tree import DecisionTreeRegressor

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.regressor import Regressor
from dmlstats._estimator.serialization import declare_fields
from dmlstats._warnings import warn
from dmlstats.ensemble._random_forest_base import RandomForestBase, RandomForestFit


class RandomForestRegressor(MultiOutputMixin, Regressor, RandomForestBase):
    """The mean of regression trees, each grown on a sample of all rows and of the features.

    Features are divided into at most 255 bins. They may have missing and infinite values.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    criterion : "squared_error", "poisson" or "absolute_error", default="squared_error"
        "absolute_error" is much slower, and needs the binned rows to fit in each worker.
    max_depth : int, optional
        By default a tree grows until its leaves are pure or too small to split.
    min_samples_split, min_samples_leaf : int or float, default=2, 1
        The fewest distinct rows in a node that is split, and in a leaf. A float is a fraction of
        all rows.
    min_weight_fraction_leaf : float, default=0
        The smallest share of a tree's weight in a leaf.
    max_features : "sqrt", "log2", int, float or None, default=1.0
        How many features each node draws. A float is a fraction of them, and None is all.
    max_leaf_nodes : int, optional
        A limit on a tree's leaves. The splits of the highest gain are made first.
    min_impurity_decrease : float, default=0
        The smallest decrease in a tree's mean impurity that a split must give.
    bootstrap : bool, default=True
        Whether each tree draws its rows with replacement, in proportion to their weights.
    oob_score : bool or callable, default=False
        Whether to score each row with the trees that did not draw it. A function gets
        `(y_true, y_predicted)`.
    n_jobs : int, optional
        The number of threads in this process. By default all are used.
    random_state : int or RandomState, optional
        One seed gives one forest, for any partitioning and any number of workers and threads.
    verbose : int, default=0
        If positive, show the progress bar.
    warm_start : bool, default=False
        Whether `fit` adds trees to those of the last fit, up to `n_estimators`.
    ccp_alpha : float, default=0
        The cost of a leaf in cost-complexity pruning.
    max_samples : int or float, optional
        The number of draws for each tree, or its ratio to the total weight. By default it is the
        number of rows.
    monotonic_cst : array or dict of -1, 0 and 1, optional
        The direction in which the prediction must follow each feature.
    categorical_features : "from_dtype", or array of int, str or bool, optional
        The features that are split into two sets of categories. "from_dtype" selects a frame's
        categorical and text columns.

    Attributes
    ----------
    oob_score_ : float
        With `oob_score`, the out-of-bag R².
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        With `oob_score`, if it fits in memory.
    feature_importances_ : ndarray of shape (n_features,)
    expected_value_ : float or ndarray
        The base value of `shap_values`.
    estimators_ : sequence of scikit-learn's decision trees
    is_categorical_ : ndarray of bool, or None
    n_outputs_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.ensemble import RandomForestRegressor
    >>> X, y = [[0], [1], [2], [10], [11], [12]] * 5, [1, 1, 1, 5, 5, 5] * 5
    >>> RandomForestRegressor(10, random_state=0).fit(X, y).predict([[1], [11]])
    array([1., 5.])
    """

    _stored_fields = declare_fields("oob_prediction_")
    _criteria = "squared_error", "friedman_mse", "absolute_error", "poisson"
    _tree_class = DecisionTreeRegressor

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.ccp_alpha = ccp_alpha
        self.max_samples = max_samples
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features
        if isinstance(criterion, str) and criterion == "friedman_mse":
            message = (
                "scikit-learn deprecates criterion='friedman_mse'. 'squared_error' is the same."
            )
            warn(message, FutureWarning)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[RandomForestFit]:
        return self._build_forest_algorithm(data, data.reader.n_targets)

    def _set_fitted_attributes(self, data: Dataset, result: RandomForestFit) -> None:
        self._set_forest_attributes(result)
        if self.n_outputs_ == 1 and not data.has_flat_target:
            warn(
                "A column-vector y was passed when a 1d array was expected.", DataConversionWarning
            )
        if result.out_of_bag and (outputs := self._set_oob_score(result.out_of_bag)) is not None:
            self.oob_prediction_ = outputs if self.n_outputs_ > 1 else outputs[:, 0]

    def _build_predict_output(self, data: Dataset) -> Output:
        count = self.n_outputs_
        return Output(self._build_raw_writer(), count, np.dtype(np.float64), flat=count == 1)
