"""Validation of CSR indices, which the sparse kernels do not bounds-check."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel

_CHUNK_ROWS = 128


@kernel
def inspect_indices(indices: np.ndarray, starts: np.ndarray) -> tuple[int, int, bool]:
    """Return the minimum and maximum index, and whether the indices ascend within each row.

    Descents are counted over a chunk of rows, which vectorizes. Those at row boundaries are then
    subtracted, while the chunk is still in the cache.
    """
    minimum = maximum = indices[0]
    descents, index_type = 0, indices.dtype.type
    for start in range(0, len(starts) - 1, _CHUNK_ROWS):
        bounds = starts[start : start + _CHUNK_ROWS + 1]
        first, chunk_descents = max(bounds[0], 1), index_type(0)
        later, earlier = indices[first : bounds[-1]], indices[first - 1 :]
        for i in range(len(later)):
            minimum, maximum = min(minimum, later[i]), max(maximum, later[i])
            chunk_descents = index_type(chunk_descents + (later[i] <= earlier[i]))
        descents += chunk_descents
        for row in range(len(bounds) - 1):
            first = bounds[row]
            if 0 < first < bounds[row + 1]:
                descents -= indices[first] <= indices[first - 1]
    return minimum, maximum, descents == 0
