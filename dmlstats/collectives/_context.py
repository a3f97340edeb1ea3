"""The calling thread's communicator and Dask worker, and a single rank in this process."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dmlstats.collectives._communicator import Communicator
from dmlstats.collectives._host_transport import HostTransport, Links
from dmlstats.collectives._packing import RETURN

_current: ContextVar[Communicator] = ContextVar("communicator")


def current() -> Communicator:
    """Return the calling rank's communicator.

    Raises
    ------
    RuntimeError
        Outside a rank. That includes threads that a rank starts: pass them the communicator.
    """
    if not inside_rank():
        raise RuntimeError("current() was called outside a rank. Start the function with opg.run.")
    return _current.get()


def inside_rank() -> bool:
    """Return whether the calling thread is running a rank's function."""
    return _current.get(None) is not None


def get_current_worker() -> Any:
    """Return the Dask worker whose task this thread is running, or None."""
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None


def run_as_rank[T](communicator: Communicator, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` with `current()` set, then wait until every rank has returned."""
    token = _current.set(communicator)
    try:
        result = function(*args)
    finally:
        _current.reset(token)
    # Match the return like a collective, so that no peer blocks in a call that this rank omitted.
    communicator._start_barrier(RETURN).wait()
    return result


def single_rank_communicator() -> Communicator:
    """Return the communicator of a rank without peers. It needs no cluster and no thread."""
    return Communicator(HostTransport(Links(), rank=0, size=1), rank=0, size=1, local_rank=0)


def run_single_rank[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, called in this thread as rank 0 of 1.

    Examples
    --------
    >>> from dmlstats.collectives import current
    >>> run_single_rank(current)
    Communicator(rank=0, size=1, local_rank=0)
    """
    return run_as_rank(single_rank_communicator(), function, *args)
