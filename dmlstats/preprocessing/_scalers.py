"""Transformers that shift and scale each column independently."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix, sparray
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._dask_internals import get_meta
from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, SparseOutput
from dmlstats._estimator.base import AlgorithmFactory, restore_precision
from dmlstats._estimator.callbacks import CallbackMixin
from dmlstats._estimator.nested import check_routing_enabled
from dmlstats._estimator.partial_fit import IncrementalEstimator
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.preprocessing.scaling import (
    ClippedAffine,
    ExactMinMax,
    find_min_max,
    find_shifted_quantiles,
    scale_dense,
    scale_sparse,
)
from dmlstats._summaries.moments.higher_moments import MinMax
from dmlstats._summaries.moments.mean_variance import Moments, is_constant_to_rounding
from dmlstats._validation import InvalidParameterError, check_flags, is_in_range

_summarize_moments = partial(Moments.from_finite_block, allow_nan=True)


class Scaler(OneToOneFeatureMixin, Transformer):
    """The base of scalers. `fit` ignores NaN, and `transform` preserves it."""

    _accepts_nan = True
    # The parameter, if any, that must be False for sparse input to stay sparse.
    _centering_parameter: ClassVar[str | None] = None

    @abstractmethod
    def _get_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the center, scale and bias of the map `(X − center) / scale + bias`."""

    def _build_forward_map(self, dtype: np.dtype) -> Affine:
        center, scale, bias = self._get_terms()
        return Affine(center, 1 / scale, bias)

    def _build_inverse_map(self, dtype: np.dtype) -> Affine:
        center, scale, bias = self._get_terms()
        return Affine(bias, scale, center)

    def _build_affine_output(self, data: Dataset, affine: Affine) -> Output | SparseOutput:
        dtype = data.reader.dtype
        if not data.rows.sparse:
            return Output(partial(scale_dense, affine), len(affine.bias), dtype)
        if not get_tags(self).input_tags.sparse or affine.center.any():
            raise self._create_sparse_error()
        is_sparse_array = any(isinstance(get_meta(table), sparray) for table in data.tables[:1])
        scale = partial(scale_sparse, affine, dtype)
        container = csr_array if is_sparse_array else csr_matrix
        return SparseOutput(scale, len(affine.bias), dtype, container, affine)

    def _create_sparse_error(self) -> Exception:
        if self._centering_parameter is None:
            return TypeError(
                f"{type(self).__name__} does not take sparse data, whose zeros it would fill in. "
                "Use MaxAbsScaler."
            )
        return ValueError(
            "Cannot center sparse matrices, since that would fill in their zeros: pass "
            f"`{self._centering_parameter}=False` instead."
        )

    def inverse_transform(self, X: Any) -> Any:
        """Undo the scaling. For Dask input the result is lazy."""
        check_is_fitted(self)
        return self._apply_inverse_map(X, self._column_names)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self._centering_parameter is not None:
            tags.input_tags.sparse = not getattr(self, self._centering_parameter)
        return tags


def _extend_moments(previous: Moments, rows: LazyRows) -> Algorithm[Moments]:
    return previous.merge_pair((yield from rows.reduce(_summarize_moments)))


