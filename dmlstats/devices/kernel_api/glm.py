"""The kernel interface for generalized linear models: a loss and its gradient, in one read."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.arrays import colocate
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.deferred import deliver_result

# In the order of `Kind` in kernels/glm.cu. The last two are Tweedie's losses, by their link.
BINOMIAL, MULTINOMIAL, LOG_LINK, IDENTITY_LINK = range(4)


class Loss(NamedTuple):
    """A negative log-likelihood, up to a constant, as a function of a row's scores.

    Its curvature is the second derivative if that is never negative. Otherwise, or with
    `expected`, it is the expectation of the second derivative (the Fisher information).
    """

    kind: int
    power: float = 0.0
    expected: bool = False

    @property
    def is_observed(self) -> bool:
        return self.kind == LOG_LINK and 1 <= self.power <= 2 and not self.expected


class Outcomes(NamedTuple):
    """For each row: its target value or class index, the offset of its score, and its weight."""

    target: Array
    offset: Array | None
    weights: Array | None


class GlmKernels(ABC):
    """A base of `Device`."""

    def compute_glm_sums(
        self: Any,
        columns: Columns,
        shift: np.ndarray,
        terms: np.ndarray,
        dtype: np.dtype,
        loss: Loss,
        outcomes: Outcomes,
        curvatures: Array | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sums of the loss and the squared Pearson residuals, and the gradient.

        The scores are `[table − shift, 1] @ terms.T`. Products are computed in at least the
        precision of `dtype`, and all else in float64. The Pearson sum is valid only for a Tweedie
        loss with `expected`. A score outside the loss's domain makes the loss infinite.

        `curvatures` is float64, in F order and of the scores' shape. It receives each row's weight
        times its curvature or, for the multinomial, `sqrt(weight)` times the probabilities.
        """
        if self._can_fuse_glm(columns, len(terms)):
            return self._compute_fused_glm_sums(
                columns, shift, terms, dtype, loss, outcomes, curvatures
            )
        scores = self.allocate((columns.n_rows, len(terms)), np.float64, "F")
        self.apply_affine(columns, shift, terms[:, :-1].T, terms[:, -1], scores)
        totals = self._differentiate_loss(scores, loss, outcomes, curvatures)
        gradient = self.multiply_transposed(columns, shift, scores).T
        return totals, np.column_stack(colocate(gradient, deliver_result(scores.sum(axis=0))))

    @abstractmethod
    def _can_fuse_glm(self, columns: Columns, score_count: int) -> bool:
        """Return whether `_compute_fused_glm_sums` supports this table."""

    @abstractmethod
    def _compute_fused_glm_sums(
        self,
        columns: Columns,
        shift: np.ndarray,
        terms: np.ndarray,
        dtype: np.dtype,
        loss: Loss,
        outcomes: Outcomes,
        curvatures: Array | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do `compute_glm_sums` in one read."""

    @abstractmethod
    def _differentiate_loss(
        self, scores: Array, loss: Loss, outcomes: Outcomes, curvatures: Array | None
    ) -> np.ndarray:
        """Replace scores by the weighted loss's derivatives, and return the two sums."""
