"""The isolation forest."""

__lazy_modules__ = ["dmlstats._solvers.forests.isolation_forest"]

from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.tree import ExtraTreeRegressor
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.forests.isolation_forest import (
    IsolationFit,
    IsolationPlan,
    get_max_depth,
    write_scores,
)
from dmlstats._solvers.forests.parameters import count_max_features
from dmlstats._summaries.core.block import Block
from dmlstats._warnings import warn
from dmlstats.devices.columns import Array
from dmlstats.ensemble._forest_base import ForestModel
from dmlstats.ensemble._tree_export import export_tree


class IsolationForest(OutlierMixin, ForestModel):
    """Detects anomalies by how few random splits separate a row from a sample of the others.

    A fit reads the data once, and a numeric `contamination` adds the passes of an exact quantile.
    Features may have missing and infinite values.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_samples : "auto", int or float, default="auto"
        The number of rows that each tree draws, in proportion to their weights. A float is a
        fraction of the rows, and "auto" is 256.
    contamination : "auto" or float, default="auto"
        The fraction of the training rows that `predict` calls outliers, at most 0.5. With "auto",
        an outlier's path is shorter than that of a row in a random tree.
    max_features : int or float, default=1.0
        The number or the fraction of the features that each tree draws.
    bootstrap : bool, default=False
        Whether rows are drawn with replacement.
    n_jobs : int, optional
        The number of threads in this process. By default all are used.
    random_state : int or RandomState, optional
        One seed gives one forest, for any partitioning and any number of workers and threads.
    verbose : int, default=0
        If positive, show the progress bar.
    warm_start : bool, default=False
        Whether `fit` adds trees to those of the last fit, up to `n_estimators`.

    Attributes
    ----------
    offset_ : float
        `decision_function` is `score_samples` minus this.
    max_samples_ : int
    expected_value_ : float
        The base value of `shap_values`.
    estimators_ : sequence of scikit-learn's `ExtraTreeRegressor`
    estimators_samples_, estimators_features_ : list of ndarray
        Each tree's row numbers and features.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.ensemble import IsolationForest
    >>> X = [[value / 10] for value in range(20)] + [[50]]
    >>> IsolationForest(random_state=0).fit(X).predict([[1], [40]])
    array([ 1, -1])
    """

    _stored_fields = declare_fields(
        "offset_", "max_samples_", "estimators_samples_", "estimators_features_"
    )
    estimators_samples_: list[np.ndarray]
    estimators_features_: list[np.ndarray]

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: str | float = "auto",
        contamination: str | float = "auto",
        max_features: float = 1.0,
        bootstrap: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_samples = max_samples
        self.contamination = contamination
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start

    @property
    def estimator_(self) -> Any:
        """An unfitted scikit-learn tree with the parameters of this forest's trees."""
        check_is_fitted(self)
        return ExtraTreeRegressor(max_features=1, max_depth=get_max_depth(self.max_samples_))

    @property
    def feature_importances_(self) -> np.ndarray:
        """Absent, since random splits have no gain. `shap_values` explains each row's score."""
        raise AttributeError("IsolationForest has no feature_importances_. Use shap_values.")

    @with_resource_parameters
    def predict(self, X: Any) -> Any:
        """Return -1 for each outlier and 1 for the others. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_predict_output(data), lambda: ["prediction"])

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to X, and return `predict(X)`."""
        return self.fit(X, y, sample_weight).predict(X)

    @with_resource_parameters
    def decision_function(self, X: Any) -> Any:
        """Return `score_samples(X) - offset_`, which is negative for an outlier."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_decision_output(data), lambda: ["decision"])

    @with_resource_parameters
    def score_samples(self, X: Any) -> Any:
        """Return scores from -1, for the most abnormal rows, up to 0. They are lazy on Dask."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_score_output(0.0), lambda: ["score"])

    def _build_score_output(self, offset: float) -> Output:
        return Output(partial(write_scores, self._trees, offset), 1, np.dtype(np.float64), True)

    def _build_decision_output(self, data: Dataset) -> Output:
        return self._build_score_output(self.offset_)

    def _build_predict_output(self, data: Dataset) -> Output:
        write = partial(_write_signs, self._build_decision_output(data))
        return Output(write, 1, np.dtype(np.int64), flat=True)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._require_count_or_fraction("max_samples", 1, 1, ("auto",))
        self._require_count_or_fraction("max_features", 1, 1)
        value = self.contamination
        is_valid = 0 < float(value) <= 0.5 if isinstance(value, Real) else value == "auto"
        self._require_parameter("contamination", is_valid, "'auto' or a float in (0, 0.5]")

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[tuple[Any, ...]]:
        feature_count = data.rows.n_features
        is_valid = self.max_features <= feature_count
        self._require_parameter("max_features", is_valid, f"at most the {feature_count} features")
        previous, seeds = self._plan_trees(data)
        plan = IsolationPlan(
            seeds[len(self) if previous else 0 :], self.max_samples,
            count_max_features(self.max_features, feature_count), self.bootstrap,
            self.contamination, previous,
        )  # fmt: skip
        retained = (self.estimators_samples_, self.estimators_features_) if previous else ([], [])
        return partial(_fit, plan, (seeds, *retained))

    def _set_fitted_attributes(self, data: Dataset, result: tuple[Any, ...]) -> None:
        fit, seeds, retained_samples, retained_features = result
        if isinstance(self.max_samples, Integral) and self.max_samples > fit.row_count:
            warn(
                f"max_samples={self.max_samples} exceeds the {fit.row_count} rows, so max_samples "
                "will be set to n_samples for estimation."
            )
        self._set_forest(fit.forest, seeds)
        self.estimators_samples_ = [*retained_samples, *fit.samples]
        self.estimators_features_ = [*retained_features, *fit.features]
        self.offset_, self.max_samples_ = fit.offset, len(self.estimators_samples_[-1])

    def _export_tree(self, estimator: Any, index: int) -> None:
        """As in scikit-learn, a tree takes only the columns of its `estimators_features_`."""
        forest, features = self._get_forest().get_tree(index), self.estimators_features_[index]
        indices = np.where(
            forest.trees.features < 0, -1, features.searchsorted(forest.trees.features)
        )
        forest = replace(forest, trees=replace(forest.trees, features=indices))
        estimator.tree_ = export_tree(forest, np.full(len(features), -1, np.intp), None)
        estimator.n_features_in_, estimator.n_outputs_ = len(features), 1
        estimator.max_features_, estimator.is_categorical_ = 1, None


def _fit(
    plan: IsolationPlan, retained: tuple[Any, ...], rows: LazyRows
) -> Algorithm[tuple[Any, ...]]:
    fit: IsolationFit = yield from plan(rows)
    return fit, *retained


def _write_signs(decisions: Output, block: Block, out: Array) -> None:
    out[...] = 1 - 2 * (decisions.compute_block(block) < 0)
