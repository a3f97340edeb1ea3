"""Tables whose rows are paired by position, and their aligned partitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from dmlstats._dask_internals import get_deferred_source
from dmlstats._engine.graph.map_partitions import (
    collect_partitions,
    concat_lists,
    count_partitions,
    get_known_lengths,
    map_partitions_by_position,
    prefer_task_shuffle,
    repartition_to_lengths,
)
from dmlstats._engine.graph.row_order import (
    count_lengths,
    count_lengths_and_check_indexes,
    have_same_source,
    make_deterministic,
    select_first_column,
    share_row_order,
)
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.column_selection import Selection, get_partition_length
from dmlstats._engine.inputs.table_types import (
    Table,
    get_column_labels,
    get_first_future,
    get_persisted_partitions,
    is_dask,
)

# The row count of each table at one partition index.
type Lengths = tuple[int, ...]


class AlignedTables(list[Table]):
    """Tables in which row i is the same observation. The constructor raises if it may not be.

    The first Dask collection is the reference, and the other tables are repartitioned to match it.
    Dask rarely knows the lengths of partitions. So where all tables have equally many, the first
    read assumes that they match, and counts the rows as it goes. If they differ, it is repeated.

    `lengths` has each table's partition lengths once they are counted. Methods that take
    `selections` read only those columns, and name their roles in errors. `query` is the caller's X
    if that is a query, which decides the type of per-row results.
    """

    lengths: list[list[int]] | None = None

    def __init__(self, tables: Sequence[Table] = ()) -> None:
        super().__init__(share_row_order(tables))
        self.query = tables[0] if tables and get_deferred_source(tables[0]) else None

    def replace_tables(self, tables: Iterable[Table]) -> Self:
        """Return other forms of these tables, which have the same partition lengths."""
        result = copy(self)
        result[:] = tables
        return result

    @contextmanager
    def fix_row_order(self) -> Iterator[Self]:
        """Yield tables whose rows keep their positions in all graphs built inside this context."""
        with prefer_task_shuffle() if any(map(is_dask, self)) else nullcontext():
            yield self.replace_tables(map(make_deterministic, self))

    def compute(self, selections: Sequence[Selection] = ()) -> AlignedTables:
        """Return the tables in memory. Use it where the first and largest is there already."""
        if not any(map(is_dask, self)):
            return self
        tables = [table.compute() if is_dask(table) else table for table in self]
        check_row_counts([table.shape[0] for table in tables], selections)
        return AlignedTables(tables)

    @property
    def reference_index(self) -> int:
        return next((index for index, table in enumerate(self) if is_dask(table)), 0)

    @property
    def partition_count(self) -> int:
        return count_partitions(self[self.reference_index])

    @property
    def are_lengths_known(self) -> bool:
        return self.lengths is not None or None not in map(get_known_lengths, self)

    def get_partition_lengths(self, selections: Sequence[Selection] = ()) -> list[int]:
        """Return the row counts of the aligned partitions. They are counted at most once."""
        if self.lengths is None and (self.are_lengths_known or not self._may_match()):
            self._set_lengths(count_lengths_and_check_indexes(self), selections)
        if self.lengths is None:
            lengths = collect_partitions(get_lengths, self._align_partitions(()), "count")
            self.verify_lengths(lengths, selections)
        assert self.lengths is not None
        return self.lengths[self.reference_index]

    def get_persisted_partitions(self) -> list[list[Any]] | None:
        """Return the tables' futures or data at each partition index.

        Return None unless all tables are persisted on one kind of scheduler, with equal lengths.
        """
        by_table = list(filter(None, map(get_persisted_partitions, self)))
        kinds = {(len(partitions), get_first_future(partitions) is None) for partitions in by_table}
        if len(by_table) < len(self) or len(kinds) > 1:
            return None
        needs_count = len(self) > 1 and not have_same_source(self)
        if needs_count and len({tuple(count_lengths(table)) for table in self}) > 1:
            return None
        return list(map(list, zip(*by_table, strict=True)))

    def map_partitions(
        self,
        function: Callable[..., Any],
        purpose: str,
        selections: Sequence[Selection] | None = None,
    ) -> LazyPartitions:
        """Return `function(index, *partitions)` for each partition index, lazily.

        Until `lengths` is set, `function` must check that its partitions have equal lengths.
        """
        if self.lengths is None and not self._may_match():
            self.get_partition_lengths(selections or ())
        return map_partitions_by_position(function, self._align_partitions(selections), purpose)

    def map_each_partition(
        self, functions: Sequence[Callable[..., Any]], selections: Sequence[Selection]
    ) -> LazyPartitions:
        """Return `functions[index](index, *partitions)` lazily. The lengths must be counted."""
        arguments = self.map_partitions(_pack_arguments, "read", selections)
        return arguments.map_each([partial(_call_with_arguments, item) for item in functions])

    def reduce_partitions[T](
        self,
        function: Callable[..., T] | list[Callable[..., T]],
        merge: Callable[[list[T]], T],
        fan_in: int,
        selections: Sequence[Selection],
    ) -> T:
        """Compute and merge `function(index, *partitions)`, or `function[index](...)` of a list."""
        if isinstance(function, list):
            tasks = [partial(_call_if_aligned, item) for item in function]
            results = self.map_each_partition(tasks, selections)
        else:
            task = partial(_call_if_aligned, function)
            results = self.map_partitions(task, "summarize", selections)
        lengths, merged = results.reduce(partial(_merge_if_aligned, merge), fan_in)
        if self.verify_lengths(lengths, selections):
            return merged[0]
        return self.reduce_partitions(function, merge, fan_in, selections)

    def verify_lengths(self, observed: list[Lengths], selections: Sequence[Selection]) -> bool:
        """Record the lengths that a read observed at each index. Return whether they matched."""
        lengths = list(map(list, zip(*observed, strict=True)))
        reference = (self.lengths or lengths)[self.reference_index]
        is_aligned = all(table_lengths == reference for table_lengths in lengths)
        if self.lengths is None:
            self._set_lengths(lengths, selections)
        elif not is_aligned:
            raise ValueError(
                "The partitions' lengths changed between two reads, so the result would be wrong. "
                "Persist the data, or keep its files unchanged during the work."
            )
        return is_aligned

    def _set_lengths(self, lengths: list[list[int]], selections: Sequence[Selection]) -> None:
        check_row_counts(list(map(sum, lengths)), selections)
        self.lengths = lengths

    def _may_match(self) -> bool:
        """Return whether the tables' partitions may have equal lengths, without reading them."""
        known_lengths = set(map(tuple, filter(None, map(get_known_lengths, self))))
        are_dask = all(map(is_dask, self))
        return are_dask and len(known_lengths) < 2 and len(set(map(count_partitions, self))) == 1

    def _align_partitions(self, selections: Sequence[Selection] | None) -> list[Any]:
        tables: list[Any] = list(self)
        if selections is not None:
            tables = [self._project_columns(index, selections) for index in range(len(self))]
        if self.lengths is None:
            return tables
        target_lengths = self.lengths[self.reference_index]
        pairs = zip(tables, self.lengths, strict=True)
        return [repartition_to_lengths(*pair, target_lengths) for pair in pairs]

    def _project_columns(self, index: int, selections: Sequence[Selection]) -> Any:
        """Return a table without the columns that no selection uses, which Dask then skips."""
        table, table_selections = (
            self[index],
            [selection for selection in selections if selection.table == index],
        )
        lengths = self.lengths[index] if self.lengths else get_known_lengths(table)
        if not table_selections and lengths is not None:
            return repartition_to_lengths(np.empty((sum(lengths), 0)), [sum(lengths)], lengths)
        labels = get_column_labels(table)
        if labels is None or not is_dask(table) or not labels.is_unique:
            return table
        used_labels = {label for selection in table_selections for label in selection.used_labels}
        if not (projection := [label for label in labels if label in used_labels]):
            return select_first_column(table)
        return table if len(projection) == len(labels) else table[projection]


