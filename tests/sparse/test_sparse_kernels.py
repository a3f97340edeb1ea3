"""The CPU kernels give the same results for sparse panels as NumPy does for dense arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.loaders import dense_sparse_split
from tests.sparse.tables import make_edge_case_columns, split_into_panels

device = cpu_device()


@pytest.fixture(params=["s", "sd", "dssd", "sdf"])
def panel_codes(request):
    return request.param


@pytest.fixture(params=[0, 1, 1300])
def table(request, panel_codes, monkeypatch):
    """Return sparse columns, their values, and a shift near their mean."""
    monkeypatch.setattr(dense_sparse_split, "_DENSE_CHUNK_ELEMENTS", 4000)
    X = make_edge_case_columns(request.param)
    X[:, 6:] = X[:, 6:].astype(np.float32)
    columns = split_into_panels(X, panel_codes)
    return columns, X, columns.round_shift(make_edge_case_columns(500).mean(axis=0))


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def weights(request, table):
    rng, n_rows = np.random.default_rng(3), len(table[1])
    return rng.random(n_rows) * (np.arange(n_rows) % 5 != 4) if request.param else None


def get_weights_or_ones(weights, X):
    return np.ones(len(X)) if weights is None else weights


def assert_same_products(actual, design):
    expected = design.T @ design
    norms = np.sqrt(expected.diagonal()) + 1
    assert_allclose(actual / norms / norms[:, None], expected / norms / norms[:, None], atol=1e-12)


def test_row_samples_match_numpy(table):
    columns, X, _ = table
    assert_array_equal(device.sample_rows(columns, 60), X[:: max(1, len(X) // 60)][:60].T)


def test_shifted_sums_match_numpy(table, weights):
    columns, X, shift = table
    row_weights, deviations = get_weights_or_ones(weights, X), X - shift
    expected = [
        row_weights @ np.ones_like(deviations),
        row_weights @ deviations,
        row_weights @ deviations**2,
        0 * shift,
    ]
    assert_allclose(device.compute_shifted_sums(columns, shift, weights), expected, 1e-12, 1e-10)


def test_gram_matrix_and_r_factor_match_numpy(table, weights):
    columns, X, shift = table
    design = np.sqrt(get_weights_or_ones(weights, X))[:, None] * np.c_[X - shift, np.ones(len(X))]
    gram, _ = device.compute_shifted_gram(columns, shift, weights, np.dtype(np.float64))
    assert_same_products(gram, design)
    assert_array_equal(gram, gram.T)
    r_factor = device.compute_shifted_qr(columns, shift, weights)
    assert_same_products(r_factor.T @ r_factor, np.roll(design, 1, axis=1))


@pytest.mark.parametrize(
    ("output_count", "order"), [(1, "C"), (3, "F"), (6, "C"), (21, "C"), (None, "C")]
)
def test_affine_maps_match_numpy(table, output_count, order):
    columns, X, shift = table
    rng = np.random.default_rng(0)
    matrix, bias = (
        rng.normal(size=(9, output_count) if output_count else 9),
        rng.normal(size=output_count or 9),
    )
    out = np.empty((len(X), len(bias)), order=order)
    assert not device.apply_affine(columns, shift, matrix, bias, out)
    expected = (X - shift) @ (matrix if output_count else np.diag(matrix)) + bias
    assert_allclose(out, expected, 1e-12, 1e-12)


def test_grouped_sums_match_numpy(table, weights):
    columns, X, shift = table
    codes, origin = np.arange(len(X)) % 4 - 1, np.tile(shift, (3, 1))
    membership = (codes == np.arange(3)[:, None]) * get_weights_or_ones(weights, X)
    for initial_origin in origin, None:
        sums = device.compute_grouped_sums(columns, codes, 3, weights, initial_origin)
        deviations = X - sums[0][codes]
        expected = [
            membership @ np.ones_like(deviations),
            membership @ deviations,
            membership @ deviations**2,
            0 * origin,
        ]
        assert_allclose(sums[1:], expected, 1e-12, 1e-9)
        assert initial_origin is None or np.array_equal(sums[0], initial_origin)
    totals = device.compute_grouped_totals(columns, codes, 3, weights)
    assert_allclose(totals, membership @ np.c_[np.ones(len(X)), X], 1e-12, 1e-12)


def test_kernels_without_a_sparse_form_match_their_dense_results(table, weights):
    columns, X, shift = table

    def run_kernels(columns):
        distances = np.empty((len(X), 2), order="F")
        device.write_scaled_distances(
            columns, np.array([shift, shift + 1]), np.ones((2, 9)), distances
        )
        pairs = np.tile(shift, (9, 1)).T.copy()
        return [
            device.compute_min_max(columns, weights),
            device.compute_power_sums(columns, shift[None], weights, None),
            device.compute_pairwise_sums(columns, pairs, weights, np.ones((9, 9), bool)),
            distances,
        ]

    for actual, expected in zip(run_kernels(columns), run_kernels(Columns((X,))), strict=True):
        assert_allclose(actual, expected, 1e-10, 1e-9)


@pytest.mark.parametrize("column", [0, 1, 8])
def test_a_stored_nan_affects_only_its_column(panel_codes, column):
    X = make_edge_case_columns(300)
    X[7, column] = np.nan
    columns, is_bad = split_into_panels(X, panel_codes), np.arange(9) == column
    shift = columns.round_shift(np.nanmean(X, axis=0))
    weight, _, squares, missing = device.compute_shifted_sums(columns, shift, None)
    assert_array_equal([weight, missing], [300 - is_bad, is_bad])
    assert np.isfinite(squares).all()
    gram, _ = device.compute_shifted_gram(columns, shift, None, np.dtype(np.float64))
    assert_array_equal(np.isnan(gram.diagonal()[:-1]), is_bad)
    assert device.apply_affine(columns, shift, np.zeros((9, 2)), np.zeros(2), np.empty((300, 2)))


@pytest.mark.parametrize(
    "rows", [slice(3, 9), slice(1, None, 4), np.array([5, 0, 5]), np.arange(20) % 3 == 0]
)
def test_a_panel_indexes_rows_like_an_array(rows):
    X = make_edge_case_columns(20)
    assert_array_equal(split_into_panels(X, "s").panels[0][rows].to_scipy().toarray(), X[rows])
