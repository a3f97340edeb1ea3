"""Each training row's prediction from the trees whose bootstrap samples lack it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.metrics import r2_score

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import can_fit_summary
from dmlstats._solvers.forests.probabilities import complete_probabilities, find_best_classes
from dmlstats._solvers.forests.random_forest import ForestFit
from dmlstats._solvers.forests.sampling import RowSampler
from dmlstats._solvers.forests.training_rows import (
    TrainingRows,
    compute_order_checksum,
    encode_classes,
    read_targets,
)
from dmlstats._solvers.statistics.regression_errors import compute_r_squared_terms
from dmlstats._solvers.trees.categories import CategoryEncoder
from dmlstats._summaries.core.base import ArraySum, NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.tree_ensemble import TreeEnsemble

_MAX_CHUNK_LEAVES, _MAX_MASK_BYTES = 2**20, 2**25


@dataclass(frozen=True)
class OutOfBagRows(NonAdditiveSummary):
    """Each block's predictions, targets, and mask of the rows that have a prediction."""

    chunks: dict[int, tuple[np.ndarray, ...]]

    @classmethod
    def from_block(cls, block: Block) -> Self:
        if not block.X.n_rows:
            return cls({})
        assert block.row_offset is not None
        arrays: Any = block.X.panels[0], block.targets.panels[0], block.weights
        return cls({block.row_offset.start: (*arrays[:2], arrays[2] > 0)})

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        return cls({start: chunk for s in summaries for start, chunk in s.chunks.items()})

    def compute_mean_score(self) -> float:
        """Return the covered rows' R². Unlike merged sums, it does not depend on the blocks."""
        outputs, targets, is_covered = self.concatenate()
        return float(r2_score(targets[is_covered], outputs[is_covered]))

    def concatenate(self) -> list[np.ndarray]:
        chunks = (self.chunks[start] for start in sorted(self.chunks))
        return [*map(np.concatenate, zip(*chunks, strict=True))]


@dataclass(frozen=True)
class OutOfBag:
    """`score` is the accuracy or R² of the `covered_count` rows that have a prediction.

    `rows` is None if it would not fit in memory.
    """

    score: float
    covered_count: int
    rows: OutOfBagRows | None


def evaluate_out_of_bag(
    fit: ForestFit, trees: TreeEnsemble, seeds: np.ndarray, needs_rows: bool, rows: LazyRows
) -> Algorithm[OutOfBag]:
    """Evaluate the trees, which `fit.sampler` sampled with `seeds`, in one pass."""
    predictor = _Predictor(trees, seeds, fit.sampler, fit.binning.encoder, fit.classes)
    rows = rows.with_row_offsets().map(predictor, sparse=False)
    algorithms: list[Any] = [
        rows.reduce(partial(_count_matches, fit.classes)),
        rows.reduce(_sum_order_checksum),
    ]
    if has_rows := can_fit_summary(fit.row_count * (trees.output_count + 1) // 2):
        algorithms.append(rows.reduce(OutOfBagRows.from_block))
    elif needs_rows:
        raise ValueError(
            f"A function as oob_score needs the predictions of all {fit.row_count:,} rows, which "
            "do not fit in memory. Set oob_score=True."
        )
    elif fit.classes is None:
        algorithms.append(compute_r_squared_terms(rows))
    counts, checksum, *results = yield from run_in_shared_passes(algorithms)
    if checksum.values[0] != fit.order_checksum:
        raise ValueError(
            "oob_score needs the rows in the order in which the trees sampled them, but a second "
            "read gave another, as it can after a join or a shuffle. Persist the data first."
        )
    covered_count, match_count = counts.values
    score = match_count / covered_count if covered_count else np.nan
    if fit.classes is None and covered_count:
        score = results[0].compute_mean_score()
    return OutOfBag(float(score), int(covered_count), results[-1] if has_rows else None)


def _sum_order_checksum(block: Block) -> ArraySum:
    first_row = block.row_offset.start if block.row_offset else 0
    return ArraySum(np.array([compute_order_checksum(first_row, block.targets.panels[0])], float))


def _count_matches(classes: list[np.ndarray] | None, block: Block) -> ArraySum:
    """Count the rows that have a prediction, and those whose classes are all predicted."""
    is_covered: Any = block.weights
    if classes is None:
        return ArraySum(np.array([is_covered.sum(), 0]))
    best = find_best_classes(block.X.panels[0], [*map(len, classes)])
    is_match = (best == block.targets.panels[0]).all(axis=1)
    return ArraySum(np.array([is_covered.sum(), is_covered[is_match].sum()]))


@dataclass(frozen=True)
class _Predictor:
    """Returns a host block of predictions and targets. A row without a prediction has weight 0."""

    trees: TreeEnsemble
    seeds: np.ndarray
    sampler: RowSampler
    encoder: CategoryEncoder
    classes: list[np.ndarray] | None

    @run_eagerly
    def __call__(self, block: Block) -> Block:
        classes, row_count = self.classes, block.X.n_rows
        targets = read_targets(block) if classes is None else encode_classes(classes, block)
        sums, counts = np.zeros((row_count, self.trees.output_count)), np.zeros(row_count)
        if row_count:
            assert block.row_offset is not None
            weights = None if block.weights is None else block.device.to_host(block.weights)
            rows = TrainingRows(block.row_offset.start, np.empty((row_count, 0)), targets, weights)
            self._add_trees(self.encoder(block), rows, sums, counts)
        means = sums / np.maximum(counts, 1)[:, None]
        if classes is not None:
            means = complete_probabilities(means, [*map(len, classes)]) * (counts[:, None] > 0)
        return replace(
            block, X=Columns((means,)), y=Columns((targets,)), weights=np.sign(counts), keys=(),
            dtype=means.dtype,
        )  # fmt: skip

    def _add_trees(
        self, block: Block, rows: TrainingRows, sums: np.ndarray, counts: np.ndarray
    ) -> None:
        """Add the values of each row's out-of-bag trees, in their order, and count those trees."""
        device, tree_count = block.device, self.trees.tree_count
        group_size = max(_MAX_MASK_BYTES // len(rows), 1)
        for first, last in pairwise([*range(0, tree_count, group_size), tree_count]):
            trees = self.trees.slice_trees(first, last)
            seeds = self.seeds[first:last].tolist()
            masks = [self.sampler.draw_weights(seed, rows) == 0 for seed in seeds]
            step = max(_MAX_CHUNK_LEAVES // len(seeds), 1)
            for start in range(0, len(rows), step):
                columns = block.X.slice_rows(start, start + step)
                leaves = device.allocate((columns.n_rows, len(seeds)), np.int64, "F")
                device.find_leaves(columns, trees, leaves)
                nodes = device.to_host(leaves).T + trees.tree_starts[:-1, None]
                for mask, tree_nodes in zip(masks, nodes, strict=True):
                    indices = np.flatnonzero(mask[start : start + step])
                    sums[start + indices] += trees.values[tree_nodes[indices]]
                    counts[start + indices] += 1
