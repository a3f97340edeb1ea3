"""The SPMD executor, for data that is in memory in this process or on a cluster's workers."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from weakref import WeakSet, WeakValueDictionary

from dmlstats._engine.core.algorithm import Algorithm, Lineage, Request, StateStep, run_algorithm
from dmlstats._engine.core.checkpoints import CHECKPOINT_STORE, CheckpointStore
from dmlstats._engine.core.progress import Progress, get_current_progress
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.executors.block_cache import BlockCache
from dmlstats._engine.executors.local_pass import PassRunner, unpack_summaries
from dmlstats._engine.executors.rank_programs import (
    closing_states,
    run_programs,
    take_program_states,
)
from dmlstats._engine.executors.rank_reducer import create_reducer
from dmlstats._engine.executors.state_store import StateStore
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.coalesce import Partitions
from dmlstats._engine.inputs.column_selection import get_partition_length
from dmlstats._engine.inputs.table_types import get_first_future
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats.collectives import Communicator, current

if TYPE_CHECKING:
    from dmlstats._engine.executors.worker_partitions import WorkerPartitions


type _RankFunction = Callable[["WorkerPartitions", Progress], Any]

# The progress of this process's ranks, by fit id and rank.
_rank_progress: WeakValueDictionary[tuple[str, int], Progress] = WeakValueDictionary()


@dataclass
class PartitionLoader(Mapping[int, Sequence[Any]]):
    """`Partitions` that are loaded at each access, so that they can spill in between."""

    indices: Sequence[int]
    load: Callable[[int], Sequence[Any]]

    def __getitem__(self, index: int) -> Sequence[Any]:
        return self.load(index)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class _Rank:
    """One rank's caches, partition state and checkpoints, for the duration of one algorithm."""

    def __init__(
        self,
        runner: PassRunner,
        reader: BlockReader,
        partitions: Partitions,
        comm: Communicator | None,
        checkpoint_store: CheckpointStore | None,
    ) -> None:
        self._comm = comm
        self._store_token = CHECKPOINT_STORE.set(checkpoint_store)
        self.runner = runner
        self._reader = reader
        self._partitions = partitions
        # The latest lineages by their last token. Rank 0 has only the tokens.
        self._lineages: dict[str, Lineage] = {}
        # Weak, so that state is freed once the algorithm has no handle to it.
        self._roots: WeakSet[StateStep] = WeakSet()

    def lead_pass(self, comm: Communicator | None, requests: list[Request]) -> Sequence[Summary]:
        """Run a pass as rank 0, after sending `requests` to the other ranks of `comm`."""
        if roots := [request.lineage[0] for request in requests if request.lineage]:
            self._roots.update(roots)
        root_tokens = {root.token for root in self._roots} if self._roots else set()
        if comm is not None:
            comm.broadcast_object((list(map(self._encode, requests)), root_tokens)).wait()
        summary, results = self._run_pass(requests, root_tokens)
        replies = unpack_summaries(summary, self._reader)
        return [results.get(index, reply) for index, reply in enumerate(replies)]

    def follow_pass(self, deltas: list[tuple[str | None, Request]], root_tokens: set[str]) -> None:
        """Run the pass that rank 0 has broadcast. `root_tokens` identify the state still in use."""
        self._run_pass([self._decode(*delta) for delta in deltas], root_tokens)

    def _encode(self, request: Request) -> tuple[str | None, Request]:
        """Return the token of the last step that the other ranks have, and the rest to send."""
        steps, base_token = request.lineage, None
        for index in reversed(range(len(steps))):
            if self._lineages.pop(steps[index].token, None) is not None:
                base_token, request = (
                    steps[index].token,
                    replace(request, lineage=steps[index + 1 :]),
                )
                break
        if steps:
            self._lineages[steps[-1].token] = ()
        return base_token, request

    def _decode(self, base_token: str | None, request: Request) -> Request:
        if base_token:
            request = replace(request, lineage=self._lineages.pop(base_token) + request.lineage)
        if request.lineage:
            self._lineages[request.lineage[-1].token] = request.lineage
        return request

    def _run_pass(
        self, requests: list[Request], root_tokens: set[str]
    ) -> tuple[SummaryTuple, dict[int, Any]]:
        """Return the pass's summaries, and the results of its programs by the request's index."""
        runner = self.runner
        if self._reader.row_offsets is None and any(r.needs_row_offsets for r in requests):
            lengths = {i: get_partition_length(tables[0]) for i, tables in self._partitions.items()}
            lengths_by_rank = runner.reducer.run_merge(runner.reducer.allgather(lengths))
            self._reader = self._reader.with_row_offsets(dict(ChainMap(*lengths_by_rank)))
            runner.block_cache = None  # Its blocks have no `row_offset`.
        if not runner.block_cache and (root_tokens or any(r.uses_cache for r in requests)):
            runner.block_cache = BlockCache()
        if root_tokens or runner.state_store:
            runner.state_store = runner.state_store or StateStore()
            runner.state_store.retain_roots(root_tokens)
        runner.progress.start_pass(requests, self._reader.n_partitions)
        summary = runner.run_pass(self._reader, self._partitions, requests)
        parts = take_program_states(runner.state_store, requests) if runner.state_store else {}
        with closing_states(parts):
            return summary, run_programs(requests, parts, runner, self._comm)

    def close(self) -> None:
        """Free the caches and the state now, since a traceback may refer to this object."""
        CHECKPOINT_STORE.reset(self._store_token)
        self.runner.block_cache = None
        if self.runner.state_store:
            self.runner.state_store.retain_roots()


