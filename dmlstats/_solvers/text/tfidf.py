"""Document frequencies of sparse rows, and the weighting of term counts."""

from __future__ import annotations

__lazy_modules__ = [
    "dmlstats.devices.cpu.loaders.dense_sparse_split",
    "dmlstats.devices.cpu.text.counts",
]

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._warnings import warn
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.cpu.text.counts import scale_rows
from dmlstats.devices.csr_view import SparsePanel

# Returns the term counts of a host block's rows.
type CountRows = Callable[[Block], SparsePanel]


@dataclass(frozen=True)
class Weighting:
    """Turns counts into features, by the steps that the fields select, in their order."""

    dtype: np.dtype
    binary: bool = False
    sublinear_tf: bool = False
    idf: np.ndarray | None = None
    norm: str | None = None

    def __call__(self, panel: SparsePanel) -> SparsePanel:
        if self.binary or self.dtype.kind == "b":
            panel = replace(panel, values=np.ones_like(panel.values))
        if self.sublinear_tf:
            panel = replace(panel, values=_compute_sublinear_counts(panel.values))
        if self.idf is not None or self.norm is not None:
            panel = scale_rows(panel, self.idf, self.norm)
        if self.dtype == np.float32:
            return replace(panel, values=panel.values.astype(np.float32, copy=False))
        return panel


def _compute_sublinear_counts(counts: np.ndarray) -> np.ndarray:
    """Return 1 + log(count), and 0 for a stored zero."""
    if (minimum := counts.min(initial=1)) < 0:
        raise ValueError(
            f"sublinear_tf=True takes the log of each count, but X has the value {minimum:g}. If X "
            "comes from a hasher, pass it alternate_sign=False."
        )
    return np.log(counts) + 1 if minimum else np.log(counts + (counts == 0)) + (counts > 0)


def read_counts(block: Block) -> SparsePanel:
    """Return the features of a host block as one panel, whose arrays have only its rows."""
    panel = convert_to_sparse_panel(block.X)
    values, indices = panel.values[panel.stored_slice], panel.indices[panel.stored_slice]
    if not np.isfinite(values).all():
        block.check_finite()
    return SparsePanel(values, indices, panel.starts - panel.starts[0], panel.n_columns)


def weight_counts(weighting: Weighting, block: Block) -> SparsePanel:
    return weighting(read_counts(block))


def count_documents(
    count_rows: CountRows, column_count: int, rows: LazyRows
) -> Algorithm[tuple[np.ndarray, float]]:
    """Return the weight of the rows that store a value in each column, and that of all rows."""
    summarize = partial(_count_stored_values, count_rows, column_count)
    sums = (yield from rows.reduce(summarize, element_count=column_count)).values
    return sums[:-1], float(sums[-1])


def _count_stored_values(count_rows: CountRows, column_count: int, block: Block) -> ArraySum:
    if not block.X.n_rows:
        return ArraySum(np.zeros(column_count + 1))
    panel, weights = count_rows(block := move_to_host(block)), block.weights
    value_weights = None if weights is None else np.repeat(weights, np.diff(panel.starts))
    sums = np.bincount(panel.indices, value_weights, column_count + 1).astype(np.float64)
    sums[-1] = len(panel) if weights is None else weights.sum(dtype=np.float64)
    return ArraySum(sums)


def compute_idf(
    document_counts: np.ndarray, weight_sum: float, is_smooth: bool, dtype: np.dtype
) -> np.ndarray:
    """Return the inverse document frequencies. Smoothing adds one document with every term."""
    if not (is_smooth or document_counts.all()):
        warn(
            f"Column {int(document_counts.argmin())} occurs in no document, so smooth_idf=False "
            "makes it divide by zero, and its idf_ is infinite. Pass smooth_idf=True.",
            RuntimeWarning,
        )
    with np.errstate(divide="ignore"):
        return (np.log((weight_sum + is_smooth) / (document_counts + is_smooth)) + 1).astype(dtype)
