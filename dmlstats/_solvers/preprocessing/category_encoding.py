"""Finds the categories of columns, and converts labels to codes or one-hot columns and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import (
    RawPanel,
    allocate_features,
    describe_feature,
    iterate_columns,
    move_to_host,
    panel_to_keys,
    take_columns,
)
from dmlstats._engine.inputs.table_types import to_numpy_dtype
from dmlstats._summaries.core.base import SummaryTuple
from dmlstats._summaries.core.block import Block, Keys, describe_partition
from dmlstats._summaries.core.group_codes import MAX_GROUPS
from dmlstats._summaries.counts.value_counts import (
    ValueCounts,
    create_mixed_types_error,
    has_large_integers,
    normalize_keys,
    normalize_labels,
    to_comparable_dtypes,
    to_object_array,
)
from dmlstats._warnings import warn
from dmlstats.devices import device_of
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.deferred import assume, run_eagerly
from dmlstats.devices.indicator_panel import IndicatorPanel

# The size that a streamed summary declares, so that an id column's are merged, and rejected, early.
_STREAMED_ELEMENT_COUNT = 2**21
_MAX_REPORTED_LABELS = 5


def find_categories(rows: LazyRows) -> Algorithm[list[ValueCounts]]:
    """Return each feature's value counts, sorted by label."""
    summaries: Any = yield from rows.reduce(
        _summarize_categories, element_count=0 if rows.is_in_memory else _STREAMED_ELEMENT_COUNT
    )
    return [counts.sort_by_label() for counts in summaries.members]


def _summarize_categories(block: Block) -> SummaryTuple:
    columns = enumerate(iterate_columns(block.X))
    return SummaryTuple(tuple(_count_categories(block, index, panel) for index, panel in columns))


@run_eagerly
def _count_categories(block: Block, index: int, panel: Array) -> ValueCounts:
    """Count one column's labels, on a GPU in place if possible, without a copy or codes."""
    name, device = describe_feature(block, index), block.device
    is_countable = device.type == "cuda" and block.weights is None and device.holds(panel)
    if is_countable and (labels := device.count_combinations([panel[:, 0]])) is not None:
        values, counts = normalize_labels(labels.values[0]), labels.counts.astype(np.float64)
        if len(values) <= MAX_GROUPS:
            return ValueCounts(name, pd.Index(values), counts, 0.0, len(panel))
    return ValueCounts.from_block(panel_to_keys(panel, name, block), block)


@dataclass(frozen=True)
class ColumnCategories:
    """A column's categories, with NaN last, and each one's fraction of the total weight.

    `group_codes` numbers the frequent categories, and gives all infrequent ones the next code.
    """

    name: str
    categories: np.ndarray
    frequencies: np.ndarray
    is_infrequent: np.ndarray
    row_count: int

    @property
    def group_codes(self) -> np.ndarray:
        return compute_group_codes(self.is_infrequent)


def compute_group_codes(is_infrequent: np.ndarray) -> np.ndarray:
    return np.where(is_infrequent, (~is_infrequent).sum(), (~is_infrequent).cumsum() - 1)