def run_on_this_rank[T](
    create_algorithm: Callable[[], Algorithm[T]],
    reader: BlockReader,
    partitions: Partitions,
    comm: Communicator | None = None,
    progress: Progress | None = None,
    verifies_calls: bool = True,
    checkpoint_store: CheckpointStore | None = None,
) -> T | None:
    """Run an algorithm over every rank's partitions. All ranks call this; rank 0 gets the result.

    Only rank 0 runs the algorithm. It broadcasts each request, so that ranks cannot disagree.
    `verifies_calls` is for ranks whose readers may differ, because user code created them.
    """
    runner = PassRunner(
        get_thread_budget(), create_reducer(comm, verifies_calls), progress or Progress()
    )
    with closing(_Rank(runner, reader, partitions, comm, checkpoint_store)) as rank:
        if comm is None or comm.size == 1:
            return run_algorithm(create_algorithm(), partial(rank.lead_pass, None))
        if comm.rank == 0:
            result = run_algorithm(create_algorithm(), partial(rank.lead_pass, comm))
            comm.broadcast_object(None).wait()
            return result
        message: Any
        while (message := comm.broadcast_object(None).wait()) is not None:
            rank.follow_pass(*message)
        return None


def run_on_partitions[T](
    create_algorithm: Callable[[], Algorithm[T]], reader: BlockReader, partitions: list[Any]
) -> Any:
    """Run an algorithm where `partitions` are: in this process, or on their futures' workers."""
    reader, progress = replace(reader, n_partitions=len(partitions)), get_current_progress()
    if (future := get_first_future(partitions)) is None:
        return run_on_this_rank(
            create_algorithm, reader, dict(enumerate(partitions)), None, progress
        )
    run_rank = partial(_run_worker_rank, create_algorithm, reader)
    return launch_ranks(future.client, run_rank, partitions)


def launch_ranks(client: Any, run_rank: _RankFunction, partitions: list[Any]) -> Any:
    """Call `run_rank` on the workers that hold `partitions`, and return the result of rank 0."""
    from dmlstats._engine.executors.rank_assignment import launch_on_partitions

    fit_id = uuid4().hex
    get_current_progress().refresh = partial(_fetch_progress, client, fit_id)
    function = partial(_run_with_progress, run_rank, fit_id)
    return launch_on_partitions(client, function, partitions, retry=True, uses_all_workers=False)[0]


def _run_with_progress(run_rank: _RankFunction, fit_id: str, local: "WorkerPartitions") -> Any:
    progress = _rank_progress[fit_id, current().rank] = Progress()
    return run_rank(local, progress)


def _run_worker_rank[T](
    create_algorithm: Callable[[], Algorithm[T]],
    reader: BlockReader,
    local: "WorkerPartitions",
    progress: Progress,
) -> T | None:
    partitions = PartitionLoader(local.indices, local.load)
    return run_on_this_rank(
        create_algorithm, reader, partitions, current(), progress,
        verifies_calls=False, checkpoint_store=local.checkpoint_store,
    )  # fmt: skip


def _fetch_progress(client: Any, fit_id: str, progress: Progress) -> None:
    by_rank = ChainMap(*client.run(_get_rank_progress, fit_id, on_error="ignore").values())
    if leader := by_rank.get(0):
        progress.passes, progress.total, progress.loss = leader.passes, leader.total, leader.loss
        progress.unit = leader.unit
        progress.done = sum(rank.done for rank in by_rank.values() if rank.passes == leader.passes)


def _get_rank_progress(fit_id: str) -> dict[int, Progress]:
    entries = list(_rank_progress.items())
    return {rank: progress for (entry_id, rank), progress in entries if entry_id == fit_id}
