"""The plan and the scores of a cross-validation, and scikit-learn's `cv_results_`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Integral, Number, Real
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import FitFailedWarning

from dmlstats._summaries.core.base import strip_traceback
from dmlstats._validation import make_argument_error
from dmlstats._warnings import warn
from dmlstats.model_selection._scorers import Scorer


@dataclass(frozen=True)
class ScoreTable:
    """`values[candidate, fold, subset, metric]`, where subset 0 is test and 1 is training.

    `errors` has the cause of each value that is the `error_score`, under the same index.
    `seconds[candidate, fold]` has the time of the fit and that of its scores. `estimators` has any
    fitted estimators that the plan asks for, by candidate and fold.
    """

    names: list[str]
    values: np.ndarray
    seconds: np.ndarray
    error_score: Any
    errors: dict[tuple[int, ...], Exception] = field(default_factory=dict)
    estimators: dict[tuple[int, int], Any] = field(default_factory=dict)
    is_expanded: bool = False

    def expand_dicts(self) -> ScoreTable:
        """Return a table of floats. If one scorer returned dicts, their keys become the metrics."""
        first = next((value for value in self.values.flat if isinstance(value, dict)), None)
        if first is None:
            return replace(self, values=self.values.astype(np.float64))
        if self.names != ["score"]:
            raise ValueError("A scorer that returns a dict must be the only one in scoring.")
        names, errors = list(first), dict[tuple[int, ...], Exception]()
        values = np.empty((*self.values.shape[:3], len(names)))
        for index, value in np.ndenumerate(self.values):
            if index in self.errors:
                errors |= {(*index[:3], j): self.errors[index] for j in range(len(names))}
            elif not isinstance(value, dict) or value.keys() != first.keys():
                raise ValueError(f"scoring must always return the keys {names}, got {value!r:.80}.")
            values[index[:3]] = value if index in self.errors else [value[name] for name in names]
        return replace(self, names=names, values=values, errors=errors, is_expanded=True)

    @contextmanager
    def measure_time(self, index: tuple[int, int], is_scoring: bool) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds[*index, int(is_scoring)] = perf_counter() - start

    @contextmanager
    def capture_error(self, index: tuple[int, ...]) -> Iterator[None]:
        """Record an exception for one score or, with an index of (candidate, fold), for a fit."""
        try:
            yield
        except Exception as error:
            if self.error_score == "raise":
                raise
            self.values[index] = self.error_score
            for score_index in np.ndindex(self.values.shape[len(index) :]):
                self.errors[*index, *score_index] = strip_traceback(error)

    def get_test_errors(self, metric: int | None = None) -> list[Exception]:
        """Return the errors of one metric's test scores, or of all metrics', in index order."""
        return [
            self.errors[index]
            for index in sorted(self.errors)
            if index[2] == 0 and metric in (None, index[3])
        ]

    def check_any_success(self, metric: int | None = None) -> None:
        """Raise the first error if every test score of the metric, or of all metrics, failed."""
        errors = self.get_test_errors(metric)
        if (
            errors
            and len(errors) == self.values[:, :, 0, slice(None) if metric is None else metric].size
        ):
            raise errors[0]

    def warn_of_failures(self) -> None:
        if not self.errors:
            return
        failures = dict.fromkeys(
            (index[:2], f"{type(error).__name__}: {error}")
            for index, error in sorted(self.errors.items())
        )
        counts = Counter(cause for _, cause in failures)
        causes = "".join(f"\n{count} × {cause}" for cause, count in counts.most_common(5))
        warn(
            f"{len({fit for fit, _ in failures})} fits failed out of a total of "
            f"{self.values[..., 0, 0].size}, in fitting or scoring. The affected scores are set to "
            f"error_score={self.error_score}. Pass error_score='raise' to raise the first error."
            f"{causes}",
            FitFailedWarning,
        )


@dataclass(frozen=True)
class SearchPlan:
    """The candidates to fit, and the metrics to compute, on every fold.

    `selector` returns the index of the best candidate. With `refit`, that is fitted to all rows.
    """

    candidates: list[Any]
    scorers: dict[str, Scorer]
    error_score: Any
    return_train_score: bool = False
    selector: Callable[[ScoreTable], int | None] | None = None
    refit: bool = False
    return_estimator: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.error_score, Real) or self.error_score == "raise"):
            raise make_argument_error(self.error_score, "error_score", "'raise' or a number")

    def allocate_scores(self, n_splits: int, dtype: type = float) -> ScoreTable:
        shape = len(self.candidates), n_splits, 1 + self.return_train_score, len(self.scorers)
        seconds = np.zeros((*shape[:2], 2))
        return ScoreTable([*self.scorers], np.empty(shape, dtype), seconds, self.error_score)

    def select_best(self, scores: ScoreTable) -> Any:
        """Return the best candidate's index, or None without a `selector`. Raise if all failed."""
        scores.check_any_success()
        return None if self.selector is None else self.selector(scores)


