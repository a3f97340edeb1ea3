"""The arguments of the scores that judge a clustering by its rows."""

from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import as_table
from dmlstats._solvers.classification.labels import build_label_data
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.label_sums import check_labels_present


def create_cluster_dataset(X: Any, labels: Any, sample_weight: Any) -> Dataset:
    """Return data whose features are X, and whose one key is the labels."""
    if (table := as_table(X, "X")).ndim != 2:
        raise ValueError(f"X must have rows and columns, got ndim={table.ndim}. Reshape it.")
    return build_label_data({"labels": labels}, sample_weight, X=table)


def check_cluster_labels(block: Block) -> Block:
    check_labels_present(block.keys, block, "cluster")
    for key in block.keys:
        if key.values.dtype.kind == "f" and np.isinf(key.values).any():
            raise ValueError(f"{key.name} contains infinity. Every row needs a cluster.")
    return block


def check_cluster_count(cluster_count: int, total_weight: float) -> None:
    if not 1 < cluster_count < total_weight:
        raise ValueError(
            f"Number of labels is {cluster_count}. Valid values are 2 to n_samples - 1 "
            f"(inclusive), where n_samples={total_weight:.15g} is the sum of any sample_weight."
        )
