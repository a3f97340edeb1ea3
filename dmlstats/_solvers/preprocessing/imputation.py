"""Finds the fill values for missing entries, and applies them to blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    allocate_features,
    as_numbers,
    describe_feature,
    take_columns,
)
from dmlstats._solvers.preprocessing.category_encoding import find_categories
from dmlstats._solvers.statistics.quantiles import compute_quantiles
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.counts.value_counts import (
    filter_key_values,
    normalize_keys,
    normalize_labels,
    to_comparable_dtypes,
    to_object_array,
)
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import assume
from dmlstats.devices.indicator_panel import IndicatorPanel, expand_indicators

_summarize_moments = partial(Moments.from_finite_block, allow_nan=True)


@dataclass(frozen=True)
class FillValues:
    """Each column's fill value, and whether it has any observed and any missing values."""

    values: list[Any]
    has_values: np.ndarray
    has_missing: np.ndarray


def find_fill_values(
    strategy: str, markers: tuple[MissingMarker, ...], rows: LazyRows
) -> Algorithm[FillValues]:
    """Find each column's mean, median or smallest mode. "constant" only detects missing values."""
    rows = rows.map(markers[0]) if markers else rows
    if strategy == "most_frequent":
        value_counts = yield from find_categories(rows)
        modes = [
            counts.labels[[counts.weights.argmax()]].to_numpy()[0] if len(counts.labels) else np.nan
            for counts in value_counts
        ]
        has_values = np.array([len(counts.labels) > 0 for counts in value_counts])
        return FillValues(
            modes, has_values, np.array([counts.missing > 0 for counts in value_counts])
        )
    rows = rows.map(_mask_raw_columns if strategy == "constant" else as_numbers)
    if strategy == "median":
        algorithms: list[Algorithm[Any]] = [
            rows.reduce(_summarize_moments),
            compute_quantiles(rows, np.array([0.5])),
        ]
        moments, quantiles = yield from run_in_shared_passes(algorithms)
        values = quantiles.compute_medians()[0, :, 0]
    else:
        moments = yield from rows.reduce(_summarize_moments)
        values = moments.mean
    return FillValues(values.tolist(), moments.weight_sum > 0, moments.missing_weight > 0)


def _mask_raw_columns(block: Block) -> Block:
    panels = tuple(
        np.where(_find_missing(panel), np.nan, 0.0) if isinstance(panel, RawPanel) else panel
        for panel in block.X.panels
    )
    return replace(block, X=Columns(panels))


def _find_missing(panel: Array) -> Array:
    if isinstance(panel, SparsePanel):
        mask = replace(panel, values=np.isnan(panel.values).astype(panel.dtype)).to_scipy().copy()
        mask.eliminate_zeros()
        return SparsePanel.from_scipy(mask)
    if not isinstance(panel, RawPanel):
        return np.isnan(expand_indicators(panel))
    if panel.dtype.kind == "f":
        return np.isnan(panel.to_numbers("a column"))
    return (panel.to_keys("a column").codes < 0)[:, None]


@dataclass(frozen=True)
class MissingMarker:
    """Replaces each value that equals `marker` with a missing value."""

    marker: Any

    def __call__(self, block: Block) -> Block:
        return replace(block, X=Columns(tuple(map(self._replace_marker, block.X.panels))))

    def _replace_marker(self, panel: Array) -> Array:
        if isinstance(panel, RawPanel):
            keys = panel.to_keys("a column")
            return RawPanel(
                filter_key_values(keys, to_object_array(keys.values) != self.marker, panel.device)
            )
        if not isinstance(self.marker, Real):
            return panel
        if isinstance(panel, SparsePanel):
            return replace(panel, values=self._replace_marker(panel.values))
        panel = expand_indicators(panel)
        return np.where(panel == self.marker, np.nan, panel)


