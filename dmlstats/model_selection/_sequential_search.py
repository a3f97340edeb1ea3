"""Cross-validation through public methods, for what cannot run inside a pass.

That is an estimator that splits its own input, such as a search, or a scorer without an algorithm.
"""

from collections.abc import Iterator
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone

from dmlstats._engine.inputs.column_roles import parse_column_names
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.cross_validation import select_labels
from dmlstats._estimator.nested import route_arguments
from dmlstats._solvers.cross_validation.split_strategies import FoldStrategy
from dmlstats.model_selection._fit_arguments import FitArguments, ResolvedCv
from dmlstats.model_selection._scorers import score_tables
from dmlstats.model_selection._search_state import ScoreTable, SearchPlan, SearchResult
from dmlstats.model_selection._split import as_splittable, split_arrays, take_array_rows


def run_sequential_search(
    plan: SearchPlan, cv: ResolvedCv, arguments: FitArguments
) -> SearchResult:
    scores, scorers = plan.allocate_scores(cv.n_splits, object), [*plan.scorers.values()]
    scored_names = ["X", "y", *arguments.columns]
    if not arguments.weighs_scores:
        scored_names.remove("sample_weight")
    for fold, subsets in enumerate(_split_arguments(cv, arguments)):
        for index, candidate in enumerate(plan.candidates):
            with scores.capture_error((index, fold)):
                with scores.measure_time((index, fold), is_scoring=False):
                    fitted = _fit_clone(candidate, **subsets[1])
                if plan.return_estimator:
                    scores.estimators[index, fold] = fitted
                with scores.measure_time((index, fold), is_scoring=True):
                    for subset, metric in np.ndindex(scores.values.shape[2:]):
                        tables = {name: subsets[subset][name] for name in scored_names}
                        with scores.capture_error(key := (index, fold, subset, metric)):
                            scores.values[key] = score_tables(scorers[metric], fitted, **tables)
    return refit_best(plan, scores.expand_dicts(), arguments)


def _split_arguments(cv: ResolvedCv, arguments: FitArguments) -> Iterator[list[dict[str, Any]]]:
    """Yield each fold's test arguments and its training arguments."""
    tables = arguments.resolve_tables()
    groups, constants = tables.pop("groups", None), {"y": None}
    if isinstance(tables.get("sample_weight"), Real):
        constants["sample_weight"] = tables.pop("sample_weight")
    for name, value in arguments.params.items():
        (tables if getattr(value, "ndim", 0) else constants)[name] = value
    if isinstance(cv, FoldStrategy):
        labels = select_labels(cv, tables.get("y"), groups)
        splits: Iterator[list[Any]] = split_arrays([*tables.values()], cv, labels)
    else:
        pairs: Any = zip(cv.train_sets, cv.test_sets, strict=True)
        splits = (
            [
                take_array_rows(table, as_splittable(table), row_set.indices)
                for table in tables.values()
                for row_set in row_sets
            ]
            for row_sets in pairs
        )
    for split in splits:
        yield [constants | dict(zip(tables, split[i::2], strict=True)) for i in (1, 0)]


def refit_best(plan: SearchPlan, scores: ScoreTable, arguments: FitArguments) -> SearchResult:
    """Select the best candidate, and fit it by its public `fit` if the plan asks for that."""
    best = plan.select_best(scores)
    if not plan.refit:
        return SearchResult(scores, best)
    candidate, tables = plan.candidates[best], arguments.resolve_tables() | arguments.params
    tables.pop("groups", None)
    offset = arguments.columns.get("offset")
    if isinstance(candidate, Estimator) and (names := parse_column_names(arguments.X, offset)):
        # The model stores the offset's column name for its predictions.
        tables |= {"X": arguments.X[[*tables["X"].columns, *names]], "offset": offset}
    start = perf_counter()
    return SearchResult(scores, best, _fit_clone(candidate, **tables), perf_counter() - start)


def _fit_clone(candidate: Any, X: Any, y: Any = None, **columns: Any) -> Any:
    (fitted := clone(candidate)).fit(X, y, **route_arguments(candidate, "fit", columns))
    return fitted
