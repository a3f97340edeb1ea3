"""Gram matrices, QR factors or design operators of every fold, from one pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.cross_validation.folds import Folds, RowSet, drop_fold_ids
from dmlstats._solvers.matrix_free.design_operator import DesignOperator
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.row_subsets import SubsetSummaries
from dmlstats._summaries.moments.gram import Comoments
from dmlstats._summaries.moments.qr_factor import QRFactor

# Merging QR factors stacks them, so this bounds the size of the copy.
_MERGE_BATCH_SIZE = 8


def _merge_complements(common: list[Any], summaries: list[Any]) -> Iterator[Any]:
    """Yield, for each summary, the merge of the others and of `common`.

    Only O(log n) results exist at a time. Subtracting a summary from the total would lose digits.
    """
    if len(summaries) == 1:
        yield common[0]
        return
    first, second = summaries[: len(summaries) // 2], summaries[len(summaries) // 2 :]
    for half, other_half in (first, second), (second, first):
        yield from _merge_complements([_merge_in_batches([*common, *other_half])], half)


def _merge_in_batches(summaries: list[Any]) -> Any:
    merged = summaries[0]
    for batch in batched(summaries[1:], _MERGE_BATCH_SIZE):
        merged = merged.merge([merged, *batch])
    return merged


def as_qr_factor(summary: Comoments | QRFactor) -> QRFactor:
    return summary if isinstance(summary, QRFactor) else QRFactor.from_comoments(summary)


def summarize_folds(
    folds: Folds, rows: LazyRows, use_qr: bool = False, precise: bool = True
) -> Algorithm[tuple[Any, Iterator[tuple[Any, QRFactor]]]]:
    """Return the summary of all rows, and those of each fold's training set and test set.

    They are comoments, of float64 products if `precise`, or QR factors with `use_qr` or if
    n_rows <= n_features.
    """
    use_qr |= rows.n_rows is not None and rows.n_rows <= rows.n_features
    summarize: Callable[[Block], Any] = (
        QRFactor.from_block if use_qr else partial(Comoments.from_finite_block, precise=precise)
    )
    n_splits, row_sets = folds.n_splits, list[RowSet | None](folds.test_sets)
    if not folds.is_partition:
        row_sets += [*folds.train_sets, None]
    request = partial(SubsetSummaries.from_block, summarize, partial(_select_row_sets, row_sets))
    subsets = yield from folds.prepare_rows(rows).reduce(request, matrix_count=n_splits)
    summaries: list[Any] = [subsets.summaries.get(index) for index in range(len(row_sets))]
    _check_weights(summaries, n_splits)
    tests = summaries[:n_splits]
    total = _merge_in_batches(tests) if folds.is_partition else summaries[-1]
    trains = _merge_complements([], tests) if folds.is_partition else summaries[n_splits:-1]
    return total, zip(trains, map(as_qr_factor, tests), strict=True)


def create_fold_operators(
    folds: Folds, rows: LazyRows, is_centered: bool
) -> Algorithm[tuple[DesignOperator, list[tuple[DesignOperator, DesignOperator]]]]:
    """Return the operator of all rows, and those of each fold's training set and test set."""
    prepared, n_splits = folds.prepare_rows(rows), folds.n_splits
    row_sets = [*folds.test_sets, *folds.train_sets]
    subsets = [prepared.map(partial(_mask_weights, row_set)) for row_set in row_sets]
    total, *operators = yield from run_in_shared_passes(
        DesignOperator.from_rows(subset, is_centered) for subset in [rows, *subsets]
    )
    _check_weights(operators, n_splits)
    return total, list(zip(operators[n_splits:], operators[:n_splits], strict=True))


def _select_row_sets(row_sets: Sequence[RowSet | None], block: Block) -> list[Any]:
    """Return the block's rows of each set. None stands for all rows."""
    return [slice(None) if row_set is None else row_set.select_rows(block) for row_set in row_sets]


def _mask_weights(row_set: RowSet, block: Block) -> Block:
    """Multiply each row's weight by the number of times that it occurs in `row_set`."""
    rows, row_count, device = row_set.select_rows(block), block.X.n_rows, block.device
    if isinstance(rows, np.ndarray):
        weights = device.to_device(np.bincount(rows, minlength=row_count).astype(np.float64))
    else:
        weights = device.allocate(row_count, np.float64)
        weights[...] = 0
        weights[rows] = 1
    return drop_fold_ids(block).multiply_weights(weights)


def _check_weights(summaries: Sequence[Any], n_splits: int) -> None:
    """Check the summaries of the test sets, followed by any of the training sets."""
    for index, summary in enumerate(summaries):
        if summary is None or summary.weight == 0:
            raise ValueError(
                f"The {'test' if index < n_splits else 'training'} set of fold {index % n_splits} "
                "is empty or has sum(sample_weight)=0. Reduce n_splits or pass a different cv."
            )
