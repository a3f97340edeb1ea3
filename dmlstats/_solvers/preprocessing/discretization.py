"""Each feature's bin edges, and the conversion of values to bins and back."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.kmeans.driver import KMeansProblem
from dmlstats._solvers.preprocessing.category_encoding import (
    find_code_indices,
    find_one_hot_indices,
)
from dmlstats._solvers.preprocessing.piecewise import (
    iterate_chunks,
    stack_edges,
    summarize_extremes,
)
from dmlstats._solvers.statistics.quantiles import compute_quantiles, take_features
from dmlstats._summaries.core.block import Block
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel

# A narrower bin is removed. If all values are within ±1, this is relative to the largest.
MIN_BIN_WIDTH = 1e-8
# The defaults of `KMeans`.
_MAX_ITER, _TOLERANCE = 300, 1e-4


@dataclass(frozen=True)
class BinningProblem:
    """The parameters of `KBinsDiscretizer`. Calling it returns each feature's edges."""

    bin_counts: np.ndarray
    strategy: str
    quantile_method: str

    def __call__(self, rows: LazyRows) -> Algorithm[list[np.ndarray]]:
        rows = rows.cache() if self.strategy == "kmeans" else rows
        find_extremes = rows.reduce(partial(summarize_extremes, False))
        if self.strategy == "quantile":
            extremes, edges = yield from run_in_shared_passes(
                [find_extremes, self._find_quantile_edges(rows)]
            )
        else:
            extremes = yield from find_extremes
            edges = list(map(np.linspace, extremes.minimum, extremes.maximum, self.bin_counts + 1))
        is_constant = extremes.minimum == extremes.maximum
        if self.strategy == "kmeans":
            indices = np.flatnonzero(~is_constant).tolist()
            fits = (_find_k_means_edges(rows, index, edges[index]) for index in indices)
            for index, result in zip(indices, (yield from run_in_shared_passes(fits)), strict=True):
                edges[index] = result
        if self.strategy != "uniform":
            edges = list(map(_remove_narrow_bins, edges))
        pairs = zip(is_constant, edges, strict=True)
        return [np.array([-np.inf, np.inf]) if constant else item for constant, item in pairs]

    def _find_quantile_edges(self, rows: LazyRows) -> Algorithm[list[np.ndarray]]:
        # From percentages, since NumPy's rounding decides whether an edge is between two rows.
        levels = [np.linspace(0, 100, count + 1) / 100 for count in self.bin_counts]
        q = np.unique(np.concatenate(levels))
        quantiles = yield from compute_quantiles(rows, q, method=self.quantile_method)
        pairs = zip(quantiles.interpolate()[0], levels, strict=True)
        return [values[q.searchsorted(feature_levels)] for values, feature_levels in pairs]


def _find_k_means_edges(rows: LazyRows, index: int, edges: np.ndarray) -> Algorithm[np.ndarray]:
    """Return the midpoints between one feature's centers, which start in the bins of `edges`."""
    start = compute_midpoints(edges)[:, None]
    problem = KMeansProblem(len(start), start, 1, _MAX_ITER, _TOLERANCE, 0, cpu_device())
    clustering = yield from problem(rows.map(partial(take_features, [index]), n_features=1))
    centers = np.sort(clustering.centers[:, 0])
    return np.concatenate([edges[:1], compute_midpoints(centers), edges[-1:]])


def compute_midpoints(values: np.ndarray) -> np.ndarray:
    return values[:-1] / 2 + values[1:] / 2


def _remove_narrow_bins(edges: np.ndarray) -> np.ndarray:
    """Drop left edges that repeat. The last bin may hold only the maximum, so it has no minimum."""
    min_width = MIN_BIN_WIDTH * min(np.abs(edges).max(), 1)
    return edges[np.append(np.diff(edges[:-1], prepend=-np.inf) > min_width, True)]


@dataclass(frozen=True)
class BinEncoder:
    """Replaces values with bins. The interval i in `edges` has the code `codes[i]`."""

    edges: np.ndarray
    codes: np.ndarray

    @classmethod
    def from_edges(cls, bin_edges: list[np.ndarray], is_one_hot: bool) -> "BinEncoder":
        """A code is the index of a bin in its feature or, with `is_one_hot`, in all features."""
        edges = stack_edges([feature_edges[1:-1] for feature_edges in bin_edges])
        starts = np.cumsum([0, *(len(item) - 1 for item in bin_edges[:-1])]) * is_one_hot
        return cls(edges, (starts[:, None] + np.arange(edges.shape[1])).astype(np.int32).ravel())

    def write_codes(self, block: Block, out: np.ndarray) -> None:
        """Write the codes of a block on the host."""
        for chunk in iterate_chunks(block, allow_nan=False):
            codes = self.codes.take(chunk.find_intervals(self.edges).view(np.intp), mode="clip")
            out[chunk.rows] = codes.reshape(chunk.table.shape, order="F")

    def encode_one_hot(self, column_count: int, dtype: np.dtype, block: Block) -> Columns:
        codes = np.empty((block.X.n_rows, block.X.n_columns), np.int32)
        self.write_codes(move_to_host(block), codes)
        return Columns((SparsePanel.from_indices(codes, column_count, dtype),))


def write_bin_centers(
    bin_edges: list[np.ndarray], is_one_hot: bool, block: Block, out: np.ndarray
) -> None:
    """Write the center of each encoded bin, for a block on the host."""
    counts = [len(edges) - 1 for edges in bin_edges]
    if is_one_hot:
        bins = find_one_hot_indices(counts, [False] * len(counts), block)
    else:
        bins = find_code_indices([np.arange(count) for count in counts], block)
    with np.errstate(invalid="ignore"):  # A constant feature has infinite edges.
        for index, edges in enumerate(bin_edges):
            out[:, index] = compute_midpoints(edges)[bins[index]]
