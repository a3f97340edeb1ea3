"""A maximized log-likelihood and the information criteria that follow from it."""

from typing import Any, NamedTuple, Self

import numpy as np

from dmlstats._summaries.moments.mean_variance import ignore_fp_errors


class Likelihood(NamedTuple):
    """As in statsmodels, the criteria do not count a dispersion as a parameter."""

    log_likelihood: Any
    aic: Any
    bic: Any

    @classmethod
    def from_fit(cls, log_likelihood: Any, parameter_count: int, observation_count: float) -> Self:
        penalties = 2 * parameter_count, float(np.log(observation_count)) * parameter_count
        return cls(log_likelihood, *(penalty - 2 * log_likelihood for penalty in penalties))


@ignore_fp_errors
def compute_normal_log_likelihood(sum_of_squares: Any, count: Any) -> Any:
    """Return the log-likelihood of normal errors, at the variance that maximizes it."""
    return -count / 2 * (np.log(2 * np.pi * sum_of_squares / count) + 1)
