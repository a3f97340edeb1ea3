"""The search for the parameters that score best."""

import copy
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import sklearn.model_selection
from sklearn.base import clone
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.callbacks import CallbackMixin, has_callbacks
from dmlstats._estimator.eager_steps import get_weight_arguments, split_named_columns
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._validation import check_flags, check_positive_integers, is_integer
from dmlstats.model_selection._cross_validate import run_search
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_estimator import (
    ComputedAttribute,
    MetaEstimator,
    create_method_check,
    delegate_method,
)
from dmlstats.model_selection._scorers import is_multimetric, parse_scoring, score_tables
from dmlstats.model_selection._search_state import (
    Grid,
    SearchPlan,
    build_cv_results,
    check_multimetric_refit,
    get_refit_metric,
    select_best_index,
)


def _has_out_of_fold_transform(search: "Search") -> bool:
    """Return whether a search has `transform`, and any of its candidates needs cross-fitting."""
    if not hasattr(search, "transform"):
        return False
    grids = getattr(search, "param_grid", None) or getattr(search, "param_distributions", [])
    options = [search.estimator]
    for grid in [grids] if isinstance(grids, dict) else grids:
        options += chain(*(values for values in grid.values() if isinstance(values, list | tuple)))
    return any(isinstance(item, Estimator) and item._needs_cross_fitting for item in options)


