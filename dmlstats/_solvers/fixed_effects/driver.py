"""The fit of a regression with fixed effects, in three passes.

The first finds the levels. The second sums the columns by level and counts the level pairs, from
which each column's effects follow. The third regresses the residuals of y on those of X, so that
an error in the effects changes the coefficients only by its square.
"""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.scatter",
    "dmlstats.devices.cpu.fixed_effects.graph",
]

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import check_memory_limit, get_min_memory_limit
from dmlstats._solvers.direct.solver_selection import solve_accurately
from dmlstats._solvers.fixed_effects.absorption import absorb_factors
from dmlstats._solvers.fixed_effects.levels import Levels, WithinTransform, center_columns
from dmlstats._solvers.fixed_effects.normal_equations import (
    NormalEquations,
    RowEquations,
    TableEquations,
    list_pairs,
)
from dmlstats._solvers.fixed_effects.pair_tables import PairTable, list_weighted_edges
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._solvers.linear.direct_least_squares import TriangularSystem
from dmlstats._solvers.linear.label_columns import read_label_columns
from dmlstats._solvers.linear.ols_inference import compute_bread, sum_log_weights
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.label_sums import LabelSums
from dmlstats._summaries.moments.gram import DISCRETE_MARGIN, Comoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.cpu.elementwise.scatter import add_rows
from dmlstats.devices.cpu.fixed_effects.graph import remove_singletons

# The memory that gathering, sorting and factoring the pair tables takes for each edge.
_BYTES_PER_EDGE = 100
# The copies of the level sums that merging them and solving for the effects hold.
_WORKING_COPIES = 8
# The error of a column's residuals: relative to its norm, and to theirs for each unit of `tol`.
_ROUNDING_ERROR, _TOL_MARGIN = 1e-10, 1e4


def count_dummy_rank(
    level_counts: np.ndarray, component_counts: np.ndarray, factors: Sequence[int]
) -> int:
    """Return the rank of a constant and the dummies of `factors`: exact for two, else a bound.

    Each component that a factor forms with an earlier one makes one of its levels redundant.
    """
    redundant = [component_counts[[*factors[:i]], f].max(initial=1) for i, f in enumerate(factors)]
    return int(1 + level_counts[[*factors]].sum() - sum(redundant))


@dataclass(frozen=True)
class FixedEffectsFit:
    """The estimates, and what inference needs. The counts and sums exclude removed singletons.

    `effects` has an entry for each level, and `level_weights` too if there is only one factor.
    `component_counts[f, g]` is set for f < g. `sums_of_squares` are those of y: about its mean,
    about its effects, and about the predictions.
    """

    transform: WithinTransform
    coef: np.ndarray
    effects: np.ndarray
    bread: Covariance
    condition_number: float
    level_weights: np.ndarray | None
    level_counts: np.ndarray
    component_counts: np.ndarray
    dummy_rank: int
    weight: float
    row_count: int
    has_precision_weights: bool
    log_weight_sum: float
    sums_of_squares: np.ndarray
    iteration_count: int
    converged: bool

    _stored_fields: ClassVar = {
        "transform": ("transform", WithinTransform),
        "bread": ("bread", Covariance),
    } | {
        name: name
        for name in (
            "coef", "effects", "condition_number", "level_weights", "level_counts",
            "component_counts", "dummy_rank", "weight", "row_count",
            "has_precision_weights", "log_weight_sum", "sums_of_squares", "iteration_count",
            "converged",
        )
    }  # fmt: skip

    @property
    def observation_count(self) -> float:
        return self.row_count if self.has_precision_weights else self.weight

    @property
    def parameter_count(self) -> int:
        return self.bread.rank + self.dummy_rank


