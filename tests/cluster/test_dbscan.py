import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import dmlstats
from dmlstats._engine.core import resources
from dmlstats.cluster import DBSCAN, _dbscan
from dmlstats.model_selection import GridSearchCV
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler
from tests.estimator.estimator_registry import to_dense_array
from tests.input_formats import make_dask_array, make_dask_frame, make_frame, write_parquet

ATTRIBUTES = "labels_", "core_sample_indices_", "components_"


def draw_blobs(rng, row_count, column_count):
    """Return touching clusters of several densities, in float32 values."""
    centers, groups = rng.normal(size=(5, column_count)), rng.integers(0, 5, row_count)
    noise = rng.normal(size=(row_count, column_count)) * (0.2 + 0.02 * groups[:, None])
    return (centers[groups] + noise).astype(np.float32).astype(float)


def choose_eps(X, metric="euclidean", **parameters):
    """Return a distance within which about half of the rows have five neighbors."""
    return 1.0001 * np.median(np.sort(cdist(X[:100], X, metric, **parameters))[:, 4])


def assert_equals_scikit_learn(model, X, weights=None, has_all_row_kinds=True):
    expected = cluster.DBSCAN(**model.get_params()).fit(X, sample_weight=weights)
    for name in ATTRIBUTES:
        assert_array_equal(*(to_dense_array(getattr(m, name)) for m in (model, expected)))
    if has_all_row_kinds:
        assert expected.labels_.min() == -1 < 0 < expected.labels_.max()
        assert (expected.labels_ >= 0).sum() > len(expected.core_sample_indices_)


@pytest.fixture
def three_regions(monkeypatch):
    """Divide even a small collection into regions, if there is a cluster."""
    monkeypatch.setattr(_dbscan, "count_regions", lambda *_: 3)


def test_every_input_format_gives_the_results_of_scikit_learn(input_format, three_regions, rng):
    X, weights = rng.integers(0, 5, (120, 4)).astype(float), rng.integers(0, 4, 120)
    table, weight_table = input_format(X, weights)
    model = DBSCAN(1.5, min_samples=8).fit(table, sample_weight=weight_table)
    assert dask.is_dask_collection(model.labels_) == dask.is_dask_collection(table)
    assert_equals_scikit_learn(model, X, weights)


