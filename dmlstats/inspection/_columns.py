"""The correspondence between the columns of X and the features of a block."""

from dataclasses import replace

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import get_column_views, move_columns
from dmlstats._engine.inputs.table_types import get_column_labels
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Array, Columns


def get_feature_indices(data: Dataset) -> list[int]:
    """Return the index in X of each of the model's features, or -1 for an unused, absent one."""
    features, labels = data.reader.X, get_column_labels(data.tables[0])
    if labels is None or features.labels is None:
        return list(range(features.n_columns))
    return labels.get_indexer_for(list(features.labels)).tolist()


def replace_column(block: Block, index: int, panel: Array) -> Block:
    """Return the block with `panel`, from any device, as feature `index`."""
    panels: list[Array] = []
    for columns, source in block.X.iterate_panels():
        if not columns.start <= index < columns.stop:
            panels.append(source)
            continue
        before, after = np.arange(index - columns.start), np.arange(index + 1, columns.stop)
        panels += get_column_views(source, before)
        panels += move_columns(Columns((panel,)), block.device).panels
        panels += get_column_views(source, after - columns.start)
    return replace(block, X=Columns(tuple(panels)))