@dataclass(frozen=True)
class CategorySearch:
    """Finds each feature's `ColumnCategories`. `declared` has any from `categories=`."""

    dtypes: tuple[Any, ...]
    declared: list[np.ndarray] | None = None
    rejects_unknown: bool = False
    min_frequency: float | None = None
    max_categories: int | None = None
    missing_may_be_infrequent: bool = True

    def __call__(self, rows: LazyRows) -> Algorithm[list[ColumnCategories]]:
        value_counts = yield from find_categories(rows)
        return [self._describe_column(index, counts) for index, counts in enumerate(value_counts)]

    def _describe_column(self, index: int, counts: ValueCounts) -> ColumnCategories:
        labels, has_nan = counts.labels.to_numpy(), counts.missing > 0
        weights = np.append(counts.weights, [counts.missing] * has_nan)
        categories, weight_sum = _cast_labels(labels, self.dtypes[index], has_nan), weights.sum()
        if self.declared is not None:
            categories = self.declared[index]
            mapping = create_category_codes(categories, np.arange(len(categories)), -1, "ignore")
            indices = mapping.codes[find_label_indices(mapping.labels, labels, counts.name)]
            indices = np.append(indices, mapping.codes[-2:-1][: int(has_nan)])
            if self.rejects_unknown and (indices < 0).any():
                unknown = _cast_labels(labels, self.dtypes[index], has_nan)[indices < 0].tolist()
                raise ValueError(
                    f"Found unknown categories {unknown!r:.300} in {counts.name} during fit. Add "
                    "them to categories=, or set handle_unknown."
                )
            weights = np.bincount(indices + 1, weights, len(categories) + 1)[1:]
        is_infrequent = np.zeros(len(categories), bool)
        candidate_count = len(categories) - (
            has_missing(categories) and not self.missing_may_be_infrequent
        )
        is_infrequent[:candidate_count] = self._select_infrequent(
            weights[:candidate_count], weight_sum
        )
        return ColumnCategories(
            counts.name, categories, weights / weight_sum, is_infrequent, counts.n_rows
        )

    def _select_infrequent(self, weights: np.ndarray, weight_sum: float) -> np.ndarray:
        min_frequency = self.min_frequency or 0
        is_infrequent = weights < (
            min_frequency if isinstance(min_frequency, Integral) else min_frequency * weight_sum
        )
        if self.max_categories is not None and (~is_infrequent).sum() >= self.max_categories:
            # Among equally frequent categories, the last ones stay frequent.
            infrequent_count = len(weights) - (self.max_categories - 1)
            is_infrequent[weights.argsort(kind="stable")[:infrequent_count]] = True
        return is_infrequent


def _cast_labels(labels: np.ndarray, column_dtype: Any, has_nan: bool) -> np.ndarray:
    """Return `labels`, with NaN appended if `has_nan`, in the dtype of the column in NumPy."""
    column_dtype = to_numpy_dtype(
        getattr(getattr(column_dtype, "categories", None), "dtype", column_dtype)
    )
    kind = labels.dtype.kind if len(labels) else column_dtype.kind
    if kind in "mM":
        labels = labels if len(labels) else labels.astype(column_dtype)
        return np.append(labels, np.array("NaT", labels.dtype)) if has_nan else labels
    dtype = np.dtype(object)
    if kind in "iuf" and column_dtype.kind != "O" and (has_nan or column_dtype.kind == "f"):
        dtype = np.dtype(np.float32 if column_dtype == labels.dtype == np.float32 else np.float64)
        dtype = np.dtype(object) if has_large_integers(labels) else dtype
    elif kind in "biuf" and column_dtype.kind != "O" and not has_nan:
        dtype = labels.dtype
    elif column_dtype.kind in "SU" and not has_nan:
        dtype = np.dtype(column_dtype.kind)
    labels = labels.astype(dtype)
    return np.append(labels, np.array([np.nan], dtype)) if has_nan else labels


def validate_categories(categories: Any, column_dtype: Any, name: str) -> np.ndarray:
    if np.ndim(categories) != 1 or not len(categories):
        raise ValueError(f"categories must have a list for {name}, got {categories!r:.80}.")
    values = np.asarray(categories)
    values = values if values.dtype.kind in "biumM" else np.array(list(categories), object)
    is_missing = pd.isna(values)
    if is_missing[:-1].any():
        raise ValueError(f"Nan should be the last element in the categories of {name}.")
    if not pd.Index(values).is_unique:
        raise ValueError(f"In {name}, the predefined categories contain duplicate elements.")
    column_dtype = object if to_numpy_dtype(column_dtype).kind in "SU" else column_dtype
    return _cast_labels(normalize_labels(values[~is_missing]), column_dtype, bool(is_missing[-1]))


