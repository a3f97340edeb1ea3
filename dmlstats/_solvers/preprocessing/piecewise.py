"""What the piecewise transforms share: checked extremes, and a block's values in small chunks."""

__lazy_modules__ = ["dmlstats.devices.cpu.elementwise.piecewise"]

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.moments.mean_variance import check_finite_features
from dmlstats.devices.cpu.elementwise.piecewise import write_intervals

# The arrays of a chunk stay in the L2 cache, and take longer than the Python code around them.
_CHUNK_ELEMENTS = 2**15
_MIN_CHUNK_ROWS = 64


def summarize_extremes(allow_nan: bool, block: Block) -> MinMax:
    """Return the extremes, and raise for infinity and, unless `allow_nan`, for NaN."""
    return MinMax.from_finite_block(block if allow_nan else check_finite_features(block))


def stack_edges(edges: Sequence[np.ndarray]) -> np.ndarray:
    """Return each feature's sorted edges as a row for `find_intervals`, after −∞ and before NaN."""
    table = np.full((len(edges), 1 + max(map(len, edges))), np.nan)
    table[:, 0] = -np.inf
    for row, feature_edges in zip(table, edges, strict=True):
        row[1 : 1 + len(feature_edges)] = feature_edges
    return table


def find_intervals(edges: np.ndarray, features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the flat index in `edges` of each value's interval. `features` are int32."""
    intervals = np.empty(len(values), np.uint64)
    write_intervals(edges, features, values, intervals)
    return intervals


class Chunk(NamedTuple):
    """Some `rows` of a block, as a column-major float64 copy that may be changed."""

    rows: slice
    table: np.ndarray
    features: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.table.ravel("F")

    def find_intervals(self, edges: np.ndarray) -> np.ndarray:
        return find_intervals(edges, self.features, self.values)


def iterate_chunks(block: Block, allow_nan: bool) -> Iterator[Chunk]:
    """Yield the chunks of a dense block on the host. Raise for values that are not finite."""
    row_count, feature_count = block.X.n_rows, block.X.n_columns
    step = max(_CHUNK_ELEMENTS // feature_count, _MIN_CHUNK_ROWS)
    features = np.empty(0, np.int32)
    for start in range(0, row_count, step):
        rows = slice(start, min(start + step, row_count))
        table = np.empty((rows.stop - start, feature_count), order="F")
        for columns, panel in block.X.iterate_panels():
            table[:, columns] = panel[rows]
        if np.isinf(table).any() if allow_nan else not np.isfinite(table).all():
            replace(block, y=None).check_finite(allow_nan)
        if len(features) != table.size:
            features = np.arange(feature_count, dtype=np.int32).repeat(len(table))
        yield Chunk(rows, table, features)
