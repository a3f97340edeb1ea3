"""The launch of ranks on persisted partitions, for any placement and any worker failure."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Worker, get_worker

from dmlstats._engine.executors import rank_assignment
from dmlstats._engine.executors.rank_assignment import (
    PartsUnavailableError,
    assign_owners,
    launch_on_partitions,
)
from dmlstats.collectives import RankLostError, current
from dmlstats.collectives.gang import Gang
from tests.dask_clusters import (
    HANG_TIMEOUT_SECONDS,
    get_running_workers,
    get_scheduler_keys,
    get_worker_keys,
    get_worker_process,
    pause_worker,
    restore_workers,
    start_local_client,
    wait_until,
)

WORKER_COUNT = 3


@pytest.fixture(scope="module")
def shared_client():
    # The tests place and drop replicas themselves.
    config = {
        "distributed.scheduler.active-memory-manager.start": False,
        "distributed.scheduler.work-stealing": False,
    }
    with ExitStack() as stack:
        with dask.config.set(config):
            client = stack.enter_context(start_local_client(WORKER_COUNT))
        yield client


@pytest.fixture
def client(shared_client):
    restore_workers(shared_client, WORKER_COUNT)
    return shared_client


@pytest.fixture
def short_timeout():
    with dask.config.set({"dmlstats.collective-timeout": "1.5s"}):
        yield


@pytest.fixture
def short_worker_wait(monkeypatch):
    monkeypatch.setattr(
        "dmlstats._engine.executors.rank_assignment._WORKER_WAIT_TIMEOUT_SECONDS", 0.3
    )


@pytest.fixture
def workers(client):
    return get_running_workers(client)


def persist_partitions(client, workers, partition_count=6, allow_other_workers=True):
    """Persist partitions on `workers` in turn. Partition i is an array that sums to i."""
    futures = [
        client.submit(
            np.full, 4, i / 4, workers=[worker], allow_other_workers=allow_other_workers, pure=False
        )
        for i, worker in zip(range(partition_count), cycle(workers))
    ]
    wait_until(lambda: all(future.done() for future in futures))
    return futures


def wrap_futures(futures):
    return [[future] for future in futures]


def sum_all_partitions(local):
    local_sum = sum(value.sum() for index in local.indices for value in local.load(index))
    return float(current().allreduce(float(local_sum)).wait())


@pytest.mark.parametrize(
    ("holders", "owners"),
    [
        (["b", "a", "b"], [1, 0, 1]),
        (["ab", "ba", "ab", "ba"], [0, 1, 0, 1]),
        (["ab", "ab", "a", "a"], [1, 1, 0, 0]),
        (["z", "a", "za"], [1, 0, 0]),
        ([], []),
    ],
    ids=["single", "replicated", "balanced", "on an unusable worker", "no partitions"],
)
def test_each_partition_goes_to_its_least_loaded_holder(holders, owners):
    assert assign_owners([tuple(addresses) for addresses in holders], ["a", "b"]) == owners


def test_partitions_stay_on_their_workers_and_a_rank_may_have_no_partitions(client, workers):
    partitions = wrap_futures(
        persist_partitions(client, [workers[2], workers[0]], partition_count=3)
    )

    def describe_rank(local):
        with ThreadPoolExecutor(2) as pool:
            sums = [value.sum() for (value,) in pool.map(local.load, local.indices)]
        return local.owners, local.indices, sums

    assert launch_on_partitions(client, describe_rank, partitions, retry=False) == [
        ([2, 0, 2], [1], [1]),
        ([2, 0, 2], [], []),
        ([2, 0, 2], [0, 2], [0, 2]),
    ]
    assert launch_on_partitions(client, sum_all_partitions, [], retry=False) == [0] * WORKER_COUNT


def test_partitions_of_other_tables_are_fetched_and_released_with_their_futures(client, workers):
    pairs = zip(
        persist_partitions(client, workers), persist_partitions(client, workers[:1]), strict=True
    )
    partitions = list(map(list, pairs))
    for _ in range(2):
        assert (
            launch_on_partitions(client, sum_all_partitions, partitions, retry=False)
            == [30] * WORKER_COUNT
        )
    keys = {future.key for partition in partitions for future in partition}
    del partitions, pairs
    wait_until(lambda: not keys & get_worker_keys(client))


def test_replicated_partitions_count_once(client, workers):
    futures = persist_partitions(client, workers[:1])
    client.replicate(futures)
    results = launch_on_partitions(
        client,
        lambda local: (sum_all_partitions(local), local.indices),
        wrap_futures(futures),
        retry=False,
    )
    assert results == [(15, [0, 3]), (15, [1, 4]), (15, [2, 5])]


def test_a_replica_dropped_after_placement_is_fetched_again(client, workers):
    futures = persist_partitions(client, workers[:1])
    client.replicate(futures)
    keys = [future.key for future in futures]

    def drop_then_sum(local):
        worker = get_worker()
        if current().rank > 0:
            worker.loop.add_callback(
                worker.stream_handlers["remove-replicas"], keys=keys, stimulus_id="test"
            )
            wait_until(lambda: not any(key in worker.data for key in keys))
        return sum_all_partitions(local)

    assert (
        launch_on_partitions(client, drop_then_sum, wrap_futures(futures), retry=False)
        == [15] * WORKER_COUNT
    )


def test_spilled_partitions_are_read_one_at_a_time(client, workers):
    def spill_all(dask_worker):
        while dask_worker.data.memory:
            dask_worker.data.evict()

    def count_spilled(local):
        counts = []
        for index in local.indices:
            counts.append(sum(key in get_worker().data.disk for key in keys))
            assert local.load(index)[0].sum() == index
        return counts

    futures = persist_partitions(client, workers, partition_count=9)
    keys = [future.key for future in futures]
    client.run(spill_all)
    assert (
        launch_on_partitions(client, count_spilled, wrap_futures(futures), retry=False)
        == [[3, 2, 1]] * WORKER_COUNT
    )


def test_the_partitions_of_a_paused_worker_go_to_the_others(client, workers):
    partitions = wrap_futures(persist_partitions(client, workers))
    with pause_worker(client, workers[0]):
        assert launch_on_partitions(client, sum_all_partitions, partitions, retry=False) == [15] * (
            WORKER_COUNT - 1
        )


@pytest.mark.usefixtures("short_worker_wait")
def test_paused_workers_are_waited_for(client, workers, caplog):
    partitions = wrap_futures(persist_partitions(client, workers))
    with ThreadPoolExecutor() as pool:
        with ExitStack() as stack:
            for worker in workers:
                stack.enter_context(pause_worker(client, worker))
            launch = pool.submit(
                launch_on_partitions, client, sum_all_partitions, partitions, retry=True
            )
            wait_until(lambda: "no running worker" in caplog.text)
        assert set(launch.result(HANG_TIMEOUT_SECONDS)) == {15}


@pytest.mark.usefixtures("short_worker_wait")
def test_unfinished_partitions_are_waited_for_however_long(client):
    slow = client.submit(lambda: time.sleep(1.5) or np.ones(2), pure=False)
    assert (
        launch_on_partitions(client, sum_all_partitions, [[slow]], retry=False)
        == [2] * WORKER_COUNT
    )


@pytest.mark.usefixtures("short_worker_wait")
def test_a_partition_that_finishes_just_after_a_snapshot_is_not_lost(client, tmp_path, monkeypatch):
    def finish_then_diagnose(*arguments, diagnose=rank_assignment._diagnose_delay):
        flag_path.touch()
        wait_until(partition.done)
        return diagnose(*arguments)

    flag_path = tmp_path / "gate"
    partition = client.submit(lambda: wait_until(flag_path.exists) or np.ones(2), pure=False)
    monkeypatch.setattr(rank_assignment, "_diagnose_delay", finish_then_diagnose)
    assert (
        launch_on_partitions(client, sum_all_partitions, [[partition]], retry=False)
        == [2] * WORKER_COUNT
    )


@contextmanager
def suspend_worker(client, address):
    process = get_worker_process(client, address)
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()
            wait_until(lambda: not get_unresponsive_workers(client))


def get_unresponsive_workers(client):
    with Gang(client) as gang:
        return gang.snapshot.unresponsive


@pytest.mark.usefixtures("short_timeout", "short_worker_wait")
@pytest.mark.parametrize("is_rank", [True, False], ids=["a rank", "a holder of targets"])
@pytest.mark.parametrize("resolution", ["resume", "kill"])
def test_an_unresponsive_worker_is_waited_for_and_never_removed(
    client, workers, caplog, is_rank, resolution
):
    failing_worker = workers[1]
    unrelated = client.scatter(np.arange(3), workers=[failing_worker], hash=False)
    features = persist_partitions(client, workers[:2] if is_rank else workers[:1])
    partitions = list(
        map(list, zip(features, persist_partitions(client, [failing_worker]), strict=True))
    )
    with ThreadPoolExecutor() as pool:
        with suspend_worker(client, failing_worker) as process:
            launch = pool.submit(
                launch_on_partitions,
                client,
                sum_all_partitions,
                partitions,
                retry=True,
                uses_all_workers=False,
            )
            wait_until(lambda: f"{failing_worker} is unresponsive" in caplog.text)
            assert failing_worker in get_running_workers(client)
            if resolution == "kill":  # As Dask's worker-ttl would.
                process.kill()
                wait_until(lambda: failing_worker not in get_running_workers(client))
        assert set(launch.result(HANG_TIMEOUT_SECONDS)) == {30}
    if resolution == "resume":
        assert unrelated.result().tolist() == [0, 1, 2]


@pytest.mark.usefixtures("short_timeout")
def test_a_launch_uses_replicas_instead_of_an_unresponsive_worker(client, workers):
    features, targets = (
        persist_partitions(client, workers[:1]),
        persist_partitions(client, workers[1:2]),
    )
    client.replicate(targets, n=WORKER_COUNT)
    client.run_on_scheduler(
        lambda dask_scheduler, keys=tuple(future.key for future in targets): (
            dask_scheduler.request_remove_replicas(workers[0], list(keys), stimulus_id="test")
        )
    )
    partitions = list(map(list, zip(features, targets, strict=True)))
    with suspend_worker(client, workers[1]):
        # The function has not started on the first attempt, so even `retry=False` continues.
        assert launch_on_partitions(client, sum_all_partitions, partitions, retry=False) == [30] * (
            WORKER_COUNT - 1
        )
        assert get_running_workers(client) == workers
    assert (
        launch_on_partitions(client, sum_all_partitions, partitions, retry=False)
        == [30] * WORKER_COUNT
    )


@pytest.mark.usefixtures("short_timeout", "short_worker_wait")
def test_an_unresponsive_holder_is_an_error_without_a_worker_ttl(client, workers, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "worker_ttl", None)
    partitions = wrap_futures(persist_partitions(client, workers))
    with suspend_worker(client, workers[0]), pytest.raises(RankLostError, match="is unresponsive"):
        launch_on_partitions(client, sum_all_partitions, partitions, retry=True)
    assert (
        launch_on_partitions(client, sum_all_partitions, partitions, retry=True)
        == [15] * WORKER_COUNT
    )


@pytest.mark.usefixtures("short_worker_wait")
def test_a_client_connected_by_address_waits_for_the_first_worker(caplog):
    with (
        start_local_client(0, processes=False) as owner,
        Client(owner.scheduler.address, set_as_default=False) as client,
        ThreadPoolExecutor() as pool,
    ):
        launch = pool.submit(
            launch_on_partitions,
            client,
            sum_all_partitions,
            [[client.submit(np.ones, 2)]],
            retry=False,
        )
        wait_until(lambda: "no running worker" in caplog.text)
        owner.cluster.scale(1)
        assert launch.result(HANG_TIMEOUT_SECONDS) == [2]


def test_a_launch_without_data_makes_an_adaptive_cluster_scale_up():
    with start_local_client(0, processes=False) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert launch_on_partitions(client, lambda _: current().size, [], retry=False) == [1]


@pytest.mark.usefixtures("short_worker_wait")
def test_an_adaptive_cluster_is_waited_for_while_it_starts_a_worker():
    class SlowWorker(Worker):
        async def start_unsafe(self):
            await asyncio.sleep(1.5)
            return await super().start_unsafe()

    with start_local_client(0, processes=False, worker_class=SlowWorker) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        partition = client.submit(np.ones, 2)
        wait_until(lambda: client.cluster.plan)
        assert launch_on_partitions(client, sum_all_partitions, [[partition]], retry=False) == [2]


def test_a_failed_partition_raises_its_own_error(client, workers):
    partitions = [[persist_partitions(client, workers, 1)[0], client.submit(int, "not a number")]]
    with pytest.raises(ValueError, match="not a number"):
        launch_on_partitions(client, sum_all_partitions, partitions, retry=True)


def test_stored_values_become_futures_and_are_released_with_them(client, workers):
    def store_doubled(local):
        local.store_on_worker("never returned")
        return {index: local.store_on_worker(2 * local.load(index)[0]) for index in local.indices}

    partitions = wrap_futures(persist_partitions(client, workers, partition_count=3))
    stored = [
        stored_by_index[rank]
        for rank, stored_by_index in enumerate(
            launch_on_partitions(client, store_doubled, partitions, retry=False)
        )
    ]
    assert [
        worker for future in stored for worker in client.who_has([future])[future.key]
    ] == workers
    assert client.submit(np.sum, stored).result() == 6
    assert (
        launch_on_partitions(client, sum_all_partitions, wrap_futures(stored), retry=False)
        == [6] * WORKER_COUNT
    )
    del stored
    wait_until(lambda: not get_stored_keys(client))


def test_stored_values_are_dropped_when_the_launch_fails(client):
    def store_then_fail(local):
        local.store_on_worker(np.ones(3))
        current().barrier().wait()
        return 1 / current().rank

    with pytest.raises(ZeroDivisionError):
        launch_on_partitions(client, store_then_fail, [], retry=True)
    wait_until(lambda: not get_stored_keys(client))


def get_stored_keys(client):
    return [
        key
        for key in get_scheduler_keys(client) | get_worker_keys(client)
        if "dmlstats-stored" in str(key)
    ]


def fail_on_worker_or_sum(failing_worker, fault, local):
    if get_worker().address == failing_worker:
        getattr(psutil.Process(), fault)()
    return sum_all_partitions(local)


def test_an_algorithm_restarts_after_losing_a_worker(client, workers):
    partitions = wrap_futures(persist_partitions(client, workers))
    function = partial(fail_on_worker_or_sum, workers[1], "kill")
    assert set(launch_on_partitions(client, function, partitions, retry=True)) == {15}


def test_an_algorithm_restarts_after_a_worker_retires(client, workers, tmp_path):
    def sum_after_retirement(local):
        (tmp_path / "started").touch()
        while get_worker().address == workers[0]:
            current().raise_if_aborted()
            time.sleep(0.01)
        return sum_all_partitions(local)

    partitions = wrap_futures(persist_partitions(client, workers))
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(
            launch_on_partitions, client, sum_after_retirement, partitions, retry=True
        )
        wait_until((tmp_path / "started").exists)
        client.retire_workers(workers[:1])
        assert launch.result(HANG_TIMEOUT_SECONDS) == [15] * (WORKER_COUNT - 1)


def test_a_users_function_is_not_launched_again_once_it_has_started(client, workers):
    partitions = wrap_futures(persist_partitions(client, workers))
    with pytest.raises(RankLostError, match=workers[1]):
        launch_on_partitions(
            client, partial(fail_on_worker_or_sum, workers[1], "kill"), partitions, retry=False
        )


def test_a_function_that_always_loses_its_workers_raises(client):
    def raise_rank_lost(local):
        raise RankLostError("lost again")

    with pytest.raises(RankLostError, match="lost again"):
        launch_on_partitions(client, raise_rank_lost, [], retry=True)


@pytest.mark.usefixtures("short_worker_wait")
def test_partitions_that_cannot_be_recomputed_are_an_error(client, workers):
    scattered = client.scatter(np.ones(3), workers=workers[:1], hash=False)
    pinned = client.submit(
        np.negative,
        persist_partitions(client, workers[:1], 1, allow_other_workers=False)[0],
        workers=workers[:1],
        allow_other_workers=True,
    )
    stored = launch_on_partitions(
        client, lambda local: local.store_on_worker(np.ones(3)), [[pinned]], retry=False
    )
    with pytest.raises(PartsUnavailableError, match="cannot recompute"):
        launch_on_partitions(
            client, partial(fail_on_worker_or_sum, workers[0], "kill"), [[scattered]], retry=True
        )
    with pytest.raises(PartsUnavailableError, match="cannot recompute"):
        launch_on_partitions(client, sum_all_partitions, wrap_futures(stored), retry=True)
    with pytest.raises(PartsUnavailableError, match="restrictions"):
        launch_on_partitions(client, sum_all_partitions, [[pinned]], retry=True)
