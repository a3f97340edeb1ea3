"""The launchers for imputation, category coding and polynomial terms.

They run on the current GPU. Each returns a boolean on the GPU: whether all the values were valid.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import format_instance_name
from dmlstats.devices.cuda.windows import launch_windows

CODE_DTYPES = tuple(map(np.dtype, ["f4", "f8", "i4", "i8"]))
# The kernel's `Lookup` and `NO_LABEL`.
_LOOKUP = np.dtype("f8, f8, f8, i4, i4, i4, ?, ?", align=True)
_NO_LABEL = -2
# Integer labels are indexed directly if their range is at most this many times their number.
_MAX_RANGE_PER_LABEL, _MIN_DIRECT_RANGE = 8, 128
# Four blocks then fit on a multiprocessor of 192 KB.
_MAX_SHARED_BYTES = 47 * 1024


class Lookup(NamedTuple):
    """Maps one column's values to codes: `labels[i]` to `codes[i]`, which is -1 or more.

    `labels` is not empty, strictly ascending, and below 2⁵³ in magnitude. A NaN gets
    `missing_code`, and any other value `unknown_code`. Either is invalid unless it is allowed.
    """

    labels: np.ndarray
    codes: np.ndarray
    missing_code: float
    unknown_code: float
    allows_missing: bool
    allows_unknown: bool


def fill_missing(columns: Columns, marker: float, fills: np.ndarray, out: Array) -> Array:
    """Copy the first columns with `fills` for NaN and `marker`, and the others as masks of those.

    `out` is float32 or float64. An infinity in a filled column is invalid.
    """
    markers = columns.round_shift(np.full(columns.n_columns, marker))
    parameters = cupy.asarray(np.concatenate([markers, fills], dtype=np.float64))
    arguments = parameters, parameters[len(markers) :], np.int32(len(fills))
    return _map_columns("fill_missing", columns, out, *arguments)


def copy_columns(columns: Columns, out: Array) -> None:
    """Copy columns of any kind to a float32 or float64 array."""
    fill_missing(columns, np.nan, np.full(columns.n_columns, np.nan), out)


def look_up_codes(columns: Columns, lookups: Sequence[Lookup], out: Array) -> Array:
    """Write each value's code to `out`, whose dtype is in `CODE_DTYPES`. Infinity is invalid."""
    records, tables, word_count = [], [], 0
    for lookup in lookups:
        first_label, search_labels, entries = _build_lookup_table(lookup)
        label_words = search_labels.view(np.int32)
        records.append((
            first_label, lookup.missing_code, lookup.unknown_code, len(entries),
            word_count + len(label_words), word_count if len(label_words) else -1,
            lookup.allows_missing, lookup.allows_unknown,
        ))  # fmt: skip
        # The padding aligns the next column's float64 labels.
        tables += [label_words, entries, entries[: len(entries) % 2]]
        word_count += len(label_words) + len(entries) + len(entries) % 2
    record_words = np.array(records, _LOOKUP).view(np.int32)
    words = cupy.asarray(np.concatenate([record_words, *tables]))
    shared_words = word_count if 4 * word_count <= _MAX_SHARED_BYTES else 0
    arguments = words, words[len(record_words) :], np.int32(shared_words)
    return _map_columns("look_up_codes", columns, out, *arguments, shared_bytes=4 * shared_words)


def _build_lookup_table(lookup: Lookup) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the first label, the labels to search if they are not indexed, and the entries."""
    labels, codes = lookup.labels.astype(np.float64), lookup.codes.astype(np.int32)
    first_label, label_range = labels.item(0), labels.item(-1) - labels.item(0) + 1
    max_range = max(_MAX_RANGE_PER_LABEL * len(labels), _MIN_DIRECT_RANGE)
    if label_range > max_range or np.count_nonzero(labels % 1):
        return 0.0, labels, codes
    entries = codes
    if label_range > len(labels):
        entries = np.full(int(label_range), _NO_LABEL, np.int32)
        entries[(labels - first_label).astype(np.intp)] = codes
    return first_label, labels[:0], entries


def multiply_terms(
    columns: Columns, terms: np.ndarray, output_terms: np.ndarray, out: Array
) -> Array:
    """Write the products `output_terms` to `out`. NaN and infinity are invalid.

    Term 0 is 1. Term t is the feature `terms[t, 0]` times the earlier term `terms[t, 1]`.
    """
    indices = cupy.asarray(np.concatenate([terms.ravel(), output_terms], dtype=np.int32))
    return _map_columns("multiply_terms", columns, out, indices, indices[terms.size :])


def _map_columns(
    template: str, columns: Columns, out: Array, *arguments: Array, shared_bytes: int = 0
) -> Array:
    table, is_valid = Table.from_columns(columns), cupy.ones(1, bool)
    instance = format_instance_name(template, out.dtype)
    launch_windows(instance, out, table.argument, *arguments, is_valid, shared_bytes=shared_bytes)
    return is_valid
