"""The kernels of generalized linear models against NumPy, for sizes that leave partial vectors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.codegen.vector_math import exponentiate, take_logarithms
from dmlstats.devices.kernel_api.glm import (
    BINOMIAL,
    IDENTITY_LINK,
    LOG_LINK,
    MULTINOMIAL,
    Loss,
    Outcomes,
)
from tests.error_metrics import compute_relative_error

LOSSES = [
    Loss(BINOMIAL),
    Loss(MULTINOMIAL),
    *(Loss(LOG_LINK, power) for power in (0, 1, 1.5, 2, 3)),
    Loss(LOG_LINK, 2, expected=True),
    *(Loss(IDENTITY_LINK, power) for power in (0, 1)),
]
SHAPES = [(1, 1), (3, 5), (531, 8), (45, 119), (6, 1030)]


def compute_row_terms(loss, y, scores):
    """Return each row's loss, squared Pearson residual, derivative and curvature."""
    if loss.kind == MULTINOMIAL:
        probabilities, is_target = softmax(scores, axis=1), np.arange(scores.shape[1]) == y
        value = logsumexp(scores, axis=1, keepdims=True) - scores[is_target][:, None]
        return value, 0 * value, probabilities - is_target, probabilities
    if loss.kind == BINOMIAL:
        probability = expit(scores)
        return (
            np.logaddexp(0, scores) - y * scores,
            0 * scores,
            probability - y,
            probability * (1 - probability),
        )
    p = loss.power
    mean, rate = (np.exp(scores),) * 2 if loss.kind == LOG_LINK else (scores, 1)
    upper, lower = (mean**k / k if k else np.log(mean) for k in (2 - p, 1 - p))
    value = upper - y * lower + (y**2 / 2 if (loss.kind, p) == (IDENTITY_LINK, 0) else 0)
    derivative, curvature = (mean - y) * rate / mean**p, rate**2 / mean**p
    if loss.is_observed:
        return value, 0 * value, derivative, curvature + (1 - p) * derivative
    return value, (y - mean) ** 2 / mean**p, derivative, curvature


