"""The protocol by which an algorithm requests passes, independent of the executor."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

from dmlstats._engine.core.rank_program import RankContext, RankProgram
from dmlstats._engine.core.tokenize import compute_token
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.reducer import run_in_lockstep
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.threads import limit_blas_for_small_solve

# BLAS starts no threads for a summary of up to this many elements.
_MAX_UNTHREADED_ELEMENTS = 2**12


@dataclass(frozen=True)
class BlockState:
    """The state of one block. The source rows are read only if `get_block` is called."""

    arrays: dict[str, Array]
    get_block: Callable[[], Block]


# Returns the arrays that it created or changed. It may change them in place.
type StateFunction = Callable[[BlockState], dict[str, Array]]


@dataclass(frozen=True, eq=False)
class StateStep:
    """One function of a lineage. `token` identifies the state after it, on every rank."""

    token: str
    function: StateFunction

    def __dask_tokenize__(self) -> str:
        return self.token


# The steps that build a block's state from no arrays. The first is the root.
type Lineage = tuple[StateStep, ...]


@dataclass(frozen=True)
class Request:
    """One summary to compute for every block. The methods of `LazyRows` describe the fields.

    With a `lineage`, `summarize` receives each block's `BlockState`, and otherwise the block.
    With a `program` too, the reply is its result instead of the summary.
    """

    summarize: Callable[[Any], Summary]
    transforms: tuple[Callable[[Block], Block], ...] = ()
    column_count: int = 0
    matrix_count: int = 0
    loss: float | None = None
    element_count: int = 0
    needs_row_offsets: bool = False
    needs_partition_indices: bool = False
    is_multipass: bool = False
    lineage: Lineage = ()
    program: RankProgram | None = None

    @property
    def nbytes(self) -> int:
        return 8 * (self.matrix_count * self.column_count**2 + self.element_count)

    @property
    def uses_cache(self) -> bool:
        return any(isinstance(transform, CacheMarker) for transform in self.transforms)


@dataclass(frozen=True)
class CacheMarker:
    """Marks the position in a chain of transforms at which an executor may cache the blocks.

    `token` identifies the transforms before it, on every rank and in every pass. With `convert`,
    see `LazyRows.cache_converted`.
    """

    token: str
    convert: Callable[[Block], Block] | None = None

    def __call__(self, block: Block) -> Block:
        return block


# Yields the requests of one pass at a time, and is sent their summaries in the same order.
type Algorithm[T] = Generator[list[Request], Sequence[Any], T]


@dataclass(frozen=True)
class LazyRows:
    """An algorithm's handle to the data. `n_rows` is None if only a pass could count the rows.

    If `is_in_memory`, a pass that reads only a few rows of each block has a negligible cost.
    """

    n_features: int
    n_targets: int
    dtype: np.dtype
    n_rows: int | None = None
    is_in_memory: bool = True
    transforms: tuple[Callable[[Block], Block], ...] = ()
    sparse: bool = False
    may_cache: bool = True
    needs_row_offsets: bool = False
    needs_partition_indices: bool = False
    is_multipass: bool = False

    @property
    def n_columns(self) -> int:
        return self.n_features + self.n_targets

    def reduce[S: Summary](
        self,
        summarize: Callable[[Block], S] | Callable[[BlockState], S],
        matrix_count: int = 0,
        loss: float | None = None,
        element_count: int = 0,
        lineage: Lineage = (),
    ) -> Algorithm[S]:
        """Run one pass, and return the merged summary of all blocks.

        `matrix_count` is the number of p×p matrices in a summary: the pass raises if they cannot
        fit in memory. `element_count` is the size of any other large summary, and limits how many
        are held at a time. `loss` is an iterative algorithm's latest, for the progress bar.
        Only `LazyState.reduce` passes a `lineage`.
        """
        request = Request(
            summarize, self.transforms, self.n_columns, matrix_count, loss, element_count,
            self.needs_row_offsets, self.needs_partition_indices, self.is_multipass, lineage,
        )  # fmt: skip
        return (yield [request])[0]

    def map(self, transform: Callable[[Block], Block], **changes: Any) -> LazyRows:
        """Return these rows after `transform`, which runs inside each later pass."""
        return replace(self, transforms=(*self.transforms, transform), **changes)

    def with_row_offsets(self) -> LazyRows:
        """Return these rows with `Block.row_offset` set. Unknown lengths are counted once."""
        return replace(self, needs_row_offsets=True)

    def with_partition_indices(self) -> LazyRows:
        """Return these rows uncoalesced, so that `Block.partition_index` is defined."""
        return replace(self, needs_partition_indices=True)

    def expect_more_passes(self) -> LazyRows:
        """Return these rows for a fit of a few passes: expensive lazy input is evaluated once."""
        return replace(self, is_multipass=self.may_cache)

    def cache(self) -> LazyRows:
        """Return these rows for many passes: their blocks stay in memory, as far as they fit.

        On lazy input this may restart the algorithm on the persisted input, so call it first.
        """
        is_cached = self.transforms and isinstance(self.transforms[-1], CacheMarker)
        if is_cached or not self.may_cache:
            return self
        return self.map(CacheMarker(compute_token(self.transforms) if self.transforms else ""))

    def cache_converted(self, convert: Callable[[Block], Block]) -> LazyRows:
        """Return these rows with a cached `convert(block)` for each block that the cache can hold.

        `convert` copies dense features to a faster layout in `Block.dtype`, or returns the block.
        The other blocks stay as they are, since converting them in every pass would cost more.
        """
        return self.map(CacheMarker(compute_token(self.transforms), convert))

    def create_state(self, initialize: StateFunction) -> LazyState:
        """Return partition state for these rows, whose arrays `initialize` creates per block."""
        return LazyState(self, ()).update(initialize)


@dataclass(frozen=True)
class LazyState:
    """An algorithm's handle to partition state: arrays that are stored beside each block.

    The functions of `lineage` must be deterministic. Each runs once per block, inside the next pass
    that uses the state, and all run again for a block whose state was lost. The arrays are freed
    when the fit ends, and on ranks as soon as the algorithm has dropped its handles.

    Streamed passes evaluate the input again, so its row order must be the same in each evaluation.
    """

    rows: LazyRows
    lineage: Lineage

    def update(self, function: StateFunction) -> LazyState:
        """Return the state after `function`. Using this handle again would cost a rebuild."""
        token = compute_token((self.lineage[-1:] or self.rows.transforms, function))
        return LazyState(self.rows, (*self.lineage, StateStep(token, function)))

    def reduce[S: Summary](
        self,
        summarize: Callable[[BlockState], S],
        loss: float | None = None,
        element_count: int = 0,
    ) -> Algorithm[S]:
        """Do `LazyRows.reduce` over the states, which `summarize` must not change or retain."""
        return self.rows.reduce(summarize, 0, loss, element_count, self.lineage)

    def run_on_ranks[T](self, program: Callable[[RankContext], T]) -> Algorithm[T]:
        """Build the state in one pass, run `program` on every rank, and return rank 0's result.

        It suits a fit of thousands of small steps, which then exchange only their own collectives.
        The state of lazy input is persisted, so the source is not read again. Programs of one pass
        share equal states. After a lost worker the program starts again, on the remaining ones.
        """
        (request,) = next(self.reduce(_summarize_nothing))
        return (yield [replace(request, program=program)])[0]


def _summarize_nothing(_: BlockState) -> SummaryTuple:
    return SummaryTuple(())


def run_in_shared_passes(algorithms: Iterable[Algorithm[Any]]) -> Algorithm[list[Any]]:
    """Advance `algorithms` in lockstep, so that they share passes, and return their results."""
    return run_in_lockstep(algorithms, partial(_run_shared_pass, {}))


def _run_shared_pass(
    tokens: dict[int, tuple[str, Any]], pending: dict[int, list[Request]]
) -> Algorithm[dict[int, Any]]:
    """Run the distinct requests of `pending`, and return each algorithm's summaries by its index.

    Equal transforms become one object, which a pass then runs once. Most recur in the next pass,
    so `tokens` is left with this pass's by id, each with its function, which reserves that id.
    """
    if len(pending) == 1:
        return dict.fromkeys(pending, (yield next(iter(pending.values()))))
    previous_tokens = tokens.copy()
    tokens.clear()
    functions: dict[str, Any] = {}
    distinct: dict[Hashable, Request] = {}

    def get_token(function: Any) -> str:
        if (key := id(function)) not in tokens:
            tokens[key] = previous_tokens.get(key) or (compute_token(function), function)
        functions.setdefault(tokens[key][0], function)
        return tokens[key][0]

    def add_request(request: Request) -> Hashable:
        chain = tuple(map(get_token, request.transforms))
        state_token = request.lineage and request.lineage[-1].token
        summarize_token = get_token(request.program or request.summarize)
        key = summarize_token, chain, request.needs_row_offsets, state_token
        if key not in distinct or request.is_multipass:
            distinct[key] = replace(request, transforms=tuple(functions[t] for t in chain))
        return key

    keys = {index: list(map(add_request, requests)) for index, requests in pending.items()}
    summaries = dict(zip(distinct, (yield list(distinct.values())), strict=True))
    return {index: [summaries[key] for key in keys[index]] for index in pending}


def run_algorithm[T](
    algorithm: Algorithm[T], run_pass: Callable[[list[Request]], Sequence[Summary] | None]
) -> T:
    """Return the result of `algorithm`. If `run_pass` returns None, abandon it and return None."""
    summaries: Any = None
    requests: list[Request] = []
    while True:
        try:
            with _limit_blas_threads(requests):
                requests = algorithm.send(summaries)
        except StopIteration as stop:
            return stop.value
        if (summaries := run_pass(requests)) is None:
            return summaries  # type: ignore[return-value]


def _limit_blas_threads(requests: list[Request]) -> AbstractContextManager[None]:
    """Limit the threads of the solve after a pass, whose size is estimated from `requests`."""
    # Work on a matrix of a few columns is as quick as on a square one with 1/8 of the elements.
    orders = [
        request.column_count if request.matrix_count else isqrt(request.element_count // 8)
        for request in requests
        if request.matrix_count or request.element_count > _MAX_UNTHREADED_ELEMENTS
    ]
    return limit_blas_for_small_solve(max(orders)) if any(orders) else nullcontext()
