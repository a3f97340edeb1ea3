"""The distinct terms of documents, and how often each occurs."""

from __future__ import annotations

__lazy_modules__ = ["dmlstats.devices.cpu.text.hashing"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from dask.utils import format_bytes

from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats.devices.cpu.text.hashing import StringInterner
from dmlstats.devices.strings import Strings

MAX_TERM_COUNT = 2**25
# The bytes of a term's offset, counts and hash table slots.
_TERM_OVERHEAD_BYTES = 48
# Merging, sorting and sending the terms holds several copies of them, beside the documents.
_WORKING_COPIES = 8


class Occurrences(NamedTuple):
    """Row r of a chunk has the terms `terms[indices[row_starts[r]:row_starts[r + 1]]]`."""

    terms: Strings
    chunks: list[tuple[np.ndarray, np.ndarray]]  # `indices` and `row_starts`.


@dataclass(frozen=True)
class TermCounts(NonAdditiveSummary):
    """Term i is `data[offsets[i]:offsets[i + 1]]`. The terms are in their order of appearance.

    Attributes
    ----------
    counts : ndarray of shape (n_terms, 2)
        The weight of the documents that have each term, and that of its occurrences.
    weight_sum : float
        The weight of all documents.
    is_exact : bool
        Whether all weights are integers, so that the sums do not depend on their order.
    memory_limit : int
        The bytes of one process, which limit the number of terms.
    occurrences : tuple
        Those of each block, if a `fit_transform` keeps them.
    """

    data: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray
    weight_sum: float
    is_exact: bool
    memory_limit: int
    occurrences: tuple[Occurrences, ...] = ()

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        if len(summaries) == 1:
            return summaries[0]
        interner, all_indices, memory_limit = StringInterner(), [], summaries[0].memory_limit
        for summary in summaries:
            all_indices.append(interner.add(Strings.from_offsets(summary.data, summary.offsets)))
            check_term_count(interner, memory_limit)
        counts = np.zeros((interner.count, 2))
        pairs = counts.view(complex)[:, 0]  # NumPy indexes one dimension several times faster.
        for summary, indices in zip(summaries, all_indices, strict=True):
            pairs[indices] += summary.counts.view(complex)[:, 0]
        return cls(
            *interner.buffers,
            counts,
            sum(summary.weight_sum for summary in summaries),
            all(summary.is_exact for summary in summaries),
            memory_limit,
            tuple(block for summary in summaries for block in summary.occurrences),
        )


def check_term_count(interner: StringInterner, memory_limit: int) -> None:
    nbytes = _WORKING_COPIES * (_TERM_OVERHEAD_BYTES * interner.count + len(interner.buffers[0]))
    if interner.count > MAX_TERM_COUNT:
        limit = f"the limit is {MAX_TERM_COUNT:,}"
    elif nbytes > memory_limit:
        limit = f"they need more than the {format_bytes(memory_limit)} of one process"
    else:
        return
    raise ValueError(
        f"The vocabulary is too large: the documents have at least {interner.count:,} distinct "
        f"terms before min_df and max_features apply, but {limit}. Use HashingVectorizer, which "
        "stores no vocabulary, or reduce ngram_range."
    )
