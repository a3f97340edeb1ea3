"""The base of every estimator."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.arrow_conversion import Library
from dmlstats._engine.inputs.column_roles import FeatureSchema, check_unique_names, resolve_column
from dmlstats._engine.inputs.table_types import as_table, get_column_labels, is_dask, is_labeled
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import (
    declare_fields,
    deserialize_state,
    list_fitted_attributes,
    serialize_state,
)
from dmlstats._solvers.direct.affine import Affine
from dmlstats._summaries.core.block import Block
from dmlstats._validation import make_parameter_error
from dmlstats._warnings import warn
from dmlstats.devices.columns import Columns

# The `Selection.table` of features that a pipeline step computed, which no input table holds.
DERIVED_TABLE = -1
# A function that starts an algorithm. It is pickled, and called again if a worker is lost.
type AlgorithmFactory[T] = Callable[[LazyRows], Algorithm[T]]


class Estimator(BaseEstimator, ABC):
    """Checks its parameters, runs one algorithm and sets its fitted attributes.

    A subclass lists its fitted attributes in `_stored_fields`, and implements
    `_build_fit_algorithm` and `_set_fitted_attributes`. `Regressor`, `Classifier` and
    `Transformer` add the methods for each kind of result.

    Attributes
    ----------
    _stored_fields : mapping
        The result of `declare_fields`, which extends those of the base classes.
    _transient_attributes : tuple of str
        The fitted attributes that a pickle leaves out, in addition to those of the base classes.
    _target_type : "numbers", "labels", "any" or None
        Whether the algorithm gets y as `Block.y`, as `Block.keys[0]`, in either form if there is
        a y, or not at all.
    _accepts_sparse, _accepts_nan : bool
        Whether X may be sparse, and whether it may contain NaN.
    _accepts_raw_columns : bool
        Whether non-numeric features, such as text, reach the algorithm unconverted.
    _accepts_offset : bool
        Whether the algorithm takes a GLM's offset, as the last column of `Block.y`.
    """

    _stored_fields = declare_fields(
        "n_features_in_",
        "feature_names_in_",
        column_names="_column_names",
        has_derived_names="_has_derived_names",
        library="_library",
    )
    _transient_attributes: ClassVar[tuple[str, ...]] = ()
    _target_type: ClassVar[Literal["numbers", "labels"] | None] = None
    _accepts_sparse = _accepts_nan = False
    # `Any`, since a composite overrides these with properties.
    _accepts_raw_columns: Any = False
    _accepts_offset: Any = False
    n_features_in_: int
    _column_names: list[str] | None = None
    _has_derived_names = False
    _library: Library = "pandas"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A pickle names the public module, so that private ones can move.
        package, _, private_name = cls.__module__.partition("._")
        if private_name and package.startswith("dmlstats."):
            cls.__module__ = package

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. `deep` adds those of nested estimators, as `name__parameter`."""
        if deep:
            return super().get_params()
        return {name: getattr(self, name) for name in _list_parameter_names(type(self))}

    def __getstate__(self) -> dict[str, Any]:
        return serialize_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(deserialize_state(type(self), state))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. If that fails, the model is unchanged.

        Parameters
        ----------
        X : array, DataFrame or Dask collection of shape (n_samples, n_features)
        y : array, Series, DataFrame, Dask collection, column name or list of column names
            The target, paired with X by position. A column that it names is not a feature. A
            transformer otherwise ignores it.
        sample_weight : array, Series, Dask collection, column name or number, optional
            Frequency weights: how many times each row counts.
        """
        return self._run_fit(self._build_fit_algorithm, X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._accepts_sparse
        tags.input_tags.allow_nan = self._accepts_nan
        return tags

    def _check_parameters(self) -> None:
        """Raise for an invalid parameter. This runs before the data is checked."""

    def _require_parameter(self, name: str, is_valid: Any, requirement: str) -> None:
        """Raise unless `is_valid`, saying that the parameter `name` must be `requirement`."""
        if not is_valid:
            raise make_parameter_error(self, name, requirement)

    @abstractmethod
    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        """Return the fit as a picklable function of the rows, without side effects."""

    @abstractmethod
    def _set_fitted_attributes(self, data: Dataset, result: Any) -> None:
        """Set the fitted attributes from `result`. If this raises, the old ones are restored."""

    @property
    def _target_types(self) -> set[str | None]:
        """The `_target_type` of this estimator and of all that are nested in it."""
        return {self._target_type}

    @property
    def _needs_cross_fitting(self) -> bool:
        """Whether this is, or contains, a transformer whose training rows need their folds."""
        parameters = self.get_params(deep=False).values()
        return any(isinstance(item, Estimator) and item._needs_cross_fitting for item in parameters)

    def _is_fusable(self, X: Any) -> bool:
        """Return whether a fit to X, with these parameters, can run inside another algorithm."""
        return not getattr(self, "_needs_tables", False)

    def _get_unused_columns(self, data: Dataset) -> frozenset[int]:
        """Return the indices of the features that a fit would not read."""
        return frozenset()

    def _get_vectorizer(self) -> Any:
        """Return the estimator that receives X as documents, or None if X must be a 2D table."""
        return None

    def _create_sparse_error(self) -> Exception:
        return TypeError(
            f"{type(self).__name__} does not take sparse data: dense data is required. "
            "Use X.toarray() if that fits in memory."
        )

    def _get_final_estimator(self, data: Dataset) -> tuple["Estimator", Dataset]:
        """Return the estimator that computes the results, such as a last step, and its input."""
        return self, data

    def _get_score_consumers(self) -> list[Any]:
        """Return the estimators whose score requests apply: this one, and the one that scores."""
        return [self]

    def _build_predict_output(self, data: Dataset) -> Output:
        raise TypeError(f"{type(self).__name__} has no predict method.")

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        raise TypeError(f"{type(self).__name__} has no score method. Pass scoring=.")

    @with_resource_parameters
    def _run_fit(
        self,
        build_algorithm: Callable[[Dataset], AlgorithmFactory[Any]],
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any = None,
    ) -> Self:
        self._check_parameters()
        data = create_training_dataset([self], X, y, sample_weight, offset=offset)
        with fix_row_order([self], data) as data:
            self._commit_fit(data, data.run(build_algorithm(data)))
        return self

    def _commit_fit(self, data: Dataset, result: Any) -> None:
        """Replace all fitted attributes with those for `result`, or change none."""
        with roll_back_on_failure([self]):
            for name in list_fitted_attributes(type(self)):
                self.__dict__.pop(name, None)
            self._set_input_attributes(data)
            self._set_fitted_attributes(data, result)

    def _list_mutated_estimators(self) -> list[Any]:
        """Return the objects that a fit modifies in place."""
        return [self]

    def _create_dataset(self, X: Any, offset: Any = None) -> Dataset:
        """Return the dataset for a prediction, with X checked against the fitted features."""
        if isinstance(X, Dataset):  # From the earlier steps of a pipeline.
            return X
        expected = self._get_feature_schema()
        table, raw = as_feature_table([self], X), self._accepts_raw_columns
        data = Dataset.from_arguments(table, expected=expected, raw=raw, offset=offset)
        check_sparse_support(self, data)
        # A user's function expects the type of table that it was fitted with.
        return replace(data, library=self._library) if isinstance(X, dict) else data

    def _create_dataset_with_target(
        self, X: Any, y: Any, sample_weight: Any, offset: Any = None
    ) -> Dataset:
        """Return the dataset for a score or a `partial_fit`, checked as by `_create_dataset`."""
        if isinstance(X, Dataset):
            return X
        return create_training_dataset(
            [self], X, y, sample_weight, self._get_feature_schema(), offset=offset
        )

    def _get_feature_schema(self) -> FeatureSchema:
        check_is_fitted(self)
        if not hasattr(self, "n_features_in_") and hasattr(self, "coef_"):  # Assigned by a user.
            names = list(getattr(self, "feature_names_in_", ())) or None
            return FeatureSchema(type(self).__name__, np.shape(self.coef_)[-1], names)
        return FeatureSchema(
            type(self).__name__,
            self.n_features_in_,
            self._column_names,
            has_derived_names=self._has_derived_names,
        )

    def _set_input_attributes(self, data: Dataset) -> None:
        features = data.reader.X
        self.n_features_in_ = features.n_columns
        if features.table == DERIVED_TABLE:
            self._has_derived_names = True
        if data.library != self._library:
            self._library = data.library
        self._column_names = None if features.origin.names is None else list(features.origin.names)
        if features.labels and all(isinstance(label, str) for label in features.labels):
            self.feature_names_in_ = np.array(self._column_names, dtype=object)


@cache  # A search makes thousands of clones, each of which would inspect its class twice.
def _list_parameter_names(cls: type) -> list[str]:
    parameters = inspect.signature(cls).parameters.values()
    return sorted(
        parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD
    )


def create_training_dataset(
    estimators: Sequence[Estimator],
    X: Any,
    y: Any,
    sample_weight: Any,
    expected: FeatureSchema | None = None,
    keys: Mapping[str, Any] | None = None,
    offset: Any = None,
) -> Dataset:
    """Return a dataset that provides X and y in every form that one of `estimators` needs.

    A block's keys are y's labels, if any estimator needs those, and then `keys`. `expected` is the
    feature schema of an earlier fit.
    """
    target_types = set().union(*(estimator._target_types for estimator in estimators))
    for estimator in estimators if y is None else ():
        if estimator._target_types & {"numbers", "labels"}:
            raise create_missing_target_error(estimator)
    X = as_feature_table(estimators, X)
    if y is not None and target_types - {None} == {"any"}:
        target_types.add("numbers" if _has_float_dtype(X, y) else "labels")
    keys = {**({"y": y} if "labels" in target_types else {}), **(keys or {})}
    accepts_raw = any(estimator._accepts_raw_columns for estimator in estimators)
    data = Dataset.from_arguments(
        X, y, sample_weight, keys=keys, expected=expected,
        ignore_y="numbers" not in target_types, raw=accepts_raw, offset=offset,
    )  # fmt: skip
    for estimator in estimators:
        check_sparse_support(estimator, data)
        if offset is not None and not estimator._accepts_offset:
            raise TypeError(f"{type(estimator).__name__} takes no offset.")
    if data.reader.X.origin.names is not None:
        check_unique_names(data.reader.X.origin.names)
    if "labels" in target_types:
        _warn_if_labels_are_2d(data)
    if accepts_raw and expected is None and get_column_labels(data.tables[0]) is not None:
        unused_columns = frozenset.intersection(
            *(estimator._get_unused_columns(data) for estimator in estimators)
        )
        data = replace(
            data,
            reader=replace(data.reader, X=replace(data.reader.X, unused_indices=unused_columns)),
        )
    if expected is None and target_types != {None}:
        _warn_if_target_is_feature(data, y)
    return data


def create_missing_target_error(estimator: Estimator) -> ValueError:
    name = type(estimator).__name__
    return ValueError(f"{name} requires y to be passed, but the target y is None.")


def _has_float_dtype(X: Any, y: Any) -> bool:
    table = as_table(resolve_column(X, y, "y"), "y")
    dtypes = [table.dtype] if get_column_labels(table) is None else table.dtypes
    return all(dtype.kind == "f" for dtype in dtypes)


@contextmanager
def fix_row_order(estimators: Sequence[Estimator], data: Dataset) -> Iterator[Dataset]:
    """Yield `data` with the same row order in every read, if a row's fold depends on that."""
    if not any(estimator._needs_cross_fitting for estimator in estimators):
        yield data
        return
    with data.tables.fix_row_order() as tables:
        yield replace(data, tables=tables)


