"""DBSCAN on a given matrix of distances, whose entries up to `eps` are gathered as a graph."""

__lazy_modules__ = ["dmlstats.devices.cpu.dbscan.graph"]

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Self

import numpy as np
import scipy.sparse as sp

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.dbscan.local import check_total_weight, encode_labels
from dmlstats._solvers.dbscan.neighborhood import Neighborhood
from dmlstats._summaries.core.base import ArraySum, NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.row_samples import download_rows
from dmlstats.devices.cpu.dbscan.graph import label_graph

# An edge has an index and a flag in a block's graph and in the whole one, and a float64 copy.
_BYTES_PER_EDGE = 18


@dataclass(frozen=True)
class _GraphRows(NonAdditiveSummary):
    """Each block's first row number, its rows of the graph, and their weights."""

    blocks: list[tuple[int, sp.csr_array, np.ndarray]]

    @classmethod
    def from_block(cls, eps: float, block: Block) -> Self:
        assert block.row_offset is not None
        weights = block.download_weights(slice(None), block.X.n_rows)
        return cls([(block.row_offset.start, _find_edges(eps, block), weights)])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls(sorted((block for s in summaries for block in s.blocks), key=itemgetter(0)))


def cluster_precomputed(neighborhood: Neighborhood, rows: LazyRows) -> Algorithm[np.ndarray]:
    """Return the rows' codes."""
    rows, eps = rows.with_row_offsets().expect_more_passes(), neighborhood.eps
    edge_count = int((yield from rows.reduce(partial(_count_edges, eps))).values[0])
    check_memory_limit(
        edge_count * _BYTES_PER_EDGE,
        f"The graph of {edge_count:,} precomputed distances up to eps={eps:g}",
        "Reduce eps, or pass the features instead of their distances.",
    )
    gathered = yield from rows.reduce(partial(_GraphRows.from_block, eps))
    graph = sp.vstack([edges for _, edges, _ in gathered.blocks], "csr")
    weights = np.concatenate([weights for _, _, weights in gathered.blocks])
    check_total_weight(weights.sum())
    is_core = graph @ neighborhood.round_weights(weights) >= neighborhood.min_samples
    labels = label_graph(graph, is_core)
    return encode_labels(labels, is_core, labels.max() + 1)


def _count_edges(eps: float, block: Block) -> ArraySum:
    return ArraySum(np.array([_find_edges(eps, block).nnz], np.float64))


def _find_edges(eps: float, block: Block) -> sp.csr_array:
    """Return the entries up to `eps`. In a sparse matrix, only the diagonal has implicit zeros."""
    assert block.row_offset is not None
    start, row_count = block.row_offset
    if row_count != block.X.n_columns:
        raise ValueError(
            f"With metric='precomputed', X must be square, but it has {row_count} rows and "
            f"{block.X.n_columns} columns."
        )
    matrix = download_rows(block.X, slice(None), block.device, block.dtype)
    values = matrix.data if sp.issparse(matrix) else matrix
    if not np.isfinite(values).all():
        block.check_finite()
    if (values < 0).any():
        raise ValueError("Negative values in data passed to precomputed distance matrix X.")
    if not sp.issparse(matrix):
        return sp.csr_array(matrix <= eps)
    edges = sp.csr_array((values <= eps, matrix.indices, matrix.indptr), matrix.shape)
    loop_rows = np.flatnonzero(matrix.diagonal(start) <= eps)
    loops = np.ones(len(loop_rows), bool), (loop_rows, loop_rows + start)
    return edges + sp.csr_array(loops, matrix.shape)  # A sum drops the entries that are False.
