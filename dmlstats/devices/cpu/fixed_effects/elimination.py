"""The product with the Schur complement's low-rank term, in one read of a pair table."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import ordered_kernel

# The kernel keeps the sums of this many columns in registers.
COLUMN_MULTIPLE = 4


# Reordered sums would be vectorized with gathers, which are slow for rows this short.
@ordered_kernel
def subtract_eliminated(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    row_weights: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Subtract `N.T @ (N @ vectors / row_weights)` from `out`, for some rows N of a CSR matrix.

    The column count of `vectors` is a multiple of `COLUMN_MULTIPLE`.
    """
    width, source, target = np.uint64(vectors.shape[1]), vectors.reshape(-1), out.reshape(-1)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for row in range(len(row_weights)):
        start, stop, factor = (
            np.uint64(starts[row]),
            np.uint64(starts[row + 1]),
            1 / row_weights[row],
        )
        for column in range(0, vectors.shape[1], COLUMN_MULTIPLE):
            a = b = c = d = 0.0
            for i in range(start, stop):
                j, value = np.uint32(indices[i]) * width + np.uint64(column), values[i]
                a += value * source[j]
                b += value * source[j + one]
                c += value * source[j + two]
                d += value * source[j + three]
            a, b, c, d = a * factor, b * factor, c * factor, d * factor
            for i in range(start, stop):
                j, value = np.uint32(indices[i]) * width + np.uint64(column), values[i]
                target[j] -= value * a
                target[j + one] -= value * b
                target[j + two] -= value * c
                target[j + three] -= value * d
