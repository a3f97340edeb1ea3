"""The per-row steps of k-means with distance bounds.

A row's margin is a lower bound on the distance to its second nearest center minus that to its
nearest. Its label cannot change while the margin is positive.
"""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import cast_pointer, get_row_pointer
from dmlstats.devices.cpu.kmeans.assign_simd import DISTANCE, SECOND
from dmlstats.devices.kernel_api.kmeans import Centers


def estimate_score_error(centers: Centers, use_differences: bool) -> tuple[float, float, float]:
    """Return the relative error of a squared distance, and two terms of the error of the scores.

    For a row at distance d from its center, that error is the second result × (d + the third).
    """
    points = centers.points
    relative = float(np.finfo(centers.dtype).eps * (4 + 2 * np.sqrt(points.shape[1])))
    if use_differences:
        return relative, 0.0, 0.0
    radius, max_norm = (
        np.linalg.norm(points - o, axis=1).max() for o in (points[0], centers.shift)
    )
    return relative, float(4 * relative * radius), float(2 * max_norm)


@subroutine
def write_margins(
    results: np.ndarray,
    row_count: int,
    use_differences: bool,
    errors: tuple[float, float, float],
    rows: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Set `margins[rows]` from the squared distances, and the gaps in `results[SECOND]`."""
    convert = results.dtype.type
    lower, upper = convert(1 - errors[0]), convert(1 + errors[0])
    score_error, norm = convert(errors[1]), convert(errors[2])
    gap_factor = convert(1 if use_differences else 2)  # A score is half of a squared distance.
    squares, gaps = get_row_pointer(results, DISTANCE), get_row_pointer(results, SECOND)
    for r in range(row_count):
        distance = np.sqrt(squares[r])
        second = (squares[r] + gap_factor * gaps[r]) * lower - score_error * (distance + norm)
        # A square that overflows, or is negative, gives no bound.
        gaps[r] = np.sqrt(second) - distance * upper if 0 < second < np.inf else convert(0)
    for r in range(row_count):
        margins[np.uint64(rows[r])] = gaps[r]


@subroutine
def move_row(
    address: int,
    weight: float,
    source: int,
    target: int,
    points: np.ndarray,
    column_count: int,
    weight_sums: np.ndarray,
    residual: np.ndarray,
    inertias: np.ndarray,
) -> None:
    """Move the row at `address` from the sums of cluster `source` to those of `target`."""
    row = cast_pointer(address, points.dtype.type)
    for k, signed_weight in ((source, -weight), (target, weight)):
        center, sums, square = get_row_pointer(points, k), get_row_pointer(residual, k), 0.0
        for j in range(column_count):
            difference = np.float64(row[j] - center[j])
            sums[j] += signed_weight * difference
            square += difference * difference
        weight_sums[k] += signed_weight
        inertias[k] += signed_weight * square


@kernel
def reduce_margins(
    labels: np.ndarray, reductions: np.ndarray, margins: np.ndarray, indices: np.ndarray
) -> np.int64:
    """Subtract `reductions[labels]` from `margins`, and list the rows that have none left.

    Returns the number of `indices` that were written.
    """
    index_count = np.uint64(0)
    for r in range(len(margins)):
        margin = margins[r] - reductions[np.uint32(labels[r])]
        margins[r], indices[index_count] = margin, r
        index_count += np.uint64(margin <= 0)
    return np.int64(index_count)
