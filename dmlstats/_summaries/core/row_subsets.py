"""Row selection from a block, and one summary for each of several row sets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.reducer import Merge, Reducer, merge_in_lockstep
from dmlstats.devices import Device
from dmlstats.devices.columns import Array, Columns
from dmlstats.devices.large_integers import has_remainders, take_with_remainders


def take_rows(block: Block, rows: slice | Array) -> Block:
    """Return the features, targets and weights of a slice of rows, or of their indices.

    A slice copies nothing.
    """
    take = partial(take_panel_rows, block.device, rows)
    X = Columns(tuple(map(take, block.X.panels)))
    y = None if block.y is None else Columns(tuple(map(take, block.y.panels)))
    weights = None if block.weights is None else take(block.weights)
    return replace(block, X=X, y=y, weights=weights, keys=(), row_offset=None)


def take_panel_rows(device: Device, rows: slice | Array, panel: Array) -> Array:
    """Return `panel[rows]`, with the device's kernel if the panel is one of its arrays."""
    uses_kernel = not isinstance(rows, slice) and device.holds(panel)
    if uses_kernel and has_remainders(panel):
        return take_with_remainders(panel, np.asarray(rows))
    return device.take_rows(panel, rows) if uses_kernel else panel[rows]


def split_into_cache_sized_chunks(
    block: Block, column_count: int, max_elements: int
) -> Iterator[Block]:
    """Yield row ranges whose temporaries, of `column_count` columns, have `max_elements` on a
    CPU."""
    if block.device.type != "cpu":
        # A GPU pays for every launch, and its block plan leaves room for this much.
        max_elements = max(2**24, block.X.n_rows * block.X.n_columns // 4)
    step = max(1, max_elements // column_count)
    for start in range(0, block.X.n_rows, step):
        yield take_rows(block, slice(start, start + step))


@dataclass(frozen=True)
class SubsetSummaries(Summary):
    """The summaries of row sets, by the set's index. A set without rows is absent.

    A rank that has no rows of a set contributes `create_empty()` to that set's merge.
    """

    summaries: dict[int, Any]
    set_count: int
    create_empty: Callable[[], Summary] = field(compare=False)

    @classmethod
    def from_block(
        cls,
        summarize: Callable[[Block], Summary],
        select_row_sets: Callable[[Block], Sequence[slice | Array]],
        block: Block,
    ) -> Self:
        """`select_row_sets` returns each set's rows in the block. Repeated rows count each time."""
        summaries, row_sets = {}, select_row_sets(block)
        for index, rows in enumerate(row_sets):
            subset = take_rows(
                block, rows if isinstance(rows, slice) else block.device.to_device(rows)
            )
            if subset.X.n_rows:
                summaries[index] = summarize(subset)
        column_counts = block.X.n_columns, None if block.y is None else block.y.n_columns
        return cls(summaries, len(row_sets), partial(_summarize_no_rows, summarize, *column_counts))

    @classmethod
    def merge_steps(cls, summaries: Sequence[Self], reducer: Reducer) -> Merge[Self]:
        set_count, create_empty = summaries[0].set_count, summaries[0].create_empty
        local = [[s.summaries[i] for s in summaries if i in s.summaries] for i in range(set_count)]
        is_present = np.array([*map(bool, local)], np.float64)
        empty = [create_empty()] if reducer.size > 1 and not is_present.all() else []
        by_set = {
            index: members or empty for index, members in enumerate(local) if members or empty
        }
        merges = (members[0].merge_steps(members, reducer) for members in by_set.values())
        (is_present,), *merged = yield from merge_in_lockstep(
            [reducer.allreduce_sum(is_present), *merges]
        )
        present = {
            index: summary
            for index, summary in zip(by_set, merged, strict=True)
            if is_present[index]
        }
        return cls(present, set_count, create_empty)


def _summarize_no_rows(
    summarize: Callable[[Block], Summary], feature_count: int, target_count: int | None
) -> Summary:
    y = None if target_count is None else Columns((np.empty((0, target_count)),))
    return summarize(Block(Columns((np.empty((0, feature_count)),)), y))
