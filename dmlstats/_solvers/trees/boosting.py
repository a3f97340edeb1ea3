"""Gradient boosting: two passes bin the rows, and then all ranks run the same loop."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.rank_program import RankContext
from dmlstats._solvers.trees.binning import find_binning
from dmlstats._solvers.trees.categories import CategoryEncoder, add_text_features
from dmlstats._solvers.trees.early_stopping import EarlyStopping, ScoredRows
from dmlstats._solvers.trees.grower import GrownTree, TreeGrower, TreeSettings, convert_tree
from dmlstats._solvers.trees.objective import DistributedObjective, GradientSums
from dmlstats._solvers.trees.targets import TargetSummary, summarize_targets
from dmlstats._solvers.trees.training_table import PartBuilder, RowSettings, TrainingTable
from dmlstats._summaries.core.block import Block
from dmlstats.devices.kernel_api.trees import Loss, Objective
from dmlstats.devices.tree_ensemble import TreeEnsemble

# With `early_stopping="auto"`, a table with more rows stops early.
_MAX_ROWS_WITHOUT_STOPPING = 10_000


@dataclass(frozen=True)
class BoostedModel:
    """The result of a fit. A list of scores has one before the first iteration, or is empty."""

    trees: TreeEnsemble
    encoder: CategoryEncoder
    classes: pd.Index | None
    loss: Loss
    seed: int
    stops_early: bool
    training_scores: list[float]
    validation_scores: list[float]


@dataclass(frozen=True)
class BoostingPlan:
    """The algorithm, with the estimator's checked parameters.

    A classifier's `loss` is `BINOMIAL` for any number of classes. `create_stopping` gets the
    classes and the loss. `stops_early` is None to decide by the data. `previous` is a model to
    extend.
    """

    loss: Loss
    quantile: float
    learning_rate: float
    iteration_count: int
    subsample: float
    max_bins: int
    categorical_features: np.ndarray
    object_features: np.ndarray
    tree: TreeSettings
    class_weight: Any
    stops_early: bool | None
    create_stopping: Callable[[pd.Index | None, Loss], EarlyStopping]
    validation_size: float | None
    validation_blocks: Sequence[Block]
    seed: int
    previous: BoostedModel | None

    def __call__(self, rows: LazyRows) -> Algorithm[BoostedModel]:
        rows, previous = rows.expect_more_passes(), self.previous
        features: np.ndarray | CategoryEncoder
        if previous:
            features = previous.encoder
        else:
            declared = self.categorical_features
            features = yield from add_text_features(declared, self.object_features, rows)
        rows = rows.with_row_offsets()
        binning, targets = yield from run_in_shared_passes(
            [
                find_binning(features, self.max_bins, rows),
                summarize_targets(self.loss, previous.classes if previous else None, rows),
            ]
        )
        classes = None if targets.classes is None else targets.classes.to_numpy()
        builder = PartBuilder(binning, classes, previous.trees if previous else None)
        program = self._build_program(builder, targets)
        model = yield from rows.create_state(builder).run_on_ranks(program)
        assert model is not None
        return model

    def _build_program(self, builder: PartBuilder, targets: TargetSummary) -> "_BoostingProgram":
        is_multiclass = targets.classes is not None and len(targets.classes) > 2
        if is_multiclass and self.tree.features.monotonic_signs.any():
            raise ValueError(
                "monotonic constraints are not supported for multiclass classification. Set "
                f"monotonic_cst=None: y has {len(targets.class_counts)} classes."
            )
        for block in self.validation_blocks:
            targets.check_block(block)
        loss, stops_early = Loss.MULTINOMIAL if is_multiclass else self.loss, self.stops_early
        if stops_early is None:
            is_large = targets.row_count > _MAX_ROWS_WITHOUT_STOPPING
            stops_early = is_large or bool(self.validation_blocks)
        row_settings = RowSettings(
            targets.compute_class_weights(self.class_weight),
            self.validation_size if stops_early and not self.validation_blocks else None,
            self.validation_blocks,
            self.subsample < 1,
            self.seed,
        )
        return _BoostingProgram(
            self,
            builder,
            row_settings,
            targets.classes,
            Objective(loss, self.quantile, 0, round(self.subsample * 2**32)),
            len(targets.class_counts) if is_multiclass else 1,
            self.create_stopping(targets.classes, loss) if stops_early else None,
        )


class _Iteration(NamedTuple):
    """A checkpoint: the scores before an iteration, if they were recorded, and then its trees."""

    scores: tuple[float, ...]
    exponents: np.ndarray
    trees: list[np.ndarray]


@dataclass(frozen=True)
class _BoostingProgram:
    plan: BoostingPlan
    builder: PartBuilder
    row_settings: RowSettings
    classes: pd.Index | None
    objective: Objective
    output_count: int
    stopping: EarlyStopping | None

    def __call__(self, context: RankContext) -> BoostedModel | None:
        table = TrainingTable(context, self.builder, self.row_settings, self.output_count)
        with closing(table), table.device.make_current():
            table.build_shards()
            run = _BoostingRun(self, context, table)
            run.resume()
            run.complete()
            return run.build_model() if context.rank == 0 else None


class _BoostingRun:
    """One rank's progress. All ranks compute the same trees and scores."""

    def __init__(
        self, program: _BoostingProgram, context: RankContext, table: TrainingTable
    ) -> None:
        self._program, self._plan, self._context, self._table = (
            program,
            program.plan,
            context,
            table,
        )
        self._objective = DistributedObjective(
            context, table, program.objective, program.output_count
        )
        self._grower = TreeGrower(context, table, program.builder.binning, self._plan.tree)
        self._trees: list[np.ndarray] = []
        rows = program.row_settings
        self._side_count = 1 + bool(rows.validation_size or rows.validation_blocks)
        self._check_weights()
        self._scored_rows = []
        if program.stopping and program.stopping.scorer:
            sides = range(self._side_count)
            self._scored_rows = [ScoredRows(context, table, bool(side)) for side in sides]
        if previous := self._plan.previous:
            self._baseline = previous.trees.baseline
            self._first_iteration = previous.trees.tree_count // program.output_count
            self._scores = list(previous.training_scores), list(previous.validation_scores)
        else:
            self._baseline = self._objective.compute_baseline()
            self._first_iteration, self._scores = 0, ([], [])
            for shard in table.shards:
                shard["scores"][...] = table.device.to_device(self._baseline)[:, None]

    def _check_weights(self) -> None:
        weights = self._objective.training_weight, self._objective.validation_weight
        for name, weight in zip(
            ("training", "validation"), weights[: self._side_count], strict=False
        ):
            if weight == 0:
                raise ValueError(
                    f"Every {name} row has a weight of zero. Check sample_weight, class_weight "
                    "and validation_fraction."
                )

    def resume(self) -> None:
        """Apply the iterations that were saved before a worker was lost."""
        context = self._context
        for saved in context.allgather(context.checkpoint.load() if context.rank == 0 else [])[0]:
            self._record_scores(saved.scores)
            self._objective.exponents = saved.exponents
            for output, nodes in enumerate(saved.trees):
                self._add_tree(self._grower.restore(nodes), output)

    def complete(self) -> None:
        plan, stopping, output_count = (
            self._plan,
            self._program.stopping,
            self._program.output_count,
        )
        start = self._first_iteration + len(self._trees) // output_count
        for iteration in range(start, plan.iteration_count + bool(stopping)):
            keys = np.random.SeedSequence([plan.seed, iteration]).generate_state(1 + output_count)
            gradients = self._objective.compute_gradients(int(keys[-1]))
            self._context.report_progress(gradients.training_loss, iteration, plan.iteration_count)
            is_first, scores = iteration == self._first_iteration, tuple[float, ...]()
            if stopping and not (is_first and self._scores[0]):
                self._record_scores(scores := self._compute_scores(stopping, gradients))
                if not is_first and stopping.should_stop(self._scores[self._side_count - 1]):
                    break
            if iteration == plan.iteration_count:
                break
            for output in range(output_count):
                self._add_tree(self._fit_tree(output, gradients, int(keys[output])), output)
            if self._context.rank == 0:
                saved = _Iteration(scores, self._objective.exponents, self._trees[-output_count:])
                self._context.checkpoint.save(saved, iteration - self._first_iteration)

    def _compute_scores(
        self, stopping: EarlyStopping, gradients: GradientSums
    ) -> tuple[float, ...]:
        if stopping.scorer:
            return tuple(rows.compute_score(stopping.scorer) for rows in self._scored_rows)
        return (-gradients.training_loss, -gradients.validation_loss)[: self._side_count]

    def _record_scores(self, scores: tuple[float, ...]) -> None:
        for history, score in zip(self._scores, scores, strict=False):
            history.append(score)

    def _fit_tree(self, output: int, gradients: GradientSums, key: int) -> GrownTree:
        tree = self._grower.grow(output, gradients.sums[output], gradients.units[output], key)
        if self._objective.uses_quantiles:
            tree.nodes["value"] = self._objective.compute_leaf_quantiles(
                tree, gradients.units[0, 1]
            )
        tree.nodes["value"] = self._objective.shrink_steps(
            tree.nodes["value"], self._plan.learning_rate
        )
        return tree

    def _add_tree(self, tree: GrownTree, output: int) -> None:
        table, values = self._table, tree.nodes["value"][tree.leaves]
        for shard in table.shards:
            table.device.add_leaf_values(
                shard, tree.terminals, values, shard["scores"][output], self._context.thread_count
            )
        self._trees.append(tree.nodes)

    def build_model(self) -> BoostedModel:
        program, plan, binning = self._program, self._plan, self._program.builder.binning
        trees = [plan.previous.trees] if plan.previous else []
        for index, nodes in enumerate(self._trees):
            trees.append(convert_tree(nodes, index % program.output_count, binning))
        return BoostedModel(
            TreeEnsemble.concatenate(trees, self._baseline), binning.encoder, program.classes,
            program.objective.loss, plan.seed, program.stopping is not None, *self._scores,
        )  # fmt: skip
