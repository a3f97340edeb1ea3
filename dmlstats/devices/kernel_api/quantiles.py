"""The kernel interface for histograms, exact quantiles, and the segments that those sort."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.columns import Array, Columns


def get_starts(counts: np.ndarray) -> np.ndarray:
    """Return the index at which each segment starts, and then the total length."""
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


@dataclass(frozen=True)
class Segments:
    """Consecutive segments of values, none of which is NaN.

    `values` and the positive `weights` are on a device: float64, except that values on a GPU may be
    float32. Each segment's `counts` and `weight_sums` are on the host. Where `weights` is None,
    kernels give each value the weight 1.
    """

    values: Array
    weights: Array | None
    counts: np.ndarray
    weight_sums: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return get_starts(self.counts)


class SegmentKernels(ABC):
    """A base of `Device`. `indices` selects segments, and is on the host."""

    @abstractmethod
    def copy_segments(
        self, source: Array, starts: np.ndarray, target_starts: np.ndarray, target: Array
    ) -> None:
        """Copy segment s of `source` to `target_starts[s]`, unless that is negative."""

    @abstractmethod
    def sum_squared_weights(self, segments: Segments) -> np.ndarray:
        """Return the sum of the squared weights of each segment, to about six digits or more."""

    @abstractmethod
    def sort_segments[S: Segments](self, segments: S, indices: np.ndarray, threads: int) -> S:
        """Return the segments with at least the selected ones sorted, in place where possible."""

    @abstractmethod
    def take_evenly_spaced(
        self, segments: Segments, indices: np.ndarray, value_count: int
    ) -> Array:
        """Return, on the device, the values at the quantiles (k + 0.5) / `value_count`.

        The selected segments must be sorted and not empty. The result has a row for each.
        """

    @abstractmethod
    def select_ranks(
        self, segments: Segments, indices: np.ndarray, ranks: np.ndarray, threads: int
    ) -> np.ndarray:
        """Return the value at which the cumulative weight of `indices[i]` exceeds `ranks[i, k]`.

        The weight accumulates in sorted order, and a rank beyond an end gives that end. The
        selected segments must not be empty, and their values may be reordered.
        """

    @abstractmethod
    def compute_u_statistics(
        self, segments: Segments, index: int, other_indices: np.ndarray
    ) -> np.ndarray:
        """Return the weighted Mann-Whitney U of segment `index` against each of `other_indices`.

        That is the weight of the pairs whose value in `index` is greater, with ties counted half.
        It is 0 for `index` itself. The segments must be sorted.
        """


class BucketResult(NamedTuple):
    """The result of `bucketize`.

    Attributes
    ----------
    bucket_weights : ndarray of shape (groups, columns, 2 * edges + 2)
        The weight below the first edge, on it, between it and the next, and so on; then of NaN.
        Of equal edges, the first takes the weight.
    min_weights : ndarray of shape (groups, columns)
        The smallest weight of a value that is not NaN, or 1 if that is smaller.
    collected : Segments
        The collected values in no order, on the device: a segment for each group and column.
    """

    bucket_weights: np.ndarray
    min_weights: np.ndarray
    collected: Segments


def sum_collected_weights(bucket_weights: np.ndarray, collect_mask: np.ndarray) -> np.ndarray:
    """Return the weight of each segment's collected values."""
    return np.where(collect_mask, bucket_weights[..., :-1:2], 0).sum(axis=2).ravel()


def convert_buckets_to_bins(buckets: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return `bucket_weights` in the bins of `sum_bin_weights`, for any leading axis of groups."""
    bins = np.concatenate([buckets[..., ::2], buckets[..., -1:]], axis=-1)
    for column, column_edges in enumerate(edges):
        # The first of equal edges has the weight, which belongs to the bin of the last.
        indices: Any = ..., column, column_edges.searchsorted(column_edges, "right")
        np.add.at(bins, indices, buckets[..., column, 1:-1:2])
    return bins


class QuantileKernels(ABC):
    """A base of `Device`. Columns are dense, edges are sorted, and rows of weight 0 are skipped."""

    @abstractmethod
    def bucketize(
        self,
        columns: Columns,
        edges: np.ndarray,
        collect_mask: np.ndarray,
        weights: Array | None,
        groups: Array | None,
        expected_fraction: float = 1.0,
    ) -> BucketResult:
        """Sum the weights on and between `edges[group, column]`, and collect some of the values.

        Values in the open interval below edge i are collected if `collect_mask[group, column, i]`.
        The mask has one more entry, for the interval above the last edge. `groups` holds each
        row's group as int64, with -1 for none, or is None if all rows are in group 0.
        `expected_fraction` estimates the fraction of collected values, and only sizes a buffer.
        """

    @abstractmethod
    def sum_bin_weights(self, columns: Columns, edges: np.ndarray, weights: Array | None) -> Array:
        """Return a row for each column: the weight below `edges[column]`, from each edge, of NaN.

        A bin includes its own edge and excludes the next. The last edge's bin has no upper limit.
        """

    @abstractmethod
    def sum_grid_weights(
        self, columns: Columns, edges: tuple[np.ndarray, np.ndarray], weights: Array | None
    ) -> Array:
        """Return the weight of each cell in C order, of the rows outside, and of those with a NaN.

        There are two panels of one column. The edges are evenly spaced, and the last is included.
        """

    @abstractmethod
    def draw_stratified_rows(self, row_count: int, step: int, offset: int) -> Array:
        """Return at most one random row of each range of `step`, each with probability 1 / step.

        The draw depends only on the arguments, of which `offset` serves as a seed.
        """
