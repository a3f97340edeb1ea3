"""Indicator panels, and the CUDA kernels for imputation, category coding and polynomial terms."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices.columns import Columns
from dmlstats.devices.indicator_panel import IndicatorPanel, download_indicators

FLOAT_DTYPES = ["f4", "f8"]


def import_launchers():
    """Import the module only when the `cuda` fixture has provided CuPy."""
    return import_module("dmlstats.devices.cuda.column_maps")


def make_indicators(cuda):
    """Return a panel on the GPU, and its values."""
    codes = np.random.default_rng(0).integers(-1, 12, (37, 2), np.int32)
    panel = IndicatorPanel(cuda.to_device(codes)[:, 1], range(3, 10), np.dtype(np.float64))
    return panel, (codes[:, 1:] == np.arange(3, 10)).astype(np.float64)


def test_kernels_read_indicator_panels_as_dense_columns(cuda):
    panel, values = make_indicators(cuda)
    numbers = np.random.default_rng(1).normal(size=(37, 2))
    columns = Columns((panel[:, :3], cuda.to_device(numbers), panel))
    design = np.hstack([values[:, :3] - 0.5, numbers - 0.5, values - 0.5, np.ones((37, 1))])
    gram, _ = cuda.compute_shifted_gram(columns, np.full(12, 0.5), None, np.dtype(np.float64))
    assert_allclose(gram, design.T @ design, atol=1e-12)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[5:30:2],
        np.s_[:, 2:5],
        np.s_[3:, 4],
        np.s_[:, ::-2],
        np.array([4, 4, 0]),
        np.s_[:, np.array([6, 0])],
    ],
    ids=repr,
)
def test_indicator_panel_is_indexed_like_an_array(cuda, key):
    panel, values = make_indicators(cuda)
    assert_array_equal(cuda.to_host(panel[key]), values[key])


def test_indicator_panels_download_as_one_sparse_panel(cuda):
    panel, values = make_indicators(cuda)
    actual = download_indicators([panel[:, 4:], panel])
    assert_array_equal(actual.to_dense(), np.hstack([values[:, 4:], values]))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(("width", "order"), [(1, "C"), (7, "C"), (7, "F"), (290, "C")])
def test_fill_missing_fills_and_indicates(cuda, dtype, width, order):
    rng = np.random.default_rng(0)
    values = rng.choice([np.nan, 0.1, 2.0, -3.5], (301, width)).astype(dtype, order=order)
    fills, is_missing = rng.normal(size=width), np.isnan(values) | (values == 0.1)
    panel, out = cuda.to_device(values), cuda.allocate((301, width + 1), dtype, order)
    columns = Columns((panel, panel[:, :1]))
    assert import_launchers().fill_missing(columns, 0.1, fills, out)
    expected = np.hstack([np.where(is_missing, fills, values), is_missing[:, :1]])
    assert_array_equal(cuda.to_host(out), expected.astype(dtype))
    panel[-1, -1] = -np.inf
    assert not import_launchers().fill_missing(columns, 0.1, fills, out)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize("label_count", [1, 6, 5000])
def test_look_up_codes_indexes_or_searches_labels(cuda, dtype, label_count):
    launchers, rng = import_launchers(), np.random.default_rng(0)
    steps = [1, 3, 0.25, 1e6]
    labels = np.arange(-2, label_count - 2)[:, None] * np.array(steps)
    codes = rng.permutation(label_count) - 1
    values = rng.choice([np.nan, *np.arange(-4, 9, 0.5), label_count - 3], (99, 4)) * steps
    lookups = [launchers.Lookup(column, codes, -7, -9, True, True) for column in labels.T]
    expected = np.where(np.isnan(values), -7, -9)
    rows, columns, indices = np.nonzero(values[:, :, None] == labels.T)
    expected[rows, columns] = codes[indices]
    out = cuda.allocate((99, 4), dtype)
    assert launchers.look_up_codes(Columns((cuda.to_device(values),)), lookups, out)
    assert_array_equal(cuda.to_host(out), expected)


@pytest.mark.parametrize(
    ("value", "allows_missing", "allows_unknown", "is_valid"),
    [
        (2.0, False, False, True),
        (np.nan, True, False, True),
        (np.nan, False, False, False),
        (1.5, True, False, False),
        (np.inf, True, True, False),
    ],
)
def test_look_up_codes_reports_invalid_values(
    cuda, value, allows_missing, allows_unknown, is_valid
):
    launchers = import_launchers()
    lookup = launchers.Lookup(np.array([1, 2]), np.arange(2), 0, 0, allows_missing, allows_unknown)
    columns = Columns((cuda.to_device(np.array([[1.0], [value]])),))
    assert bool(launchers.look_up_codes(columns, [lookup], cuda.allocate((2, 1), "i4"))) == is_valid


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_multiply_terms_follows_cofactors(cuda, dtype):
    values = np.random.default_rng(0).integers(-9, 9, (45, 2)).astype(dtype)
    terms, out = np.array([[0, 0], [0, 0], [1, 0], [0, 2], [1, 3]]), cuda.allocate((45, 3), dtype)
    columns = Columns((cuda.to_device(values),))
    assert import_launchers().multiply_terms(columns, terms, np.array([0, 1, 4]), out)
    a, b = values.T
    assert_array_equal(cuda.to_host(out), np.column_stack([np.ones(45), a, a * b * b]))


def check_ragged_shapes(device):
    for dtype in FLOAT_DTYPES:
        test_fill_missing_fills_and_indicates(device, dtype, 7, "C")
        test_multiply_terms_follows_cofactors(device, dtype)
    for dtype in import_launchers().CODE_DTYPES:
        test_look_up_codes_indexes_or_searches_labels(device, dtype, 6)
