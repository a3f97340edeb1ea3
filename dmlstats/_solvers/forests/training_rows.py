"""The rows that a random forest grows from: bins, targets and weights, in parts or gathered."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import BlockState
from dmlstats._engine.core.rank_program import PartLoader, RankContext
from dmlstats._engine.inputs.column_ops import move_columns
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._solvers.trees.binning import Binning
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.columns import Array
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.kernel_api.forests import Record
from dmlstats.devices.kernel_api.trees import hash_keys

# The bins of this many elements are transposed within the L2 cache. A GPU pays for each launch.
_CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}
# The scores of splits multiply squared targets by squared weights.
_MAX_TARGET = 1e100


@dataclass(frozen=True)
class TrainingRows:
    """Consecutive rows, from the global row `first_row` on. Only `bins` may be on a GPU.

    `bins` is row-major, so that a node's rows take few cache lines. A classifier's `targets` number
    the classes of all targets consecutively.
    """

    first_row: int
    bins: Array
    targets: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def from_state(cls, arrays: dict[str, Array]) -> "TrainingRows":
        first_row = int(arrays["first_row"][0])
        return cls(first_row, arrays["bins"], arrays["targets"], arrays.get("weights"))

    def __len__(self) -> int:
        return len(self.bins)

    def move_bins(self, device: Device) -> "TrainingRows":
        if device.holds(self.bins):
            return self
        return replace(self, bins=device.to_device(device_of(self.bins).to_host(self.bins)))


def prepare_state(
    binning: Binning, classes: list[np.ndarray] | None, state: BlockState
) -> dict[str, Array]:
    """Return the arrays of a block's `TrainingRows`."""
    block = state.get_block()
    arrays = {
        "first_row": np.array([block.row_offset.start if block.row_offset else 0]),
        "bins": _assign_bins(binning, block),
        "targets": read_targets(block) if classes is None else encode_classes(classes, block),
    }
    if block.weights is not None:
        arrays["weights"] = np.array(block.device.to_host(block.weights))
    return arrays


def _assign_bins(binning: Binning, block: Block) -> Array:
    bins = block.device.allocate((block.X.n_rows, len(binning.features)), np.uint8)
    columns = binning.encoder(block).X if len(bins) else block.X
    step = max(_CHUNK_ELEMENTS[block.device.type] // bins.shape[1], 256)
    for start in range(0, len(bins), step):
        chunk = binning.assign_bins(columns.slice_rows(start, start + step).to_dense())
        bins[start : start + step] = block.device.to_device(chunk)
    return bins


def read_targets(block: Block) -> np.ndarray:
    """Return a block's numeric targets on the host, after checking them."""
    columns = move_columns(block.targets, cpu_device())
    targets = np.ascontiguousarray(np.concatenate(columns.panels, 1, dtype=np.float64))
    if not np.abs(targets).max(initial=0) <= _MAX_TARGET:
        replace(block, X=block.targets, y=None, origins=block.origins[::-1]).check_finite()
        raise ValueError(
            f"The target y has values beyond {_MAX_TARGET:g}{describe_partition(block.partition)}. "
            "Rescale it."
        )
    return targets


def encode_classes(classes: list[np.ndarray], block: Block) -> np.ndarray:
    """Return each label's index among the classes of all targets."""
    targets, offset = np.empty((block.X.n_rows, len(classes))), 0
    for index, labels in enumerate(classes if len(targets) else ()):
        key = block.keys[index]
        indices = get_label_indices(labels, key.values) + float(offset)
        targets[:, index] = indices[block.device.to_host(key.codes)]
        offset += len(labels)
    return targets


def compute_order_checksum(first_row: int, targets: np.ndarray) -> int:
    """Return a sum over consecutive rows that changes if different targets are exchanged."""
    bits = targets[:, 0].view(np.uint64)
    keys = hash_keys(np.arange(first_row, first_row + len(targets)).astype(np.uint32))
    return int((hash_keys(keys ^ (bits ^ bits >> 32).astype(np.uint32)) >> 16).sum(dtype=np.int64))


def run_on_device[T](
    device: Device, jobs: Iterable[Callable[[], T]], thread_count: int
) -> Iterator[T]:
    """Yield each job's result, in order. On a GPU, each thread has its own stream."""
    stream = device.current_stream()

    def run(job: Callable[[], T]) -> T:
        with device.activate(stream):
            return job()

    return run_in_order((partial(run, job) for job in jobs), thread_count)


def map_parts[T](
    context: RankContext, function: Callable[[TrainingRows], T], device: Device | None = None
) -> Iterator[T]:
    """Yield the results for this rank's parts that have rows, computed on its threads.

    A function that reads the bins must name its `device`.
    """

    def run(load: PartLoader) -> list[T]:
        if not len(rows := TrainingRows.from_state(load())):
            return []
        return [function(rows.move_bins(device) if device else rows)]

    jobs = (partial(run, load) for load in context.parts)
    for results in run_on_device(device or cpu_device(), jobs, context.thread_count):
        yield from results


def gather_part_results[T](
    context: RankContext, function: Callable[[TrainingRows], T]
) -> dict[int, T]:
    """Return a small result for every part of every rank, by its first row and in that order."""
    local = list(map_parts(context, lambda rows: (rows.first_row, function(rows))))
    return dict(sorted(pair for pairs in context.allgather(local) for pair in pairs))


def gather_items[T](context: RankContext, items: list[T], root: int = 0) -> list[T]:
    """Return all ranks' items in rank order on `root`, and none on the other ranks."""
    if context.size == 1:
        return items
    is_root, empty = context.rank == root, np.empty(0, np.uint8)
    payload = empty if is_root else np.frombuffer(pickle.dumps(items, protocol=5), np.uint8)
    sizes = context.allgather_array(np.array([len(payload)]))[:, 0]
    payloads = [np.empty(size * is_root, np.uint8) for size in sizes]
    context.exchange([payload if rank == root else empty for rank in range(len(sizes))], payloads)
    if not is_root:
        return []
    parts = (pickle.loads(payload.data) if len(payload) else items for payload in payloads)
    return [item for part in parts for item in part]


def gather_rows(
    context: RankContext, device: Device, row_count: int, settings: Record, is_weighted: bool
) -> TrainingRows:
    """Return all rows on every rank. They travel one part at a time, so they are held only once."""
    bins = device.allocate((row_count, int(settings["feature_count"])), np.uint8)
    targets = np.empty((row_count, settings["target_count"]))
    weights = np.empty(row_count) if is_weighted else None
    transfer_device = device if context.size == 1 else cpu_device()
    for index in range(max(context.allgather(len(context.parts)))):
        local = [
            TrainingRows.from_state(load()).move_bins(transfer_device)
            for load in context.parts[index : index + 1]
        ]
        for part in (part for parts in context.allgather(local) for part in parts if len(part)):
            rows = slice(part.first_row, part.first_row + len(part))
            device.copy(part.bins, bins[rows])
            targets[rows] = part.targets
            if weights is not None:
                weights[rows] = part.weights
    return TrainingRows(0, bins, targets, weights)
