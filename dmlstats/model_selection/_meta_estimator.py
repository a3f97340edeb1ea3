"""The base of estimators that cross-validate another estimator."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._estimator.base import Estimator, roll_back_on_failure
from dmlstats._estimator.external_steps import adapt_step
from dmlstats._estimator.fusion import is_fusable, is_native_estimator, unfreeze_step
from dmlstats._estimator.nested import resolve_final_estimator
from dmlstats._estimator.serialization import list_fitted_attributes
from dmlstats.pipeline import make_pipeline


class MetaEstimator(Estimator):
    """Splits its input tables into folds, so it is fitted by its `fit` and never inside a pass.

    A subclass also derives from scikit-learn's class of the same name, `_reference_class`, which
    fits an estimator that cannot run in passes, on data in memory. It implements
    `_get_fitted_member`.
    """

    _needs_tables = True
    _reference_class: ClassVar[Any]
    estimator: Any

    def _get_fitted_member(self) -> Any:
        """Return a fitted copy of `estimator`."""
        raise NotImplementedError

    def _get_method_source(self, name: str) -> Any:
        """Return the estimator whose methods this one has, or raise if it cannot have `name`."""
        return getattr(self, "estimator_", self.estimator)

    def _get_adapted_member(self) -> Estimator:
        check_is_fitted(self)
        return as_pass_estimator(self._get_fitted_member())

    @property
    def _accepts_raw_columns(self) -> bool:
        return self._get_adapted_member()._accepts_raw_columns

    def _get_vectorizer(self) -> Any:
        return self._get_adapted_member()._get_vectorizer()

    @property
    def _accepts_offset(self) -> bool:
        return getattr(self.estimator, "_accepts_offset", False)

    @property
    def _offset_name(self) -> str | None:
        return getattr(self._get_fitted_member(), "_offset_name", None)

    @property
    def _target_types(self) -> set[str | None]:
        return adapt_step("estimator", self.estimator)._target_types

    def _get_feature_schema(self) -> FeatureSchema:
        return self._get_adapted_member()._get_feature_schema()

    def _build_fit_algorithm(self, data: Dataset, result: Any = None) -> Any:
        raise TypeError(
            f"{type(self).__name__} splits the rows of its input tables, so it cannot be fitted "
            "inside the passes of another fit. Call its fit method."
        )

    _set_fitted_attributes = _build_fit_algorithm

    def _replace_fit(self, attributes: dict[str, Any]) -> Self:
        """Replace all fitted attributes, and take the feature names of the fitted member."""
        self._clear_fit()
        self.__dict__.update(attributes)
        for name in "n_features_in_", "feature_names_in_":
            if (value := getattr(self._get_fitted_member(), name, None)) is not None:
                self.__dict__[name] = value
        return self

    def _fit_by_scikit_learn(self, X: Any, y: Any = None, **parameters: Any) -> Self:
        """Run the `fit` of scikit-learn's class. If that fails, this object is unchanged."""
        with roll_back_on_failure([self]):
            self._clear_fit()
            return self._reference_class.fit(self, X, y, **parameters)

    def _clear_fit(self) -> None:
        for name in list_fitted_attributes(type(self)):
            self.__dict__.pop(name, None)


class ComputedAttribute:
    """A fitted attribute that `compute` derives, unless scikit-learn's `fit` has set it."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        check_is_fitted(estimator)
        return self._compute(estimator)


def as_pass_estimator(fitted: Any) -> Any:
    """Return a fitted estimator as one of ours. An external one becomes a pipeline's only step."""
    if not isinstance(inner := unfreeze_step(fitted), Estimator):
        return make_pipeline(FrozenEstimator(inner))
    if not is_native_estimator(inner):
        raise TypeError(
            f"{type(inner).__name__} overrides methods of a dmlstats estimator, so it cannot be "
            "applied inside passes. Pass data in memory."
        )
    return inner


def is_applied_in_passes(fitted: Any, X: Any) -> bool:
    """Return whether a fitted estimator's predictions for X are computed inside passes."""
    if not is_native_estimator(fitted := unfreeze_step(fitted)):
        return False
    if isinstance(fitted, MetaEstimator):
        return is_applied_in_passes(fitted._get_fitted_member(), X)
    return is_dask(X) or is_fusable(fitted, X)


def create_method_check(name: str) -> Callable[[MetaEstimator], bool]:
    """Return the check, for `available_if`, that the fitted member has or will have a method."""

    def has_method(self: MetaEstimator) -> bool:
        return getattr(self._get_method_source(name), name) is not None

    return has_method


def delegate_method(name: str) -> Any:
    """Return a method that calls the fitted member's, on tables or on a pipeline's dataset."""

    def call_member(self: MetaEstimator, X: Any = None, *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        fitted = self._get_fitted_member()
        if isinstance(X, Dataset):
            fitted, X = resolve_final_estimator(as_pass_estimator(fitted), X)
        return getattr(fitted, name)(X, *arguments, **options)

    call_member.__name__, call_member.__doc__ = name, f"Call the fitted estimator's `{name}`."
    return available_if(create_method_check(name))(call_member)
