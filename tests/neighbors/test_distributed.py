"""Indexed rows and queries that are both in partitions."""

import gc
import pickle
import tracemalloc

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dmlstats import fit_together
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._solvers.neighbors.local_index import LocalIndex
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import GatheredRows, NeighborLists
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from tests.input_formats import make_dask_array, make_dask_frame, make_frame
from tests.neighbors.reference import find_exact_neighbors

READS = []


def read_partition(block_id, n_rows):
    READS.append(block_id[0])
    return np.random.default_rng(block_id[0]).normal(size=(n_rows, 16))


def make_random_array(partition_count, n_rows):
    chunks = (n_rows,) * partition_count, (16,)
    return da.map_blocks(read_partition, n_rows=n_rows, chunks=chunks, meta=np.empty((0, 0)))


@pytest.fixture
def low_memory_limit(monkeypatch):
    monkeypatch.setattr("dmlstats._engine.operations.cross_join._GROUP_BYTES", 1000)
    monkeypatch.setattr("dmlstats._engine.operations.cross_join.get_memory_limit", lambda _: 10_000)


sizes = st.lists(st.integers(0, 9), min_size=1, max_size=12)


@settings(max_examples=25)
@given(sizes.filter(lambda lengths: sum(lengths) > 4), sizes.filter(sum), st.integers(0, 99))
def test_ties_go_to_the_lower_row_for_any_partitioning(rows, query_rows, seed):
    rng = np.random.default_rng(seed)
    X, queries = (rng.integers(0, 3, (sum(lengths), 2)) for lengths in (rows, query_rows))
    with dask.config.set(scheduler="synchronous"):
        model = NearestNeighbors(n_neighbors=4).fit(make_dask_array(rows, X))
        lazy = model.kneighbors(make_dask_array(query_rows, queries)), model.kneighbors()
        actual, excludes_self = dask.compute(*lazy)
    assert [results[1].chunks[0] for results in lazy] == [tuple(query_rows), tuple(rows)]
    assert_array_equal(actual, find_exact_neighbors(X, queries, 4))
    assert_array_equal(excludes_self, find_exact_neighbors(X, None, 4))


@given(st.tuples(*[st.integers(0, 9)] * 3), st.integers(1, 6), st.integers(0, 99))
def test_merging_in_any_order_gives_the_summary_of_all_rows(sizes, k, seed):
    rng = np.random.default_rng(seed)
    X, queries = rng.integers(0, 3, (sum(sizes), 2)) * 1.0, rng.integers(0, 3, (5, 2)) * 1.0
    ends = np.cumsum([0, *sizes])

    def search_rows(start, stop):
        index = LocalIndex(X[start:stop], X[start:stop], DistanceMetric("euclidean"), start)
        return index.find_nearest(k, queries, cpu_device())

    def gather_rows(start, stop):
        return GatheredRows.from_block(Block(Columns((X[start:stop],)), partition=start + stop))

    for summarize, view in (
        (search_rows, NeighborLists.to_table),
        (gather_rows, GatheredRows.concat_points),
    ):
        a, b, c = (summarize(*ends[i : i + 2]) for i in range(3))
        expected, empty = summarize(0, len(X)), summarize(0, 0)
        groupings = a.merge_pair(b).merge_pair(c), a.merge_pair(b.merge_pair(c)), a.merge([c, a, b])
        for merged in (*groupings, expected.merge_pair(empty), empty.merge_pair(expected)):
            assert_array_equal(view(merged), view(expected))


def test_a_fit_reads_once_and_so_does_a_search():
    X, queries = make_random_array(6, 20), da.ones((12, 16), chunks=(3, 16))
    READS.clear()
    model = NearestNeighbors().fit(X)
    results = model.kneighbors(queries)
    assert sorted(READS) == list(range(6))
    dask.compute(*results)
    assert sorted(READS) == sorted([*range(6)] * 2)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_graph_grows_with_the_sum_of_the_partitions(is_large, request, two_threads):
    if is_large:
        request.getfixturevalue("low_memory_limit")
    with dask.config.set(scheduler="synchronous"):
        rows = NearestNeighbors().fit(make_random_array(60, 2)).kneighbors(return_distance=False)
    assert len(rows.dask) < 20 * 60


