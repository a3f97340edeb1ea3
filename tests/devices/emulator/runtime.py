"""Emulated GPUs, streams and events. Queued work runs as late as CUDA's rules allow."""

import threading
import weakref
from collections import deque
from itertools import count

GPUS = 2
# Few, so that each block of a small test loops over several tiles.
MULTIPROCESSORS = 2
FREE_BYTES = 75 * 2**30
MAX_SHARED_BYTES = 227 * 1024  # As on an H100.

lock = threading.RLock()
_streams = weakref.WeakSet()
_pointers = count(16)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class _Current(threading.local):
    def __init__(self):
        self.gpus = [0]
        self.streams = [[stream] for stream in _null_streams]


def get_current_gpu():
    return _current.gpus[-1]


def get_current_stream(device_id=-1):
    return _current.streams[get_current_gpu() if device_id == -1 else device_id][-1]


def find_stream(pointer):
    with lock:
        matches = [stream for stream in _streams if stream.ptr == pointer]
    return matches[0] if pointer else _null_streams[get_current_gpu()]


def has_queued_work():
    return any(stream.finished < stream.queued for stream in list(_streams))


class Memory:
    """Counts the bytes of live arrays, on all GPUs together."""

    def __init__(self):
        self._sizes = {}
        self.peak = 0

    @property
    def used(self):
        return sum(self._sizes.copy().values())

    def track(self, array):
        self._sizes[id(array)] = array.nbytes
        weakref.finalize(array, self._sizes.pop, id(array), None)
        self.peak = max(self.peak, self.used)


memory = Memory()


class MemoryPool:
    """CuPy's pool, with no cached blocks and no limit."""

    def malloc(self, size):
        raise NotImplementedError("The emulator allocates arrays only.")

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass

    def used_bytes(self):
        return memory.used

    def get_limit(self):
        return 0


class Device:
    def __init__(self, device=None):
        self.id = get_current_gpu() if device is None else int(device)

    def __enter__(self):
        _current.gpus.append(self.id)
        return self

    def __exit__(self, *args):
        _current.gpus.pop()

    def synchronize(self):
        with lock:
            for stream in list(_streams):
                if stream.device_id == self.id:
                    stream.run_queued()

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": MULTIPROCESSORS,
            "MaxSharedMemoryPerBlockOptin": MAX_SHARED_BYTES,
            "MaxSharedMemoryPerMultiprocessor": MAX_SHARED_BYTES + 1024,
        }

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02X}:00.0"

    @property
    def mem_info(self):
        return FREE_BYTES, FREE_BYTES


class Stream:
    """No stream waits for another by itself, not even for the null stream."""

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, None) if null else (next(_pointers), get_current_gpu())
        self.is_non_blocking = non_blocking
        self.queued = self.finished = 0
        self._work = deque()
        # Calls that overwrite its dropped memory: before it is allocated again, and after.
        self.released, self._reused = deque(), []
        with lock:
            _streams.add(self)

    def __enter__(self):
        if self.device_id != get_current_gpu():
            raise RuntimeError("The stream's device does not match the current device.")
        _current.streams[self.device_id].append(self)
        return self

    def __exit__(self, *args):
        _current.streams[self.device_id].pop()

    def reuse_memory(self):
        """Let the next work that is queued overwrite all that has been released."""
        with lock:
            while self.released:
                self._reused.append(self.released.popleft())

    def queue(self, work):
        with lock:
            calls, self._reused = [*self._reused, work], []
            self._append(lambda: [call() for call in calls])

    def _append(self, work):
        with lock:
            self._work.append(work)
            self.queued += 1

    def run_until(self, position):
        with lock:
            while self.finished < position:
                try:
                    self._work.popleft()()
                finally:
                    self.finished += 1

    def run_queued(self):
        """Run all queued work. Unlike `synchronize`, this stands for no wait on a real GPU."""
        self.run_until(self.queued)

    def synchronize(self):
        self.run_queued()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, position = event.mark
        self._append(lambda: stream.run_until(position))


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._gpu = get_current_gpu()
        self.mark = get_current_stream(), 0

    def record(self, stream=None):
        stream = stream or get_current_stream()
        if stream.device_id != self._gpu:
            raise CUDARuntimeError(400)  # cudaErrorInvalidResourceHandle
        self.mark = stream, stream.queued

    @property
    def done(self):
        return self.mark[0].finished >= self.mark[1]

    def synchronize(self):
        self.mark[0].run_until(self.mark[1])


_null_streams = [Stream(null=True) for _ in range(GPUS)]
for _gpu, _stream in enumerate(_null_streams):
    _stream.device_id = _gpu
_current = _Current()
