"""The GPU's screening of centers changes no label, on any path through its kernels."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from dmlstats.cluster import KMeans
from dmlstats.devices.columns import Columns
from dmlstats.devices.kernel_api.kmeans import Centers
from tests.devices import test_kernel_contracts as contracts
from tests.devices.test_kmeans_kernels import check_assignment

DTYPES = [contracts.F32, contracts.F64]


def find_labels(device, X, centers):
    labels = device.allocate(len(X), np.int32)
    with device.make_current():
        inertia = device.find_nearest_centers(
            Columns((device.to_device(X),)), centers, None, labels
        )
    return device.to_host(labels), inertia


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("center_count", [16, 70])
@pytest.mark.parametrize("close_step", [1, 11], ids=["every row", "few rows"])
def test_rows_near_a_boundary_get_the_exact_label(cuda, rng, dtype, center_count, close_step):
    # Integers keep the differences exact, while their products need more than TF32's digits.
    points = 2 * rng.integers(-3000, 3000, (center_count, 24))
    first, second = rng.integers(0, center_count, (2, 200))
    has_close_center = np.arange(200) % close_step == 0
    points[1::2] = points[::2] + 2 * rng.integers(-20, 20, (center_count // 2, 24))
    points = points[order := rng.permutation(center_count)]
    second = np.where(has_close_center, np.argsort(order)[order[first] ^ 1], first)
    X = (points[first] + points[second]) // 2 + rng.integers(-1, 2, (200, 24)) * (first % 2)[
        :, None
    ]
    labels, _ = find_labels(cuda, X.astype(dtype), Centers.from_points(points, dtype))
    assert_array_equal(labels, cdist(X, points, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize("center_count", [16, 70])
def test_occasional_ties_go_to_the_first_center(cuda, rng, center_count):
    points = 2 * rng.integers(-200, 200, (center_count, 24))
    first, second = rng.integers(0, center_count, (2, 400))
    second = np.where(np.arange(400) % 9 == 0, second, first)
    X = (points[first] + points[second]) // 2
    X[::27, 0] += 1
    labels, _ = find_labels(cuda, X.astype(np.float32), Centers.from_points(points, np.float32))
    assert_array_equal(labels, cdist(X, points, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("layout", "shape", "center_count", "offset"),
    [
        (contracts.upload_row_major, (150, 8), 140, 0),
        (contracts.upload_row_major, (37, 480), 5, 0),
        (contracts.upload_column_major, (37, 477), 3, 1000),
    ],
    ids=["sums in a second read", "wide rows in place", "wide rows copied"],
)
def test_tables_beyond_shared_memory(cuda, monkeypatch, dtype, layout, shape, center_count, offset):
    monkeypatch.setattr("dmlstats.devices.cuda.tiles._TILE_BYTES", 2**17)
    case = contracts.Case(
        cuda, contracts.draw_values(shape, dtype) + dtype.type(offset), layout, True
    )
    points = contracts.draw_values((center_count + 7, shape[1]))[7:] / 2 + offset
    check_assignment(
        cuda, case.columns, case.values, case.w, case.weights, Centers.from_points(points, dtype)
    )


@pytest.mark.parametrize("scale", [1e-170, 1e-150, 1e150, 2e153])
def test_products_that_underflow_or_overflow_rule_out_no_center(cuda, rng, scale):
    points = rng.integers(-2, 3, (20, 6)) * scale
    X = points[rng.integers(0, 20, 100)]
    labels, inertia = find_labels(cuda, X, Centers.from_points(points))
    assert_array_equal(labels, cdist(X, points, "sqeuclidean").argmin(axis=1))
    assert inertia == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("step", [1, 50])
def test_a_row_without_a_distance_shows_in_the_inertia(cuda, rng, value, step):
    X = rng.normal(size=(100, 9)).astype(np.float32)
    centers = Centers.from_points(X[:20], np.float32)
    X[::step, 3] = value
    labels, inertia = find_labels(cuda, X, centers)
    assert not np.isfinite(inertia)
    assert set(labels) <= set(range(20))


def test_a_fit_leaves_its_labels_on_the_gpu_until_they_are_read(cuda, rng):
    X = rng.normal(size=(300, 5)).astype(np.float32)
    expected = KMeans(4, init=X[:4], max_iter=3).fit(X)
    model, on_gpu = KMeans(4, init=X[:4], max_iter=3), cuda.to_device(X)
    assert not hasattr(model, "labels_")
    labels = model.fit_predict(on_gpu)
    assert_array_equal(labels.get(), expected.labels_)
    labels[...] = -1
    assert "labels_" not in vars(model)
    stored = pickle.dumps(model)
    assert b"_gpu_labels" not in stored
    assert_array_equal(pickle.loads(stored).labels_, expected.labels_, strict=True)
    assert_array_equal(model.labels_, expected.labels_, strict=True)
    assert len(model.fit(on_gpu[:100]).labels_) == 100


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("scale", [1, 1e25], ids=["float32", "repeated in float64"])
def test_transform_and_score_match_scipy(cuda, rng, order, scale):
    X = rng.normal(size=(150, 7)).astype(np.float32)
    model = KMeans(20, init=X[:20], max_iter=1).fit(X)
    X[77] *= scale
    expected, on_gpu = cdist(X, model.cluster_centers_), cuda.to_device(np.asarray(X, order=order))
    assert_allclose(model.transform(on_gpu).get(), expected, rtol=1e-6, atol=1e-6)
    assert model.score(on_gpu) == pytest.approx(-np.square(expected.min(axis=1)).sum(), 1e-6)


def choose_greedy_rows_exactly(X, weights, fractions):
    selected_rows, min_distances = [], np.full(len(X), np.inf)
    for variates in fractions:
        cumulative = np.cumsum(weights * min_distances if selected_rows else weights)
        drawn = cumulative[:-1].searchsorted(variates * cumulative[-1], "right")
        trials = np.minimum(cdist(X[drawn], X, "sqeuclidean"), min_distances)
        best = (trials @ weights).argmin() if selected_rows else 0
        selected_rows.append(drawn[best])
        min_distances = trials[best]
    return selected_rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 1), (1100, 5)])
def test_greedy_seeding_keeps_the_best_trial(cuda, rng, dtype, shape):
    from dmlstats.devices.cuda.kmeans_initialization import choose_greedy_rows

    X, weights = rng.integers(1000, 1099, shape).astype(dtype), rng.integers(1, 9, shape[0]) / 4
    fractions, shift = rng.random((5, 4)), np.full(shape[1], 1050.0)
    selected_rows = choose_greedy_rows(X, weights, fractions, shift, dtype)
    assert_array_equal(selected_rows, choose_greedy_rows_exactly(X, weights, fractions))
    X[-1] = np.finfo(dtype).max / 2
    assert choose_greedy_rows(X, weights, fractions, shift, dtype) is None


def test_a_sample_gives_the_same_centers_on_either_device(cuda, rng, monkeypatch):
    monkeypatch.setattr("dmlstats._solvers.kmeans.initialization._DEFAULT_SAMPLE_SIZE", 100)
    X = cuda.to_device(rng.normal(size=(500, 3)) + rng.choice([-9, 0, 9], (500, 1)))
    model = KMeans(3, max_iter=1, random_state=0)
    expected = model.fit(X).cluster_centers_
    monkeypatch.setattr("dmlstats._solvers.kmeans.initialization._MIN_GPU_SAMPLE_PRODUCTS", 0)
    monkeypatch.delattr("dmlstats._solvers.kmeans.initialization._choose_greedy_rows_on_cpu")
    assert_allclose(model.fit(X).cluster_centers_, expected, atol=1e-12)


def check_ragged_shapes(device):
    """`ragged_sweep.py` runs this under the address sanitizer."""
    for dtype in DTYPES:
        test_greedy_seeding_keeps_the_best_trial(device, np.random.default_rng(0), dtype, (3, 1))
