"""Means and centered sums of squares, of all rows or within each group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce, wraps
from itertools import batched
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import (
    GroupedSummary,
    align_groups,
    encode_groups,
    is_identity,
)
from dmlstats._summaries.core.reducer import LOCAL_REDUCER, Merge, Reducer
from dmlstats.devices.arrays import (
    MAX_STACKED_ELEMENTS,
    colocate,
    get_namespace,
    is_on_gpu,
    stack_arrays,
)
from dmlstats.devices.columns import Array
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import assume, assume_elementwise
from dmlstats.devices.large_integers import MAX_INTEGER, MIN_LARGE_INTEGER

_MAX_SHIFT_ATTEMPTS = 5
# Centering leaves only rounding of a constant column, whose variance must be exactly 0.
_ROUNDING_RATIO = 1e-12
# A stack of host arrays, with its temporaries, should stay in the cache.
_MAX_STACKED_HOST_ELEMENTS = 2**14
# An origin within ten standard deviations of the mean costs the variance two digits at most.
_MAX_UNCENTERED_RATIO = 10**2
_MAX_ORIGIN_ATTEMPTS = 4


def ignore_fp_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Suppress NumPy's floating-point warnings, since summaries propagate NaN and infinity."""

    # `np.errstate` is a decorator too, but its result cannot be pickled for a worker.
    @wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        with np.errstate(all="ignore"):
            return function(*arguments, **options)

    return wrapper


def get_degrees_of_freedom(weight: Any, ddof: float) -> np.ndarray:
    """Return `weight - ddof`, or NaN if only rounding is left, as with weights that sum to 1."""
    return np.where(weight - ddof > 1e-6 * weight, weight - ddof, np.nan)


