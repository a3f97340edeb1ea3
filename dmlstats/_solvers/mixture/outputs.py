"""A fitted mixture's results for each row, and their sum."""

from functools import partial, reduce

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.operations.row_outputs import Transforms
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.component_sums import iterate_scores
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import deliver_result
from dmlstats.devices.kernel_api.mixture import Components, convert_to_responsibilities


def write_labels(components: Components, block: Block, out: Array) -> None:
    for rows, scores in iterate_scores(components, block):
        out[rows, 0] = scores.argmax(axis=0)


def write_responsibilities(components: Components, block: Block, out: Array) -> None:
    for rows, scores in iterate_scores(components, block):
        convert_to_responsibilities(scores)
        out[rows] = scores.T


def write_log_likelihoods(components: Components, block: Block, out: Array) -> None:
    for rows, scores in iterate_scores(components, block):
        out[rows, 0] = convert_to_responsibilities(scores)


def sum_log_likelihoods(
    transforms: Transforms, components: Components, rows: LazyRows
) -> Algorithm[tuple[float, float]]:
    """Return the weighted sum of the rows' log-likelihoods, and the sum of their weights."""
    rows, summarize = reduce(LazyRows.map, transforms, rows), partial(_sum_block, components)
    total, weight = (yield from rows.reduce(summarize)).values
    return float(total), float(weight)


def compute_mean_log_likelihood(
    transforms: Transforms, components: Components, rows: LazyRows
) -> Algorithm[float]:
    total, weight = yield from sum_log_likelihoods(transforms, components, rows)
    return total / weight


def _sum_block(components: Components, block: Block) -> ArraySum:
    total = np.float64(0)
    for rows, scores in iterate_scores(components, block):
        terms = convert_to_responsibilities(scores)
        total = (terms if block.weights is None else terms * block.weights[rows]).sum() + total
    return ArraySum(deliver_result(pack_arrays([total, block.sum_weights()])))
