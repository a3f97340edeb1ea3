"""Kernels that only the CPU has, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.glm.argmax_softmax import write_argmax, write_softmax
from dmlstats.devices.cpu.linalg.affine import _try_apply_in_place
from dmlstats.devices.cpu.moments.shift_estimate import estimate_shift
from dmlstats.devices.kernel_api.quantiles import Segments


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("distinct_count", [1, 3, 10**6])
def test_select_ranks_matches_sorting(rng, weighted, distinct_count):
    lengths = np.array([1, 2, 7, 0, 64, 1001, 140_000])
    starts, indices = np.append(0, lengths.cumsum()), np.flatnonzero(lengths)
    values = rng.integers(distinct_count, size=starts[-1]).astype(float)
    values[5::11], values[6::13] = np.inf, -np.inf
    weights = rng.integers(1, 4, len(values)).astype(float) if weighted else None
    spans = [slice(starts[index], starts[index + 1]) for index in indices]
    counts = weights.astype(int) if weighted else np.ones(len(values), int)
    sorted_segments = [np.sort(values[span].repeat(counts[span])) for span in spans]
    fractions = np.append(rng.random(20), [-1, 0, 0.5, 0.5, 1, 2])
    ranks = np.floor([fractions * len(segment) for segment in sorted_segments])
    segments = Segments(values, weights, lengths, np.diff(np.append(0, counts.cumsum())[starts]))

    actual = cpu_device().select_ranks(segments, indices, ranks, threads=2)

    for segment, offsets, row in zip(sorted_segments, ranks.astype(int), actual, strict=True):
        assert_array_equal(row, segment.take(offsets, mode="clip"))


@pytest.mark.parametrize("weighted", [False, True])
def test_bucketize_without_edges_copies_each_value_to_its_segment(rng, weighted):
    row_major, column_major = rng.random((301, 5)), rng.random((2, 301), np.float32).T
    row_major[::7, 1] = np.nan
    panels = row_major, column_major, rng.integers(9, size=(602, 1))[::-2]
    table, groups = np.hstack(panels), rng.integers(-1, 3, 301)
    weights = rng.integers(3, size=301) / 4 if weighted else None

    bucket_weights, min_weights, collected = cpu_device().bucketize(
        Columns(panels), np.empty((4, 8, 0)), np.ones((4, 8, 1), bool), weights, groups
    )

    w = weights if weighted else np.ones(301)
    segments = np.split(np.arange(len(collected.values)), collected.counts.cumsum()[:-1])
    for segment, (group, j) in zip(segments, np.ndindex(4, 8), strict=True):
        is_used, is_missing = (groups == group) & (w > 0), np.isnan(table[:, j])
        is_present = is_used & ~is_missing
        assert_array_equal(collected.values[segment], table[is_present, j])
        assert bucket_weights[group, j].tolist() == [w @ is_present, w @ (is_used & is_missing)]
        assert min_weights[group, j] == w[is_present].min(initial=1)
        if weighted:
            assert_array_equal(collected.weights[segment], w[is_present])
        else:
            assert collected.weights is None


def make_mixed_table(rng, n_rows):
    """Return contiguous and strided panels, with ties, NaN, and values far from zero."""
    with_nan = np.where(
        rng.random((n_rows, 11)) < np.linspace(0, 1, 11), np.nan, rng.random((n_rows, 11))
    )
    panels = [with_nan, 1e12 + rng.random((2, n_rows)).T, rng.normal(size=(n_rows, 3)).astype("f4")]
    panels += [rng.integers(5, size=(n_rows, 2)).astype(dtype) for dtype in ("i8", "i4", "u1")]
    panels += [rng.choice([-np.inf, -1e300, 0, 1e-300, np.inf], (n_rows, 2))[:, :1]]
    return Columns(tuple(panels)), np.hstack(panels)


@pytest.mark.parametrize("n_rows", [1, 131, 2053, 30_011])
def test_in_place_sums_match_numpy(n_rows, rng):
    columns, table = make_mixed_table(rng, n_rows)
    columns, table = Columns(columns.panels[:-1]), table[:, :-1]
    table[n_rows // 5, 0] = columns.panels[0][n_rows // 5, 0] = np.nan
    table[n_rows // 2, 11] = columns.panels[1][n_rows // 2, 0] = np.nan
    shift = np.nan_to_num(table[0])
    for weights in None, rng.random(n_rows) * (np.arange(n_rows) % 5 != 1):
        w = np.ones(n_rows) if weights is None else weights
        missing, d = np.isnan(table), np.nan_to_num(table - shift)
        is_used = ~missing & (w > 0)[:, None]
        expected = [w @ terms for terms in (is_used, d, d**2, d**3, d**4, missing)]
        expected += (
            table.min(0, initial=np.inf, where=is_used),
            table.max(0, initial=-np.inf, where=is_used),
        )

        actual = cpu_device().compute_power_sums(columns, shift[None], weights, None)[:, 0]
        squares = cpu_device().compute_shifted_sums(columns, shift, weights)

        assert_allclose(actual, expected, rtol=1e-12, atol=1e-10)
        assert_allclose(squares, np.array(expected)[[0, 1, 2, 5]], rtol=1e-12, atol=1e-10)
        assert len(set(squares[0, ~missing.any(axis=0)])) == 1


@pytest.mark.parametrize("n_groups", [1, 4])
@pytest.mark.parametrize("n_rows", [131, 20_003])
@pytest.mark.parametrize(("collects", "one_array"), [(False, False), (True, False), (True, True)])
def test_simd_brackets_match_the_binary_search(n_groups, n_rows, collects, one_array, rng):
    columns, table = make_mixed_table(rng, n_rows)
    columns = Columns((np.ascontiguousarray(table),)) if one_array else columns
    groups = rng.integers(-1, n_groups - 1, n_rows) if n_groups > 1 else None
    rows = rng.integers(n_rows, size=(n_groups, 6))
    edges = np.sort(np.nan_to_num(table[rows], nan=np.inf, posinf=np.inf, neginf=-np.inf).mT)
    collect_mask = np.broadcast_to(np.arange(7) % 2 * collects > 0, (*edges.shape[:2], 7))

    compared = cpu_device().bucketize(columns, edges, collect_mask, None, groups)
    searched = cpu_device().bucketize(columns, edges, collect_mask, np.ones(n_rows), groups)

    assert_array_equal(compared.bucket_weights, searched.bucket_weights)
    pairs = [
        np.array([segments.values, np.arange(len(segments.counts)).repeat(segments.counts)])
        for segments in (compared.collected, searched.collected)
    ]
    assert_array_equal(*(pair[:, np.lexsort(pair)] for pair in pairs))


@pytest.mark.parametrize("n_classes", [2, 3, 11])
@pytest.mark.parametrize("order", ["C", "F"])
def test_probabilities_are_accurate_down_to_subnormal_floats(rng, n_classes, order):
    scores = rng.standard_normal((777, n_classes)) * np.geomspace(1e-3, 700, 777)[:, None]
    scores[0, 0], scores[1], scores[2, -1] = -np.inf, 3, -np.inf
    scores = np.asfortranarray(scores)
    labels, out = np.empty((777, 1), np.intp), np.empty((800, n_classes), order=order)[:777]

    write_argmax(scores, labels)
    write_softmax(scores.copy("F"), out)

    assert_array_equal(labels[:, 0], scores.argmax(axis=1))
    assert_allclose(out, scipy.special.softmax(scores, axis=1), rtol=2e-13, atol=1e-320)


def test_the_shift_ignores_outliers_and_is_exact_for_constants(rng):
    table = rng.standard_normal((63, 5)) + 1e6
    table[:3, 0], table[:, 1], table[:, 2], table[:60, 3] = 1e300, 0.1, np.nan, np.inf
    table[::2, 4], table[1::2, 4] = -1.7e308, 1.7e308

    row = estimate_shift(Columns((table,)))

    assert_allclose(row[[0, 3]], 1e6, atol=3)
    assert row[1:3].tolist() == [0.1, 0]
    assert np.isfinite(row[4])


@pytest.mark.parametrize("order", ["C", "F"])
def test_long_columns_of_mixed_types_are_summed_and_multiplied_in_place(rng, order):
    dtypes = np.int64, np.float32, np.int32, np.float64
    panels = [rng.integers(-(2**20), 2**20, (9001, 3)).astype(dtype, order) for dtype in dtypes]
    panels[0] += 2**40
    table, shift, matrix = np.hstack(panels), np.full(12, 3.0), rng.random((12, 1))
    out = np.empty((9001, 1))

    assert _try_apply_in_place(Columns(tuple(panels)), shift, matrix, np.ones(1), out) is False
    panels[1][5000, 0] = table[5000, 3] = panels[3][-1, 2] = table[-1, 11] = np.nan
    sums = cpu_device().compute_shifted_sums(Columns(tuple(panels)), shift, None)

    complete, missing = ~np.isnan(table).any(axis=1), np.isnan(table).sum(axis=0)
    assert_allclose(out[complete], (table[complete] - 3) @ matrix + 1, rtol=1e-14)
    powers = [np.nansum((table - 3) ** power, axis=0) for power in (1, 2)]
    assert_allclose(sums, [9001 - missing, *powers, missing], rtol=1e-13)
