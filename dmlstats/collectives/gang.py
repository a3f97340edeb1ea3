"""Start ranks on the workers of a Dask cluster."""

import asyncio
import concurrent.futures
import threading
import uuid
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import dask
from dask.task_spec import Task
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed import Client, Future

from dmlstats._dask_internals import ToPickle, clean_exception
from dmlstats._settings import get_boolean_setting, get_setting
from dmlstats.collectives import _pickling
from dmlstats.collectives._cluster_monitor import ClusterSnapshot
from dmlstats.collectives._context import get_current_worker, inside_rank
from dmlstats.collectives._coordinator import Coordinator, Job, Outcome
from dmlstats.collectives._errors import RankLostError
from dmlstats.collectives._rank import LaunchSpec, WorkerRank, get_worker_rank, run_rank

__all__ = ["Gang", "WorkerRank", "get_collective_timeout", "get_worker_rank"]


# Above all other tasks, since started ranks occupy their threads until the last one starts.
_PRIORITY = 1 << 30
_POLL_SECONDS = 0.25
_RELEASE_SECONDS = 0.25

# A client's generation changes when it reconnects, perhaps to a scheduler without the plugin.
_generation_with_coordinator: WeakKeyDictionary[Client, int] = WeakKeyDictionary()
_finished_tasks: dict[str, list[Future]] = {}
_this_thread = threading.local()


def get_collective_timeout() -> float:
    """Return the setting `dmlstats.collective-timeout` in seconds."""
    return parse_timedelta(get_setting("collective-timeout"))


