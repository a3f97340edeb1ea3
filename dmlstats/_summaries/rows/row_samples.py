"""Small sets of rows on the host: those with the highest keys, and weighted random samples.

Host rows are a NumPy array or, if any of their columns are sparse, a SciPy CSR array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import align_group_indexes, encode_groups
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.indicator_panel import IndicatorPanel, download_indicators

# The difference between the row ids of consecutive partitions.
_PARTITION_STRIDE = 2**40
_MIN_SAMPLE_STEP = 16
# From a block on a GPU, a sample is drawn on the host among this many candidates per sampled row.
_CANDIDATES_PER_ROW = 16


@dataclass(frozen=True)
class TopRows(NonAdditiveSummary):
    """Up to `size` host rows, `values`, with the highest positive keys, in descending order.

    `row_ids` break ties, so that the result does not depend on the order of merging. `n_rows` and
    `total` are sums over all rows, selected or not.
    """

    size: int
    n_rows: int
    total: float
    keys: np.ndarray
    row_ids: np.ndarray
    weights: np.ndarray
    values: Any

    @classmethod
    @run_eagerly
    def from_block(cls, block: Block, keys: Array, size: int, total: float = 0.0) -> Self:
        to_host, indices = block.device.to_host, _find_highest(keys, size)
        indices = indices[np.argsort(-to_host(keys[indices]), kind="stable")[:size]]
        values = _download_features(block, indices)
        # The one-hot columns of a GPU count as dense, although they are downloaded as CSR.
        values = values.toarray() if sp.issparse(values) and not block.X.is_sparse else values
        first_id = block.start_in_partition + block.partition_index * _PARTITION_STRIDE
        row_ids, weights = (
            to_host(indices) + first_id,
            block.download_weights(indices, len(indices)),
        )
        return cls(size, block.X.n_rows, total, to_host(keys[indices]), row_ids, weights, values)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        keys, row_ids, weights = (
            np.concatenate([getattr(summary, name) for summary in summaries])
            for name in ("keys", "row_ids", "weights")
        )
        size = summaries[0].size
        top = np.lexsort((row_ids, -keys))[:size]
        row_count, total = sum(s.n_rows for s in summaries), sum(s.total for s in summaries)
        values = concat_rows([summary.values for summary in summaries])[top]
        return cls(size, row_count, total, keys[top], row_ids[top], weights[top], values)


def _find_highest(keys: Array, size: int) -> Array:
    """Return the ascending indices of the `size` highest positive keys and of their ties."""
    step = isqrt(len(keys) // size)
    if step < _MIN_SAMPLE_STEP:
        return _find_at_least(keys, keys, size)
    # A GPU partitions by sorting. A sample's threshold leaves about `step * size` keys for that.
    candidates = _find_at_least(keys, keys[::step], size)
    candidate_keys = keys[candidates]
    return candidates[_find_at_least(candidate_keys, candidate_keys, size)]


def _find_at_least(keys: Array, sample: Array, rank: int) -> Array:
    """Return the indices of the positive keys that reach the `rank`-th highest of `sample`."""
    index = len(sample) - rank
    threshold = float(np.partition(sample, index)[index]) if index > 0 else 0.0
    return np.flatnonzero(keys >= threshold if threshold > 0 else keys > 0)


@dataclass(frozen=True)
class SamplePlan:
    """A sample of `size` rows from a table of `n_rows`, which is None if unknown."""

    size: int
    n_rows: int | None
    is_stratified: bool
    seed: int


@dataclass(frozen=True)
class RowSample(NonAdditiveSummary):
    """Host rows, `values`, each with the positive total weight of the rows that it represents.

    With `plan.is_stratified`, the labels of the first key get equal shares of the rows, as far as
    they have enough, so that a rare one is well represented. `y` then holds indices into `labels`,
    and otherwise the targets. A `complete` sample has every row, with its original weight.
    `gpu_index` is the GPU, if any, that processed the first block.
    """

    plan: SamplePlan
    values: Any
    y: np.ndarray
    weights: np.ndarray
    labels: pd.Index | None
    complete: bool
    gpu_index: int | None = None

    @classmethod
    @run_eagerly
    def from_block(cls, plan: SamplePlan, block: Block) -> Self:
        """Sample a block, and raise if a sampled feature is NaN or infinite."""
        device, row_count, y, labels = block.device, block.X.n_rows, block.y, None
        if plan.is_stratified:
            codes, labels = encode_groups(block, block.keys[:1])
            y = Columns((codes[:, None],))
        assert y is not None
        size = -(-plan.size * row_count // plan.n_rows) if plan.n_rows else plan.size
        rows: slice | Array = slice(None)
        if is_complete := row_count <= size:
            weights = block.download_weights(rows, row_count)
        else:
            step = 1 if device.type == "cpu" else row_count // (_CANDIDATES_PER_ROW * size) | 1
            indices, weights = _draw_rows(
                -(-row_count // step),
                None if labels is None else device.to_host(codes[::step]),
                labels,
                None if block.weights is None else device.to_host(block.weights[::step]),
                size,
                [plan.seed, block.partition_index, block.start_in_partition],
            )
            rows, weights = device.to_device(indices * step), weights * step
        X, targets = _download_features(block, rows), download_rows(y, rows, device, np.float64)
        gpu_index = device.index if device.type == "cuda" else None
        sample = cls(plan, X, targets, weights, labels, is_complete, gpu_index)
        return sample if weights.all() else sample._take_rows(np.flatnonzero(weights))

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        samples = [sample for sample in summaries if len(sample.weights)] or summaries[:1]
        plan, labels, targets = summaries[0].plan, None, [sample.y for sample in samples]
        if plan.is_stratified:
            labels, indexers = align_group_indexes([sample.labels for sample in samples])
            targets = [i[y.astype(int)] * 1.0 for i, y in zip(indexers, targets, strict=True)]
        merged = cls(
            plan, concat_rows([sample.values for sample in samples]), np.concatenate(targets),
            np.concatenate([sample.weights for sample in samples]), labels,
            all(sample.complete for sample in summaries), summaries[0].gpu_index,
        )  # fmt: skip
        if (row_count := len(merged.weights)) <= 2 * plan.size:
            return merged
        strata = merged.y[:, 0].astype(int) if plan.is_stratified else None
        seeds = [plan.seed, row_count, int(merged.weights.sum() % 2**32)]
        indices, weights = _draw_rows(row_count, strata, labels, merged.weights, plan.size, seeds)
        return replace(merged._take_rows(indices), weights=weights, complete=False)

    @property
    def X(self) -> Array:
        """The features as one panel."""
        return make_block(self.values).X.panels[0]

    def _take_rows(self, rows: np.ndarray) -> Self:
        return replace(self, values=self.values[rows], y=self.y[rows], weights=self.weights[rows])


def _draw_rows(
    row_count: int,
    strata: np.ndarray | None,
    labels: pd.Index | None,
    weights: np.ndarray | None,
    size: int,
    seeds: list[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of about `size` rows, and the weight that each of them represents."""
    # Numba is slow to import.
    from dmlstats.devices.cpu.sampling.stratified_sample import sample_stratified_rows

    if labels is None:
        totals = np.array([row_count if weights is None else weights.sum()], np.float64)
    else:
        totals = cpu_device().sum_group_weights(strata, len(labels), weights)
    return sample_stratified_rows(
        row_count, strata, weights, totals, size, np.random.default_rng(seeds)
    )


