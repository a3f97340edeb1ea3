"""The fit of a random forest: one binning, and then trees on every rank and thread."""

__lazy_modules__ = [
    "dmlstats._solvers.forests.top_levels",
    "dmlstats._solvers.forests.tree_builder",
]

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.rank_program import RankContext
from dmlstats._engine.core.resources import get_spare_memory
from dmlstats._solvers.classification.labels import (
    check_class_count,
    count_class_rows,
    get_class_indices,
)
from dmlstats._solvers.forests.forest import Forest
from dmlstats._solvers.forests.parameters import ForestParameters
from dmlstats._solvers.forests.sampling import (
    RowSampler,
    TreeSample,
    create_sampler,
    create_tree_sample,
)
from dmlstats._solvers.forests.size_checks import check_min_size, check_node_count, check_tree_bytes
from dmlstats._solvers.forests.top_levels import DistributedTree
from dmlstats._solvers.forests.training_rows import (
    TrainingRows,
    compute_order_checksum,
    gather_items,
    gather_part_results,
    gather_rows,
    prepare_state,
    run_on_device,
)
from dmlstats._solvers.forests.tree_builder import TreeBuilder, create_root
from dmlstats._solvers.trees.binning import Binning, find_binning
from dmlstats._solvers.trees.categories import add_text_features
from dmlstats.devices import Device, cpu_device, device_of
from dmlstats.devices.kernel_api.forests import Record
from dmlstats.devices.kernel_api.trees import MISSING_BIN

_SPARE_MEMORY_FRACTION, _MIN_BUDGET_BYTES = 0.6, 2**24
# Rows are indexed by 32-bit integers, in buffers with two halves.
_MAX_GATHERED_ROWS = 2**30


@dataclass(frozen=True)
class ForestFit:
    """`forest` has the new trees, or is None. `order_checksum` is that of the trained-on rows."""

    forest: Forest | None
    binning: Binning
    classes: list[np.ndarray] | None
    sampler: RowSampler
    row_count: int
    order_checksum: int


def fit_random_forest(
    parameters: ForestParameters,
    is_classifier: bool,
    known_classes: list[np.ndarray] | None,
    rows: LazyRows,
) -> Algorithm[ForestFit]:
    """Grow the trees. The labels must be among `known_classes`, those of a warm start, if given."""
    rows, categorical = rows.expect_more_passes(), parameters.categorical_features
    categorical = yield from add_text_features(categorical, parameters.object_features, rows)
    rows = rows.with_row_offsets()
    algorithms: list[Any] = [find_binning(categorical, MISSING_BIN, rows, refines_tails=True)]
    if is_classifier:
        algorithms.append(rows.reduce(count_class_rows))
    binning, *summaries = yield from run_in_shared_passes(algorithms)
    classes = None
    if is_classifier:
        classes = [counts.sort_by_label().labels.to_numpy() for counts in summaries[0].members]
        check_class_count(sum(map(len, classes)))
        if known_classes:
            for known, labels in zip(known_classes, classes, strict=True):
                get_class_indices(known, labels, "With warm_start=True, y")
            classes = known_classes
        if len(classes[0]) > 2 and parameters.monotonic_signs.any():
            raise ValueError(
                "Monotonicity constraints are not supported with multiclass classification, and y "
                f"has {len(classes[0])} classes. Set monotonic_cst=None."
            )
    state = rows.create_state(partial(prepare_state, binning, classes))
    return (yield from state.run_on_ranks(partial(_grow_forest, parameters, binning, classes)))


def _grow_forest(
    parameters: ForestParameters,
    binning: Binning,
    classes: list[np.ndarray] | None,
    context: RankContext,
) -> ForestFit:
    descriptions = gather_part_results(context, _describe_part).values()
    lengths, has_weights, minima, maxima, checksums = zip(*descriptions, strict=True)
    row_count, class_counts = sum(lengths), [*map(len, classes)] if classes else None
    if parameters.criterion == "poisson":
        _check_counts(np.min(minima), np.max(maxima))
    settings = parameters.create_settings(binning, row_count, len(minima[0]), class_counts)
    device = _select_device(context, settings)
    builder = TreeBuilder.create(parameters, settings, binning, device)
    sampler = create_sampler(context, parameters, row_count, classes)
    batches = context.checkpoint.load() if context.rank == 0 else []
    trees = [tree for batch in batches for tree in batch]
    saved_count, batch_count = context.allgather(len(trees))[0], len(batches)
    samples = [
        create_tree_sample(context, parameters, classes, sampler, seed)
        for seed in parameters.seeds[saved_count:].tolist()
    ]
    if samples and classes is None:
        check_min_size(context, builder, samples[0], row_count)
    nbytes = sum(tree.nbytes for tree in trees)
    with device.make_current():
        for new_trees in _grow_trees(context, builder, samples, row_count, any(has_weights)):
            trees += new_trees
            context.report_progress(None, len(trees), len(parameters.seeds))
            nbytes += sum(tree.nbytes for tree in new_trees)
            check_tree_bytes(context, parameters, nbytes / max(len(trees), 1))
            if context.rank == 0 and context.checkpoint.is_due:
                context.checkpoint.save(trees[saved_count:], batch_count)
                saved_count, batch_count = len(trees), batch_count + 1
    forest = Forest.concatenate(trees) if trees else None
    return ForestFit(forest, binning, classes, sampler, row_count, sum(checksums))


