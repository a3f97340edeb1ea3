"""Emulated GPU arrays, in host memory.

Assignments and transfers are queued. Any other operation first runs the current stream's queue,
and no other stream's. As in CuPy's pool, the next allocation on a stream may overwrite the dropped
arrays that it allocated, whatever other streams still have to do with them.
"""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.devices.emulator.runtime import (
    Device,
    get_current_gpu,
    get_current_stream,
    has_queued_work,
    memory,
)

_DLPACK_CUDA = 2
_ATTRIBUTES = {"shape", "dtype", "strides", "ndim", "size", "itemsize", "nbytes", "flags"}
_METHODS = {
    "sum", "min", "max", "mean", "any", "all", "astype", "copy", "ravel", "reshape", "view",
    "diagonal", "transpose", "argmax", "argmin", "argsort", "sort", "cumsum", "clip", "take",
    "nonzero", "repeat", "fill", "squeeze", "var", "std", "round",
}  # fmt: skip
# What NumPy takes and CuPy does not.
_ABSENT_KEYWORDS = {"initial", "subok", "where"}
_UFUNC_KEYWORDS = {"out", "dtype", "casting"}
_REDUCING_UFUNCS = np.add, np.multiply
_REDUCTIONS = {"sum", "mean", "min", "max", "any", "all", "argmin", "argmax", "count_nonzero"}
# All other functions return new arrays in C order, whatever the order of their operands.
_TAKES_ORDER = {
    "asarray", "astype", "copy", "asfortranarray", "ones", "full", "empty_like", "zeros_like",
    "ones_like", "full_like",
}  # fmt: skip

# The numbers of elements that reductions have left to a single thread block. CuPy gives each output
# element at most one block, except in a reduction of a whole contiguous array.
SINGLE_BLOCK_LENGTHS = set()


