"""`adam_step` against Algorithm 1 of Kingma and Ba (2015), with AdamW's decoupled decay."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices import cpu_device


def compute_reference_step(
    w, g, m, v, t, learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0
):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
    return w - learning_rate * (m_hat / (np.sqrt(v_hat) + epsilon) + weight_decay * w), m, v


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize(
    "options",
    [{}, {"learning_rate": 0.1, "beta1": 0.5, "beta2": 0.8, "epsilon": 0.01, "weight_decay": 0.3}],
    ids=["defaults", "decay"],
)
def test_steps_follow_the_published_update(rng, dtype, tolerance, options):
    w = rng.normal(size=(7, 5)).astype(dtype)
    m, v = np.zeros_like(w), np.zeros_like(w)
    expected = [array.astype(np.float64) for array in (w, m, v)]
    for step in range(1, 31):
        gradient = rng.normal(size=(5, 7)).astype(dtype).T
        gradient[0] = 0
        original_gradient = gradient.astype(np.float64)
        cpu_device().adam_step(w, gradient, m, v, step, **options)
        expected = compute_reference_step(
            expected[0], original_gradient, *expected[1:], step, **options
        )
        assert_array_equal(gradient, original_gradient)
        for array, reference in zip((w, m, v), expected, strict=True):
            assert_allclose(array, reference, rtol=0, atol=tolerance * np.abs(reference).max())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": np.ones((2, 3), int)}, "float32 or float64"),
        ({"gradient": np.ones(6)}, r"gradient is float64 of shape \(6,\)"),
        ({"mean": np.ones((2, 3), np.float32)}, "mean is float32"),
        ({"mean_square": np.ones((3, 2)).T}, "mean_square must be C-contiguous"),
        ({"step": 0}, "step must be at least 1"),
        ({"beta2": 1}, r"in \[0, 1\)"),
        ({"learning_rate": -1}, "must not be negative"),
    ],
)
def test_invalid_arguments_raise(change, message):
    arrays = {name: np.ones((2, 3)) for name in ("parameters", "gradient", "mean", "mean_square")}
    with pytest.raises((TypeError, ValueError), match=message):
        cpu_device().adam_step(**{**arrays, "step": 1, **change})
