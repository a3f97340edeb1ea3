__lazy_modules__ = ["sklearn.impute"]

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import MissingIndicator
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import as_numbers, move_to_host
from dmlstats._engine.inputs.table_types import get_common_dtype, to_numpy_dtype
from dmlstats._engine.operations.row_outputs import Output, TransformChain, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.gathered_table import gather_table
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import (
    Step,
    StepTransformer,
    get_column_dtypes,
    is_frame_output,
)
from dmlstats._solvers.preprocessing.imputation import (
    FillValues,
    Imputation,
    MissingMarker,
    find_fill_values,
    restore_missing,
)
from dmlstats._validation import check_flags
from dmlstats._warnings import warn

_STRATEGIES = "mean", "median", "most_frequent", "constant"


class SimpleImputer(StepTransformer):
    """Replace missing values with each column's mean, exact median, mode or a constant.

    The median takes as many passes as `dmlstats.stats.median`, and the other strategies one. The
    last two also fill text and categorical columns.

    Parameters
    ----------
    missing_values : number or str, default=NaN
        A value that marks a missing one. NaN, None and `pd.NA` always do.
    strategy : {"mean", "median", "most_frequent", "constant"} or callable, default="mean"
        The mode is the smallest of equally frequent values, among up to 1,000,000 distinct ones.
        A function gets each column's present values, so the table must fit in memory.
    fill_value : number or str, optional
        The constant. The default is 0 for numbers and "missing_value" for anything else.
    copy : bool, default=True
        Accepted for compatibility. The input is never modified.
    add_indicator : bool, default=False
        Whether to add an indicator column for each feature with missing values during `fit`.
    keep_empty_features : bool, default=False
        Whether a column without any values is filled with the constant, or left out.

    Attributes
    ----------
    statistics_ : ndarray of shape (n_features,)
        The value for each column, or NaN for one that is left out.
    indicator_ : sklearn.impute.MissingIndicator, or None without `add_indicator`
        It gives the indicator columns of data in memory.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.impute import SimpleImputer
    >>> SimpleImputer(strategy="median").fit_transform([[1], [None], [2], [90]]).ravel()
    array([ 1.,  2.,  2., 90.])
    """

    _stored_fields = declare_fields(
        "statistics_",
        accepts_labels="_accepts_labels",
        has_missing="_has_missing",
        retained_indices="_retained_indices",
        indicator_indices="_indicator_indices",
    )
    _accepts_sparse = _accepts_nan = True

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        strategy: str | Callable[[np.ndarray], float] = "mean",
        fill_value: Any = None,
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
    ) -> None:
        self.missing_values = missing_values
        self.strategy = strategy
        self.fill_value = fill_value
        self.copy = copy
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features

    @property
    def indicator_(self) -> MissingIndicator | None:
        check_is_fitted(self)
        if not self.add_indicator:
            return None
        # One row, whose missing values are in the columns that had any.
        is_text = isinstance(self.missing_values, str) or self.missing_values is None
        present = 0 if pd.isna(self.missing_values) or is_text else self.missing_values + 1
        row = np.full((1, self.n_features_in_), present, object if is_text else np.float64)
        row[0, self._indicator_indices] = (
            np.nan if self.missing_values is pd.NA else self.missing_values
        )
        names = getattr(self, "feature_names_in_", None)
        indicator = MissingIndicator(missing_values=self.missing_values, error_on_new=False)
        return indicator.fit(row if names is None else pd.DataFrame(row, columns=names))

    def inverse_transform(self, X: Any) -> Any:
        """Restore `missing_values` where the indicator columns mark them, lazily for Dask input.

        The columns must be numbers. A column that had no values during `fit` is all missing.
        """
        check_is_fitted(self)
        if not self.add_indicator:
            raise ValueError(
                "inverse_transform needs the indicator columns of add_indicator=True. Got "
                f"'add_indicator={self.add_indicator}'."
            )
        data = self._create_inverse_dataset(X)
        marker = self.missing_values if isinstance(self.missing_values, Real) else np.nan
        write = partial(restore_missing, self._retained_indices, self._indicator_indices, marker)
        output = Output(write, self.n_features_in_, data.reader.dtype)
        return compute_output(
            data, output.prepend_transforms((move_to_host,)), self._get_input_names
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` makes."""
        inputs = self._validate_input_names(input_features)
        indicators = [f"missingindicator_{name}" for name in inputs[self._indicator_indices]]
        return np.array([*inputs[self._retained_indices], *indicators], object)

    def _check_parameters(self) -> None:
        check_flags(self, "copy", "add_indicator", "keep_empty_features")
        self._require_parameter(
            "strategy",
            callable(self.strategy)
            or (isinstance(self.strategy, str) and self.strategy in _STRATEGIES),
            f"one of {_STRATEGIES}, or a function",
        )
        for name in "missing_values", "fill_value":
            self._require_parameter(
                name, pd.api.types.is_scalar(getattr(self, name)), "a single value"
            )

    def _get_markers(self, data: Dataset) -> tuple[MissingMarker, ...]:
        if pd.isna(self.missing_values):
            return ()
        if data.rows.sparse and self.missing_values == 0:
            raise ValueError(
                "Imputation not possible when missing_values == 0 and input is sparse. Provide a "
                "dense array."
            )
        return (MissingMarker(self.missing_values),)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[FillValues]:
        is_numeric = get_common_dtype(get_column_dtypes(data)).kind != "O"
        if self.strategy == "constant" and is_numeric and isinstance(self.fill_value, str):
            raise ValueError(
                f"fill_value={self.fill_value!r} (of type {type(self.fill_value)}) cannot be cast "
                "to the input data, which is numbers. Give a number, or read the columns as text."
            )
        if callable(self.strategy):
            if data.reader.weights is not None:
                raise ValueError("A function as strategy takes no sample_weight. Pass a name.")
            return partial(
                _apply_strategy, self.strategy, self._get_markers(data), data.get_schema()
            )
        return partial(find_fill_values, self.strategy, self._get_markers(data))

    def _set_fitted_attributes(self, data: Dataset, result: FillValues) -> None:
        dtypes, is_constant = get_column_dtypes(data), self.strategy == "constant"
        is_retained = result.has_values | self.keep_empty_features
        values = np.array(result.values, object)
        for index in np.flatnonzero(~result.has_values | is_constant):
            default = 0 if to_numpy_dtype(dtypes[index]).kind in "biuf" else "missing_value"
            default = default if self.strategy in ("constant", "most_frequent") else 0
            constant = self.fill_value if is_constant and self.fill_value is not None else default
            values[index] = constant if is_retained[index] else np.nan
        values[:] = [
            value.item() if isinstance(value, np.number | np.bool_) else value for value in values
        ]
        accepts_labels = is_constant or self.strategy == "most_frequent"
        is_float64 = not accepts_labels or (
            get_common_dtype(dtypes).kind != "O" and not is_constant
        )
        is_float64 = is_float64 and all(value != value or float(value) == value for value in values)
        self.statistics_ = values.astype(np.float64) if is_float64 else values
        self._accepts_labels, self._has_missing = accepts_labels, result.has_missing
        self._retained_indices = np.flatnonzero(is_retained)
        self._indicator_indices = np.flatnonzero(result.has_missing & self.add_indicator)
        self._warn_of_empty_features()

    def _warn_of_empty_features(self) -> None:
        if len(self._retained_indices) < self.n_features_in_:
            warn(
                "Skipping features without any observed values: "
                f"{np.delete(np.array(self._get_input_names()), self._retained_indices)}. Pass "
                "keep_empty_features=True to fill them with a constant."
            )

    def _transform(self, data: Dataset) -> Any:
        self._warn_of_empty_features()
        return super()._transform(data)

    def _build_step(self, data: Dataset) -> Step:
        indices, indicator_count = self._retained_indices, len(self._indicator_indices)
        fill_values, dtype, dtypes = self.statistics_[indices], data.reader.dtype, None
        if self._accepts_labels:
            input_dtypes, fill_values = get_column_dtypes(data), fill_values.astype(object)
            dtypes = tuple(
                _get_imputed_dtype(input_dtypes[index], value, self._has_missing[index])
                for index, value in zip(indices, fill_values, strict=True)
            )
            dtype = get_common_dtype([*dtypes, *input_dtypes])
            dtypes += (dtype if dtype.kind != "O" else np.dtype(bool),) * indicator_count
        markers = self._get_markers(data)
        imputation = Imputation(indices, fill_values, self._indicator_indices)
        column_count, sparse = len(indices) + indicator_count, data.rows.sparse
        is_float = dtype in (np.float32, np.float64)
        return Step(
            TransformChain(markers, imputation), column_count, dtype, self._get_step_names(),
            dtypes, nonzeros_per_row=0 if sparse else None, is_sparse=sparse,
            is_frame=is_frame_output(self), max_output_width=0 if sparse else column_count,
            write_on_gpu=partial(imputation.write_on_gpu, markers) if is_float else None,
        )  # fmt: skip


def _apply_strategy(
    strategy: Callable[[np.ndarray], float], markers: Any, data: Dataset, rows: LazyRows
) -> Algorithm[FillValues]:
    rows = rows.map(TransformChain(markers, as_numbers))
    features = replace(data.reader.X, labels=None, dtypes=None)
    table = yield from gather_table(replace(data, reader=replace(data.reader, X=features)), rows)
    columns = (table.toarray() if rows.sparse else table).T.astype(np.float64, copy=False)
    present = [column[~np.isnan(column)] for column in columns]
    counts = np.array(list(map(len, present)))
    values = [float(strategy(column)) if len(column) else np.nan for column in present]
    return FillValues(values, counts > 0, counts < columns.shape[1])


def _get_imputed_dtype(dtype: Any, fill_value: Any, had_missing: bool) -> Any:
    """Return an imputed column's dtype. Nullable integers get NumPy's equivalent."""
    numpy_dtype = to_numpy_dtype(dtype)
    if (
        isinstance(fill_value, str)
        and numpy_dtype is not dtype
        and pd.api.types.is_string_dtype(dtype)
    ):
        return pd.Series([""]).dtype  # The dtype that pandas gives to text.
    if numpy_dtype.kind not in "biuf" or not isinstance(fill_value, Real):
        return np.dtype(object)
    if numpy_dtype.kind == "b":
        return numpy_dtype if fill_value in (0, 1) else np.dtype(np.float64)
    is_integer = isinstance(fill_value, Integral) or float(fill_value).is_integer()
    keeps_dtype = numpy_dtype.kind == "f" or (
        is_integer and (not had_missing or numpy_dtype is dtype or abs(float(fill_value)) >= 2**53)
    )
    return numpy_dtype if keeps_dtype else np.dtype(np.float64)
