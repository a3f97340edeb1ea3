"""The exact isotonic regression of a 0/1 target on a score, in bounded memory.

The solution is the slope of the lower convex hull of the cumulative (weight, positive weight). An
interval of scores that cannot hold a vertex of the hull, whatever the order of its rows, may be
treated as one row. Passes divide the other intervals, until their rows are few enough to gather.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.quantiles.bucket_counts import create_data_changed_error
from dmlstats.devices.columns import Columns

MAX_GATHERED_ROWS = 2**17
# The gathered rows for each edge that a pass adds.
_ROWS_PER_EDGE = 16
_MAX_ROUNDS = 64
# The rows of a table of intervals, which has a column for each.
_LOW, _HIGH, _NEGATIVE, _POSITIVE, _COUNT = range(5)


@dataclass(frozen=True)
class IsotonicCalibrator:
    X_thresholds_: np.ndarray
    y_thresholds_: np.ndarray

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return np.interp(scores, self.X_thresholds_, self.y_thresholds_)


@dataclass(frozen=True)
class _GatheredRows(NonAdditiveSummary):
    """`table` has an interval for each row."""

    table: np.ndarray

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls(np.hstack([summary.table for summary in summaries]))


@dataclass(frozen=True)
class _Histogram(NonAdditiveSummary):
    """`table` has an interval for each edge. An empty one has the bounds (∞, −∞)."""

    table: np.ndarray

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        tables = np.array([summary.table for summary in summaries])
        bounds = tables[:, _LOW].min(axis=0), tables[:, _HIGH].max(axis=0)
        return cls(np.vstack([*bounds, tables[:, _NEGATIVE:].sum(axis=0)]))


def fit_isotonic(rows: LazyRows) -> Algorithm[IsotonicCalibrator]:
    """Fit rows on the host that have one score, and a target of 0 or 1."""
    rows = rows.map(_sort_by_class).cache()
    row_count = rows.n_rows or (yield from rows.reduce(RowCount.from_block)).n_rows
    resolved, pending = np.empty((5, 0)), np.array([[-np.inf, np.inf, 0, 0, row_count]]).T
    size = len(pending) * MAX_GATHERED_ROWS
    for _ in range(_MAX_ROUNDS):
        if (pending_count := int(pending[_COUNT].sum())) <= MAX_GATHERED_ROWS:
            gathered = yield from rows.reduce(partial(_gather_rows, pending, 1), element_count=size)
            return _pool_intervals(np.hstack([resolved, gathered.table]))
        step = -(-pending_count * _ROWS_PER_EDGE // MAX_GATHERED_ROWS)
        sample = yield from rows.reduce(partial(_gather_rows, pending, step))
        values, counts = np.unique(sample.table[_LOW], return_counts=True)
        # A frequent score gets an interval of its own.
        edges = [resolved[_LOW], pending[_LOW], values, np.nextafter(values[counts > 1], np.inf)]
        summarize = partial(_count_rows, np.unique(np.concatenate(edges)))
        table = (yield from rows.reduce(summarize, element_count=size)).table
        resolved, pending = _separate_resolved(table[:, table[_COUNT] > 0])
    raise create_data_changed_error()


def _sort_by_class(block: Block) -> Block:
    """Return the rows of positive weight, sorted by target and then by score."""
    scores, targets, weights = block.X.panels[0][:, 0], block.targets.panels[0][:, 0], block.weights
    if weights is None:
        parts = [np.sort(scores.compress(targets == value)) for value in (0, 1)]
    else:
        indices = [np.flatnonzero((targets == value) & (weights > 0)) for value in (0, 1)]
        indices = [rows[scores[rows].argsort()] for rows in indices]
        parts, weights = [scores[rows] for rows in indices], weights[np.concatenate(indices)]
    if not all(np.isfinite(part[[0, -1]]).all() for part in parts if len(part)):
        block.check_finite()
    y = np.repeat([False, True], list(map(len, parts)))[:, None]
    X = Columns((np.concatenate(parts)[:, None],))
    return replace(block, X=X, y=Columns((y,)), weights=weights)


def _split_by_class(block: Block) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Return the sorted scores and the weights of the negative rows, and of the positive ones."""
    scores, weights = block.X.panels[0][:, 0], block.weights
    start = block.targets.panels[0][:, 0].searchsorted(True)
    ranges = slice(start), slice(start, None)
    return [(scores[rows], None if weights is None else weights[rows]) for rows in ranges]


def _gather_rows(intervals: np.ndarray, step: int, block: Block) -> _GatheredRows:
    """Return every `step`-th row of each class among those in the intervals."""
    tables = []
    for field, (scores, weights) in enumerate(_split_by_class(block), _NEGATIVE):
        starts = scores.searchsorted(intervals[_LOW])
        stops = scores.searchsorted(intervals[_HIGH], "right")
        ends = (stops - starts).cumsum()
        ordinals = np.arange(0, ends[-1:].sum(), step)
        rows = ordinals + (stops - ends)[ends.searchsorted(ordinals, "right")]
        table = np.zeros((5, len(rows)))
        table[_LOW] = table[_HIGH] = scores[rows]
        table[field], table[_COUNT] = 1 if weights is None else weights[rows], 1
        tables.append(table)
    return _GatheredRows(np.hstack(tables))


def _count_rows(edges: np.ndarray, block: Block) -> _Histogram:
    """Summarize the rows from each edge to the next. The first edge is at most the least score."""
    table = np.zeros((5, len(edges)))
    table[_LOW], table[_HIGH] = np.inf, -np.inf
    for field, (scores, weights) in enumerate(_split_by_class(block), _NEGATIVE):
        counts = np.diff(starts := scores.searchsorted(edges), append=len(scores))
        present = np.flatnonzero(counts)
        starts, counts = starts[present], counts[present]
        table[_LOW, present] = np.minimum(table[_LOW, present], scores[starts])
        table[_HIGH, present] = np.maximum(table[_HIGH, present], scores[starts + counts - 1])
        table[field, present] = counts if weights is None else np.add.reduceat(weights, starts)
        table[_COUNT, present] += counts
    return _Histogram(table)


def _separate_resolved(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the intervals that cannot hold a vertex of the hull, and the others."""
    weights = table[_NEGATIVE] + table[_POSITIVE]
    slopes = isotonic_regression(table[_POSITIVE] / weights, weights=weights).x
    heights = np.cumulative_sum(table[_POSITIVE] - slopes * weights, include_initial=True)[:-1]
    # The path is lowest if an interval's negative rows come first.
    is_pending = (heights < slopes * table[_NEGATIVE]) & (table[_LOW] < table[_HIGH])
    is_pending &= (table[_NEGATIVE] > 0) & (table[_POSITIVE] > 0)
    return table[:, ~is_pending], table[:, is_pending]


def _pool_intervals(table: np.ndarray) -> IsotonicCalibrator:
    """Pool adjacent violators among intervals that are disjoint, or are one and the same score."""
    order = table[_LOW].argsort(kind="stable")  # It merges the sorted runs.
    low = table[_LOW, order]
    starts = np.flatnonzero(np.diff(low, prepend=-np.inf))
    positive = np.add.reduceat(table[_POSITIVE, order], starts)
    weights = np.add.reduceat(table[_NEGATIVE, order], starts) + positive
    result = isotonic_regression(positive / weights, weights=weights)
    first, last = result.blocks[:-1], result.blocks[1:] - 1
    bounds = np.column_stack([low[starts[first]], table[_HIGH, order[starts[last]]]])
    thresholds, indices = np.unique(bounds, return_index=True)
    return IsotonicCalibrator(thresholds, result.x[first][indices // 2])
