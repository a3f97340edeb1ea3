"""Passes over matrices, through the estimators' engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, Request
from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.executors.block_scheduler import map_block_tasks
from dmlstats._engine.executors.local_pass import PassRunner
from dmlstats._engine.executors.rank_reducer import create_reducer
from dmlstats._engine.executors.spmd import PartitionLoader, run_on_this_rank
from dmlstats._engine.inputs.block_reader import BlockReader
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._summaries.core.base import ArraySum, Summary
from dmlstats._summaries.core.block import Block, Origin
from dmlstats.devices import common_device, device_of
from dmlstats.devices.arrays import sum_arrays
from dmlstats.devices.columns import Array
from dmlstats.opg._matrix import Matrix, check_matrix
from dmlstats.opg._rank_partitions import get_rank_devices

# A CPU tile fits in the cache. A GPU tile takes longer to process than Python needs to queue it.
_TILE_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}


def compute_summary[S: Summary](
    A: Matrix, summarize: Callable[[Block], S], matrix_count: int = 0
) -> S:
    """Make one pass, and return the summary of all rows on every rank."""
    check_matrix(A)
    requests = [Request(summarize, column_count=A.shape[1], matrix_count=matrix_count)]
    runner = PassRunner(get_thread_budget(), create_reducer(A.comm))
    summaries: Any = runner.run_pass(_create_reader(A), _get_partitions(A), requests)
    return summaries.members[-1]


def run_matrix_algorithm[T](
    algorithm: Callable[[LazyRows], Algorithm[T]], A: Matrix, b: Matrix | None = None
) -> T:
    """Run an algorithm over a matrix and its targets, and return the result on every rank."""
    rows = LazyRows(A.shape[1], b.shape[1] if b else 0, A.dtype, A.shape[0])
    partitions = _get_partitions(A, b) if b else _get_partitions(A)
    result = run_on_this_rank(partial(algorithm, rows), _create_reader(A, b), partitions, A.comm)
    return A.comm.broadcast_object(result).wait()


def write_blocks(write: Callable[[Block, Array], None], A: Matrix, part: Array, out: Array) -> None:
    """Call `write(block, rows of out)` on the rank's threads, for the blocks of one part."""
    # Compute on the device that holds `part`, since `out` is there.
    reader = replace(_create_reader(A), device=device_of(part).type)
    tasks = reader.split_into_blocks([part], None, get_thread_budget()) if len(part) else []
    for _ in map_block_tasks(tasks, lambda block, task: write(block, out[task.rows])):
        pass


def sum_over_rows(term: Callable[[Array, Array], Array], A: Matrix, B: Matrix) -> np.ndarray:
    """Return the sum of `term(a, b)` over float64 row tiles of `A` and `B`, on every rank."""
    total = np.array(term(np.empty((0, A.shape[1])), np.empty((0, B.shape[1]))))
    merge_device = device_of(A.views[0]) if len(A.views) else None
    for a, b in _get_partitions(A, B).values():
        device = common_device({"A": a, "the second matrix": b})
        tile_row_count = max(1, _TILE_ELEMENTS[device.type] // (A.shape[1] + B.shape[1]))
        tiles = (
            [part[start : start + tile_row_count].astype(np.float64, copy=False) for part in (a, b)]
            for start in range(0, len(a), tile_row_count)
        )
        if len(a):
            part_total = sum(starmap(term, tiles))
            part_total = part_total if device is merge_device else device.to_host(part_total)
            total = sum_arrays([total, part_total])
    reducer = create_reducer(A.comm)
    reducer.select_transport(merge_device)
    return ArraySum.merge([ArraySum(total)], reducer).values


def _create_reader(A: Matrix, b: Matrix | None = None) -> BlockReader:
    features = Selection(0, None, A.shape[1], Origin("A", None))
    targets = Selection(1, None, b.shape[1], Origin("b", None)) if b else None
    partition_count = max(A.descriptor.total_blocks, 1)
    return BlockReader(
        features, targets, None, A.dtype, partition_count, device=get_rank_devices().device_setting
    )


def _get_partitions(A: Matrix, *other_matrices: Matrix) -> PartitionLoader:
    local_indices = {index: local_index for local_index, index in enumerate(A.indices)}
    return PartitionLoader(
        A.indices, lambda i: [M.views[local_indices[i]] for M in (A, *other_matrices)]
    )