@dataclass(frozen=True)
class FixedEffectsProblem:
    """Least squares with a dummy for each level of the features at `factor_indices`."""

    factor_indices: tuple[int, ...]
    has_precision_weights: bool
    drop_singletons: bool
    tol: float
    max_iter: int

    def __call__(self, rows: LazyRows) -> Algorithm[FixedEffectsFit]:
        rows = read_label_columns(self.factor_indices, rows).cache()
        summary: Any = yield from rows.reduce(self._summarize_levels)
        moments, float32_counts, *by_factor = summary.members
        levels, weights, counts = _collect_levels(by_factor)
        del summary, by_factor
        check_memory_limit(
            _WORKING_COPIES * 8 * len(weights) * rows.n_columns,
            f"Absorbing {len(weights):,} levels from {rows.n_columns:,} columns",
            "Select fewer features, or use workers with more memory.",
        )
        has_singletons = self.drop_singletons and bool((counts == 1).any())
        sums, equations = yield from _sum_by_level(rows, levels, weights, moments, has_singletons)
        is_retained, singleton_count = _find_retained_levels(counts, sums[:, rows.n_columns :])
        absorption = yield from absorb_factors(
            equations, sums[:, : rows.n_columns], moments.sum_of_squares, self.tol, self.max_iter
        )
        level_counts, component_counts, rank = _count_levels(
            equations, is_retained, singleton_count
        )
        components, is_singleton = equations.components, ~is_retained if singleton_count else None
        del sums, equations
        transform = WithinTransform(levels, moments, absorption.effects, is_singleton)
        problem = _WithinProblem(
            _estimate_errors(moments, float32_counts.values),
            _TOL_MARGIN * self.tol * (len(levels.sizes) > 1),
        )
        (system, factor), totals = yield from run_in_shared_passes([
            solve_accurately(replace(rows.map(transform), n_rows=None), problem),
            rows.reduce(partial(self._summarize_target, transform)),
        ])  # fmt: skip
        coef = np.zeros(rows.n_features)
        coef[system.is_nonzero] = system.solve(positive=False)[0][:, 0]
        combination = np.append(-coef, 1)
        effects = np.einsum("lj,j", absorption.effects, combination)
        _center_effects(levels.split(effects), levels.split(weights), components)
        target_moments, log_weights = totals.members
        sums_of_squares = (
            target_moments.sum_of_squares[0],
            factor.moments.sum_of_squares[-1],
            ((factor.r_factor @ combination) ** 2).sum(),
        )
        return FixedEffectsFit(
            transform, coef, effects, compute_bread(system, factor.moments, False),
            float(system.condition_number), None if components else weights, level_counts,
            component_counts, rank, factor.weight,
            factor.n_rows,
            self.has_precision_weights, float(log_weights.values[0]), np.array(sums_of_squares),
            absorption.iteration_count, absorption.converged,
        )  # fmt: skip

    def _summarize_levels(self, block: Block) -> SummaryTuple:
        """Return the moments, and each level's weight and a count that is 1 only for singletons."""
        weights, by_factor = block.weights, []
        if weights is not None:
            counts = (weights > 0) * (1.0 if self.has_precision_weights else 1.0 + (weights != 1))
        for key in block.keys[: len(self.factor_indices)]:
            sum_by_label = partial(block.device.sum_group_weights, key.codes, len(key.values))
            totals = [sum_by_label(weights), *([] if weights is None else [sum_by_label(counts)])]
            by_factor.append(LabelSums((key.values,), np.column_stack(totals), key.name))
        float32_counts = ArraySum(block.count_float32().astype(np.float64))
        return SummaryTuple((Moments.from_finite_block(block), float32_counts, *by_factor))

    def _summarize_target(self, transform: WithinTransform, block: Block) -> SummaryTuple:
        block = transform.remove_singletons(block)
        log_weights = sum_log_weights(
            block if self.has_precision_weights else replace(block, weights=None)
        )
        return SummaryTuple(
            (Moments.from_block(replace(block, X=block.targets, y=None)), log_weights)
        )


def _collect_levels(by_factor: list[LabelSums]) -> tuple[Levels, np.ndarray, np.ndarray]:
    """Return the levels that have a positive weight, with that weight and their counts."""
    masks = [summary.totals[:, 0] > 0 for summary in by_factor]
    order = sorted(range(len(masks)), key=lambda index: -masks[index].sum())
    levels = Levels(tuple(by_factor[i].labels[0][masks[i]] for i in order), tuple(order))
    weights, counts = (
        np.concatenate([by_factor[i].totals[:, column][masks[i]] for i in order])
        for column in (0, -1)
    )
    return levels, weights, counts


def _sum_by_level(
    rows: LazyRows, levels: Levels, weights: np.ndarray, moments: Moments, has_singletons: bool
) -> Algorithm[tuple[np.ndarray, NormalEquations]]:
    """Return each level's sums of the centered columns, then any for `remove_singletons`."""
    factor_count = len(levels.sizes)
    max_edges = min(get_min_memory_limit() // _BYTES_PER_EDGE, 2**28) // max(
        len(list_pairs(factor_count)), 1
    )
    summarize = partial(_summarize_by_level, levels, moments, has_singletons, max_edges)
    summary: Any = yield from rows.reduce(summarize, element_count=len(weights) * rows.n_columns)
    sums = np.zeros((len(weights), rows.n_columns + has_singletons * factor_count))
    for part, level_sums in zip(levels.split(sums), summary.members, strict=False):
        add_rows(level_sums.totals, level_sums.labels[0], part)
    tables = summary.members[factor_count:]
    if any(table.chunks is None for table in tables):
        return sums, (yield from RowEquations.from_rows(levels, weights, rows))
    return sums, TableEquations.from_tables(levels, weights, tables)


