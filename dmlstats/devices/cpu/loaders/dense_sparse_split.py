"""The separation of a table into dense and sparse columns, for the sparse kernels.

Subtracting a shift would densify a sparse column, so kernels read its stored values and correct
their sums afterward. That cancels only in a column that is mostly nonzero. Such a high-density
column is converted to dense, which at most doubles the number of stored values.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.csr_view import SparsePanel

_DENSE_CHUNK_ELEMENTS = 2**20
# High-density columns may always take this many dense elements.
_MIN_DENSIFY_ELEMENTS = 2**23
_SAMPLE_ROWS = 256
# The density above which a column is converted, without and with `use_sample`.
_HIGH_DENSITY, _HIGH_SAMPLE_DENSITY = 0.5, 0.95


def get_csr_arrays(panel: SparsePanel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `values`, `indices` and `starts`. Unsigned indices need no check for negative ones."""
    indices, starts = as_read_only(panel.indices, np.int32), as_read_only(panel.starts, np.int64)
    return as_read_only(panel.values), indices.view(np.uint32), starts.view(np.uint64)


class DenseSparseSplit(NamedTuple):
    """A table as its dense and high-density columns, and one sparse panel with all the others.

    `dense_indices` has the table's column index for each column of `dense`, which may have no
    panels. `sparse` covers the columns `sparse_slice`. Those that are also in `dense` have no
    stored values there, and a `sparse_shift` of 0.
    """

    dense: Columns
    dense_indices: np.ndarray
    sparse: SparsePanel
    sparse_slice: slice
    sparse_shift: np.ndarray


def split_dense_sparse(
    columns: Columns,
    shift: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    use_sample: bool = False,
) -> DenseSparseSplit:
    """Split a table. A single sparse panel without shifted high-density columns is not copied.

    With `use_sample`, only columns that are almost full in a sample of rows are converted. That is
    enough for a kernel without squares, since any other column's spread is similar to its mean.
    """
    shift = np.zeros(columns.n_columns) if shift is None else shift
    dense, index_arrays, sparse = [], [np.empty(0, np.intp)], []
    for span, panel in columns.iterate_panels():
        if not isinstance(panel, SparsePanel):
            dense.append(panel)
            index_arrays.append(np.arange(span.start, span.stop))
            continue
        high_density = _find_high_density(panel, shift[span] != 0, weights, use_sample)
        if len(high_density):
            extracted, panel = _extract_columns(panel, high_density)
            dense.append(extracted)
            index_arrays.append(span.start + high_density)
        sparse.append((span, panel))
    span, indices = slice(sparse[0][0].start, sparse[-1][0].stop), np.concatenate(index_arrays)
    sparse_shift = shift[span]
    if len(overlap := indices[(span.start <= indices) & (indices < span.stop)]):
        sparse_shift = sparse_shift.copy()
        sparse_shift[overlap - span.start] = 0
    return DenseSparseSplit(
        Columns(tuple(dense)), indices, _hstack_panels(sparse), span, sparse_shift
    )


def convert_to_sparse_panel(columns: Columns) -> SparsePanel:
    """Return all the columns, including dense ones, as one sparse panel."""
    from scipy.sparse import csr_array

    return _hstack_panels(
        [
            (
                span,
                panel
                if isinstance(panel, SparsePanel)
                else SparsePanel.from_scipy(csr_array(panel)),
            )
            for span, panel in columns.iterate_panels()
        ]
    )


