"""Fits of mixed kinds while workers are killed, restarted, paused and added.

`make soak` runs the long form. DMLSTATS_SOAK_FITS and DMLSTATS_SOAK_SEED choose another.
"""

import faulthandler
import gc
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import dask
import psutil
import pytest
from distributed import KilledWorker, wait

import dmlstats
from dmlstats._engine.executors.rank_assignment import PartsUnavailableError
from dmlstats.collectives import RankLostError
from tests.dask_clusters import (
    get_running_workers,
    get_scheduler_keys,
    get_worker_keys,
    start_local_client,
    use_client,
    wait_until,
)
from tests.soak.faults import FAULTS, N_WORKERS, TIMEOUT_SECONDS
from tests.soak.jobs import JOBS, check_result, make_lazy_table

N_FITS = int(os.environ.get("DMLSTATS_SOAK_FITS", "10"))
SEED = int(os.environ.get("DMLSTATS_SOAK_SEED", "0"))
HANG_TIMEOUT_SECONDS = 150
DOCUMENTED_ERRORS = RankLostError, PartsUnavailableError, KilledWorker


def run_job(client, name, input_mode):
    """Run one job and check its result. Return "correct" or the name of a documented error."""
    table = make_lazy_table()
    if input_mode == "persisted":
        table = client.persist(table)
        wait(table)
    faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True)
    try:
        with dask.config.set({"dmlstats.cache": input_mode != "streamed" and "auto"}):
            check_result(name, JOBS[name](dmlstats, table))
    except DOCUMENTED_ERRORS as error:
        return type(error).__name__
    finally:
        faulthandler.cancel_dump_traceback_later()
    return "correct"


def inject_fault(seconds, fault, client, address):
    time.sleep(seconds)
    fault(client, address)


def list_leaks(client):
    """Return the keys, ranks and lock requests that the scheduler and the workers still hold."""

    def get_ranks(dask_worker):
        endpoint = dask_worker.extensions.get("dmlstats")
        return [*(endpoint.ranks if endpoint else ()), *dask_worker.active_keys]

    def get_lock_requests(dask_scheduler):
        return list(dask_scheduler.plugins["dmlstats-coordinator"]._requests)

    gc.collect()
    running = [rank for worker_ranks in client.run(get_ranks).values() for rank in worker_ranks]
    return [
        *get_scheduler_keys(client),
        *get_worker_keys(client),
        *running,
        *client.run_on_scheduler(get_lock_requests),
    ]


def count_handles():
    """Count this process's files, and its threads outside pools, which keep idle ones."""
    threads = [t for t in threading.enumerate() if not t.name.rpartition("_")[2].isdigit()]
    return psutil.Process().num_fds(), len(threads)


@pytest.mark.timeout(HANG_TIMEOUT_SECONDS * N_FITS)
def test_every_fit_is_correct_or_raises_a_documented_error():
    rng, outcomes, fault_counts = random.Random(SEED), Counter(), Counter()
    names, faults = (cycle(rng.sample(list(choices), len(choices))) for choices in (JOBS, FAULTS))
    with (
        start_local_client(N_WORKERS) as client,
        use_client(client),
        dask.config.set({"dmlstats.collective-timeout": TIMEOUT_SECONDS}),
        ThreadPoolExecutor(1) as fault_executor,
    ):
        assert run_job(client, "ridge", "persisted") == "correct"
        file_count, threads = count_handles()
        pending_fault = None
        for fit_index in range(N_FITS):
            name, input_mode = next(names), rng.choice(["lazy", "streamed", "persisted"])
            delay, worker_index = rng.uniform(0, 0.8), rng.randrange(N_WORKERS)
            # Two fits for each fault: one that it interrupts, and one while the cluster recovers.
            if fit_index % 2 == 0:
                if pending_fault:
                    pending_fault.result()
                fault, address = next(faults), get_running_workers(client)[worker_index]
                pending_fault = fault_executor.submit(inject_fault, delay, fault, client, address)
                fault_counts[fault.__name__] += 1
            start_time = time.monotonic()
            outcome = run_job(client, name, input_mode)
            outcomes[outcome] += 1
            print(
                fit_index,
                name,
                input_mode,
                fault.__name__,
                outcome,
                f"{time.monotonic() - start_time:.1f} s",
            )
        pending_fault.result()
        print(dict(outcomes), dict(fault_counts))
        try:
            wait_until(lambda: not list_leaks(client))
        finally:
            print("leaked:", list_leaks(client))
        # Dask pools connections, so a few more may be open.
        assert count_handles()[0] <= file_count + 10 * N_WORKERS
        assert count_handles()[1] <= threads + N_WORKERS
    assert outcomes["correct"] >= 0.9 * N_FITS
