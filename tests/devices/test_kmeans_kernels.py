"""The k-means kernels against SciPy, in every layout and for sizes that leave partial vectors."""

import ctypes
import mmap
import sys
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.kmeans import Centers
from tests.devices import test_kernel_contracts as contracts
from tests.sparse.tables import make_edge_case_columns, split_into_panels

# Rows, columns and centers, around the sizes of a vector, a register block, a window and a tile.
SIZES = [(1, 1, 1), (3, 5, 2), (515, 3, 7), (300, 16, 17), (131, 67, 5), (40, 130, 19)]


def check_assignment(device, columns, values, weights, device_weights, centers):
    n_rows, center_count = len(values), len(centers.points)
    labels, min_distances = device.allocate(n_rows, np.int32), device.allocate(n_rows, np.float64)
    sums = device.assign_and_sum(columns, centers, device_weights, labels, min_distances)
    distances = cdist(values, centers.points, "sqeuclidean")
    nearest, tolerance = distances.argmin(axis=1), 1e-6 if centers.dtype == np.float32 else 1e-12
    members = (nearest == np.arange(center_count)[:, None]) * weights
    assert_array_equal(device.to_host(labels), nearest)
    assert_allclose(device.to_host(min_distances), distances.min(axis=1), tolerance)
    assert_allclose(sums.weight, members.sum(axis=1), 1e-13)
    expected = members @ (values - centers.points[nearest])
    assert_allclose(sums.residual, expected, atol=tolerance * n_rows)
    assert sums.inertia == pytest.approx(weights @ distances.min(axis=1), tolerance)
    assert device.assign_and_sum(columns, centers, device_weights).inertia == sums.inertia
    assert_allclose(
        device.to_host(device.compute_center_distances(columns, centers)), distances, tolerance
    )


@pytest.mark.parametrize("dtype", [contracts.F32, contracts.F64], ids=str)
@pytest.mark.parametrize("layout", contracts.LAYOUTS)
def test_rows_are_assigned_to_their_nearest_center(device, layout, dtype):
    check_sizes(device, layout, dtype, SIZES)


def check_sizes(device, layout, dtype, sizes):
    for index, (n_rows, column_count, center_count) in enumerate(
        sizes, contracts.LAYOUTS.index(layout)
    ):
        offset = 1000 * (np.arange(column_count) % 2).astype(dtype)
        case = contracts.Case(
            device, contracts.draw_values((n_rows, column_count), dtype) + offset, layout, index % 2
        )
        centers = Centers.from_points(
            contracts.draw_values((center_count + 7, column_count))[:center_count] + offset, dtype
        )
        check_assignment(device, case.columns, case.values, case.w, case.weights, centers)


@pytest.mark.parametrize("dtype", [contracts.F32, contracts.F64], ids=str)
@pytest.mark.parametrize("layout", [contracts.upload_row_major, contracts.upload_misaligned])
@pytest.mark.parametrize("copies", [1, 2], ids=["by scores", "by differences"])
def test_rows_are_read_in_place_with_any_center_count(layout, dtype, copies):
    # `upload_misaligned` has NaN between its rows, where whole vectors reach.
    for index, (column_count, center_count) in enumerate(
        product([1, 3, 16, 37], [2, 3, 7, 16, 35])
    ):
        case = contracts.Case(
            cpu_device(), contracts.draw_values((1203, column_count), dtype), layout, index % 2
        )
        points = (
            np.linspace(-1, 7, center_count)[:, None]
            + contracts.draw_values((center_count, column_count)) / 100
        )
        centers = Centers.from_points(np.tile(points, (copies, 1)), dtype)
        assert not centers.shift.any()
        check_assignment(cpu_device(), case.columns, case.values, case.w, case.weights, centers)


@pytest.mark.parametrize("dtype", ["i8", "i4", "u1"])
@pytest.mark.parametrize("offset", [0, 200])
def test_integer_rows_are_assigned(dtype, offset, rng):
    X, weights = (rng.integers(0, 9, (1203, 39)) + offset).astype(dtype)[:, 1:-1], rng.random(1203)
    centers = Centers.from_points(X[:5] + rng.random((5, 37)))
    check_assignment(cpu_device(), Columns((X,)), X.astype(np.float64), weights, weights, centers)


@pytest.mark.skipif(sys.platform != "linux", reason="Calls mprotect.")
@pytest.mark.parametrize(("n_rows", "column_count"), [(1024, 1), (64, 3), (97, 9)])
def test_nothing_is_read_past_the_last_row(n_rows, column_count):
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
    end = len(memory) // 2
    X = memory[end - n_rows * column_count : end].reshape(n_rows, column_count)
    X[:] = contracts.draw_values(X.shape)
    guard = ctypes.c_void_p(memory[end:].ctypes.data)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    centers = Centers.from_points(np.full((2, column_count), [[0], [6]]), np.float32)
    check_assignment(
        cpu_device(), Columns((X,)), X.astype(np.float64), np.ones(n_rows), None, centers
    )


@pytest.mark.parametrize(("kinds", "center_count"), [("s", 5), ("sds", 16), ("dss", 19)])
def test_sparse_and_dense_panels_are_assigned_together(kinds, center_count, rng):
    X, weights = make_edge_case_columns(300), rng.random(300)
    centers = Centers.from_points(X[:center_count] + rng.normal(size=(center_count, 9)))
    check_assignment(cpu_device(), split_into_panels(X, kinds), X, weights, weights, centers)


def test_a_tie_goes_to_the_first_center(device):
    case = contracts.Case(device, contracts.draw_values((50, 3)))
    sums = device.assign_and_sum(case.columns, Centers.from_points(np.ones((21, 3))), None)
    assert_array_equal(sums.weight, [50] + [0] * 20)


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for arguments in (
        (contracts.upload_row_major, contracts.F32),
        (contracts.upload_column_major, contracts.F64),
    ):
        check_sizes(device, *arguments, [(3, 5, 2), (131, 67, 3), (33, 9, 35), (5, 452, 2)])
