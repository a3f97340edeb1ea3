"""Collects all rows in one table, for a user's function that must read whole columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.coalesce import concat_rows
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._estimator.table_format import TableFormat
from dmlstats._estimator.transformer import get_column_dtypes
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block

# A gathered table is held in blocks, concatenated, and in the function's temporary arrays.
_WORKING_COPIES = 4


@dataclass(frozen=True)
class _GatheredTables(NonAdditiveSummary):
    """Each block's table and size in bytes, by its partition and its offset."""

    tables: list[tuple[tuple[int, int], Any]]
    nbytes: int

    @classmethod
    def from_block(cls, block: Block, table_format: TableFormat) -> _GatheredTables:
        if block.X.n_rows == 0:
            return cls([], 0)
        table = table_format.convert_columns(block.X)
        if isinstance(table, pd.DataFrame):
            nbytes = table.memory_usage().sum()
        else:
            nbytes = table.data.nbytes + table.indices.nbytes if is_sparse(table) else table.nbytes
        return cls([((block.partition_index, block.start_in_partition), table)], int(nbytes))

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        nbytes = sum(summary.nbytes for summary in summaries)
        check_memory_limit(
            _WORKING_COPIES * nbytes,
            "The table for a function that reads whole columns",
            "Pass a selector's column names, an imputer's strategy by name, or a score "
            "function of dmlstats.",
        )
        return cls([entry for summary in summaries for entry in summary.tables], nbytes)


def gather_table(data: Dataset, rows: LazyRows) -> Algorithm[Any]:
    """Return the features as one table in memory, in the order of the rows."""
    table_format = TableFormat(get_column_dtypes(data), data.reader.X.labels, rows.sparse)
    gathered = yield from rows.with_partition_indices().reduce(
        partial(_GatheredTables.from_block, table_format=table_format)
    )
    tables = [table for _, table in sorted(gathered.tables, key=lambda entry: entry[0])]
    return concat_rows(tables, ignore_index=True)
