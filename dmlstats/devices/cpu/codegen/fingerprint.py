"""A hash of everything that a kernel's machine code depends on, in any file of this package.

It covers the bytecode and constants of the kernel and of each function, class and value that it
names, transitively. Line numbers are excluded, so an edit invalidates only the kernels that use it.
"""

import hashlib
import sys
from collections.abc import Iterator
from functools import partial
from inspect import Parameter
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from dmlstats import _version

_BUILD_SETTINGS = (
    *(package.__version__ for package in (_version, numba, llvmlite)),
    sys.implementation.cache_tag,
    getattr(sys, "abiflags", ""),
    vars(numba.config)["BOUNDSCHECK"],
)


def compute_fingerprint(kernel: Dispatcher) -> str:
    packages = {"dmlstats", kernel.py_func.__module__.partition(".")[0]}
    tokens = _Traversal(packages).describe((_BUILD_SETTINGS, kernel))
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()


class _Traversal:
    """Describes the code of `packages` by its content, and any other code by its name."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._indices: dict[Any, int] = {}  # Of the functions and classes visited so far.

    def describe(self, value: Any) -> Iterator[str]:
        yield type(value).__name__
        match value:
            case Dispatcher():
                yield from self.describe((value.targetoptions, value.locals, value.py_func))
            case FunctionType() | type():
                yield from self._describe_definition(value)
            case _ if wrapped := getattr(value, "__wrapped__", None):  # Such as an intrinsic.
                yield from self.describe(wrapped)
            case Parameter():
                yield from self.describe((value.name, value.annotation))
            case property():
                yield from self.describe(value.fget)
            case partial():
                yield from self.describe((value.func, value.args, value.keywords))
            case ModuleType() | BuiltinFunctionType():
                yield value.__name__
            case np.ndarray() | np.generic():
                yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
            case dict():
                yield from self.describe(list(value.items()))
            case set() | frozenset():
                yield from sorted(map(repr, value))
            case tuple() | list():
                yield f"{len(value)} {getattr(value, '_fields', '')}"
                for item in value:
                    yield from self.describe(item)
            case _ if type(value).__module__.startswith("llvmlite."):
                yield str(value)
            case _:
                yield repr(value)
                yield from self._describe_definition(type(value))

    def _describe_definition(self, value: Any) -> Iterator[str]:
        if value in self._indices:
            yield str(self._indices[value])
            return
        self._indices[value] = len(self._indices)
        yield f"{value.__module__}.{value.__qualname__}"
        if not self._is_traversed(value.__module__):
            return
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if not name.startswith("__") or isinstance(member, FunctionType)
            }
            members.pop("_abc_impl", None)
            yield from self.describe((value.__bases__, members))
            return
        description, names = _read_code(value.__code__)
        yield description
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from self.describe((value.__defaults__, value.__kwdefaults__, cells))
        yield from self._describe_variables(value.__globals__, names, set())

    def _describe_variables(
        self, namespace: dict[str, Any], names: tuple[str, ...], modules: set[ModuleType]
    ) -> Iterator[str]:
        """Describe the `names` in `namespace`, and in the modules that they refer to."""
        for name in filter(namespace.__contains__, names):
            yield from self.describe(value := namespace[name])
            is_new_module = isinstance(value, ModuleType) and value not in modules
            if is_new_module and self._is_traversed(value.__name__):
                yield from self._describe_variables(vars(value), names, modules | {value})

    def _is_traversed(self, module_name: str | None) -> bool:
        return (module_name or "").partition(".")[0] in self._packages


def _read_code(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Return a description of `code` and its nested code, and their global and attribute names."""
    constants, names = [], list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, nested_names = _read_code(constant)
            names += nested_names
        constants.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants
    return repr(parts), tuple(dict.fromkeys(names))
