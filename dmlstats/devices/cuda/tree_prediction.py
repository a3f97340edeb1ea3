"""The launchers of `kernels/tree_prediction.cu`."""

from typing import Any

import cupy
import numpy as np

from dmlstats.devices import cpu_device, device_of
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import (
    count_row_blocks,
    format_instance_name,
    get_max_shared_bytes,
    launch,
)
from dmlstats.devices.cuda.windows import describe_array
from dmlstats.devices.tree_ensemble import TreeEnsemble

# The kernel's `Node` and `Trees`.
_NODE = np.dtype([("threshold", "f8"), ("feature", "i4"), ("left_child_and_flags", "u4")])
_TREES = np.dtype("i8, i8, i8, i8, i8, i8, i8, f8, i8, i8, i8")
_FLAG_BITS = 2
_BLOCK_THREADS = 128
# The cached columns leave room for the fewest blocks. The most cover any occupancy in one wave.
_MIN_BLOCKS_PER_SM, _MAX_BLOCKS_PER_SM = 3, 16
_MAX_SCRATCH_ELEMENTS = 2**22


def sum_leaf_values(columns: Columns, trees: TreeEnsemble, out: Array) -> None:
    block_elements = trees.output_count * _BLOCK_THREADS
    block_count = min(_count_blocks(columns), max(_MAX_SCRATCH_ELEMENTS // block_elements, 1))
    scratch = cupy.empty(block_count * block_elements) if trees.output_count > 1 else None
    instance = format_instance_name("sum_leaf_values", out.dtype)
    _launch_rows(instance, block_count, columns, trees, describe_array(out), scratch)


def find_leaves(columns: Columns, trees: TreeEnsemble, out: Array) -> None:
    _launch_rows("find_leaves", _count_blocks(columns), columns, trees, describe_array(out))


def _count_blocks(columns: Columns) -> int:
    return count_row_blocks(columns.n_rows, _BLOCK_THREADS, blocks_per_sm=_MAX_BLOCKS_PER_SM)


def _launch_rows(
    instance: str, block_count: int, columns: Columns, trees: TreeEnsemble, *arguments: Any
) -> None:
    table, column_bytes = Table.from_columns(columns), 8 * _BLOCK_THREADS
    cached_count = min(columns.n_columns, get_max_shared_bytes(_MIN_BLOCKS_PER_SM) // column_bytes)
    description, _ = trees.get_cached(_upload_trees, cupy.cuda.runtime.getDevice())
    launch(
        instance, (block_count,), table.argument, description, np.int32(cached_count), *arguments,
        threads=_BLOCK_THREADS, shared_bytes=cached_count * column_bytes,
    )  # fmt: skip


def _upload_trees(trees: TreeEnsemble, gpu_index: int) -> tuple[np.ndarray, list[Array]]:
    """Return the kernel's `Trees` and the arrays that it points to. `gpu_index` keys the cache."""
    nodes = np.empty(trees.node_count, _NODE)
    nodes["threshold"], nodes["feature"] = trees.thresholds, trees.features
    nodes["left_child_and_flags"] = trees.left_children << _FLAG_BITS | trees.flags
    host_arrays = (
        nodes.view(np.int64), trees.tree_starts, trees.tree_outputs, trees.values,
        trees.category_starts, trees.category_words, trees.baseline,
    )  # fmt: skip
    arrays = list(map(cupy.asarray, host_arrays))
    cupy.cuda.get_current_stream().synchronize()  # Other streams use the copy too.
    sizes = trees.tree_count, trees.values.shape[1], trees.output_count
    return np.array((*(array.data.ptr for array in arrays), trees.divisor, *sizes), _TREES), arrays


def compute_shap_values(columns: Columns, trees: TreeEnsemble, out: Array) -> None:
    """Run the CPU's kernel on a copy of the rows."""
    device, host_output = device_of(out), np.empty(out.shape, out.dtype)
    host_columns = Columns(tuple(map(device.to_host, columns.panels)))
    cpu_device().compute_shap_values(host_columns, trees, host_output)
    device.copy(host_output, out)
