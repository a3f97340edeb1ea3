"""The refusal of a forest that would not fit in memory, from bounds and from its first trees."""

__lazy_modules__ = ["dmlstats._solvers.forests.tree_builder"]

from math import isqrt
from typing import Any

import numpy as np

from dmlstats._engine.core.rank_program import RankContext
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.forests.parameters import ForestParameters
from dmlstats._solvers.forests.sampling import TreeSample
from dmlstats._solvers.forests.training_rows import TrainingRows, map_parts
from dmlstats._solvers.forests.tree_builder import TreeBuilder
from dmlstats.devices import cpu_device
from dmlstats.devices.kernel_api.forests import count_max_nodes

# The trees and their concatenation, or the forest and its layout for predictions, with a margin.
_FOREST_COPIES = 2.5
# The arrays' headers take this much, even for a single leaf.
_MIN_TREE_BYTES = 800
# Distinct values are counted among about this many hashes. The bound allows for the sampling error.
_HASH_COUNT, _STANDARD_ERRORS = 2**16, 4


def check_tree_count(tree_count: int, limits: Any) -> None:
    """Raise if so many trees of any size are too large. `limits` has the trees' parameters."""
    _check_size(tree_count, limits, _MIN_TREE_BYTES, "even of single leaves")


def check_min_size(
    context: RankContext, builder: TreeBuilder, sample: TreeSample, row_count: int
) -> None:
    """Raise on every rank, before any tree grows, if a lower bound on the forest is too large.

    A leaf of an unrestricted tree has one distinct target, one distinct row of bins, or fewer than
    `min_samples_split` rows. Of n rows with T distinct targets and B distinct rows of bins, at
    least T + B − n differ from each other in both, so only the last kind of leaf has two of them.
    """
    parameters, settings = builder.parameters, builder.settings
    max_bytes = count_max_nodes(settings, row_count) * builder.stored_node_bytes
    if not _is_unrestricted(builder) or not _find_size_error(context, parameters, max_bytes, ""):
        return
    stride = -(-row_count // _HASH_COUNT)

    def hash_part(rows: TrainingRows) -> tuple[Any, ...]:
        is_drawn = sample.draw_weights(rows) > 0
        tables = rows.bins, (rows.targets + 0.0).view(np.uint8)
        hashes = (_hash_rows(table)[is_drawn] for table in tables)
        return is_drawn.sum(), *(np.unique(h[h <= (2**64 - 1) // stride]) for h in hashes)

    by_rank = context.allgather(list(map_parts(context, hash_part, cpu_device())))
    counts, *hashes = zip(*(part for parts in by_rank for part in parts), strict=True)
    distinct_count = stride * sum(len(np.unique(np.concatenate(parts))) for parts in hashes)
    distinct_count -= _STANDARD_ERRORS * isqrt(distinct_count * (stride - 1))
    leaf_count = (distinct_count - sum(counts)) // (settings["min_samples_split"] - 1)
    leaf_count = min(leaf_count, parameters.max_leaf_nodes or leaf_count)
    tree_bytes, basis = 2 * leaf_count * builder.stored_node_bytes, f"of {leaf_count:,} leaves each"
    if message := _find_size_error(context, parameters, tree_bytes, basis):
        raise ValueError(message)


def check_tree_bytes(context: RankContext, parameters: ForestParameters, tree_bytes: float) -> None:
    """Raise on every rank if rank 0 cannot hold a forest of trees of its `tree_bytes`."""
    if message := _find_size_error(context, parameters, tree_bytes, "like the first"):
        raise ValueError(message)


def check_node_count(context: RankContext, builder: TreeBuilder, node_count: int) -> None:
    """Do `check_tree_bytes` for a tree that is still growing, unless pruning may remove nodes."""
    if not (builder.parameters.ccp_alpha or builder.parameters.max_leaf_nodes):
        check_tree_bytes(context, builder.parameters, node_count * builder.stored_node_bytes)


def _is_unrestricted(builder: TreeBuilder) -> bool:
    """Return whether a node whose targets and bins both vary may take any of its splits."""
    parameters = builder.parameters
    return (
        parameters.max_depth is None
        and builder.settings["min_samples_leaf"] == 1
        and parameters.criterion != "poisson"
        and not parameters.monotonic_signs.any()
        and not parameters.min_weight_fraction_leaf
        and not parameters.min_impurity_decrease
        and not parameters.ccp_alpha
    )


def _hash_rows(table: np.ndarray) -> np.ndarray:
    """Return a uniformly distributed uint64 for each row of bytes."""
    factors = np.random.default_rng(0).integers(2**64, size=table.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", table, factors)


def _find_size_error(
    context: RankContext, parameters: ForestParameters, tree_bytes: float, basis: str
) -> str | None:
    """Return, on every rank, the message of rank 0's `_check_size`."""
    message = None
    try:
        _check_size(len(parameters.seeds), parameters, tree_bytes * (context.rank == 0), basis)
    except ValueError as error:
        message = str(error)
    return context.allgather(message)[0]


def _check_size(tree_count: int, limits: Any, tree_bytes: float, basis: str) -> None:
    check_memory_limit(
        int(_FOREST_COPIES * tree_count * tree_bytes),
        f"A forest of {tree_count:,} trees {basis}, with max_depth={limits.max_depth} and "
        f"min_samples_leaf={limits.min_samples_leaf},",
        "Lower n_estimators or max_depth, raise min_samples_leaf, or set max_leaf_nodes or "
        "max_samples.",
    )
