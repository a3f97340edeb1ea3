"""The centered product of each feature with one target: one column of a Gram matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.deferred import run_eagerly


@dataclass(frozen=True)
class TargetProducts(NonAdditiveSummary):
    """The `moments` of the features and the target, and each Σw(x − mean x)(y − mean y)."""

    moments: Moments
    products: np.ndarray

    @classmethod
    @run_eagerly
    def from_block(cls, block: Block) -> Self:
        """Summarize a block, and raise for NaN, infinity and overflow."""
        moments = Moments.from_finite_block(block)
        if not moments.weight_sum[-1]:
            return cls(moments, np.zeros(block.X.n_columns))
        factors = block.device.allocate((block.X.n_rows, 1), np.float64)
        origin, offset = moments.origin[-1:], moments.offset[-1:]
        block.device.apply_affine(block.targets, origin, np.ones(1), -offset, factors)
        if block.weights is not None:
            factors *= block.weights[:, None]
        # The factors sum to 0, so the shift of the features does not change the products.
        products = block.device.multiply_transposed(block.X, moments.origin[:-1], factors)
        return cls(moments, products[:, 0])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        moments = Moments.merge([summary.moments for summary in summaries])
        products = np.zeros_like(summaries[0].products)
        for summary in summaries:
            correction = summary.moments.compute_gram_correction(moments)
            products += summary.products + correction[:-1] * correction[-1]
        return cls(moments, products)
