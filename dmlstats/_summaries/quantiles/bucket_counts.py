"""The weight on and between edges, and the values that lie in selected intervals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import (
    GroupedSummary,
    align_group_indexes,
    encode_optional_groups,
    is_identity,
)
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats._summaries.core.row_subsets import take_rows
from dmlstats._summaries.quantiles.sketch import Capacity, QuantileSketch
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.deferred import run_eagerly

# Sorting this many values of a column costs about as much as a second pass's fixed overhead.
_MIN_SAMPLED_ROWS = 8192
# Sending this many values on costs more than a second read, so shorter columns are sampled too.
_MAX_SENT_VALUES, _MIN_SAMPLED_STREAMED_ROWS = 2**19, 1024
# A streamed table that is larger, or of unknown size, gets a denser sample, which suits any.
_MAX_SPARSELY_SAMPLED_VALUES, _STREAMED_STEP = 2**27, 8
# Collecting, merging and sorting a value takes up to about a quarter of this.
_FREE_GPU_BYTES_PER_VALUE = 192
_UNLIMITED = Capacity()


@dataclass(frozen=True)
class BucketSpec:
    """The arguments of `Device.bucketize`, for each of `groups` or else the same for all.

    `is_grouped` says whether the blocks' keys divide the rows. With `uses_free_gpu_memory`, the
    free memory of a GPU decides how many values may be collected on it.
    """

    edges: np.ndarray
    collect_mask: np.ndarray
    is_grouped: bool = False
    groups: pd.Index | None = None
    capacity: Capacity = _UNLIMITED
    uses_free_gpu_memory: bool = False
    expected_fraction: float = 1.0

    @classmethod
    def collect_all(
        cls,
        column_count: int,
        is_grouped: bool = False,
        capacity: Capacity = _UNLIMITED,
        uses_free_gpu_memory: bool = False,
    ) -> Self:
        """Return a specification without edges, which collects every value."""
        edges, collect_mask = np.empty((1, column_count, 0)), np.ones((1, column_count, 1), bool)
        return cls(edges, collect_mask, is_grouped, None, capacity, uses_free_gpu_memory)

    def get_group_indices(self, groups: pd.Index | None, group_count: int) -> np.ndarray:
        """Return each group's index in `edges` and `collect_mask`."""
        if self.groups is None or group_count == 0:
            return np.zeros(group_count, np.intp)
        indices = self.groups.get_indexer_for(groups)
        if indices.min() < 0:
            raise create_data_changed_error()
        return indices


def create_data_changed_error() -> ValueError:
    return ValueError(
        "The data changed between two reads, so the result would be wrong. Persist it, or keep "
        "its files unchanged during the work."
    )


