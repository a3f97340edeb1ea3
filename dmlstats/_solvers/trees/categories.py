"""The categories of the features of a tree model, and the conversion of their values to codes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    as_numbers,
    describe_feature,
    get_column_views,
    panel_to_keys,
    take_columns,
)
from dmlstats._solvers.preprocessing.category_encoding import CategoryCodes, create_category_codes
from dmlstats._summaries.core.base import ArraySum, SummaryTuple
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._summaries.counts.value_counts import ValueCounts
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Array, Columns

# A feature keeps this many of its most frequent categories. The others count as missing.
MAX_CATEGORY_COUNT = 8000


@dataclass(frozen=True)
class CategoryEncoder:
    """A transform to numeric features, in which those at `features` are codes.

    A code is an index into the feature's sorted `categories`, or NaN for any other value.
    """

    features: np.ndarray
    categories: list[np.ndarray]

    _stored_fields: ClassVar[Mapping[str, str]] = {
        "features": "features",
        "categories": "categories",
    }

    def __call__(self, block: Block) -> Block:
        if not len(self.features):
            return as_numbers(block)
        panels: list[Array] = []
        for columns, panel in block.X.iterate_panels():
            indices = range(columns.start, columns.stop)
            if self._mappings.keys().isdisjoint(indices):
                panels.append(panel)
            else:
                panels += [self._encode_column(block, panel, columns.start, j) for j in indices]
        return as_numbers(replace(block, X=Columns(tuple(panels))))

    @cached_property
    def _mappings(self) -> dict[int, CategoryCodes]:
        return {
            feature: create_category_codes(
                labels, np.arange(len(labels), dtype=np.float32), np.nan, "ignore"
            )
            for feature, labels in zip(self.features.tolist(), self.categories, strict=True)
        }

    def _encode_column(self, block: Block, panel: Array, first_feature: int, feature: int) -> Array:
        (column,) = get_column_views(panel, np.array([feature - first_feature]))
        if feature not in self._mappings:
            return column
        return self._mappings[feature](_get_keys(block, column, feature), block)[:, None]


def add_text_features(
    categorical: np.ndarray, object_features: np.ndarray, rows: LazyRows
) -> Algorithm[np.ndarray]:
    """Return the sorted indices in `categorical`, and those of `object_features` that hold text.

    The pass also counts the rows of lazy partitions, so call this before `with_row_offsets`.
    """
    if not len(object_features):
        return categorical
    block_counts = (yield from rows.reduce(partial(_detect_text, object_features))).values
    return np.union1d(categorical, object_features[block_counts > 0])


def _detect_text(features: np.ndarray, block: Block) -> ArraySum:
    panels = (take_columns(block.X, [j]).panels[0] for j in features.tolist())
    return ArraySum(np.array([*map(_has_text, panels)], np.float64))


def _has_text(panel: Array) -> bool:
    if not isinstance(panel, RawPanel):
        return False
    column = panel.move_to(cpu_device()).column
    values = column.values if isinstance(column, Keys) else column
    return any(isinstance(value, str | bytes) for value in values)


def find_category_encoder(
    features: np.ndarray | CategoryEncoder, rows: LazyRows
) -> Algorithm[CategoryEncoder]:
    """Find the categories of the rows with positive weight, unless `features` has them already."""
    if isinstance(features, CategoryEncoder):
        return features
    if not len(features):
        return CategoryEncoder(features, [])
    summaries: Any = yield from rows.reduce(partial(_count_categories, features))
    return CategoryEncoder(
        features, [_select_frequent(counts.sort_by_label()) for counts in summaries.members]
    )


def _count_categories(features: np.ndarray, block: Block) -> SummaryTuple:
    if block.weights is not None:  # Sums of weights would depend on their order.
        block = replace(block, weights=(block.weights > 0).astype(np.float64))
    counts = (
        ValueCounts.from_block(_get_keys(block, take_columns(block.X, [j]).panels[0], j), block)
        for j in features.tolist()
    )
    return SummaryTuple(tuple(counts))


def _get_keys(block: Block, column: Array, feature: int) -> Keys:
    return panel_to_keys(column, describe_feature(block, feature), block)


def _select_frequent(counts: ValueCounts) -> np.ndarray:
    frequent = np.argsort(-counts.weights, kind="stable")[:MAX_CATEGORY_COUNT]
    return counts.labels.to_numpy()[np.sort(frequent)]
