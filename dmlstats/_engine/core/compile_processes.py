"""Processes that fill this host's kernel cache by running the workloads of `_precompile`.

Numba compiles one function at a time in a process, and mostly under the GIL, so threads would
neither run in parallel nor leave the caller's work unaffected.
"""

import atexit
import os
import subprocess
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import IO, Any

import numpy as np
from dask.system import CPU_COUNT

from dmlstats._engine.core.resources import get_spare_memory
from dmlstats._settings import get_boolean_setting
from dmlstats._version import __version__
from dmlstats.devices import cpu_device
from dmlstats.devices.cpu.kernel_cache import find_file, find_writable_directory

# Most other calls use some of their kernels. The caller itself usually starts with the moments.
COMMON_WORKLOADS = (
    "linear_model.LogisticRegression",
    "cluster.KMeans",
    "linear_model.LinearRegression",
    "decomposition.PCA",
    "stats.describe",
    "metrics.roc_auc_score",
    "preprocessing.StandardScaler",
)
_MAX_BACKGROUND_PROCESSES = 4
# A process takes about 0.4 GiB. In the background, most of the memory is left to the caller.
_PROCESS_BYTES, _BACKGROUND_PROCESS_BYTES = 2**30, 2**32
_ENVIRONMENT = {
    "DASK_DMLSTATS__BACKGROUND_COMPILATION": "False",
    "DASK_DMLSTATS__DEVICE": "cpu",
    "DASK_DMLSTATS__PROGRESS": "False",
}


@cache
def start_background_compilation(dtype: np.dtype) -> None:
    """Start compiling the common kernels for `dtype`, unless that was done for this cache."""
    if get_boolean_setting("background-compilation") is False or not create_marker(dtype.name):
        return
    memory_slots = get_spare_memory(cpu_device()) // _BACKGROUND_PROCESS_BYTES
    if process_count := min(_MAX_BACKGROUND_PROCESSES, CPU_COUNT - 1, memory_slots):
        _ProcessPool([f"{name} {dtype.name} frame" for name in COMMON_WORKLOADS], process_count)


def create_marker(dtype_name: str) -> bool:
    """Create the file that stops further background compilation. Return whether it is new."""
    name = f"{__version__}-{sys.implementation.cache_tag}-{dtype_name}.started"
    if not find_file(name) and (directory := find_writable_directory()):
        with suppress(OSError):  # Of a host's processes, only one succeeds.
            (directory / name).touch(exist_ok=False)
            return True
    return False


def run_commands(commands: list[str], process_count: int, worker: Any = None) -> None:
    """Run each command of `_precompile.__main__` in one of at most `process_count` processes.

    They share the memory limit of this process, or of its `worker`, as in a batch system's job.
    """
    memory_slots = max(get_spare_memory(cpu_device(), worker) // _PROCESS_BYTES, 1)
    _ProcessPool(commands, min(process_count, memory_slots, len(commands))).join()


class _ProcessPool:
    """Processes that run `commands`, until one fails or the interpreter exits."""

    def __init__(self, commands: list[str], process_count: int) -> None:
        self._commands = deque(commands)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._errors: list[Exception] = []
        self._threads = [Thread(target=self._run_thread, daemon=True) for _ in range(process_count)]
        atexit.register(self._stop)
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        """Wait for all commands, and raise the first error. An interrupt kills the processes."""
        try:
            for thread in self._threads:
                thread.join()
        finally:
            self._stop()
            atexit.unregister(self._stop)
        if self._errors:
            raise self._errors[0]

    def _stop(self) -> None:
        self._commands.clear()
        for process in self._processes:
            process.kill()

    def _run_thread(self) -> None:
        try:
            with TemporaryFile() as log, _start_process(log) as process:
                self._processes.append(process)
                self._send_commands(process, log)
        except Exception as error:
            self._errors.append(error)
            self._stop()

    def _send_commands(self, process: Any, log: IO[bytes]) -> None:
        with suppress(IndexError):
            while command := self._commands.popleft():
                with suppress(BrokenPipeError):
                    process.stdin.write(f"{command}\n".encode())
                if not process.stdout.readline():
                    log.seek(0)
                    output = log.read().decode(errors="replace")
                    raise RuntimeError(f"Compiling {command!r} failed:\n{output}")


def _start_process(log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start a process that exits as soon as its standard input is closed."""
    if getattr(sys, "frozen", False):  # `sys.executable` would start the application again.
        raise RuntimeError("Kernels cannot be precompiled from a frozen application.")
    arguments = [sys.executable, "-P", "-m", "dmlstats._precompile"]
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(_list_import_paths())}
    pipe = subprocess.PIPE
    return subprocess.Popen(arguments, 0, None, pipe, pipe, log, env=environment)


def _list_import_paths() -> list[str]:
    """Return `sys.path`, with the working and script directories last unless dmlstats is there.

    The new process imports more modules than this one, so it could otherwise run a user's script
    that has the name of one of them.
    """
    script_directories = {Path(script).resolve().parent for script in sys.argv[:1]}
    package_directory = Path(__file__).parents[3].resolve()
    user_directories = {Path.cwd(), *script_directories} - {package_directory}
    return sorted(map(str, sys.path), key=lambda path: Path(path).resolve() in user_directories)
