"""Launching ranks never hangs, and never returns a partial result."""

import gc
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
import timeit
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock
from unittest.mock import Mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, Security, get_worker
from distributed.scheduler import WorkerState
from distributed.utils import get_mp_context

from dmlstats import stats
from dmlstats._engine.executors.rank_reducer import RankReducer
from dmlstats._summaries.core.reducer import Phase
from dmlstats.collectives import (
    CollectiveMismatchError,
    Communicator,
    RankAbortedError,
    RankLostError,
    _nccl_transport,
    current,
)
from dmlstats.collectives._coordinator import Coordinator, Launch
from dmlstats.collectives._nccl_transport import allreduce_unverified
from dmlstats.collectives._socket_mesh import SocketMesh
from dmlstats.collectives.gang import Gang, WorkerRank, get_worker_rank
from dmlstats.devices import cuda_device
from tests.collectives.on_gpu import GpuCommunicator
from tests.dask_clusters import (
    HANG_TIMEOUT_SECONDS,
    get_running_workers,
    get_scheduler_keys,
    get_worker_keys,
    get_worker_process,
    kill_on_exit,
    pause_worker,
    restore_workers,
    start_local_client,
    wait_until,
)
from tests.gpu.counters import count_passes
from tests.gpu.workloads import create_arrays, partition_on_workers
from tests.gpus import has_real_gpu, share_gpu
from tests.input_formats import to_gpu

WORKER_COUNT = 3


@pytest.fixture(scope="module")
def shared_client():
    with start_local_client(WORKER_COUNT) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """Three one-thread workers, which must all be free and usable after every test."""
    yield shared_client
    restore_workers(shared_client, WORKER_COUNT)
    assert launch(shared_client, count_ranks) == [WORKER_COUNT] * WORKER_COUNT


@pytest.fixture
def short_timeout():
    with dask.config.set({"dmlstats.collective-timeout": "1.5s"}):
        yield


def launch(client, function, *args):
    with Gang(client) as gang:
        return gang.run(function, dict.fromkeys(gang.workers, args))


def count_ranks():
    return int(current().allreduce(1).wait())


def record_event(directory, event):
    (directory / f"{event}-{uuid.uuid4().hex}").touch()


def count_events(directory, event):
    return len(list(directory.glob(f"{event}-*")))


def run_until_aborted(directory):
    """Rank 0 does local work, and the others wait for it in a collective."""
    comm = current()
    record_event(directory, "started")
    try:
        while comm.rank == 0:
            comm.raise_if_aborted()
            time.sleep(0.01)
        comm.barrier().wait()
    except (RankAbortedError, RankLostError):  # The latter if it was sending to the lost worker.
        record_event(directory, "stopped")
        raise


def stall_inside_nccl(directory, verifies_calls=True):
    """All ranks agree on a collective, but rank 0 never makes NCCL's call, as if it had hung."""
    comm = GpuCommunicator(current())
    comm.allreduce(1.0).wait()
    from dmlstats.devices.cuda.nccl import Nccl

    def stall(*_):
        record_event(directory, "started")
        while True:
            comm.raise_if_aborted()
            time.sleep(0.01)

    def wait(*arguments, original=Nccl._wait):
        record_event(directory, "started")
        original(*arguments)

    with mock.patch.multiple(Nccl, **{"_exchange": stall} if comm.rank == 0 else {"_wait": wait}):
        try:
            if verifies_calls:
                comm.allreduce(1.0).wait()
            else:
                allreduce_unverified(current(), cuda_device(0).to_device(np.ones(1)))
        except (RankAbortedError, RankLostError):
            record_event(directory, "stopped")
            raise


def count_gpu_ranks():
    return int(GpuCommunicator(current()).allreduce(1).wait())


def count_nccl_threads(client):
    counts = client.run(lambda: sum(t.name == "dmlstats-nccl" for t in threading.enumerate()))
    return sum(counts.values())


@pytest.fixture
def nccl(client, tmp_path_factory):
    """The client, whose workers must be able to use NCCL afterwards, on one thread each."""
    share_gpu(client, tmp_path_factory)
    yield client
    restore_workers(client, WORKER_COUNT)
    assert launch(client, count_gpu_ranks) == [WORKER_COUNT] * WORKER_COUNT
    wait_until(lambda: count_nccl_threads(client) == WORKER_COUNT)


