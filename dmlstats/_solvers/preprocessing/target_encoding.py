"""Each category's shrunk mean of the target, over all rows and outside each fold.

One pass finds the categories and the kind of target. A second sums the target by category and fold.
"""

__lazy_modules__ = ["dmlstats.devices.cpu.elementwise.target_sums"]

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.inputs.column_conversion import as_keys
from dmlstats._engine.inputs.column_ops import RawPanel, iterate_columns, move_to_host
from dmlstats._engine.operations.split_assignment import FoldRanges
from dmlstats._solvers.classification.labels import (
    MAX_CLASS_COUNT,
    check_block_labels,
    get_label_indices,
)
from dmlstats._solvers.cross_validation.split_strategies import KFoldStrategy
from dmlstats._solvers.preprocessing.category_encoding import (
    CategoryCodes,
    CategorySearch,
    ColumnCategories,
    create_category_codes,
    encode_column,
)
from dmlstats._summaries.core.base import ArraySum, NonAdditiveSummary, SummaryTuple
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.counts.value_counts import ValueCounts, normalize_labels
from dmlstats._summaries.moments.mean_variance import Moments, ignore_fp_errors
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cpu.elementwise.target_sums import sum_targets
from dmlstats.devices.deferred import run_eagerly

# A worker holds the sums of several tasks, their merge, and the buffers that transfer them. In a
# search it also holds the encodings of every training set.
_COPIES_OF_SUMS = 32
# A continuous target usually has a fraction within this many rows.
_LEADING_ROWS = 64


@dataclass(frozen=True)
class RowFolds:
    """Each row's fold: from its number by `strategy` or `fold_ids`, or else the last key."""

    fold_count: int
    strategy: KFoldStrategy | None = None
    fold_ids: np.ndarray | None = None

    def assign_rows(self, block: Block) -> Array:
        """Return the folds of a block's rows, on its device."""
        if self.fold_ids is not None:
            assert block.row_offset is not None
            start = block.row_offset.start
            return block.device.to_device(self.fold_ids[start : start + block.X.n_rows])
        key = (self.strategy.append_fold_ids(block) if self.strategy else block).keys[-1]
        if isinstance(key, FoldRanges):
            return block.device.to_device(key.values.repeat(key.sizes))
        return key.codes


class TargetEncoding(NamedTuple):
    """The result of a fit. `classes` is None for a continuous target.

    Each feature has a table of shape (categories + 1, outputs), whose last row is the mean of the
    target. Its `fold_tables`, of shape (categories + 1, folds, outputs), omit one fold each.
    """

    columns: list[ColumnCategories]
    target_type: str
    classes: np.ndarray | None
    tables: list[np.ndarray]
    folds: RowFolds | None
    fold_tables: list[np.ndarray]


@dataclass(frozen=True)
class TargetEncodingProblem:
    """The parameters of `TargetEncoder`. `smooth` is None for the empirical Bayes estimate."""

    category_search: CategorySearch
    target_type: str
    smooth: float | None
    folds: RowFolds | None

    def __call__(self, rows: LazyRows) -> Algorithm[TargetEncoding]:
        rows = rows.expect_more_passes()
        describe_target = rows.reduce(partial(_TargetSummary.from_block, self.target_type))
        columns, target = yield from run_in_shared_passes(
            [self.category_search(rows), describe_target]
        )
        target_type, classes = target.resolve_type(self.target_type)
        origin = 0.0 if classes is not None else float(target.moments.mean[0])
        fold_count = self.folds.fold_count if self.folds else 1
        sum_count = 3 if classes is None else len(classes)
        element_count = sum(len(c.categories) + 1 for c in columns) * fold_count * sum_count
        check_memory_limit(
            _COPIES_OF_SUMS * 8 * element_count,
            f"TargetEncoder's table of categories × {fold_count} folds × {sum_count:,} sums",
            "Use fewer folds or columns, or target_type='continuous' if y is not a class.",
        )
        mappings = [create_index_mapping(column.categories) for column in columns]
        summarize = partial(_sum_by_category, mappings, classes, origin, self.folds)
        # The size includes `_sum_other_folds`, so that a search admits fewer fits to one pass.
        summary: Any = yield from (rows.with_row_offsets() if self.folds else rows).reduce(
            summarize, element_count=2 * element_count
        )
        sums = [member.values for member in summary.members]
        encode = partial(_compute_encodings, target_type, self.smooth, origin)
        tables = [encode(feature_sums.sum(axis=1)) for feature_sums in sums]
        fold_tables = [encode(_sum_other_folds(item)) for item in sums if self.folds]
        return TargetEncoding(columns, target_type, classes, tables, self.folds, fold_tables)


