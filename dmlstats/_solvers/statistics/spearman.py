"""Spearman's correlation, from the Gram matrix of the rows' centered ranks.

As in pandas, a pair of columns is ranked within the rows in which both have a value. So columns
with missing values are ranked again for each set of rows. Values that are too many to gather take
the ranking's shuffle, and a second one returns the ranks to the blocks that they came from.
"""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.quantiles.ranks"]

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import iterate_columns, move_to_host
from dmlstats._engine.operations.exchange import Messages, exchange_messages
from dmlstats._solvers.statistics.ranking import (
    RangePlan,
    plan_shuffle,
    subtract_integer_origin,
)
from dmlstats._solvers.statistics.value_ranges import accumulate_outside
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.quantiles.ranks import sort_with_order, sum_slices, write_centered_ranks
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.kernel_api.quantiles import get_starts

# One shuffle ranks as many columns as the table has, or this many if that is more.
_MIN_COLUMNS_PER_SHUFFLE = 4
# Shorter columns are sorted faster than a thread starts.
_MIN_THREADED_ROWS = 2**13


class _RowSet(NamedTuple):
    """The rows that have a value in each `required` column, and the `columns` to rank in them."""

    required: tuple[int, ...]
    columns: tuple[int, ...]

    def select_weights(self, weights: Any, is_present: Callable[[int], np.ndarray]) -> Any:
        """Return `weights`, which may be None, with 0 for the other rows."""
        for column in self.required:
            weights = is_present(column) * (1.0 if weights is None else weights)
        return weights


def _list_row_sets(has_missing: np.ndarray, skipna: bool) -> list[_RowSet]:
    complete = tuple(np.flatnonzero(~has_missing).tolist())
    incomplete = np.flatnonzero(has_missing & skipna).tolist()
    return [
        *[_RowSet((), complete)] * bool(complete),
        *(_RowSet((column,), (column, *complete)) for column in incomplete),
        *(_RowSet(pair, pair) for pair in combinations(incomplete, 2)),
    ]


def compute_spearman(data: Dataset, skipna: bool) -> np.ndarray:
    """Return the correlation of each pair of columns, or NaN where one of them is constant."""
    (data,), _ = subtract_integer_origin([data])
    if (plan := plan_shuffle([data], is_grouped=False)) is None:
        return data.run(partial(_correlate_by_gathering, skipna))
    row_sets = _list_row_sets(plan.counts.bucket_weights[0, :, 1] > 0, skipna)
    batches = _batch_row_sets(row_sets, max(data.rows.n_features, _MIN_COLUMNS_PER_SHUFFLE))
    grams = [gram for batch in batches for gram in _compute_grams_by_shuffle(data, plan, batch)]
    return _assemble_correlations(data.rows.n_features, row_sets, grams)


@ignore_fp_errors
def _assemble_correlations(
    column_count: int, row_sets: list[_RowSet], grams: list[np.ndarray]
) -> np.ndarray:
    result = np.full((column_count, column_count), np.nan)
    # In reverse, so that each pair ends with the largest set of rows in which it was ranked.
    for row_set, gram in zip(row_sets[::-1], grams[::-1], strict=True):
        norms = np.sqrt(gram.diagonal())
        correlations = np.clip(gram / norms / norms[:, None], -1, 1)
        np.fill_diagonal(correlations, norms / norms)
        result[np.ix_(row_set.columns, row_set.columns)] = correlations
    return result