def find_label_indices(known: np.ndarray, labels: np.ndarray, name: str) -> np.ndarray:
    """Return the index of each of `labels` in the sorted array `known`, or -1."""
    if not len(known) or not len(labels):
        return np.full(len(labels), -1)
    known, labels = _match_precision(known, labels), _match_precision(labels, known)
    known, labels = to_comparable_dtypes(known, labels)
    try:
        if (known.dtype.kind in "mM") != (labels.dtype.kind in "mM"):
            raise TypeError
        indices = known.searchsorted(labels).clip(max=len(known) - 1)
    except TypeError:
        first, labels = to_object_array(known[:1])[0], to_object_array(labels)
        mismatched_labels = [label for label in labels if type(label) is not type(first)]
        raise create_mixed_types_error(name, first, (mismatched_labels or labels)[0]) from None
    return np.where(known[indices] == labels, indices, -1)


def _match_precision(labels: np.ndarray, other_labels: np.ndarray) -> np.ndarray:
    """Return `labels` such that 0.1 matches in either precision, and a date its midnight."""
    if labels.dtype == np.float64 and other_labels.dtype == np.float32:
        with np.errstate(over="ignore"):
            # float32 would round large integers, such as codes, to the same value.
            return np.where(labels % 1 == 0, labels, labels.astype(np.float32))
    if other_labels.dtype.kind == "M" and all(type(label) is date for label in labels):
        return labels.astype("datetime64[D]")
    return labels


@dataclass(frozen=True)
class CategoryCodes:
    """Maps each row of a column to a code.

    `codes` has one for each of the sorted `labels`, then one for a missing value, and one for an
    unknown label. A missing value counts as unknown unless `has_missing_code`.
    """

    labels: np.ndarray
    codes: np.ndarray
    has_missing_code: bool
    on_unknown: Literal["error", "warn", "ignore"]

    def __call__(self, keys: Keys, block: Block) -> Array:
        keys = normalize_keys(keys, block)
        name = keys.name + describe_partition(block.partition)
        # The appended index is for the key code -1, which marks a missing value.
        missing_index = len(self.labels) if self.has_missing_code else -1
        indices = np.append(find_label_indices(self.labels, keys.values, name), missing_index)
        if self.on_unknown != "ignore" and (
            (indices[:-1] < 0).any() or (missing_index < 0 and keys.has_missing_labels())
        ):
            self._report_unknown(keys, block, indices < 0)
        return block.device.to_device(self.codes[indices])[keys.codes]

    @run_eagerly
    def _report_unknown(self, keys: Keys, block: Block, is_unknown: np.ndarray) -> None:
        weights = block.device.sum_group_weights(keys.codes + 1, len(is_unknown), block.weights)
        indices = np.flatnonzero(is_unknown & (np.roll(weights, -1) > 0))
        if not len(indices):
            return
        reported = indices[:_MAX_REPORTED_LABELS]
        labels = to_object_array(keys.values[reported[reported < len(keys.values)]]).tolist()
        labels += [np.nan] * (len(reported) - len(labels))
        suffix = (
            f" and {len(indices) - _MAX_REPORTED_LABELS:,} more"
            if len(indices) > _MAX_REPORTED_LABELS
            else ""
        )
        message = f"Found unknown categories {labels!r:.300}{suffix} in {keys.name}"
        if self.on_unknown == "error":
            raise ValueError(
                f"{message} during transform{describe_partition(block.partition)}. Fit on rows "
                "that have them, list them in categories=, or set handle_unknown."
            )
        encoding = "all zeros" if self.codes[-1] < 0 else "the infrequent category"
        warn(f"{message} during transform. The unknown categories will be encoded as {encoding}.")


