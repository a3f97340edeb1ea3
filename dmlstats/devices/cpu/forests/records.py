"""The temporary records of the CPU's forest kernels, and how those kernels are compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import get_row_pointer
from dmlstats.devices.kernel_api.forests import BIN_COUNT, BITMAP_WORDS, ENTROPY, Record

# Integers up to this have their x log x in a table.
_LOG_TABLE_SIZE = 4096
_BITS_OF_ROOT_HALF, _LOG_2 = 0x3FE6A09E667F3BCD, 0.6931471805599453
# The histograms that one read of the rows fills should stay in the L2 cache.
_MAX_GROUP_ELEMENTS = 2**15

# A pointer to an array's elements, which needs no reference counting.
type Pointer = Any


def exact_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel whose arithmetic is neither reordered nor fused."""
    return kernel(function, fastmath=False, forceinline=True)


def exact_subroutine(function: Callable[..., Any]) -> Any:
    return subroutine(function, fastmath=False, forceinline=True)


class Scratch(NamedTuple):
    """One thread's temporary arrays. Subroutines get pointers to them, from `get_pointers`."""

    feature_kinds: Any
    feature_order: Any  # The identity, except during a node's search.
    histograms: Any  # A group of features' histograms. All zero between searches.
    bitmaps: Any  # The bins that occur in each of those histograms.
    bin_order: Any
    bin_scores: Any  # For the absolute error, followed by the left and the right medians.
    extremes: Any  # Each target's minimum in the node, then each one's maximum.
    totals: Any  # The node's cell, then each channel's term of the impurity.
    scales: Any  # Each channel's factor from normalized sums to the criterion's unit.
    side_sums: Any  # The channels' sums in the left child, then in the right one.
    x_log_x: Any

    @classmethod
    def allocate(cls, settings: Record, feature_kinds: np.ndarray) -> "Scratch":
        width, channel_count = settings["cell_width"], settings["channel_count"]
        group_size = max(1, _MAX_GROUP_ELEMENTS // (BIN_COUNT * width))
        return cls(
            feature_kinds=np.array(feature_kinds, np.int8),
            feature_order=np.arange(len(feature_kinds), dtype=np.int32),
            histograms=np.zeros((group_size, BIN_COUNT * width)),
            bitmaps=np.zeros((group_size, BITMAP_WORDS), np.uint64),
            bin_order=np.zeros(BIN_COUNT + 1, np.int64),
            bin_scores=np.zeros(3 * BIN_COUNT),
            extremes=np.zeros(2 * settings["target_count"]),
            totals=np.zeros(width + channel_count),
            scales=np.ones(channel_count),
            side_sums=np.zeros(2 * channel_count),
            x_log_x=_tabulate_x_log_x() if settings["criterion"] == ENTROPY else np.zeros(1),
        )


class NodeRows(NamedTuple):
    """Pointers to the table of bins, and to the rows of one node.

    Row i has the bins of `indices[i]`. `targets` and `amounts`, what it adds to its channels, have
    one value for each target.
    """

    bins: Pointer
    indices: Pointer
    weights: Pointer
    targets: Pointer
    amounts: Pointer
    row_count: int


@exact_subroutine
def get_pointers(arrays: Scratch) -> Scratch:
    return Scratch(
        get_row_pointer(arrays.feature_kinds, 0),
        get_row_pointer(arrays.feature_order, 0),
        get_row_pointer(arrays.histograms, 0),
        get_row_pointer(arrays.bitmaps, 0),
        get_row_pointer(arrays.bin_order, 0),
        get_row_pointer(arrays.bin_scores, 0),
        get_row_pointer(arrays.extremes, 0),
        get_row_pointer(arrays.totals, 0),
        get_row_pointer(arrays.scales, 0),
        get_row_pointer(arrays.side_sums, 0),
        get_row_pointer(arrays.x_log_x, 0),
    )


@exact_subroutine
def compute_x_log_x(scratch: Scratch, count: float) -> float:
    """Return x log x for a whole number, or 0 for 0."""
    return scratch.x_log_x[int(count)] if count < _LOG_TABLE_SIZE else count * compute_log(count)


@exact_subroutine
def compute_log(value: float) -> float:
    """Return the logarithm of a normal number, within 4 units in the last place.

    The math libraries of CPUs and GPUs differ in the last bit, which would change the trees.
    """
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, 0.0
    for i in range(10):  # The Taylor series of 2 artanh(ratio) / ratio.
        series = series * square + 2 / (19 - 2 * i)
    return exponent * _LOG_2 + ratio * series


@exact_kernel
def _tabulate_x_log_x() -> np.ndarray:
    table = np.zeros(_LOG_TABLE_SIZE)
    for count in range(1, _LOG_TABLE_SIZE):
        table[count] = count * compute_log(np.float64(count))
    return table
