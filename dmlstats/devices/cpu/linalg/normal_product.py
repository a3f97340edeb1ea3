"""Products of a table and of its transpose with a few vectors, one panel group at a time.

A panel group is a sparse panel, a float panel with long contiguous rows, or consecutive other ones.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from dmlstats.devices.arrays import allocate_aligned_zeros
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.linalg import sparse_matvec
from dmlstats.devices.cpu.loaders.dense_sparse_split import split_dense_sparse
from dmlstats.devices.cpu.loaders.tiles import allocate_tile, build_vector_layout, load_design
from dmlstats.devices.cpu.threads import limit_blas_to_one_thread
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.kernel_api.linalg import LinalgKernels

# Shorter rows waste vector lanes.
_MIN_ROW_LENGTH = 32
# With more vectors than this, BLAS's register blocking is worth the copies that it needs.
_MAX_IN_PLACE_VECTORS = 3
# A tile of this many rows and columns stays in the L2 cache.
_TILE_ROWS, _TILE_COLUMNS = 128, 512
_EMPTY_MATRIX = np.empty((0, 0))


class CpuNormalProductKernels(LinalgKernels):
    def multiply_transposed(
        self, columns: Columns, shift: np.ndarray, factors: Array
    ) -> np.ndarray:
        scores = np.require(factors, np.float64, ["C", "W"])
        out = allocate_aligned_zeros((len(shift), scores.shape[1]))
        for span, group in _iterate_panel_groups(columns):
            _multiply_fused(group, shift[span], None, None, scores, out[span])
        return out

    def compute_normal_product(
        self,
        columns: Columns,
        shift: np.ndarray,
        weights: Array | None,
        matrix: np.ndarray,
        bias: np.ndarray,
    ) -> np.ndarray:
        if not columns.n_rows:
            return np.zeros(matrix.shape)
        panels = columns.iterate_panels()
        if not any(shift[span].any() for span, panel in panels if isinstance(panel, SparsePanel)):
            return _compute_normal_product(columns, shift, weights, matrix, bias)
        # Correcting the sums for the shift would cancel in a column that is far from zero.
        dense, dense_indices, sparse, sparse_slice, sparse_shift = split_dense_sparse(
            columns, shift, weights, use_sample=True
        )
        product = _compute_normal_product(
            Columns((sparse, *dense.panels)), np.append(sparse_shift, shift[dense_indices]),
            weights, np.vstack([matrix[sparse_slice], matrix[dense_indices]]), bias,
        )  # fmt: skip
        out = np.empty(matrix.shape)
        out[sparse_slice], out[dense_indices] = np.split(product, [sparse.n_columns])
        return out

    def _take_panel_columns(self, panel: Array, indices: np.ndarray) -> Array:
        if isinstance(panel, SparsePanel):
            return SparsePanel.from_scipy(panel.to_scipy()[:, indices])
        if panel.flags.c_contiguous:  # Indexing would read one strided column at a time.
            return panel.take(indices, axis=1)
        return super()._take_panel_columns(panel, indices)


def _compute_normal_product(
    columns: Columns, shift: np.ndarray, weights: Array | None, matrix: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Read the widest panel group once, and each other one twice."""
    scores, out = (
        np.full((columns.n_rows, len(bias)), bias, np.float64),
        allocate_aligned_zeros(matrix.shape),
    )
    *other_groups, (widest_span, widest) = sorted(
        _iterate_panel_groups(columns), key=lambda pair: pair[1].n_columns
    )
    for span, group in other_groups:
        _multiply_fused(group, shift[span], matrix[span], None, scores, None)
    _multiply_fused(
        widest, shift[widest_span], matrix[widest_span], weights, scores, out[widest_span]
    )
    for span, group in other_groups:
        _multiply_fused(group, shift[span], None, None, scores, out[span])
    return out


def _iterate_panel_groups(columns: Columns) -> Iterator[tuple[slice, Columns]]:
    """Yield the column range and the panels of each group that is not empty."""

    def needs_separate_kernel(panel: Array) -> bool:
        return isinstance(panel, SparsePanel) or _has_long_rows(panel)

    first = 0
    for is_separate, neighbors in groupby(columns.panels, needs_separate_kernel):
        for panels in [(panel,) for panel in neighbors] if is_separate else [tuple(neighbors)]:
            group = Columns(panels)
            span = slice(first, first := first + group.n_columns)
            if group.n_rows and span.stop > span.start:
                yield span, group


def _multiply_fused(
    group: Columns,
    shift: np.ndarray,
    matrix: np.ndarray | None,
    weights: np.ndarray | None,
    scores: np.ndarray,
    out: np.ndarray | None,
) -> None:
    """With A = `group − shift`: `scores += A @ matrix`, `scores *= weights`, `out += A.T @ scores`.

    An operand of None skips its step. The steps run on a few rows at a time, so A is read once.
    """
    weights = as_read_only(weights, np.float64)
    if isinstance(group.panels[0], SparsePanel):
        sparse_matvec.multiply_fused(group.panels[0], shift, matrix, weights, scores, out)
    else:
        _multiply_dense(group, shift, matrix, weights, scores, out)


def _has_long_rows(panel: np.ndarray) -> bool:
    """Return whether each row is at least `_MIN_ROW_LENGTH` contiguous, aligned floats."""
    if panel.shape[1] < _MIN_ROW_LENGTH or panel.dtype.kind != "f":
        return False
    return panel.strides[1] == panel.itemsize and panel.flags.aligned


