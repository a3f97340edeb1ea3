r"""The properties of code points, and lowercasing, by tables that are read from Python itself.

Arrow's `\w` is ASCII, and its lowercasing differs from Python's for a final sigma, for a dotted
capital I, and wherever their Unicode versions differ.
"""

import re
from functools import cache

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import cast_pointer
from dmlstats.devices.strings import encode_string

# Four bytes of UTF-8 hold a number below this, even if they are invalid.
_TABLE_SIZE = 2**21
# In the lowercase table: the result depends on the context, or has another number of bytes.
_IRREGULAR = 0xFFFFFFFF
_SCANNED_CHARACTERS = 256


def _list_characters() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def build_word_table() -> np.ndarray:
    r"""Return whether `\w` matches each code point."""
    is_word = np.zeros(_TABLE_SIZE, np.uint8)
    for match in re.finditer(r"\w+", _list_characters()):
        is_word[match.start() : match.end()] = 1
    return as_read_only(is_word)


@cache
def _build_lowercase_table() -> np.ndarray:
    """Return the bytes of each code point's lowercase as a little-endian number, or 0 if equal."""
    table, characters = np.zeros(_TABLE_SIZE, np.uint32), _list_characters()
    for start in range(0, len(characters), _SCANNED_CHARACTERS):
        group = characters[start : start + _SCANNED_CHARACTERS]
        for character in group if group.lower() != group else ():
            if (lower := character.lower()) != character:
                encoded = encode_string(lower)
                is_regular = len(encoded) == len(encode_string(character)) and character != "Σ"
                number = int.from_bytes(encoded, "little")
                table[ord(character)] = number if is_regular else _IRREGULAR
    return as_read_only(table)


def lowercase_strings(data: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Lowercase the strings at the indices `rows` in place.

    Return a mask of the strings that this cannot convert, whose bytes are left unspecified.
    """
    is_irregular = np.zeros(len(offsets) - 1, bool)
    _lowercase_strings(data, as_read_only(offsets), rows, _build_lowercase_table(), is_irregular)
    return is_irregular


@subroutine
def decode_character(address: int, max_size: int) -> tuple[int, int]:
    """Return the code point at `address`, which is not ASCII, and its number of bytes."""
    data = cast_pointer(address, np.uint8)
    if data[0] < 0xE0 and max_size > 1:
        return (data[0] & 0x1F) << 6 | data[1] & 0x3F, 2
    size = min(3 + (data[0] >= 0xF0), max_size)
    code = data[0] & 0x7F >> size
    for offset in range(1, size):
        code = code << 6 | data[offset] & 0x3F
    return code, size


@kernel
def _lowercase_strings(
    data: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    is_irregular: np.ndarray,
) -> None:
    address = np.int64(data.ctypes.data)
    for row in rows:
        position, end = offsets[row], offsets[row + 1]
        while position < end:
            code, size = np.int64(data[np.uint64(position)]), 1
            if code >= 0x80:
                code, size = decode_character(address + position, end - position)
            lower = np.int64(table[np.uint64(code)])
            if lower == _IRREGULAR:
                is_irregular[row] = True
            elif lower:
                for offset in range(size):
                    data[position + offset] = lower >> 8 * offset & 0xFF
            position += size
