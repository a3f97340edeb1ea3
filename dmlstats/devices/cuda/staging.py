"""Double-buffered copies between the host and a GPU, through pinned memory."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import Array, is_column_major

# A transfer of this size takes 0.3 ms on PCIe 5, which covers its four acquisitions of the GIL.
_BUFFER_BYTES = 2**24


class _Buffer:
    def __init__(self) -> None:
        self._memory = cupy.cuda.alloc_pinned_memory(_BUFFER_BYTES)
        self.transferred = cupy.cuda.Event(block=True, disable_timing=True)
        # When the owning thread ends, CuPy reuses the memory at once, even during an upload.
        weakref.finalize(self, self.transferred.synchronize).atexit = False

    def wait_for_view(self, array: Array) -> np.ndarray:
        """Wait for the buffer's last transfer, and return a view with the shape of `array`."""
        self.transferred.synchronize()
        return np.frombuffer(self._memory, array.dtype, array.size).reshape(array.shape)


class Staging:
    """One thread's buffers for one GPU. Transfers run on the current stream."""

    def __init__(self) -> None:
        self._buffers = deque([_Buffer(), _Buffer()])

    def upload(self, source: np.ndarray, out: Array) -> None:
        """Queue a copy to the GPU. `source` may change as soon as this returns."""
        for host_chunk, gpu_chunk, buffer in self._assign_buffers(source, out):
            pinned = buffer.wait_for_view(gpu_chunk)
            np.copyto(pinned, host_chunk)
            contiguous_target = (
                gpu_chunk
                if gpu_chunk.flags.c_contiguous
                else cupy.empty(gpu_chunk.shape, gpu_chunk.dtype)
            )
            contiguous_target.set(pinned)
            buffer.transferred.record()
            if contiguous_target is not gpu_chunk:
                gpu_chunk[...] = contiguous_target

    def upload_columns(self, columns: Sequence[np.ndarray]) -> list[Array]:
        """Queue a copy of single columns of one length and dtype, several in each transfer."""
        row_count, dtype = len(columns[0]), columns[0].dtype
        out = cupy.empty((len(columns), row_count, 1), dtype)
        if columns[0].nbytes > _BUFFER_BYTES // 2 or row_count == 0:
            for index, column in enumerate(columns):
                self.upload(column, out[index])
        else:
            step = _BUFFER_BYTES // columns[0].nbytes
            for start in range(0, len(columns), step):
                self._buffers.rotate()
                target, buffer = out[start : start + step], self._buffers[0]
                pinned = buffer.wait_for_view(target)
                np.concatenate(columns[start : start + step], out=pinned.reshape(-1, 1))
                target.set(pinned)
                buffer.transferred.record()
        return [out[index] for index in range(len(columns))]

    def download(self, source: Array, out: np.ndarray) -> None:
        """Copy from the GPU, and wait for it."""
        pending_downloads: deque[tuple[np.ndarray, _Buffer]] = deque()

        def finish_download() -> None:
            host_chunk, buffer = pending_downloads.popleft()
            np.copyto(host_chunk, buffer.wait_for_view(host_chunk))

        for host_chunk, gpu_chunk, buffer in self._assign_buffers(out, source):
            gpu_chunk.get(out=buffer.wait_for_view(gpu_chunk), blocking=False)
            buffer.transferred.record()
            if pending_downloads:
                finish_download()
            pending_downloads.append((host_chunk, buffer))
        if pending_downloads:
            finish_download()

    def _assign_buffers(
        self, host_array: np.ndarray, gpu_array: Array
    ) -> Iterator[tuple[Any, Any, _Buffer]]:
        if is_column_major(gpu_array):
            host_array, gpu_array = host_array.T, gpu_array.T
        for chunks in _split_into_chunks(host_array, gpu_array):
            self._buffers.rotate()
            yield *chunks, self._buffers[0]


def _split_into_chunks(
    host_array: np.ndarray, gpu_array: Array
) -> Iterator[tuple[np.ndarray, Array]]:
    """Split two arrays of one shape, in C order, into chunks of at most `_BUFFER_BYTES`."""
    if host_array.nbytes <= _BUFFER_BYTES:
        if host_array.size:
            yield host_array, gpu_array
    elif step := _BUFFER_BYTES // (host_array.nbytes // len(host_array)):
        for start in range(0, len(host_array), step):
            yield host_array[start : start + step], gpu_array[start : start + step]
    else:
        for index in range(len(host_array)):
            yield from _split_into_chunks(host_array[index], gpu_array[index])