def _summarize_by_level(
    levels: Levels, moments: Moments, has_singletons: bool, max_edges: int, block: Block
) -> SummaryTuple:
    positions, values, weights = (
        levels.find_levels(block),
        center_columns(moments, block),
        block.weights,
    )
    codes, sizes = levels.encode_rows(block, positions), levels.sizes
    if weights is not None:
        values *= weights[:, None]
    if has_singletons:
        all_levels = np.column_stack(codes) + levels.offsets[:-1]
        values = np.hstack([values, all_levels * (1 if weights is None else weights[:, None] > 0)])
    sums = []
    for index, block_levels in zip(levels.order, positions, strict=True):
        key, totals = block.keys[index], np.zeros((len(block_levels), values.shape[1]))
        add_rows(values, key.codes, totals)
        sums.append(LabelSums((np.maximum(block_levels, 0),), totals, key.name))
    tables = [
        PairTable.from_edges(
            list_weighted_edges(codes[f], codes[g], weights), (sizes[f], sizes[g]), max_edges
        )
        for f, g in list_pairs(len(sizes))
    ]
    return SummaryTuple((*sums, *tables))


def _find_retained_levels(counts: np.ndarray, level_sums: np.ndarray) -> tuple[np.ndarray, int]:
    """Return which levels are left without singletons, and the number of rows that were removed.

    Nothing is removed if `level_sums` has no columns, or if no row would be left.
    """
    if factor_count := level_sums.shape[1]:
        remove_singletons(remaining := counts.copy(), level_sums.copy())
        if remaining.any():
            return remaining > 0, int((counts - remaining).sum()) // factor_count
    return counts > 0, 0


def _count_levels(
    equations: NormalEquations, is_retained: np.ndarray, singleton_count: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the counts of the kept levels and of their components, and their dummies' rank."""
    masks = equations.levels.split(is_retained)
    level_counts = np.array([mask.sum() for mask in masks])
    component_counts = np.zeros((len(masks), len(masks)), int)
    for (left, right), labels in equations.components.items():
        retained_labels = labels[: len(masks[right])][masks[right]]
        component_counts[left, right] = np.count_nonzero(np.bincount(retained_labels))
    rank = count_dummy_rank(level_counts, component_counts, range(len(masks)))
    if len(masks) > 2 and (exact_rank := equations.compute_rank()) is not None:
        rank = min(rank, exact_rank - singleton_count)
    return level_counts, component_counts, rank


def _center_effects(
    effects: list[np.ndarray], weights: list[np.ndarray], components: dict[Any, np.ndarray]
) -> None:
    """Move each other factor's mean, in each component that it forms with the first, to that."""
    for factor in range(1, len(effects)):
        labels, first_labels = np.split(components[0, factor], [len(effects[factor])])
        totals = np.bincount(labels, weights[factor] * effects[factor])
        means = totals / np.maximum(np.bincount(labels, weights[factor]), np.finfo(float).tiny)
        effects[factor] -= means[labels]
        effects[0] += means[first_labels]


def _estimate_errors(moments: Moments, float32_counts: np.ndarray) -> np.ndarray:
    """Return the norm of the rounding error in each feature's residuals."""
    epsilons = np.where(float32_counts, np.finfo(np.float32).eps, np.finfo(np.float64).eps)
    input_errors = epsilons * np.sqrt(moments.compute_sum_of_squares(centered=False))
    return (input_errors + _ROUNDING_ERROR * np.sqrt(moments.sum_of_squares))[:-1]


type _Solution = tuple[TriangularSystem, QRFactor]


@dataclass(frozen=True)
class _WithinProblem:
    """Least squares on residuals, whose errors have the norms `errors` plus a `relative_error`."""

    errors: np.ndarray
    relative_error: float

    def solve(self, rows: LazyRows, factor: QRFactor) -> _Solution:
        p, norms = rows.n_features, np.sqrt(factor.moments.sum_of_squares[:-1])
        design, targets = factor.r_factor[:p, :p] * (norms > self.errors), factor.r_factor[:p, p:]
        errors = self.errors + self.relative_error * norms
        return TriangularSystem.from_r_factor(design, targets, 0.0, errors), factor

    def try_gram(
        self, rows: LazyRows, comoments: Comoments
    ) -> tuple[Callable[[], _Solution], float]:
        system, factor = solution = self.solve(rows, QRFactor.from_comoments(comoments))
        # The residual sum of squares is a difference, which cancels for a nearly perfect fit.
        unexplained = (factor.r_factor[rows.n_features :, -1] ** 2).sum()
        cancellation = factor.moments.sum_of_squares[-1] / unexplained if unexplained else np.inf
        return lambda: solution, DISCRETE_MARGIN * system.condition_number * cancellation
