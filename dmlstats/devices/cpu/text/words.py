"""The words of documents and their n-grams, as ranges of a UTF-8 buffer."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import kernel
from dmlstats.devices.cpu.text.characters import build_word_table, decode_character
from dmlstats.devices.cpu.text.hashing import get_string_arrays
from dmlstats.devices.strings import Strings

_SPACE = ord(" ")


def split_words(documents: Strings, min_length: int) -> tuple[Strings, np.ndarray]:
    r"""Return the runs of at least `min_length` matches of `\w`, and each document's first run."""
    capacity = int((documents.ends - documents.begins + 1).sum()) // (min_length + 1) + 1
    begins, ends = np.empty((2, capacity), np.int64)
    row_starts = np.zeros(len(documents) + 1, np.int64)
    _split_words(
        *get_string_arrays(documents), build_word_table(), min_length, begins, ends, row_starts
    )
    return Strings(documents.data, begins[: row_starts[-1]], ends[: row_starts[-1]]), row_starts


def join_ngrams(
    words: Strings, row_starts: np.ndarray, is_kept: np.ndarray, ngram_range: tuple[int, int]
) -> tuple[Strings, np.ndarray]:
    """Return each row's n-grams of the words with `is_kept`, and its first n-gram's index.

    The words are copied with one space after each, so that an n-gram is a range too.
    """
    kept = Strings(words.data, words.begins[is_kept], words.ends[is_kept])
    kept_starts = np.append(0, is_kept.cumsum())[row_starts]
    word_counts = np.diff(kept_starts)
    min_n, max_n = ngram_range[0], min(ngram_range[1], int(word_counts.max(initial=0)))
    ngram_counts = np.zeros_like(row_starts)
    for n in range(min_n, max_n + 1):
        ngram_counts[1:] += np.maximum(word_counts - n + 1, 0)
    offsets = np.append(0, (kept.ends - kept.begins + 1).cumsum())
    data, ngram_starts = np.empty(offsets[-1], np.uint8), ngram_counts.cumsum()
    begins, ends = np.empty((2, ngram_starts[-1]), np.int64)
    _join_ngrams(*get_string_arrays(kept), kept_starts, offsets, min_n, max_n, data, begins, ends)
    return Strings(data, begins, ends), ngram_starts


@kernel
def _split_words(
    data: np.ndarray,
    document_begins: np.ndarray,
    document_ends: np.ndarray,
    is_word: np.ndarray,
    min_length: int,
    begins: np.ndarray,
    ends: np.ndarray,
    row_starts: np.ndarray,
) -> None:
    """Every character writes the current run, and a separator that ends a long one keeps it.

    A branch at the end of each word would be mispredicted.
    """
    address, count = np.int64(data.ctypes.data), 0
    for row in range(len(document_begins)):
        position, end = document_begins[row], document_ends[row]
        begin, length = position, 0
        while position < end:
            code, size = np.int64(data[np.uint64(position)]), 1
            if code >= 0x80:
                code, size = decode_character(address + position, end - position)
            matches = int(np.int64(is_word[np.uint64(code)]))
            begins[np.uint64(count)], ends[np.uint64(count)] = begin, position
            count += (length >= min_length) & (matches ^ 1)
            position += size
            length = (length + 1) & -matches
            begin += (position - begin) & (matches - 1)
        begins[count], ends[count] = begin, end
        count += length >= min_length
        row_starts[row + 1] = count


@kernel
def _join_ngrams(
    data: np.ndarray,
    word_begins: np.ndarray,
    word_ends: np.ndarray,
    row_starts: np.ndarray,
    offsets: np.ndarray,
    min_n: int,
    max_n: int,
    out: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Word i is copied to `out[offsets[i]:]`."""
    for word in range(len(word_begins)):
        source, target = word_begins[word], offsets[word]
        for index in range(word_ends[word] - source):
            out[np.uint64(target + index)] = data[np.uint64(source + index)]
        out[offsets[word + 1] - 1] = _SPACE
    count = 0
    for row in range(len(row_starts) - 1):
        for n in range(min_n, min(max_n, row_starts[row + 1] - row_starts[row]) + 1):
            for word in range(row_starts[row], row_starts[row + 1] - n + 1):
                begins[count], ends[count] = offsets[word], offsets[word + n] - 1
                count += 1
