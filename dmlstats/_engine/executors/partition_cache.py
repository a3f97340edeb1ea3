"""The cache that holds lazy input in memory during a fit of several passes, if it fits."""

import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from dask.sizeof import sizeof

from dmlstats._dask_internals import get_meta, is_expensive_to_compute
from dmlstats._engine.core.algorithm import Request
from dmlstats._engine.core.progress import get_current_progress
from dmlstats._engine.core.resources import (
    get_cluster_spare_memory,
    get_default_client,
    get_spare_memory,
)
from dmlstats._engine.graph.alignment import AlignedTables, Lengths, get_lengths
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.inputs.table_types import get_known_row_count, is_dask_array, is_sparse
from dmlstats.devices import Device, cpu_device, device_of

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.1
# A view is copied if its base array is larger by more than this factor.
_MAX_BASE_RATIO = 1.25
# How long workers may take to report that memory was freed.
_REPORT_DELAY_SECONDS = 3.0

# For each client's last cache: when it was released, its bytes, and the spare bytes before it.
_last_releases: WeakKeyDictionary[Any, tuple[float, int, int]] = WeakKeyDictionary()
# The estimated bytes of each cache that is being filled. Fits in several threads have all seen the
# same spare memory, so they share it.
_estimated_sizes: dict[object, float] = {}


class _TooLargeError(Exception):
    """The input will not fit. Only an exception from a callback stops a local scheduler."""


