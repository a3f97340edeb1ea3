"""Grouped rows of a table in this process's memory, whose quantiles need no copy of the values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dmlstats._summaries.core.base import Summary
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.core.group_codes import encode_groups
from dmlstats._summaries.core.reducer import Merge, Reducer
from dmlstats.devices.columns import Array


@dataclass(frozen=True)
class LocalRows(Summary):
    """References to blocks, with each one's group codes and their labels.

    Rows cannot be merged across ranks, so there each block is replaced by `summarize(block)`.
    """

    blocks: tuple[Block, ...]
    codes: tuple[Array, ...]
    groups: tuple[Any, ...]
    summarize: Callable[[Block], Summary]

    @classmethod
    def from_block(cls, summarize: Callable[[Block], Summary], block: Block) -> Summary:
        """Return `summarize(block)`, unless the block is dense, unweighted and of a local table."""
        is_local = block.partition is None and block.device.type == "cpu"
        if not is_local or block.weights is not None or block.X.is_sparse:
            return summarize(block)
        codes, groups = encode_groups(block)
        return cls((block,), (codes,), (groups,), summarize)

    @classmethod
    def merge_steps(cls, summaries: Sequence[Any], reducer: Reducer) -> Merge[Any]:
        blocks = tuple(block for summary in summaries for block in summary.blocks)
        summarize = summaries[0].summarize
        if reducer.size > 1:
            members = [*map(summarize, blocks)]
            return (yield from members[0].merge_steps(members, reducer))
        codes = tuple(codes for summary in summaries for codes in summary.codes)
        groups = tuple(groups for summary in summaries for groups in summary.groups)
        return cls(blocks, codes, groups, summarize)
