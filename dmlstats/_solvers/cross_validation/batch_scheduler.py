"""Scheduling of many fits in shared passes, by intercepting and rewriting their requests.

`PassScheduler` bounds the memory of a pass, and `capture_request_errors` isolates failures.
`run_with_fold_offsets` and `TrainingSummaryMerger` adapt requests to the rows of a fold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pickle import PickleBuffer
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import (
    Algorithm,
    CacheMarker,
    LazyRows,
    Request,
    run_in_shared_passes,
)
from dmlstats._engine.core.rank_program import RankContext, RankProgram
from dmlstats._engine.core.resources import get_max_concurrent_summaries
from dmlstats._engine.core.tokenize import compute_token
from dmlstats._engine.inputs.block_reader import needs_whole_table
from dmlstats._solvers.cross_validation.folds import FoldRows, Folds, RowSet
from dmlstats._summaries.core.base import (
    Summary,
    SummaryOrError,
    merge_or_return_error,
    strip_traceback,
)
from dmlstats._summaries.core.block import Block, RowOffset
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats.devices.columns import Columns

# Takes the requests of one pass, and returns their replies.
type PassFunction = Callable[[list[Request]], Algorithm[Sequence[Any]]]

# The limit on one pass's summaries and models. The engine holds several copies of them.
MAX_PASS_BYTES = 2**26
_MIN_REQUEST_BYTES = 2**16
# Hashing a smaller request, to find its duplicates, costs more than counting it twice.
_MAX_UNHASHED_BYTES = 2**18


def forward_requests(requests: list[Request]) -> Algorithm[Sequence[Any]]:
    return (yield requests)


def intercept_passes[T](run_pass: PassFunction, algorithm: Algorithm[T]) -> Algorithm[T]:
    """Run `algorithm`, with `run_pass` answering the requests of each of its passes."""
    replies: Any = None
    while True:
        try:
            requests = algorithm.send(replies)
        except StopIteration as end:
            return end.value
        replies = yield from run_pass(requests)


class PassScheduler:
    """Admits algorithms to each pass, in order, up to `MAX_PASS_BYTES`. The others wait."""

    def __init__(self) -> None:
        self._sizes: dict[Any, int] = {}
        self._used_bytes, self._is_full = 0, False

    def run(
        self, algorithms: Iterable[Algorithm[Any]], run_pass: PassFunction
    ) -> Algorithm[list[Any]]:
        """Return the results of algorithms that request passes through `run_when_admitted`."""

        def start_pass(requests: list[Request]) -> Algorithm[Sequence[Any]]:
            self._sizes, self._used_bytes, self._is_full = {}, 0, False
            return run_pass(requests)

        return intercept_passes(start_pass, run_in_shared_passes(algorithms))

    def run_when_admitted[T](
        self, algorithm: Algorithm[T], holds_model: bool = False
    ) -> Algorithm[T]:
        """Run `algorithm`, and raise any exception that a pass returns to it as a reply."""
        yield from self._wait_for_capacity()
        return (yield from intercept_passes(partial(self._run_pass, holds_model), algorithm))

    def _run_pass(self, holds_model: bool, requests: list[Request]) -> Algorithm[Sequence[Any]]:
        get_max_concurrent_summaries(requests)  # If they cannot fit, only this algorithm fails.
        sizes = dict(_get_summary_size(request, holds_model) for request in requests)
        sizes |= _measure_arrays(requests) if holds_model else {}
        while not self._try_admit(sizes):
            yield from self._wait_for_capacity()
        replies = yield requests
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        # The replies are shared, but the arrays that each algorithm derives from them are not.
        yield from self._wait_for_capacity()
        return replies

    def _wait_for_capacity(self) -> Algorithm[None]:
        while self._is_full:
            yield []

    def _try_admit(self, sizes: dict[Any, int]) -> bool:
        added_bytes = sum(size for key, size in sizes.items() if key not in self._sizes)
        # The first request and any duplicates are admitted, even if they exceed the limit.
        total_bytes = self._used_bytes + added_bytes
        self._is_full = added_bytes > 0 and self._used_bytes > 0 and total_bytes > MAX_PASS_BYTES
        if not self._is_full:
            self._sizes |= sizes
            self._used_bytes = total_bytes
        return not self._is_full


def _get_summary_size(request: Request, holds_model: bool) -> tuple[Any, int]:
    """Return a key and a summary's bytes. Summaries with equal keys count once."""
    if request.nbytes <= _MAX_UNHASHED_BYTES:
        return object(), max(request.nbytes, _MIN_REQUEST_BYTES)
    # Requests such as those for categories state an upper bound, which counts once for all folds.
    is_upper_bound = not (holds_model or request.matrix_count)
    return compute_token(request.summarize if is_upper_bound else request), request.nbytes


