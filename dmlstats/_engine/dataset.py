"""The input of a fit, statistic or prediction, and the choice of the executor that reads it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_algorithm
from dmlstats._engine.core.compile_processes import start_background_compilation
from dmlstats._engine.core.progress import get_current_progress, show_progress_bar
from dmlstats._engine.core.resources import get_current_worker, select_working_device
from dmlstats._engine.executors.batch_stream import BatchExecutor, BatchStream
from dmlstats._engine.executors.local_pass import make_no_rows_error
from dmlstats._engine.executors.partition_cache import PartitionCache
from dmlstats._engine.executors.spmd import run_on_partitions, run_on_this_rank
from dmlstats._engine.executors.streaming import StreamingExecutor
from dmlstats._engine.graph.alignment import AlignedTables, check_row_counts
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.arrow_conversion import Library
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.column_roles import FeatureSchema, assign_roles
from dmlstats._engine.inputs.table_types import (
    get_first_future,
    get_known_row_count,
    get_library,
    is_dask,
    is_labeled,
    is_sparse,
)
from dmlstats._settings import get_boolean_setting
from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats.collectives import inside_rank
from dmlstats.devices import Device, device_of


@dataclass(frozen=True)
class Dataset:
    """Validated arguments: `tables`, of which the first holds the features, and their `reader`.

    `tables` aligns the partitions and counts their rows, once for all copies of a dataset. `run`
    chooses the executor. What an algorithm caches or stores lasts for one call of `run`: lazy input
    in a `PartitionCache`, transformed blocks in a `BlockCache`, partition state in a `StateStore`.

    After `with_transform`, `reader` and `rows` describe the transformed blocks, and
    `source_reader` reads the tables. `has_text_key` says that the first key came as a NumPy array
    of strings. `has_shuffle_mark` says that X is a lazy side of a shuffled split. `library` is
    that of the caller's X. `is_cross_fitted` says that transformers are fitted to these rows and
    then applied to them, so that one that reads y must give each row an out-of-fold result.
    """

    reader: BlockReader
    tables: AlignedTables
    has_flat_target: bool = False
    has_text_key: bool = False
    has_shuffle_mark: bool = False
    transformed_rows: LazyRows | None = None
    source_reader: BlockReader | None = None
    library: Library = "pandas"
    is_cross_fitted: bool = False

    @classmethod
    def from_arguments(
        cls,
        X: Any,
        y: Any = None,
        weights: Any = None,
        *,
        keys: Mapping[str, Any] | None = None,
        weights_name: str = "sample_weight",
        expected: FeatureSchema | None = None,
        ignore_y: bool = False,
        raw: bool = False,
        offset: Any = None,
        names: tuple[str, str] = ("X", "y"),
    ) -> Self:
        """Validate the arguments, as far as that needs no read.

        `keys` are columns of labels, by the name of their parameter; each block has them in this
        order. With `ignore_y`, y only excludes a column that it names from the features. With
        `raw`, features that are not numeric arrays are not converted. Error messages refer to X
        and y by `names`.
        """
        reader, tables = assign_roles(
            X, y, weights, offset, keys or {}, (*names, weights_name), expected, ignore_y, raw
        )
        if inside_rank() and any(map(is_dask, tables)):
            raise RuntimeError(
                "a Dask collection cannot be read inside a rank: its tasks would wait for the "
                "threads that the ranks hold. Pass it to opg.run and use its parts, or use it on "
                "the client."
            )
        check_row_counts(list(map(get_known_row_count, tables)), reader.selections)
        if reader.y is None or reader.y.table == 0:
            is_one_label = isinstance(y, tuple) and reader.y is not None and reader.y.labels == (y,)
            is_flat = is_one_label or not isinstance(y, list | tuple)
        else:
            is_flat = tables[reader.y.table].ndim == 1
        labels = tables[reader.keys[0].table] if reader.keys else None
        is_text = labels is not None and not is_labeled(labels) and labels.dtype.kind == "U"
        flags = is_flat, is_text, reader.X.n_columns > 0 and has_shuffle_mark(tables[0])
        return cls(reader, AlignedTables(tables), *flags, library=get_library(tables[0]))

    @property
    def rows(self) -> LazyRows:
        """The handle that an algorithm gets."""
        if self.transformed_rows is not None:
            return self.transformed_rows
        X, reader = self.tables[0], self.reader
        shape = reader.X.n_columns, reader.n_targets
        return LazyRows(*shape, reader.dtype, get_known_row_count(X), sparse=is_sparse(X))

    @property
    def table_reader(self) -> BlockReader:
        """The reader of `tables`, before any transform."""
        reader = self.source_reader or self.reader
        if not is_dask(self.tables[0]):
            return reader
        return replace(reader, n_partitions=self.tables.partition_count)

    @property
    def batch_stream(self) -> BatchStream | None:
        """The batches of `tables`, if X is a query that can be read without a snapshot."""
        reader = self.source_reader or self.reader
        return None if reader.row_offsets else BatchStream.from_tables(self.tables, reader)

    @property
    def local_device(self) -> Device | None:
        """The device that holds the rows, if this process works on them there, untransformed."""
        if not self.tables or self.source_reader is not None or any(map(is_dask, self.tables)):
            return None
        device = device_of(self.tables[0])
        return device if select_working_device(device, self.reader.device) is device else None

    def run[T](
        self, algorithm: Callable[[LazyRows], Algorithm[T]], has_side_effects: bool = False
    ) -> T:
        """Run an algorithm: on ranks if all partitions are in memory, and otherwise streamed.

        With `has_side_effects`, such as a user's callbacks, it runs once and in this process.
        """
        rows = self.rows
        if rows.n_rows == 0:
            raise make_no_rows_error(rows.n_features)
        if get_boolean_setting("cache") is False:
            rows = replace(rows, may_cache=False)
        start_background_compilation(self.reader.dtype)
        create_algorithm = partial(algorithm, rows)
        with show_progress_bar():
            if not has_side_effects and (stream := self.batch_stream) is not None:
                executor = BatchExecutor(stream)
                steps = algorithm(replace(rows, is_in_memory=False))
                result = run_algorithm(steps, executor.run_pass)
                if not executor.is_abandoned:
                    return result
            reader = self.table_reader
            if not is_dask(self.tables[0]):
                tables: Any = {None: self.tables.compute(reader.selections)}
                progress = get_current_progress()
                return run_on_this_rank(create_algorithm, reader, tables, None, progress)  # type: ignore[return-value]
            # A Dask task that waited for ranks would hold a thread that they need.
            stays_here = has_side_effects or get_current_worker() is not None
            partitions = self.tables.get_persisted_partitions()
            if partitions and not (stays_here and get_first_future(partitions)):
                return run_on_partitions(create_algorithm, reader, partitions)
            return self._stream(algorithm, rows, rows.may_cache and not stays_here)

    def _stream[T](
        self, algorithm: Callable[[LazyRows], Algorithm[T]], rows: LazyRows, may_cache: bool
    ) -> T:
        """Stream the passes. If the partition cache is filled, start again on ranks instead."""
        executor = StreamingExecutor(reader := self.table_reader, self.tables)
        cache = PartitionCache(self.tables, reader.selections, may_cache)
        with closing(cache), closing(executor):
            result = run_algorithm(
                algorithm(replace(rows, is_in_memory=False)),
                lambda requests: (
                    None if cache.fill_if_useful(requests) else executor.run_pass(requests)
                ),
            )
            if cache.partitions:
                return run_on_partitions(partial(algorithm, rows), reader, cache.partitions)
            return result

    def reduce[S: Summary](self, summarize: Callable[[Block], S], matrix_count: int = 0) -> S:
        """Run a single pass, and return the merged summary. See `LazyRows.reduce`."""
        return self.run(lambda rows: rows.reduce(summarize, matrix_count))

    def map_partitions(
        self, function: Callable[..., Any], purpose: str, reads_all_columns: bool = False
    ) -> LazyPartitions:
        """Return `function(index, *partitions)` for the aligned partitions of Dask input, lazily.

        `function` reads them with `table_reader`. The result keeps persisted input alive.
        """
        selections = None if reads_all_columns else self.table_reader.selections
        return self.tables.map_partitions(function, purpose, selections).with_futures(self.tables)

    def get_schema(self, rows: LazyRows | None = None) -> Dataset:
        """Return a dataset without tables, which describes `rows` and is cheap to serialize."""
        rows = replace(self.rows if rows is None else rows, transforms=())
        return replace(self, tables=AlignedTables(), transformed_rows=rows, source_reader=None)

    def with_transform(
        self, transform: Callable[[Block], Block], reader: BlockReader, sparse: bool
    ) -> Self:
        """Return this dataset after `transform`, whose blocks `reader` describes."""
        shape = {"n_features": reader.X.n_columns, "n_targets": reader.n_targets}
        rows = self.rows.map(transform, **shape, dtype=reader.dtype, sparse=sparse)
        source_reader = self.source_reader or self.reader
        return replace(self, reader=reader, transformed_rows=rows, source_reader=source_reader)

    def bind_transforms(self, rows: LazyRows) -> LazyRows:
        """Return `rows` after the transforms that were added to this dataset since `get_schema`."""
        result = self.rows
        return replace(
            rows, n_features=result.n_features, n_targets=result.n_targets, dtype=result.dtype,
            sparse=result.sparse, transforms=rows.transforms + result.transforms,
        )  # fmt: skip
