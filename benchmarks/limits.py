"""Lower bounds on time, from this machine's read bandwidth and arithmetic rate."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numba
import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from benchmarks.data import Shape, Table
from benchmarks.job import Job
from benchmarks.timing import measure_best_time

READ_BYTES = 2**30  # Well beyond the caches.
GEMM_SIZE = 3072
REPEATS = 5
SMALL_VALUES = 10**6
INDEX_BYTES = 4


@numba.njit(nogil=True)
def _touch_cache_lines(streams: NDArray) -> int:
    """Load one word of every 64 bytes, from all rows in turn, which keeps more loads in flight."""
    total = 0
    for word in range(0, streams.shape[1], 8):
        for stream in range(streams.shape[0]):
            total += streams[stream, word]
    return total


@cache
def measure_read_bandwidth() -> float:
    """Return the bytes per second on all cores, for the fastest of several access patterns."""
    words = np.ones(READ_BYTES // 8, np.int64)
    slices = np.array_split(words, CPU_COUNT)

    def time_streams(n_streams: int) -> float:
        # An odd length keeps the streams out of one another's cache sets.
        length = len(slices[-1]) // n_streams - 1001
        streams = [
            thread_slice[: n_streams * length].reshape(n_streams, length) for thread_slice in slices
        ]
        return measure_best_time(lambda: list(pool.map(_touch_cache_lines, streams)), REPEATS)

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        vectorized = measure_best_time(lambda: list(pool.map(np.max, slices)), REPEATS)
        return READ_BYTES / min(vectorized, time_streams(4), time_streams(8))


@cache
def measure_gemm_rate(dtype: str) -> float:
    """Return the operations per second of a large matrix product on all cores."""
    a, b, product = np.random.default_rng(0).random((3, GEMM_SIZE, GEMM_SIZE), dtype)
    return 2 * GEMM_SIZE**3 / measure_best_time(lambda: np.matmul(a, b, out=product), REPEATS)


def compute_limit(job: Job, table: Table) -> float:
    """Return the longer of moving the job's bytes and doing its arithmetic, plus its solve."""
    shape, dtype = table.stored, table.dtype
    value_bytes = np.dtype(dtype).itemsize + (INDEX_BYTES if table.per_row else 0)
    n_bytes = shape.n * job.values_per_row(shape.p) * value_bytes
    pass_seconds = max(
        n_bytes / measure_read_bandwidth(), job.operations(shape) / measure_gemm_rate(dtype)
    )
    return pass_seconds + (
        measure_best_time(partial(job.solve, table.moments), 2) if job.solve else 0
    )


def compute_target(
    shape: Shape, peer: float, limit: float, *, speedup: float, allowance: float
) -> float:
    """Return the time that counts as `speedup` times the peer, given the lower bound `limit`.

    A small input may instead take the peer's time plus the `allowance`.
    """
    if shape.n * shape.p <= SMALL_VALUES:
        return peer + allowance
    return max(peer / speedup, limit / 0.8)
