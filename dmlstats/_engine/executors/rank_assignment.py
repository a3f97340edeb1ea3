"""The assignment of persisted partitions to ranks, and the launch of those ranks, with retries."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any

from dask.core import flatten
from dask.typing import Key
from distributed import Client, Future

from dmlstats._engine.executors.worker_partitions import WorkerPartitions, map_nested
from dmlstats.collectives import RankLostError
from dmlstats.collectives._cluster_monitor import ClusterSnapshot
from dmlstats.collectives.gang import Gang, get_collective_timeout

# Long enough for a nanny to restart its worker, or for a paused worker to spill.
_WORKER_WAIT_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 0.5
# Keyed by whether the function had started: one that kills its worker must not kill them all.
_MAX_ATTEMPTS = {True: 4, False: 10}

_logger = logging.getLogger("dmlstats")


class PartsUnavailableError(RuntimeError):
    """A partition cannot be recomputed, or is restricted to a worker that has left."""


def launch_on_partitions[T](
    client: Client,
    function: Callable[[WorkerPartitions], T],
    partitions: Sequence[Any],
    *,
    retry: bool,
    uses_all_workers: bool = True,
) -> list[T]:
    """Call `function(local)` on running workers, and return the results in rank order.

    Parameters
    ----------
    client : distributed.Client
    function : callable
        Receives the `WorkerPartitions` of its rank.
    partitions : sequence
        For each partition, a future or lists of them, of any depth. It goes to a worker that holds
        the first. Unfinished futures are waited for, and their errors raised.
    retry : bool
        Whether `function` may start again after a worker is lost. If not, it is launched again
        only when it has not started on any rank.
    uses_all_workers : bool
        Whether workers that hold no partition are ranks too.

    Raises
    ------
    RankLostError
        If a worker is lost and the function may not restart, or has restarted too often. Also if an
        unresponsive worker is needed and `distributed.scheduler.worker-ttl` is off.
    PartsUnavailableError
        If a partition is lost and cannot be recomputed.
    """
    futures_by_partition = [list(flatten([partition])) for partition in partitions]
    futures = list(chain(*futures_by_partition))
    first_key_indices = list(accumulate(map(len, futures_by_partition), initial=0))[:-1]
    keys = map_nested(attrgetter("key"), list(partitions))
    attempts: Counter[bool] = Counter()
    checkpoints: dict[str, bytes] = {}
    waiter = _ClusterWaiter(client, futures)
    while True:
        _poll_futures(futures)
        with Gang(client, [future.key for future in futures]) as gang:
            if gang.workers and all(gang.snapshot.holders):
                try:
                    return _launch(
                        gang, function, keys, first_key_indices, uses_all_workers, checkpoints
                    )
                except RankLostError as error:
                    attempts[error.started] += 1
                    checkpoints |= error._checkpoints
                    is_exhausted = attempts[error.started] >= _MAX_ATTEMPTS[error.started]
                    if is_exhausted or (error.started and not retry):
                        raise
        waiter.wait_or_raise(gang.snapshot)


@dataclass
class _ClusterWaiter:
    """Waits between launches as Dask would, and raises if waiting cannot help."""

    _client: Client
    _futures: list[Future]
    _message: str | None = None
    _start_time: float = 0.0
    _has_logged: bool = False
    _scaling_task: Future | None = None

    def wait_or_raise(self, snapshot: ClusterSnapshot) -> None:
        if not snapshot.hosts and (self._scaling_task is None or self._scaling_task.done()):
            # An adaptive cluster adds workers only for pending tasks.
            self._scaling_task = self._client.submit(int, pure=False)
        message, error_type = _diagnose_delay(snapshot, self._futures)
        if message != self._message:
            self._message, self._start_time, self._has_logged = message, time.monotonic(), False
        # One snapshot is not enough: a partition or a worker may have arrived since.
        timeout = min(_WORKER_WAIT_TIMEOUT_SECONDS, get_collective_timeout())
        if message is None or time.monotonic() - self._start_time <= timeout:
            time.sleep(_POLL_SECONDS)
            return
        if error_type is not None:
            raise error_type(message)
        if not self._has_logged:
            self._has_logged = True
            _logger.warning("Waiting, because %s", message)
        time.sleep(_IDLE_POLL_SECONDS)


def assign_owners(holders: Sequence[tuple[str, ...]], workers: Sequence[str]) -> list[int]:
    """Return the rank of each partition: its least loaded holder, or any rank if none holds it."""
    ranks_by_address = {address: rank for rank, address in enumerate(workers)}
    # Thousands of partitions share a few sets of holders.
    ranks_by_holders = {
        addresses: sorted(ranks_by_address[w] for w in addresses if w in ranks_by_address)
        or range(len(workers))
        for addresses in set(holders)
    }
    candidates = [ranks_by_holders[addresses] for addresses in holders]
    owners = [ranks[0] for ranks in candidates]
    # Partitions with the fewest candidates go first, so that the others can balance the loads.
    loads = Counter(ranks[0] for ranks in candidates if len(ranks) == 1)
    unassigned = [index for index, ranks in enumerate(candidates) if len(ranks) > 1]
    for index in sorted(unassigned, key=lambda index: len(candidates[index])):
        owners[index] = min(candidates[index], key=loads.__getitem__)
        loads[owners[index]] += 1
    return owners


def _launch[T](
    gang: Gang,
    function: Callable[[WorkerPartitions], T],
    keys: list[Any],
    first_key_indices: list[int],
    uses_all_workers: bool,
    checkpoints: dict[str, bytes],
) -> list[T]:
    """Launch once. `first_key_indices` locate each partition's first key in the snapshot."""
    holders, workers = [gang.snapshot.holders[index] for index in first_key_indices], gang.workers
    if not uses_all_workers and all(
        any(w in gang.snapshot.hosts for w in addresses) for addresses in set(holders)
    ):
        holder_set = set(chain(*set(holders)))
        workers = [worker for worker in workers if worker in holder_set]
    owners = assign_owners(holders, workers)
    keys_by_rank: list[dict[int, Any]] = [{} for _ in workers]
    for index, owner in enumerate(owners):
        keys_by_rank[owner][index] = keys[index]
    arguments = {
        worker: (keys_by_rank[rank], checkpoints if rank == 0 else {})
        for rank, worker in enumerate(workers)
    }
    shared_arguments = function, gang.snapshot.max_key_bytes, gang.snapshot.unresponsive, owners
    return gang.run(partial(_call_with_partitions, *shared_arguments), arguments)


