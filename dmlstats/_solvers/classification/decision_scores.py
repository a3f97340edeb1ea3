"""Predictions and probabilities from a model's decision scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlstats._solvers.classification.labels import summarize_agreement
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.columns import Array
from dmlstats.devices.kernel_api.linalg import ScoreOutput

# The scores of one chunk of rows should stay in the CPU cache.
_MAX_CHUNK_SCORES = 2**18


@dataclass(frozen=True)
class ClassScores:
    """`write(block, out)` gives each class's log-probability, up to a constant for each row.

    An `Affine` with one output gives the log-odds of the second of two classes instead.
    `write` needs a contiguous float64 `out` in F order. The methods accept any type and layout.
    """

    write: Callable[[Block, Array], None]
    classes: np.ndarray

    def write_best_class(self, block: Block, out: Array) -> None:
        """Write the index of the class with the highest score, or the first of several."""
        self.write_output(ScoreOutput.BEST_CLASS, block, out)

    def summarize_agreement(self, block: Block) -> GroupSums:
        """Compare the predictions with the block's key."""
        codes = block.device.allocate((block.X.n_rows, 1), np.intp)
        self.write_best_class(block, codes)
        predicted = Keys(codes[:, 0], self.classes, "the predictions")
        return summarize_agreement(replace(block, keys=(*block.keys, predicted)))

    def write_output(self, output: ScoreOutput, block: Block, out: Array) -> None:
        write, device = self.write, block.device
        score_count = len(write.bias if isinstance(write, Affine) else self.classes)
        if (
            isinstance(write, Affine | GaussianClassScores)
            and score_count <= device.max_fused_scores
        ):
            write(block, out, output=output)
            return
        # Chunks bound the memory for many classes. Each chunk of sparse rows reads all the
        # coefficients, so it may have as many scores as there are coefficients.
        max_scores = max(_MAX_CHUNK_SCORES, block.X.is_sparse * block.X.n_columns * score_count)
        start = 0
        for chunk in split_into_cache_sized_chunks(block, score_count, max_scores):
            scores = device.allocate((chunk.X.n_rows, score_count), np.float64, "F")
            write(chunk, scores)
            _convert_scores(output, scores, out[start : (start := start + len(scores))])


def _convert_scores(output: ScoreOutput, scores: Array, out: Array) -> None:
    from dmlstats.devices.cpu.glm.argmax_softmax import (  # Numba is slow to import.
        write_argmax,
        write_softmax,
    )

    is_on_host = isinstance(scores, np.ndarray)
    match output:
        case ScoreOutput.SCORES:
            out[...] = scores
        case ScoreOutput.BEST_CLASS if scores.shape[1] <= 2:
            out[...] = scores[:, -1:] > (scores[:, :1] if scores.shape[1] == 2 else 0)
        case ScoreOutput.BEST_CLASS if is_on_host:
            write_argmax(scores, out)
        case ScoreOutput.BEST_CLASS:
            out[:, 0] = scores.argmax(axis=1)
        case ScoreOutput.PROBABILITIES if is_on_host:
            write_softmax(scores, out)
        case ScoreOutput.PROBABILITIES:
            out[...] = np.exp(_log_softmax(scores))
        case ScoreOutput.LOG_PROBABILITIES:
            out[...] = _log_softmax(scores)


def _log_softmax(scores: Array) -> Array:
    if scores.shape[1] == 1:
        return -np.logaddexp(0, np.hstack([scores, -scores]))
    scores -= scores.max(axis=1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return scores


@dataclass(frozen=True)
class GaussianClassScores:
    """The log of each class's prior times its Gaussian density, with independent features."""

    priors: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def __call__(self, block: Block, out: Array, **options: Any) -> None:
        bias = compute_log(self.priors) - 0.5 * np.log(2 * np.pi * self.variances).sum(axis=1)
        scales = -0.5 / self.variances
        if block.device.write_scaled_distances(block.X, self.means, scales, out, bias, **options):
            block.check_finite()


@ignore_fp_errors
def compute_log(probabilities: np.ndarray) -> np.ndarray:
    """Return the logs, and −∞ for 0 without a warning."""
    return np.log(probabilities)
