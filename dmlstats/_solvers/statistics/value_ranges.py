"""A range of one column's sorted values: the unit in which rank statistics are computed."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.quantiles.ranks"]

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from dmlstats._summaries.quantiles.sketch import QuantileSketch
from dmlstats.devices import cpu_device
from dmlstats.devices.cpu.quantiles.ranks import (
    accumulate_two_segments,
    cut_segments,
    sum_slices,
    take_slices,
)
from dmlstats.devices.kernel_api.quantiles import Segments


@dataclass(frozen=True)
class ValueRange:
    """All the values of `column` in an interval, with a sorted segment for each of `groups`.

    `below` and `above` have each group's weight outside the interval. Equal values are always in
    the same range. `groups` is None if the rows form a single group.
    """

    column: int
    groups: pd.Index | None
    segments: Segments
    below: np.ndarray
    above: np.ndarray

    @property
    def totals(self) -> np.ndarray:
        """Each group's weight in the whole column."""
        return self.below + self.segments.weight_sums + self.above

    @classmethod
    def merge(cls, parts: Sequence[ValueRange]) -> ValueRange:
        """Return the range of all the rows, from the same range of each of their blocks."""
        indices = np.arange(len(parts[0].below))
        segments = join_segments([part.segments for part in parts], indices, len(indices))
        below, above = np.sum([(part.below, part.above) for part in parts], axis=0)
        return replace(parts[0], segments=segments.sort_segments(indices), below=below, above=above)

    def split(self, edges: np.ndarray) -> list[Callable[[], ValueRange]]:
        """Return a function that copies each subrange. One includes its upper edge."""
        values, weights = self.segments.values, self.segments.weights
        cuts = cut_segments(values, self.segments.starts, np.array(edges, np.float64))
        sums = np.diff(cuts).astype(np.float64)
        if weights is not None:
            sums = sum_slices(weights, np.append(cuts[:, :-1], len(values))).reshape(sums.shape)
        below, above = accumulate_outside(sums)

        def copy_subrange(index: int) -> ValueRange:
            starts, stops = cuts[:, index], cuts[:, index + 1]
            part_weights = None if weights is None else take_slices(weights, starts, stops)
            segments = Segments(
                take_slices(values, starts, stops), part_weights, stops - starts, sums[:, index]
            )
            outside = self.below + below[:, index], self.above + above[:, index]
            return ValueRange(self.column, self.groups, segments, *outside)

        return [partial(copy_subrange, index) for index in range(len(edges) + 1)]

    def compress_ties(self) -> ValueRange:
        """Return the range with one weighted value for a group's ties, if that halves its size."""
        segments, values = self.segments, self.segments.values
        is_first = np.ones(len(values) + 1, bool)
        is_first[1:-1] = values[1:] != values[:-1]
        is_first[segments.starts] = True
        if 2 * np.count_nonzero(is_first) > len(values):
            return self
        runs = np.flatnonzero(is_first)
        weights = (
            1.0 * np.diff(runs) if segments.weights is None else sum_slices(segments.weights, runs)
        )
        counts = np.diff(runs.searchsorted(segments.starts))
        compressed = Segments(values[runs[:-1]], weights, counts, segments.weight_sums)
        return replace(self, segments=compressed)


def accumulate_outside(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of the weights before and after each one, along the last axis."""
    below, above = np.zeros((2, *weights.shape))
    below[..., 1:] = weights[..., :-1].cumsum(axis=-1)
    above[..., :-1] = weights[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return below, above


def join_segments(
    parts: Sequence[Segments], indices: np.ndarray, segment_count: int
) -> QuantileSketch:
    """Return the values with segment s of each part in segment `indices[s]`, or dropped for -1."""
    sketches = list(map(QuantileSketch.from_segments, parts))
    return QuantileSketch.concatenate(sketches, [indices] * len(parts), segment_count)


def _pool_segments(segments: Segments, indices: np.ndarray, segment_count: int) -> Segments:
    """Do `join_segments` for one part on the host, several of whose segments may share an index."""
    order = np.flatnonzero(indices >= 0)
    order = order[indices[order].argsort(kind="stable")]
    bounds = segments.starts[order], segments.starts[order + 1]
    counts, weight_sums = (
        np.bincount(indices[order], field[order], segment_count)
        for field in (segments.counts, segments.weight_sums)
    )
    weights = None if segments.weights is None else take_slices(segments.weights, *bounds)
    return Segments(take_slices(segments.values, *bounds), weights, counts.astype(int), weight_sums)


@dataclass(frozen=True)
class Thresholds:
    """The distinct `values` of a range in descending order, for a negative and a positive class.

    `weights` has a row for each class: its weight above the range, and then at or above each value.
    """

    values: np.ndarray
    weights: np.ndarray
    totals: np.ndarray

    @classmethod
    def from_range(
        cls, value_range: ValueRange, positive: int, negative: int | None = None
    ) -> Thresholds:
        """Compare two groups, or by default all others to `positive`, which is -1 if absent."""
        segments, groups = value_range.segments, np.arange(len(value_range.below))
        is_negative = np.ones(len(groups), bool) if negative is None else groups == negative
        classes = np.where(groups == positive, 1, np.where(is_negative, 0, -1))
        if classes.tolist() != [0, 1]:
            segments = _pool_segments(segments, classes, 2)
        if np.count_nonzero(classes == 0) > 1:
            segments = cpu_device().sort_segments(segments, np.array([0]), 1)
        membership = 1.0 * (classes == np.array([[0], [1]]))
        arrays = segments.values, segments.weights, segments.starts
        values, weights = accumulate_two_segments(*arrays, membership @ value_range.above)
        return cls(values, weights, membership @ value_range.totals)
