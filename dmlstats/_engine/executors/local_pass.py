"""One pass over the partitions of this process. Every executor runs its passes through this."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

from dmlstats._engine.core.algorithm import CacheMarker, Request
from dmlstats._engine.core.compile_processes import start_background_compilation
from dmlstats._engine.core.progress import Progress
from dmlstats._engine.core.resources import get_max_concurrent_summaries, get_merge_fan_in
from dmlstats._engine.executors.block_cache import BlockCache
from dmlstats._engine.executors.block_scheduler import BlockScheduler
from dmlstats._engine.executors.state_store import StateStore
from dmlstats._engine.inputs.block_reader import (
    BlockChunks,
    BlockReader,
    BlockTask,
    needs_whole_table,
)
from dmlstats._engine.inputs.coalesce import (
    MIN_COALESCED_PARTITION_COUNT,
    Partitions,
    coalesce_group,
    group_small_partitions,
)
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.reducer import HOST_REDUCER, Merge, Reducer
from dmlstats.devices.arrays import sum_arrays, to_scalar
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.deferred import is_deferring

type _GetBlock = Callable[[], Block]


@dataclass(frozen=True)
class RowCount(Summary):
    """The number of rows in a pass, and the sum of their weights."""

    n_rows: int
    weight: float

    @classmethod
    def from_block(cls, block: Block) -> RowCount:
        return cls(block.X.n_rows, block.sum_weights())

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        n_rows, weight = yield from reducer.allreduce_sum(
            sum(summary.n_rows for summary in summaries),
            sum_arrays([summary.weight for summary in summaries]),
        )
        return cls(int(n_rows), to_scalar(weight, float))


@dataclass
class PassRunner:
    """Runs the passes of one algorithm in this process.

    GPU results stay on the GPU while `defers` is set. A failed assumption clears it permanently,
    so that the algorithm repeats at most one pass. A request with a lineage needs `state_store`.
    """

    thread_count: int
    reducer: Reducer = HOST_REDUCER
    progress: Progress = field(default_factory=Progress)
    defers: bool = True
    state_store: StateStore | None = None
    block_cache: BlockCache | None = None

    def run_pass(
        self, reader: BlockReader, partitions: Partitions, requests: list[Request]
    ) -> SummaryTuple:
        """Return the `RowCount` and each request's summary over all ranks, on the host.

        `partitions` may be lazy: they are read one at a time, and only if the requests need them.
        """
        start_background_compilation(reader.dtype)  # A worker's host has a cache of its own.
        reader = reader.adapt_to_transforms([t for request in requests for t in request.transforms])
        while (summary := self._attempt_pass(reader, partitions, requests)) is None:
            self.defers, self.progress.done = False, 0
            self.block_cache = self.block_cache and BlockCache()
            if self.state_store:
                self.state_store.retain_roots()
        return summary

    def _attempt_pass(
        self, reader: BlockReader, partitions: Partitions, requests: list[Request]
    ) -> SummaryTuple | None:
        """Run the pass once. Return None if an assumption failed."""
        if self.block_cache:
            self.block_cache.start_pass(requests)
        has_merge = len(requests) > 1 or self.reducer.size > 1
        has_merge |= reader.is_in_memory and reader.n_partitions > 1
        scheduler = BlockScheduler(self.defers, has_merge)
        try:
            summaries = self._summarize_partitions(reader, partitions, requests, scheduler)
        except Exception:
            # The error may be a consequence of invalid data, whose own error must come first.
            if scheduler.verify_assumptions():
                raise
            return None  # No collective has started, so only this rank repeats its blocks.
        if len(summaries) == self.reducer.size == 1 and scheduler.gpu is None:
            return summaries[0]
        return scheduler.merge_results(summaries, self.reducer)

    def _summarize_partitions(
        self,
        reader: BlockReader,
        partitions: Partitions,
        requests: list[Request],
        scheduler: BlockScheduler,
    ) -> list[SummaryTuple]:
        """Return at least one summary, and at most the fan-in, that cover `partitions`."""
        root = _TransformNode.build_tree(list(enumerate(requests)))
        partition_fractions: deque[float] = deque()  # The progress that each pending block adds.

        def create_jobs() -> Iterator[tuple[BlockTask, Callable[[], SummaryTuple]]]:
            for indices, tasks in self._iterate_groups(reader, partitions, requests):
                partition_fractions.extend([len(indices) / len(tasks)] * len(tasks))
                scheduler.add_partition(tasks)
                for task in tasks:
                    key = indices[0], len(indices), task.rows.start, task.rows.stop
                    job = partial(
                        self._summarize_block, root, len(requests), key, task.create_block, task
                    )
                    yield task, job if len(indices) == 1 else partial(run_coalesced, indices, job)

        def run_coalesced(indices: list[int], job: Callable[[], SummaryTuple]) -> SummaryTuple:
            try:
                return job()
            except (TypeError, ValueError):
                # The pass has failed. Each partition alone gives the error that names its index.
                for index in indices:
                    PassRunner(1, defers=False, state_store=self.state_store).run_pass(
                        reader, {index: partitions[index]}, requests
                    )
                raise

        batch: list[SummaryTuple] = []
        for summary in scheduler.run_jobs(create_jobs(), get_max_concurrent_summaries(requests)):
            if len(batch) > 1 and len(batch) == get_merge_fan_in(requests):
                batch = [scheduler.merge_batch(batch)]
            batch.append(summary)
            self.progress.done += partition_fractions.popleft()
        return batch or [self._summarize_block(root, len(requests), (), reader.create_empty_block)]

    def _iterate_groups(
        self, reader: BlockReader, partitions: Partitions, requests: list[Request]
    ) -> Iterator[tuple[list[Any], list[BlockTask]]]:
        """Yield the partition indices and the tasks of each coalesced group or single partition.

        With a block cache, only the first pass reads the partitions to find this layout.
        """
        coalesces = (
            reader.n_partitions >= MIN_COALESCED_PARTITION_COUNT
            and len(partitions) > 1
            and reader.row_offsets is None
            and not any(getattr(key, "needs_partition_index", False) for key in reader.keys)
            and not any(request.needs_partition_indices for request in requests)
        )
        layouts = self.block_cache.layouts if self.block_cache else {}
        if (key := (coalesces, reader.max_output_width, reader.is_unsplit)) in layouts:
            for indices, tasks in layouts[key]:
                yield indices, _bind_tasks(reader, partitions, indices, tasks)
            return
        layout = []
        singletons = ({index: tables} for index, tables in partitions.items())
        for group in group_small_partitions(partitions) if coalesces else singletons:
            tasks = reader.split_into_blocks(*coalesce_group(group), self.thread_count)
            yield list(group), tasks
            if self.block_cache:
                layout.append(
                    (list(group), tasks if None in group else list(map(_unbind_task, tasks)))
                )
        layouts[key] = layout

    def _summarize_block(
        self,
        root: _TransformNode,
        request_count: int,
        key: Hashable,
        create_block: _GetBlock,
        task: BlockTask | None = None,
    ) -> SummaryTuple:
        get_block = _memoize(create_block)
        summaries: Any = [None] * request_count
        self._evaluate_node(root, key, get_block, summaries, task)
        row_counts = self.block_cache.row_counts if self.block_cache else {}
        if (count_key := (key, is_deferring())) not in row_counts:
            row_counts[count_key] = RowCount.from_block(get_block())
        return SummaryTuple((row_counts[count_key], *summaries))

    def _evaluate_node(
        self,
        node: _TransformNode,
        key: Hashable,
        get_block: _GetBlock,
        summaries: Any,
        task: BlockTask | None = None,
    ) -> None:
        """Set `summaries[i]` for each request i under `node`, skipping what the cache holds."""
        for index, request in node.requests:
            if request.lineage:
                assert self.state_store is not None
                state = self.state_store.get_state(key, request.lineage, get_block)
                summaries[index] = request.summarize(state)
            else:
                summaries[index] = request.summarize(get_block())
        for transform, child in node.children:
            if self.block_cache and isinstance(transform, CacheMarker):
                get_output = _memoize(
                    partial(self.block_cache.get_block, key, transform, get_block)
                )
            else:
                get_output = _memoize(partial(_apply_transform, transform, get_block))
            if task and task.chunk_count > 1 and child.may_split_after(transform):
                self._evaluate_chunks(child, key, get_output, summaries, task)
            else:
                self._evaluate_node(child, key, get_output, summaries, task)

    def _evaluate_chunks(
        self,
        node: _TransformNode,
        key: Hashable,
        get_block: _GetBlock,
        summaries: Any,
        task: BlockTask,
    ) -> None:
        """Do `_evaluate_node` on the chunks of an unsplit table."""
        chunks, first_summaries = BlockChunks(get_block, task.chunk_count), dict[int, Summary]()

        def summarize_chunk(index: int) -> SummaryTuple:
            chunk_summaries = first_summaries if index == 0 else {}
            get_chunk = _memoize(partial(chunks.get_chunk, index))
            self._evaluate_node(node, (key, index, task.chunk_count), get_chunk, chunk_summaries)
            return SummaryTuple(tuple(chunk_summaries.values()))

        jobs = (partial(summarize_chunk, index) for index in range(task.chunk_count))
        thread_count = task.concurrency if task.active_device.type == "cpu" else 1
        merged = reduce(SummaryTuple.merge_pair, run_in_order(jobs, thread_count))
        for index, summary in zip(first_summaries, merged.members, strict=True):
            summaries[index] = summary


def _unbind_task(task: BlockTask) -> BlockTask:
    """Return `task` without the reference to its partition, so that the partition can spill."""
    return replace(task, create_block=None)  # type: ignore[arg-type]


def _bind_tasks(
    reader: BlockReader, partitions: Partitions, indices: list[Any], tasks: list[BlockTask]
) -> list[BlockTask]:
    """Undo `_unbind_task`. The partitions are read only when a block is first created."""
    if None in indices:  # A table in memory cannot spill, so its tasks stay bound.
        return tasks

    def split_again() -> list[BlockTask]:
        # Otherwise the device would depend on the thread, and the boundaries on free GPU memory.
        boundaries = [0, *(task.rows.stop for task in tasks)]
        return replace(reader, device=tasks[0].device.type).split_into_blocks(
            *coalesce_group({index: partitions[index] for index in indices}), 1, boundaries
        )

    get_tasks = _memoize(split_again)
    return [
        replace(task, create_block=partial(lambda i: get_tasks()[i].create_block(), i))
        for i, task in enumerate(tasks)
    ]


class _TransformNode(NamedTuple):
    """A node in the prefix tree of a pass's transform chains, so that each prefix runs once."""

    requests: list[tuple[int, Request]]
    children: list[tuple[Callable[[Block], Block], _TransformNode]]

    @classmethod
    def build_tree(cls, requests: list[tuple[int, Request]], depth: int = 0) -> _TransformNode:
        if all(len(request.transforms) == depth for _, request in requests):
            return cls(requests, [])
        groups: dict[int | None, list[tuple[int, Request]]] = {}
        for index, request in requests:
            key = id(request.transforms[depth]) if depth < len(request.transforms) else None
            groups.setdefault(key, []).append((index, request))
        complete_requests = groups.pop(None, [])
        children = [
            (group[0][1].transforms[depth], cls.build_tree(group, depth + 1))
            for group in groups.values()
        ]
        return cls(complete_requests, children)

    def may_split_after(self, transform: Callable[[Block], Block]) -> bool:
        """Return whether `transform`, which leads here, is the last that needs the whole table."""
        return needs_whole_table([transform]) and not needs_whole_table(self._list_transforms())

    def _list_transforms(self) -> list[Callable[[Block], Block]]:
        return [t for first, child in self.children for t in (first, *child._list_transforms())]


def _memoize[T](create: Callable[[], T]) -> Callable[[], T]:
    """Replace `functools.cache`, whose setup takes 5 % of a small block's time."""
    results: list[T] = []

    def get_result() -> T:
        if not results:
            results.append(create())
        return results[0]

    return get_result


def _apply_transform(transform: Callable[[Block], Block], get_block: _GetBlock) -> Block:
    return transform(get_block())


def unpack_summaries(summary: SummaryTuple, reader: BlockReader) -> Sequence[Summary]:
    """Return the requested summaries of a complete pass. Raise if it had no rows or no weight."""
    row_count, *requested = summary.members
    assert isinstance(row_count, RowCount)
    if row_count.n_rows == 0:
        raise make_no_rows_error(reader.X.n_columns)
    if row_count.weight == 0:
        raise ValueError("Every weight is zero. At least one row needs a positive weight.")
    return requested


def make_no_rows_error(n_columns: int) -> ValueError:
    return ValueError(
        f"X has no rows: 0 sample(s) (shape=(0, {n_columns})) while a minimum of 1 is required."
    )
