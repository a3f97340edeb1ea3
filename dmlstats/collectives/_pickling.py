"""Pickles as lists of byte arrays, which keeps large arrays out of the pickle stream."""

import pickle
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

Pickled = list[np.ndarray]

_futures: ContextVar[Mapping[str, Any]] = ContextVar("futures of remote values")


@dataclass(frozen=True)
class RemoteValue:
    """A handle to a value that a rank stored on its worker. `loads` replaces it with a future."""

    key: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve_remote_value, (self.key,)


def dumps(obj: object) -> Pickled:
    """Pickle `obj`. The result may be a view of its memory."""
    buffers: list[pickle.PickleBuffer] = []
    stream = cloudpickle.dumps(obj, protocol=5, buffer_callback=buffers.append)
    return [np.frombuffer(frame, np.uint8) for frame in (stream, *(b.raw() for b in buffers))]


def loads(pickled: Pickled, futures: Mapping[str, Any] | None = None) -> Any:
    """Unpickle, and replace each `RemoteValue` whose key is in `futures` with its future."""
    stream, *buffers = pickled
    token = _futures.set(futures or {})
    try:
        # Copy into new, aligned memory: in-process workers would otherwise share the buffers.
        return pickle.loads(stream.data, buffers=[buffer.copy() for buffer in buffers])
    finally:
        _futures.reset(token)


def _resolve_remote_value(key: str) -> Any:
    return _futures.get({}).get(key, RemoteValue(key))
