"""Neighbors models keep their rows on a GPU between calls, and give the CPU's results."""

import pickle

import numpy as np
import pytest
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal

from dmlstats._solvers.neighbors.voting import NeighborVoter
from dmlstats.devices import cpu_device
from dmlstats.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from tests.neighbors.reference import find_exact_neighbors


@pytest.fixture
def copied_sizes(cuda, monkeypatch):
    """The sizes of the arrays that the device copies between the host and the GPU."""
    sizes, copy, to_host = [], type(cuda).copy, type(cuda).to_host

    def record_copy(self, source, out):
        sizes.append(source.size)
        copy(self, source, out)

    def record_to_host(self, array):
        sizes.extend([array.size] if cuda.holds(array) else [])
        return to_host(self, array)

    monkeypatch.setattr(type(cuda), "copy", record_copy)
    monkeypatch.setattr(type(cuda), "to_host", record_to_host)
    return sizes


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("fit_device", ["host", "gpu"])
def test_rows_and_queries_stay_on_the_gpu(cuda, rng, copied_sizes, metric, fit_device):
    X = rng.normal(size=(400, 3)).astype(np.float32)
    points, queries = cuda.to_device(X) if fit_device == "gpu" else X, cuda.to_device(X[:40])
    copied_sizes.clear()
    model = NearestNeighbors(n_neighbors=3, metric=metric).fit(points)
    model.kneighbors(queries)
    assert copied_sizes.count(X.size) == (fit_device == "host")
    copied_sizes.clear()
    distances, rows = model.kneighbors(queries)
    assert not copied_sizes
    expected_distances, expected_rows = find_exact_neighbors(X, X[:40], 3, metric)
    assert_array_equal(rows.get(), expected_rows, strict=True)
    assert_allclose(distances.get(), expected_distances, rtol=1e-14, atol=1e-15)
    assert not distances.get()[:, 0].any()


def test_a_model_fitted_on_a_gpu_is_a_copy_and_is_stored_for_the_host(cuda, rng):
    X, weights = rng.normal(size=(90, 6)), np.arange(90) % 3 * 1.0
    points = cuda.to_device(np.asfortranarray(X))
    model = NearestNeighbors().fit(points, sample_weight=cuda.to_device(weights))
    model.kneighbors(points)
    points[...] = 0
    expected = find_exact_neighbors(X[weights > 0], X, 5)[1]
    assert_array_equal(model.kneighbors(X)[1], expected)
    assert_array_equal(model.kneighbors()[1], find_exact_neighbors(X[weights > 0], None, 5)[1])
    for stored in pickle.dumps(model), pickle.dumps(model._index):
        assert b"cupy" not in stored
        assert b"cuda" not in stored
        assert b"emulator" not in stored
    assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(X)[1], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("column_count", [2, 20], ids=["in a tree", "in batches"])
def test_rows_that_do_not_fit_are_searched_from_the_host(
    cuda, rng, monkeypatch, metric, column_count
):
    monkeypatch.setattr("dmlstats._summaries.rows.knn_candidates._GPU_RESERVE_BYTES", 2**60)
    monkeypatch.setattr("dmlstats.devices.cuda.neighbors._BATCH_VALUES", 4000)
    X = rng.normal(size=(802, column_count))
    model = NearestNeighbors(n_neighbors=4, metric=metric).fit(cuda.to_device(X))
    queries, allocated_bytes = cuda.to_device(X[:9]), cuda.allocated_bytes
    distances, rows = model.kneighbors(queries)
    assert cuda.allocated_bytes < allocated_bytes + X.nbytes / 2
    assert isinstance(model._index.points, np.ndarray)
    assert_array_equal(rows.get(), find_exact_neighbors(X, X[:9], 4, metric)[1])
    assert not distances.get()[:, 0].any()


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-np.asarray(d))])
def test_votes_match_the_cpu(cuda, rng, monkeypatch, weights):
    monkeypatch.setattr("dmlstats._solvers.neighbors.local_index._GPU_BATCH_VALUES", 500)
    X, counts = rng.integers(0, 3, (80, 5)), rng.integers(1, 4, 80) / 2
    labels, targets = cuda.to_device(np.arange(80) % 4), cuda.to_device(rng.normal(size=(80, 2)))
    queries = np.vstack([X[:20], X[:20] + 0.25, np.zeros((1, 5)), X[:2] * 1e-200])
    for metric in "euclidean", "cosine":
        options = {"weights": weights, "metric": metric}
        points = X if metric == "euclidean" else X + rng.random(X.shape)
        points, row_weights = cuda.to_device(points), cuda.to_device(counts)
        classifier = KNeighborsClassifier(**options).fit(points, labels, row_weights)
        regressor = KNeighborsRegressor(**options).fit(points, targets, row_weights)
        for method in classifier.predict, classifier.predict_proba, regressor.predict:
            assert_allclose(method(cuda.to_device(queries)).get(), method(queries), 1e-10, 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_values_on_a_gpu_raise(cuda, rng, dtype, value, message):
    X = rng.normal(size=(3000, 4)).astype(dtype)
    model = NearestNeighbors().fit(X[:50])
    X[1777, 2] = value
    for method in NearestNeighbors().fit, model.kneighbors:
        with pytest.raises(ValueError, match=f"column 2 .*{message}"):
            method(cuda.to_device(X))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("k", [1, 2, 7])
@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "cuda"])
def test_many_classes_need_no_vote_for_each(cuda, rng, monkeypatch, weights, k, on_gpu):
    device = cuda if on_gpu else cpu_device()
    X = np.sort(rng.random((600, 1)), axis=0)
    y, queries = rng.permutation(200).repeat(3), rng.random((90, 1))
    model = KNeighborsClassifier(k, weights=weights).fit(X, y)
    expected = sklearn.neighbors.KNeighborsClassifier(k, weights=weights).fit(X, y).predict(queries)
    sum_votes = NeighborVoter._sum_votes

    def sum_few_votes(self, neighbors, codes, code_count):
        assert code_count <= k
        return sum_votes(self, neighbors, codes, code_count)

    monkeypatch.setattr(NeighborVoter, "_sum_votes", sum_few_votes)
    queries = device.to_device(queries)
    assert_array_equal(device.to_host(model.predict(queries)), expected)
    assert model.score(queries, device.to_device(expected)) == 1