def is_constant_to_rounding(std: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """Return which columns have a `std` within the float64 rounding error of their `magnitude`.

    In the range of large 64-bit integers, the values may be exact, so only `std == 0` counts.
    """
    magnitude = np.abs(magnitude)
    may_be_integer = (magnitude >= MIN_LARGE_INTEGER / 2**12) & (magnitude <= MAX_INTEGER)
    return std <= np.where(may_be_integer, 0, 2 * np.finfo(np.float64).eps * magnitude)


@dataclass(frozen=True)
class Moments(Summary):
    """Weight, mean and centered sum of squares of each column, over the rows that have a value.

    The mean is stored as `origin + offset`, which holds it to more digits than one float can, so
    that merging loses nothing far from zero. `missing_weight` is the weight of the NaNs.
    """

    weight_sum: np.ndarray
    origin: np.ndarray
    offset: np.ndarray
    sum_of_squares: np.ndarray
    missing_weight: np.ndarray

    _stored_fields: ClassVar = {
        "weight_sum": "weight_sum",
        "origin": "origin",
        "offset": "offset",
        "sum_of_squares": "sum_of_squares",
        "missing_weight": "missing_weight",
    }

    @classmethod
    def from_block(cls, block: Block) -> Moments:
        def summarize_about(shift: np.ndarray) -> tuple[Moments, None]:
            sums = block.device.compute_shifted_sums(block.columns, shift, block.weights)
            return cls.from_sums(shift, *sums), None

        return compute_with_stable_shift(block, summarize_about)[0]

    @classmethod
    def from_finite_block(cls, block: Block, allow_nan: bool = False) -> Moments:
        """Summarize a block, and raise for infinity, overflow and, unless `allow_nan`, NaN."""
        moments = cls.from_block(block)
        if not moments.assume_finite(allow_nan):
            block.check_finite(allow_nan)
            block.check_overflow(moments.sum_of_squares)
        return moments

    @classmethod
    @ignore_fp_errors
    def from_sums(
        cls,
        origin: np.ndarray,
        weight: np.ndarray,
        total: np.ndarray,
        squares: np.ndarray,
        missing: np.ndarray,
    ) -> Self:
        """Center sums that were taken about `origin`, which must be close to the mean."""
        origin, weight, total, squares, missing = colocate(origin, weight, total, squares, missing)
        if is_on_gpu(total):
            from dmlstats.devices.cuda.centering import center_sums  # It needs CuPy.

            sums = center_sums(weight, total, squares, _ROUNDING_RATIO)
            return cls(weight, origin, sums[0], sums[1], missing)
        offset = np.where(weight > 0, total / weight, 0.0)
        centered = squares - total * offset
        centered[centered < _ROUNDING_RATIO * squares] = 0
        return cls(weight, origin, offset, centered, missing)

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        if len(summaries) == reducer.size == 1:
            return cls(*(yield from reducer.allreduce_sum(*summaries[0].get_fields())))
        recentered = yield from recenter_moments(stack_moments(summaries), reducer)
        return cls.from_sums(*(yield from reducer.allreduce_sum(*recentered.sums)))

    def get_fields(self) -> tuple[Array, ...]:
        return self.weight_sum, self.origin, self.offset, self.sum_of_squares, self.missing_weight

    def assume_finite(self, allow_nan: bool = False) -> bool:
        """Return whether all values were finite, or NaN with `allow_nan`, by way of `assume`."""
        is_finite = assume_elementwise(np.isfinite, self.sum_of_squares)
        return is_finite and (allow_nan or assume_elementwise(np.logical_not, self.missing_weight))

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.weight_sum > 0, self.origin + self.offset, np.nan)

    @property
    @ignore_fp_errors
    def mean_remainder(self) -> np.ndarray:
        """The exact mean minus `mean`, or 0 where that is negligible for a column of integers."""
        remainder = self.compute_mean_offset(mean := self.mean)
        return np.where((np.abs(remainder) > 1e-9) & (np.abs(mean) <= MAX_INTEGER), remainder, 0.0)

    @ignore_fp_errors
    def compute_variance(self, ddof: float) -> np.ndarray:
        return self.sum_of_squares / get_degrees_of_freedom(self.weight_sum, ddof)

    def compute_mean_offset(self, center: np.ndarray) -> np.ndarray:
        """Return the mean minus `center`, or 0 where there are no values."""
        return np.where(self.weight_sum > 0, (self.origin - center) + self.offset, 0.0)

    def subtract_mean(self, other: Moments | None) -> np.ndarray:
        """Return the mean minus that of `other`, if there is one, without rounding either."""
        return self.mean if other is None else self.compute_mean_offset(other.origin) - other.offset

    def recenter_sum_of_squares(self, center: np.ndarray) -> np.ndarray:
        """Return the sum of squares about `center`, which adds across blocks."""
        return self.sum_of_squares + self.weight_sum * self.compute_mean_offset(center) ** 2

    def compute_sum_of_squares(self, centered: bool) -> np.ndarray:
        """Return the sum of squares about the mean if `centered`, or else about zero."""
        return self.sum_of_squares if centered else self.recenter_sum_of_squares(0 * self.origin)

    def compute_gram_correction(self, merged: Moments) -> np.ndarray:
        """Return the vector whose outer product recenters a Gram matrix on the mean of `merged`."""
        return np.sqrt(self.weight_sum) * self.subtract_mean(merged)

    def propagate_nan(self) -> Moments:
        """Return the moments with NaN in every column that has missing values."""
        nan_or_zero = np.where(self.missing_weight > 0, np.nan, 0.0)
        return replace(
            self, offset=self.offset + nan_or_zero, sum_of_squares=self.sum_of_squares + nan_or_zero
        )


def check_finite_features(block: Block) -> Block:
    """Return `block`, or raise for NaN and infinity in its features."""
    if block.X.is_sparse:
        arrays = (
            panel.values[panel.stored_slice] if isinstance(panel, SparsePanel) else panel
            for panel in block.X.panels
        )
        is_finite = all(np.isfinite(array).all() for array in arrays)
    else:
        sums = block.device.compute_shifted_sums(block.X, np.zeros(block.X.n_columns), None)
        is_finite = assume(np.isfinite(sums[1]) & (sums[3] == 0))
    if not is_finite:
        replace(block, y=None).check_finite()
    return block