@dataclass(frozen=True)
class BucketSummary(GroupedSummary):
    """The `BucketResult` of `row_count` rows. The sketch of rows on a GPU may stay there.

    With a `step` above 1 it comes from a sample, and only the sketch is meaningful.
    """

    groups: pd.Index | None
    bucket_weights: np.ndarray
    min_weights: np.ndarray
    sketch: QuantileSketch
    row_count: int
    step: int
    capacity: Capacity

    @classmethod
    def from_block(cls, block: Block, spec: BucketSpec) -> BucketSummary:
        return cls._summarize_rows(
            block, spec, *encode_optional_groups(block, spec.is_grouped), step=1
        )

    @classmethod
    def from_sample(cls, block: Block, spec: BucketSpec, total_rows: int | None) -> BucketSummary:
        """Summarize a stratified sample of a block, whose table has `total_rows` if not None."""
        codes, groups, group_count = encode_optional_groups(block, spec.is_grouped)
        row_count = block.X.n_rows
        if (step := _choose_sampling_step(block, total_rows, group_count)) > 1:
            rows = block.device.draw_stratified_rows(row_count, step, block.start_in_partition)
            codes = None if codes is None else codes[rows]
            block = take_rows(replace(block, y=None), rows)
        summary = cls._summarize_rows(block, spec, codes, groups, group_count, step)
        return replace(summary, row_count=row_count)

    @classmethod
    @run_eagerly
    def _summarize_rows(
        cls,
        block: Block,
        spec: BucketSpec,
        codes: Array | None,
        groups: pd.Index | None,
        group_count: int,
        step: int,
    ) -> BucketSummary:
        device, capacity = block.device, spec.capacity
        indices = spec.get_group_indices(groups, group_count)
        edges, collect_mask = spec.edges[indices], spec.collect_mask[indices]
        chunk_count = 1
        if spec.uses_free_gpu_memory and device.type != "cpu":
            free_bytes = device.free_memory()  # type: ignore[attr-defined]
            # A power of two, so that small changes in free memory do not change the passes.
            max_values = 1 << max(free_bytes // _FREE_GPU_BYTES_PER_VALUE, 1).bit_length() - 1
            expected_count = spec.expected_fraction * block.X.n_rows * block.X.n_columns
            chunk_count = int(expected_count // max_values) + 1
            capacity = capacity._replace(max_gpu_values=max_values if chunk_count == 1 else 0)

        def summarize_chunk(rows: slice, columns: Columns) -> BucketSummary:
            weights = None if block.weights is None else block.weights[rows]
            chunk_codes = None if codes is None else codes[rows]
            bucket_weights, min_weights, collected = device.bucketize(
                columns, edges, collect_mask, weights, chunk_codes, spec.expected_fraction
            )
            sketch = QuantileSketch.from_segments(collected, step).compact(capacity)
            # Dask may send the summary of a streamed block to a process without a GPU.
            sketch = sketch if block.is_in_memory else sketch.to_host()
            return cls(groups, bucket_weights, min_weights, sketch, columns.n_rows, step, capacity)

        chunks = split_into_dense_chunks(block.X, chunk_count)
        return reduce(cls.merge_pair, (summarize_chunk(*chunk) for chunk in chunks))

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        merged = cls._merge_local(summaries)
        if reducer.size == 1:
            return merged
        gpu, capacity = reducer.nccl_gpu, merged.capacity
        if capacity.max_gpu_values is not None:
            rank_share = 0 if gpu is None else capacity.max_gpu_values // reducer.size
            capacity = capacity._replace(max_gpu_values=rank_share)
            merged = replace(merged, sketch=merged.sketch.compact(capacity))
        if gpu is None:
            merged = replace(merged, sketch=merged.sketch.to_host())
            return cls._merge_local((yield from reducer.allgather(merged)))
        header = replace(merged, sketch=merged.sketch.strip_arrays())
        headers = yield from reducer.allgather(header)
        sketches = yield from merged.sketch.allgather_arrays(
            [header.sketch for header in headers], reducer
        )
        return cls._merge_local([
            replace(header, sketch=sketch) for header, sketch in zip(headers, sketches, strict=True)
        ])  # fmt: skip

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        groups, group_indices = align_group_indexes([summary.groups for summary in summaries])
        group_count = 1 if groups is None else len(groups)
        if len(summaries) == 1 and is_identity(group_indices[0], group_count):
            return summaries[0]
        _, column_count, bucket_count = summaries[0].bucket_weights.shape
        bucket_weights = np.zeros((group_count, column_count, bucket_count))
        min_weights = np.ones((group_count, column_count))
        for summary, indices in zip(summaries, group_indices, strict=True):
            rows = slice(None) if is_identity(indices, group_count) else indices  # No copies.
            bucket_weights[rows] += summary.bucket_weights
            min_weights[rows] = np.minimum(min_weights[rows], summary.min_weights)
        segment_indices = [
            (indices[:, None] * column_count + np.arange(column_count)).ravel()
            for indices in group_indices
        ]
        sketches = [summary.sketch for summary in summaries]
        sketch = QuantileSketch.concatenate(sketches, segment_indices, min_weights.size)
        row_count, step = (
            sum(summary.row_count for summary in summaries),
            max(summary.step for summary in summaries),
        )
        capacity = max(
            summaries, key=lambda summary: summary.capacity.max_gpu_values is not None
        ).capacity
        sketch = sketch.compact(capacity)
        return cls(groups, bucket_weights, min_weights, sketch, row_count, step, capacity)


def split_into_dense_chunks(
    columns: Columns, chunk_count: int = 1
) -> Iterator[tuple[slice, Columns]]:
    """Yield about `chunk_count` row slices with their columns, or short dense ones if sparse."""
    if columns.is_sparse:
        # Numba is slow to import.
        from dmlstats.devices.cpu.loaders.dense_sparse_split import iterate_dense_chunks

        yield from iterate_dense_chunks(columns)
    elif chunk_count == 1 or columns.n_rows == 0:
        yield slice(None), columns
    else:
        # A multiple of 4 keeps columns aligned for vector loads.
        step = 4 * -(-columns.n_rows // (4 * chunk_count))
        for start in range(0, columns.n_rows, step):
            yield slice(start, start + step), columns.slice_rows(start, start + step)


def _choose_sampling_step(block: Block, total_rows: int | None, group_count: int) -> int:
    row_count, column_count = block.X.n_rows, block.X.n_columns
    group_size = (total_rows or row_count) // max(group_count, 1)
    is_costly_to_send = not block.is_in_memory and row_count * column_count >= _MAX_SENT_VALUES
    min_size = _MIN_SAMPLED_STREAMED_ROWS if is_costly_to_send else _MIN_SAMPLED_ROWS
    if row_count == 0 or group_size < min_size:
        return 1
    if block.is_in_memory or (
        total_rows and total_rows * column_count <= _MAX_SPARSELY_SAMPLED_VALUES
    ):
        # The cube root balances the sample's size against that of the brackets that it gives.
        return 1 << int(np.log2(np.cbrt(group_size) * 0.8))
    return _STREAMED_STEP
