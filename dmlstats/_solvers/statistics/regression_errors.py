"""The errors of numeric predictions, in one pass.

The features of the rows are the predictions, one for each target.
"""

__lazy_modules__ = ["dmlstats.devices.cpu.prediction_losses"]

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import iterate_columns, move_to_host
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.moments.mean_variance import (
    Moments,
    compute_with_stable_shift,
    ignore_fp_errors,
)
from dmlstats._warnings import warn
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.prediction_losses import sum_losses
from dmlstats.devices.deferred import assume


def compute_mean_errors(squared: bool, rows: LazyRows) -> Algorithm[np.ndarray]:
    """Return each target's mean squared or absolute error."""
    sums = (yield from rows.reduce(partial(_summarize_errors, squared))).values
    return sums[2:] / sums[1]


def compute_mean_losses(loss: str, parameter: float, rows: LazyRows) -> Algorithm[np.ndarray]:
    """Return each target's mean loss. The arguments are those of `sum_losses`."""
    sums = (yield from rows.reduce(partial(_summarize_losses, loss, parameter))).values
    return sums[2:] / sums[1]


def _summarize_losses(loss: str, parameter: float, block: Block) -> ArraySum:
    block = move_to_host(block)
    pairs = zip(iterate_columns(block.X), iterate_columns(block.targets), strict=True)
    sums = np.array(
        [sum_losses(loss, parameter, p[:, 0], y[:, 0], block.weights) for p, y in pairs]
    )
    if loss == "deviance" and np.isnan(sums).any():
        block.check_finite()
        domain = "strictly positive y_pred" if parameter < 2 else "strictly positive y and y_pred"
        raise ValueError(
            f"The deviance with power={parameter} can only be used on "
            f"{'non-negative y and ' if 1 <= parameter < 2 else ''}{domain}."
        )
    return _pack_errors(block, sums)


@dataclass(frozen=True)
class RSquaredTerms:
    """Each target's sums of squares: of its errors, and about its mean."""

    is_undefined: bool
    errors: np.ndarray
    totals: np.ndarray

    def compute_mean_score(self) -> float:
        return float(self.compute_scores().mean())

    def compute_scores(self, force_finite: bool = True) -> np.ndarray:
        if self.is_undefined:
            from sklearn.exceptions import UndefinedMetricWarning  # Slow to import.

            message = "R^2 score is not well-defined with less than two samples."
            warn(message, UndefinedMetricWarning)
            return self.errors * np.nan
        return compute_r_squared(self.errors, self.totals, force_finite)


def compute_r_squared_terms(rows: LazyRows) -> Algorithm[RSquaredTerms]:
    summary: Any = yield from rows.reduce(_summarize_r_squared_terms)
    sums, moments = summary.members
    return RSquaredTerms(sums.values[0] < 2, sums.values[2:], moments.sum_of_squares)


def compute_explained_variance_terms(rows: LazyRows) -> Algorithm[RSquaredTerms]:
    """Return the terms of R² with the errors' sums of squares taken about their means."""
    moments = yield from rows.reduce(_summarize_error_moments)
    return RSquaredTerms(False, *np.split(moments.sum_of_squares, 2))


def _summarize_error_moments(block: Block) -> Moments:
    return Moments.from_finite_block(replace(_compute_finite_errors(block), y=block.y))


def compute_max_errors(rows: LazyRows) -> Algorithm[np.ndarray]:
    extremes = yield from rows.map(_compute_finite_errors).reduce(MinMax.from_block)
    return np.maximum(abs(extremes.minimum), abs(extremes.maximum))


def _compute_finite_errors(block: Block) -> Block:
    errors = subtract_targets(block)
    if not all(assume(np.isfinite(panel)) for panel in errors.X.panels):
        block.check_finite()
    return errors


@ignore_fp_errors
def subtract_targets(block: Block) -> Block:
    """Return the block whose features are its features minus its targets, in float64."""

    def subtract_panels(first: Array, second: Array) -> Array:
        if first.dtype.kind not in "iu" or second.dtype.kind not in "iu":
            return np.subtract(first, second, dtype=np.float64)
        # The high and low halves of 64-bit integers are exact in float64.
        halves = [np.divmod(a.astype(f"{a.dtype.kind}8"), 2**32) for a in (first, second)]
        high, low = (np.subtract(*pair, dtype=np.float64) for pair in zip(*halves, strict=True))
        return high * 2.0**32 + low

    tables = block.X.to_dense(), block.targets
    is_aligned = [p.shape for p in tables[0].panels] == [p.shape for p in tables[1].panels]
    operands = (table.panels if is_aligned else iterate_columns(table) for table in tables)
    panels = tuple(map(subtract_panels, *operands))
    return replace(block, X=Columns(panels), y=None, dtype=np.dtype(np.float64))


def compute_mean_squared_log_errors(rows: LazyRows) -> Algorithm[np.ndarray]:
    return compute_mean_errors(True, rows.map(_take_logarithms))


def _take_logarithms(block: Block) -> Block:
    """Return the block with log(1 + x) of its features and targets."""
    if block.X.n_rows and any(float(panel.min()) <= -1 for panel in block.columns.panels):
        raise ValueError(
            "A logarithmic error cannot be used when y_true or y_pred has values of -1 or less."
        )
    X, y = (
        Columns(tuple(np.log1p(panel, dtype=np.float64) for panel in columns.panels))
        for columns in (block.X, block.targets)
    )
    return replace(block, X=X, y=y)


@ignore_fp_errors
def compute_r_squared(
    errors: np.ndarray, totals: np.ndarray, force_finite: bool = True
) -> np.ndarray:
    """Return R². With `force_finite`, a constant target scores 1 if predicted exactly, else 0."""
    return np.where((totals > 0) | (not force_finite), 1 - errors / totals, errors == 0)


def _summarize_r_squared_terms(block: Block) -> SummaryTuple:
    """Return the packed errors and the targets' moments, from one read."""
    targets = block.y
    assert targets is not None

    def summarize_about(shift: Array) -> tuple[Moments, Array]:
        errors, *sums = block.device.sum_errors(block.X, targets, block.weights, True, shift)
        # A NaN in a target is an error below, so none is ever counted as missing.
        return Moments.from_sums(shift, sums[0], sums[1], sums[2], np.zeros_like(errors)), errors

    target_block = replace(block, X=targets, y=None, origins=block.origins[::-1])
    moments, errors = compute_with_stable_shift(target_block, summarize_about)
    packed_errors = _pack_errors(block, errors)
    if not assume(np.isfinite(moments.sum_of_squares)):
        target_block.check_overflow(moments.sum_of_squares)
    return SummaryTuple((packed_errors, moments))


@ignore_fp_errors
def _summarize_errors(squared: bool, block: Block) -> ArraySum:
    errors = block.device.sum_errors(block.X, block.targets, block.weights, squared)[0]
    return _pack_errors(block, errors)


def _pack_errors(block: Block, errors: Array) -> ArraySum:
    """Return the number of rows, their weight, and each target's sum of errors, if finite."""
    if not assume(np.isfinite(errors)):
        block.check_finite()
        block.check_overflow(errors)
    return ArraySum(pack_arrays([block.X.n_rows, block.sum_weights(), errors]))
