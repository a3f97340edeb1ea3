"""Cross-validation of ridge regression over many alphas, by folds or by leave-one-out."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.cross_validation.folds import Folds
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import subtract_target_origin
from dmlstats._solvers.direct.solver_selection import (
    check_matrix_fits,
    count_rows_if_too_wide,
    get_direct_tolerance,
    is_wide,
)
from dmlstats._solvers.direct.svd import decompose_ridge
from dmlstats._solvers.linear.conjugate_gradient import solve_conjugate_gradient
from dmlstats._solvers.linear.direct_least_squares import (
    LeastSquaresProblem,
    LinearFit,
    build_shifted_predictor,
    compute_residual_sum_of_squares,
)
from dmlstats._solvers.linear.fold_summaries import (
    as_qr_factor,
    create_fold_operators,
    summarize_folds,
)
from dmlstats._solvers.linear.held_out_predictions import (
    PredictionScorer,
    check_predictions_fit,
    gather_predictions,
)
from dmlstats._solvers.statistics.regression_errors import compute_r_squared
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.moments.gram import Comoments
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices import Device
from dmlstats.devices.columns import Array, Columns

# Each fused launch reads the block again, so cuBLAS takes projections with more outputs.
_MAX_CHUNKED_OUTPUTS = 128
# Each takes sums of squared errors, with a column for each target, and the test rows' factor.
SCORERS = {
    "r2": lambda errors, test: compute_r_squared(
        errors, test.moments.sum_of_squares[-errors.shape[1] :]
    ),
    "neg_mean_squared_error": lambda errors, test: -errors / test.weight,
    "neg_root_mean_squared_error": lambda errors, test: -np.sqrt(errors / test.weight),
}


@dataclass(frozen=True)
class RidgeSearchResult:
    """The best alpha, its score, the fit with it, and any values by row, target and alpha."""

    alpha: np.ndarray
    score: np.ndarray
    fit: LinearFit
    row_results: np.ndarray | None = None


@dataclass(frozen=True)
class RidgeSearch:
    """Selects the best of `alphas`, and fits all rows with it.

    If `scoring` is None, folds use R², and leave-one-out the negative mean squared error. A
    string is a key of `SCORERS`.
    """

    alphas: np.ndarray
    fit_intercept: bool
    scoring: str | PredictionScorer | None
    alpha_per_target: bool

    def run_folds(self, folds: Folds, rows: LazyRows) -> Algorithm[RidgeSearchResult]:
        if callable(self.scoring):
            rows = rows.cache()
            yield from check_predictions_fit(rows, len(self.alphas))
        if is_wide(rows):
            return (yield from self._run_matrix_free_folds(folds, rows.cache()))
        total, splits = yield from summarize_folds(folds, rows)
        if isinstance(total, Comoments):
            _, magnification = self._least_regularized.try_gram(rows, total)
            if total.error * magnification > get_direct_tolerance(rows.dtype):
                total, splits = yield from summarize_folds(folds, rows, use_qr=True)
        scores, predictors = [], []
        for training, test in splits:
            coefs = self._solve_all_alphas(as_qr_factor(training), rows.n_features)[2]
            if callable(self.scoring):
                predictors.append(self._build_predictor(training.moments, coefs))
                continue
            moments = training.moments if self.fit_intercept else None
            errors = [compute_residual_sum_of_squares(test, coef, moments) for coef in coefs]
            scores.append(SCORERS[self.scoring or "r2"](np.array(errors), test))
        scores += yield from self._score_predictors(predictors, folds, rows)
        return self._refit_best(np.mean(scores, axis=0), rows, as_qr_factor(total))

    def _run_matrix_free_folds(self, folds: Folds, rows: LazyRows) -> Algorithm[RidgeSearchResult]:
        total, splits = yield from create_fold_operators(folds, rows, self.fit_intercept)
        alphas = self.alphas.repeat(rows.n_targets)
        targets = np.arange(len(alphas)) % rows.n_targets
        scores, predictors, converged = [], [], True
        for training, test in splits:
            fit = yield from solve_conjugate_gradient(training, alphas, targets)
            converged &= fit.converged
            if callable(self.scoring):
                coefs = np.array(np.hsplit(fit.coef, len(self.alphas)))
                predictors.append(self._build_predictor(training.moments, coefs))
                continue
            errors = yield from test.compute_residual_sum_of_squares(fit.coef, training, targets)
            scores.append(SCORERS[self.scoring or "r2"](errors.reshape(-1, rows.n_targets), test))
        scores += yield from self._score_predictors(predictors, folds, rows)
        alpha, score = self._select_best(np.mean(scores, axis=0))
        fit = yield from solve_conjugate_gradient(total, alpha)
        return RidgeSearchResult(alpha, score, replace(fit, converged=converged and fit.converged))

    def _build_predictor(self, moments: Moments, coefs: np.ndarray) -> Affine:
        """Return the map to the predictions of each of `coefs`, side by side."""
        p, mean = coefs.shape[1], moments.mean * self.fit_intercept
        return Affine(mean[:p], np.hstack(list(coefs)), np.tile(mean[p:], len(coefs)))

    def _score_predictors(
        self, predictors: list[Affine], folds: Folds, rows: LazyRows
    ) -> Algorithm[list[np.ndarray]]:
        """Return the scores of each fold's predictor by a callable `scoring`, from one pass."""
        if not callable(self.scoring):
            return []
        held_out = yield from run_in_shared_passes(
            gather_predictions(folds.prepare_rows(rows).map(test_set), predictor.evaluate)
            for predictor, test_set in zip(predictors, folds.test_sets, strict=True)
        )
        return [fold.compute_scores(self.scoring, self.alpha_per_target) for fold in held_out]

    def run_leave_one_out(
        self, rows: LazyRows, gathers_results: bool = False
    ) -> Algorithm[RidgeSearchResult]:
        """Score each row under the fit without it: its residual, over one minus its leverage."""
        if needs_predictions := gathers_results or callable(self.scoring):
            yield from check_predictions_fit(rows, len(self.alphas))
        rows = yield from count_rows_if_too_wide(rows)
        rank = min(rows.n_rows or rows.n_columns, rows.n_columns)
        check_matrix_fits(
            rank, rows.n_columns, "leave-one-out", "Pass cv=5, which does not need it."
        )
        factor = (yield from self._least_regularized.fit_direct(rows)).factor
        assert factor is not None
        if factor.n_rows < 2:
            raise ValueError(
                "Leave-one-out needs at least 2 rows with sample_weight > 0, got n_samples=1."
            )
        axes, shrinkage, coefs = self._solve_all_alphas(factor, rows.n_features)
        predictors, origins = zip(
            *(build_shifted_predictor(factor.moments, coef, self.fit_intercept) for coef in coefs),
            strict=True,
        )
        axis_bias = -(axes @ factor.moments.mean_remainder[: rows.n_features]) * self.fit_intercept
        bias = np.concatenate([axis_bias, *(predictor.bias for predictor in predictors)])
        projection = Affine(predictors[0].center, np.hstack([axes.T, *coefs]), bias)
        intercept_leverage = np.full(len(coefs), self.fit_intercept / factor.weight)
        leverage = Affine(np.zeros(len(axes)), shrinkage.T, intercept_leverage)
        row_results = None
        if needs_predictions:
            predict = partial(_predict_left_out, projection, leverage, origins[0])
            held_out = yield from gather_predictions(rows, predict)
            row_results = (
                held_out.predictions if self.scoring else held_out.compute_squared_errors()
            )
        if callable(self.scoring):
            scores = held_out.compute_scores(self.scoring, self.alpha_per_target)
        else:
            shifted = rows.map(partial(subtract_target_origin, origins[0]))
            sum_errors = partial(_sum_leave_one_out_errors, projection, leverage)
            errors, counts = np.hsplit((yield from shifted.reduce(sum_errors)).values, [-1])
            # scikit-learn's default divides by the row count, not the weight.
            scores = SCORERS[self.scoring](errors, factor) if self.scoring else -errors / counts
        result = self._refit_best(scores, rows, factor)
        return replace(result, row_results=row_results) if gathers_results else result

    @property
    def _least_regularized(self) -> LeastSquaresProblem:
        """The problem that needs the most accurate factor."""
        return LeastSquaresProblem(self.alphas.min(), self.fit_intercept)

    def _solve_all_alphas(
        self, factor: QRFactor, p: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the axes and, by alpha, 1 / (eigenvalue + alpha) and the coefficients."""
        axes, shrinkage, projections = decompose_ridge(
            factor.get_r_factor(self.fit_intercept), p, self.alphas
        )
        return axes, shrinkage, axes.T @ (shrinkage[:, :, None] * projections)

    def _select_best(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best alpha and its score, given a column of scores for each target."""
        scores = np.where(np.isnan(scores), -np.inf, scores)
        if not self.alpha_per_target or scores.shape[1] == 1:
            scores = scores.mean(axis=1)
        return self.alphas[scores.argmax(axis=0)], scores.max(axis=0)

    def _refit_best(
        self, scores: np.ndarray, rows: LazyRows, factor: QRFactor
    ) -> RidgeSearchResult:
        alpha, score = self._select_best(scores)
        fit = LeastSquaresProblem(alpha, self.fit_intercept).solve(rows, factor)
        return RidgeSearchResult(alpha, score, fit)


def _sum_leave_one_out_errors(projection: Affine, leverage: Affine, block: Block) -> ArraySum:
    """Return, for each alpha, every target's weighted squared errors, and then the row count."""
    n_alphas, n_targets = len(leverage.bias), block.targets.n_columns
    sums = block.allocate_result((n_alphas, n_targets + 1))
    sums[:, -1] = block.X.n_rows
    for chunk in split_into_cache_sized_chunks(block, len(projection.bias), 2**18):
        predictions, influence = _compute_influence(projection, leverage, chunk)
        weights = 1 if chunk.weights is None else chunk.weights
        with np.errstate(all="ignore"):  # A leverage that rounds to 1 excludes its alpha.
            inflation = weights / (1 - weights * influence) ** 2
            targets = (panel[:, j] for panel in chunk.targets.panels for j in range(panel.shape[1]))
            for k, target in enumerate(targets):
                errors = (predictions[k::n_targets] - target) ** 2 * inflation
                sums[:, k] += _sum_columns(block.device, errors.T)
    return ArraySum(sums)


def _predict_left_out(
    projection: Affine, leverage: Affine, origin: np.ndarray, block: Block
) -> Array:
    """Return each row's predictions by the fits without it, by alpha and target."""
    row_count, to_device = block.X.n_rows, block.device.to_device
    out = block.device.allocate((row_count, len(leverage.bias), len(origin)), np.float64)
    start = 0
    for chunk in split_into_cache_sized_chunks(block, len(projection.bias), 2**18):
        predictions, influence = _compute_influence(projection, leverage, chunk)
        y = np.concatenate(chunk.targets.panels, axis=1)[:, None]
        residuals = y - to_device(origin) - predictions.T.reshape(-1, *out.shape[1:])
        weights = 1 if chunk.weights is None else chunk.weights
        out[start : start + len(y)] = y - residuals / (1 - weights * influence).T[..., None]
        start += len(y)
    return out.reshape(row_count, out.shape[1] * out.shape[2])


def _compute_influence(projection: Affine, leverage: Affine, block: Block) -> tuple[Array, Array]:
    """Return the predictions, and each alpha's leverage per unit weight, with a column per row.

    `projection` gives a row's coordinates along the axes, and then its predictions under each
    alpha.
    """
    # Transposed, the arrays are in C order, which CuPy's elementwise kernels need to be fast.
    projected, n_axes = _project_rows(projection, block).T, len(leverage.matrix)
    coordinates, predictions = projected[:n_axes], projected[n_axes:]
    coordinates *= coordinates
    return predictions, leverage.evaluate(replace(block, X=Columns((coordinates.T,)))).T


def _project_rows(projection: Affine, block: Block) -> Array:
    """Evaluate `projection`. On a GPU, a few fused launches move less memory than cuBLAS."""
    output_count = len(projection.bias)
    if block.device.type == "cpu" or output_count > _MAX_CHUNKED_OUTPUTS:
        return projection.evaluate(block)
    from dmlstats.devices.cuda.affine import MAX_FUSED_SCORES

    out = block.device.allocate((block.X.n_rows, output_count), np.float64, "F")
    for start in range(0, output_count, MAX_FUSED_SCORES):
        chunk = slice(start, start + MAX_FUSED_SCORES)
        Affine(projection.center, projection.matrix[:, chunk], projection.bias[chunk])(
            block, out[:, chunk]
        )
    return out


def _sum_columns(device: Device, values: Array) -> Array:
    """Return each column's sum, as a delivered result."""
    if device.type == "cpu":
        return values.sum(axis=0)
    # CuPy would read all the rows of up to 32 columns with a single thread block.
    sums = device.compute_shifted_sums(Columns((values,)), np.zeros(values.shape[1]), None)
    return np.where(sums[3] > 0, np.nan, sums[1])
