"""The distributions of the generalized linear models: target range, link and null model.

The loss of each row is computed in the kernels, under the names in `devices.kernel_api.glm`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.classification.labels import check_classes, get_label_indices
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.statistics.regression_errors import compute_r_squared
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, describe_partition
from dmlstats._summaries.core.group_codes import remap_codes
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.arrays import pack_arrays, prepare_reduction
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.deferred import assume, deliver_result
from dmlstats.devices.kernel_api.glm import (
    BINOMIAL,
    IDENTITY_LINK,
    LOG_LINK,
    MULTINOMIAL,
    Loss,
    Outcomes,
)


@dataclass(frozen=True)
class NullModel:
    """The model without features: an intercept and a mean curvature for each score.

    `score_scale` is the size of a significant change in a score. `encode_targets` gives a block the
    y and the weights that `loss` takes, whose sum is `weight`. Of any `classes`, the fit includes
    only those with `is_modeled`.
    """

    loss: Loss
    weight: float
    intercepts: np.ndarray
    curvatures: np.ndarray
    score_scale: float = 1.0
    encode_targets: Callable[[Block], Block] | None = None
    classes: pd.Index | None = None
    is_modeled: np.ndarray | None = None
    class_weights: np.ndarray | None = None


def get_outcomes(block: Block) -> Outcomes:
    """Return the target, offset and weights. The offset is any second column of `block.y`."""
    target, *offset = (panel[:, j] for panel in block.targets.panels for j in range(panel.shape[1]))
    return Outcomes(target, offset[0] if offset else None, block.weights)


@dataclass(frozen=True)
class CategoricalFamily:
    """The binomial or multinomial distribution, with the logit link."""

    class_weight: Mapping[Any, float] | str | None

    def summarize_targets(self, block: Block) -> GroupSums:
        key = block.keys[0]
        weights = block.device.sum_group_weights(key.codes, len(key.values), block.weights)
        return GroupSums(pd.Index(key.values, tupleize_cols=False), weights[:, None])

    def fit_null_model(self, summary: GroupSums, fit_intercept: bool) -> NullModel:
        summary = summary.sort_by_label()
        classes, class_weights = summary.groups, self._compute_class_weights(summary)
        weights = summary.weight if class_weights is None else summary.weight * class_weights
        if not weights.any():
            raise ValueError("class_weight gives every row a weight of zero.")
        check_classes(classes, weights)
        # The intercept of a class without any weight is −∞, and then its coefficients are 0.
        is_modeled = weights > 0 if fit_intercept else np.full(len(classes), True)
        priors = weights[is_modeled] if fit_intercept else np.ones(len(classes))
        priors = priors / priors.sum()
        logs, curvatures = np.log(priors), priors * (1 - priors)
        kind, intercepts = MULTINOMIAL, logs - logs.mean()
        if len(classes) == 2:
            kind, intercepts, curvatures = BINOMIAL, logs[1:] - logs[0], curvatures[:1]
        codes = np.maximum(is_modeled.cumsum() - 1, 0)
        encode = partial(_encode_classes, classes.to_numpy(), codes, class_weights)
        return NullModel(
            Loss(kind),
            float(weights.sum()),
            intercepts,
            curvatures,
            1.0,
            encode,
            classes,
            is_modeled,
            class_weights,
        )

    @ignore_fp_errors
    def _compute_class_weights(self, summary: GroupSums) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        weights, labels = summary.weight, summary.groups.tolist()
        if isinstance(self.class_weight, str):
            return np.where(weights > 0, weights.sum() / np.count_nonzero(weights) / weights, 0)
        unknown = [label for label in self.class_weight if label not in labels]
        missing = [label for label in labels if label not in self.class_weight]
        if unknown and missing:  # Either alone is valid, but both suggest a misspelled label.
            raise ValueError(
                f"The classes, {missing}, are not in class_weight, which has {unknown} instead."
            )
        return np.array([self.class_weight.get(label, 1) for label in labels], np.float64)


def _encode_classes(
    classes: np.ndarray, codes: np.ndarray, class_weights: np.ndarray | None, block: Block
) -> Block:
    """Return the block with each row's entry of `codes` as y, and `class_weights` applied."""
    key, device = block.keys[0], block.device
    is_identical = key.values.dtype == classes.dtype and np.array_equal(key.values, classes)
    indices = slice(None) if is_identical else get_label_indices(classes, key.values)
    if class_weights is not None:
        block = block.multiply_weights(device.to_device(class_weights[indices])[key.codes])
    y = Columns((remap_codes(key.codes, codes[indices], device)[:, None],))
    return replace(block, y=y, keys=())


