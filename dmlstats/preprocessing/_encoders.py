"""Transformers that replace categories with one-hot columns or integer codes."""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import (
    as_table,
    get_common_dtype,
    get_float_dtype,
    get_known_row_count,
)
from dmlstats._engine.operations.row_outputs import Output, TableOutput, compute_output
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import (
    Step,
    StepTransformer,
    check_sparse_output,
    get_column_dtypes,
    is_frame_output,
)
from dmlstats._solvers.preprocessing.category_encoding import (
    CategorySearch,
    ColumnCategories,
    compute_group_codes,
    create_category_codes,
    decode_labels,
    encode_one_hot,
    encode_ordinals,
    find_code_indices,
    find_one_hot_indices,
    has_missing,
    validate_categories,
    write_codes,
    write_label_codes,
    write_label_indices,
)
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.counts.value_counts import (
    to_object_array,
)
from dmlstats._validation import check_flags, is_integer
from dmlstats._warnings import warn
from dmlstats.devices.columns import STORAGE_DTYPES

INFREQUENT_LABEL = "infrequent_sklearn"
# A column is rejected as an id if its one-hot columns exceed both this and this fraction of rows.
MAX_ID_CATEGORIES = 10_000
_MAX_CATEGORIES_PER_ROW = 0.9
_ONE_HOT_UNKNOWN_OPTIONS = "error", "ignore", "infrequent_if_exist", "warn"
# Text is reported as misread numbers from this many categories, if this fraction looks numeric.
_MIN_MISREAD_CATEGORIES, _MIN_NUMERIC_FRACTION = 20, 0.9
_NUMBER_PATTERN = re.compile(r"\s*[-+−]?[\d.,' ]*\d\s*")


class Encoder(StepTransformer):
    _stored_fields = declare_fields(
        "categories_",
        infrequent_masks="_infrequent_masks",
        has_frequency_limits="_has_frequency_limits",
    )
    _accepts_nan = True
    _missing_may_be_infrequent = True
    categories_: list[np.ndarray]

    @property
    def infrequent_categories_(self) -> list[np.ndarray | None]:
        """Each column's infrequent categories, or None if it has none."""
        if not self._has_frequency_limits:
            raise AttributeError("infrequent_categories_ needs min_frequency or max_categories.")
        pairs = zip(self.categories_, self._infrequent_masks, strict=True)
        return [categories[mask] if mask.any() else None for categories, mask in pairs]

    def _check_parameters(self) -> None:
        self._require_parameter(
            "categories",
            isinstance(self.categories, list)
            or (isinstance(self.categories, str) and self.categories == "auto"),
            "'auto', or a list of each column's categories",
        )
        min_frequency = self.min_frequency
        is_fraction = isinstance(min_frequency, Real) and 0 < float(min_frequency) < 1
        self._require_parameter(
            "min_frequency",
            min_frequency is None or is_integer(min_frequency) or is_fraction,
            "None, an integer >= 1, or a fraction in (0, 1)",
        )
        self._require_parameter(
            "max_categories",
            self.max_categories is None or is_integer(self.max_categories),
            "None, or an integer >= 1",
        )
        try:
            is_numeric = np.dtype(self.dtype).kind in "biuf"
        except TypeError:
            is_numeric = False
        self._require_parameter("dtype", is_numeric, "a numeric type")

    def _build_fit_algorithm(self, data: Dataset) -> CategorySearch:
        dtypes, declared = get_column_dtypes(data), None
        if isinstance(self.categories, list):
            if len(self.categories) != len(dtypes):
                raise ValueError(
                    "Shape mismatch: if categories is an array, it needs a list for each of the "
                    f"{len(dtypes)} features, but it has {len(self.categories)}."
                )
            describe = partial(data.reader.X.origin.describe, column_count=len(dtypes))
            declared = [
                validate_categories(categories, dtypes[index], describe(index))
                for index, categories in enumerate(self.categories)
            ]
        return CategorySearch(
            dtypes, declared, self.handle_unknown == "error", self.min_frequency,
            self.max_categories, self._missing_may_be_infrequent,
        )  # fmt: skip

    def _set_fitted_attributes(self, data: Dataset, columns: list[ColumnCategories]) -> None:
        for column in columns:
            self._check_column(column)
        for column in columns if isinstance(self.categories, str) else ():
            _warn_if_misread_numbers(column)
        self.categories_ = [column.categories for column in columns]
        self._infrequent_masks = [column.is_infrequent for column in columns]
        self._has_frequency_limits = (self.min_frequency, self.max_categories) != (None, None)

    @abstractmethod
    def _check_column(self, column: ColumnCategories) -> None:
        """Raise if this encoder cannot encode the categories of `column`."""

    def _get_group_labels(self, index: int) -> np.ndarray:
        """Return the label of each group code of the feature at `index`."""
        categories, infrequent = self.categories_[index], self._infrequent_masks[index]
        if not infrequent.any():
            return categories
        return np.append(
            to_object_array(categories[~infrequent]), np.array([INFREQUENT_LABEL], object)
        )

    def _decode(
        self, X: Any, labels: list[np.ndarray], find_indices: Callable[[Block], list[Any]]
    ) -> Any:
        data = self._create_inverse_dataset(X)
        dtypes = tuple(array.dtype for array in labels)
        is_one_kind = len({array.kind for array in dtypes}) == 1
        dtype = np.result_type(*dtypes) if is_one_kind else get_common_dtype(dtypes)
        decode = partial(decode_labels, labels, find_indices)
        step = Step(decode, len(labels), dtype, None, dtypes)
        return compute_output(data, TableOutput(step, dtypes, dtype, False), self._get_input_names)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


