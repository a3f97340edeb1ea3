"""The middle factor, or meat, of heteroscedasticity-robust and cluster-robust covariances.

A row's score is `weight × residual × [1, x − center]` for each output. Robust errors follow from
the scores' Gram matrix, and clustered ones from their sums by cluster. Both are summaries of the
features under other weights, so they take one pass and store no scores.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.executors.local_pass import RowCount
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.inference.covariance import Covariance
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import split_into_cache_sized_chunks
from dmlstats._summaries.counts.label_sums import (
    LabelSums,
    check_labels_present,
    encode_combinations,
)
from dmlstats._summaries.moments.gram import DISCRETE_MARGIN, FLOAT64_ERROR, Comoments
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.columns import Array
from dmlstats.devices.deferred import run_eagerly

COVARIANCE_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster")
# The power of 1 − leverage that divides a squared residual.
LEVERAGE_EXPONENTS = {"HC2": 1, "HC3": 2}
# The relative error that a Gram matrix may cause in robust errors. Beyond it, they use a QR factor.
_MAX_GRAM_ERROR = 1e-8
# A row whose leverage is this close to 1 has a residual of only rounding error.
_MIN_RESIDUAL_FRACTION = 1e-10
_MAX_CHUNK_ELEMENTS = 2**18


class Meat(NamedTuple):
    """The covariance of the whitened scores, and the cluster count of the coarsest clustering."""

    matrix: np.ndarray
    cluster_count: int | None = None

    def get_dof(self, residual_dof: float) -> float:
        """Return the denominator degrees of freedom of tests."""
        return residual_dof if self.cluster_count is None else self.cluster_count - 1


def check_fit_weight(weight: float, fit_weight: float) -> None:
    """Raise if the total `weight` of some rows shows that they are not those of the fit."""
    if not np.isclose(weight, fit_weight, rtol=1e-9, atol=0):
        raise ValueError(
            f"sum(sample_weight) is {weight:.10g}, but it was {fit_weight:.10g} during fit. Pass "
            "the same X, y and sample_weight as to fit()."
        )


def get_small_sample_factor(cov_type: str, observation_count: float, residual_dof: float) -> float:
    """Return the correction for the fitted parameters. It is NaN if `residual_dof` is NaN."""
    numerators = {"HC1": observation_count, "cluster": observation_count - 1}
    return numerators.get(cov_type, residual_dof) / residual_dof


@dataclass(frozen=True)
class Sandwich:
    """Computes the meat that goes with `bread`, the covariance for a dispersion of 1.

    `compute_residuals` returns a column for each output. The rows must have the total weight
    `weight`. `condition_number` is that of the standardized features' Gram matrix.
    """

    bread: Covariance
    compute_residuals: Callable[[Block], Array]
    weight: float
    has_precision_weights: bool = False
    condition_number: float = 1.0

    def sum_over_rows(
        self,
        rows: LazyRows,
        leverage_exponent: int = 0,
        get_absorbed_leverage: Callable[[Block], Array] | None = None,
    ) -> Algorithm[Meat]:
        """Return the meat for independent rows.

        `get_absorbed_leverage` returns what fixed effects add to the leverage of a unit weight.
        """
        roots = self.bread.split_by_output(self.bread.root)
        pairs = list(combinations(range(len(roots)), 2))
        summarize = partial(self._summarize_rows, pairs, leverage_exponent, get_absorbed_leverage)
        summaries = yield from self._reduce(rows, summarize, len(roots) + len(pairs))
        factors = [self._get_score_factor(summary) for summary in summaries]

        def multiply(factor: np.ndarray, a: int, b: int) -> np.ndarray:
            whitened = factor @ roots[a]
            return whitened.T @ (whitened if a == b else factor @ roots[b])

        meat = sum(multiply(factors[a], a, a) for a in range(len(roots)))
        # Weights must be nonnegative, so 2ab is computed as (a + b)² − a² − b².
        for (a, b), factor in zip(pairs, factors[len(roots) :], strict=True):
            cross = multiply(factor, a, b) - multiply(factors[a], a, b) - multiply(factors[b], a, b)
            meat += (cross + cross.T) / 2
        return Meat(np.asarray(meat))

    def sum_over_clusters(
        self, rows: LazyRows, key_count: int, uses_min_count: bool = False
    ) -> Algorithm[Meat]:
        """Return the meat for clusters by the last `key_count` keys, which is 1 or 2.

        Each term has the correction G ÷ (G − 1) for its own cluster count G, or with
        `uses_min_count` for the smallest.
        """
        (cells,) = yield from self._reduce(rows, partial(self._summarize_clusters, key_count), 0)
        terms = [cells]
        if key_count == 2:
            terms = [*(cells.marginalize(i, f"groups[{i}]") for i in range(2)), cells]
        counts = [int(np.count_nonzero(term.totals[:, 0])) for term in terms]
        if (min_count := min(counts)) < 2:
            name = terms[counts.index(min_count)].name
            raise ValueError(
                f"cov_type='cluster' needs 2 clusters or more, but {name} has only {min_count}."
            )
        meat = np.zeros((self.bread.rank,) * 2)
        for term, count, sign in zip(terms, counts, (1, 1, -1), strict=False):
            whitened = term.totals[:, 1:] @ self.bread.root
            corrected_count = min_count if uses_min_count else count
            meat += sign * corrected_count / (corrected_count - 1) * (whitened.T @ whitened)
        return Meat(meat, min_count)

    def sum_weighted_products(
        self, rows: LazyRows, compute_factors: Callable[[Block], Array]
    ) -> Algorithm[np.ndarray]:
        """Return the whitened Gram matrix of one output, with factors of any sign on the rows."""
        summaries = yield from self._reduce(
            rows, partial(self._summarize_signs, compute_factors), 2
        )
        positive, negative = (self._get_score_factor(s) @ self.bread.root for s in summaries)
        return positive.T @ positive - negative.T @ negative

    def _reduce(
        self, rows: LazyRows, summarize: Callable[[Block], list[Summary]], matrix_count: int
    ) -> Algorithm[list[Any]]:
        summary: Any = yield from rows.reduce(partial(_add_row_count, summarize), matrix_count)
        counts, *summaries = summary.members
        check_fit_weight(counts.weight, self.weight)
        return summaries

    def _summarize_rows(
        self,
        pairs: list[tuple[int, int]],
        leverage_exponent: int,
        get_absorbed_leverage: Callable[[Block], Array] | None,
        block: Block,
    ) -> list[Summary]:
        residuals = self.compute_residuals(block)
        weights = 1 if block.weights is None else block.weights ** (1 + self.has_precision_weights)
        if leverage_exponent:
            leverage = self._compute_leverage(block)
            if get_absorbed_leverage is not None:
                leverage += get_absorbed_leverage(block)
            if self.has_precision_weights and block.weights is not None:
                leverage *= block.weights
            remainder = np.maximum(1 - leverage, _MIN_RESIDUAL_FRACTION)
            weights = weights * (remainder > _MIN_RESIDUAL_FRACTION) / remainder**leverage_exponent
        columns = [residuals[:, k] for k in range(residuals.shape[1])]
        columns += [columns[a] + columns[b] for a, b in pairs]
        return [self._summarize_features(block, column * column * weights) for column in columns]

    def _compute_leverage(self, block: Block) -> Array:
        """Return the leverage that each row has for a weight of 1."""
        whiten = Affine(self.bread.center, self.bread.root[1:], self.bread.root[0])
        leverage, start = block.device.allocate(block.X.n_rows, np.float64), 0
        for chunk in split_into_cache_sized_chunks(block, self.bread.rank, _MAX_CHUNK_ELEMENTS):
            whitened = whiten.evaluate(chunk)
            whitened *= whitened
            leverage[start : start + len(whitened)] = whitened.sum(axis=1)
            start += len(whitened)
        return leverage

    def _summarize_signs(
        self, compute_factors: Callable[[Block], Array], block: Block
    ) -> list[Summary]:
        factors = compute_factors(block) * (1 if block.weights is None else block.weights)
        return [self._summarize_features(block, np.maximum(f, 0)) for f in (factors, -factors)]

    def _summarize_features(self, block: Block, weights: Array) -> Summary:
        features = replace(block, y=None, weights=weights)
        if FLOAT64_ERROR * DISCRETE_MARGIN * self.condition_number <= _MAX_GRAM_ERROR:
            return Comoments.from_finite_block(features, precise=True)
        return QRFactor.from_block(features)

    def _get_score_factor(self, summary: Comoments | QRFactor) -> np.ndarray:
        """Return a matrix with the weighted Gram matrix of `[1, X − center]`."""
        factor = summary if isinstance(summary, QRFactor) else QRFactor.from_comoments(summary)
        mean = np.append(1, factor.moments.compute_mean_offset(self.bread.center))
        return np.vstack([np.sqrt(factor.weight) * mean, np.pad(factor.r_factor, [(0, 0), (1, 0)])])

    @run_eagerly
    def _summarize_clusters(self, key_count: int, block: Block) -> list[Summary]:
        """Return each cluster's weight, and then the sums of its rows' scores."""
        keys, device = block.keys[-key_count:], block.device
        check_labels_present(keys, block, "cluster")
        residuals = self.compute_residuals(block)
        codes, labels = encode_combinations(keys, device)
        count = len(labels[0])
        origin = np.tile(self.bread.center, (count, 1))
        totals = [device.sum_group_weights(codes, count, block.weights)]
        for k in range(residuals.shape[1]):
            weighted = residuals[:, k] * (1 if block.weights is None else block.weights)
            # The kernel needs nonnegative weights, so each sign of the residuals is summed apart.
            positive, negative = (
                device.compute_grouped_sums(block.X, codes, count, np.maximum(signed, 0), origin)
                for signed in (weighted, -weighted)
            )
            totals += [positive[1, :, 0] - negative[1, :, 0], positive[2] - negative[2]]
        name = keys[0].name if key_count == 1 else "The combination of both groups"
        return [LabelSums(labels, np.column_stack(totals), name)]


def _add_row_count(summarize: Callable[[Block], list[Summary]], block: Block) -> SummaryTuple:
    return SummaryTuple((RowCount.from_block(block), *summarize(block)))