@dataclass(frozen=True)
class TweedieFamily:
    """The distribution with a variance proportional to mean^`power`: log or identity link."""

    power: float
    has_log_link: bool

    _stored_fields: ClassVar = {"power": "power", "has_log_link": "has_log_link"}

    def summarize_targets(self, block: Block) -> ArraySum:
        """Return the weight, and the weight, sum and sum of squares of `_absorb_offset`'s y."""
        return _sum_chunk_terms(self._compute_target_terms, block)

    def _compute_target_terms(self, chunk: Block) -> tuple[Any, ...]:
        y, weights = self._absorb_offset(self._get_checked_outcomes(chunk))
        weighted = y if weights is None else y * weights
        sum_of_squares = 0 if self.has_log_link else (weighted * y).sum()
        weight = len(y) if weights is None else weights.sum()
        return chunk.sum_weights(), weight, weighted.sum(), sum_of_squares

    def fit_null_model(self, summary: ArraySum, fit_intercept: bool) -> NullModel:
        weight, adjusted_weight, total, sum_of_squares = summary.values
        mean = total / adjusted_weight
        if mean <= 0 and (self.has_log_link or self.power != 0) and fit_intercept:
            raise ValueError(
                f"The mean of the target y is {mean:g}, but this model's means are all positive."
            )
        loss = Loss(LOG_LINK if self.has_log_link else IDENTITY_LINK, self.power)
        if self.has_log_link:
            mean, score_scale = mean if fit_intercept else 1.0, 1.0
            score, curvature = np.log(mean), mean ** (2 - self.power) * adjusted_weight / weight
        else:
            score, curvature = mean * fit_intercept, mean**-self.power if mean > 0 else 1.0
            variance = max(sum_of_squares / adjusted_weight - mean**2, 1e-12 * mean**2)
            score_scale = np.sqrt(variance) or 1.0
        return NullModel(loss, weight, np.array([score]), np.array([curvature]), score_scale)

    def apply_inverse_link(self, scores: Array) -> Array:
        """Return the means. This overwrites `scores`."""
        return np.exp(scores, out=scores) if self.has_log_link else scores

    def compute_d_squared(self, predict: Affine, rows: LazyRows) -> Algorithm[float]:
        """Return D², relative to the best constant score plus any offset, from one pass."""
        # By Bregman's identity, the deviance about the mean follows from that about any constant.
        constant = self.apply_inverse_link(predict.bias.copy())[0]
        constant = constant if self.power == 0 or constant > 0 else np.float64(1)
        compute_terms = partial(self._compute_deviance_terms, predict, float(constant))
        sums = yield from rows.reduce(partial(_sum_chunk_terms, compute_terms))
        deviance, constant_deviance, weight, total = sums.values
        mean_deviance = self._compute_half_deviance(np.array(total / weight), constant)
        null_deviance = constant_deviance - weight * mean_deviance
        is_resolved = null_deviance > 1e-12 * constant_deviance
        return float(compute_r_squared(deviance, null_deviance * is_resolved))

    @ignore_fp_errors
    def _compute_half_deviance(self, y: Array, mean: Array) -> Array:
        power = self.power
        if power == 0:
            return (y - mean) ** 2 / 2
        if power == 1:
            return y * np.log((y + (y == 0)) / mean) - y + mean
        if power == 2:
            return np.log(mean / y) + y / mean - 1
        saturated = np.maximum(y, 0) ** (2 - power) / ((1 - power) * (2 - power))
        return saturated + mean ** (1 - power) * (mean / (2 - power) - y / (1 - power))

    def _compute_deviance_terms(
        self, predict: Affine, constant: float, chunk: Block
    ) -> tuple[Any, ...]:
        def sum_weighted(values: Array, weights: Array | None) -> Array:
            return (values if weights is None else values * weights).sum()

        outcomes, scores = self._get_checked_outcomes(chunk), predict.evaluate(chunk)[:, 0]
        means = self.apply_inverse_link(
            scores if outcomes.offset is None else scores + outcomes.offset
        )
        if self.power != 0 and not assume(~(means.min() <= 0)):
            raise ValueError(
                f"Some predictions are not positive{describe_partition(chunk.partition)}, so they "
                f"have no deviance with power={self.power:g}."
            )
        y, weights = self._absorb_offset(outcomes)
        return (
            sum_weighted(self._compute_half_deviance(outcomes.target, means), chunk.weights),
            sum_weighted(self._compute_half_deviance(y, constant), weights),
            len(y) if weights is None else weights.sum(),
            sum_weighted(y, weights),
        )

    def _absorb_offset(self, outcomes: Outcomes) -> tuple[Array, Array | None]:
        """Return a y and weights whose null model without an offset equals that of `outcomes`.

        With the identity link they exist only for power 0. For other powers the offset is ignored.
        """
        y, offset, weights = outcomes
        if offset is None or not (self.has_log_link or self.power == 0):
            return y, weights
        if not self.has_log_link:
            return y - offset, weights
        exposure = np.exp(offset.astype(np.float64))
        return y / exposure, exposure ** (2 - self.power) * (1 if weights is None else weights)

    def _get_checked_outcomes(self, block: Block) -> Outcomes:
        """Return the outcomes with a float64 target. Raise `ValueError` if it is out of range."""
        outcomes = get_outcomes(block)
        y = prepare_reduction(outcomes.target)
        minimum = y.min() if self.power > 0 else np.float64(0)
        if not assume(~(minimum <= 0 if self.power >= 2 else minimum < 0)):
            block.check_finite()
            raise ValueError(
                f"Some value(s) of y are out of the valid range of the loss: "
                f"{block.origins[1].describe(0, 1)} holds {float(minimum):g}"
                f"{describe_partition(block.partition)}, but must be "
                f"{'positive' if self.power >= 2 else 'at least 0'} with power={self.power:g}."
            )
        return outcomes._replace(target=y)


@ignore_fp_errors
def _sum_chunk_terms(compute_terms: Callable[[Block], tuple[Any, ...]], block: Block) -> ArraySum:
    """Sum four terms over cache-sized chunks. Raise `ValueError` if a sum is not finite."""
    sums = block.allocate_result(4)
    for chunk in split_into_cache_sized_chunks(block, 1, 2**16):
        sums += deliver_result(pack_arrays(compute_terms(chunk)))
    if not assume(np.isfinite(sums)):
        replace(block, y=Columns(block.targets.panels[:1])).check_finite()
        raise ValueError(
            "The target, the offset or the predictions overflow"
            f"{describe_partition(block.partition)}. With link='log', offset must be the logarithm "
            "of the exposure."
        )
    return ArraySum(sums)