def test_memory_does_not_grow_with_rows_that_exceed_the_memory_limit(low_memory_limit):
    def measure_peak_memory(partition_count):
        model = NearestNeighbors().fit(make_random_array(partition_count, 5000))
        rows = model.kneighbors(da.ones((8, 16), chunks=(4, 16)), return_distance=False)
        tracemalloc.start()
        try:
            rows.compute()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with dask.config.set(scheduler="synchronous"):
        measure_peak_memory(5)
        assert measure_peak_memory(40) < 1.3 * measure_peak_memory(10)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("container", ["array", "frame", "persisted", "derived", "shuffled"])
def test_workers_search_rows_that_exceed_the_memory_limit(
    on_cluster, low_memory_limit, container, rng
):
    X, rows = rng.normal(size=(120, 8)), (20,) * 6
    shuffled = make_dask_frame(rows, make_frame(X).assign(row_index=np.arange(120)))
    table = {
        "array": lambda: make_dask_array(rows, X),
        "frame": lambda: make_dask_frame(rows, make_frame(X)),
        "persisted": lambda: make_dask_array(rows, X).persist(),
        "derived": lambda: make_dask_array(rows, X / 2).persist() * 2,
        "shuffled": lambda: shuffled.set_index("row_index", divisions=[*range(0, 120, 20), 119]),
    }[container]()
    actual = NearestNeighbors().fit(table).kneighbors(make_dask_array((5, 5), X[:10]), 3, False)
    assert_array_equal(actual.compute(), find_exact_neighbors(X, X[:10], 3)[1])


def test_a_gather_that_cannot_fit_raises_before_it_starts(monkeypatch):
    model = NearestNeighbors().fit(X := make_random_array(4, 100))
    monkeypatch.setattr("dmlstats._engine.core.resources._MAX_UNCHECKED_BYTES", 1000)
    monkeypatch.setattr("dmlstats._engine.core.resources.get_memory_limit", lambda _: 10_000)
    READS.clear()
    for gather in (lambda: pickle.dumps(model), lambda: fit_together([NearestNeighbors()], X)):
        with pytest.raises(
            ValueError, match=r"400 rows needs about 112\.50 kiB .* Dask collection"
        ):
            gather()
    assert READS == []


def test_ranks_gather_the_rows_in_their_order(on_cluster, rng):
    X, y, rows = rng.normal(size=(60, 3)), np.arange(60) // 20, (10, 0, 15, 5, 20, 10)
    weights = np.arange(60) % 3 > 0
    tables = (make_dask_array(rows, values).persist() for values in (X, y, weights))
    (model,) = fit_together([KNeighborsClassifier(1)], *tables)
    nearest = find_exact_neighbors(X[weights], X, 1)[1]
    assert_array_equal(model.kneighbors(X)[1], nearest)
    assert_array_equal(model.predict(X), y[weights][nearest[:, 0]])


def test_rows_that_change_after_the_fit_raise(rng):
    X = rng.normal(size=(20, 2))
    state = {"rows": 10}
    lazy = da.from_array(X, (10, 2)).map_blocks(
        lambda partition: partition[: state["rows"]], chunks=((np.nan,) * 2, (2,))
    )
    model = NearestNeighbors().fit(lazy)
    state["rows"] = 9
    with pytest.raises(ValueError, match="changed since the fit"):
        model.kneighbors(X)


def test_lazy_results_keep_persisted_rows_alive(on_cluster, rng):
    X = rng.normal(size=(30, 2))
    rows = NearestNeighbors().fit(make_dask_array((10, 20), X).persist()).kneighbors()[1]
    gc.collect()
    on_cluster.submit(int, pure=False).result()  # Any release has reached the scheduler by now.
    assert_array_equal(rows.compute(), find_exact_neighbors(X, None, 5)[1])


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("query_rows", [(120,), (50, 70)])
def test_frames_of_queries_keep_an_index_that_repeats(on_cluster, is_large, query_rows, request):
    if is_large:
        request.getfixturevalue("low_memory_limit")
    X, y = np.random.default_rng(0).normal(size=(120, 8)), np.arange(120) % 7
    frame = make_frame(X, np.arange(120) % 5)
    model = KNeighborsClassifier(1).fit(make_dask_frame((20,) * 6, frame), y)
    queries = make_dask_frame(query_rows, frame)
    predicted = model.predict(queries)
    if len(query_rows) > 1:
        predicted = queries.assign(label=predicted)["label"]
    assert predicted.compute().to_frame().to_records().tolist() == [
        *zip(frame.index, y, strict=True)
    ]
    rows = model.kneighbors(return_distance=False).compute()
    assert rows.index.equals(frame.index)
    assert_array_equal(rows, find_exact_neighbors(X, None, 1)[1])


