"""Launchers that count labels and turn them into codes."""

from collections.abc import Sequence

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.column_descriptors import describe_column
from dmlstats.devices.cuda.launch import count_row_blocks, format_instance_name, launch
from dmlstats.devices.cuda.sources import THREADS
from dmlstats.devices.kernel_api.grouped import EncodedLabels, LabelCounts

# As in labels.cu.
_HEADER_SIZE, _TILE_ROWS, _BLOCKS_PER_SM = 5, 8 * THREADS, 3
# The table of counts grows with the number of rows, between these powers of two. The smallest size
# comes to the host with the header, so that most columns need only one copy.
_MIN_TABLE_BITS, _MAX_TABLE_BITS = 12, 20
# Bounds the scratch memory of sorting and searching.
_CHUNK_ROWS = 2**25


def count_codes(codes: Array, group_count: int) -> Array:
    """Queue a count of each code from 0 to `group_count` − 1."""
    # Code -1 wraps to the table's last entry, which belongs to no group.
    return _launch_count([codes], group_count.bit_length())[_HEADER_SIZE:][:group_count]


def encode_labels(column: Array) -> EncodedLabels:
    if (window := _count_window([column])) is None:
        return _encode_by_sorting(column)
    (minimum,), counts = window
    offsets = np.flatnonzero(counts)
    values = (offsets + minimum).astype(column.dtype)
    if minimum == 0 and len(offsets) == len(counts) and column.dtype in (np.int32, np.int64):
        return EncodedLabels(column, values, counts)
    codes, lookup = cupy.empty(len(column), np.int32), (counts > 0).cumsum(dtype=np.int32) - 1
    launch(
        "look_up_codes", (max(1, -(-len(column) // _TILE_ROWS)),), describe_column(column),
        len(column), minimum, cupy.asarray(lookup), codes,
    )  # fmt: skip
    return EncodedLabels(codes, values, counts[offsets])


def count_combinations(columns: Sequence[Array]) -> LabelCounts | None:
    window = _count_window(columns)
    if window is None or window[1].sum() < len(columns[0]):
        return None
    minima, counts = window
    marginals = [counts] if len(columns) == 1 else [counts.any(axis=1), counts.any(axis=0)]
    offsets = [np.flatnonzero(marginal) for marginal in marginals]
    values = [
        (column_offsets + minimum).astype(column.dtype)
        for column_offsets, minimum, column in zip(offsets, minima, columns, strict=True)
    ]
    return LabelCounts(values, counts[np.ix_(*offsets)])


def _launch_count(columns: Sequence[Array], bit_count: int) -> Array:
    """Queue `count_labels`, and return its header and its table in one array."""
    row_count = len(columns[0])
    result = cupy.zeros(_HEADER_SIZE + (1 << bit_count * len(columns)), np.uint64)
    launch(
        format_instance_name("count_labels", len(columns)),
        (count_row_blocks(row_count, _TILE_ROWS, blocks_per_sm=_BLOCKS_PER_SM),),
        describe_column(columns[0]), describe_column(columns[-1]), row_count, np.int32(bit_count),
        result,
    )  # fmt: skip
    return result


def _count_window(columns: Sequence[Array]) -> tuple[list[int], np.ndarray] | None:
    """Return each column's minimum, and the counts from there on, with an axis for each column.

    Return None unless the labels are whole numbers in a narrow range, and there are some.
    """
    table_bits = min(max(len(columns[0]).bit_length(), _MIN_TABLE_BITS), _MAX_TABLE_BITS)
    bit_count = table_bits // len(columns)
    result, size = _launch_count(columns, bit_count), 1 << bit_count
    prefix = result[: _HEADER_SIZE + 2**_MIN_TABLE_BITS].get()
    has_fraction, *bounds = prefix[: 1 + 2 * len(columns)].tolist()
    minima = [2**63 - 1 - bound for bound in bounds[1::2]]
    spans = [bound - 2**63 - low + 1 for bound, low in zip(bounds[::2], minima, strict=True)]
    if has_fraction or not all(0 < span <= size for span in spans):
        return None
    starts, row_size = [minimum % size for minimum in minima], size ** (len(columns) - 1)
    is_in_prefix = min(starts[0] + spans[0], size) * row_size <= 2**_MIN_TABLE_BITS
    counts = (prefix if is_in_prefix else result)[_HEADER_SIZE:]
    counts = counts.reshape(-1, size) if len(columns) == 2 else counts
    for start, span in zip(starts, spans, strict=True):
        wrapped = counts[: max(0, start + span - size)]
        counts = counts[start : start + span]
        counts = (np.concatenate([counts, wrapped]) if len(wrapped) else counts).T
    return minima, (counts if is_in_prefix else counts.get()).astype(np.int64)


def _encode_by_sorting(column: Array) -> EncodedLabels:
    chunks = [slice(start, start + _CHUNK_ROWS) for start in range(0, len(column), _CHUNK_ROWS)]
    values, has_nan = column[:0], False
    for rows in chunks:
        labels = column[rows]
        if column.dtype.kind == "f":
            labels = labels[labels == labels]
            has_nan |= len(labels) < len(column[rows])
        values = cupy.unique(cupy.concatenate([values, labels]))
    codes = cupy.empty(len(column), np.int32)
    for rows in chunks:
        labels = column[rows]
        indices = cupy.searchsorted(values, labels)
        codes[rows] = cupy.where(labels == labels, indices, -1) if has_nan else indices
    return EncodedLabels(codes, values.get(), None)
