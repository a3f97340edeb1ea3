"""Arrays that a rank updates in place, on their device, on the host or in a mapped file."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO

import dask
import numpy as np

from dmlstats._engine.core.resources import MemoryBudget, get_current_worker
from dmlstats.devices import Device, cpu_device
from dmlstats.devices.columns import Array

# The fraction of the spare memory, when the first group is added, that groups may take.
SPARE_MEMORY_FRACTION = 0.5
_ALIGNMENT = 64


@dataclass
class _Group:
    """`arrays` are in memory. `regions` locate the others within the group's range of the file."""

    arrays: dict[str, Array]
    is_on_device: bool = False
    file_range: tuple[int, int] = (0, 0)
    regions: dict[str, tuple[tuple[int, ...], np.dtype, int]] = field(default_factory=dict)


class SpillableArrays:
    """Groups of named C-contiguous arrays. Those that exceed the memory budget spill.

    The file has no name, so that not even a killed process leaves it behind. A group is mapped only
    while it is in use, since Dask counts mapped pages against a worker's memory limit.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._budget = MemoryBudget(SPARE_MEMORY_FRACTION)
        self._groups: list[_Group] = []
        self._file: IO[bytes] | None = None

    def add(self, arrays: dict[str, Array]) -> None:
        """Take ownership of arrays on the device."""
        device, nbytes = self._device, sum(array.nbytes for array in arrays.values())
        if self._budget.reserve(device, nbytes):
            self._groups.append(_Group(arrays, is_on_device=True))
            return
        arrays = {name: device.to_host(array) for name, array in arrays.items()}
        fits_on_host = device.type != "cpu" and self._budget.reserve(cpu_device(), nbytes)
        self._groups.append(_Group(arrays) if fits_on_host else self._write_to_file(arrays))

    def __iter__(self) -> Iterator[dict[str, Array]]:
        """Yield each group on the device. Changes and new entries are kept if the loop goes on."""
        device = self._device
        for group in self._groups:
            if group.is_on_device:
                yield group.arrays
                continue
            stored = self._map_regions(group) | group.arrays
            arrays = {name: device.to_device(array) for name, array in stored.items()}
            yield arrays
            for name, array in arrays.items():
                if name not in stored or stored[name].shape != array.shape:
                    group.arrays[name] = device.to_host(array)
                elif array is not stored[name]:
                    device.copy(array, stored[name])
            arrays.clear()  # The caller's loop variable would keep the pages mapped.
            stored.clear()

    def close(self) -> None:
        """Free the arrays now, since a traceback may refer to this object."""
        for group in self._groups:
            group.arrays.clear()
        if self._file is not None:
            self._file.close()

    def _write_to_file(self, arrays: dict[str, np.ndarray]) -> _Group:
        if self._file is None:
            directory = dask.config.get("temporary-directory", None)
            directory = getattr(get_current_worker(), "local_directory", directory)
            self._file = TemporaryFile(prefix="dmlstats-state-", dir=directory)  # noqa: SIM115
        file, regions = self._file, {}
        file.write(bytes(-file.seek(0, os.SEEK_END) % mmap.ALLOCATIONGRANULARITY))
        start = file.tell()
        for name, array in arrays.items():
            regions[name] = array.shape, array.dtype, file.tell() - start
            file.write(array.reshape(-1).data)  # A full disk raises here, unlike in a mapping.
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        return _Group({}, False, (start, file.tell() - start), regions)

    def _map_regions(self, group: _Group) -> dict[str, np.ndarray]:
        if not group.regions:
            return {}
        assert self._file is not None
        start, length = group.file_range
        mapping = mmap.mmap(self._file.fileno(), length, offset=start)
        return {
            name: np.ndarray(shape, dtype, mapping, offset)
            for name, (shape, dtype, offset) in group.regions.items()
        }
