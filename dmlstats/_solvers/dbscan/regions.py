"""The division of a Dask collection's rows into regions of space, by k-d splits of a sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.task_graph import LazyPartitions, create_unique_name
from dmlstats._engine.operations.cross_join import PartitionSummaries, group_partitions
from dmlstats._solvers.dbscan.local import Rows, check_total_weight, gather_block
from dmlstats._solvers.dbscan.neighborhood import Neighborhood
from dmlstats._solvers.neighbors.training_rows import count_training_rows
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import GatheredRows
from dmlstats._summaries.rows.row_samples import TopRows

_SAMPLE_ROWS, _MIN_SAMPLE_ROWS, _SAMPLE_VALUES = 2**14, 2**8, 2**20


class Region(NamedTuple):
    """Rows, and their ascending numbers in the whole table."""

    rows: Rows
    row_numbers: np.ndarray


def create_tasks(
    purpose: str,
    calls: Iterable[tuple[Callable[..., Any], Sequence[Any]]],
    *inputs: LazyPartitions,
) -> LazyPartitions:
    """Return a task for each of at least one pair of a function and the keys of its arguments."""
    name = create_unique_name(purpose)
    tasks = [
        Task((name, i), function, *map(TaskRef, keys)) for i, (function, keys) in enumerate(calls)
    ]
    return LazyPartitions.from_tasks(tasks, *inputs)


def count_and_sample_rows(
    neighborhood: Neighborhood, rows: LazyRows
) -> Algorithm[tuple[list[int], np.ndarray]]:
    """Validate the rows in one pass, and return the partitions' lengths and an embedded sample."""
    rows = rows.with_partition_indices().map(neighborhood.metric.prepare_block)
    size = min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // rows.n_features, _MIN_SAMPLE_ROWS))
    passes = count_training_rows(False, rows), rows.reduce(partial(_sample_block, size))
    ((weighted_counts, lengths), _), sample = yield from run_in_shared_passes(passes)
    check_total_weight(sum(weighted_counts))
    return lengths, neighborhood.embed_rows(sample.values, 0)


def _sample_block(size: int, block: Block) -> TopRows:
    generator = np.random.default_rng([block.partition_index, block.start_in_partition])
    keys = 1 - generator.random(block.X.n_rows)
    return TopRows.from_block(block, block.device.to_device(keys), size)


@dataclass(frozen=True)
class Split:
    """Rows below `value` in `column` go to `lower`, with `tie_fraction` of those that equal it.

    Dividing ties bounds a region's size whatever the data. A child of None is one region.
    """

    column: int
    value: float
    tie_fraction: float
    lower: Split | None
    upper: Split | None


def plan_splits(sample: np.ndarray, region_count: int) -> Split | None:
    """Return the splits into `region_count` regions with equal shares of `sample`."""
    if region_count == 1:
        return None
    lower_count = region_count // 2
    column = int(np.ptp(np.quantile(sample, [0.05, 0.95], axis=0), axis=0).argmax())
    sample = sample[sample[:, column].argsort()]
    values, edge = sample[:, column], len(sample) * lower_count // region_count
    first, stop = values.searchsorted(values[edge]), values.searchsorted(values[edge], "right")
    return Split(
        column, float(values[edge]), float((edge - first) / (stop - first)),
        plan_splits(sample[: max(edge, 1)], lower_count),
        plan_splits(sample[edge:], region_count - lower_count),
    )  # fmt: skip


def _apply_splits(split: Split | None, points: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Return the ascending `indices` of each region."""
    if split is None:
        return [indices]
    values = points[indices, split.column]
    is_lower, ties = values < split.value, np.flatnonzero(values == split.value)
    is_lower[ties[: round(split.tie_fraction * len(ties))]] = True
    lower = _apply_splits(split.lower, points, indices.compress(is_lower))
    return lower + _apply_splits(split.upper, points, indices.compress(~is_lower))


def shuffle_into_regions(
    data: Dataset,
    neighborhood: Neighborhood,
    lengths: list[int],
    sample: np.ndarray,
    region_count: int,
) -> tuple[LazyPartitions, list[int]]:
    """Return each `Region` lazily, and the lengths of the groups of partitions that send rows.

    There are no more groups than regions, so many small partitions add few tasks.
    """
    summarize = partial(gather_block, neighborhood)
    source = PartitionSummaries.from_training_data(data, summarize, summarize)
    starts = list(accumulate(lengths, initial=0))
    groups = group_partitions(starts, region_count)
    split_group = partial(_split_group, neighborhood, plan_splits(sample, region_count))
    calls = [
        (partial(split_group, starts[g.start], lengths[g]), source.summaries.keys[g])
        for g in groups
    ]
    divided = create_tasks("divide", calls, source.summaries)
    selections = [(itemgetter(r), [key]) for r in range(region_count) for key in divided.keys]
    pieces = create_tasks("piece", selections, divided)
    ranges = pairwise(range(0, len(pieces.keys) + 1, len(groups)))
    merges = [(_concat_regions, pieces.keys[start:stop]) for start, stop in ranges]
    return create_tasks("region", merges, pieces), [sum(lengths[group]) for group in groups]


def _split_group(
    neighborhood: Neighborhood,
    split: Split | None,
    first_row: int,
    lengths: list[int],
    *partitions: Any,
) -> list[Region]:
    summaries = [partition.summary for partition in partitions]
    check_unchanged([sum(len(block.points) for block in s.blocks) for s in summaries] == lengths)
    rows = Rows.from_gathered(neighborhood, GatheredRows.merge(summaries), first_row)
    parts = _apply_splits(split, rows.points, np.arange(len(rows.points)))
    return [Region(rows.take(indices), indices + first_row) for indices in parts]


def check_unchanged(has_fitted_lengths: bool) -> None:
    if not has_fitted_lengths:
        raise ValueError(
            "The partitions' lengths changed between two reads, so rows would get wrong labels. "
            "Fit again, and persist the data or keep its files unchanged while the model is in use."
        )


def _concat_regions(*pieces: Region) -> Region:
    points, weights, devices = zip(*(piece.rows for piece in pieces), strict=True)
    all_weights = None if weights[0] is None else np.concatenate(weights)
    rows = Rows(np.concatenate(points), all_weights, devices[0])
    return Region(rows, np.concatenate([piece.row_numbers for piece in pieces]))


def restore_row_order(results: LazyPartitions, group_lengths: list[int]) -> LazyPartitions:
    """Return each group's values in row order, from each region's row numbers and values."""
    ranges = list(pairwise(accumulate(group_lengths, initial=0)))
    selections = [(partial(_slice_result, *ends), [key]) for ends in ranges for key in results.keys]
    pieces, step = create_tasks("piece", selections, results), len(results.keys)
    merges = [
        (_scatter_pieces, pieces.keys[i : i + step]) for i in range(0, len(pieces.keys), step)
    ]
    return create_tasks("codes", merges, pieces)


def _slice_result(
    start: int, stop: int, result: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    row_numbers, values = result
    selection = slice(*row_numbers.searchsorted([start, stop]))
    return row_numbers[selection] - start, values[selection].copy()


def _scatter_pieces(*pieces: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    result = np.empty(sum(len(values) for _, values in pieces), pieces[0][1].dtype)
    for indices, values in pieces:
        result[indices] = values
    return result
