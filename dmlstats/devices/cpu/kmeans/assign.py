"""The k-means step: assign rows to centers and sum their residuals, in one read."""

from functools import lru_cache

import numpy as np
from numba import carray

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import VECTOR_BYTES, as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import CACHE_LINE, cast_pointer, prefetch
from dmlstats.devices.cpu.kmeans.assign_simd import (
    BATCH_ROWS,
    BLOCK_ROWS,
    DISTANCE,
    GROUP_VECTORS,
    LABEL,
    SECOND,
    WEIGHT,
    add_residuals,
    copy_vectors,
    transpose_to_rows,
    update_nearest,
)
from dmlstats.devices.cpu.kmeans.center_setup import can_use_scores, pack_centers
from dmlstats.devices.cpu.kmeans.margins import estimate_score_error, move_row, write_margins
from dmlstats.devices.cpu.kmeans.sparse_assign import MixedDistances, assign_sparse_rows
from dmlstats.devices.cpu.linalg.distances import write_distances
from dmlstats.devices.cpu.loaders.in_place import INT32, INT64
from dmlstats.devices.cpu.loaders.tiles import (
    ROW_MULTIPLE,
    find_column_addresses,
    get_tile_capacity,
    load_tile,
)
from dmlstats.devices.kernel_api.kmeans import AssignmentSums, Centers, KMeansKernels

# A tile that has to be loaded, and the next one, stay in the L2 cache.
_MIN_ROWS, _MAX_ROWS, _TILE_BYTES = 2 * ROW_MULTIPLE, 6 * ROW_MULTIPLE, 96 * 1024
# A center's sums are flushed to float64 after about this many rows, which bounds their rounding.
_ROWS_PER_FLUSH = 24
# Finding the minimum of a group's scores costs about as much as this many column steps.
_ARGMIN_COST_STEPS = 5
# By item size. Dot-product scores replace differences if their rounding error is at most the
# square root of the machine epsilon, relative to the squared distance of the closest two centers.
_SCORE_PRECISION = {4: 2**-11.5, 8: 2**-26.0}
# That check costs as much as assigning a few rows for each center.
_MIN_ROWS_PER_CENTER = 16
_NO_INTEGERS, _NO_FLOATS = np.empty(0, np.int32), np.empty(0)


class CpuKMeansKernels(KMeansKernels):
    def assign_and_sum(
        self,
        columns: Columns,
        centers: Centers,
        weights: np.ndarray | None,
        labels: np.ndarray | None = None,
        distances: np.ndarray | None = None,
    ) -> AssignmentSums:
        if columns.is_sparse:
            return assign_sparse_rows(self, columns, centers, weights, labels, distances)
        return assign_dense_rows(columns, centers, weights, labels, distances)[0]

    def compute_center_distances(self, columns: Columns, centers: Centers) -> np.ndarray:
        if columns.is_sparse:
            return MixedDistances(self, columns, centers).compute_range(0, columns.n_rows)
        out = np.empty((len(centers.points), columns.n_rows), centers.dtype)
        write_distances(columns, centers.shift, [centers.shifted], out)
        return out.T


def assign_dense_rows(
    columns: Columns,
    centers: Centers,
    weights: np.ndarray | None,
    labels: np.ndarray | None = None,
    distances: np.ndarray | None = None,
    margins: np.ndarray = _NO_FLOATS,
    indices: np.ndarray = _NO_INTEGERS,
) -> tuple[AssignmentSums, np.ndarray]:
    """Do `Device.assign_and_sum`. With `margins`, also return each cluster's inertia.

    The float64 `margins` receive a lower bound on the distance to the second nearest center minus
    that to the nearest. If the ascending int32 `indices` are not empty, only those rows are read,
    and `labels` must hold their previous centers. The clusters' sums are then the changes that the
    new labels cause, and the total inertia is that of the rows read.
    """
    (center_count, column_count), dtype = centers.points.shape, centers.dtype
    layout, total_rows = columns.build_layout(), columns.n_rows
    use_differences = total_rows < _MIN_ROWS_PER_CENTER * center_count or not can_use_scores(
        centers.points, centers.shift, _SCORE_PRECISION[dtype.itemsize]
    )
    depth, padded_columns, workspace_length, shapes = _plan_workspace(
        center_count,
        column_count,
        dtype.itemsize,
        use_differences,
        _is_row_major(columns, layout, dtype),
    )
    weight_sums, inertias = np.zeros(center_count), np.zeros(center_count)
    residual = np.zeros((center_count, padded_columns))
    errors = estimate_score_error(centers, use_differences) if len(margins) else (0.0, 0.0, 0.0)
    inertia = _assign_and_sum(
        layout, total_rows, indices, centers.points, centers.shift,
        as_read_only(weights, np.float64), use_differences, depth, errors,
        np.zeros(workspace_length, dtype), shapes, weight_sums, residual, inertias,
        _NO_INTEGERS if labels is None else labels, _NO_FLOATS if distances is None else distances,
        margins,
    )  # fmt: skip
    return AssignmentSums(weight_sums, residual[:, :column_count], inertia), inertias