def _measure_arrays(requests: list[Request]) -> dict[Any, int]:
    """Return the bytes that requests hold, by address, so that shared arrays count once."""
    buffers: list[PickleBuffer] = []
    pickled = cloudpickle.dumps(requests, 5, buffers.append)
    arrays = (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)
    return {object(): len(pickled), **{array.ctypes.data: len(array) for array in arrays}}


def capture_request_errors(requests: list[Request]) -> Algorithm[list[Any]]:
    """Run a pass in which a request that fails gets its exception as the reply."""
    wrappers: dict[int, Any] = {}  # One for each transform, so that the engine runs it once.

    def wrap_transform(transform: Any) -> Any:
        if isinstance(transform, CacheMarker):
            return transform
        return wrappers.setdefault(id(transform), _GuardedTransform(transform))

    results = yield [
        replace(
            request,
            summarize=partial(_try_summarize, request.summarize),
            transforms=tuple(map(wrap_transform, request.transforms)),
            program=request.program and partial(_try_program, request.program),
        )
        for request in requests
    ]
    return [result.outcome for result in results]


@dataclass(frozen=True, kw_only=True)
class _FailedBlock(Block):
    error: Exception


@dataclass(frozen=True)
class _GuardedTransform:
    """Returns a `_FailedBlock` where `transform` raises."""

    transform: Callable[[Block], Block]

    @property
    def elements_per_row(self) -> int:
        return getattr(self.transform, "elements_per_row", 0)

    @property
    def needs_whole_table(self) -> bool:
        return needs_whole_table([self.transform])

    def __call__(self, block: Block) -> Block:
        try:
            return block if isinstance(block, _FailedBlock) else self.transform(block)
        except Exception as error:
            return _FailedBlock(Columns((np.empty((0, 0)),)), error=strip_traceback(error))


def _try_summarize(summarize: Callable[[Block], Summary], block: Block) -> SummaryOrError:
    try:
        return SummaryOrError(block.error if isinstance(block, _FailedBlock) else summarize(block))
    except Exception as error:
        return SummaryOrError(strip_traceback(error))


def _try_program(program: RankProgram, context: RankContext) -> SummaryOrError:
    """Capture the errors that a program raises on all ranks together. Others must end the pass."""
    try:
        return SummaryOrError(program(context))
    except ValueError as error:
        return SummaryOrError(strip_traceback(error))


def run_with_fold_offsets[T](
    start: Callable[[LazyRows], Algorithm[T]], rows: LazyRows
) -> Algorithm[T]:
    """Run an algorithm on a fold's `rows`. Any row offsets that it requests count only those."""
    offset_setters: list[Callable[[Block], Block]] = []
    depth = len(rows.transforms)

    def insert_offsets(request: Request) -> Request:
        chain: list[Any] = [*request.transforms[:depth], *offset_setters]
        for transform in request.transforms[depth:]:
            # Blocks may have been cached without row offsets.
            is_cached = isinstance(transform, CacheMarker)
            chain += [transform, *offset_setters] if is_cached else [transform]
        return replace(
            request, transforms=tuple(chain), needs_row_offsets=False, needs_partition_indices=True
        )

    def run_pass(requests: list[Request]) -> Algorithm[Sequence[Any]]:
        if not offset_setters and any(request.needs_row_offsets for request in requests):
            lengths = (
                yield from rows.with_partition_indices().reduce(_count_partition_rows)
            ).sort_by_label()
            ends = lengths.weight.astype(np.int64).cumsum().tolist()
            starts = dict(zip(lengths.groups, [0, *ends], strict=False))
            offset_setters.append(partial(_set_row_offset, starts, ends[-1]))
        return (
            yield [
                insert_offsets(request) if request.needs_row_offsets else request
                for request in requests
            ]
        )

    return intercept_passes(run_pass, start(rows))


