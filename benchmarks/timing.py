"""Timing in interleaved rounds, so that drift in the machine's speed affects all calls equally."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.job import CANDIDATE
from benchmarks.peer_process import ExternalCall

TOLERANCE = {"float32": 1e-5, "float64": 1e-9}
MAX_PEER_ERROR = 1e-3  # A peer with a larger error does not count.
IDLE_POLL_SECONDS, MAX_IDLE_POLLS = 0.01, 30
MIN_ROUND_SECONDS = 0.05  # A fast call is repeated for this long, to warm the caches.


@dataclass
class Result:
    seconds: float
    error: float


def wait_until_idle() -> None:
    """Wait for this process to idle: spinning BLAS and TBB threads would slow the next call."""
    for _ in range(MAX_IDLE_POLLS):
        before = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - before < IDLE_POLL_SECONDS / 5:
            return


def time_call(call: Callable[[], Any] | ExternalCall) -> tuple[Any, float]:
    if isinstance(call, ExternalCall):
        return call.measure(time_call)
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def time_one_round(call: Callable[[], Any] | ExternalCall) -> float:
    wait_until_idle()
    if isinstance(call, ExternalCall):
        return call.measure(time_one_round)
    times: list[float] = []
    while sum(times) < MIN_ROUND_SECONDS:
        times.append(time_call(call)[1])
    return min(times)


def measure_best_time(call: Callable[[], Any], repeats: int) -> float:
    return min(time_one_round(call) for _ in range(repeats))


def find_fastest_peer(peers: Mapping[str, Result]) -> str:
    """Return the fastest peer within `MAX_PEER_ERROR`, or the fastest of all if none is."""
    return min(
        peers, key=lambda name: (not peers[name].error <= MAX_PEER_ERROR, peers[name].seconds)
    )


def compare_calls(
    calls: Mapping[str, Callable[[], Any]],
    compute_error: Callable[[Any], float],
    dtype: str,
    repeats: int,
    baselines: Mapping[str, Callable[[], Any]] | None = None,
    tolerance: float | None = None,
) -> dict[str, Result]:
    """Check each call's result in a warm-up, then return its best time over `repeats` rounds.

    `baselines` are timed but not checked. An error of dmlstats over `tolerance` ends the run.
    """
    baselines, tolerance = baselines or {}, tolerance or TOLERANCE[dtype]
    results = {name: _warm_up(call, compute_error) for name, call in calls.items()}
    if not results[CANDIDATE].error <= tolerance:
        raise SystemExit(f"{CANDIDATE} is off by {results[CANDIDATE].error:.1e}, over {tolerance}.")

    peers = {name: result for name, result in results.items() if name != CANDIDATE}
    too_slow = {
        name
        for name, result in peers.items()
        if result.seconds > min(10, max(2, 5 * peers[find_fastest_peer(peers)].seconds))
    }
    results |= {name: Result(math.inf, 0.0) for name in baselines}
    for _ in range(repeats):
        for name, call in {**calls, **baselines}.items():
            if name not in too_slow:
                results[name].seconds = min(results[name].seconds, time_one_round(call))
    return results


def _warm_up(call: Callable[[], Any], compute_error: Callable[[Any], float]) -> Result:
    wait_until_idle()
    result, seconds = time_call(call)
    return Result(seconds, compute_error(result))
