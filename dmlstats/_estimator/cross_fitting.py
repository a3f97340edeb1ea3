"""`fit_transform` for transformers that read y, whose training rows get out-of-fold results.

`Dataset.is_cross_fitted` passes through the composites to each such transformer. Its fit then keeps
a result for each fold, and its step selects one by the row's number in the table.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.graph.row_order import keep_counted_partitions
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.query_results import check_stable_order
from dmlstats._estimator.base import (
    AlgorithmFactory,
    Estimator,
    create_training_dataset,
    fix_row_order,
)
from dmlstats._estimator.resource_parameters import with_resource_parameters


@with_resource_parameters
def cross_fit_and_apply(
    estimator: Estimator, method: Callable[[Dataset], Any], X: Any, y: Any, sample_weight: Any
) -> Any:
    """Fit a transformer or a composite, and return the out-of-fold result of its `method` for X."""
    estimator._check_parameters()
    data = create_training_dataset([estimator], X, y, sample_weight)
    with fix_row_order([estimator], data) as data:
        return method(cross_fit_dataset(estimator, estimator._build_fit_algorithm, data))


def cross_fit_dataset(
    estimator: Estimator,
    build_algorithm: Callable[[Dataset], AlgorithmFactory[Any]],
    data: Dataset,
    fold_keys: tuple[Any, ...] = (),
) -> Dataset:
    """Fit to data in a fixed row order, and return its features with their row numbers.

    The estimator's methods give out-of-fold results for those. Their blocks have `fold_keys`.
    """
    check_stable_order(data.tables.query)
    data = replace(data, is_cross_fitted=True)
    estimator._commit_fit(data, data.run(build_algorithm(data)))
    tables, lengths = data.tables, dict[int | None, int]()
    if is_dask(tables[0]):
        lengths.update(enumerate(tables.get_partition_lengths(data.reader.selections)))
        tables = tables.replace_tables(map(keep_counted_partitions, tables))
    else:
        lengths[None] = tables[0].shape[0]
    reader = replace(data.reader, y=None, weights=None, keys=fold_keys).with_row_offsets(lengths)
    return replace(data, reader=reader, tables=tables)
