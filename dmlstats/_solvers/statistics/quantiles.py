"""Exact quantiles in bounded memory.

A sample brackets each quantile. A pass then counts the values outside the brackets and on their
edges, and collects those inside, among which the ranks are selected. If a bracket missed, or held
so many values that it was compacted, that pass has still narrowed the search for the next. The
groups of a table in this process's memory are instead selected from directly, one at a time. For
many quantiles, its columns are sorted in batches.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import batched
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import get_min_memory_limit, get_thread_budget
from dmlstats._engine.inputs.column_ops import take_columns
from dmlstats._solvers.statistics.quantile_methods import compute_ranks
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import align_group_indexes, is_identity
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._summaries.quantiles.bucket_counts import (
    BucketSpec,
    BucketSummary,
    create_data_changed_error,
)
from dmlstats._summaries.quantiles.local_rows import LocalRows
from dmlstats._summaries.quantiles.sketch import Capacity, QuantileSketch
from dmlstats.collectives._context import get_current_worker

# The values that a pass may collect in total: inside brackets, and in a sketch.
CAPACITY = 2**25
SKETCH_CAPACITY = 2**22
# From this many quantiles, a pass collects at most one value for each this many bytes of memory.
_MIN_WIDE_QUANTILE_COUNT, _MEMORY_PER_VALUE = 16, 256
# The brackets of this many quantiles hold nearly all values, so local columns are sorted whole.
_MIN_SORTED_QUANTILE_COUNT = 64
# Larger batches are slower, and narrower ones use only part of each cache line of a row.
_SORTED_BATCH_VALUES, _MIN_SORTED_BATCH_COLUMNS = 2**23, 8
# Compaction leaves a segment at least this many points for each quantile.
_MIN_POINTS_PER_QUANTILE = 64
# A bracket then misses about once in 150,000 times.
_BRACKET_STD_COUNT = 4.5
# In memory a pass is cheap, so brackets are narrower: one of them misses with this probability.
_IN_MEMORY_MISS_PROBABILITY = 0.02
# The brackets of many quantiles may hold this fraction, and then cost more time than they save.
_MAX_BRACKETED_FRACTION = 0.5
# Bisecting the 2⁶⁴ floats ends sooner, unless the data keeps changing.
_MAX_PASSES = 70
_MAX_SPARSE_COLUMNS = 10_000


@dataclass(frozen=True)
class Quantiles:
    """The two values around each quantile, by group, column and q, and the fraction between
    them."""

    groups: pd.Index | None
    low: np.ndarray
    high: np.ndarray
    fraction: np.ndarray
    missing: np.ndarray

    @ignore_fp_errors
    def interpolate(self) -> np.ndarray:
        """Interpolate with NumPy's rounding, but beside an infinity give the limit, not NaN."""
        low, high, fraction = self.low, self.high, self.fraction
        span = high - low
        interpolated = np.where(fraction < 0.5, low + span * fraction, high - span * (1 - fraction))
        interpolated = np.where(
            np.isfinite(span), interpolated, low * (1 - fraction) + high * fraction
        )
        return np.where(fraction == 0, low, np.where(fraction == 1, high, interpolated))

    @ignore_fp_errors
    def compute_medians(self) -> np.ndarray:
        """Do `interpolate` for q = 0.5, with the rounding of NumPy's `median`."""
        middle = (self.low + self.high) / 2
        return np.where((self.fraction == 0.5) & np.isfinite(middle), middle, self.interpolate())


def check_sparse_column_count(rows: LazyRows) -> None:
    """Raise if sparse rows have too many columns for a statistic that densifies them in chunks."""
    if rows.sparse and rows.n_features > _MAX_SPARSE_COLUMNS:
        raise ValueError(
            f"X is sparse and has {rows.n_features:,} columns, but quantiles, histograms and "
            f"higher moments visit every zero. Select at most {_MAX_SPARSE_COLUMNS:,} columns."
        )


