"""Emulated `RawModule`: g++ compiles a kernel's source inside `harness.hpp`."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from tests.devices.emulator.arrays import ndarray
from tests.devices.emulator.runtime import MAX_SHARED_BYTES, get_current_gpu, get_current_stream

_HEADERS = [Path(__file__).with_name(name) for name in ("harness.hpp", "builtins.hpp")]
_CACHE = Path(__file__).with_name("__pycache__")
# A misaligned vector is a fault on a GPU. This also traps overflowing offsets.
_FLAGS = ["-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += ["-fsanitize=alignment,signed-integer-overflow,bounds", "-fno-sanitize-recover"]
# NVRTC fuses a product and a sum into one rounding.
_FLAGS += ["-ffp-contract=fast", "-fexpensive-optimizations"]
_FLAGS += ["-mfma"] * __cpu_features__.get("FMA3", False)
_TYPES = {
    "bool": np.bool_,
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short int": np.int16,
    "short unsigned int": np.uint16,
    "int": np.int32,
    "unsigned int": np.uint32,
    "long long unsigned int": np.uint64,
    "long long int": np.int64,
    "float": np.float32,
    "double": np.float64,
}
_MAX_GRID = 2**31 - 1, 65535
_MAX_THREADS = 1024
LAUNCHED = set()


def _compile(source, options):
    """Return the path of a library built from the source. Processes share it through a cache."""
    environment = dict(os.environ)
    sanitized = "asan" in environment.pop("LD_PRELOAD", "")
    command = ["g++", *options, *_FLAGS, *(["-fsanitize=address", "-O0"] * sanitized), "-xc++", "-"]
    library = _CACHE / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as directory:
            temporary_library = Path(directory, library.name)
            subprocess.run(
                [*command, "-o", temporary_library],
                input=source.encode(),
                env=environment,
                check=True,
            )
            temporary_library.replace(library)
    return library


class RawModule:
    def __init__(self, *, code=None, options=(), name_expressions=None):
        assert isinstance(options, tuple)
        self._code, self._options, self._names = code, options, name_expressions

    def get_function(self, name):
        assert name in self._names, "C++ names are mangled, and must be declared to the module"
        source = "\n".join([*map(Path.read_text, _HEADERS), self._code, f"EXPORT({name})\n"])
        return RawKernel(name, _compile(source, self._options))


class RawKernel:
    shared_size_bytes = 0
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, name, library):
        self.name = name
        self._library = ctypes.CDLL(str(library))
        self._library.signature.restype = ctypes.c_char_p
        self._parameters = re.search(r"= \{(.*)\}", self._library.signature().decode())[1].split(
            ", "
        )
        self._sizes = [self._library.get_parameter_size(i) for i in range(len(self._parameters))]

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert isinstance(grid, tuple)
        (threads,), blocks = block, (*grid, 1)[:2]
        if not all(
            1 <= block_count <= limit for block_count, limit in zip(grid, _MAX_GRID, strict=False)
        ):
            raise ValueError(f"{self.name} cannot run on a grid of {grid}.")
        if not 1 <= threads <= _MAX_THREADS:
            raise ValueError(f"{self.name} cannot run with {threads} threads in a block.")
        if shared_mem > min(self.max_dynamic_shared_size_bytes, MAX_SHARED_BYTES):
            raise ValueError(f"{self.name} cannot have {shared_mem} bytes of shared memory.")
        values = [self._pack(*pair) for pair in zip(self._parameters, args, strict=True)]
        if [value.nbytes for value in values] != self._sizes:
            raise TypeError(f"{self.name} takes arguments of {self._sizes} bytes.")
        arrays = [argument.values for argument in args if isinstance(argument, ndarray)]

        def run(referenced_arrays=arrays):
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            if not self._library.launch(*map(int, (*blocks, threads, shared_mem)), pointers):
                raise RuntimeError(f"The threads of {self.name} did not meet at the same barrier.")

        LAUNCHED.add(self.name)
        get_current_stream().queue(run)

    def _pack(self, parameter, argument):
        # A pointer to void or to a struct takes an array of any dtype.
        expected = _TYPES.get(parameter.removeprefix("const ").removesuffix("*"))
        if parameter.endswith("*"):
            if isinstance(argument, ndarray) and (expected is None or argument.dtype == expected):
                assert argument.device.id == get_current_gpu()
                return np.array(argument.data.ptr, np.uint64)
            if type(argument) is int and argument == 0:
                return np.array(0, np.uint64)
        elif expected is None:
            if isinstance(argument, np.ndarray) and argument.dtype.names and argument.size == 1:
                return argument.copy()
        elif np.isscalar(argument) and np.array(argument).dtype == expected:
            return np.array(argument)
        dtype = getattr(argument, "dtype", "")
        raise TypeError(f"{self.name} takes {parameter}, not {type(argument).__name__} {dtype}.")
