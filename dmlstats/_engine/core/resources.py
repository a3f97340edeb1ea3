"""The cluster, device, threads and memory that are available to the calling thread."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import psutil
from dask.utils import format_bytes

from dmlstats._dask_internals import get_worker_memory_limit, get_worker_thread_count
from dmlstats._engine.core.algorithm import Request
from dmlstats.collectives._context import get_current_worker
from dmlstats.devices import Device, cpu_device, cuda_device
from dmlstats.devices.cpu.threads import get_num_threads

# The number of copies of a summary that computing, merging and solving it may hold.
_WORKING_COPIES = 8
_MAX_UNCHECKED_BYTES = 2**26
_MAX_FAN_IN = 16
# That of moments, whose requests state no size. It matters for a million hashed columns.
_MIN_SUMMARY_BYTES_PER_COLUMN = 40
# Measuring the spare memory takes longer than a small fit's pass.
_MIN_BUDGET_BYTES = 2**24
# Dask pauses a worker at this fraction of its memory limit.
_USABLE_MEMORY_FRACTION = 0.8
_n_jobs = ContextVar("n_jobs", default=-1)


def get_default_client() -> Any:
    """Return the client that `compute` would use, or None."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import Client

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def select_working_device(storage_device: Device, setting: str) -> Device:
    """Return the device that works on data on `storage_device`, given the `device` setting."""
    if setting == "cpu":
        return cpu_device()
    if storage_device.type == "cpu" and (setting == "cuda" or _is_gpu_worker(get_current_worker())):
        return cuda_device(0)  # dask-cuda puts each worker's own GPU first.
    return storage_device


def _is_gpu_worker(worker: Any) -> bool:
    """Return whether `worker` is a dask-cuda worker that has CuPy, which dask-cuda does not need.

    A CuPy that is installed but fails to load counts, so that its error is reported.
    """
    plugins = () if worker is None else worker.plugins.values()
    if not any(type(plugin).__module__.startswith("dask_cuda.") for plugin in plugins):
        return False
    return sys.modules.get("cupy") is not None or find_spec("cupy") is not None


