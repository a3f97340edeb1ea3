"""Point-to-point messages between ranks, over the Dask workers' existing connections."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from distributed import Worker

from dmlstats._dask_internals import ToPickle
from dmlstats.collectives._errors import RankLostError
from dmlstats.collectives._host_transport import ArraysByRank, Links


class DaskLinks(Links):
    """A worker's `Links`. Only `start`, `submit` and `raise_if_aborted` are thread-safe.

    Attributes
    ----------
    launch : str
        The id of the current launch. Messages carry it, so that stale ones can be dropped.
    error : BaseException or None
        The first error that aborted the ranks.
    on_failure : callable
        Called at once with a collective's error, since the rank may never wait for that collective.
    on_abort : callable
        Releases the transport's resources. It may be called more than once.
    exchange_directly : callable or None
        Performs `exchange` without the event loop, if the cluster's protocol has sockets.
    """

    def __init__(self, worker: Worker, addresses: list[str], rank: int) -> None:
        self.launch = ""
        self.on_failure: Callable[[BaseException], object] = self.abort
        self.on_abort: Callable[[], object] = lambda: None
        self.exchange_directly: Callable[[ArraysByRank, ArraysByRank], None] | None = None
        self._worker = worker
        self.addresses = addresses
        self._rank = rank
        self._inboxes: defaultdict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._lock = asyncio.Lock()
        self.error: BaseException | None = None
        self._pending: set[asyncio.Future[Any]] = set()

    def start[T](self, algorithm: Callable[[], Awaitable[T]]) -> Future[T]:
        return self.submit(partial(self._run_exclusively, algorithm))

    def submit[T](self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run `function` on the event loop. The future fails as soon as the ranks are aborted."""
        future: Future[T] = Future()
        if self.error:
            # The loop may have stopped by now.
            future.set_exception(self.error)
        else:
            # Use an empty context, or a connection that `function` opens would keep the rank alive.
            Context().run(self._worker.loop.add_callback, self._run, function, future)
        return future

    async def send(self, peer: int, message: object) -> None:
        try:
            # Wait for the reply: without one, a broken connection would lose messages silently.
            await self._worker.rpc(self.addresses[peer]).dmlstats_deliver(
                launch=self.launch, source=self._rank, message=ToPickle(message)
            )
        except OSError as error:
            raise self.make_lost_peer_error(peer) from error

    def make_lost_peer_error(self, peer: int) -> RankLostError:
        return RankLostError(
            f"worker {self._worker.address} lost its connection to worker {self.addresses[peer]}."
        )

    def exchange(self, outgoing: ArraysByRank, incoming: ArraysByRank) -> None:
        if self.exchange_directly:
            self.exchange_directly(outgoing, incoming)
        else:
            self.start(partial(self._exchange_messages, outgoing, incoming)).result()

    async def _exchange_messages(self, outgoing: ArraysByRank, incoming: ArraysByRank) -> None:
        size = len(self.addresses)
        for step in range(1, size):
            target, source = (self._rank + step) % size, (self._rank - step) % size
            await self.send(target, outgoing[target].copy())
            incoming[source][...] = await self.receive(source)

    async def receive(self, peer: int) -> Any:
        return await self._inboxes[peer].get()

    def deliver(self, source: int, message: object) -> None:
        if not self.error:
            self._inboxes[source].put_nowait(message)

    def abort(self, error: BaseException) -> None:
        """Fail all pending and future operations with the first error."""
        self.error = self.error or error
        self._inboxes.clear()
        for pending in self._pending:
            pending.cancel()
        self.on_abort()

    def raise_if_aborted(self) -> None:
        if self.error:
            raise self.error

    async def _run_exclusively[T](self, algorithm: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            try:
                return await algorithm()
            except Exception as error:
                self.on_failure(error)
                raise

    async def _run[T](self, function: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        if self.error:
            future.set_exception(self.error)
            return
        task = asyncio.ensure_future(function())
        # Shielded, since a cancelled send first flushes its socket, which blocks on a frozen peer.
        pending = asyncio.shield(task)
        self._pending.add(pending)
        try:
            future.set_result(await pending)
        except (Exception, asyncio.CancelledError) as error:
            future.set_exception(self.error or error)
            task.cancel()
        finally:
            self._pending.discard(pending)
