"""The kernels for groups and classes, against NumPy."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.devices.test_kernel_contracts import F32, F64, LAYOUTS, Case, draw_values

# Rows, columns and groups.
SIZES = [(1, 1, 1), (3, 5, 2), (1031, 3, 2), (530, 5, 90), (131, 35, 3), (2500, 2, 2000)]
each_layout = pytest.mark.parametrize(
    ("layout", "dtype"), [(layout, (F32, F64)[i % 2]) for i, layout in enumerate(LAYOUTS)]
)


def force_sorting(chunk_rows=2**25):
    """Return a context in which a GPU sorts the rows by group, however small the table is."""
    return patch.multiple(
        "dmlstats.devices.cuda.grouped",
        _prefers_shared_memory=lambda *_: False,
        _MAX_CHUNK_ROWS=chunk_rows,
    )


def check_grouped_sums(device, case, codes, group_count):
    """Check every kernel that sums by group."""

    def add_by_group(terms):
        sums = np.zeros((group_count + 1, terms.shape[1]))
        np.add.at(sums, codes, terms * case.w[:, None])
        return sums[:-1]

    arguments = device.to_device(codes), group_count, case.weights
    is_present, ones = ~np.isnan(case.values), np.ones((len(codes), 1))
    assert_allclose(device.sum_group_weights(*arguments), add_by_group(ones)[:, 0], rtol=1e-13)
    weighted_values = np.where(case.w[:, None] > 0, case.values, 0)
    expected = add_by_group(np.hstack([ones, weighted_values]))
    assert_allclose(device.compute_grouped_totals(case.columns, *arguments), expected, 1e-12, 1e-11)

    shift = draw_values((group_count, case.values.shape[1]))
    for input_origin in None, shift:
        origin, *sums = device.compute_grouped_sums(case.columns, *arguments, input_origin)
        d = np.where(is_present, case.values - origin[codes], 0)
        expected = [add_by_group(terms) for terms in (is_present, d, d * d, ~is_present)]
        assert_allclose(sums, expected, rtol=1e-12, atol=1e-11)
        if input_origin is None:
            assert_array_equal(add_by_group(is_present & (d == 0)) > 0, expected[0] > 0)
        else:
            assert_array_equal(origin, input_origin)

    powers = device.compute_power_sums(case.columns, shift, case.weights, arguments[0])
    expected = [add_by_group(terms) for terms in (is_present, d, d**2, d**3, d**4, ~is_present)]
    assert_allclose(powers[:6], expected, rtol=1e-11, atol=1e-9)
    for actual, sign in (powers[6], 1), (powers[7], -1):
        minima = np.full((group_count + 1, shift.shape[1]), np.inf)
        np.fmin.at(minima, codes[case.w > 0], sign * case.values[case.w > 0])
        assert_array_equal(sign * actual, minima[:-1])


def check_sizes(device, layout, dtype, sizes):
    for index, (row_count, column_count, group_count) in enumerate(sizes):
        case = Case(
            device, draw_values((row_count, column_count), dtype, missing=True), layout, index % 2
        )
        codes = np.random.default_rng(row_count).integers(-1, group_count, row_count)
        check_grouped_sums(device, case, codes, group_count)


@each_layout
def test_sums_are_separated_by_group(device, layout, dtype):
    check_sizes(device, layout, dtype, SIZES)


@each_layout
def test_sorted_rows_give_the_same_sums(cuda, layout, dtype):
    with force_sorting(chunk_rows=512):
        check_sizes(cuda, layout, dtype, [(1, 1, 1), (1031, 3, 2), (600, 8, 5), (131, 67, 7)])


@pytest.mark.parametrize("sorts", [False, True])
@pytest.mark.parametrize("pattern", ["sorted", "one group", "no group"])
def test_skewed_groups_are_summed(cuda, pattern, sorts):
    codes = {"sorted": np.arange(17000) // 6000 * 7, "one group": 20, "no group": -1}[pattern]
    case = Case(cuda, draw_values((17000, 1), F32))
    with force_sorting() if sorts else nullcontext():
        check_grouped_sums(cuda, case, np.broadcast_to(codes, 17000).astype(np.int32), 21)


@pytest.mark.parametrize("group_count", [1, 1023, 1024, 2**20])
def test_the_sort_by_group_is_stable(cuda, group_count):
    from dmlstats.devices.cuda.grouped import sort_rows_by_group

    codes = np.random.default_rng(0).integers(-1, group_count, 13001)
    codes[::3] = group_count - 1
    groups = np.where(codes < 0, group_count, codes)
    rows = groups.argsort(kind="stable")
    entries = cuda.to_host(sort_rows_by_group(cuda.to_device(codes), group_count))
    assert_array_equal(entries, groups[rows] << 32 | rows)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_negative_value_shows_in_nonnegative_totals(device, weighted):
    values, codes = np.ones((7, 3)), device.to_device(np.arange(7) % 2)
    for last_value in 0, -1e-300:
        values[-1, -1] = last_value  # With weights, this row has none.
        case = Case(device, values, weighted=weighted)
        totals = device.compute_grouped_totals(
            case.columns, codes, 2, case.weights, nonnegative=True
        )
        assert np.isnan(totals).any() == (last_value < 0)


@each_layout
def test_distances_are_scaled_for_each_center(device, layout, dtype):
    for n, p, center_count in SIZES[:-1]:
        case, center_count = Case(device, draw_values((n, p), dtype), layout), min(center_count, 9)
        centers, scales = draw_values((2, center_count, p))
        out = device.allocate((n, center_count), F64, "F")
        device.write_scaled_distances(case.columns, centers, scales**2, out)
        expected = (((case.values[:, None] - centers) * scales) ** 2).sum(axis=2)
        assert_allclose(device.to_host(out), expected, rtol=1e-13)


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for arguments in zip(LAYOUTS[:2], (F32, F64), strict=True):
        test_sums_are_separated_by_group(device, *arguments)
        test_distances_are_scaled_for_each_center(device, *arguments)
        test_sorted_rows_give_the_same_sums(device, *arguments)
