"""Greedy k-means++ on the current GPU, which queues all its steps without waiting for any."""

import cupy
import numpy as np

from dmlstats.devices.columns import Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.kmeans import launch_center_distances
from dmlstats.devices.cuda.launch import format_instance_name, launch
from dmlstats.devices.cuda.tiles import load_tile

_SEEDING_THREADS = 512  # As in the kernel.


def choose_greedy_rows(
    values: np.ndarray,
    weights: np.ndarray,
    fractions: np.ndarray,
    shift: np.ndarray,
    dtype: np.dtype,
) -> np.ndarray | None:
    """Return the index of each center's row, or None if a distance overflows `dtype`.

    `fractions[center, trial]` are uniform variates. Distances are computed from `values − shift`.
    """
    (center_count, trial_count), row_count = fractions.shape, len(values)
    uploaded = cupy.asarray(values)
    rows = load_tile(Table.from_columns(Columns((uploaded,)), shift), dtype)
    table, padded_column_count = Table.from_columns(Columns((rows,))), rows.shape[1]
    candidates = cupy.empty((trial_count, padded_column_count), dtype)
    distances = cupy.empty((row_count, trial_count), dtype, "F")
    center_rows, is_finite = cupy.empty(center_count, np.int32), cupy.ones(1, np.bool_)
    sizes = center_count, trial_count, row_count, padded_column_count
    arguments = (
        *map(np.int32, sizes), rows, cupy.asarray(weights, np.float64), cupy.asarray(fractions),
        distances, cupy.empty(row_count), cupy.empty(row_count), cupy.empty(trial_count, np.int32),
        center_rows, candidates,
    )  # fmt: skip
    instance = format_instance_name("advance_seeding", dtype)
    for step in range(center_count + 1):
        if step:
            launch_center_distances(table, candidates, distances, is_finite, takes_root=False)
        launch(instance, (1,), np.int32(step), *arguments, threads=_SEEDING_THREADS)
    return center_rows.get() if is_finite.get()[0] else None
