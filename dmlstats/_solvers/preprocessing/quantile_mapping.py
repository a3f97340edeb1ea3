"""Each feature's quantiles, and the maps between its values and their probabilities."""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.piecewise",
    "dmlstats.devices.cpu.loaders.dense_sparse_split",
]

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import describe_feature, move_to_host
from dmlstats._solvers.preprocessing.piecewise import find_intervals, iterate_chunks, stack_edges
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.elementwise.piecewise import interpolate_linearly
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.csr_view import SparsePanel

_METHOD = "averaged_inverted_cdf"
# Normal scores are those of probabilities at least this far from 0 and 1.
_MIN_PROBABILITY = 1e-7 - np.spacing(1)
_MAX_INVERTED_TAIL = 1e-7


def find_feature_quantiles(
    references: np.ndarray, ignores_zeros: bool, rows: LazyRows
) -> Algorithm[np.ndarray]:
    """Return the quantiles at `references`, of shape (references, features). NaN is skipped."""
    # NumPy rounds percentages in this way, which decides whether a quantile is between two rows.
    q = references * 100 / 100
    if rows.sparse:
        shape = {"n_features": 1, "n_rows": None, "sparse": False}
        values = rows.map(partial(_group_stored_values, ignores_zeros), **shape)
        quantiles = yield from compute_quantiles(values, q, is_grouped=True, method=_METHOD)
        by_feature = quantiles.interpolate()[:, 0].T
        return np.where(np.isnan(by_feature) & (quantiles.missing.T == 0), 0.0, by_feature)
    check_infinity: Algorithm[object] = rows.reduce(MinMax.from_finite_block)
    _, quantiles = yield from run_in_shared_passes(
        [check_infinity, compute_quantiles(rows, q, method=_METHOD)]
    )
    return np.ascontiguousarray(quantiles.interpolate()[0].T)


def _get_stored_values(block: Block, allows_negative: bool) -> SparsePanel:
    """Return the features of a host block as one panel, whose arrays have only its own rows."""
    panel = convert_to_sparse_panel(block.X)
    values, indices = panel.values[panel.stored_slice], panel.indices[panel.stored_slice]
    if np.isinf(values).any():
        replace(block, y=None).check_finite(allow_nan=True)
    if not allows_negative and (is_negative := values < 0).any():
        index = is_negative.argmax()
        raise ValueError(
            "QuantileTransformer only accepts non-negative sparse matrices, but "
            f"{describe_feature(block, int(indices[index]))} has {values[index]:g}"
            f"{describe_partition(block.partition)}. Pass dense X or ignore_implicit_zeros=True."
        )
    return SparsePanel(values, indices, panel.starts - panel.starts[0], panel.n_columns)


def _group_stored_values(ignores_zeros: bool, block: Block) -> Block:
    """Return a block with a row for each stored value, whose key is the value's feature.

    Unless `ignores_zeros`, each feature gets one more row, with the weight of its implicit zeros.
    """
    block = move_to_host(block)
    panel = _get_stored_values(block, allows_negative=ignores_zeros)
    values, codes, features = panel.values, panel.indices, np.arange(panel.n_columns)
    weights = None if block.weights is None else block.weights.repeat(np.diff(panel.starts))
    if not ignores_zeros:
        weights = np.ones(len(values)) if weights is None else weights
        count_by_feature = partial(np.bincount, codes, minlength=len(features))
        has_zeros = count_by_feature(weights > 0) < block.count_rows()
        zero_weights = (block.sum_weights() - count_by_feature(weights)).clip(0) * has_zeros
        values = np.append(values, np.zeros(len(features), values.dtype))
        codes, weights = np.append(codes, features), np.append(weights, zero_weights)
    keys = (Keys(codes, features, "the features"),)
    return replace(block, X=Columns((values[:, None],)), y=None, weights=weights, keys=keys)


@dataclass(frozen=True)
class QuantileMapping:
    """A piecewise linear function of each feature, with the tables of `interpolate_linearly`.

    With `is_normal`, probabilities are normal scores: the results, or with `is_inverse` the input.
    """

    edges: np.ndarray
    segments: np.ndarray
    is_normal: bool
    is_inverse: bool

    @classmethod
    def from_quantiles(
        cls, quantiles: np.ndarray, references: np.ndarray, is_normal: bool, is_inverse: bool
    ) -> Self:
        """Equal quantiles map to the middle of their references, or at either end to 0 or 1."""
        quantiles = np.asarray(quantiles, np.float64).T
        references = np.broadcast_to(references, quantiles.shape)
        x, y = (references, quantiles) if is_inverse else (quantiles, references)
        # The first segment is below the first edge. It and the last one are constant.
        segments = np.zeros((len(x), 1 + x.shape[1], 5))
        left, on_edge, start, width, change = segments.transpose(2, 0, 1)
        left[:, 0], left[:, 1:], start[:, 0], start[:, 1:] = x[:, 0], x, y[:, 0], y
        width[:], width[:, 1:-1], change[:, 1:-1] = 1, np.diff(x), np.diff(y)
        on_edge[:] = start
        if not is_inverse:
            is_first = np.diff(x, prepend=-np.inf) > 0
            on_edge[:, 1:] = (y + np.maximum.accumulate(np.where(is_first, y, 0), axis=1)) / 2
            on_edge[:, -1] = 1
            on_edge[left == x[:, :1]] = 0
        return cls(stack_edges(list(x)), segments.reshape(-1, 5), is_normal, is_inverse)

    def write(self, block: Block, out: np.ndarray) -> None:
        """Write the results for a dense block on the host."""
        for chunk in iterate_chunks(block, allow_nan=True):
            self._map_values(chunk.features, chunk.values)
            out[chunk.rows] = chunk.table

    def map_sparse(self, allows_negative: bool, block: Block) -> SparsePanel:
        """Map only the stored values."""
        panel = _get_stored_values(block, allows_negative)
        values = panel.values.astype(np.float64)
        self._map_values(panel.indices.astype(np.int32), values)
        return replace(panel, values=values.astype(block.dtype, copy=False))

    def _map_values(self, features: np.ndarray, values: np.ndarray) -> None:
        if self.is_normal and self.is_inverse:
            ndtr(values, out=values)
            values[values < _MAX_INVERTED_TAIL], values[values > 1 - _MAX_INVERTED_TAIL] = 0, 1
        interpolate_linearly(self.segments, find_intervals(self.edges, features, values), values)
        if self.is_normal and not self.is_inverse:
            ndtri(values.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY, out=values), out=values)
