"""MurmurHash3 of strings, and hash tables that number distinct strings.

A table has linear probing and is at most half full. A slot is 0 if empty, and otherwise holds the
string's hash in its upper half, and the string's index plus 1 in its lower half.
"""

from typing import Any

import numpy as np

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.codegen.simd import cast_pointer, prefetch
from dmlstats.devices.strings import Strings

_MIN_CAPACITY = 256
_PREFETCH_DISTANCE = 16
_LOWER_HALF = 0xFFFFFFFF


def get_string_arrays(strings: Strings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return as_read_only(strings.data), as_read_only(strings.begins), as_read_only(strings.ends)


def hash_strings(strings: Strings) -> np.ndarray:
    """Return the signed 32-bit MurmurHash3 of each string, with the seed 0."""
    hashes = np.empty(len(strings), np.int32)
    _hash_strings(*get_string_arrays(strings), hashes)
    return hashes


def build_slots(strings: Strings) -> np.ndarray:
    """Return the table of distinct `strings`."""
    entries = hash_strings(strings).astype(np.int64) << 32 | np.arange(1, len(strings) + 1)
    return _allocate_slots(entries, len(strings))


def find_strings(strings: Strings, known: Strings, slots: np.ndarray) -> np.ndarray:
    """Return each string's index in `known`, whose table is `slots`, or -1 if it is absent."""
    indices = np.empty(len(strings), np.int32)
    _find_strings(
        *get_string_arrays(strings), hash_strings(strings), *get_string_arrays(known),
        as_read_only(slots), indices,
    )  # fmt: skip
    return indices


class StringInterner:
    """Numbers distinct strings in their order of appearance, and keeps a copy of each."""

    def __init__(self) -> None:
        self.count = 0
        self._data = np.empty(_MIN_CAPACITY, np.uint8)
        self._offsets = np.zeros(_MIN_CAPACITY + 1, np.int64)
        self._slots = np.zeros(2 * _MIN_CAPACITY, np.int64)

    @property
    def buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of the distinct strings' bytes and offsets."""
        return self._data[: self._offsets[self.count]], self._offsets[: self.count + 1]

    def add(self, strings: Strings) -> np.ndarray:
        """Return the index of each string, after adding those that are new."""
        arrays = *get_string_arrays(strings), hash_strings(strings)
        indices, position = np.empty(len(strings), np.int32), 0
        while True:
            position, self.count = _add_strings(
                *arrays, position, self.count, self._data, self._offsets, self._slots, indices
            )
            if position == len(strings):
                return indices
            if self.count == len(self._offsets) - 1:
                self._offsets = np.pad(self._offsets, (0, self.count))
                self._slots = _allocate_slots(self._slots, 2 * self.count)
            else:
                length = strings.ends[position] - strings.begins[position]
                self._data = np.pad(self._data, (0, max(length, len(self._data))))


def _allocate_slots(entries: np.ndarray, capacity: int) -> np.ndarray:
    """Return a table for `capacity` strings that holds the nonzero `entries`."""
    slots = np.zeros(2 << (capacity - 1).bit_length(), np.int64)
    _insert_entries(entries, slots)
    return slots


@kernel
def _insert_entries(entries: np.ndarray, slots: np.ndarray) -> None:
    mask = len(slots) - 1
    for entry in entries:
        if entry:
            position = entry >> 32 & mask
            while slots[position]:
                position = position + 1 & mask
            slots[position] = entry


@subroutine
def _rotate(value: int, bit_count: int) -> int:
    """Rotate the lower 32 bits. Those above them are unspecified in the result."""
    return value << bit_count | (value & _LOWER_HALF) >> 32 - bit_count


@subroutine
def _scramble(word: int) -> int:
    return _rotate(word * 0xCC9E2D51 & _LOWER_HALF, 15) * 0x1B873593 & _LOWER_HALF


@kernel
def _hash_strings(data: np.ndarray, begins: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(begins)):
        position, end, state = begins[index], ends[index], 0
        while position + 4 <= end:
            word = 0
            for offset in range(4):
                word |= int(np.int64(data[np.uint64(position + offset)])) << 8 * offset
            state = _rotate(state ^ _scramble(word), 13) * 5 + 0xE6546B64 & _LOWER_HALF
            position += 4
        if position < end:  # Reads the last byte again instead of branching on the tail's length.
            word = 0
            for offset in range(3):
                byte = np.int64(data[np.uint64(min(position + offset, end - 1))])
                word |= int(byte) << 8 * offset
            state ^= _scramble(word & (1 << 8 * (end - position)) - 1)
        state ^= end - begins[index] & _LOWER_HALF
        state = (state ^ state >> 16) * 0x85EBCA6B & _LOWER_HALF
        state = (state ^ state >> 13) * 0xC2B2AE35 & _LOWER_HALF
        out[index] = state ^ state >> 16


@subroutine
def _describe_table(
    data: np.ndarray, begins: np.ndarray, ends: np.ndarray, slots: np.ndarray
) -> tuple[Any, ...]:
    """Return pointers, and the mask of a position. A call counts the references to an array."""
    return (
        cast_pointer(data.ctypes.data, np.uint8),
        cast_pointer(begins.ctypes.data, np.int64),
        cast_pointer(ends.ctypes.data, np.int64),
        cast_pointer(slots.ctypes.data, np.int64),
        len(slots) - 1,
    )


@subroutine
def _find_slot(string: Any, length: int, string_hash: int, table: tuple[Any, ...]) -> int:
    """Return the position of the slot that has `string`, or else of an empty one."""
    data, begins, ends, slots, mask = table
    position = string_hash & mask
    while slots[position]:
        if slots[position] >> 32 == string_hash:
            index = (slots[position] & _LOWER_HALF) - 1
            begin, offset = begins[index], 0
            if ends[index] - begin == length:
                while offset < length and string[offset] == data[begin + offset]:
                    offset += 1
                if offset == length:
                    break
        position = position + 1 & mask
    return position


@kernel
def _find_strings(
    data: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    hashes: np.ndarray,
    known_data: np.ndarray,
    known_begins: np.ndarray,
    known_ends: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    table, mask = _describe_table(known_data, known_begins, known_ends, slots), len(slots) - 1
    for i in range(len(begins)):
        prefetch(slots.ctypes.data + 8 * (hashes[min(i + _PREFETCH_DISTANCE, len(out) - 1)] & mask))
        string = cast_pointer(data.ctypes.data + begins[i], np.uint8)
        position = _find_slot(string, ends[i] - begins[i], hashes[i], table)
        out[i] = (slots[position] & _LOWER_HALF) - 1


@kernel
def _add_strings(
    data: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    hashes: np.ndarray,
    first: int,
    count: int,
    known_data: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Add strings from index `first` on, until an array is full. Return that index and `count`."""
    table, mask = _describe_table(known_data, offsets, offsets[1:], slots), len(slots) - 1
    for i in range(first, len(begins)):
        prefetch(slots.ctypes.data + 8 * (hashes[min(i + _PREFETCH_DISTANCE, len(out) - 1)] & mask))
        string, length = cast_pointer(data.ctypes.data + begins[i], np.uint8), ends[i] - begins[i]
        position = _find_slot(string, length, hashes[i], table)
        if not slots[position]:
            target = offsets[count]
            if count == len(offsets) - 1 or target + length > len(known_data):
                return i, count
            for offset in range(length):
                known_data[np.uint64(target + offset)] = string[offset]
            count += 1
            offsets[count] = target + length
            slots[position] = np.int64(hashes[i]) << 32 | count
        out[i] = (slots[position] & _LOWER_HALF) - 1
    return len(begins), count
