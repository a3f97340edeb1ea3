"""Joins the outputs of parallel transformers: the columns of blocks, or whole tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dmlstats._engine.inputs.column_ops import allocate_empty_panel, as_numbers, move_columns
from dmlstats._engine.inputs.table_types import is_sparse
from dmlstats._estimator.transformer import Step, get_sparse_container
from dmlstats._summaries.core.block import Block
from dmlstats.devices import cpu_device
from dmlstats.devices.columns import Columns
from dmlstats.devices.csr_view import SparsePanel
from dmlstats.devices.indicator_panel import can_expand, expand_indicators


def count_nonzeros_per_row(steps: Iterable[Step]) -> float:
    return sum(
        step.n_columns if step.nonzeros_per_row is None else step.nonzeros_per_row for step in steps
    )


def hstack_columns(builders: list[Callable[[Block], Columns]], block: Block) -> Columns:
    results = [build(block) for build in builders]
    device = cpu_device() if any(result.is_sparse for result in results) else block.device
    panels = chain.from_iterable(move_columns(result, device).panels for result in results)
    nonempty_panels = tuple(panel for panel in panels if panel.shape[1])
    return Columns(nonempty_panels or (allocate_empty_panel(block.X),))


def build_numeric_columns(step: Step, block: Block) -> Columns:
    return as_numbers(step.apply_without_densifying(block)).X


def multiply_columns(factor: float, step: Step, block: Block) -> Columns:
    def multiply_panel(panel: Any) -> Any:
        if isinstance(panel, SparsePanel):
            return replace(panel, values=panel.values * float(factor))
        return expand_indicators(panel) * float(factor)

    columns = build_numeric_columns(step, block)
    if not can_expand(columns.n_rows, columns.indicator_count):
        columns = move_columns(columns, cpu_device())
    return Columns(tuple(map(multiply_panel, columns.panels)))


def cast_columns(step: Step, block: Block) -> Columns:
    """Return the step's result in its integer dtype. Kernels hold indicators as floats."""
    columns = move_columns(step.build_columns(block), cpu_device()).to_dense()
    return Columns(tuple(panel.astype(step.dtype, copy=False) for panel in columns.panels))


def hstack_frames(tables: Sequence[Any], X: Any) -> pd.DataFrame:
    """Return one frame in which each column keeps its dtype. Rows are paired by position."""
    frames = [pd.DataFrame(table.toarray() if is_sparse(table) else table) for table in tables]
    indexed = [table for table in (X, *tables) if isinstance(table, pd.DataFrame | pd.Series)]
    index = (indexed or frames)[0].index
    # A default index says nothing about the order, since a transformer may have reset it.
    if any(
        not (table.index.equals(index) or table.index.equals(pd.RangeIndex(len(index))))
        for table in indexed
    ):
        raise ValueError(
            "The transformers returned Pandas Indexes that do not match that of X. Keep the "
            "index and the order of the rows."
        )
    return pd.concat([frame.set_axis(index) for frame in frames], axis=1)


def hstack_sparse(tables: Sequence[Any]) -> Any:
    def to_sparse(table: Any) -> Any:
        if is_sparse(table):
            return table
        try:
            array = np.asarray(table)
            return sparse.csr_array(array if array.dtype.kind in "biuf" else array.astype(float))
        except (TypeError, ValueError) as error:
            raise ValueError(
                "For a sparse output, all columns should be numeric. Encode the others, or set "
                "sparse_threshold=0."
            ) from error

    return get_sparse_container()(sparse.hstack(list(map(to_sparse, tables))))
