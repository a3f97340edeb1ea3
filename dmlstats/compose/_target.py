from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import compose, get_config
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Tags, check_array
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import is_lazy
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.base import AlgorithmFactory, Estimator
from dmlstats._estimator.composite import set_table_attributes
from dmlstats._estimator.eager_steps import (
    get_weight_arguments,
    select_fitted_columns,
    split_named_columns,
)
from dmlstats._estimator.external_steps import adapt_step
from dmlstats._estimator.fusion import get_step_tags, has_fusable_steps
from dmlstats._estimator.regressor import Regressor
from dmlstats._estimator.serialization import declare_fields
from dmlstats._validation import check_flags
from dmlstats._warnings import warn
from dmlstats.compose._target_transform import (
    CHECKED_ROW_COUNT,
    TargetFit,
    build_inverse_output,
    fit_transformed_target,
)
from dmlstats.linear_model import LinearRegression
from dmlstats.metrics import r2_score


class TransformedTargetRegressor(Regressor):
    """Fit a regressor to a transform of the target, and invert that transform in predictions.

    The target is transformed one block at a time, inside the regressor's passes.

    Parameters
    ----------
    regressor : estimator, optional
        The default is `LinearRegression()`. Either it or `transformer` may be anything that can be
        a step of a `Pipeline`.
    transformer : estimator, optional
        It needs `inverse_transform`, and is fitted to the target without weights.
    func, inverse_func : callable, optional
        A function of the two-dimensional target and its inverse, instead of `transformer`.
    check_inverse : bool, default=True
        Whether to warn if the inverse does not restore a sample of the targets.

    Attributes
    ----------
    regressor_, transformer_ : estimator
        The fitted clones.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from dmlstats.compose import TransformedTargetRegressor
    >>> model = TransformedTargetRegressor(func=np.log, inverse_func=np.exp)
    >>> model.fit([[0], [1], [2]], [1, 10, 100]).predict([[3]]).round(6)
    array([1000.])
    """

    _stored_fields = declare_fields(
        "regressor_", "transformer_", has_flat_target="_has_flat_target"
    )

    def __init__(
        self,
        regressor: Any = None,
        *,
        transformer: Any = None,
        func: Callable[[Any], Any] | None = None,
        inverse_func: Callable[[Any], Any] | None = None,
        check_inverse: bool = True,
    ) -> None:
        self.regressor = regressor
        self.transformer = transformer
        self.func = func
        self.inverse_func = inverse_func
        self.check_inverse = check_inverse

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Fit the transformer, and then the regressor. If that fails, the model is unchanged.

        Parameters
        ----------
        X, y, sample_weight
            As for `Pipeline.fit`.
        **params
            Further arguments for the regressor's `fit`. They need X in memory.
        """
        self._check_estimators()
        if self._is_fused(X, params) or y is None:
            return super().fit(X, y, sample_weight)
        X, columns = split_named_columns(X, {"y": y, "sample_weight": sample_weight})
        target = columns.pop("y")
        y = check_array(target, ensure_2d=False, allow_nd=True, input_name="y")
        regressor, transformer = (clone(step, safe=False) for step in self._list_steps())
        transformer.fit(y_columns := y[:, None] if y.ndim == 1 else y)
        transformed = np.asarray(transformer.transform(y_columns))
        if self.check_inverse:
            rows = slice(None, None, max(1, len(y) // CHECKED_ROW_COUNT))
            restored = transformer.inverse_transform(transformed[rows])
            _check_inverse(np.allclose(np.reshape(restored, y[rows].shape), y[rows]))
        if params and get_config()["enable_metadata_routing"]:
            arguments = process_routing(self, "fit", **columns, **params).regressor.fit
        else:
            arguments = get_weight_arguments(regressor, columns.get("sample_weight"), True) | params
        is_flat = y.ndim == 1 and transformed.shape[1:] == (1,)
        regressor.fit(X, transformed[:, 0] if is_flat else transformed, **arguments)
        set_table_attributes(self, X)
        self.regressor_, self.transformer_ = regressor, transformer
        self._has_flat_target = y.ndim == 1
        default_names = [getattr(target, "name", None)] if y.ndim == 1 else range(y.shape[1])
        self._target_names = list(getattr(target, "columns", default_names))
        return self

    def predict(self, X: Any, **params: Any) -> Any:
        """Return the inverse transform of the regressor's predictions, lazily for Dask input."""
        check_is_fitted(self)
        if self._is_fused(X, params):
            return super().predict(X)
        if params and get_config()["enable_metadata_routing"]:
            params = process_routing(self, "predict", **params).regressor.predict
        X = select_fitted_columns(X, self)
        predictions = np.asarray(self.regressor_.predict(X, **params))
        result = self.transformer_.inverse_transform(predictions.reshape(len(predictions), -1))
        return np.ravel(result) if self._has_flat_target else np.asarray(result)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² in the units of the target. The arguments are those of `fit`."""
        if self._is_fused(X, {}):
            return super().score(X, y, sample_weight)
        X, columns = split_named_columns(X, {"y": y, "sample_weight": sample_weight})
        return r2_score(columns.pop("y"), self.predict(X), **columns)

    def get_metadata_routing(self) -> Any:
        """Return this estimator's own requests if any are set, and otherwise the regressor's."""
        if hasattr(self, "_metadata_request"):
            return super().get_metadata_routing()
        return compose.TransformedTargetRegressor(self.regressor).get_metadata_routing()

    def _list_steps(self) -> list[Any]:
        """Return the unfitted regressor and transformer."""
        transformer = self.transformer
        if transformer is None:
            transformer = FunctionTransformer(self.func, self.inverse_func, check_inverse=False)
            transformer.set_output(transform="default")
        return [LinearRegression() if self.regressor is None else self.regressor, transformer]

    def _get_regressor_member(self) -> Estimator:
        return adapt_step("regressor", self._list_steps()[0])

    def _is_fused(self, X: Any, params: dict[str, Any]) -> bool:
        if isinstance(X, Dataset) or (not params and has_fusable_steps(self, X)):
            return True
        if is_lazy(X):
            raise TypeError(
                "On Dask input, TransformedTargetRegressor takes no further arguments, and no "
                "search or calibration as its regressor. Put it inside the search instead."
            )
        return False

    def _check_estimators(self) -> None:
        check_flags(self, "check_inverse")
        functions = {"func": self.func, "inverse_func": self.inverse_func}
        provided_names = [name for name, function in functions.items() if function is not None]
        for name in provided_names:
            self._require_parameter(name, callable(functions[name]), "None or a function")
        if provided_names and self.transformer is not None:
            raise ValueError(
                "'transformer' and functions 'func'/'inverse_func' cannot both be set."
            )
        if len(provided_names) == 1:
            (missing,) = functions.keys() - provided_names
            raise ValueError(
                f"When {provided_names[0]!r} is provided, {missing!r} must also be provided."
            )
        regressor, transformer = self._list_steps()
        self._require_parameter("regressor", hasattr(regressor, "predict"), "None or a regressor")
        self._require_parameter(
            "transformer", hasattr(transformer, "inverse_transform"), "None or invertible"
        )

    def _check_parameters(self) -> None:
        self._check_estimators()
        for name, step in zip(("regressor", "transformer"), self._list_steps(), strict=True):
            adapt_step(name, step)._check_parameters()

    @property
    def _accepts_raw_columns(self) -> bool:
        return self._get_regressor_member()._accepts_raw_columns

    def _get_vectorizer(self) -> Any:
        return self._get_regressor_member()._get_vectorizer()

    def _get_unused_columns(self, data: Dataset) -> frozenset[int]:
        return self._get_regressor_member()._get_unused_columns(data)

    def _get_feature_schema(self) -> FeatureSchema:
        check_is_fitted(self)
        if isinstance(self.regressor_, Estimator):
            return self.regressor_._get_feature_schema()
        return super()._get_feature_schema()

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[TargetFit]:
        regressor, transformer = clone(self._list_steps(), safe=False)
        return partial(
            fit_transformed_target, adapt_step("regressor", regressor),
            adapt_step("transformer", transformer), self.check_inverse, data.get_schema(),
        )  # fmt: skip

    def _set_fitted_attributes(self, data: Dataset, fit: TargetFit) -> None:
        self.regressor_, self.transformer_ = clone(self._list_steps(), safe=False)
        fit.transformer.apply_to(adapt_step("transformer", self.transformer_))
        fit.regressor.apply_to(adapt_step("regressor", self.regressor_))
        self._has_flat_target = data.has_flat_target
        _check_inverse(fit.is_invertible)

    def _build_predict_output(self, data: Dataset) -> Output:
        output = build_inverse_output(
            adapt_step("regressor", self.regressor_), self.transformer_, data.get_schema()
        )
        return replace(output, flat=self._has_flat_target)

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_step_tags(self._list_steps()[0])
        tags.input_tags = inner.input_tags
        tags.target_tags.multi_output = inner.target_tags.multi_output
        tags.regressor_tags.poor_score = True
        return tags


def _check_inverse(is_invertible: bool) -> None:
    if not is_invertible:
        warn(
            "The provided functions or transformer are not strictly inverse of each other, so "
            "predictions may be wrong. Pass check_inverse=False to accept that."
        )
