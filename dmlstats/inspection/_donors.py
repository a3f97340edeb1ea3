"""The values that replace a permuted feature: all of them, or a sample that keeps the rare ones.

A uniform sample would omit a rare value, or overweight it. So a second pass counts each column's
rare values exactly and samples them separately, and that many rows receive one of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import RawPanel, iterate_columns, move_to_host
from dmlstats._estimator.transformer import get_column_dtypes
from dmlstats._summaries.core.base import NonAdditiveSummary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array, Columns

# A value, or a tail of a continuous column, with fewer occurrences in the sample is rare.
_MIN_COMMON_COUNT = 32
# A numeric column is continuous if its infrequent values exceed this fraction of the sample.
_MIN_CONTINUOUS_FRACTION = 1 / 8


@dataclass(frozen=True)
class Donors:
    """One column's values in random order, which repeat cyclically over `row_count` rows.

    The last `rare_sample_size` of `values` go only to `rare_count` evenly spaced rows.
    """

    values: Array
    row_count: int
    rare_count: int = 0
    rare_sample_size: int = 0

    def take_values(self, start: int, count: int) -> Array:
        """Return the values for `count` consecutive rows from row `start`."""
        common_size = len(self.values) - self.rare_sample_size
        first = start % max(common_size, 1)
        if not self.rare_count and first + count <= common_size:
            return self.values[first : first + count]
        indices = np.arange(first, first + count) % max(common_size, 1)
        if self.rare_count:
            # Rare value k goes to row k × row_count ÷ rare_count. That product may overflow int64.
            low, high = (
                -(-row * self.rare_count // self.row_count) for row in (start, start + count)
            )
            ranks, remainder = np.arange(high - low), low * self.row_count - start * self.rare_count
            rows = (ranks * self.row_count + remainder) // self.rare_count
            indices[rows] = common_size + (low + ranks) % self.rare_sample_size
        return self.values[device_of(self.values).to_device(indices)]


@dataclass(frozen=True)
class _Sample(NonAdditiveSummary):
    """Up to `limit` of `count` values: those whose index, a hash of their row, is the smallest."""

    values: pd.Series
    count: int
    limit: int

    @classmethod
    def from_values(cls, values: pd.Series, count: int, limit: int) -> Self:
        if len(values) > limit:
            values = values.iloc[values.index.to_numpy().argpartition(limit)[:limit]]
        return cls(values, count, limit)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        parts = [each.values for each in summaries if each.count] or [summaries[0].values]
        count = sum(each.count for each in summaries)
        return cls.from_values(pd.concat(parts), count, summaries[0].limit)


@dataclass(frozen=True)
class _CommonValues:
    """The values that a uniform sample represents: the `frequent`, and those within `bounds`."""

    frequent: pd.Index
    includes_missing: bool
    bounds: tuple[Any, Any] | None

    @classmethod
    def from_sample(cls, sample: pd.Series) -> Self:
        counts = sample.value_counts()
        frequent = counts.index[counts >= _MIN_COMMON_COUNT]
        others, bounds = sample[~sample.isin(frequent)].dropna(), None
        if sample.dtype.kind in "iufmM" and len(others) > _MIN_CONTINUOUS_FRACTION * len(sample):
            others = others.sort_values()
            bounds = others.iloc[_MIN_COMMON_COUNT], others.iloc[-_MIN_COMMON_COUNT]
        return cls(frequent, bool(sample.isna().sum() >= _MIN_COMMON_COUNT), bounds)

    def find_rare_rows(self, values: pd.Series) -> np.ndarray:
        is_common = values.isna().to_numpy() & self.includes_missing
        if self.bounds is not None:
            is_common |= values.between(*self.bounds).to_numpy(bool, na_value=False)
        if len(self.frequent):
            is_common |= values.isin(self.frequent).to_numpy(bool)
        return np.flatnonzero(~is_common)


def sample_donors(data: Dataset, size: int, row_count: int, seed: int) -> dict[int, Donors]:
    """Return each used feature's donors in two passes, with about `size` common values each.

    Their `values` are a pandas Series.
    """
    dtypes = dict(enumerate(get_column_dtypes(data)))
    dtypes = {j: dtype for j, dtype in dtypes.items() if j not in data.reader.X.unused_indices}
    return data.run(partial(_sample_columns, dtypes, size, row_count, seed))


def _sample_columns(
    dtypes: dict[int, Any], size: int, row_count: int, seed: int, rows: LazyRows
) -> Algorithm[dict[int, Donors]]:
    rows = rows.with_row_offsets().expect_more_passes()
    max_hash = 2**64 * size // row_count
    uniform: Any = yield from rows.reduce(partial(_sample_rows, dtypes, seed, max_hash, 2 * size))
    samples = [sample.values.sort_index() for sample in uniform.members]
    common = list(map(_CommonValues.from_sample, samples))
    rare: Any = yield from rows.reduce(partial(_sample_rare_values, dtypes, seed, common, size))
    donors = {}
    for index, sample, each, rare_sample in zip(dtypes, samples, common, rare.members, strict=True):
        parts = (
            sample.drop(sample.index[each.find_rare_rows(sample)]),
            rare_sample.values.sort_index(),
        )
        values = pd.concat([part for part in parts if len(part)], ignore_index=True)
        donors[index] = Donors(values, row_count, rare_sample.count, len(rare_sample.values))
    return donors


def _hash_rows(seed: int, block: Block) -> np.ndarray:
    assert block.row_offset is not None
    start = np.uint64(block.row_offset.start + seed)
    return pd.util.hash_array(start + np.arange(block.X.n_rows, dtype=np.uint64))


def _iterate_series(dtypes: Mapping[int, Any], block: Block, rows: Any) -> Iterator[pd.Series]:
    """Yield `rows` of each feature in `dtypes`."""
    for index, panel in enumerate(iterate_columns(move_to_host(block).X)):
        if index not in dtypes:
            continue
        if isinstance(panel, RawPanel):
            yield panel[rows].to_series(dtypes[index])
        else:
            yield pd.Series(Columns((panel,)).to_dense().panels[0][rows, 0], copy=False)


def _sample_rows(
    dtypes: Mapping[int, Any], seed: int, max_hash: int, limit: int, block: Block
) -> SummaryTuple:
    hashes = _hash_rows(seed, block)
    rows = np.flatnonzero(hashes < max_hash)
    return SummaryTuple(tuple(
        _Sample.from_values(values.set_axis(hashes[rows]), len(rows), limit)
        for values in _iterate_series(dtypes, block, rows)
    ))  # fmt: skip


def _sample_rare_values(
    dtypes: Mapping[int, Any], seed: int, common: Sequence[_CommonValues], limit: int, block: Block
) -> SummaryTuple:
    hashes, samples = _hash_rows(seed, block), []
    for values, each in zip(_iterate_series(dtypes, block, slice(None)), common, strict=True):
        rows = each.find_rare_rows(values)
        samples.append(
            _Sample.from_values(values.iloc[rows].set_axis(hashes[rows]), len(rows), limit)
        )
    return SummaryTuple(tuple(samples))
