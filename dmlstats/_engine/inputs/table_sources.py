"""Lazy tables that can only be read from start to end: Polars, Arrow and DuckDB queries.

The engine sees each as a Dask frame whose partitions are deferred. Passes and per-row outputs read
the source's batches instead. Whatever else needs partitions gets the source's snapshot.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, ClassVar
from uuid import uuid4

import dask
import pandas as pd
import pyarrow

from dmlstats._dask_internals import create_deferred_frame
from dmlstats._engine.core.resources import (
    get_current_worker,
    get_default_client,
    get_thread_budget,
)
from dmlstats._engine.inputs.arrow_conversion import (
    LIBRARY_ATTRIBUTE,
    Library,
    convert_to_pandas,
    is_unordered_dictionary,
)
from dmlstats._engine.inputs.spool_file import SpoolFile
from dmlstats.devices.cpu.threads import run_in_order

# The mark of a shuffled split's lazy results. See `graph/row_order.py`.
SHUFFLE_MARK = "shuffled-split"
# In values. A batch costs about a millisecond of Python, and a snapshot's partition a Dask task.
_MIN_BATCH_SIZE, _MIN_PARTITION_SIZE, _MAX_BATCH_SIZE = 2**19, 2**21, 2**22
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")

type Batches = Generator[pyarrow.Table]


class TableSource(ABC):
    """A query, which each read evaluates again.

    Attributes
    ----------
    library : Library
        The library of its lazy results.
    order_hint : str
        How to give the query a stable row order, for an error message.
    is_exclusive : bool
        Whether its read may prevent that of another source, until it ends.
    """

    library: ClassVar[Library] = "pyarrow"
    order_hint: ClassVar[str] = ""
    is_exclusive: ClassVar[bool] = False

    def __init__(self, query: Any) -> None:
        self.query, self.token = query, uuid4().hex
        table = self._read_empty_table()
        if len(set(names := table.column_names)) < len(names):
            raise ValueError(f"Expected unique column names, got {names!r:.300}. Rename them.")
        names = [name for name in names if not _UNNAMED_INDEX.fullmatch(name)]
        self.empty_table = table.select(names).replace_schema_metadata()
        self._snapshot: Any = None

    @abstractmethod
    def _read_empty_table(self) -> pyarrow.Table:
        """Return the columns without rows, and without evaluating the query."""

    @abstractmethod
    def _read_batches(self, columns: list[str], row_count: int) -> Batches:
        """Yield `columns`, in batches of up to `row_count` rows if the reader takes a size."""

    @property
    def has_ordered_plan(self) -> bool:
        """Whether the plan alone shows that the order is stable."""
        return True

    @cached_property
    def has_stable_order(self) -> bool:
        """Whether every evaluation gives the same rows in the same order, for any columns."""
        return self.has_ordered_plan or self._is_sorted_by_unique_key()

    def _is_sorted_by_unique_key(self) -> bool:
        """Return whether a final sort by columns of the result has no ties. This reads them."""
        return False

    @property
    def is_shuffled(self) -> bool:
        """Whether the rows come from a shuffled split, and were not sorted since."""
        return False

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    def to_frame(self) -> Any:
        """Return a Dask frame that takes the snapshot when its partitions are first needed."""
        return create_deferred_frame(self, self._empty_frame)

    @cached_property
    def _empty_frame(self) -> pd.DataFrame:
        from dmlstats._dask_internals import clear_known_categories

        meta = convert_to_pandas(self.empty_table)
        unknown = [
            field.name
            for field in self.empty_table.schema
            if pyarrow.types.is_dictionary(field.type)
            and (is_unordered_dictionary(field.type) or meta[field.name].cat.categories.empty)
        ]
        meta = clear_known_categories(meta, unknown, index=False)
        meta.attrs[LIBRARY_ATTRIBUTE] = self.library
        return meta

    def read_batches(self, columns: Sequence[str], as_partitions: bool = False) -> Batches:
        """Yield `columns` in tables of a bounded size, which is larger with `as_partitions`."""
        min_size = _MIN_PARTITION_SIZE if as_partitions else _MIN_BATCH_SIZE
        min_rows, max_rows = (max(size // len(columns), 1) for size in (min_size, _MAX_BATCH_SIZE))
        pending: list[pyarrow.Table] = []
        with closing(self._read_batches(list(columns), max_rows)) as batches:
            for batch in batches:
                for start in range(0, len(batch), max_rows):
                    pending.append(batch.slice(start, max_rows).replace_schema_metadata())
                    if sum(map(len, pending)) >= min_rows:
                        yield pyarrow.concat_tables(pending).combine_chunks()
                        pending.clear()
        if pending:
            yield pyarrow.concat_tables(pending).combine_chunks()

    def get_snapshot(self) -> Any:
        """Return a Dask frame of one evaluation: on the cluster's workers, or else in a file."""
        if self._snapshot is None:
            batches = self.read_batches(self.empty_table.column_names, as_partitions=True)
            client = get_default_client() if get_current_worker() is None else None
            with closing(batches):
                self._snapshot = (
                    self._write_to_disk(batches)
                    if client is None
                    else self._scatter(batches, client)
                )
        return self._snapshot

    def _write_to_disk(self, batches: Batches) -> Any:
        import dask.dataframe as dd

        file = SpoolFile(self.empty_table.schema, batches)
        if not file.batch_count:
            return dd.from_map(convert_to_pandas, [self.empty_table], meta=self._empty_frame)
        options = {"meta": self._empty_frame, "enforce_metadata": False}
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_map(partial(_read_partition, file), range(file.batch_count), **options)

    def _scatter(self, batches: Batches, client: Any) -> Any:
        """Send one partition at a time to the workers, which spill what exceeds their memory."""
        import dask.dataframe as dd

        def scatter_table(index: int, table: pyarrow.Table) -> dict[Any, Any]:
            return client.scatter(
                {(f"dmlstats-snapshot-{self.token}", index): convert_to_pandas(table)}
            )

        graph: dict[Any, Any] = {}
        for index, table in enumerate(batches):
            graph |= scatter_table(index, table)
        graph = graph or scatter_table(0, self.empty_table)
        return dd.from_graph(
            graph, self._empty_frame, [None] * (len(graph) + 1), [*graph], "snapshot"
        )


