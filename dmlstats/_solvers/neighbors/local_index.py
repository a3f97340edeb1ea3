"""The exact neighbor search among rows that are in this process's memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._solvers.neighbors.distance_metric import DistanceMetric
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.rows.knn_candidates import (
    NeighborLists,
    get_finite_points,
    has_room_for_points,
)
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.arrays import get_namespace, is_on_gpu
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.threads import run_in_order

# A batch of queries stays in the cache while the points stream, and amortizes their conversion.
_BATCH_VALUES = 2**17
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 256, 4096
# The limit on queries × k in one batch.
_MAX_BATCH_NEIGHBORS = 2**19
# The number of multiplications that amortizes handing work to another thread.
_MIN_PRODUCTS_PER_THREAD = 2**24
# Converting the points costs as much as comparing them with about this many queries.
_SETUP_COST_IN_QUERIES = 16
_TREE_COST_IN_POINTS = 4096  # A tree search costs as much as comparing this many points.
_CPU_CHUNK_VALUES = 2**16
_MAX_DENSIFIED_VALUES = 2**22
_UNDERFLOW_SCALE = 2.0**400
# Bounds a GPU's batch of queries, and its neighbors, to 128 MiB each.
_GPU_BATCH_VALUES = 2**24
# A GPU's time grows with the number of pairs. For more, a k-d tree on the CPU can be faster.
_MAX_PAIRS_WITHOUT_TREE = 2**41
# A GPU's packed copy of a row has at most this many more values.
_PADDING_COLUMNS = 18

Postprocess = Callable[[NeighborLists], Array]

_active_searches: set[object] = set()
_GPU_REPLICA_LOCK = threading.Lock()


class _Replica(NamedTuple):
    """What one device searches, with the result of its `prepare_search`.

    For the cosine distance, `points` are directions: that distance is half the squared one between
    directions, which unlike 1 − cos loses no digits near 0.
    """

    points: Array
    payload: Array
    structure: Any


@dataclass(frozen=True, eq=False)
class LocalIndex:
    """Points, on the host or on a GPU, with their payload on the host, indexed from `first_row`.

    A device's replica is built by its first search, and lasts as long as the index. A pickle holds
    only the CPU's, which has no k-d tree without `uses_tree`. `key_limit` is the `limit` of
    `Device.find_neighbors`.
    """

    points: Array
    payload: np.ndarray
    metric: DistanceMetric
    first_row: int = 0
    uses_tree: bool = True
    _replicas: dict[Device, _Replica] = field(default_factory=dict)
    key_limit: float = np.inf

    def __post_init__(self) -> None:
        if not is_on_gpu(self.points):
            self._get_host_replica()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.host_points, self.payload, self.metric, self.first_row, self.uses_tree
        return LocalIndex, (*fields, {cpu_device(): self._get_host_replica()})

    def __sizeof__(self) -> int:  # Dask's workers use this to decide when to spill.
        arrays = [self.points, self.payload]
        if replica := self._replicas.get(cpu_device()):
            tree = replica.structure
            has_arrays = tree is None or self.metric.has_device_kernel
            arrays += [replica.points, *((tree or ()) if has_arrays else (tree.data, tree.indices))]
        return sum({id(array): array.nbytes for array in arrays}.values())

    @property
    def n_rows(self) -> int:
        return len(self.points)

    @cached_property
    def host_points(self) -> np.ndarray:
        return device_of(self.points).to_host(self.points)

    def write(self, k: int, postprocess: Postprocess, block: Block, out: Array) -> None:
        """Write the result of `postprocess` on each row's k nearest points to `out`."""
        chunks: Iterable[Block] = [block]
        if block.X.is_sparse:
            chunks = split_into_cache_sized_chunks(block, block.X.n_columns, _MAX_DENSIFIED_VALUES)
        for chunk in chunks:
            queries = get_finite_points(self.metric.prepare_block(chunk), stays_on_device=True)
            for batch, values in self._search_batches(k, postprocess, queries, block.device):
                out[batch] = block.device.to_device(values)
            out = out[len(queries) :]

    def find_nearest(self, k: int, queries: Array, device: Device) -> NeighborLists:
        """Search on `device`, and return the result on the host."""
        records = np.empty((len(queries), min(k, self.n_rows), 2 + self.payload.shape[1]))
        if records.size:
            get_records = attrgetter("records")
            with device.make_current():
                for batch, values in self._search_batches(k, get_records, queries, device):
                    records[batch] = device.to_host(values)
        return NeighborLists(k, records)

    def _get_host_replica(self) -> _Replica:
        if (cpu := cpu_device()) not in self._replicas:
            points = self._transform_rows(self.host_points)
            tree = None
            if self.uses_tree and self.metric.has_device_kernel:
                with _reserve_threads() as threads:
                    tree = cpu.prepare_search(points, threads)
            elif self.uses_tree:
                tree = self.metric.build_tree(points)
            self._replicas[cpu] = _Replica(points, self.payload, tree)
        return self._replicas[cpu]

    def _get_gpu_replica(self, device: Device) -> _Replica | None:
        """Return None if a replica would leave the GPU too little memory."""
        itemsize = 8 if self.metric.name == "cosine" else self.points.itemsize
        nbytes = self.n_rows * (self.points.shape[1] + _PADDING_COLUMNS) * itemsize
        with _GPU_REPLICA_LOCK:
            if device not in self._replicas and has_room_for_points(
                device, nbytes + self.payload.nbytes
            ):
                # Leaving this context waits, so that any stream can use the replica.
                with device.activate():
                    source = self.points if device.holds(self.points) else self.host_points
                    points = self._transform_rows(device.to_device(source))
                    replica = _Replica(
                        points, device.to_device(self.payload), device.prepare_search(points)
                    )
                self._replicas[device] = replica
            return self._replicas.get(device)

    def _transform_rows(self, rows: Array) -> Array:
        return compute_directions(rows) if self.metric.name == "cosine" else rows

    def _search_batches(
        self, k: int, postprocess: Postprocess, queries: Array, device: Device
    ) -> Iterator[tuple[slice, Array]]:
        """Yield each batch's slice of the queries and its result, on the host or on `device`."""
        is_cpu_search = device.type == "cpu" or not self.metric.has_device_kernel
        replica = None if is_cpu_search else self._get_gpu_replica(device)
        if replica is not None and len(queries) * self.n_rows <= _MAX_PAIRS_WITHOUT_TREE:
            return self._search_on_gpu(k, postprocess, queries, device, replica)
        host_replica = self._get_host_replica()
        if is_cpu_search or host_replica.structure is not None:
            return self._search_on_cpu(k, postprocess, device.to_host(queries), host_replica)
        return self._search_on_gpu(k, postprocess, queries, device, replica or host_replica)

    def _search_on_gpu(
        self, k: int, postprocess: Postprocess, queries: Array, device: Device, replica: _Replica
    ) -> Iterator[tuple[slice, Array]]:
        # Equal rows get equal directions only on one device, so the queries go to the points.
        move = device.to_device if device.holds(replica.points) else device.to_host
        value_count = len(queries) * max(queries.shape[1], k * (2 + self.payload.shape[1]))
        for batch in _split_evenly(len(queries), -(-value_count // _GPU_BATCH_VALUES)):
            neighbors = self._search(k, move(queries[batch]), slice(0, None), device, replica)
            yield batch, postprocess(neighbors)

    def _search_on_cpu(
        self, k: int, postprocess: Postprocess, queries: np.ndarray, replica: _Replica
    ) -> Iterator[tuple[slice, np.ndarray]]:
        query_count, column_count = len(queries), replica.points.shape[1]
        has_tree = replica.structure is not None
        compared_count = _TREE_COST_IN_POINTS if has_tree else self.n_rows
        product_count = (query_count + _SETUP_COST_IN_QUERIES) * column_count * compared_count
        batch_rows = max(_BATCH_VALUES // column_count, _MIN_BATCH_ROWS)
        batch_rows = min(batch_rows, _MAX_BATCH_ROWS, 1 + _MAX_BATCH_NEIGHBORS // k)
        search = partial(self._search, k, device=cpu_device(), replica=replica)
        with _reserve_threads() as threads:
            threads = min(threads, 1 + product_count // _MIN_PRODUCTS_PER_THREAD)
            # With few queries, reading the points dominates, so the threads split the points.
            splits_points = not has_tree and query_count < 4 * _SETUP_COST_IN_QUERIES * threads
            point_threads, query_threads = (threads, 1) if splits_points else (1, threads)
            point_slices = _split_evenly(self.n_rows, point_threads)

            def search_batch(batch: slice) -> tuple[slice, np.ndarray]:
                jobs = (partial(search, queries[batch], rows) for rows in point_slices)
                return batch, postprocess(NeighborLists.merge([*run_in_order(jobs, point_threads)]))

            batch_count = query_threads * -(-query_count // (batch_rows * query_threads))
            jobs = (partial(search_batch, b) for b in _split_evenly(query_count, batch_count))
            yield from run_in_order(jobs, query_threads)

    def _search(
        self, k: int, queries: Array, point_slice: slice, device: Device, replica: _Replica
    ) -> NeighborLists:
        points, xp = replica.points[point_slice], get_namespace(queries)
        queries = xp.ascontiguousarray(self._transform_rows(queries), np.float64)
        arguments = points, queries, min(k, len(points)), replica.structure
        first_row = self.first_row + point_slice.start
        if self.metric.has_device_kernel:
            keys, row_indices = device.find_neighbors(*arguments, self.key_limit)
        else:
            keys, row_indices = self.metric.find_neighbors(*arguments, first_row)
        if self.metric.name == "cosine":
            is_zero = queries[:, -1:] > 0
            keys = xp.where(is_zero, 2.0, keys)
            row_indices = xp.where(is_zero, xp.arange(row_indices.shape[1]), row_indices)
        records = xp.empty((*row_indices.shape, 2 + self.payload.shape[1]))
        records[..., 0] = keys
        records[..., 1] = row_indices + first_row
        records[..., 2:] = replica.payload[point_slice].take(row_indices, axis=0)
        return NeighborLists(k, records)


def compute_directions(points: Array) -> Array:
    """Return unit rows with one more column, which makes zero rows orthogonal to the others."""
    directions = get_namespace(points).empty((len(points), points.shape[1] + 1))
    step = max(
        1, (_GPU_BATCH_VALUES if is_on_gpu(points) else _CPU_CHUNK_VALUES) // points.shape[1]
    )
    for start in range(0, len(points), step):
        values = points[start : start + step].astype(np.float64, "C")
        out, norms = directions[start : start + step], _compute_norms(values)
        if (is_tiny := norms < 1 / _UNDERFLOW_SCALE).any():  # Their squares may have underflowed.
            values *= np.where(is_tiny, _UNDERFLOW_SCALE**2, 1.0)
            norms = _compute_norms(values)
        out[:, -1:] = is_zero = norms == 0
        np.divide(values, norms + is_zero, out=out[:, :-1])
    return directions


def _compute_norms(rows: Array) -> Array:
    """Return the rows' norms as a column. A row's norm does not depend on the other rows."""
    squares = rows * rows
    if not is_on_gpu(rows):
        return np.sqrt(squares.sum(axis=1, keepdims=True))
    # The order of CuPy's own sum depends on the shape.
    column_count = rows.shape[1]
    while half := column_count // 2:
        squares[:, :half] += squares[:, column_count - half : column_count]
        column_count -= half
    return np.sqrt(squares[:, :1])


def _split_evenly(length: int, slice_count: int) -> list[slice]:
    slice_count = min(slice_count, length)
    return [
        slice(length * i // slice_count, length * (i + 1) // slice_count)
        for i in range(slice_count)
    ]


@contextmanager
def _reserve_threads() -> Iterator[int]:
    """Yield this search's share of the thread budget, which concurrent searches divide."""
    _active_searches.add(token := object())
    try:
        yield max(1, get_thread_budget() // len(_active_searches))
    finally:
        _active_searches.remove(token)
