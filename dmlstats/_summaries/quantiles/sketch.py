"""Segments of values, which are compacted to a weighted quantile sketch when they are too many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.quantiles import Segments, get_starts

# On a GPU, another pass costs less than merging or sending a larger sketch.
_MAX_GPU_SKETCH_VALUES = 2**20


class Capacity(NamedTuple):
    """A sketch holds at most `max_values`, or `min_segment_size` in each segment if that is more.

    If `max_gpu_values` is set, it replaces `max_values` while the values are on a GPU.
    """

    max_values: int = 2**62
    min_segment_size: int = 1
    max_gpu_values: int | None = None


@dataclass(frozen=True)
class QuantileSketch(Segments):
    """Segments in which, without `weights`, each value has `unit_weight`.

    The weight below any point may be off by `rank_error_bound` from compaction, and by a sampling
    error whose variance is at most `sampling_variance` / 4. With neither, a segment is exact.
    """

    rank_error_bound: np.ndarray
    sampling_variance: np.ndarray
    unit_weight: float = 1.0

    @classmethod
    def from_segments(cls, segments: Segments, step: int = 1) -> QuantileSketch:
        """Wrap exact segments, or a sample in which each value represents `step` rows."""
        weights, (error_bound, variance) = segments.weights, np.zeros((2, len(segments.counts)))
        if step > 1:
            variance = device_of(segments.values).sum_squared_weights(segments) * step * (step - 1)
            weights = None if weights is None else weights * step
        weight_sums = segments.weight_sums * step
        return cls(
            segments.values, weights, segments.counts, weight_sums, error_bound, variance, step
        )

    @classmethod
    def concatenate(
        cls, sketches: Sequence[QuantileSketch], indices: Sequence[np.ndarray], segment_count: int
    ) -> QuantileSketch:
        """Return all the values, with segment s of `sketches[i]` in segment `indices[i][s]`.

        An index of -1 drops a segment. The result is on a GPU if the sketches use exactly one.
        """
        # The extra last element absorbs the dropped segments.
        totals = np.zeros((4, segment_count + 1))
        for sketch, targets in zip(sketches, indices, strict=True):
            fields = sketch.weight_sums, sketch.rank_error_bound, sketch.sampling_variance
            totals[:, targets] += sketch.counts, *fields
        counts, (weight_sums, error_bound, variance) = totals[0, :-1].astype(int), totals[1:, :-1]
        pairs = [pair for pair in zip(sketches, indices, strict=True) if len(pair[0].values)]
        gpus = {sketch.device for sketch, _ in pairs} - {cpu_device()}
        device = gpus.pop() if len(gpus) == 1 else cpu_device()
        pairs = [
            (sketch.to_host() if device.type == "cpu" else sketch, targets)
            for sketch, targets in pairs
        ]
        unit_weight = pairs[0][0].unit_weight if pairs else 1.0
        is_uniform = all(s.weights is None and s.unit_weight == unit_weight for s, _ in pairs)
        dtypes = {sketch.values.dtype for sketch, _ in pairs}
        cursors = get_starts(counts)
        # Leaving this context waits for the copies, so their sources can be freed on any stream.
        with device.activate():
            values = device.allocate(int(cursors[-1]), dtypes.pop() if len(dtypes) == 1 else float)
            weights = None if is_uniform else device.allocate(len(values), np.float64)
            for sketch, targets in pairs:
                starts = sketch.starts, np.where(targets < 0, -1, cursors[targets])
                device.copy_segments(device.to_device(sketch.values), *starts, values)
                if weights is not None:
                    device.copy_segments(
                        device.to_device(sketch.expand_weights()), *starts, weights
                    )
                cursors[targets] += sketch.counts
        return cls(values, weights, counts, weight_sums, error_bound, variance, unit_weight)

    @property
    def device(self) -> Device:
        return device_of(self.values)

    def to_host(self) -> QuantileSketch:
        if (device := self.device).type == "cpu":
            return self
        weights = None if self.weights is None else device.to_host(self.weights)
        values = device.to_host(self.values).astype(np.float64, copy=False)
        return replace(self, values=values, weights=weights)

    def strip_arrays(self) -> QuantileSketch:
        """Return a host copy in which empty arrays show the dtype and whether there are weights."""
        weights = None if self.weights is None else np.empty(0)
        return replace(self, values=np.empty(0, self.values.dtype), weights=weights)

    def allgather_arrays(
        self, headers: Sequence[QuantileSketch], reducer: Reducer
    ) -> Merge[list[QuantileSketch]]:
        """Return every rank's sketch on `reducer.nccl_gpu`, given each one's `strip_arrays`.

        Ranks fill disjoint ranges of zeros, so that the exchange shares the pass's allreduce.
        """
        gpu = reducer.nccl_gpu
        assert gpu is not None
        sizes = [
            (header.starts[-1], header.starts[-1] * (header.weights is not None))
            for header in headers
        ]
        starts = get_starts(np.ravel(sizes)).tolist()
        ranges = list(starmap(slice, pairwise(starts)))
        sketch = self if self.device is gpu else self.to_host()
        with gpu.activate():
            buffer = gpu.allocate(starts[-1], np.float64)
            gpu.zero(buffer)
            buffer[ranges[2 * reducer.rank]] = gpu.to_device(sketch.values)
            if sketch.weights is not None:
                buffer[ranges[2 * reducer.rank + 1]] = gpu.to_device(sketch.weights)
        (total,) = yield from reducer.allreduce_intermediate(buffer)
        with gpu.make_current():
            return [
                replace(
                    header,
                    values=total[value_range].astype(header.values.dtype, copy=False),
                    weights=None if header.weights is None else total[weight_range],
                )
                for header, value_range, weight_range in zip(
                    headers, ranges[::2], ranges[1::2], strict=True
                )
            ]

    def expand_weights(self) -> Array:
        """Return each value's weight, on the current device."""
        if self.weights is not None:
            return self.weights
        return np.full_like(self.values, self.unit_weight, np.float64)

    def take_evenly_spaced(self, indices: np.ndarray, point_count: int) -> Array:
        """Return the quantiles (k + 0.5) / `point_count` of non-empty segments, on the device."""
        return self.device.take_evenly_spaced(self.sort_segments(indices), indices, point_count)

    def sort_segments(self, indices: np.ndarray, threads: int = 1) -> QuantileSketch:
        """Return the sketch with these segments sorted. This one's order may change too."""
        return self.device.sort_segments(self, indices, threads)

    def select_ranks(self, indices: np.ndarray, ranks: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return the values at a row of `ranks` for each of some non-empty segments."""
        ranks = ranks / self.unit_weight if self.weights is None else ranks
        return self.device.select_ranks(self, indices, ranks, threads)

    def compact(self, capacity: Capacity) -> QuantileSketch:
        """Return the sketch if it fits, or else reduce its long segments to evenly spaced ranks."""
        max_values, segment_count = capacity.max_values, len(self.counts)
        if capacity.max_gpu_values is not None and self.device.type != "cpu":
            if len(self.values) <= capacity.max_gpu_values:
                return self
            max_values = min(max_values, _MAX_GPU_SKETCH_VALUES)
        if len(self.values) <= max_values:
            return self
        size = max(max_values // (2 * segment_count), capacity.min_segment_size)
        is_long = self.counts > size
        if len(long_indices := np.flatnonzero(is_long)) == 0:
            return self
        weight_sums = self.weight_sums[long_indices]
        step = weight_sums / size
        error_bound = self.rank_error_bound[long_indices] + step / 2
        with self.device.make_current():
            points = self.take_evenly_spaced(long_indices, size)
            weights = np.broadcast_to(self.device.to_device(step)[:, None], points.shape)
            compacted = QuantileSketch(
                points.ravel(), weights.copy().ravel(), np.full(len(step), size), weight_sums,
                error_bound, self.sampling_variance[long_indices],
            )  # fmt: skip
        indices = np.where(is_long, -1, np.arange(segment_count)), long_indices
        return self.concatenate([self, compacted], indices, segment_count)