def _read_partition(file: SpoolFile, index: int, columns: Any = None) -> pd.DataFrame:
    """Return a batch as a frame. Dask passes the `columns` that it needs."""
    names = file.schema.names if columns is None else list(columns)
    return convert_to_pandas(file.read_batch(index, names or file.schema.names[:1]))[names]


class ArrowSource(TableSource):
    """A `pyarrow.dataset.Dataset`, whose rows are in the order of its files."""

    def _read_empty_table(self) -> pyarrow.Table:
        return self.query.schema.empty_table()

    def _read_batches(self, columns: list[str], row_count: int) -> Batches:
        # A scanner with threads reads ahead without limit when its consumer is slower.
        options = {"columns": columns, "batch_size": row_count, "use_threads": False}
        if (row_groups := self._iterate_row_groups()) is None:
            for batch in self.query.to_batches(**options, fragment_readahead=1, batch_readahead=1):
                yield pyarrow.Table.from_batches([batch])
        else:
            jobs = (partial(group.to_table, self.query.schema, **options) for group in row_groups)
            yield from run_in_order(jobs, get_thread_budget())

    def _iterate_row_groups(self) -> Iterator[Any] | None:
        """Return the row groups of Parquet files, which can be read concurrently, or else None."""
        from pyarrow.dataset import ParquetFileFormat

        if isinstance(getattr(self.query, "format", None), ParquetFileFormat):
            with suppress(ValueError):  # A filtered dataset does not list its fragments.
                files = self.query.get_fragments()
                return (group for file in files for group in file.split_by_row_group())
        return None

    @property
    def is_shuffled(self) -> bool:
        return SHUFFLE_MARK.encode() in (self.query.schema.metadata or {})


