"""KMeans matches scikit-learn while it skips rows by their margins, and after a lost worker."""

import os
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import WorkerPlugin
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.base import clone

from dmlstats._engine.core import checkpoints, resources
from dmlstats._engine.dataset import Dataset
from dmlstats._solvers.kmeans import active_set
from dmlstats._solvers.kmeans.lloyd import prepare_centers
from dmlstats.cluster import KMeans
from tests.cluster.test_kmeans import assert_same_fit, fit_reference
from tests.dask_clusters import start_local_client, use_client

ROW_COUNT, BLOB_COUNT, CLUSTER_COUNT = 48_000, 40, 42


def make_blobs():
    """Return separate blobs, and initial centers of which two pairs share a blob."""
    rng = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) % BLOB_COUNT
    X = rng.normal(0, 8, (BLOB_COUNT, 36))[labels] + rng.normal(size=(ROW_COUNT, 36))
    return X, X[:CLUSTER_COUNT].copy()


@pytest.fixture
def assigned_counts(monkeypatch):
    """Collect the number of rows that each pass compares with the centers."""
    counts, sum_clusters = [], active_set.ActiveSet.sum_clusters

    def record_count(*arguments):
        sums = yield from sum_clusters(*arguments)
        counts.append(sums.cpu_row_count)
        return sums

    monkeypatch.setattr(active_set.ActiveSet, "sum_clusters", record_count)
    return counts


@pytest.mark.parametrize(
    ("dtype", "container", "is_weighted"),
    [
        (np.float64, np.asarray, False),
        (np.float64, pd.DataFrame, True),
        (np.float32, np.asarray, True),
    ],
)
def test_rows_of_static_clusters_are_skipped(assigned_counts, rng, dtype, container, is_weighted):
    X, init = (array.astype(dtype) for array in make_blobs())
    weights = rng.random(ROW_COUNT) * (np.arange(ROW_COUNT) % 7 > 0) if is_weighted else None
    model = KMeans(CLUSTER_COUNT, init=init, tol=0).fit(container(X), sample_weight=weights)
    expected = fit_reference(X, init, weights, tol=0)
    assert_same_fit(model, expected, 1e-10 if dtype == np.float64 else 1e-5)
    assert max(assigned_counts[4:]) <= 2 * ROW_COUNT // BLOB_COUNT
    assert model.n_iter_ > 10


def test_an_approaching_center_takes_rows_that_were_skipped():
    def move_last_center(rows):
        assigner, active_counts = active_set.ActiveSet(rows, with_labels=True), []
        for fraction in [0] * 5 + [0.05, 0.08, 0.1, 0.12, 0.9, 0.99]:
            points = np.vstack(
                [init[:-1] + fraction / 50, init[-1] + fraction * (init[5] - init[-1])]
            )
            sums = yield from assigner.sum_clusters(prepare_centers(points, rows), None)
            distances = cdist(X, points, "sqeuclidean")
            labels = distances.argmin(axis=1)
            assert (np.concatenate((yield from assigner.get_labels())) == labels).all()
            assert sums.inertia == pytest.approx(distances.min(axis=1).sum(), 1e-12)
            expected_residual = np.eye(CLUSTER_COUNT)[labels].T @ (X - points[labels])
            assert_allclose(sums.residual, expected_residual, atol=1e-8)
            active_counts.append(sums.cpu_row_count)
        return active_counts, labels

    X, init = make_blobs()
    active_counts, labels = Dataset.from_arguments(X).run(move_last_center)
    assert any(0 < count < ROW_COUNT / 4 for count in active_counts), active_counts
    assert CLUSTER_COUNT - 1 in labels[5::BLOB_COUNT]


@pytest.fixture
def small_inputs_skip(monkeypatch):
    monkeypatch.setattr(active_set, "_MIN_PASS_WORK", 0)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda X: (X + 1e3).astype(np.float32),
        lambda X: (X * 100).astype(np.int64),
        lambda X: pd.DataFrame(X).astype({0: np.float32}),
    ],
)
@pytest.mark.usefixtures("small_inputs_skip")
def test_touching_clusters_get_the_labels_of_plain_passes(assigned_counts, rng, convert):
    X, weights = convert(rng.normal(size=(3001, 5))), rng.random(3001)
    model = KMeans(9, init=np.asarray(X)[:9], max_iter=30, tol=0)
    actual = clone(model).fit(X, sample_weight=weights)
    assert assigned_counts[-1] < len(X) / 3
    with dask.config.set({"dmlstats.cache": False}):
        expected = model.fit(X, sample_weight=weights)
    assert assigned_counts[-1] == len(X)
    assert (actual.labels_ == expected.labels_).all()
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-7, atol=1e-12)
    assert actual.inertia_ == pytest.approx(expected.inertia_, 1e-6)


