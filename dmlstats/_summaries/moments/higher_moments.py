"""Minima and maxima, and moments up to the fourth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import (
    GroupedSummary,
    align_groups,
    encode_optional_groups,
)
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats._summaries.moments.mean_variance import (
    Moments,
    compute_with_stable_shift,
    ignore_fp_errors,
)
from dmlstats.devices.arrays import colocate, get_namespace, stack_arrays, sum_arrays, to_scalar
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume

_REDUCTIONS = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


@dataclass(frozen=True)
class MinMax(Summary):
    """The minimum and maximum of each column, or NaN, over the `n_rows` rows with positive
    weight."""

    minimum: np.ndarray
    maximum: np.ndarray
    n_rows: int

    _stored_fields: ClassVar = {"minimum": "minimum", "maximum": "maximum", "row_count": "n_rows"}

    @classmethod
    def from_block(cls, block: Block) -> Self:
        minimum, maximum = block.device.compute_min_max(block.X, block.weights)
        return cls._from_bounds(minimum, maximum, block.count_rows())

    @classmethod
    def _from_bounds(cls, minimum: Array, maximum: Array, row_count: int) -> Self:
        """Replace ∞ and −∞, the bounds of a column without values, with NaN."""
        has_values = minimum <= maximum
        minimum, maximum = (np.where(has_values, bound, np.nan) for bound in (minimum, maximum))
        return cls(minimum, maximum, row_count)

    @classmethod
    def from_finite_block(cls, block: Block) -> Self:
        """Summarize a block, skipping NaN, and raise for infinity."""
        extremes = cls.from_block(block)
        if not assume(~(np.isinf(extremes.minimum) | np.isinf(extremes.maximum))):
            block.check_finite(allow_nan=True)
        return extremes

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        minima = np.fmin(stack_arrays([summary.minimum for summary in summaries]), np.inf)
        maxima = np.fmax(stack_arrays([summary.maximum for summary in summaries]), -np.inf)
        minima, maxima, row_count = yield from reducer.allreduce_sum(
            reducer.contribute_row(minima.min(axis=0)),
            reducer.contribute_row(maxima.max(axis=0)),
            sum_arrays([summary.n_rows for summary in summaries]),
        )
        return cls._from_bounds(minima.min(axis=0), maxima.max(axis=0), to_scalar(row_count, int))


@dataclass(frozen=True)
class HigherMoments(GroupedSummary):
    """For each group and column, `Device.compute_power_sums` about an origin close to the mean."""

    groups: pd.Index | None
    origin: Array
    sums: Array

    @classmethod
    @ignore_fp_errors
    def from_block(cls, block: Block, is_grouped: bool = False, with_extremes: bool = True) -> Self:
        """Summarize a block. Without `with_extremes` this is faster, and `extremes` is invalid."""
        codes, groups, group_count = encode_optional_groups(block, is_grouped)

        def sum_powers(origin: np.ndarray) -> np.ndarray:
            return block.device.compute_power_sums(
                block.X, origin, block.weights, codes, with_extremes
            )

        def summarize_about(shift: np.ndarray) -> tuple[Moments, np.ndarray]:
            sums = sum_powers(shift[None])
            weight, total, squares = sums[:3, 0]
            return Moments.from_sums(shift, weight, total, squares, sums[5, 0]), sums

        if not is_grouped:
            moments, sums = compute_with_stable_shift(block, summarize_about)
            return cls(None, moments.origin[None], sums)
        weight, total = sum_powers(np.zeros((group_count, block.X.n_columns)))[:2]
        mean = total / weight
        origin = np.where(np.isfinite(mean), mean, 0.0).astype(np.float64, "C", copy=False)
        return cls(groups, origin, sum_powers(origin))

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        groups, indexers = yield from align_groups([s.groups for s in summaries], reducer)
        arrays = colocate(
            *(summary.origin for summary in summaries), *(summary.sums for summary in summaries)
        )
        origins, sums = arrays[: len(summaries)], arrays[len(summaries) :]
        if groups is None:  # Stacked summaries then reduce like groups, which saves operations.
            origins, sums = [np.concatenate(origins)], [np.concatenate(sums, axis=1)]
        stacks = [cls(None, *pair) for pair in zip(origins, sums, strict=True)]

        def combine(terms: list[Array], operation: str = "sum") -> Array:
            if groups is None:
                return getattr(terms[0], operation)(axis=-2, keepdims=True)
            return _reduce_by_group(terms, indexers, len(groups), operation)

        weight, weighted_origins = yield from reducer.allreduce_intermediate(
            combine([stack.weight_sum for stack in stacks]),
            combine([stack.weight_sum * stack.origin for stack in stacks]),
        )
        origin = np.where(weight > 0, weighted_origins / weight, 0.0)
        power_sums = [
            stack._shift_power_sums(stack.origin - (origin if groups is None else origin[indexer]))
            for stack, indexer in zip(stacks, indexers, strict=False)
        ]
        origin, powers, missing, minima, maxima = yield from reducer.allreduce_sum(
            reducer.contribute_once(origin),
            combine(power_sums),
            combine([stack.missing_weight for stack in stacks]),
            reducer.contribute_row(combine([stack.sums[6] for stack in stacks], "min")),
            reducer.contribute_row(combine([stack.sums[7] for stack in stacks], "max")),
        )
        other_fields = stack_arrays([missing, minima.min(axis=0), maxima.max(axis=0)])
        return cls(groups, origin, np.concatenate([powers, other_fields]))

    def _shift_power_sums(self, distance: Array) -> Array:
        """Return the sums of the powers of d + distance, by the binomial theorem."""
        distance = np.where(self.weight_sum > 0, distance, 0.0)
        power_sums = self.sums[:5].copy()
        for power in range(1, 5):  # Pascal's rule, one row of the triangle at a time.
            power_sums[power:] += power_sums[power - 1 : -1] * distance
        return power_sums

    @property
    def weight_sum(self) -> np.ndarray:
        return self.sums[0]

    @property
    def missing_weight(self) -> np.ndarray:
        return self.sums[5]

    @property
    def extremes(self) -> np.ndarray:
        return np.where(self.weight_sum > 0, self.sums[6:], np.nan)

    @property
    @ignore_fp_errors
    def mean(self) -> np.ndarray:
        minimum, maximum = self.extremes
        return np.where(minimum == maximum, minimum, self.origin + self.sums[1] / self.weight_sum)

    @cached_property
    @ignore_fp_errors
    def central_moments(self) -> np.ndarray:
        """The second, third and fourth moments about the mean. A constant's are exactly 0."""
        moments = self._shift_power_sums(-self.sums[1] / self.weight_sum)[2:] / self.weight_sum
        return np.where(moments[0] < 1e-12 * self.sums[2] / self.weight_sum, 0.0, moments)

    @ignore_fp_errors
    def compute_std(self) -> np.ndarray:
        variance = self.central_moments[0] * self.weight_sum / (self.weight_sum - 1)
        return np.where(self.weight_sum > 1, np.sqrt(variance), np.nan)

    @ignore_fp_errors
    def compute_skew(self) -> np.ndarray:
        """Return the adjusted Fisher-Pearson coefficient, G1."""
        total_weight, (second, third, _) = self.weight_sum, self.central_moments
        skew = np.sqrt(total_weight * (total_weight - 1)) / (total_weight - 2) * third / second**1.5
        return np.where(total_weight > 2, skew, np.nan)

    @ignore_fp_errors
    def compute_kurtosis(self) -> np.ndarray:
        """Return the adjusted excess kurtosis, G2."""
        total_weight, (second, _, fourth) = self.weight_sum, self.central_moments
        kurtosis = (
            (total_weight - 1)
            / ((total_weight - 2) * (total_weight - 3))
            * ((total_weight + 1) * fourth / second**2 - 3 * (total_weight - 1))
        )
        return np.where(total_weight > 3, kurtosis, np.nan)


def _reduce_by_group(
    terms: list[Array], indexers: Sequence[Any], group_count: int, operation: str
) -> Array:
    """Combine terms whose last two axes are their groups, at `indexers`, and the columns."""
    ufunc, identity = _REDUCTIONS[operation]
    *leading, _, column_count = terms[0].shape
    result = get_namespace(*terms).full((*leading, group_count, column_count), identity)
    for term, indexer in zip(terms, indexers, strict=True):
        result[..., indexer, :] = ufunc(result[..., indexer, :], term)
    return result
