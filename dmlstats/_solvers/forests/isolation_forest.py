"""The fit of an isolation forest: one pass draws every tree's sample, which is small."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.forests.forest import Forest
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.row_samples import concat_rows, download_rows
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only
from dmlstats.devices.cpu.forests.flatten import FlatNodes
from dmlstats.devices.cpu.forests.isolation import find_first_arrivals, grow_isolation_tree
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.tree_ensemble import TreeEnsemble

_AUTO_SAMPLE_SIZE = 256
# Each sampled row becomes up to two nodes, which are held twice, after merging its arrivals.
_BYTES_PER_SAMPLED_ROW = 256


@dataclass(frozen=True)
class IsolationFit:
    """`samples[t]` has the row numbers of the new tree t. `forest` includes earlier trees."""

    forest: Forest
    samples: np.ndarray
    features: np.ndarray
    row_count: int
    offset: float


@dataclass(frozen=True)
class IsolationPlan:
    """Grows a tree for each seed, on `feature_count` features, and adds them to `previous`."""

    seeds: np.ndarray
    max_samples: str | float
    feature_count: int
    bootstrap: bool
    contamination: str | float
    previous: Forest | None

    def __call__(self, rows: LazyRows) -> Algorithm[IsolationFit]:
        summarize = partial(_Arrivals.from_block, replace(self, previous=None))
        arrivals = yield from rows.with_row_offsets().reduce(summarize)
        samples = np.sort(arrivals.rows, axis=1)
        samples = samples[:, (samples >= 0).all(axis=0)]  # Too few rows may have a positive weight.
        features = np.empty((len(self.seeds), self.feature_count), np.int32)
        parts = [] if self.previous is None else [self.previous]
        for seed, sample, selected in zip(self.seeds, samples, features, strict=True):
            selected[:] = np.sort(
                np.random.default_rng(seed).permutation(rows.n_features)[: len(selected)]
            )
            parts.append(_grow_tree(seed, arrivals.take_values(sample), selected))
        forest, offset = Forest.concatenate(parts), -0.5
        if not isinstance(self.contamination, str):
            scores = rows.map(
                partial(_score_block, forest.trees),
                n_features=1,
                n_targets=0,
                sparse=False,
                dtype=np.dtype(np.float64),
            )
            quantiles = yield from compute_quantiles(scores, np.array([self.contamination]))
            offset = float(quantiles.interpolate().item())
        return IsolationFit(forest, samples, features, arrivals.row_count, offset)

    def count_sampled_rows(self, row_count: int) -> int:
        if isinstance(self.max_samples, str):
            return min(_AUTO_SAMPLE_SIZE, row_count)
        if isinstance(self.max_samples, Integral):
            return min(int(self.max_samples), row_count)
        return max(int(self.max_samples * row_count), 1)


@dataclass(frozen=True)
class _Arrivals(NonAdditiveSummary):
    """Each tree's earliest arrivals: their `times`, and their `rows` or -1.

    `values` has the features of the ascending `distinct_rows`.
    """

    times: np.ndarray
    rows: np.ndarray
    distinct_rows: np.ndarray
    values: Any
    row_count: int

    @classmethod
    @run_eagerly
    def from_block(cls, plan: IsolationPlan, block: Block) -> Self:
        first_row, row_count = block.row_offset or (0, 0)
        shape = len(plan.seeds), plan.count_sampled_rows(row_count) * bool(block.X.n_rows)
        row_bytes = 0 if block.X.is_sparse else 16 * block.X.n_columns
        check_memory_limit(
            _BYTES_PER_SAMPLED_ROW * shape[0] * shape[1]
            + row_bytes * min(shape[0] * shape[1], row_count),
            f"An isolation forest of {shape[0]:,} trees of {shape[1]:,} rows",
            "Lower max_samples or n_estimators.",
        )
        times, rows = np.full(shape, np.inf), np.full(shape, -1)
        weights = as_read_only(block.download_weights(slice(None), block.X.n_rows))
        for tree, seed in enumerate(plan.seeds.astype(np.uint64)):
            find_first_arrivals(seed, first_row, weights, plan.bootstrap, times[tree], rows[tree])
        distinct = np.unique(rows[rows >= 0])
        indices = block.device.to_device(distinct - first_row)
        values = download_rows(block.X, indices, block.device, np.float64)
        return cls(times, rows, distinct, values, row_count)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        times, rows = (
            np.hstack([s.times for s in summaries]),
            np.hstack([s.rows for s in summaries]),
        )
        if size := max(summary.times.shape[1] for summary in summaries):
            earliest = times.argpartition(size - 1, axis=1)[:, :size]
            times, rows = (np.take_along_axis(array, earliest, 1) for array in (times, rows))
        candidates = np.concatenate([summary.distinct_rows for summary in summaries])
        distinct, indices, _ = np.intersect1d(candidates, rows, return_indices=True)
        values = concat_rows([summary.values for summary in summaries])[indices]
        return cls(times, rows, distinct, values, max(summary.row_count for summary in summaries))

    def take_values(self, rows: np.ndarray) -> np.ndarray:
        values = self.values[self.distinct_rows.searchsorted(rows)]
        return values.toarray() if sp.issparse(values) else values


def _grow_tree(seed: int, values: np.ndarray, features: np.ndarray) -> Forest:
    """Return a tree whose values are path lengths, relative to the mean of a random tree."""
    row_count, flat = len(values), FlatNodes.allocate(2 * len(values), 1)
    columns, max_depth = np.ascontiguousarray(values.T[features]), get_max_depth(row_count)
    node_count = grow_isolation_tree(np.uint64(seed), columns, max_depth, flat)
    flat = FlatNodes(*(array[:node_count] for array in flat))
    lengths = flat.values[:, 0] + _compute_mean_path_length(flat.row_counts)
    flat.values[:, 0] = lengths / lengths[0] if row_count > 1 else 1
    flat.weights[:], flat.impurities[:] = flat.row_counts, 0
    flat.features[flat.features >= 0] = features[flat.features[flat.features >= 0]]
    return Forest.from_nodes(flat)


def get_max_depth(row_count: int) -> int:
    """Return the depth of a balanced tree. Anomalies are isolated before that."""
    return max(row_count - 1, 1).bit_length()


def _compute_mean_path_length(row_counts: np.ndarray) -> np.ndarray:
    """Return the mean depth of a leaf in a random binary tree with so many leaves."""
    others = np.maximum(row_counts - 1, 1)
    approximation = 2 * (np.log(others) + np.euler_gamma) - 2 * others / row_counts
    return np.where(row_counts > 2, approximation, row_counts - 1)


def write_scores(trees: TreeEnsemble, offset: float, block: Block, out: Array) -> None:
    """Write minus the anomaly score, minus `offset`, in float64."""
    block.device.sum_leaf_values(block.X, trees, out)
    out[...] = -np.exp2(-out) - offset


def _score_block(trees: TreeEnsemble, block: Block) -> Block:
    scores = block.device.allocate((block.X.n_rows, 1), np.float64)
    if len(scores):
        write_scores(trees, 0.0, block, scores)
    return replace(block, X=Columns((scores,)), y=None, weights=None, keys=(), dtype=scores.dtype)
