"""Each feature's association with the target, from one pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import feature_selection

from dmlstats._engine.core.algorithm import Algorithm
from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import as_2d_table
from dmlstats._solvers.classification.labels import build_label_data
from dmlstats._solvers.preprocessing.feature_selection import (
    compute_anova,
    compute_chi_squared,
    compute_correlation_test,
    compute_correlations,
)
from dmlstats._validation import check_flag


def f_classif(X: Any, y: Any, *, sample_weight: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's one-way ANOVA F statistic across the classes of y, and its p-value.

    Both are NaN for a constant feature.

    Parameters
    ----------
    X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
    y : array, Series, Dask collection or column name
    sample_weight : array, Series, Dask collection, column name or number, optional
        Frequency weights: how many times each row counts.

    Examples
    --------
    >>> from dmlstats.feature_selection import f_classif
    >>> f_classif([[1, 1], [2, 3], [5, 2], [6, 4]], ["ash", "ash", "elm", "elm"])[0]
    array([32. ,  0.5])
    """
    return _compute_scores(f_classif, X, y, sample_weight)


def chi2(X: Any, y: Any, *, sample_weight: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's χ² statistic of its sums in the classes of y, and its p-value.

    X holds counts or frequencies, which must not be negative. The arguments are those of
    `f_classif`, but y may also be multilabel, with several columns of 0 and 1.

    Examples
    --------
    >>> from dmlstats.feature_selection import chi2
    >>> chi2([[4, 1], [4, 1], [0, 1], [0, 1]], ["ash", "ash", "elm", "elm"])[0]
    array([8., 0.])
    """
    return _compute_scores(chi2, X, y, sample_weight)


def f_regression(
    X: Any, y: Any, *, center: bool = True, force_finite: bool = True, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the F statistic of the regression of y on each single feature, and its p-value.

    Parameters
    ----------
    X, y, sample_weight
        As for `f_classif`, with a numeric y.
    center : bool, default=True
        Whether each regression has an intercept.
    force_finite : bool, default=True
        Whether a constant feature gets 0 and a p-value of 1 instead of NaN, and a perfect fit the
        largest float instead of infinity.

    Examples
    --------
    >>> from dmlstats.feature_selection import f_regression
    >>> f_regression([[1, 7], [2, 7], [3, 7]], [1, 3, 4])[0].round(6)
    array([27.,  0.])
    """
    options = {"center": center, "force_finite": force_finite}
    return _compute_scores(partial(f_regression, **options), X, y, sample_weight)


def r_regression(
    X: Any, y: Any, *, center: bool = True, force_finite: bool = True, sample_weight: Any = None
) -> np.ndarray:
    """Return each feature's Pearson correlation with y. The arguments are those of `f_regression`.

    Examples
    --------
    >>> from dmlstats.feature_selection import r_regression
    >>> r_regression([[3, 7], [2, 7], [1, 7]], [1, 2, 3]).round(6)
    array([-1.,  0.])
    """
    options = {"center": center, "force_finite": force_finite}
    return _compute_scores(partial(r_regression, **options), X, y, sample_weight)


class ScoreAlgorithm(NamedTuple):
    """The algorithm of a score function, and its `Estimator._target_type`."""

    run: Callable[..., Algorithm[Any]]
    target_type: str


_ALGORITHMS = {
    f_classif: ScoreAlgorithm(compute_anova, "labels"),
    chi2: ScoreAlgorithm(compute_chi_squared, "labels"),
    f_regression: ScoreAlgorithm(compute_correlation_test, "numbers"),
    r_regression: ScoreAlgorithm(compute_correlations, "numbers"),
}
for _function in _ALGORITHMS:
    _function.__module__ = __package__  # A pickle names the public module.


def find_score_algorithm(score_func: Any) -> ScoreAlgorithm | None:
    """Return the algorithm for our function, for scikit-learn's, or for a `partial` of either."""
    options = {}
    if type(score_func) is partial and not score_func.args:
        score_func, options = score_func.func, score_func.keywords
    for function, (run, target_type) in _ALGORITHMS.items():
        if score_func in (function, getattr(feature_selection, function.__name__)):
            known_options = {"center", "force_finite"} if target_type == "numbers" else set()
            if options.keys() <= known_options:
                for name, value in options.items():
                    check_flag(value, name)
                return ScoreAlgorithm(partial(run, **options), target_type)
    return None


def _compute_scores(score_func: Any, X: Any, y: Any, sample_weight: Any) -> Any:
    algorithm = find_score_algorithm(score_func)
    assert algorithm is not None
    if y is None:
        raise ValueError("The scores require y to be passed, but the target y is None.")
    if algorithm.target_type == "labels":
        data = build_label_data({"y": y}, sample_weight, X=as_2d_table(X), is_single_column=False)
    else:
        data = Dataset.from_arguments(as_2d_table(X), y, sample_weight)
    return data.run(algorithm.run)