@pytest.mark.parametrize(("spare_tables", "copy_count"), [(100, 1), (3, 0)])
@pytest.mark.usefixtures("small_inputs_skip")
def test_a_frame_is_transposed_once_if_the_copy_fits(monkeypatch, rng, spare_tables, copy_count):
    X = np.asfortranarray(rng.normal(size=(3001, 5)))
    convert, is_row_major = mock.Mock(wraps=active_set._convert_to_row_major), []
    assign_dense_rows = active_set.assign_dense_rows

    def record_layout(columns, *arguments):
        is_row_major.append(columns.panels[0].flags.c_contiguous)
        return assign_dense_rows(columns, *arguments)

    monkeypatch.setattr(active_set, "_convert_to_row_major", lambda block: convert(block))
    monkeypatch.setattr(active_set, "assign_dense_rows", record_layout)
    monkeypatch.setattr(resources, "_MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(resources, "get_spare_memory", lambda *_: spare_tables * X.nbytes)
    model = KMeans(9, init=X[:9], max_iter=10, tol=0).fit(pd.DataFrame(X, copy=False))
    assert_same_fit(model, fit_reference(X, X[:9], None, max_iter=10, tol=0))
    assert is_row_major == [False] * 2 + [copy_count > 0] * 7
    assert convert.call_count == copy_count


@pytest.mark.parametrize(("distance", "weight"), [(1e9, 1), (10, 1e18), (1e25, 1)])
@pytest.mark.usefixtures("small_inputs_skip")
def test_an_extreme_row_that_changes_its_cluster_leaves_no_rounding_error(rng, distance, weight):
    def move_extreme_row(rows):
        assigner = active_set.ActiveSet(rows, with_labels=False)
        for last in [-50] * 3 + [distance * 0.9]:
            points = np.array([[0.0] * 8, [-1] * 8, [last] * 8])
            sums = yield from assigner.sum_clusters(prepare_centers(points, rows), None)
        return sums

    X, weights = rng.normal(size=(1000, 8)).astype(np.float32), np.ones(1000)
    X[0], weights[0] = distance, weight
    sums = Dataset.from_arguments(X, None, weights).run(move_extreme_row)
    members = X[1:][X[1:].sum(axis=1) > -4]
    assert sums.weight[0] == len(members)
    assert_allclose(sums.residual[0], members.sum(axis=0, dtype=float), atol=1e-3)


def test_a_long_lineage_is_replaced(assigned_counts, monkeypatch):
    X, init = make_blobs()
    monkeypatch.setattr(active_set, "_MAX_LINEAGE_ELEMENTS", 3 * init.size)
    assert_same_fit(KMeans(CLUSTER_COUNT, init=init, tol=0).fit(X), fit_reference(X, init, tol=0))
    assert np.flatnonzero(np.equal(assigned_counts, ROW_COUNT))[2:5].tolist() == [2, 6, 10]


def test_spilled_state_gives_the_same_fit(assigned_counts, monkeypatch):
    monkeypatch.setattr(resources, "_MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(resources, "get_spare_memory", lambda *_: 0)
    X, init = make_blobs()
    assert_same_fit(KMeans(CLUSTER_COUNT, init=init, tol=0).fit(X), fit_reference(X, init, tol=0))
    assert assigned_counts[-1] < ROW_COUNT / 10


def load_partition(block_id):
    return np.split(make_blobs()[0], 4)[block_id[0]]


def log_passes_and_exit_once(log_path):
    """Make this worker log each pass that it leads, and exit after the fit's eighth."""
    sum_clusters = active_set.ActiveSet.sum_clusters

    def log_pass(*arguments):
        sums = yield from sum_clusters(*arguments)
        with log_path.open("a") as log:
            log.write("f" if sums.cpu_row_count < sums.n_rows else "a")
        if len(log_path.read_text()) == 8:
            os._exit(1)
        return sums

    checkpoints._SAVE_INTERVAL_SECONDS = 0
    active_set.ActiveSet.sum_clusters = log_pass


class PassLogger(WorkerPlugin):
    def __init__(self, log_path):
        self.log_path = log_path

    def setup(self, worker):
        log_passes_and_exit_once(self.log_path)


def test_a_killed_worker_costs_one_iteration(tmp_path):
    X, init = make_blobs()
    with start_local_client(2) as client, use_client(client):
        client.register_plugin(PassLogger(tmp_path / "log"))
        table = da.map_blocks(
            load_partition, chunks=((ROW_COUNT // 4,) * 4, (36,)), meta=X[:0]
        ).persist()
        model = KMeans(CLUSTER_COUNT, init=init, tol=0).fit(table)
        assert_same_fit(model, fit_reference(X, init, tol=0))
    # "a" is a pass over all rows, and "f" one that skips rows.
    assert (tmp_path / "log").read_text() == "aaafffffaaa".ljust(model.n_iter_ + 1, "f")
