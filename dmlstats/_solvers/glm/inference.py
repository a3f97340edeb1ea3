"""The Fisher information of an unpenalized generalized linear model, and its robust covariance."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.classification.labels import get_label_indices
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.glm.driver import GlmFit
from dmlstats._solvers.glm.families import TweedieFamily, get_outcomes
from dmlstats._solvers.glm.likelihood import compute_log_likelihood
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._solvers.inference.sandwich import Meat, Sandwich
from dmlstats._solvers.optimize.pivoted_cholesky import NULL_SPACE_TOL, PivotedCholesky
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.label_sums import check_labels_present
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import assume


@dataclass(frozen=True)
class GlmStatistics:
    """What inference needs from an unpenalized fit.

    `bread` is the inverse of the Fisher information for a dispersion of 1. A multinomial's is for
    the differences from the first class. `weight` includes any `class_weights`. `log_likelihood` is
    the result of `compute_log_likelihood`.
    """

    bread: Covariance
    condition_number: float
    weight: float
    dispersion: float
    log_likelihood: float
    class_weights: np.ndarray | None

    _stored_fields: ClassVar = {
        "bread": ("bread", Covariance),
        "condition_number": "condition_number",
        "weight": "weight",
        "dispersion": "dispersion",
        "log_likelihood": "log_likelihood",
        "class_weights": "class_weights",
    }

    @classmethod
    def from_fit(cls, fit: GlmFit, has_intercept: bool, estimate_dispersion: bool) -> Self | None:
        """Return None without the Fisher information. The dispersion is Pearson's estimate or 1."""
        if (iterate := fit.final_iterate) is None or iterate.hessian is None:
            return None
        null_model, weight = fit.null_model, fit.null_model.weight
        is_free = np.full(fit.solution.x.shape, True)
        is_free[:, -1] = has_intercept
        is_free[0] &= len(is_free) == 1
        factor = PivotedCholesky.from_matrix(iterate.hessian[np.ix_(*[is_free.ravel()] * 2)])

        def to_parameters(matrix: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
            """Convert the rows from the solver's coordinates, in which an intercept is last."""
            blocks = np.zeros((*is_free.shape, matrix.shape[1]))
            blocks[is_free] = matrix
            blocks = blocks[len(blocks) > 1 :]
            return np.concatenate(np.roll(blocks if basis is None else basis @ blocks, 1, axis=1))

        null_space, basis = factor.compute_null_space(), fit.basis
        bread = Covariance(
            fit.center,
            to_parameters(factor.compute_inverse_root() / np.sqrt(weight), basis),
            np.ones(factor.rank),
            to_parameters(null_space, basis),
            NULL_SPACE_TOL * to_parameters(abs(null_space), None if basis is None else abs(basis)),
        )
        dispersion, dof = 1.0, weight - factor.rank
        if estimate_dispersion:
            dispersion = iterate.mean_pearson * weight / dof if dof > 1e-6 * weight else np.nan
        log_likelihood = compute_log_likelihood(
            null_model.loss, (iterate.value, iterate.mean_pearson), weight, dispersion,
            fit.target_sums,
        )  # fmt: skip
        condition_number = factor.estimate_condition_number() if basis is None else np.inf
        return cls(
            bread, float(condition_number), float(weight), dispersion, log_likelihood,
            null_model.class_weights,
        )  # fmt: skip

    def compute_tweedie_meat(
        self, family: TweedieFamily, predict: Affine, key_count: int, rows: LazyRows
    ) -> Algorithm[Meat]:
        """As in statsmodels, the sandwich has the observed information, not the expected one."""
        compute_residuals = partial(_compute_tweedie_residuals, family, predict)
        sandwich = Sandwich(
            self.bread, compute_residuals, self.weight, False, self.condition_number
        )
        summation = _sum_scores(sandwich, key_count, rows)
        if family.power == family.has_log_link:  # For a canonical link, the two are equal.
            return (yield from summation)
        compute_excess = partial(_compute_excess_curvature, family, predict)
        meat, excess = yield from run_in_shared_passes(
            [summation, sandwich.sum_weighted_products(rows, compute_excess)]
        )
        inverse = np.linalg.inv(np.eye(len(excess)) + excess)
        return meat._replace(matrix=inverse @ meat.matrix @ inverse)

    def compute_categorical_meat(
        self,
        classes: np.ndarray,
        outputs: np.ndarray,
        predict: Affine,
        key_count: int,
        rows: LazyRows,
    ) -> Algorithm[Meat]:
        """`predict` gives the log-odds of the classes at `outputs` against the reference class."""
        if self.class_weights is not None:
            rows = rows.map(partial(_apply_class_weights, classes, self.class_weights))
        compute_residuals = partial(_compute_class_residuals, classes, outputs, predict)
        sandwich = Sandwich(
            self.bread, compute_residuals, self.weight, False, self.condition_number
        )
        return _sum_scores(sandwich, key_count, rows)


def _sum_scores(sandwich: Sandwich, key_count: int, rows: LazyRows) -> Algorithm[Meat]:
    return (
        sandwich.sum_over_clusters(rows, key_count) if key_count else sandwich.sum_over_rows(rows)
    )


def _compute_tweedie_terms(
    family: TweedieFamily, predict: Affine, block: Block
) -> tuple[Array, Array]:
    """Return the means, and the derivatives of the log-likelihood by the linear predictor."""
    outcomes, scores = get_outcomes(block), predict.evaluate(block)[:, 0]
    means = family.apply_inverse_link(
        scores if outcomes.offset is None else scores + outcomes.offset
    )
    derivatives = (outcomes.target - means) * means ** (family.has_log_link - family.power)
    if not assume(np.isfinite(derivatives.sum())):
        block.check_finite()
    return means, derivatives


def _compute_tweedie_residuals(family: TweedieFamily, predict: Affine, block: Block) -> Array:
    return _compute_tweedie_terms(family, predict, block)[1][:, None]


def _compute_excess_curvature(family: TweedieFamily, predict: Affine, block: Block) -> Array:
    """Return each row's observed curvature minus the expected one."""
    means, derivatives = _compute_tweedie_terms(family, predict, block)
    return derivatives * (family.power - 1 if family.has_log_link else family.power / means)


def _get_class_indices(classes: np.ndarray, block: Block) -> np.ndarray:
    """Return the index in `classes` of each label of the block."""
    key = block.keys[0]
    check_labels_present([key], block, "class")
    indices = get_label_indices(classes, key.values)
    if (indices < 0).any():
        raise ValueError(
            f"y has the label {key.values[indices < 0].tolist()[0]!r}, which is not in classes_. "
            "Pass the X and y of the fit."
        )
    return indices


def _apply_class_weights(classes: np.ndarray, class_weights: np.ndarray, block: Block) -> Block:
    factors = block.device.to_device(class_weights[_get_class_indices(classes, block)])
    return block.multiply_weights(factors[block.keys[0].codes])


def _compute_class_residuals(
    classes: np.ndarray, outputs: np.ndarray, predict: Affine, block: Block
) -> Array:
    indicators = (_get_class_indices(classes, block)[:, None] == outputs).astype(np.float64)
    scores = predict.evaluate(block)
    if len(scores) == 0:
        return scores
    maxima = np.maximum(scores.max(axis=1), 0)[:, None]
    exponentials = np.exp(scores - maxima)
    probabilities = exponentials / (np.exp(-maxima) + exponentials.sum(axis=1)[:, None])
    return block.device.to_device(indicators)[block.keys[0].codes] - probabilities
