"""Sums of a target by category and fold."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel


def sum_targets(
    cells: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, out: np.ndarray
) -> None:
    """Add each row to `out[cells[r]]`, of shape (cells, sums).

    Integer `targets` are class indices, and the sums are each class's weight. For float64 ones, the
    sums are Σw, Σwy and Σwy².
    """
    is_class = targets.dtype.kind == "i"
    classes, values = (targets, None) if is_class else (None, targets)
    _add_targets(
        as_read_only(cells, np.intp), as_read_only(classes, np.intp),
        as_read_only(values, np.float64), as_read_only(weights, np.float64), out,
    )  # fmt: skip


@kernel
def _add_targets(
    cells: np.ndarray, classes: np.ndarray, values: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for r in range(len(cells)):
        cell, weight = np.uint64(cells[r]), weights[r] if len(weights) else 1.0
        if len(classes):
            out[cell, np.uint64(classes[r])] += weight
        else:
            out[cell, 0] += weight
            out[cell, 1] += weight * values[r]
            out[cell, 2] += weight * values[r] * values[r]
