"""A shuffle of messages from blocks to numbered targets, through files on the senders' disks.

A sender appends each message to a file as soon as it is made. Then a task for each target reads its
messages, from other workers through their connections. So a task holds only its own data. Dask's
own shuffle buffers up to 1 GiB that a worker cannot spill, which stops or kills a small worker.
"""

from __future__ import annotations

import asyncio
import pickle
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import numpy as np
import pandas as pd
from dask.task_spec import Task

from dmlstats._engine.core.resources import get_current_worker, get_default_client
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats._engine.graph.map_partitions import concat_lists
from dmlstats._engine.graph.task_graph import LazyPartitions, create_unique_name
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.row_outputs import TransformChain
from dmlstats._summaries.core.block import Block

_MAX_ATTEMPTS = 3
_FAN_IN = 256
# Blocks are sized for a sender that holds this many copies of their features.
_BLOCK_COPIES = 4
# The names of the latest exchanges whose directories this process has removed.
_closed_stores = deque[str](maxlen=1024)

# Pairs of a target's index and a picklable message.
type Messages = Iterable[tuple[int, Any]]


class _LostFileError(RuntimeError):
    """A file of messages cannot be read, usually because its worker is gone."""


class _MessageFile(NamedTuple):
    """A file on the worker at `address`, or here. `entries` has each message's target and size."""

    address: str | None
    name: int
    entries: np.ndarray


@dataclass(frozen=True)
class _Store:
    """The directory of one exchange in each process. `local_root` serves without a worker."""

    name: str
    local_root: str

    def get_directory(self, worker: Any) -> Path:
        return Path(self.local_root if worker is None else worker.local_directory, self.name)

    def write(self, worker: Any, messages: Messages) -> _MessageFile:
        (directory := self.get_directory(worker)).mkdir(0o700, parents=True, exist_ok=True)
        name, entries = uuid4().int >> 65, []
        try:
            with (directory / str(name)).open("wb") as file:
                for target, message in messages:
                    entries.append((target, file.write(pickle.dumps(message, protocol=5))))
        finally:
            # A running task outlasts an error or an interrupt, and so the directory's removal.
            if self.name in _closed_stores:
                shutil.rmtree(directory, ignore_errors=True)
        return _MessageFile(worker and worker.address, name, np.array(entries, int).reshape(-1, 2))

    def read(self, worker: Any, slices: np.ndarray) -> list[bytes]:
        """Return the bytes for each row of file name, offset and size."""
        directory, payloads = self.get_directory(worker), []
        for name, offset, size in slices.tolist():
            with (directory / str(name)).open("rb") as file:
                file.seek(offset)
                payloads.append(file.read(size))
        return payloads


def exchange_messages[T](
    datasets: Sequence[Dataset],
    send: Callable[[Block], Messages],
    receive: Callable[[list[Any]], T],
    forward: Callable[[list[Any]], Messages] | None = None,
) -> list[T]:
    """Return `receive` of the messages of each target that gets any, in the targets' order.

    Messages arrive in the order of their senders. With `forward`, each target first sends messages
    of its own, and only those are received. A pass must have verified the datasets' alignment.
    """
    root = dask.config.get("temporary-directory", None) or gettempdir()
    remaining_attempts = _MAX_ATTEMPTS
    while True:
        store = _Store(create_unique_name("exchange"), str(root))
        try:
            files = concat_lists([_send_from_blocks(store, send, data) for data in datasets])
            if forward is not None:
                files = _map_targets(store, partial(_send_from_target, store, forward), files)
            return _map_targets(store, receive, files)
        except _LostFileError:
            if not (remaining_attempts := remaining_attempts - 1):
                raise
        finally:
            _close_store(store)
            if (client := get_default_client()) is not None:
                client.run(_close_store, store, on_error="ignore")


def _close_store(store: _Store, dask_worker: Any = None) -> None:
    _closed_stores.append(store.name)
    shutil.rmtree(store.get_directory(dask_worker), ignore_errors=True)


