"""The storage of partition state in one process: on the device, then the host, then disk."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from operator import getitem, setitem
from tempfile import NamedTemporaryFile
from typing import Any
from uuid import uuid4

import dask
import numpy as np

from dmlstats._engine.core.algorithm import BlockState, Lineage
from dmlstats._engine.core.resources import MemoryBudget, get_default_client
from dmlstats._summaries.core.block import Block
from dmlstats.collectives._context import get_current_worker
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array

# The block cache may take half of the same spare memory.
_SPARE_MEMORY_FRACTION = 0.4

# Returns a stored array, on its device. Dropping the function frees the array's storage.
type _Loader = Callable[[], Array]


class StoredState:
    """Returns the arrays of a state that has left its store. A pickle holds their values."""

    def __init__(self, loaders: dict[str, _Loader]) -> None:
        self._loaders = loaders

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "StoredState":
        return cls({name: partial(getitem, arrays, name) for name in arrays})

    def __call__(self) -> dict[str, Array]:
        return {name: load() for name, load in self._loaders.items()}

    def close(self) -> None:
        """Free the arrays now, since a traceback may refer to this object."""
        self._loaders.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredState.from_arrays, (self(),)


class StateStore:
    """Stores the latest state of each block, under the token of its last step.

    The arrays that arrive after a budget is used up spill, and the others never do: passes read
    the blocks cyclically, so any exchange between the two sets would only add traffic.
    """

    def __init__(self, spills: bool = True) -> None:
        self._spills = spills
        self._worker = get_current_worker()
        self._gpu_budget = MemoryBudget(_SPARE_MEMORY_FRACTION)
        # A worker's store holds arrays in memory too, and spills them along with its other data.
        self._host_budget = MemoryBudget(0 if self._worker else _SPARE_MEMORY_FRACTION)
        self._states_by_root: dict[str, dict[tuple[Hashable, str], dict[str, _Loader]]] = {}
        self._lock = threading.Lock()

    def get_state(
        self, key: Hashable, lineage: Lineage, get_block: Callable[[], Block]
    ) -> BlockState:
        """Return the state of the block `key`, after running the steps that it lacks."""
        # The state leaves the store while steps run, so that a step that fails leaves none.
        with self._lock:
            states, step_count = self._states_by_root.setdefault(lineage[0].token, {}), len(lineage)
            while step_count and (key, lineage[step_count - 1].token) not in states:
                step_count -= 1
            loaders = states.pop((key, lineage[step_count - 1].token)) if step_count else {}
        try:
            state = BlockState({name: load() for name, load in loaders.items()}, get_block)
            for step in lineage[step_count:]:
                for name, array in step.function(state).items():
                    if state.arrays.get(name, array) is not array:
                        _wait_for_stream(state.arrays[name])
                    state.arrays[name] = array
                    loaders.pop(name, None)
            for name in state.arrays.keys() - loaders.keys():
                loaders[name] = self._store(state.arrays[name])
            with self._lock:
                states[key, lineage[-1].token] = loaders.copy()
            return state
        finally:
            loaders.clear()  # A traceback would hold them.

    def take_states(self, lineage: Lineage) -> list[StoredState]:
        """Remove and return the state of each block that has run all of `lineage`."""
        with self._lock:
            states = self._states_by_root.get(lineage[0].token, {})
            keys = [key for key in states if key[1] == lineage[-1].token]
            return [StoredState(states.pop(key)) for key in keys]

    def fork(self) -> "StateStore":
        """Return an empty store that shares this one's memory budgets."""
        store = copy(self)
        store._states_by_root = {}
        return store

    def retain_roots(self, root_tokens: Iterable[str] = ()) -> None:
        """Free every state but those whose lineage starts with one of `root_tokens`."""
        with self._lock:
            for root_token in self._states_by_root.keys() - root_tokens:
                self._states_by_root.pop(root_token).clear()

    def _store(self, array: Array) -> _Loader:
        if not self._spills:
            return lambda: array
        device, worker = device_of(array), self._worker
        budget = self._host_budget if device.type == "cpu" else self._gpu_budget
        if budget.reserve(device, array.nbytes):
            return _free_with(lambda: array, budget.release, device, array.nbytes)
        if device.type != "cpu":
            load_on_host = self._store(device.to_host(array))
            return lambda: device.to_device(load_on_host())
        if worker is None:
            directory = dask.config.get("temporary-directory", None)
            with NamedTemporaryFile(prefix="dmlstats-state-", dir=directory, delete=False) as file:
                load = _free_with(partial(np.load, file.name), os.unlink, file.name)
                np.save(file, array)
            return load
        # The scheduler does not know this key.
        key = f"dmlstats-state-{uuid4().hex}"
        _access_worker_store(worker, setitem, key, array)
        load = partial(_access_worker_store, worker, getitem, key)
        return _free_with(load, worker.loop.add_callback, _discard_key, worker, key)


def _free_with(load: _Loader, free: Callable[..., Any], *arguments: Any) -> _Loader:
    """Return `load`, and call `free(*arguments)` once it is dropped."""
    weakref.finalize(load, free, *arguments)
    return load


def _wait_for_stream(replaced: Array) -> None:
    """Wait for kernels that read `replaced`, whose memory another stream could reuse at once."""
    if (stream := device_of(replaced).current_stream()) is not None:
        stream.synchronize()


def _access_worker_store(worker: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(worker.data, *arguments)` on the event loop: the store is not thread-safe."""
    from dmlstats.collectives._rank import run_on_loop  # It imports distributed, which is slow.

    async def access() -> Any:
        return function(worker.data, *arguments)

    return run_on_loop(worker, access)


def _discard_key(worker: Any, key: str) -> None:
    with suppress(KeyError):  # A closing worker clears its store.
        del worker.data[key]


# The stores of streamed fits. That of an ended fit is None, since its tasks may still start.
_shared_stores: dict[str, StateStore | None] = {}


def get_shared_store(fit_id: str) -> StateStore:
    """Return the store that the tasks of a streamed fit share in this process."""
    return _shared_stores.setdefault(fit_id, StateStore()) or StateStore()


def close_shared_stores(fit_id: str, is_on_client: bool = True) -> None:
    """Free the state of a streamed fit in this process, and on the workers without waiting."""
    store, _shared_stores[fit_id] = _shared_stores.get(fit_id), None
    if store:
        store.retain_roots()
    if is_on_client and (client := get_default_client()):
        client.loop.add_callback(client.run, close_shared_stores, fit_id, False, on_error="ignore")
