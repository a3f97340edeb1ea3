"""What a program of `LazyState.run_on_ranks` can use on each rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._engine.core.progress import Progress
from dmlstats._summaries.core.reducer import Reducer
from dmlstats.collectives import Communicator
from dmlstats.collectives._host_transport import SMALL_BYTES, ArraysByRank
from dmlstats.devices.arrays import download_arrays, get_namespace
from dmlstats.devices.columns import Array

# Returns the arrays of one block's state, from memory or disk. They must not be written to.
type PartLoader = Callable[[], dict[str, Array]]


@dataclass(frozen=True)
class RankContext:
    """One rank's share of the state, and its collectives, which all ranks must call in one order.

    `parts` are in no particular order, and may have no rows. `comm` is None outside a cluster. Only
    rank 0 may use `checkpoint`, which outlives a lost worker.
    """

    parts: Sequence[PartLoader]
    thread_count: int
    reducer: Reducer
    comm: Communicator | None
    progress: Progress
    checkpoint: Checkpoint

    @property
    def rank(self) -> int:
        return self.reducer.rank

    @property
    def size(self) -> int:
        return self.reducer.size

    def allreduce(self, array: Array) -> Array:
        """Return a float64 array's sum over the ranks, on the device that holds it."""
        if self.size == 1:
            return array
        if self.reducer.nccl_gpu is None and array.nbytes * self.size <= SMALL_BYTES:
            (terms,) = download_arrays([array])
            return get_namespace(array).asarray(self.allgather_array(terms).sum(axis=0))
        return self.reducer.run_merge(self.reducer.allreduce_intermediate(array))[0]

    def exchange(self, outgoing: ArraysByRank, incoming: ArraysByRank) -> None:
        """Send a host array to each other rank, and receive one. See `Links.exchange`."""
        if self.comm is not None:
            self.comm._transport.links.exchange(outgoing, incoming)

    def allgather_array(self, array: np.ndarray) -> np.ndarray:
        """Return every rank's small host array of one shape and dtype, stacked in rank order."""
        arrays = np.repeat(array[None], self.size, axis=0)
        self.exchange([arrays[self.rank]] * self.size, arrays)
        return arrays

    def allgather[T](self, item: T) -> list[T]:
        """Return every rank's picklable host object, in rank order."""
        return self.reducer.run_merge(self.reducer.allgather(item))

    def report_progress(self, loss: float | None = None, done: int = 0, total: int = 1) -> None:
        """Show that `done` of `total` iterations are complete. Raise if the fit was canceled."""
        if self.comm is not None:
            self.comm.raise_if_aborted()
        progress = self.progress
        progress.unit, progress.total, progress.loss = "iterations", total, loss
        progress.done = done if self.rank == 0 else 0  # The bar adds up the ranks.


# Runs on every rank. The result of rank 0 is the reply to the request. A search goes on after a
# `ValueError`, so a rank may raise one only if all ranks do, or after its last collective.
type RankProgram = Callable[[RankContext], Any]
