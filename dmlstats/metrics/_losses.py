"""Losses of numeric predictions other than plain errors: relative, asymmetric and deviances."""

from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.statistics.regression_errors import (
    compute_mean_errors,
    compute_mean_losses,
    compute_mean_squared_log_errors,
)
from dmlstats._validation import check_number, make_argument_error
from dmlstats.metrics._regression import evaluate_errors


def mean_absolute_percentage_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the mean of |error| / |target| as a fraction, from one read.

    The arguments and the result are those of `mean_squared_error`. A target of 0 counts as the
    machine epsilon of float64.

    Examples
    --------
    >>> from dmlstats.metrics import mean_absolute_percentage_error
    >>> mean_absolute_percentage_error([1, 2, 3, 4], [1, 2, 3, 8])
    0.25
    """
    algorithm = partial(compute_mean_losses, "percentage", 0)
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput)


def mean_pinball_loss(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    alpha: float = 0.5,
    multioutput: Any = "uniform_average",
) -> Any:
    """Return the mean loss that the quantile `alpha` minimizes, from one read.

    Parameters
    ----------
    y_true, y_pred, sample_weight, multioutput
        As for `mean_squared_error`.
    alpha : float in [0, 1], default=0.5
        The factor of the errors below the target. Those above it have the factor 1 − `alpha`.

    Examples
    --------
    >>> from dmlstats.metrics import mean_pinball_loss
    >>> mean_pinball_loss([1, 2, 3, 4], [1, 2, 3, 8], alpha=0.75)
    0.25
    """
    check_number(alpha, "alpha", min_value=0, max_value=1)
    if alpha == 0.5:  # The absolute error also has a kernel on a GPU.
        return evaluate_errors(_compute_median_losses, y_true, y_pred, sample_weight, multioutput)
    algorithm = partial(compute_mean_losses, "pinball", alpha)
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput)


def _compute_median_losses(rows: LazyRows) -> Algorithm[np.ndarray]:
    return (yield from compute_mean_errors(False, rows)) / 2


def mean_squared_log_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the mean squared error of log(1 + y), for values above −1, from one read.

    The arguments and the result are those of `mean_squared_error`.

    Examples
    --------
    >>> from dmlstats.metrics import mean_squared_log_error
    >>> round(mean_squared_log_error([0, 1], [1, 3]), 4)
    0.4805
    """
    algorithm = compute_mean_squared_log_errors
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput)


def root_mean_squared_log_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the root of each output's `mean_squared_log_error`, which has the same arguments.

    Examples
    --------
    >>> from dmlstats.metrics import root_mean_squared_log_error
    >>> round(root_mean_squared_log_error([0, 1], [1, 3]), 4)
    0.6931
    """
    algorithm = compute_mean_squared_log_errors
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput, exponent=0.5)


def mean_tweedie_deviance(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, power: float = 0
) -> float:
    """Return the mean deviance of a Tweedie distribution, from one read.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As for `mean_squared_error`, with a single output.
    power : float, default=0
        At most 0, or at least 1. 0 gives the squared error, and any other needs `y_pred > 0`.
        From 1 on, `y_true` must not be negative, and from 2 on it must be positive.

    Examples
    --------
    >>> from dmlstats.metrics import mean_tweedie_deviance
    >>> round(mean_tweedie_deviance([0, 4], [1, 4], power=1.5), 6)
    2.0
    """
    if 0 < check_number(power, "power") < 1:
        raise make_argument_error(power, "power", "at most 0 or at least 1")
    algorithm = (
        partial(compute_mean_losses, "deviance", power)
        if power
        else partial(compute_mean_errors, True)
    )
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, None)


def mean_poisson_deviance(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the `mean_tweedie_deviance` with `power=1`, for counts.

    Examples
    --------
    >>> from dmlstats.metrics import mean_poisson_deviance
    >>> mean_poisson_deviance([0, 4], [1, 4])
    1.0
    """
    return mean_tweedie_deviance(y_true, y_pred, sample_weight=sample_weight, power=1)


def mean_gamma_deviance(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the `mean_tweedie_deviance` with `power=2`, which does not depend on the unit.

    Examples
    --------
    >>> from dmlstats.metrics import mean_gamma_deviance
    >>> round(mean_gamma_deviance([2, 4], [1, 4]), 4)
    0.3069
    """
    return mean_tweedie_deviance(y_true, y_pred, sample_weight=sample_weight, power=2)
