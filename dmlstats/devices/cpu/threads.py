"""The thread pool that runs blocks, and the limits on BLAS's threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import chain, islice, repeat
from numbers import Integral
from typing import Any

from dask.system import CPU_COUNT
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from dmlstats.devices.cpu.denormals import submit_in_current_mode

# An eigensolver's threads meet once for each column, which costs more than they save below this.
_MIN_THREADED_BLAS_SIZE = 768

_num_threads: int = CPU_COUNT
_blas_lock = threading.Lock()
_blas_limit_count = 0
_process_blas_limits: list[int] = []


def get_num_threads() -> int:
    """Return the number of threads that work on data in this process."""
    return _num_threads


def set_num_threads(n: int) -> None:
    """Set the number of threads that work on data in this process.

    The default is the number of cores that the process may use. On a Dask worker, the worker's
    own thread count applies instead. Results do not depend on the number.

    Examples
    --------
    >>> import dmlstats
    >>> before = dmlstats.get_num_threads()
    >>> dmlstats.set_num_threads(1)
    >>> dmlstats.get_num_threads()
    1
    >>> dmlstats.set_num_threads(before)
    """
    global _num_threads
    if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
        raise ValueError(f"The number of threads must be an integer of at least 1, got n={n!r}.")
    _num_threads = int(n)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    # Threads start on demand and each caller limits its concurrency, so 1024 is never reached.
    return ThreadPoolExecutor(1024, thread_name_prefix="dmlstats")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # A fork inherits no threads.


def run_in_order[T](jobs: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Yield each job's result, in order, with at most `threads` jobs running at a time."""
    jobs = iter(jobs)
    first_jobs = deque(islice(jobs, min(threads, 2)))
    is_serial = len(first_jobs) < 2  # Submitting a single job would only delay it.
    # Popped, so that a job's data is released after it has run.
    jobs = chain((first_jobs.popleft() for _ in range(len(first_jobs))), jobs)
    if is_serial:
        yield from (job() for job in jobs)
        return
    free_slots = threading.Semaphore(threads)
    futures: deque[Future[T]] = deque()
    try:
        for job in jobs:
            free_slots.acquire()
            futures.append(submit_in_current_mode(_get_thread_pool(), job))
            futures[-1].add_done_callback(lambda _: free_slots.release())
            # At most `2 * threads` results wait for an earlier job, which bounds the memory.
            while futures and (futures[0].done() or len(futures) > 2 * threads):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        wait(futures)


def run_on_threads[T](function: Callable[..., T], thread_count: int, *arguments: Any) -> list[T]:
    """Return `function(thread, thread_count, *arguments)` for each thread. The caller's is 0."""
    if thread_count <= 1:
        return [function(0, 1, *arguments)]
    submit = partial(submit_in_current_mode, _get_thread_pool())
    futures = [submit(function, i, thread_count, *arguments) for i in range(1, thread_count)]
    try:
        first = function(0, thread_count, *arguments)
    finally:
        for future in futures:
            future.exception()  # Waits, since the threads write to the caller's arrays.
    return [first, *(future.result() for future in futures)]


@cache
def _list_blas_libraries(is_per_thread: bool) -> list[LibController]:
    """Return the libraries whose limit applies to the calling thread, or else to the process."""
    import scipy.linalg  # noqa: F401  The controller sees only libraries that are loaded.

    def has_thread_limit(library: LibController) -> bool:
        kind = library.internal_api, getattr(library, "threading_layer", None)
        return kind[0] == "mkl" or kind == ("openblas", "openmp")

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if has_thread_limit(library) == is_per_thread]


def _exchange_blas_limits(is_per_thread: bool, limits: Iterable[int]) -> list[int]:
    """Set a limit for each of `_list_blas_libraries`, and return the previous ones."""
    libraries = _list_blas_libraries(is_per_thread)
    previous_limits = [library.num_threads for library in libraries]
    for library, limit in zip(libraries, limits, strict=False):
        library.set_num_threads(limit)
    # Until this call, threadpoolctl ignores the limits that any other thread sets.
    OpenBLASController.clear_controlling_thread()
    return previous_limits


def limit_blas_for_small_solve(matrix_size: int) -> AbstractContextManager[None]:
    """Limit a small solve to one thread: BLAS's idle threads would spin and slow the next pass."""
    return limit_blas_to_one_thread() if matrix_size < _MIN_THREADED_BLAS_SIZE else nullcontext()


@contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    """Limit BLAS to the calling thread. The last thread to exit restores a process-wide limit."""
    global _blas_limit_count, _process_blas_limits
    with _blas_lock:
        thread_limits = _exchange_blas_limits(True, repeat(1))
        if _blas_limit_count == 0:
            _process_blas_limits = _exchange_blas_limits(False, repeat(1))
        _blas_limit_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _exchange_blas_limits(True, thread_limits)
            _blas_limit_count -= 1
            if _blas_limit_count == 0:
                _exchange_blas_limits(False, _process_blas_limits)
