"""The threads and streams on which blocks run, and the GPU results that they leave."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, islice, starmap
from typing import Any

from dmlstats._engine.inputs.block_reader import BlockTask
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.reducer import Reducer, merge_in_lockstep
from dmlstats.devices import Device
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.deferred import (
    Assumption,
    combine_assumptions,
    compact_assumptions,
    defer_results,
)


def map_block_tasks[T](
    tasks: Iterable[BlockTask], function: Callable[[Block, BlockTask], T]
) -> Iterator[T]:
    """Yield the result of `function` on each block, in order, with blocks running concurrently."""
    jobs = ((task, partial(lambda t: function(t.create_block(), t), task)) for task in tasks)
    return BlockScheduler().run_jobs(jobs, sys.maxsize)


class BlockScheduler:
    """Runs the blocks of one pass, and merges their summaries on the caller's stream.

    With `may_defer`, the first GPU that has something to merge becomes `gpu`: its blocks leave
    their results there. `has_merge` says that even a single block has something to merge.
    """

    def __init__(self, may_defer: bool = False, has_merge: bool = False) -> None:
        self.gpu: Device | None = None
        self._working_device: Device | None = None
        self._may_defer = may_defer
        self._has_merge = has_merge
        self._assumptions: list[Assumption] = []
        self._uses_other_streams = False

    def add_partition(self, tasks: Sequence[BlockTask]) -> None:
        """Select the working device from a partition's `tasks`, before they run."""
        device = tasks[0].device
        if device.type == "cpu":
            if self._working_device is None and tasks[-1].rows.stop:
                self._working_device = device
        elif self.gpu is None:
            self._working_device = device
            if self._may_defer and (self._has_merge or len(tasks) > 1):
                self.gpu = device

    def run_jobs[T](
        self, jobs: Iterator[tuple[BlockTask, Callable[[], T]]], max_threads: int
    ) -> Iterator[T]:
        """Yield each job's result, in order."""
        first_job = list(islice(jobs, 1))
        thread_count = min(first_job[0][0].concurrency, max_threads) if first_job else 1
        # Popped, so that the first partition is not held for the whole run.
        jobs = chain((first_job.pop() for _ in range(len(first_job))), jobs)
        return run_in_order(starmap(partial(self._bind_job, thread_count), jobs), thread_count)

    def _bind_job[T](
        self, thread_count: int, task: BlockTask, job: Callable[[], T]
    ) -> Callable[[], T]:
        """Return the job such that it follows the caller's stream, on whichever thread it runs."""
        if (device := task.active_device).type == "cpu":
            return job
        if task.device is device is self.gpu:
            job = partial(self._run_deferred, job)
        # The caller's stream needs no ordering.
        if thread_count == 1 and task.storage_device is task.device:
            if device is not self._working_device:  # No merge follows, so nothing else waits.
                job = partial(_run_and_synchronize, device, job)
            return partial(_run_in_context, device.make_current, job)
        self._uses_other_streams = True
        # Leaving this context waits for the job's stream, so that any stream can read the results.
        return partial(_run_in_context, partial(device.activate, device.current_stream()), job)

    def _run_deferred[T](self, job: Callable[[], T]) -> T:
        with defer_results() as assumptions:
            try:
                return job()
            finally:
                self._assumptions.extend(assumptions)

    def verify_assumptions(self) -> bool:
        """Return whether all the assumptions of this process's blocks hold."""
        with self._make_gpu_current():
            return bool(combine_assumptions(self._assumptions))

    def merge_batch(self, summaries: list[SummaryTuple]) -> SummaryTuple:
        """Merge some of this process's summaries, and leave the result on their device."""
        with self._make_gpu_current():
            merged = SummaryTuple.merge(summaries)
            assumptions = self._assumptions.copy()  # Other threads may be appending.
            combined = compact_assumptions(assumptions)
        self._wait_for_merge()
        self._assumptions[: len(assumptions)] = combined
        return merged

    def merge_results(self, summaries: list[SummaryTuple], reducer: Reducer) -> SummaryTuple | None:
        """Return the summary of all ranks on the host, or None if any rank's assumption failed."""
        reducer.select_transport(self._working_device)
        with self._make_gpu_current():
            valid_count = reducer.allreduce_sum(combine_assumptions(self._assumptions))
            merge = merge_in_lockstep([valid_count, SummaryTuple.merge_steps(summaries, reducer)])
            (valid_rank_count,), summary = reducer.run_merge(merge)
        self._wait_for_merge()
        return summary if valid_rank_count == reducer.size else None

    def _wait_for_merge(self) -> None:
        """Wait for a merge whose inputs other streams allocated, and would reuse at once."""
        if self._uses_other_streams and (device := self._working_device) and device.type != "cpu":
            device.current_stream().synchronize()

    def _make_gpu_current(self) -> AbstractContextManager[Any]:
        return self._working_device.make_current() if self._working_device else nullcontext()


def _run_and_synchronize[T](device: Device, job: Callable[[], T]) -> T:
    """Run `job` and wait for the current stream, so that any stream can read the results."""
    try:
        return job()
    finally:
        device.current_stream().synchronize()


def _run_in_context[T](
    create_context: Callable[[], AbstractContextManager[Any]], job: Callable[[], T]
) -> T:
    with create_context():
        return job()
