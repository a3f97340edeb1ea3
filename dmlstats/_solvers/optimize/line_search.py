"""The rules of the backtracking line searches, and the result of a minimization."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# Armijo's constant: a step must achieve this fraction of its predicted decrease.
SUFFICIENT_DECREASE = 1e-4


@dataclass(frozen=True)
class Solution:
    """The last iterate `x`, and why the minimization ended.

    `is_unbounded` means that the objective keeps decreasing as x grows. `is_collinear` means that
    it decreases along a combination of features whose curvature the Hessian cannot resolve.
    """

    x: np.ndarray
    n_iter: int
    converged: bool
    is_unbounded: bool = False
    is_collinear: bool = False


# Receives each iterate that another iteration would follow, and returns whether to stop there.
type IterationCallback = Callable[[Solution], bool]


def compute_backtracking_factor(change: float, predicted_decrease: float, minimum: float) -> float:
    """Return the factor in [`minimum`, 0.5] by which to shorten a step that was rejected.

    It minimizes the parabola with the step's initial slope and its `change` in the objective.
    """
    if not -predicted_decrease < change < np.inf:
        return 0.1
    return min(max(predicted_decrease / (2 * (change + predicted_decrease)), minimum), 0.5)


def step_to_first_zero(x: np.ndarray, step: np.ndarray, signs: np.ndarray) -> int | None:
    """Move `x` along `step` in place, until an entry with a nonzero entry in `signs` reaches zero.

    Return that entry's flat index, or None if the full step has been taken.
    """
    crossing = np.flatnonzero(signs * (x + step) < 0)
    lengths = -x.flat[crossing] / step.flat[crossing]
    x += lengths.min(initial=1) * step
    if not len(crossing):
        return None
    x.flat[blocking := crossing[lengths.argmin()]] = 0
    return int(blocking)
