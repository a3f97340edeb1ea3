"""Distances other than the Euclidean, sparse rows, and searches within a radius."""

import pickle

import dask
import numpy as np
import pytest
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from dmlstats._engine.core import resources
from dmlstats._solvers.neighbors import radius_search
from dmlstats.neighbors import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    kneighbors_graph,
    radius_neighbors_graph,
)
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import MaxAbsScaler
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    to_gpu,
)

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(300, 5)), RNG.normal(size=(90, 5))
CONVERTERS = {
    "array": np.asarray,
    "Dask array": lambda rows: make_dask_array((40, 0, len(rows) - 40), rows),
    "Dask frame": lambda rows: make_dask_frame((40, 0, len(rows) - 40), make_frame(rows)),
}


def assert_nearest(actual, distances):
    actual_distances, indices = map(compute_to_host, actual)
    expected = distances.argsort(axis=1, kind="stable")[:, : indices.shape[1]]
    assert_array_equal(indices, expected)
    assert_allclose(actual_distances, np.take_along_axis(distances, expected, 1), rtol=1e-12)


def assert_within_radius(actual, distances, radius):
    actual_distances, indices = dask.compute(*actual)
    for row, values, columns in zip(distances, actual_distances, indices, strict=True):
        assert_array_equal(columns, np.flatnonzero(row <= radius))
        assert_allclose(values, row[columns], rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"p": 1}, {"metric": "cityblock"}),
        ({"metric": "chebyshev"}, {"metric": "chebyshev"}),
        ({"p": 3}, {"metric": "minkowski", "p": 3}),
        ({"p": 0.5}, {"metric": "minkowski", "p": 0.5}),
        ({"metric_params": {"w": [1, 2, 0, 4, 5]}}, {"metric": "minkowski", "w": [1, 2, 0, 4, 5]}),
        ({"metric": "canberra"}, {"metric": "canberra"}),
        (
            {"metric": "mahalanobis", "metric_params": {"V": np.cov(X.T)}},
            {"metric": "mahalanobis", "VI": np.linalg.inv(np.cov(X.T))},
        ),
    ],
)
def test_a_metric_finds_the_nearest_rows_after_storage_too(options, reference):
    distances = cdist(QUERIES, X, **reference)
    model = NearestNeighbors(**options).fit(CONVERTERS["Dask array"](X))
    assert_nearest(model.kneighbors(QUERIES), distances)
    stored = pickle.dumps(model.set_params(metric="cosine", metric_params=None))
    assert_nearest(pickle.loads(stored).kneighbors(QUERIES), distances)


@pytest.mark.parametrize("p", [1, np.inf])
def test_a_tree_breaks_ties_by_row_index(p):
    points = np.random.default_rng(1).integers(0, 40, (2500, 3)).astype(np.float32)
    distances = cdist(points[:200], points, "minkowski", p=p)
    assert_nearest(NearestNeighbors(p=p).fit(points).kneighbors(points[:200]), distances)


@pytest.mark.parametrize("convert", [np.asarray, lambda rows: make_dask_array((1, 2), rows)])
def test_the_manhattan_distance_changes_a_prediction(convert):
    points, labels = np.array([[0, 5.0], [3, 3], [20, 20]]), np.array(["edge", "corner", "far"])
    for p, expected in (1, "edge"), (2, "corner"):
        model = KNeighborsClassifier(1, p=p).fit(convert(points), labels)
        assert model.predict([[0, 0]]).tolist() == [expected]


def test_other_metrics_take_gpu_rows(cuda):
    model = NearestNeighbors(p=1).fit(to_gpu(X))
    distances = cdist(QUERIES, X, "cityblock")
    assert_nearest(model.kneighbors(to_gpu(QUERIES)), distances)
    assert_within_radius(model.radius_neighbors(to_gpu(QUERIES), 3), distances, 3)


def test_graphs_take_gpu_rows(cuda):
    for function, size in (radius_neighbors_graph, 1.5), (kneighbors_graph, 3):
        expected = getattr(sklearn.neighbors, function.__name__)(QUERIES, size)
        assert_array_equal(function(to_gpu(QUERIES), size).toarray(), expected.toarray())


def test_precomputed_distances_are_used_unchanged():
    model = NearestNeighbors(metric="precomputed").fit(CONVERTERS["Dask array"](cdist(X, X)))
    assert_nearest(model.kneighbors(cdist(QUERIES, X)), cdist(QUERIES, X))
    graph = sklearn.neighbors.NearestNeighbors().fit(X).kneighbors_graph(X, 5, "distance")
    assert_nearest(model.kneighbors(graph), cdist(X, X))  # It stores a row's 0 to itself.
    assert model.radius_neighbors_graph(graph, np.inf).nnz == graph.nnz
    with pytest.raises(ValueError, match="6 neighbors per samples are required"):
        model.kneighbors(graph, 6)
    with pytest.raises(ValueError, match="must be square"):
        model.fit(abs(X))


