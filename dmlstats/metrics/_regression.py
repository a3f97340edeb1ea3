"""Errors of numeric predictions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.statistics.regression_errors import (
    RSquaredTerms,
    compute_explained_variance_terms,
    compute_max_errors,
    compute_mean_errors,
    compute_r_squared_terms,
)
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._validation import check_flag
from dmlstats.metrics._arguments import (
    MetricInput,
    PredictedRows,
    create_paired_dataset,
    evaluate_metric,
)


def mean_squared_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the mean of the squared errors, from one read.

    Parameters
    ----------
    y_true, y_pred : array, Series, DataFrame or Dask collection
        Of shape (n_samples,) or (n_samples, n_outputs). Rows and outputs pair up by position.
    sample_weight : array, Series or Dask collection of shape (n_samples,), optional
    multioutput : "uniform_average", "raw_values" or array of shape (n_outputs,)
        Whether to average the outputs' errors, return each, or average them with these weights.

    Returns
    -------
    float, or ndarray of shape (n_outputs,) for "raw_values"

    Examples
    --------
    >>> from dmlstats.metrics import mean_squared_error
    >>> mean_squared_error([1, 2, 3, 4], [1, 2, 3, 8])
    4.0
    """
    algorithm = partial(compute_mean_errors, True)
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput)


def root_mean_squared_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the root of each output's mean squared error, from one read.

    The arguments and the result are those of `mean_squared_error`.

    Examples
    --------
    >>> from dmlstats.metrics import root_mean_squared_error
    >>> root_mean_squared_error([1, 2, 3, 4], [1, 2, 3, 8])
    2.0
    """
    algorithm = partial(compute_mean_errors, True)
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput, exponent=0.5)


def mean_absolute_error(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, multioutput: Any = "uniform_average"
) -> Any:
    """Return the mean of the absolute errors, from one read.

    The arguments and the result are those of `mean_squared_error`.

    Examples
    --------
    >>> from dmlstats.metrics import mean_absolute_error
    >>> mean_absolute_error([1, 2, 3, 4], [1, 2, 3, 8])
    1.0
    """
    algorithm = partial(compute_mean_errors, False)
    return evaluate_errors(algorithm, y_true, y_pred, sample_weight, multioutput)


def r2_score(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    multioutput: Any = "uniform_average",
    force_finite: bool = True,
) -> Any:
    """Return R², the fraction of the target's variance that is explained, from one read.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As for `mean_squared_error`.
    multioutput : "uniform_average", "variance_weighted", "raw_values" or array
        "variance_weighted" weighs each output's score by the variance of its target.
    force_finite : bool, default=True
        Whether a constant target scores 1 if predicted exactly and 0 if not, instead of NaN and −∞.

    Returns
    -------
    float, or ndarray of shape (n_outputs,) for "raw_values"
        NaN, with a warning, for a single row.

    Examples
    --------
    >>> from dmlstats.metrics import r2_score
    >>> r2_score([1, 2, 3, 4], [1, 2, 3, 5])
    0.8
    """
    return _evaluate_scores(
        compute_r_squared_terms, y_true, y_pred, sample_weight, multioutput, force_finite
    )


def explained_variance_score(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    multioutput: Any = "uniform_average",
    force_finite: bool = True,
) -> Any:
    """Return R² after the errors' mean has been subtracted from them, from one read.

    The arguments and the result are those of `r2_score`.

    Examples
    --------
    >>> from dmlstats.metrics import explained_variance_score
    >>> explained_variance_score([1, 2, 3, 4], [2, 3, 4, 5])
    1.0
    """
    return _evaluate_scores(
        compute_explained_variance_terms, y_true, y_pred, sample_weight, multioutput, force_finite
    )


def max_error(y_true: Any, y_pred: Any) -> float:
    """Return the largest absolute error of a single output, from one read.

    Examples
    --------
    >>> from dmlstats.metrics import max_error
    >>> max_error([1, 2, 3, 4], [1, 2, 3, 8])
    4.0
    """
    return evaluate_errors(compute_max_errors, y_true, y_pred, None, None)


def evaluate_errors(
    algorithm: Callable[[LazyRows], Algorithm[np.ndarray]],
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    multioutput: Any,
    exponent: float = 1,
) -> Any:
    """Return the average of the outputs' errors to the power `exponent`.

    A `multioutput` of None requires a single output.
    """
    source = _create_input(y_true, y_pred, sample_weight)
    output_count = source.rows.n_features
    if multioutput is not None:
        _check_multioutput(multioutput, output_count, ("uniform_average", "raw_values"))
    elif output_count > 1:
        raise ValueError(f"Multioutput not supported here, but y_true has {output_count} columns.")
    return evaluate_metric(
        source, algorithm, lambda errors: _average_outputs(errors**exponent, multioutput)
    )


def _evaluate_scores(
    algorithm: Callable[[LazyRows], Algorithm[RSquaredTerms]],
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    multioutput: Any,
    force_finite: bool,
) -> Any:
    check_flag(force_finite, "force_finite")
    source = _create_input(y_true, y_pred, sample_weight)
    modes = "uniform_average", "raw_values", "variance_weighted"
    _check_multioutput(multioutput, source.rows.n_features, modes)

    def finish(terms: RSquaredTerms) -> Any:
        weights = multioutput
        if isinstance(multioutput, str) and multioutput == "variance_weighted":
            weights = terms.totals if terms.totals.any() else "uniform_average"
        return _average_outputs(terms.compute_scores(force_finite), weights)

    return evaluate_metric(source, algorithm, finish)


def _create_input(y_true: Any, y_pred: Any, sample_weight: Any) -> MetricInput:
    if isinstance(y_true, PredictedRows):
        return y_true
    return create_paired_dataset(y_true, y_pred, "y_pred", sample_weight)


def _check_multioutput(multioutput: Any, output_count: int, modes: tuple[str, ...]) -> None:
    if isinstance(multioutput, str):
        is_valid = multioutput in modes
    else:
        weights = np.asarray(multioutput)
        is_numeric = weights.dtype.kind in "iuf" and weights.shape == (output_count,)
        is_valid = is_numeric and bool(np.isfinite(weights).all() and weights.sum())
    if not is_valid:
        raise ValueError(
            f"multioutput must be {', '.join(map(repr, modes))}, or a weight for each of the "
            f"{output_count} outputs. Got {multioutput!r} instead."
        )


@ignore_fp_errors
def _average_outputs(scores: np.ndarray, multioutput: Any) -> Any:
    if isinstance(multioutput, str):
        return scores if multioutput == "raw_values" else float(scores.mean())
    return float(np.average(scores, weights=multioutput))