class PartitionCache:
    """Holds the columns that `selections` use, if they fit in half of the spare memory.

    `partitions` has a list of the tables' partitions, or its future, for each partition index.
    It is empty until the cache is full, and again after `close`.
    """

    def __init__(
        self, tables: AlignedTables, selections: Sequence[Selection], is_enabled: bool = True
    ) -> None:
        self.partitions: list[Any] = []
        self._tables, self._selections, self._is_enabled = tables, selections, is_enabled
        self._client = get_default_client()
        self._counts_rows = False
        self._spare_bytes = self._read_bytes = self._read_count = 0

    def fill_if_useful(self, requests: list[Request]) -> bool:
        """Try to fill the cache, once, if further passes will follow. Return whether it is full.

        Input that is only read from files streams, unless a request has `uses_cache`.
        """
        is_multipass = any(request.is_multipass for request in requests)
        if self._is_enabled and (
            any(request.uses_cache for request in requests)
            or (is_multipass and any(map(is_expensive_to_compute, self._tables)))
        ):
            self._is_enabled, tables = False, self._tables
            self._counts_rows = any(request.needs_row_offsets for request in requests)
            self._fill()
            needs_count = self.partitions and len(tables) > 1 and not tables.are_lengths_known
            if needs_count and not tables.verify_lengths(self._count_rows(), self._selections):
                self.close()
                self._fill()
        return bool(self.partitions)

    def _fill(self) -> None:
        """Read all partitions, or give up as soon as their sizes show that they will not fit.

        If the pass must count the rows first, this read goes on instead, and keeps only lengths.
        """
        X, client = self._tables[0], self._client
        device = device_of(get_meta(X)) if is_dask_array(X) else cpu_device()
        self._spare_bytes, self._read_bytes, self._read_count = self._get_spare_bytes(device), 0, 0
        has_known_size = is_dask_array(X) and not is_sparse(X) and get_known_row_count(X)
        if has_known_size and X.nbytes > self._spare_bytes // 2:
            return
        partitions = self._tables.map_partitions(_detach_views, "cache", self._selections)
        get_current_progress().start_pass([], len(partitions.keys))
        counts_rows = self._counts_rows and not self._tables.are_lengths_known
        try:
            if client is None:
                self._compute_locally(partitions, counts_rows)
            else:
                partitions = partitions.fuse_tasks()
                self.partitions += client.get(partitions.graph, partitions.keys, sync=False)
                self._wait_for_futures()
        except _TooLargeError:
            if counts_rows:
                self._tables.verify_lengths(self._count_rows(releases=True), self._selections)
            self.close()
        finally:
            _estimated_sizes.pop(self, None)

    def _compute_locally(self, partitions: LazyPartitions, counts_rows: bool) -> None:
        results, is_too_large = list[list[Any]](), False

        def add_result(result: list[Any]) -> None:
            nonlocal is_too_large
            results.append(result)
            try:
                if is_too_large:
                    get_current_progress().done += 1
                else:
                    self._add_size(sizeof(result))
            except _TooLargeError:
                if not counts_rows:
                    raise
                is_too_large = True
            while is_too_large and results:  # In place, since the scheduler holds the results.
                result = results.pop()
                result[:] = [np.empty((length, 0)) for length in get_lengths(*result)]

        self.partitions += partitions.compute_locally(add_result)
        if is_too_large:
            raise _TooLargeError

    def _get_spare_bytes(self, device: Device) -> int:
        if (client := self._client) is None:
            return get_spare_memory(device)
        if not client.nthreads():
            client.submit(int, pure=False).result()  # Wakes an adaptive cluster, and waits for it.
        spare_bytes = get_cluster_spare_memory(client, device)
        release_time, released_bytes, previous_bytes = _last_releases.get(client, (-np.inf, 0, 0))
        if time.monotonic() - release_time > _REPORT_DELAY_SECONDS:
            return spare_bytes
        # The workers' last reports still count the released cache.
        return max(spare_bytes, min(spare_bytes + released_bytes, previous_bytes))

    def _add_size(self, nbytes: int, partition_count: int = 1) -> None:
        self._read_bytes += nbytes
        self._read_count += partition_count
        get_current_progress().done = self._read_count
        # Half of what the rest seems to need, since the first partitions may be the large ones.
        unread_ratio = self._tables.partition_count / self._read_count - 1
        _estimated_sizes[self] = self._read_bytes * (1 + unread_ratio / 2)
        if sum(list(_estimated_sizes.values())) > self._spare_bytes // 2:
            del _estimated_sizes[self]
            raise _TooLargeError

    def _wait_for_futures(self) -> None:
        """Measure the partitions as they finish. A failed one raises when it is first used."""
        futures, interval = self.partitions, _MIN_POLL_SECONDS
        while futures:
            time.sleep(interval)
            interval = min(1.1 * interval, _MAX_POLL_SECONDS)
            statuses = [(future, future.status) for future in futures]
            if any(status in ("error", "cancelled") for _, status in statuses):
                return
            if keys := [future.key for future, status in statuses if status == "finished"]:
                self._add_size(sum(self._client.nbytes(keys, summary=False).values()), len(keys))
            futures = [future for future, status in statuses if status != "finished"]

    def _count_rows(self, releases: bool = False) -> list[Lengths]:
        """With `releases`, a cluster frees each partition as soon as it has been counted."""
        if self._client is None:
            return list(map(_get_partition_lengths, self.partitions))
        counts = self._client.map(_get_partition_lengths, self.partitions, priority=1)
        try:
            if releases:
                self.close()
            return self._client.gather(counts)
        finally:
            for future in counts:  # After Ctrl-C, a traceback would keep them running.
                future.release()

    def close(self) -> None:
        """Release the partitions, which a traceback would otherwise hold in a notebook."""
        if self._client is not None and self.partitions:
            for future in self.partitions:
                future.release()
            _last_releases[self._client] = time.monotonic(), self._read_bytes, self._spare_bytes
        self.partitions.clear()


def _get_partition_lengths(partitions: list[Any]) -> Lengths:
    return get_lengths(*partitions)


def _detach_views(_: int, *partitions: Any) -> list[Any]:
    return [item.copy() if _has_large_base(item) else item for item in partitions]


def _has_large_base(partition: Any) -> bool:
    """Return whether a partition is a view, such as a few columns, of a much larger array."""
    if isinstance(partition, pd.DataFrame):
        columns = [partition.iloc[:, j] for j in np.flatnonzero(~partition.dtypes.duplicated())]
    else:
        columns = [partition] if isinstance(partition, pd.Series | np.ndarray) else []
    bases = (np.asarray(column).base for column in columns if isinstance(column.dtype, np.dtype))
    max_bytes = max((base.nbytes for base in bases if type(base) is np.ndarray), default=0)
    return max_bytes > _MAX_BASE_RATIO * sizeof(partition)
