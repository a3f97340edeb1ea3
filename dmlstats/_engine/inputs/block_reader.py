"""How one partition of each table becomes blocks, and how a whole table becomes chunks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from dmlstats._engine.core.resources import get_thread_budget, select_working_device
from dmlstats._engine.inputs.column_ops import move_columns
from dmlstats._engine.inputs.column_selection import Selection, get_partition_length
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._summaries.core.block import Block, RowOffset, describe_partition
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats.devices import Device, common_device, cpu_device, device_of
from dmlstats.devices.arrays import prepare_reduction
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import assume
from dmlstats.devices.device import BlockPlan


@dataclass(frozen=True)
class BlockTask:
    """A block that is created by the thread that uses it, because conversion takes time.

    `storage_device` holds the data, and `device` works on `concurrency` blocks at a time. A table
    that is one block because of `is_unsplit` would otherwise have been `chunk_count` blocks.
    """

    rows: slice
    create_block: Callable[[], Block]
    storage_device: Device
    device: Device
    concurrency: int
    chunk_count: int = 1

    @property
    def active_device(self) -> Device:
        """The device to activate: the GPU, if it either holds the data or works on it."""
        return self.device if self.storage_device.type == "cpu" else self.storage_device


@dataclass(frozen=True)
class BlockReader:
    """Selects the features, targets, weights and keys from the tables. It is sent to the tasks.

    `row_offsets`, if a pass needs them, has each partition's first row in the whole table.
    `max_output_width` is the largest `elements_per_row` of a transform. The column `offset` follows
    the targets in a block. With `by_group`, summaries grow with the number of distinct keys.
    With `is_unsplit`, a table in memory is one block. Outputs apply `leading_transforms` to that
    block, and then divide it.
    """

    X: Selection
    y: Selection | None
    weights: Selection | float | None
    dtype: np.dtype
    n_partitions: int = 1
    is_in_memory: bool = True
    keys: tuple[Selection, ...] = ()
    device: str = "auto"
    row_offsets: Mapping[int | None, RowOffset] | None = None
    max_output_width: int = 0
    offset: Selection | None = None
    by_group: bool = False
    is_unsplit: bool = False
    leading_transforms: tuple[Callable[[Block], Block], ...] = ()

    @property
    def selections(self) -> list[Selection]:
        roles = self.X, self.y, self.offset, self.weights, *self.keys
        return [role for role in roles if isinstance(role, Selection)]

    @property
    def n_targets(self) -> int:
        return sum(role.n_columns for role in (self.y, self.offset) if role)

    def with_row_offsets(self, lengths: Mapping[Any, int]) -> BlockReader:
        """Return a reader that sets `Block.row_offset`, given the partitions' lengths by index."""
        indices, total = sorted(lengths), sum(lengths.values())
        starts = accumulate((lengths[index] for index in indices), initial=0)
        offsets = {i: RowOffset(start, total) for i, start in zip(indices, starts, strict=False)}
        return replace(self, row_offsets=offsets)

    def adapt_to_transforms(self, transforms: Sequence[Any]) -> BlockReader:
        """Return a reader for the transforms' `elements_per_row` and `needs_whole_table`."""
        size = max((getattr(item, "elements_per_row", 0) for item in transforms), default=0)
        reader = replace(self, is_unsplit=True) if needs_whole_table(transforms) else self
        return replace(reader, max_output_width=size) if size > self.max_output_width else reader

    def get_task_thread_count(self) -> int:
        """Dask runs partitions concurrently, so a task takes more threads only if they are few."""
        return max(1, get_thread_budget() // self.n_partitions)

    def split_into_blocks(
        self,
        partitions: Sequence[Any],
        index: int | None,
        thread_count: int = 1,
        boundaries: list[int] | None = None,
    ) -> list[BlockTask]:
        """Divide partition `index` of the tables into blocks. There is always at least one."""
        if len(set(lengths := list(map(get_partition_length, partitions)))) > 1:
            raise ValueError(
                f"X and the offset, y or weights have different numbers of rows"
                f"{describe_partition(index)}: {lengths}. Make them columns of X and pass their "
                "names, or give all arguments the same partitions."
            )
        arrays = {id(role): role.take(partitions, index) for role in self.selections}
        numeric_roles = self.selections[: len(self.selections) - len(self.keys)]
        roles = [role for role in numeric_roles if role.n_columns] or self.keys[:1]
        storage_device = common_device({role.origin.role: arrays[id(role)][0] for role in roles})
        # Blocks follow only the stream of their storage device.
        for key_device in {device_of(arrays[id(role)][0]) for role in self.keys}:
            if key_device is not storage_device and key_device.type != "cpu":
                key_device.current_stream().synchronize()
        has_sparse = any(map(is_sparse, arrays[id(self.X)]))
        device = select_working_device(storage_device, "cpu" if has_sparse else self.device)
        plan = device.plan_blocks(thread_count, staged=device is not storage_device)
        boundaries = boundaries or compute_block_boundaries(self, arrays, lengths[0], plan, device)
        is_whole_table = index is None and (self.is_unsplit or len(boundaries) == 2)
        create_block = partial(self._create_block, arrays, index, device, is_whole_table)
        chunk_count = len(boundaries) - 1 if is_whole_table else 1
        settings = storage_device, device, plan.concurrency, chunk_count
        slices = starmap(slice, pairwise([0, boundaries[-1]] if is_whole_table else boundaries))
        return [BlockTask(rows, partial(create_block, rows), *settings) for rows in slices]

    def create_empty_block(self) -> Block:
        arrays = {id(role): [np.empty((0, role.n_columns), self.dtype)] for role in self.selections}
        reader = replace(self, row_offsets=None)
        block = reader._create_block(arrays, None, cpu_device(), False, slice(0, 0))
        return replace(block, row_offset=next(iter((self.row_offsets or {}).values()), None))

    def _create_block(
        self,
        arrays: ArraysByRole,
        index: int | None,
        device: Device,
        is_whole_table: bool,
        rows: slice,
    ) -> Block:
        def read_columns(role: Selection) -> Columns:
            if role.n_columns == 0:
                return Columns((device.allocate((rows.stop - rows.start, 0), self.dtype),))
            return move_columns(role.convert(arrays[id(role)], rows, index), device)

        X, y, weights = read_columns(self.X), read_columns(self.y) if self.y else None, None
        if self.offset is not None:
            offsets = read_columns(self.offset)
            if not assume(np.isfinite(offsets.panels[0])):
                name = self.offset.describe_column(index, 0)
                raise ValueError(f"{name} has missing values, NaN, or infinity. Drop those rows.")
            y = offsets if y is None else y.hstack(offsets)
        if isinstance(self.weights, Selection):
            weights = prepare_reduction(read_columns(self.weights).panels[0][:, 0])
            check_weights(weights, self.weights.describe_column(index, 0))
        elif self.weights is not None:
            weights = device.allocate(X.n_rows, np.float64)
            weights[...] = self.weights
        keys = tuple(
            key if device.holds(key.codes) else replace(key, codes=device.to_device(key.codes))
            for role in self.keys
            for key in role.encode_keys(arrays[id(role)], rows, device)
        )
        row_offset = None
        if self.row_offsets is not None:
            start, total = self.row_offsets[index]
            row_offset = RowOffset(start + rows.start, total)
        origins = self.X.origin, (self.y or self.X).origin
        return Block(
            X, y, weights, self.dtype, self.is_in_memory, index, origins, keys, row_offset,
            rows.start, is_whole_table,
        )  # fmt: skip


def check_weights(weights: Any, name: str) -> None:
    if len(weights) == 0 or assume(((minimum := weights.min()) >= 0) & (weights.max() < np.inf)):
        return
    if np.isnan(minimum := float(minimum)):
        raise ValueError(f"{name} has missing values, NaN. Every row needs a weight.")
    if minimum < 0:
        raise ValueError(
            f"Negative values in {name}, such as {minimum:g}. Weights are frequencies."
        )
    raise ValueError(f"{name} contains infinity. Weights must be finite.")


# The arrays that hold each selection's columns, by the selection's `id`.
type ArraysByRole = dict[int, list[Any]]

# Keeps the work on a p×p summary small compared with the work on its block.
_MIN_ROWS_PER_COLUMN = 16
# Sparse tables get p×p summaries up to about this size.
_MAX_SPARSE_SUMMARY_ELEMENTS = 2**22
# Encoding a raw row takes the time of this many numbers, and with an id, the memory of this many.
_RAW_ROW_TIME, _RAW_ROW_MEMORY = 16, 64
# Slicing each array of a frame takes as long in Python as summing this many elements.
_OVERHEAD_ELEMENTS_PER_ARRAY = 2**15
# Long tables get more blocks than there are cores, so that per-row arrays stay in the CPU's cache.
_CACHE_SIZED_ROWS, _MAX_CACHE_SIZED_BLOCKS = 2**18, 16
# A group's summary costs about as much as eight of its rows. The first rows show the group count.
_MIN_ROWS_PER_GROUP, _GROUP_SAMPLE_ROWS = 16, 1024


def compute_block_boundaries(
    reader: Any, arrays: ArraysByRole, row_count: int, plan: BlockPlan, device: Device
) -> list[int]:
    """Return the first row of each block of a `BlockReader`, and then `row_count`."""
    target_count = concurrency = -(-plan.target_count // reader.n_partitions)
    if device.type == "cpu":
        max_count = _MAX_CACHE_SIZED_BLOCKS // reader.n_partitions
        target_count *= max(1, min(row_count // _CACHE_SIZED_ROWS, max_count) // target_count)
    row_size, overhead = _estimate_costs(reader.selections, arrays[id(reader.X)], row_count)
    useful_count = row_count // (max(plan.min_elements, overhead) // row_size)
    if reader.by_group and min(target_count, useful_count) > 2:
        min_rows = _MIN_ROWS_PER_GROUP * _estimate_group_count(reader.keys, arrays)
        useful_count = min(useful_count, max(2, row_count // min_rows))
    useful_count = 1 << useful_count.bit_length() >> 1  # Powers of two divide evenly among threads.
    row_memory = max(row_size, reader.max_output_width, _RAW_ROW_MEMORY * reader.X.is_raw)
    min_count = -(-row_count * row_memory // plan.max_elements)
    if min_count > target_count:
        block_count = min(concurrency * -(-min_count // concurrency), row_count)
    else:
        block_count = max(min(target_count, max(useful_count, min_count), row_count), 1)
    step = 16 if row_count >= 64 * block_count else 1  # Keeps columns aligned for vector loads.
    return [row_count * i // block_count // step * step for i in range(block_count)] + [row_count]


def _estimate_costs(
    selections: Sequence[Selection], features: list[Any], row_count: int
) -> tuple[int, int]:
    """Return the elements of a row, and the elements that cost as much as one more block."""
    column_count = sum(role.n_columns - len(role.unused_indices) for role in selections)
    is_raw = selections[0].is_raw
    row_size = max(column_count, _RAW_ROW_TIME if is_raw else 1)
    overhead = _MIN_ROWS_PER_COLUMN * row_size**2
    if matrices := list(filter(is_sparse, features)):
        row_size += sum(1 + len(m.data) // max(row_count, 1) - m.shape[1] for m in matrices)
        summary_size = min(column_count**2, _MAX_SPARSE_SUMMARY_ELEMENTS)
        overhead = max(_MIN_ROWS_PER_COLUMN * column_count, summary_size)
    return row_size, max(overhead, 0 if is_raw else _OVERHEAD_ELEMENTS_PER_ARRAY * len(features))


def _estimate_group_count(roles: Sequence[Selection], arrays: ArraysByRole) -> int:
    """Estimate the number of groups from how often the first rows' keys repeat."""
    rows = slice(_GROUP_SAMPLE_ROWS)
    keys = [key for role in roles for key in role.encode_keys(arrays[id(role)], rows, cpu_device())]
    hashes = sum(key.codes * 1031.0**power for power, key in enumerate(keys[:5]))
    counts = np.unique(hashes, return_counts=True)[1]
    return int(counts.sum() ** 2 / (counts @ (counts - 1) + 2)) + 1


def needs_whole_table(transforms: Iterable[Any]) -> bool:
    """Return whether any transform's result for a row may depend on the other rows."""
    return any(getattr(transform, "needs_whole_table", False) for transform in transforms)


def count_whole_table_transforms(transforms: Sequence[Any]) -> int:
    """Return the length of the shortest prefix after which no transform needs the whole table."""
    return next(n for n in range(len(transforms) + 1) if not needs_whole_table(transforms[n:]))


class BlockChunks:
    """Equal row ranges of a block, which is made once, when a thread first asks for a chunk.

    Chunks restore the threads and the bounded memory that several blocks have.
    """

    def __init__(self, create_block: Callable[[], Block], chunk_count: int) -> None:
        self.chunk_count = chunk_count
        self._get_block = cache(create_block)
        self._lock = threading.Lock()

    def get_rows(self, index: int, row_count: int) -> slice:
        return slice(
            row_count * index // self.chunk_count, row_count * (index + 1) // self.chunk_count
        )

    def get_chunk(self, index: int) -> Block:
        with self._lock:
            block = self._get_block()
        rows, offset = self.get_rows(index, block.X.n_rows), block.row_offset
        return replace(
            take_rows(block, rows),
            keys=tuple(replace(key, codes=key.codes[rows]) for key in block.keys),
            row_offset=offset and offset._replace(start=offset.start + rows.start),
            start_in_partition=block.start_in_partition + rows.start,
            is_whole_table=False,
        )