def _is_row_major(columns: Columns, layout: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether rows are contiguous, at ascending addresses, in `dtype`, int64 or int32."""
    (_, row_stride, column_stride, _, dtype_code), panel = layout[0].tolist(), columns.panels[0]
    is_readable = (panel.dtype == dtype or dtype_code in (INT64, INT32)) and panel.flags.aligned
    return len(layout) == 1 and is_readable and column_stride == panel.itemsize <= row_stride


@lru_cache
def _plan_workspace(
    center_count: int, column_count: int, item_size: int, use_differences: bool, is_row_major: bool
) -> tuple[int, int, int, np.ndarray]:
    """Return the cheapest depth, the padded column count, and the workspace's length and shapes."""
    lane_count, candidates = VECTOR_BYTES // item_size, []
    for depth in (2**power for power in range(min(lane_count, column_count).bit_length())):
        if not (use_differences and column_count % depth):
            group_count = -(-center_count * depth // (GROUP_VECTORS * lane_count))
            step_count = -(-column_count // depth)
            candidates.append(
                (group_count * (step_count + _ARGMIN_COST_STEPS), depth, group_count, step_count)
            )
    _, depth, group_count, step_count = min(candidates)
    padded_columns = column_count + -column_count % lane_count
    cached_rows = _TILE_BYTES // (padded_columns * item_size) // ROW_MULTIPLE * ROW_MULTIPLE
    capacity = _MAX_ROWS if is_row_major else min(max(cached_rows, _MIN_ROWS), _MAX_ROWS)
    pitch = capacity + CACHE_LINE // item_size
    # `results` separates `points` from `sums`: an offset of whole pages would alias their loads.
    points = sums = center_count, padded_columns
    results, batch = (4, pitch), (BATCH_ROWS, padded_columns)
    tile = 0 if is_row_major else column_count, pitch
    terms = group_count, (1 + step_count) * GROUP_VECTORS * lane_count
    shapes = np.array([points, results, sums, batch, tile, terms, (1, padded_columns), batch])
    return depth, padded_columns, int(shapes.prod(axis=1).sum()) + lane_count, shapes


@subroutine
def _get_view(workspace: np.ndarray, shapes: np.ndarray, index: int) -> np.ndarray:
    """Return the aligned array of `shapes[index]`. Python would be slow for small blocks."""
    address = np.int64(workspace.ctypes.data)
    address += -address % VECTOR_BYTES
    for earlier in range(index):
        address += shapes[earlier, 0] * shapes[earlier, 1] * workspace.itemsize
    return carray(cast_pointer(address, workspace.dtype.type), (shapes[index, 0], shapes[index, 1]))


@kernel
def _assign_and_sum(
    layout: np.ndarray,
    total_rows: int,
    indices: np.ndarray,
    centers: np.ndarray,
    shift: np.ndarray,
    weights: np.ndarray,
    use_differences: bool,
    depth: int,
    errors: tuple[float, float, float],
    workspace: np.ndarray,
    shapes: np.ndarray,
    weight_sums: np.ndarray,
    residual: np.ndarray,
    inertias: np.ndarray,
    labels: np.ndarray,
    distances: np.ndarray,
    margins: np.ndarray,
) -> float:
    """Do `assign_dense_rows` one tile at a time, and return the inertia.

    Only a few rows' differences from their centers are summed in the working dtype. So the sums
    and the inertia stay accurate for any distance between the clusters.

    `tile` has no columns if the table is row-major. Its rows are then read in place, unless they
    need a conversion or a vector could read past the end, and are copied to `batch`. Other tables
    are transposed to `window`: directly from contiguous columns of the working dtype, and otherwise
    through `tile`. Selected rows come from several windows, so they are copied on to `batch`.
    """
    zero = np.int64(0)  # Numba would compile `_get_view` again for each constant.
    points, results = _get_view(workspace, shapes, zero), _get_view(workspace, shapes, zero + 1)
    sums, batch = _get_view(workspace, shapes, zero + 2), _get_view(workspace, shapes, zero + 3)
    tile, terms = _get_view(workspace, shapes, zero + 4), _get_view(workspace, shapes, zero + 5)
    offsets, window = (
        _get_view(workspace, shapes, zero + 6)[0],
        _get_view(workspace, shapes, zero + 7),
    )
    column_count, capacity, item_size = len(shift), get_tile_capacity(results), points.itemsize
    is_row_major, is_update, dtype_code = len(tile) == 0, len(indices) > 0, layout[0, 4]
    selected_count = len(indices) if is_update else total_rows
    inertia, weight_unit = 0.0, 1.0
    row_weights, nearest = np.empty(capacity), np.empty(capacity, np.uint32)
    flush_interval = BATCH_ROWS * max(2, _ROWS_PER_FLUSH * len(points) // BATCH_ROWS)
    # The rows' numbers and addresses, with those of the rows to prefetch after the tile's end.
    rows = np.empty(capacity + 2 * BATCH_ROWS, np.int64)
    sources = np.empty(len(rows), np.int64)
    addresses, prefetch_addresses = (
        np.empty(batch.shape[1], np.int64),
        np.empty(column_count, np.int64),
    )
    last_in_place = total_rows - VECTOR_BYTES // item_size - 1 if dtype_code < INT64 else -1
    base, stride = (
        (layout[0, 0], layout[0, 1]) if is_row_major else (np.int64(window.ctypes.data), 0)
    )
    # A few selected rows do not justify the prefetch of every row.
    prefetch_count = 0 if is_row_major or selected_count * BATCH_ROWS < total_rows else column_count
    tile_start, window_start, prefetched = -capacity, -BATCH_ROWS, 0
    for j in range(column_count):
        offsets[j] = shift[j]
        last_in_place = -1 if shift[j] else last_in_place
    for k in range(len(points)):
        for j in range(column_count):
            points[k, j] = centers[k, j] - shift[j]
    pack_centers(points, column_count, depth, use_differences, terms)
    for start in range(0, selected_count, capacity):
        row_count = min(capacity, selected_count - start)
        for r in range(len(rows)):
            rows[r] = min(start + r, selected_count - 1)
        for r in range(len(rows) if is_update else 0):
            rows[r] = indices[np.uint64(rows[r])]
        for r in range(len(rows)):
            sources[r] = base + rows[r] * stride
        if len(weights):
            weight_unit = 1e-300  # Divided by their maximum, any weights fit the working dtype.
            for r in range(row_count):
                row_weights[r] = weights[np.uint64(rows[r])]
                weight_unit = max(weight_unit, row_weights[r])
        for r in range(np.uint64(row_count if len(weights) else 0), np.uint64(capacity)):
            row_weights[r] = r < row_count
        for r in range(capacity):
            results[DISTANCE, r], results[LABEL, r], results[SECOND, r] = np.inf, 0, np.inf
            results[WEIGHT, r] = row_weights[r] * (1 / weight_unit)
        for batch_start in range(0, row_count, BATCH_ROWS):
            batch_stop, first = min(batch_start + BATCH_ROWS, row_count), np.uint64(batch_start)
            if not is_row_major or rows[batch_stop - 1] > last_in_place:
                for a in range(np.uint64(BATCH_ROWS)):
                    row, target = (
                        rows[first + a],
                        np.int64(batch.ctypes.data) + np.int64(a) * batch.strides[0],
                    )
                    if is_row_major:
                        _copy_row(sources[first + a], dtype_code, column_count, offsets, target)
                        sources[first + a] = target
                        continue
                    if row >= tile_start + capacity:
                        tile_start, prefetched = row - row % capacity, 0
                        tile_rows = min(capacity, total_rows - tile_start)
                        _locate_columns(
                            layout, tile_start, tile_rows, shift, tile, addresses, offsets
                        )
                        find_column_addresses(
                            layout, tile_start + capacity, capacity, prefetch_addresses
                        )
                    if row >= window_start + BATCH_ROWS:
                        window_start = row - row % BATCH_ROWS
                        transpose_to_rows(addresses, window_start - tile_start, offsets, window)
                    source = base + (row - window_start) * window.strides[0]
                    if is_update:
                        copy_vectors(source, target, window.strides[0])
                    sources[first + a] = target if is_update else source
            for group in range(len(terms)):
                for r in range(batch_start, batch_stop, BLOCK_ROWS):
                    # The prefetches of the next tile or batch are spaced over the arithmetic.
                    due = (
                        0
                        if group
                        else prefetch_count * (rows[np.uint64(r)] - tile_start + BLOCK_ROWS)
                    )
                    while prefetched * capacity < due and prefetched < column_count:
                        for line in range(0, capacity * item_size, CACHE_LINE):
                            prefetch(prefetch_addresses[prefetched] + line)
                        prefetched += 1
                    upcoming = np.uint32(group * BATCH_ROWS + r - batch_start) // np.uint32(
                        len(terms)
                    )
                    update_nearest(
                        sources, column_count, terms, group, depth, use_differences, results, r,
                        batch_start + BATCH_ROWS + upcoming,
                    )  # fmt: skip
            for r in range(first, first + np.uint64(BATCH_ROWS)):
                nearest[r] = np.int32(results[LABEL, r])
                results[SECOND, r] -= results[DISTANCE, r]
            for r in range(batch_start, batch_stop, BLOCK_ROWS):
                if is_update:
                    add_residuals(
                        sources,
                        column_count,
                        points,
                        sums,
                        results,
                        nearest,
                        row_weights,
                        weight_sums,
                        r,
                        False,
                    )
                else:
                    add_residuals(
                        sources,
                        column_count,
                        points,
                        sums,
                        results,
                        nearest,
                        row_weights,
                        weight_sums,
                        r,
                        True,
                    )
            if is_update:
                for r in range(first, np.uint64(batch_stop)):
                    previous = np.uint32(labels[np.uint64(rows[r])])
                    if previous != nearest[r]:
                        move_row(
                            sources[r], row_weights[r], previous, nearest[r], points, column_count,
                            weight_sums, residual, inertias,
                        )  # fmt: skip
            elif batch_stop == row_count or batch_stop % flush_interval == 0:
                _flush_sums(sums, weight_unit, residual)
        for r in range(row_count):
            inertia += row_weights[r] * results[DISTANCE, r]
        for r in range(row_count if len(labels) else 0):
            labels[np.uint64(rows[r])] = nearest[r]
        for r in range(row_count if len(distances) else 0):
            distances[np.uint64(start + r)] = results[DISTANCE, r]
        if len(margins):
            write_margins(results, row_count, use_differences, errors, rows, margins)
            for r in range(0 if is_update else row_count):
                inertias[nearest[r]] += row_weights[r] * results[DISTANCE, r]
    return inertia


@subroutine
def _copy_row(
    source: int, dtype_code: int, column_count: int, offsets: np.ndarray, target: int
) -> None:
    out = cast_pointer(target, offsets.dtype.type)
    for j in range(column_count if dtype_code < INT64 else 0):
        out[j] = cast_pointer(source, offsets.dtype.type)[j] - offsets[j]
    for j in range(column_count if dtype_code == INT64 else 0):
        out[j] = cast_pointer(source, np.int64)[j] - offsets[j]
    for j in range(column_count if dtype_code == INT32 else 0):
        out[j] = cast_pointer(source, np.int32)[j] - offsets[j]


@subroutine
def _locate_columns(
    layout: np.ndarray,
    start: int,
    row_count: int,
    shift: np.ndarray,
    tile: np.ndarray,
    addresses: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Set `addresses` to the table's columns if they are contiguous, or else to a loaded `tile`."""
    is_in_place, item_size = row_count % BATCH_ROWS == 0, tile.itemsize
    for panel in range(len(layout)):
        is_in_place &= (
            layout[panel, 4] == item_size // 8 and layout[panel, 1] == item_size <= layout[panel, 2]
        )
    if is_in_place:
        find_column_addresses(layout, start, row_count, addresses)
    else:
        load_tile(layout, start, row_count, shift, 1.0, tile)
        for j in range(len(shift)):
            addresses[j], offsets[j] = np.int64(tile.ctypes.data) + j * tile.strides[0], 0
    for j in range(len(shift), len(addresses)):
        addresses[j] = addresses[0]


@subroutine
def _flush_sums(sums: np.ndarray, weight_unit: float, residual: np.ndarray) -> None:
    source = cast_pointer(sums.ctypes.data, sums.dtype.type)
    target = cast_pointer(residual.ctypes.data, np.float64)
    for i in range(residual.size):
        target[i] += weight_unit * source[i]
        source[i] = 0
