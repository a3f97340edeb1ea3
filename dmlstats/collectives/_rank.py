"""The life cycle of a rank on its worker: join the launch, run the function, report the outcome."""

import asyncio
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from contextlib import closing
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple, cast

from distributed import Worker, get_worker

from dmlstats._dask_internals import Status, ToPickle, error_message
from dmlstats.collectives import _pickling
from dmlstats.collectives._communicator import Communicator
from dmlstats.collectives._context import run_as_rank
from dmlstats.collectives._errors import RankAbortedError, RankLostError
from dmlstats.collectives._nccl_transport import NcclTransport
from dmlstats.collectives._point_to_point import DaskLinks
from dmlstats.collectives._socket_mesh import SocketMesh


class LaunchSpec(NamedTuple):
    """The parameters of one launch. `addresses` and `hosts` are in rank order.

    `nccl` is the caller's `dmlstats.nccl` setting, with None for "auto".
    """

    gang: str
    launch: str
    addresses: list[str]
    hosts: list[str]
    nccl: bool | None


class WorkerRank:
    """The state of a running rank.

    Attributes
    ----------
    worker : distributed.Worker
    links : DaskLinks
    communicator : Communicator
    mesh : SocketMesh
    """

    def __init__(self, endpoint: "_Endpoint", spec: LaunchSpec, rank: int) -> None:
        self.worker = endpoint.worker
        self.links, self.communicator = endpoint.connect(spec, rank)
        self.links.launch = spec.launch
        self.links.on_failure = self.fail
        self.mesh = SocketMesh(self.worker, self.links, rank)
        has_sockets = all(address.startswith(("tcp:", "tls:")) for address in spec.addresses)
        self.links.exchange_directly = self.mesh.exchange if has_sockets else None
        # NCCL does not encrypt.
        uses_tls = any(address.startswith(("tls:", "wss:")) for address in spec.addresses)
        transport = cast(NcclTransport, self.communicator._transport)
        transport.begin_launch(not uses_tls if spec.nccl is None else spec.nccl)
        self._endpoint = endpoint
        self._rpc_arguments: dict[str, Any] = {
            "gang": spec.gang,
            "launch": spec.launch,
            "rank": rank,
            "addresses": spec.addresses,
        }
        self._stored_sizes: dict[str, int] = {}
        self._reports: list[asyncio.Future[None]] = []

    def store_on_worker(self, value: object) -> Any:
        """Store `value` on the worker. The scheduler tracks it only if the launch succeeds."""
        key = f"dmlstats-stored-{uuid.uuid4().hex}"

        async def store() -> None:
            self._stored_sizes.update(self.worker.update_data({key: value})["nbytes"])

        self.links.submit(store).result()
        return _pickling.RemoteValue(key)

    def save_checkpoint(self, name: str, value: bytes) -> None:
        """Send `value` to the scheduler, which passes it to the client if a worker is lost."""
        self.links.submit(
            partial(self.call_launch, "save_checkpoint", name=name, value=value)
        ).result()

    def fail(self, error: BaseException) -> None:
        """Stop this rank's collectives, and have the scheduler stop its peers."""
        self.links.abort(error)
        if not self._reports:
            self._report(error=_serialize_error(error), stored_sizes={})

    async def call_launch(self, method: str, **arguments: Any) -> Any:
        """Return the result of a method of the scheduler's `Launch`."""
        call = self.worker.scheduler.dmlstats_call_launch
        return (await call(method=method, **self._rpc_arguments, **arguments))["result"]

    async def wait_for_peers(self, method: str, **arguments: Any) -> Any:
        """As `call_launch`, for a method that returns once every rank has called it."""
        if (result := await self.call_launch(method, **arguments)) is None:
            raise RankAbortedError(f"the launch was cancelled while this rank waited in {method}.")
        return result

    async def leave(self, result: _pickling.Pickled | None, error: BaseException | None) -> None:
        self._endpoint.ranks.pop(self._rpc_arguments["launch"], None)
        self.links.on_failure = self.links.abort
        if error is None:
            self._endpoint.drop_idle()
            self._endpoint.idle = self.links, self.communicator
            self._report(result=ToPickle(result), stored_sizes=self._stored_sizes)
        else:
            self.links.abort(error)
            self._report(error=_serialize_error(error), stored_sizes=self._stored_sizes)
        # The sockets close last, or a peer could report a lost connection before this error.
        with closing(self.mesh):
            await asyncio.gather(*self._reports)

    def _report(self, **outcome: Any) -> None:
        request = self.worker.scheduler.dmlstats_report(**self._rpc_arguments, **outcome)
        self._reports.append(asyncio.ensure_future(request))


