"""`cross_validate` and `cross_val_score`, and the choice of how folds are fitted."""

from dataclasses import replace
from typing import Any

import numpy as np
import sklearn.model_selection
from sklearn import get_config
from sklearn.base import clone, is_clusterer
from sklearn.frozen import FrozenEstimator

from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._estimator.cross_validation import select_labels
from dmlstats._estimator.fusion import is_fusable, is_native_estimator
from dmlstats._estimator.resource_parameters import apply_resource_parameters
from dmlstats._solvers.cross_validation.split_strategies import FoldStrategy
from dmlstats._validation import check_flag, make_argument_error
from dmlstats.model_selection._batched_search import run_batched_search
from dmlstats.model_selection._fit_arguments import FitArguments, ResolvedCv
from dmlstats.model_selection._scorers import has_algorithm, is_multimetric, parse_scoring
from dmlstats.model_selection._search_state import ScoreTable, SearchPlan, SearchResult
from dmlstats.model_selection._sequential_search import refit_best, run_sequential_search
from dmlstats.model_selection._split import split_arrays


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: Any = np.nan,
    sample_weight: Any = None,
    offset: Any = None,
) -> dict[str, Any]:
    """Return an estimator's scores on each fold's test rows, after a fit to its training rows.

    All folds and scores share their reads of the data.

    Parameters
    ----------
    estimator : estimator or pipeline
        It is cloned, and not modified.
    X, y, groups, sample_weight, offset
        As for `GridSearchCV.fit`.
    scoring, cv, n_jobs, verbose, pre_dispatch, return_train_score, error_score
        As for `GridSearchCV`.
    params : dict, optional
        Arguments of the estimator's `fit`. As in scikit-learn, weights that are passed here do not
        count in the scores, unless metadata routing is enabled.
    return_estimator, return_indices : bool, default=False
        Whether to return each fold's fitted estimator, and its row indices. For Dask input the
        indices are lazy.

    Returns
    -------
    dict
        An array for each of "fit_time", "score_time" and "test_score", or with several metrics
        "test_<name>". The options add "train_<name>", "estimator" and "indices".

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import LinearRegression
    >>> from dmlstats.model_selection import cross_validate
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> scoring = ["r2", "neg_mean_absolute_error"]
    >>> cross_validate(LinearRegression(), X, y, cv=3, scoring=scoring)["test_r2"].round(2)
    array([0.47, 0.49, 0.51])
    """
    flags = {
        "return_train_score": return_train_score,
        "return_estimator": return_estimator,
        "return_indices": return_indices,
    }
    for name, flag in flags.items():
        check_flag(flag, name)
    arguments = FitArguments.from_params(
        X, y, groups, params, sample_weight=sample_weight, offset=offset
    )
    arguments.check_groups(cv)
    # Without metadata routing, scikit-learn cannot weight the scores.
    if sample_weight is None and arguments.needs_scikit_learn([estimator]):
        return sklearn.model_selection.cross_validate(
            estimator, **build_reference_arguments(arguments), scoring=scoring, cv=cv,
            n_jobs=n_jobs, verbose=verbose, pre_dispatch=pre_dispatch, error_score=error_score,
            **flags,
        )  # fmt: skip
    scorers = parse_scoring(scoring, estimator)
    plan = SearchPlan([clone(estimator)], scorers, error_score, return_train_score)
    with apply_resource_parameters(n_jobs, verbose, "cross_validate"):
        cv = arguments.resolve_cv(cv, estimator)
        scores = run_search(replace(plan, return_estimator=return_estimator), cv, arguments).scores
    scores.warn_of_failures()
    results = dict(zip(("fit_time", "score_time"), scores.seconds[0].T, strict=True))
    if return_estimator:  # A fit that failed leaves an unfitted clone.
        folds = range(cv.n_splits)
        results["estimator"] = [scores.estimators.get((0, k), clone(estimator)) for k in folds]
    if return_indices:
        results["indices"] = dict(zip(("train", "test"), _list_indices(cv, arguments), strict=True))
    for name, by_subset in zip(scores.names, scores.values[0].T, strict=True):
        results |= dict(zip((f"test_{name}", f"train_{name}"), by_subset, strict=False))
    return results


