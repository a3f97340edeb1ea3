"""Emulated `cupy.cuda.nccl`, between processes, through files.

It has NCCL's hazards: start-up blocks until every rank arrives, a lost peer is never noticed,
there is no int16, the minimum and maximum skip NaN, and ranks on one host may not share a GPU.
"""

import ctypes
import os
import pickle
import tempfile
import time
from collections import deque
from itertools import count
from pathlib import Path

import numpy as np

from tests.devices.emulator import runtime

available = True
DIRECTORY = None
"""Where communicators keep their files. The caller that sets it removes them."""

_TYPES = {0: "i1", 1: "u1", 2: "i4", 4: "i8", 7: "f4", 8: "f8"}
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = _TYPES
_OPERATIONS = dict(enumerate([np.add, np.multiply, np.fmax, np.fmin]))
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN = _OPERATIONS
_ID_BYTES = 128


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(status)
        self.status = status


def get_unique_id():
    return Path(tempfile.mkdtemp(dir=DIRECTORY)).name.encode().ljust(_ID_BYTES)


def _view_memory(address, length, datatype):
    dtype = np.dtype(_TYPES[datatype])
    return np.frombuffer((ctypes.c_char * (length * dtype.itemsize)).from_address(address), dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert isinstance(commId, bytes)
        assert len(commId) == _ID_BYTES
        self._directory = Path(DIRECTORY, commId.decode().strip())
        self._size, self._rank, self._gpu = ndev, rank, runtime.get_current_gpu()
        self._steps, self._pending, self._aborted = count(), deque(), False
        self._post("start", (os.environ.get("NCCL_HOSTID"), self._gpu))
        if len(set(self._collect("start"))) < ndev:
            raise NcclError(5)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        def combine(values):
            with np.errstate(all="ignore"):
                return _OPERATIONS[op].reduce(values, dtype=values[0].dtype)

        self._queue(("allReduce", op), sendbuf, recvbuf, count, datatype, stream, combine)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        call = "broadcast", root
        self._queue(call, sendbuff, recvbuff, count, datatype, stream, lambda values: values[root])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._queue(("allGather",), sendbuf, recvbuf, count, datatype, stream, np.concatenate)

    def check_async_error(self):
        """Report no error, and advance the collectives whose peers have all posted."""
        assert not self._aborted
        if not runtime.lock.acquire(blocking=False):
            return
        try:
            while self._pending:
                step, stream, position = self._pending[0]
                stream.run_until(position - 1)
                if not self._has_arrived(step):
                    return
                stream.run_until(position)
                self._pending.popleft()
        finally:
            runtime.lock.release()

    def abort(self):
        self._aborted = True

    def _queue(self, name, source, target, length, datatype, pointer, combine):
        assert not self._aborted
        step, call, stream = (
            next(self._steps),
            (*name, length, datatype),
            runtime.find_stream(pointer),
        )
        assert stream.device_id == self._gpu

        def receive():
            if received := self._collect(step):
                calls, values = zip(*received, strict=True)
                assert set(calls) == {call}, "NCCL would hang or corrupt memory"
                result = combine(values)
                _view_memory(target, result.size, datatype)[:] = result

        def send():
            if not self._aborted:
                self._post(step, (call, _view_memory(source, length, datatype)))

        stream.queue(send)
        stream.queue(receive)
        self._pending.append((step, stream, stream.queued))

    def _list_files(self, step):
        return [self._directory / f"{step}-{rank}" for rank in range(self._size)]

    def _post(self, step, message):
        file = self._list_files(step)[self._rank]
        file.with_suffix(".part").write_bytes(pickle.dumps(message))
        file.with_suffix(".part").replace(file)

    def _has_arrived(self, step):
        return all(file.exists() for file in self._list_files(step))

    def _collect(self, step):
        while not (self._aborted or self._has_arrived(step)):
            time.sleep(0.005)
        return (
            [] if self._aborted else [pickle.loads(f.read_bytes()) for f in self._list_files(step)]
        )
