"""Launchers for Gram matrices and triangular factors."""

from functools import lru_cache

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.gram_plan import WARP_COUNT, GramPlans, plan_gram
from dmlstats.devices.cuda.launch import (
    format_instance_name,
    get_max_shared_bytes,
    get_multiprocessor_count,
    launch,
)
from dmlstats.devices.cuda.tiles import load_design_tiles
from dmlstats.devices.deferred import deliver_result

# The kernel's copies of its plan, the columns' descriptors and the shift.
_STATIC_SHARED_BYTES = 6 * 1024
_CACHED_COLUMNS = 136


def compute_shifted_gram(
    columns: Columns, shift: Array, weights: Array | None, dtype: np.dtype
) -> tuple[Array, Array]:
    """Multiply in float64 whatever `dtype` allows: the tensor cores are as fast as float32."""
    table, order = Table.from_columns(columns, shift, weights, ones=True), columns.n_columns + 1
    plans, plan_indices, shared_bytes, product_count = _upload_plans(
        cupy.cuda.runtime.getDevice(), table.quad_count, get_max_shared_bytes()
    )
    # Roundings leave up to 3e-14 after 128 steps of 8 rows. Float32 data tolerates 8 times that.
    steps_per_sum = 1024 if columns.panels[0].dtype == np.float32 else 128
    partials = cupy.empty((len(plan_indices), WARP_COUNT, 4 * product_count, 32), np.float64)
    gram = cupy.empty((order, order), np.float64)
    instance = format_instance_name("multiply_columns", 4 * table.quad_count <= _CACHED_COLUMNS)
    launch(
        instance, (len(plan_indices),), table.argument, plans, plan_indices,
        np.int32(steps_per_sum), np.int32(product_count), partials, threads=32 * WARP_COUNT,
        shared_bytes=shared_bytes,
    )  # fmt: skip
    grid = len(plans) * WARP_COUNT, 4 * product_count
    launch("gather_gram", grid, plans, partials, table.row_count, np.int32(order), gram)
    gram = deliver_result(gram)
    return gram, gram.diagonal()[:-1] ** 2


@lru_cache(64)
def _upload_plans(gpu_index: int, quad_count: int, shared_bytes: int) -> GramPlans:
    """`gpu_index` only keys the cache. The uploads block, so that any stream may use them."""
    plans = plan_gram(quad_count, get_multiprocessor_count(), shared_bytes - _STATIC_SHARED_BYTES)
    table, indices = (cupy.asarray(array, blocking=True) for array in plans[:2])
    return plans._replace(plans=table, plan_indices=indices)


def compute_shifted_qr(columns: Columns, shift: np.ndarray, weights: Array | None) -> np.ndarray:
    column_count = len(shift)
    triangle = cupy.empty((0, column_count + 1), np.float64)
    for tile in load_design_tiles(columns, shift, weights):
        # The ones go first, so that the rest of the triangle is centered.
        stacked = cupy.empty((len(triangle) + len(tile), column_count + 1), np.float64, "F")
        previous_rows, new_rows = stacked[: len(triangle)], stacked[len(triangle) :]
        previous_rows[...], new_rows[:, 0], new_rows[:, 1:] = (
            triangle,
            tile[:, column_count],
            tile[:, :column_count],
        )
        # cuSOLVER's QR cannot fail on any values, so its status is not worth a wait.
        triangle = cupy.linalg.qr(stacked, mode="r")
    return deliver_result(triangle)
