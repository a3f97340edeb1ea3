"""The order of rows: the same in several tables, by lineage and index, and in every read."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from dmlstats import _dask_internals as internals
from dmlstats._engine.graph.map_partitions import (
    collect_partitions,
    disable_file_merging,
    get_known_lengths,
    prefer_task_shuffle,
    return_partition,
    to_lazy_partitions,
)
from dmlstats._engine.graph.task_graph import create_unique_name
from dmlstats._engine.inputs.column_selection import get_partition_length
from dmlstats._engine.inputs.table_sources import SHUFFLE_MARK
from dmlstats._engine.inputs.table_types import (
    Table,
    drop_missing_partitions,
    get_column_labels,
    get_first_future,
    get_persisted_partitions,
    has_index,
    is_dask,
    is_dask_array,
    is_dask_frame,
    is_labeled,
)


class SeparateShufflesError(ValueError):
    """The tables' rows do not come from one run of a shuffle."""

    def __str__(self) -> str:
        return (
            "Rows cannot be paired by position: the arguments do not come from the same run of a "
            "merge, set_index, sort_values or shuffle, and Dask can order the rows differently in "
            "each run. Pass one DataFrame and name its columns, as in fit(df, y='price'). For a "
            "function that takes no names, pass df['a'] and df['b'] without calling values, "
            "compute or persist on them."
        )


def share_row_order(tables: Sequence[Table]) -> Sequence[Table]:
    """Return tables whose rows pair by position, as far as lineage and indexes show, or raise.

    Lazy frames that derive from one shuffle are rebuilt on a single run of it.
    """
    if len(tables) < 2:
        return tables
    if any(map(is_dask, tables)):
        _check_query_orders(tables)
        if any(map(internals.has_shuffle_expression, tables)):
            return _share_shuffle(list(map(internals.restore_source_frames, tables)))
        _check_shuffle_runs(tables)
        _check_computed_columns(tables)
    check_stored_indexes(tables)
    return tables


def _check_query_orders(tables: Sequence[Table]) -> None:
    """Raise if a query without a stable row order is paired with a table from another source."""
    sources = list(map(internals.find_deferred_sources, tables))
    for source in set.union(*sources) - set.intersection(*sources):
        if not source.has_stable_order:
            raise ValueError(
                "Rows cannot be paired by position: an argument is a query with a join, an "
                "aggregation, a sort or a random draw, whose rows can come in another order in "
                "each evaluation. Pass one table and name its columns, as in fit(table, "
                f"y='price'), or fix the order. {source.order_hint}"
            )


def _share_shuffle(frames: Sequence[Table]) -> list[Table]:
    """Replace the frames' common shuffled ancestor with one fixed graph."""
    are_shuffled = all(map(internals.has_shuffle_expression, frames))
    if not are_shuffled or (ancestor := internals.find_common_shuffle(frames)) is None:
        raise SeparateShufflesError
    shared, labels = ancestor, internals.find_selected_columns(ancestor, frames)
    # Columns that no frame selects are neither read nor shuffled.
    if labels is not None and shared.columns.is_unique and labels <= set(shared.columns):
        shared = shared[[label for label in shared.columns if label in labels]]
    with disable_file_merging(), prefer_task_shuffle():
        # After `optimize`, its divisions are those of the graph.
        shared = internals.replace_disk_shuffles(shared).optimize(fuse=False)
    partitions = to_lazy_partitions(shared).with_futures(frames)
    shared = partitions.to_frame(internals.get_meta(shared), shared.divisions)
    return [internals.replace_ancestor(frame, ancestor, shared) for frame in frames]


def _check_shuffle_runs(tables: Sequence[Table]) -> None:
    """Raise unless the shuffles that are already tasks, or have run, are common to the tables.

    A lazy shuffle must be shared by all. A persisted one may have served a table without lineage.
    """
    lazy_shuffles = list(map(internals.find_graph_shuffles, tables))
    sources = list(map(internals.find_persisted_sources, tables))
    if any(lazy_shuffles):
        pairs = zip(lazy_shuffles, sources, strict=True)
        if len({names or internals.find_persisted_shuffles(source) for names, source in pairs}) > 1:
            raise SeparateShufflesError
    elif len({frozenset(source) for source in sources if source}) > 1:
        persisted_shuffles = filter(None, map(internals.find_persisted_shuffles, sources))
        if any(first.isdisjoint(second) for first, second in combinations(persisted_shuffles, 2)):
            raise SeparateShufflesError


