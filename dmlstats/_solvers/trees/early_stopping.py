"""The scores by which boosting stops early, and the rule that stops it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.rank_program import RankContext
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.trees.training_table import TrainingTable
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.kernel_api.trees import hash_keys

# Returns a score, which is higher for a better model, from raw scores, targets and weights.
type Scorer = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]

# A scorer gets about this many training rows and validation rows, at most.
_MAX_SCORED_ROWS = 10_000, 1_000_000
# The copies of the validation rows that serializing and receiving them may hold.
_VALIDATION_COPIES = 4


@dataclass(frozen=True)
class EarlyStopping:
    """Without a `scorer`, the score is minus the loss."""

    iteration_count: int
    tolerance: float
    scorer: Scorer | None

    def should_stop(self, scores: Sequence[float]) -> bool:
        """Return whether none of the latest scores beats the one before them by the tolerance."""
        if len(scores) <= self.iteration_count:
            return False
        reference, *latest = scores[-self.iteration_count - 1 :]
        return not any(score > reference + self.tolerance for score in latest)


class ScoredRows:
    """A sample of the training or of the validation rows, whose scores rank 0 gathers."""

    def __init__(self, context: RankContext, table: TrainingTable, is_validation: bool) -> None:
        self._context, self._table, device = context, table, table.device
        masks = [device.to_host(shard["is_validation"]) == is_validation for shard in table.shards]
        row_count = sum(context.allgather(sum(map(np.count_nonzero, masks))))
        threshold = 2**32 * _MAX_SCORED_ROWS[is_validation] / max(row_count, 1)
        self._indices, samples = [], []
        for shard, ranges, mask in zip(table.shards, table.row_ranges, masks, strict=True):
            numbers = np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges])
            indices = np.flatnonzero(mask & (hash_keys(numbers.astype(np.uint32)) < threshold))
            self._indices.append(rows := device.to_device(indices))
            weights = device.to_host(shard["weights"][rows]) if len(shard["weights"]) else None
            samples.append((numbers[indices], device.to_host(shard["targets"][rows]), weights))
        samples = [sample for items in context.allgather(samples) for sample in items]
        self._order = np.concatenate([numbers for numbers, _, _ in samples]).argsort()
        self._targets = np.concatenate([targets for _, targets, _ in samples])[self._order]
        self._weights = None
        if any(weights is not None for _, _, weights in samples):
            filled = [np.ones(len(y)) if w is None else w for _, y, w in samples]
            self._weights = np.concatenate(filled)[self._order]

    def compute_score(self, scorer: Scorer) -> float:
        """Return the score on every rank, or raise the scorer's error on every rank."""
        context, table = self._context, self._table
        pairs = zip(table.shards, self._indices, strict=True)
        local = [table.device.to_host(shard["scores"][:, rows]) for shard, rows in pairs]
        chunks = [chunk for items in context.allgather(local) for chunk in items]
        outcome: float | Exception = 0.0
        if context.rank == 0:
            scores = np.concatenate(chunks, axis=1).T[self._order]
            try:
                outcome = float(scorer(scores, self._targets, self._weights))
            except Exception as error:
                outcome = error
        if isinstance(outcome := context.allgather(outcome)[0], Exception):
            raise outcome
        return outcome


@dataclass(frozen=True)
class _HostBlocks(NonAdditiveSummary):
    blocks: list[Block]

    @classmethod
    @run_eagerly
    def from_block(cls, block: Block) -> Self:
        return cls([move_to_host(block)] if block.X.n_rows else [])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        blocks = [block for summary in summaries for block in summary.blocks]
        nbytes = sum(panel.nbytes for block in blocks for panel in block.X.panels)
        hint = "Every worker gets a copy of it. Pass fewer rows, or use validation_fraction."
        check_memory_limit(_VALIDATION_COPIES * nbytes, "X_val", hint)
        return cls(blocks)


def collect_validation_blocks(rows: LazyRows) -> Algorithm[list[Block]]:
    """Return all blocks on the host, with their row offsets."""
    return (yield from rows.with_row_offsets().reduce(_HostBlocks.from_block)).blocks
