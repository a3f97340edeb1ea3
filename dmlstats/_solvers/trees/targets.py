"""The checks of a boosting fit's targets, and its classes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.class_weight import compute_class_weight

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.classification.labels import (
    check_block_labels,
    check_classes,
    count_class_rows,
    get_class_indices,
)
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats.devices.columns import Columns
from dmlstats.devices.deferred import run_eagerly
from dmlstats.devices.kernel_api.trees import Loss

_REQUIREMENTS = {
    Loss.POISSON: "loss='poisson' requires non-negative y and sum(y) > 0.",
    Loss.GAMMA: "loss='gamma' requires strictly positive y.",
}


@dataclass(frozen=True)
class TargetSummary:
    """`classes` is None for a regressor. `class_counts` has the number of rows of each."""

    loss: Loss
    row_count: int
    classes: pd.Index | None
    class_counts: np.ndarray

    def check_block(self, block: Block) -> None:
        """Raise if a block of other rows has a target for which the loss is not defined."""
        if self.classes is None:
            _check_numbers(self.loss, block)
        else:
            get_class_indices(self.classes, check_block_labels(block).keys[0].values, "y_val")

    def compute_class_weights(self, class_weight: Any) -> np.ndarray | None:
        if class_weight is None or self.classes is None:
            return None
        labels = self.classes.to_numpy()
        counts = self.class_counts.clip(1)  # An earlier fit's class may be absent.
        return compute_class_weight(class_weight, classes=labels, y=labels, sample_weight=counts)


def summarize_targets(
    loss: Loss, known_classes: pd.Index | None, rows: LazyRows
) -> Algorithm[TargetSummary]:
    """Check y in one pass. Its labels must be among `known_classes`, if that is given."""
    if loss != Loss.BINOMIAL:
        row_count, positive_count = (yield from rows.reduce(partial(_check_numbers, loss))).values
        if loss == Loss.POISSON and not positive_count:
            raise ValueError(f"{_REQUIREMENTS[loss]} All of y is 0.")
        return TargetSummary(loss, int(row_count), None, np.empty(0))
    summary: Any = yield from rows.reduce(count_class_rows)
    counts = summary.members[0].sort_by_label()
    if known_classes is None:
        check_classes(counts.labels, counts.weights)
        return TargetSummary(loss, counts.n_rows, counts.labels, counts.weights)
    indices = get_class_indices(known_classes, counts.labels.to_numpy(), "With warm_start=True, y")
    class_counts = np.bincount(indices, counts.weights, len(known_classes))
    return TargetSummary(loss, counts.n_rows, known_classes, class_counts)


@run_eagerly
def _check_numbers(loss: Loss, block: Block) -> ArraySum:
    """Raise for an invalid target. Return the row count, and whether any target is positive."""
    if not block.X.n_rows:
        return ArraySum(np.zeros(2))
    targets = block.targets.panels[0][:, 0]
    minimum, maximum = float(targets.min()), float(targets.max())
    if not np.isfinite([minimum, maximum]).all():
        replace(block, X=Columns((block.targets.panels[0][:, :0],))).check_finite()
    if (loss == Loss.POISSON and minimum < 0) or (loss == Loss.GAMMA and minimum <= 0):
        location = describe_partition(block.partition)
        raise ValueError(f"{_REQUIREMENTS[loss]} It has the value {minimum:g}{location}.")
    return ArraySum(np.array([block.X.n_rows, maximum > 0], np.float64))
