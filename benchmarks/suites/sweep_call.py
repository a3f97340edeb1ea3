"""The definition of a call in the sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.data import Shape
from benchmarks.suites.sweep_inputs import SMALL_ROWS, Case, Input
from benchmarks.timing import MAX_PEER_ERROR

Function = Callable[..., Any]


class Staged(NamedTuple):
    """An implementation whose first argument, such as a fitted model, is built untimed."""

    setup: Callable[[Input], Any]
    run: Function


Implementation = Function | Staged


@dataclass(frozen=True)
class Call:
    """A public function or method, and its peers. All take the input's `roles` as arguments."""

    name: str
    roles: tuple[str, ...]
    candidate: Implementation
    peers: dict[str, Implementation]
    # Without a peer for the interface, the data is computed and given to the `peers`.
    array_peers: dict[str, Implementation] = field(default_factory=dict)
    frame_peers: dict[str, Implementation] = field(default_factory=dict)
    # The name of dmlstats's parameter for weights. Peers that take them do so as `sample_weight`.
    weights: str | None = None
    weighted_peers: dict[str, Implementation] = field(default_factory=dict)
    extract_values: Function = lambda result: result
    tolerance: float = MAX_PEER_ERROR
    skips_missing: bool = False
    # The column count, for a call that does not take the table, and the divisor of its row count.
    columns: int | None = None
    row_divisor: int = 1
    # Operations for each row, given the column count, if they take longer than the read.
    operations: Callable[[int], float] = lambda p: 0
    # The cases to run, if not all.
    cases: tuple[str, ...] = ()

    def applies_to(self, case: Case) -> bool:
        return all(
            [
                not self.cases or case.name in self.cases,
                not case.only or self.name in case.only,
                not case.roles or not case.roles.isdisjoint(self.roles),
                not (case.columns and self.columns),
                case.values != "weighted" or self.weights is not None,
                case.values != "missing" or self.skips_missing,
            ]
        )

    def shape(self, case: Case, base: Shape) -> Shape:
        """Return a shape with as many values as the base, or a narrow one with fewer."""
        column_count = self.columns or case.columns or base.p
        n_rows = base.n * base.p // max(column_count, 8) // self.row_divisor
        return Shape(SMALL_ROWS if case.small else max(n_rows, SMALL_ROWS), column_count)

    def get_peers(self, case: Case) -> dict[str, Implementation]:
        """Return the peers that take the input as it is. On Dask there may be none."""
        if case.on_dask:
            return self.frame_peers if case.interface == "parquet" else self.array_peers
        if case.values != "weighted":
            return self.peers
        name, peer = next(iter(self.peers.items()))
        return self.weighted_peers or {
            f"{name} on repeated rows": partial(_call_on_repeated_rows, peer)
        }

    def bind(self, implementation: Implementation, data: Input) -> Callable[[], Any]:
        """Return the call to time."""
        arguments = [data[role] for role in self.roles]
        keyword = self.weights if implementation is self.candidate else "sample_weight"
        weights = {keyword: data["weights"]} if data.case.values == "weighted" else {}
        if isinstance(implementation, Staged):
            return partial(implementation.run, implementation.setup(data), *arguments, **weights)
        return partial(implementation, *arguments, **weights)


def _call_on_repeated_rows(peer: Function, *arguments: Any, sample_weight: Any) -> Any:
    return peer(*(np.repeat(argument, sample_weight.astype(int), axis=0) for argument in arguments))
