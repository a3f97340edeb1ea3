"""The kernels that count and encode labels, against NumPy and pandas."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats.devices.columns import STORAGE_DTYPES


def draw_integers(low, high, size):
    return np.random.default_rng(size).integers(low, high, size)


COLUMNS = {
    "empty": np.zeros(0, np.int32),
    "boolean": np.array([True, True]),
    "int8 limits": np.array([127, -128, 5, 127], np.int8),
    "uint64 limit": np.array([2**64 - 1, 2**64 - 2], np.uint64),
    "uint64 both ends": np.array([2**64 - 1, 0, 1], np.uint64),
    "int64 limits": np.array([-(2**63), 2**63 - 1, 0]),
    "int64 maximum": np.array([2**63 - 1, 2**63 - 3]),
    "inexact in float64": np.array([2**53 + 1, 2**53]),
    "signed zeros": np.array([3, -0.0, 0, 3], np.float32),
    "fractions": np.array([0.5, 1, 0.5, np.nan, -0.0, 0.0]),
    "large floats": np.array([2.0**53, 2.0**53 + 2, 1e300]),
    "infinite": np.array([np.inf, np.inf]),
    "missing": np.array([1, np.nan, 2]),
    "all missing": np.full(3, np.nan),
    "late labels": np.append(np.zeros(5000, int), [2, 1]),
    "sorted": np.arange(9000, dtype=np.int32) // 3000,
    "equal modulo the table": np.array([1, 4097, 1]),
    "more than the cache": draw_integers(0, 9000, 9001),
    "around zero": draw_integers(-3000, 3000, 9001),
    "far from zero": draw_integers(10**12, 10**12 + 50, 9001),
    "wide range": draw_integers(0, 50, 300) * 10**9,
}


def check_encoding(device, column, stride=1):
    keys = as_keys(device.to_device(column.repeat(stride))[::stride], "by", device)
    assert device.holds(keys.codes)
    codes, is_present = device.to_host(keys.codes), ~pd.isna(column)
    assert_array_equal(codes >= 0, is_present)
    assert_array_equal(keys.values[codes[is_present]], column[is_present], strict=True)
    assert len(keys.values) == len(np.unique(column[is_present]))
    assert keys.has_missing_labels() == (not is_present.all())
    if keys.counts is not None:
        assert_array_equal(keys.counts, np.bincount(codes[is_present]))


@pytest.mark.parametrize("name", COLUMNS)
def test_codes_index_the_labels(device, name):
    check_encoding(device, COLUMNS[name])


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_strided_labels_of_every_dtype_are_encoded(device, dtype):
    check_encoding(device, draw_integers(-3, 4, 100).astype(dtype), stride=3)


def test_wide_labels_are_encoded_across_chunks(cuda):
    with patch("dmlstats.devices.cuda.labels._CHUNK_ROWS", 4):
        check_encoding(cuda, np.array([0.5, 9, 0.5, 7, np.nan, 1e9, 0.5, -2, 9]))


@pytest.mark.parametrize(
    ("low", "high", "row_count"), [(0, 2, 1), (-1, 2, 300), (60, 70, 2049), (-20, 100, 9001)]
)
def test_pairs_are_counted_without_codes(cuda, low, high, row_count):
    first = draw_integers(low, high, row_count).astype(np.int16)
    second = (np.roll(first, 1) // 2 * 2).astype(np.float32)
    pairs = cuda.count_combinations([cuda.to_device(first), cuda.to_device(second)])
    expected = pd.crosstab(first, second)
    assert_array_equal(pairs.values[0], expected.index, strict=True)
    assert_array_equal(pairs.values[1], expected.columns, strict=True)
    assert_array_equal(pairs.counts, expected)


@pytest.mark.parametrize("labels", [[0, np.nan], [0, 0.5], [0, 64], [0, np.inf]])
def test_pairs_that_need_codes_are_not_counted(cuda, labels):
    columns = cuda.to_device(np.array(labels, float)), cuda.to_device(np.arange(2))
    assert cuda.count_combinations(columns) is None
    assert cuda.count_combinations(columns[::-1]) is None


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    check_encoding(device, COLUMNS["around zero"])
    test_pairs_are_counted_without_codes(device, 60, 70, 2049)
