"""The integer weight of each row in each tree: sample weights, class weights and bootstrap counts.

A row's weight depends on the seed, its global row number and the weights of the rows before it,
and not on the part that holds it.
"""

__lazy_modules__ = ["dmlstats.devices.cpu.forests.draws"]

from dataclasses import dataclass, replace
from math import frexp, ldexp
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from dmlstats._engine.core.rank_program import RankContext
from dmlstats._solvers.forests.parameters import ForestParameters
from dmlstats._solvers.forests.probabilities import list_class_ranges
from dmlstats._solvers.forests.training_rows import TrainingRows, gather_part_results, map_parts
from dmlstats.devices.cpu.forests.draws import draw_bootstrap_counts
from dmlstats.devices.kernel_api.forests import MAX_TOTAL_WEIGHT

# A sample that exceeds both would take far longer to draw than its tree to grow.
_MAX_DRAWS, _MAX_DRAWS_PER_ROW = 2**28, 100
# Consecutive rows can be drawn if they reach the start of a part, or a multiple of this within it.
_OFFSET_STRIDE = 256


@dataclass(frozen=True)
class Weighting:
    """Multiplies weights by their classes' factors, and rounds them to whole `unit`s."""

    class_factors: np.ndarray | None = None
    unit: float = 1.0

    def multiply(self, weights: np.ndarray | None, rows: TrainingRows) -> np.ndarray | None:
        if self.class_factors is None:
            return weights
        factors = self.class_factors[rows.targets.astype(np.intp)].prod(axis=1)
        return factors if weights is None else factors * weights

    def quantize(self, weights: np.ndarray | None, rows: TrainingRows) -> np.ndarray | None:
        """Return integer weights, or None if all are 1. A positive weight stays positive."""
        if (weights := self.multiply(weights, rows)) is None:
            return None
        return np.maximum(np.rint(weights / self.unit), weights > 0)

    def with_total(self, max_total: float) -> "Weighting":
        """Return the weighting with the finest unit for weights that sum to at most `max_total`."""
        return replace(self, unit=ldexp(2 / MAX_TOTAL_WEIGHT, frexp(max_total)[1]))


@dataclass(frozen=True)
class RowSampler:
    """Without `draw_count`, there is no bootstrap. `weighting` gives the rows their lengths in the
    range that is sampled, in which the row `offset_rows[i]` starts at `offsets[i]`."""

    weighting: Weighting
    offset_rows: np.ndarray
    offsets: np.ndarray
    total: float
    draw_count: int | None

    def draw_weights(self, seed: int, rows: TrainingRows) -> np.ndarray:
        """Return the rows' bootstrap counts, or without a bootstrap their integer weights."""
        weights = self.weighting.quantize(rows.weights, rows)
        if self.draw_count is None:
            return np.ones(len(rows)) if weights is None else weights
        ends = np.empty(0) if weights is None else weights.cumsum()
        offset = self._find_offset(rows.first_row, ends) if len(ends) else rows.first_row
        return draw_bootstrap_counts(seed, self.draw_count, self.total, offset, len(rows), ends)

    def _find_offset(self, first_row: int, ends: np.ndarray) -> float:
        """Return where a block starts. A later pass may have other blocks than the fit's parts."""
        index = self.offset_rows.searchsorted(first_row)
        if (row_count := self.offset_rows[index] - first_row) > len(ends):
            raise ValueError(
                f"oob_score with weights cannot locate a block of only {len(ends)} rows in the "
                "bootstrap samples. Set oob_score=False, or fit the forest by itself."
            )
        return self.offsets[index] - (ends[row_count - 1] if row_count else 0)


@dataclass(frozen=True)
class TreeSample:
    """The rows of one tree. `balancing` is for the class weight "balanced_subsample"."""

    sampler: RowSampler
    seed: int
    balancing: Weighting | None = None

    @property
    def weight_unit(self) -> float:
        if self.balancing is not None:
            return self.balancing.unit
        return self.sampler.weighting.unit if self.sampler.draw_count is None else 1.0

    def draw_weights(self, rows: TrainingRows) -> np.ndarray:
        weights: Any = self.sampler.draw_weights(self.seed, rows)
        return weights if self.balancing is None else self.balancing.quantize(weights, rows)  # type: ignore[return-value]


