"""A rank's access to the persisted partitions that it owns."""

import asyncio
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from dask.core import flatten
from dask.typing import Key

from dmlstats._dask_internals import get_unspilled_data
from dmlstats._engine.core.checkpoints import CheckpointStore
from dmlstats.collectives import RankLostError
from dmlstats.collectives.gang import get_worker_rank

_FETCH_ATTEMPTS = 3
# Even a small fetch takes milliseconds, so each one prefetches the following partitions.
_PREFETCH_BYTES, _MAX_PREFETCHED_KEYS = 2**26, 4096


def map_nested(function: Callable[[Any], Any], item: Any) -> Any:
    """Return `function(item)`, or for lists of any depth, such lists of the results."""
    return (
        [map_nested(function, element) for element in item]
        if type(item) is list
        else function(item)
    )


class WorkerPartitions:
    """The partitions of one rank. Any of the rank's threads may use it, until the rank returns.

    Attributes
    ----------
    owners : list of int
        The rank that owns each partition.
    indices : list of int
        This rank's partitions, in order.
    checkpoint_store : CheckpointStore
        On rank 0, it has the checkpoints of the launches that lost a worker.
    """

    def __init__(
        self,
        max_key_bytes: int,
        unresponsive: list[str],
        owners: list[int],
        keys: Mapping[int, Any],
        checkpoints: Mapping[str, bytes],
    ) -> None:
        self._unresponsive = set(unresponsive)
        self.owners = owners
        self.indices = list(keys)
        self._keys = keys
        self._prefetch_count = min(_PREFETCH_BYTES // max(max_key_bytes, 1), _MAX_PREFETCHED_KEYS)
        self._rank = get_worker_rank()
        self.checkpoint_store = CheckpointStore(checkpoints, self._rank.save_checkpoint)

    def load(self, index: int) -> Any:
        """Return one of this rank's partitions, with its futures replaced by their values.

        They come from memory, disk or another worker, and must not be written to. Drop them before
        loading more, so that the worker can spill them. This raises if the ranks have been aborted.
        """
        self._rank.communicator.raise_if_aborted()
        keys = self._keys[index]
        with suppress(KeyError):
            return map_nested(get_unspilled_data(self._rank.worker).__getitem__, keys)
        # Shielded: a canceled fetch would leave a replica that the scheduler does not track.
        fetch = self._rank.links.submit(lambda: asyncio.shield(self._retrieve(index)))
        return map_nested(fetch.result().__getitem__, keys)

    def store_on_worker(self, value: object) -> Any:
        """Store `value` on this worker, and return a handle to it.

        In the rank's result, the handle reaches the caller as a `distributed.Future`. The value
        has no lineage, and is dropped with that future, or at once if the launch fails.
        """
        return self._rank.store_on_worker(value)

    async def _retrieve(self, index: int) -> dict[Key, Any]:
        worker, keys = self._rank.worker, list(flatten([self._keys[index]]))
        values: dict[Key, Any] = {}
        for _ in range(_FETCH_ATTEMPTS):
            # Fetched values become ordinary replicas: later passes find them, and they can spill.
            if missing := [key for key in keys if key not in values and key not in worker.data]:
                missing += [key for key in self._iterate_next_keys(index) if key not in worker.data]
                holders = await worker.scheduler.who_has(keys=missing)
                await worker.gather(
                    {key: list(set(holders[key]) - self._unresponsive) for key in holders}
                )
            # Read before the next await, during which the memory manager may drop a replica.
            values |= {key: worker.data[key] for key in keys if key in worker.data}
            if fetched := [key for key in missing if key in worker.data]:
                await worker.scheduler.add_keys(worker=worker.address, keys=fetched)
            if values.keys() >= set(keys):
                return values
        lost_key = next(key for key in keys if key not in values)
        raise RankLostError(f"no reachable worker holds partition {lost_key!r}.")

    def _iterate_next_keys(self, index: int) -> Iterator[Key]:
        next_keys = map(self._keys.get, self.indices[bisect(self.indices, index) :])
        return islice(flatten(next_keys), self._prefetch_count)
