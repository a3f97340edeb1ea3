"""Power sums, minima and maxima on every device, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.devices.test_kernel_contracts import LAYOUTS, Case, draw_values

SHAPES = [(1, 1), (3, 5), (4133, 3), (236, 12), (45, 119)]


def iterate_cases(device, layout, dtype):
    """Yield each shape with its groups, in NumPy and on the device, and their number."""
    for index, shape in enumerate(SHAPES, LAYOUTS.index(layout)):
        values = np.round(draw_values(shape, dtype, missing=True) * 4) / 4
        values[1:2] = np.inf
        case = Case(device, values, layout, weighted=index % 2)
        codes = np.arange(shape[0]) % 4 - 1
        yield case, np.zeros_like(codes), None, 1
        yield case, codes, device.to_device(codes), 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_power_sums_and_min_max_match_numpy(device, layout, dtype):
    for case, codes, groups, group_count in iterate_cases(device, layout, dtype):
        shift = case.shift + np.arange(group_count)[:, None]
        actual = device.compute_power_sums(case.columns, shift, case.weights, groups)
        for group in range(group_count):
            weights = case.w * (codes == group)
            is_missing = np.isnan(case.values)
            is_used = ~is_missing & (weights > 0)[:, None]
            d = np.where(is_used, case.values - shift[group], 0)
            expected = [weights @ terms for terms in (is_used, d, d**2, d**3, d**4, is_missing)]
            expected += [case.values.min(0, initial=np.inf, where=is_used)]
            expected += [case.values.max(0, initial=-np.inf, where=is_used)]
            assert_allclose(actual[:, group], expected, rtol=1e-12, atol=1e-10)
        if groups is None:
            assert_array_equal(device.compute_min_max(case.columns, case.weights), expected[6:])


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for layout, dtype in zip(LAYOUTS[:2], (np.float32, np.float64), strict=True):
        test_power_sums_and_min_max_match_numpy(device, layout, dtype)
