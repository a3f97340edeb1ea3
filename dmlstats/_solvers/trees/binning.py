"""Bin edges from a sample that depends only on the rows' numbers, not on their partitions."""

__lazy_modules__ = ["dmlstats.devices.cpu.quantiles.ranks"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    as_numbers,
    move_columns,
    take_columns,
)
from dmlstats._solvers.trees.bin_edges import compute_edges
from dmlstats._solvers.trees.categories import CategoryEncoder, find_category_encoder
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats.devices import cpu_device, device_of
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.quantiles.ranks import sort_with_order
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.kernel_api.trees import MISSING_BIN, hash_keys

# A wide table gets a smaller sample, down to the minimum.
_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS = 200_000, 20_000, 2**24
# If a feature takes several columns, each has a bin for the lower codes and one for the higher.
_CATEGORIES_PER_COLUMN = MISSING_BIN - 2
_MIN_THREADED_ELEMENTS = 2**19


@dataclass(frozen=True)
class Binning:
    """The conversion of features to columns of bins.

    Column j holds the feature `features[j]`, after `encoder`. A value's bin is the number of
    `edges[j]` below it. Each feature has one column, unless it has more than 255 categories: it
    then has several adjacent ones, each with separate bins for a range of its codes.

    `distinct_values[j]` has the value of each bin of a numerical column, if the sample has no more
    distinct values than bins, and is otherwise None. It is NaN for a bin without sampled rows.
    """

    encoder: CategoryEncoder
    features: np.ndarray
    edges: list[np.ndarray]
    distinct_values: list[np.ndarray | None]

    @cached_property
    def is_categorical(self) -> np.ndarray:
        """A mask of the columns."""
        return np.isin(self.features, self.encoder.features)

    @property
    def bin_counts(self) -> np.ndarray:
        """The number of bins in each column, without `MISSING_BIN`."""
        return np.array([len(edges) + 1 for edges in self.edges], np.int64)

    @cached_property
    def padded_edges(self) -> np.ndarray:
        """The upper edge of each column's bins, up to `MISSING_BIN`."""
        padded = np.full((len(self.edges), MISSING_BIN), np.inf)
        for column, edges in enumerate(self.edges):
            padded[column, : len(edges)] = edges
        return padded

    @cached_property
    def category_bins(self) -> dict[int, np.ndarray]:
        """For each categorical column, the bin of each of its feature's codes."""
        counts = dict(zip(self.encoder.features, map(len, self.encoder.categories), strict=True))
        return {
            column: self.edges[column].searchsorted(np.arange(counts[self.features[column]]))
            for column in np.flatnonzero(self.is_categorical).tolist()
        }

    def assign_bins(self, encoded: Columns) -> Array:
        """Return the uint8 table, in F order, for dense features after `encoder`."""
        if len(self.features) > encoded.n_columns:
            encoded = take_columns(encoded, self.features)
        return device_of(encoded.panels[0]).assign_bins(encoded, self.padded_edges)


