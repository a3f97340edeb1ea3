"""A model's mean response with some features set to each point of a grid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import sklearn.inspection
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import RawPanel, take_columns
from dmlstats._engine.inputs.table_types import get_column_labels, is_dask, is_labeled
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import as_2d_table, check_sparse_support
from dmlstats._estimator.responses import SCORE_METHODS, BlockLayout, Response, select_method
from dmlstats._summaries.core.base import ArraySum
from dmlstats._summaries.core.block import Block, Keys
from dmlstats._validation import (
    check_flag,
    check_integer,
    check_numbers,
    check_option,
    is_integer,
    make_argument_error,
)
from dmlstats.devices.arrays import pack_arrays
from dmlstats.devices.columns import Array
from dmlstats.inspection._columns import get_feature_indices, replace_column
from dmlstats.inspection._grid import MAX_GRID_POINTS, compute_axis
from dmlstats.inspection._label_features import find_label_features
from dmlstats.model_selection._fit_arguments import FitArguments
from dmlstats.model_selection._meta_estimator import as_pass_estimator, is_applied_in_passes
from dmlstats.model_selection._split import reshape_rows


def partial_dependence(
    estimator: Any,
    X: Any,
    features: Any,
    *,
    sample_weight: Any = None,
    categorical_features: Any = None,
    feature_names: Any = None,
    response_method: str = "auto",
    percentiles: tuple[float, float] = (0.05, 0.95),
    grid_resolution: int = 100,
    custom_values: Mapping[Any, Any] | None = None,
    method: str = "auto",
    kind: str = "average",
    joint: bool = True,
) -> Any:
    """Return a fitted estimator's mean response, with `features` set to each point of a grid.

    One pass evaluates all the points, after those that find the grid.

    Parameters
    ----------
    estimator : fitted regressor, classifier or pipeline
    X : array, DataFrame or Dask collection
    features : int, str or list of them
        Indices or names of columns of X.
    sample_weight : array, Series, Dask collection or column name, optional
        The weights of the mean. They do not affect the grid.
    categorical_features : list of indices, names or booleans, optional
        Features whose grid has all their values. Columns that are not numeric always count, and so
        do those that reach an encoder, a tree model's categorical features, and a regression's
        fixed effects or groups.
    feature_names : list of str, optional
        The names of an array's columns.
    response_method : {"auto", "predict_proba", "decision_function"}, default="auto"
        For a classifier. "auto" is the first of the two that it has.
    percentiles : (float, float), default=(0.05, 0.95)
        The exact quantiles between which the grid is evenly spaced.
    grid_resolution : int, default=100
        The points for each feature. One with fewer distinct values gets those.
    custom_values : dict, optional
        The grid of some features, under their entry in `features`.
    method : {"auto", "brute"}, default="auto"
        Both average predictions. "recursion" is only for scikit-learn's trees, in memory.
    kind : {"average", "individual", "both"}, default="average"
    joint : bool, default=True
        If False, return a list with the result for each feature alone, all from shared passes.

    Returns
    -------
    Bunch
        `grid_values` has an array for each feature. `average` has the shape (n_outputs, *grid),
        where two classes are one output. `individual` has the shape (n_outputs, n_samples, *grid),
        and is lazy for Dask input.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.inspection import partial_dependence
    >>> from dmlstats.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> partial_dependence(Ridge().fit(X, y), X, [2, 3], grid_resolution=5).average.shape
    (1, 5, 5)
    """
    check_flag(joint, "joint")
    features = [features] if np.ndim(features) == 0 else list(features)
    tables = FitArguments.from_keywords(X, None, None, {}, sample_weight=sample_weight)
    if not (is_dask(tables.X) or is_applied_in_passes(estimator, tables.X)):
        compute = partial(
            sklearn.inspection.partial_dependence, estimator, **tables.resolve_tables(),
            categorical_features=categorical_features, feature_names=feature_names,
            response_method=response_method, percentiles=percentiles, method=method, kind=kind,
            grid_resolution=grid_resolution, custom_values=custom_values,
        )  # fmt: skip
        return compute(features=features) if joint else [compute(features=[f]) for f in features]
    check_option(kind, "kind", ("average", "individual", "both"))
    response_method = _select_response_method(estimator, response_method, method)
    resolution = check_integer(grid_resolution, "grid_resolution", min_value=2)
    bounds = check_numbers(percentiles, "percentiles", min_value=0, max_value=1)
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise make_argument_error(percentiles, "percentiles", "two increasing numbers")
    model = as_pass_estimator(estimator)
    data = Dataset.from_arguments(
        as_2d_table(tables.X), weights=sample_weight, expected=model._get_feature_schema(),
        raw=model._accepts_raw_columns, offset=getattr(model, "_offset_name", None),
    )  # fmt: skip
    check_sparse_support(model, data)
    columns = _Columns(data, feature_names)
    indices = list(map(columns.find_feature, features))
    categorical = columns.find_categorical(categorical_features)
    categorical |= find_label_features(model, data.reader.X.n_columns)
    factories = [
        partial(_return_values, _check_custom_values(feature, custom_values[feature]))
        if custom_values and feature in custom_values
        else partial(compute_axis, j, str(feature), j in categorical, resolution, bounds)
        for feature, j in zip(features, indices, strict=True)
    ]
    axes = data.run(partial(_run_algorithms, factories))
    response = Response.from_estimator(model, _declare_floats(data, indices, axes), response_method)
    is_binary = response_method == "predict_proba" and response.output.n_columns == 2
    groups = [slice(None)] if joint else [slice(k, k + 1) for k in range(len(indices))]
    grids = [_Grid(response, is_binary, indices[group], axes[group]) for group in groups]
    results = [Bunch(grid_values=grid.axes) for grid in grids]
    if kind != "individual":
        averages = data.run(partial(_run_algorithms, [grid.compute_average for grid in grids]))
        for result, average in zip(results, averages, strict=True):
            result.average = average
    for result, grid in zip(results, grids, strict=True) if kind != "average" else ():
        result.individual = grid.compute_individual(data)
    return results[0] if joint else results


def _select_response_method(estimator: Any, response_method: str, method: str) -> str:
    check_is_fitted(estimator)
    check_option(response_method, "response_method", ("auto", *SCORE_METHODS))
    if method not in ("auto", "brute"):
        raise ValueError(
            f"method={method!r} is not available for {type(estimator).__name__}. Pass "
            "method='brute', which averages the predictions for the rows of X."
        )
    if is_classifier(estimator):
        is_auto = response_method == "auto"
        return select_method(estimator, SCORE_METHODS if is_auto else [response_method])
    if not is_regressor(estimator):
        raise make_argument_error(estimator, "'estimator'", "a fitted regressor or classifier")
    if response_method != "auto":
        raise make_argument_error(response_method, "A regressor's response_method", "'auto'")
    return "predict"


class _Columns:
    """Finds the model's features by their index or name in X."""

    def __init__(self, data: Dataset, feature_names: Any) -> None:
        labels, self._features = get_column_labels(data.tables[0]), data.reader.X
        self._indices = get_feature_indices(data)
        self._column_count = self._features.n_columns if labels is None else len(labels)
        names = labels if feature_names is None else feature_names
        self._names = [] if names is None else list(names)

    def find_feature(self, key: Any) -> int:
        index = self._find_column(key)
        if (
            index not in self._indices
            or self._indices.index(index) in self._features.unused_indices
        ):
            raise ValueError(f"features has {key!r}, a column that the estimator does not use.")
        return self._indices.index(index)

    def find_categorical(self, keys: Any) -> set[int]:
        """Return the features that `keys` select, and those that are not numbers."""
        keys = [] if keys is None else list(keys)
        if np.asarray(keys).dtype == bool:
            if len(keys) != self._column_count:
                expected = f"a mask of the {self._column_count} columns of X"
                raise make_argument_error(keys, "categorical_features", expected)
            keys = np.flatnonzero(keys).tolist()
        columns, dtypes = set(map(self._find_column, keys)), self._features.dtypes or ()
        return {j for j, index in enumerate(self._indices) if index in columns} | {
            j
            for j, dtype in enumerate(dtypes)
            if dtype.kind not in "biuf" and self._features.is_frame
        }

    def _find_column(self, key: Any) -> int:
        if isinstance(key, str) and key in self._names:
            return self._names.index(key)
        if is_integer(key, 0) and key < self._column_count:
            return int(key)
        raise ValueError(
            f"Features must be in [0, {self._column_count - 1}] or be names of columns of X, got "
            f"{key!r}."
        )