class PolarsSource(TableSource):
    """A `polars.LazyFrame`, which Polars' streaming engine evaluates."""

    library = "polars"
    order_hint = (
        "Sort it by a unique key that it keeps as columns, pass maintain_order='left_right' to "
        "each join and maintain_order=True to each group_by, unique and sort, or write the rows "
        "with sink_parquet and scan that file."
    )
    _UNSTABLE_EXPRESSION = re.compile(
        r"\)\.(shuffle|sample|unique|value_counts|mode|top_k\w*|bottom_k\w*)\("
    )
    _UNSTABLE_OPERATION = re.compile(
        r"maintain_order: false|UNPIVOT |SORT BY (?!.*maintain_order: true)"
    )
    # These make the rows or their values depend on an order, which no later sort undoes.
    _POSITIONAL_OPERATION = re.compile(
        r"ROW INDEX|SLICE|BY Some\(|\.(int_range|cum_\w+|rank|shift|first|last|slice|sort_by)\("
    )

    def _read_empty_table(self) -> pyarrow.Table:
        return self.query.collect_schema().to_frame().to_arrow()

    def _read_batches(self, columns: list[str], row_count: int) -> Batches:
        import polars

        for frame in self.query.select(polars.selectors.by_name(columns)).collect_batches():
            yield frame.to_arrow()

    @cached_property
    def _plan(self) -> str:
        return self.query.explain(optimized=False)

    @cached_property
    def has_ordered_plan(self) -> bool:
        plan = self._plan
        if self._UNSTABLE_OPERATION.search(plan) or self._UNSTABLE_EXPRESSION.search(plan):
            return False
        # With only "left", a row's several matches may come in any order.
        orders = self._iterate_join_orders() if " JOIN" in plan else ()
        return all(order in ("left_right", "right_left") for order in orders)

    def _iterate_join_orders(self) -> Iterator[str]:
        """Yield `maintain_order` of each join. Only the interface for Polars' engines shows it."""
        visitor = self.query._ldf.visit()
        pending = [visitor.get_node()]
        while pending:
            visitor.set_node(pending.pop())
            pending += visitor.get_inputs()
            with suppress(NotImplementedError):  # For Python functions and as-of joins.
                if type(node := visitor.view_current_node()).__name__ == "Join":
                    yield node.options[5]

    def _is_sorted_by_unique_key(self) -> bool:
        import polars

        plan = self._plan
        if self._POSITIONAL_OPERATION.search(plan) or self._UNSTABLE_EXPRESSION.search(plan):
            return False
        with suppress(NotImplementedError):  # For Python functions.
            if keys := self._find_sort_columns():
                has_ties = polars.struct(polars.selectors.by_name(keys)).is_duplicated().any()
                return not self.query.select(has_ties).collect(engine="streaming").item()
        return False

    def _find_sort_columns(self) -> list[str]:
        """Return the keys of the final sort, if all reach the result unchanged."""
        visitor, unchanged = self.query._ldf.visit(), set(self.empty_table.column_names)

        def is_plain_column(expression: Any) -> bool:
            node = visitor.view_expression(expression.node)
            return type(node).__name__ == "Column" and node.name == expression.output_name

        while (kind := type(node := visitor.view_current_node()).__name__) != "Sort":
            if kind in ("Select", "HStack"):
                expressions = node.expr if kind == "Select" else node.exprs
                unchanged -= {e.output_name for e in expressions if not is_plain_column(e)}
            elif kind not in ("Filter", "SimpleProjection"):
                return []
            visitor.set_node(node.input)
        keys = [key.output_name for key in node.by_column]
        return keys if all(map(is_plain_column, node.by_column)) and {*keys} <= unchanged else []

    @property
    def is_shuffled(self) -> bool:
        return f"[dmlstats-{SHUFFLE_MARK}]" in self._plan and "SORT BY" not in self._plan