@pytest.fixture(params=["host", "nccl", "unverified nccl"])
def blocking_function(request):
    """A function whose ranks wait in a collective of either transport until they are aborted."""
    if request.param == "host":
        return run_until_aborted
    request.getfixturevalue("nccl")
    return partial(stall_inside_nccl, verifies_calls=request.param == "nccl")


def test_each_named_worker_receives_its_arguments(client):
    with Gang(client) as gang:
        first, _, last = gang.workers
        for _ in range(2):
            results = gang.run(
                lambda word: (word, current().rank, get_worker().address),
                {last: ("b",), first: ("a",)},
            )
            assert results == [("a", 0, first), ("b", 1, last)]


def exchange_arrays(lengths=(0, 3, 700_000)):
    """Send each peer other values in each exchange, and return whether all arrived."""
    comm, are_equal = current(), []
    for length in lengths:
        outgoing = np.arange(length) + 10 * comm.rank + np.arange(comm.size)[:, None]
        expected = np.arange(length) + 10 * np.arange(comm.size)[:, None] + comm.rank
        incoming = np.full_like(expected, -1)
        incoming[comm.rank] = expected[comm.rank]
        comm._transport.links.exchange(outgoing, incoming)
        are_equal.append(np.array_equal(incoming, expected))
    return all(are_equal)


def test_ranks_exchange_arrays_through_sockets_that_close_with_the_launch(client):
    def exchange_and_keep_sockets():
        is_correct = exchange_arrays()
        get_worker().test_sockets = list(get_worker_rank().mesh._sockets.values())
        return is_correct

    def count_closed_sockets(dask_worker):
        return sum(connection.fileno() < 0 for connection in dask_worker.test_sockets)

    for _ in range(2):
        assert launch(client, exchange_and_keep_sockets) == [True] * WORKER_COUNT
        wait_until(lambda: set(client.run(count_closed_sockets).values()) == {WORKER_COUNT - 1})


def test_a_connection_that_opens_after_the_launch_is_closed():
    mesh, comm = SocketMesh(None, Mock(addresses=["a", "b"]), rank=1), Mock()
    mesh.close()
    mesh.accept(comm, 0)
    comm.abort.assert_called_once()
    assert not mesh._sockets


@pytest.mark.parametrize("completed_count", [0, 1])
def test_an_error_reaches_the_caller_while_peers_wait_in_an_exchange(client, completed_count):
    def fail_on_one_rank():
        exchange_arrays([1] * completed_count)
        if current().rank == 1:
            raise ArithmeticError("no exchange")
        exchange_arrays()

    with pytest.raises(ArithmeticError, match="no exchange"):
        launch(client, fail_on_one_rank)


def test_an_exchange_of_other_sizes_is_an_error(client):
    with pytest.raises(CollectiveMismatchError, match=r"sent \d+ bytes to rank"):
        launch(client, lambda: exchange_arrays([current().rank]))


def test_a_broken_socket_is_a_lost_rank(client):
    def shut_down_socket():
        exchange_arrays([1])
        if current().rank == 0:
            get_worker_rank().mesh._sockets[1].shutdown(socket.SHUT_RDWR)
        exchange_arrays([1])

    with pytest.raises(RankLostError, match="lost its connection"):
        launch(client, shut_down_socket)


def test_the_callers_annotations_do_not_move_or_repeat_ranks(client, tmp_path):
    def fail():
        record_event(tmp_path, "called")
        count_ranks()
        raise KeyError(get_worker().address)

    annotations = {"workers": get_running_workers(client)[:1], "allow_other_workers": True}
    with dask.annotate(retries=3, **annotations), pytest.raises(KeyError):
        launch(client, fail)
    wait_until(lambda: not get_worker_keys(client))
    assert count_events(tmp_path, "called") == WORKER_COUNT


def test_ranks_are_numbered_host_by_host(client):
    a, b, c = get_running_workers(client)
    with mock.patch.object(WorkerState, "host", property(lambda w: "y" if w.address == b else "x")):
        actual = launch(client, lambda: (get_worker().address, current().local_rank))
    assert actual == [(a, 0), (c, 1), (b, 0)]