class OneHotEncoder(Encoder):
    """Make a column of ones and zeros for each category. The categories are found in one pass.

    Columns may hold text, numbers, dates or pandas categoricals, whose categories need not be known
    or the same in each partition. Every kind of missing value is one category, NaN, the last. A
    column may have up to 1,000,000 categories, but is rejected as an id if it would give over
    10,000 columns and nine for every ten rows.

    Parameters
    ----------
    categories : "auto" or list of lists, default="auto"
        Each column's categories, in the order of the result. The default is sorted.
    drop : {"first", "if_binary"} or list, optional
        A category of each column that gets no output column.
    sparse_output : bool, default=True
        Whether the result is a CSR matrix, or for Dask input an array of CSR blocks.
    dtype : numeric type, default=np.float64
    handle_unknown : {"error", "ignore", "infrequent_if_exist", "warn"}, default="error"
        An unknown category raises, gives all zeros, or joins any infrequent categories. "warn" is
        "infrequent_if_exist" with a warning.
    min_frequency : int or float, optional
        The weight, or fraction of all weight, below which categories share one infrequent column.
    max_categories : int, optional
        The maximum number of output columns per feature, including the infrequent column.
    feature_name_combiner : "concat" or callable, default="concat"
        Makes a column's name from the feature's name and the category.

    Attributes
    ----------
    categories_ : list of ndarray
    drop_idx_ : ndarray of shape (n_features,), or None without `drop`
        The index in `categories_` of each dropped category, or None.
    infrequent_categories_ : list of ndarray or None
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import OneHotEncoder
    >>> encoder = OneHotEncoder(handle_unknown="ignore").fit([["oak"], ["elm"], ["ash"]])
    >>> encoder.transform([["elm"], ["yew"]]).toarray()
    array([[0., 1., 0.],
           [0., 0., 0.]])
    """

    _stored_fields = declare_fields(
        "drop_idx_", dropped_groups="_dropped_groups", nonzeros_per_row="_nonzeros_per_row"
    )

    def __init__(
        self,
        *,
        categories: Any = "auto",
        drop: Any = None,
        sparse_output: bool = True,
        dtype: Any = np.float64,
        handle_unknown: str = "error",
        min_frequency: float | None = None,
        max_categories: int | None = None,
        feature_name_combiner: str | Callable[[str, Any], str] = "concat",
    ) -> None:
        self.categories = categories
        self.drop = drop
        self.sparse_output = sparse_output
        self.dtype = dtype
        self.handle_unknown = handle_unknown
        self.min_frequency = min_frequency
        self.max_categories = max_categories
        self.feature_name_combiner = feature_name_combiner

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` makes, such as "tree_elm"."""
        combine = self.feature_name_combiner
        combine = combine if callable(combine) else _concatenate_name
        names = [
            combine(feature, label)
            for index, feature in enumerate(self._validate_input_names(input_features))
            for group, label in enumerate(self._get_group_labels(index))
            if group != self._dropped_groups[index]
        ]
        return np.array(names, object)

    def inverse_transform(self, X: Any) -> Any:
        """Return each row's categories. All zeros give the dropped category, or else None."""
        check_is_fitted(self)
        labels, allows_zeros = [], []
        for index, dropped in enumerate(self._dropped_groups):
            group_labels = self._get_group_labels(index)
            if dropped >= 0:
                zero_label = group_labels[dropped : dropped + 1]
                group_labels = np.append(np.delete(group_labels, dropped), zero_label)
            elif self.handle_unknown != "error":
                group_labels = np.append(to_object_array(group_labels), np.array([None]))
            labels.append(group_labels)
            allows_zeros.append(dropped >= 0 or self.handle_unknown != "error")
        find_indices = partial(find_one_hot_indices, self._count_output_columns(), allows_zeros)
        result = self._decode(X, labels, find_indices)
        dtypes = {categories.dtype for categories in self.categories_}
        if isinstance(result, np.ndarray) and not any(map(np.any, self._infrequent_masks)):
            is_castable = len({dtype.kind for dtype in dtypes}) == 1 and result.dtype == object
            if is_castable and not np.equal(result, np.array(None)).any():
                return result.astype(np.result_type(*dtypes))
        return result

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "sparse_output")
        self._require_parameter(
            "handle_unknown",
            isinstance(self.handle_unknown, str)
            and self.handle_unknown in _ONE_HOT_UNKNOWN_OPTIONS,
            f"one of {_ONE_HOT_UNKNOWN_OPTIONS}",
        )
        drop, combine = self.drop, self.feature_name_combiner
        is_named_option = drop is None or (isinstance(drop, str) and drop in ("first", "if_binary"))
        self._require_parameter(
            "drop",
            is_named_option or np.ndim(np.asarray(drop, object)) == 1,
            "None, 'first', 'if_binary', or a category for each column",
        )
        self._require_parameter(
            "feature_name_combiner",
            (callable(combine) and isinstance(combine("a", "b"), str)) or combine == "concat",
            "'concat', or a function that returns a string",
        )

    def _build_fit_algorithm(self, data: Dataset) -> CategorySearch:
        is_list = not (self.drop is None or isinstance(self.drop, str))
        if is_list and len(self.drop) != data.rows.n_features:
            raise ValueError(
                "`drop` should have length equal to the number of features "
                f"({data.rows.n_features}), got {len(self.drop)}."
            )
        return super()._build_fit_algorithm(data)

    def _check_column(self, column: ColumnCategories) -> None:
        group_count = column.group_codes.max() + 1
        limit = max(MAX_ID_CATEGORIES, _MAX_CATEGORIES_PER_ROW * column.row_count)
        if isinstance(self.categories, str) and group_count > limit:
            raise ValueError(
                f"{column.name} looks like an id: it has {group_count:,} categories in "
                f"{column.row_count:,} rows. Leave it out, set max_categories or min_frequency, or "
                "list its categories."
            )

    def _set_fitted_attributes(self, data: Dataset, columns: list[ColumnCategories]) -> None:
        super()._set_fitted_attributes(data, columns)
        self._dropped_groups = [self._find_dropped_group(*item) for item in enumerate(columns)]
        pairs = list(zip(columns, self._dropped_groups, strict=True))
        self._nonzeros_per_row = float(
            sum(column.frequencies[column.group_codes != group].sum() for column, group in pairs)
        )
        dropped_indices = [
            int((column.group_codes == group).argmax()) if group >= 0 else None
            for column, group in pairs
        ]
        self.drop_idx_ = None if self.drop is None else np.array(dropped_indices, object)

    def _find_dropped_group(self, feature_index: int, column: ColumnCategories) -> int:
        """Return the group code of the category that gets no output column, or -1."""
        if self.drop is None or isinstance(self.drop, str):
            is_binary = self.drop == "if_binary" and column.group_codes.max() == 1
            return 0 if self.drop == "first" or is_binary else -1
        category = list(self.drop)[feature_index]
        if pd.isna(category):
            indices = [len(column.categories) - 1] * has_missing(column.categories)
        else:
            indices = np.flatnonzero(column.categories == category).tolist()
        if not indices:
            raise ValueError(
                f"The category {category!r} was supposed to be dropped from {column.name}, but was "
                "not found in the training data."
            )
        if column.is_infrequent[indices[0]]:
            raise ValueError(
                f"Unable to drop category {category!r} from feature {feature_index} because it is "
                f"infrequent in {column.name}."
            )
        return int(column.group_codes[indices[0]])

    def _count_output_columns(self) -> list[int]:
        pairs = zip(self._infrequent_masks, self._dropped_groups, strict=True)
        return [int((~mask).sum() + mask.any()) - (dropped >= 0) for mask, dropped in pairs]

    def _transform(self, data: Dataset) -> Any:
        check_sparse_output(self, data, self.sparse_output, "sparse_output=False")
        return super()._transform(data)

    def _build_step(self, data: Dataset) -> Step:
        mappings, column_ranges, start, handle_unknown = [], [], 0, self.handle_unknown
        warns = handle_unknown == "warn" or self.drop is not None
        on_unknown = "error" if handle_unknown == "error" else "warn" if warns else "ignore"
        for index, column_count in enumerate(self._count_output_columns()):
            infrequent, dropped = self._infrequent_masks[index], self._dropped_groups[index]
            group_codes = compute_group_codes(infrequent)
            columns = start + group_codes - ((dropped >= 0) & (group_codes > dropped))
            codes = np.where(group_codes == dropped, -1, columns).astype(np.int32)
            is_grouped = handle_unknown != "ignore" and infrequent.any()
            unknown_code = codes[infrequent.argmax()] if is_grouped else -1
            mappings.append(
                create_category_codes(self.categories_[index], codes, unknown_code, on_unknown)
            )
            column_ranges.append(range(start, start + column_count))
            start += column_count
        dtype = np.dtype(self.dtype)
        return Step(
            partial(encode_one_hot, mappings, column_ranges, get_float_dtype([dtype])), start,
            dtype, self._get_step_names(), nonzeros_per_row=self._nonzeros_per_row,
            is_sparse=self.sparse_output, is_frame=is_frame_output(self),
        )  # fmt: skip


class OrdinalEncoder(OneToOneFeatureMixin, Encoder):
    """Replace each category with an integer code. The categories are found in one pass.

    Columns may hold whatever `OneHotEncoder` takes, with up to 1,000,000 categories each.

    Parameters
    ----------
    categories : "auto" or list of lists, default="auto"
        Each column's categories, in the order of their codes. The default is sorted.
    dtype : numeric type, default=np.float64
    handle_unknown : {"error", "use_encoded_value"}, default="error"
    unknown_value : int or NaN, optional
        The code of an unknown category, with "use_encoded_value".
    encoded_missing_value : int or NaN, default=NaN
        The code of a missing value, in a column that had missing values during `fit`.
    min_frequency : int or float, optional
        The weight, or fraction of all weight, below which categories share the last code.
    max_categories : int, optional
        The maximum number of codes per feature, including that of the infrequent categories.

    Attributes
    ----------
    categories_ : list of ndarray
    infrequent_categories_ : list of ndarray or None
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import OrdinalEncoder
    >>> OrdinalEncoder().fit_transform([["oak"], ["elm"], [None], ["ash"]]).ravel()
    array([ 2.,  1., nan,  0.])
    """

    _missing_may_be_infrequent = False

    def __init__(
        self,
        *,
        categories: Any = "auto",
        dtype: Any = np.float64,
        handle_unknown: str = "error",
        unknown_value: float | None = None,
        encoded_missing_value: float = np.nan,
        min_frequency: float | None = None,
        max_categories: int | None = None,
    ) -> None:
        self.categories = categories
        self.dtype = dtype
        self.handle_unknown = handle_unknown
        self.unknown_value = unknown_value
        self.encoded_missing_value = encoded_missing_value
        self.min_frequency = min_frequency
        self.max_categories = max_categories

    def inverse_transform(self, X: Any) -> Any:
        """Return the category of each code, or None for `unknown_value`."""
        check_is_fitted(self)
        labels, codes = [], []
        for index, categories in enumerate(self.categories_):
            feature_codes, infrequent = (
                self._get_codes(index).astype(np.float64),
                self._infrequent_masks[index],
            )
            if infrequent.any():
                categories = np.where(infrequent, INFREQUENT_LABEL, to_object_array(categories))
            if self.unknown_value is not None:  # Last, so that a missing value has priority.
                categories = np.append(to_object_array(categories), np.array([None]))
                feature_codes = np.append(feature_codes, self.unknown_value)
            labels.append(categories)
            codes.append(feature_codes)
        return self._decode(X, labels, partial(find_code_indices, codes))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._require_parameter(
            "handle_unknown",
            self.handle_unknown in ("error", "use_encoded_value"),
            "'error' or 'use_encoded_value'",
        )
        self._require_parameter(
            "encoded_missing_value", _is_code(self.encoded_missing_value), "an integer or NaN"
        )
        unknown = self.unknown_value
        if self.handle_unknown == "error" and unknown is not None:
            raise TypeError(
                "unknown_value should only be set when handle_unknown is 'use_encoded_value', "
                f"got {unknown}."
            )
        if self.handle_unknown != "error" and not _is_code(unknown):
            raise TypeError(
                "unknown_value should be an integer or np.nan when handle_unknown is "
                f"'use_encoded_value', got {unknown}."
            )

    def _check_column(self, column: ColumnCategories) -> None:
        dtype, has_nan = np.dtype(self.dtype), has_missing(column.categories)
        code_count = int(column.group_codes.max()) + 1 - has_nan
        special_codes = {
            "unknown_value": self.unknown_value,
            "encoded_missing_value": self.encoded_missing_value if has_nan else None,
        }
        for name, code in special_codes.items():
            if code is not None and 0 <= code < code_count:
                raise ValueError(
                    f"{name} ({code}) is already used to encode a known category in {column.name}."
                )
        for name, code in {"the largest code": code_count - 1, **special_codes}.items():
            with np.errstate(all="ignore"):
                cast_code = np.array(code or 0).astype(dtype).item()
            if not np.array_equal(cast_code, code or 0, equal_nan=True):
                raise ValueError(
                    f"dtype {dtype} cannot hold {name}, {code}, for {column.name}. The dtype "
                    "parameter should be a float dtype, or a wider one."
                )

    def _get_codes(self, index: int) -> np.ndarray:
        dtype, infrequent = np.dtype(self.dtype), self._infrequent_masks[index]
        has_nan = has_missing(self.categories_[index])
        codes = compute_group_codes(infrequent[: len(infrequent) - has_nan])
        codes = np.append(codes, self.encoded_missing_value) if has_nan else codes
        return codes.astype(dtype if dtype in STORAGE_DTYPES else np.float64)

    def _build_step(self, data: Dataset) -> Step:
        rejects_unknown = self.handle_unknown == "error" or self.unknown_value is None
        unknown_options = (0, "error") if rejects_unknown else (self.unknown_value, "ignore")
        feature_count = self.n_features_in_
        mappings = [
            create_category_codes(self.categories_[j], self._get_codes(j), *unknown_options)
            for j in range(feature_count)
        ]
        return Step(
            partial(encode_ordinals, mappings), feature_count, np.dtype(self.dtype),
            self._get_step_names(), is_frame=is_frame_output(self), max_output_width=feature_count,
            write_on_gpu=partial(write_codes, mappings),
        )  # fmt: skip


class LabelEncoder(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Replace each label of a target with an integer code. The labels are found in one pass.

    The classifiers of dmlstats take labels of any type as they are, and do not need this.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted, with NaN at the end if any label was missing.

    Examples
    --------
    >>> from dmlstats.preprocessing import LabelEncoder
    >>> encoder = LabelEncoder().fit(["oak", "elm", "oak", "ash"])
    >>> encoder.transform(["oak", "ash"])
    array([2, 0])
    >>> encoder.inverse_transform([1]).tolist()
    ['elm']
    """

    _stored_fields = declare_fields("classes_")

    def fit(self, y: Any) -> Self:  # type: ignore[override]
        """Find the labels of a list, array, Series or Dask collection."""
        data = _create_label_dataset(y, raw=True)
        self._set_fitted_attributes(data, data.run(self._build_fit_algorithm(data)))
        if isinstance(y, list | tuple) and all(isinstance(label, str) for label in self.classes_):
            self.classes_: np.ndarray = self.classes_.astype(str)
        return self

    def transform(self, y: Any) -> Any:
        """Return each label's code. Dask input gives a lazy result."""
        check_is_fitted(self)
        mapping = create_category_codes(self.classes_, np.arange(len(self.classes_)), -1, "ignore")
        output = Output(partial(write_label_codes, mapping), 1, np.dtype(np.int64), flat=True)
        return _compute_label_output(_create_label_dataset(y, raw=True), output)

    def fit_transform(self, y: Any) -> Any:
        """Find the labels, and return the code of each."""
        return self.fit(y).transform(y)

    def inverse_transform(self, y: Any) -> Any:
        """Return each code's label. Dask input gives a lazy result."""
        check_is_fitted(self)
        write = partial(write_label_indices, len(self.classes_))
        output = Output(write, 1, np.dtype(np.intp), True, self.classes_)
        return _compute_label_output(_create_label_dataset(y, raw=False), output)

    def _build_fit_algorithm(self, data: Dataset) -> CategorySearch:
        return CategorySearch(get_column_dtypes(data))

    def _set_fitted_attributes(self, data: Dataset, columns: list[ColumnCategories]) -> None:
        self.classes_ = columns[0].categories

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.one_d_labels = False, True
        return tags


def _warn_if_misread_numbers(column: ColumnCategories) -> None:
    """Warn if a decimal comma or an "n/a" turned numbers into text. Digit-only labels are codes."""
    labels = column.categories[: len(column.categories) - has_missing(column.categories)]
    if len(labels) < _MIN_MISREAD_CATEGORIES or not isinstance(labels[0], str):
        return
    sample = labels[:: len(labels) // 200 + 1]
    if (
        np.mean([bool(_NUMBER_PATTERN.fullmatch(label)) for label in sample])
        < _MIN_NUMERIC_FRACTION
    ):
        return
    non_digit_labels = [label for label in labels if not label.isdecimal()]
    if non_digit_labels:
        example = next(
            (label for label in non_digit_labels if not _NUMBER_PATTERN.fullmatch(label)),
            non_digit_labels[0],
        )
        warn(
            f"{column.name} is encoded as {len(labels):,} categories, but looks like numbers that "
            f"were read as text, such as {example!r:.80}. If so, give the reader decimal=, "
            "thousands= or na_values=."
        )


def _concatenate_name(feature: str, label: Any) -> str:
    if isinstance(label, np.datetime64):  # Its unit depends on the file reader.
        label = np.datetime_as_string(label, "auto")
    return f"{feature}_{label!s}"


def _is_code(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, float) and np.isnan(value))


def _create_label_dataset(y: Any, raw: bool) -> Dataset:
    table = (data := create_target_dataset(y, raw)).tables[0]
    if table.ndim == 2:
        if table.shape[1] != 1:
            raise ValueError(f"y should be a 1d array, but it has {table.shape[1]} columns.")
        warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning)
    return data


def create_target_dataset(y: Any, raw: bool) -> Dataset:
    """Return a dataset whose features are the columns of y."""
    if np.isscalar(y):
        raise ValueError(f"y should be a 1d array, but it is {y!r:.80}, of shape ().")
    data = Dataset.from_arguments(as_table(y, "y"), raw=raw)
    selection = replace(data.reader.X, origin=replace(data.reader.X.origin, role="y"))
    return replace(data, reader=replace(data.reader, X=selection))


def _compute_label_output(data: Dataset, output: Output) -> Any:
    if get_known_row_count(data.tables[0]) == 0:
        return np.empty(0, output.dtype if output.labels is None else output.labels.dtype)
    return compute_output(data, output, lambda: data.reader.X.labels or [None])
