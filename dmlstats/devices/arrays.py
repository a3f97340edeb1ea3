"""Operations on small results, each of which may be a NumPy array, a number or a GPU array.

NumPy's functions dispatch to CuPy, but the two kinds of array cannot be operands of one call.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from dmlstats.devices.columns import Array

_HOST_TYPES = (np.ndarray, np.generic, float, int)
# Up to this many elements in total, copying GPU arrays costs less than one launch for each.
MAX_STACKED_ELEMENTS = 2**22


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """Return a NumPy array that starts on a cache line, so that its rows span fewer lines."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def is_on_gpu(array: Array) -> bool:
    return not isinstance(array, _HOST_TYPES)


def get_namespace(*arrays: Array) -> Any:
    """Return the `cupy` module if any array is on a GPU, and otherwise `numpy`."""
    for array in arrays:
        if not isinstance(array, _HOST_TYPES):
            import cupy

            return cupy
    return np


def colocate(*arrays: Array) -> Sequence[Array]:
    """Return the arrays as they are, or all on the current GPU if any is there."""
    if (namespace := get_namespace(*arrays)) is np:
        return arrays
    return [array if is_on_gpu(array) else namespace.asarray(array) for array in arrays]


def prepare_reduction(vector: Array) -> Array:
    """Return a vector as float64, and on a GPU contiguous.

    CuPy reduces a strided vector with a single thread block, which is far slower than a copy.
    """
    return vector.astype(np.float64, "C" if is_on_gpu(vector) else "K", copy=False)


def shares_memory(first: Array, second: Array) -> bool:
    """Do `np.shares_memory` for arrays on one device, from their addresses and strides alone.

    CuPy's own function sorts the addresses of all the elements, in 40 bytes for each.
    """
    if first.size == 0 or second.size == 0:
        return False
    return np.shares_memory(_view_layout(first), _view_layout(second))


def _view_layout(array: Array) -> np.ndarray:
    """Return a NumPy array with the same addresses. Reading a GPU array's view would crash."""
    if not is_on_gpu(array):
        return array
    interface = {"data": (array.data.ptr, True), "typestr": array.dtype.str, "version": 3}
    interface |= {"shape": array.shape, "strides": array.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def stack_arrays(arrays: Sequence[Array]) -> Array:
    """Stack arrays of one shape along a new first axis. A single array is not copied."""
    first, *_ = arrays = colocate(*arrays)
    if len(arrays) == 1:
        return first[None]
    # `stack` would spend Python time on a view of each array.
    vectors = arrays if first.ndim else [array[None] for array in arrays]
    return np.concatenate(vectors).reshape(len(arrays), *first.shape)


def sum_arrays(arrays: Sequence[Array]) -> Array:
    """Return the elementwise sum of arrays or numbers. A single one is not copied."""
    gpu_arrays = [array for array in arrays if not isinstance(array, _HOST_TYPES)]
    if gpu_arrays and len(gpu_arrays) < len(arrays):
        host_sum = sum_arrays([array for array in arrays if not is_on_gpu(array)])
        return np.add(*colocate(sum_arrays(gpu_arrays), host_sum))
    if len(gpu_arrays) > 2 and len(arrays) * arrays[0].size <= MAX_STACKED_ELEMENTS:
        return stack_arrays(arrays).sum(axis=0)
    if len(arrays) == 1:
        return arrays[0]
    total = arrays[0] + arrays[1]
    for array in arrays[2:]:
        if isinstance(total, np.ndarray) and total.dtype == np.float64:
            total += array
        else:
            total = total + array
    return total


def to_scalar[T](value: Array, scalar_type: type[T]) -> T:
    """Convert a host value to `scalar_type`. A GPU value stays a zero-dimensional array."""
    return value if is_on_gpu(value) else scalar_type(value)  # type: ignore[call-arg]


def pack_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate arrays and numbers into one float64 vector, on the GPU if any is there."""
    host_arrays = [array for array in arrays if not is_on_gpu(array)]
    if len(host_arrays) == len(arrays):
        return np.concatenate(arrays, axis=None, dtype=np.float64)
    uploads = iter(())
    if host_arrays:
        buffer = get_namespace(*arrays).asarray(pack_arrays(host_arrays))
        uploads = iter(unpack_arrays(buffer, [(np.size(array),) for array in host_arrays]))
    vectors = [array.ravel() if is_on_gpu(array) else next(uploads) for array in arrays]
    # CuPy concatenates many arrays in one launch only if they have one dtype.
    return np.concatenate([vector.astype(np.float64, copy=False) for vector in vectors])


def unpack_arrays(buffer: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Return views of consecutive ranges of a vector, with the given shapes."""
    bounds = pairwise(accumulate(map(prod, shapes), initial=0))
    return [
        buffer[start:stop].reshape(shape)
        for (start, stop), shape in zip(bounds, shapes, strict=True)
    ]


def get_shape(array: Array) -> tuple[int, ...]:
    return getattr(array, "shape", ())


def download_arrays(arrays: Sequence[Array]) -> list[Array]:
    """Return the arrays on the host, from one copy. Those from the GPU become float64."""
    gpu_arrays = [array for array in arrays if is_on_gpu(array)]
    if not gpu_arrays:
        return list(arrays)
    downloads = iter(unpack_arrays(pack_arrays(gpu_arrays).get(), [a.shape for a in gpu_arrays]))
    return [next(downloads) if is_on_gpu(array) else array for array in arrays]
