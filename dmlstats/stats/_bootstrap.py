"""The bootstrap of means and of regression coefficients."""

__lazy_modules__ = [
    "dmlstats._solvers.linear.direct_least_squares",
    "dmlstats._solvers.linear.ols_inference",
]

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Which loads `scipy.special` on first use.

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_labeled
from dmlstats._solvers.inference.bootstrap import Bootstrap, solve_replicates
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem, compute_intercepts
from dmlstats._solvers.linear.ols_inference import build_system, compute_bread
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats._validation import check_flag, check_integer, check_option, make_argument_error
from dmlstats.stats._arguments import create_dataset
from dmlstats.stats._hypothesis_tests import ConfidenceInterval
from dmlstats.stats._results import format_per_column


@dataclass(frozen=True, eq=False)
class BootstrapResult:
    """As in SciPy, the last axis of the array `bootstrap_distribution` has the replicates."""

    statistic: Any
    standard_error: Any
    confidence_interval: ConfidenceInterval
    bootstrap_distribution: np.ndarray


def bootstrap(
    X: Any,
    y: Any = None,
    *,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    method: str = "percentile",
    weights: Any = None,
    weight_type: str = "frequency",
    fit_intercept: bool = True,
    skipna: bool = True,
    random_state: Any = None,
) -> BootstrapResult:
    """Resample the columns' means, or with `y` the coefficients of its regression on X.

    Each replicate counts each row a Poisson number of times, which depends only on the seed and
    the row's global index. So one read gives all replicates, and any partitioning the same ones.

    Parameters
    ----------
    X : array, Series, DataFrame or Dask collection
    y : array, Series, Dask collection or column name, optional
    n_resamples : int, default=1000
    confidence_level : float, default=0.95
    method : {"percentile", "basic", "normal"}, default="percentile"
        The interval: the replicates' quantiles, those reflected about the statistic, or the
        statistic plus and minus a multiple of the standard error.
    weights : array, Series, Dask collection, column name or number, optional
    weight_type : {"frequency", "precision"}, default="frequency"
        Whether a row stands for that many observations, each of which is resampled, or is one
        observation that keeps its weight, as in a survey.
    fit_intercept : bool, default=True
        Whether the regression has an intercept, which is its first term.
    skipna : bool, default=True
        Whether means skip missing values. In a regression they are an error.
    random_state : int, Generator or RandomState, optional

    Returns
    -------
    BootstrapResult
        With `statistic`, `standard_error`, `confidence_interval` (`low` and `high`) and
        `bootstrap_distribution`. A replicate is NaN for a term that it cannot identify, such as a
        category none of whose rows it drew, and the other results leave it out.

    Examples
    --------
    >>> import numpy as np
    >>> from dmlstats import stats
    >>> result = stats.bootstrap(np.arange(100.0), random_state=0)
    >>> float(result.statistic), round(float(result.standard_error))
    (49.5, 3)
    """
    check_option(method, "method", ("percentile", "basic", "normal"))
    check_option(weight_type, "weight_type", ("frequency", "precision"))
    check_flag(fit_intercept, "fit_intercept")
    if not (isinstance(confidence_level, float | np.floating) and 0 < confidence_level < 1):
        raise make_argument_error(confidence_level, "confidence_level", "between 0 and 1")
    count = check_integer(n_resamples, "n_resamples", min_value=2, max_value=2**31)
    resampling = Bootstrap(count, _draw_seed(random_state), weight_type == "precision")
    if y is None:
        data: Any = create_dataset(X, weights, skipna)
        statistic, replicates, weight = data.run(partial(resampling.resample_means, skipna))
        format_values: Callable[[np.ndarray], Any] = partial(format_per_column, data)
    else:
        data = Dataset.from_arguments(X, y, weights, weights_name="weights")
        statistic, replicates, weight = _resample_regression(data, resampling, fit_intercept)
        format_values = partial(_format_terms, data)
    if data.reader.weights is not None and weight_type == "frequency" and weight < 2:
        raise ValueError(
            f"sum(weights) is {weight:g}, but must be at least 2. Weights are frequencies: scale "
            "them to sum to the number of observations, or pass weight_type='precision'."
        )
    error, low, high = _summarize_replicates(statistic, replicates, confidence_level, method)
    interval = ConfidenceInterval(format_values(low), format_values(high))
    distribution = replicates[:, 0] if y is None and data.tables[0].ndim == 1 else replicates.T
    return BootstrapResult(format_values(statistic), format_values(error), interval, distribution)


def _draw_seed(random_state: Any) -> int:
    try:
        return int.from_bytes(np.random.default_rng(random_state).bytes(8))
    except (TypeError, ValueError):
        requirement = "None, an integer of at least 0 or a NumPy generator"
        raise make_argument_error(random_state, "random_state", requirement) from None


def _resample_regression(
    data: Dataset, resampling: Bootstrap, has_intercept: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the terms, a row of them for each replicate, and the total weight."""
    rows = data.rows
    if rows.n_targets != 1:
        raise ValueError(f"y must be one column, got {rows.n_targets}.")
    factor, replicates = data.run(resampling.resample_products)
    coef = LeastSquaresProblem(fit_intercept=has_intercept).solve(rows, factor).coef
    system = build_system(factor, rows.n_features, has_intercept, rows.dtype)
    bread = compute_bread(system, factor.moments, has_intercept)
    terms = np.append(compute_intercepts(factor.moments, coef), coef)[not has_intercept :]
    return (
        terms,
        terms + solve_replicates(replicates, bread, coef[:, 0], has_intercept),
        factor.weight,
    )


def _format_terms(data: Dataset, values: np.ndarray) -> Any:
    if not is_labeled(data.tables[0]):
        return values
    return pd.Series(values, ["intercept", *(data.reader.X.labels or [None])][-len(values) :])


@ignore_fp_errors
def _summarize_replicates(
    statistic: np.ndarray, replicates: np.ndarray, confidence_level: float, method: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the standard errors and the bounds of the intervals."""
    deviations, tail = pd.DataFrame(replicates - statistic), (1 - confidence_level) / 2
    errors = deviations.std().to_numpy()
    if method == "normal":
        margins = -scipy.special.ndtri(tail) * errors
        return errors, statistic - margins, statistic + margins
    low, high = deviations.quantile([tail, 1 - tail]).to_numpy()
    if method == "basic":
        low, high = -high, -low
    return errors, statistic + low, statistic + high