def test_a_communicator_is_reused_until_the_membership_changes(client):
    def count_uses():
        comm = current()
        comm.uses = getattr(comm, "uses", 0) + 1
        return comm.uses

    with Gang(client) as gang:
        uses = [gang.run(count_uses, dict.fromkeys(gang.workers[:n], ())) for n in (2, 2, 3)]
    assert uses == [[1, 1], [2, 2], [1, 1, 1]]


class BadDataError(ValueError):
    pass


def test_the_caller_gets_the_original_error_and_the_peers_stop(client, tmp_path):
    def read_bad_data():
        if current().rank < 2:
            run_until_aborted(tmp_path)
        wait_until(lambda: count_events(tmp_path, "started") == 2)
        raise BadDataError("partition", 3)

    with pytest.raises(BadDataError) as exc_info:
        launch(client, read_bad_data)
    assert exc_info.value.args == ("partition", 3)
    assert traceback.extract_tb(exc_info.tb)[-1].name == "read_bad_data"
    wait_until(lambda: count_events(tmp_path, "stopped") == 2)


def test_an_error_does_not_wait_for_a_peer_that_never_checks(client, tmp_path):
    def fail_or_block():
        if current().rank == 0:
            raise BadDataError
        wait_until(lambda: count_events(tmp_path, "raised"), timeout=4 * HANG_TIMEOUT_SECONDS)

    with pytest.raises(BadDataError):
        launch(client, fail_or_block)
    record_event(tmp_path, "raised")


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("cannot be loaded",)


def test_pickling_errors_reach_the_caller(client):
    def raise_unpicklable():
        raise ValueError("holds", threading.Lock())

    with pytest.raises(TypeError, match="cannot pickle"):
        launch(client, print, threading.Lock())
    with pytest.raises(ValueError, match="cannot be loaded"):
        launch(client, print, FailsToUnpickle())
    with pytest.raises(TypeError, match="cannot pickle"):
        launch(client, lambda: threading.Lock())
    with pytest.raises(Exception, match="holds"):
        launch(client, raise_unpicklable)


def test_misuse_is_an_error_instead_of_a_deadlock(client):
    def launch_from_worker():
        launch(mock.Mock(asynchronous=False), count_ranks)

    with Gang(client) as gang:
        with pytest.raises(RuntimeError, match="another gang"):
            launch(client, count_ranks)
        with pytest.raises(ValueError, match="no worker"):
            gang.run(count_ranks, {})
    with pytest.raises(RuntimeError, match="does not hold the lock"):
        gang.run(count_ranks, dict.fromkeys(gang.workers, ()))
    with pytest.raises(RuntimeError, match="inside a rank"):
        launch(client, launch_from_worker)
    assert "a Dask task" in str(client.submit(launch_from_worker).exception())


def test_launches_of_several_threads_and_clients_are_serialized(client):
    def run_allreduces(launching_client, value):
        return [
            launch(launching_client, lambda: int(current().allreduce(value).wait()))
            for _ in range(5)
        ]

    with (
        Client(client.scheduler.address, set_as_default=False) as other,
        ThreadPoolExecutor() as pool,
    ):
        results = list(pool.map(run_allreduces, [client, client, other, other], range(4)))
    assert results == [[[WORKER_COUNT * value] * WORKER_COUNT] * 5 for value in range(4)]


def interrupt_when(condition):
    def interrupt():
        wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()


