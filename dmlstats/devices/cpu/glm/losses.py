"""The losses of generalized linear models and their derivatives, on a float64 tile.

`workspace` has the outcomes and three scratch vectors, then from `FIRST_SCORE` the scores, which
their derivatives replace, and then the curvatures. Every loop runs along these, and is vectorized.
"""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import lazy_subroutine, subroutine
from dmlstats.devices.cpu.codegen.vector_math import exponentiate, take_logarithms
from dmlstats.devices.kernel_api.glm import BINOMIAL, IDENTITY_LINK, MULTINOMIAL

TARGET, WEIGHT, OFFSET, _A, _B, _C = range(6)
FIRST_SCORE = 6


@subroutine
def differentiate_loss(
    kind: int,
    power: float,
    is_observed: bool,
    workspace: np.ndarray,
    row_count: int,
    totals: np.ndarray,
) -> None:
    """Process `row_count` rows, and add their loss and squared Pearson residuals to `totals`."""
    if kind == BINOMIAL:
        totals[0] += _differentiate_binomial(workspace, row_count)
    elif kind == MULTINOMIAL:
        totals[0] += _differentiate_multinomial(workspace, row_count)
    elif kind == IDENTITY_LINK and power == 0:
        squares = _differentiate_normal(workspace, row_count)
        totals[0] += squares / 2
        totals[1] += squares
    elif kind == IDENTITY_LINK:
        _differentiate_identity_tweedie(power, workspace, row_count, totals)
    else:
        _differentiate_log_tweedie(power, is_observed, workspace, row_count, totals)


@lazy_subroutine
def _differentiate_binomial(workspace: np.ndarray, row_count: int) -> float:
    exponentials, log_terms = workspace[_A, :row_count], workspace[_B, :row_count]
    for r in range(row_count):
        exponentials[r] = -abs(workspace[FIRST_SCORE, r])
    exponentiate(exponentials)
    for r in range(row_count):
        log_terms[r] = 1 + exponentials[r]
    take_logarithms(log_terms)
    target, weight, score, curvature = (
        workspace[TARGET],
        workspace[WEIGHT],
        workspace[FIRST_SCORE],
        workspace[FIRST_SCORE + 1],
    )
    total = 0.0
    for r in range(row_count):
        sign, odds, max_probability = 1 - 2 * target[r], exponentials[r], 1 / (1 + exponentials[r])
        margin, scaled_weight = sign * score[r], weight[r] * max_probability
        total += weight[r] * ((margin if margin > 0 else 0.0) + log_terms[r])
        score[r] = sign * scaled_weight * (1.0 if margin > 0 else odds)
        curvature[r] = scaled_weight * max_probability * odds
    return total


@lazy_subroutine
def _differentiate_multinomial(workspace: np.ndarray, row_count: int) -> float:
    class_count = (len(workspace) - FIRST_SCORE) // 2
    target, weight, root_weight = workspace[TARGET], workspace[WEIGHT], workspace[OFFSET]
    # The other classes are summed separately, since `probability - 1` would cancel.
    maximum, normalizer, other_sum = (
        workspace[_A, :row_count],
        workspace[_B, :row_count],
        workspace[_C],
    )
    for r in range(row_count):
        maximum[r], normalizer[r], other_sum[r] = -np.inf, 0.0, 0.0
    for k in range(class_count):
        score = workspace[FIRST_SCORE + k]
        for r in range(row_count):
            maximum[r] = score[r] if score[r] > maximum[r] else maximum[r]
    total = 0.0
    for k in range(class_count):
        score, label = workspace[FIRST_SCORE + k, :row_count], np.float64(k)
        for r in range(row_count):
            score[r] -= maximum[r]
            total -= weight[r] * score[r] * (1.0 if target[r] == label else 0.0)
        exponentiate(score)
        for r in range(row_count):
            normalizer[r] += score[r]
        for r in range(row_count):
            other_sum[r] += score[r] * (0.0 if target[r] == label else 1.0)
    for r in range(row_count):
        maximum[r], root_weight[r] = 1 / normalizer[r], np.sqrt(weight[r])
    for k in range(class_count):
        score, curvature = (
            workspace[FIRST_SCORE + k, :row_count],
            workspace[FIRST_SCORE + class_count + k],
        )
        label = np.float64(k)
        for r in range(row_count):
            curvature[r] = root_weight[r] * score[r] * maximum[r]
        for r in range(row_count):
            exponential, negated_others = score[r], -other_sum[r]
            score[r] = (
                weight[r] * maximum[r] * (negated_others if target[r] == label else exponential)
            )
    take_logarithms(normalizer)
    for r in range(row_count):
        total += weight[r] * normalizer[r]
    return total