class DuckDBSource(TableSource):
    """A DuckDB relation. Its connection has one open result at most."""

    order_hint = (
        "Order it by a unique key that it keeps as columns, as in relation.order('id'), or store "
        "the rows with relation.create(name) or relation.write_parquet(path) and pass that table. "
        "Both need preserve_insertion_order set to true."
    )
    is_exclusive = True
    _STABLE_OPERATORS = frozenset(
        ["PROJECTION", "FILTER", "LIMIT", "STREAMING_LIMIT", "STREAMING_WINDOW", "UNNEST"]
    )
    _RANDOM_OPERATION = re.compile(r"(random|uuid\w*|nextval)\(|Sample Method")
    # Their rows do not depend on the order of their input, unless an aggregate is positional.
    _SET_OPERATOR = re.compile(r"PROJECTION|FILTER|UNNEST|UNION|CTE|ORDER_BY|\w+_(JOIN|GROUP_BY)")
    _POSITIONAL_AGGREGATE = re.compile(r"\b(first|last|any_value|arbitrary)\W*\(")
    _SORT_KEY = re.compile(r'("[^"]+"|\w+)(?:\s+(?:ASC|DESC|NULLS\s+(?:FIRST|LAST)))*', re.I)
    _FINAL_SORT = re.compile(rf"\bORDER\s+BY\s+((?:{_SORT_KEY.pattern}\s*(?:,\s*|\Z))+)\Z", re.I)

    def _read_empty_table(self) -> pyarrow.Table:
        return self.query.limit(0).to_arrow_table()

    def _read_batches(self, columns: list[str], row_count: int) -> Batches:
        with self.query.project(_quote_identifiers(columns)).to_arrow_reader(row_count) as reader:
            for batch in reader:
                yield pyarrow.Table.from_batches([batch])

    @cached_property
    def _plan(self) -> str:
        return self.query.explain(format="json")

    @cached_property
    def _operators(self) -> list[str]:
        """The names of the plan's operators, apart from its scans."""
        names, pending = [], json.loads(self._plan)
        while pending:
            if children := (operator := pending.pop())["children"]:
                names.append(operator["name"])
                pending += children
        return names

    def _is_deterministic(self) -> bool:
        setting = self.query.limit(0).aggregate(
            "count(*), current_setting('preserve_insertion_order')"
        )
        return setting.fetchall()[0][1] and not self._RANDOM_OPERATION.search(self._plan)

    @cached_property
    def has_ordered_plan(self) -> bool:
        return self._STABLE_OPERATORS.issuperset(self._operators) and self._is_deterministic()

    def _is_sorted_by_unique_key(self) -> bool:
        if not (
            (keys := self._find_sort_columns())
            and "ORDER_BY" in self._operators
            and all(map(self._SET_OPERATOR.fullmatch, self._operators))
            and not self._POSITIONAL_AGGREGATE.search(self._plan)
            and self._is_deterministic()
        ):
            return False
        counts = self.query.aggregate("count(*) AS row_count", _quote_identifiers(keys))
        return not counts.filter("row_count > 1").limit(1).fetchall()

    def _find_sort_columns(self) -> list[str]:
        """Return the keys of a final ORDER BY, if all name or number columns of the result."""
        if (match := self._FINAL_SORT.search(self.query.sql_query())) is None:
            return []
        names = self.query.columns
        columns = {str(number): name for number, name in enumerate(names, 1)}
        columns |= {f'"{name.lower()}"': name for name in names}
        columns |= {name.lower(): name for name in names if name.isidentifier()}
        keys = self._SORT_KEY.findall(match[1].lower())
        return [columns[key] for key in keys] if {*keys} <= columns.keys() else []


def _quote_identifiers(names: Sequence[str]) -> str:
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)
