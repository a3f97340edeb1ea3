"""The scheduler plugin that serializes launches, and alone decides their outcomes."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dmlstats._dask_internals import Status, ToPickle, WorkerState, heartbeat_interval
from dmlstats.collectives._cluster_monitor import (
    TICK_SECONDS,
    HeartbeatTimer,
    WorkerWatchdog,
    take_snapshot,
)
from dmlstats.collectives._pickling import Pickled

Job = tuple[Pickled, Pickled]
"""A function and one rank's arguments."""

Outcome = dict[str, Any]
"""Has the keys `results` and `stored_keys`, or `error`, or `lost` (a message) and `started`."""

_LEASE_EXPIRED_MESSAGE = (
    "the launch lock was released because the client sent no heartbeat within "
    "dmlstats.collective-timeout."
)


class Launch:
    """Blocks the ranks until all have joined, and aborts them all when one fails or is lost.

    It also aborts them if one of `data_holders`, from which they may fetch, becomes unresponsive.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        name: str,
        addresses: Sequence[str],
        client: str,
        timeout: float,
        watchdog: WorkerWatchdog,
        data_holders: Iterable[str],
    ) -> None:
        loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[Outcome] = loop.create_future()
        self._checkpoints: dict[str, bytes] = {}
        self._scheduler = scheduler
        self._name = name
        self._addresses = addresses
        self._client = client
        self._timeout = timeout
        # A worker that restarts under the same address gets a new `WorkerState`.
        self._workers = [scheduler.workers.get(address) for address in addresses]
        self._jobs: dict[int, Job] = {}
        self._joined: set[int] = set()
        self._started: asyncio.Future[bool] = loop.create_future()
        self._nccl_ids: dict[int, bytes | None] = {}
        self._has_nccl_ids: asyncio.Future[Any] = loop.create_future()
        self._results: dict[int, Any] = {}
        self._stored_sizes: dict[str, dict[Key, int]] = {}
        self._monitor_task = asyncio.ensure_future(
            self._monitor_workers(watchdog, {*addresses, *data_holders})
        )

    async def run(self, jobs: Sequence[Job]) -> Outcome:
        """Send each rank its job once all have joined, and return the outcome."""
        self._jobs = dict(enumerate(jobs))
        self._start_if_complete()
        outcome = await asyncio.shield(self.outcome)
        # A gang retains its launches to reject late tasks, so release their data.
        outcome_copy = dict(outcome)
        for data in (outcome, self._jobs, self._results):
            data.clear()
        return outcome_copy

    async def join(self, rank: int) -> Job | None:
        """Return the rank's job, at most once, or None if the launch has ended."""
        if rank in self._joined:
            self.abort_as_lost(f"Dask restarted the task of worker {self._addresses[rank]}.")
            return None
        self._joined.add(rank)
        self._start_if_complete()
        return self._jobs.pop(rank, None) if await asyncio.shield(self._started) else None

    async def exchange_nccl_id(self, rank: int, nccl_id: bytes | None) -> bytes | None:
        """Return rank 0's `nccl_id` once every rank has called this, or None if the launch ends."""
        self._nccl_ids[rank] = nccl_id
        if len(self._nccl_ids) == len(self._addresses) and self._check_workers():
            self._has_nccl_ids.set_result(None)
        await asyncio.wait([self._has_nccl_ids, self.outcome], return_when=asyncio.FIRST_COMPLETED)
        return None if self.outcome.done() else self._nccl_ids[0]

    def finish(self, rank: int, result: Any, stored_sizes: dict[Key, int]) -> None:
        self._results[rank] = result
        self._stored_sizes[self._addresses[rank]] = stored_sizes
        if len(self._results) < len(self._addresses) or not self._check_workers():
            return
        nbytes = {key: size for sizes in self._stored_sizes.values() for key, size in sizes.items()}
        who_has = {key: [address] for address, keys in self._stored_sizes.items() for key in keys}
        if nbytes:
            self._scheduler.update_data(who_has=who_has, nbytes=nbytes, client=self._client)
        results = [self._results[rank] for rank in range(len(self._addresses))]
        self.outcome.set_result({"results": ToPickle(results), "stored_keys": list(nbytes)})

    async def save_checkpoint(self, rank: int, name: str, value: bytes) -> None:
        self._checkpoints[name] = value

    def abort_as_lost(self, reason: str) -> None:
        outcome = {
            "lost": reason,
            "started": self._started.done(),
            "checkpoints": self._checkpoints,
        }
        self.abort(outcome, reason)

    def _start_if_complete(self) -> None:
        if len(self._joined) == len(self._jobs) == len(self._addresses) and self._check_workers():
            self._started.set_result(True)

    def abort(self, outcome: Outcome, reason: str) -> None:
        if self.outcome.done():
            return
        self.outcome.set_result(outcome)
        if not self._started.done():
            self._started.set_result(False)
        message = {"op": "dmlstats-abort", "launch": self._name, "reason": reason}
        # Only a worker that has joined is sure to have the handler.
        for rank in self._joined:
            if self._is_present(rank):
                self._scheduler.worker_send(self._addresses[rank], message)
        for address, keys in self._stored_sizes.items():
            self._scheduler.add_keys(address, list(keys))  # Deletes them, as in `report`.

    def _is_present(self, rank: int) -> bool:
        worker = self._workers[rank]
        return worker is not None and self._scheduler.workers.get(worker.address) is worker

    def _check_workers(self) -> bool:
        """Abort if a worker is absent or cannot start. Return whether the launch is active."""
        for rank, worker in enumerate(self._workers):
            if worker is None or not self._is_present(rank):
                self.abort_as_lost(f"worker {self._addresses[rank]} has left the cluster.")
            elif rank not in self._joined and worker.status != Status.running:
                self.abort_as_lost(
                    f"worker {worker.address} cannot start tasks: it is {worker.status.name}."
                )
        return not self.outcome.done()

    async def _monitor_workers(self, watchdog: WorkerWatchdog, addresses: set[str]) -> None:
        timers: defaultdict[WorkerState, HeartbeatTimer] = defaultdict(HeartbeatTimer)
        while self._check_workers():
            workers = filter(None, map(self._scheduler.workers.get, addresses))
            present_timers = {worker: timers[worker] for worker in workers}
            if message := await watchdog.check_heartbeats(present_timers, self._timeout):
                self.abort_as_lost(message)
            await asyncio.wait([self.outcome], timeout=TICK_SECONDS)


