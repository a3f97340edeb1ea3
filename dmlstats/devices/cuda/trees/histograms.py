"""The launchers of `kernels/tree_histograms.cu` and `kernels/tree_splits.cu`."""

from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    get_max_shared_bytes,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.cuda.trees.row_index import (
    COUNTER_BYTES_PER_COLUMN,
    NODE_COST,
    choose_window,
    launch_on_nodes,
    view_words,
)
from dmlstats.devices.kernel_api.trees import HistogramLayout, Shard, SplitRules

_LAYOUT, _RULES = np.dtype("i8, i8, i8, i8"), np.dtype("f8, f8, f8, f8")
_CATEGORY_SCRATCH_BYTES = THREADS // 32 * 256 * 25
_MAX_BLOCKS_PER_SM = 4


def _upload_layout(layout: HistogramLayout) -> list[Array]:
    stream_key = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
    return _upload_cached(stream_key, *((array.tobytes(), array.dtype) for array in layout))


@lru_cache(16)
def _upload_cached(stream_key: Any, *arrays: tuple[bytes, np.dtype]) -> list[Array]:
    return [cupy.asarray(np.frombuffer(*array).copy()) for array in arrays]


def build_histograms(
    shard: Shard,
    output: int,
    layout: HistogramLayout,
    node_indices: np.ndarray,
    slots: np.ndarray,
    histograms: Array,
    adds: bool,
    thread_count: int,
) -> None:
    bins, column_count, size = shard["bins"], len(layout.is_categorical), 3 * histograms.shape[2]
    window = choose_window(column_count)
    window_count, shared_bytes = bins.shape[1] // window, window * COUNTER_BYTES_PER_COLUMN
    blocks_per_sm = min(get_max_shared_bytes() // shared_bytes, _MAX_BLOCKS_PER_SM)
    max_cost = len(bins) + NODE_COST * len(node_indices)
    block_count = count_row_blocks(max_cost, 2 * NODE_COST, window_count, blocks_per_sm)
    partials, partial_slots = cupy.empty(block_count * size), cupy.empty(block_count, np.int32)
    launch_on_nodes(
        format_instance_name("build_histograms", window), (block_count, window_count), shard,
        node_indices, bins, bins.shape[1], shard["gradients"][output], _upload_layout(layout)[0],
        np.int32(column_count), cupy.asarray(slots, np.int32), bool(adds), histograms, partials,
        partial_slots, threads=32 * window, shared_bytes=shared_bytes,
    )  # fmt: skip
    if block_count > 1:
        grid = *plan_element_grid(size), block_count
        launch("add_partial_histograms", grid, partials, partial_slots, size, histograms)


def find_splits(
    histograms: Array,
    layout: HistogramLayout,
    rules: SplitRules,
    nodes: np.ndarray,
    pairs: np.ndarray,
    is_allowed: np.ndarray,
    thread_count: int,
) -> None:
    indices = pairs.ravel()
    records = nodes.take(indices)
    records["is_splittable"] = is_searched = records["is_splittable"] & (indices >= 0)
    gpu_records, arrays = cupy.asarray(view_words(records)), _upload_layout(layout)
    fields = *(array.data.ptr for array in arrays), len(layout.is_categorical)
    launch(
        "find_splits", (len(indices),), histograms, np.array(fields, _LAYOUT),
        np.array(tuple(rules), _RULES), gpu_records,
        cupy.asarray(is_allowed, order="C") if len(is_allowed) else None,
        shared_bytes=_CATEGORY_SCRATCH_BYTES * bool(layout.is_categorical.any()),
    )  # fmt: skip
    view_words(nodes)[indices[is_searched]] = gpu_records.get()[is_searched]