class Search(CallbackMixin, MetaEstimator):
    """The base of searches. A subclass implements `_list_candidates`."""

    _stored_fields = declare_fields(
        "cv_results_",
        "n_splits_",
        "multimetric_",
        "best_index_",
        "best_params_",
        "best_score_",
        "best_estimator_",
        "refit_time_",
        "classes_",
    )
    _transient_attributes = "scorer_", "_checked_cv_orig"

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        **params: Any,
    ) -> Self:
        """Run the search. On failure, this object is unchanged.

        Parameters
        ----------
        X, y, sample_weight, offset
            As for the estimator's `fit`. The weights count in the scores too.
        groups : array, Series, Dask collection or column name, optional
            Each row's group, for `GroupKFold`. A column that it names is not a feature.
        **params
            Other arguments of the estimator's `fit`. Those with a value for each row are split.
        """
        self._check_parameters()
        arguments = FitArguments.from_keywords(
            X, y, groups, params, sample_weight=sample_weight, offset=offset
        )
        arguments.check_groups(self.cv)
        grid = self._list_candidates()
        candidates = [clone(self.estimator).set_params(**clone(p, safe=False)) for p in grid]
        if arguments.needs_scikit_learn(candidates, has_callbacks(self)):
            tables = arguments.resolve_tables()
            return self._fit_by_scikit_learn(**tables, **params)
        fit = partial(self._fit_candidates, grid, candidates, arguments)
        return self._run_fit_task(lambda _: fit(), X, y, arguments.columns)

    @with_resource_parameters
    def _fit_candidates(self, grid: Grid, candidates: list[Any], arguments: FitArguments) -> Self:
        if not grid:
            raise ValueError(f"{type(self).__name__} needs at least one candidate, but has none.")
        scorers, has_several = (
            parse_scoring(self.scoring, candidates[0]),
            is_multimetric(self.scoring),
        )
        if has_several:
            check_multimetric_refit(self.refit, list(scorers))
        plan = SearchPlan(
            candidates, scorers, self.error_score, self.return_train_score,
            partial(select_best_index, grid, self.refit, has_several), bool(self.refit),
        )  # fmt: skip
        cv = arguments.resolve_cv(self.cv, candidates[0])
        scores, best, best_estimator, refit_seconds = run_search(plan, cv, arguments)
        scores.warn_of_failures()
        fitted = {
            "cv_results_": (cv_results := build_cv_results(grid, scores)),
            "n_splits_": cv.n_splits,
            "multimetric_": has_several or scores.is_expanded,
        }
        if best is not None:
            fitted |= {"best_index_": best, "best_params_": grid[best]}
        if (refit_metric := get_refit_metric(self.refit, scores, has_several)) is not None:
            fitted["best_score_"] = float(cv_results[f"mean_test_{refit_metric}"][best])
        if best_estimator is not None:
            fitted |= {"best_estimator_": best_estimator, "refit_time_": refit_seconds}
        return self._replace_fit(fitted)

    predict = delegate_method("predict")
    predict_proba = delegate_method("predict_proba")
    predict_log_proba = delegate_method("predict_log_proba")
    decision_function = delegate_method("decision_function")
    score_samples = delegate_method("score_samples")
    transform = delegate_method("transform")
    inverse_transform = delegate_method("inverse_transform")
    summary = delegate_method("summary")

    @available_if(_has_out_of_fold_transform)
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        """Run the search, and return the best estimator's `fit_transform`.

        Only a search of transformers with a `TargetEncoder` has this method, so that as a step of a
        pipeline it gives out-of-fold encodings. The arguments are those of `fit`.
        """
        best = self.fit(X, y, sample_weight, **params).best_estimator_
        columns = {"y": y, "sample_weight": sample_weight, "groups": params.pop("groups", None)}
        X, columns = split_named_columns(X, columns)
        weights = get_weight_arguments(best, columns.get("sample_weight"), False)
        return best.fit_transform(X, columns.get("y"), **weights, **params)

    @available_if(create_method_check("get_feature_names_out"))
    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Call `best_estimator_.get_feature_names_out`."""
        check_is_fitted(self)
        return self.best_estimator_.get_feature_names_out(input_features)

    @available_if(create_method_check("fit"))
    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        **params: Any,
    ) -> float:
        """Return the best estimator's score, by the metric that selected it.

        `params` are metadata that scikit-learn routes to the scorer, for data in memory.
        """
        check_is_fitted(self)
        scorers = parse_scoring(self.scoring, self.best_estimator_)
        if self.multimetric_ and callable(self.refit) and (len(scorers) > 1 or "score" in scorers):
            raise ValueError(
                "score is undefined when scoring has several metrics and refit is a callable."
            )
        arguments = FitArguments.from_keywords(
            X, y, None, {}, sample_weight=sample_weight, offset=offset
        )
        tables = arguments.resolve_tables()
        if params:
            return self._reference_class.score(self, **tables, **params)
        scorer = scorers[self.refit] if len(scorers) > 1 else next(iter(scorers.values()))
        score = score_tables(scorer, self.best_estimator_, **{"y": None} | tables)
        return score[self.refit] if isinstance(score, dict) else score

    @ComputedAttribute
    def scorer_(self) -> Any:
        if not is_multimetric(scoring := self.scoring):
            return check_scoring(self.estimator, scoring)
        items = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
        return {name: check_scoring(self.estimator, item) for name, item in items.items()}

    def _list_candidates(self) -> Grid:
        """Return the parameters of each candidate."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        check_flags(self, "return_train_score")
        self._require_parameter("estimator", hasattr(self.estimator, "fit"), "an estimator")
        self._require_parameter(
            "refit",
            isinstance(self.refit, bool | np.bool_ | str) or callable(self.refit),
            "True, False, the name of a metric or a callable",
        )
        self._require_parameter(
            "pre_dispatch",
            isinstance(self.pre_dispatch, str) or is_integer(self.pre_dispatch),
            "a positive integer or an expression of n_jobs",
        )

    def _get_method_source(self, name: str) -> Any:
        if not self.refit:
            raise AttributeError(f"{name} needs the best estimator, but refit is False.")
        return getattr(self, "best_estimator_", self.estimator)

    def _get_fitted_member(self) -> Any:
        return getattr(self, "best_estimator_", None)

    def _get_final_estimator(self, data: Dataset) -> tuple[Estimator, Dataset]:
        return self._get_adapted_member()._get_final_estimator(data)

    def __sklearn_tags__(self) -> Tags:
        tags = copy.deepcopy(get_tags(self.estimator))
        tags.transformer_tags = None
        return tags


