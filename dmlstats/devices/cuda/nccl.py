"""An NCCL communicator over flat CuPy arrays."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nccl

from dmlstats.devices.columns import Array
from dmlstats.devices.device import Device

_INVALID_USAGE = 5
_BROKEN_CONNECTION = {2, 6}  # ncclSystemError and ncclRemoteError.
# A poll sleeps for this fraction of the time waited so far, which bounds the latency that it adds.
_POLL_FRACTION, _MAX_POLL_SECONDS = 0.02, 1e-3


def require_nccl() -> None:
    if not nccl.available:
        raise ImportError(
            "Collectives on GPU arrays need NCCL, which CuPy cannot load. Install it with "
            "`pip install 'dmlstats[cuda13]'`, or `dmlstats[cuda12]` for CuPy on CUDA 12."
        )


def get_gpu_identity(index: int) -> tuple[str, str] | None:
    """Return what NCCL requires to differ between ranks, or None if NCCL is missing."""
    if not nccl.available:
        return None
    return os.environ.get("NCCL_HOSTID") or socket.gethostname(), cupy.cuda.Device(index).pci_bus_id


def create_unique_id() -> bytes:
    return nccl.get_unique_id()


def is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, nccl.NcclError) and error.status in _BROKEN_CONNECTION


class Nccl:
    """One rank's communicator. Only one thread may use it, with the device active.

    The constructor blocks until every rank calls it, and cannot be interrupted. A collective blocks
    until its CUDA event completes, or `raise_if_aborted` raises.
    """

    def __init__(
        self,
        device: Device,
        unique_id: bytes,
        rank: int,
        size: int,
        raise_if_aborted: Callable[[], None],
    ) -> None:
        self._device = device
        self._size = size
        self._raise_if_aborted = raise_if_aborted
        try:
            self._comm = nccl.NcclCommunicator(size, unique_id, rank)
        except nccl.NcclError as error:
            if error.status != _INVALID_USAGE:
                raise
            raise RuntimeError(
                "NCCL initialization failed with ncclInvalidUsage, as when two ranks share a GPU. "
                "Give each worker one GPU, as LocalCUDACluster does. NCCL_DEBUG=WARN has the cause."
            ) from error

    def abort(self) -> None:
        """End the kernels that wait for peers, and free the communicator."""
        self._comm.abort()

    def allreduce(self, buffers: Sequence[Array], op: str) -> None:
        """Reduce in place. `op` is "sum", "product", "min" or "max"."""
        # NCCL has no int16. The low bits of a wider result are those of one that wraps around.
        send_buffers = [self._widen_to_int32(b) if b.dtype == np.int16 else b for b in buffers]
        # NCCL's minimum and maximum skip NaN.
        nan_skipping_buffers = [b for b in buffers if op in ("min", "max") and b.dtype.kind == "f"]
        nan_masks = [
            cupy.isnan(b, out=self.allocate(b.shape, np.bool_)) for b in nan_skipping_buffers
        ]
        self._exchange(
            [self._bind_allreduce(buffer, op) for buffer in send_buffers if buffer.size]
            + [
                self._bind_allreduce(nan_mask.view(np.uint8), "max")
                for nan_mask in nan_masks
                if nan_mask.size
            ]
        )
        for buffer, send_buffer in zip(buffers, send_buffers, strict=True):
            if send_buffer is not buffer:
                buffer[...] = send_buffer
        for buffer, nan_mask in zip(nan_skipping_buffers, nan_masks, strict=True):
            cupy.copyto(buffer, np.nan, where=nan_mask)

    def broadcast(self, buffers: Sequence[Array], root: int) -> None:
        """Overwrite the buffers with the root's."""
        self._exchange([
            partial(self._comm.broadcast, b.data.ptr, b.data.ptr, b.nbytes, nccl.NCCL_UINT8, root)
            for b in buffers
            if b.size
        ])  # fmt: skip

    def allgather(self, buffer: Array) -> Array:
        """Return each rank's buffer as a row."""
        rows = self.allocate((self._size, buffer.size), buffer.dtype)
        arguments = buffer.data.ptr, rows.data.ptr, buffer.nbytes, nccl.NCCL_UINT8
        self._exchange([partial(self._comm.allGather, *arguments)] if buffer.size else [])
        return rows

    def allocate(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        """Allocate an array. This thread must allocate in no other way, even for temporaries."""
        array = self._device.allocate(shape, dtype)
        # This may be the memory of an earlier result, which the rank's stream is still reading.
        self._device.synchronize()
        return array

    def _widen_to_int32(self, buffer: Array) -> Array:
        widened = self.allocate(buffer.shape, np.int32)
        widened[...] = buffer
        return widened

    def _bind_allreduce(self, buffer: Array, op: str) -> Callable[[int], None]:
        dtype = getattr(nccl, f"NCCL_{buffer.dtype.name.upper()}")
        code = nccl.NCCL_PROD if op == "product" else getattr(nccl, f"NCCL_{op.upper()}")
        address = buffer.data.ptr
        return partial(self._comm.allReduce, address, address, buffer.size, dtype, code)

    def _exchange(self, calls: list[Callable[[int], None]]) -> None:
        """Queue NCCL's calls and poll. Any other CUDA call could block forever on a lost peer."""
        if not calls:
            return
        stream, finished = self._device.current_stream(), cupy.cuda.Event(disable_timing=True)
        try:
            for call in calls:
                call(stream.ptr)
            finished.record(stream)
            self._wait(finished)
        except BaseException:
            self.abort()
            raise

    def _wait(self, finished: Any) -> None:
        start = time.perf_counter()
        while not finished.done:
            self._raise_if_aborted()
            self._comm.check_async_error()
            time.sleep(min(_POLL_FRACTION * (time.perf_counter() - start), _MAX_POLL_SECONDS))
        # The event also completes if the kernel failed.
        self._comm.check_async_error()