def _find_high_density(
    panel: SparsePanel, candidate_mask: np.ndarray, weights: np.ndarray | None, use_sample: bool
) -> np.ndarray:
    """Return the columns of `candidate_mask` whose stored values have most of the weight."""
    if not candidate_mask.any():
        return np.empty(0, np.intp)
    step = max(1, len(panel) // _SAMPLE_ROWS) if use_sample and weights is None else 1
    stored_weights = np.zeros(panel.n_columns)
    total = _sum_stored_weights(
        *get_csr_arrays(panel)[1:], as_read_only(weights, np.float64), step, stored_weights
    )
    threshold = total * (_HIGH_SAMPLE_DENSITY if use_sample else _HIGH_DENSITY)
    indices = np.flatnonzero((stored_weights > threshold) & candidate_mask)
    # One long row with most of the weight could select every column, so only the densest are taken.
    max_columns = max(2 * panel.stored_count, _MIN_DENSIFY_ELEMENTS) // max(1, len(panel))
    return np.sort(indices[np.argsort(-stored_weights[indices], kind="stable")[:max_columns]])


def iterate_dense_chunks(columns: Columns) -> Iterator[tuple[slice, Columns]]:
    """Yield at least one row range with its dense columns, for kernels that have no sparse form."""
    if not columns.is_sparse:
        yield slice(None), columns
        return
    step = max(1, _DENSE_CHUNK_ELEMENTS // max(1, columns.n_columns))
    for start in range(0, max(1, columns.n_rows), step):
        yield slice(start, start + step), columns.slice_rows(start, start + step).to_dense()


def slice_optional(vector: np.ndarray | None, rows: slice) -> np.ndarray | None:
    return None if vector is None else vector[rows]


def _extract_columns(panel: SparsePanel, indices: np.ndarray) -> tuple[np.ndarray, SparsePanel]:
    """Return the columns `indices` as a dense array, and the panel without their values."""
    dense_columns = np.full(panel.n_columns, -1, np.int32)
    dense_columns[indices] = np.arange(len(indices))
    dense = np.zeros((len(panel), len(indices)), panel.dtype)
    remainder = _allocate_panel(
        panel.stored_count, panel.dtype, np.zeros(len(panel) + 1, np.int64), panel.n_columns
    )
    _separate_values(
        *get_csr_arrays(panel),
        dense_columns,
        dense,
        remainder.values,
        remainder.indices,
        remainder.starts,
    )
    return dense, remainder


def _hstack_panels(spans_and_panels: list[tuple[slice, SparsePanel]]) -> SparsePanel:
    spans, panels = zip(*spans_and_panels, strict=True)
    if len(panels) == 1:
        return panels[0]
    starts = reduce(np.add, (panel.starts for panel in panels))
    starts -= starts[0]
    dtype = np.result_type(*(panel.dtype for panel in panels))
    out, cursors = (
        _allocate_panel(starts[-1], dtype, starts, spans[-1].stop - spans[0].start),
        starts[:-1].copy(),
    )
    for span, panel in spans_and_panels:
        _append_to_rows(
            *get_csr_arrays(panel), span.start - spans[0].start, out.values, out.indices, cursors
        )
    return out


def _allocate_panel(
    stored_count: int, dtype: np.dtype, starts: np.ndarray, column_count: int
) -> SparsePanel:
    return SparsePanel(
        np.empty(stored_count, dtype), np.empty(stored_count, np.int32), starts, column_count
    )


@kernel
def _sum_stored_weights(
    indices: np.ndarray, starts: np.ndarray, weights: np.ndarray, step: int, out: np.ndarray
) -> float:
    total = 0.0
    for r in range(0, len(starts) - 1, step):
        weight = weights[r] if len(weights) else 1.0
        total += weight
        for i in range(starts[r], starts[r + 1]):
            out[indices[i]] += weight
    return total


@kernel
def _separate_values(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    dense_columns: np.ndarray,
    dense: np.ndarray,
    out_values: np.ndarray,
    out_indices: np.ndarray,
    out_starts: np.ndarray,
) -> None:
    stored_count = 0
    for r in range(len(dense)):
        for i in range(starts[r], starts[r + 1]):
            column = dense_columns[indices[i]]
            if column >= 0:
                dense[r, column] = values[i]
            else:
                out_values[stored_count], out_indices[stored_count] = values[i], indices[i]
                stored_count += 1
        out_starts[r + 1] = stored_count


@kernel
def _append_to_rows(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    column_offset: int,
    out_values: np.ndarray,
    out_indices: np.ndarray,
    cursors: np.ndarray,
) -> None:
    """Write the values of row r from `cursors[r]` on, and advance that past them."""
    for r in range(len(cursors)):
        cursor = np.uint64(cursors[r])
        for i in range(starts[r], starts[r + 1]):
            out_values[cursor], out_indices[cursor] = values[i], indices[i] + column_offset
            cursor += np.uint64(1)
        cursors[r] = cursor
