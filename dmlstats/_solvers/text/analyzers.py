"""Analyzers, which turn documents into terms: by kernels, or by a Python function."""

from __future__ import annotations

__lazy_modules__ = [
    "dmlstats.devices.cpu.text.characters",
    "dmlstats.devices.cpu.text.words",
    "pyarrow.compute",
]

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow
from pyarrow.compute import ascii_lower, replace_with_mask, string_is_ascii

from dmlstats._solvers.text.documents import Documents, describe_column, read_documents
from dmlstats._solvers.text.vocabulary import Vocabulary, pack_terms
from dmlstats._summaries.core.block import Block
from dmlstats.devices.cpu.text.characters import lowercase_strings
from dmlstats.devices.cpu.text.words import join_ngrams, split_words
from dmlstats.devices.strings import (
    Strings,
    are_strings,
    decode_string,
    get_arrow_buffers,
    pack_strings,
    wrap_in_arrow,
)

# The patterns that match whole runs of `\w`, each with its shortest match.
MIN_LENGTH_BY_PATTERN = {
    flag + pattern: length
    for flag in ("", "(?u)")
    for pattern, length in [(r"\b\w\w+\b", 2), (r"\w\w+", 2), (r"\b\w+\b", 1), (r"\w+", 1)]
}
# A chunk's arrays then stay in the CPU's cache, and its Python overhead is small.
_TERMS_PER_CHUNK = 2**16
_FIRST_CHUNK_ROWS, _MAX_CHUNK_ROWS = 64, 2**13

# Terms, and `row_starts`: the index of each document's first term, and then the terms' count.
type Terms = tuple[Strings, np.ndarray]
# Takes documents, and the description of their column for error messages.
type Analyzer = Callable[[Documents, str], Terms]


@dataclass(frozen=True)
class WordAnalyzer:
    """Finds the n-grams of words that have at least `min_length` characters and are no stop words.

    `normalize` is scikit-learn's function for `lowercase` and `strips_accents`. A user's
    `preprocessor` replaces it.
    """

    decode: Callable[[Any], Any]
    preprocessor: Callable[[Any], str] | None
    normalize: Callable[[str], str]
    lowercase: bool
    strips_accents: bool
    reads_files: bool
    min_length: int
    stop_words: Vocabulary | None
    ngram_range: tuple[int, int]

    def __call__(self, documents: Documents, column_name: str) -> Terms:
        text = Strings.from_arrow(self._preprocess_documents(documents, column_name))
        words, row_starts = split_words(text, self.min_length)
        if self.stop_words is not None:
            return join_ngrams(words, row_starts, self.stop_words.find(words) < 0, self.ngram_range)
        if self.ngram_range == (1, 1):
            return words, row_starts
        return join_ngrams(words, row_starts, np.ones(len(words), bool), self.ngram_range)

    def _preprocess_documents(self, documents: Documents, column_name: str) -> pyarrow.Array:
        if self.preprocessor is not None:
            values = list(map(self.preprocessor, self._decode_documents(documents)))
            _check_strings(values, f"For {column_name}, the preprocessor returns")
            return pack_strings(values)
        if isinstance(documents, np.ndarray) or self.reads_files:
            _check_strings(values := self._decode_documents(documents), f"{column_name} holds")
            documents = pack_strings(values).view(pyarrow.large_string())
        return self._normalize_text(documents)

    def _decode_documents(self, documents: Documents) -> list[Any]:
        values = documents.tolist()
        needs_decoding = self.reads_files or not are_strings(values)
        return list(map(self.decode, values)) if needs_decoding else values

    def _normalize_text(self, original: pyarrow.Array) -> pyarrow.Array:
        """Return `normalize` of each string. Python runs only where the kernels would differ."""
        text = ascii_lower(original) if self.lowercase else original
        needs_python = ~string_is_ascii(original).to_numpy(zero_copy_only=False)
        if not needs_python.any() or not (self.lowercase or self.strips_accents):
            return text
        if not self.strips_accents:
            data, offsets = get_arrow_buffers(text)
            text = wrap_in_arrow(data := data.copy(), offsets)
            needs_python = lowercase_strings(data, offsets, np.flatnonzero(needs_python))
        binary = pyarrow.large_binary()
        others = map(decode_string, original.view(binary).filter(needs_python).tolist())
        others = pack_strings(list(map(self.normalize, others)))
        return replace_with_mask(text.view(binary), needs_python, others) if len(others) else text


@dataclass(frozen=True)
class PythonAnalyzer:
    """`analyze` returns one document's terms. `encode_term` gives the bytes of any non-string."""

    analyze: Callable[[Any], Iterable[Any]]
    encode_term: Callable[[Any], bytes]
    needs_text: bool = False

    def __call__(self, documents: Documents, column_name: str) -> Terms:
        values = documents.tolist()
        if self.needs_text:
            _check_strings(values, f"{column_name} holds", (str, bytes))
        rows = [row if type(row) is list else list(row) for row in map(self.analyze, values)]
        row_starts = np.fromiter(chain([0], map(len, rows)), np.int64).cumsum()
        terms = pack_terms(list(chain.from_iterable(rows)), self.encode_term)
        return Strings.from_arrow(terms), row_starts


def _check_strings(values: list[Any], subject: str, types: tuple[type, ...] = (str,)) -> None:
    for value in () if are_strings(values) else values:
        if not isinstance(value, types):
            raise TypeError(
                f"{subject} the {type(value).__name__} {value!r:.80}, but a document must be a "
                "string or bytes. Convert it, or pass a function as analyzer."
            )


def iterate_terms(analyzer: Analyzer, block: Block) -> Iterator[Terms]:
    """Yield the terms of consecutive chunks of a host block's documents."""
    if not block.X.n_rows:
        return
    documents, column_name = read_documents(block), describe_column(block)
    start, row_count = 0, _FIRST_CHUNK_ROWS
    while start < len(documents):
        terms, row_starts = analyzer(documents[start : start + row_count], column_name)
        yield terms, row_starts
        start += row_count
        ideal_count = row_count * _TERMS_PER_CHUNK // max(len(terms), 1)
        row_count = max(1, min(ideal_count, 8 * row_count, _MAX_CHUNK_ROWS))