def test_nan_euclidean_skips_missing_values():
    points, queries = (np.where(abs(rows) < 0.1, np.nan, rows) for rows in (X, QUERIES))
    model = NearestNeighbors(metric="nan_euclidean").fit(points)
    expected = sklearn.neighbors.NearestNeighbors(metric="nan_euclidean").fit(points)
    assert_allclose(model.kneighbors(queries), expected.kneighbors(queries), rtol=1e-9)


def test_an_undefined_distance_is_an_error():
    with pytest.raises(ValueError, match="'correlation' gives NaN"):
        NearestNeighbors(metric="correlation").fit(X).kneighbors(np.ones((1, 5)))


def test_sparse_rows_give_the_results_of_dense_ones():
    points, queries = (sparse.csr_array(rows * (rows > 0)) for rows in (X, QUERIES + 1))
    options = {"metric": "manhattan", "weights": "distance"}
    reference = sklearn.neighbors.KNeighborsRegressor(**options)
    model = make_pipeline(MaxAbsScaler(), KNeighborsRegressor(**options)).fit(points, X[:, 0])
    reference.fit(model[0].transform(points), X[:, 0])
    assert_allclose(model.predict(queries), reference.predict(model[0].transform(queries)))


def count_differences(first, second):
    return (first != second).nnz


def test_a_metric_function_gets_the_sparse_rows_of_a_sparse_fit():
    rows = sparse.csr_array([[1.0, 0, 0], [1, 2, 3], [0, 2, 3]])
    model = pickle.loads(pickle.dumps(NearestNeighbors(metric=count_differences).fit(rows)))
    assert_array_equal(model.kneighbors(rows[[2]], 3), [[[0, 1, 3]], [[2, 1, 0]]])


@pytest.mark.parametrize("fitted_format", CONVERTERS)
@pytest.mark.parametrize("query_format", CONVERTERS)
@pytest.mark.filterwarnings("ignore:.*feature names")
def test_a_radius_search_finds_every_row_in_range(fitted_format, query_format):
    model = NearestNeighbors(radius=2.2).fit(CONVERTERS[fitted_format](X))
    actual = model.radius_neighbors(queries := CONVERTERS[query_format](QUERIES))
    assert dask.is_dask_collection(actual[0]) == dask.is_dask_collection(queries)
    assert_within_radius(actual, cdist(QUERIES, X), 2.2)


@pytest.mark.parametrize("fitted_format", CONVERTERS)
def test_graphs_are_scikit_learns_on_a_cluster(on_cluster, fitted_format):
    rows = CONVERTERS[fitted_format](X)
    for function, size in (radius_neighbors_graph, 2.5), (kneighbors_graph, 3):
        expected = getattr(sklearn.neighbors, function.__name__)(X, size, mode="distance", p=1)
        (actual,) = dask.compute(function(rows, size, mode="distance", p=1))
        assert_allclose(actual.toarray(), expected.toarray(), rtol=1e-12)


def test_a_radius_includes_its_boundary_and_sorts_ties_by_index(monkeypatch):
    monkeypatch.setattr(radius_search, "_MAX_SEARCH_NEIGHBORS", 16)
    model = NearestNeighbors().fit(np.arange(30.0)[:, None])
    indices = model.radius_neighbors([[5], [99], [0]], 2, False, sort_results=True)
    assert [row.tolist() for row in indices] == [[5, 4, 6, 3, 7], [], [0, 1, 2]]
    assert model.radius_neighbors_graph(radius=np.inf).nnz == 30 * 29
    indices = model.radius_neighbors([[5], [5]], [0, 1], return_distance=False)
    assert [row.tolist() for row in indices] == [[5], [4, 5, 6]]
    with pytest.raises(ValueError, match="radius must be a number of at least 0"):
        model.radius_neighbors([[5]], -1)


def test_a_radius_search_stops_when_its_result_cannot_fit(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda client: 2**26)
    monkeypatch.setattr(radius_search, "_BYTES_PER_PAIR", 2**16)
    with pytest.raises(ValueError, match=r"radius=9.*Reduce radius"):
        NearestNeighbors(radius=9).fit(X).radius_neighbors()


@pytest.mark.parametrize("scale", [1e-120, 1, 1e90])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("column_count", [2, 20])
def test_a_radius_includes_the_rows_at_exactly_that_distance(rng, column_count, metric, scale):
    X = scale * rng.normal(size=(600, column_count))
    model = NearestNeighbors(metric=metric).fit(X)
    distances, indices = model.kneighbors(X[:20], len(X))
    for radius in 0, distances[0, 40], distances.max():
        actual = model.radius_neighbors(X[:20], radius, sort_results=True)[1]
        expected = [
            row[is_within].tolist()
            for row, is_within in zip(indices, distances <= radius, strict=True)
        ]
        assert [row.tolist() for row in actual] == expected
