"""The columns and dtypes of an expression's values.

On an empty table, code such as `site.map(len)` returns the dtype of its input. So code with any
function that is not known to treat rows independently is evaluated on the rows, in one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import pandas as pd

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._summaries.core.base import NonAdditiveSummary
from dmlstats._summaries.core.block import Block
from dmlstats.formula._expressions import ExpressionReader


@dataclass(frozen=True)
class _Example(NonAdditiveSummary):
    """One row with the common dtypes of all blocks, or None if they have no values."""

    frame: pd.DataFrame | None

    @classmethod
    def from_block(cls, reader: ExpressionReader, block: Block) -> Self:
        if block.X.n_rows == 0:
            return cls(None)
        values = reader.read_frame(move_to_host(block)).dropna()
        return cls(values.infer_objects().iloc[:1].copy() if len(values) else None)

    @classmethod
    def _merge_local(cls, summaries: Sequence[Self]) -> Self:
        frames = [summary.frame for summary in summaries if summary.frame is not None]
        return cls(pd.concat(frames).iloc[:1] if frames else None)


class _RequireWholeTable:
    """The identity transform, which makes a table in memory one block."""

    needs_whole_table = True

    def __call__(self, block: Block) -> Block:
        return block


def infer_example(reader: ExpressionReader, rows: LazyRows) -> Algorithm[pd.DataFrame]:
    """Return a frame like that of `reader.create_example`, with the dtypes of the actual values."""
    if reader.needs_whole_table and reader.indices:
        rows = rows.expect_more_passes().map(_RequireWholeTable())
        example = yield from rows.reduce(partial(_Example.from_block, reader))
        if example.frame is not None:
            return example.frame
    return reader.create_example()
