"""Measures the GPU benchmark's rows, in the process that holds the GPU."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any
from unittest import mock

import dask
import numpy as np

from benchmarks.suites.gpu_catalog import JOBS
from benchmarks.suites.gpu_inputs import Inputs
from benchmarks.suites.gpu_job import GpuJob
from benchmarks.suites.gpu_libraries import PASS_TIMER, CuPy, Library, load_libraries
from benchmarks.timing import TOLERANCE
from dmlstats._engine.executors.local_pass import PassRunner
from dmlstats.devices import cuda_device

# Every implementation first runs on a table this many times smaller.
PROBE_DIVISOR = 32
# If dmlstats takes longer than this there, the row is measured on the smaller table.
MAX_PROBE_SECONDS = 0.3
# A peer is not run on the full table if that would take longer than this, and this many times
# longer than another peer.
SLOW_PEER_SECONDS, SLOW_PEER_RATIO = 0.1, 4
# The total time after which a call is not repeated: after its first run, which may compile or
# load kernels, after further runs, and after `repeats` runs.
FIRST_RUN_SECONDS, REPEAT_SECONDS, EXTRA_RUN_SECONDS = 2.0, 0.25, 0.02
CHECKED_ROW_COUNT = 5000

type Record = dict[str, Any]

_get_libraries = cache(load_libraries)
_get_inputs = lru_cache(2)(Inputs)  # The full table and the smaller one.


def time_call(
    call: Callable[[], Any], repeats: int, pass_statistic: Callable[..., float] | None = None
) -> tuple[Any, float]:
    """Return the last result and the best time, with the GPU synchronized on both sides."""
    synchronize, times, elapsed = cuda_device(0).synchronize, [], 0.0
    while True:
        result = None  # Releases the previous result's memory for this call.
        PASS_TIMER.durations.clear()
        synchronize()
        start = time.perf_counter()
        result = call()
        synchronize()
        seconds = time.perf_counter() - start
        times.append(pass_statistic(PASS_TIMER.durations) if pass_statistic else seconds)
        elapsed += seconds
        budget = FIRST_RUN_SECONDS if len(times) == 1 else REPEAT_SECONDS
        if elapsed > (budget if len(times) < repeats else EXTRA_RUN_SECONDS):
            return result, min(times)


@cache
def measure_rates(table_bytes: float) -> dict[str, Any]:
    """Return the GPU's name, its transfer rates in bytes/s, and its GEMM rates in operations/s."""
    import cupy

    def measure_rate(amount: float, call: Callable[[], Any]) -> float:
        return amount / time_call(call, 5)[1]

    source, target = cupy.ones((2, int(table_bytes) // 8), np.float32)
    pinned_bytes = min(source.nbytes, 2**29)
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(pinned_bytes), np.uint8, pinned_bytes)
    pinned[:] = 1
    rates = {
        "gpu": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(),
        "memory": max(
            measure_rate(2 * source.nbytes, partial(cupy.copyto, target, source)),
            measure_rate(source.nbytes, source.sum),
        ),
        "pinned": measure_rate(
            pinned_bytes, partial(cupy.empty(pinned_bytes, np.uint8).set, pinned)
        ),
    }
    size = min(8192, math.isqrt(int(table_bytes) // 24))
    for dtype in TOLERANCE:
        a, b = cupy.random.default_rng(0).random((2, size, size), dtype=np.dtype(dtype))
        rates[dtype] = measure_rate(2 * size**3, partial(cupy.matmul, a, b))
    return rates


def measure_peak_memory(call: Callable[[], Any]) -> int:
    """Return the most bytes in use in CuPy's pool during `call`, sampled every 0.2 ms."""
    pool, finished = CuPy().get_default_memory_pool(), threading.Event()
    samples = [pool.used_bytes()]

    def sample_memory() -> None:
        while not finished.wait(2e-4):
            samples.append(pool.used_bytes())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        call()
    finally:
        finished.set()
        sampler.join()
    return max(samples)


@contextmanager
def _configure_dmlstats(job: GpuJob) -> Iterator[None]:
    """Send host data through the GPU, and time each pass if the job needs that."""
    run_pass = PassRunner.run_pass
    if job.pass_statistic:
        run_pass = PASS_TIMER.time_pass()(run_pass)
    with (
        dask.config.set({"dmlstats.device": "cuda" if job.layout.on_host else "auto"}),
        mock.patch.object(PassRunner, "run_pass", run_pass),
    ):
        yield


class Trial:
    """A job on a table of one size."""

    def __init__(self, job: GpuJob, table_bytes: float) -> None:
        inputs = _get_inputs(job.layout, table_bytes)
        self.job = job
        self._model = [job.train(inputs.get_arrays)] if job.train else []
        self.arrays = inputs.get_arrays(job.roles)
        # Counted from the end, where an offset would overflow first.
        row_count = len(self.arrays[0])
        step = 1 + row_count // CHECKED_ROW_COUNT
        self._checked_rows = slice((row_count - 1) % step, None, step)

    def count_operations(self) -> float:
        first = self.arrays[0]
        return self.job.count_operations(len(first), first.size // len(first))

    def call_dmlstats(self) -> Any:
        return self.job.call(*self._model, *self.arrays)

    def bind_formula(self, library: Library) -> Callable[[], Any]:
        return partial(
            self.job.formula, library, *self._model, *map(library.from_cupy, self.arrays)
        )

    def compute_reference(self, library: Library) -> np.ndarray:
        arrays = list(self.arrays)
        if self.job.is_per_row:
            arrays[0] = arrays[0][self._checked_rows].copy()
        converted = [library.from_cupy(array) for array in arrays]
        converted = [
            library.cast(library_array, "float64") if array.dtype.kind == "f" else library_array
            for library_array, array in zip(converted, arrays, strict=True)
        ]
        return self._download(self.job.formula(library, *self._model, *converted))

    def sample_answer(self, answer: Any) -> np.ndarray:
        if self.job.is_per_row:
            assert len(answer) == len(self.arrays[0]), f"the answer has {len(answer)} rows"
            answer = answer[self._checked_rows]
        return self._download(answer)

    def compute_error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the largest error over the largest value, or the fraction of wrong labels."""
        if actual.shape != expected.shape:
            return math.inf
        if self.job.is_per_row and expected.dtype.kind != "f":
            return float(np.mean(actual != expected))
        error = np.abs(actual.astype(float) - expected).max()
        return math.inf if np.isnan(error) else float(error / (np.abs(expected).max() or 1))

    def _download(self, answer: Any) -> np.ndarray:
        answer = self.job.summarize_answer(answer)
        answer = answer.cpu() if hasattr(answer, "cpu") else answer
        return np.array(CuPy().asnumpy(answer))


def count_gpu_bytes(result: Any) -> int:
    if isinstance(result, list | tuple):
        return sum(map(count_gpu_bytes, result))
    return result.nbytes if isinstance(result, CuPy().ndarray) else 0


def _release_memory() -> None:
    for library in _get_libraries():
        library.release_memory()


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.150}"


def _extrapolate_peer(library: Library, probe: Trial, trial: Trial) -> tuple[float, float]:
    """Return estimates of the row's time and of the whole call's, from the smaller table."""
    scale = len(trial.arrays[0]) / len(probe.arrays[0])
    if trial.count_operations():
        scale = trial.count_operations() / probe.count_operations()
    seconds = call_seconds = time_call(probe.bind_formula(library), 2)[1]
    if statistic := trial.job.pass_statistic:
        seconds = statistic(PASS_TIMER.durations)
    return scale * seconds, scale * call_seconds


def _measure_peer(library: Library, trial: Trial, expected: np.ndarray, repeats: int) -> Record:
    answer, seconds = time_call(trial.bind_formula(library), repeats, trial.job.pass_statistic)
    return {"seconds": seconds, "error": trial.compute_error(trial.sample_answer(answer), expected)}


def _measure_peers(trial: Trial, probe: Trial, expected: np.ndarray, repeats: int) -> Record:
    """Return each peer's time and error, or its failure. An estimate has no error."""
    peers, best_seconds = {}, math.inf
    for library in _get_libraries():
        try:
            seconds, call_seconds = _extrapolate_peer(library, probe, trial)
            if call_seconds > SLOW_PEER_SECONDS and seconds > SLOW_PEER_RATIO * best_seconds:
                peer = {"seconds": seconds, "error": None}
            else:
                peer = _measure_peer(library, trial, expected, repeats)
            best_seconds = min(best_seconds, peer["seconds"])
        except Exception as error:
            peer = {"failure": _format_error(error)}
        peers[type(library).__name__] = peer
        _release_memory()
    return peers


def _measure_job(job: GpuJob, table_bytes: float, repeats: int) -> Record:
    _release_memory()
    rates = measure_rates(table_bytes)
    trial = probe = Trial(job, table_bytes / PROBE_DIVISOR)
    with _configure_dmlstats(job):
        probe.call_dmlstats()  # This may compile for longer than `time_call` allows.
        is_reduced = time_call(probe.call_dmlstats, 1)[1] > MAX_PROBE_SECONDS
        if not is_reduced:
            trial = Trial(job, table_bytes)
        result, seconds = time_call(trial.call_dmlstats, repeats, job.pass_statistic)
        peak_bytes = measure_peak_memory(trial.call_dmlstats) if job.layout.on_host else None
    input_bytes = sum(array.nbytes for array in trial.arrays)
    moved_bytes = job.read_count * input_bytes + count_gpu_bytes(result)
    answer = trial.sample_answer(job.get_answer(result))
    del result
    _release_memory()
    expected = trial.compute_reference(_get_libraries()[0])
    _release_memory()
    return {
        "rates": rates,
        "is_reduced": is_reduced,
        "seconds": seconds,
        "error": trial.compute_error(answer, expected),
        "tolerance": job.get_tolerance(),
        "moved_bytes": moved_bytes,
        "peak_bytes": peak_bytes,
        "transfer_seconds": moved_bytes / rates["pinned" if job.layout.on_host else "memory"],
        "compute_seconds": trial.count_operations() / rates[job.layout.dtype],
        "peers": {} if job.layout.on_host else _measure_peers(trial, probe, expected, repeats),
    }


def measure_row(title: str, table_bytes: float, repeats: int) -> Record:
    """Return the record of one row, which has a "failure" if the job raised an exception."""
    try:
        return _measure_job(JOBS[title], table_bytes, repeats)
    except Exception as error:
        traceback.print_exc(limit=-4)
        return {"failure": _format_error(error), "needs_restart": not _is_gpu_usable()}


def _is_gpu_usable() -> bool:
    # After an illegal address, every CUDA call of the process fails.
    try:
        cuda_device(0).synchronize()
    except RuntimeError:
        return False
    return True


def import_peers() -> None:
    _get_libraries()


def compile_kernels(title: str, table_bytes: float) -> None:
    """Run a job on the smaller table, which fills the disk caches of CuPy and Numba."""
    job = JOBS[title]
    trial = Trial(job, table_bytes / PROBE_DIVISOR)
    with _configure_dmlstats(job):
        trial.sample_answer(job.get_answer(trial.call_dmlstats()))
    trial.bind_formula(CuPy())()
    CuPy().release_memory()
