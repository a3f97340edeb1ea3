"""The objective of a generalized linear model. Its value, gradient and Hessian take one pass."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.glm.families import NullModel, get_outcomes
from dmlstats._solvers.optimize.pivoted_cholesky import PivotedCholesky
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.mean_variance import ignore_fp_errors
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.deferred import assume, deliver_result
from dmlstats.devices.kernel_api.glm import IDENTITY_LINK, Loss

# The number of scores that one chunk of rows may hold.
_MAX_CHUNK_SCORES = 2**20
# Float32 leaves an error of about 1e-9 in the gradient, which the condition number amplifies.
MAX_FLOAT32_CONDITION_NUMBER = 1e4
# From this many coefficients, a dense Hessian costs as much as about ten gradients.
_MIN_EXPENSIVE_HESSIAN_SIZE = 100
_MAX_LAUNCH_BOUND_ELEMENTS = 2**23


@dataclass(frozen=True)
class Iterate:
    """The objective at `x`. `gradient` and `hessian` exclude the penalties.

    `hessian` is for the flattened x. `mean_pearson` is the mean squared Pearson residual.
    """

    x: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None
    mean_pearson: float
    use_float32: bool


@dataclass(frozen=True)
class Objective:
    """The mean loss of the scores `[X − center, 1] @ x.T`, plus Σ l1 |x| + ½ Σ l2 x².

    x has a row for each score, and `l1` and `l2` an entry for each of its columns. The last column
    holds the intercepts, which are not penalized, and stay 0 unless `fit_intercept`.
    """

    rows: LazyRows
    null_model: NullModel
    center: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    fit_intercept: bool

    @cached_property
    def null_x(self) -> np.ndarray:
        """The x of the model without features."""
        intercepts = self.null_model.intercepts
        return np.column_stack([np.zeros((len(intercepts), len(self.center))), intercepts])

    @cached_property
    def value_scale(self) -> float:
        """The size of a significant change in the value."""
        return float(self.null_model.curvatures.sum() * self.null_model.score_scale**2)

    @cached_property
    def has_l1(self) -> bool:
        return bool(self.l1.any())

    @cached_property
    def is_penalized(self) -> bool:
        return self.has_l1 or bool(self.l2.any())

    @property
    def may_be_unbounded(self) -> bool:
        """Whether there is no penalty, and the loss of some targets has no finite minimizer."""
        loss = self.null_model.loss
        return not self.is_penalized and loss.kind != IDENTITY_LINK and loss.power < 2

    @property
    def has_expensive_hessian(self) -> bool:
        """Whether several gradient passes cost less than one pass with the Hessian."""
        is_large = self.null_x.size >= _MIN_EXPENSIVE_HESSIAN_SIZE
        return is_large and self.rows.is_in_memory and not self.rows.sparse

    def evaluate(
        self,
        x: np.ndarray,
        with_hessian: bool,
        use_float32: bool = False,
        previous: Iterate | None = None,
    ) -> Algorithm[Iterate]:
        """Make one pass, and another in float64 if the Hessian is too ill-conditioned for float32.

        `previous` gives the progress bar its loss.
        """
        loss, latest_value = self.null_model.loss, None if previous is None else previous.value
        summarize = partial(_sum_derivatives, loss, self.center, x, with_hessian, use_float32)
        sums = yield from self.rows.reduce(
            summarize, with_hessian * len(x) ** 2, loss=latest_value, element_count=x.size
        )
        means = sums.values / self.null_model.weight
        gradient = means[2 : 2 + x.size].reshape(x.shape)
        hessian = means[2 + x.size :].reshape(x.size, x.size) if with_hessian else None
        if len(x) > 1:
            gradient -= gradient.sum(axis=0) * _compute_error_fractions(hessian, x.shape)
        if not self.fit_intercept:
            gradient[:, -1] = 0
            if hessian is not None:
                intercepts = np.arange(x.shape[1] - 1, x.size, x.shape[1])
                diagonal = hessian[intercepts, intercepts]
                hessian[intercepts] = hessian[:, intercepts] = 0
                hessian[intercepts, intercepts] = diagonal
        if use_float32 and hessian is not None and np.isfinite(means[0]):
            condition_number = self.factorize_unpenalized(hessian).estimate_condition_number()
            if condition_number >= MAX_FLOAT32_CONDITION_NUMBER:
                return (yield from self.evaluate(x, with_hessian, False, previous))
        value = means[0] + self._compute_penalty(x)
        return Iterate(x, value, gradient, hessian, means[1], use_float32)

    def count_changed_scores(self, step: np.ndarray, limit: float) -> Algorithm[float]:
        """Count the scores that `step` changes by over `limit × score_scale`, in one pass."""
        changes = Affine(self.center, step[:, :-1].T, step[:, -1])
        summarize = partial(_count_large_outputs, changes, limit * self.null_model.score_scale)
        return float((yield from self.rows.reduce(summarize)).values[0])

    def factorize_unpenalized(self, hessian: np.ndarray) -> PivotedCholesky:
        unpenalized = replace(self, l1=0 * self.l1, l2=0 * self.l2)
        return PivotedCholesky.from_matrix(unpenalized.regularize_hessian(hessian))

    @ignore_fp_errors
    def _compute_penalty(self, x: np.ndarray) -> float:
        ridge = np.einsum("j,kj,kj", self.l2, x, x) / 2
        return float(ridge + np.einsum("j,kj->", self.l1, np.abs(x)) if self.has_l1 else ridge)

    def compute_smooth_gradient(self, iterate: Iterate) -> np.ndarray:
        """Return the gradient of the loss and the L2 penalty."""
        return iterate.gradient + self.l2 * iterate.x

    def compute_penalty_gradient(self, x: np.ndarray) -> np.ndarray:
        return self.l2 * x + self.l1 * np.sign(x)

    def regularize_hessian(self, hessian: np.ndarray) -> np.ndarray:
        """Add the L2 penalty's Hessian, and fill the null space of the multinomial loss."""
        score_count, column_count = self.null_x.shape
        regularized = hessian.copy()
        regularized.ravel()[:: len(hessian) + 1] += np.tile(self.l2, score_count)
        if score_count > 1:
            # A constant added to a column of x changes no probability, and `center_classes` removes
            # it. So the L2 penalty is that of the centered x, and any curvature is valid there.
            smooth = np.flatnonzero(self.l1 == 0)
            diagonal = regularized.diagonal().reshape(score_count, column_count).T[smooth]
            traces = np.maximum(diagonal.sum(axis=1), np.finfo(float).tiny)[:, None, None]
            rank_one = diagonal[:, :, None] * (diagonal[:, None] / traces)
            blocks = regularized.reshape(score_count, column_count, score_count, column_count)
            blocks[:, smooth, :, smooth] += rank_one - self.l2[smooth, None, None] / score_count
        return regularized

    def center_classes(self, x: np.ndarray) -> np.ndarray:
        """Make the columns without an L1 penalty of a multinomial's x, or step, sum to 0."""
        return x - x.mean(axis=0) * (self.l1 == 0) if len(x) > 1 else x

    def predict_decrease(self, iterate: Iterate, step: np.ndarray) -> float:
        """Return the decrease of the value over `step`, with the smooth terms linearized."""
        decrease = -np.vdot(self.compute_smooth_gradient(iterate), step)
        if self.has_l1:
            decrease += (self.l1 * (np.abs(iterate.x) - np.abs(iterate.x + step))).sum()
        return float(decrease)


