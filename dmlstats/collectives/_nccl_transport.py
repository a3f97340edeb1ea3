"""The transport of a worker's ranks: NCCL for GPU buffers, the host transport for all others."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from dmlstats.collectives._communicator import Communicator
from dmlstats.collectives._errors import RankLostError
from dmlstats.collectives._host_transport import HostTransport, Links
from dmlstats.collectives._packing import (
    Buffers,
    CallSignature,
    GpuBuffers,
    Layout,
    Packed,
    Payload,
    ReduceOp,
)
from dmlstats.devices import Device, cuda_device
from dmlstats.devices.columns import Array

if TYPE_CHECKING:
    from dmlstats.devices.cuda.nccl import Nccl


ExchangeId = Callable[[bytes | None], Awaitable[bytes]]
"""Returns the id that rank 0 passed, once every rank has called it."""

# When NCCL detects a failure first, the time to wait for the scheduler's more specific error.
_DIAGNOSIS_TIMEOUT_SECONDS = 2.0
_NO_DATA = "no data"


class NcclTransport(HostTransport):
    """Ranks compare each public call over their links first, so NCCL sees only calls that match.

    NCCL starts at the first collective on GPU buffers. Its calls may block, so they are made on
    a dedicated thread, which an aborted rank does not wait for.

    Attributes
    ----------
    allows_nccl : bool
        Whether this launch's settings let the sums of summaries use NCCL.
    has_selected : bool
        Whether the ranks have agreed on `selected_gpu` in this launch.
    selected_gpu : Device or None
        The result of `select_nccl_gpu`.
    """

    def __init__(self, links: Links, rank: int, size: int, exchange_id: ExchangeId) -> None:
        super().__init__(links, rank, size)
        self._exchange_id = exchange_id
        self.begin_launch(allows_nccl=False)
        self._device: Device | None = None
        self._id: bytes | None = None
        self._nccl: Nccl | None = None
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def begin_launch(self, allows_nccl: bool) -> None:
        self.allows_nccl = allows_nccl
        self.has_selected = False
        self.selected_gpu: Device | None = None
        self._is_connected = False

    def close(self) -> None:
        """Have NCCL's thread abort the communicator and end."""
        if self._thread:
            self._jobs.put(None)

    async def _reduce_buffers(
        self, signature: CallSignature, packed: Packed, op: ReduceOp, root: int | None
    ) -> Buffers:
        if not packed.layout.on_gpu:
            return await super()._reduce_buffers(signature, packed, op, root)
        await self.match_calls(signature)
        # NCCL's `reduce` sums in another order, so its result would differ from allreduce's.
        return await self.allreduce_in_place(packed.buffers, op)

    async def allreduce_in_place(self, buffers: Buffers, op: ReduceOp) -> Buffers:
        """Reduce GPU buffers without comparing the ranks' calls."""
        await self._run_collective(buffers, lambda nccl: nccl.allreduce(buffers, op.value))
        return buffers

    async def _broadcast_buffers(
        self, layout: Layout, buffers: Buffers | None, root: int
    ) -> Buffers:
        if not layout.on_gpu:
            return await super()._broadcast_buffers(layout, buffers, root)

        def receive(nccl: Nccl) -> Buffers:
            results = buffers or [
                nccl.allocate(n, dtype) for dtype, n in layout.get_buffer_lengths().items()
            ]
            nccl.broadcast(results, root)
            return results

        return await self._run_collective(buffers, receive)

    async def gather(
        self, signature: CallSignature, packed: Packed, root: int | None
    ) -> list[Packed] | None:
        if not packed.layout.on_gpu:
            return await super().gather(signature, packed, root)
        await self.match_calls(signature)
        rows = await self._run_collective(
            packed.buffers, lambda nccl: nccl.allgather(*packed.buffers)
        )
        return [Packed(packed.layout, [rows[rank]]) for rank in range(self._size)]

    async def _run_collective[T](
        self, buffers: Buffers | None, collective: Callable[[Nccl], T]
    ) -> T:
        gpu_buffers = buffers if isinstance(buffers, GpuBuffers) else None
        if not self._is_connected:
            is_same_gpu = gpu_buffers is None or gpu_buffers.device is self._device
            reusable_id = self._id if is_same_gpu else None
            # A worker that was not in the last launch has a communicator that its peers dropped.
            if not await self._merge_all(reusable_id, lambda a, b: a if a == b else None):
                unique_id = await self._run_on_thread(
                    partial(self._prepare_connection, gpu_buffers)
                )
                await self._run_and_detect_disconnect(
                    partial(self._connect, await self._exchange_id(unique_id))
                )
            self._is_connected = True
        return await self._run_and_detect_disconnect(
            partial(self._call_nccl, gpu_buffers, collective)
        )

    async def _run_and_detect_disconnect[T](self, job: Callable[[], T]) -> T:
        from dmlstats.devices.cuda.nccl import is_broken_connection

        try:
            return await self._run_on_thread(job)
        except RuntimeError as error:
            if not is_broken_connection(error):
                raise
            await asyncio.sleep(_DIAGNOSIS_TIMEOUT_SECONDS)
            raise RankLostError(
                f"rank {self._rank} lost an NCCL connection: {error}. If NCCL cannot connect the "
                "workers, set NCCL_SOCKET_IFNAME, or set dmlstats.nccl to false for fits."
            ) from error

    async def _run_on_thread[T](self, job: Callable[[], T]) -> T:
        self.links.raise_if_aborted()
        if self._thread is None:
            # A daemon, since start-up never returns if a peer dies in the middle of it.
            self._thread = threading.Thread(
                target=self._process_jobs, name="dmlstats-nccl", daemon=True
            )
            self._thread.start()
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return await asyncio.wrap_future(future)

    # The rest runs on NCCL's thread.

    def _process_jobs(self) -> None:
        while queued := self._jobs.get():
            _run_job(*queued)
            del queued  # Otherwise its buffers would live until the next collective.
        if self._nccl:
            self._nccl.abort()

    def _prepare_connection(self, buffers: GpuBuffers | None) -> bytes | None:
        """Run the steps that can fail on one rank, before its peers block in NCCL's start-up."""
        if self._nccl:
            self._nccl.abort()
        self._device = cuda_device(0) if buffers is None else buffers.device
        from dmlstats.devices.cuda.nccl import create_unique_id, require_nccl

        require_nccl()
        with self._device.activate():
            return create_unique_id() if self._rank == 0 else None

    def _connect(self, unique_id: bytes) -> None:
        from dmlstats.devices.cuda.nccl import Nccl

        assert self._device
        with self._device.activate():
            self._nccl = Nccl(
                self._device, unique_id, self._rank, self._size, self.links.raise_if_aborted
            )
        self._id = unique_id

    def _call_nccl[T](self, buffers: GpuBuffers | None, collective: Callable[[Nccl], T]) -> T:
        assert self._device
        assert self._nccl
        if buffers is not None and buffers.device is not self._device:
            raise ValueError(
                f"rank {self._rank} passed arrays on {buffers.device}, but its communicator is on "
                f"{self._device}. Use one GPU per worker."
            )
        with self._device.activate():
            if buffers is not None:
                self._device.current_stream().wait_event(buffers.ready_event)
            return collective(self._nccl)


