"""Gradients, losses, baselines and leaf quantiles over all ranks, from sums of integers."""

from collections.abc import Callable
from functools import partial
from math import frexp
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.rank_program import RankContext
from dmlstats._solvers.trees.grower import GrownTree
from dmlstats._solvers.trees.training_table import TrainingTable
from dmlstats.devices.arrays import get_namespace
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.trees import (
    DIGIT_COUNT,
    GRADIENT_BITS,
    HESSIAN_BITS,
    NODE,
    Loss,
    Objective,
    Shard,
)

# Scales are powers of 2 to this, so that they rarely change from one iteration to the next.
_EXPONENT_STEP = 4
_MAX_EXPONENT = 1000
# The step after a sum so large that it is inexact, and so depends on the order of its terms.
_OVERFLOW_STEP, _EXACT_BITS = 24, 53
# Smaller steps, and all steps on smaller tables, are those of scikit-learn.
_MIN_STEP_LIMIT, _MAX_ROWS_WITHOUT_STEP_LIMIT = 3.0, 10_000
_EPSILON = float(np.finfo(np.float64).eps)


class GradientSums(NamedTuple):
    """For each output, the quantized `sums` of a root node, and the `units` of the first two."""

    sums: np.ndarray
    units: np.ndarray
    training_loss: float
    validation_loss: float


