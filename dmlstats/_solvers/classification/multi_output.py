"""Classifiers of several label columns, which predict indices into all the columns' classes."""

from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._solvers.classification.labels import check_block_labels, get_label_indices
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block


def concat_classes(classes: list[np.ndarray]) -> np.ndarray:
    """Return all the columns' classes, as objects if NumPy would convert numbers to text."""
    is_mixed = len({labels.dtype.kind in "SU" for labels in classes}) > 1
    return np.concatenate(classes, dtype=object if is_mixed else None)


def score_subset_accuracy(
    output: Output, classes: list[np.ndarray], rows: LazyRows
) -> Algorithm[float]:
    totals = (yield from rows.reduce(partial(_sum_exact_matches, output, classes))).values
    return float(totals[0] / totals[1])


def _sum_exact_matches(output: Output, classes: list[np.ndarray], block: Block) -> ArraySum:
    """Return the weight of the rows whose labels are all predicted, and that of all rows."""
    predicted = block.device.to_host(output.compute_block(check_block_labels(block)))
    is_match, offset = np.ones(len(predicted), bool), 0
    for key, labels, indices in zip(block.keys, classes, predicted.T, strict=True):
        expected = get_label_indices(labels, key.values)[block.device.to_host(key.codes)]
        is_match &= expected == indices - offset
        offset += len(labels)
    weights = block.download_weights(slice(None), len(predicted))
    return ArraySum(np.array([weights[is_match].sum(), weights.sum()], np.float64))