def _count_partition_rows(block: Block) -> GroupSums:
    return GroupSums(pd.Index([block.partition_index]), np.array([[float(block.X.n_rows)]]))


def _set_row_offset(starts: dict[int, int], total: int, block: Block) -> Block:
    start = starts[block.partition_index] + block.start_in_partition
    return replace(block, row_offset=RowOffset(start, total))


@dataclass(frozen=True)
class TrainingSummaryMerger:
    """Merges the p×p summaries of training sets from those of the test sets.

    Each row then enters one Gram matrix, instead of one for each fold that trains on it. In each
    request, `transforms[depth]` selects the rows. The merge of all test sets is the summary that a
    refit needs, so `totals` stores up to `max_total_count` of those.
    """

    folds: Folds
    depth: int
    run_inner_pass: PassFunction
    max_total_count: int
    totals: dict[str, Any] = field(default_factory=dict)

    def run_pass(self, requests: list[Request]) -> Algorithm[list[Any]]:
        depth, n_splits = self.depth, self.folds.n_splits
        similar = defaultdict(list)
        for index, request in enumerate(requests):
            if self._is_mergeable(request):
                transform_ids = map(id, request.transforms[depth + 1 :])
                similar[compute_token(request.summarize), *transform_ids].append(index)
        groups = [group for group in similar.values() if len(group) > n_splits / 2]
        direct_indices = sorted(set(range(len(requests))).difference(*groups))
        test_requests = [
            self._replace_row_set(requests[group[0]], test_set)
            for group in groups
            for test_set in self.folds.test_sets
        ]
        direct_requests = [requests[index] for index in direct_indices]
        summaries = yield from self.run_inner_pass(test_requests + direct_requests)
        replies = dict(zip(direct_indices, summaries[len(test_requests) :], strict=True))
        for group, tests in zip(groups, batched(summaries, n_splits), strict=False):
            for index in group:
                fold = requests[index].transforms[depth].selector.fold  # type: ignore[attr-defined]
                replies[index] = merge_or_return_error(tests[:fold] + tests[fold + 1 :])
            if len(self.totals) < self.max_total_count:
                self.totals[self._compute_key(requests[group[0]])] = merge_or_return_error(tests)
        return [replies[index] for index in range(len(requests))]

    def run_refit_pass(self, requests: list[Request]) -> Algorithm[Sequence[Any]]:
        """Run a pass over all rows, unless `totals` has every requested summary."""
        if self.totals and all(request.matrix_count for request in requests):
            totals = [self.totals.get(self._compute_key(request)) for request in requests]
            if all(isinstance(total, Summary) for total in totals):
                return totals
        return (yield requests)

    def _compute_key(self, request: Request) -> str:
        return compute_token((request.summarize, request.transforms[self.depth + 1 :]))

    def _is_mergeable(self, request: Request) -> bool:
        """Return whether a request is for a training set, and independent of block boundaries."""
        row_set, *transforms = request.transforms[self.depth :] or [None]
        return (
            isinstance(row_set, FoldRows)
            and row_set.selector.is_complement
            and request.matrix_count > 0
            and not any(isinstance(step, CacheMarker) for step in transforms)
            and not request.needs_partition_indices
            and not needs_whole_table(transforms)
        )

    def _replace_row_set(self, request: Request, row_set: RowSet) -> Request:
        chain, depth = request.transforms, self.depth
        return replace(request, transforms=(*chain[:depth], row_set, *chain[depth + 1 :]))