def _check_custom_values(feature: Any, values: Any) -> np.ndarray:
    if np.ndim(values) != 1 or len(values) == 0:
        raise make_argument_error(values, f"custom_values[{feature!r}]", "a nonempty 1D array")
    return np.asarray(values, object if any(isinstance(value, str) for value in values) else None)


def _return_values(values: np.ndarray, rows: LazyRows) -> Algorithm[np.ndarray]:
    yield from ()
    return values


def _run_algorithms(factories: Sequence[Any], rows: LazyRows) -> Algorithm[list[Any]]:
    return run_in_shared_passes(factory(rows) for factory in factories)


def _declare_floats(data: Dataset, indices: list[int], axes: list[np.ndarray]) -> Dataset:
    """Return `data` with integer columns declared as floats if their grid has floats."""
    if (dtypes := data.reader.X.dtypes) is None:
        return data
    floats = {j for j, axis in zip(indices, axes, strict=True) if axis.dtype.kind == "f"}
    dtypes = tuple(
        np.dtype(np.float64) if j in floats and dtype.kind in "biu" else dtype
        for j, dtype in enumerate(dtypes)
    )
    return replace(data, reader=replace(data.reader, X=replace(data.reader.X, dtypes=dtypes)))


@dataclass(frozen=True)
class _Grid:
    """The response at all combinations of the values `axes[i]` of the features `indices[i]`."""

    response: Response
    is_binary: bool
    indices: list[int]
    axes: list[np.ndarray]

    def __post_init__(self) -> None:
        if not 0 < (point_count := prod(map(len, self.axes))) <= MAX_GRID_POINTS:
            raise ValueError(
                f"The grid has {point_count:,} points, but must have from 1 to "
                f"{MAX_GRID_POINTS:,}. Reduce grid_resolution or features, or pass joint=False."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return 1 if self.is_binary else self.response.output.n_columns, *map(len, self.axes)

    def compute_average(self, rows: LazyRows) -> Algorithm[np.ndarray]:
        rows = rows.map(BlockLayout([self.response]))
        sums = yield from rows.reduce(self._sum_responses, element_count=prod(self.shape))
        return (sums.values[1:] / sums.values[0]).reshape(self.shape)

    def compute_individual(self, data: Dataset) -> Any:
        output = Output(self._write_responses, prod(self.shape), self.response.output.dtype)
        data = BlockLayout([self.response]).adapt_blocks(data)
        values = compute_output(data, output, lambda: range(output.n_columns))
        values = reshape_rows(values.values if is_labeled(values) else values, self.shape)
        return values.transpose(1, 0, *range(2, values.ndim))

    def _sum_responses(self, block: Block) -> ArraySum:
        """Return the weight, and then the weighted sum for each output and point."""
        weights = 1.0 if block.weights is None else block.weights[:, None]
        sums = [
            block.device.to_host((values * weights).sum(axis=0, dtype=np.float64))
            for values in self._iterate_responses(block)
        ]
        return ArraySum(pack_arrays([block.sum_weights(), np.array(sums).T.ravel()]))

    def _write_responses(self, block: Block, out: Array) -> None:
        for point, values in enumerate(self._iterate_responses(block)):
            out[:, point :: prod(self.shape[1:])] = values

    def _iterate_responses(self, block: Block) -> Iterator[Array]:
        for point in product(*(range(len(axis)) for axis in self.axes)):
            variant = block
            for index, axis, k in zip(self.indices, self.axes, point, strict=True):
                variant = replace_column(
                    variant, index, _fill_column(block, index, axis[k : k + 1])
                )
            yield self.response.output.compute_block(variant)[:, int(self.is_binary) :]


def _fill_column(block: Block, index: int, value: np.ndarray) -> Array:
    """Return a host panel that repeats the one element of `value`, to replace feature `index`."""
    row_count, panel = block.X.n_rows, take_columns(block.X, [index]).panels[0]
    if isinstance(panel, RawPanel):
        return RawPanel(Keys(np.zeros(row_count, np.int32), value, "the grid"))
    is_float = panel.dtype.kind == "f" or value.dtype.kind not in "biu"
    return np.full((row_count, 1), value, block.dtype if is_float else value.dtype)
