"""Content hashes, by which a pass recognizes equal functions and runs them once."""

import io
import pickle
from hashlib import sha1
from typing import Any

from dask.tokenize import tokenize

from dmlstats._dask_internals import hash_buffer


class _TokenPickler(pickle.Pickler):
    """Writes a pickle that is only hashed, never loaded."""

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if hasattr(value_type, "__dask_tokenize__"):
            return tuple, (value_type, value.__dask_tokenize__())
        if fields := getattr(
            value_type, "__dataclass_fields__", None
        ):  # Without cached properties.
            return tuple, (value_type, *[getattr(value, name, None) for name in fields])
        return NotImplemented


def compute_token(value: Any) -> str:
    """Replace Dask's `tokenize`, which pickles and loads each argument twice, by one pickle."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _TokenPickler(stream, 5, buffer_callback=buffers.append)
    pickler.fast = True  # A memo would make the bytes depend on object identity.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return tokenize(value)
    array_hashes = (hash_buffer(buffer.raw()) for buffer in buffers)
    return sha1(b"".join([stream.getvalue(), *array_hashes]), usedforsecurity=False).hexdigest()
