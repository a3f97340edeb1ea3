"""Univariate statistics of the features, each from one pass, and the selection of columns."""

__lazy_modules__ = [
    "dmlstats.devices.cpu.elementwise.column_filter",
    "dmlstats.devices.cpu.loaders.dense_sparse_split",
]

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import (
    allocate_empty_panel,
    as_numbers,
    get_column_views,
    move_to_host,
)
from dmlstats._solvers.classification.labels import check_block_labels, check_class_count
from dmlstats._summaries.core.base import Summary, SummaryTuple
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.group_sums import GroupSums
from dmlstats._summaries.moments.mean_variance import (
    GroupedMoments,
    Moments,
    check_finite_features,
)
from dmlstats._summaries.moments.target_products import TargetProducts
from dmlstats._warnings import warn
from dmlstats.devices.columns import Columns
from dmlstats.devices.cpu.elementwise.column_filter import filter_columns
from dmlstats.devices.cpu.loaders.dense_sparse_split import convert_to_sparse_panel
from dmlstats.devices.csr_view import SparsePanel

# The engine needs the summary's size before the pass that counts the classes.
_ASSUMED_CLASS_COUNT = 32

type TestResults = tuple[np.ndarray, np.ndarray]


def compute_variances(rows: LazyRows) -> Algorithm[np.ndarray]:
    summarize = partial(Moments.from_finite_block, allow_nan=True)
    return (yield from rows.map(as_numbers).reduce(summarize)).compute_variance(0)


def _summarize_classes(rows: LazyRows, summarize: Callable[[Block], Summary]) -> Algorithm[Any]:
    rows = rows.map(as_numbers).map(partial(check_block_labels, require_integers=False))
    return rows.reduce(summarize, element_count=_ASSUMED_CLASS_COUNT * rows.n_features)


def _compute_class_moments(block: Block) -> GroupedMoments:
    if len(block.keys) > 1:
        raise ValueError(f"y should be a 1d array, but it has {len(block.keys)} columns.")
    return GroupedMoments.from_finite_block(block)


def compute_anova(rows: LazyRows) -> Algorithm[TestResults]:
    grouped = yield from _summarize_classes(rows, _compute_class_moments)
    check_class_count(len(grouped.groups))
    classes, overall = grouped.moments, grouped.merge_groups()
    between = (classes.weight_sum * classes.subtract_mean(overall) ** 2).sum(axis=0)
    class_count = np.count_nonzero(grouped.weight)
    degrees = class_count - 1, grouped.weight.sum() - class_count
    if (is_constant := overall.sum_of_squares == 0).any():
        warn(f"Features {np.flatnonzero(is_constant)} are constant.")
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = between / degrees[0] / (classes.sum_of_squares.sum(axis=0) / degrees[1])
    scores[is_constant | (min(degrees) <= 0)] = np.nan
    return scores, fdtrc(*degrees, scores)


def _sum_counts(block: Block) -> SummaryTuple:
    """Return the features' sums by class, for each column of y."""
    blocks = (replace(block, keys=(key,)) for key in block.keys)
    return SummaryTuple(tuple(GroupSums.from_counts(item, "chi2") for item in blocks))


def compute_chi_squared(rows: LazyRows) -> Algorithm[TestResults]:
    """A y of several columns is multilabel: each column's ones are a class."""
    by_column = (yield from _summarize_classes(rows, _sum_counts)).members
    totals = by_column[0].totals
    check_class_count(len(totals))
    overall = totals.sum(axis=0)
    if len(by_column) > 1:
        if not all(sums.groups.astype(object).isin([0, 1]).all() for sums in by_column):
            raise ValueError("A y of several columns is multilabel, so it must hold only 0 and 1.")
        totals = np.array([sums.totals[sums.groups == 1].sum(axis=0) for sums in by_column])
    weights, observed = np.hsplit(totals[totals[:, 0] > 0], [1])
    expected = weights / overall[0] * overall[1:]
    with np.errstate(invalid="ignore"):
        scores = ((observed - expected) ** 2 / expected).sum(axis=0)
    return scores, chdtrc(len(weights) - 1, scores)


def _correlate(rows: LazyRows, center: bool) -> Algorithm[tuple[np.ndarray, float]]:
    """Return the correlations with the target, and the weight of the rows."""
    if rows.n_targets != 1:
        raise ValueError(f"y should be a 1d array, but it has {rows.n_targets} columns.")
    summary = yield from rows.map(as_numbers).reduce(TargetProducts.from_block)
    moments, weight = summary.moments, float(summary.moments.weight_sum[-1])
    products = summary.products + (0 if center else weight * moments.mean[:-1] * moments.mean[-1])
    norms = np.sqrt(moments.compute_sum_of_squares(center))
    with np.errstate(divide="ignore", invalid="ignore"):
        correlations = (products / norms[:-1] / norms[-1]).clip(-1, 1)
    return np.where(np.minimum(norms[:-1], norms[-1]) > 0, correlations, np.nan), weight


def compute_correlations(
    rows: LazyRows, center: bool = True, force_finite: bool = True
) -> Algorithm[np.ndarray]:
    correlations, _ = yield from _correlate(rows, center)
    return np.nan_to_num(correlations) if force_finite else correlations


def compute_correlation_test(
    rows: LazyRows, center: bool = True, force_finite: bool = True
) -> Algorithm[TestResults]:
    correlations, weight = yield from _correlate(rows, center)
    degrees = weight - 1 - center
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = correlations**2 / (1 - correlations**2) * degrees
    p_values = fdtrc(1, degrees, scores)
    if not force_finite:
        return scores, p_values
    return np.nan_to_num(scores), np.where(np.isnan(scores), 1.0, p_values)


def select_features(is_selected: np.ndarray, allow_nan: bool, block: Block) -> Columns:
    """Return the features of a mask. Unless `allow_nan`, raise if any feature is not finite."""
    if not allow_nan:
        check_finite_features(as_numbers(block))
    panels = []
    for columns, panel in block.X.iterate_panels():
        if isinstance(panel, SparsePanel):
            panels.append(filter_columns(panel, is_selected[columns]))
        else:
            panels += get_column_views(panel, np.flatnonzero(is_selected[columns]))
    return Columns(tuple(p for p in panels if p.shape[1]) or (allocate_empty_panel(block.X),))


def insert_zero_columns(is_selected: np.ndarray, block: Block) -> Columns:
    """Return the features in the columns of `is_selected`, as one sparse panel on the host."""
    panel = convert_to_sparse_panel(move_to_host(block).X)
    indices = np.flatnonzero(is_selected).astype(np.int32)[panel.indices]
    return Columns((replace(panel, indices=indices, n_columns=len(is_selected)),))
