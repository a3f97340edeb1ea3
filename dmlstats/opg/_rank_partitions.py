"""A rank's partitions of the collections that were passed to `opg.run`, and their devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlstats._engine.core.resources import select_working_device
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.column_selection import get_partition_length
from dmlstats._settings import get_setting
from dmlstats.collectives import current
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import Array, is_column_major


class PartitionStore:
    """The partitions of the only rank. On a cluster, `WorkerPartitions` has the same members."""

    def __init__(self, partitions: list[list[Any]]) -> None:
        self.owners, self.indices = [0] * len(partitions), list(range(len(partitions)))
        self._partitions = partitions

    def load(self, index: int) -> Any:
        return self._partitions[index]

    def store_on_worker(self, value: object) -> Any:
        return value


class TableLocation(NamedTuple):
    """The location of a table in a launch: a range of partitions, and its index within each."""

    reader: BlockReader
    partitions: range
    part: int
    lengths: list[int] | None


@dataclass(frozen=True)
class LocalTable(Sequence[Array]):
    """One rank's partitions of one table, as read-only two-dimensional float arrays.

    Each is loaded, and converted if necessary, on each access, and is not cached, so a table may
    be larger than memory. `owners` and `lengths` cover all ranks, and `indices` only this one.

    GPU arrays have no read-only flag. With `copy_gpu_parts`, each access returns a copy of one.
    """

    store: PartitionStore
    location: TableLocation
    owners: list[int]
    indices: list[int]
    lengths: Sequence[int] = ()
    is_column_major: bool = False
    copy_gpu_parts: bool = False

    @classmethod
    def from_location(cls, store: PartitionStore, location: TableLocation) -> LocalTable:
        first, stop = location.partitions.start, location.partitions.stop
        indices = [index - first for index in store.indices if first <= index < stop]
        return cls(store, location, store.owners[first:stop], indices)

    @property
    def device(self) -> Device:
        """The device of this rank's first part, which must exist."""
        part = self._load_partition(self.indices[0])
        return device_of(part[0] if isinstance(part, list) else part)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, local_index: int | slice) -> Any:
        if isinstance(local_index, slice):
            return replace(self, indices=self.indices[local_index])
        index = self.indices[local_index]
        selection = self.location.reader.X
        arrays = selection.take([self._load_partition(index)], index)
        part = self._concatenate_columns(
            selection.convert(arrays, slice(None), index).panels
        ).view()
        if len(part) != self.lengths[index]:
            raise ValueError(
                f"partition {index} has {len(part)} rows, but its collection states "
                f"{self.lengths[index]}. Call compute_chunk_sizes() on it."
            )
        if isinstance(part, np.ndarray):
            part.flags.writeable = False
        return part

    def _load_partition(self, index: int) -> Any:
        return self.store.load(self.location.partitions[index])[self.location.part]

    def _concatenate_columns(self, panels: Sequence[Array]) -> Array:
        first, reader = panels[0], self.location.reader
        has_layout = _detect_column_major(first) in (None, self.is_column_major)
        must_copy = self.copy_gpu_parts and not isinstance(first, np.ndarray)
        if len(panels) == 1 and first.dtype == reader.dtype and has_layout and not must_copy:
            return first
        order = "F" if self.is_column_major else "C"
        part, start = (
            device_of(first).allocate((len(first), reader.X.n_columns), reader.dtype, order),
            0,
        )
        for panel in panels:
            part[:, start : start + panel.shape[1]] = panel
            start += panel.shape[1]
        return part

    def _inspect_partitions(self) -> tuple[dict[int, int], dict[int, bool]]:
        """Return the lengths that are not stated, and the layout of the first part that has one."""
        unknown = self.indices if self.location.lengths is None else []
        lengths = {index: get_partition_length(self._load_partition(index)) for index in unknown}
        for index in self.indices if self.location.reader.X.n_columns > 1 else []:
            if (layout := _detect_column_major(self._load_partition(index))) is not None:
                return lengths, {index: layout}
        return lengths, {}


def _detect_column_major(part: Any) -> bool | None:
    """Return whether `part` is column-major, or None if both layouts are the same for its shape."""
    part = part[0] if isinstance(part, list) else part
    if isinstance(part, pd.DataFrame):
        return True
    return None if min(part.shape) < 2 else is_column_major(part)


class RankDevices(NamedTuple):
    """The device of the rank's first collection, and the caller's `dmlstats.device` setting."""

    storage_device: Device
    device_setting: str


_current_devices: ContextVar[RankDevices] = ContextVar("rank devices")


def get_rank_devices() -> RankDevices:
    return _current_devices.get(None) or RankDevices(cpu_device(), get_setting("device"))


@contextmanager
def activate_rank_device(tables: Sequence[LocalTable], device_setting: str) -> Iterator[None]:
    """Activate the GPU that holds or will process the data.

    `device_setting` is the caller's, since a worker has a separate configuration.
    """
    storage_device = next((table.device for table in tables if len(table)), cpu_device())
    token = _current_devices.set(RankDevices(storage_device, device_setting))
    try:
        with (
            select_working_device(storage_device, device_setting)
            if storage_device.type == "cpu"
            else storage_device
        ).activate():
            yield
    finally:
        _current_devices.reset(token)


class MisalignedLengths(NamedTuple):
    """A rank's result when tables with equal row counts have different partition lengths."""

    lengths: list[list[int]]


def call_with_local_tables(
    function: Callable[[list[LocalTable], PartitionStore], Any],
    locations: list[TableLocation],
    store: PartitionStore,
) -> Any:
    """Exchange the partitions' lengths and layouts between the ranks, then call `function`.

    This small exchange saves the client a round trip to count rows.
    """
    tables = [LocalTable.from_location(store, location) for location in locations]
    reports = current().allgather_object([table._inspect_partitions() for table in tables]).wait()
    for table_index, table_reports in enumerate(zip(*reports, strict=True)):
        counts = {index: n for lengths, _ in table_reports for index, n in lengths.items()}
        layouts = {index: layout for _, first in table_reports for index, layout in first.items()}
        tables[table_index] = replace(
            tables[table_index],
            lengths=locations[table_index].lengths or [counts[i] for i in range(len(counts))],
            is_column_major=bool(layouts) and layouts[min(layouts)],
        )
    lengths_by_table = [list(table.lengths) for table in tables]
    if len(set(map(tuple, lengths_by_table))) > len(set(map(sum, lengths_by_table))):
        return MisalignedLengths(lengths_by_table)
    return function(tables, store)
