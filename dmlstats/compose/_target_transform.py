"""Applies a transformer to the targets of blocks, and its inverse to predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import as_numbers, move_columns, move_to_host
from dmlstats._engine.inputs.column_selection import Selection
from dmlstats._engine.operations.row_outputs import Output, TransformChain
from dmlstats._estimator.base import DERIVED_TABLE, Estimator, replace_features
from dmlstats._estimator.external_steps import ExternalAdapter
from dmlstats._estimator.fusion import unfreeze_step
from dmlstats._estimator.nested import FitResult, map_predictions, run_fit
from dmlstats._estimator.transformer import Step, build_step, write_features
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, Origin
from dmlstats._warnings import mute_warnings
from dmlstats.devices.columns import Columns

# The rows of each block, or of a table in memory, on which the inverse is checked.
CHECKED_ROW_COUNT = 10
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class TargetFit:
    transformer: FitResult
    regressor: FitResult
    is_invertible: bool


def fit_transformed_target(
    regressor: Estimator, transformer: Estimator, check_inverse: bool, data: Dataset, rows: LazyRows
) -> Algorithm[TargetFit]:
    targets = data.reader.y
    assert targets is not None
    target_data = _describe_columns(data, targets.n_columns)
    target_rows = rows.map(_move_targets_to_features, n_features=targets.n_columns, n_targets=0)
    target_rows = replace(target_rows, dtype=_FLOAT64, sparse=False)
    transformer_fit = yield from run_fit(transformer, target_data, target_rows)
    with mute_warnings():  # The caller issues them, when it applies the fit.
        fitted = transformer_fit.apply_to(clone(transformer))
    step = build_step(fitted, target_data)
    is_renamed = step.n_columns != targets.n_columns
    origin = Origin("y", None if is_renamed else targets.origin.names)
    reader = replace(data.reader, y=Selection(DERIVED_TABLE, None, step.n_columns, origin))
    transformed = data.with_transform(partial(_replace_targets, step), reader, data.rows.sparse)
    transformed = replace(transformed, has_flat_target=data.has_flat_target and not is_renamed)
    algorithms: list[Algorithm[Any]] = [
        run_fit(regressor, transformed.get_schema(), transformed.bind_transforms(rows))
    ]
    if check_inverse:
        inverse = _build_inverse(getattr(fitted, "inner", fitted), data, step.n_columns)[0]
        algorithms.append(target_rows.reduce(partial(_count_mismatches, step, inverse)))
    regressor_fit, *mismatches = yield from run_in_shared_passes(algorithms)
    return TargetFit(transformer_fit, regressor_fit, not any(s.values[0] for s in mismatches))


def build_inverse_output(regressor: Estimator, transformer: Any, data: Dataset) -> Output:
    """Return the inverse transform of the fitted regressor's predictions for `data`."""
    predicted = map_predictions(regressor, data, data.rows)
    inverse, column_count = _build_inverse(transformer, data, predicted.n_features)
    write = TransformChain((*predicted.transforms, inverse, as_numbers), write_features)
    return Output(write, column_count, predicted.dtype)


def _describe_columns(data: Dataset, column_count: int) -> Dataset:
    """Return the schema of blocks whose only content is `column_count` unnamed features."""
    features = Selection(DERIVED_TABLE, None, column_count, Origin("X", None))
    reader = replace(
        data.reader, X=features, y=None, weights=None, offset=None, keys=(), dtype=_FLOAT64
    )
    return replace(data.get_schema(LazyRows(column_count, 0, _FLOAT64)), reader=reader)


def _build_inverse(
    transformer: Any, data: Dataset, column_count: int
) -> tuple[Callable[[Block], Block], int]:
    """Return the inverse transform of `column_count` features, and its number of columns."""
    data, transformer = _describe_columns(data, column_count), unfreeze_step(transformer)
    if hasattr(transformer, "_build_inverse_map"):
        output = transformer._build_affine_output(data, transformer._build_inverse_map(_FLOAT64))
        return partial(replace_features, output), output.n_columns
    step = ExternalAdapter(transformer)._build_step(data, "inverse_transform")
    return step, step.n_columns


def _move_targets_to_features(block: Block) -> Block:
    origins = (block.origins[1],) * 2
    return replace(
        block, X=block.targets, y=None, weights=None, keys=(), dtype=_FLOAT64, origins=origins
    )


def _replace_targets(step: Step, block: Block) -> Block:
    transformed = as_numbers(step(_move_targets_to_features(block))).X.to_dense()
    return replace(block, y=move_columns(transformed, block.device))


def _count_mismatches(step: Step, inverse: Callable[[Block], Block], block: Block) -> ArraySum:
    sample = move_to_host(replace(block, X=block.X.sample_evenly(CHECKED_ROW_COUNT)))
    restored = inverse(step(sample))
    return ArraySum(np.array([float(not np.allclose(_stack(restored.X), _stack(sample.X)))]))


def _stack(columns: Columns) -> np.ndarray:
    return np.hstack(columns.panels)
