"""The held-out predictions of a penalty search, gathered for a scorer that needs all of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.direct.solver_selection import count_rows
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.rows.knn_candidates import GatheredRows
from dmlstats.devices.columns import Array, Columns

# Takes the predictions and the targets, with a column for each target, and the weights.
type PredictionScorer = Callable[[np.ndarray, np.ndarray, np.ndarray], float]


@dataclass(frozen=True)
class HeldOutPredictions:
    """`predictions` has the shape (rows, targets, alphas), and `targets` its first two axes."""

    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def compute_scores(self, scorer: PredictionScorer, per_target: bool) -> np.ndarray:
        """Return a row for each alpha, with the score of each target or one for all of them."""
        _, target_count, alpha_count = self.predictions.shape
        groups = [slice(k, k + 1) for k in range(target_count)] if per_target else [slice(None)]
        return np.array([
            [scorer(self.predictions[:, k, i], self.targets[:, k], self.weights) for k in groups]
            for i in range(alpha_count)
        ])  # fmt: skip

    def compute_squared_errors(self) -> np.ndarray:
        return self.weights[:, None, None] * (self.predictions - self.targets[..., None]) ** 2


def check_predictions_fit(rows: LazyRows, alpha_count: int) -> Algorithm[None]:
    """Raise if the predictions for all rows, in blocks and concatenated, exceed the memory."""
    row_count = (yield from count_rows(rows)).n_rows or 0
    check_memory_limit(
        2 * 8 * row_count * (rows.n_targets * (alpha_count + 1) + 2),
        f"Gathering the predictions of {row_count:,} rows for {alpha_count} alphas",
        "Use the default scoring with store_cv_results=False, or tune alpha with GridSearchCV.",
    )


def gather_predictions(
    rows: LazyRows, predict: Callable[[Block], Array]
) -> Algorithm[HeldOutPredictions]:
    """`predict` returns a column for each alpha and target, in which the target varies fastest."""
    gathered = yield from rows.with_partition_indices().reduce(partial(_gather_block, predict))
    payload = gathered.concat_payload()[0]
    points = gathered.concat_points()
    predictions = points[:, :-1].reshape(len(points), -1, rows.n_targets).transpose(0, 2, 1)
    return HeldOutPredictions(predictions, payload[:, 1:], points[:, -1])


def _gather_block(predict: Callable[[Block], Array], block: Block) -> GatheredRows:
    # The weights travel as a column, because `GatheredRows` leaves out the rows of weight 0.
    weights = block.device.to_device(block.download_weights(slice(None), block.X.n_rows))
    columns = Columns((predict(block), weights[:, None]))
    return GatheredRows.from_block(replace(block, X=columns, weights=None))
