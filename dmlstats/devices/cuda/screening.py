"""Points as `kernels/screening.cuh` reads them."""

from dataclasses import dataclass
from typing import Self

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import format_instance_name, launch, plan_element_grid

_PACKED_POINTS = np.dtype("i8, i8, i8, i4, i4, i4, i4")
_VECTOR_BYTES = 16
TILE_POINTS = 8
# By item size, the most tiles whose scores a warp's registers hold.
MAX_TILES = {4: 8, 8: 4}


@dataclass(frozen=True)
class PackedPoints:
    """Kernels take `argument` by value. It refers to `origin` and to the `storage` of the rest."""

    argument: np.ndarray
    origin: Array
    storage: Array

    @classmethod
    def from_points(cls, points: Array, origin: Array) -> Self:
        """Pack row-major points about an `origin` of their dtype, padded to whole quads."""
        (point_count, column_count), itemsize = points.shape, points.itemsize
        tile_count = -(-point_count // (TILE_POINTS * MAX_TILES[itemsize])) * MAX_TILES[itemsize]
        vector_count = origin.nbytes // _VECTOR_BYTES
        factor_bytes = -(-vector_count // 4) * tile_count * 32 * _VECTOR_BYTES
        storage = cupy.empty(factor_bytes + tile_count * TILE_POINTS * 2 * itemsize, np.uint8)
        addresses = storage.data.ptr, storage.data.ptr + factor_bytes, origin.data.ptr
        argument = np.array((*addresses, point_count, tile_count, vector_count, 0), _PACKED_POINTS)
        launch(
            format_instance_name("pack_points", points.dtype), plan_element_grid(32 * tile_count),
            points, np.int32(column_count), argument,
        )  # fmt: skip
        return cls(argument, origin, storage)


def choose_origin(points: np.ndarray) -> np.ndarray:
    """Return each column's median. The scores' errors grow with the distance from the origin."""
    return np.sort(points, axis=0)[len(points) // 2]