class RecenteredMoments(NamedTuple):
    """This rank's terms about the origin that all ranks share.

    `sums` add up over the ranks to the arguments of `Moments.from_sums`. For each stack,
    `weights` has their weights and `distances` their means minus the origin.
    """

    sums: tuple[Array, ...]
    weights: list[Array]
    distances: list[Array]

    def compute_gram_corrections(self) -> Array:
        """Return, for each summary, the vector whose outer product recenters its Gram matrix."""
        pairs = zip(self.weights, self.distances, strict=True)
        corrections = [np.sqrt(weight) * distance for weight, distance in pairs]
        return np.concatenate(corrections) if corrections[1:] else corrections[0]


def stack_moments(summaries: Sequence[Moments]) -> list[Moments]:
    """Stack summaries along a new first axis, in as few stacks as suit their size and device."""
    arrays = colocate(*(array for summary in summaries for array in summary.get_fields()))
    shape, size = arrays[0].shape, max(arrays[0].size, 1)
    limit = MAX_STACKED_ELEMENTS if is_on_gpu(arrays[0]) else _MAX_STACKED_HOST_ELEMENTS
    stacks = []
    # `batched` allocates a tuple of the full batch size, however few the items.
    for batch in batched(arrays, 5 * max(1, min(limit // size, len(summaries)))):
        if len(batch) == 5:
            stacks.append(Moments(*(array[None] for array in batch)))
        else:
            stacked_fields = stack_arrays(
                [array for field in range(5) for array in batch[field::5]]
            )
            stacks.append(Moments(*stacked_fields.reshape(5, len(batch) // 5, *shape)))
    return stacks


def recenter_moments(stacks: Sequence[Moments], reducer: Reducer) -> Merge[RecenteredMoments]:
    """Agree on an origin near the joint mean, about which the stacks' sums are additive."""

    def add_terms(terms: Iterable[Array]) -> Array:
        return reduce(np.add, (term.sum(axis=0) if len(term) != 1 else term[0] for term in terms))

    weight = add_terms(stack.weight_sum for stack in stacks)
    total_weight, weighted_origins = yield from reducer.allreduce_intermediate(
        weight, add_terms(stack.weight_sum * stack.origin for stack in stacks)
    )
    origin = np.where(total_weight > 0, weighted_origins / total_weight, 0.0)
    distances = [stack.compute_mean_offset(origin) for stack in stacks]
    pairs = list(zip(stacks, distances, strict=True))
    sums = (
        reducer.contribute_once(origin),
        weight,
        add_terms(stack.weight_sum * distance for stack, distance in pairs),
        add_terms(
            stack.sum_of_squares + stack.weight_sum * distance**2 for stack, distance in pairs
        ),
        add_terms(stack.missing_weight for stack in stacks),
    )
    return RecenteredMoments(sums, [stack.weight_sum for stack in stacks], distances)


def _is_near_mean(weight: Array, offset: Array, squares: Array) -> Array:
    return ~(weight * offset**2 > 3 * squares)  # NaN counts as near: no shift would help.


@ignore_fp_errors
def compute_with_stable_shift[T](
    block: Block,
    summarize_about: Callable[[np.ndarray], tuple[Moments, T]],
    shift: np.ndarray | None = None,
) -> tuple[Moments, T]:
    """Call `summarize_about(shift)` with a shift so near the mean that centering loses no digits.

    The first shift is estimated from a few rows. If the resulting moments show that it is far from
    the mean, the call is repeated with that mean.
    """
    columns = block.columns
    shift = block.device.estimate_shift(columns) if shift is None else columns.round_shift(shift)
    for _ in range(_MAX_SHIFT_ATTEMPTS):
        moments, extra = summarize_about(shift)
        fields = moments.weight_sum, moments.offset, moments.sum_of_squares
        if assume_elementwise(_is_near_mean, *fields):
            break
        next_shift = block.columns.round_shift(
            np.where(_is_near_mean(*fields), shift, moments.mean)
        )
        if np.array_equal(next_shift, shift):
            break
        shift = next_shift
    return moments, extra


@dataclass(frozen=True)
class GroupedMoments(GroupedSummary):
    """The moments of each group of the block's keys, as arrays of shape (n_groups, n_columns).

    Rows that lack a key are left out.
    """

    groups: pd.Index
    moments: Moments

    @classmethod
    @ignore_fp_errors
    def from_block(cls, block: Block, check: Callable[[Array], bool] = assume) -> Self:
        """Summarize a block. `check` tests a condition on results that are on the GPU."""
        from dmlstats.devices.cpu.moments.grouped_sums import (
            center_sums,  # Numba is slow to import.
        )

        codes, groups = encode_groups(block)
        origin = None
        for _ in range(_MAX_ORIGIN_ATTEMPTS):
            sums = block.device.compute_grouped_sums(
                block.columns, codes, len(groups), block.weights, origin
            )
            if is_on_gpu(sums):
                moments = Moments.from_sums(*sums)
                is_far = not check(~(sums[3] > _MAX_UNCENTERED_RATIO * moments.sum_of_squares))
            else:
                is_far = center_sums(sums, _MAX_UNCENTERED_RATIO)
                moments = Moments(sums[1], sums[0], *sums[2:])
            if not is_far:
                break
            origin = np.where(np.isfinite(moments.mean), moments.mean, moments.origin)
        return cls(groups, moments)

    @classmethod
    def from_finite_block(cls, block: Block) -> Self:
        """Summarize a block, and raise for NaN, infinity and overflow."""
        grouped = cls.from_block(block)
        if not grouped.moments.assume_finite():
            block.check_finite()
            block.check_overflow(grouped.moments.sum_of_squares.max(axis=0))
        return grouped

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        groups, indexers = yield from align_groups(
            [summary.groups for summary in summaries], reducer
        )
        aligned = _align_moments([summary.moments for summary in summaries], indexers, len(groups))
        return cls(groups, (yield from Moments.merge_steps(aligned, reducer)))

    @property
    def weight(self) -> np.ndarray:
        """The weight of each group's rows."""
        return self.moments.weight_sum[:, 0] + self.moments.missing_weight[:, 0]

    def merge_groups(self) -> Moments:
        """Return the moments of all the groups together."""
        recentered = LOCAL_REDUCER.run_merge(recenter_moments([self.moments], LOCAL_REDUCER))
        return Moments.from_sums(*recentered.sums)


def _align_moments(
    summaries: list[Moments], indexers: list[np.ndarray], group_count: int
) -> list[Moments]:
    """Return moments over all the groups whose merge equals that of `summaries`."""
    from dmlstats.devices.cpu.moments.grouped_sums import merge_moments  # Numba is slow to import.

    namespace = get_namespace(*(summary.weight_sum for summary in summaries))
    if namespace is not np and all(is_identity(indexer, group_count) for indexer in indexers):
        return summaries
    # Updating only the groups of each summary keeps the cost proportional to its size.
    union = namespace.zeros((group_count, 5, summaries[0].weight_sum.shape[1]))
    for summary, indexer in zip(summaries, indexers, strict=True):
        if namespace is np:
            fields = tuple(np.require(field, np.float64, "W") for field in summary.get_fields())
            merge_moments(fields, indexer, union)
        else:
            merged = summary.merge_pair(Moments(*union[indexer].transpose(1, 0, 2)))
            union[indexer] = np.stack(merged.get_fields(), axis=1)
    return [Moments(*union.transpose(1, 0, 2))]