@pytest.fixture
def interruptible():
    """Restore Python's handler, which a process started in the background lacks."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_the_ranks(client, blocking_function, tmp_path):
    interrupt_when(lambda: count_events(tmp_path, "started") == WORKER_COUNT)
    with pytest.raises(KeyboardInterrupt):
        launch(client, blocking_function, tmp_path)
    wait_until(lambda: count_events(tmp_path, "stopped") == WORKER_COUNT)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_while_waiting_for_the_lock_releases_the_request(client):
    acquired, interrupted = threading.Event(), threading.Event()

    def hold_lock():
        with Gang(client):
            acquired.set()
            interrupted.wait(HANG_TIMEOUT_SECONDS)

    threading.Thread(target=hold_lock).start()
    acquired.wait(HANG_TIMEOUT_SECONDS)
    lock_requests = client.cluster.scheduler.plugins[Coordinator.name]._requests
    interrupt_when(lambda: len(lock_requests) == 2)
    with pytest.raises(KeyboardInterrupt):
        launch(client, count_ranks)
    interrupted.set()
    assert launch(client, count_ranks) == [WORKER_COUNT] * WORKER_COUNT


def run_second_client(address, directory, lease):
    dask.config.set({"dmlstats.collective-timeout": lease})
    launch(Client(address), run_until_aborted, directory)


@pytest.mark.parametrize(("fault", "lease"), [("kill", "1h"), ("suspend", "1s")])
def test_a_dead_or_frozen_client_frees_the_cluster(client, tmp_path, fault, lease):
    arguments = client.scheduler.address, tmp_path, lease
    process = get_mp_context().Process(target=run_second_client, args=arguments, daemon=True)
    process.start()
    with kill_on_exit(psutil.Process(process.pid)) as other:
        wait_until(lambda: count_events(tmp_path, "started") == WORKER_COUNT)
        getattr(other, fault)()
        with mock.patch("dmlstats.collectives._coordinator.heartbeat_interval", return_value=0):
            assert launch(client, count_ranks) == [WORKER_COUNT] * WORKER_COUNT
    assert count_events(tmp_path, "stopped") == WORKER_COUNT


def test_closing_the_client_ends_its_launch(client, tmp_path):
    other = Client(client.scheduler.address, set_as_default=False)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, other, run_until_aborted, tmp_path)
        wait_until(lambda: count_events(tmp_path, "started") == WORKER_COUNT)
        other.close()
        assert isinstance(running.exception(HANG_TIMEOUT_SECONDS), RuntimeError | OSError)
    wait_until(lambda: count_events(tmp_path, "stopped") == WORKER_COUNT)


def test_a_paused_worker_is_excluded(client, tmp_path):
    failing_address = get_running_workers(client)[1]
    with ExitStack() as stack:
        with Gang(client) as gang:
            stack.enter_context(pause_worker(client, failing_address))
            with pytest.raises(RankLostError, match="paused") as exc_info:
                gang.run(record_event, dict.fromkeys(gang.workers, (tmp_path, "called")))
        assert not exc_info.value.started
        assert launch(client, count_ranks) == [WORKER_COUNT - 1] * (WORKER_COUNT - 1)
    wait_until(lambda: not get_worker_keys(client))
    assert count_events(tmp_path, "called") == 0


@pytest.mark.usefixtures("short_timeout")
def test_slow_peers_are_waited_for(client):
    def hold_gil(seconds):
        seconds_per_million = min(timeit.repeat(lambda: sum(range(10**6)), number=1, repeat=10))
        sum(range(int(10**6 * seconds / seconds_per_million)))

    def run_slowly():
        if current().rank == 1:
            hold_gil(4)
        elif current().rank == 2:
            time.sleep(3)
        return count_ranks()

    assert launch(client, run_slowly) == [WORKER_COUNT] * WORKER_COUNT


@pytest.mark.usefixtures("short_timeout")
def test_a_worker_that_is_busy_with_other_work_is_waited_for(client):
    busy = client.submit(time.sleep, 2.5, pure=False)
    wait_until(lambda: any(client.call_stack().values()))
    assert launch(client, count_ranks) == [WORKER_COUNT] * WORKER_COUNT
    assert busy.result() is None


def test_fits_and_failed_launches_leak_nothing(client):
    def work(index, array):
        comm = current()
        stored = get_worker_rank().store_on_worker(comm.allreduce(array).wait())
        if index % 2 == comm.rank == 0:
            raise BadDataError
        comm.barrier().wait()
        return stored

    def launch_many(launch_count):
        # A summary of 450 columns uses the ring, and 40 of them would be 64 MB.
        X = client.persist(da.random.default_rng(0).random((60, 450), chunks=(10, 450)))
        for index in range(launch_count):
            stats.cov(X)
            with suppress(BadDataError):
                launch(client, work, index, np.ones(40_000))
        del X
        gc.collect()
        wait_until(lambda: not get_scheduler_keys(client) and not get_worker_keys(client))
        return np.array([measure_resource_usage(), *client.run(measure_resource_usage).values()])

    before = launch_many(6)
    threads, sockets, megabytes, objects = (launch_many(40) - before).max(axis=0)
    assert threads <= 1
    # Dask's connection pools grow to the maximum number of requests in flight.
    assert sockets <= 10
    assert megabytes < 30
    assert objects <= 2


def measure_resource_usage():
    gc.collect()
    process = psutil.Process()
    object_count = sum(
        type(instance) in (Communicator, Launch, WorkerRank) for instance in gc.get_objects()
    )
    return process.num_threads(), process.num_fds(), process.memory_info().rss >> 20, object_count


def test_a_worker_killed_before_the_start_means_that_nothing_ran(client, tmp_path):
    with Gang(client) as gang:
        get_worker_process(client, gang.workers[0]).kill()
        with pytest.raises(RankLostError, match=gang.workers[0]) as exc_info:
            gang.run(record_event, dict.fromkeys(gang.workers, (tmp_path, "called")))
    assert not exc_info.value.started
    restore_workers(client, WORKER_COUNT)
    wait_until(lambda: not get_worker_keys(client))
    assert count_events(tmp_path, "called") == 0


@pytest.mark.usefixtures("short_timeout")
@pytest.mark.parametrize("fault", ["killed", "retired", "frozen"])
def test_a_worker_lost_during_a_launch_ends_it_and_nothing_runs_twice(
    client, blocking_function, tmp_path, fault
):
    failing_address = get_running_workers(client)[0]
    with (
        kill_on_exit(get_worker_process(client, failing_address)) as process,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(launch, client, blocking_function, tmp_path)
        wait_until(lambda: count_events(tmp_path, "started") == WORKER_COUNT)
        retire = partial(client.retire_workers, [failing_address])
        {"killed": process.kill, "retired": retire, "frozen": process.suspend}[fault]()
        with pytest.raises(RankLostError, match=failing_address) as exc_info:
            running.result(HANG_TIMEOUT_SECONDS)
        assert exc_info.value.started
        wait_until(lambda: count_events(tmp_path, "stopped") >= WORKER_COUNT - 1)
        wait_until(lambda: (failing_address in get_running_workers(client)) == (fault == "frozen"))
    wait_until(lambda: failing_address not in get_running_workers(client))
    restore_workers(client, WORKER_COUNT)
    assert count_events(tmp_path, "started") == WORKER_COUNT


def test_a_worker_that_joins_is_included_in_the_next_launch(client, tmp_path):
    def wait_for_new_worker():
        record_event(tmp_path, "started")
        wait_until(lambda: count_events(tmp_path, "arrived"))
        return count_ranks()

    client.retire_workers(get_running_workers(client)[:1])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(launch, client, wait_for_new_worker)
        wait_until(lambda: count_events(tmp_path, "started"))
        restore_workers(client, WORKER_COUNT)
        record_event(tmp_path, "arrived")
        assert running.result(HANG_TIMEOUT_SECONDS) == [WORKER_COUNT - 1] * (WORKER_COUNT - 1)
    assert launch(client, count_ranks) == [WORKER_COUNT] * WORKER_COUNT


def test_nccl_starts_once_and_again_when_a_rank_has_been_excluded(nccl):
    def get_nccl_id():
        assert count_gpu_ranks() == current().size
        return current()._transport._id

    with Gang(nccl) as gang:
        ids = [
            set(gang.run(get_nccl_id, dict.fromkeys(gang.workers[:n], ()))) for n in (3, 3, 2, 3)
        ]
    assert [len(launch_ids) for launch_ids in ids] == [1] * 4
    assert ids[0] == ids[1]
    assert len(set.union(*ids)) == 3


def test_an_error_reaches_the_caller_while_peers_are_inside_nccl(nccl, tmp_path):
    def fail_in_mid_collective():
        if current().rank:
            stall_inside_nccl(tmp_path)
        start_allreduce = partial(GpuCommunicator(current()).allreduce, 1.0)
        start_allreduce().wait()
        with mock.patch("dmlstats.devices.cuda.nccl.Nccl._exchange"):
            start_allreduce().wait()
        wait_until(lambda: count_events(tmp_path, "started") == 2)
        raise BadDataError

    with pytest.raises(BadDataError):
        launch(nccl, fail_in_mid_collective)
    wait_until(lambda: count_events(tmp_path, "stopped") == 2)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("missing", ImportError, "need NCCL"),
        ("broken", RankLostError, "rank 1 lost an NCCL connection"),
        ("host array", CollectiveMismatchError, r"int64\[\] on a GPU"),
    ],
)
def test_an_nccl_failure_on_one_rank_ends_the_launch(nccl, fault, error, message):
    def run():
        from cupy.cuda import nccl as library

        if current().rank != 1:
            return count_gpu_ranks()
        patches = {
            "missing": mock.patch.object(library, "available", False),
            "broken": mock.patch(
                "dmlstats.devices.cuda.nccl.Nccl._wait", side_effect=library.NcclError(2)
            ),
        }
        if fault not in patches:
            return count_ranks()
        with patches[fault], mock.patch.object(_nccl_transport, "_DIAGNOSIS_TIMEOUT_SECONDS", 0.1):
            return count_gpu_ranks()

    with pytest.raises(ZeroDivisionError):  # So that NCCL has to restart.
        launch(nccl, lambda: 1 / 0)
    with pytest.raises(error, match=message):
        launch(nccl, run)


def test_nccl_ranks_that_share_a_gpu_raise_a_specific_error(nccl):
    def run():
        with mock.patch.dict(os.environ, NCCL_HOSTID="same"):
            count_gpu_ranks()

    if has_real_gpu():
        pytest.skip("NCCL reads NCCL_HOSTID once in a process.")
    with pytest.raises(ZeroDivisionError):
        launch(nccl, lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="two ranks share a GPU"):
        launch(nccl, run)


def test_a_fit_restarts_when_a_worker_dies_between_two_nccl_sums(cuda, nccl):
    def die_before_the_final_sum():
        perform_exchange = RankReducer._perform_exchange

        def perform_or_die(reducer, exchange):
            if exchange.phase == Phase.FINAL_SUM:
                psutil.Process().kill()
            return perform_exchange(reducer, exchange)

        RankReducer._perform_exchange = perform_or_die

    X, failing_address = create_arrays()["X"], get_running_workers(nccl)[1]
    table = partition_on_workers(nccl, {"X": X}, [to_gpu] * WORKER_COUNT)["X"]
    nccl.run(die_before_the_final_sum, workers=[failing_address])
    np.testing.assert_allclose(stats.cov(table), np.cov(X.T), rtol=1e-12)
    assert failing_address not in get_running_workers(nccl)


@pytest.fixture
def security(tmp_path):
    """TLS settings with one self-signed certificate for every role."""
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*request, "-keyout", key, "-out", cert], check=True, capture_output=True)
    files = {
        f"tls_{role}_{kind}": path
        for role in ("client", "scheduler", "worker")
        for kind, path in (("key", key), ("cert", cert))
    }
    return Security(require_encryption=True, tls_ca_file=cert, **files)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_ranks_open_no_port_and_inherit_tls(security):
    def get_listening_ports():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    def exchange():
        comms = get_worker().rpc.available
        assert exchange_arrays()
        assert all(isinstance(s, ssl.SSLSocket) for s in get_worker_rank().mesh._sockets.values())
        return (
            count_ranks(),
            get_listening_ports(),
            {type(c).__name__ for pool in comms.values() for c in pool},
        )

    with start_local_client(2, security=security) as client:
        before = client.run(get_listening_ports)
        assert launch(client, exchange) == [(2, before[w], {"TLS"}) for w in sorted(before)]


def test_in_process_workers_return_errors_and_stored_values():
    with start_local_client(2, processes=False) as client:
        with pytest.raises(ZeroDivisionError):
            launch(client, lambda: 1 / current().rank + count_ranks())
        stored = launch(client, lambda: get_worker_rank().store_on_worker(current().rank))
        assert client.gather(stored) == [0, 1]
        assert launch(client, exchange_arrays) == [True, True]  # Without sockets.


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_tls_cluster_merges_through_nccl_only_if_allowed(cuda, security, tmp_path_factory):
    X = create_arrays()["X"]
    with start_local_client(2, security=security) as client:
        share_gpu(client, tmp_path_factory)
        table = partition_on_workers(client, {"X": X})["X"]
        for setting, allreduce in ("auto", "host allreduce"), (True, "NCCL allreduce"):
            with dask.config.set({"dmlstats.nccl": setting}), count_passes(client) as counts:
                np.testing.assert_allclose(stats.mean(table), X.mean(axis=0), rtol=1e-12)
            assert [passes[0][allreduce] for passes in counts] == [2, 2]
