"""`Vocabulary`: terms that are numbered, stored as bytes, and looked up by a kernel."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.text.hashing"]

from ast import literal_eval
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow

from dmlstats.devices.cpu.text.hashing import build_slots, find_strings
from dmlstats.devices.strings import (
    Strings,
    are_strings,
    decode_string,
    encode_string,
    get_arrow_buffers,
    pack_strings,
    wrap_in_arrow,
)

# No UTF-8 string has this byte. It precedes the `repr` of a term that is not a string.
_LITERAL_MARK = b"\xff"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Term i is `data[offsets[i]:offsets[i + 1]]`. A dict takes five times the memory."""

    data: np.ndarray
    offsets: np.ndarray
    _stored_fields: ClassVar[dict[str, str]] = {"data": "data", "offsets": "offsets"}

    @classmethod
    def from_terms(cls, terms: Sequence[Any]) -> Vocabulary:
        return cls(*get_arrow_buffers(pack_terms(terms, encode_literal)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def strings(self) -> Strings:
        return Strings.from_offsets(self.data, self.offsets)

    @cached_property
    def slots(self) -> np.ndarray:
        """The hash table. A pickle includes it once it is built, but a stored model does not."""
        return build_slots(self.strings)

    def find(self, terms: Strings) -> np.ndarray:
        """Return the index of each of `terms`, or -1 if it is absent."""
        return find_strings(terms, self.strings, self.slots)

    def take(self, indices: np.ndarray) -> Vocabulary:
        return Vocabulary(*get_arrow_buffers(self._to_arrow().take(indices)))

    def list_terms(self) -> list[Any]:
        try:
            return self._to_arrow().cast(pyarrow.large_string()).tolist()
        except pyarrow.ArrowInvalid:
            return list(map(_decode_term, self._to_arrow().tolist()))

    def argsort(self) -> np.ndarray:
        """Return the indices of the terms, in the order of Python's `sorted`."""
        if (self.data == ord(_LITERAL_MARK)).any():
            return np.array(sorted(range(len(self)), key=self.list_terms().__getitem__))
        from pyarrow.compute import sort_indices

        return sort_indices(self._to_arrow()).to_numpy().view(np.int64)

    def _to_arrow(self) -> pyarrow.Array:
        return wrap_in_arrow(self.data, self.offsets)


def pack_terms(terms: Sequence[Any], encode_term: Callable[[Any], bytes]) -> pyarrow.Array:
    """Return the terms' bytes. `encode_term` gives those of a term that is not a string."""
    if are_strings(terms):
        return pack_strings(terms)
    values = [encode_string(term) if isinstance(term, str) else encode_term(term) for term in terms]
    return pyarrow.array(values, pyarrow.large_binary())


def encode_literal(term: Any) -> bytes:
    return _LITERAL_MARK + ascii(_to_literal(term)).encode()


def _to_literal(term: Any) -> Any:
    if isinstance(term, tuple):
        return tuple(map(_to_literal, term))
    value = term.item() if isinstance(term, np.generic) else term
    if isinstance(value, float) and np.isfinite(value):
        return int(value) if value.is_integer() else value  # 1.0 and 1 are one key of a dict.
    if isinstance(value, int):
        return int(value)
    if type(value) not in (str, bytes):
        raise TypeError(
            "A term must be a string, bytes, a finite number or a tuple of those, got "
            f"{term!r:.80}. Convert it to a string in the analyzer."
        )
    return value


def _decode_term(value: bytes) -> Any:
    if value.startswith(_LITERAL_MARK):
        return literal_eval(value[1:].decode())
    return decode_string(value)
