"""A CuPy emulator, on which the real CUDA launchers and kernel sources run on the CPU.

It has two small GPUs, and raises on what would be undefined on a real one: arrays do not mix with
NumPy's or across GPUs, launches are checked against the kernel's signature, and queued work runs
only when something waits for it. It needs g++, and does not model speed.

Call `install()` in each process, as with `client.run(install)`, or use `with emulate_cupy():`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.devices.emulator import arrays, kernels, nccl, runtime

_AS_IN_NUMPY = [
    "concatenate", "stack", "isnan", "isinf", "isfinite", "where", "sqrt", "copyto", "add",
    "multiply", "minimum", "maximum", "empty_like", "zeros_like", "ascontiguousarray",
    "asfortranarray", "broadcast_to", "sort", "argsort", "searchsorted", "unique", "bincount",
    "cumsum", "argmax", "argmin", "exp", "expm1", "log", "log1p", "logaddexp", "abs", "sign",
    "floor", "clip", "nonzero", "flatnonzero", "count_nonzero", "take", "take_along_axis", "diff",
    "arange", "ones", "full", "ones_like", "full_like", "sum", "min", "max", "any", "all", "mean",
    "subtract", "divide", "matmul", "repeat", "column_stack", "hstack", "vstack", "partition",
    "transpose",
    "tile", "fill_diagonal", "histogram", "argpartition",
]  # fmt: skip


def _create_module(name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    return module


def _create_modules():
    pool = runtime.MemoryPool()
    cuda = _create_module(
        "cupy.cuda",
        nccl=nccl,
        Device=runtime.Device,
        Event=runtime.Event,
        Stream=runtime.Stream,
        MemoryPool=runtime.MemoryPool,
        MemoryAsyncPool=runtime.MemoryPool,
        get_allocator=lambda: pool.malloc,
        get_current_stream=runtime.get_current_stream,
        alloc_pinned_memory=lambda size: np.empty(size, np.uint8).data,
        runtime=SimpleNamespace(
            getDevice=runtime.get_current_gpu,
            getDeviceProperties=lambda index: {"name": b"Emulated GPU"},
            getDeviceCount=lambda: runtime.GPUS,
            CUDARuntimeError=runtime.CUDARuntimeError,
        ),
    )
    cublas = _create_module("cupy.cublas", syrk=arrays.syrk)
    cupy = _create_module(
        "cupy",
        __version__="14.0.0",
        cuda=cuda,
        cublas=cublas,
        ndarray=arrays.ndarray,
        empty=arrays.empty,
        zeros=arrays.zeros,
        asarray=arrays.asarray,
        from_dlpack=arrays.from_dlpack,
        asnumpy=lambda a: a.get() if isinstance(a, arrays.ndarray) else np.asarray(a),
        RawModule=kernels.RawModule,
        linalg=SimpleNamespace(qr=arrays.emulate_function(np.linalg.qr)),
        random=SimpleNamespace(default_rng=arrays.Generator),
        get_default_memory_pool=lambda: pool,
        **{name: arrays.emulate_function(getattr(np, name)) for name in _AS_IN_NUMPY},
    )
    cupy.add.at = arrays.emulate_function(np.add.at)
    return {module.__name__: module for module in (cupy, cuda, cublas)}


MODULES = _create_modules()


def install() -> None:
    """Make `import cupy` return the emulator."""
    sys.modules.update(MODULES)


@contextmanager
def emulate_cupy() -> Iterator[None]:
    """Install the emulator, and on exit remove it and the devices that were created on it."""
    from dmlstats.devices import _devices

    if sys.modules.get("cupy") is MODULES["cupy"]:
        yield
        return
    install()
    try:
        yield
    finally:
        for name in MODULES:
            del sys.modules[name]
        for index in range(runtime.GPUS):
            _devices.pop(("cuda", index), None)