def write_codes(mappings: Sequence[CategoryCodes], block: Block, out: Array) -> None:
    """Write each feature's codes to its column of `out`."""
    stop = 0
    for _, panels in groupby(block.X.panels, lambda panel: isinstance(panel, RawPanel)):
        columns = Columns(tuple(panels))
        start, stop = stop, stop + columns.n_columns
        if try_gpu_lookup(mappings[start:stop], columns, out[:, start:stop]):
            continue
        for index, panel in enumerate(iterate_columns(columns), start):
            out[:, index] = encode_column(mappings[index], panel, index, block)


def encode_column(mapping: CategoryCodes, panel: Array, index: int, block: Block) -> Array:
    return mapping(panel_to_keys(panel, describe_feature(block, index), block), block)


def try_gpu_lookup(mappings: Sequence[CategoryCodes], columns: Columns, out: Array) -> bool:
    """Encode numeric GPU columns in one kernel, and return whether `out` holds the result.

    It returns False for text, for labels that float64 cannot compare exactly, or if a value needs
    an error or a warning. `CategoryCodes.__call__` handles all of those.
    """
    if device_of(out).type != "cuda" or isinstance(columns.panels[0], RawPanel):
        return False
    from dmlstats.devices.cuda.column_maps import CODE_DTYPES, Lookup, look_up_codes

    lookups = []
    dtypes = (panel.dtype for panel in columns.panels for _ in range(panel.shape[1]))
    for mapping, dtype in zip(mappings, dtypes, strict=True):
        if not _can_compare_in_float64(mapping.labels, dtype):
            return False
        labels, codes = _match_precision(mapping.labels, np.empty(0, dtype)), mapping.codes
        if labels is not mapping.labels and (labels[:-1] >= labels[1:]).any():
            return False  # Rounding to float32 has merged some labels.
        allows_unknown = mapping.on_unknown == "ignore"
        allows_missing = allows_unknown or mapping.has_missing_code
        lookups.append(
            Lookup(labels, codes[:-2], codes[-2], codes[-1], allows_missing, allows_unknown)
        )
    return out.dtype in CODE_DTYPES and assume(look_up_codes(columns, lookups, out))


def _can_compare_in_float64(known: np.ndarray, column_dtype: np.dtype) -> bool:
    if known.dtype.kind not in "biuf" or len(known) == 0:
        return False
    needs_rounding = known.dtype == np.float32 and column_dtype == np.float64
    return not needs_rounding and max(-float(known[0]), float(known[-1])) < 2**53


def encode_ordinals(mappings: list[CategoryCodes], block: Block) -> Columns:
    """Return a column of codes for each feature. On the CPU, separate arrays save a copy."""
    if block.device.type == "cuda":
        return _encode_into_panel(mappings, block)
    return Columns(tuple(
        encode_column(mappings[index], panel, index, block)[:, None]
        for index, panel in enumerate(iterate_columns(block.X))
    ))  # fmt: skip


def _encode_into_panel(mappings: list[CategoryCodes], block: Block) -> Columns:
    """Return one panel, with a column of codes for each feature."""
    codes = allocate_features(block, len(mappings), mappings[0].codes.dtype)
    write_codes(mappings, block, codes)
    return Columns((codes,))


def encode_one_hot(
    mappings: list[CategoryCodes], column_ranges: list[range], dtype: np.dtype, block: Block
) -> Columns:
    """Return one sparse panel on the CPU, or an `IndicatorPanel` for each feature on a GPU.

    A code is an output column, or -1 for none. `column_ranges` has each feature's columns.
    """
    (codes,) = _encode_into_panel(mappings, block).panels
    if block.device.type == "cpu":
        return Columns((SparsePanel.from_indices(codes, column_ranges[-1].stop, dtype),))
    panels = (
        IndicatorPanel(codes[:, j], columns, dtype) for j, columns in enumerate(column_ranges)
    )
    return Columns(tuple(panel for panel in panels if panel.categories) or (codes[:, :0],))


