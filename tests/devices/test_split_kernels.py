"""The kernels behind splits and folds, against NumPy and, for the permutation, against the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dmlstats.devices import cpu_device

ROW_COUNTS = [1, 33, 5001]
LAYOUTS = {
    "rows": lambda array: array,
    "columns": lambda array: array.T.copy().T,
    "one column": lambda array: array[:, 1],
    "unaligned": lambda array: array[1:, 1:],
    "reversed": lambda array: array[::-1, ::-2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "column_count"), [("f4", 8), ("f4", 301), ("f8", 3), ("i1", 4)])
def test_take_rows_copies_any_layout(device, layout, dtype, column_count):
    rng = np.random.default_rng(0)
    values = rng.integers(-99, 99, (70, column_count)).astype(dtype)
    indices = rng.integers(0, 69, 101)
    actual = device.take_rows(LAYOUTS[layout](device.to_device(values)), device.to_device(indices))
    assert actual.dtype == dtype
    assert_array_equal(device.to_host(actual), LAYOUTS[layout](values)[indices])


@pytest.mark.parametrize("row_count", [0, *ROW_COUNTS])
@pytest.mark.parametrize("is_outside", [False, True])
def test_select_rows_lists_a_split_or_its_complement(device, row_count, is_outside):
    split_ids = np.random.default_rng(0).integers(0, 3, row_count, np.int32)
    expected = np.flatnonzero((split_ids == 2) != is_outside)
    for selected_count in None, len(expected):
        actual = device.select_rows(device.to_device(split_ids), 2, is_outside, selected_count)
        assert_array_equal(device.to_host(actual), expected)


@pytest.mark.parametrize("row_count", [0, *ROW_COUNTS])
@pytest.mark.parametrize("code_count", [1, 3000])
def test_count_codes_keeps_the_order_of_first_appearance(device, row_count, code_count):
    codes = np.random.default_rng(0).integers(0, code_count, row_count)
    distinct_codes, counts = device.count_codes(device.to_device(codes), code_count)
    assert distinct_codes.tolist() == list(dict.fromkeys(codes.tolist()))
    assert_array_equal(counts, np.bincount(codes)[distinct_codes])


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("stratum_count", [1, 40])
@pytest.mark.parametrize("earlier_rows", [0, 2**33])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_assign_splits_equals_the_cpu(cuda, row_count, stratum_count, earlier_rows, is_shuffled):
    rng = np.random.default_rng(0)
    strata = rng.integers(0, stratum_count, row_count)
    totals = earlier_rows + np.bincount(strata, minlength=stratum_count)
    edges = totals[:, None] * np.arange(6) // 5
    keys = rng.integers(0, 2**64, stratum_count * is_shuffled, np.uint64)
    results = []
    for device in cuda, cpu_device():
        ranks = np.full(stratum_count, earlier_rows)
        codes = device.to_device(strata) if stratum_count > 1 else None
        results.append(device.to_host(device.assign_splits(codes, row_count, ranks, edges, keys)))
        assert_array_equal(ranks, totals)
    assert_array_equal(*results)


@pytest.mark.parametrize("row_count", [0, *ROW_COUNTS, 70_000])
def test_permute_rows_equals_the_cpu(cuda, row_count):
    rows, key = 3 * np.arange(row_count), np.uint64(2**63 + 5)
    expected = cpu_device().permute_rows(rows, key)
    assert_array_equal(np.sort(expected), rows)
    assert_array_equal(cuda.to_host(cuda.permute_rows(cuda.to_device(rows), key)), expected)


def check_ragged_shapes(device):
    test_permute_rows_equals_the_cpu(device, 33)
    for dtype, column_count in ("f4", 8), ("f4", 301), ("f8", 3):
        test_take_rows_copies_any_layout(device, "rows", dtype, column_count)
    test_select_rows_lists_a_split_or_its_complement(device, 33, True)
    test_assign_splits_equals_the_cpu(device, 33, 40, 0, True)
