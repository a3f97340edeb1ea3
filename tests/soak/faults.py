"""Worker faults to inject during a fit. Each function returns once the cluster has recovered."""

import time
from contextlib import suppress

import psutil

from tests.dask_clusters import (
    get_running_workers,
    get_worker_process,
    kill_on_exit,
    pause_worker,
    restore_workers,
    wait_until,
)

N_WORKERS = 3
TIMEOUT_SECONDS = 4.0


def _wait_for_replacement(client, address):
    wait_until(lambda: address not in get_running_workers(client))
    restore_workers(client, N_WORKERS)


def kill_worker(client, address):
    get_worker_process(client, address).kill()
    _wait_for_replacement(client, address)


def restart_worker(client, address):
    client.restart_workers([address])
    restore_workers(client, N_WORKERS)


def suspend_briefly(client, address):
    """Stop the process for less than the timeout."""
    process = get_worker_process(client, address)
    process.suspend()
    time.sleep(TIMEOUT_SECONDS / 4)
    process.resume()


def suspend_past_timeout(client, address):
    """Stop the process for longer than the timeout. It must still be a worker when it resumes."""
    process = get_worker_process(client, address)
    process.suspend()
    time.sleep(2 * TIMEOUT_SECONDS)
    process.resume()
    assert address in get_running_workers(client)


def suspend_then_kill(client, address):
    """Stop the process for longer than the timeout, then kill it as Dask's `worker-ttl` would."""
    with (
        kill_on_exit(get_worker_process(client, address)) as process,
        suppress(psutil.NoSuchProcess),
    ):
        process.suspend()
        time.sleep(1.5 * TIMEOUT_SECONDS)
    _wait_for_replacement(client, address)


def pause_briefly(client, address):
    with pause_worker(client, address):
        time.sleep(1)


def replace_worker(client, address):
    """Close this worker and add a new one, as an adaptive cluster does."""
    cluster = client.cluster
    (name,) = (name for name, nanny in cluster.workers.items() if nanny.worker_address == address)
    cluster.sync(cluster.scale_down, [name])
    cluster.scale(N_WORKERS)
    _wait_for_replacement(client, address)


FAULTS = [
    kill_worker,
    restart_worker,
    suspend_briefly,
    suspend_past_timeout,
    suspend_then_kill,
    pause_briefly,
    replace_worker,
]