def _describe_part(rows: TrainingRows) -> tuple[int, bool, np.ndarray, np.ndarray, int]:
    targets, checksum = rows.targets, compute_order_checksum(rows.first_row, rows.targets)
    return len(rows), rows.weights is not None, targets.min(axis=0), targets.max(axis=0), checksum


def _select_device(context: RankContext, settings: Record) -> Device:
    """Return the device of this rank's rows if all ranks can use a GPU, and otherwise the CPU."""
    parts = filter(len, (TrainingRows.from_state(load()) for load in context.parts))
    devices = (device_of(part.bins) for part in parts)
    device = context.reducer.nccl_gpu or next(devices, cpu_device())
    can_use_gpu = device.type != "cpu" and device.can_grow_forest(settings)
    return device if all(context.allgather(can_use_gpu)) else cpu_device()


def _check_counts(minimum: float, maximum: float) -> None:
    if minimum < 0:
        raise ValueError(
            "Some value(s) of y are negative which is not allowed for Poisson regression. "
            f"The lowest is {minimum:g}."
        )
    if maximum == 0:
        raise ValueError(
            "Sum of y is not strictly positive which is necessary for Poisson regression."
        )


def _grow_trees(
    context: RankContext,
    builder: TreeBuilder,
    samples: list[TreeSample],
    row_count: int,
    is_weighted: bool,
) -> Iterator[list[Forest]]:
    """Yield the trees in order, a few at a time. On ranks other than 0 the lists are empty."""
    parameters, device = builder.parameters, builder.device
    table_bytes, tree_bytes = (
        row_count * builder.row_bytes,
        builder.estimate_working_bytes(row_count),
    )
    budget = parameters.memory_budget or _MIN_BUDGET_BYTES
    if not parameters.memory_budget and table_bytes + context.thread_count * tree_bytes > budget:
        spare_bytes = min(map(get_spare_memory, {device, cpu_device()}))
        budget = max(int(_SPARE_MEMORY_FRACTION * spare_bytes), budget)
    thread_count = min(context.thread_count, (budget - table_bytes) // tree_bytes)
    budgets, thread_counts = zip(*context.allgather((budget, thread_count)), strict=True)
    if min(thread_counts) > 0 and row_count <= _MAX_GATHERED_ROWS:
        rows = gather_rows(context, device, row_count, builder.settings, is_weighted)
        yield from _divide_trees(context, builder, samples, rows, thread_counts)
        return
    if parameters.criterion == "absolute_error":
        raise ValueError(
            f"criterion='absolute_error' needs all {row_count:,} rows in the memory of each "
            "worker, and they do not fit. Use criterion='squared_error', or fewer rows."
        )
    check = partial(check_node_count, context, builder)
    for sample in samples:
        tree = DistributedTree(context, builder, sample, min(budgets), check).grow()
        yield [builder.finish(tree, sample.weight_unit)] if context.rank == 0 else []


def _divide_trees(
    context: RankContext,
    builder: TreeBuilder,
    samples: list[TreeSample],
    rows: TrainingRows,
    thread_counts: tuple[int, ...],
) -> Iterator[list[Forest]]:
    """Grow one tree on each thread of each rank in each round."""
    targets = builder.device.to_device(rows.targets)

    def grow_tree(sample: TreeSample) -> Forest:
        weights, root = sample.draw_weights(rows), create_root(sample.seed)
        settings = builder.scale_settings(weights.sum())
        tree = builder.grow(settings, root, rows.bins, targets, weights)
        return builder.finish(tree, sample.weight_unit)

    first, count = sum(thread_counts[: context.rank]), thread_counts[context.rank]
    rounds = [batch[first : first + count] for batch in batched(samples, sum(thread_counts))]
    jobs = (partial(grow_tree, sample) for batch in rounds for sample in batch)
    trees = run_on_device(builder.device, jobs, count)
    for batch in rounds:
        yield gather_items(context, list(islice(trees, len(batch))))
