"""Calls to subroutines that are compiled, or loaded from the cache, when a kernel first runs them.

As in a dynamic linker, each call site has a slot for the callee's address. While that is null, the
caller takes the GIL and asks Python for it. So a branch that is never taken is never compiled.
"""

from collections.abc import Callable
from functools import cache, partial
from inspect import Parameter, signature
from pkgutil import resolve_name
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dmlstats.devices.cpu.codegen.cached_kernel import CachedKernel
from dmlstats.devices.cpu.codegen.llvm_ir import INT64

# The annotation of a parameter whose value is a compile-time constant. Each gets its own code.
type Constant = Any

_RETURN_TYPES = {None: types.none, bool: types.boolean, int: types.int64, float: types.float64}


class LazySubroutine(CachedKernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.addresses: dict[Any, int] = {}  # By signature.

    def add_overload(self, cres: Any) -> None:
        name = cres.fndesc.llvm_func_name
        self.addresses[cres.signature] = cres.library.get_pointer_to_function(name)
        super().add_overload(cres)


def create_lazy_call(dispatcher: LazySubroutine) -> Any:
    """Return an intrinsic that calls `dispatcher`. It must replace the function in its module."""
    function = dispatcher.py_func
    name, declared = f"{function.__module__}:{function.__qualname__}", signature(function)
    parameters = list(declared.parameters.values())
    return_type = _RETURN_TYPES[declared.return_annotation]

    def resolve_types(_: Any, *argument_types: Any) -> Any:
        call_types = (
            value_type if parameter.annotation is Constant else types.unliteral(value_type)
            for parameter, value_type in zip(parameters, argument_types, strict=True)
        )
        return return_type(*call_types), partial(_emit_call, name)

    context_parameter = Parameter("_", Parameter.POSITIONAL_OR_KEYWORD)
    vars(resolve_types).update(
        __signature__=declared.replace(parameters=[context_parameter, *parameters])
    )
    call: Any = intrinsic(prefer_literal=True)(resolve_types)
    call.dispatcher = dispatcher
    return call


def compile_referenced_subroutines() -> None:
    """Compile every subroutine that the kernels loaded so far could call, for the disk cache."""
    while references := _get_references():
        _get_address(*references.pop())


@cache  # Not a global, since the callers' fingerprints would include its value.
def _get_references() -> set[tuple[str, Any]]:
    """Return the name and signature of each subroutine that the code in this process may call."""
    return set()


def _add_reference(name: str, call_signature: Any) -> None:
    _get_references().add((name, call_signature))


def _get_address(name: str, call_signature: Any) -> int:
    dispatcher = resolve_name(name).dispatcher
    dispatcher.compile(call_signature.args)
    if call_signature not in dispatcher.addresses:
        raise TypeError(f"{name} does not return {call_signature.return_type}, as it declares.")
    return dispatcher.addresses[call_signature]


def _emit_call(name: str, context: Any, builder: Any, call_signature: Any, arguments: Any) -> Any:
    return_type, argument_types = call_signature.return_type, call_signature.args
    reference = name, return_type(*argument_types)  # Without the Python signature.
    _add_reference(*reference)
    # Numba calls these when it loads the caller from the cache.
    context.active_code_library._reload_init.add(partial(_add_reference, *reference))
    function_type = context.call_conv.get_function_type(return_type, argument_types)
    slot = cgutils.add_global_variable(builder.module, INT64, "lazy_address")
    slot.linkage, slot.initializer = "internal", INT64(0)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        _emit_binding(context, builder, partial(_get_address, *reference), slot)
    function = builder.inttoptr(builder.load(slot), function_type.as_pointer())
    status, result = context.call_conv.call_function(
        builder, function, return_type, argument_types, arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return result


def _emit_binding(context: Any, builder: Any, get_address: Callable[[], int], slot: Any) -> None:
    """Emit code that stores `get_address()` in `slot`, or leaves the kernel with its exception."""
    python = context.get_python_api(builder)
    gil_state = python.gil_ensure()

    def return_on_error(result: ir.Value) -> ir.Value:
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            python.gil_release(gil_state)
            context.call_conv.return_exc(builder)
        return result

    function = return_on_error(python.unserialize(python.serialize_object(get_address)))
    address = python.call_function_objargs(function, ())
    python.decref(function)
    builder.store(python.long_as_longlong(return_on_error(address)), slot)
    python.decref(address)
    python.gil_release(gil_state)
