"""The robust covariance of a regression with fixed effects, with the corrections of fixest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.fixed_effects.driver import FixedEffectsFit, count_dummy_rank
from dmlstats._solvers.fixed_effects.levels import Levels
from dmlstats._solvers.inference.sandwich import LEVERAGE_EXPONENTS, Meat, Sandwich
from dmlstats._solvers.linear.ols_inference import compute_residuals
from dmlstats._summaries.core.base import NonAdditiveSummary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats.devices import cpu_device


def compute_meat(
    fit: FixedEffectsFit, cov_type: str, key_count: int, rows: LazyRows
) -> Algorithm[tuple[Meat, int]]:
    """Return the meat, and the parameter count for its small-sample correction, in one pass.

    A factor that is nested in the clusters does not count: they already allow for its levels.
    """
    levels, rows = fit.transform.levels, rows.map(fit.transform)
    predict = Affine(0 * fit.coef, fit.coef[:, None], np.zeros(1))
    sandwich = Sandwich(
        fit.bread, partial(compute_residuals, predict, np.zeros(1)), fit.weight,
        fit.has_precision_weights, fit.condition_number,
    )  # fmt: skip
    if not key_count:
        exponent = LEVERAGE_EXPONENTS.get(cov_type, 0)
        get_leverage = partial(_get_absorbed_leverage, levels, fit.level_weights)
        return (
            yield from sandwich.sum_over_rows(rows, exponent, get_leverage)
        ), fit.parameter_count
    meat, nestings = yield from run_in_shared_passes([
        sandwich.sum_over_clusters(rows, key_count, uses_min_count=True),
        rows.reduce(partial(_summarize_nestings, levels, key_count)),
    ])  # fmt: skip
    is_nested = np.reshape([item.levels is not None for item in nestings.members], (-1, key_count))
    if not is_nested.any():
        return meat, fit.parameter_count
    counted = np.flatnonzero(~is_nested.any(axis=1)).tolist()
    rank = min(count_dummy_rank(fit.level_counts, fit.component_counts, counted), fit.dummy_rank)
    return meat, fit.bread.rank + rank


def _get_absorbed_leverage(levels: Levels, level_weights: Any, block: Block) -> np.ndarray:
    return 1 / level_weights[levels.encode_rows(block)[0]]


@dataclass(frozen=True)
class _Nesting(NonAdditiveSummary):
    """The cluster of each of `levels`, which is None once a level has rows in two clusters."""

    levels: np.ndarray | None
    clusters: np.ndarray

    @classmethod
    def from_codes(cls, levels: np.ndarray, codes: np.ndarray, clusters: np.ndarray) -> Self:
        """Row r is in the level `levels[r]` and in the cluster `clusters[codes[r]]`."""
        level_codes, distinct_levels, _ = cpu_device().encode_labels(levels)
        representatives = np.empty(len(distinct_levels), codes.dtype)
        representatives[level_codes] = codes
        if (representatives[level_codes] != codes).any():
            return cls(None, clusters[:0])
        return cls(distinct_levels, clusters[representatives])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if any(summary.levels is None for summary in summaries):
            return cls(None, np.empty(0))
        # The labels of an empty block have an arbitrary dtype.
        parts: Any = [summary for summary in summaries if len(summary.clusters)] or summaries
        codes, clusters, _ = cpu_device().encode_labels(np.concatenate([p.clusters for p in parts]))
        return cls.from_codes(np.concatenate([part.levels for part in parts]), codes, clusters)


def _summarize_nestings(levels: Levels, key_count: int, block: Block) -> SummaryTuple:
    rows = slice(None) if block.weights is None else np.flatnonzero(block.weights)
    return SummaryTuple(tuple(
        _Nesting.from_codes(codes[rows], key.codes[rows], key.values)
        for codes in levels.encode_rows(block)
        for key in block.keys[-key_count:]
    ))  # fmt: skip