class DistributedObjective:
    """Computes a loss and its derivatives on every rank's table. All ranks make the same calls."""

    def __init__(
        self, context: RankContext, table: TrainingTable, objective: Objective, output_count: int
    ) -> None:
        self._context, self._table, self._objective = context, table, objective
        self._output_count = output_count
        self._max_bits = np.array(
            [GRADIENT_BITS, HESSIAN_BITS] * output_count + [GRADIENT_BITS] * 2
        )
        # Any start leads to the same exponents. This one is near them for values of about 1.
        estimate = self._max_bits - table.row_count.bit_length()
        self.exponents = estimate // _EXPONENT_STEP * _EXPONENT_STEP
        is_weighted = any([len(shard["weights"]) for shard in table.shards])  # noqa: C419
        self._is_weighted = any(context.allgather(is_weighted))
        self.training_weight, self.validation_weight = self._sum_groups(
            lambda shard: (shard["is_validation"], _get_weights(shard)), 2
        )

    @property
    def uses_quantiles(self) -> bool:
        """Whether the loss has no curvature, so that a leaf gets a quantile of its residuals."""
        return self._objective.loss in (Loss.ABSOLUTE_ERROR, Loss.QUANTILE)

    def shrink_steps(self, newton_steps: np.ndarray, learning_rate: float) -> np.ndarray:
        """Return what each leaf adds to its rows' scores. The conversion is monotonic.

        On a log scale, a Newton step of s overshoots the leaf's optimum, which is near log(1 + s).
        For a rare class s is in the thousands, and later trees cannot undo it.
        """
        steps = newton_steps * learning_rate
        is_linear = self.uses_quantiles or self._objective.loss == Loss.SQUARED_ERROR
        if is_linear or self._table.row_count <= _MAX_ROWS_WITHOUT_STEP_LIMIT:
            return steps
        limits = np.log1p(abs(newton_steps)).clip(_MIN_STEP_LIMIT)
        return steps.clip(-limits, limits)

    def compute_gradients(self, sample_seed: int | None = None) -> GradientSums:
        """Store each row's derivatives, with as many bits as their exact sums allow.

        The scale thus follows the sum of the magnitudes, not their maximum, and one extreme row
        takes few bits from the others. Without `sample_seed`, no training row is left out.
        """
        table, context = self._table, self._context
        objective = self._objective._replace(sample_seed=sample_seed or 0)
        objective = objective._replace(sample_threshold=2**32) if sample_seed is None else objective
        has_overflowed = np.zeros(len(self.exponents), bool)
        while True:
            scales = np.append(np.ldexp(1.0, self.exponents), 1)
            terms = [
                table.device.compute_gradients(shard, objective, scales, context.thread_count)
                for shard in table.shards
            ]
            sums = self._reduce_to_host(terms, (len(scales), 2))
            steps = self._find_exponent_steps(sums[:-1, 1])
            # Rounding can make a sum too large at one exponent, and too small at the next.
            steps[has_overflowed & (steps == _EXPONENT_STEP)] = 0
            if not steps.any():
                break
            has_overflowed = steps == -_EXPONENT_STEP
            self.exponents = self.exponents + steps
        units = 1 / scales
        root_sums = np.full((self._output_count, 3), sums[-1, 0])
        root_sums[:, :2] = sums[:-3, 0].reshape(-1, 2)
        training_loss, validation_loss = (sums[-3:-1, 0] * units[-3:-1]).tolist()
        return GradientSums(
            root_sums,
            units[:-3].reshape(-1, 2),
            training_loss / self.training_weight,
            validation_loss / (self.validation_weight or 1),
        )

    def _find_exponent_steps(self, magnitudes: np.ndarray) -> np.ndarray:
        """Return the changes after which the sums of magnitudes have nearly `_max_bits` bits."""
        # The factor allows for the rounding of each term to float32.
        bit_counts = np.frexp(magnitudes * (1 + 2**-20))[1]
        steps = (self._max_bits - bit_counts) // _EXPONENT_STEP * _EXPONENT_STEP
        steps[~(magnitudes < 2.0**_EXACT_BITS)] = -_OVERFLOW_STEP
        steps[magnitudes == 0] = 0
        if (self.exponents + steps < -_MAX_EXPONENT).any():
            raise ValueError(
                "The loss or its gradients are too large for float64. Rescale y and "
                "sample_weight, or reduce learning_rate."
            )
        return np.minimum(steps, _MAX_EXPONENT - self.exponents)

    def _reduce_to_host(self, terms: list[Array], shape: tuple[int, ...]) -> np.ndarray:
        total = self._context.allreduce(sum(terms[1:], terms[0]) if terms else np.zeros(shape))
        return total if isinstance(total, np.ndarray) else self._table.device.to_host(total)

    def compute_baseline(self) -> np.ndarray:
        """Return the constant scores with the least loss. All scores must be 0."""
        loss, count = self._objective.loss, max(self._output_count, 2)
        if self.uses_quantiles:
            root, zero = np.zeros(1, NODE), np.zeros(1, np.int32)
            root["sums"] = (gradients := self.compute_gradients()).sums
            for shard in self._table.shards:
                self._table.device.reset_rows(shard)
            return self.compute_leaf_quantiles(GrownTree(root, zero, zero), gradients.units[0, 1])
        if loss in (Loss.BINOMIAL, Loss.MULTINOMIAL):
            weights = self._sum_groups(partial(_get_class_terms, count), count + 1)[:-1]
            margin = _EPSILON * (10 if loss == Loss.BINOMIAL else 1)
            logs = np.log((weights / weights.sum()).clip(margin, 1 - margin))
            return np.diff(logs) if loss == Loss.BINOMIAL else logs - logs.mean()
        mean = self._sum_groups(_get_target_terms, 2)[:1] / self.training_weight
        return (
            mean
            if loss == Loss.SQUARED_ERROR
            else np.log(mean if mean > 0 else mean + 10 * _EPSILON)
        )

    def _sum_groups(
        self, get_terms: Callable[[Shard], tuple[Array, Array | None]], group_count: int
    ) -> np.ndarray:
        """Sum values by their group, to about 2⁻⁶⁰ of the largest, whatever the rows' order.

        `get_terms` returns a shard's groups, and its values or None for ones. Each value is divided
        into digits of so few bits that their sums are exact.
        """
        table, context = self._table, self._context
        largest = 0.0
        for shard in table.shards:
            values = get_terms(shard)[1]
            largest = max(largest, 1.0 if values is None else float(abs(values).max()))
        digit_bits = _EXACT_BITS - 1 - table.row_count.bit_length()
        exponent = digit_bits - frexp(max(context.allgather(largest)))[1]
        exponents = np.minimum(exponent + np.arange(0, 60, digit_bits), _MAX_EXPONENT)
        sums = np.zeros((len(exponents), group_count))
        for shard in table.shards:
            groups, values = get_terms(shard)
            sum_digits = partial(
                table.device.sum_group_weights, groups.astype(np.int64), group_count
            )
            if values is None:
                sums[0] += np.ldexp(sum_digits(None), exponents[0])
                continue
            for position, scale in enumerate(np.ldexp(1.0, exponents).tolist()):
                digits = np.floor(values * scale + 0.5)
                sums[position] += sum_digits(digits)
                values = values - digits / scale
        return np.ldexp(context.allreduce(sums), -exponents[:, None]).sum(axis=0)

    def compute_leaf_quantiles(self, tree: GrownTree, hessian_unit: float) -> np.ndarray:
        """Return each leaf's exact quantile of its residuals, by radix selection on their bits.

        Without weights it interpolates between two rows. With weights, which the Hessians are, it
        is the least residual at which their cumulative sum reaches the quantile.
        """
        table, context, objective = self._table, self._context, self._objective
        quantile = objective.quantile if objective.loss == Loss.QUANTILE else 0.5
        _, totals, counts = tree.nodes["sums"].T
        positions = quantile * (counts - 1).clip(0)
        remaining = (np.column_stack([np.floor(positions), np.ceil(positions)]) + 1) / hessian_unit
        if self._is_weighted:
            remaining = np.ceil(quantile * totals).clip(1).repeat(2).reshape(-1, 2)
        keys = np.zeros(remaining.shape, np.uint64)
        for shift in range(56, -1, -8):
            terms = [
                table.device.sum_residual_digits(
                    shard, tree.terminals, tree.leaves, keys, shift, context.thread_count
                )
                for shard in table.shards
            ]
            sums = self._reduce_to_host(terms, (*keys.shape, DIGIT_COUNT))
            is_below = sums.cumsum(axis=2) < remaining[..., None]
            remaining -= (sums * is_below).sum(axis=2)
            keys = keys << np.uint64(8) | is_below.sum(axis=2).astype(np.uint8)
        sign_bit = np.uint64(2**63)
        residuals = np.where(keys & sign_bit, keys ^ sign_bit, ~keys).view(np.float64)
        is_filled_leaf = (tree.nodes["left"] == 0) & (totals > 0)
        lower, upper = np.where(is_filled_leaf[:, None], residuals, 0).T
        return lower + (upper - lower) * (positions % 1)


def _get_weights(shard: Shard) -> Array | None:
    return shard["weights"] if len(shard["weights"]) else None


def _get_class_terms(class_count: int, shard: Shard) -> tuple[Array, Array | None]:
    """Return the class of each training row, or `class_count`, and the rows' weights."""
    xp = get_namespace(shard["targets"])
    return xp.where(shard["is_validation"], class_count, shard["targets"]), _get_weights(shard)


def _get_target_terms(shard: Shard) -> tuple[Array, Array]:
    weights, targets = _get_weights(shard), shard["targets"]
    return shard["is_validation"], targets if weights is None else targets * weights
