"""The protocol by which all the summaries of a pass share their collectives.

A merge is a generator that yields exchanges and is sent their results. Merges advance in lockstep,
earliest phase first, so a pass has at most one exchange in each phase, however many summaries it
has. Every rank must yield the same phases, with arrays of the same shapes.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices import Device
from dmlstats.devices.arrays import download_arrays, get_namespace, get_shape
from dmlstats.devices.columns import Array


class Phase(IntEnum):
    GATHER = 0
    INTERMEDIATE_SUM = 1
    FINAL_SUM = 2


class Exchange(NamedTuple):
    """Objects to gather or arrays to sum. The reply has one result for each item."""

    phase: Phase
    items: Sequence[Any]


type Merge[T] = Generator[Exchange, Sequence[Any], T]


class Reducer:
    """Combines values across ranks. This base class has one rank.

    With `downloads`, final sums are copied to the host. Otherwise they stay on their device.
    """

    rank = 0
    size = 1
    # After `select_transport`, this rank's GPU if all ranks sum through NCCL.
    nccl_gpu: Device | None = None

    def __init__(self, downloads: bool = True) -> None:
        self._downloads = downloads

    def select_transport(self, device: Device | None) -> None:
        """Tell the reducer, on every rank before a merge, which device works on the rank's data."""

    def allgather[T](self, item: T) -> Merge[list[T]]:
        """Return every rank's picklable host object, in rank order."""
        return [item] if self.size == 1 else (yield Exchange(Phase.GATHER, [item]))[0]

    def allreduce_intermediate(self, *arrays: Array) -> Merge[Sequence[Array]]:
        """Return each array's sum over the ranks, on the device that holds the array."""
        return arrays if self.size == 1 else (yield Exchange(Phase.INTERMEDIATE_SUM, arrays))

    def allreduce_sum(self, *arrays: Array) -> Merge[Sequence[Array]]:
        """Return each array's or number's sum over the ranks. This is a merge's last exchange."""
        return (yield Exchange(Phase.FINAL_SUM, arrays)) if self._downloads else arrays

    def contribute_once(self, array: Array) -> Array:
        """Return a term whose sum over the ranks is `array`, which every rank has."""
        return array if self.rank == 0 else get_namespace(array).zeros(get_shape(array))

    def contribute_row(self, array: Array) -> Array:
        """Return a term whose sum over the ranks stacks their arrays in rank order."""
        if self.size == 1:
            return array[None]
        rows = get_namespace(array).zeros((self.size, *array.shape))
        rows[self.rank] = array
        return rows

    def run_merge[T](self, merge: Merge[T]) -> T:
        """Run a merge to its end. NaN and infinity propagate without warnings."""
        reply: Any = None
        with np.errstate(all="ignore"):
            while True:
                try:
                    exchange = merge.send(reply)
                except StopIteration as stop:
                    return stop.value
                reply = self._perform_exchange(exchange)

    def _perform_exchange(self, exchange: Exchange) -> Sequence[Any]:
        return download_arrays(exchange.items)


LOCAL_REDUCER = Reducer(downloads=False)
HOST_REDUCER = Reducer()


def run_in_lockstep[M](
    generators: Iterable[Generator[M, Any, Any]],
    run_round: Callable[[dict[int, M]], Generator[M, Any, dict[int, Any]]],
) -> Generator[M, Any, list[Any]]:
    """Advance `generators` together, and return all their results.

    `run_round` gets their pending messages by index, and returns replies by index. A generator
    that gets no reply stays pending.
    """
    running = list(generators)
    results: list[Any] = [None] * len(running)
    replies: dict[int, Any] = dict.fromkeys(range(len(running)))
    pending: dict[int, M] = {}
    while True:
        for index, reply in replies.items():
            try:
                pending[index] = running[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
                pending.pop(index, None)
        if not pending:
            return results
        replies = yield from run_round(pending)


def merge_in_lockstep(merges: Iterable[Merge[Any]]) -> Merge[list[Any]]:
    """Advance merges through shared exchanges, and return all their results."""
    return run_in_lockstep(merges, _exchange_earliest_phase)


def _exchange_earliest_phase(pending: dict[int, Exchange]) -> Merge[dict[int, Any]]:
    phase = min(exchange.phase for exchange in pending.values())
    ready = {i: exchange.items for i, exchange in pending.items() if exchange.phase == phase}
    values = iter((yield Exchange(phase, [item for items in ready.values() for item in items])))
    return {index: list(islice(values, len(items))) for index, items in ready.items()}