def find_binning(
    categorical: np.ndarray | CategoryEncoder,
    max_bins: int,
    rows: LazyRows,
    refines_tails: bool = False,
) -> Algorithm[Binning]:
    """Find the categories and the edges in one pass.

    `categorical` has the sorted indices of the categorical features, or is a fitted encoder.
    """
    indices = categorical.features if isinstance(categorical, CategoryEncoder) else categorical
    numerical_features = np.setdiff1d(np.arange(rows.n_features), indices)
    size = min(max(_MAX_SAMPLE_ELEMENTS // rows.n_features, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    rows = rows.with_row_offsets()
    summarize = partial(_FeatureSample.from_block, numerical_features, size)
    algorithms: list[Algorithm[Any]] = [
        rows.reduce(summarize, element_count=size * len(numerical_features) // 8),
        find_category_encoder(categorical, rows),
    ]
    sample, encoder = yield from run_in_shared_passes(algorithms)
    columns: dict[int, list[tuple[np.ndarray, np.ndarray | None]]] = {}
    is_large = sum(chunk.values.size for chunk in sample.chunks) > _MIN_THREADED_ELEMENTS
    find_edges = partial(sample.find_edges, max_bins, refines_tails)
    jobs = (partial(find_edges, j) for j in range(len(numerical_features)))
    results = run_in_order(jobs, get_thread_budget() if is_large else 1)
    for feature, result in zip(numerical_features.tolist(), results, strict=True):
        columns[feature] = [result]
    for feature, labels in zip(encoder.features.tolist(), encoder.categories, strict=True):
        columns[feature] = [(edges, None) for edges in _compute_category_edges(len(labels))]
    features = [feature for feature in sorted(columns) for _ in columns[feature]]
    edges, distinct = zip(*(item for j in sorted(columns) for item in columns[j]), strict=True)
    return Binning(encoder, np.array(features), list(edges), list(distinct))


def _compute_category_edges(category_count: int) -> list[np.ndarray]:
    edges = np.arange(category_count - 1) + 0.5
    if category_count <= MISSING_BIN:
        return [edges]
    starts = range(0, category_count, _CATEGORIES_PER_COLUMN)
    return [edges[max(start - 1, 0) : start + _CATEGORIES_PER_COLUMN] for start in starts]


@dataclass(frozen=True)
class _SampleChunk:
    """The sampled rows of the block that starts at `first_row`, with one row for each feature.

    `is_partial` says whether the whole table has more rows than the whole sample.
    """

    first_row: int
    values: np.ndarray
    weights: np.ndarray | None
    is_partial: bool


@dataclass(frozen=True)
class _FeatureSample(NonAdditiveSummary):
    """One row from each of `size` equal ranges of row numbers, in their order."""

    chunks: list[_SampleChunk]

    @classmethod
    @run_eagerly
    def from_block(cls, features: np.ndarray, size: int, block: Block) -> Self:
        if not block.X.n_rows or not len(features):
            return cls([])
        assert block.row_offset is not None
        indices = _select_sample_rows(*block.row_offset, block.X.n_rows, size)
        rows = slice(None) if len(indices) == block.X.n_rows else block.device.to_device(indices)
        sampled = take_rows(replace(block, y=None), rows)
        if len(features) < block.X.n_columns:
            sampled = replace(sampled, X=_replace_other_features(sampled, features))
        columns = move_columns(take_columns(as_numbers(sampled).X, features), cpu_device())
        panels = [panel.T for panel in columns.to_dense().panels]
        is_float32 = all(panel.dtype == np.float32 for panel in panels)
        values = np.empty((len(features), len(indices)), np.float32 if is_float32 else np.float64)
        np.concatenate(panels, out=values)
        weights = None if sampled.weights is None else block.device.to_host(sampled.weights)
        first_row, total = block.row_offset
        return cls([_SampleChunk(first_row, values, weights, total > size)])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        chunks = [chunk for summary in summaries for chunk in summary.chunks]
        return cls(sorted(chunks, key=lambda chunk: chunk.first_row))

    def find_edges(
        self, max_bins: int, refines_tails: bool, index: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the result of `compute_edges` for one feature."""
        values, cumulative = np.concatenate([chunk.values[index] for chunk in self.chunks]), None
        if self.chunks[0].weights is None:
            values.sort()
            values = values[: values.searchsorted(values.dtype.type(np.nan))]
        else:
            weights = np.concatenate([chunk.weights for chunk in self.chunks])
            values, order = sort_with_order(np.where(weights > 0, values, np.nan))
            cumulative = weights[order].cumsum()
        return compute_edges(values, cumulative, max_bins, refines_tails, self.chunks[0].is_partial)


def _replace_other_features(block: Block, features: np.ndarray) -> Columns:
    """Return the features with zeros for the raw ones outside `features`, at the same indices."""
    zeros = block.device.to_device(np.zeros((block.X.n_rows, 1), np.float32))
    panels = (
        zeros if isinstance(panel, RawPanel) and columns.start not in features else panel
        for columns, panel in block.X.iterate_panels()
    )
    return Columns(tuple(panels))


def _select_sample_rows(first_row: int, total: int, row_count: int, size: int) -> np.ndarray:
    """Return the indices, within a block, of the rows that `_FeatureSample` has."""
    if total <= size:
        return np.arange(row_count)
    stop = min((first_row + row_count) * size // total + 1, size)
    ranges = np.arange(first_row * size // total, stop)
    starts, stops = ranges * total // size, (ranges + 1) * total // size
    rows = starts + hash_keys(ranges.astype(np.uint32)) % (stops - starts) - first_row
    return rows[(rows >= 0) & (rows < row_count)]
