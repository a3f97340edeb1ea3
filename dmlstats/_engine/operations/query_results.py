"""Per-row results and splits of a query, as a Polars `LazyFrame` or an Arrow dataset."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import pandas as pd
import pyarrow

from dmlstats._dask_internals import get_deferred_source, get_meta
from dmlstats._engine.core.resources import get_default_client
from dmlstats._engine.graph.map_partitions import to_lazy_partitions
from dmlstats._engine.graph.row_order import has_shuffle_mark
from dmlstats._engine.graph.task_graph import LazyPartitions, Subgraph
from dmlstats._engine.inputs.arrow_conversion import Library, convert_from_pandas
from dmlstats._engine.inputs.spool_file import SpoolFile
from dmlstats._engine.inputs.table_sources import SHUFFLE_MARK
from dmlstats._engine.inputs.table_types import Table, is_dask_frame

# Starts a read of a result's rows, as pandas frames or Series.
type FrameReader = Callable[[], Generator[Any]]


def has_stable_order(table: Table) -> bool:
    """Return False for a query whose rows can come in another order in each evaluation."""
    return (source := get_deferred_source(table)) is None or source.has_stable_order


def check_stable_order(table: Table) -> None:
    """Raise if a caller could not pair per-row results with the rows of `table`."""
    if not has_stable_order(table):
        raise ValueError(
            "A result for each row could not be paired with the rows of X: it is a query with a "
            "join, an aggregation, a sort or a random draw, whose rows can come in another order "
            f"in each evaluation. {get_deferred_source(table).order_hint}"
        )


def convert_query_result(result: Any, table: Table) -> Any:
    """Return a Dask frame that was computed from `table` in that query's library, if it is one."""
    if (source := get_deferred_source(table)) is None or not is_dask_frame(result):
        return result
    partitions = to_lazy_partitions(result).with_futures([result])
    read = partial(_compute_in_order, partitions, get_default_client())
    return export_frames(read, get_meta(result), source.library, has_shuffle_mark(result))


def _compute_in_order(partitions: LazyPartitions, client: Any) -> Generator[Any]:
    for key in partitions.keys:
        tasks = partitions.graph.cull({key}).to_dict()
        yield Subgraph(key, tasks).compute() if client is None else client.get(tasks, key)


def export_frames(read: FrameReader, meta: Any, library: Library, is_shuffled: bool) -> Any:
    """Return the rows of `read`, whose columns are those of `meta`, as a query of `library`.

    A `LazyFrame` calls `read` whenever it is evaluated. An Arrow dataset needs a file, which is
    written at once.
    """
    meta = _to_frame(meta)
    if library == "polars":
        return _create_lazy_frame(read, meta, is_shuffled)
    fields = [
        field.with_type(_complete_type(field.type))
        for field in convert_from_pandas(meta, library).schema
    ]
    schema = pyarrow.schema(fields, {SHUFFLE_MARK: "true"} if is_shuffled else None)
    with closing(read()) as frames:
        tables = (convert_from_pandas(_to_frame(frame), library) for frame in frames if len(frame))
        return SpoolFile(schema, tables).open_dataset()


def _complete_type(arrow_type: pyarrow.DataType) -> pyarrow.DataType:
    """Return a type for any rows. Without rows, objects have no type and categories short codes."""
    if pyarrow.types.is_dictionary(arrow_type):
        value_type = _complete_type(arrow_type.value_type)
        return pyarrow.dictionary(pyarrow.int32(), value_type, arrow_type.ordered)
    return pyarrow.large_string() if pyarrow.types.is_null(arrow_type) else arrow_type


def _to_frame(table: Any) -> pd.DataFrame:
    if table.ndim == 2:
        return table
    return table.to_frame("prediction" if table.name is None else table.name)


def _create_lazy_frame(read: FrameReader, meta: pd.DataFrame, is_shuffled: bool) -> Any:
    import polars
    from polars.io.plugins import register_io_source

    schema = convert_from_pandas(meta, "polars").cast({polars.Null: polars.String}).schema

    def scan_rows(
        columns: list[str] | None, predicate: Any, max_rows: int | None, _: int | None
    ) -> Iterator[Any]:
        with closing(read()) as frames:
            for frame in filter(len, frames):
                rows = convert_from_pandas(_to_frame(frame), "polars")[:max_rows]
                rows = rows if rows.schema == schema else rows.cast(schema)
                max_rows = None if max_rows is None else max_rows - len(rows)
                rows = rows if predicate is None else rows.filter(predicate)
                yield rows if columns is None else rows[columns]
                if max_rows == 0:
                    return

    name = f"dmlstats-{SHUFFLE_MARK}" if is_shuffled else "dmlstats"
    return register_io_source(scan_rows, schema=schema, explain_name=name)