@lazy_subroutine
def _differentiate_normal(workspace: np.ndarray, row_count: int) -> float:
    squares = 0.0
    for r in range(row_count):
        error, weight = workspace[FIRST_SCORE, r] - workspace[TARGET, r], workspace[WEIGHT, r]
        squares += weight * error * error
        workspace[FIRST_SCORE, r], workspace[FIRST_SCORE + 1, r] = weight * error, weight
    return squares


@lazy_subroutine
def _differentiate_log_tweedie(
    power: float, is_observed: bool, workspace: np.ndarray, row_count: int, totals: np.ndarray
) -> None:
    """With the score as log μ, the derivative is μ^(2 − power) − y μ^(1 − power)."""
    target, weight, score, curvature = (
        workspace[TARGET],
        workspace[WEIGHT],
        workspace[FIRST_SCORE],
        workspace[FIRST_SCORE + 1],
    )
    lower_power, upper_power = workspace[_A, :row_count], workspace[_B, :row_count]
    _write_mean_power(1 - power, score, lower_power)
    _write_mean_power(2 - power, score, upper_power)
    # The integral of μ^0 over the score is the score, and that of any other power a multiple of it.
    lower_factor, lower_is_constant = (0.0, 1.0) if power == 1 else (1 / (1 - power), 0.0)
    upper_factor, upper_is_constant = (0.0, 1.0) if power == 2 else (1 / (2 - power), 0.0)
    upper_curvature, lower_curvature = (2 - power, power - 1) if is_observed else (1.0, 0.0)
    total = squares = 0.0
    for r in range(0 if is_observed else row_count):
        derivative = upper_power[r] - target[r] * lower_power[r]
        squares += weight[r] * derivative * derivative / upper_power[r]
    for r in range(row_count):
        mean_term, target_term = weight[r] * upper_power[r], weight[r] * target[r] * lower_power[r]
        total += mean_term * (upper_factor + upper_is_constant * score[r])
        total -= target_term * (lower_factor + lower_is_constant * score[r])
        score[r], curvature[r] = (
            mean_term - target_term,
            upper_curvature * mean_term + lower_curvature * target_term,
        )
    totals[0] += total
    totals[1] += squares


@subroutine
def _write_mean_power(exponent: float, score: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(out)):
        out[r] = exponent * score[r] if exponent else 1.0
    if exponent:
        exponentiate(out)


@lazy_subroutine
def _differentiate_identity_tweedie(
    power: float, workspace: np.ndarray, row_count: int, totals: np.ndarray
) -> None:
    score, inverse = workspace[FIRST_SCORE, :row_count], workspace[OFFSET]
    for r in range(row_count):
        if not score[r] > 1e-300:
            totals[0] += np.inf if workspace[WEIGHT, r] > 0 else 0.0
            score[r] = 1
        inverse[r] = 1 / score[r]
    take_logarithms(score)
    _differentiate_log_tweedie(power, np.bool_(False), workspace, row_count, totals)
    for r in range(row_count):
        score[r] *= inverse[r]
        workspace[FIRST_SCORE + 1, r] *= inverse[r] * inverse[r]
