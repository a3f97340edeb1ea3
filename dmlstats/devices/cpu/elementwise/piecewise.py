"""Piecewise functions of single features: the search for a value's interval, and the evaluation.

Each kernel takes flat float64 `values`, and for each one the index of its interval in tables that
have the intervals of all features. So one specialization serves dense and sparse input.
"""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel, ordered_kernel

# The searches of this many values advance together, so that their loads overlap.
_BATCH_SIZE = 256


@kernel
def write_intervals(
    edges: np.ndarray, features: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Write the flat index of the last of `edges[features[i]]` that is at most `values[i]`.

    Each row of `edges` is sorted. Its first element is never read, and counts as −∞, also for NaN.
    `out` is uint64, so that Numba emits no checks for negative indices.
    """
    flat_edges, edge_count = edges.ravel(), np.uint64(edges.shape[1])
    for start in range(0, len(values), _BATCH_SIZE):
        batch = range(np.uint64(start), np.uint64(min(start + _BATCH_SIZE, len(values))))
        for i in batch:
            out[i] = np.uint64(features[i]) * edge_count
        length = edges.shape[1]
        while length > 1:
            half = np.uint64(length >> 1)
            for i in batch:
                out[i] += half * np.uint64(flat_edges[out[i] + half] <= values[i])
            length -= length >> 1


@ordered_kernel
def interpolate_linearly(segments: np.ndarray, intervals: np.ndarray, values: np.ndarray) -> None:
    """Replace each value by the linear function of its interval. NaN stays.

    A row of `segments` has the left edge and the result exactly on it, then the limit of the result
    from the right, the width of the interval, and the change of the result over that width.
    """
    for i in range(len(values)):
        s = intervals[i]
        distance = values[i] - segments[s, 0]
        inside = segments[s, 2] + distance / segments[s, 3] * segments[s, 4]
        values[i] = segments[s, 1] if distance == 0 else inside


@ordered_kernel
def evaluate_polynomials(
    pieces: np.ndarray,
    coefficients: np.ndarray,
    columns: np.ndarray,
    intervals: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
    out_columns: np.ndarray,
    starts: np.ndarray,
    row_stride: int,
    column_stride: int,
) -> None:
    """Evaluate the polynomials of each value's interval. `values` is a column-major table, flat.

    Interval s has the polynomials `coefficients[s, k]`, highest power first, for the outputs
    `columns[s, k]` that are not negative. `pieces[s]` has the origin and the factor of their
    variable, and the lower limit of their results. NaN has no outputs.

    With a `row_stride`, results go to the zeroed table `out`. If not, they are CSR rows, in `out`,
    `out_columns` and `starts`. Either way, `starts` has one more element than there are rows.
    """
    row_count, order, stored_count = len(starts) - 1, coefficients.shape[2], 0
    for r in range(row_count):
        for i in range(np.uint64(r), np.uint64(len(values)), np.uint64(row_count)):
            s = intervals[i]
            x = (values[i] - pieces[s, 0]) * pieces[s, 1]
            for k in range(order):
                column = columns[s, k]
                if column < 0 or np.isnan(x):
                    continue
                result = 0.0
                for power in range(order):
                    result = result * x + coefficients[s, k, power]
                result = max(result, pieces[s, 2])
                if row_stride:
                    out[np.uint64(r * row_stride + column * column_stride)] = result
                else:
                    out[stored_count], out_columns[stored_count] = result, column
                    stored_count += 1
        starts[r + 1] = stored_count
