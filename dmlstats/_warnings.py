"""Warnings that are attributed to the first stack frame outside the libraries."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LIBRARIES = "dmlstats", "sklearn", "contextlib"
_is_muted = ContextVar("is_muted", default=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if _is_muted.get():
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def mute_warnings() -> Iterator[None]:
    """Ignore `warn` in this thread. A filter of `warnings` would apply to every thread."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)
