"""Row-wise argmax and softmax of class scores."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import ordered_kernel, subroutine
from dmlstats.devices.cpu.codegen.vector_math import exponentiate
from dmlstats.devices.cpu.linalg.affine import flatten_output

# The rows processed together, so that vectors run along them and they stay in the cache.
_CHUNK_ROWS = 256


def write_argmax(scores: np.ndarray, out: np.ndarray) -> None:
    """Write the index of each row's first maximum. `scores` is F-contiguous."""
    _write_argmax(scores.T.ravel(), len(out), *flatten_output(out)[:2])


def write_softmax(scores: np.ndarray, out: np.ndarray) -> None:
    """Write the softmax of each row. The F-contiguous `scores` are overwritten."""
    write = _write_binary_softmax if scores.shape[1] == 1 else _write_softmax
    write(scores.T.ravel(), len(out), *flatten_output(out))


@ordered_kernel
def _write_argmax(scores: np.ndarray, total_rows: int, out: np.ndarray, row_step: int) -> None:
    max_scores, best = np.empty(_CHUNK_ROWS), np.empty(_CHUNK_ROWS, np.int64)
    for start in range(0, total_rows, _CHUNK_ROWS):
        row_count = min(_CHUNK_ROWS, total_rows - start)
        for r in range(row_count):
            max_scores[r], best[r] = -np.inf, 0
        for k in range(len(scores) // total_rows):
            column = scores[k * total_rows + start :]
            for r in range(row_count):
                is_greater = column[r] > max_scores[r]
                max_scores[r], best[r] = (
                    column[r] if is_greater else max_scores[r],
                    k if is_greater else best[r],
                )
        for r in range(row_count):
            out[np.uint64((start + r) * row_step)] = best[r]


@ordered_kernel
def _write_softmax(
    scores: np.ndarray, total_rows: int, out: np.ndarray, row_step: int, column_step: int
) -> None:
    class_count, max_scores, total = (
        len(scores) // total_rows,
        np.empty(_CHUNK_ROWS),
        np.empty(_CHUNK_ROWS),
    )
    for start in range(0, total_rows, _CHUNK_ROWS):
        row_count = min(_CHUNK_ROWS, total_rows - start)
        for r in range(row_count):
            max_scores[r], total[r] = -np.inf, 0.0
        for k in range(class_count):
            column = scores[k * total_rows + start :]
            for r in range(row_count):
                max_scores[r] = column[r] if column[r] > max_scores[r] else max_scores[r]
        for k in range(class_count):
            column = scores[k * total_rows + start :][:row_count]
            for r in range(row_count):
                column[r] = (column[r] - max_scores[r]) / 4
            exponentiate(column)
            for r in range(row_count):
                column[r] = _raise_to_fourth(column[r])
                total[r] += column[r]
        for r in range(row_count):
            total[r] = 1 / total[r]
        for k in range(class_count):
            column, first = scores[k * total_rows + start :], start * row_step + k * column_step
            for r in range(row_count):
                out[np.uint64(first + r * row_step)] = column[r] * total[r]


@ordered_kernel
def _write_binary_softmax(
    scores: np.ndarray, total_rows: int, out: np.ndarray, row_step: int, column_step: int
) -> None:
    """Write the probabilities of two classes, given the log-odds of the second."""
    negatives, positives = np.empty(_CHUNK_ROWS), np.empty(_CHUNK_ROWS)
    for start in range(0, total_rows, _CHUNK_ROWS):
        row_count, column = min(_CHUNK_ROWS, total_rows - start), scores[start:]
        for r in range(row_count):
            negatives[r] = -abs(column[r]) / 4
        exponentiate(negatives[:row_count])
        for r in range(row_count):
            low = _raise_to_fourth(negatives[r])
            high = 1 / (1 + low)
            is_positive = column[r] > 0
            negatives[r], positives[r] = (
                (low * high if is_positive else high),
                (high if is_positive else low * high),
            )
        for r in range(row_count):
            index = np.uint64((start + r) * row_step)
            out[index], out[index + np.uint64(column_step)] = negatives[r], positives[r]


@subroutine
def _raise_to_fourth(value: float) -> float:
    """Return `value ** 4`. From exp(x / 4), this reaches the subnormals that `exponentiate`
    clips."""
    return (value * value) * (value * value)