@contextmanager
def roll_back_on_failure(estimators: Iterable[Estimator]) -> Iterator[None]:
    """Restore the estimators' attributes after an error, an interrupt or a warning that raises."""
    snapshots = [
        (member, dict(vars(member)))
        for estimator in estimators
        for member in estimator._list_mutated_estimators()
    ]
    try:
        yield
    except BaseException:
        for member, attributes in snapshots:
            member.__dict__ = attributes
        raise


def _warn_if_target_is_feature(data: Dataset, y: Any) -> None:
    X = data.tables[0]
    if not (is_labeled(y) and y.ndim == 1 and is_dask(y) == is_dask(X)):
        return
    if get_column_labels(X) is None or y.name not in data.reader.X.used_labels:
        return
    column = X[y.name]
    if column.__dask_keys__() == y.__dask_keys__() if is_dask(y) else column.equals(y):
        warn(f"The target {y.name!r} is also a feature. Pass y={y.name!r} to leave it out.")


def check_sparse_support(estimator: Estimator, data: Dataset) -> None:
    if data.rows.sparse and not get_tags(estimator).input_tags.sparse:
        raise estimator._create_sparse_error()


def _warn_if_labels_are_2d(data: Dataset) -> None:
    target = data.reader.keys[0]
    if target.table != 0 and target.n_columns == 1 and data.tables[target.table].ndim == 2:
        warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning)


