from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats.devices import cpu_device
from dmlstats.devices.cpu.codegen.jit import as_read_only
from dmlstats.devices.cpu.neighbors.heap import MAX_SEQUENTIAL_COLUMNS
from dmlstats.devices.cpu.neighbors.kd_tree import KdTree
from tests.neighbors.reference import find_exact_neighbors


def draw_clusters(rng, shape):
    return rng.choice([-1e6, 0, 1e6], (shape[0], 1)) + rng.normal(size=shape)


def draw_with_outliers(rng, shape):
    return rng.normal(size=shape) * rng.choice([1, 1, 1, 1, 1e12, 1e-30], (shape[0], 1))


KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "far from the origin": lambda rng, shape: rng.normal(1e6, 1, shape),
    "tight clusters far apart": draw_clusters,
    "ties": lambda rng, shape: rng.integers(0, 3, shape),
    "all the same": lambda rng, shape: np.full(shape, 0.1),
    "sorted": lambda rng, shape: np.sort(rng.random(shape), axis=0)[::-1],
    "huge": lambda rng, shape: rng.normal(size=shape) * 1e37,
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-36,
    "outliers": draw_with_outliers,
}
# Points, columns, queries and neighbors.
SIZES = [(1, 1, 5, 1), (7, 3, 4, 7), (331, 1, 33, 3), (501, 9, 2, 5), (403, 67, 49, 20)]
SIZES += [(290, 16, 9, 70)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_the_nearest_points_are_exact(device, kind, dtype, rng):
    for n_points, column_count, n_queries, k in SIZES:
        values = np.ascontiguousarray(KINDS[kind](rng, (n_points + n_queries, column_count)), dtype)
        points, queries = values[:n_points], values[n_points:].astype(float)
        queries[0] = points[-1]
        squares, rows = device.find_neighbors(points, queries, k)
        distances, expected = find_exact_neighbors(points, queries, k)
        assert_allclose(np.sqrt(squares), distances, rtol=1e-14)
        assert squares[0, 0] == 0
        if kind != "outliers":  # Distances from an outlier tie, up to float64 rounding.
            assert_array_equal(rows, expected)
        if device.type == "cpu" and column_count <= MAX_SEQUENTIAL_COLUMNS:
            tree_result = device.find_neighbors(
                points, queries, k, KdTree.from_points(as_read_only(points))
            )
            assert_array_equal(tree_result, (squares, rows))


def test_values_beyond_float32_are_still_compared(device, rng):
    values = rng.normal(size=(300, 10))
    values[::7] *= 1e100
    squares, _ = device.find_neighbors(values, values[:40], 4)
    assert_allclose(np.sqrt(squares), find_exact_neighbors(values, values[:40], 4)[0], rtol=1e-14)


def test_a_gpu_merges_its_batches_in_the_order_of_the_rows(cuda, rng, monkeypatch):
    monkeypatch.setattr("dmlstats.devices.cuda.neighbors._BATCH_VALUES", 80)
    points, queries = rng.integers(0, 2, (103, 5)).astype(float), rng.integers(0, 2, (10, 5)) * 1.0
    assert_array_equal(
        cuda.find_neighbors(points, queries, 6)[1], find_exact_neighbors(points, queries, 6)[1]
    )


@pytest.mark.parametrize("kind", ["normal", "ties", "all the same", "sorted"])
def test_a_tree_is_balanced_and_independent_of_the_thread_count(kind, rng):
    points = as_read_only(KINDS[kind](rng, (70_000, 2)).astype(np.float32))
    tree = KdTree.from_points(points)
    assert_array_equal(np.sort(tree.rows), np.arange(len(points)))
    assert np.diff(tree.edges).max() < 1000
    for expected, actual in zip(tree, KdTree.from_points(points, threads=3), strict=True):
        assert_array_equal(expected, actual)


@pytest.mark.parametrize("scale", [1, 1e-158])
def test_a_tree_orders_distances_that_differ_only_in_their_last_digits(scale, rng):
    points, queries = as_read_only(scale * (1 + 1e-6 * rng.random((500, 2)))), np.zeros((1, 2))
    squares, rows = cpu_device().find_neighbors(points, queries, 3, KdTree.from_points(points))
    expected = (points**2).sum(axis=1)
    assert_array_equal(rows[0], expected.argsort(kind="stable")[:3])
    assert_array_equal(squares[0], expected[rows[0]])


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for dtype, (n_points, column_count, k) in product(
        (np.float32, np.float64), [(3, 1, 3), (131, 19, 1)]
    ):
        values = np.random.default_rng(0).normal(size=(n_points + 33, column_count))
        points, queries = values[:n_points].astype(dtype), values[n_points:]
        assert_array_equal(
            device.find_neighbors(points, queries, k)[1],
            find_exact_neighbors(points, queries, k)[1],
        )


def test_a_tree_is_built_only_in_a_few_dimensions(rng):
    assert cpu_device().prepare_search(rng.random((5000, 3))) is not None
    assert cpu_device().prepare_search(rng.random((5000, 30))) is None
