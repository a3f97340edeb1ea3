"""The base of every model that is stored as a `TreeEnsemble`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dmlstats._dask_internals import get_meta
from dmlstats._engine.inputs.table_types import is_dask, is_dask_array
from dmlstats._engine.operations.query_results import check_stable_order
from dmlstats._engine.operations.row_outputs import (
    Output,
    TransformChain,
    compute_output,
    compute_unconverted_output,
)
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._summaries.core.block import Block
from dmlstats.devices.columns import Array
from dmlstats.devices.tree_ensemble import TreeEnsemble

type Writer = Callable[[Block, Array], None]


class TreeModel(Estimator):
    """Provides predictions and explanations to a subclass whose fit sets `_trees`."""

    _stored_fields = declare_fields(trees=("_trees", TreeEnsemble))
    _accepts_nan = True
    _trees: TreeEnsemble

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the splits' total gain. All are 0 if there is no split."""
        check_is_fitted(self)
        gains = self._trees.sum_gains(self.n_features_in_)
        return gains / (gains.sum() or 1)

    @property
    def expected_value_(self) -> Any:
        """The mean raw output over the training rows, to which `shap_values` add.

        It is an array if the model has several outputs.
        """
        from dmlstats.devices.cpu.tree_prediction.shap import describe_paths  # Imports Numba.

        check_is_fitted(self)
        expected = self._trees.get_cached(describe_paths).expected_value
        return expected.copy() if len(expected) > 1 else float(expected[0])

    @with_resource_parameters
    def shap_values(self, X: Any) -> Any:
        """Return each feature's exact TreeSHAP contribution to each row's raw output.

        A row's values and `expected_value_` sum to that output: a boosting model's score before its
        link function, a random forest's prediction or probability, or an isolation forest's mean
        relative path length. With two classes, the output is that of the second.

        Returns
        -------
        array of shape (n_samples, n_features), or (n_samples, n_features, n_outputs)
            It is lazy for Dask input, and a DataFrame for a Dask DataFrame and one output.
        """
        data = self._create_dataset(X)
        shape = self.n_features_in_, self._trees.output_count
        write = self._build_writer(_write_shap_values, self._trees)
        output = Output(write, shape[0] * shape[1], np.dtype(np.float64))
        if shape[1] == 1:
            return compute_output(data, output, lambda: self._column_names or range(shape[0]))
        check_stable_order(data.tables.query)
        values = compute_unconverted_output(data, output, lambda: range(output.n_columns))
        if not is_dask(values):
            return _split_columns(values, shape)
        values = values if is_dask_array(values) else values.to_dask_array()
        chunks = values.chunks[0], *((length,) for length in shape)
        meta = _split_columns(get_meta(values), shape)
        return values.map_blocks(_split_columns, shape, new_axis=2, chunks=chunks, meta=meta)

    @with_resource_parameters
    def apply(self, X: Any) -> Any:
        """Return the index of each row's leaf in each tree. For Dask input the result is lazy."""
        data, tree_count = self._create_dataset(X), self._trees.tree_count
        write = self._build_writer(_write_leaves, self._trees)
        output = Output(write, tree_count, np.dtype(np.int64))
        return compute_output(data, output, lambda: range(tree_count))

    def _get_feature_transforms(self) -> tuple[Callable[[Block], Block], ...]:
        """Return the transforms from the input's features to the columns that the trees test."""
        return ()

    def _build_raw_writer(self, trees: TreeEnsemble | None = None) -> Writer:
        """Return a function that writes the outputs of `trees`, by default the fitted ones."""
        return self._build_writer(write_tree_outputs, trees or self._trees)

    def _build_writer(self, write: Callable[..., None], *arguments: Any) -> Writer:
        """Return `write(*arguments, block, out)` after the feature transforms."""
        return TransformChain(self._get_feature_transforms(), partial(write, *arguments))


def write_tree_outputs(trees: TreeEnsemble, block: Block, out: Array) -> None:
    block.device.sum_leaf_values(block.X, trees, out)


def _write_leaves(trees: TreeEnsemble, block: Block, out: Array) -> None:
    block.device.find_leaves(block.X, trees, out)


def _write_shap_values(trees: TreeEnsemble, block: Block, out: Array) -> None:
    block.device.compute_shap_values(block.X, trees, out)


def _split_columns(values: Array, shape: tuple[int, int]) -> Array:
    return values.reshape(len(values), *shape)
