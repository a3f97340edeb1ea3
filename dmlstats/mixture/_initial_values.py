"""Checks of `weights_init`, `means_init` and `precisions_init`."""

from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.mixture.driver import InitialValues
from dmlstats._solvers.mixture.parameters import CovarianceModel
from dmlstats._validation import make_parameter_error
from dmlstats.devices import device_of


def check_initial_values(estimator: Any, model: CovarianceModel, data: Dataset) -> InitialValues:
    """Return the three parameters in float64, with the precisions factored."""
    shape = int(estimator.n_components), data.rows.n_features
    means, names = estimator.means_init, data.reader.X.labels
    if names and set(names) <= set(getattr(means, "columns", ())):
        means = means[list(names)]
    weights = _convert_array(estimator, "weights_init", estimator.weights_init, shape[:1])
    means = _convert_array(estimator, "means_init", means, shape)
    precisions = _convert_array(
        estimator, "precisions_init", estimator.precisions_init, model.get_shape(*shape)
    )
    if weights is not None:
        is_float32 = getattr(estimator.weights_init, "dtype", None) == np.float32
        if weights.min() < 0 or abs(weights.sum() - 1) > (1e-6 if is_float32 else 1e-8):
            raise make_parameter_error(estimator, "weights_init", "non-negative with a sum of 1")
    factors = None if precisions is None else _factor_precisions(estimator, model, precisions)
    return InitialValues(weights, means, factors)


def _convert_array(
    estimator: Any, name: str, value: Any, shape: tuple[int, ...]
) -> np.ndarray | None:
    if value is None:
        return None
    try:
        array = np.array(device_of(value).to_host(value), np.float64)
    except (TypeError, ValueError) as error:
        raise make_parameter_error(estimator, name, "None or an array of numbers") from error
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, got {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array


def _factor_precisions(
    estimator: Any, model: CovarianceModel, precisions: np.ndarray
) -> np.ndarray:
    if not model.has_matrices:
        if precisions.min() <= 0:
            raise make_parameter_error(estimator, "precisions_init", "positive")
        return model.factor_precisions(precisions)
    # Relative to the diagonal, so that the columns' units do not matter.
    roots = np.sqrt(np.abs(precisions.diagonal(0, -2, -1)))
    tolerance = 1e-5 * roots[..., :, None] * roots[..., None, :]
    if (np.abs(precisions - precisions.mT) > tolerance).any():
        raise make_parameter_error(estimator, "precisions_init", "symmetric")
    try:
        return model.factor_precisions(precisions)
    except np.linalg.LinAlgError as error:
        raise make_parameter_error(estimator, "precisions_init", "positive definite") from error