@dataclass
class _LockRequest:
    """A gang's entry in the queue for the lock."""

    client: str
    timeout: float
    wake_event: asyncio.Event = field(default_factory=asyncio.Event)
    launches: dict[str, Launch] = field(default_factory=dict)
    data_holders: set[str] = field(default_factory=set)


class Coordinator(SchedulerPlugin):
    """A FIFO lock, and the launches of the gang that holds it.

    Two gangs whose tasks started in different orders on different workers would deadlock. Dask's
    `Lock` needs more round trips, and stays held for its whole lease after a client dies.
    """

    name = "dmlstats-coordinator"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # In order of arrival. The first holds the lock.
        self._requests: dict[str, _LockRequest] = {}
        self._watchdog = WorkerWatchdog(scheduler)
        for name in "acquire", "release", "run", "call_launch", "report":
            scheduler.handlers[f"dmlstats_{name}"] = getattr(self, name)

    async def acquire(self, gang: str, client: str, timeout: float, keys: Sequence[Key]) -> Any:
        """Wait for the lock, and return a snapshot of the cluster to save a round trip."""
        request = self._requests[gang] = _LockRequest(client, timeout)
        timed_holder, timer = None, HeartbeatTimer()
        while gang in self._requests and (holder := next(iter(self._requests))) != gang:
            if holder != timed_holder:
                timed_holder, timer = holder, HeartbeatTimer()
            state = self._scheduler.clients.get(self._requests[holder].client)
            # The scheduler asks clients for a heartbeat ten times less often than workers.
            interval = 10 * heartbeat_interval(len(self._scheduler.clients))
            lease_seconds = max(self._requests[holder].timeout, 2 * interval)
            if state is None or timer.advance(state.last_seen, lease_seconds):
                self.release(holder, _LEASE_EXPIRED_MESSAGE)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(request.wake_event.wait(), TICK_SECONDS)
        snapshot = take_snapshot(self._scheduler, keys, self._watchdog.get_unresponsive())
        request.data_holders.update(*set(snapshot.holders))
        return {"snapshot": ToPickle(snapshot)}

    def release(self, gang: str, reason: str = "the caller cancelled the launch.") -> None:
        if request := self._requests.pop(gang, None):
            request.wake_event.set()
            for launch in request.launches.values():
                launch.abort_as_lost(reason)
        if self._requests:
            next(iter(self._requests.values())).wake_event.set()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for gang in [gang for gang, request in self._requests.items() if request.client == client]:
            self.release(gang, "the client has disconnected.")

    async def run(
        self, gang: str, launch: str, addresses: Sequence[str], jobs: Sequence[Job]
    ) -> Outcome:
        if launch_state := self._get_or_create_launch(gang, launch, addresses):
            return await launch_state.run(jobs)
        return {"lost": _LEASE_EXPIRED_MESSAGE, "started": False}

    async def call_launch(
        self, gang: str, launch: str, addresses: Sequence[str], method: str, **arguments: Any
    ) -> Any:
        """Call a coroutine method of `Launch` for a rank, unless the lock was released."""
        launch_state = self._get_or_create_launch(gang, launch, addresses)
        result = launch_state and await getattr(launch_state, method)(**arguments)
        return {"result": ToPickle(result)}

    def report(
        self,
        gang: str,
        launch: str,
        rank: int,
        addresses: Sequence[str],
        stored_sizes: dict[Key, int],
        result: Any = None,
        error: dict[str, Any] | None = None,
    ) -> None:
        launch_state = self._get_or_create_launch(gang, launch, addresses)
        if launch_state and error:
            launch_state.abort({"error": error}, f"rank {rank} raised {error['exception_text']}")
        if launch_state and not launch_state.outcome.done():
            launch_state.finish(rank, result, stored_sizes)
        else:
            # The scheduler has a worker delete the keys that it reports and that are not tracked.
            self._scheduler.add_keys(addresses[rank], list(stored_sizes))

    def _get_or_create_launch(
        self, gang: str, name: str, addresses: Sequence[str]
    ) -> Launch | None:
        """Return a launch, which the first of its ranks or its client to arrive creates."""
        if (request := self._requests.get(gang)) is None:
            return None
        if name not in request.launches:
            request.launches[name] = Launch(
                self._scheduler, name, addresses, request.client, request.timeout, self._watchdog,
                request.data_holders,
            )  # fmt: skip
        return request.launches[name]
