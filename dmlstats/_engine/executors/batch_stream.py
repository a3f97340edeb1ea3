"""The executor for queries: each pass reads their batches in this process, from start to end."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from dmlstats._dask_internals import get_deferred_source
from dmlstats._engine.core.algorithm import Request
from dmlstats._engine.core.progress import get_current_progress
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.executors.local_pass import PassRunner, unpack_summaries
from dmlstats._engine.graph.alignment import check_row_counts
from dmlstats._engine.graph.map_partitions import slice_rows
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.coalesce import MIN_COALESCED_PARTITION_COUNT
from dmlstats._engine.inputs.table_sources import TableSource
from dmlstats._engine.inputs.table_types import Table, is_dask
from dmlstats._summaries.core.base import Summary


@dataclass(frozen=True)
class BatchStream:
    """Tables that are columns of queries or in memory, and the `reader` of their aligned batches.

    Tables that have the same source share one evaluation of it, and so one Arrow table.
    """

    tables: Sequence[Table]
    sources: list[TableSource | None]
    reader: BlockReader

    @classmethod
    def from_tables(cls, tables: Sequence[Table], reader: BlockReader) -> BatchStream | None:
        """Return the stream, or None unless X is a query and all the tables can be read with it."""
        if get_deferred_source(tables[0]) is None:
            return None
        sources = list(map(get_deferred_source, tables))
        if any(is_dask(table) for table, source in zip(tables, sources, strict=True) if not source):
            return None
        distinct = set(filter(None, sources))
        if any(s.has_snapshot for s in distinct) or sum(s.is_exclusive for s in distinct) > 1:
            return None
        return cls(tables, sources, replace(reader, is_in_memory=False))

    def items(self) -> Generator[tuple[int, list[Any]]]:
        """Evaluate the queries, and yield each batch's index and its rows of each table."""
        with closing(self._read_sources()) as batches:
            start = 0
            for index, batch_by_source in enumerate(batches):
                stop = start + len(batch_by_source[self.sources[0]])
                partitions = [
                    batch_by_source[source] if source else slice_rows(table, start, stop)
                    for table, source in zip(self.tables, self.sources, strict=True)
                ]
                yield index, partitions
                start = stop

    def _read_sources(self) -> Generator[dict[Any, Any]]:
        """Yield equally many rows of each source. Raise if a table ends before another."""
        with ExitStack() as stack:
            readers = {
                source: stack.enter_context(
                    closing(source.read_batches(self._list_columns(source)))
                )
                for source in dict.fromkeys(filter(None, self.sources))
            }
            limits = [table.shape[0] for table in self.tables if not is_dask(table)]
            pending, row_count = {source: source.empty_table for source in readers}, 0
            while True:
                pending = {s: rows or next(readers[s], rows) for s, rows in pending.items()}
                size = min(*map(len, pending.values()), *(n - row_count for n in limits), 2**63)
                if size == 0:
                    break
                yield {source: rows[:size] for source, rows in pending.items()}
                pending = {source: rows[size:] for source, rows in pending.items()}
                row_count += size
            counts = {s: row_count + len(pending[s]) + sum(map(len, readers[s])) for s in readers}
        pairs = zip(self.tables, self.sources, strict=True)
        row_counts = [counts[source] if source else table.shape[0] for table, source in pairs]
        check_row_counts(row_counts, self.reader.selections)

    def _list_columns(self, source: TableSource) -> list[str]:
        """Return the columns of `source` that have a role, or else its first one."""
        selections = [role for role in self.reader.selections if self.sources[role.table] is source]
        labels = {label for selection in selections for label in selection.used_labels}
        names = source.empty_table.column_names
        return [name for name in names if name in labels] or names[:1]


class BatchExecutor:
    """Runs the passes of one algorithm on a `BatchStream`, until they need fixed partitions.

    `is_abandoned` then says that the algorithm must start again, on the sources' snapshots.
    """

    def __init__(self, stream: BatchStream) -> None:
        self.is_abandoned = False
        self._stream, self._has_run = stream, False
        self._runner = PassRunner(get_thread_budget(), progress=get_current_progress())
        # Each thread summarizes a batch of its own, and batches are not coalesced.
        batch_count = min(self._runner.thread_count, MIN_COALESCED_PARTITION_COUNT - 1)
        self._reader = replace(stream.reader, n_partitions=batch_count)

    def run_pass(self, requests: list[Request]) -> Sequence[Summary] | None:
        if any(map(self._needs_snapshot, requests)):
            self.is_abandoned = True
            return None
        self._has_run = True
        self._runner.progress.start_pass(requests, 0)
        with ExitStack() as stack:
            batches: Any = _ClosingBatches(self._stream, stack)
            summary = self._runner.run_pass(self._reader, batches, requests)
        return unpack_summaries(summary, self._reader)

    def _needs_snapshot(self, request: Request) -> bool:
        """Return whether a pass addresses rows by position, or evaluating again would not do."""
        if request.uses_cache or request.lineage or request.needs_row_offsets:
            return True
        if any(getattr(key, "needs_partition_index", False) for key in self._reader.keys):
            return True
        sources = filter(None, self._stream.sources)
        is_repeated = self._has_run or request.is_multipass
        return is_repeated and not all(source.has_ordered_plan for source in sources)


@dataclass(frozen=True)
class _ClosingBatches:
    """The partitions of a pass. `stack` ends their read, which a traceback would keep open."""

    stream: BatchStream
    stack: ExitStack

    def items(self) -> Iterator[tuple[int, list[Any]]]:
        self.stack.close()  # A pass may be repeated.
        return self.stack.enter_context(closing(self.stream.items()))