def get_thread_budget() -> int:
    worker = get_current_worker()
    count = get_num_threads() if worker is None else get_worker_thread_count(worker)
    n_jobs = _n_jobs.get()
    return min(n_jobs, count) if n_jobs > 0 else max(count + 1 + n_jobs, 1)


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Limit the thread budget to `n_jobs`. -1 is all threads, -2 all but one, None unchanged."""
    token = _n_jobs.set(_n_jobs.get() if n_jobs is None else int(n_jobs))
    try:
        yield
    finally:
        _n_jobs.reset(token)


def get_merge_fan_in(requests: list[Request]) -> int:
    """Return how many summaries to merge at once."""
    nbytes = sum(max(r.nbytes, _MIN_SUMMARY_BYTES_PER_COLUMN * r.column_count) for r in requests)
    return max(2, min(_MAX_FAN_IN, _MAX_UNCHECKED_BYTES // max(nbytes, 1)))


def get_max_concurrent_summaries(requests: list[Request], client: Any = None) -> int:
    """Return how many threads may compute `requests` at a time. Raise if not even one fits."""
    required_bytes = _WORKING_COPIES * sum(request.nbytes for request in requests)
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return sys.maxsize
    limit = get_memory_limit(client)
    if column_count := max(
        (request.column_count for request in requests if request.matrix_count), default=0
    ):
        description = f"Too many columns: a summary of {column_count:,} × {column_count:,} numbers"
        hint = "Select fewer columns, or use workers with more memory."
        check_memory_limit(required_bytes, description, hint, lambda: limit)
    return max(limit // required_bytes, 1)


def get_min_memory_limit() -> int:
    """Return the lowest memory limit of this process and of the workers that it would use."""
    return get_memory_limit(get_default_client() if get_current_worker() is None else None)


def can_fit_summary(element_count: int) -> bool:
    """Return whether there is memory to work on a summary of `element_count` numbers."""
    required_bytes = _WORKING_COPIES * 8 * element_count
    return required_bytes <= _MAX_UNCHECKED_BYTES or required_bytes <= get_min_memory_limit()


def check_memory_limit(
    nbytes: int, description: str, hint: str, get_limit: Callable[[], int] = get_min_memory_limit
) -> None:
    """Raise if `nbytes` exceeds the limit. `get_limit` is slow, so small sizes skip it."""
    if nbytes > _MAX_UNCHECKED_BYTES and nbytes > (limit := get_limit()):
        raise ValueError(
            f"{description} needs about {format_bytes(nbytes)} of memory, but the limit of one "
            f"process is {format_bytes(limit)}. {hint}"
        )


def get_memory_limit(client: Any = None, worker: Any = None) -> int:
    """Return the bytes that this process may use, or that a worker of `client` may if fewer."""
    from dmlstats._dask_internals import MEMORY_LIMIT

    limits = [MEMORY_LIMIT, _get_ulimit_bytes()]
    if (worker := worker or get_current_worker()) is not None:
        limits.append(get_worker_memory_limit(worker))
    if client is not None:
        limits += [w["memory_limit"] for w in client.scheduler_info(-1)["workers"].values()]
    return min(limit for limit in limits if limit)


def _get_ulimit_bytes() -> int | None:
    """Return the memory that `ulimit -v` and `ulimit -d` allow this process, if either is set."""
    if sys.platform != "linux":
        return None
    process = psutil.Process()
    usage = process.memory_info()
    # Libraries and thread stacks count against these limits without being resident.
    limits = [
        max(limit - max(mapped_bytes - usage.rss, 0), 1)
        for kind, mapped_bytes in [(psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)]
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY
    ]
    return min(limits, default=None)


def get_spare_memory(device: Any, worker: Any = None) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    if device.type != "cpu":
        return device.free_memory()
    remaining_bytes = (
        _USABLE_MEMORY_FRACTION * get_memory_limit(worker=worker)
        - psutil.Process().memory_info().rss
    )
    return max(int(min(remaining_bytes, psutil.virtual_memory().available)), 0)


def get_cluster_spare_memory(client: Any, device: Device) -> int:
    """Return the bytes that the workers can still allocate, on their hosts or their GPUs."""
    if device.type != "cpu":
        return sum(client.run(get_spare_memory, device).values())
    workers = client.scheduler_info(-1)["workers"].values()
    # Workers without a limit are assumed to share a machine like this one.
    default_limit = psutil.virtual_memory().available / max(len(workers), 1)
    ulimit_bytes = _get_ulimit_bytes() or sys.maxsize  # Local workers inherit it.
    spare_bytes = (
        _USABLE_MEMORY_FRACTION * min(worker["memory_limit"] or default_limit, ulimit_bytes)
        - worker["metrics"]["memory"]
        for worker in workers
    )
    return int(sum(max(nbytes, 0) for nbytes in spare_bytes))


class MemoryBudget:
    """Counts bytes on each device, up to `fraction` of its spare memory, measured once.

    `headroom_bytes`, which other code will allocate later, do not count as spare.
    """

    def __init__(self, fraction: float) -> None:
        self.headroom_bytes = 0
        self.used_bytes: Counter[Device] = Counter()
        self._spare_bytes: dict[Device, int] = {}
        self._fraction = fraction
        self._worker = get_current_worker()  # It is not set in the threads that run the blocks.
        self._lock = threading.RLock()  # The garbage collector may call `release` inside `reserve`.

    def reserve(self, device: Device, nbytes: int) -> bool:
        """Add `nbytes` to the count of `device` if they fit, and return whether they did."""
        with self._lock:
            total = self.used_bytes[device] + nbytes
            if total > _MIN_BUDGET_BYTES:
                if device not in self._spare_bytes:
                    self._spare_bytes[device] = get_spare_memory(device, self._worker)
                if total > self._fraction * (self._spare_bytes[device] - self.headroom_bytes):
                    return False
            self.used_bytes[device] = total
            return True

    def release(self, device: Device, nbytes: int) -> None:
        with self._lock:
            self.used_bytes[device] -= nbytes