def _check_computed_columns(tables: Sequence[Table]) -> None:
    """Raise for pandas columns that cannot have been computed from a persisted shuffled frame.

    Only an index with duplicates needs this check: any other shows the order of its rows.
    """
    computed = [table for table in tables if has_index(table) and not is_dask(table)]
    for table, frame in product(computed, tables):
        source, labels = internals.get_graph_source(frame), _get_label_set(table)
        is_absent = source and labels and labels.isdisjoint(_get_label_set(source.meta))
        if is_absent and not table.index.is_unique:
            sources = internals.find_persisted_sources(frame)
            is_shuffled = internals.find_persisted_shuffles(sources)
            if is_shuffled and not internals.has_persisted_ancestor(sources):
                raise SeparateShufflesError


def _get_label_set(table: Table) -> set[Any]:
    return set(table.columns) if table.ndim == 2 else {table.name} - {None}


def keep_counted_partitions(table: Table) -> Table:
    """Return a table whose lazy results have the partitions that a pass reads: one for each file.

    Other frames stay expressions, so that Dask pairs those results with their columns by position.
    """
    if not internals.will_merge_files(table):
        return table
    partitions = to_lazy_partitions(table).with_futures([table])
    result = partitions.to_frame(internals.get_meta(table), table.divisions)
    internals.record_source_frame(result, table)  # So that `share_row_order` finds its shuffle.
    return result


def make_deterministic(table: Table) -> Table:
    """Return a table that has the same rows at the same positions in every read, or raise.

    Call it, and build graphs on the result, inside `prefer_task_shuffle`. A disk shuffle leaves a
    partition's rows in the order in which its threads wrote them. `set_index`, `sort_values` and
    `repartition(partition_size=...)` choose other partitions for each set of columns.
    """
    if internals.has_disk_shuffle(table):
        raise ValueError(
            "Rows cannot be split: they come from a merge, set_index or shuffle through disk, "
            "which gives them in another order in each read. Pass the DataFrame itself, "
            "before calling values, to_dask_array or optimize on it."
        )
    if not is_dask_frame(table):
        return table
    table = drop_missing_partitions(internals.replace_disk_shuffles(table))
    if internals.is_repartitioned_by_size(table):
        return to_lazy_partitions(table).with_futures([table]).to_frame(internals.get_meta(table))
    # `optimize` makes the quantiles constants.
    with disable_file_merging():
        return table.optimize(fuse=False) if internals.is_partitioned_by_quantiles(table) else table


_HASH_MODULUS = 2**64


class IndexDigest(NamedTuple):
    """Sums of an index's label hashes: `order_hash` weights each by its row number.

    `is_default` says that the labels only number each partition's rows from 0.
    """

    row_count: int
    label_hash: int = 0
    order_hash: int = 0
    is_default: bool = True


# By the first future of a persisted collection, where the digests cost a task for each partition.
_cached_digests: WeakKeyDictionary[Any, list[IndexDigest]] = WeakKeyDictionary()


def count_lengths(table: Table) -> list[int]:
    """Return the row count of each partition. A lazy frame is read in one column."""
    if (lengths := get_known_lengths(table)) is not None:
        return lengths
    if (partitions := get_persisted_partitions(table)) is None:
        return collect_partitions(get_partition_length, [select_first_column(table)], "count")
    if get_first_future(partitions) is None:
        return list(map(get_partition_length, partitions))
    return [digest.row_count for digest in _compute_digests(table)]


def select_first_column(table: Table) -> Table:
    """Return a frame's first column, so that Parquet reads no others, and an array as it is."""
    labels = get_column_labels(table)
    return table[[labels[0]]] if labels is not None and len(labels) > 1 else table


def count_lengths_and_check_indexes(tables: Sequence[Table]) -> list[list[int]]:
    """Return each table's partition lengths. The same read checks the indexes of lazy frames."""
    frames = {index: table for index, table in enumerate(tables) if has_index(table)}
    if len(frames) < 2 or not any(map(_is_lazy, frames.values())):
        return list(map(count_lengths, tables))
    digests = {index: _compute_digests(frame) for index, frame in frames.items()}
    _check_digests(list(digests.values()))
    return [
        [digest.row_count for digest in digests[i]] if i in digests else count_lengths(table)
        for i, table in enumerate(tables)
    ]


def check_stored_indexes(tables: Sequence[Table]) -> None:
    """Raise if frames that are in memory or persisted have permuted indexes. No file is read."""
    frames = [table for table in tables if has_index(table) and not _is_lazy(table)]
    if any(_may_be_permuted(*pair) for pair in combinations(frames, 2)):
        _check_digests(list(map(_compute_digests, frames)))


def _is_lazy(table: Table) -> bool:
    return is_dask(table) and get_persisted_partitions(table) is None