def _send_from_blocks(
    store: _Store, send: Callable[[Block], Messages], data: Dataset
) -> list[_MessageFile]:
    width = _BLOCK_COPIES * data.rows.n_features
    reader = replace(data.table_reader, is_in_memory=False, max_output_width=width)
    reader = reader.adapt_to_transforms(data.rows.transforms)
    task = partial(_send_from_partition, store, TransformChain(data.rows.transforms, send), reader)
    if is_dask(data.tables[0]):
        return data.map_partitions(task, "send").reduce(concat_lists, _FAN_IN)
    # As a task, so that its file is on a worker, where the targets can read it.
    tables = LazyPartitions.from_values([list(data.tables.compute(reader.selections))])
    return tables.map_each([lambda partitions: task(0, *partitions)]).reduce(concat_lists, _FAN_IN)


def _send_from_partition(
    store: _Store, send: TransformChain, reader: BlockReader, index: int, *partitions: Any
) -> list[_MessageFile]:
    worker, tasks = get_current_worker(), reader.split_into_blocks(partitions, index)
    return list(map_block_tasks(tasks, lambda block, _: store.write(worker, send(block))))


def _send_from_target(
    store: _Store, send: Callable[[list[Any]], Messages], messages: list[Any]
) -> _MessageFile:
    return store.write(get_current_worker(), send(messages))


def _map_targets[T](
    store: _Store, function: Callable[[list[Any]], T], files: list[_MessageFile]
) -> list[T]:
    """Compute `function` of the messages in `files` for each target, in a task of its own."""
    codes, addresses = pd.factorize(pd.Index([file.address or "" for file in files]))
    counts = [len(file.entries) for file in files]
    targets, sizes = np.concatenate([file.entries for file in files]).T
    if len(targets) == 0:
        return []
    offsets = np.concatenate([file.entries[:, 1].cumsum() for file in files]) - sizes
    names = np.repeat([file.name for file in files], counts)
    order = targets.argsort(kind="stable")
    locations = np.column_stack([codes.repeat(counts), names, offsets, sizes])[order]
    receive = partial(_receive_messages, store, function, addresses.tolist())
    name, starts = create_unique_name("receive"), np.flatnonzero(np.diff(targets[order])) + 1
    tasks = [
        Task((name, i), partial(receive, rows))
        for i, rows in enumerate(np.split(locations, starts))
    ]
    return LazyPartitions.from_tasks(tasks).reduce(concat_lists, _FAN_IN)


def _receive_messages[T](
    store: _Store, function: Callable[[list[Any]], T], addresses: list[str], locations: np.ndarray
) -> list[T]:
    """`locations` has a row for each message: the index of its address, and its `_Store.read`."""
    worker, messages = get_current_worker(), [None] * len(locations)
    for code, address in enumerate(addresses):
        if len(rows := np.flatnonzero(locations[:, 0] == code)) == 0:
            continue
        is_local = worker is None or address == worker.address
        try:
            read = store.read if is_local else partial(_fetch_payloads, store, address)
            payloads = read(worker, locations[rows, 1:])
        except OSError as error:
            message = f"Part of a shuffle could not be read from {address or 'the disk'}: {error}"
            raise _LostFileError(message) from error
        for row in rows[::-1]:
            messages[row] = pickle.loads(payloads.pop())
    return [function(messages)]


def _fetch_payloads(store: _Store, address: str, worker: Any, slices: np.ndarray) -> list[bytes]:
    from dmlstats.collectives._rank import run_on_loop  # It imports distributed, which is slow.

    async def request() -> Any:
        function, arguments = pickle.dumps(_serve_payloads), pickle.dumps((store, slices))
        return await worker.rpc(address).run(function=function, args=arguments)

    if (response := run_on_loop(worker, request))["status"] != "OK":
        raise OSError(response["exception_text"])
    return list(response["result"])


async def _serve_payloads(store: _Store, slices: np.ndarray, dask_worker: Any) -> list[bytes]:
    return await asyncio.to_thread(store.read, dask_worker, slices)