class Gang:
    """A cluster-wide lock for launching ranks, which one `with` block holds at a time.

    Parameters
    ----------
    client : distributed.Client
        A synchronous client.
    keys : sequence of keys, optional
        Keys to locate, in the same round trip that takes the lock.

    Attributes
    ----------
    workers : list of str
        The addresses of the workers that were running on entry, host by host: the rank order.
    snapshot : ClusterSnapshot
        The workers and the locations of `keys` on entry.
    """

    def __init__(self, client: Client, keys: Sequence[Key] = ()) -> None:
        if client.asynchronous:
            raise TypeError("ranks need a synchronous client; this one has asynchronous=True.")
        self._client: Any = client
        self._keys = list(keys)
        self._name = ""

    def __enter__(self) -> Self:
        if inside_rank() or get_current_worker() or getattr(_this_thread, "has_gang", False):
            raise RuntimeError(
                "ranks cannot be launched from inside a rank, a Dask task or another gang, "
                "which they would wait for. Launch them from the client."
            )
        client = self._client
        if _generation_with_coordinator.get(client) != client.generation:
            client.register_plugin(Coordinator())
            _generation_with_coordinator[client] = client.generation
        self._name = uuid.uuid4().hex
        self._acquisition = self._submit_to_loop(
            client.scheduler.dmlstats_acquire(
                gang=self._name,
                client=client.id,
                timeout=get_collective_timeout(),
                keys=ToPickle(self._keys),
            )
        )
        try:
            _this_thread.has_gang = True
            self.snapshot: ClusterSnapshot = self._wait_for_reply(self._acquisition)["snapshot"]
        except BaseException:
            self._release()
            raise
        self.workers = list(self.snapshot.hosts)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._release()

    def run[T](
        self, function: Callable[..., T], arguments: Mapping[str, tuple[Any, ...]]
    ) -> list[T]:
        """Call `function(*args)` once on each named worker, with `current()` set.

        Parameters
        ----------
        function : callable
        arguments : mapping of worker address to tuple
            Pickled as they are: futures among them are not replaced by their values.

        Returns
        -------
        list
            The results in rank order, which is the order of `workers`.

        Raises
        ------
        RankLostError
            If a worker is lost, or is not one of `workers`.
        Exception
            The first error that a rank raised.
        """
        if not self._name:
            raise RuntimeError("this gang does not hold the lock. Use `with Gang(client) as gang`.")
        if not arguments:
            raise ValueError("arguments names no worker, so there is no rank to start.")
        if unusable := sorted(arguments.keys() - self.snapshot.hosts.keys()):
            raise RankLostError(f"worker {unusable[0]} is not running.", started=False)
        addresses = [address for address in self.workers if address in arguments]
        hosts = [self.snapshot.hosts[address] for address in addresses]
        spec = LaunchSpec(
            self._name, uuid.uuid4().hex, addresses, hosts, get_boolean_setting("nccl")
        )
        pickled_function = _pickling.dumps(function)
        jobs = [(pickled_function, _pickling.dumps(arguments[address])) for address in addresses]
        tasks: list[Future] = []
        try:
            tasks = self._submit_tasks(spec)
            outcome = self._wait_for_reply(self._submit_to_loop(self._run(spec, jobs)), tasks)
            if "results" in outcome:
                self._submit_to_loop(_release_later(self._client.id, tasks))
                tasks = []
        except BaseException:
            # Releasing the lock aborts the ranks.
            self._release()
            raise
        finally:
            for task in tasks:
                task.release()
        if "lost" in outcome:
            raise RankLostError(outcome["lost"], outcome["started"], outcome.get("checkpoints"))
        if "error" in outcome:
            _, error, traceback = clean_exception(**outcome["error"])
            assert error is not None
            raise error.with_traceback(traceback)
        return [_pickling.loads(result, outcome["futures"]) for result in outcome["results"]]

    def _submit_tasks(self, spec: LaunchSpec) -> list[Future]:
        """Pin one task to each worker, in a single graph."""
        keys = [("dmlstats-rank", spec.launch, rank) for rank in range(len(spec.addresses))]
        graph = {key: Task(key, partial(run_rank, spec, rank)) for rank, key in enumerate(keys)}
        restrictions = {key: [address] for key, address in zip(keys, spec.addresses, strict=True)}
        with dask.annotate(workers=restrictions.get, allow_other_workers=False, priority=_PRIORITY):
            return self._client.get(graph, keys, sync=False)

    async def _run(self, spec: LaunchSpec, jobs: list[Job]) -> Outcome:
        outcome = await self._client.scheduler.dmlstats_run(
            gang=spec.gang, launch=spec.launch, addresses=spec.addresses, jobs=ToPickle(jobs)
        )
        # Create the futures on the event loop, which Ctrl-C cannot interrupt, so that every stored
        # key has a future that releases it.
        keys = outcome.get("stored_keys", ())
        return outcome | {
            "futures": {key: Future(key, self._client, state="memory") for key in keys}  # type: ignore[arg-type]
        }

    def _release(self) -> None:
        """Release the lock without waiting for the scheduler's reply."""
        name, self._name = self._name, ""
        _this_thread.has_gang = False
        if name and self._client.status == "running":
            self._submit_to_loop(self._release_after(self._acquisition, name))

    async def _release_after(self, acquisition: concurrent.futures.Future[Any], name: str) -> None:
        # After Ctrl-C the acquisition may still be in flight, and the release must follow it.
        with suppress(Exception):
            await asyncio.wrap_future(acquisition)
        # A client that cannot reach the scheduler loses the lock anyway.
        with suppress(Exception):
            await self._client.scheduler.dmlstats_release(gang=name)

    def _submit_to_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    def _wait_for_reply[T](
        self, reply: concurrent.futures.Future[T], tasks: Sequence[Future] = ()
    ) -> T:
        """Wait for the scheduler, unless the client closes or Dask ends a rank's task."""
        failed_task = None
        while not concurrent.futures.wait([reply], _POLL_SECONDS).done:
            if self._client.status != "running":
                raise RuntimeError(f"the Dask client is {self._client.status}.")
            # Raise one poll late, because the scheduler's error for a lost worker is more specific.
            if failed_task:
                cause = failed_task.exception() if failed_task.status == "error" else None
                raise RankLostError(f"Dask ended the rank's task {failed_task.key}.") from cause
            failed_task = next(
                (task for task in tasks if task.status in ("error", "cancelled")), None
            )
        return reply.result()


async def _release_later(client_id: str, tasks: list[Future]) -> None:
    """Release finished tasks in batches.

    After each message, Dask delays the next one by 10 ms on the client and 5 ms on the
    scheduler. Releasing at once would add that to a launch that follows immediately.
    """
    batch = _finished_tasks.setdefault(client_id, tasks)
    if batch is not tasks:
        batch += tasks
        return
    try:
        await asyncio.sleep(_RELEASE_SECONDS)
    finally:
        for task in _finished_tasks.pop(client_id):
            task.release()
