"""One indicator column for each class of a target."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.inputs.table_types import is_labeled, is_sparse, to_numpy_dtype
from dmlstats._engine.operations.row_outputs import (
    Output,
    SparseOutput,
    TransformChain,
    compute_output,
)
from dmlstats._estimator.base import AlgorithmFactory, Estimator
from dmlstats._estimator.classifier import list_class_names
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import get_column_dtypes, get_sparse_container
from dmlstats._solvers.classification.labels import check_class_count, check_label_list
from dmlstats._solvers.preprocessing.category_encoding import create_category_codes
from dmlstats._solvers.preprocessing.label_binarization import (
    LabelIndicators,
    check_indicators,
    count_classes,
    threshold_to_sparse,
    write_best_classes,
    write_thresholded,
)
from dmlstats._validation import check_flag, check_integer
from dmlstats.preprocessing._encoders import create_target_dataset

_MULTILABEL = "multilabel-indicator"
_INT64 = np.dtype(np.int64)
# Sparse panels hold floats, in which larger labels would be rounded.
_MAX_LABEL = 2**53


class LabelBinarizer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Replace a target with one indicator column for each class, or one column for two classes.

    The classes are found in one pass, and there may be up to 10,000. A label that the fit did not
    see gets `neg_label` in every column. A y of several columns of 0 and 1, dense or sparse, is a
    multilabel target, whose classes are its column indices.

    Parameters
    ----------
    neg_label : int, default=0
    pos_label : int, default=1
    sparse_output : bool, default=False
        Whether the result is a CSR matrix, or for Dask input an array of CSR blocks.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    y_type_ : {"binary", "multiclass", "multilabel-indicator"}
    sparse_input_ : bool

    Examples
    --------
    >>> from dmlstats.preprocessing import LabelBinarizer
    >>> LabelBinarizer().fit(["oak", "elm", "oak", "ash"]).transform(["oak", "ash"])
    array([[0, 0, 1],
           [1, 0, 0]])
    """

    _stored_fields = declare_fields("classes_", "y_type_", "sparse_input_")

    def __init__(
        self, *, neg_label: int = 0, pos_label: int = 1, sparse_output: bool = False
    ) -> None:
        self.neg_label = neg_label
        self.pos_label = pos_label
        self.sparse_output = sparse_output

    def fit(self, y: Any) -> Self:  # type: ignore[override]
        """Find the classes of a list, array, Series, DataFrame or Dask collection."""
        self._check_parameters()
        data = _read_target(y)
        self._set_fitted_attributes(data, data.run(self._build_fit_algorithm(data)))
        return self

    def transform(self, y: Any) -> Any:
        """Return the indicators. Dask input gives a lazy result, whose columns are the classes."""
        check_is_fitted(self)
        data = _read_target(y)
        if data.rows.n_features > 1 and self.y_type_ != _MULTILABEL:
            raise ValueError(
                f"The object was not fitted with multilabel input, but y has "
                f"{data.rows.n_features} columns."
            )
        return _binarize(data, self.classes_, self.neg_label, self.pos_label, self.sparse_output)

    def fit_transform(self, y: Any) -> Any:
        """Find the classes, and return the indicators."""
        return self.fit(y).transform(y)

    def inverse_transform(self, Y: Any, threshold: float | None = None) -> Any:
        """Return the labels for indicators or scores. Dask input gives a lazy result.

        Parameters
        ----------
        Y : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_classes)
            For a multiclass target, the largest value in a row selects its class.
        threshold : float, optional
            For other targets, a larger value is positive. The default is halfway between
            `neg_label` and `pos_label`.
        """
        check_is_fitted(self)
        data, classes = Dataset.from_arguments(Y), np.asarray(self.classes_)
        column_count, is_binary = data.rows.n_features, self.y_type_ == "binary"
        if column_count > 2 if is_binary else column_count != len(classes):
            raise ValueError(
                f"Y has {column_count} columns, but the target is {self.y_type_} with "
                f"{len(classes)} classes."
            )
        threshold = (self.neg_label + self.pos_label) / 2 if threshold is None else threshold
        if len(classes) == 1:
            threshold = np.inf
        write: Any = partial(write_thresholded, threshold)
        write = write_best_classes if self.y_type_ == "multiclass" else write
        write = TransformChain((move_to_host,), write)
        if self.y_type_ != _MULTILABEL:
            output = Output(write, 1, np.dtype(np.intp), True, classes)
            return compute_output(data, output, lambda: [None])
        if not self.sparse_input_:
            output = Output(write, column_count, _INT64)
            return compute_output(data, output, partial(list_class_names, classes))
        make = partial(threshold_to_sparse, threshold)
        return compute_output(
            data, SparseOutput(make, column_count, _INT64, get_sparse_container()), list
        )

    def _check_parameters(self) -> None:
        _check_labels(self.neg_label, self.pos_label, self.sparse_output)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        summarize = check_indicators if data.rows.n_features > 1 else count_classes
        return partial(LazyRows.reduce, summarize=summarize)

    def _set_fitted_attributes(self, data: Dataset, counts: Any) -> None:
        if data.rows.n_features > 1:
            classes, target_type = np.arange(data.rows.n_features), _MULTILABEL
        else:
            check_class_count(len(counts.labels))
            classes = counts.sort_by_label().labels.to_numpy(copy=True)
            target_type = "multiclass" if len(classes) > 2 else "binary"
            if not is_labeled(data.tables[0]) and data.tables[0].dtype.kind == "U":
                classes = classes.astype(str)
        self.classes_, self.y_type_, self.sparse_input_ = classes, target_type, data.rows.sparse

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.one_d_labels = False, True
        return tags


