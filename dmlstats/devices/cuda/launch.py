"""Kernel launches on the calling thread's current GPU and stream."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from dmlstats.devices.cuda.sources import BLOCKS_PER_SM, OPTIONS, THREADS, get_source

_C_TYPES = {
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "int64",
}
# The driver reserves this much shared memory for each block.
_RESERVED_SHARED_BYTES = 1024


@cache
def _load_kernel(instance: str, gpu_index: int) -> Any:
    # One module for each instance, so that only the instances in use are compiled.
    module = cupy.RawModule(code=get_source(instance), options=OPTIONS, name_expressions=[instance])
    kernel = module.get_function(instance)
    kernel.max_dynamic_shared_size_bytes = get_max_shared_bytes() - kernel.shared_size_bytes
    return kernel


def format_instance_name(template: str, *arguments: np.dtype | int | bool) -> str:
    """Return the C++ name of a template's instance, such as `gram<float,8,true>`."""
    names = (_C_TYPES[a] if isinstance(a, np.dtype) else str(a).lower() for a in arguments)
    return f"{template}<{','.join(names)}>"


def launch(
    instance: str,
    grid: tuple[int, ...],
    *arguments: Any,
    threads: int = THREADS,
    shared_bytes: int = 0,
) -> None:
    """Queue a kernel. A Python int or float is passed in 64 bits, and None as a null pointer."""
    kernel = _load_kernel(instance, cupy.cuda.runtime.getDevice())
    values = tuple(0 if argument is None else argument for argument in arguments)
    kernel(grid, (threads,), values, shared_mem=shared_bytes)


@cache
def _get_attributes(gpu_index: int) -> dict[str, int]:
    return cupy.cuda.Device(gpu_index).attributes


def get_multiprocessor_count() -> int:
    return _get_attributes(cupy.cuda.runtime.getDevice())["MultiProcessorCount"]


def get_max_shared_bytes(blocks_per_sm: int = 1) -> int:
    """Return each block's shared memory, with `blocks_per_sm` blocks on a multiprocessor."""
    attributes = _get_attributes(cupy.cuda.runtime.getDevice())
    if blocks_per_sm == 1:
        return attributes["MaxSharedMemoryPerBlockOptin"]
    return attributes["MaxSharedMemoryPerMultiprocessor"] // blocks_per_sm - _RESERVED_SHARED_BYTES


def count_row_blocks(
    row_count: int, tile_rows: int, column_blocks: int = 1, blocks_per_sm: int = BLOCKS_PER_SM
) -> int:
    """Return the number of blocks along the rows with which the grid runs in one wave."""
    resident_blocks = blocks_per_sm * get_multiprocessor_count()
    return max(1, min(resident_blocks // column_blocks, -(-row_count // tile_rows)))


def plan_element_grid(element_count: int) -> tuple[int]:
    """Return the grid of a kernel that has one thread for each element."""
    return (max(1, -(-element_count // THREADS)),)