@pytest.mark.parametrize("column_count", [1, 3, 9, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_number_of_columns(column_count, dtype, two_threads, rng):
    X = draw_blobs(rng, 1500, column_count)
    model = DBSCAN(choose_eps(X)).fit(X.astype(dtype))
    assert model.components_.dtype == dtype
    assert_equals_scikit_learn(model, X)


@pytest.mark.parametrize(
    ("metric", "parameters"),
    [
        ("manhattan", {}),
        ("chebyshev", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 2, "w": np.array([1, 0.5, 2])}),
        ("sqeuclidean", {}),
        ("cosine", {}),
        ("canberra", {}),
        ("mahalanobis", {"VI": np.diag([1, 0.5, 2])}),
    ],
)
def test_metrics(metric, parameters, rng):
    X = draw_blobs(rng, 400, 3)
    eps = choose_eps(X, metric.replace("manhattan", "cityblock"), **parameters)
    model = DBSCAN(eps, metric=metric, metric_params=parameters or None)
    assert_equals_scikit_learn(model.fit(X), X)


def test_a_function_as_the_metric(rng):
    X = draw_blobs(rng, 60, 2)
    model = DBSCAN(choose_eps(X, "cityblock"), metric=lambda a, b: np.abs(a - b).sum())
    assert_equals_scikit_learn(model.fit(X), X)


def test_haversine_joins_rows_across_the_antimeridian(rng):
    X = draw_blobs(rng, 300, 2) * 1e-4
    X[:, 1] = (X[:, 1] - np.median(X[:, 1])) % (2 * np.pi) - np.pi
    assert_equals_scikit_learn(DBSCAN(choose_eps(X), metric="haversine").fit(X), X)
    assert not DBSCAN(4.0, metric="haversine").fit_predict(rng.uniform(-1.5, 1.5, (9, 2))).any()


@pytest.mark.parametrize(("eps", "expected"), [(0.5, [-1, -1, 0, 0, -1]), (1, [0] * 5)])
def test_a_zero_row_is_at_cosine_distance_one_from_all_others(eps, expected):
    X = [[0, 0], [0, 0], [1, 3], [2, 6], [-3, 1]]
    assert_array_equal(DBSCAN(eps, min_samples=2, metric="cosine").fit_predict(X), expected)


@pytest.mark.parametrize(
    ("metric", "eps", "column_count"),
    [("euclidean", 5, 2), ("euclidean", 1, 10), ("manhattan", 5, 2), ("chebyshev", 4, 2)],
)
def test_distances_equal_to_eps_far_from_zero(metric, eps, column_count, rng):
    X = rng.integers(0, 170 if column_count == 2 else 2, (300, column_count)).astype(float)
    X[::2, 0] += 2**30 * (np.arange(150) < 20)  # Beyond the resolution of a float32 product.
    X += 2**40
    model = DBSCAN(eps, min_samples=3, metric=metric, algorithm="kd_tree").fit(X)
    assert_equals_scikit_learn(model, X)
    smaller = DBSCAN(eps * (1 - 1e-15), min_samples=3, metric=metric).fit(X)
    assert len(smaller.core_sample_indices_) < len(model.core_sample_indices_)


def test_a_border_row_joins_the_lower_numbered_cluster_even_if_another_is_nearer():
    X = np.array([[2.0], [2.5], [2.6], [2.7], [1], [0.1], [-0.5], [-0.6], [-0.7]])
    assert_array_equal(DBSCAN(1, min_samples=4).fit_predict(X), [0] * 5 + [1] * 4)


@pytest.mark.parametrize(("count", "weight", "min_samples"), [(3, 1 / 3, 1), (500, 0.1, 50)])
def test_fractional_weights_reach_their_intended_sum(count, weight, min_samples):
    model, X = DBSCAN(min_samples=min_samples), np.zeros((count, 1))
    assert (model.fit_predict(X, sample_weight=weight) == 0).all()
    assert (model.fit_predict(X, sample_weight=weight * (1 - 1e-9)) == -1).all()


@pytest.mark.parametrize("column_count", [2, 32])
def test_many_equal_rows_and_an_eps_that_joins_everything(column_count, rng):
    """Comparing all pairs would take minutes."""
    X = np.ones((2**18 * 2 // column_count * (1 + 3 * (column_count > 2)), column_count), "f4")
    assert not DBSCAN().fit_predict(X).any()
    assert (DBSCAN(min_samples=len(X) + 1).fit_predict(X) == -1).all()
    assert not DBSCAN(column_count**0.5 / 2).fit_predict(rng.random(X.shape, "f4")).any()


def test_a_function_is_called_a_linear_number_of_times_if_eps_joins_everything():
    calls = []
    model = DBSCAN(metric=lambda *_: calls.append(1) or 0.0)
    assert not model.fit_predict(np.zeros((1000, 1))).any()
    assert len(calls) <= 32 * 1000


def test_sparse_features_give_sparse_components(rng):
    X = draw_blobs(rng, 200, 4).clip(0)
    model = DBSCAN(choose_eps(X)).fit(sp.csr_matrix(X))
    assert type(model.components_) is sp.csr_matrix
    assert_equals_scikit_learn(model, X)
    assert_equals_scikit_learn(model.fit(da.from_array(X, 70).map_blocks(sp.csr_matrix)), X)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_precomputed_distances_and_directed_graphs(is_lazy, rng):
    X, weights = draw_blobs(rng, 200, 2), rng.integers(1, 3, 200)
    model = DBSCAN(choose_eps(X), metric="precomputed")
    for matrix in cdist(X, X), kneighbors_graph(X, 4, mode="distance"):
        table = da.from_array(matrix, (70, -1), asarray=False) if is_lazy else matrix
        assert_equals_scikit_learn(model.fit(table, sample_weight=weights), matrix, weights)


@pytest.mark.parametrize(
    ("column_count", "metric", "region_count"),
    [(2, "euclidean", 7), (12, "euclidean", 3), (3, "cosine", 4), (2, "canberra", 3)],
)
def test_regions_do_not_change_the_results(
    column_count, metric, region_count, on_cluster, monkeypatch, rng
):
    monkeypatch.setattr(_dbscan, "count_regions", lambda *_: region_count)
    X = draw_blobs(rng, 600, column_count)
    X[100:300] = X[99]  # More equal rows than a region has.
    model = DBSCAN(choose_eps(X, metric), metric=metric)
    assert_equals_scikit_learn(model.fit(make_dask_array((250, 0, 1, 349), X)), X)


def test_regions_that_eps_joins_need_no_search_between_them(on_cluster, three_regions, rng):
    from distributed import get_task_stream

    with get_task_stream(on_cluster) as stream:
        labels = DBSCAN(5).fit_predict(da.from_array(rng.random((300, 2)), (100, 2)))
    names = {
        str(task["key"]).split("-")[1] for task in stream.data if "dmlstats-" in str(task["key"])
    }
    assert "region" in names
    assert "pair" not in names
    assert not labels.compute().any()


@pytest.mark.parametrize("source", ["cluster", "Parquet"])
def test_labels_are_assigned_by_position_despite_a_repeating_index(
    source, request, three_regions, rng, tmp_path
):
    X = draw_blobs(rng, 200, 2)
    frame = make_frame(X, np.arange(200) % 7).assign(name="a", w=rng.integers(1, 3, 200))
    if source == "cluster":
        request.getfixturevalue("on_cluster")
        table = make_dask_frame((80, 120), frame)
    else:  # Dask merges the files differently for each selection of columns.
        table = write_parquet(frame, tmp_path, 6)
    model = DBSCAN(choose_eps(X))
    labels = model.fit_predict(table[["c0", "c1", "w"]], sample_weight="w")
    expected = model.fit_predict(X, sample_weight=frame["w"])
    result = table.assign(cluster=labels)
    for actual in result.compute(), result[["c0", "cluster"]].compute():
        assert_array_equal(actual[["c0", "cluster"]], np.column_stack([X[:, 0], expected]))


@pytest.mark.parametrize(
    ("operation", "has_cluster"), [("merge", True), ("set_index", False), ("map_partitions", False)]
)
def test_labels_follow_reordered_rows(operation, has_cluster, request, rng, tmp_path):
    """Dask merges the files, and so orders the rows, differently for each selection of columns."""
    X = draw_blobs(rng, 200, 2)
    frame = make_frame(X).assign(key=rng.integers(0, 9, 200), id=np.arange(200), a="a" * 99, b=0.5)
    table, options = write_parquet(frame, tmp_path, 6), {"shuffle_method": "tasks"}
    if has_cluster:
        request.getfixturevalue("on_cluster")
        options = {}
    if operation == "merge":
        keys = dd.from_pandas(frame[["key"]].drop_duplicates(), 2)
        table = table.merge(keys, broadcast=False, **options)
    elif operation == "set_index":
        table = table.set_index("key", **options)
    else:
        table = table[["c0", "c1", "id"]].map_partitions(lambda rows: rows[::-1])
    model = DBSCAN(choose_eps(X)).fit(table[["c0", "c1"]])
    restored, expected = pickle.loads(pickle.dumps(model)), cluster.DBSCAN(model.eps).fit(X)
    core_labels = restored.labels_[restored.core_sample_indices_]
    result = table.assign(cluster=model.labels_)
    for actual in result.compute(), result[["id", "cluster"]].compute():
        labels = actual.sort_values("id")["cluster"].to_numpy()
        assert_array_equal(labels == -1, expected.labels_ == -1)
        core_rows = cdist(restored.components_, X).argmin(axis=1)
        assert_array_equal(labels[core_rows], core_labels)
        assert adjusted_rand_score(core_labels, expected.labels_[core_rows]) == 1


def test_shuffled_rows_that_a_hash_cannot_identify_are_an_error(rng, tmp_path):
    frame = make_frame(np.zeros((4, 2))).assign(w=[1, 1, 1, 9])
    table = write_parquet(frame, tmp_path, 2).shuffle("c0", shuffle_method="tasks")
    with pytest.raises(ValueError, match="different labels have the same hash"):
        DBSCAN(metric="cosine").fit(table, sample_weight="w")
    labels = DBSCAN().fit_predict(table)
    write_parquet(frame + 1, tmp_path, 2)
    with pytest.raises(ValueError, match="rows that it did not have during the fit"):
        labels.compute()


def test_labels_of_a_frame_that_exceed_the_memory_limit_are_refused(monkeypatch, rng):
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(resources, "get_memory_limit", lambda _: 1000)
    with pytest.raises(ValueError, match=r"Labeling a DataFrame of 200 rows.*Pass a Dask array"):
        DBSCAN().fit(dd.from_pandas(make_frame(rng.random((200, 2))), 2))


def test_a_pickle_holds_the_lazy_results_as_arrays(on_cluster, three_regions, monkeypatch, rng):
    X = draw_blobs(rng, 200, 2)
    model = DBSCAN(choose_eps(X)).fit(dd.from_pandas(make_frame(X), 3))
    restored = pickle.loads(pickle.dumps(model))
    assert {type(getattr(restored, name)) for name in ATTRIBUTES} == {np.ndarray}
    assert_equals_scikit_learn(restored, X)
    monkeypatch.setattr(resources, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(resources, "get_memory_limit", lambda _: 1000)
    with pytest.raises(ValueError, match="A pickle of the labels and core rows of 200 rows"):
        pickle.dumps(model)


def test_a_query_gives_a_query(rng):
    X = draw_blobs(rng, 200, 2)
    model = DBSCAN(choose_eps(X))
    labels = model.fit_predict(pl.LazyFrame(X, ["a", "b"]))
    assert_equals_scikit_learn(pickle.loads(pickle.dumps(model)), X)
    assert_array_equal(labels.collect()["cluster"], model.fit_predict(X))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_pipelines_searches_and_shared_fits(is_lazy, rng):
    X, weights = draw_blobs(rng, 200, 2), rng.integers(1, 3, 200)
    frame = make_frame(X).assign(w=weights)
    table = dd.from_pandas(frame, 3) if is_lazy else frame
    scaled = StandardScaler().fit_transform(X, sample_weight=weights)
    pipeline = make_pipeline(StandardScaler(), DBSCAN(choose_eps(scaled)))
    labels = pipeline.fit_predict(table, sample_weight="w")
    expected = cluster.DBSCAN(choose_eps(scaled)).fit_predict(scaled, sample_weight=weights)
    assert dask.is_dask_collection(labels) == is_lazy
    assert_array_equal(to_dense_array(labels), expected)
    model, _ = dmlstats.fit_together([DBSCAN(choose_eps(X)), StandardScaler()], table, None, "w")
    assert_equals_scikit_learn(model, X, weights)

    def score_cluster_count(model, *_):
        return to_dense_array(model.labels_).max()

    grid = {"eps": [1e-9, model.eps, 99]}
    search = GridSearchCV(DBSCAN(), grid, scoring=score_cluster_count, cv=2)
    assert search.fit(table[["c0", "c1"]]).best_params_ == {"eps": model.eps}


@pytest.mark.parametrize(("metric", "column_count"), [("euclidean", 9), ("cosine", 3)])
def test_a_gpu_computes_the_distances(metric, column_count, cuda, monkeypatch, rng):
    X, calls = draw_blobs(rng, 100, column_count), []
    X[:30] = X[0]  # More neighbors than the first search returns.
    search = type(cuda).find_neighbors
    monkeypatch.setattr(type(cuda), "find_neighbors", lambda *a: calls.append(1) or search(*a))
    model = DBSCAN(choose_eps(X, metric), metric=metric)
    labels = model.fit_predict(cuda.to_device(X))
    assert calls
    assert cuda.holds(labels)
    assert_array_equal(cuda.to_host(labels), model.labels_)
    assert_equals_scikit_learn(model, X)


@pytest.mark.parametrize(
    ("parameters", "X", "weights", "message"),
    [
        ({"eps": 0}, [[1]], None, "'eps' parameter of DBSCAN must be a finite number above 0"),
        ({"min_samples": 2.5}, [[1]], None, "'min_samples' parameter"),
        ({"metric": "minkowski", "p": 200, "eps": 100}, [[1]], None, "eps=100 and p=200"),
        ({"metric": "minkowski", "p": 200, "eps": 0.01}, [[1]], None, "eps=0.01 and p=200"),
        ({"metric": "nearest"}, [[1]], None, "'metric' parameter"),
        ({"metric": "haversine"}, [[1, 2, 3]], None, "needs 2 columns.*X has 3"),
        ({"metric": "precomputed"}, [[0, 1]], None, "must be square.*1 rows and 2 columns"),
        ({"metric": "precomputed"}, [[-1]], None, "Negative values"),
        ({"metric": "precomputed"}, [[np.nan]], None, "column 0 of X has missing values"),
        ({}, [[1, np.nan]], None, "column 1 of X has missing values"),
        ({}, 2**60 + np.arange(3)[:, None], None, "integers above 2\\*\\*53"),
        ({}, [[1]], [-1], "Negative values in sample_weight"),
        ({}, [[1]], [0], "Every weight is zero"),
    ],
)
def test_invalid_input_is_named(parameters, X, weights, message):
    for table in np.array(X), da.from_array(np.array(X)):
        with pytest.raises(ValueError, match=message):
            DBSCAN(**parameters).fit(table, sample_weight=weights)


def test_rows_that_exceed_the_memory_of_one_process_are_refused():
    with pytest.raises(ValueError, match=r"in one process needs.*start a cluster"):
        DBSCAN().fit(da.zeros((10**12, 2), chunks=(10**11, 2)))


def test_rows_without_a_stable_order_are_refused(rng):
    shuffled = dd.from_pandas(make_frame(rng.random((20, 2))), 2).shuffle("c0")
    with pytest.raises(ValueError, match="Persist X first"):
        DBSCAN().fit(shuffled)


def test_labels_of_files_that_changed_are_an_error(rng, tmp_path):
    frame = make_frame(rng.random((20, 2)))
    write_parquet(frame, tmp_path, 2)
    labels = DBSCAN().fit_predict(dd.read_parquet(tmp_path))
    write_parquet(frame[:14], tmp_path, 2)
    with pytest.raises(ValueError, match="lengths changed"):
        labels.compute()