def decode_labels(
    labels: list[np.ndarray], find_indices: Callable[[Block], list[Any]], block: Block
) -> Columns:
    """Return a column of `labels` for each feature, at the indices from `find_indices`."""
    pairs = zip(labels, find_indices(block), strict=True)
    return Columns(tuple(RawPanel(feature_labels[indices]) for feature_labels, indices in pairs))


def has_missing(categories: np.ndarray) -> bool:
    return len(categories) > 0 and bool(pd.isna(categories[-1]))


def create_category_codes(
    categories: np.ndarray, codes: np.ndarray, unknown_code: Any, on_unknown: Any
) -> CategoryCodes:
    """Return the mapping of each of `categories` to its entry of `codes`."""
    has_missing_code = has_missing(categories)
    labels = normalize_labels(categories[: len(categories) - has_missing_code])
    order = labels.argsort() if np.count_nonzero(labels[:-1] > labels[1:]) else slice(len(labels))
    special_codes = np.array(
        [codes[-1] if has_missing_code else unknown_code, unknown_code]
    ).astype(codes.dtype)
    return CategoryCodes(
        labels[order], np.concatenate([codes[order], special_codes]), has_missing_code, on_unknown
    )


def find_one_hot_indices(
    column_counts: list[int], allows_zeros: list[bool], block: Block
) -> list[np.ndarray]:
    """Return the argmax in each feature's one-hot columns, or their count for a row of zeros."""
    block.check_finite()
    results, start = [], 0
    for column_count, is_allowed in zip(column_counts, allows_zeros, strict=True):
        columns = take_columns(block.X, range(start, start := start + column_count))
        indices = np.full(block.X.n_rows, column_count)
        if column_count and len(indices):
            is_sparse = isinstance(columns.panels[0], SparsePanel)
            values = columns.panels[0].to_scipy() if is_sparse else np.hstack(columns.panels)
            indices = np.where(values.sum(axis=1) == 0, column_count, values.argmax(axis=1))
        if not is_allowed and (indices == column_count).any():
            raise ValueError(
                "Rows with only zeros for a feature can not be inverted when drop=None and "
                "handle_unknown='error'."
            )
        results.append(indices)
    return results


def find_code_indices(codes: list[np.ndarray], block: Block) -> list[np.ndarray]:
    """Return, for each feature, the first index in its `codes` of each row's value."""
    results = []
    for index, (feature_codes, panel) in enumerate(
        zip(codes, iterate_columns(block.X.to_dense()), strict=True)
    ):
        order, values = feature_codes.argsort(kind="stable"), panel[:, 0]
        indices = order[feature_codes[order].searchsorted(values).clip(max=len(feature_codes) - 1)]
        is_unknown = (feature_codes[indices] != values) & ~(
            np.isnan(feature_codes[indices]) & np.isnan(values)
        )
        if is_unknown.any():
            raise ValueError(
                f"{describe_feature(block, index)} contains previously unseen labels, such as "
                f"{values[is_unknown.argmax()]}, which encode no category."
            )
        results.append(indices)
    return results


def write_label_codes(mapping: CategoryCodes, block: Block, out: Array) -> None:
    if try_gpu_lookup([replace(mapping, on_unknown="error")], block.X, out):
        return
    keys = panel_to_keys(next(iterate_columns(block.X)), describe_feature(block, 0), block)
    out[:, 0] = codes = mapping(keys, block)
    if int(codes.min()) < 0:
        code = int(keys.codes[int(codes.argmin())])
        label = keys.values[[code]].tolist()[0] if code >= 0 else np.nan
        raise ValueError(f"{keys.name} contains previously unseen labels, such as {label!r:.80}.")


def write_label_indices(class_count: int, block: Block, out: Array) -> None:
    indices = np.arange(class_count)
    if not try_gpu_lookup([create_category_codes(indices, indices, -1, "error")], block.X, out):
        out[:, 0] = block.device.to_device(find_code_indices([indices], move_to_host(block))[0])
