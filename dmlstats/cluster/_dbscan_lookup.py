"""DBSCAN's labels of a DataFrame whose row order depends on the expression that reads it.

Dask plans shuffles and merges small files again for each selection of columns, so a position may
not identify a row. Rows with equal features have equal labels, so a hash of the features does.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from dmlstats._dask_internals import (
    depends_on_file_merging,
    has_shuffle_expression,
    is_repartitioned_by_size,
)
from dmlstats._engine.core.resources import get_default_client
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats._engine.graph.map_partitions import collect_partitions, map_partitions_by_position
from dmlstats._engine.graph.task_graph import LazyPartitions
from dmlstats._engine.inputs.block_reader import BlockReader, BlockTask
from dmlstats._engine.inputs.table_types import is_dask_frame
from dmlstats._solvers.dbscan.local import decode_labels
from dmlstats._solvers.dbscan.regions import check_unchanged, create_tasks
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.row_samples import download_rows

PERSIST_HINT = "Persist the whole DataFrame first, and then select the columns of X."


class CodeTable(NamedTuple):
    """The hashes of rows' features, and the rows' codes."""

    hashes: np.ndarray
    codes: np.ndarray


def has_variable_row_order(X: Any) -> bool:
    return is_dask_frame(X) and (
        has_shuffle_expression(X) or is_repartitioned_by_size(X) or depends_on_file_merging(X)
    )


def compute_code_table(reader: BlockReader, X: Any, codes: LazyPartitions) -> LazyPartitions:
    """Return one `CodeTable` sorted by hash. `codes` has an array for each partition of `X`."""
    parts = map_partitions_by_position(partial(_create_table, reader), [X, codes], "hash")
    table = create_tasks("codes", [(_merge_tables, parts.keys)], parts)
    if (client := get_default_client()) is None:
        return LazyPartitions.from_values(table.compute_locally(lambda _: None), "codes")
    table = table.persist(client)
    collect_partitions(len, [table], "count")  # Waits, so that an error is raised by the fit.
    return table


def look_up_labels(reader: BlockReader, partition: pd.DataFrame, table: CodeTable) -> pd.Series:
    hashes = _hash_rows(reader, partition)
    indices = table.hashes.searchsorted(hashes).clip(max=len(table.hashes) - 1)
    if not np.array_equal(table.hashes[indices], hashes):
        raise ValueError(f"X has rows that it did not have during the fit. {PERSIST_HINT}")
    labels = decode_labels(table.codes[indices])
    return pd.Series(labels, partition.index, name="cluster", copy=False)


def _create_table(reader: BlockReader, _: int, partition: Any, codes: np.ndarray) -> CodeTable:
    check_unchanged(len(partition) == len(codes))
    return CodeTable(_hash_rows(reader, partition), codes)


def _merge_tables(*tables: CodeTable) -> CodeTable:
    hashes, codes = map(np.concatenate, zip(*tables, strict=True))
    order = hashes.argsort()
    hashes, codes = hashes[order], codes[order]
    if ((hashes[1:] == hashes[:-1]) & (codes[1:] != codes[:-1])).any():
        raise ValueError(
            "The row order of X can vary between reads, and rows with different labels have the "
            f"same hash of their features. {PERSIST_HINT}"
        )
    return CodeTable(hashes, codes)


def _hash_rows(reader: BlockReader, partition: pd.DataFrame) -> np.ndarray:
    def hash_block(block: Block, _: BlockTask) -> np.ndarray:
        rows = download_rows(block.X, slice(None), block.device, reader.dtype)
        frame = pd.DataFrame(rows.toarray() if sp.issparse(rows) else rows, copy=False)
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    tasks = reader.split_into_blocks([partition], None, reader.get_task_thread_count())
    return np.concatenate(list(map_block_tasks(tasks, hash_block)))