def create_sampler(
    context: RankContext,
    parameters: ForestParameters,
    row_count: int,
    classes: list[np.ndarray] | None,
) -> RowSampler:
    weighting = _fit_weighting(context, row_count, None)
    class_weight = parameters.class_weight
    if isinstance(class_weight, str):
        if class_weight == "balanced" or not parameters.bootstrap:
            sums = _sum_class_weights(context, lambda r: weighting.quantize(r.weights, r), classes)
            weighting = _fit_weighting(context, row_count, np.concatenate(_balance(sums, classes)))
    elif class_weight is not None:
        weighting = _fit_weighting(context, row_count, _list_class_weights(class_weight, classes))

    def sum_ranges(rows: TrainingRows) -> tuple[np.ndarray, np.ndarray]:
        if (weights := weighting.quantize(rows.weights, rows)) is None:
            return np.array([rows.first_row]), np.array([len(rows)], np.float64)
        starts = np.arange(0, len(rows), _OFFSET_STRIDE)
        return rows.first_row + starts, np.add.reduceat(weights, starts)

    starts, sums = zip(*gather_part_results(context, sum_ranges).values(), strict=True)
    offset_rows = np.concatenate([*starts, [row_count]])
    offsets = np.cumulative_sum(np.concatenate(sums), include_initial=True)
    if (total := float(offsets[-1])) == 0:
        raise ValueError(f"With class_weight={class_weight!r}, every row has a weight of zero.")
    draw_count, max_samples = row_count, parameters.max_samples
    if max_samples is not None:
        is_count = isinstance(max_samples, Integral)
        draw_count = max(int(max_samples * (1 if is_count else total * weighting.unit)), 1)
    if draw_count > max(_MAX_DRAWS, _MAX_DRAWS_PER_ROW * row_count):
        raise ValueError(
            f"max_samples={max_samples} gives each tree {draw_count:,} draws from {row_count:,} "
            "rows. A float multiplies the total weight, so rescale the weights or pass an integer."
        )
    return RowSampler(
        weighting, offset_rows, offsets, total, draw_count if parameters.bootstrap else None
    )


def create_tree_sample(
    context: RankContext,
    parameters: ForestParameters,
    classes: list[np.ndarray] | None,
    sampler: RowSampler,
    seed: int,
) -> TreeSample:
    if parameters.class_weight != "balanced_subsample" or sampler.draw_count is None:
        return TreeSample(sampler, seed)
    sums = _sum_class_weights(context, lambda rows: sampler.draw_weights(seed, rows), classes)
    factors = _balance(sums, classes)
    # The factors of any one target have a mean of 1.
    max_total = sampler.draw_count * np.prod(sorted(map(np.max, factors))[:-1])
    return TreeSample(sampler, seed, Weighting(np.concatenate(factors)).with_total(max_total))


def _fit_weighting(context: RankContext, row_count: int, factors: np.ndarray | None) -> Weighting:
    """Return a weighting whose unit comes from a maximum, since a sum would depend on the parts."""
    weighting = Weighting(factors)

    def find_maximum(rows: TrainingRows) -> float:
        return 0.0 if (weights := weighting.multiply(rows.weights, rows)) is None else weights.max()

    maximum = max(gather_part_results(context, find_maximum).values())
    return weighting.with_total(row_count * maximum) if maximum else weighting


def _sum_class_weights(context: RankContext, get_weights: Any, classes: Any) -> np.ndarray:
    class_count = sum(map(len, classes))

    def sum_part(rows: TrainingRows) -> np.ndarray:
        weights, columns = get_weights(rows), rows.targets.T.astype(np.intp)
        return sum(np.bincount(column, weights, class_count) for column in columns)  # type: ignore[return-value]

    return context.allreduce(sum(map_parts(context, sum_part), np.zeros(class_count)))


def _balance(class_sums: np.ndarray, classes: Any) -> list[np.ndarray]:
    """Return, for each target, the factors that give its classes equal weights."""
    by_target = [class_sums[indices] for indices in list_class_ranges([*map(len, classes)])]
    return [
        sums.sum() / np.count_nonzero(sums) / np.where(sums, sums, np.inf) for sums in by_target
    ]


def _list_class_weights(class_weight: Any, classes: Any) -> np.ndarray:
    mappings = class_weight if isinstance(class_weight, list) else [class_weight]
    pairs = zip(mappings, classes, strict=True)
    return np.concatenate(
        [compute_class_weight(w, classes=labels, y=labels) for w, labels in pairs]
    )