@dataclass(frozen=True)
class _TargetSummary(NonAdditiveSummary):
    """The labels of y while it may be a class, and its moments if it is numeric and may not be."""

    counts: ValueCounts | None
    moments: Any
    has_fractions: bool

    @classmethod
    @run_eagerly
    def from_block(cls, target_type: str, block: Block) -> Self:
        block, moments = _extract_target(block), None
        if target_type in ("auto", "continuous") and (values := _get_numbers(block)) is not None:
            target = Block(Columns((values[:, :0],)), Columns((values,)), block.weights)
            moments = Moments.from_finite_block(replace(target, origins=block.origins))
            candidates = values if block.weights is None else values[block.weights > 0]
            if target_type == "continuous" or _has_fractions(candidates):
                return cls(None, moments, True)
        key = _get_labels(block)
        if len(key.values) > MAX_CLASS_COUNT:
            return cls(None, moments, False)
        check_block_labels(replace(block, keys=(key,)), require_integers=False)
        return cls(ValueCounts.from_block(key, block), moments, False)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        counts = [summary.counts for summary in summaries if summary.counts is not None]
        merged = ValueCounts.merge(counts) if len(counts) == len(summaries) else None
        moments = [summary.moments for summary in summaries if summary.moments is not None]
        return cls(
            merged if merged and len(merged.labels) <= MAX_CLASS_COUNT else None,
            Moments.merge(moments) if moments else None,
            any(summary.has_fractions for summary in summaries),
        )

    def resolve_type(self, target_type: str) -> tuple[str, np.ndarray | None]:
        """Return the type of the target, and its classes if it has any."""
        if self.has_fractions:
            return "continuous", None
        if self.counts is None:
            raise ValueError(
                f"The target y has over {MAX_CLASS_COUNT:,} classes, which is the limit. If it is "
                "a quantity, pass target_type='continuous'."
            )
        classes = self.counts.sort_by_label().labels.to_numpy(copy=True)
        if target_type == "binary" and len(classes) > 2:
            raise ValueError(f"target_type='binary', but y has {len(classes):,} classes.")
        is_multiclass = target_type == "multiclass" or len(classes) > 2
        return "multiclass" if is_multiclass else "binary", classes


def _extract_target(block: Block) -> Block:
    """Return the block without its features, on the host."""
    no_features = Columns((block.device.allocate((block.X.n_rows, 0), np.float64),))
    return move_to_host(replace(block, X=no_features, keys=block.keys[: block.y is None]))


def _get_numbers(block: Block) -> np.ndarray | None:
    """Return the target as a column of numbers, or None if it has other labels."""
    if block.y is not None:
        return block.y.panels[0]
    key = block.keys[0]
    is_numeric = normalize_labels(key.values).dtype.kind == "f"
    return RawPanel(key).to_numbers(key.name) if is_numeric else None


def _get_labels(block: Block) -> Keys:
    if block.y is None:
        return block.keys[0]
    return as_keys(block.y.panels[0][:, 0], block.origins[1].describe(0, 1))


def _has_fractions(values: np.ndarray) -> bool:
    chunks = (values[:_LEADING_ROWS], values) if values.dtype.kind == "f" else ()
    return any((chunk != chunk.round()).any() for chunk in chunks)