class _Endpoint:
    """The worker extension that routes messages to the worker's ranks."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.ranks: dict[str, WorkerRank] = {}
        self.idle: tuple[DaskLinks, Communicator] | None = None
        worker.extensions["dmlstats"] = self
        worker.handlers["dmlstats_deliver"] = self.deliver
        worker.handlers["dmlstats_accept"] = self.accept
        worker.stream_handlers["dmlstats-abort"] = self.abort

    def connect(self, spec: LaunchSpec, rank: int) -> tuple[DaskLinks, Communicator]:
        """Reuse the last communicator if it ended cleanly and has the same members."""
        if (idle := self.idle) and idle[0].addresses == spec.addresses and not idle[0].error:
            self.idle = None
            return idle
        self.drop_idle()
        size = len(spec.addresses)
        links = DaskLinks(self.worker, spec.addresses, rank)
        local_rank = spec.hosts[:rank].count(spec.hosts[rank])
        transport = NcclTransport(
            links,
            rank,
            size,
            lambda nccl_id: self.ranks[links.launch].wait_for_peers(
                "exchange_nccl_id", nccl_id=nccl_id
            ),
        )
        links.on_abort = transport.close
        return links, Communicator(transport, rank, size, local_rank)

    def drop_idle(self) -> None:
        idle, self.idle = self.idle, None
        if idle:
            idle[0].abort(RankAbortedError("this communicator's ranks have returned."))

    def deliver(self, launch: str, source: int, message: object) -> None:
        if rank := self.ranks.get(launch):
            rank.links.deliver(source, message)

    def accept(self, comm: Any, launch: str, source: int) -> None:
        if rank := self.ranks.get(launch):
            rank.mesh.accept(comm, source)

    def abort(self, launch: str, reason: str) -> None:
        if rank := self.ranks.get(launch):
            rank.links.abort(RankAbortedError(f"this rank was stopped: {reason}"))
        elif self.idle and self.idle[0].launch == launch:
            self.drop_idle()

    def close(self) -> None:
        """Free the worker's threads. Dask calls this before it waits for them."""
        self.drop_idle()
        for rank in self.ranks.values():
            rank.links.abort(RankLostError(f"worker {self.worker.address} is closing."))


_current_rank: ContextVar[WorkerRank] = ContextVar("worker rank")


def get_worker_rank() -> WorkerRank:
    """Return the calling thread's rank, which `Gang.run` must have started."""
    return _current_rank.get()


def run_rank(spec: LaunchSpec, rank: int) -> None:
    """Run one rank. This is the Dask task.

    The job is not among its arguments, which Dask's message logs would keep alive. The outcome
    is not its result, which Dask would recompute if the worker were lost.
    """
    worker = get_worker()
    worker_rank = run_on_loop(worker, partial(_register_rank, worker, spec, rank))
    token = _current_rank.set(worker_rank)
    try:
        function, args = map(
            _pickling.loads,
            worker_rank.links.submit(lambda: worker_rank.wait_for_peers("join")).result(),
        )
        result = _pickling.dumps(run_as_rank(worker_rank.communicator, function, *args))
    except BaseException as error:
        run_on_loop(worker, partial(worker_rank.leave, None, error))
    else:
        run_on_loop(worker, partial(worker_rank.leave, result, None))
    finally:
        _current_rank.reset(token)


async def _register_rank(worker: Worker, spec: LaunchSpec, rank: int) -> WorkerRank:
    endpoint = worker.extensions.get("dmlstats") or _Endpoint(worker)
    endpoint.ranks[spec.launch] = WorkerRank(endpoint, spec, rank)
    return endpoint.ranks[spec.launch]


def run_on_loop[T](worker: Worker, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Return the result of a coroutine function, unless the worker closes first."""
    loop = cast(Any, worker.loop).asyncio_loop
    future = None
    while worker.status not in (Status.closing, Status.closed):
        # Use an empty context, for the same reason as in `DaskLinks.submit`.
        future = future or Context().run(asyncio.run_coroutine_threadsafe, function(), loop)
        if wait([future], timeout=0.5).done:
            return future.result()
    raise RankLostError(f"worker {worker.address} is closing.")


def _serialize_error(error: BaseException) -> Any:
    """Serialize an error as Dask does, which takes the traceback from the active exception."""
    try:
        raise error
    except BaseException:
        return error_message(error)
