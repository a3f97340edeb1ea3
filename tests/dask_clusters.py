"""Local Dask clusters for tests, and fault injection for their workers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import dask
import psutil
from distributed import Client, LocalCluster
from distributed.core import Status
from distributed.utils import get_mp_context

import tests.openssl_errors  # noqa: F401

HANG_TIMEOUT_SECONDS = 30.0
"""The time after which an operation that should be fast counts as hung."""

# Some time after a worker is lost, a cluster closes its nanny permanently if it finds no worker of
# that name. It would do so when a later test has just stopped the replacement worker.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
# With the default diagnostics, each idle worker takes about 8 % of a core, and 2 % without.
dask.config.set(
    {
        "distributed.admin.tick.interval": "500ms",
        "distributed.admin.system-monitor.interval": "5s",
        "distributed.worker.profile.enabled": False,
    }
)
get_mp_context().set_forkserver_preload(["tests.forkserver_preload", "tests.openssl_errors"])


@contextmanager
def start_local_client(
    n_workers: int, threads_per_worker: int = 1, **options: Any
) -> Iterator[Client]:
    """Yield the client of a new cluster on loopback. It is not Dask's default client."""
    in_process = options.get("processes") is False
    loopback = {"worker_dashboard_address": "127.0.0.1:0"} if in_process else {"host": "127.0.0.1"}
    options = {"memory_limit": "4GiB", **loopback, **options}
    with (
        # In-process comms take no host, and would look up this machine's route to the internet.
        mock.patch("distributed.comm.inproc.get_ip", return_value="127.0.0.1"),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            dashboard_address="127.0.0.1:0",
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def use_client(client: Client) -> Iterator[None]:
    """Make Dask compute on `client`. A client in the configuration would prevent restarts."""
    with dask.config.set(scheduler="distributed"), client.as_current():
        yield


def wait_until(condition: Callable[[], object], timeout: float = HANG_TIMEOUT_SECONDS) -> None:
    """Poll `condition`, and fail the test if it is still false after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)


def get_running_workers(client: Client) -> list[str]:
    """Return the addresses of the workers that start tasks, in rank order."""
    return client.run_on_scheduler(
        lambda dask_scheduler: sorted(worker.address for worker in dask_scheduler.running)
    )


def get_scheduler_keys(client: Client) -> set[Any]:
    return client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))


def get_worker_keys(client: Client) -> set[Any]:
    keys_by_worker = client.run(
        lambda dask_worker: set(dask_worker.data) | set(dask_worker.state.tasks)
    )
    return set().union(*keys_by_worker.values())


def get_worker_process(client: Client, address: str) -> psutil.Process:
    """Return the process of the local cluster's worker at `address`."""
    (nanny,) = (n for n in client.cluster.workers.values() if n.worker_address == address)
    return psutil.Process(nanny.pid)


def restore_workers(client: Client, n_workers: int) -> None:
    """Wait for nannies to restart killed workers, and replace nannies that have closed."""
    cluster = client.cluster

    def is_restored() -> bool:
        nannies = [n for n in list(cluster.workers.values()) if n.status == Status.running]
        if len(nannies) < n_workers and len(cluster.workers) == len(cluster.worker_spec):
            cluster.scale(len(cluster.worker_spec) + n_workers - len(nannies))
        # The scheduler registers a restarted worker before its nanny does.
        addresses = {nanny.worker_address for nanny in nannies}
        return len(addresses) >= n_workers and addresses == set(get_running_workers(client))

    wait_until(is_restored, timeout=2 * HANG_TIMEOUT_SECONDS)


@contextmanager
def kill_on_exit(process: psutil.Process) -> Iterator[psutil.Process]:
    """Clean up after a test that freezes `process`. A worker's nanny then restarts it."""
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def pause_worker(client: Client, address: str) -> Iterator[None]:
    """Keep a worker paused, as if it were short of memory."""

    def set_status(status: Status, pause_fraction: float | bool, dask_worker: Any) -> float:
        manager = dask_worker.memory_manager
        previous, manager.memory_pause_fraction = manager.memory_pause_fraction, pause_fraction
        dask_worker.status = status
        return previous

    # Without a pause threshold the memory manager does not resume the worker either.
    fraction = client.run(set_status, Status.paused, False, workers=[address])[address]
    try:
        wait_until(lambda: address not in get_running_workers(client))
        yield
    finally:
        client.run(set_status, Status.running, fraction, workers=[address])
        wait_until(lambda: address in get_running_workers(client))
