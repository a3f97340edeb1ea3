"""NumPy's nine definitions of a quantile, as the ranks of two values and a fraction between them.

A rank is an amount of weight: it selects the value at which the cumulative weight exceeds it.
"""

import numpy as np

# The constants α and β of each method that interpolates, from Hyndman and Fan (1996).
_PLOTTING_CONSTANTS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "linear": (1, 1),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_STEP_METHODS = "inverted_cdf", "averaged_inverted_cdf"
QUANTILE_METHODS = *_STEP_METHODS, "closest_observation", *_PLOTTING_CONSTANTS
# The relative rounding error that is allowed for in a sum of fractional weights.
_WEIGHT_TOLERANCE = 1e-12


def compute_ranks(
    total: np.ndarray, min_weight: np.ndarray, q: np.ndarray, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and the high rank of each quantile, interleaved, and the fractions.

    `total` and `min_weight`, which is at most 1, are columns with a row for each segment. A segment
    without weight gets NaN.
    """
    # Without the lower limit, the count of such rows could overflow.
    row_weight, total = np.maximum(min_weight, total * 1e-300), np.where(total > 0, total, np.nan)
    locate = _locate_steps if method in _STEP_METHODS else _locate_rows
    low, high, fraction = locate(total, row_weight, q, method)
    return np.stack([low, high], axis=-1).reshape(len(total), 2 * len(q)), fraction


def _locate_rows(
    total: np.ndarray, row_weight: np.ndarray, q: np.ndarray, method: str
) -> tuple[np.ndarray, ...]:
    """A rank is at the middle of a row, where rounding in sums of weights cannot move it away."""
    last_row = total / row_weight - 1
    if method == "closest_observation":
        position = np.round((last_row + 1) * q) - 1
    else:
        alpha, beta = _PLOTTING_CONSTANTS[method]
        position = (last_row + (2 - alpha - beta)) * q + (alpha - 1)
    position = np.minimum(np.maximum(position, 0), last_row)
    low = np.floor(position)
    high = np.minimum(low + 1, last_row)
    fraction = np.divide(position - low, high - low, np.zeros_like(low), where=high > low)
    return (low + 0.5) * row_weight, (high + 0.5) * row_weight, fraction


def _locate_steps(
    total: np.ndarray, row_weight: np.ndarray, q: np.ndarray, method: str
) -> tuple[np.ndarray, ...]:
    """The two values differ only where the distribution function equals q between them."""
    is_exact = (row_weight == 1) & (total % 1 == 0)
    target, tolerance = total * q, np.where(is_exact, 0, _WEIGHT_TOLERANCE * total)
    limits = row_weight / 2, total - row_weight / 2
    low, high = np.nextafter(target - tolerance, -np.inf), target + tolerance
    fraction = np.full(target.shape, 0.0 if method == "inverted_cdf" else 0.5)
    return low.clip(*limits), high.clip(*limits), fraction
