"""Strings as ranges of one UTF-8 buffer, which is how the text kernels read them.

A lone surrogate is encoded like any other code point, so the order of the bytes is that of `str`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
from pandas.api.types import infer_dtype


@dataclass(frozen=True)
class Strings:
    """String i is `data[begins[i]:ends[i]]`. `data` is uint8, and the bounds are int64."""

    data: np.ndarray
    begins: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_offsets(cls, data: np.ndarray, offsets: np.ndarray) -> Strings:
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def from_arrow(cls, array: pyarrow.Array) -> Strings:
        """Return a view of a `large_binary` or `large_string` array without nulls."""
        return cls.from_offsets(*get_arrow_buffers(array))

    def __len__(self) -> int:
        return len(self.begins)


def get_arrow_buffers(array: pyarrow.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes and the offsets of a `large_binary` or `large_string` array."""
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return np.frombuffer(data or b"", np.uint8), offsets


def wrap_in_arrow(data: np.ndarray, offsets: np.ndarray) -> pyarrow.Array:
    """Undo `get_arrow_buffers`, without a copy."""
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(offsets) - 1, buffers)


def are_strings(values: Any) -> bool:
    return infer_dtype(values, skipna=False) in ("string", "empty")


def encode_string(value: str) -> bytes:
    return value.encode("utf-8", "surrogatepass")


def decode_string(value: bytes) -> str:
    return value.decode("utf-8", "surrogatepass")


def pack_strings(values: Sequence[str]) -> pyarrow.Array:
    """Return `values` as one `large_binary` array."""
    try:
        return pyarrow.array(values, pyarrow.large_binary())
    except UnicodeEncodeError:
        return pyarrow.array(list(map(encode_string, values)), pyarrow.large_binary())
