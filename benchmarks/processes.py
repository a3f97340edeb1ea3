"""Child processes, for filling compilers' disk caches in parallel and for isolating crashes."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import Pool
from typing import Any

from dask.system import CPU_COUNT

MAX_PROCESSES = 16


def start_pool(process_count: int, initialize: Callable[[], None] | None = None) -> Pool:
    # CUDA does not work in a forked process.
    return multiprocessing.get_context("spawn").Pool(process_count, initialize)


def compile_in_parallel(
    compile_kernels: Callable[[Any], None],
    items: Sequence[Any],
    timeout: float,
    initialize: Callable[[], None] | None = None,
) -> None:
    """Call `compile_kernels` on each item. Exceptions are left for the timed run to report."""
    start, process_count = time.perf_counter(), min(CPU_COUNT, MAX_PROCESSES, len(items))
    with start_pool(process_count, initialize) as pool:
        calls = [pool.apply_async(compile_kernels, (item,)) for item in items]
        for call in calls:
            call.wait(max(start + timeout - time.perf_counter(), 0))
        finished_count = sum(call.ready() and call.successful() for call in calls)
    seconds = time.perf_counter() - start
    print(f"Compiled {finished_count} of {len(items)} jobs in {seconds:.0f} s.", flush=True)
