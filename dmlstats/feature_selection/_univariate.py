"""The selectors that keep the features with the highest scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import RawPanel, as_numbers
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._estimator.base import DERIVED_TABLE, AlgorithmFactory
from dmlstats._estimator.gathered_table import gather_table
from dmlstats._estimator.serialization import declare_fields
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import check_finite_features
from dmlstats._validation import check_nonnegative, is_integer
from dmlstats._warnings import warn
from dmlstats.devices.columns import Columns
from dmlstats.feature_selection._base import Selector
from dmlstats.feature_selection._scores import f_classif, find_score_algorithm


class UnivariateSelector(Selector):
    """Scores each feature with `score_func`. A subclass counts how many to keep."""

    _stored_fields = declare_fields("scores_", "pvalues_")
    score_func: Callable[..., Any]

    @property
    def _target_types(self) -> set[str | None]:
        algorithm = find_score_algorithm(self.score_func)
        return {algorithm.target_type if algorithm else "any"}

    def _check_parameters(self) -> None:
        self._require_parameter("score_func", callable(self.score_func), "a callable")

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        if (algorithm := find_score_algorithm(self.score_func)) is not None:
            return algorithm.run
        if data.reader.weights is not None:
            raise ValueError(
                f"score_func={self.score_func!r:.80} takes no sample_weight. In a pipeline, "
                "decline the weights with set_fit_request(sample_weight=False)."
            )
        return partial(_call_score_function, self.score_func, data.get_schema())

    def _set_fitted_attributes(self, data: Dataset, result: Any) -> None:
        scores, p_values = result if isinstance(result, list | tuple) else (result, None)
        if np.shape(scores) != (self.n_features_in_,):
            raise ValueError(
                f"score_func must return a score for each of the {self.n_features_in_} features, "
                f"but its result has the shape {np.shape(scores)}."
            )
        self.scores_ = np.asarray(scores)
        self.pvalues_ = None if p_values is None else np.asarray(p_values)

    def _get_comparable_scores(self) -> np.ndarray:
        """Return the scores as finite floats, in which NaN is the lowest."""
        check_is_fitted(self)
        limit = np.finfo(np.float64).max / 2
        return np.fmax(np.asarray(self.scores_, np.float64), -limit).clip(max=limit)


class SelectKBest(UnivariateSelector):
    """Keep the `k` features with the highest scores. Of equal scores, the last ones are kept.

    X may be sparse. With the score functions of this package, or scikit-learn's of the same names,
    the fit makes one pass and takes weights.

    Parameters
    ----------
    score_func : callable, default=f_classif
        Takes X and y, and returns the scores, or the scores and the p-values. Any other function
        than those above gets all rows in one process, if they fit in its memory.
    k : int or "all", default=10

    Attributes
    ----------
    scores_ : ndarray of shape (n_features,)
    pvalues_ : ndarray of shape (n_features,), or None if `score_func` returns none
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.feature_selection import SelectKBest
    >>> X, y = [[1, 1], [2, 3], [5, 2], [6, 4]], ["ash", "ash", "elm", "elm"]
    >>> SelectKBest(k=1).fit(X, y).get_support()
    array([ True, False])
    """

    def __init__(self, score_func: Callable[..., Any] = f_classif, *, k: int | str = 10) -> None:
        self.score_func = score_func
        self.k = k

    def _check_parameters(self) -> None:
        super()._check_parameters()
        is_valid = self.k == "all" if isinstance(self.k, str) else is_integer(self.k, 0)
        self._require_parameter("k", is_valid, "'all', or an integer >= 0")

    def _set_fitted_attributes(self, data: Dataset, result: Any) -> None:
        super()._set_fitted_attributes(data, result)
        if not isinstance(self.k, str) and self.k > self.n_features_in_:
            warn(f"k={self.k} is greater than n_features={self.n_features_in_}, so all are kept.")

    def _get_support_mask(self) -> np.ndarray:
        scores = self._get_comparable_scores()
        count = len(scores) if isinstance(self.k, str) else min(self.k, len(scores))
        threshold = np.partition(scores, -count)[-count] if count else np.inf
        mask = scores > threshold
        mask[np.flatnonzero(scores == threshold)[::-1][: count - mask.sum()]] = True
        return mask


class SelectPercentile(UnivariateSelector):
    """Keep a percentage of the features, those with the highest scores.

    Parameters
    ----------
    score_func : callable, default=f_classif
        As for `SelectKBest`, whose attributes this has too.
    percentile : float, default=10
        From 0 to 100. Of scores that equal the threshold, the first ones are kept.

    Examples
    --------
    >>> from dmlstats.feature_selection import SelectPercentile
    >>> X, y = [[1, 1], [2, 3], [5, 2], [6, 4]], ["ash", "ash", "elm", "elm"]
    >>> SelectPercentile(percentile=50).fit_transform(X, y).ravel()
    array([1, 2, 5, 6])
    """

    def __init__(
        self, score_func: Callable[..., Any] = f_classif, *, percentile: float = 10
    ) -> None:
        self.score_func = score_func
        self.percentile = percentile

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_nonnegative(self, "percentile", max_value=100)

    def _get_support_mask(self) -> np.ndarray:
        scores = self._get_comparable_scores()
        threshold = np.percentile(scores, 100 - self.percentile)
        mask, count = scores > threshold, int(len(scores) * self.percentile / 100)
        mask[np.flatnonzero(scores == threshold)[: max(count - mask.sum(), 0)]] = True
        return mask


def _call_score_function(
    score_func: Callable[..., Any], data: Dataset, rows: LazyRows
) -> Algorithm[Any]:
    """Gather X and any y in one pass, and call a user's function on them."""
    features = replace(data.reader.X, labels=None, dtypes=None)
    gathers = [_gather_columns(data, features, rows.map(_convert_features))]
    if target := data.reader.y or next(iter(data.reader.keys), None):
        dtypes = (np.dtype(np.float64 if data.reader.y else object),) * target.n_columns
        selection = Selection(DERIVED_TABLE, None, target.n_columns, target.origin, dtypes)
        gathers.append(_gather_columns(data, selection, rows.map(_select_target, sparse=False)))
    X, *targets = yield from run_in_shared_passes(gathers)
    if not targets:
        return score_func(X, None)
    y = targets[0] if targets[0].dtype != object else np.array(targets[0].tolist())
    return score_func(X, y[:, 0] if y.shape[1] == 1 else y)


def _gather_columns(data: Dataset, selection: Selection, rows: LazyRows) -> Algorithm[Any]:
    return gather_table(replace(data, reader=replace(data.reader, X=selection)), rows)


def _convert_features(block: Block) -> Block:
    return check_finite_features(as_numbers(block))


def _select_target(block: Block) -> Block:
    return replace(block, X=block.y or Columns(tuple(map(RawPanel, block.keys))))