def check_sums(device, loss, dtype, shape, order, weighted, class_count=4):
    rng, (n, p), k = np.random.default_rng(1), shape, class_count if loss.kind == MULTINOMIAL else 1
    X, shift = np.array(rng.normal(50, 1, shape), dtype, order=order), np.full(p, 50.0)
    terms = np.column_stack([rng.normal(size=(k, p)) / (4 * p**0.5), 2 + rng.random(k)])
    y = rng.integers(0, max(k, 2), n) if loss.kind <= MULTINOMIAL else rng.gamma(3, size=n)
    weights = rng.integers(0, 3, n) + 0.5 * (n == 1) if weighted else None
    offset = rng.random(n).astype(np.float32) if weighted and k == 1 else None
    outcomes = Outcomes(*(a if a is None else device.to_device(a) for a in (y, offset, weights)))
    curvatures = device.allocate((n, k), np.float64, "F")
    columns = Columns((device.to_device(X),))
    totals, gradient = device.compute_glm_sums(
        columns, shift, terms, np.dtype(dtype), loss, outcomes, curvatures
    )

    design, w = np.column_stack([X - shift, np.ones(n)]), weights[:, None] if weighted else 1
    scores = design @ terms.T + (0 if offset is None else offset[:, None])
    value, squares, derivative, curvature = compute_row_terms(loss, y[:, None], scores)
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    assert compute_relative_error(totals, [(w * value).sum(), (w * squares).sum()]) < tolerance
    assert compute_relative_error(gradient, (w * derivative).T @ design) < tolerance
    expected = curvature * (np.sqrt(w) if k > 1 else w)
    assert compute_relative_error(device.to_host(curvatures), expected) < tolerance


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_each_loss_follows_its_formula(device, loss):
    check_sums(device, loss, np.float64, (131, 6), "C", weighted=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", LOSSES[:2], ids=str)
def test_sums_cover_ragged_tables_in_either_order(device, loss, dtype):
    for index, shape in enumerate(SHAPES):
        for order in "CF":
            check_sums(device, loss, dtype, shape, order, weighted=index % 2 == (order == "C"))


@pytest.mark.parametrize(("class_count", "column_count"), [(9, 64), (16, 33), (11, 65), (17, 5)])
def test_multinomial_sums_at_the_limits_of_the_fused_kernel(device, class_count, column_count):
    check_sums(device, LOSSES[1], np.float64, (171, column_count), "C", True, class_count)


@pytest.mark.parametrize("column_count", [16, 21])
def test_float32_rows_of_any_stride_are_multiplied_in_float64(rng, column_count):
    X = rng.normal(9, 1, (1403, 30)).astype(np.float32)[::-2, 3 : 3 + column_count]
    shift, y = np.full(column_count, 9.1), rng.normal(size=len(X))
    terms, design = rng.normal(size=(1, column_count + 1)), np.column_stack([X - shift, y * 0 + 1])
    _, gradient = cpu_device().compute_glm_sums(
        Columns((X,)), shift, terms, y.dtype, Loss(IDENTITY_LINK), Outcomes(y, None, None)
    )
    assert compute_relative_error(gradient[0], (design @ terms[0] - y) @ design) < 1e-13


def test_a_mean_outside_the_domain_gives_an_infinite_loss_unless_its_weight_is_zero(device):
    columns, y = Columns((device.to_device(np.array([[1.0], [-1.0]])),)), np.ones(2)
    for weights, expected in ([1.0, 1.0], np.inf), ([1.0, 0.0], 1):
        outcomes = Outcomes(device.to_device(y), None, device.to_device(np.array(weights)))
        totals, _ = device.compute_glm_sums(
            columns, np.zeros(1), np.array([[1.0, 0]]), y.dtype, Loss(IDENTITY_LINK, 1), outcomes
        )
        assert totals[0] == pytest.approx(expected)


def test_vectorized_exp_and_log_match_numpy(rng):
    exponents = np.append(rng.uniform(-300, 300, 1000), [0, 1e-9, np.nan])
    exponentiate(actual := exponents.copy())
    assert_allclose(actual, np.exp(exponents), rtol=3e-14)
    values = np.append(np.exp(exponents[:-1]), rng.uniform(0.5, 2, 1000))
    take_logarithms(actual := values.copy())
    assert_allclose(actual, np.log(values), rtol=1e-15)


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for loss, dtype in (LOSSES[0], np.float32), (LOSSES[3], np.float64), (LOSSES[1], np.float64):
        for shape, order in zip(SHAPES[1:4], "CFC", strict=True):
            check_sums(device, loss, dtype, shape, order, weighted=True)
    check_sums(device, LOSSES[1], np.float64, (45, 37), "C", True, class_count=11)
    check_sums(device, LOSSES[1], np.float64, (45, 70), "F", True, class_count=11)


@pytest.mark.parametrize(("dtype", "order"), [(np.float32, "C"), (np.float64, "F")])
def test_multinomial_hessian_follows_its_formula(cuda, dtype, order, rng, monkeypatch):
    from dmlstats.devices.cuda import glm, tiles

    monkeypatch.setattr(tiles, "_TILE_BYTES", 2**14)
    X, shift = np.array(rng.normal(50, 1, (301, 5)), dtype, order=order), np.full(5, 50.0)
    probabilities, weights = softmax(rng.normal(size=(301, 4)), axis=1), rng.integers(0, 3, 301)
    curvatures = np.asfortranarray(probabilities * np.sqrt(weights)[:, None])
    with cuda.make_current():
        actual = glm.compute_multinomial_hessian(
            Columns((cuda.to_device(X),)), shift, cuda.to_device(curvatures)
        )

    design = np.column_stack([X - shift, np.ones(len(X))])
    covariances = probabilities[:, :, None] * (np.eye(4) - probabilities[:, None])
    expected = np.einsum("r,rab,ri,rj->aibj", weights, covariances, design, design)
    assert compute_relative_error(actual, expected) < 1e-13
