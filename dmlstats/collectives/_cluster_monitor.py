"""The scheduler's view of the workers: which are responsive, and which hold given keys."""

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import psutil
from dask.typing import Key
from distributed import Nanny, Scheduler

from dmlstats._dask_internals import TaskState, WorkerState, deserialize, heartbeat_interval

TICK_SECONDS = 0.1
"""The interval at which the scheduler plugin polls the cluster's state."""

_CPU_SAMPLE_SECONDS = 1.0
# A blocked worker's profiler thread alone uses a few percent of a core.
_MIN_BUSY_CPU_FRACTION = 0.1


class HeartbeatTimer:
    """Measures the time since the last heartbeat.

    It counts ticks instead of reading a clock, so that a stall of the scheduler is not counted.
    """

    def __init__(self) -> None:
        self._last_seen: float | None = None
        self._seconds = 0.0

    def advance(self, last_seen: float, timeout: float) -> bool:
        """Count one tick. Return whether `last_seen` is unchanged for over `timeout` seconds."""
        self._seconds = self._seconds + TICK_SECONDS if last_seen == self._last_seen else 0.0
        self._last_seen = last_seen
        return self._seconds > timeout

    def reset(self) -> None:
        self._last_seen = None


class WorkerWatchdog:
    """Marks workers that send no heartbeat as unresponsive, until they send one again.

    It never removes a worker, which may recover, and may hold data that nothing can recompute.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last_heartbeats: dict[WorkerState, float] = {}

    def get_unresponsive(self) -> set[WorkerState]:
        self._last_heartbeats = {
            worker: last_seen
            for worker, last_seen in self._last_heartbeats.items()
            if worker.last_seen == last_seen
            and self._scheduler.workers.get(worker.address) is worker
        }
        return set(self._last_heartbeats)

    async def check_heartbeats(
        self, timers: Mapping[WorkerState, HeartbeatTimer], timeout: float
    ) -> str | None:
        """Count one tick for each worker. If any has become unresponsive, return a message."""
        timeout = max(timeout, 3 * heartbeat_interval(len(self._scheduler.workers)))
        overdue = [w for w, timer in timers.items() if timer.advance(w.last_seen, timeout)]
        messages = await asyncio.gather(
            *(self._check_overdue_worker(w, timers[w], timeout) for w in overdue)
        )
        return next(filter(None, messages), None)

    async def _check_overdue_worker(
        self, worker: WorkerState, timer: HeartbeatTimer, timeout: float
    ) -> str | None:
        last_seen = worker.last_seen
        if await _is_computing(self._scheduler, worker) or worker.last_seen != last_seen:
            timer.reset()
            return None
        self._last_heartbeats[worker] = last_seen
        message = (
            f"worker {worker.address} sent no heartbeat for {timeout:g} s. "
            "Increase dmlstats.collective-timeout to wait longer."
        )
        self._scheduler.log_event("dmlstats", message)
        return message


async def _is_computing(scheduler: Scheduler, worker: WorkerState) -> bool:
    """Ask the nanny whether its worker uses the CPU: holding the GIL suppresses heartbeats."""
    if not worker.nanny:
        return False
    request = scheduler.rpc(worker.nanny).run(function=pickle.dumps(_is_worker_busy))
    try:
        reply = await asyncio.wait_for(request, timeout=5 * _CPU_SAMPLE_SECONDS)
    except Exception:  # The nanny is frozen, unreachable, or has blocked the `run` handler.
        return False
    # The scheduler's connections leave results serialized.
    result = reply.get("result")
    return result is not None and deserialize(result.header, result.frames)


async def _is_worker_busy(dask_worker: Nanny) -> bool:
    process = psutil.Process(dask_worker.pid)
    process.cpu_percent()
    await asyncio.sleep(_CPU_SAMPLE_SECONDS)
    return process.cpu_percent() > 100 * _MIN_BUSY_CPU_FRACTION


class ClusterSnapshot(NamedTuple):
    """The state of the cluster when a gang acquired the lock.

    Attributes
    ----------
    hosts : dict
        The host of each worker that starts tasks, by address, in rank order.
    holders : list of tuple of str
        For each key, the workers that hold it, paused and retiring ones included.
        Like `hosts`, this omits unresponsive workers.
    max_key_bytes : int
        The size of the largest key's value.
    unrunnable_key : key or None
        A key that is not in memory, and is restricted to workers that are not running.
    unresponsive : list of str
        The workers that exceeded a launch's timeout, and have sent no heartbeat since.
    blocking_worker : str or None
        An unresponsive worker without which nothing can start: it has a key's only copy, or no
        other worker is running.
    has_worker_ttl : bool
        Whether Dask itself eventually removes or restarts unresponsive workers.
    """

    hosts: dict[str, str]
    holders: list[tuple[str, ...]]
    max_key_bytes: int
    unrunnable_key: Key | None
    unresponsive: list[str]
    blocking_worker: str | None
    has_worker_ttl: bool


def take_snapshot(
    scheduler: Scheduler, keys: Sequence[Key], unresponsive: set[WorkerState]
) -> ClusterSnapshot:
    usable = sorted(scheduler.running - unresponsive, key=attrgetter("host", "address"))
    tasks = [scheduler.tasks.get(key) for key in keys]
    replicas = [(task and task.who_has) or set() for task in tasks]
    blockers = [workers for workers in replicas if workers and workers <= unresponsive]
    pending_tasks = [task for task in tasks if task and not task.who_has]
    return ClusterSnapshot(
        hosts={worker.address: worker.host for worker in usable},
        holders=[tuple([w.address for w in workers - unresponsive]) for workers in replicas],
        max_key_bytes=max((task.nbytes for task in tasks if task), default=0),
        unrunnable_key=_find_unrunnable_key(pending_tasks) if scheduler.unrunnable else None,
        unresponsive=sorted(worker.address for worker in unresponsive),
        blocking_worker=min(
            (w.address for w in chain(*blockers, () if usable else unresponsive)), default=None
        ),
        has_worker_ttl=bool(scheduler.worker_ttl),
    )


def _find_unrunnable_key(tasks: list[TaskState]) -> Key | None:
    """Search `tasks` and their dependencies for one that is restricted to an absent worker."""
    seen = set(tasks)
    while tasks:
        task = tasks.pop()
        # A task that needs only resources may get them when the cluster scales up.
        if task.state == "no-worker" and task.worker_restrictions and not task.loose_restrictions:
            return task.key
        unseen = (task.waiting_on or set()) - seen
        seen |= unseen
        tasks.extend(unseen)
    return None