def compute_quantiles(
    rows: LazyRows, q: np.ndarray, is_grouped: bool = False, method: str = "linear"
) -> Algorithm[Quantiles]:
    """Find the quantiles of each column, in each group of the rows' keys if `is_grouped`."""
    check_sparse_column_count(rows)
    if len(q) < _MIN_WIDE_QUANTILE_COUNT:
        return (yield from _search_quantiles(rows, q, is_grouped, method, CAPACITY))
    # The brackets of many quantiles hold most of the values, so the passes fill their capacity.
    limit, column_count = CAPACITY, rows.n_features
    row_count = rows.n_rows or 0
    is_small = 0 < row_count * column_count <= SKETCH_CAPACITY
    if not is_small:
        limit = min(limit, get_min_memory_limit() // _MEMORY_PER_VALUE)
    step = max(1, limit // (2 * _MIN_POINTS_PER_QUANTILE * len(q)))
    search = partial(_search_quantiles, is_large=not is_small)
    is_local = rows.is_in_memory and get_current_worker() is None and not is_grouped
    if is_local and len(q) >= _MIN_SORTED_QUANTILE_COUNT and 0 < row_count <= limit:
        step, search = limit // row_count, partial(_search_quantiles, collects_all=True)
        if not rows.transforms:  # Each batch would run them again.
            step = min(step, max(_SORTED_BATCH_VALUES // row_count, _MIN_SORTED_BATCH_COLUMNS))
    if is_small or is_grouped or step >= column_count:
        return (yield from search(rows, q, is_grouped, method, limit))
    results = []
    for indices in batched(range(column_count), step):
        batch = rows.map(partial(take_features, indices), n_features=len(indices))
        results.append((yield from search(batch, q, False, method, limit)))
    fields = (astuple(result)[1:] for result in results)
    return Quantiles(None, *(np.hstack(arrays) for arrays in zip(*fields, strict=True)))


def take_features(indices: Sequence[int], block: Block) -> Block:
    return replace(block, X=take_columns(block.X, indices))


def _search_quantiles(
    rows: LazyRows,
    q: np.ndarray,
    is_grouped: bool,
    method: str,
    limit: int,
    is_large: bool = False,
    collects_all: bool = False,
) -> Algorithm[Quantiles]:
    """A pass collects up to `limit` values. With `is_large`, few summaries are held at a time.

    With `collects_all`, the first pass collects every value instead of a sample.
    """
    sketch_limit, element_count = min(limit, SKETCH_CAPACITY), limit * is_large
    column_count, min_segment_size = rows.n_features, _MIN_POINTS_PER_QUANTILE * len(q)
    known_count = (rows.n_rows or 0) * column_count
    # Short lazy partitions are not sampled, which may save a read, unless known not to fit.
    total_rows = rows.n_rows if rows.is_in_memory or known_count > SKETCH_CAPACITY else None
    # Small groups are not sampled, and compacting values that all fit would only cost a pass.
    fits_memory = rows.is_in_memory and 0 < known_count <= limit
    capacity = Capacity(limit if fits_memory else sketch_limit, min_segment_size)
    spec = BucketSpec.collect_all(column_count, is_grouped, capacity, rows.is_in_memory)
    summarize: Any = partial(BucketSummary.from_sample, spec=spec, total_rows=total_rows)
    if collects_all:
        summarize = partial(BucketSummary.from_block, spec=spec)
    if is_grouped and fits_memory and method == "linear":
        summarize = partial(LocalRows.from_block, summarize)
    summary = yield from rows.expect_more_passes().reduce(summarize, element_count=element_count)
    if isinstance(summary, LocalRows):
        return _select_from_local_rows(summary, q)
    summary = summary.sort_by_label()
    groups, shape = summary.groups, summary.min_weights.shape
    value_count = summary.row_count * column_count

    def collect_brackets(brackets: _Brackets) -> Algorithm[tuple[BucketSpec, BucketSummary]]:
        # Values that will exceed the capacity are compacted early, so that blocks hold few.
        fits = brackets.expected_fraction * value_count <= limit
        capacity = Capacity(limit if fits else sketch_limit, min_segment_size)
        spec = BucketSpec(
            *brackets.build_edges_and_mask(shape), is_grouped, groups, capacity, rows.is_in_memory,
            brackets.expected_fraction,
        )  # fmt: skip
        summarize = partial(BucketSummary.from_block, spec=spec)
        summary = (yield from rows.reduce(summarize, element_count=element_count)).sort_by_label()
        if summary.min_weights.shape != shape:
            raise create_data_changed_error()
        return spec, summary

    if summary.step > 1:
        first_brackets = _Brackets.from_sample(summary.sketch, q, rows.is_in_memory)
        if first_brackets.expected_fraction > _MAX_BRACKETED_FRACTION and value_count <= limit:
            first_brackets = _Brackets.cover_all(len(first_brackets.low))
        spec, summary = yield from collect_brackets(first_brackets)
    total = summary.bucket_weights[..., :-1].sum(axis=-1).reshape(-1, 1)
    ranks, fraction = compute_ranks(total, summary.min_weights.reshape(-1, 1), q, method)
    values, is_pending = np.full(ranks.shape, np.nan), ~np.isnan(ranks)
    for _ in range(_MAX_PASSES):
        if (brackets := _resolve_ranks(summary, spec, ranks, values, is_pending)) is None:
            by_segment = values[:, ::2], values[:, 1::2], fraction
            low, high, fraction = (array.reshape(*shape, len(q)) for array in by_segment)
            return Quantiles(groups, low, high, fraction, summary.bucket_weights[..., -1])
        spec, summary = yield from collect_brackets(brackets)
    raise create_data_changed_error()


def _select_from_local_rows(rows: LocalRows, q: np.ndarray) -> Quantiles:
    # Numba is slow to import.
    from dmlstats.devices.cpu.quantiles.group_selection import select_group_quantiles

    groups, indexers = align_group_indexes(rows.groups)
    codes = [
        codes if is_identity(indexer, len(indexer)) else np.append(indexer, -1)[codes]
        for codes, indexer in zip(rows.codes, indexers, strict=True)
    ]
    tables = [block.X for block in rows.blocks]
    return Quantiles(
        groups, *select_group_quantiles(tables, codes, len(groups), q, get_thread_budget())
    )


@dataclass(frozen=True)
class _Brackets:
    """Each segment's brackets and further edges, and the fraction of values inside the brackets."""

    low: np.ndarray
    high: np.ndarray
    extra_edges: np.ndarray
    expected_fraction: float

    @classmethod
    def from_sample(cls, sketch: QuantileSketch, q: np.ndarray, is_in_memory: bool) -> Self:
        indices, segment_count = np.flatnonzero(sketch.counts), len(sketch.counts)
        total, variance = sketch.weight_sums[indices, None], sketch.sampling_variance[indices, None]
        std_count = _BRACKET_STD_COUNT
        if is_in_memory:
            tail_count = 2 * max(segment_count * len(q), 1)
            std_count = -NormalDist().inv_cdf(_IN_MEMORY_MISS_PROBABILITY / tail_count)
        margin = std_count * np.sqrt(variance * q * (1 - q))
        # In the tails, few sampled rows make the error far from normal.
        margin += std_count**2 / 2 * variance / total
        margin += sketch.rank_error_bound[indices, None] + 2 * total / sketch.counts[indices, None]
        bounds = np.multiply.outer([-np.inf, np.inf], np.ones((segment_count, len(q))))
        bounds[:, indices] = _select_bounds(sketch, indices, q * total, margin)
        fraction = _estimate_fraction(2 * margin, total[:, 0])
        return cls(bounds[0], bounds[1], np.empty((segment_count, 0)), fraction)

    @classmethod
    def cover_all(cls, segment_count: int) -> Self:
        high = np.full((segment_count, 1), np.inf)
        return cls(-high, high, high[:, :0], 1.0)

    def build_edges_and_mask(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        # Brackets that overlap are made to touch, so that collected intervals alternate.
        low, high = np.sort(self.low), np.sort(self.high)
        low[:, 1:] = np.maximum(low[:, 1:], high[:, :-1])
        bounds = np.stack([low, high], axis=2).reshape(len(low), 2 * low.shape[1])
        edges = np.hstack([bounds, self.extra_edges])
        depth_changes = np.array([1, -1] * low.shape[1] + [0] * self.extra_edges.shape[1])
        order, edge_count = edges.argsort(axis=1, kind="stable"), len(depth_changes)
        mask = np.zeros((len(edges), edge_count + 1), bool)
        mask[:, 1:] = depth_changes[order].cumsum(axis=1) > 0
        edges = np.take_along_axis(edges, order, axis=1)
        return edges.reshape(*shape, edge_count), mask.reshape(*shape, edge_count + 1)


def _estimate_fraction(bracket_weights: np.ndarray, totals: np.ndarray) -> float:
    collected_weight = np.minimum(bracket_weights.sum(axis=1), totals).sum()
    return float(collected_weight / totals.sum()) if totals.any() else 1


def _select_bounds(
    sketch: QuantileSketch, indices: np.ndarray, ranks: np.ndarray, margin: np.ndarray
) -> np.ndarray:
    """Return the values a margin below and above the ranks, or infinity past a segment's ends."""
    low_ranks, high_ranks = ranks - margin, ranks + margin
    values = sketch.select_ranks(indices, np.hstack([low_ranks, high_ranks]), get_thread_budget())
    low, high = np.hsplit(values, 2)
    low = np.where(low_ranks > 0, low, -np.inf)
    high = np.where(high_ranks < sketch.weight_sums[indices, None], high, np.inf)
    return np.array([low, high])


def _resolve_ranks(
    summary: BucketSummary,
    spec: BucketSpec,
    ranks: np.ndarray,
    values: np.ndarray,
    is_pending: np.ndarray,
) -> _Brackets | None:
    """Fill in the pending `values` that a pass determines, and return brackets for the others."""
    from dmlstats.devices.cpu.quantiles.segments import find_ranks  # Numba is slow to import.

    sketch, all_indices = summary.sketch, np.arange(len(ranks))
    segment_count, edge_count = len(ranks), spec.edges.shape[2]
    is_exact = sketch.rank_error_bound == 0
    if edge_count == 0 and is_exact.all():  # The sketch holds the whole table.
        indices = all_indices[sketch.counts > 0]
        values[indices] = sketch.select_ranks(indices, ranks[indices], get_thread_budget())
        return None
    weights = summary.bucket_weights[..., :-1].reshape(segment_count, 2 * edge_count + 1)
    starts = np.arange(segment_count + 1) * weights.shape[1]
    bucket = all_indices[:, None], find_ranks(weights.ravel(), starts, all_indices, ranks)

    # Bucket b lies between bounds b and b + 1. An odd one is an edge, so its bounds are equal.
    bounds, mask = np.empty((segment_count, 2 * edge_count + 2)), np.zeros(weights.shape, bool)
    group_indices = spec.get_group_indices(summary.groups, len(summary.bucket_weights))
    bounds[:, 0], bounds[:, -1] = -np.inf, np.inf
    bounds[:, 1:-1] = spec.edges[group_indices].reshape(segment_count, edge_count).repeat(2, axis=1)
    mask[:, ::2] = spec.collect_mask[group_indices].reshape(segment_count, edge_count + 1)
    floor, ceiling, is_collected = bounds[bucket], bounds[:, 1:][bucket], mask[bucket]
    sketch_ranks = ranks - np.where(mask, 0, weights).cumsum(axis=1)[bucket]

    indices = np.flatnonzero((is_pending & is_collected).any(axis=1))
    selected = floor.copy()
    selected[indices] = sketch.select_ranks(indices, sketch_ranks[indices], get_thread_budget())
    is_resolved = is_pending & ((floor == ceiling) | (is_collected & is_exact[:, None]))
    values[is_resolved] = np.clip(selected, floor, ceiling)[is_resolved]
    is_pending &= ~is_resolved
    if not is_pending.any():
        return None

    limits = np.array([floor, ceiling])
    margin = (sketch.rank_error_bound + sketch.weight_sums / np.maximum(sketch.counts, 1))[:, None]
    tighter_limits = _select_bounds(sketch, indices, sketch_ranks[indices], margin[indices])
    tighter_limits = np.clip(tighter_limits, *limits[:, indices])
    limits[:, indices] = np.where(is_collected[indices], tighter_limits, limits[:, indices])
    bracket_weights = (
        np.minimum(np.where(is_collected, 2 * margin, np.inf), weights[bucket]) * is_pending
    )
    # The bucket's bounds limit the cost of a miss, and bisecting it ends the search in any case.
    edges = np.where(is_pending, [*limits, floor, ceiling, _bisect_floats(floor, ceiling)], np.inf)
    fraction = _estimate_fraction(bracket_weights / 2, weights.sum(axis=1))
    return _Brackets(edges[0], edges[1], np.hstack([*edges[2:]]), fraction)


def _bisect_floats(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the float that has equally many floats between itself and `low` and `high`."""

    def flip_negative(bits: np.ndarray) -> np.ndarray:
        return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)

    a, b = flip_negative(low.view(np.int64)), flip_negative(high.view(np.int64))
    return flip_negative((a >> 1) + (b >> 1) + (a & b & 1)).view(np.float64)
