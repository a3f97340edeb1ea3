"""The concatenation of small partitions, whose Python overhead exceeds their kernels' time."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import vstack

from dmlstats._engine.inputs.table_types import is_sparse

# With fewer partitions, the total overhead is small.
MIN_COALESCED_PARTITION_COUNT = 64
# Copying a larger partition takes as long as the overhead that it saves.
_MAX_SMALL_PARTITION_ELEMENTS = 2**15
_TARGET_GROUP_ELEMENTS = 2**19

# For each partition index, one partition of each table. A table in memory has the index None.
type Partitions = Mapping[Any, Sequence[Any]]


def group_small_partitions(partitions: Partitions) -> Iterator[Partitions]:
    """Yield `partitions` in groups: consecutive small ones of equal types, and each other alone."""
    group: dict[Any, Sequence[Any]] = {}
    element_count, group_schema = 0, None
    for index, tables in partitions.items():
        schema = _get_schema_if_small(tables)
        if group and (schema != group_schema or element_count >= _TARGET_GROUP_ELEMENTS):
            yield group
            group, element_count = {}, 0
        if schema is None:
            yield {index: tables}
        else:
            group[index], group_schema = tables, schema
            element_count += sum(table.size for table in tables)
    if group:
        yield group


def coalesce_group(group: Partitions) -> tuple[Sequence[Any], Any]:
    """Return the partitions of `group` as one, and its `Block.partition`."""
    first_index = next(iter(group))
    if len(group) == 1:
        return group[first_index], first_index
    by_table = zip(*group.values(), strict=True)
    return [concat_rows(partitions, ignore_index=True) for partitions in by_table], ~first_index


def _get_schema_if_small(tables: Sequence[Any]) -> list[Any] | None:
    """Return the types that small partitions must share to be concatenated, or None for others."""
    if not all(type(table) in (np.ndarray, pd.DataFrame, pd.Series) for table in tables):
        return None
    is_large = sum(table.size for table in tables) > _MAX_SMALL_PARTITION_ELEMENTS
    if is_large or len(set(map(len, tables))) > 1:
        return None
    return [
        (table.columns.tolist(), table.dtypes.tolist())
        if type(table) is pd.DataFrame
        else (type(table), table.dtype, table.shape[1:])
        for table in tables
    ]


def concat_rows(partitions: Sequence[Any], ignore_index: bool = False) -> Any:
    """Return the rows of `partitions`, which belong to one table of any kind, as one partition."""
    if len(partitions) == 1:
        return partitions[0]
    if isinstance(partitions[0], pd.DataFrame | pd.Series):
        return pd.concat(partitions, ignore_index=ignore_index)
    if is_sparse(partitions[0]):
        return vstack(partitions, "csr")
    is_masked = any(isinstance(partition, np.ma.MaskedArray) for partition in partitions)
    return np.ma.concatenate(partitions) if is_masked else np.concatenate(partitions)
