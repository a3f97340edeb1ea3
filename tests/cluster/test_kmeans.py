"""KMeans against scikit-learn, from the same centers, and its bad input."""

import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as Reference
from sklearn.exceptions import ConvergenceWarning

from dmlstats.cluster import KMeans
from dmlstats.compose import ColumnTransformer
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import OneHotEncoder
from tests.input_formats import (
    compute_to_host,
    make_dask_array,
    make_dask_frame,
    make_frame,
    make_ragged_lengths,
)
from tests.sparse.tables import make_edge_case_columns, make_mostly_zeros


def make_overlapping_blobs(n_rows=300, n_features=4, seed=0):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=(n_rows, n_features))
        + rng.normal(0, 2, (5, n_features))[np.arange(n_rows) % 5]
    )


def fit_reference(X, init, weights=None, **options):
    X, init = X.astype(np.float64), np.asarray(init, np.float64)
    return Reference(len(init), init=init, n_init=1, **options).fit(X, sample_weight=weights)


def assert_same_fit(model, expected, tolerance=1e-10):
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, tolerance, tolerance)
    assert_array_equal(compute_to_host(model.labels_), expected.labels_)
    assert model.inertia_ == pytest.approx(expected.inertia_, tolerance)
    assert model.n_iter_ == expected.n_iter_


def test_every_input_format_gives_scikit_learns_result(input_format, rng):
    X, weights = make_overlapping_blobs(120), rng.integers(1, 4, 120)
    init = np.vstack([X[:3], X[3] + 100])  # The last starts empty.
    table, passed_weights = input_format(X, weights)
    model = KMeans(4, init=init, max_iter=3).fit(table, sample_weight=passed_weights)
    expected = fit_reference(X, init, weights, max_iter=3)
    assert_same_fit(model, expected)
    assert_allclose(compute_to_host(model.transform(table)), expected.transform(X), 1e-9)
    assert model.score(table) == pytest.approx(expected.score(X), 1e-10)


