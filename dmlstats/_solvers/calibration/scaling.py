"""Sigmoid and temperature scaling, by Newton's method. The blocks are on the host."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit, logit, softmax

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.glm import BINOMIAL, Loss, Outcomes

_MAX_PASSES = 100
# Convergence is quadratic, so the error after a step of this relative size is about its square.
_STEP_TOL = 1e-4
_BETA_BOUNDS = np.exp(-10.0), np.exp(10.0)
_MAX_CHUNK_ELEMENTS = 2**16


@dataclass(frozen=True)
class SigmoidCalibrator:
    a_: float
    b_: float

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return expit(-(self.a_ * scores + self.b_))


@dataclass(frozen=True)
class TemperatureCalibrator:
    """`beta_` is the inverse of the temperature."""

    beta_: float

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self.beta_ * logits, axis=1)


def fit_sigmoid(rows: LazyRows) -> Algorithm[SigmoidCalibrator]:
    """Fit Platt's logistic curve to rows with one score, and a target of 0 or 1.

    His targets are (n + 1) / (n + 2) for n positive rows and 1 / (n + 2) for n negative ones. The
    loss is linear in the targets, so it is that of 0 and 1 plus a linear term.
    """
    moments = yield from rows.reduce(_compute_score_moments)
    weight, (center, rate, mean_product) = moments.weight_sum[0], moments.mean
    variance = moments.sum_of_squares[0] / weight
    fractions = np.array([1 - rate, rate])
    target_shifts = np.array([-1, 1]) / (fractions * weight + 2)
    x = np.array([0, logit(rate - target_shifts @ fractions)])
    if not (variance > 0 and 0 < rate < 1):
        return SigmoidCalibrator(0.0, -float(x[1]))
    covariance = mean_product - rate * center
    linear_term = target_shifts @ [[-covariance, fractions[0]], [covariance, fractions[1]]]
    # The first step is to the linear discriminant, which is the optimum for normal scores.
    class_means = covariance * np.array([-1, 1]) / fractions
    gap = class_means[1] - class_means[0]
    slope = gap / max(variance - gap * covariance, 1e-2 * variance)
    step = np.array([slope, -slope * class_means.mean()])
    value = np.logaddexp(0, x[1]) - expit(x[1]) * x[1]
    for _ in range(_MAX_PASSES):
        summarize = partial(_differentiate_sigmoid, center, x + step)
        sums = (yield from rows.reduce(summarize, loss=value)).values / weight
        if (trial_value := sums[0] + linear_term @ (x + step)) > value * (1 + 1e-12):
            step /= 2
            continue
        x, value, gradient = x + step, trial_value, sums[1:3] + linear_term
        step = -np.linalg.solve(sums[[3, 4, 4, 5]].reshape(2, 2), gradient)
        if -gradient @ step < _STEP_TOL**2 * value:
            x += step
            break
    return SigmoidCalibrator(-float(x[0]), float(x[0] * center - x[1]))


def _compute_score_moments(block: Block) -> Moments:
    """Return the moments of the score, the target and their product."""
    scores, targets = block.X.panels[0], block.targets.panels[0]
    columns = Columns((scores, targets, scores * targets))
    return Moments.from_finite_block(replace(block, X=columns, y=None))


def _differentiate_sigmoid(center: float, x: np.ndarray, block: Block) -> ArraySum:
    """Return the loss, gradient and Hessian's triangle for `x[0] * (score - center) + x[1]`."""
    if block.X.n_rows == 0:
        return ArraySum(np.zeros(6))
    outcomes = Outcomes(block.targets.panels[0][:, 0], None, block.weights)
    curvatures = np.empty((block.X.n_rows, 1), order="F")
    totals, gradient = block.device.compute_glm_sums(
        block.X, np.array([center]), x[None], np.dtype(np.float64), Loss(BINOMIAL), outcomes,
        curvatures,
    )  # fmt: skip
    scores, curvature_sum = block.X.panels[0] - center, curvatures.sum()
    curvatures *= scores
    hessian = np.einsum("ij,ij", curvatures, scores), curvatures.sum(), curvature_sum
    return ArraySum(np.array([totals[0], *gradient[0], *hessian]))


def fit_temperature(rows: LazyRows) -> Algorithm[TemperatureCalibrator]:
    """Minimize the log loss of `softmax(beta * logits)`. The target is the index of the class.

    One feature is the difference of two classes' logits.
    """
    (low, high), beta = _BETA_BOUNDS, 1.0
    for _ in range(_MAX_PASSES):
        slope, curvature = (yield from rows.reduce(partial(_differentiate_beta, beta))).values
        low, high = (low, beta) if slope > 0 else (beta, high)
        step = -slope / curvature if curvature > 0 else np.inf
        if slope == 0 or high - low < 1e-9 * beta:
            break
        if abs(step) < _STEP_TOL * beta:
            beta += step
            break
        beta = beta + step if low < beta + step < high else np.sqrt(low * high)
    return TemperatureCalibrator(float(beta))


def _differentiate_beta(beta: float, block: Block) -> ArraySum:
    """Return the first two derivatives of the summed log loss."""
    if block.X.n_columns == 1:
        return ArraySum(_differentiate_sigmoid(0.0, np.array([beta, 0]), block).values[[1, 3]])
    sums = np.zeros(2)
    for chunk in split_into_cache_sized_chunks(block, block.X.n_columns, _MAX_CHUNK_ELEMENTS):
        logits, labels = chunk.X.panels[0], chunk.targets.panels[0].astype(np.intp)
        logits = logits - np.take_along_axis(logits, labels, axis=1)
        probabilities = softmax(beta * logits, axis=1)
        means = (probabilities * logits).sum(axis=1)
        variances = (probabilities * (logits - means[:, None]) ** 2).sum(axis=1)
        weights = 1 if chunk.weights is None else chunk.weights
        sums += (weights * means).sum(), (weights * variances).sum()
    return ArraySum(sums)
