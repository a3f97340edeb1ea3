"""Kernels for the sums that metrics need."""

import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.jit import kernel
from dmlstats.devices.cpu.linalg.affine import apply_affine
from dmlstats.devices.cpu.moments.power_sums import compute_shifted_sums
from dmlstats.devices.kernel_api.metrics import MetricKernels

# Temporary arrays of this length stay in the cache.
_CHUNK_ROWS = 2**17
# The kernel is compiled for each column type, which pays off only for long columns.
_MIN_KERNEL_ROWS = 2**15


class CpuMetricKernels(MetricKernels):
    def sum_errors(
        self,
        predictions: Columns,
        targets: Columns,
        weights: np.ndarray | None,
        squared: bool,
        shift: np.ndarray | None = None,
    ) -> np.ndarray:
        sums = np.zeros((1, targets.n_columns))
        for start in range(0, targets.n_rows, _CHUNK_ROWS):
            stop = start + _CHUNK_ROWS
            chunk_weights = None if weights is None else weights[start:stop]
            sides = (_list_columns(side.slice_rows(start, stop)) for side in (predictions, targets))
            for index, (predicted, target) in enumerate(zip(*sides, strict=True)):
                sums[0, index] += _sum_column_errors(predicted, target, chunk_weights, squared)
        if shift is None:
            return sums
        return np.concatenate([sums, compute_shifted_sums(targets, shift, weights)[:3]])

    def count_matches(
        self, first: np.ndarray, second: np.ndarray, weights: np.ndarray | None
    ) -> float:
        is_equal = first == second
        return float(np.count_nonzero(is_equal) if weights is None else (weights * is_equal).sum())

    def sum_log_probabilities(
        self,
        probabilities: Columns,
        classes: np.ndarray,
        weights: np.ndarray | None,
        epsilon: float,
    ) -> np.ndarray:
        column_count, values = probabilities.n_columns, probabilities.panels[0]
        if not len(values):
            return np.zeros(3)
        if len(probabilities.panels) > 1:
            values = _map_rows(probabilities, np.ones(column_count), np.zeros(column_count))
        if not 0 <= values.min() <= values.max() <= 1:
            return np.array([0.0, 0.0, 1.0])
        if column_count == 1:
            values = _map_rows(probabilities, np.array([[-1.0, 1.0]]), np.array([1.0, 0.0]))
            is_unnormalized = False
        else:
            excess = _map_rows(probabilities, np.ones((column_count, 1)), -np.ones(1))
            is_unnormalized = bool((abs(excess) > epsilon**0.5).any())
        selected = values[np.arange(len(values)), classes].astype(np.float64, copy=False)
        logs = np.log(np.clip(selected, epsilon, 1 - epsilon, out=selected), out=selected)
        return np.array([(logs if weights is None else logs * weights).sum(), is_unnormalized, 0])


def _list_columns(columns: Columns) -> list[np.ndarray]:
    return [column for panel in columns.to_dense().panels for column in panel.T]


def _map_rows(columns: Columns, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out = np.empty((columns.n_rows, len(bias)), order="F")
    apply_affine(columns, np.zeros(columns.n_columns), matrix, bias, out)
    return out


def _sum_column_errors(
    predicted: np.ndarray, target: np.ndarray, weights: np.ndarray | None, squared: bool
) -> float:
    is_floating = predicted.dtype.kind == target.dtype.kind == "f"
    if weights is None and len(target) >= _MIN_KERNEL_ROWS and is_floating:
        return _sum_unweighted_errors(predicted, target, squared)
    errors = np.subtract(predicted, target, dtype=np.float64)
    (np.square if squared else np.absolute)(errors, out=errors)
    if weights is not None:
        errors *= weights
    return float(errors.sum())


@kernel
def _sum_unweighted_errors(predicted: np.ndarray, target: np.ndarray, squared: bool) -> float:
    """Sum in float64 and in place: two columns are too few to be worth a tile."""
    total = 0.0
    for row in range(len(target)):
        error = np.float64(predicted[row]) - np.float64(target[row])
        total += error * error if squared else abs(error)
    return total
