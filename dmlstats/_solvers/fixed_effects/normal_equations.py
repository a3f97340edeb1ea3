"""Products with the Gram matrix of the factors' dummy columns: from pair tables, or by passes.

The first factor is the largest. Its block of that matrix is diagonal, so it is eliminated exactly,
and the iterative solver works on the Schur complement, for the levels of the other factors.
Arrays here have a row for each level, and a column for each right-hand side.
"""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.scatter",
    "dmlstats.devices.cpu.fixed_effects.approximate_cholesky",
    "dmlstats.devices.cpu.fixed_effects.elimination",
    "dmlstats.devices.cpu.fixed_effects.graph",
    "scipy.sparse",
]

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import combinations, pairwise
from operator import iadd
from typing import Any, Self

import numpy as np
from dask.system import CPU_COUNT
from scipy.sparse import hstack

from dmlstats._engine.core.algorithm import Algorithm, BlockState, LazyRows, LazyState
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._solvers.fixed_effects.levels import Levels
from dmlstats._solvers.fixed_effects.pair_tables import Components, PairTable, list_weighted_edges
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats.devices import device_of
from dmlstats.devices.cpu.elementwise.scatter import add_rows, subtract_rows
from dmlstats.devices.cpu.fixed_effects.approximate_cholesky import LaplacianFactor
from dmlstats.devices.cpu.fixed_effects.elimination import COLUMN_MULTIPLE, subtract_eliminated
from dmlstats.devices.cpu.fixed_effects.graph import build_adjacency
from dmlstats.devices.cpu.threads import run_in_order

type Pair = tuple[int, int]
type Preconditioner = Callable[[np.ndarray], np.ndarray]

# Conjugate gradients resolve a factor with this few levels without a preconditioner.
_MAX_UNFACTORED_LEVELS = 32
# Up to this size, the Schur complement is formed to find its rank.
_MAX_DENSE_LEVELS = 1000
_MIN_DENSE_FRACTION, _DENSE_CHUNK_ROWS = 0.03, 4096
# For a Schur complement that is scaled by the levels' weights.
_MIN_EIGENVALUE = 1e-12
# Below this, threads cost more than they save.
_MIN_THREADED_EDGES = 2**16
# The number of jobs depends on the cores only, so that any thread count gives identical results.
_MAX_JOBS = min(max(CPU_COUNT, 2), 16)


def list_pairs(factor_count: int) -> list[Pair]:
    return list(combinations(range(factor_count), 2))


@dataclass(frozen=True)
class NormalEquations(ABC):
    """`weights` has the total weight of each level, and `components` the labels for each pair."""

    levels: Levels
    weights: np.ndarray
    components: dict[Pair, np.ndarray]

    @property
    def first_weights(self) -> np.ndarray:
        return self.weights[: self.levels.sizes[0]]

    @property
    def other_weights(self) -> np.ndarray:
        return self.weights[self.levels.sizes[0] :]

    @abstractmethod
    def sum_by_first(self, others: np.ndarray) -> Algorithm[np.ndarray]:
        """Return the weighted sum of the rows' effects `others`, in each level of the first."""

    @abstractmethod
    def sum_by_others(self, first: np.ndarray, others: np.ndarray) -> Algorithm[np.ndarray]:
        """Return the weighted sum of all the rows' effects, in each level of the other factors."""

    def multiply_schur(self, others: np.ndarray) -> Algorithm[np.ndarray]:
        first = yield from self.sum_by_first(others)
        first /= -self.first_weights[:, None]
        return (yield from self.sum_by_others(first, others))

    def build_preconditioner(self) -> Preconditioner | None:
        """Return a preconditioner for poorly connected factors, if there is one."""
        return None

    def compute_rank(self) -> int | None:
        """Return the rank of the dummy columns, if it is cheap to compute."""
        return None


def _return_without_pass[T](value: T) -> Algorithm[T]:
    yield from ()
    return value


