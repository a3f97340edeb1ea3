"""Fits on persisted collections run on ranks, and survive the loss of workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import SchedulerPlugin, futures_of

from dmlstats import metrics, opg, stats
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors import block_scheduler
from dmlstats._engine.executors.rank_assignment import PartsUnavailableError
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats.cluster import KMeans
from dmlstats.decomposition import PCA
from dmlstats.linear_model import LinearRegression
from tests.dask_clusters import (
    HANG_TIMEOUT_SECONDS,
    get_running_workers,
    get_worker_process,
    pause_worker,
    restore_workers,
    start_local_client,
    wait_until,
)
from tests.input_formats import make_frame

WORKER_COUNT = 3
LENGTHS = (700, 0, 1, 299, 600, 400)

rng = np.random.default_rng(0)
X = rng.normal(size=(sum(LENGTHS), 4)) * [1, 2, 3, 4] + 10
y = X @ [1, -2, 3, 0.5] + 5 + rng.normal(size=len(X))


@pytest.fixture(scope="module", autouse=True)
def no_stealing():
    """Disable work stealing: a worker that lost its last partition would not be a rank."""
    with dask.config.set({"distributed.scheduler.work-stealing": False}):
        yield


@pytest.fixture(scope="module")
def shared_client():
    with start_local_client(WORKER_COUNT) as client:
        yield client


@pytest.fixture
def client(shared_client):
    restore_workers(shared_client, WORKER_COUNT)
    return shared_client


def make_array_from_futures(futures, template, lengths=LENGTHS):
    name = f"parts-{futures[0].key}"
    graph = {(name, i, *[0] * (template.ndim - 1)): future for i, future in enumerate(futures)}
    return da.Array(graph, name, (lengths, *[(n,) for n in template.shape[1:]]), meta=template[:0])


def persist_array(client, array, workers=None):
    """Persist the partitions on `workers` in turn, with lineage."""
    partitions = np.split(array, np.cumsum(LENGTHS)[:-1])
    futures = [
        client.submit(np.copy, partition, workers=[worker], allow_other_workers=True, pure=False)
        for partition, worker in zip(partitions, cycle(workers or get_running_workers(client)))
    ]
    wait_until(lambda: all(future.done() for future in futures))
    return make_array_from_futures(futures, array)


def assert_least_squares(model, X=X, rtol=1e-9):
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    np.testing.assert_allclose(model.coef_, expected, rtol=rtol)
    np.testing.assert_allclose(model.intercept_, y.mean() - X.mean(axis=0) @ expected, rtol=rtol)


class TaskLog(SchedulerPlugin):
    name = "task-log"

    def __init__(self):
        self.keys = []

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "processing":
            self.keys.append(key)


def record_tasks(client, function, *arguments):
    """Return the result of a call, and the names of the tasks that it ran."""
    log = TaskLog()
    client.cluster.scheduler.add_plugin(log)
    try:
        return function(*arguments), [key[0] for key in log.keys]
    finally:
        client.cluster.scheduler.remove_plugin(log.name)


def check_decreasing_rank_counts(client, sizes):
    with ExitStack() as stack:
        for size in sizes:
            for worker in get_running_workers(client)[size:]:
                stack.enter_context(pause_worker(client, worker))
            check_fits_on_ranks(client, size)


def check_fits_on_ranks(client, rank_count):
    """With five ranks or more, rank 1 has only an empty partition. Idle workers are no ranks."""
    expected_tasks = ["dmlstats-rank"] * min(rank_count, len(LENGTHS))
    features, target = persist_array(client, X), persist_array(client, y)
    model, tasks = record_tasks(client, LinearRegression().fit, features, target)
    assert tasks == expected_tasks
    assert_least_squares(model)

    pca, tasks = record_tasks(client, PCA().fit, features)
    assert tasks == expected_tasks
    np.testing.assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[::-1])

    # Beyond what the normal equations resolve: only the second pass, with QR, is accurate.
    collinear = X.copy()
    collinear[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    model, tasks = record_tasks(
        client, LinearRegression().fit, persist_array(client, collinear), target
    )
    assert tasks == expected_tasks
    assert_least_squares(model, collinear, rtol=1e-5)

    with_missing = X.copy()
    with_missing[-50:, 0] = with_missing[-70:-20, 2] = np.nan
    covariance, tasks = record_tasks(client, stats.cov, persist_array(client, with_missing))
    assert tasks == expected_tasks
    np.testing.assert_allclose(covariance, pd.DataFrame(with_missing).cov(), rtol=1e-10)


def test_fits_take_one_task_on_each_worker_process(client):
    check_decreasing_rank_counts(client, (3, 2, 1))


def test_fits_are_correct_when_ranks_have_no_rows():
    # In this process, since each worker process takes seconds to start and load the kernels.
    with start_local_client(8, processes=False) as client:
        check_decreasing_rank_counts(client, (8, 5))


def test_repeated_fits_are_bit_identical(client):
    data = persist_array(client, X.astype("f4")), persist_array(client, y.astype("f4"))
    assert len({LinearRegression().fit(*data).coef_.tobytes() for _ in range(5)}) == 1
    assert len({stats.cov(data[0]).tobytes() for _ in range(5)}) == 1


def test_bad_data_on_one_rank_reaches_the_caller_and_the_next_fit_works(client):
    with_nan = X.copy()
    with_nan[-1, 2] = np.nan
    target = persist_array(client, y)
    with pytest.raises(ValueError, match="partition 5"):
        LinearRegression().fit(persist_array(client, with_nan), target)
    assert_least_squares(LinearRegression().fit(persist_array(client, X), target))


def test_two_threads_fit_at_once(client):
    data = persist_array(client, X), persist_array(client, y)
    with ThreadPoolExecutor(2) as pool:
        for fit in [pool.submit(LinearRegression().fit, *data) for _ in range(6)]:
            assert_least_squares(fit.result(HANG_TIMEOUT_SECONDS))


def scatter_small_partitions(client, table, length=8):
    """Scatter partitions in turn. Tables of different widths start at different workers."""
    rows = getattr(table, "iloc", table)
    partitions = [rows[start : start + length] for start in range(0, len(table), length)]
    futures, workers = [None] * len(partitions), get_running_workers(client)
    for offset, worker in enumerate(np.roll(workers, table.ndim).tolist()):
        futures[offset::WORKER_COUNT] = client.scatter(
            partitions[offset::WORKER_COUNT], [worker], hash=False
        )
    if isinstance(table, pd.DataFrame):
        return client.persist(dd.from_delayed(futures, table[:0], verify_meta=False))
    return make_array_from_futures(futures, table, tuple(map(len, partitions)))


@dataclass
class BlockLengths(NonAdditiveSummary):
    lengths: list[int]

    @classmethod
    def from_block(cls, block):
        return cls([block.X.n_rows])

    @classmethod
    def _merge_local(cls, summaries):
        return cls([length for summary in summaries for length in summary.lengths])


def test_many_small_partitions_are_fetched_and_coalesced(client):
    def count_transfers():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_count_total).values()
        )

    data, before = (
        (scatter_small_partitions(client, X), scatter_small_partitions(client, y)),
        count_transfers(),
    )
    lengths = (
        Dataset.from_arguments(*data).run(lambda rows: rows.reduce(BlockLengths.from_block)).lengths
    )
    assert sorted(lengths) == [664, 664, 672]
    assert count_transfers() - before < 25  # Three, unless Dask drops the replicas meanwhile.
    assert_least_squares(LinearRegression().fit(*data))
    assert_least_squares(
        LinearRegression().fit(scatter_small_partitions(client, make_frame(X).assign(y=y)), "y")
    )


def test_draws_and_errors_use_the_partition_index_despite_coalescing(client):
    def fit_centers(table):
        return KMeans(5, max_iter=1, random_state=0).fit(table).cluster_centers_

    local_table = da.from_array(X, (30, 4)).persist(scheduler="sync")
    np.testing.assert_allclose(
        fit_centers(scatter_small_partitions(client, X, 30)), fit_centers(local_table), rtol=1e-12
    )
    with_nan = X.copy()
    with_nan[8 * 77, 2] = np.nan
    with pytest.raises(ValueError, match=r"\(partition 77\)"):
        PCA().fit(scatter_small_partitions(client, with_nan))


def test_small_partitions_of_different_types_are_not_coalesced():
    partitions = [np.full(1, 2**53 + i % 2) for i in range(70)] + [np.zeros(1, np.uint64)]
    labels = da.Array(
        {("mixed", i): partition for i, partition in enumerate(partitions)},
        "mixed",
        [[1] * 71],
        int,
    )
    assert sorted(
        Dataset.from_arguments(labels)
        .run(lambda rows: rows.reduce(BlockLengths.from_block))
        .lengths
    ) == [1, 70]


def test_spilled_partitions_are_read_from_disk(client):
    def spill_all(dask_worker):
        while dask_worker.data.memory:
            dask_worker.data.evict()
        return list(dask_worker.data.disk)

    data = persist_array(client, X), persist_array(client, y)
    assert {future.key for future in futures_of(data)} <= set().union(
        *client.run(spill_all).values()
    )
    assert_least_squares(LinearRegression().fit(*data))


def test_a_fit_inside_a_task_streams(client):
    def fit(data):
        return LinearRegression().fit(*data())

    data = persist_array(client, X), persist_array(client, y)
    # One in each worker's only thread. The closure keeps Dask from computing the arguments.
    fits, tasks = record_tasks(
        client,
        lambda: [
            future.result(HANG_TIMEOUT_SECONDS)
            for future in [
                client.submit(fit, lambda: data, workers=[worker], pure=False)
                for worker in get_running_workers(client)
            ]
        ],
    )
    assert "dmlstats-rank" not in tasks
    for model in fits:
        assert_least_squares(model)


def test_a_rank_may_fit_its_own_arrays_but_not_a_collection(client):
    features = persist_array(client, X)
    for model in opg.run(lambda _: LinearRegression().fit(X, y), features):
        assert_least_squares(model)
    for table in (features, X):
        with pytest.raises(RuntimeError, match="cannot be read inside a rank"):
            opg.run(lambda _: PCA().fit(da.ones((9, 2), chunks=(3, 2))), table)
    with pytest.raises(RuntimeError, match="cannot be read inside a rank"):
        opg.run(lambda _: stats.mean(features), features)


@pytest.mark.parametrize(
    "name", ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"]
)
def test_regression_metrics_reject_dask_input_inside_a_rank(name):
    metric, lazy = getattr(metrics, name), da.from_array(y)

    def call_in_rank(y_true, y_pred, weights):
        return opg.run(lambda _: metric(y_true, y_pred, sample_weight=weights), X)

    assert call_in_rank(y, y + 1, None) == [metric(y, y + 1)]
    for arguments in [(lazy, y, None), (y, lazy, None), (y, y, abs(lazy))]:
        with pytest.raises(RuntimeError, match="cannot be read inside a rank"):
            call_in_rank(*arguments)


def test_a_fit_survives_workers_killed_before_it_and_during_it(client):
    def exit_in_next_pass():
        def kill_process(*_):
            psutil.Process().kill()

        block_scheduler.BlockScheduler.merge_results = kill_process

    data = persist_array(client, X), persist_array(client, y)
    first, second, _ = get_running_workers(client)
    scattered = client.scatter(np.split(X, np.cumsum(LENGTHS)[:-1]), workers=[first], hash=False)
    get_worker_process(client, first).kill()
    assert_least_squares(LinearRegression().fit(*data))
    with pytest.raises(PartsUnavailableError, match="cannot recompute"):
        PCA().fit(make_array_from_futures(scattered, X))

    client.run(exit_in_next_pass, workers=[second])
    assert_least_squares(LinearRegression().fit(*data))
    assert second not in get_running_workers(client)
