"""The transformed blocks that one process caches between the passes of an iterative fit."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from dmlstats._engine.core.algorithm import CacheMarker, Request
from dmlstats._engine.core.resources import MemoryBudget
from dmlstats._summaries.core.block import Block
from dmlstats.devices import Device
from dmlstats.devices.csr_view import SparsePanel

_SPARE_MEMORY_FRACTION = 0.5
# About 40 float64 vectors: a wide solver's iterates, history and summaries. They are allocated
# after the first pass has filled the cache, and are negligible below `_MIN_WIDE_COLUMN_COUNT`.
_SOLVER_BYTES_PER_COLUMN, _MIN_WIDE_COLUMN_COUNT = 320, 2**14


@dataclass
class _Entry:
    block: Block
    nbytes: int
    marker: CacheMarker
    last_pass: int


class BlockCache:
    """Caches blocks within a budget, which only idle blocks are evicted to meet.

    Each pass reads the blocks in the same order, so evicting the least recently used block would
    evict each one just before its next use. A block is idle if it has been unused for more passes
    than its marker has ever skipped. If none is idle, a new block is not cached.

    `layouts` and `row_counts` are what else a pass needs, to run without reading the partitions.
    """

    def __init__(self) -> None:
        self.layouts: dict[Hashable, Any] = {}
        self.row_counts: dict[Hashable, Any] = {}
        self._entries: dict[Hashable, _Entry] = {}
        self._budget = MemoryBudget(_SPARE_MEMORY_FRACTION)
        self._lock = threading.Lock()
        self._pass_index = 0
        self._last_passes: dict[CacheMarker, int] = {}
        self._max_skipped_passes: Counter[CacheMarker] = Counter()
        self._idle_keys: dict[Device, Iterator[Hashable]] = {}

    def start_pass(self, requests: list[Request]) -> None:
        """Record the markers that `requests` use, and leave memory for their solvers' vectors."""
        column_count = max((request.column_count for request in requests), default=0)
        if column_count >= _MIN_WIDE_COLUMN_COUNT:
            solver_bytes = _SOLVER_BYTES_PER_COLUMN * column_count
            self._budget.headroom_bytes = max(self._budget.headroom_bytes, solver_bytes)
        self._pass_index += 1
        self._idle_keys = {}
        for marker in {t for r in requests for t in r.transforms if isinstance(t, CacheMarker)}:
            skipped_count = self._pass_index - self._last_passes.get(marker, self._pass_index) - 1
            if skipped_count > 0 and skipped_count > self._max_skipped_passes[marker]:
                self._max_skipped_passes[marker] = skipped_count
            self._last_passes[marker] = self._pass_index

    def get_block(self, key: Hashable, marker: CacheMarker, create: Callable[[], Block]) -> Block:
        """Return the block at `marker`. If it is missing, create it, and cache it if it fits."""
        if entry := self._entries.get((key, marker)):
            entry.last_pass = self._pass_index
            return entry.block
        block = create()
        if marker.convert is None:
            nbytes = _count_bytes(block)
        else:
            nbytes = block.X.n_rows * block.X.n_columns * block.dtype.itemsize
        if not self._reserve(block.device, nbytes):
            return block
        if marker.convert is not None:
            source, block = block, marker.convert(block)
            if block is source:
                self._budget.release(block.device, nbytes)
                return block
        self._entries[key, marker] = _Entry(block, nbytes, marker, self._pass_index)
        return block

    def _reserve(self, device: Device, nbytes: int) -> bool:
        with self._lock:
            idle_keys = self._idle_keys.setdefault(device, self._iterate_idle_keys(device))
            while not self._budget.reserve(device, nbytes):
                if (key := next(idle_keys, None)) is None:
                    return False
                self._budget.release(device, self._entries.pop(key).nbytes)
            return True

    def _iterate_idle_keys(self, device: Device) -> Iterator[Hashable]:
        """Yield the keys of the idle blocks on `device`, oldest first."""
        for key, entry in self._entries.copy().items():
            # If this pass uses the marker, it may still reach the block.
            is_live = self._last_passes[entry.marker] == self._pass_index
            skipped_count = self._pass_index - entry.last_pass - is_live
            if (
                skipped_count > self._max_skipped_passes[entry.marker]
                and entry.block.device is device
            ):
                yield key


def _count_bytes(block: Block) -> int:
    """Return the size of `block`. Views count in full, since they stop a partition's spilling."""
    arrays = [block.weights, *(array for key in block.keys for array in (key.codes, key.values))]
    for panel in block.columns.panels:
        if isinstance(panel, SparsePanel):
            stored = panel.stored_slice
            arrays += [panel.values[stored], panel.indices[stored], panel.starts]
        else:
            arrays.append(panel)
    return sum(getattr(array, "nbytes", 0) for array in arrays)