def _multiply_dense(
    columns: Columns,
    shift: np.ndarray,
    matrix: np.ndarray | None,
    weights: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray | None,
) -> None:
    """Do `_multiply_fused`: in place for long rows and few vectors, or by BLAS."""
    panel, shift = columns.panels[0], np.require(shift, np.float64, ["C", "W"])
    if not (_has_long_rows(panel) and scores.shape[1] <= _MAX_IN_PLACE_VECTORS):
        with limit_blas_to_one_thread():
            _multiply_tiles(columns, shift, matrix, weights, scores, out)
        return
    vectors = _EMPTY_MATRIX if matrix is None else np.require(matrix.T, np.float64, ["C", "W"])
    totals = _EMPTY_MATRIX if out is None else np.ascontiguousarray(out.T)
    _multiply_rows(panel, shift, vectors, weights, scores, totals)
    if out is not None and out.shape[1] > 1:
        out[:] = totals.T


def _multiply_tiles(
    columns: Columns,
    shift: np.ndarray,
    matrix: np.ndarray | None,
    weights: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray | None,
) -> None:
    dtype = np.dtype(np.float64) if matrix is None else matrix.dtype
    row_step, windows, load = _plan_tiles(columns, shift, dtype)
    for start in range(0, len(scores), row_step):
        rows = slice(start, min(start + row_step, len(scores)))
        for window in windows if matrix is not None else ():
            scores[rows] += (tile := load(rows, window)) @ matrix[window]  # type: ignore[index]
        if len(weights):
            scores[rows] *= weights[rows, None]
        factors = scores[rows].astype(dtype, copy=False)
        for window in windows if out is not None else ():
            if matrix is None or len(windows) > 1:
                tile = load(rows, window)
            out[window] += tile.T @ factors  # type: ignore[index]


def _plan_tiles(
    columns: Columns, shift: np.ndarray, dtype: np.dtype
) -> tuple[int, list[slice], Callable[[slice, slice], np.ndarray]]:
    """Return the rows per tile, the column windows, and a function that loads a shifted tile."""
    panel, column_count = columns.panels[0], len(shift)
    is_blas_operand = (
        len(columns.panels) == 1 and panel.dtype == dtype and panel.itemsize in panel.strides
    )
    is_in_place = is_blas_operand and not shift.any()
    step = min(column_count, 8 * _TILE_COLUMNS if is_in_place else _TILE_COLUMNS)
    row_step = min(len(panel), _TILE_ROWS * (8 if is_in_place else _TILE_COLUMNS // step))
    windows = [slice(j, min(j + step, column_count)) for j in range(0, column_count, step)]
    if is_in_place:
        return row_step, windows, lambda rows, window: panel[rows, window]
    tile, layout = allocate_tile(step + 1, row_step, dtype), columns.build_layout()
    layouts = {window.start: _slice_layout(layout, window) for window in windows}
    no_weights = build_vector_layout(None)

    def load_window(rows: slice, window: slice) -> np.ndarray:
        row_count = rows.stop - rows.start
        load_design(
            layouts[window.start], no_weights, rows.start, row_count, shift[window], 1.0, tile
        )
        return tile[: window.stop - window.start, :row_count].T

    return row_step, windows, load_window


def _slice_layout(layout: np.ndarray, window: slice) -> np.ndarray:
    """Return the layout of a window of the columns."""
    ends = layout[:, 3].cumsum()
    starts = ends - layout[:, 3]
    skipped = np.maximum(window.start - starts, 0)
    sliced = layout.copy()
    sliced[:, 0] += skipped * layout[:, 2]
    sliced[:, 3] = np.minimum(ends, window.stop) - starts - skipped
    return sliced[sliced[:, 3] > 0]


@kernel
def _multiply_rows(
    panel: np.ndarray,
    shift: np.ndarray,
    vectors: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Do `_multiply_fused` on contiguous rows in float64. `vectors` and `totals` are transposed.

    Four rows are processed together, which share each load of the operands and update of `totals`.
    """
    last = len(scores) - 1
    for r in range(0, last + 1, 4):
        # A row past the end is replaced by the last one, with a score of zero.
        row_count = min(4, last + 1 - r)
        row_a, row_b = get_row_pointer(panel, r), get_row_pointer(panel, min(r + 1, last))
        row_c, row_d = (
            get_row_pointer(panel, min(r + 2, last)),
            get_row_pointer(panel, min(r + 3, last)),
        )
        for k in range(scores.shape[1]):
            a = b = c = d = 0.0
            for j in range(vectors.shape[1]):
                a += (row_a[j] - shift[j]) * vectors[k, j]
                b += (row_b[j] - shift[j]) * vectors[k, j]
                c += (row_c[j] - shift[j]) * vectors[k, j]
                d += (row_d[j] - shift[j]) * vectors[k, j]
            for i in range(row_count):
                scores[r + i, k] += (a, b, c, d)[i]
                if len(weights):
                    scores[r + i, k] *= weights[r + i]
            a = scores[r, k]
            b = scores[r + 1, k] if row_count > 1 else 0.0
            c = scores[r + 2, k] if row_count > 2 else 0.0
            d = scores[r + 3, k] if row_count > 3 else 0.0
            for j in range(totals.shape[1]):
                center = shift[j]
                totals[k, j] += (
                    a * (row_a[j] - center)
                    + b * (row_b[j] - center)
                    + c * (row_c[j] - center)
                    + d * (row_d[j] - center)
                )