class ndarray(NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __init__(self, values, gpu=None, base=None):
        self.values = values
        self.device = Device(gpu)
        self.base = base
        if base is None:
            memory.track(self)
            _join_pool(self)

    def __getattr__(self, name):
        if name in _ATTRIBUTES:
            return getattr(self.values, name)
        if name in _METHODS:
            return partial(emulate_function(getattr(np.ndarray, name)), self)
        raise AttributeError(name)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if method in ("reduce", "accumulate", "reduceat") and ufunc not in _REDUCING_UFUNCS:
            raise NotImplementedError(f"`{ufunc.__name__}.{method}` is not supported yet")
        return emulate_function(ufunc if method == "__call__" else getattr(ufunc, method))(
            *inputs, **keywords
        )

    def __array_function__(self, function, types, arguments, keywords):
        from tests.devices.emulator import MODULES

        cupy_function = getattr(MODULES["cupy"], function.__name__, None)
        return NotImplemented if cupy_function is None else cupy_function(*arguments, **keywords)

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        # Streams and the array itself stand for their pointers and for a capsule.
        stream.wait_event(get_current_stream(self.device.id).record())
        return self

    def __reduce__(self):
        return asarray, (self.get(order="A"),)

    def __sizeof__(self):
        return self.nbytes

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __getitem__(self, key):
        key = _normalize_index(key)
        if any(isinstance(element, ndarray | list) for element in key):
            return emulate_function(np.ndarray.__getitem__)(self, key)
        # The ellipsis keeps a single value a view, as on a GPU.
        return self._create_view(self.values[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        target, source, key = _unwrap((self, value, _normalize_index(key)))
        get_current_stream().queue(partial(target.__setitem__, key, source))

    def _create_view(self, values):
        return ndarray(values, self.device.id, self if self.base is None else self.base)

    @property
    def T(self):
        return self._create_view(self.values.T)

    @property
    def data(self):
        is_allocated = (self if self.base is None else self.base).size > 0
        return SimpleNamespace(ptr=self.values.ctypes.data if is_allocated else 0)

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty_like(self.values, order=order)
        self._transfer(out, out, self.values, stream)
        if blocking:
            (stream or get_current_stream()).synchronize()
        return out

    def set(self, arr, stream=None):
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        self._transfer(arr, self.values, arr, stream)

    def _transfer(self, host_array, target, source, stream):
        if not isinstance(host_array, np.ndarray) or not host_array.flags.forc:
            raise TypeError("The host side of a transfer must be a contiguous NumPy array.")
        if (host_array.shape, host_array.dtype) != (self.shape, self.dtype):
            raise ValueError("A transfer needs the same shape and type on both sides.")
        (stream or get_current_stream()).queue(partial(np.copyto, target, source))


def _join_pool(array):
    def release(values):
        # Queued kernels may hold only its address, so the memory must outlive them.
        if has_queued_work():
            stream.released.append(partial(_poison, values))

    stream = get_current_stream(array.device.id)
    stream.reuse_memory()
    weakref.finalize(array, release, array.values)


def _poison(values):
    values.ravel("K").view(np.uint8)[:] = 0xFF  # NaN, so that a read of it changes the result.


def _check_call(function, arguments, keywords):
    unsupported = keywords.keys() & _ABSENT_KEYWORDS if function is not np.copyto else ()
    if function.__name__ in {"min", "max"}:
        unsupported = unsupported or keywords.keys() & {
            "out"
        }  # CuPy 14.2 passes it to CUB as the dtype.
    if isinstance(function, np.ufunc):
        unsupported = keywords.keys() - _UFUNC_KEYWORDS
        if any(isinstance(operand, list | tuple) for operand in arguments):
            raise TypeError("Unsupported type: a sequence")
    if unsupported:
        raise TypeError(f"Wrong arguments {unsupported}")


def _normalize_index(key):
    """Return an index as a tuple. Here alone, CuPy takes NumPy's arrays."""
    elements = key if isinstance(key, tuple) else (key,)
    return tuple(
        ndarray(element.copy()) if isinstance(element, np.ndarray) else element
        for element in elements
    )


def _unwrap(item, arrays=None):
    if isinstance(item, tuple | list):
        return type(item)(_unwrap(element, arrays) for element in item)
    if isinstance(item, np.ndarray):
        raise TypeError(f"Unsupported type {type(item)}")
    if not isinstance(item, ndarray):
        return item
    if item.device.id != get_current_gpu():
        raise ValueError(
            f"An array is on GPU {item.device.id}, but {get_current_gpu()} is current."
        )
    if arrays is not None:
        arrays.append(item)
    return item.values


def emulate_function(function):
    """Wrap a NumPy function to take and return GPU arrays, even for one value, as in CuPy."""

    def emulated(*arguments, **keywords):
        _check_call(function, arguments, keywords)
        inputs = []
        arguments = _unwrap(arguments, inputs)
        keywords = {name: _unwrap(value, inputs) for name, value in keywords.items()}
        get_current_stream().run_queued()
        with np.errstate(all="ignore"):
            result = function(*arguments, **keywords)
        if function.__name__ in _REDUCTIONS:
            _record_reduction(arguments[0], result)
        return wrap(result, inputs)

    def wrap(result, inputs):
        if result is None:
            return None
        if isinstance(result, tuple):
            return tuple(wrap(element, inputs) for element in result)
        for array in inputs:
            if result is array.values:
                return array
            if np.may_share_memory(result, array.values):
                return array._create_view(result)
        return ndarray(np.asarray(result, order="K" if function.__name__ in _TAKES_ORDER else "C"))

    return emulated


def _record_reduction(values, result):
    if np.size(result) and (np.ndim(result) or not values.flags.forc):
        SINGLE_BLOCK_LENGTHS.add(values.size // np.size(result))


def empty(shape, dtype=float, order="C"):
    values = np.empty(shape, dtype, order)
    if values.dtype.char not in "?bhilqBHILQefdFD" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    _poison(values)
    return ndarray(values)


def zeros(shape, dtype=float, order="C"):
    array = empty(shape, dtype, order)
    array[...] = 0
    return array


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if isinstance(a, ndarray):
        return emulate_function(np.asarray)(a, dtype, order)
    values = np.array(a, dtype, order=order or "K")
    array = empty(values.shape, values.dtype, "C" if values.flags.c_contiguous else "F")
    get_current_stream().queue(partial(np.copyto, array.values, values))
    if blocking:
        get_current_stream().synchronize()
    return array


def from_dlpack(array, *, device=None, copy=None):
    kind, gpu = array.__dlpack_device__()
    if kind != _DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    return array.__dlpack__(stream=get_current_stream(gpu))[...]


def syrk(trans, a, out=None, alpha=1.0, beta=0.0, lower=False):
    assert a.dtype == out.dtype
    assert a.flags.c_contiguous == out.flags.c_contiguous, "CuPy would copy the matrix"

    def update(a, out):
        product = alpha * (a.T @ a if trans == "T" else a @ a.T) + (beta * out if beta else 0)
        half = np.tri(len(out), dtype=bool)
        np.copyto(out, product, where=half if lower else half.T)
        return out

    return emulate_function(update)(a, out)


class Generator:
    def __init__(self, seed=None):
        self._generator = np.random.default_rng(seed)

    def __getattr__(self, name):
        return emulate_function(getattr(self._generator, name))