class _ScalerWithCopyArgument(Scaler, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Apart from `StandardScaler`, so that scikit-learn does not wrap `transform` again."""

    def transform(self, X: Any, copy: bool | None = None) -> Any:  # type: ignore[override]
        """Standardize X, whatever `copy` is, into a new table. For Dask input that is lazy."""
        return super().transform(X)

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        """Undo the scaling, whatever `copy` is, in a new table. For Dask input that is lazy."""
        return super().inverse_transform(X)


class StandardScaler(CallbackMixin, IncrementalEstimator, _ScalerWithCopyArgument):
    """Give each column a mean of 0 and a variance of 1, in one pass over the data.

    `fit` ignores NaN, and `transform` preserves it.

    Parameters
    ----------
    copy : bool, default=True
        Accepted for compatibility. The input is never modified.
    with_mean : bool, default=True
        Whether to subtract the mean. Sparse data needs False, and gives sparse results.
    with_std : bool, default=True
        Whether to divide by the standard deviation.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,), or None if both options are False
    var_ : ndarray of shape (n_features,), or None without `with_std`
        The variance, with `ddof=0`.
    scale_ : ndarray of shape (n_features,), or None without `with_std`
        The standard deviation, or 1 for a constant column.
    n_samples_seen_ : number or ndarray of shape (n_features,)
        The row count or weight sum. An array if missing values make it differ between columns.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import StandardScaler
    >>> StandardScaler().fit_transform([[1, 10], [3, 10]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """

    _stored_fields = declare_fields(
        "mean_", "var_", "scale_", "n_samples_seen_", moments=("_moments", Moments)
    )
    _centering_parameter = "with_mean"

    def __init__(self, *, copy: bool = True, with_mean: bool = True, with_std: bool = True) -> None:
        self.copy = copy
        self.with_mean = with_mean
        self.with_std = with_std

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Compute the means and variances. `params` are metadata for the callbacks."""
        return self._run_with_callbacks("fit", super().fit, X, y, sample_weight, params)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Add rows to the fit, in one pass. The result is that of one fit on all rows so far."""
        fit = super().partial_fit if hasattr(self, "n_features_in_") else super().fit
        return self._run_with_callbacks("partial_fit", fit, X, y, sample_weight, params)

    def _run_with_callbacks(
        self,
        method: str,
        fit: Callable[..., Self],
        X: Any,
        y: Any,
        sample_weight: Any,
        params: dict[str, Any],
    ) -> Self:
        check_routing_enabled(self, method, params)
        metadata = {"sample_weight": sample_weight, **params}
        return self._run_fit_task(
            lambda _: fit(X, y, sample_weight), X, y, metadata, method_name=method
        )

    def _check_parameters(self) -> None:
        check_flags(self, "copy", "with_mean", "with_std")

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Moments]:
        return partial(LazyRows.reduce, summarize=_summarize_moments)

    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Moments]:
        return partial(_extend_moments, self._moments)

    def _set_fitted_attributes(self, data: Dataset, moments: Moments) -> None:
        variance = moments.compute_variance(ddof=0)
        are_integers = (moments.weight_sum % 1 == 0).all()
        counts = moments.weight_sum.astype(np.int64) if are_integers else moments.weight_sum
        self._moments = moments
        self.n_samples_seen_ = counts if np.ptp(counts) else counts[0]
        self.mean_ = moments.mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        self.scale_ = (
            _replace_zero_scales(np.sqrt(variance), moments.mean) if self.with_std else None
        )

    def _get_terms(self) -> tuple[Any, Any, np.ndarray]:
        zeros = np.zeros(self.n_features_in_)
        center = self.mean_ if self.with_mean else zeros
        scale, moments = self.scale_ if self.with_std else zeros + 1, self._moments
        remainder = np.where(center == moments.mean, moments.mean_remainder, 0.0)
        return center, scale, -remainder / scale


class _MinMaxBasedScaler(Scaler, IncrementalEstimator):
    _stored_fields = declare_fields(
        "scale_",
        "n_samples_seen_",
        min_max=("_min_max", MinMax),
        min_max_remainders="_min_max_remainders",
    )
    _output_range: tuple[float, ...]

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[ExactMinMax]:
        return partial(find_min_max, None)

    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[ExactMinMax]:
        return partial(find_min_max, (self._min_max, self._min_max_remainders))

    def _set_fitted_attributes(self, data: Dataset, result: ExactMinMax) -> None:
        self._min_max, self._min_max_remainders = result
        self.n_samples_seen_ = self._min_max.n_rows

    def _build_forward_map(self, dtype: np.dtype) -> Affine:
        affine = super()._build_forward_map(dtype)
        if self.clip:
            return ClippedAffine(affine.center, affine.matrix, affine.bias, self._output_range)
        return affine


class MinMaxScaler(_MinMaxBasedScaler):
    """Map each column's minimum and maximum to the bounds of `feature_range`, in one pass.

    `fit` ignores NaN, and `transform` preserves it. `sample_weight` only excludes the rows whose
    weight is zero.

    Parameters
    ----------
    feature_range : (float, float), default=(0, 1)
    copy : bool, default=True
        Accepted for compatibility. The input is never modified.
    clip : bool, default=False
        Whether to clip the transform of new data to `feature_range`.

    Attributes
    ----------
    data_min_, data_max_, data_range_ : ndarray of shape (n_features,)
    scale_, min_ : ndarray of shape (n_features,)
        The transform is `X * scale_ + min_`. A constant column counts as having a range of 1.
    n_samples_seen_ : int
        The number of rows with a nonzero weight.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import MinMaxScaler
    >>> MinMaxScaler().fit([[1], [3]]).partial_fit([[5]]).transform([[2], [5]])
    array([[0.25],
           [1.  ]])
    """

    _stored_fields = declare_fields(
        "data_min_",
        "data_max_",
        "data_range_",
        "min_",
        output_range="_output_range",
        scale="_scale",
    )

    def __init__(
        self, feature_range: tuple[float, float] = (0, 1), *, copy: bool = True, clip: bool = False
    ) -> None:
        self.feature_range = feature_range
        self.copy = copy
        self.clip = clip

    def _check_parameters(self) -> None:
        check_flags(self, "copy", "clip")
        self._require_parameter(
            "feature_range",
            _is_range(self.feature_range) and self.feature_range[0] != self.feature_range[1],
            "a minimum and a greater maximum",
        )

    def _set_fitted_attributes(self, data: Dataset, result: ExactMinMax) -> None:
        super()._set_fitted_attributes(data, result)
        (min_max, remainders), dtype = result, data.reader.dtype
        minimum, maximum = min_max.minimum, min_max.maximum
        low, high = self._output_range = tuple(map(float, self.feature_range))
        data_range = maximum - minimum + (remainders[1] - remainders[0])
        self._scale = (high - low) / _replace_zero_scales(data_range, maximum)
        statistics = np.array([minimum, maximum, data_range], dtype)
        self.data_min_, self.data_max_, self.data_range_ = statistics
        self.scale_, self.min_ = np.array([self._scale, low - minimum * self._scale], dtype)

    def _get_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Subtracting the minimum first preserves the digits of data that lies far from zero.
        minimum, low = self._min_max.minimum, self._output_range[0]
        scale, fitted_min = restore_precision(self.scale_, self._scale), low - minimum * self._scale
        min_change = restore_precision(self.min_, fitted_min) - fitted_min
        user_changes = minimum * (scale - self._scale) + min_change
        return minimum, 1 / scale, low + user_changes - self._min_max_remainders[0] * scale


class MaxAbsScaler(_MinMaxBasedScaler):
    """Divide each column by its maximum absolute value, in one pass. Sparse data stays sparse.

    `fit` ignores NaN, and `transform` preserves it. `sample_weight` only excludes the rows whose
    weight is zero.

    Parameters
    ----------
    copy : bool, default=True
        Accepted for compatibility. The input is never modified.
    clip : bool, default=False
        Whether to clip the transform of new data to [-1, 1].

    Attributes
    ----------
    max_abs_ : ndarray of shape (n_features,)
    scale_ : ndarray of shape (n_features,)
        `max_abs_`, but 1 for a column of zeros.
    n_samples_seen_ : int
        The number of rows with a nonzero weight.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import MaxAbsScaler
    >>> MaxAbsScaler().fit_transform([[1], [-4]])
    array([[ 0.25],
           [-1.  ]])
    """

    _stored_fields = declare_fields("max_abs_")
    _accepts_sparse = True
    _output_range = (-1.0, 1.0)

    def __init__(self, *, copy: bool = True, clip: bool = False) -> None:
        self.copy = copy
        self.clip = clip

    def _check_parameters(self) -> None:
        check_flags(self, "copy", "clip")

    def _set_fitted_attributes(self, data: Dataset, result: ExactMinMax) -> None:
        super()._set_fitted_attributes(data, result)
        max_abs = np.maximum(abs(self._min_max.minimum), abs(self._min_max.maximum))
        self.max_abs_ = max_abs.astype(data.reader.dtype)
        self.scale_ = _replace_zero_scales(self.max_abs_)

    def _get_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        zeros = np.zeros(self.n_features_in_)
        return zeros, zeros + self.scale_, zeros


class RobustScaler(Scaler):
    """Subtract each column's median and divide by its interquartile range, both exact.

    It makes as many passes as `dmlstats.stats.quantile`. `fit` ignores NaN, and `transform`
    preserves it.

    Parameters
    ----------
    with_centering : bool, default=True
        Whether to subtract the median. Sparse data needs False, and gives sparse results.
    with_scaling : bool, default=True
        Whether to divide by the distance between two quantiles.
    quantile_range : (float, float), default=(25.0, 75.0)
        Those quantiles, in percent.
    copy : bool, default=True
        Accepted for compatibility. The input is never modified.
    unit_variance : bool, default=False
        Whether to scale so that normally distributed columns get a variance of 1.

    Attributes
    ----------
    center_ : ndarray of shape (n_features,), or None without `with_centering`
    scale_ : ndarray of shape (n_features,), or None without `with_scaling`
        A distance of 0 counts as 1.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import RobustScaler
    >>> RobustScaler().fit_transform([[1], [2], [3], [4], [1003]]).ravel()
    array([ -1. ,  -0.5,   0. ,   0.5, 500. ])
    """

    _stored_fields = declare_fields(
        "center_", "scale_", median="_median", median_remainder="_median_remainder"
    )
    _centering_parameter = "with_centering"

    def __init__(
        self,
        *,
        with_centering: bool = True,
        with_scaling: bool = True,
        quantile_range: tuple[float, float] = (25.0, 75.0),
        copy: bool = True,
        unit_variance: bool = False,
    ) -> None:
        self.with_centering = with_centering
        self.with_scaling = with_scaling
        self.quantile_range = quantile_range
        self.copy = copy
        self.unit_variance = unit_variance

    def _check_parameters(self) -> None:
        check_flags(self, "with_centering", "with_scaling", "copy", "unit_variance")
        bounds = self.quantile_range
        if not _is_range(bounds, 0, 100):
            raise InvalidParameterError(
                f"Invalid quantile range: {bounds!r}. The 'quantile_range' parameter of "
                "RobustScaler must be two percentages in increasing order."
            )
        self._require_parameter(
            "quantile_range",
            not self.unit_variance or not self.with_scaling or 0 < bounds[0] < bounds[1] < 100,
            "two distinct values inside (0, 100) if unit_variance=True",
        )

    def _build_fit_algorithm(
        self, data: Dataset
    ) -> AlgorithmFactory[tuple[np.ndarray, np.ndarray]]:
        bounds = [bound / 100 for bound in self.quantile_range] if self.with_scaling else []
        return partial(find_shifted_quantiles, q=np.array([0.5, *bounds]))

    def _set_fitted_attributes(self, data: Dataset, result: tuple[np.ndarray, np.ndarray]) -> None:
        origin, quantiles = result
        self._median = origin + quantiles[0]
        self._median_remainder = origin - self._median + quantiles[0]
        self.center_ = self._median.astype(data.reader.dtype) if self.with_centering else None
        self.scale_ = (
            _replace_zero_scales(quantiles[2] - quantiles[1], quantiles[2])
            if self.with_scaling
            else None
        )
        if self.scale_ is not None and self.unit_variance:
            low, high = (NormalDist().inv_cdf(bound / 100) for bound in self.quantile_range)
            self.scale_ /= high - low

    def _get_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        zeros = np.zeros(self.n_features_in_)
        center = zeros if self.center_ is None else restore_precision(self.center_, self._median)
        scale = zeros + (1 if self.scale_ is None else self.scale_)
        return center, scale, -np.where(center == self._median, self._median_remainder, 0.0) / scale


def _replace_zero_scales(scale: np.ndarray, center: Any = 0) -> np.ndarray:
    """Return `scale`, with 1 for each column that is constant up to rounding."""
    return np.where(is_constant_to_rounding(scale, center), 1.0, scale)


def _is_range(pair: Any, min_value: float = -np.inf, max_value: float = np.inf) -> bool:
    """Return whether `pair` is two finite numbers within the limits, in non-decreasing order."""
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    return (
        is_pair
        and is_in_range(pair, min_value=min_value, max_value=max_value)
        and pair[0] <= pair[1]
    )
