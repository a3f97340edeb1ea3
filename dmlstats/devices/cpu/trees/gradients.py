"""The quantized gradients of the losses, and the digit sums that select a leaf's quantile."""

from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import (
    kernel,
    nonallocating_kernel,
    strict_lazy_subroutine,
    strict_subroutine,
    subroutine,
)
from dmlstats.devices.cpu.codegen.simd import cast_pointer
from dmlstats.devices.cpu.codegen.vector_math import exponentiate, take_logarithms
from dmlstats.devices.cpu.threads import run_on_threads
from dmlstats.devices.cpu.trees.row_index import STRIPE_ROWS
from dmlstats.devices.kernel_api.trees import DIGIT_COUNT, Loss, Objective, Shard

_TILE_ROWS = 256
_MIN_ROWS_PER_THREAD = 2**15
_LOW_32_BITS = np.uint64(2**32 - 1)
_SIGN_BIT = np.uint64(2**63)


def compute_gradients(
    shard: Shard, objective: Objective, scales: np.ndarray, thread_count: int
) -> np.ndarray:
    thread_count = min(thread_count, 1 + shard["scores"].size // _MIN_ROWS_PER_THREAD)

    def run_thread(thread: int, thread_count: int) -> np.ndarray:
        sums = np.zeros((len(scales), 2))
        # A row for each output's gradient and Hessian, and then one for the loss.
        tile = np.zeros((2 * len(shard["scores"]) + 1, _TILE_ROWS))
        _compute_range(
            thread, thread_count, shard["scores"], shard["targets"], shard["weights"],
            shard["is_validation"], shard["row_keys"], int(objective.loss), objective.quantile,
            objective.sample_seed, objective.sample_threshold, scales, shard["gradients"], sums,
            tile, np.ones((4, _TILE_ROWS)), np.zeros((2, _TILE_ROWS)),
        )  # fmt: skip
        return sums

    sums = run_on_threads(run_thread, thread_count)
    return sum(sums[1:], sums[0])


@nonallocating_kernel
def _compute_range(
    thread: int,
    thread_count: int,
    scores: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    is_validation: np.ndarray,
    row_keys: np.ndarray,
    loss: int,
    quantile: float,
    sample_seed: int,
    sample_threshold: int,
    scales: np.ndarray,
    gradients: np.ndarray,
    sums: np.ndarray,
    tile: np.ndarray,
    factors: np.ndarray,
    scratch: np.ndarray,
) -> None:
    output_count, row_count = scores.shape
    training, validation, sampled, tile_weights = factors[0], factors[1], factors[2], factors[3]
    stop = row_count * (thread + 1) // thread_count
    for start in range(row_count * thread // thread_count, stop, _TILE_ROWS):
        length = min(_TILE_ROWS, stop - start)
        y, flags = targets[start : start + length], is_validation[start:]
        if loss == Loss.MULTINOMIAL.value:
            _differentiate_softmax(scores, start, y, tile, scratch)
        else:
            _differentiate(loss, quantile, scores[0, start:], y, tile, scratch)
        if len(weights):
            tile_weights = weights[start:]
        for r in range(length):
            validation[r] = tile_weights[r] if flags[r] else 0.0
            sampled[r] = training[r] = 0.0 if flags[r] else tile_weights[r]
        if len(row_keys):
            keys = row_keys[start:]
            for r in range(length):
                is_sampled = _hash_key(np.uint64(keys[r] ^ sample_seed)) < sample_threshold
                sampled[r] = training[r] if is_sampled else 0.0
        for k in range(output_count):
            out = cast_pointer(
                np.int64(gradients.ctypes.data) + 8 * (k * row_count + start), np.float32
            )
            _quantize_pairs(tile, 2 * k, sampled, length, scales, out, sums)
        for side in range(2):
            channel = 2 * output_count + side
            _sum_losses(tile[-1], factors[side], length, scales[channel], sums[channel])
        sampled_count = 0
        for r in range(length):
            sampled_count += sampled[r] > 0
        sums[-1, 0] += sampled_count
        sums[-1, 1] += sampled_count


@subroutine
def _hash_key(key: np.uint64) -> np.int64:
    """Do `hash_keys` for one key."""
    key = (key ^ key >> np.uint64(16)) * np.uint64(0x85EBCA6B) & _LOW_32_BITS
    key = (key ^ key >> np.uint64(13)) * np.uint64(0xC2B2AE35) & _LOW_32_BITS
    return np.int64(key ^ key >> np.uint64(16))


@strict_subroutine
def _scale_value(value: float, weight: float, scale: float) -> float:
    return value * weight * scale if weight > 0 else 0.0


@subroutine
def _quantize_pairs(
    tile: np.ndarray,
    channel: int,
    weights: np.ndarray,
    length: int,
    scales: np.ndarray,
    out: Any,
    sums: np.ndarray,
) -> None:
    """Quantize one output. The sums are of integers, so vectors may reorder them."""
    gradients, hessians = tile[channel], tile[channel + 1]
    gradient_scale, hessian_scale = scales[channel], scales[channel + 1]
    gradient_sum = gradient_bound = hessian_sum = hessian_bound = 0.0
    for r in range(length):
        gradient = _scale_value(gradients[r], weights[r], gradient_scale)
        hessian = _scale_value(hessians[r], weights[r], hessian_scale)
        gradient_bound += np.ceil(abs(gradient))
        hessian_bound += np.ceil(hessian)
        rounded_gradient = np.rint(np.float32(gradient))
        rounded_hessian = np.rint(np.float32(hessian))
        gradient_sum += rounded_gradient
        hessian_sum += rounded_hessian
        out[2 * r] = rounded_gradient
        out[2 * r + 1] = rounded_hessian if weights[r] > 0 else np.float32(-1)
    sums[channel, 0] += gradient_sum
    sums[channel, 1] += gradient_bound
    sums[channel + 1, 0] += hessian_sum
    sums[channel + 1, 1] += hessian_bound


@subroutine
def _sum_losses(
    losses: np.ndarray, weights: np.ndarray, length: int, scale: float, sums: np.ndarray
) -> None:
    total = bound = 0.0
    for r in range(length):
        loss = _scale_value(losses[r], weights[r], scale)
        total += np.rint(loss)
        bound += np.ceil(abs(loss))
    sums[0] += total
    sums[1] += bound


# exp and log run on whole tiles. The scalar code after a vector loop might round differently, and
# which rows it got would depend on the partitions.
@strict_lazy_subroutine
def _differentiate(
    loss: int,
    quantile: float,
    scores: np.ndarray,
    y: np.ndarray,
    tile: np.ndarray,
    scratch: np.ndarray,
) -> None:
    gradients, hessians, losses, powers = tile[0], tile[1], tile[2], scratch[0]
    if loss == Loss.SQUARED_ERROR.value:
        for r in range(len(y)):
            residual = scores[r] - y[r]
            gradients[r], hessians[r], losses[r] = residual, 1.0, 0.5 * residual * residual
    elif loss <= Loss.QUANTILE.value:
        above, below = (1 - quantile, -quantile) if loss == Loss.QUANTILE.value else (1.0, -1.0)
        for r in range(len(y)):
            gradient = above if scores[r] > y[r] else below
            gradients[r], hessians[r], losses[r] = gradient, 1.0, gradient * (scores[r] - y[r])
    elif loss == Loss.POISSON.value:
        for r in range(len(y)):
            powers[r] = scores[r]
        exponentiate(powers)
        for r in range(len(y)):
            gradients[r], hessians[r] = powers[r] - y[r], powers[r]
            losses[r] = powers[r] - y[r] * scores[r]
    elif loss == Loss.GAMMA.value:
        for r in range(len(y)):
            powers[r] = -scores[r]
        exponentiate(powers)
        for r in range(len(y)):
            ratio = y[r] * powers[r]
            gradients[r], hessians[r], losses[r] = 1 - ratio, ratio, scores[r] + ratio
    else:
        logarithms = scratch[1]
        for r in range(len(y)):
            powers[r] = -abs(scores[r])
        exponentiate(powers)
        for r in range(_TILE_ROWS):
            logarithms[r] = 1 + powers[r]
        take_logarithms(logarithms)
        for r in range(len(y)):
            # The probabilities of the more and of the less likely class, without cancellation.
            larger = 1 / (1 + powers[r])
            smaller, sign = powers[r] * larger, 1 - 2 * y[r]
            is_wrong = scores[r] * sign > 0
            gradients[r], hessians[r] = sign * (larger if is_wrong else smaller), larger * smaller
            losses[r] = logarithms[r] + (abs(scores[r]) if is_wrong else 0.0)


@strict_lazy_subroutine
def _differentiate_softmax(
    scores: np.ndarray, start: int, y: np.ndarray, tile: np.ndarray, scratch: np.ndarray
) -> None:
    maxima, totals, losses = scratch[0], scratch[1], tile[-1]
    for r in range(_TILE_ROWS):
        maxima[r], totals[r] = -np.inf, 0.0
    for k in range(len(scores)):
        class_scores = scores[k, start:]
        for r in range(len(y)):
            maxima[r] = class_scores[r] if class_scores[r] > maxima[r] else maxima[r]
    for k in range(len(scores)):
        class_scores, powers = scores[k, start:], tile[2 * k]
        for r in range(len(y)):
            powers[r] = class_scores[r] - maxima[r]
            losses[r] = -powers[r] if y[r] == k else losses[r]
        exponentiate(powers)
        for r in range(_TILE_ROWS):
            totals[r] += powers[r]
    for k in range(len(scores)):
        gradients, hessians = tile[2 * k], tile[2 * k + 1]
        for r in range(len(y)):
            probability = gradients[r] / totals[r]
            gradients[r] = probability - (1.0 if y[r] == k else 0.0)
            hessians[r] = probability * (1 - probability)
    take_logarithms(totals)
    for r in range(len(y)):
        losses[r] += totals[r]


def sum_residual_digits(
    shard: Shard,
    node_indices: np.ndarray,
    leaves: np.ndarray,
    prefixes: np.ndarray,
    shift: int,
    thread_count: int,
) -> np.ndarray:
    segments = shard["segments"]
    sums = run_on_threads(
        _sum_stripe_digits, min(thread_count, segments.shape[1]), shard["scores"][0],
        shard["targets"], shard["gradients"][0], shard["rows"], segments, node_indices, leaves,
        prefixes, np.uint64(shift),
    )  # fmt: skip
    return sum(sums[1:], sums[0])


@kernel
def _sum_stripe_digits(
    thread: int,
    thread_count: int,
    scores: np.ndarray,
    targets: np.ndarray,
    gradients: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    node_indices: np.ndarray,
    leaves: np.ndarray,
    prefixes: np.ndarray,
    shift: np.uint64,
) -> np.ndarray:
    sums = np.zeros((len(prefixes), 2, DIGIT_COUNT))
    residuals = np.empty(min(len(rows), STRIPE_ROWS))
    keys = residuals.view(np.uint64)
    for stripe in range(thread, segments.shape[1], thread_count):
        first = stripe * STRIPE_ROWS
        y, stripe_scores = targets[first : first + STRIPE_ROWS], scores[first:]
        stripe_rows, stripe_gradients = rows[first:], gradients[first:]
        for r in range(len(y)):
            residuals[r] = y[r] - stripe_scores[r]
        for r in range(len(y)):
            keys[r] = (~keys[r] if keys[r] > _SIGN_BIT else keys[r] | _SIGN_BIT) >> shift
        for i, node in enumerate(node_indices):
            leaf, start, stop = leaves[i], segments[node, stripe, 0], segments[node, stripe, 1]
            lows = prefixes[leaf, 0] << np.uint64(8), prefixes[leaf, 1] << np.uint64(8)
            for position in range(np.uint64(start), np.uint64(stop)):
                row = stripe_rows[position]
                for j in range(2):
                    digit = keys[row] - lows[j]
                    if digit < np.uint64(DIGIT_COUNT):
                        sums[leaf, j, digit] += max(stripe_gradients[row, 1], 0.0)
    return sums
