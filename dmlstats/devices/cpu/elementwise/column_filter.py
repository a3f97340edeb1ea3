"""The selection of some columns of sparse rows."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel
from dmlstats.devices.cpu.loaders.dense_sparse_split import get_csr_arrays
from dmlstats.devices.csr_view import SparsePanel


def filter_columns(panel: SparsePanel, is_selected: np.ndarray) -> SparsePanel:
    """Return the columns of the mask `is_selected`, in their order."""
    values, indices, starts = get_csr_arrays(panel)
    new_indices = np.where(is_selected, is_selected.cumsum(dtype=np.int32) - 1, np.int32(-1))
    # Untouched pages of this array take no memory.
    positions = np.empty(int(starts[-1] - starts[0]) + 1, np.intp)
    new_starts = np.zeros(len(starts), np.int64)
    _find_selected(indices, starts, new_indices, positions, new_starts)
    positions = positions[: new_starts[-1]]
    return SparsePanel(
        values[positions], new_indices[indices[positions]], new_starts, int(is_selected.sum())
    )


@kernel
def _find_selected(
    indices: np.ndarray,
    starts: np.ndarray,
    new_indices: np.ndarray,
    positions: np.ndarray,
    new_starts: np.ndarray,
) -> None:
    """Every position is written, and only a selected one advances the end, so nothing branches."""
    count = np.uint64(0)
    for r in range(len(starts) - 1):
        for i in range(starts[r], starts[r + 1]):
            positions[count] = i
            count += np.uint64(new_indices[indices[i]] >= 0)
        new_starts[r + 1] = count
