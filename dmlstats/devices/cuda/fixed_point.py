"""The format of the exact integer sums of `kernels/fixed_point.cuh`."""

from typing import NamedTuple, Self

import cupy
import numpy as np

from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.cuda.column_descriptors import Table
from dmlstats.devices.cuda.launch import count_row_blocks, launch
from dmlstats.devices.cuda.sources import THREADS

_LIMB_BITS, _EXPONENT_BIAS = 32, 2048


class FixedPointFormat(NamedTuple):
    """A sum is an unsigned integer of `limb_count` 32-bit limbs, times 2 ** `exponent`."""

    exponent: int
    limb_count: int

    @classmethod
    def from_weights(cls, weights: Array | None, row_count: int) -> Self:
        """Return the shortest format in which every sum of the rows' weights is exact."""
        low, high = (0, 0) if weights is None or row_count == 0 else _find_weight_bits(weights)
        return cls(low, max(1, -(-(high - low + row_count.bit_length()) // _LIMB_BITS)))

    @property
    def argument(self) -> np.ndarray:
        return np.array(tuple(self), "i4, i4")

    def convert_to_float(self, limbs: Array) -> Array:
        """Round the sums whose limbs run down axis 0, on the host or on the GPU, to float64."""
        sums = limbs[0].astype(np.float64)
        if self.exponent:
            sums *= 2.0**self.exponent
        for limb in range(1, self.limb_count):
            # A limb beyond float64's range is zero, unless the sum itself overflows.
            sums += limbs[limb] * 2.0 ** min(self.exponent + _LIMB_BITS * limb, 1023)
        return sums


def _find_weight_bits(weights: Array) -> tuple[int, int]:
    """Return `low` and `high` such that all weights are multiples of 2**low below 2**high."""
    table, bit_range = Table.from_columns(Columns((weights[:, None],))), cupy.zeros(2, np.int32)
    grid = (count_row_blocks(table.row_count, 4 * THREADS, blocks_per_sm=8),)
    launch("find_weight_bits", grid, table.argument, bit_range)
    low, high = bit_range.get().tolist()
    return (_EXPONENT_BIAS - low, high - _EXPONENT_BIAS) if high else (0, 0)
