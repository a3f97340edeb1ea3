"""The passes that validate, count and gather the training rows of a neighbors model."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit, get_thread_budget
from dmlstats._solvers.classification.labels import check_block_labels, check_classes
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.rows.knn_candidates import GatheredRows, has_room_for_points
from dmlstats.devices import Device
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Array
from dmlstats.devices.large_integers import find_collapsed_column


class TrainingRows(NamedTuple):
    """Points with their payload, as `GatheredRows` defines it, and each label column's classes."""

    points: Array
    payload: np.ndarray
    classes: list[pd.Index]


def gather_training_rows(
    metric: DistanceMetric, has_labels: bool, local_device: Device | None, rows: LazyRows
) -> Algorithm[TrainingRows]:
    """Copy the rows that have positive weight into this process, or raise if they cannot fit.

    If `local_device` is a GPU with enough free memory, the copy stays there.
    """
    row_count, row_bytes = rows.n_rows, compute_row_bytes(rows)
    if row_count is None:
        row_count = int(
            (yield from rows.with_partition_indices().reduce(_count_rows)).totals[:, 0].sum()
        )
    check_gather_size(row_count, row_bytes)
    stays_on_device = (
        local_device is not None
        and local_device.type != "cpu"
        and has_room_for_points(local_device, row_count * row_bytes)
    )
    gathered = (
        yield from rows.with_partition_indices()
        .map(metric.prepare_block)
        .reduce(partial(gather_checked_block, has_labels, stays_on_device))
    )
    payload, classes = gathered.concat_payload()
    if len(payload) == 0:
        raise ValueError("Every weight is zero. At least one row needs a positive weight.")
    if len(classes) == 1:  # One of several label columns may be constant.
        weights = np.bincount(payload[:, 1].astype(np.intp), minlength=len(classes[0]))
        check_classes(classes[0], weights)
    return TrainingRows(gathered.concat_points(get_thread_budget()), payload, classes)


def count_training_rows(has_labels: bool, rows: LazyRows) -> Algorithm[tuple[Any, list[pd.Index]]]:
    """Validate the rows in one pass, and return two lists of counts and the sorted classes.

    The lists have each partition's number of rows with positive weight, and of all rows.
    """
    summary: Any = yield from rows.with_partition_indices().reduce(
        partial(_validate_and_count, has_labels)
    )
    class_weights = [member.sort_by_label() for member in summary.members[1:]]
    if len(class_weights) == 1:
        check_classes(class_weights[0].groups, class_weights[0].weight)
    row_counts = summary.members[0].totals.astype(int).T.tolist()
    return row_counts, [weights.groups for weights in class_weights]


def compute_row_bytes(rows: LazyRows) -> int:
    return rows.n_features * rows.dtype.itemsize + 8 * (1 + max(rows.n_targets, 1))


def check_gather_size(row_count: int, row_bytes: int) -> None:
    check_memory_limit(
        2 * row_count * row_bytes,  # The blocks and their concatenation.
        f"Gathering the model's {row_count:,} rows",
        "Fit it to a Dask collection, outside any pipeline or search, and instead of pickling it, "
        "store the rows and fit again. Or use fewer rows.",
    )


def _count_rows(block: Block) -> GroupSums:
    counts = pack_arrays([block.count_rows(), block.X.n_rows])
    return GroupSums(pd.Index([block.partition_index]), counts[None])


def gather_checked_block(has_labels: bool, stays_on_device: bool, block: Block) -> GatheredRows:
    gathered = GatheredRows.from_block(block, has_labels, stays_on_device)
    if (index := find_collapsed_column(block.X)) is not None:
        raise ValueError(
            f"{block.origins[0].describe(index, block.X.n_columns)} has integers above 2**53 that "
            "float64 distances cannot tell apart. Subtract an offset from it first, as "
            "StandardScaler(with_std=False) does exactly."
        )
    return gathered


def _validate_and_count(has_labels: bool, block: Block) -> SummaryTuple:
    gather_checked_block(has_labels, False, check_block_labels(block))  # Only for its checks.
    summaries = [_count_rows(block)]
    for key in block.keys if has_labels else ():
        weights = block.device.sum_group_weights(key.codes, len(key.values), block.weights)
        summaries.append(GroupSums(key.index, weights[:, None]))
    return SummaryTuple(tuple(summaries))
