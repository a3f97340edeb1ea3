"""The launchers of `kernels/tree_gradients.cu`."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import launch, plan_element_grid
from dmlstats.devices.cuda.trees.row_index import count_blocks, launch_on_nodes
from dmlstats.devices.kernel_api.trees import DIGIT_COUNT, Loss, Objective, Shard

_SHARD_ARRAYS = "scores", "targets", "weights", "is_validation", "row_keys", "gradients"
_SHARD, _OBJECTIVE = np.dtype("i8, i8, i8, i8, i8, i8, i8"), np.dtype("i8, f8, i8, i8")


def _describe_shard(shard: Shard) -> np.ndarray:
    addresses = (shard[name].data.ptr if shard[name].size else 0 for name in _SHARD_ARRAYS)
    return np.array((*addresses, len(shard["targets"])), _SHARD)


def compute_gradients(
    shard: Shard, objective: Objective, scales: np.ndarray, thread_count: int
) -> Array:
    (output_count, row_count), description = shard["scores"].shape, _describe_shard(shard)
    normalizers = None
    if objective.loss == Loss.MULTINOMIAL:
        normalizers, grid = cupy.empty((row_count, 2)), plan_element_grid(row_count)
        launch("normalize_scores", grid, description, np.int32(output_count), normalizers)
    partials = cupy.empty((count_blocks(shard), len(scales), 2))
    launch(
        "compute_gradients", (len(partials), output_count), description,
        np.array(tuple(objective), _OBJECTIVE), cupy.asarray(scales), normalizers, partials,
    )  # fmt: skip
    return partials.sum(axis=0)


def sum_residual_digits(
    shard: Shard,
    node_indices: np.ndarray,
    leaves: np.ndarray,
    prefixes: np.ndarray,
    shift: int,
    thread_count: int,
) -> Array:
    sums = cupy.zeros((len(prefixes), 2, DIGIT_COUNT), np.uint64)
    launch_on_nodes(
        "sum_residual_digits", (count_blocks(shard),), shard, node_indices, _describe_shard(shard),
        cupy.asarray(leaves, np.int32), cupy.asarray(prefixes, order="C"), np.int32(shift), sums,
    )  # fmt: skip
    return sums.astype(np.float64)
