"""The conversion of labels to one indicator column for each class, and back, for host blocks."""

__lazy_modules__ = ["dmlstats.devices.cpu.loaders.dense_sparse_split"]

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array, vstack

from dmlstats._engine.inputs.column_ops import (
    as_numbers,
    describe_feature,
    iterate_columns,
    move_to_host,
    panel_to_keys,
)
from dmlstats._solvers.classification.labels import check_block_labels
from dmlstats._solvers.preprocessing.category_encoding import CategoryCodes
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.counts.value_counts import ValueCounts
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.csr_view import SparsePanel

_CHUNK_ELEMENTS = 2**16


def read_labels(block: Block) -> Keys:
    """Return the only feature as checked class labels."""
    key = panel_to_keys(next(iterate_columns(block.X)), describe_feature(block, 0), block)
    return check_block_labels(replace(block, keys=(key,))).keys[0]


def count_classes(block: Block) -> ValueCounts:
    return ValueCounts.from_block(read_labels(block), block)


def read_indicators(block: Block) -> SparsePanel:
    """Return the ones of a multilabel target. Raise for any other value than 0 and 1."""
    matrix = convert_to_sparse_panel(as_numbers(move_to_host(block)).X).to_scipy().copy()
    matrix.eliminate_zeros()
    if (is_invalid := matrix.data != 1).any():
        raise ValueError(
            "Multioutput target data is not supported with label binarization. A y of several "
            f"columns must hold only 0 and 1, but it has {matrix.data[is_invalid.argmax()]:g}"
            f"{describe_partition(block.partition)}."
        )
    return SparsePanel.from_scipy(matrix)


def check_indicators(block: Block) -> SummaryTuple:
    read_indicators(block)
    return SummaryTuple(())


@dataclass(frozen=True)
class LabelIndicators:
    """`mapping` gives each label's column, or -1. It is None for a multilabel target."""

    mapping: CategoryCodes | None
    column_count: int
    neg_label: int
    pos_label: int

    def write(self, block: Block, out: np.ndarray) -> None:
        if self.mapping is None:
            out[...] = np.where(read_indicators(block).to_dense(), self.pos_label, self.neg_label)
            return
        columns = self.mapping(read_labels(block), block)
        step = max(1, _CHUNK_ELEMENTS // self.column_count)
        for start in range(0, len(out), step):
            chunk, chunk_columns = out[start : start + step], columns[start : start + step]
            chunk[...] = self.neg_label
            labels = np.where(chunk_columns < 0, self.neg_label, self.pos_label)
            chunk[np.arange(len(chunk)), chunk_columns] = labels

    def build_sparse(self, block: Block) -> SparsePanel:
        if self.mapping is None:
            panel = read_indicators(block)
        else:
            columns = self.mapping(read_labels(block), block).astype(np.int32)[:, None]
            panel = SparsePanel.from_indices(columns, self.column_count, np.dtype(np.float64))
        return replace(panel, values=panel.values * self.pos_label)


def _iterate_scores(block: Block) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row ranges of the features, as dense arrays."""
    start = 0
    for chunk in split_into_cache_sized_chunks(block, block.X.n_columns, _CHUNK_ELEMENTS):
        panels = chunk.X.to_dense().panels
        scores = np.hstack(panels) if panels[1:] else panels[0]
        if scores.dtype.kind == "f" and np.isnan(scores).any():
            block.check_finite()
        yield slice(start, start := start + len(scores)), scores


def write_best_classes(block: Block, out: np.ndarray) -> None:
    for rows, scores in _iterate_scores(block):
        out[rows, 0] = scores.argmax(axis=1)


def write_thresholded(threshold: float, block: Block, out: np.ndarray) -> None:
    """Write whether each of the last features exceeds `threshold`."""
    for rows, scores in _iterate_scores(block):
        out[rows] = scores[:, -out.shape[1] :] > threshold


def threshold_to_sparse(threshold: float, block: Block) -> SparsePanel:
    chunks = [csr_array(scores > threshold) for _, scores in _iterate_scores(block)]
    return SparsePanel.from_scipy(vstack(chunks, "csr"))
