"""The pass that counts the terms of all documents, and the selection of a vocabulary from them."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.text.counts", "dmlstats.devices.cpu.text.hashing"]

from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.core.resources import get_min_memory_limit
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._solvers.text.analyzers import Analyzer, iterate_terms
from dmlstats._solvers.text.vocabulary import Vocabulary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.term_counts import Occurrences, TermCounts, check_term_count
from dmlstats.devices.cpu.text.counts import add_term_counts
from dmlstats.devices.cpu.text.hashing import StringInterner
from dmlstats.devices.strings import Strings

# The engine needs a summary's size before the pass that counts the terms.
_ASSUMED_ELEMENT_COUNT = 2**20
# Sums of fractional weights that differ by less count as equal, since their rounding errors
# depend on the partitions.
_RELATIVE_TOLERANCE = 1e-10


class VocabularyFit(NamedTuple):
    """The weight of the documents with each term and of all documents, if they were counted."""

    vocabulary: Vocabulary
    document_counts: np.ndarray | None = None
    weight_sum: float = 0
    occurrences: tuple[Occurrences, ...] = ()


@dataclass(frozen=True)
class VocabularyProblem:
    """The parameters are those of `CountVectorizer`. `count_dtype` is that of its column sums."""

    analyzer: Analyzer
    min_df: float
    max_df: float
    max_features: int | None
    binary: bool
    count_dtype: np.dtype
    keeps_occurrences: bool = False

    def __call__(self, rows: LazyRows) -> Algorithm[VocabularyFit]:
        count = partial(count_terms, self.analyzer, get_min_memory_limit(), self.keeps_occurrences)
        summary = yield from rows.reduce(count, element_count=_ASSUMED_ELEMENT_COUNT)
        indices = self._filter_terms(summary)
        terms = Vocabulary(summary.data, summary.offsets)
        indices = indices[terms.take(indices).argsort()]
        if self.max_features is not None and len(indices) > self.max_features:
            counts = summary.counts[indices, 0 if self.binary else 1]
            counts = counts.astype(self.count_dtype) if summary.is_exact else _rank_counts(counts)
            # The terms are sorted, so ties do not depend on the partitions. The sort is unstable
            # on purpose: scikit-learn breaks ties by the same call.
            indices = indices[np.sort((-counts).argsort()[: self.max_features])]
        return VocabularyFit(
            terms.take(indices), summary.counts[indices, 0], summary.weight_sum, summary.occurrences
        )

    def _filter_terms(self, summary: TermCounts) -> np.ndarray:
        """Return the indices of the terms that satisfy `min_df` and `max_df`."""
        counts = summary.counts[:, 0]
        if not counts.any():
            raise ValueError(
                "The documents give an empty vocabulary: they have only stop_words, or nothing "
                "that token_pattern or the analyzer finds. By default a word has two characters "
                "or more."
            )
        low, high = (
            limit if isinstance(limit, Integral) else limit * summary.weight_sum
            for limit in (self.min_df, self.max_df)
        )
        if not summary.is_exact:
            # The default keeps every term, also one whose only document weighs less than 1.
            low = 0 if isinstance(low, Integral) and low == 1 else low * (1 - _RELATIVE_TOLERANCE)
            high *= 1 + _RELATIVE_TOLERANCE
        limits = f"min_df={self.min_df} and max_df={self.max_df}, of {summary.weight_sum:,.12g}"
        if high < low:
            raise ValueError(f"min_df exceeds max_df as a document count: got {limits}.")
        if not len(indices := np.flatnonzero((counts > 0) & (low <= counts) & (counts <= high))):
            raise ValueError(
                f"No term satisfies {limits} documents. Reduce min_df, or increase max_df."
            )
        return indices


def _rank_counts(counts: np.ndarray) -> np.ndarray:
    """Return integers in the order of `counts`, which are equal where those nearly are."""
    values, inverse = np.unique(counts, return_inverse=True)
    return np.append(0, np.diff(values) > _RELATIVE_TOLERANCE * values[1:]).cumsum()[inverse]


def count_terms(
    analyzer: Analyzer, memory_limit: int, keeps_occurrences: bool, block: Block
) -> TermCounts:
    block = move_to_host(block)
    interner, sums, chunks, first_row = StringInterner(), np.zeros((0, 3)), [], 0
    for terms, row_starts in iterate_terms(analyzer, block):
        indices = interner.add(terms)
        check_term_count(interner, memory_limit)
        if interner.count > len(sums):
            sums = np.pad(sums, [(0, interner.count), (0, 0)])
        add_term_counts(indices, row_starts, first_row, block.weights, sums)
        first_row += len(row_starts) - 1
        if keeps_occurrences:
            chunks.append((indices, row_starts))
    data, offsets = map(np.copy, interner.buffers)
    weights = block.weights
    return TermCounts(
        data,
        offsets,
        sums[: interner.count, :2].copy(),
        float(block.X.n_rows if weights is None else weights.sum(dtype=np.float64)),
        weights is None or bool((weights == np.floor(weights)).all()),
        memory_limit,
        (Occurrences(Strings.from_offsets(data, offsets), chunks),) * keeps_occurrences,
    )
