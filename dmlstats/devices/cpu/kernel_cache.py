"""The directories of compiled kernels, and their locks. Importing this does not import Numba."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import locket

_compilations: set[object] = set()


def list_directories() -> list[Path]:
    """Return the directories to read. The first that is writable receives new files."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "dmlstats").absolute()]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directories = Path(__file__).with_name("__pycache__") / "kernels", Path(user_cache, "dmlstats")
    # Without a home directory, "~" would be relative to the working directory.
    return [directory for directory in directories if directory.is_absolute()]


def find_writable_directory() -> Path | None:
    for directory in list_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return None


def find_file(name: str) -> Path | None:
    paths = (directory / name for directory in list_directories())
    return next((path for path in paths if os.access(path, os.R_OK)), None)


def write_file(name: str, content: bytes) -> None:
    """Write atomically. A full or read-only file system only leaves the file uncached."""
    if directory := find_writable_directory():
        temporary = directory / f"{uuid4().hex}.tmp"
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file)  # After a crash, the machine code could otherwise contain zeros.
            temporary.replace(directory / name)
        except OSError:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def try_lock(name: str) -> Iterator[bool]:
    """Hold the host's lock for `name` and yield True, or yield False if it has another holder.

    Without a writable directory or support for locks, there is no other holder.
    """
    with ExitStack() as stack:
        is_locked = True
        if directory := find_writable_directory():
            try:
                stack.enter_context(locket.lock_file(directory / f"{name}.lock", timeout=0))
            except locket.LockError:
                is_locked = False
            except OSError:
                pass
        yield is_locked


@contextmanager
def report_compilation() -> Iterator[None]:
    """Make `is_compiling` true while the block runs."""
    _compilations.add(token := object())
    try:
        yield
    finally:
        _compilations.discard(token)


def is_compiling() -> bool:
    """Return whether a thread of this process is compiling a kernel, or waiting for one."""
    return bool(_compilations)