def _call_with_partitions[T](function: Callable[[WorkerPartitions], T], *arguments: Any) -> T:
    return function(WorkerPartitions(*arguments))


def _poll_futures(futures: list[Future]) -> None:
    """Wait up to a second for `futures`, and raise the error of one that has failed."""
    # Polled, since `distributed.wait` leaves a waiter on every future each time it times out.
    deadline = time.monotonic() + 1
    for future in futures:
        while future.status in ("pending", "lost") and time.monotonic() < deadline:
            time.sleep(0.002)
        if future.status == "error":
            future.result()
        if future.status == "cancelled":
            raise PartsUnavailableError(_describe_lost_partition(future.key))


def _diagnose_delay(
    snapshot: ClusterSnapshot, futures: list[Future]
) -> tuple[str | None, Callable[[str], Exception] | None]:
    """Return why no launch can start, and the error to raise if Dask will not resolve that."""
    if (address := snapshot.blocking_worker) is not None:
        return (
            f"worker {address} is unresponsive, and the work cannot start without it. Restart it, "
            "or let distributed.scheduler.worker-ttl do so, and Dask will recompute its data."
        ), None if snapshot.has_worker_ttl else RankLostError
    for future, holders in zip(futures, snapshot.holders, strict=True):
        if not holders and future.status == "finished":
            return _describe_lost_partition(future.key), PartsUnavailableError
    if not snapshot.hosts:
        return "the cluster has no running worker. Add workers, or unpause them.", None
    if snapshot.unrunnable_key is not None:
        return (
            f"the data depends on the task {snapshot.unrunnable_key!r}, which no running worker "
            "may run. Remove its worker restrictions, or add a worker that meets them."
        ), PartsUnavailableError
    return None, None


def _describe_lost_partition(key: Key) -> str:
    return (
        f"partition {key!r} was cancelled, or lost with its worker, and Dask cannot recompute it. "
        "Scattered data and results of opg.run have no lineage: create the data again."
    )