def _download_features(block: Block, rows: slice | Array) -> Any:
    """Return some of the block's features as host rows, or raise if they are not all finite."""
    values = download_rows(block.X, rows, block.device, block.dtype)
    if not np.isfinite(values.data if sp.issparse(values) else values).all():
        block.check_finite()
    return values


def download_rows(columns: Columns, rows: slice | Array, device: Device, dtype: Any) -> Any:
    def download_panel(panel: Array) -> Any:
        panel = download_indicators([panel]) if isinstance(panel, IndicatorPanel) else panel
        return panel.to_scipy() if isinstance(panel, SparsePanel) else device.to_host(panel)

    panels = [download_panel(panel[rows]) for panel in columns.panels]
    if len(panels) == 1:
        return panels[0].astype(dtype, copy=False)
    if any(map(sp.issparse, panels)):
        return sp.hstack([*map(sp.csr_array, panels)], "csr", dtype)
    return np.concatenate([panel.T for panel in panels], dtype=dtype).T


def concat_rows(tables: list[Any]) -> Any:
    """Concatenate host rows. The result is sparse if any of `tables` is."""
    if any(map(sp.issparse, tables)):
        return sp.vstack([*map(sp.csr_array, tables)], "csr")
    return np.concatenate(tables)


def make_block(values: Any) -> Block:
    """Return a block whose features are an array or a CSR array."""
    panel = SparsePanel.from_scipy(values) if sp.issparse(values) else values
    return Block(Columns((panel,)), dtype=values.dtype)


def to_dense_points(values: Any) -> np.ndarray:
    """Return a few host rows as a dense float64 array."""
    return (values.toarray() if sp.issparse(values) else values).astype(np.float64)
