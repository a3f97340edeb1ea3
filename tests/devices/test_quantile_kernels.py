"""The kernels of histograms, selection and AUC on every device, against NumPy."""

from math import fsum

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.quantiles import Segments
from tests.devices.test_group_kernels import each_layout
from tests.devices.test_kernel_contracts import LAYOUTS, Case, draw_values

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# Rows, columns, groups (0 for none), edges, and whether there are weights.
BUCKETIZE_CASES = [
    (1, 1, 0, 5, False),
    (3, 5, 3, 0, True),
    (9133, 4, 0, 2, False),
    (4133, 3, 3, 6, False),
    (236, 12, 0, 60, True),
    (45, 139, 0, 1, False),
    (45, 139, 3, 4, True),
    (700, 5, 9, 300, False),  # The tables of these two exceed shared memory.
    (700, 2, 9, 300, True),
]


def find_buckets(values, edges):
    buckets = 2 * edges.searchsorted(values) + np.isin(values, edges)
    return np.where(np.isnan(values), 2 * len(edges) + 1, buckets)


def upload_optional(device, array):
    return None if array is None else device.to_device(array)


def check_bucketize(device, case, edges, mask, codes, expected_fraction=1.0):
    result = device.bucketize(
        case.columns, edges, mask, case.weights, upload_optional(device, codes), expected_fraction
    )
    collected = result.collected
    values = device.to_host(collected.values)
    weights = np.ones(len(values)) if case.weights is None else device.to_host(collected.weights)
    assert len(values) == collected.counts.sum()
    for index, (group, column) in enumerate(np.ndindex(edges.shape[:2])):
        rows = (case.w > 0) & (codes is None or codes == group)
        x, w = case.values[rows, column], case.w[rows]
        buckets = find_buckets(x, edges[group, column])
        expected = np.bincount(buckets, w, 2 * edges.shape[2] + 2)
        assert np.allclose(result.bucket_weights[group, column], expected, 1e-12, 0)
        assert result.min_weights[group, column] == w[~np.isnan(x)].min(initial=1)
        is_collected = mask[group, column, buckets // 2] & (buckets % 2 == 0)
        segment = slice(*collected.starts[index : index + 2])
        actual_pairs = sorted(zip(values[segment], weights[segment], strict=True))
        assert actual_pairs == sorted(zip(x[is_collected], w[is_collected], strict=True))
        assert collected.weight_sums[index] == pytest.approx(w[is_collected].sum(), 1e-12)


@each_layout
def test_bucketize_weighs_buckets_and_collects_intervals(device, layout, dtype):
    rng = np.random.default_rng(0)
    for index, (n, p, group_count, edge_count, is_weighted) in enumerate(BUCKETIZE_CASES):
        values = np.round(draw_values((n, p), dtype, missing=True) * 4) / 4
        values[1:2], values[2:3] = np.inf, -np.inf
        shape = max(group_count, 1), p
        edges = (rng.integers(-2, 12, (*shape, edge_count)) / [2, 2, 3][index % 3]).round(9)
        edges = np.sort(np.where(rng.random(edges.shape) < 0.1, np.inf, edges))
        edges[:, ::2, :1] = -np.inf
        mask = rng.random((*shape, edge_count + 1)) < 0.5
        codes = rng.integers(-1, group_count, n) if group_count else None
        check_bucketize(device, Case(device, values, layout, is_weighted), edges, mask, codes)


def test_bucketize_collects_more_than_expected(device):
    case, mask = Case(device, draw_values((30_001, 4), np.float32)), np.ones((1, 4, 2), bool)
    check_bucketize(device, case, np.zeros((1, 4, 1)), mask, None, expected_fraction=0)


@pytest.mark.parametrize("column_count", [1, 6, 7])
def test_narrow_tables_are_folded(cuda, monkeypatch, column_count):
    monkeypatch.setattr("dmlstats.devices.cuda.column_descriptors._MIN_FOLDED_VALUES", 0)
    case = Case(cuda, draw_values((1003, column_count), np.float32, missing=True))
    edges = np.arange(2.0 * column_count).reshape(1, -1, 2)
    check_bucketize(cuda, case, edges, np.tile([False, True, False], (1, column_count, 1)), None)


@each_dtype
@pytest.mark.parametrize(
    ("low", "high", "edge_count"),
    [(-1, 1, 11), (0, 0.7, 101), (1e6, 1e6 + 1, 50), (-3e38, 3e38, 9), (0, 1, 30_001)],
)
def test_values_adjacent_to_evenly_spaced_edges_get_exact_bins(
    device, dtype, low, high, edge_count
):
    edges = np.linspace([low, low / 2], [high, high / 2], edge_count).T
    rounded = edges.T[:: 1 + edge_count // 200].astype(dtype)
    neighbors = [np.nextafter(rounded, dtype(limit)) for limit in (-np.inf, np.inf)]
    extremes = np.repeat([[np.nan], [np.inf], [-np.inf], [3.4e38], [-0.0]], 2, axis=1)
    values = np.vstack([rounded, *neighbors, rounded[1:] / 2 + rounded[:-1] / 2, extremes])
    values = np.where(
        abs(values) < np.finfo(np.float32).tiny, np.copysign(0, values), values
    ).astype(dtype)
    actual = device.sum_bin_weights(Columns((device.to_device(values),)), edges, None)
    for column in range(2):
        x = values[:, column].astype(float)
        bins = edges[column].searchsorted(x, "right") + np.isnan(x)
        assert_array_equal(actual[column], np.bincount(bins, minlength=edge_count + 2))


@pytest.mark.parametrize("exponents", [(0, 0, 0), (-300, 0, 300), (-320, -310, -20)])
def test_weights_of_any_magnitude_are_summed_exactly(cuda, rng, exponents):
    values = rng.integers(0, 3, (3000, 1))
    weights = rng.random(3000) * 10.0 ** np.take(exponents, values[:, 0])
    columns, edges = Columns((cuda.to_device(values),)), np.array([[0.0, 1, 2]])
    actual = cuda.sum_bin_weights(columns, edges, cuda.to_device(weights))[0, 1:-1]
    assert_allclose(actual, [fsum(weights[values[:, 0] == k]) for k in range(3)], rtol=4e-16)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("bin_count", [7, 300])
def test_grid_cells_match_histogram2d(device, is_weighted, bin_count):
    values = draw_values((5003, 2), missing=True)
    values[:3] = [[1, 0], [5, 7], [np.inf, 1]]
    x, y = values[:, :1].astype(np.float32), values[:, 1:]
    weights = np.arange(5003) % 7 / 3 if is_weighted else None
    edges = np.linspace(1, 5, bin_count + 1), np.linspace(0, 7, bin_count + 3)
    columns = Columns((device.to_device(x), device.to_device(values)[:, 1:]))
    actual = device.sum_grid_weights(columns, edges, upload_optional(device, weights))
    expected = np.histogram2d(x[:, 0], y[:, 0], edges, weights=weights)[0]
    all_weights = np.ones(5003) if weights is None else weights
    missing = all_weights[np.isnan(values).any(axis=1)].sum()
    outside = all_weights.sum() - missing - expected.sum()
    assert_allclose(actual, [*expected.ravel(), outside, missing], rtol=1e-12)


def test_stratified_rows_are_uniform_within_their_ranges(device):
    draws = [device.to_host(device.draw_stratified_rows(8002, 8, seed)) for seed in range(40)]
    for rows in draws:
        assert_array_equal(rows // 8, np.arange(len(rows)))
        assert rows[-1] < 8002
    assert {len(rows) for rows in draws} == {1000, 1001}
    assert_allclose(np.bincount(np.concatenate(draws) % 8), 5000, rtol=0.06)
    assert_array_equal(device.to_host(device.draw_stratified_rows(8002, 8, 0)), draws[0])


def create_segments(device, counts, distinct_count, dtype, is_weighted):
    """Return segments on the device, and each segment's values and integer weights."""
    rng, total = np.random.default_rng(distinct_count), sum(counts)
    values = rng.choice(rng.normal(size=distinct_count).astype(dtype), total)
    values[5::31], values[6::37] = np.inf, -np.inf
    weights = rng.integers(1, 4, total) if is_weighted else np.ones(total, int)
    parts = [np.split(array, np.cumsum(counts)[:-1]) for array in (values, weights)]
    segments = Segments(
        device.to_device(values.astype(dtype if device.type == "cuda" else float)),
        device.to_device(weights / 4) if is_weighted else None,
        np.array(counts),
        np.array([part.sum() / (4 if is_weighted else 1) for part in parts[1]]),
    )
    return segments, list(zip(*parts, strict=True))


@each_dtype
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("counts", [[1, 2, 7, 0, 64, 1001, 3], [0, 5000, 20]], ids=len)
def test_ranks_are_those_of_the_sorted_segments(device, dtype, is_weighted, counts):
    for distinct_count in 1, 3, 10_000:
        segments, parts = create_segments(device, counts, distinct_count, dtype, is_weighted)
        indices, unit = np.flatnonzero(counts), 0.25 if is_weighted else 1
        repeated = [np.sort(parts[index][0].repeat(parts[index][1])) for index in indices]
        ranks = np.floor(np.outer(list(map(len, repeated)), [-1, 0, 0.2, 0.5, 0.93, 1, 2]))
        pairs = zip(repeated, ranks.astype(int), strict=True)
        expected = [values.take(row, mode="clip") for values, row in pairs]
        assert_array_equal(device.select_ranks(segments, indices, ranks * unit, 1), expected)
        segments = device.sort_segments(segments, indices, 1)
        expected = [values[len(values) * np.arange(1, 16, 2) // 16] for values in repeated]
        assert_array_equal(
            device.to_host(device.take_evenly_spaced(segments, indices, 8)), expected
        )
        squares = [((weights * unit) ** 2).sum() for _, weights in parts]
        assert_allclose(device.sum_squared_weights(segments), squares, rtol=1e-9)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_selection_from_a_long_segment_sorts_it(cuda, monkeypatch, is_weighted):
    monkeypatch.setattr("dmlstats.devices.cuda.segments._MAX_CHEAP_SELECTION", 0)
    test_ranks_are_those_of_the_sorted_segments(cuda, np.float32, is_weighted, [0, 500, 20])


@each_dtype
@pytest.mark.parametrize("is_weighted", [False, True])
def test_u_statistics_count_pairs_and_half_the_ties(device, dtype, is_weighted):
    segments, parts = create_segments(device, [300, 0, 700, 1], 200, dtype, is_weighted)
    segments = device.sort_segments(segments, np.arange(4), 1)
    for index, (x, x_weights) in enumerate(parts):
        expected = [x_weights @ ((x[:, None] > y) + (x[:, None] == y) / 2) @ w for y, w in parts]
        expected[index] = 0
        actual = device.compute_u_statistics(segments, index, np.arange(4))
        assert_allclose(actual * (16 if is_weighted else 1), expected, rtol=1e-14)


@each_dtype
def test_copy_segments_moves_and_drops_segments(device, dtype):
    source, target = np.arange(9, dtype=dtype), device.to_device(np.zeros(7, dtype))
    starts, target_starts = np.array([0, 2, 2, 5, 9]), np.array([5, 0, -1, 1])
    device.copy_segments(device.to_device(source), starts, target_starts, target)
    assert_array_equal(device.to_host(target), [0, 5, 6, 7, 8, 0, 1])


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for layout, dtype in zip(LAYOUTS[:2], (np.float32, np.float64), strict=True):
        test_bucketize_weighs_buckets_and_collects_intervals(device, layout, dtype)
        test_values_adjacent_to_evenly_spaced_edges_get_exact_bins(device, dtype, -1, 1, 11)
        test_ranks_are_those_of_the_sorted_segments(device, dtype, True, [1, 0, 70])
        test_u_statistics_count_pairs_and_half_the_ties(device, dtype, True)
        test_copy_segments_moves_and_drops_segments(device, dtype)
    for bin_count in 7, 300:
        test_grid_cells_match_histogram2d(device, True, bin_count)
    device.to_host(device.draw_stratified_rows(1001, 4, 0))
