"""Launchers that center float64 sums on the current GPU, where their results stay."""

import cupy
import numpy as np

from dmlstats.devices.columns import Array
from dmlstats.devices.cuda.launch import launch, plan_element_grid


def center_sums(weight: Array, total: Array, squares: Array, rounding_ratio: float) -> Array:
    """Return the offsets and the centered sums of squares, stacked, for arrays of one shape."""
    out = cupy.empty((2, *total.shape), np.float64)
    inputs = map(cupy.ascontiguousarray, (weight, total, squares))
    launch("center_sums", plan_element_grid(total.size), *inputs, total.size, rounding_ratio, out)
    return out


def center_products(gram: Array, weight: Array, offset: Array, squares: Array) -> Array:
    """Return the centered products for a Gram matrix about the origin of these moments."""
    out = cupy.empty(gram.shape, np.float64)
    gram = gram if gram.strides[1] == gram.itemsize else cupy.ascontiguousarray(gram)
    moments = map(cupy.ascontiguousarray, (weight, offset, squares))
    row_stride = gram.strides[0] // gram.itemsize
    launch(
        "center_products", plan_element_grid(out.size), gram, row_stride, *moments, len(out), out
    )
    return out