@dataclass(frozen=True)
class TableEquations(NormalEquations):
    """Works in this process, on a sparse matrix for each pair of factors."""

    tables: dict[Pair, Any]
    thread_count: int

    @classmethod
    def from_tables(cls, levels: Levels, weights: np.ndarray, tables: list[PairTable]) -> Self:
        edge_count = sum(len(chunk.left) for table in tables for chunk in table.chunks or ())
        thread_count = get_thread_budget() if edge_count >= _MIN_THREADED_EDGES else 1
        jobs: list[Callable[[], Any]] = [
            partial(build, table.chunks or (), table.shape)
            for build in (build_adjacency, Components.from_edges)
            for table in tables
        ]
        results, pairs = list(run_in_order(jobs, thread_count)), list_pairs(len(levels.sizes))
        components = dict(zip(pairs, (item.labels for item in results[len(pairs) :]), strict=True))
        return cls(
            levels, weights, components, dict(zip(pairs, results, strict=False)), thread_count
        )

    def _map(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        jobs = (partial(function, *items) for items in zip(*arguments, strict=True))
        return list(run_in_order(jobs, self.thread_count))

    def _split(self, others: np.ndarray) -> list[np.ndarray]:
        """Return the part of each factor, of which the first is empty."""
        return np.split(others, self.levels.offsets[1:-1] - self.levels.sizes[0])

    @cached_property
    def _links(self) -> Any:
        """The tables of the first factor, side by side."""
        tables = [table for (left, _), table in self.tables.items() if left == 0]
        return hstack(tables, "csr") if len(tables) > 1 else tables[0]

    def sum_by_first(self, others: np.ndarray) -> Algorithm[np.ndarray]:
        return _return_without_pass(np.column_stack(self._map(self._links.dot, others.T)))

    def sum_by_others(self, first: np.ndarray, others: np.ndarray) -> Algorithm[np.ndarray]:
        sums = np.column_stack(self._map(self._links.T.dot, first.T))
        return _return_without_pass(sums + self._multiply_others(others))

    def multiply_schur(self, others: np.ndarray) -> Algorithm[np.ndarray]:
        links, column_count = self._links, others.shape[1]
        padded = np.ascontiguousarray(
            np.pad(others, [(0, 0), (0, -column_count % COLUMN_MULTIPLE)])
        )

        def eliminate_rows(start: int, stop: int) -> np.ndarray:
            sums, weights = np.zeros(padded.shape), self.first_weights[start:stop]
            subtract_eliminated(
                links.indptr[start:], links.indices, links.data, weights, padded, sums
            )
            return sums[:, :column_count]

        # Each job has a result as long as `others`, which must stay small beside its edges.
        job_count = np.clip(links.nnz // max(4 * len(others), _MIN_THREADED_EDGES), 1, _MAX_JOBS)
        bounds = links.indptr.searchsorted(np.linspace(0, links.nnz, job_count + 1, dtype=np.int32))
        jobs = [
            partial(self._multiply_others, others),
            *(partial(eliminate_rows, *rows) for rows in pairwise(bounds)),
        ]
        return _return_without_pass(reduce(iadd, run_in_order(jobs, self.thread_count)))

    def _multiply_others(self, others: np.ndarray) -> np.ndarray:
        """Return the product with the Gram matrix of the other factors alone."""
        sums = self.other_weights[:, None] * others
        parts, part_sums = self._split(others), self._split(sums)
        for (left, right), table in self.tables.items():
            if left:
                part_sums[left] += table @ parts[right]
                part_sums[right] += table.T @ parts[left]
        return sums

    def build_preconditioner(self) -> Preconditioner | None:
        """Add up approximate solutions for each pair of factors alone (additive Schwarz)."""
        sizes = self.levels.sizes
        pairs = [pair for pair in self.tables if sizes[pair[1]] > _MAX_UNFACTORED_LEVELS]
        if not pairs:
            return None
        factors = self._map(LaplacianFactor.from_bipartite_graph, [self.tables[p] for p in pairs])
        is_small = np.repeat(np.array(sizes[1:]) <= _MAX_UNFACTORED_LEVELS, sizes[1:])
        inverse_weights, weights = is_small / self.other_weights, self._split(self.other_weights)

        def precondition(residual: np.ndarray) -> np.ndarray:
            result = residual * inverse_weights
            parts, result_parts = self._split(residual), self._split(result)
            for (left, right), factor in zip(pairs, factors, strict=True):
                if left == 0:
                    result_parts[right] += factor.solve(parts[right])
                    continue
                table, means = self.tables[left, right], parts[left] / weights[left]
                solution = factor.solve(parts[right] - table.T @ means)
                result_parts[right] += solution
                result_parts[left] += means - table @ solution / weights[left]
            return result

        return lambda residuals: np.column_stack(self._map(precondition, residuals.T))

    def compute_rank(self) -> int | None:
        sizes, weights = self.levels.sizes, self.other_weights
        if len(weights) > _MAX_DENSE_LEVELS:
            return None
        schur, indices = np.diag(weights), self._split(np.arange(len(weights)))
        for (left, right), table in self.tables.items():
            if left:  # `eigvalsh` reads the lower triangle.
                schur[np.ix_(indices[right], indices[left])] = table.T.toarray()
        links = self._links.copy()
        links.data /= np.sqrt(self.first_weights).repeat(np.diff(links.indptr))
        if links.nnz < _MIN_DENSE_FRACTION * sizes[0] * len(weights):
            schur -= (links.T @ links).toarray()
        else:
            for start in range(0, sizes[0], _DENSE_CHUNK_ROWS):
                chunk = links[start : start + _DENSE_CHUNK_ROWS].toarray()
                schur -= chunk.T @ chunk
        eigenvalues = np.linalg.eigvalsh(schur / np.sqrt(np.outer(weights, weights)))
        return sizes[0] + int((eigenvalues > _MIN_EIGENVALUE).sum())


@dataclass(frozen=True)
class RowEquations(NormalEquations):
    """Makes passes over the rows' levels, which are partition state, if no pair table fits."""

    state: LazyState

    @classmethod
    def from_rows(cls, levels: Levels, weights: np.ndarray, rows: LazyRows) -> Algorithm[Self]:
        state, pairs = (
            rows.create_state(partial(_store_levels, levels)),
            list_pairs(len(levels.sizes)),
        )
        summary: Any = yield from state.reduce(
            partial(_find_components, levels.sizes), element_count=len(pairs) * len(weights)
        )
        components = dict(zip(pairs, (item.labels for item in summary.members), strict=True))
        return cls(levels, weights, components, state)

    def sum_by_first(self, others: np.ndarray) -> Algorithm[np.ndarray]:
        return self._sum_effects(others, range(1, len(self.levels.sizes)), range(1))

    def sum_by_others(self, first: np.ndarray, others: np.ndarray) -> Algorithm[np.ndarray]:
        factors = range(len(self.levels.sizes))
        return self._sum_effects(np.vstack([first, others]), factors, factors[1:])

    def _sum_effects(
        self, effects: np.ndarray, sources: range, targets: range
    ) -> Algorithm[np.ndarray]:
        summarize = partial(_sum_effects, self.levels.offsets, effects, sources, targets)
        element_count = effects.shape[1] * len(self.weights)
        return (yield from self.state.reduce(summarize, element_count=element_count)).values


def _store_levels(levels: Levels, state: BlockState) -> dict[str, np.ndarray]:
    block = state.get_block()
    arrays = {"codes": np.array(levels.encode_rows(block))}
    return arrays if block.weights is None else arrays | {"weights": block.weights.copy()}


def _download_state(state: BlockState) -> tuple[np.ndarray, Any]:
    """Return the rows' levels and any weights. State follows the device of the source rows."""
    arrays = {name: device_of(array).to_host(array) for name, array in state.arrays.items()}
    return arrays["codes"], arrays.get("weights")


def _find_components(sizes: list[int], state: BlockState) -> SummaryTuple:
    codes, weights = _download_state(state)
    components = (
        Components.from_edges(
            [list_weighted_edges(codes[f], codes[g], weights)], (sizes[f], sizes[g])
        )
        for f, g in list_pairs(len(sizes))
    )
    return SummaryTuple(tuple(components))


def _sum_effects(
    offsets: np.ndarray, effects: np.ndarray, sources: range, targets: range, state: BlockState
) -> ArraySum:
    """Sum the `effects` of the factors `sources` by the levels of the factors `targets`."""
    codes, weights = _download_state(state)
    totals = np.zeros((codes.shape[1], effects.shape[1]))
    for factor in sources:
        subtract_rows(effects[offsets[factor] - offsets[sources.start] :], codes[factor], totals)
    totals *= -1 if weights is None else -weights[:, None]
    sums = np.zeros((offsets[targets.stop] - offsets[targets.start], effects.shape[1]))
    for factor in targets:
        add_rows(totals, codes[factor], sums[offsets[factor] - offsets[targets.start] :])
    return ArraySum(sums)