@dataclass(frozen=True)
class Imputation:
    """Returns the imputed `retained_indices` columns, then the masks of `indicator_indices`.

    `fill_values` has one for each retained column. Its dtype is object if columns may hold labels.
    """

    retained_indices: np.ndarray
    fill_values: np.ndarray
    indicator_indices: np.ndarray

    def __call__(self, block: Block) -> Columns:
        block = block if self.fill_values.dtype == object else as_numbers(block)
        inputs = take_columns(block.X, self.retained_indices).iterate_panels()
        panels = [panel for item in inputs for panel in self._fill_panel(block, *item)]
        if len(self.indicator_indices):
            panels += map(_find_missing, take_columns(block.X, self.indicator_indices).panels)
        return Columns(tuple(panels))

    def write_on_gpu(self, markers: tuple[MissingMarker, ...], block: Block, out: Array) -> None:
        """Mark, fill and indicate numeric columns in one kernel. `out` is float32 or float64."""
        from dmlstats.devices.cuda.column_maps import fill_missing

        marker = markers[0].marker if markers else np.nan
        has_raw_panels = any(isinstance(panel, RawPanel) for panel in block.X.panels)
        if markers and (
            has_raw_panels or not isinstance(marker, Real) or abs(float(marker)) >= 2**53
        ):
            block, markers, marker = markers[0](block), (), np.nan
        block = as_numbers(block)
        columns = take_columns(block.X, np.append(self.retained_indices, self.indicator_indices))
        if not assume(
            fill_missing(columns, float(marker), self.fill_values.astype(np.float64), out)
        ):
            _check_no_infinity(markers[0](block) if markers else block)

    def _fill_panel(self, block: Block, column_slice: slice, panel: Array) -> Iterable[Array]:
        fill_values = self.fill_values[column_slice]
        if isinstance(panel, RawPanel):
            name = describe_feature(block, int(self.retained_indices[column_slice.start]))
            if panel.dtype.kind != "f" or not isinstance(fill_values[0], Real):
                return [_fill_labels(normalize_keys(panel.to_keys(name), block), fill_values[0])]
            panel = panel.to_numbers(name)
        if isinstance(panel, IndicatorPanel) or panel.dtype.kind != "f":
            return [panel]
        if block.device.type == "cuda" and normalize_labels(fill_values).dtype.kind in "biuf":
            return [_fill_panel_on_gpu(panel, fill_values, block)]
        values = panel.values[panel.stored_slice] if isinstance(panel, SparsePanel) else panel
        if bool(np.isfinite(values).all()):
            return [panel]
        if bool(np.isinf(values).any()):
            _check_no_infinity(block)
        return _fill_numbers(panel, fill_values, block)


def restore_missing(
    retained_indices: np.ndarray,
    indicator_indices: np.ndarray,
    marker: Any,
    block: Block,
    out: Array,
) -> None:
    """Undo an `Imputation` of numbers, for a block on the host."""
    values, count = np.hstack(block.X.to_dense().panels), len(retained_indices)
    out[...] = marker
    out[:, retained_indices] = values[:, :count]
    out[:, indicator_indices] = np.where(values[:, count:], marker, out[:, indicator_indices])


def _check_no_infinity(block: Block) -> None:
    replace(_mask_raw_columns(block), y=None).check_finite(allow_nan=True)


def _fill_panel_on_gpu(panel: Array, fill_values: np.ndarray, block: Block) -> Array:
    from dmlstats.devices.cuda.column_maps import fill_missing

    columns, dtype = Columns((panel,)), np.result_type(panel.dtype, block.dtype)
    out = allocate_features(replace(block, X=columns), len(fill_values), dtype)
    if not assume(fill_missing(columns, np.nan, fill_values.astype(np.float64), out)):
        _check_no_infinity(block)
    return out


def _fill_numbers(panel: Array, fill_values: np.ndarray, block: Block) -> Iterator[Array]:
    numbers = normalize_labels(fill_values)
    if numbers.dtype.kind not in "biuf":  # As in a partition where a text column is all missing.
        for index, fill_value in enumerate(fill_values):
            keys = RawPanel(block.device.to_host(panel)[:, index]).to_keys("a column")
            yield _fill_labels(keys, fill_value).move_to(block.device)
    elif isinstance(panel, SparsePanel):
        values = np.where(np.isnan(panel.values), numbers[panel.indices], panel.values)
        yield replace(panel, values=values.astype(panel.dtype, copy=False))
    else:
        row = numbers.astype(np.result_type(panel.dtype, block.dtype))
        yield np.where(np.isnan(panel), row, panel)


def _fill_labels(keys: Keys, fill_value: Any) -> RawPanel:
    values, fill_label = to_comparable_dtypes(
        keys.values, normalize_labels(np.array([fill_value], object))
    )
    if not (is_missing := keys.codes < 0).any():
        return RawPanel(keys)
    kinds = {values.dtype.kind, fill_label.dtype.kind}
    if not len(values):
        values = values.astype(fill_label.dtype)
    elif len(kinds) > 1 and not kinds <= set("biuf"):
        values, fill_label = to_object_array(values), to_object_array(fill_label)
    if not (values == fill_label).any():
        values = np.append(values, fill_label)
    fill_code = int((values == fill_label).argmax())
    return RawPanel(Keys(np.where(is_missing, fill_code, keys.codes), values, keys.name))
