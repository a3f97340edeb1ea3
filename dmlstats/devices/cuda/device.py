"""An NVIDIA GPU as a device, through CuPy."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda import (
    affine,
    glm,
    gram,
    grouped,
    kmeans,
    labels,
    metrics,
    mixture,
    neighbors,
    normal_product,
    quantiles,
    segments,
    splits,
    sums,
    tiles,
    tree_prediction,
)
from dmlstats.devices.cuda.launch import (
    format_instance_name,
    get_multiprocessor_count,
    launch,
    plan_element_grid,
)
from dmlstats.devices.cuda.memory import get_free_bytes
from dmlstats.devices.cuda.staging import Staging
from dmlstats.devices.cuda.trees import forests, gradients, histograms, row_index
from dmlstats.devices.deferred import verify_assumptions
from dmlstats.devices.device import BlockPlan, Device
from dmlstats.devices.indicator_panel import IndicatorPanel, download_indicators
from dmlstats.devices.kernel_api.kmeans import Centers
from dmlstats.devices.large_integers import preserve_integer_precision

# One block fills the GPU, and each further one costs as much Python as reading a gigabyte.
_RESIDENT = BlockPlan(target_count=1, min_elements=2**26, max_elements=2**32, concurrency=1)
# One thread fills pinned memory at a fraction of the bus's speed, so it takes several. Only one
# thread runs Python at a time, so a block's transfer must outlast its millisecond or two of Python.
_STAGED = BlockPlan(target_count=12, min_elements=2**22, max_elements=2**25, concurrency=12)
# GPU memory for each element: a float64 result and tile; if staged, also itself and a QR's copies.
_RESIDENT_ELEMENT_BYTES, _STAGED_ELEMENT_BYTES = 16, 48
# What a kernel's partial results take for each multiprocessor, however small its block.
_SCRATCH_BYTES_PER_SM = 2**17
# Consecutive partitions, passes and calls share one query of the driver's free memory.
_PLAN_MAX_AGE_SECONDS = 0.1


def _bind_to_gpu(function: Callable[..., Any]) -> Any:
    """Return a `CudaDevice` method that calls `function` with the device's GPU current."""

    def call_on_gpu(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._gpu:
            return function(*arguments, **keywords)

    return call_on_gpu


def _classify_panel(panel: Array) -> tuple[type, int, np.dtype]:
    return type(panel), panel.shape[1], panel.dtype


class _ThreadState(threading.local):
    """One thread's stream and pinned buffers, created on first use with the GPU current."""

    @cached_property
    def stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def staging(self) -> Staging:
        return Staging()


@preserve_integer_precision
class CudaDevice(Device):
    """Work is queued on the calling thread's current stream. Host results are waited for."""

    type = "cuda"
    max_fused_scores = affine.MAX_FUSED_SCORES
    distance_chunk_size = 2**24
    score_chunk_size = 2**26
    histogram_batch_bytes = 2**28

    sample_rows = _bind_to_gpu(tiles.sample_rows)
    estimate_shift = _bind_to_gpu(sums.estimate_shift)
    compute_shifted_sums = _bind_to_gpu(sums.compute_shifted_sums)
    compute_min_max = _bind_to_gpu(sums.compute_min_max)
    compute_power_sums = _bind_to_gpu(sums.compute_power_sums)
    compute_pairwise_sums = _bind_to_gpu(sums.compute_pairwise_sums)
    compute_shifted_gram = _bind_to_gpu(gram.compute_shifted_gram)
    compute_shifted_qr = _bind_to_gpu(gram.compute_shifted_qr)
    apply_affine = _bind_to_gpu(affine.apply_affine)
    write_scaled_distances = _bind_to_gpu(affine.write_scaled_distances)
    multiply_transposed = _bind_to_gpu(normal_product.multiply_transposed)
    compute_normal_product = _bind_to_gpu(normal_product.compute_normal_product)
    _can_fuse_glm = _bind_to_gpu(glm.can_fuse_glm)
    _compute_fused_glm_sums = _bind_to_gpu(glm.compute_fused_glm_sums)
    _differentiate_loss = _bind_to_gpu(glm.differentiate_loss)
    compute_grouped_sums = _bind_to_gpu(grouped.compute_grouped_sums)
    compute_grouped_totals = _bind_to_gpu(grouped.compute_grouped_totals)
    sum_group_weights = _bind_to_gpu(grouped.sum_group_weights)
    encode_labels = _bind_to_gpu(labels.encode_labels)
    count_combinations = _bind_to_gpu(labels.count_combinations)
    assign_and_sum = _bind_to_gpu(kmeans.assign_and_sum)
    find_nearest_centers = _bind_to_gpu(kmeans.find_nearest_centers)
    compute_center_distances = _bind_to_gpu(kmeans.compute_center_distances)
    compute_component_scores = _bind_to_gpu(mixture.compute_component_scores)
    prepare_search = _bind_to_gpu(neighbors.prepare_search)
    find_neighbors = _bind_to_gpu(neighbors.find_neighbors)
    sum_errors = _bind_to_gpu(metrics.sum_errors)
    count_matches = _bind_to_gpu(metrics.count_matches)
    sum_log_probabilities = _bind_to_gpu(metrics.sum_log_probabilities)
    bucketize = _bind_to_gpu(quantiles.bucketize)
    sum_bin_weights = _bind_to_gpu(quantiles.sum_bin_weights)
    sum_grid_weights = _bind_to_gpu(quantiles.sum_grid_weights)
    draw_stratified_rows = _bind_to_gpu(quantiles.draw_stratified_rows)
    copy_segments = _bind_to_gpu(segments.copy_segments)
    sum_squared_weights = _bind_to_gpu(segments.sum_squared_weights)
    sort_segments = _bind_to_gpu(segments.sort_segments)
    take_evenly_spaced = _bind_to_gpu(segments.take_evenly_spaced)
    select_ranks = _bind_to_gpu(segments.select_ranks)
    compute_u_statistics = _bind_to_gpu(segments.compute_u_statistics)
    count_codes = _bind_to_gpu(splits.count_codes)
    assign_splits = _bind_to_gpu(splits.assign_splits)
    select_rows = _bind_to_gpu(splits.select_rows)
    permute_rows = _bind_to_gpu(splits.permute_rows)
    take_rows = _bind_to_gpu(splits.take_rows)
    assign_bins = _bind_to_gpu(row_index.assign_bins)
    create_row_index = _bind_to_gpu(row_index.create_row_index)
    reset_rows = _bind_to_gpu(row_index.reset_rows)
    partition_rows = _bind_to_gpu(row_index.partition_rows)
    add_leaf_values = _bind_to_gpu(row_index.add_leaf_values)
    compute_gradients = _bind_to_gpu(gradients.compute_gradients)
    sum_residual_digits = _bind_to_gpu(gradients.sum_residual_digits)
    build_histograms = _bind_to_gpu(histograms.build_histograms)
    find_splits = _bind_to_gpu(histograms.find_splits)
    can_grow_forest = _bind_to_gpu(forests.can_grow_forest)
    grow_subtree = _bind_to_gpu(forests.grow_subtree)
    group_rows_by_leaf = _bind_to_gpu(forests.group_rows_by_leaf)
    measure_row_groups = _bind_to_gpu(forests.measure_row_groups)
    add_node_sums = _bind_to_gpu(forests.add_node_sums)
    sum_leaf_values = _bind_to_gpu(tree_prediction.sum_leaf_values)
    find_leaves = _bind_to_gpu(tree_prediction.find_leaves)
    compute_shap_values = _bind_to_gpu(tree_prediction.compute_shap_values)
    generator = _bind_to_gpu(cupy.random.default_rng)
    _empty = _bind_to_gpu(cupy.empty)
    _from_dlpack = _bind_to_gpu(cupy.from_dlpack)

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self._gpu = cupy.cuda.Device(index)
        self._thread_state = _ThreadState()
        self._in_use: list[tuple[Any, Array]] = []  # Freed arrays, each with the event it awaits.
        self._in_use_lock = threading.Lock()

    @contextmanager
    def activate(self, after: Any = None) -> Iterator[None]:
        with self._gpu:
            stream = self._thread_state.stream
            self.order_streams(self.current_stream(), stream)
            if after is not None:
                self.order_streams(after, stream)
            try:
                with stream:
                    yield
            finally:
                # A wait on the host also keeps the inputs' memory from being reused too early.
                stream.synchronize()
                self._release_freed()

    def make_current(self) -> Any:
        return self._gpu

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.index)

    def order_streams(self, first: Any, then: Any) -> None:
        if first.ptr != then.ptr:
            with self._gpu:
                then.wait_event(first.record(cupy.cuda.Event(disable_timing=True)))

    def synchronize(self) -> None:
        self._gpu.synchronize()
        self._release_freed()

    def free(self, array: Array) -> None:
        # CuPy's pool orders reuse only within the stream that allocated the memory.
        with self._gpu:
            event = self.current_stream().record(cupy.cuda.Event(disable_timing=True))
        with self._in_use_lock:
            self._in_use.append((event, array))
        self._release_freed()

    def _release_freed(self) -> None:
        with self._in_use_lock:
            self._in_use = [(event, array) for event, array in self._in_use if not event.done]

    def holds(self, array: Array) -> bool:
        return isinstance(array, cupy.ndarray) and array.device.id == self.index

    def _copy(self, source: Array, out: Array) -> None:
        with self._gpu:
            if isinstance(source, np.ndarray) == isinstance(out, np.ndarray):
                out[...] = source
            elif isinstance(source, np.ndarray):
                self._thread_state.staging.upload(source, out)
            else:
                self._thread_state.staging.download(source, out)

    def stage(self, columns: Columns) -> Columns:
        """Upload a frame's adjacent columns of one dtype together, which saves Python's time."""
        panels: list[Array] = []
        for (panel_type, column_count, _), group in groupby(columns.panels, _classify_panel):
            if panel_type is np.ndarray and column_count == 1:
                with self._gpu:
                    panels += self._thread_state.staging.upload_columns(list(group))
            else:
                panels += map(self.to_device, group)
        return Columns(tuple(panels))

    def zero(self, array: Array) -> None:
        with self._gpu:
            super().zero(array)

    def add(self, source: Array, out: Array) -> None:
        with self._gpu:
            super().add(source, out)

    def to_host(self, array: Array) -> np.ndarray:
        if isinstance(array, IndicatorPanel):
            return download_indicators([array]).to_dense()
        if not isinstance(array, cupy.ndarray):
            return np.asarray(array)
        with self._gpu:
            verify_assumptions()
            return array.get(order="A")

    def free_memory(self) -> int:
        """Return the bytes that new arrays could take."""
        with self._gpu:
            return get_free_bytes(self._gpu)

    def plan_blocks(self, threads: int, staged: bool = False) -> BlockPlan:
        plan, element_bytes = _RESIDENT, _RESIDENT_ELEMENT_BYTES
        with self._gpu:
            free_bytes = get_free_bytes(self._gpu, _PLAN_MAX_AGE_SECONDS)
            if staged:
                max_blocks = free_bytes // (2 * _SCRATCH_BYTES_PER_SM * get_multiprocessor_count())
                concurrency = max(min(threads, _STAGED.concurrency, max_blocks), 1)
                plan = _STAGED._replace(concurrency=concurrency)
                element_bytes = _STAGED_ELEMENT_BYTES
        capacity = free_bytes // (plan.concurrency * element_bytes)
        # A power of two, so that small changes in free memory do not change a result's bits.
        max_elements = min(plan.max_elements, 1 << max(capacity.bit_length() - 1, 0))
        min_elements = min(plan.min_elements, max(max_elements // 2, 1))
        return plan._replace(min_elements=min_elements, max_elements=max_elements)

    def write_center_distances(self, columns: Columns, centers: Centers, out: Array) -> Array:
        with self._gpu:
            if out.dtype != centers.dtype:
                return super().write_center_distances(columns, centers, out)
            return kmeans.write_center_distances(columns, centers, out, takes_root=True)

    def sum_components(self, *arguments: Any, **keywords: Any) -> Any:
        with self._gpu:
            return mixture.sum_components(self, *arguments, **keywords)

    def choose_accumulation_dtype(self, columns: Columns, stored: np.dtype) -> np.dtype:
        return np.dtype(np.float64)

    def adam_step(self, *arguments: Any, **keywords: Any) -> None:
        with self._gpu:
            super().adam_step(*arguments, **keywords)

    def _adam_update(self, *arguments: Any) -> None:
        size, instance = arguments[0].size, format_instance_name("adam_update", arguments[0].dtype)
        launch(instance, plan_element_grid(size), size, *arguments)