class SearchResult(NamedTuple):
    """`best_index` and `best_estimator` are None unless the plan asks for them."""

    scores: ScoreTable
    best_index: Any
    best_estimator: Any = None
    refit_seconds: float = 0.0


type Grid = list[dict[str, Any]]


def build_cv_results(grid: Grid, scores: ScoreTable) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for stage, seconds in zip(("fit", "score"), scores.seconds.T, strict=True):
        table |= {f"mean_{stage}_time": seconds.mean(0), f"std_{stage}_time": seconds.std(0)}
    names = dict.fromkeys(name for parameters in grid for name in parameters)
    table |= {f"param_{name}": _build_parameter_column(grid, name) for name in names}
    table["params"] = grid
    for index, metric in enumerate(scores.names):
        for subset, values in zip(("test", "train"), scores.values[..., index].T, strict=False):
            table |= {f"split{k}_{subset}_{metric}": split.copy() for k, split in enumerate(values)}
            with np.errstate(invalid="ignore"):
                table[f"mean_{subset}_{metric}"] = means = values.mean(axis=0)
                table[f"std_{subset}_{metric}"] = values.std(axis=0)
            if subset == "test":  # NaN sorts last, and equal means share the best of their ranks.
                table[f"rank_test_{metric}"] = np.sort(-means).searchsorted(-means).astype("i4") + 1
    return table


def _build_parameter_column(grid: Grid, name: str) -> np.ma.MaskedArray:
    values = [parameters[name] for parameters in grid if name in parameters]
    is_numeric = all(isinstance(value, Number) for value in values)
    column = np.ma.masked_all(len(grid), np.array(values).dtype if is_numeric else object)
    column[[name in parameters for parameters in grid]] = np.fromiter(values, column.dtype)
    return column


def get_refit_metric(refit: Any, scores: ScoreTable, is_multimetric: bool) -> str | None:
    """Return the name of the metric that selects the best candidate, or None."""
    if callable(refit):
        return None
    if not (is_multimetric or scores.is_expanded):
        return "score"
    check_multimetric_refit(refit, scores.names)
    return refit or None


def check_multimetric_refit(refit: Any, names: list[str]) -> None:
    if not (refit is False or callable(refit) or refit in names):
        raise make_argument_error(
            refit, "With several metrics, refit", f"False, a callable or one of {names}"
        )


def select_best_index(
    grid: Grid, refit: Any, is_multimetric: bool, scores: ScoreTable
) -> int | None:
    """Return the index that a callable `refit` returns, or that of the best score, or None."""
    table = build_cv_results(grid, scores)
    if callable(refit):
        index = refit(table)
        if not isinstance(index, Integral) or not 0 <= int(index) < len(grid):
            raise ValueError(
                f"refit must return an index from 0 to {len(grid) - 1}, got {index!r}."
            )
        return int(index)
    if (name := get_refit_metric(refit, scores, is_multimetric)) is None:
        return None
    scores.check_any_success(metric := scores.names.index(name))
    if np.isnan(table[f"mean_test_{name}"]).all():
        if errors := scores.get_test_errors(metric):
            raise errors[0]
        raise ValueError(f"mean_test_{name} is NaN for every candidate. Reduce n_splits.")
    return int(table[f"rank_test_{name}"].argmin())
