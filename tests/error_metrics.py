"""Error metrics and reference solutions."""

import numpy as np


def compute_relative_error(actual, expected):
    """Return the largest error, relative to the largest expected value."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def count_correct_digits(actual, expected):
    """Return the number of correct significant digits in the least accurate value."""
    return -np.log10(max(np.max(np.abs(np.divide(actual, expected) - 1)), 1e-17))


def fit_reference_least_squares(X, y, weights=None, alpha=0.0):
    """Return coefficients and intercept from a float64 SVD of the centered, scaled data."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    weights = np.ones(len(X)) if weights is None else weights
    X_mean, y_mean = np.average(X, 0, weights), np.average(y, 0, weights)
    design = np.vstack(
        [(X - X_mean) * np.sqrt(weights)[:, None], np.sqrt(alpha) * np.eye(X.shape[1])]
    )
    target = np.append((y - y_mean) * np.sqrt(weights), np.zeros(X.shape[1]))
    scale = np.linalg.norm(design, axis=0)
    scale[scale == 0] = 1
    coef = np.linalg.lstsq(design / scale, target, rcond=1e-13)[0] / scale
    return coef, y_mean - X_mean @ coef