@pytest.mark.parametrize("is_large", [False, True])
def test_results_can_be_assigned_to_a_frame_whose_index_repeats(is_large, request, rng):
    if is_large:
        request.getfixturevalue("low_memory_limit")
    X, y = rng.normal(size=(120, 8)), np.arange(120.0)
    frame = make_dask_frame((50, 0, 40, 30), make_frame(X, np.arange(120) % 5)).persist()
    model = KNeighborsRegressor(1).fit(frame, y)
    actual = frame.assign(nearest=model.predict(frame), other=model.predict(None)).compute()
    assert_array_equal(actual["nearest"], y)
    assert_array_equal(actual["other"], find_exact_neighbors(X, None, 1)[1][:, 0])


def test_persisted_rows_too_many_for_a_task_are_matched_by_position(
    on_cluster, low_memory_limit, rng
):
    X, y = rng.normal(size=(120, 16)), np.arange(120.0)
    frame = make_dask_frame((12,) * 10, make_frame(X, np.arange(120) % 5)).persist()
    model = KNeighborsRegressor(1).fit(frame, y)
    actual = frame.assign(other=model.predict(None))
    # No task may hold the rows, or the results, of all ten groups.
    graph = actual.optimize().__dask_graph__()
    assert max(len(getattr(task, "dependencies", ())) for task in graph.values()) < 10
    tasks = [task for key, task in graph.items() if "group" not in key[0]]
    group_dependencies = [
        [key for key in getattr(task, "dependencies", ()) if "group" in str(key)] for task in tasks
    ]
    assert max(map(len, group_dependencies)) == 1
    assert_array_equal(actual.compute()["other"], find_exact_neighbors(X, None, 1)[1][:, 0])


def test_rows_are_left_out_of_their_neighbors_where_dask_merges_files(tmp_path, rng):
    X = rng.normal(size=(80, 8))
    make_dask_frame((10,) * 8, make_frame(X)).to_parquet(tmp_path)
    model = NearestNeighbors().fit(dd.read_parquet(tmp_path)[["c0", "c1"]])
    assert_array_equal(model.kneighbors()[1].compute(), find_exact_neighbors(X[:, :2], None, 5)[1])


def test_rows_in_no_fixed_order_predict_but_have_no_positions(rng):
    frame = make_frame(rng.normal(size=(40, 2))).assign(y=np.arange(40))
    model = KNeighborsRegressor(1).fit(make_dask_frame((20, 20), frame).shuffle("y"), "y")
    assert_array_equal(model.predict(frame), frame["y"])
    for method in model.kneighbors, model.kneighbors_graph, lambda _: model.predict(None):
        with pytest.raises(ValueError, match=r"no positions.*Persist"):
            method(frame)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_large_model_is_in_the_graph_once(on_cluster, rng):
    X, y = rng.normal(size=(7000, 20)), np.arange(7000.0)
    model = KNeighborsRegressor(1).fit(make_frame(X), y)
    for queries in make_dask_array((5,) * 4, X[:20]), make_dask_frame((5,) * 4, make_frame(X[:20])):
        predicted = model.predict(queries)
        assert sum(map(len, map(cloudpickle.dumps, predicted.dask.values()))) < 2 * X.nbytes
        assert_array_equal(predicted.compute(), y[:20])
        assert model.score(queries, y[:20]) == 1


def test_tiny_rows_have_directions(rng):
    X, model = rng.normal(size=(30, 3)), NearestNeighbors(metric="cosine")
    assert_array_equal(model.fit(X * 2.0**-600).kneighbors(X), model.fit(X).kneighbors(X))


def test_a_huge_weight_does_not_hide_nearer_rows():
    model = KNeighborsRegressor(2).fit([[0], [1]], [0, 10], sample_weight=[1e17, 1])
    assert model.predict([[0.9]]) == 5
