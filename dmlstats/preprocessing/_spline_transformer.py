"""The transformer that expands each feature into B-splines."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.operations.row_outputs import Output, SparseOutput, TransformChain
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import (
    Step,
    Transformer,
    check_sparse_output,
    get_sparse_container,
)
from dmlstats._solvers.preprocessing.splines import SplineBasis, SplineEvaluator, find_knots
from dmlstats._validation import check_flags, check_options, is_in_range, is_integer

MAX_KNOT_COUNT, MAX_DEGREE = 1000, 10


class SplineTransformer(Transformer):
    """Expand each feature into B-splines, with which a linear model fits a smooth curve.

    A feature gets `n_knots + degree - 1` columns, or `n_knots - 1` if it is periodic. A constant
    feature's are all zero. The fit makes one pass, or those of `dmlstats.stats.quantile`.

    Parameters
    ----------
    n_knots : int, default=5
        From 2 to 1,000. It is ignored if `knots` is an array.
    degree : int, default=3
        From 0 to 10.
    knots : {"uniform", "quantile"} or array of shape (n_knots, n_features), default="uniform"
        Evenly spaced over each feature's range, at its exact quantiles, or as given, ascending.
        As in scikit-learn, quantiles are interpolated only if there are no weights.
    extrapolation : {"constant", "linear", "continue", "periodic", "error"}, default="constant"
        How the splines extend beyond the outer knots. With "periodic", those are one period apart.
    include_bias : bool, default=True
        If False, each feature's last column is dropped, so that its columns do not sum to 1.
    order : {"C", "F"}, default="C"
        "F" gives a column-major array. With "C" the result has the layout of X.
    handle_missing : {"error", "zeros"}, default="error"
        Whether NaN raises, or gives zeros in all the columns of its feature.
    sparse_output : bool, default=False
        Whether the result is a CSR matrix, or for Dask input an array of CSR blocks.

    Attributes
    ----------
    bsplines_ : list of scipy.interpolate.BSpline
    n_features_out_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import SplineTransformer
    >>> SplineTransformer(3, degree=1).fit([[0], [8]]).transform([[1], [6]])
    array([[0.75, 0.25, 0.  ],
           [0.  , 0.5 , 0.5 ]])
    """

    _stored_fields = declare_fields("n_features_out_", basis=("_basis", SplineBasis))

    def __init__(
        self,
        n_knots: int = 5,
        degree: int = 3,
        *,
        knots: Any = "uniform",
        extrapolation: str = "constant",
        include_bias: bool = True,
        order: str = "C",
        handle_missing: str = "error",
        sparse_output: bool = False,
    ) -> None:
        self.n_knots = n_knots
        self.degree = degree
        self.knots = knots
        self.extrapolation = extrapolation
        self.include_bias = include_bias
        self.order = order
        self.handle_missing = handle_missing
        self.sparse_output = sparse_output

    @property
    def bsplines_(self) -> list[Any]:
        check_is_fitted(self)
        return list(map(self._basis.create_bspline, self._basis.knots.T))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` makes, such as "age_sp_0"."""
        names = self._validate_input_names(input_features)
        splines = range(self._basis.columns_per_feature)
        return np.array([f"{name}_sp_{k}" for name in names for k in splines], object)

    def _check_parameters(self) -> None:
        check_flags(self, "include_bias", "sparse_output")
        check_options(
            self,
            extrapolation=("error", "constant", "linear", "continue", "periodic"),
            order=("C", "F"),
            handle_missing=("error", "zeros"),
        )
        for name, (low, high) in {
            "n_knots": (2, MAX_KNOT_COUNT),
            "degree": (0, MAX_DEGREE),
        }.items():
            is_valid = is_integer(value := getattr(self, name), low) and value <= high
            self._require_parameter(name, is_valid, f"an integer from {low} to {high:,}")
        knots = self.knots
        if isinstance(knots, str):
            check_options(self, knots=("uniform", "quantile"))
        else:
            self._require_parameter(
                "knots",
                is_in_range(knots, min_value=-np.inf, max_ndim=2)
                and np.ndim(knots) == 2
                and 2 <= len(knots) <= MAX_KNOT_COUNT
                and (np.diff(np.asarray(knots, float), axis=0) > 0).all(),
                f"a 2D array of 2 to {MAX_KNOT_COUNT:,} rows, sorted without duplicates",
            )
        knot_count = self.n_knots if isinstance(knots, str) else len(knots)
        if self.extrapolation == "periodic" and knot_count <= self.degree:
            raise ValueError(
                f"Periodic splines require degree < n_knots. Got n_knots={knot_count} and "
                f"degree={self.degree}."
            )

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[np.ndarray]:
        allow_nan = self.handle_missing == "zeros"
        if isinstance(self.knots, str):
            method = "linear" if data.reader.weights is None else "inverted_cdf"
            quantile_method = method if self.knots == "quantile" else None
            return partial(find_knots, int(self.n_knots), quantile_method, allow_nan)
        knots, feature_count = np.array(self.knots, np.float64), data.rows.n_features
        self._require_parameter(
            "knots", knots.shape[1] == feature_count, f"an array of {feature_count} columns, like X"
        )
        return partial(find_knots, knots, None, allow_nan)

    def _set_fitted_attributes(self, data: Dataset, knots: np.ndarray) -> None:
        options = int(self.degree), self.extrapolation, bool(self.include_bias)
        self._basis = SplineBasis(knots, *options)
        self.n_features_out_ = self._basis.column_count

    def _transform(self, data: Dataset) -> Any:
        check_sparse_output(self, data, self.sparse_output, "sparse_output=False")
        result = super()._transform(data)
        is_converted = self.order == "F" and isinstance(result, np.ndarray)
        return np.asfortranarray(result) if is_converted else result

    def _build_transform_output(self, data: Dataset) -> Output | SparseOutput:
        evaluator = SplineEvaluator.from_basis(self._basis, self.handle_missing == "zeros")
        shape = self.n_features_out_, data.reader.dtype
        if self.sparse_output:
            return SparseOutput(evaluator.evaluate_sparse, *shape, get_sparse_container())
        return Output(TransformChain((move_to_host,), evaluator.write), *shape)

    def _build_step(self, data: Dataset) -> Step:
        step = super()._build_step(data)
        if not step.is_sparse:
            return step
        count = self.n_features_in_ * min(self._basis.degree + 1, self._basis.columns_per_feature)
        return replace(step, nonzeros_per_row=count, max_output_width=count)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.handle_missing == "zeros"
        return tags
