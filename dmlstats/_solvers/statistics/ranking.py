"""The distributed ranking: each column's values, sorted by group, in ranges of bounded size.

A statistic is a function of one `ValueRange`, whose results it combines in ascending order. Values
that fit are gathered in one pass. Otherwise a sample gives the edges of ranges, which are shuffled
to separate tasks or, inside another algorithm, which take one pass each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit, get_thread_budget
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import (
    are_on_one_gpu,
    get_column_labels,
    get_persisted_partitions,
    is_dask,
)
from dmlstats._engine.operations.exchange import Messages, exchange_messages
from dmlstats._solvers.direct.integer_origin import find_integer_origin, subtract_origin
from dmlstats._solvers.statistics.quantiles import check_sparse_column_count
from dmlstats._solvers.statistics.value_ranges import (
    ValueRange,
    accumulate_outside,
    join_segments,
)
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.quantiles.bucket_counts import (
    BucketSpec,
    BucketSummary,
    create_data_changed_error,
)
from dmlstats._summaries.quantiles.sketch import Capacity, QuantileSketch
from dmlstats.devices import cpu_device
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.kernel_api.quantiles import Segments

# Up to this many values of a Dask collection are gathered, which saves a read and the disk.
MAX_GATHERED_VALUES = 2**22
# Persisted GPU partitions are gathered on the GPUs, where this many values take about 4 GiB.
_MAX_GATHERED_GPU_VALUES = 2**27
# The values that one task of a shuffle receives. It needs about 100 bytes for each.
SHUFFLED_RANGE_VALUES = 2**21
# The size of the sample that gives the range edges. It affects their balance, never the result.
_SAMPLE_SIZE, _MIN_SAMPLED_SEGMENT = 2**19, 64
_BYTES_PER_GATHERED_VALUE = 24
# A block holds several numbers for each group in each of its ranges.
_BYTES_PER_GROUP_AND_RANGE = 64
# A statistic gets about this many values at a time, so that its temporaries stay in the cache.
_CHUNK_VALUES, _MIN_CHUNK_VALUES_PER_GROUP = 2**16, 2**12


@dataclass(frozen=True)
class RankStatistic[T]:
    """`summarize` computes a range's result, on the host unless it `runs_on_gpu`.

    Before any sort, `check_groups` may raise for the sorted groups, and `check_plan` for values
    that are too many to gather.
    """

    summarize: Callable[[ValueRange], T]
    check_groups: Callable[[pd.Index], Any] = lambda groups: None
    check_plan: Callable[[RangePlan], None] = lambda plan: None
    is_grouped: bool = True
    runs_on_gpu: bool = False


@dataclass(frozen=True)
class Ranking[T]:
    """The weights of values and of NaN by group and column, and each column's ranges' results."""

    row_count: int
    groups: pd.Index
    weights: np.ndarray
    missing: np.ndarray
    results: list[list[T]]

    @classmethod
    def from_counts(cls, counts: BucketSummary, results: list[list[T]]) -> Ranking[T]:
        """Combine the results with the weights of a summary without edges."""
        weights = counts.bucket_weights
        return cls(counts.row_count, counts.groups, weights[..., 0], weights[..., 1], results)


@dataclass(frozen=True)
class RangePlan:
    """The exact weights of all rows, and a `sample` with one unweighted sketch for each column."""

    counts: BucketSummary
    sample: QuantileSketch

    @classmethod
    def from_summaries(cls, summaries: Sequence[Any]) -> RangePlan:
        members: Any = SummaryTuple.merge(summaries).members
        counts, sample = members
        return cls(counts.sort_by_label(), sample.sketch.to_host())

    @classmethod
    def from_datasets(cls, datasets: Sequence[Dataset], is_grouped: bool) -> RangePlan:
        return cls.from_summaries(
            [data.run(partial(_sample_rows, is_grouped)) for data in datasets]
        )

    @property
    def value_count(self) -> int:
        return self.counts.row_count * len(self.sample.counts)

    def compute_edges(self, range_size: int) -> np.ndarray:
        """Return a row of edges for each column, which leave about `range_size` values between."""
        range_count = -(-self.counts.row_count // range_size)
        sample, columns = self.sample, np.flatnonzero(self.sample.counts)
        ranks = sample.weight_sums[columns, None] * np.arange(1, range_count) / range_count
        edges = np.zeros((len(sample.counts), range_count - 1))
        edges[columns] = sample.select_ranks(columns, ranks)
        return edges

    def assign_targets(self, column_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a shuffle's edges, and the target of each range of `column_count` columns."""
        edges = self.compute_edges(SHUFFLED_RANGE_VALUES)
        shape = column_count, edges.shape[1] + 1
        ranges_per_target = max(SHUFFLED_RANGE_VALUES // self.counts.row_count, 1)
        return edges, np.arange(np.prod(shape)).reshape(shape) // ranges_per_target


def _sample_rows(is_grouped: bool, rows: LazyRows) -> Algorithm[SummaryTuple]:
    return rows.reduce(partial(_sample_block, is_grouped), element_count=_SAMPLE_SIZE)


def _sample_block(is_grouped: bool, block: Block) -> SummaryTuple:
    capacity = Capacity(_SAMPLE_SIZE, _MIN_SAMPLED_SEGMENT)
    spec = BucketSpec.collect_all(block.X.n_columns, capacity=capacity)
    counting_spec = BucketSpec(spec.edges, ~spec.collect_mask, is_grouped)
    streamed = replace(block, weights=None, is_in_memory=False)  # That gives a denser sample.
    sample = BucketSummary.from_sample(streamed, spec, None)
    return SummaryTuple((BucketSummary.from_block(block, counting_spec), sample))


def can_gather(datasets: Sequence[Dataset]) -> bool:
    """Return whether the values are in this process's memory, or are known to be few enough."""
    tables = [data.tables[0] for data in datasets]
    if not any(map(is_dask, tables)):
        return True
    if any(data.rows.n_rows is None for data in datasets):
        return False
    is_on_gpus = len(tables) == 1 and are_on_one_gpu(tables) and get_persisted_partitions(tables[0])
    value_count = sum((data.rows.n_rows or 0) * data.rows.n_features for data in datasets)
    return value_count <= (_MAX_GATHERED_GPU_VALUES if is_on_gpus else MAX_GATHERED_VALUES)


def plan_shuffle(datasets: Sequence[Dataset], is_grouped: bool) -> RangePlan | None:
    """Return the plan of a shuffle, from one pass, or None if the values can be gathered."""
    check_sparse_column_count(rows := datasets[0].rows)
    if rows.sparse and not is_dask(datasets[0].tables[0]):
        nbytes = _BYTES_PER_GATHERED_VALUE * (rows.n_rows or 0) * rows.n_features
        check_memory_limit(nbytes, "Ranking sparse X with all its zeros", "Select fewer columns.")
    if can_gather(datasets):
        return None
    plan = RangePlan.from_datasets(datasets, is_grouped)
    return plan if plan.value_count > MAX_GATHERED_VALUES else None


def rank_datasets[T](datasets: Sequence[Dataset], statistic: RankStatistic[T]) -> Ranking[T]:
    """Rank the rows of `datasets` together, in at most two reads. Their keys are the groups."""
    if (plan := plan_shuffle(datasets, statistic.is_grouped)) is not None:
        return _rank_by_shuffle(datasets, statistic, plan)
    if len(datasets) == 1:
        return datasets[0].run(partial(_rank_by_gathering, statistic, 0))
    summaries = [data.run(partial(_gather_values, statistic.is_grouped, 0)) for data in datasets]
    return _summarize_gathered(statistic, BucketSummary.merge(summaries))


def rank_rows[T](statistic: RankStatistic[T], rows: LazyRows) -> Algorithm[Ranking[T]]:
    """Rank rows inside another algorithm, in one pass for each `MAX_GATHERED_VALUES` values."""
    column_count = rows.n_features
    if rows.n_rows is not None and (count := column_count * rows.n_rows) <= MAX_GATHERED_VALUES:
        return (yield from _rank_by_gathering(statistic, count, rows))
    plan = RangePlan.from_summaries([(yield from _sample_rows(statistic.is_grouped, rows))])
    statistic.check_groups(groups := plan.counts.groups)
    edges = plan.compute_edges(max(MAX_GATHERED_VALUES // column_count, 1))
    results: list[list[T]] = [[] for _ in range(column_count)]
    for index, range_mask in enumerate(np.eye(edges.shape[1] + 1, dtype=bool)):
        mask, fraction = np.tile(range_mask, (1, column_count, 1)), 1 / len(range_mask)
        spec = BucketSpec(edges[None], mask, statistic.is_grouped, expected_fraction=fraction)
        summarize = partial(BucketSummary.from_block, spec=spec)
        summary = yield from rows.reduce(summarize, element_count=int(fraction * plan.value_count))
        summary = summary.sort_by_label()
        shape = summary.min_weights.shape
        if summary.row_count != plan.counts.row_count or shape != plan.counts.min_weights.shape:
            raise create_data_changed_error()
        # Buckets alternate between open ranges and edges, whose ties are counted, not collected.
        weights = summary.bucket_weights[..., :-1]
        below, above = accumulate_outside(weights)
        for column, segments in enumerate(_sort_columns(summary, statistic.runs_on_gpu)):
            buckets: dict[int, Segments] = {2 * index: segments}
            if index < edges.shape[1]:
                tie_weights = weights[:, column, 2 * index + 1]
                buckets[2 * index + 1] = _create_ties(edges[column, index], tie_weights)
            for bucket, values in buckets.items():
                outside = below[:, column, bucket], above[:, column, bucket]
                value_range = ValueRange(column, groups, values, *outside)
                results[column] += _summarize_range(statistic, value_range, get_thread_budget())
    return Ranking.from_counts(plan.counts, results)


def _create_ties(value: float, weights: np.ndarray) -> Segments:
    counts = (weights > 0).astype(int)
    return Segments(np.full(counts.sum(), value), weights[weights > 0], counts, weights)


def _gather_values(is_grouped: bool, value_count: int, rows: LazyRows) -> Algorithm[BucketSummary]:
    spec = BucketSpec.collect_all(rows.n_features, is_grouped)
    return rows.reduce(partial(BucketSummary.from_block, spec=spec), element_count=value_count)


def _rank_by_gathering[T](
    statistic: RankStatistic[T], value_count: int, rows: LazyRows
) -> Algorithm[Ranking[T]]:
    summary = yield from _gather_values(statistic.is_grouped, value_count, rows)
    return _summarize_gathered(statistic, summary)


def _summarize_gathered[T](statistic: RankStatistic[T], summary: BucketSummary) -> Ranking[T]:
    summary = summary.sort_by_label()
    statistic.check_groups(groups := summary.groups)
    zeros, threads = np.zeros(len(summary.min_weights)), get_thread_budget()
    results = [
        _summarize_range(statistic, ValueRange(column, groups, segments, zeros, zeros), threads)
        for column, segments in enumerate(_sort_columns(summary, statistic.runs_on_gpu))
    ]
    return Ranking.from_counts(summary, results)


def _sort_columns(
    summary: BucketSummary, stays_on_gpu: bool = False, threads: int | None = None
) -> Iterator[QuantileSketch]:
    """Yield each column's collected values, with a sorted segment for each group."""
    group_count, column_count = summary.min_weights.shape
    indices = np.arange(group_count * column_count)
    sketch = summary.sketch.sort_segments(indices, threads or get_thread_budget())
    sketch = sketch if stays_on_gpu else sketch.to_host()
    for column in range(column_count):
        targets = np.where(indices % column_count == column, indices // column_count, -1)
        yield sketch if column_count == 1 else join_segments([sketch], targets, group_count)


def _summarize_range[T](
    statistic: RankStatistic[T], value_range: ValueRange, threads: int
) -> list[T]:
    """Return the results of the range's chunks that are not empty, in ascending order."""
    values = value_range.segments.values
    chunk_size = max(_CHUNK_VALUES, _MIN_CHUNK_VALUES_PER_GROUP * len(value_range.below))
    if len(values) < 2 * chunk_size or not cpu_device().holds(values):
        return [statistic.summarize(value_range)] if len(values) else []

    def summarize_chunk(copy_chunk: Callable[[], ValueRange]) -> list[T]:
        chunk = copy_chunk()
        return [statistic.summarize(chunk)] if len(chunk.segments.values) else []

    step = isqrt(chunk_size)
    edges = np.unique(np.sort(values[::step])[step::step])
    jobs = [partial(summarize_chunk, copy_chunk) for copy_chunk in value_range.split(edges)]
    return [result for results in run_in_order(jobs, threads) for result in results]


def _rank_by_shuffle[T](
    datasets: Sequence[Dataset], statistic: RankStatistic[T], plan: RangePlan
) -> Ranking[T]:
    statistic.check_groups(plan.counts.groups)
    statistic.check_plan(plan)
    ranking = Ranking[T].from_counts(plan.counts, [[] for _ in plan.sample.counts])
    edges, targets = plan.assign_targets(len(ranking.results))
    check_memory_limit(
        _BYTES_PER_GROUP_AND_RANGE * len(ranking.weights) * targets.size,
        f"Ranking {len(ranking.weights):,} groups in {targets.size:,} ranges of values",
        "Use fewer groups or columns.",
    )
    send = partial(_send_ranges, ranking.groups, edges, targets)
    for results in exchange_messages(datasets, send, partial(_summarize_parts, statistic, ranking)):
        for column, column_results in results:
            ranking.results[column].extend(column_results)
    return ranking


def _send_ranges(
    groups: pd.Index | None, edges: np.ndarray, targets: np.ndarray, block: Block
) -> Messages:
    """Yield the block's part of each range. Compressing ties bounds what a target receives."""
    summary = BucketSummary.from_block(
        block, BucketSpec.collect_all(len(edges), groups is not None)
    )
    if not len(summary.sketch.values):
        return
    indices = np.zeros(1, int) if groups is None else groups.get_indexer_for(summary.groups)
    if (indices < 0).any():
        raise create_data_changed_error()
    zeros = np.zeros(1 if groups is None else len(groups))
    for column, segments in enumerate(_sort_columns(summary, threads=1)):
        whole = ValueRange(
            column, None, join_segments([segments], indices, len(zeros)), zeros, zeros
        )
        for target, copy_part in zip(targets[column], whole.split(edges[column]), strict=True):
            yield target, copy_part().compress_ties()


def _summarize_parts[T](
    statistic: RankStatistic[T], counts: Ranking[T], parts: list[ValueRange]
) -> list[tuple[int, list[T]]]:
    """Return each column's results. A target has at most one range of a column."""
    by_column = defaultdict[int, list[ValueRange]](list)
    while parts:
        by_column[parts[-1].column].append(parts.pop())
    results = []
    for column in sorted(by_column):
        value_range = replace(ValueRange.merge(by_column.pop(column)), groups=counts.groups)
        if not np.allclose(value_range.totals, counts.weights[:, column], rtol=1e-9, atol=0):
            raise create_data_changed_error()
        results.append((column, _summarize_range(statistic, value_range, 1)))
    return results


def map_rows(data: Dataset, transform: Callable[[Block], Block], **changes: Any) -> Dataset:
    """Return `data` whose rows are `data.rows.map(transform, **changes)`."""
    rows, reader = data.rows.map(transform, **changes), data.source_reader or data.reader
    return replace(data, transformed_rows=rows, source_reader=reader)


def subtract_integer_origin(datasets: Sequence[Dataset]) -> tuple[list[Dataset], np.ndarray]:
    """Shift large 64-bit integers, so that conversion to float64 creates no ties.

    Returns the shifted datasets, and each column's shift. Only such columns cost a pass.
    """
    origin = np.zeros(datasets[0].rows.n_features)
    if any(map(_has_wide_integers, datasets)):
        extremes = MinMax.merge([data.reduce(MinMax.from_block) for data in datasets])
        origin = find_integer_origin(extremes.minimum, extremes.maximum)
    shift = partial(subtract_origin, origin)
    return [map_rows(data, shift) if origin.any() else data for data in datasets], origin


def _has_wide_integers(data: Dataset) -> bool:
    table = data.tables[0]
    if get_column_labels(table) is None:
        dtypes = [table.dtype]
    else:
        dtypes = table.dtypes[table.columns.isin(data.reader.X.labels)]
    return any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
