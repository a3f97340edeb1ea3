"""A kernel whose machine code is compiled by one process of a host, and cached on disk.

Each specialization is one file, named after a hash of its code, argument types and processor. So
there is no index that concurrent writers could corrupt, and a stale file is never read.
"""

import hashlib
import pickle
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from numba import types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps

from dmlstats.devices.cpu import kernel_cache
from dmlstats.devices.cpu.codegen.fingerprint import compute_fingerprint

# A killed process releases its lock. This bounds the wait for one that is stopped.
_LOCK_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.02


class CachedKernel(CPUDispatcher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = _SpecializationCache(self)

    def compile(self, sig: Any) -> Any:
        """Load or compile a specialization. If another process is compiling it, wait for that."""
        if sig in self.overloads or self._cache.contains(sig):
            return super().compile(sig)
        name, deadline = self._cache.get_file_name(sig), time.monotonic() + _LOCK_TIMEOUT_SECONDS
        with kernel_cache.report_compilation():
            while time.monotonic() < deadline:
                # In this order, the holder of a file lock never waits for a thread of its process.
                with global_compiler_lock, kernel_cache.try_lock(name) as is_locked:
                    if is_locked:
                        return super().compile(sig)
                time.sleep(_POLL_SECONDS)
            return super().compile(sig)


class _SpecializationCache(NullCache):
    """The interface through which Numba loads and saves the specializations of one kernel."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    @cached_property
    def _fingerprint(self) -> str:
        return compute_fingerprint(self._kernel)

    def get_file_name(self, sig: Any) -> str:
        processor = self._kernel.targetctx.codegen().magic_tuple()
        key = repr((self._fingerprint, processor, list(map(_describe_type, sig))))
        return f"{self._kernel.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"

    def contains(self, sig: Any) -> bool:
        return kernel_cache.find_file(self.get_file_name(sig)) is not None

    def load_overload(self, sig: Any, target_context: Any) -> CompileResult | None:
        target_context.refresh()
        if path := kernel_cache.find_file(self.get_file_name(sig)):
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # It is compiled again.
                cres = CompileResult._rebuild(target_context, *pickle.loads(path.read_bytes()))
                cres.library._reload_init.update(cres.reload_init)  # For kernels that link it.
                return cres
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # Those are addresses in this process.
            kernel_cache.write_file(self.get_file_name(sig), dumps(cres._reduce()))


def _describe_type(value_type: Any) -> Any:
    """Return the name of a type, and the field names of its tuples, which that omits."""
    if not isinstance(value_type, types.BaseTuple):
        return str(value_type)
    members: Any = value_type  # Numba's type hints omit its iteration.
    fields = getattr(value_type, "fields", None)
    return str(value_type), fields, list(map(_describe_type, members))
