"""K-means assignment for tables with sparse panels, in float64."""

from typing import Any

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.cpu.linalg.sparse_matvec import add_row_product
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays, split_dense_sparse
from dmlstats.devices.cpu.moments.sparse_sums import add_sparse_totals
from dmlstats.devices.kernel_api.kmeans import AssignmentSums, Centers

# The distances of a chunk of rows stay in the L2 cache.
_CHUNK_ELEMENTS = 2**15
# Relatively smaller distances are rounding error: a row that equals a center must be at distance 0.
_ZERO_TOLERANCE = 2e-15


class MixedDistances:
    """The distances from a table with sparse panels to `centers`: sparse plus dense columns."""

    def __init__(self, device: Any, columns: Columns, centers: Centers) -> None:
        self.device = device
        split = split_dense_sparse(columns, centers.shift, use_sample=True)
        self.dense, self.dense_indices, self.sparse, self.sparse_slice, _ = split
        self.sparse_centers = as_read_only(centers.transposed[self.sparse_slice])
        if self.dense.panels:
            self.dense_centers = Centers.from_points(centers.points[:, self.dense_indices])
            self.squared_norms = np.square(np.delete(centers.points, self.dense_indices, 1)).sum(
                axis=1
            )
        else:
            self.squared_norms = centers.squared_norms

    def compute_range(self, start: int, stop: int) -> np.ndarray:
        """Return the squared distances of the rows from `start` to `stop`."""
        out = np.empty((stop - start, len(self.squared_norms)))
        csr = get_csr_arrays(self.sparse[start:stop])
        _write_distances(*csr, self.sparse_centers, self.squared_norms, out)
        if self.dense.panels:
            out += self.device.compute_center_distances(
                self.dense.slice_rows(start, stop), self.dense_centers
            )
        return out


def assign_sparse_rows(
    device: Any,
    columns: Columns,
    centers: Centers,
    weights: np.ndarray | None,
    labels: np.ndarray | None,
    distances: np.ndarray | None,
) -> AssignmentSums:
    """Do `Device.assign_and_sum`."""
    table, total_rows, center_count = (
        MixedDistances(device, columns, centers),
        columns.n_rows,
        len(centers.points),
    )
    labels = np.empty(total_rows, np.int32) if labels is None else labels
    distances = np.empty(total_rows) if distances is None else distances
    weights = as_read_only(np.ones(total_rows) if weights is None else weights, np.float64)
    step = max(1, _CHUNK_ELEMENTS // center_count)
    for start in range(0, total_rows, step):
        chunk = table.compute_range(start, min(start + step, total_rows))
        nearest = labels[start : start + step] = chunk.argmin(axis=1)
        distances[start : start + step] = chunk[np.arange(len(chunk)), nearest]
    weight_sums = np.bincount(labels, weights, center_count).astype(np.float64)
    residual = centers.points * -weight_sums[:, None]
    add_sparse_totals(table.sparse, weights, labels, residual, table.sparse_slice.start)
    if table.dense.panels:
        origin = table.dense_centers.points
        sums = device.compute_grouped_sums(table.dense, labels, center_count, weights, origin)
        residual[:, table.dense_indices] = sums[2]
    return AssignmentSums(weight_sums, residual, float(np.einsum("r,r", weights, distances)))


@kernel
def _write_distances(
    values: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    transposed_centers: np.ndarray,
    squared_norms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out[r, k]` to the squared distance, from the squared norms and the dot product.

    All the centers' values for a column are contiguous, so a stored value reads few cache lines.
    """
    products = np.zeros((1, transposed_centers.shape[1]))
    for r in range(len(out)):
        add_row_product(
            values, indices, starts, r, transposed_centers, get_row_pointer(products, 0)
        )
        row_norm = 0.0
        for i in range(starts[r], starts[r + 1]):
            row_norm += np.float64(values[i]) * np.float64(values[i])
        for k in range(len(squared_norms)):
            distance, products[0, k] = row_norm + squared_norms[k] - 2 * products[0, k], 0
            out[r, k] = 0 if -np.inf < distance < _ZERO_TOLERANCE * squared_norms[k] else distance
