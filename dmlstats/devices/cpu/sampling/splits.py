"""Kernels for splits and folds, which assign rows by a keyed permutation that needs no table."""

__lazy_modules__ = ["pandas"]

from functools import partial

import numpy as np
import pandas as pd

from dmlstats.devices.cpu.codegen.jit import as_read_only, kernel, subroutine
from dmlstats.devices.cpu.threads import run_in_order
from dmlstats.devices.kernel_api.splits import SplitKernels

# A few distinct codes usually all occur within this many rows.
_LEADING_ROWS = 4096
_MULTIPLIER, _SECOND_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF_BITS = np.uint64(32)


@subroutine
def hash_integer(value: np.uint64) -> np.uint64:
    value *= _MULTIPLIER
    return (value ^ value >> _HALF_BITS) * _SECOND_MULTIPLIER


@subroutine
def _apply_round(digit: np.uint64, base: np.uint64, round_key: np.uint64) -> np.uint64:
    digit += (hash_integer(round_key) >> _HALF_BITS) * base >> _HALF_BITS
    return min(digit, digit - base)  # Modulo `base`: an unsigned difference below 0 wraps around.


@subroutine
def _permute_rank(rank: np.uint64, size: np.uint64, base: np.uint64, key: np.uint64) -> np.uint64:
    """Apply a bijection of `range(size)`: a Feistel network on two digits of `base`.

    The digits cover slightly more than `size`, so a result beyond it is permuted again.
    """
    double_rounds = 2 if base > 256 else 8  # Short digits mix slowly.
    while True:
        high = rank // base
        low, round_key = rank - high * base, key
        for _ in range(double_rounds):
            high = _apply_round(high, base, low ^ round_key)
            low = _apply_round(low, base, high ^ ~round_key)
            round_key += _SECOND_MULTIPLIER
        rank = high * base + low
        if rank < size:
            return rank


@kernel
def _write_split_ids(
    strata: np.ndarray, ranks: np.ndarray, edges: np.ndarray, keys: np.ndarray, out: np.ndarray
) -> None:
    """Do `Device.assign_splits`. If `strata` is empty, all rows are in stratum 0."""
    split_count = edges.shape[1] - 1
    bases = np.empty(len(edges), np.uint64)
    for stratum in range(len(edges)):
        bases[stratum] = int(np.sqrt(edges[stratum, split_count])) + 1
    for row in range(len(out)):
        stratum = strata[row] if len(strata) else 0
        rank, size = ranks[stratum], edges[stratum, split_count]
        ranks[stratum] += 1
        if len(keys) and rank < size:
            key = hash_integer(keys[stratum])
            rank = np.int64(_permute_rank(np.uint64(rank), np.uint64(size), bases[stratum], key))
        split_id, length = 0, split_count
        while length > 1:
            half = length >> 1
            split_id += half * (edges[stratum, split_id + half] <= rank)
            length -= half
        out[row] = split_id


@kernel
def permute_rows(rows: np.ndarray, key: np.uint64) -> np.ndarray:
    size, base = np.uint64(len(rows)), np.uint64(int(np.sqrt(len(rows))) + 1)
    indices = np.empty_like(rows)
    for index in range(len(rows)):
        indices[index] = _permute_rank(np.uint64(index), size, base, hash_integer(key))
    return rows[indices]  # In a separate loop, the cache misses overlap.


def take_rows(array: np.ndarray, indices: np.ndarray, threads: int = 1) -> np.ndarray:
    """Return a copy of the rows `indices`, in the memory order of `array` if it is contiguous."""
    if type(array) is not np.ndarray or not array.flags.forc:
        return array[indices]
    out = np.empty_like(array, shape=(len(indices), *array.shape[1:]))

    def take_range(thread: int) -> None:
        # Each thread fills one contiguous range. The default mode would fill a buffer first.
        if array.flags.c_contiguous:
            rows = slice(*(len(indices) * i // threads for i in (thread, thread + 1)))
            array.take(indices[rows], 0, out[rows], "clip")
        else:
            columns = slice(*(len(array.T) * i // threads for i in (thread, thread + 1)))
            array.T[columns].take(indices, -1, out.T[columns], "clip")

    list(run_in_order((partial(take_range, thread) for thread in range(threads)), threads))
    return out


class CpuSplitKernels(SplitKernels):
    permute_rows = staticmethod(permute_rows)
    take_rows = staticmethod(take_rows)

    def count_codes(self, codes: np.ndarray, code_count: int) -> tuple[np.ndarray, np.ndarray]:
        counts, distinct_codes = np.bincount(codes), pd.unique(codes[:_LEADING_ROWS])
        if len(distinct_codes) < np.count_nonzero(counts):
            distinct_codes = pd.unique(codes)
        return distinct_codes, counts[distinct_codes]

    def assign_splits(
        self,
        strata: np.ndarray | None,
        row_count: int,
        ranks: np.ndarray,
        edges: np.ndarray,
        keys: np.ndarray,
    ) -> np.ndarray:
        split_ids = np.empty(row_count, np.int32)
        _write_split_ids(
            as_read_only(strata, np.intp), ranks, as_read_only(edges), as_read_only(keys), split_ids
        )
        return split_ids

    def select_rows(
        self,
        split_ids: np.ndarray,
        split_id: int,
        is_outside: bool,
        selected_count: int | None = None,
    ) -> np.ndarray:
        return (split_ids != split_id if is_outside else split_ids == split_id).nonzero()[0]
