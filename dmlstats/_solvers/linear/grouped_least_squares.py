"""One least-squares fit for each group of rows, from one pass that factors every group."""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.scatter",
    "dmlstats.devices.cpu.linalg.grouped_qr",
]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem
from dmlstats._solvers.linear.label_columns import read_label_columns
from dmlstats._solvers.linear.ols_inference import OlsInference
from dmlstats._summaries.core.base import ArraySum, NonAdditiveSummary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import align_group_indexes, encode_groups
from dmlstats._summaries.moments.mean_variance import Moments, ignore_fp_errors
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats.devices.cpu.elementwise.scatter import subtract_rows
from dmlstats.devices.cpu.linalg.grouped_qr import compute_grouped_qr
from dmlstats.devices.deferred import run_eagerly

_WORKING_COPIES = 8
# A group is solved with the others if rounding its input changes its coefficients by less.
_MAX_BATCH_ERROR = 1e-3


def _check_size(group_count: int, size: int) -> None:
    check_memory_limit(
        _WORKING_COPIES * 8 * group_count * size**2,
        f"A regression on {size - 2:,} features for each of {group_count:,} groups",
        "Select fewer features or groups, or use workers with more memory.",
    )


def read_shifted_columns(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return `[X, y] − shift` in float64, and `shift`, which is 0 but for large integers."""
    mean = Moments.from_finite_block(block).mean
    shift = find_integer_origin(mean, mean)
    subtract_shift = Affine(shift, np.ones(len(shift)), 0 * shift)
    return subtract_shift.evaluate(replace(block, X=block.columns, y=None)), shift


@dataclass(frozen=True)
class _GroupFactors(NonAdditiveSummary):
    """Each group's R of `sqrt(weight) × [1, [X, y] − origin]`, and rows of positive weight."""

    groups: pd.Index
    origins: np.ndarray
    factors: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_block(cls, block: Block) -> Self:
        (codes, groups), size = encode_groups(block), block.columns.n_columns + 1
        _check_size(len(groups), size)
        rows = np.arange(len(codes)) if block.weights is None else np.flatnonzero(block.weights)
        if len(rows) == 0:
            return cls(groups[:0], np.empty((0, size - 1)), np.empty((0, size, size)), rows)
        (centered, shift), values = read_shifted_columns(block), np.empty((len(codes), size))
        # Each group's origin is one of its rows, so that no other group's offset costs it digits.
        origin_rows = np.zeros(len(groups), np.intp)
        origin_rows[codes[rows]] = rows
        origins = shift + centered[origin_rows]
        values[:, 0], values[:, 1:] = 1, centered
        subtract_rows(np.pad(origins - shift, [(0, 0), (1, 0)]), codes, values)
        if block.weights is not None:
            values *= np.sqrt(block.weights)[:, None]
        factors = compute_grouped_qr(values, codes, len(groups))
        row_counts = np.bincount(codes[rows], minlength=len(groups))
        is_used = row_counts > 0
        return cls(groups[is_used], origins[is_used], factors[is_used], row_counts[is_used])

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        groups, indexers = align_group_indexes([summary.groups for summary in summaries], "by")
        _check_size(len(groups), size := summaries[0].factors.shape[1])
        codes = np.concatenate(indexers)
        part_origins = np.concatenate([summary.origins for summary in summaries])
        factors = np.concatenate([summary.factors for summary in summaries])
        origins = np.empty((len(groups), size - 1))
        origins[codes] = part_origins
        factors[:, 0, 1:] += factors[:, 0, :1] * (part_origins - origins[codes])
        merged = compute_grouped_qr(factors.reshape(-1, size), codes.repeat(size), len(groups))
        counts = np.bincount(codes, np.concatenate([s.row_counts for s in summaries]), len(groups))
        return cls(groups, origins, merged, counts.astype(np.int64))


@dataclass(frozen=True)
class GroupedFit:
    """Each array has an entry for each group. `levels` has the groups' labels for each key.

    `factors` and `origins` are those of `_GroupFactors`. `unit_errors` are the standard errors, the
    intercept's first, for a residual variance of 1. `ranks` exclude the intercept.
    """

    levels: tuple[np.ndarray, ...]
    origins: np.ndarray
    factors: np.ndarray
    row_counts: np.ndarray
    float32_counts: np.ndarray
    has_intercept: bool
    has_precision_weights: bool
    coef: np.ndarray
    unit_errors: np.ndarray
    ranks: np.ndarray

    _stored_fields: ClassVar = {
        name: name
        for name in (
            "levels", "origins", "factors", "row_counts", "float32_counts", "has_intercept",
            "has_precision_weights", "coef", "unit_errors", "ranks",
        )
    }  # fmt: skip

    @property
    def weights(self) -> np.ndarray:
        return self.factors[:, 0, 0] ** 2

    @property
    def offsets(self) -> np.ndarray:
        """The means of `[X, y]` minus `origins`."""
        return self.factors[:, 0, 1:] / self.factors[:, 0, :1]

    @property
    def observation_counts(self) -> np.ndarray:
        return self.row_counts if self.has_precision_weights else self.weights

    def compute_mean_residuals(self, means: np.ndarray) -> np.ndarray:
        """Return `y − X @ coef` for a row of `[X, y]` in each group."""
        return means[:, -1] - np.vecdot(means[:, :-1], self.coef)

    def compute_sums_of_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """Return those of y, about its mean if there is an intercept, and of the residuals."""
        centered, means = self.factors[:, 1:, 1:], self.origins + self.offsets
        residuals = centered[:, :, -1] - np.matvec(centered[:, :, :-1], self.coef)
        weights = self.weights * (not self.has_intercept)
        return (
            (centered[:, :, -1] ** 2).sum(axis=1) + weights * means[:, -1] ** 2,
            (residuals**2).sum(axis=1) + weights * self.compute_mean_residuals(means) ** 2,
        )

    def get_factor(self, index: int) -> QRFactor:
        (root_weight, *first_row), r_factor = self.factors[index, 0], self.factors[index, 1:, 1:]
        ones = np.ones(len(r_factor))
        moments = Moments(
            root_weight**2 * ones, self.origins[index], np.divide(first_row, root_weight),
            (r_factor**2).sum(axis=0), 0 * ones,
        )  # fmt: skip
        row_count = int(self.row_counts[index])
        return QRFactor(row_count, moments, r_factor, self.float32_counts, np.nan * ones)

    def build_inference(self, index: int) -> OlsInference:
        return OlsInference(
            self.get_factor(index), self.coef[index][:, None], self.has_intercept,
            int(self.ranks[index]), np.dtype(np.float64), self.has_precision_weights, np.nan,
        )  # fmt: skip


def fit_groups(
    label_indices: tuple[int, ...], has_intercept: bool, has_precision_weights: bool, rows: LazyRows
) -> Algorithm[GroupedFit]:
    """Regress y on the other features within each group of the features at `label_indices`."""
    rows = read_label_columns(label_indices, rows)
    summary: Any = yield from rows.reduce(_summarize_block)
    groups, float32_counts = summary.members
    if not groups.groups.is_monotonic_increasing:
        groups = groups.merge([groups])
    count, p, index = len(groups.groups), rows.n_features, groups.groups
    fit = GroupedFit(
        tuple(np.asarray(index.get_level_values(level)) for level in range(index.nlevels)),
        groups.origins, groups.factors, groups.row_counts, float32_counts.values, has_intercept,
        has_precision_weights, np.empty((count, p)), np.empty((count, p + 1)), np.full(count, p),
    )  # fmt: skip
    problem = LeastSquaresProblem(fit_intercept=has_intercept)
    for group in np.flatnonzero(~_solve_together(fit)).tolist():
        solution = problem.solve(rows, fit.get_factor(group))
        fit.coef[group], fit.ranks[group] = solution.coef[:, 0], solution.rank
        errors = fit.build_inference(group).bread.to_terms(True).compute_standard_errors()
        fit.unit_errors[group] = errors
    return fit


@run_eagerly
def _summarize_block(block: Block) -> SummaryTuple:
    return SummaryTuple((_GroupFactors.from_block(block), ArraySum(1.0 * block.count_float32())))


@ignore_fp_errors
def _solve_together(fit: GroupedFit) -> np.ndarray:
    """Write every group's coefficients and errors, and return for which they are valid."""
    means, root_weights = fit.origins + fit.offsets, np.sqrt(fit.weights)[:, None]
    factors, p = fit.factors[:, 1:, 1:], fit.coef.shape[1]
    raw_norms = np.hypot(np.linalg.norm(factors, axis=1), root_weights * means)[:, :p]
    if not fit.has_intercept:
        factors = np.linalg.qr(np.hstack([(root_weights * means)[:, None], factors]), mode="r")
    inverses = np.zeros((len(factors), p, p))
    for j in range(p):  # Unlike `numpy.linalg.inv`, this lets a singular factor give NaN.
        inverses[:, :, j] = -np.matvec(inverses, factors[:, :p, j])
        inverses[:, j, j] = 1
        inverses[:, :, j] /= factors[:, j, j, None]
    fit.coef[...] = np.matvec(inverses, factors[:, :p, p])
    fit.unit_errors[:, 1:] = np.linalg.norm(inverses, axis=2)
    extrapolation = np.linalg.norm(np.vecmat(means[:, :p], inverses), axis=1)
    fit.unit_errors[:, 0] = np.hypot(1 / root_weights[:, 0], extrapolation)
    epsilons = np.where(fit.float32_counts[:p], np.finfo(np.float32).eps, 1e3 * np.finfo(float).eps)
    return np.vecdot(fit.unit_errors[:, 1:], epsilons * raw_norms) < _MAX_BATCH_ERROR