def _compute_error_fractions(
    hessian: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray | float:
    """Return each class's fraction of the rounding error in the sum of the classes' gradients.

    That sum should be 0. A nearly separated class has a tiny gradient and curvature, and must not
    receive the other classes' error.
    """
    if hessian is None or not np.isfinite(hessian.trace()):
        return 1 / shape[0]
    curvatures = hessian.diagonal().reshape(shape) + np.finfo(float).tiny
    return curvatures / curvatures.sum(axis=0)


def _count_large_outputs(affine_map: Affine, limit: float, block: Block) -> ArraySum:
    chunks = split_into_cache_sized_chunks(block, len(affine_map.bias), _MAX_CHUNK_SCORES)
    output_count = sum((abs(affine_map.evaluate(chunk)) > limit).sum() for chunk in chunks)
    return ArraySum(deliver_result(pack_arrays([output_count])))


def _is_launch_bound(block: Block) -> bool:
    """Return whether a Gram matrix of `block` takes a GPU less time to compute than to launch."""
    is_small = block.X.n_rows * block.X.n_columns <= _MAX_LAUNCH_BOUND_ELEMENTS
    is_dense_on_gpu = block.device.type == "cuda" and all(map(block.device.holds, block.X.panels))
    return is_small and is_dense_on_gpu and block.is_in_memory


@ignore_fp_errors
def _sum_derivatives(
    loss: Loss,
    center: np.ndarray,
    x: np.ndarray,
    with_hessian: bool,
    use_float32: bool,
    block: Block,
) -> ArraySum:
    """Return the sums of the loss, the squared Pearson residuals, the gradient and any Hessian."""
    score_count, device = len(x), block.device
    dtype = np.dtype(np.float32 if use_float32 else np.float64)
    sums = block.allocate_result(2 + x.size + with_hessian * x.size**2)
    gradient, max_scores = sums[2 : 2 + x.size].reshape(x.shape), max(_MAX_CHUNK_SCORES, 4 * x.size)
    for chunk in split_into_cache_sized_chunks(block, score_count, max_scores):
        X, shape = chunk.X, (chunk.X.n_rows, score_count)
        curvatures = device.allocate(shape, np.float64, "F") if with_hessian else None
        totals, chunk_gradient = device.compute_glm_sums(
            X, center, x, dtype, loss, get_outcomes(chunk), curvatures
        )
        sums[:2] += totals
        gradient += chunk_gradient
        if curvatures is None:
            continue
        hessian = sums[2 + x.size :].reshape(x.shape * 2)
        if score_count == 1:
            hessian[0, :, 0] += device.compute_shifted_gram(X, center, curvatures[:, 0], dtype)[0]
        elif _is_launch_bound(chunk):
            from dmlstats.devices.cuda.glm import compute_multinomial_hessian

            hessian += compute_multinomial_hessian(X, center, curvatures)
            continue
        # As a sum over the pairs of classes, the multinomial's Hessian has no cancellation.
        for a, b in combinations(range(score_count), 2):
            weights = curvatures[:, a] * curvatures[:, b]
            gram = device.compute_shifted_gram(X, center, weights, dtype)[0]
            hessian[a, :, a] += gram
            hessian[b, :, b] += gram
            hessian[a, :, b] -= gram
            hessian[b, :, a] -= gram
    if not assume(np.isfinite(sums[2:].sum())):
        if use_float32:
            return _sum_derivatives(loss, center, x, with_hessian, False, block)
        features = replace(block, y=None)
        features.check_finite()
        features.check_overflow(device.compute_shifted_sums(block.X, center, None)[2])
        sums[0] = np.inf
    return ArraySum(sums)
