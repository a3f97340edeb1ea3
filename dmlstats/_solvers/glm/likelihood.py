"""The log-likelihood of a generalized linear model, with the terms that its loss omits."""

from functools import partial

import numpy as np
from scipy import special

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.glm.families import get_outcomes
from dmlstats._solvers.inference.likelihood import compute_normal_log_likelihood
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.arrays import pack_arrays, prepare_reduction
from dmlstats.devices.deferred import deliver_result, run_eagerly
from dmlstats.devices.kernel_api.glm import IDENTITY_LINK, LOG_LINK, Loss


def sum_target_terms(loss: Loss, rows: LazyRows) -> Algorithm[np.ndarray | None]:
    """Return the sums over the targets that `compute_log_likelihood` needs, in at most one pass."""
    if loss.power not in (1, 2, 3):
        return None
    summarize = _sum_log_factorials if loss.power == 1 else _sum_logs_and_reciprocals
    return (yield from rows.reduce(summarize)).values


@run_eagerly
def _sum_log_factorials(block: Block) -> ArraySum:
    # Counts have few distinct values, and the gamma function is slow.
    codes, values, _ = block.device.encode_labels(get_outcomes(block).target)
    weights = block.device.sum_group_weights(codes, len(values), block.weights)
    return ArraySum(np.array([(weights * special.gammaln(values + np.float64(1))).sum()]))


def _sum_logs_and_reciprocals(block: Block) -> ArraySum:
    y = prepare_reduction(get_outcomes(block).target)
    weights = 1 if block.weights is None else block.weights
    return ArraySum(deliver_result(pack_arrays([(weights * np.log(y)).sum(), (weights / y).sum()])))


@ignore_fp_errors
def compute_log_likelihood(
    loss: Loss,
    means: tuple[float, float],
    weight: float,
    dispersion: float,
    sums: np.ndarray | None,
) -> float:
    """Return the log-likelihood, given the `means` of the loss and the squared Pearson residuals.

    For a power between 1 and 2 it lacks the result of `sum_tweedie_series`. It is NaN for a power
    whose density has no closed form or series.
    """
    total_loss, pearson = np.multiply(means, weight)
    if loss.kind not in (LOG_LINK, IDENTITY_LINK):
        return float(-total_loss)
    normal_constant = -weight / 2 * np.log(2 * np.pi * dispersion)
    if loss.power == 0:
        if loss.kind == IDENTITY_LINK:
            return float(compute_normal_log_likelihood(pearson, weight))
        return float(normal_constant - pearson / (2 * dispersion))
    if sums is None:
        return float(-total_loss / dispersion) if 1 < loss.power < 2 else np.nan
    if loss.power == 1:
        return float(-(total_loss + sums[0]) / dispersion)
    logs, reciprocals = sums
    if loss.power == 3:
        return float(normal_constant - (total_loss + reciprocals / 2) / dispersion - 1.5 * logs)
    shape = np.divide(1, dispersion)
    normalizer = shape * np.log(shape) - special.gammaln(shape)
    return float((shape - 1) * logs - shape * total_loss + weight * normalizer)


def sum_tweedie_series(power: float, dispersion: float, rows: LazyRows) -> Algorithm[np.ndarray]:
    """Return the rows' weight, and the sum of the log normalizers of a compound Poisson density."""
    return (yield from rows.reduce(partial(_sum_series_terms, power, dispersion))).values


@run_eagerly
def _sum_series_terms(power: float, dispersion: float, block: Block) -> ArraySum:
    """Use the series of Dunn and Smyth (2005), which is a Wright function."""
    y = block.device.to_host(get_outcomes(block).target).astype(np.float64)
    weights, shape = block.download_weights(slice(None), len(y)), (2 - power) / (power - 1)
    claims = y[y > 0]
    arguments = (claims / ((power - 1) * dispersion)) ** shape / ((2 - power) * dispersion)
    terms = special.log_wright_bessel(shape, 0, arguments) - np.log(claims)
    return ArraySum(np.array([weights.sum(), weights[y > 0] @ terms]))
