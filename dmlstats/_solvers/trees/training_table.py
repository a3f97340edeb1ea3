"""A rank's binned rows, with their targets and scores, in as few shards as its memory allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import BlockState
from dmlstats._engine.core.rank_program import PartLoader, RankContext
from dmlstats._engine.core.resources import get_spare_memory
from dmlstats._engine.core.spillable_arrays import SPARE_MEMORY_FRACTION, SpillableArrays
from dmlstats._engine.inputs.column_ops import move_block
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._solvers.trees.binning import Binning
from dmlstats._summaries.core.block import Block
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.kernel_api.trees import MISSING_BIN, Shard, hash_keys
from dmlstats.devices.tree_ensemble import TreeEnsemble

_MAX_SHARD_ROWS = 2**30
# Measuring the spare memory takes longer than building a smaller table.
_MAX_UNCHECKED_BYTES = 2**24
# If the table must spill, a shard takes this fraction of the memory that it may use.
_SHARD_FRACTION = 1 / 4


@dataclass(frozen=True)
class PartBuilder:
    """Converts a block to all that boosting needs of it. Fits that have equal ones share the work.

    `classes` is None for a regressor. The scores start from those of `initial_trees`, if given.
    """

    binning: Binning
    classes: np.ndarray | None
    initial_trees: TreeEnsemble | None

    def __call__(self, state: BlockState) -> dict[str, Array]:
        return self.convert_block(state.get_block())

    @run_eagerly
    def convert_block(self, block: Block) -> dict[str, Array]:
        if not block.X.n_rows:
            return {}
        block = self.binning.encoder(block)
        assert block.row_offset is not None
        device = block.device
        part = {
            "first_row": np.array(block.row_offset.start),
            "bins": self.binning.assign_bins(block.X),
            "targets": self._extract_targets(block),
        }
        if block.weights is not None:
            part["weights"] = block.weights.copy()  # A view would keep the partition in memory.
        if (trees := self.initial_trees) is not None:
            part["scores"] = device.allocate((trees.output_count, block.X.n_rows), np.float64)
            device.sum_leaf_values(block.X, trees, part["scores"].T)
        return part

    def _extract_targets(self, block: Block) -> Array:
        if self.classes is None:
            return block.targets.panels[0][:, 0].copy()
        key = block.keys[0]
        indices = get_label_indices(self.classes, key.values)
        return block.device.to_device(indices.astype(np.int16))[key.codes]


@dataclass(frozen=True)
class RowSettings:
    """How rows are weighted, and which are for validation.

    Those are the host `validation_blocks`, or else `validation_size` rows, as a count or a
    fraction, drawn within each class. `seed` selects them.
    """

    class_weights: np.ndarray | None
    validation_size: float | None
    validation_blocks: Sequence[Block]
    needs_row_keys: bool
    seed: int


class _PartInfo(NamedTuple):
    """`stratum_sizes` counts the rows of each class, or all rows for a regressor."""

    first_row: int
    stratum_sizes: np.ndarray
    has_missing: np.ndarray

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + int(self.stratum_sizes.sum()))


class _PendingPart(NamedTuple):
    info: _PartInfo
    load: PartLoader
    find_validation_rows: Callable[[Array], Array]


class TrainingTable:
    """Builds the shards of `TreeGrowthKernels`. All ranks must create theirs together.

    Attributes
    ----------
    row_count, local_row_count : int
        The rows of all ranks and of this one, including those for validation.
    has_missing : bool array
        Whether each column has a missing value in the training data.
    row_ranges : list of list of range
        For each shard, the row numbers of its parts.
    """

    def __init__(
        self, context: RankContext, builder: PartBuilder, settings: RowSettings, output_count: int
    ) -> None:
        self._context, self._builder, self._settings = context, builder, settings
        self._output_count = output_count
        self.device: Device = context.reducer.nccl_gpu or cpu_device()
        parts = self._list_parts()
        self.local_row_count = sum(len(part.info.rows) for part in parts)
        self.shards = SpillableArrays(self.device)
        self.row_ranges: list[list[range]] = []
        self._pending_parts = parts

    def build_shards(self) -> None:
        for group in self._group_parts(self._pending_parts):
            self.shards.add(self._build_shard(group))
            self.row_ranges.append([part.info.rows for part in group])

    def close(self) -> None:
        self.shards.close()

    def _list_parts(self) -> list[_PendingPart]:
        context, settings = self._context, self._settings
        described = [(self._describe_part(load), load) for load in context.parts]
        local = sorted(((i, load) for i, load in described if i), key=lambda p: p[0].first_row)
        by_rank = context.allgather([info for info, _ in local])
        infos = sorted((i for items in by_rank for i in items), key=lambda i: i.first_row)
        self.has_missing = np.any([info.has_missing for info in infos], axis=0)
        self.row_count = sum(len(info.rows) for info in infos)
        selectors = _plan_validation_rows(infos, settings)
        parts = [_PendingPart(i, load, selectors[i.first_row]) for i, load in local]
        for block in settings.validation_blocks[context.rank :: context.size]:
            load = partial(self._builder.convert_block, move_block(block, self.device))
            assert block.row_offset is not None
            first_row, sizes = self.row_count + block.row_offset.start, np.array([block.X.n_rows])
            parts.append(
                _PendingPart(
                    _PartInfo(first_row, sizes, self.has_missing), load, partial(_fill_mask, True)
                )
            )
        self.row_count += sum(block.X.n_rows for block in settings.validation_blocks)
        return parts

    def _describe_part(self, load: PartLoader) -> _PartInfo | None:
        if not (part := load()):
            return None
        self.device = device = device_of(part["bins"])
        sizes = np.array([len(part["targets"])])
        with device.make_current():
            if (classes := self._builder.classes) is not None and self._settings.validation_size:
                sizes = device.sum_group_weights(
                    part["targets"].astype(np.int64), len(classes), None
                )
            has_missing = device.to_host(part["bins"].max(axis=0)) == MISSING_BIN
        return _PartInfo(int(part["first_row"]), sizes.astype(np.int64), has_missing)

    def _group_parts(self, parts: list[_PendingPart]) -> Iterator[list[_PendingPart]]:
        row_bytes = 2 * len(self.has_missing) + 16 * self._output_count + 32
        max_rows = _MAX_SHARD_ROWS
        if self.local_row_count * row_bytes > _MAX_UNCHECKED_BYTES:
            fitting_rows = SPARE_MEMORY_FRACTION * get_spare_memory(self.device) / row_bytes
            if fitting_rows < self.local_row_count:
                max_rows = min(int(fitting_rows * _SHARD_FRACTION), max_rows)
        group, row_count = list[_PendingPart](), 0
        for part in parts:
            if group and row_count + len(part.info.rows) > max_rows:
                yield group
                group, row_count = [], 0
            group.append(part)
            row_count += len(part.info.rows)
        if group:
            yield group

    def _build_shard(self, group: list[_PendingPart]) -> Shard:
        device, settings, parts = self.device, self._settings, [part.load() for part in group]
        shard = device.create_row_index([p["bins"] for p in parts], self._context.thread_count)
        xp = get_namespace(parts[0]["targets"])
        shard["targets"] = xp.concatenate([p["targets"] for p in parts], dtype=np.float64)
        masks = [
            item.find_validation_rows(p["targets"]) for item, p in zip(group, parts, strict=True)
        ]
        shard["is_validation"] = xp.concatenate(masks)
        shard["weights"], shard["row_keys"] = xp.empty(0), xp.empty(0, np.uint32)
        if any("weights" in part for part in parts):  # X or X_val may have none.
            weights = [p["weights"] if "weights" in p else xp.ones(len(p["bins"])) for p in parts]
            shard["weights"] = xp.concatenate(weights)
        if settings.class_weights is not None:
            factors = device.to_device(settings.class_weights)[shard["targets"].astype(np.int32)]
            if settings.validation_blocks:
                factors[shard["is_validation"]] = 1
            shard["weights"] = factors * shard["weights"] if len(shard["weights"]) else factors
        if settings.needs_row_keys:
            ranges = [part.info.rows for part in group]
            numbers = xp.concatenate([xp.arange(rows.start, rows.stop) for rows in ranges])
            shard["row_keys"] = hash_keys((numbers ^ (numbers >> 32)).astype(np.uint32))
        shape = self._output_count, len(shard["targets"])
        shard["scores"], shard["gradients"] = xp.zeros(shape), xp.empty((*shape, 2), np.float32)
        if "scores" in parts[0]:
            shard["scores"][...] = xp.concatenate([part["scores"] for part in parts], axis=1)
        return shard


def _fill_mask(value: bool, targets: Array) -> Array:
    return get_namespace(targets).full(len(targets), value, bool)


def _plan_validation_rows(
    infos: list[_PartInfo], settings: RowSettings
) -> dict[int, Callable[[Array], Array]]:
    """Return, by each part's first row, the function from its targets to its validation mask."""
    if not (size := settings.validation_size):
        return {info.first_row: partial(_fill_mask, False) for info in infos}
    sizes = np.array([info.stratum_sizes for info in infos])
    totals = sizes.sum(axis=0)
    count = size if isinstance(size, int) else ceil(size * totals.sum())
    # Each class keeps a training row, and the largest remainders of the shares are rounded up.
    if count > totals.sum() - np.count_nonzero(totals):
        raise ValueError(
            f"validation_fraction={size} takes {count} of {totals.sum()} sample(s), which leaves "
            "too few for training. Reduce it, or set early_stopping=False."
        )
    shares = count * totals / totals.sum()
    counts = np.minimum(shares.astype(np.int64), (totals - 1).clip(0))
    order = np.argsort(counts - shares, kind="stable")
    counts[order[counts[order] < totals[order] - 1][: count - counts.sum()]] += 1
    edges = np.column_stack([np.zeros_like(counts), counts, totals])
    keys = np.random.default_rng(settings.seed).integers(0, 2**64, len(totals), np.uint64)
    return {
        info.first_row: partial(_draw_validation_rows, ranks, edges, keys)
        for info, ranks in zip(infos, sizes.cumsum(axis=0) - sizes, strict=True)
    }


def _draw_validation_rows(
    ranks: np.ndarray, edges: np.ndarray, keys: np.ndarray, targets: Array
) -> Array:
    strata = targets.astype(np.int64) if len(ranks) > 1 else None
    return device_of(targets).assign_splits(strata, len(targets), ranks.copy(), edges, keys) == 0
