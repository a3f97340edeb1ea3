"""The cluster on which the distributed suites run."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os import getpid
from time import sleep
from typing import Any

import psutil
from distributed import Client


def start_two_workers(**options: Any) -> Client:
    """Start two one-thread worker processes on loopback. Closing the client stops them."""
    return Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        **options,
    )


def get_worker_processes(client: Client) -> list[psutil.Process]:
    return [psutil.Process(pid) for pid in client.run(getpid).values()]


def measure_peak_memory(
    workers: list[psutil.Process], function: Callable[[], Any], interval: float
) -> int:
    """Call `function`, and return the largest resident size of a worker, sampled in bytes."""
    with ThreadPoolExecutor(1) as pool:
        future, peak = pool.submit(function), 0
        while not future.done():
            peak = max(peak, *(worker.memory_info().rss for worker in workers))
            sleep(interval)
        future.result()
    return peak
