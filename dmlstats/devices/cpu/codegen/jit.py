"""How CPU kernels are compiled, and the vector registers that they are compiled for."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, NamedTuple

import numba
import numba.extending
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import CPUDispatcher

from dmlstats.devices.cpu.codegen.cached_kernel import CachedKernel
from dmlstats.devices.cpu.codegen.lazy_binding import LazySubroutine, create_lazy_call
from dmlstats.devices.cpu.codegen.llvm_ir import INT64
from dmlstats.devices.cpu.codegen.pipeline import (
    KernelCompiler,
    SubroutineCompiler,
)

_FEATURES = (vars(numba.config)["CPU_FEATURES"] or get_host_cpu_features()).split(",")
_HAS_AVX512 = "+avx512f" in _FEATURES

VECTOR_BYTES = 64 if _HAS_AVX512 else 32 if "+avx" in _FEATURES else 16
VECTOR_REGISTERS = 16 if "+sse2" in _FEATURES and not _HAS_AVX512 else 32

# Not `fastmath=True`: that would let LLVM delete the checks for NaN.
_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "nogil": True,
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def as_read_only(values: Any, dtype: Any = None) -> np.ndarray:
    """Return a contiguous, aligned, read-only view or copy of `values`. None gives an empty array.

    Numba compiles a kernel again for each combination of an argument's flags.
    """
    array = np.ascontiguousarray(() if values is None else values, dtype)
    view = array.view() if array.flags.aligned else array.copy()
    view.flags.writeable = False
    return view


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls, and cache it on disk."""
    return CachedKernel(function, None, _OPTIONS | options, KernelCompiler)


def nonallocating_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel without reference counts, which are much of its code and compile time.

    Neither it nor its subroutines may create or return an array. They may take views.
    """
    return kernel(function, _nrt=False)


def ordered_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel whose arithmetic must be done in the order in which it is written."""
    return kernel(function, fastmath={"contract"})


def subroutine(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call."""
    options = _OPTIONS | options | {"no_cpython_wrapper": True}
    return CPUDispatcher(function, None, options, SubroutineCompiler)


def lazy_subroutine(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a subroutine when a kernel first runs it, once for all callers, and cache it.

    It is never inlined, and has the limits of a `nonallocating_kernel`. Its return annotation must
    be `None`, `bool`, `int` or `float`.
    """
    options = _OPTIONS | options | {"no_cpython_wrapper": True, "_nrt": False}
    return create_lazy_call(LazySubroutine(function, None, options, KernelCompiler))


def strict_subroutine(function: Callable[..., Any]) -> Any:
    """Compile a subroutine whose arithmetic is neither reordered nor fused, in any caller."""
    return subroutine(function, fastmath=False)


def strict_lazy_subroutine(function: Callable[..., Any]) -> Any:
    return lazy_subroutine(function, fastmath=False)


def intrinsic(definition: Callable[..., Any]) -> Any:
    """Define a function by the LLVM code that it emits. Callers omit its first argument."""
    return numba.extending.intrinsic(prefer_literal=True)(definition)


# Annotations of the parameters that `define_intrinsic` casts to a scalar type.
type Int64 = Any
type Float64 = Any
type Boolean = Any
_SCALAR_TYPES = {Int64: types.int64, Float64: types.float64, Boolean: types.boolean}


class ArrayOperand(NamedTuple):
    """An array in LLVM IR. `pitch` is its first byte stride. A pointer has no pitch or shape."""

    element: Any
    address: Any
    pitch: Any = None
    shape: Any = None


def unpack_operand(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Convert an argument of an intrinsic to the form that `define_intrinsic` describes."""
    if isinstance(value_type, types.Literal):
        return value_type.literal_value
    if isinstance(value_type, types.NumberClass):
        return context.get_data_type(value_type.instance_type)
    if not isinstance(value_type, types.Array | types.CPointer):
        return None if value_type == types.none else value
    element = context.get_data_type(value_type.dtype)
    if isinstance(value_type, types.CPointer):
        return ArrayOperand(element, builder.ptrtoint(value, INT64))
    array = context.make_array(value_type)(context, builder, value)
    pitch, shape = (
        builder.extract_value(array.strides, 0),
        cgutils.unpack_tuple(builder, array.shape),
    )
    return ArrayOperand(element, builder.ptrtoint(array.data, INT64), pitch, shape)


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of `emit(builder, *operands)`, which emits its LLVM IR.

    Parameters annotated `Int64`, `Float64` or `Boolean` are cast to that type. Of the others, an
    array or pointer arrives as an `ArrayOperand`, a scalar type as its LLVM type, and a
    compile-time constant or `None` as its Python value.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        _, *parameters = signature(emit).parameters.values()

        def build(context: Any, builder: Any, call_signature: Any, arguments: Any) -> Any:
            pairs = zip(call_signature.args, arguments, strict=True)
            return emit(builder, *(unpack_operand(context, builder, *pair) for pair in pairs))

        @wraps(emit)
        def resolve_types(_: Any, *argument_types: Any) -> Any:
            pairs = zip(parameters, argument_types, strict=True)
            return return_type(*(_SCALAR_TYPES.get(p.annotation, t) for p, t in pairs)), build

        return intrinsic(resolve_types)

    return decorate
