"""Flush-to-zero mode, for the calling thread and for the pool threads that run its jobs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ALL_BITS, _NO_BITS = -1, 0


class _ThreadState(threading.local):
    is_flushing = False


_state = _ThreadState()


def flush_denormals() -> AbstractContextManager[None]:
    """Return a context in which the CPU treats denormal numbers as zero.

    Some processors take a hundred times longer for an operation on a nonzero number below 2.2e-308,
    or below 1.2e-38 in float32. The mode applies to all code on the calling thread, and to the jobs
    that it gives to dmlstats's threads. Each thread's previous mode is restored afterward.

    It does not reach Dask's workers or a GPU, and has no effect on processors other than x86-64 and
    AArch64. A thread that other code starts inside the context inherits the mode permanently.

    Examples
    --------
    >>> smallest_normal = 2.0**-1022
    >>> with flush_denormals():
    ...     half = smallest_normal / 2
    >>> half, smallest_normal / 2
    (0.0, 1.1125369292536007e-308)
    """
    return _set_flushing(True)


@contextmanager
def _set_flushing(is_flushing: bool) -> Iterator[None]:
    # Numba is slow to import.
    from dmlstats.devices.cpu.codegen.float_control import exchange_flush_bits

    was_flushing = _state.is_flushing
    previous_bits = exchange_flush_bits(_ALL_BITS if is_flushing else _NO_BITS)
    try:
        _state.is_flushing = is_flushing
        yield
    finally:
        _state.is_flushing = was_flushing
        exchange_flush_bits(previous_bits)


def submit_in_current_mode[T](
    pool: Executor, function: Callable[..., T], *arguments: Any
) -> Future[T]:
    """Submit a job that flushes denormal numbers if the calling thread does."""
    if not _state.is_flushing:
        return pool.submit(function, *arguments)
    with _set_flushing(False):  # The pool may start a thread, which would inherit the mode.
        return pool.submit(_call_with_flushing, function, *arguments)


def _call_with_flushing[T](function: Callable[..., T], *arguments: Any) -> T:
    with flush_denormals():
        return function(*arguments)
