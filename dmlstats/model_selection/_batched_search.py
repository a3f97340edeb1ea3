"""Cross-validation as one algorithm, in which all folds and candidates share their passes."""

from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._estimator.nested import fit_clone, run_fit
from dmlstats._solvers.cross_validation.batch_scheduler import (
    PassScheduler,
    TrainingSummaryMerger,
    capture_request_errors,
    forward_requests,
    intercept_passes,
    run_with_fold_offsets,
)
from dmlstats._solvers.cross_validation.folds import Folds, drop_fold_ids
from dmlstats.model_selection._fit_arguments import FitArguments, ResolvedCv
from dmlstats.model_selection._scorers import build_score_algorithm
from dmlstats.model_selection._search_state import (
    ScoreTable,
    SearchPlan,
    SearchResult,
)

# How many p×p summaries of all rows are stored for the refit. A direct solver needs up to three.
_MAX_REFIT_SUMMARIES = 4


def run_batched_search(plan: SearchPlan, cv: ResolvedCv, arguments: FitArguments) -> SearchResult:
    valid, errors = [], []
    for candidate in plan.candidates:
        try:
            candidate._check_parameters()
            valid.append(candidate)
        except (TypeError, ValueError) as error:
            errors.append(error)
    if errors and (plan.error_score == "raise" or not valid):
        raise errors[0]
    with arguments.open_folds(valid, cv) as (data, schema, folds):
        result = data.run(_BatchedSearch(plan, folds, schema, arguments.weighs_scores).run)
    if result.best_estimator is None:
        return result
    refit = result.best_estimator.apply_to(clone(plan.candidates[result.best_index]))
    return result._replace(best_estimator=refit)


@dataclass(frozen=True)
class _BatchedSearch:
    plan: SearchPlan
    folds: Folds
    schema: Dataset
    weighs_scores: bool

    def run(self, rows: LazyRows) -> Algorithm[SearchResult]:
        """Run the search. The refit is a `FitResult`, which the calling process applies."""
        rows, plan, folds = rows.cache(), self.plan, self.folds
        scores, scheduler, jobs = plan.allocate_scores(folds.n_splits), PassScheduler(), []
        # Ordered by fold, since the candidates of one fold share the most requests.
        for fold, row_sets in enumerate(zip(folds.test_sets, folds.train_sets, strict=True)):
            subsets = [rows.map(row_set, n_rows=row_set.n_rows) for row_set in row_sets]
            jobs += [
                self._fit_and_score(scheduler, scores, index, fold, subsets)
                for index in range(len(plan.candidates))
            ]
        run_pass = forward_requests if plan.error_score == "raise" else capture_request_errors
        merger = TrainingSummaryMerger(
            folds, len(rows.transforms), run_pass, _MAX_REFIT_SUMMARIES * plan.refit
        )
        start = perf_counter()
        yield from scheduler.run(jobs, merger.run_pass)
        # The fits overlap, so each gets a share of the elapsed time.
        scores.seconds[...] *= (perf_counter() - start) / (scores.seconds.sum() or 1)
        best = plan.select_best(scores)
        if not plan.refit:
            return SearchResult(scores, best)
        rows = rows.map(drop_fold_ids, n_rows=folds.n_rows) if folds.has_fold_ids else rows
        refit = run_with_fold_offsets(
            partial(run_fit, self._get_candidate(best), self.schema), rows
        )
        start = perf_counter()
        fit = yield from intercept_passes(merger.run_refit_pass, refit)
        return SearchResult(scores, best, fit, perf_counter() - start)

    def _get_candidate(self, index: int) -> Any:
        """Return a candidate, or raise if its parameters are invalid."""
        self.plan.candidates[index]._check_parameters()
        return self.plan.candidates[index]

    def _fit_and_score(
        self,
        scheduler: PassScheduler,
        scores: ScoreTable,
        index: int,
        fold: int,
        subsets: list[LazyRows],
    ) -> Algorithm[None]:
        """Fit one candidate on one fold. `subsets` are its test rows and its training rows."""
        jobs = []
        with scores.capture_error((index, fold)):
            start = partial(fit_clone, self._get_candidate(index), self.schema)
            with scores.measure_time((index, fold), is_scoring=False):
                fitted = yield from scheduler.run_when_admitted(
                    run_with_fold_offsets(start, subsets[1])
                )
            if self.plan.return_estimator:
                scores.estimators[index, fold] = fitted
            for subset, metric in np.ndindex(scores.values.shape[2:]):
                with scores.capture_error(score_index := (index, fold, subset, metric)):
                    scoring = self._build_scoring(metric, fitted, subsets, subset)
                    jobs.append(_record_score(scheduler, scores, score_index, scoring))
            del fitted  # The scores may wait for a later pass, and hold only what they need.
        with scores.measure_time((index, fold), is_scoring=True):
            yield from run_in_shared_passes(jobs)

    def _build_scoring(
        self, metric: int, fitted: Any, subsets: list[LazyRows], subset: int
    ) -> Algorithm[list[Any]]:
        """Return the algorithm whose last result is a score, after any checks of the weights."""
        checks = [] if self.schema.reader.weights is None else map(_check_weight, subsets)
        scorer = [*self.plan.scorers.values()][metric]
        scoring = build_score_algorithm(
            scorer, fitted, self.schema, subsets[subset], self.weighs_scores
        )
        return run_in_shared_passes([*checks, scoring])


def _record_score(
    scheduler: PassScheduler,
    scores: ScoreTable,
    index: tuple[int, ...],
    scoring: Algorithm[list[Any]],
) -> Algorithm[None]:
    with scores.capture_error(index):
        results = yield from scheduler.run_when_admitted(scoring, holds_model=True)
        scores.values[index] = results[-1]


def _check_weight(rows: LazyRows) -> Algorithm[None]:
    if (yield from rows.reduce(RowCount.from_block)).weight == 0:
        raise ValueError(
            "Every weight is zero in a fold's test or training set: sum(sample_weight)=0. Pass a "
            "different cv."
        )