def replace_features(output: Output, block: Block) -> Block:
    """Return `block` with its features replaced by the result of `output`."""
    return replace(block, X=Columns((output.compute_block(block),)), dtype=output.dtype)


def convert_documents(estimators: Iterable[Estimator], X: Any) -> Any:
    """Return X as a table of documents if one of `estimators` takes those, and else unchanged."""
    for estimator in estimators:
        if (vectorizer := estimator._get_vectorizer()) is not None:
            return vectorizer._as_document_table(X)
    return X


def as_feature_table(estimators: Sequence[Estimator], X: Any) -> Any:
    takes_documents = any(estimator._get_vectorizer() is not None for estimator in estimators)
    return convert_documents(estimators, X) if takes_documents else as_2d_table(X)


def as_2d_table(X: Any) -> Any:
    table = as_table(X, "X")
    if table.ndim == 1:
        raise ValueError(
            "Expected 2D array, got 1D array instead. Reshape your data with X.reshape(-1, 1) or "
            "X.to_frame() if it is a single feature, or X.reshape(1, -1) if it is a single row."
        )
    return table


def restore_precision(public_value: Any, precise: np.ndarray) -> np.ndarray:
    """Return `public_value` in float64, with the digits of `precise` where it is unmodified.

    A float32 attribute is `precise` rounded. Elements that a user has changed keep their new
    values.
    """
    public_value = np.asarray(public_value)
    if public_value.size != precise.size:
        return np.broadcast_to(public_value, precise.shape).astype(np.float64)
    public_value = public_value.reshape(precise.shape)
    rounded = precise.astype(np.float32) if public_value.dtype == np.float32 else precise
    return np.where(rounded == public_value, precise, public_value)


def restore_affine_map(model: Any, get_center: Callable[[], np.ndarray]) -> Affine:
    """Return `X @ coef_.T + intercept_` as a map about the fit's center, to avoid cancellation.

    `model` holds the fit in float64: `_coef`, `_intercept`, and `_bias`, the outputs at the center
    or None. Where a user has changed `coef_` or `intercept_`, the result follows that change, and a
    model that was never fitted needs only those two.
    """
    public_coef = np.atleast_2d(model.coef_.toarray() if issparse(model.coef_) else model.coef_)
    if not hasattr(model, "_coef") or public_coef.size != model._coef.size:
        bias = np.broadcast_to(model.intercept_, len(public_coef)).astype(np.float64)
        return Affine(np.zeros(public_coef.shape[1]), public_coef.astype(np.float64).T, bias)
    coef, center = restore_precision(public_coef, model._coef), get_center()
    intercept = restore_precision(model.intercept_, model._intercept)
    bias = intercept + np.einsum("kj,j", coef, center)
    if model._bias is not None:
        is_changed = (intercept != model._intercept) | (coef != model._coef).any(axis=1)
        bias = np.where(is_changed, bias, model._bias)
    return Affine(center, coef.T, bias)