@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.02}, {"max_iter": 1}], ids=str)
@pytest.mark.parametrize(("n_features", "n_clusters"), [(1, 2), (3, 7), (37, 16), (70, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_same_centers_give_the_same_iterations(options, n_features, n_clusters, dtype):
    X = make_overlapping_blobs(1000, n_features, seed=1).astype(dtype)
    model = KMeans(n_clusters, init=X[:n_clusters], **options).fit(X)
    assert_same_fit(
        model, fit_reference(X, X[:n_clusters], **options), 1e-5 if X.itemsize == 4 else 1e-10
    )
    assert model.cluster_centers_.dtype == model.transform(X).dtype == dtype
    assert_array_equal(model.predict(X), model.labels_, strict=True)


@given(sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_partitions_do_not_change_a_small_fit(sizes, seed):
    sizes = [*sizes, 3]
    X = make_overlapping_blobs(sum(sizes), 2, seed)
    with dask.config.set(scheduler="synchronous"):
        model = KMeans(3, random_state=seed).fit(make_dask_array(sizes, X).persist())
        assert_same_fit(model, KMeans(3, random_state=seed).fit(X))


def test_float32_far_from_the_origin():
    X = (make_overlapping_blobs(20_000, 8) + 1e6).astype(np.float32)
    model, expected = KMeans(5, init=X[:5]).fit(X), fit_reference(X, X[:5])
    assert_same_fit(model, expected, 1e-6)
    assert_array_equal(model.predict(X), expected.labels_)
    assert_allclose(model.transform(X), cdist(X, expected.cluster_centers_), 1e-5)


@pytest.mark.parametrize(("dtype", "separation"), [(np.float32, 1e4), (np.float64, 1e11)])
def test_tight_clusters_far_apart_keep_their_rows_and_inertia(dtype, separation, rng):
    centers = np.array([0, 1, separation, separation + 1, -separation])[:, None] * np.ones(6)
    labels = np.arange(5000) % 5
    X = (centers[labels] + rng.normal(0, 0.02, (5000, 6))).astype(dtype)
    model = KMeans(5, init=X[:5]).fit(X)
    assert_array_equal(model.labels_, labels)
    residuals = X.astype(np.float64) - model.cluster_centers_[labels]
    assert model.inertia_ == pytest.approx((residuals**2).sum(), 1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_values_whose_squares_do_not_fit(scale):
    X = (make_overlapping_blobs() * scale).astype(np.float32)
    assert_array_equal(KMeans(5, init=X[:5]).fit(X).labels_, fit_reference(X, X[:5]).labels_)


def test_a_float32_outlier_whose_square_does_not_fit():
    model = KMeans(2, init=[[0], [5]]).fit(np.float32([[0], [1], [5], [6]]))
    assert model.score(np.float32([[1e25]])) == pytest.approx(-1e50)
    assert_allclose(model.transform(np.float32([[1e25]])), 1e25, 1e-6)


def test_several_empty_clusters_take_the_farthest_rows():
    X = make_overlapping_blobs()
    init = np.vstack([X[:2], X[2:5] + 1000])
    actual, expected = KMeans(5, init=init).fit(X), fit_reference(X, init)
    assert actual.inertia_ == pytest.approx(expected.inertia_, 1e-10)
    assert actual.n_iter_ == expected.n_iter_


@pytest.mark.parametrize("init", ["k-means||", "random", [[0], [1], [100]]], ids=str)
def test_rows_without_weight_are_ignored(init):
    X, weights = np.array([[0, 2, 20, 22, 40, 42, 900]]).T, [1, 1, 1, 1, 1, 1, 0]
    model = KMeans(3, init=init, random_state=0).fit(X, sample_weight=weights)
    assert sorted(model.cluster_centers_.ravel()) == pytest.approx([1, 21, 41])


@pytest.mark.parametrize("init", ["k-means||", "random"])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("repeat_count", [3, 3000])
def test_fewer_distinct_rows_than_clusters_warns(init, container, repeat_count):
    X = container(np.tile([[0.1, 0.7], [0.3, 0]], (repeat_count, 1)))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\).*n_clusters \(4\)"):
        model = KMeans(4, init=init, n_init=1, random_state=0).fit(X)
    assert model.inertia_ < 1e-20
    assert model.n_iter_ < 10


def test_empty_partitions():
    model = KMeans(2).fit(make_dask_array((2, 0, 2, 0), [[0], [2], [10], [12]]))
    assert sorted(model.cluster_centers_.ravel()) == [1, 11]
    assert model.inertia_ == 4


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    "dense", [make_mostly_zeros(400, 30), make_edge_case_columns(400)], ids=["regular", "irregular"]
)
def test_sparse_rows_give_the_dense_result(dense, is_lazy, rng):
    weights, X = rng.random(400), sp.csr_matrix(dense)
    X = da.from_array(X, (150, -1), asarray=False) if is_lazy else X
    model = KMeans(4, init=dense[:4], tol=0).fit(X, sample_weight=weights)
    expected = fit_reference(dense, dense[:4], weights, tol=0)
    assert_same_fit(model, expected, 1e-9)
    assert_allclose(compute_to_host(model.transform(X)), cdist(dense, model.cluster_centers_), 1e-9)


def test_200_000_sparse_columns(rng):
    n_rows, topics = 6000, np.arange(6000) % 3
    rare = rng.integers(3, 200_000, (n_rows, 4))
    columns, values = np.column_stack([topics, rare]).ravel(), np.tile([9.0, 1, 1, 1, 1], n_rows)
    X = sp.csr_array((values, columns, np.arange(n_rows + 1) * 5), (n_rows, 200_000))
    model = KMeans(3, random_state=0).fit(X)
    assert_array_equal(model.labels_, model.labels_[:3][topics])
    assert_allclose(model.cluster_centers_[model.labels_[0]], X[::3].mean(axis=0), atol=1e-12)


def test_labels_of_a_dask_frame_are_lazy_and_not_stored():
    frame = make_frame(make_overlapping_blobs(), index=np.arange(300)[::-1]).assign(
        w=2, name="text"
    )
    model = KMeans(3, random_state=0)
    labels = model.fit_predict(
        make_dask_frame(make_ragged_lengths(300), frame), "name", sample_weight="w"
    )
    pd.testing.assert_series_equal(
        labels.compute(), pd.Series(model.predict(frame), frame.index, name="cluster")
    )
    assert not hasattr(pickle.loads(pickle.dumps(model)), "labels_")
    assert dask.is_dask_collection(model.labels_)


def test_rows_in_memory_get_all_their_labels_with_weights_on_a_cluster(on_cluster, rng):
    X, weights = make_overlapping_blobs(), rng.integers(1, 4, 300)
    model = KMeans(3, init=X[:3]).fit(
        X, sample_weight=make_dask_array((50,) * 6, weights).persist()
    )
    assert_same_fit(model, fit_reference(X, X[:3], weights))


def test_names_of_outputs_and_of_initial_centers():
    frame = make_frame(make_overlapping_blobs())
    model = KMeans(2, init=frame.iloc[:2, ::-1]).set_output(transform="pandas")
    assert list(model.fit_transform(frame)) == ["kmeans0", "kmeans1"]
    assert_same_fit(model, fit_reference(frame.to_numpy(), frame[:2]))


def test_an_iteration_is_one_pass_and_labels_take_none(recorded_passes):
    X = make_overlapping_blobs()
    model = KMeans(5, init=X[:5], tol=0).fit(X)
    assert len(recorded_passes) == model.n_iter_


def test_lazy_input_is_read_once():
    reads = []

    def read(block_id):
        reads.append(block_id)
        return make_overlapping_blobs(2000, 4, block_id[0])

    X = da.map_blocks(read, chunks=((2000,) * 3, (4,)), meta=np.empty((0, 0)))
    cached = KMeans(3, random_state=0, max_iter=4).fit(X)
    assert len(reads) == 3
    with dask.config.set({"dmlstats.cache": False}):
        streamed = KMeans(3, random_state=0, max_iter=4).fit(X)
    assert len(reads) - 3 <= 3 * (2 + streamed.n_iter_ + 1)
    assert_allclose(streamed.cluster_centers_, cached.cluster_centers_, 1e-10)


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_more_clusters_than_rows(init):
    X = make_overlapping_blobs(3)
    for table in X, make_dask_frame((1, 2), make_frame(X)):
        with pytest.raises(ValueError, match="n_samples=3 should be >= n_clusters=4"):
            KMeans(4, init=init).fit(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "'n_clusters' parameter"),
        ({"n_init": 0}, "'n_init' parameter"),
        ({"max_iter": 1.5}, "'max_iter' parameter"),
        ({"tol": np.nan}, "'tol' parameter"),
        ({"random_state": -1}, "'random_state' parameter"),
        ({"init": "best"}, "'init' parameter"),
        ({"init": object()}, "'init' parameter"),
        ({"init": [["a"]]}, "'init' parameter"),
        ({"init": np.zeros((8, 3))}, r"centers \(8, 3\) does not match"),
        ({"init": np.full((8, 4), np.nan)}, "init, contain NaN"),
        ({"n_init": 10**12}, "Too many centers"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**options).fit(make_overlapping_blobs())


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.nan, "column 2 of X has missing"),
        (-np.inf, "column 2 .* infinity"),
        (1e200, "too large"),
    ],
)
def test_bad_values_raise(container, value, message):
    X = make_overlapping_blobs(5000)
    model = KMeans(3, random_state=0).fit(X)
    X[4321, 2] = value
    for method in model.fit, model.predict, model.transform, model.score:
        with pytest.raises(ValueError, match=message):
            method(container(X))


def test_all_zero_weights_raise():
    with pytest.raises(ValueError, match="Every weight is zero"):
        KMeans(2).fit(make_overlapping_blobs(), sample_weight=np.zeros(300))


def test_restarts_of_initial_centers_warn():
    with pytest.warns(RuntimeWarning, match="1 start, not n_init=3"):
        KMeans(1, init=[[0]], n_init=3).fit([[1], [2]])


def test_a_step_of_a_pipeline_after_one_hot_columns():
    frame = make_frame(make_overlapping_blobs()).assign(
        kind=np.array(["a", "b", "c"])[np.arange(300) % 3]
    )
    encode = ColumnTransformer([("kind", OneHotEncoder(), ["kind"])], remainder="passthrough")
    X = np.column_stack([np.eye(3)[np.arange(300) % 3], make_overlapping_blobs()])
    pipeline, expected = (
        make_pipeline(encode, KMeans(4, init=X[:4])).fit(frame),
        fit_reference(X, X[:4]),
    )
    assert_array_equal(pipeline.predict(frame), expected.labels_)
    assert pipeline.score(frame) == pytest.approx(-expected.inertia_, 1e-10)