def _run_job[T](job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


def select_nccl_gpu(comm: Communicator, device: Device | None) -> Device | None:
    """Return this rank's GPU if all ranks can sum through NCCL, and otherwise None.

    `device` processes this rank's data, and is None if it has none. The first call of a launch is a
    collective, and later calls repeat its decision.
    """
    transport = comm._transport
    if not isinstance(transport, NcclTransport):
        return None
    if not transport.has_selected:
        transport.selected_gpu = _agree_on_gpu(comm, device, transport.allows_nccl)
        transport.has_selected = True
    return transport.selected_gpu


def _agree_on_gpu(comm: Communicator, device: Device | None, allows_nccl: bool) -> Device | None:
    identity = _NO_DATA if device is None else _get_gpu_identity(device)
    identities = comm.allgather_object(identity if allows_nccl else None).wait()
    if None in identities or set(identities) == {_NO_DATA}:
        return None
    if _NO_DATA in identities:
        # A rank without data looks for a GPU only now, so that CPU clusters never import CuPy.
        if device is None:
            identity = None
            with suppress(ImportError, RuntimeError):
                identity = _get_gpu_identity(device := cuda_device(0))
        identities = comm.allgather_object(identity).wait()
    return device if None not in identities and len(set(identities)) == comm.size else None


def _get_gpu_identity(device: Device) -> Hashable:
    if device.type == "cpu":
        return None
    from dmlstats.devices.cuda.nccl import get_gpu_identity

    return get_gpu_identity(device.index)


def allreduce_unverified(comm: Communicator, buffer: Array) -> Array:
    """Sum a GPU buffer without first comparing the ranks' calls, which saves a round of messages.

    NCCL may hang on calls that differ, so this is only for ranks that run the same requests.
    """
    transport, payload = comm._transport, Payload.from_array(buffer)
    assert isinstance(transport, NcclTransport)
    allreduce = partial(transport.allreduce_in_place, payload.pack().buffers, ReduceOp.SUM)
    return transport.links.start(allreduce).result()[0]
