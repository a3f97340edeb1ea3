"""Runs the programs of `LazyState.run_on_ranks`, once a pass has built their state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from dmlstats._engine.core.algorithm import Request
from dmlstats._engine.core.checkpoints import Checkpoint
from dmlstats._engine.core.rank_program import PartLoader, RankContext
from dmlstats._engine.executors.local_pass import PassRunner
from dmlstats._engine.executors.state_store import StateStore, StoredState
from dmlstats.collectives import Communicator


def take_program_states(store: StateStore, requests: list[Request]) -> dict[str, list[StoredState]]:
    """Remove the states that the programs of `requests` use, and return them by their token."""
    lineages = {r.lineage[-1].token: r.lineage for r in requests if r.program is not None}
    return {token: store.take_states(lineage) for token, lineage in lineages.items()}


@contextmanager
def closing_states(states: Mapping[str, Sequence[StoredState]]) -> Iterator[None]:
    try:
        yield
    finally:
        for state in chain(*states.values()):
            state.close()


def run_programs(
    requests: list[Request],
    parts: Mapping[str, Sequence[PartLoader]],
    runner: PassRunner,
    comm: Communicator | None,
) -> dict[int, Any]:
    """Run the programs one after another, and return their results by the request's index."""
    results = {}
    for index, request in enumerate(requests):
        if request.program is not None:
            token = request.lineage[-1].token
            context = RankContext(
                parts[token], runner.thread_count, runner.reducer, comm, runner.progress,
                Checkpoint(token, request.program),
            )  # fmt: skip
            results[index] = request.program(context)
    return results
