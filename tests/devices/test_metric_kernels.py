"""The kernels behind metrics, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlstats.devices.columns import Columns
from tests.devices.test_group_kernels import each_layout
from tests.devices.test_kernel_contracts import F32, F64, Case, draw_values, upload_row_major

SHAPES = [(1, 1), (13001, 1), (3100, 1), (1031, 2), (530, 3), (700, 10), (131, 67)]


@each_layout
def test_errors_and_moments_come_from_one_call(device, layout, dtype):
    for number, shape in enumerate(SHAPES):
        case = Case(device, draw_values(shape, dtype), layout, weighted=number % 2)
        predicted = draw_values(shape)[::-1].round().astype(np.int16)
        arguments = Columns((device.to_device(predicted.copy()),)), case.columns, case.weights
        errors = predicted - case.values
        assert_allclose(device.sum_errors(*arguments, False), [case.w @ abs(errors)], rtol=1e-13)
        terms = errors**2, np.ones(shape), case.shifted, case.shifted**2
        actual = device.sum_errors(*arguments, True, case.shift)
        assert_allclose(actual, [case.w @ term for term in terms], rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize(
    ("first", "second", "matches"),
    [
        (np.array([2**53 + 1, 5]), np.array([2**53, 5]), [0, 1]),
        (np.array([2**64 - 1, 5], np.uint64), np.array([-1, 5]), [0, 1]),
        (np.array([2**64 - 1, 4], np.uint64), np.array([2**64 - 1, 5], np.uint64), [1, 0]),
        (np.array([-1, -2], np.int8), np.array([255, -2], np.int32), [0, 1]),
        (np.array([True, False]), np.array([1, 2], np.uint16), [1, 0]),
    ],
)
def test_integers_match_by_value(device, first, second, matches):
    columns = [device.to_device(np.tile(column, 2501)) for column in (first, second)]
    weights = np.arange(5002.0)
    assert device.count_matches(*columns, None) == 2501
    actual = device.count_matches(*columns, device.to_device(weights))
    assert actual == weights @ np.tile(matches, 2501)


@each_layout
def test_log_probabilities_are_clipped_and_summed(device, layout, dtype):
    rng, epsilon = np.random.default_rng(0), float(np.finfo(dtype).eps)
    for number, (row_count, width) in enumerate(SHAPES):
        class_count = max(width, 2)
        values = rng.dirichlet(np.ones(class_count), row_count).astype(dtype)
        values[::7] = np.eye(class_count)[0]
        case = Case(device, values[:, -width:], layout, weighted=number % 2)
        classes = rng.integers(0, class_count, row_count)
        full = np.hstack([1 - case.values, case.values]) if width == 1 else case.values
        logs = np.log(full[np.arange(row_count), classes].clip(epsilon, 1 - epsilon))
        arguments = case.columns, device.to_device(classes), case.weights, epsilon
        assert_allclose(device.sum_log_probabilities(*arguments), [case.w @ logs, 0, 0], rtol=1e-13)


def test_tiny_log_losses_keep_their_digits(device):
    probabilities = 1 - np.random.default_rng(0).random((5000, 1)) * 1e-8
    columns, classes = Case(device, probabilities).columns, device.to_device(np.ones(5000, int))
    actual = device.sum_log_probabilities(columns, classes, None, 2.0**-52)[0]
    assert_allclose(actual, np.log(probabilities).sum(), rtol=1e-13)


@pytest.mark.parametrize(("value", "flag"), [(0.2, 1), (1.5, 2), (-0.1, 2), (np.nan, 2)])
def test_one_improper_probability_is_flagged(device, value, flag):
    values = np.full((301, 10), 0.1)
    values[-1, -1] = value
    classes = device.to_device(np.zeros(301, int))
    sums = device.sum_log_probabilities(Case(device, values).columns, classes, None, 2.0**-52)
    assert sums[flag] > 0
    assert (sums[2] > 0) == (flag == 2)


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    test_errors_and_moments_come_from_one_call(device, upload_row_major, F32)
    test_log_probabilities_are_clipped_and_summed(device, upload_row_major, F64)
    test_integers_match_by_value(device, np.array([1, 2]), np.array([1, 3], np.int8), [1, 0])