def label_binarize(
    y: Any, *, classes: Any, neg_label: int = 0, pos_label: int = 1, sparse_output: bool = False
) -> Any:
    """Do `LabelBinarizer.transform` for known `classes`, which give the order of the columns.

    It makes no pass, so the result for Dask input is lazy. Two classes give one column, that of the
    second.

    Examples
    --------
    >>> from dmlstats.preprocessing import label_binarize
    >>> label_binarize(["oak", "yew"], classes=["oak", "elm", "ash"])
    array([[1, 0, 0],
           [0, 0, 0]])
    """
    _check_labels(neg_label, pos_label, sparse_output)
    classes = check_label_list(classes, "classes").to_numpy()
    data = _read_target(y)
    return _binarize(data, classes, neg_label, pos_label, sparse_output)


def _read_target(y: Any) -> Dataset:
    """Return a dataset whose features are y. The engine takes a sparse table only as X."""
    return Dataset.from_arguments(y) if is_sparse(y) else create_target_dataset(y, raw=True)


def _check_labels(neg_label: int, pos_label: int, sparse_output: bool) -> None:
    check_flag(sparse_output, "sparse_output")
    for name, label in ("neg_label", neg_label), ("pos_label", pos_label):
        check_integer(label, name, min_value=-_MAX_LABEL, max_value=_MAX_LABEL)
    if neg_label >= pos_label:
        raise ValueError(f"neg_label={neg_label} must be strictly less than pos_label={pos_label}.")
    if sparse_output and neg_label != 0:
        raise ValueError(
            "Sparse binarization is only supported with non zero pos_label and zero neg_label, got "
            f"pos_label={pos_label} and neg_label={neg_label}."
        )


def _binarize(
    data: Dataset, classes: np.ndarray, neg_label: int, pos_label: int, sparse_output: bool
) -> Any:
    classes, mapping = np.asarray(classes), None
    names = list_class_names(classes)
    if (input_count := data.rows.n_features) == 1:
        columns = np.arange(len(classes))
        if len(classes) <= 2:
            columns, names = columns - 1, names[-1:]
        mapping = create_category_codes(classes, columns, -1, "ignore")
    elif input_count != len(classes):
        raise ValueError(
            f"classes {classes.tolist()!r:.200} mismatch with the {input_count} columns of y."
        )
    indicators = LabelIndicators(mapping, len(names), neg_label, pos_label)
    output: Output | SparseOutput
    if sparse_output:
        output = SparseOutput(indicators.build_sparse, len(names), _INT64, get_sparse_container())
    else:
        dtype = to_numpy_dtype(get_column_dtypes(data)[0])
        holds_labels = dtype.kind == "i" and max(-neg_label, pos_label) <= np.iinfo(dtype).max
        write = TransformChain((move_to_host,), indicators.write)
        output = Output(write, len(names), dtype if holds_labels else _INT64)
    return compute_output(data, output, lambda: names)