def _compute_gram(ranks: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the weighted products of the rows of `ranks`, which this overwrites."""
    if weights is not None:
        ranks *= np.sqrt(weights)
    return ranks @ ranks.T


@dataclass(frozen=True)
class _GatheredBlocks(NonAdditiveSummary):
    """The column-major features and the weights of each block that has rows."""

    blocks: list[tuple[np.ndarray, np.ndarray | None]]

    @classmethod
    def from_block(cls, block: Block) -> Self:
        if block.X.n_rows == 0:
            return cls([])
        block = move_to_host(block)
        return cls([(block.device.sample_rows(block.X.to_dense(), block.X.n_rows), block.weights)])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls([block for summary in summaries for block in summary.blocks])


def _correlate_by_gathering(skipna: bool, rows: LazyRows) -> Algorithm[np.ndarray]:
    gathered = yield from rows.reduce(_GatheredBlocks.from_block, matrix_count=1)
    tables, block_weights = zip(*gathered.blocks, strict=True)
    weights = None if block_weights[0] is None else np.concatenate(block_weights)
    ranks = np.empty((rows.n_features, sum(table.shape[1] for table in tables)))
    threads = get_thread_budget() if ranks.shape[1] >= _MIN_THREADED_ROWS else 1

    def map_columns[T](function: Callable[[int], T], count: int) -> list[T]:
        return list(run_in_order((partial(function, index) for index in range(count)), threads))

    def copy_column(column: int) -> np.ndarray | None:
        """Return which rows have a value, or None if all with a weight do."""
        is_missing = np.isnan(np.concatenate([t[column] for t in tables], out=ranks[column]))
        return (
            ~is_missing if (is_missing if weights is None else weights[is_missing]).any() else None
        )

    masks: list[Any] = map_columns(copy_column, rows.n_features)
    row_sets = _list_row_sets(np.array([mask is not None for mask in masks]), skipna)
    # A table without missing values needs each column's order only once, and is ranked in place.
    is_single = row_sets == [_RowSet((), tuple(range(rows.n_features)))]
    orders = [] if is_single else map_columns(lambda j: sort_with_order(ranks[j]), len(ranks))

    def rank_column(row_set: _RowSet, row_weights: Any, index: int) -> None:
        values, order = (
            sort_with_order(ranks[index]) if is_single else orders[row_set.columns[index]]
        )
        if len(order) < ranks.shape[1]:
            ranks[index] = 0
        write_centered_ranks(values, order, row_weights, 0, ranks[index])

    grams = []
    for row_set in row_sets:
        row_weights = row_set.select_weights(weights, masks.__getitem__)
        map_columns(partial(rank_column, row_set, row_weights), len(row_set.columns))
        grams.append(_compute_gram(ranks[: len(row_set.columns)], row_weights))
    return _assemble_correlations(rows.n_features, row_sets, grams)


class _BlockCodes(NamedTuple):
    """For each column of a block, the index of each row's value among the distinct ones, or -1."""

    block_id: int
    codes: dict[int, np.ndarray]
    weights: np.ndarray | None


class _Part(NamedTuple):
    """A block's distinct values in one range, or their ranks. `offset` is its term of each rank.

    `key` is the index of the row set, and the column.
    """

    block_id: int
    key: tuple[int, int]
    values: np.ndarray
    weights: np.ndarray | None = None
    offset: float = 0.0


def _batch_row_sets(row_sets: list[_RowSet], max_columns: int) -> Iterator[list[_RowSet]]:
    batch: list[_RowSet] = []
    for row_set in row_sets:
        if sum(len(other.columns) for other in [*batch, row_set]) > max_columns:
            yield batch
            batch = []
        batch.append(row_set)
    if batch:
        yield batch


def _compute_grams_by_shuffle(
    data: Dataset, plan: RangePlan, row_sets: list[_RowSet]
) -> list[np.ndarray]:
    edges, targets = plan.assign_targets(sum(len(row_set.columns) for row_set in row_sets))
    send = partial(_send_values, row_sets, edges, targets)
    grams = exchange_messages([data], send, partial(_sum_grams, row_sets), _send_ranks)
    return [np.sum(terms, axis=0) for terms in zip(*grams, strict=True)]


def _send_values(
    row_sets: list[_RowSet], edges: np.ndarray, targets: np.ndarray, block: Block
) -> Messages:
    """Yield the distinct values for their ranges, and codes that some target passes on."""
    block = move_to_host(block)
    block_id = block.partition_index << 32 | block.start_in_partition
    panels = list(iterate_columns(block.X))
    distinct, codes = {}, {}
    for column in {column for row_set in row_sets for column in row_set.columns}:
        distinct[column], codes[column] = _encode_values(Columns((panels[column],)))
    yield (
        np.random.default_rng(block_id).integers(targets.max() + 1),
        _BlockCodes(block_id, codes, block.weights),
    )
    target_rows = iter(targets)
    for index, row_set in enumerate(row_sets):
        row_weights = row_set.select_weights(block.weights, lambda column: codes[column] >= 0)
        for column in row_set.columns:
            values, weights = distinct[column], None
            cuts = np.r_[0, values.searchsorted(edges[column], "right"), len(values)]
            if row_weights is not None or len(values) < block.X.n_rows:
                weights = 1.0 * np.bincount(codes[column] + 1, row_weights, len(values) + 1)[1:]
            sums = np.diff(cuts) if weights is None else sum_slices(weights, cuts)
            offsets = np.subtract(*accumulate_outside(sums)) / 2
            for target, cut, offset in zip(next(target_rows), pairwise(cuts), offsets, strict=True):
                rows = slice(*cut)
                part_weights = None if weights is None else weights[rows]
                yield target, _Part(block_id, (index, column), values[rows], part_weights, offset)


def _encode_values(column: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and the index of each row's value among them, or -1."""
    values, order = sort_with_order(column.to_dense().panels[0][:, 0])
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    codes = np.full(column.n_rows, -1, np.int32)
    codes[order] = is_first.cumsum(dtype=np.int32) - 1
    return values[is_first], codes


def _send_ranks(messages: list[_BlockCodes | _Part]) -> Messages:
    """Yield the ranks of each part's values for its block, and pass on the codes."""
    by_key = defaultdict[tuple[int, int], list[_Part]](list)
    while messages:
        if isinstance(message := messages.pop(), _BlockCodes):
            yield message.block_id, message
        else:
            by_key[message.key].append(message)
    for key in list(by_key):
        parts, weights = by_key.pop(key), None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate([
                np.ones(len(part.values)) if part.weights is None else part.weights
                for part in parts
            ])  # fmt: skip
        ranks = np.concatenate([part.values for part in parts])
        offset = sum(part.offset for part in parts)
        write_centered_ranks(*sort_with_order(ranks), weights, offset, ranks)
        starts = get_starts(np.array([len(part.values) for part in parts]))
        for part, cut in zip(parts, pairwise(starts), strict=True):
            yield part.block_id, _Part(part.block_id, key, ranks[slice(*cut)])


def _sum_grams(row_sets: list[_RowSet], messages: list[_BlockCodes | _Part]) -> list[np.ndarray]:
    """Return each row set's Gram matrix within one block, whose parts arrive in ascending order."""
    tables = defaultdict[tuple[int, int], list[np.ndarray]](list)
    for message in messages:
        if isinstance(message, _Part):
            tables[message.key].append(message.values)
        else:
            _, codes, weights = message
    grams = []
    for index, row_set in enumerate(row_sets):
        ranks = np.empty((len(row_set.columns), len(codes[row_set.columns[0]])))
        for column, out in zip(row_set.columns, ranks, strict=True):
            out[:] = np.concatenate([*tables[index, column], [0]])[codes[column]]
        row_weights = row_set.select_weights(weights, lambda column: codes[column] >= 0)
        grams.append(_compute_gram(ranks, row_weights))
    return grams
