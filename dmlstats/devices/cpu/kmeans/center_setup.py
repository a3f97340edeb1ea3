"""The rounding and packing of centers. It runs in every iteration, where NumPy is too slow."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel, ordered_kernel, subroutine

# Between these magnitudes, squares neither overflow nor underflow in float32.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-10, 1e15
# Unshifted rows can be read in place. That is worth the two bits that a shift this small, relative
# to the points' widest spread, would save.
_SMALL_SHIFT = 4


@ordered_kernel
def round_points(points: np.ndarray, allow_float32: bool, shift: np.ndarray) -> bool:
    """Write the `shift` of `Centers`, and return whether their working dtype is float32.

    If so, both `shift` and `points − shift` are rounded to float32 values.
    """
    magnitude = spread = max_shift = 0.0
    for j in range(len(shift)):
        minimum = maximum = points[0, j]
        for k in range(len(points)):
            minimum, maximum = min(minimum, points[k, j]), max(maximum, points[k, j])
        middle = (minimum + maximum) / 2
        if maximum - minimum <= abs(middle) / 2:
            shift[j] = middle
        magnitude = max(magnitude, maximum - shift[j], shift[j] - minimum)
        spread, max_shift = max(spread, maximum - minimum), max(max_shift, abs(shift[j]))
    if max_shift <= _SMALL_SHIFT * spread:
        for j in range(len(shift)):
            shift[j] = 0
    if not (allow_float32 and _MIN_MAGNITUDE < magnitude < _MAX_MAGNITUDE):
        return False
    for k in range(len(points)):
        for j in range(len(shift)):
            shift[j] = np.float32(shift[j])
            points[k, j] = np.float32(points[k, j] - shift[j]) + shift[j]
    return True


@kernel
def can_use_scores(points: np.ndarray, shift: np.ndarray, precision: float) -> bool:
    """Return whether scores of relative `precision` can distinguish the two closest `points`."""
    center_count, column_count = points.shape
    max_squared_norm = squared_radius = 0.0
    for k in range(center_count):
        squared_norm = distance_to_first = 0.0
        for j in range(column_count):
            squared_norm += (points[k, j] - shift[j]) * (points[k, j] - shift[j])
            distance_to_first += (points[k, j] - points[0, j]) * (points[k, j] - points[0, j])
        max_squared_norm, squared_radius = (
            max(max_squared_norm, squared_norm),
            max(squared_radius, distance_to_first),
        )
    min_distance = precision * np.sqrt(max_squared_norm) * np.sqrt(squared_radius)
    for k in range(center_count):
        for other in range(k):
            distance = 0.0
            for j in range(column_count):
                distance += (points[k, j] - points[other, j]) * (points[k, j] - points[other, j])
            if distance <= min_distance:
                return False
    return True


@subroutine
def pack_centers(
    points: np.ndarray, column_count: int, depth: int, use_differences: bool, terms: np.ndarray
) -> None:
    """Fill the zeroed `terms[group]` with steps, each of `depth` columns of the group's centers.

    Step 0 has the constants, and the others the factors, of scores that rank centers like
    distances.
    With `use_differences`, the steps hold `points` instead, and `depth` must divide `column_count`.
    """
    step_count = -(-column_count // depth)
    step_length = terms.shape[1] // (1 + step_count)
    centers_per_group = step_length // depth
    for slot in range(len(terms) * centers_per_group):
        # Copies of the last center, with an infinite constant, pad its group.
        group, lane, k = (
            slot // centers_per_group,
            slot % centers_per_group * depth,
            min(slot, len(points) - 1),
        )
        constant = 0.0
        for step in range(step_count):
            # The last step overlaps the previous one, so that it is full.
            start = min(step * depth, column_count - depth)
            for j in range(step * depth, start + depth):
                # Scores relative to the first center's have small factors.
                value, first = np.float64(points[k, j]), np.float64(points[0, j])
                index = (1 + step) * step_length + lane + j - start
                terms[group, index] = value if use_differences else first - value
                constant += (value - first) * (value + first) / 2
        terms[group, lane] = np.inf if slot > k else 0 if use_differences else constant