def check_row_counts(row_counts: Sequence[int | None], selections: Sequence[Selection]) -> None:
    """Raise if the tables' row counts differ. None stands for a count that is not known."""
    known = [(index, count) for index, count in enumerate(row_counts) if count is not None]
    if mismatches := [(index, count) for index, count in known if count != known[0][1]]:
        (index, row_count), (other_index, other_count) = known[0], mismatches[0]
        roles = {role.table: role.origin.role for role in reversed(selections) if role.n_columns}
        message = f"Found input variables with inconsistent numbers of samples: {list(row_counts)}."
        if index in roles and other_index in roles:
            message += (
                f" {roles[index]} has {row_count} rows, but {roles[other_index]} has {other_count}."
            )
        raise ValueError(message)


def get_lengths(*partitions: Any) -> Lengths:
    return tuple(map(get_partition_length, partitions))


def _call_if_aligned(
    function: Callable[..., Any], index: int, *partitions: Any
) -> tuple[list[Lengths], list[Any]]:
    """Return the partitions' lengths, and a list that holds the result unless they differ."""
    lengths = get_lengths(*partitions)
    return [lengths], [function(index, *partitions)] if len(set(lengths)) == 1 else []


def _merge_if_aligned(
    merge: Callable[[list[Any]], Any], outcomes: list[tuple[list[Lengths], list[Any]]]
) -> tuple[list[Lengths], list[Any]]:
    lengths, results = map(concat_lists, zip(*outcomes, strict=True))
    return lengths, [merge(results)] if len(results) == len(outcomes) else []


def _pack_arguments(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def _call_with_arguments(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)
