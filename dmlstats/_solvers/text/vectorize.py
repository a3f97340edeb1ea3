"""Sparse rows from documents, through a vocabulary or through hashes."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.text.counts", "dmlstats.devices.cpu.text.hashing"]

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from dmlstats._engine.core.resources import get_thread_budget
from dmlstats._engine.inputs.column_conversion import concat_sparse_panels
from dmlstats._solvers.text.analyzers import Analyzer, Terms, iterate_terms
from dmlstats._solvers.text.tfidf import Weighting
from dmlstats._solvers.text.vocabulary import Vocabulary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.term_counts import Occurrences
from dmlstats.devices.cpu.text.counts import count_occurrences
from dmlstats.devices.cpu.text.hashing import hash_strings
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.csr_view import SparsePanel


@dataclass(frozen=True)
class VocabularyCounter:
    """Counts the terms that are in `vocabulary`."""

    vocabulary: Vocabulary

    def __post_init__(self) -> None:
        self.vocabulary.slots  # noqa: B018  Built once, and not by each thread or task.

    @property
    def n_columns(self) -> int:
        return len(self.vocabulary)

    def __call__(self, terms: Terms) -> SparsePanel:
        return count_occurrences(self.vocabulary.find(terms[0]), terms[1], self.n_columns)


@dataclass(frozen=True)
class HashCounter:
    """Counts a term in the column that its hash selects, with the hash's sign if `is_signed`."""

    n_columns: int
    is_signed: bool

    def __call__(self, terms: Terms) -> SparsePanel:
        hashes = hash_strings(terms[0])
        magnitudes = np.abs(hashes).view(np.uint32)  # That of -2³¹ is 2³¹.
        # NumPy vectorizes a division by a constant, but not a remainder.
        columns = magnitudes - magnitudes // self.n_columns * self.n_columns
        is_negative = hashes < 0 if self.is_signed else None
        return count_occurrences(columns.view(np.int32), terms[1], self.n_columns, is_negative)


@dataclass(frozen=True)
class Vectorizer:
    """Returns the features of a host block's documents."""

    analyzer: Analyzer
    counter: VocabularyCounter | HashCounter
    weighting: Weighting

    def __call__(self, block: Block) -> SparsePanel:
        panels = map(self.weighting, map(self.counter, iterate_terms(self.analyzer, block)))
        return _concat_panels(panels, self.counter.n_columns, self.weighting.dtype)


def _concat_panels(
    panels: Iterable[SparsePanel], column_count: int, dtype: np.dtype
) -> SparsePanel:
    empty = SparsePanel(np.empty(0), np.empty(0, np.int32), np.zeros(1, np.int64), column_count)
    dtype = dtype if dtype == np.float32 else np.dtype(np.float64)
    return concat_sparse_panels([empty, *panels], dtype, _create_panel, 1)


def _create_panel(arrays: tuple[np.ndarray, ...], shape: tuple[int, int]) -> SparsePanel:
    values, indices, starts = arrays
    return SparsePanel(
        values, indices.astype(np.int32, copy=False), starts.astype(np.int64), shape[1]
    )


def vectorize_occurrences(
    blocks: Sequence[Occurrences], counter: VocabularyCounter, weighting: Weighting, container: type
) -> Any:
    """Return the features of the documents that a fit has analyzed, as a CSR matrix."""

    def vectorize_block(block: Occurrences) -> list[SparsePanel]:
        columns = counter.vocabulary.find(block.terms)
        return [
            weighting(count_occurrences(columns.take(indices), row_starts, counter.n_columns))
            for indices, row_starts in block.chunks
        ]

    thread_count = get_thread_budget()
    panels = run_in_order((partial(vectorize_block, block) for block in blocks), thread_count)
    return concat_sparse_panels(list(chain(*panels)), weighting.dtype, container, thread_count)


def encode_hashed_term(term: Any) -> bytes:
    if not isinstance(term, bytes):
        raise TypeError(f"A hashed term must be a string or bytes, got {term!r:.80}.")
    return term