def have_same_source(tables: Sequence[Table]) -> bool:
    """Return whether all tables only select columns of one persisted frame."""
    names = {source and source.name for source in map(internals.get_graph_source, tables)}
    return len(names) == 1 and None not in names


def _may_be_permuted(first: Table, second: Table) -> bool:
    """Rule out the usual cases without hashing."""
    if is_dask(first) or is_dask(second):
        left, right = (get_persisted_partitions(table) or [] for table in (first, second))
        are_local = len(left) == len(right) and not any(map(get_first_future, (left, right)))
        have_equal_indexes = (a.index.equals(b.index) for a, b in zip(left, right, strict=True))
        return not (have_same_source([first, second]) or (are_local and all(have_equal_indexes)))
    labels, other_labels = first.index, second.index
    if len(labels) != len(other_labels) or labels.equals(other_labels):
        return False
    are_integers = all(pd.api.types.is_integer_dtype(index) for index in (labels, other_labels))
    return not are_integers or labels.max() == other_labels.max()


def _compute_digests(table: Table) -> list[IndexDigest]:
    partitions = get_persisted_partitions(table) if is_dask(table) else [table]
    future = partitions and get_first_future(partitions)
    if partitions and future is None:
        return list(map(_digest_partition, partitions))
    cache: Any = {} if future is None else _cached_digests
    if future not in cache:
        cache[future] = collect_partitions(_digest_partition, [select_first_column(table)], "count")
    return cache[future]


def _digest_partition(partition: Any) -> IndexDigest:
    if not is_labeled(partition):
        return IndexDigest(get_partition_length(partition))
    hashes = pd.util.hash_pandas_object(partition.index, categorize=False).to_numpy()
    order_hash = hashes @ np.arange(len(hashes), dtype=np.uint64)
    is_default = partition.index.equals(pd.RangeIndex(len(hashes)))
    return IndexDigest(len(hashes), int(hashes.sum()), int(order_hash), is_default)


def _merge_digests(digests: list[IndexDigest]) -> IndexDigest:
    """Return the digest of consecutive partitions, which does not depend on their lengths."""
    row_count = label_hash = order_hash = 0
    for digest in digests:
        order_hash += digest.order_hash + row_count * digest.label_hash
        label_hash += digest.label_hash
        row_count += digest.row_count
    is_default = all(digest.is_default for digest in digests)
    return IndexDigest(
        row_count, label_hash % _HASH_MODULUS, order_hash % _HASH_MODULUS, is_default
    )


def _check_digests(digests_by_table: list[list[IndexDigest]]) -> None:
    for first, second in combinations(map(_merge_digests, digests_by_table), 2):
        # The first two fields, the row count and the label hash, do not depend on the order.
        is_permuted = first[:2] == second[:2] and first.order_hash != second.order_hash
        if is_permuted and not (first.is_default and second.is_default):
            raise ValueError(
                "Rows cannot be paired by position: the indexes of two arguments hold the same "
                "labels in different orders. Pass one DataFrame and name its columns, as in "
                "fit(df, y='price'), or align them first, as in y.loc[X.index]. To pair them by "
                "position anyway, call reset_index(drop=True) on both."
            )


# The mark of a shuffled split's lazy results, whose rows count as being in random order. Permuting
# them would move them between workers. So they keep their order, and whatever divides marked rows
# by position draws them at random instead. A mark must survive `persist`, which keeps only a
# frame's meta and an array's name: those hold it. A query holds it in its plan or its schema.
_ATTRIBUTE = f"dmlstats-{SHUFFLE_MARK}"


def has_shuffle_mark(table: Table) -> bool:
    """Return whether a table's rows come from a shuffled lazy split, and were not sorted since."""
    if (source := internals.get_deferred_source(table)) is not None:
        return source.is_shuffled
    if is_dask_frame(table):
        return _ATTRIBUTE in getattr(internals.get_unsorted_source_meta(table), "attrs", ())
    return is_dask_array(table) and any(
        SHUFFLE_MARK in n for n in internals.iterate_source_names(table)
    )


def set_meta_mark(meta: Any, is_marked: bool) -> Any:
    """Return a copy of a frame's meta with the mark, or without it."""
    meta = meta.copy()
    meta.attrs = {key: value for key, value in meta.attrs.items() if key != _ATTRIBUTE}
    if is_marked:
        meta.attrs[_ATTRIBUTE] = True
    return meta


def mark_array(array: Any) -> Any:
    """Return a Dask array under a name that has the mark."""
    name = create_unique_name(SHUFFLE_MARK)
    return array.map_blocks(return_partition, name=name, meta=internals.get_meta(array))
