"""The CPU as a device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.elementwise import adam
from dmlstats.devices.cpu.forests.kernels import CpuForestKernels
from dmlstats.devices.cpu.glm.loss_gradient import CpuGlmKernels
from dmlstats.devices.cpu.kmeans.assign import CpuKMeansKernels
from dmlstats.devices.cpu.linalg import affine, gram, qr
from dmlstats.devices.cpu.linalg.normal_product import CpuNormalProductKernels
from dmlstats.devices.cpu.loaders.tiles import sample_rows
from dmlstats.devices.cpu.metrics import CpuMetricKernels
from dmlstats.devices.cpu.mixture.sums import CpuMixtureKernels
from dmlstats.devices.cpu.moments import power_sums
from dmlstats.devices.cpu.moments.grouped_sums import CpuGroupKernels
from dmlstats.devices.cpu.moments.shift_estimate import estimate_shift
from dmlstats.devices.cpu.neighbors.dispatch import CpuNeighborKernels
from dmlstats.devices.cpu.quantiles.bucketize import CpuQuantileKernels
from dmlstats.devices.cpu.quantiles.segments import CpuSegmentKernels
from dmlstats.devices.cpu.sampling.splits import CpuSplitKernels
from dmlstats.devices.cpu.tree_prediction.traversal import CpuTreePredictionKernels
from dmlstats.devices.cpu.trees.kernels import CpuTreeGrowthKernels
from dmlstats.devices.device import BlockPlan, Device
from dmlstats.devices.large_integers import preserve_integer_precision


@preserve_integer_precision
class CpuDevice(
    CpuForestKernels,
    CpuGlmKernels,
    CpuKMeansKernels,
    CpuNeighborKernels,
    CpuNormalProductKernels,
    CpuGroupKernels,
    CpuMetricKernels,
    CpuMixtureKernels,
    CpuSplitKernels,
    CpuQuantileKernels,
    CpuSegmentKernels,
    CpuTreeGrowthKernels,
    CpuTreePredictionKernels,
    Device,
):
    """Each kernel runs on the calling thread, without the GIL. Callers run blocks in parallel."""

    type = "cpu"
    index = 0

    sample_rows = staticmethod(sample_rows)
    estimate_shift = staticmethod(estimate_shift)
    compute_shifted_sums = staticmethod(power_sums.compute_shifted_sums)
    compute_pairwise_sums = staticmethod(power_sums.compute_pairwise_sums)
    compute_power_sums = staticmethod(power_sums.compute_power_sums)
    compute_min_max = staticmethod(power_sums.compute_min_max)
    compute_shifted_gram = staticmethod(gram.compute_shifted_gram)
    compute_shifted_qr = staticmethod(qr.compute_shifted_qr)
    apply_affine = staticmethod(affine.apply_affine)
    _adam_update = staticmethod(adam.update_adam_state)
    generator = staticmethod(np.random.default_rng)

    def activate(self, after: Any = None) -> AbstractContextManager[None]:
        return nullcontext()

    def current_stream(self) -> None:
        return None

    def order_streams(self, first: Any, then: Any) -> None:
        """Do nothing: the CPU's work is done when a call returns."""

    def synchronize(self) -> None:
        """Do nothing: the CPU's work is done when a call returns."""

    def free(self, array: Array) -> None:
        """Do nothing: no queued work can outlive the array's last reference."""

    def _empty(self, shape: int | tuple[int, ...], dtype: Any, order: Any) -> Array:
        return np.empty(shape, dtype, order)

    def _from_dlpack(self, data: Any) -> Array:
        return np.from_dlpack(data)

    def holds(self, array: Array) -> bool:
        return isinstance(array, np.ndarray)

    def _copy(self, source: Array, out: Array) -> None:
        np.copyto(out, source)

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def plan_blocks(self, threads: int, staged: bool = False) -> BlockPlan:
        # Sizes depend on the core count only, so that any `threads` gives identical results.
        return BlockPlan(
            target_count=min(max(CPU_COUNT, 2), 16),
            min_elements=2**19,
            max_elements=2**24,
            concurrency=threads,
        )
