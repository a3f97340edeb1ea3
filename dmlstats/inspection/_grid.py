"""The values of each feature at which its partial dependence is evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    as_numbers,
    describe_feature,
    move_to_host,
    take_columns,
)
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block, Origin

MAX_GRID_POINTS = 10**6
# A continuous column shows that it has too many values within this multiple of the limit.
_LEADING_ROWS_FACTOR = 4


@dataclass(frozen=True)
class _DistinctValues(NonAdditiveSummary):
    """Up to `limit` of a column's distinct values."""

    values: pd.Index
    limit: int

    @classmethod
    def from_block(cls, limit: int, block: Block) -> Self:
        panel = block.X.panels[0]
        if isinstance(panel, RawPanel):
            keys = panel.to_keys(describe_feature(block, 0))
            return cls(keys.index[np.unique(keys.codes[keys.codes >= 0])][:limit], limit)
        if len(values := pd.unique(panel[: _LEADING_ROWS_FACTOR * limit, 0])) < limit:
            values = pd.unique(panel[:, 0])
        return cls(pd.Index(values[:limit]), limit)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        first, *others = [each.values for each in summaries if len(each.values)] or [pd.Index([])]
        limit = summaries[0].limit
        return cls(first.append(others).unique()[:limit], limit)


def compute_axis(
    index: int,
    name: str,
    is_categorical: bool,
    resolution: int,
    percentiles: np.ndarray,
    rows: LazyRows,
) -> Algorithm[np.ndarray]:
    """Return a feature's distinct values or, if it has `resolution` of them, a regular grid."""
    rows = rows.map(partial(_select_feature, index, name), n_features=1, n_targets=0, sparse=False)
    limit = MAX_GRID_POINTS + 1 if is_categorical else resolution
    distinct = yield from rows.expect_more_passes().reduce(
        partial(_DistinctValues.from_block, limit)
    )
    if is_categorical or len(distinct.values) < resolution:
        return distinct.values.sort_values().to_numpy()
    low, high = (yield from compute_quantiles(rows.map(as_numbers), percentiles)).interpolate().flat
    if not low < high:
        raise ValueError(
            f"The percentiles {percentiles.tolist()} are too close to each other: both are {low:g} "
            f"for feature {name}. Pass wider percentiles, or custom_values."
        )
    return np.linspace(low, high, resolution)


def _select_feature(index: int, name: str, block: Block) -> Block:
    """Return one unweighted feature, on the host."""
    X, origins = take_columns(block.X, [index]).to_dense(), (Origin("X", (name,)), block.origins[1])
    return move_to_host(replace(block, X=X, y=None, weights=None, origins=origins))
