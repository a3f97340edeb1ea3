"""The training rows of a neighbors model, and the nearest of them to each query."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter, setitem
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import align_group_indexes
from dmlstats.devices import Device, device_of
from dmlstats.devices.arrays import get_namespace, is_on_gpu
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.indicator_panel import expand_indicators

# The squared distance between two rows of smaller values is finite for any column count.
_MAX_ABS_VALUE = 1e148
# Points and their packed copy take at most half of a GPU's free memory, beyond the reserve.
_GPU_SIZE_FACTOR, _GPU_RESERVE_BYTES = 4, 2**31


def download_columns(columns: Columns, device: Device) -> np.ndarray:
    """Return the columns as one host array, of any layout and dtype. It may be a view."""
    panels = [device.to_host(panel) for panel in columns.panels]
    return panels[0] if len(panels) == 1 else np.concatenate([panel.T for panel in panels]).T


def has_room_for_points(gpu: Any, nbytes: int) -> bool:
    """Return whether a GPU can store `nbytes` of points, with their packed copy, between calls."""
    return _GPU_SIZE_FACTOR * nbytes + _GPU_RESERVE_BYTES <= gpu.free_memory()


@run_eagerly
def _sum_squares(points: Array, device: Device) -> float:
    """Return the sum of all squares, which is not finite if any value is not."""
    if not is_on_gpu(points):
        return float(np.einsum("rj,rj", points, points))
    *_, squares, nan_counts = device.compute_shifted_sums(
        Columns((points,)), np.zeros(points.shape[1]), None
    )
    return np.nan if nan_counts.any() else sum(squares.tolist())


def get_finite_points(block: Block, stays_on_device: bool = False) -> Array:
    """Return dense features as one array, or raise if their distances would not be finite.

    The array is on the host, or with `stays_on_device` on the block's device.
    """
    if stays_on_device and block.device.type != "cpu":
        panels = list(map(expand_indicators, block.X.panels))
        points = panels[0] if len(panels) == 1 else np.concatenate(panels, axis=1)
    else:
        points = download_columns(block.X, block.device)
    if points.dtype.kind == "f" and not _sum_squares(points, block.device) < _MAX_ABS_VALUE**2:
        block.check_finite()
        magnitudes = block.device.to_host(np.abs(points).max(axis=0)).astype(np.float64)
        block.check_overflow(np.where(magnitudes < _MAX_ABS_VALUE, 0, np.inf))
    return points


class _BlockRows(NamedTuple):
    partition: int
    points: Array
    payload: np.ndarray
    classes: list[pd.Index]
    device: Device


@dataclass(frozen=True)
class GatheredRows(NonAdditiveSummary):
    """The rows that have positive weight, on the host, block by block.

    A row's payload is its weight, followed by its targets or the index of each key's class.
    """

    blocks: tuple[_BlockRows, ...]

    @classmethod
    def from_block(
        cls, block: Block, has_labels: bool = False, stays_on_device: bool = False
    ) -> Self:
        """With `has_labels`, the block's keys hold the classes, and its targets are unused.

        With `stays_on_device`, the points stay on a GPU, and the summary must stay in this process.
        """
        device, points, classes = block.device, get_finite_points(block, stays_on_device), []
        weights = block.download_weights(slice(None), len(points))
        columns = [weights]
        if has_labels:
            classes = [key.index for key in block.keys]
            columns += [device.to_host(key.codes) for key in block.keys]
        elif block.y is not None:
            columns.append(download_columns(block.y, device))
            if not np.isfinite(columns[-1]).all():
                block.check_finite()
        payload = np.column_stack(columns)
        if block.weights is not None and not weights.all():
            row_indices = np.flatnonzero(weights)
            points, payload = points[row_indices], payload[row_indices]
        return cls((_BlockRows(block.partition_index, points, payload, classes, device),))

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        blocks = (block for summary in summaries for block in summary.blocks)
        return cls(tuple(sorted(blocks, key=attrgetter("partition"))))

    def __sizeof__(self) -> int:  # Dask's workers use this to decide when to spill.
        return sum(block.points.nbytes + block.payload.nbytes for block in self.blocks)

    @property
    def device(self) -> Device:
        """The device that processed the first block."""
        return self.blocks[0].device

    def concat_points(self, threads: int = 1) -> Array:
        """Return a row-major floating-point copy of all the rows, in order."""
        arrays = [block.points for block in self.blocks]
        is_float32 = all(array.dtype == np.float32 for array in arrays if len(array))
        starts = list(accumulate(map(len, arrays), initial=0))
        with device_of(arrays[0]).activate():
            shape, dtype = (
                (starts[-1], arrays[0].shape[1]),
                np.float32 if is_float32 else np.float64,
            )
            points = get_namespace(*arrays).empty(shape, dtype)
            copies = (
                partial(setitem, points, slice(*bounds), array)
                for bounds, array in zip(pairwise(starts), arrays, strict=True)
            )
            list(run_in_order(copies, 1 if is_on_gpu(points) else threads))
        return points

    def concat_payload(self, classes: Sequence[pd.Index] = ()) -> tuple[np.ndarray, list[pd.Index]]:
        """Return the payload of all rows, and for each key its sorted union with `classes`."""
        arrays = [block.payload for block in self.blocks]
        payload, unions = np.concatenate(arrays), []
        for j, indexes in enumerate(zip(*(b.classes for b in self.blocks), strict=True)):
            union, indexers = align_group_indexes([*indexes, *classes[j : j + 1]])
            payload[:, 1 + j] = np.concatenate([
                indexer[array[:, 1 + j].astype(int)]
                for indexer, array in zip(indexers, arrays, strict=False)
            ])  # fmt: skip
            unions.append(union)
        return payload, unions


@dataclass(frozen=True)
class NeighborLists(NonAdditiveSummary):
    """Each query's `k` nearest rows, or all if there are fewer, by distance and then by row index.

    `records[query, rank]` holds the search key, such as the squared distance, the row index and the
    row's payload. Only results on the host can be merged.
    """

    k: int
    records: Array

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if len(summaries) == 1:
            return summaries[0]
        k, records = summaries[0].k, np.concatenate([s.records for s in summaries], axis=1)
        order = np.lexsort((records[..., 1], records[..., 0]))[:, :k]
        return cls(k, records[np.arange(len(records))[:, None], order])

    def __sizeof__(self) -> int:
        return self.records.nbytes

    @property
    def keys(self) -> Array:
        return self.records[..., 0]

    @property
    def row_indices(self) -> Array:
        return self.records[..., 1]

    @property
    def weights(self) -> Array:
        return self.records[..., 2]

    @property
    def targets(self) -> Array:
        return self.records[..., 3:]

    def select_target(self, index: int) -> Self:
        """Return the lists with only one column of `targets`."""
        return replace(self, records=self.records[..., [0, 1, 2, 3 + index]])

    def to_table(self) -> np.ndarray:
        """Return the records with one row for each query."""
        query_count, k, field_count = self.records.shape
        return self.records.reshape(query_count, k * field_count)

    def exclude_self(self, first_row: int) -> Self:
        """Drop each query's own row, where the queries are the rows from `first_row` on."""
        query_count, k, field_count = self.records.shape
        is_other = self.row_indices != np.arange(first_row, first_row + query_count)[:, None]
        # With k duplicates at lower indices, a row is not among its own neighbors.
        is_other[:, -1] &= ~is_other.all(axis=1)
        records = self.records[is_other].reshape(-1, k - 1, field_count)
        return replace(self, k=k - 1, records=records)