def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    error_score: Any = np.nan,
    sample_weight: Any = None,
    offset: Any = None,
) -> np.ndarray:
    """Return the "test_score" of `cross_validate`, which has the same parameters, for one metric.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import LinearRegression
    >>> from dmlstats.model_selection import cross_val_score
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> cross_val_score(LinearRegression(), X, y, cv=3).round(2)
    array([0.47, 0.49, 0.51])
    """
    if is_multimetric(scoring):
        raise make_argument_error(scoring, "scoring", "one metric; cross_validate takes several")
    results = cross_validate(
        estimator, X, y, groups=groups, scoring=scoring, cv=cv, n_jobs=n_jobs, verbose=verbose,
        params=params, pre_dispatch=pre_dispatch, error_score=error_score,
        sample_weight=sample_weight, offset=offset,
    )  # fmt: skip
    if "test_score" not in results:
        raise ValueError("scoring must return a number, but returned a dict. Use cross_validate.")
    return results["test_score"]


def build_reference_arguments(arguments: FitArguments) -> dict[str, Any]:
    """Return X, y, `groups` and `params` for a cross-validation function of scikit-learn's."""
    tables = arguments.resolve_tables()
    names = ("X", "y") if get_config()["enable_metadata_routing"] else ("X", "y", "groups")
    keywords = {name: tables.pop(name, None) for name in names}
    return keywords | {"params": tables | arguments.params}


def _list_indices(cv: ResolvedCv, arguments: FitArguments) -> list[tuple[Any, ...]]:
    """Return the indices of all training sets, and those of all test sets."""
    if not isinstance(cv, FoldStrategy):
        sides: Any = cv.train_sets, cv.test_sets
        return [tuple(row_set.indices for row_set in row_sets) for row_sets in sides]
    labels = select_labels(cv, arguments.y, arguments.groups)
    return list(zip(*split_arrays([arguments.X], cv, labels, as_indices=True), strict=True))


def run_search(plan: SearchPlan, cv: ResolvedCv, arguments: FitArguments) -> SearchResult:
    """Fit and score all candidates on all folds, in shared passes if that is possible."""
    X, candidates = arguments.X, plan.candidates
    for candidate in candidates if is_dask(X) else ():
        if not is_native_estimator(candidate):
            raise TypeError(
                f"{type(candidate).__module__}.{type(candidate).__name__} is not a dmlstats "
                "estimator, or overrides its methods, so it would load all the Dask input into one "
                "process. Use a dmlstats estimator, or pass data in memory."
            )
    # Only the public `fit` of a clusterer sets `labels_`.
    has_labels = is_clusterer(candidates[0])
    if (
        arguments.params
        or arguments.count_label_columns(candidates[0]) > 1
        or (has_labels and plan.return_estimator)
        or not all(is_fusable(candidate, X) for candidate in candidates)
        or not all(has_algorithm(scorer, candidates[0]) for scorer in plan.scorers.values())
    ):
        return run_sequential_search(plan, cv, arguments)
    if not (plan.refit and has_labels):
        return run_batched_search(plan, cv, arguments)
    scores = run_batched_search(replace(plan, refit=False, selector=None), cv, arguments).scores
    return refit_best(plan, scores, arguments)


def fit_folds(
    estimator: Any, cv: ResolvedCv, arguments: FitArguments, refit: bool = False
) -> tuple[list[Any], Any]:
    """Return a clone fitted to each training set, and with `refit` one fitted to all rows."""
    if isinstance(estimator, FrozenEstimator):
        return [estimator] * cv.n_splits, estimator
    plan = SearchPlan([clone(estimator)], {}, "raise", False, _select_first, refit, True)
    result = run_search(plan, cv, arguments)
    return [result.scores.estimators[0, k] for k in range(cv.n_splits)], result.best_estimator


def _select_first(_: ScoreTable) -> int:
    return 0