class GridSearchCV(Search, sklearn.model_selection.GridSearchCV):
    """Finds the parameters with the best cross-validated score, and fits all the rows with them.

    Folds and candidates share their reads, and equal requests are computed once.
    Every step of a pipeline is fitted to a fold's training rows alone.

    Parameters
    ----------
    estimator : estimator or pipeline
        One from another library needs data in memory.
    param_grid : dict or list of dicts
        The values to try for each parameter. A step's parameter is named `step__parameter`.
    scoring : str, callable, or a list or dict of several, optional
        Any of scikit-learn's names, such as "r2" or "roc_auc", or a result of its `make_scorer`.
        The default is the estimator's own `score`. With a callable `scoring(estimator, X, y)`,
        which returns a number or a dict of them, each fit and each call reads the data for itself.
    n_jobs : int, optional
        The threads of this process or, for an estimator from another library, joblib's workers.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate to all the rows. With several scores, the name of the one
        that selects it. A callable is given `cv_results_`, and returns the best candidate's index.
    cv : int, splitter or list of (train, test) indices, optional
        The default is 5 folds, stratified for a classifier. Dask input needs a number, or a
        splitter that `dmlstats.model_selection` has.
    verbose : int, default=0
        If positive, long searches show a progress bar.
    pre_dispatch : int or str, default="2*n_jobs"
        joblib's option, for an estimator from another library.
    error_score : "raise" or float, default=NaN
        The score of a candidate on a fold where it fails, with a warning. If no candidate is left
        with a score, the first error is raised.
    return_train_score : bool, default=False
        Whether to score the training rows too.

    Attributes
    ----------
    cv_results_ : dict of arrays
        Each candidate's parameters, scores and rank. `pandas.DataFrame` makes a table of it.
        Fits that share passes divide the elapsed time among them.
    best_estimator_ : estimator
        `predict`, `transform`, `summary` and the like delegate to it.
    best_index_ : int
    best_params_ : dict
    best_score_ : float
    n_splits_ : int
    refit_time_ : float
    scorer_ : callable or dict of them

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import Ridge
    >>> from dmlstats.model_selection import GridSearchCV
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> GridSearchCV(Ridge(), {"alpha": [0.001, 1e4, 1e8]}).fit(X, y).best_params_
    {'alpha': 0.001}
    """

    _reference_class = sklearn.model_selection.GridSearchCV

    def _list_candidates(self) -> Grid:
        return list(sklearn.model_selection.ParameterGrid(self.param_grid))


class RandomizedSearchCV(Search, sklearn.model_selection.RandomizedSearchCV):
    """A `GridSearchCV` whose candidates are drawn at random, as scikit-learn draws them.

    The other parameters, the methods and the attributes are those of `GridSearchCV`.

    Parameters
    ----------
    param_distributions : dict or list of dicts
        For each parameter, a list of values or a distribution with an `rvs` method.
    n_iter : int, default=10
        The number of candidates.
    random_state : int or RandomState, optional

    Examples
    --------
    >>> from scipy.stats import loguniform
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import Ridge
    >>> from dmlstats.model_selection import RandomizedSearchCV
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> search = RandomizedSearchCV(Ridge(), {"alpha": loguniform(1e-3, 1)}, random_state=0)
    >>> round(search.fit(X, y).best_score_, 2)
    0.48
    """

    _reference_class = sklearn.model_selection.RandomizedSearchCV

    def _list_candidates(self) -> Grid:
        check_positive_integers(self, "n_iter")
        sampler = sklearn.model_selection.ParameterSampler(
            self.param_distributions, self.n_iter, random_state=self.random_state
        )
        return list(sampler)
