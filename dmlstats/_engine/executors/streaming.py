"""The streaming executor: each pass is one Dask graph that reads, summarizes and merges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from dmlstats._engine.core.algorithm import Request
from dmlstats._engine.core.checkpoints import CHECKPOINT_STORE
from dmlstats._engine.core.progress import Progress, get_current_progress
from dmlstats._engine.core.resources import (
    get_current_worker,
    get_default_client,
    get_max_concurrent_summaries,
    get_merge_fan_in,
    get_thread_budget,
)
from dmlstats._engine.executors.local_pass import PassRunner, unpack_summaries
from dmlstats._engine.executors.rank_programs import (
    closing_states,
    run_programs,
    take_program_states,
)
from dmlstats._engine.executors.rank_reducer import create_reducer
from dmlstats._engine.executors.spmd import launch_ranks
from dmlstats._engine.executors.state_store import (
    StateStore,
    StoredState,
    close_shared_stores,
    get_shared_store,
)
from dmlstats._engine.graph.alignment import AlignedTables
from dmlstats._engine.graph.shared_function import SharedFunction
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats.collectives import current
from dmlstats.devices import device_of

if TYPE_CHECKING:
    from dmlstats._engine.executors.worker_partitions import WorkerPartitions

_STATE_FAN_IN = 256
# The states of some blocks, by their token.
type _States = dict[str, list[StoredState]]
# A summary, and `PassRunner.defers` after it, which is false once an assumption has failed.
type _Result = tuple[SummaryTuple, bool]


class StreamingExecutor:
    """Runs the passes of one algorithm over tables of which the first is a Dask collection.

    A task may run on any worker, so it carries the whole lineage of its partition state. It runs
    the steps that its worker's copy lacks.
    """

    def __init__(self, reader: BlockReader, tables: AlignedTables) -> None:
        self._reader = replace(reader, is_in_memory=False)
        self._tables = tables
        self._defers = True
        self._state_id: str | None = None

    def close(self) -> None:
        """Free the partition state that the passes' tasks have stored."""
        if self._state_id:
            close_shared_stores(self._state_id)

    def run_pass(self, requests: list[Request]) -> Sequence[Summary]:
        if not (programs := [request for request in requests if request.program]):
            return self._summarize(requests)
        others = [request for request in requests if not request.program]
        summaries = iter(self._summarize(others) if others else ())
        results = iter(self._run_programs(programs).values())
        return [next(results if request.program else summaries) for request in requests]

    def _summarize(self, requests: list[Request]) -> Sequence[Summary]:
        get_max_concurrent_summaries(requests, get_default_client())  # Raises if none fits.
        reader = self._reader
        if not self._state_id and any(request.lineage for request in requests):
            self._state_id = uuid4().hex
            if len(self._tables) > 1:  # State must not be built from misaligned partitions.
                self._tables.get_partition_lengths(reader.selections)
        summarize = partial(_summarize_partition, requests, self._defers, self._state_id)
        task = self._bind_reader(summarize, any(r.needs_row_offsets for r in requests))
        get_current_progress().start_pass(requests, reader.n_partitions)
        summary, self._defers = self._tables.reduce_partitions(
            task, _merge_results, get_merge_fan_in(requests), reader.selections
        )
        return unpack_summaries(summary, reader)

    def _bind_reader(self, function: Callable[..., Any], needs_row_offsets: bool) -> Any:
        """Return `function` with a reader as its next argument, or one for each partition."""
        reader, function = self._reader, SharedFunction(function)
        if not needs_row_offsets:
            return partial(function, reader)
        lengths = self._tables.get_partition_lengths(reader.selections)
        offsets = reader.with_row_offsets(dict(enumerate(lengths))).row_offsets or {}
        # Each task gets only its own offset, or the graph's size would be quadratic.
        return [partial(function, replace(reader, row_offsets={i: offsets[i]})) for i in offsets]

    def _run_programs(self, requests: list[Request]) -> dict[int, Any]:
        """Build the programs' state in one read, and run them where it is then stored."""
        # A Dask task that waited for ranks would hold a thread that they need.
        client = None if get_current_worker() else get_default_client()
        if client is None:
            self._state_id = self._state_id or uuid4().hex
        build = partial(_build_states, requests, None if client else self._state_id)
        selections, progress = self._reader.selections, get_current_progress()
        states = self._tables.map_each_partition(self._bind_reader(build, True), selections)
        progress.start_pass(requests, self._reader.n_partitions)
        if client is None:
            parts = states.reduce(_concatenate_states, _STATE_FAN_IN)
            runner = PassRunner(get_thread_budget(), progress=progress)
            with closing_states(parts):
                return run_programs(requests, parts, runner, None)
        states = states.map_each([_load_states] * len(states.keys)).fuse_tasks()
        futures = client.get(states.graph, states.keys, sync=False)
        try:
            return launch_ranks(client, partial(_run_on_persisted_states, requests), futures)
        finally:
            for future in futures:
                future.release()  # A traceback would hold them.


def _build_states(
    requests: list[Request], state_id: str | None, reader: BlockReader, index: int, *partitions: Any
) -> _States:
    """Return one partition's states. Without `state_id`, spilling is left to Dask."""
    store = get_shared_store(state_id).fork() if state_id else StateStore(spills=False)
    runner = PassRunner(reader.get_task_thread_count(), state_store=store)
    runner.run_pass(reader, {index: partitions}, requests)
    return take_program_states(store, requests)


def _concatenate_states(results: list[_States]) -> _States:
    return {token: [state for result in results for state in result[token]] for token in results[0]}


def _load_states(states: _States) -> dict[str, list[dict[str, Any]]]:
    """Return the states as plain arrays, which Dask can measure and spill."""
    return {token: [load() for load in loaders] for token, loaders in states.items()}


def _run_on_persisted_states(
    requests: list[Request], local: "WorkerPartitions", progress: Progress
) -> dict[int, Any]:
    def load_part(index: int, token: str, position: int) -> dict[str, Any]:
        return local.load(index)[token][position]

    parts: dict[str, list[Any]] = {request.lineage[-1].token: [] for request in requests}
    device = None
    for index in local.indices:
        for token, states in local.load(index).items():
            parts[token] += [partial(load_part, index, token, i) for i in range(len(states))]
            devices = [device_of(array) for state in states for array in state.values()]
            device = max(devices, key=lambda device: device.type != "cpu", default=device)
    runner = PassRunner(get_thread_budget(), create_reducer(current(), False), progress)
    runner.reducer.select_transport(device)
    store_token = CHECKPOINT_STORE.set(local.checkpoint_store)
    try:
        return run_programs(requests, parts, runner, current())
    finally:
        CHECKPOINT_STORE.reset(store_token)


def _summarize_partition(
    requests: list[Request],
    defers: bool,
    state_id: str | None,
    reader: BlockReader,
    index: int,
    *partitions: Any,
) -> _Result:
    state_store = get_shared_store(state_id) if state_id else None
    runner = PassRunner(reader.get_task_thread_count(), defers=defers, state_store=state_store)
    return runner.run_pass(reader, {index: partitions}, requests), runner.defers


def _merge_results(results: list[_Result]) -> _Result:
    summaries, defers = zip(*results, strict=True)
    return SummaryTuple.merge(summaries), all(defers)