def create_index_mapping(categories: np.ndarray) -> CategoryCodes:
    """Return the mapping of each category to its index, and of any other value to their count."""
    return create_category_codes(categories, np.arange(len(categories)), len(categories), "ignore")


@run_eagerly
def _sum_by_category(
    mappings: list[CategoryCodes],
    classes: np.ndarray | None,
    origin: float,
    folds: RowFolds | None,
    block: Block,
) -> SummaryTuple:
    """Return each feature's `sum_targets`, of shape (categories + 1, folds, sums)."""
    target = _extract_target(block)
    if classes is None:
        targets = np.subtract(_get_numbers(target), origin, dtype=np.float64)[:, 0]  # type: ignore[arg-type]
    else:
        key = _get_labels(target)
        # A label that is not a class occurs only in rows of weight 0.
        targets = get_label_indices(classes, normalize_labels(key.values)).clip(0)[key.codes]
    shape = folds.fold_count if folds else 1, 3 if classes is None else len(classes)
    sums = [np.zeros((mapping.codes[-1] + 1, *shape)) for mapping in mappings]
    for cells, out in zip(_iterate_cells(mappings, folds, block), sums, strict=True):
        sum_targets(block.device.to_host(cells), targets, target.weights, out.reshape(-1, shape[1]))
    return SummaryTuple(tuple(map(ArraySum, sums)))


def _iterate_cells(
    mappings: list[CategoryCodes], folds: RowFolds | None, block: Block
) -> Iterator[Array]:
    """Yield, for each feature, each row's flat index into an array of (categories + 1, folds)."""
    fold_ids = folds.assign_rows(block) if folds else None
    for index, (mapping, panel) in enumerate(zip(mappings, iterate_columns(block.X), strict=True)):
        if folds is None:
            yield encode_column(mapping, panel, index, block)
        else:
            scaled = replace(mapping, codes=mapping.codes * folds.fold_count)
            cells = encode_column(scaled, panel, index, block)
            cells += fold_ids
            yield cells


def _sum_other_folds(sums: np.ndarray) -> np.ndarray:
    """Add the earlier and the later folds. A difference would keep the own fold's rounding."""
    others = np.zeros_like(sums)
    others[:, 1:] = sums[:, :-1].cumsum(axis=1)
    others[:, :-1] += sums[:, :0:-1].cumsum(axis=1)[:, ::-1]
    if not others.any(axis=(0, 2)).all():
        raise ValueError("All rows with a positive weight are in one fold of cv. Shuffle the rows.")
    return others


@ignore_fp_errors
def _compute_encodings(
    target_type: str, smooth: float | None, origin: float, sums: np.ndarray
) -> np.ndarray:
    """Return the encodings for `sums`, whose first axis has the categories and then the unknown."""
    if target_type == "continuous":
        weight, total, squares = np.split(sums, 3, axis=-1)
    else:
        weight, total = sums.sum(axis=-1, keepdims=True), sums
        if target_type == "binary":
            total = sums[..., 1:].sum(axis=-1, keepdims=True)  # There may be only one class.
        squares = total
    prior = total.sum(axis=0) / weight.sum(axis=0)
    mean = total / weight
    smoothing: Any = smooth
    if smooth is None:
        overall_variance = (squares.sum(axis=0) / weight.sum(axis=0) - prior**2).clip(0)
        smoothing = (squares / weight - mean**2).clip(0) / overall_variance
    encodings = prior + weight / (weight + smoothing) * (mean - prior)
    encodings = np.where(np.isnan(encodings), prior, encodings)
    encodings[-1] = prior
    return encodings + origin


def encode_targets(
    mappings: list[CategoryCodes], tables: list[np.ndarray], folds: RowFolds | None, block: Block
) -> Columns:
    """Return a panel of encodings for each feature, from the `tables` of a `TargetEncoding`."""
    device, cells = block.device, _iterate_cells(mappings, folds, block)
    flat_tables = (device.to_device(table.reshape(-1, table.shape[-1])) for table in tables)
    return Columns(tuple(map(device.take_rows, flat_tables, cells)))
