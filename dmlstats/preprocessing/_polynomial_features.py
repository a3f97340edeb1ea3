from collections import Counter
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.table_types import is_dask
from dmlstats._engine.operations.row_outputs import Output, SparseOutput
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer, get_sparse_container
from dmlstats._solvers.preprocessing.polynomial_features import PolynomialExpansion
from dmlstats._summaries.moments.mean_variance import Moments
from dmlstats._validation import check_flags, check_options

MAX_OUTPUT_COLUMNS = 1_000_000


class _FormatPreservingTransformer(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Apart from its subclass, so that scikit-learn does not wrap `transform` again."""

    def transform(self, X: Any) -> Any:  # type: ignore[override]
        """Transform X. For Dask input the result is lazy. A CSC matrix gives a CSC matrix."""
        result = super().transform(X)
        return result.tocsc() if issparse(X) and X.format == "csc" else result


class PolynomialFeatures(_FormatPreservingTransformer):
    """Compute the products of the columns, up to a degree. Sparse input gives a sparse result.

    A fit only counts the columns, so it reads no Dask input. The limit is 1,000,000 outputs.

    Parameters
    ----------
    degree : int or (int, int), default=2
        The maximum degree of a product, or the minimum and the maximum.
    interaction_only : bool, default=False
        Whether to leave out the products that have a column more than once.
    include_bias : bool, default=True
        Whether the first column is all ones.
    order : {"C", "F"}, default="C"
        "F" makes a dense result in host memory column-major. Otherwise it has the input's layout.

    Attributes
    ----------
    powers_ : ndarray of shape (n_output_features_, n_features_in_)
        The exponent of each input in each output.
    n_output_features_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import PolynomialFeatures
    >>> PolynomialFeatures().fit_transform([[2, 3]])
    array([[1., 2., 3., 4., 6., 9.]])
    """

    _stored_fields = declare_fields(
        "n_output_features_", expansion=("_expansion", PolynomialExpansion)
    )
    _accepts_sparse = True

    def __init__(
        self,
        degree: int | tuple[int, int] = 2,
        *,
        interaction_only: bool = False,
        include_bias: bool = True,
        order: str = "C",
    ) -> None:
        self.degree = degree
        self.interaction_only = interaction_only
        self.include_bias = include_bias
        self.order = order

    @property
    def powers_(self) -> np.ndarray:
        check_is_fitted(self)
        terms = self._expansion.iterate_terms()
        return np.array([np.bincount(term, minlength=self.n_features_in_) for term in terms])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` makes, such as "a^2 b"."""
        inputs = self._validate_input_names(input_features)

        def format_term(term: tuple[int, ...]) -> str:
            powers = (f"{inputs[j]}" + f"^{k}" * (k > 1) for j, k in Counter(term).items())
            return " ".join(powers) or "1"

        return np.array([format_term(term) for term in self._expansion.iterate_terms()], object)

    def _validate_degrees(self) -> tuple[int, int]:
        bounds: Any = (0, self.degree) if isinstance(self.degree, Integral) else self.degree
        is_pair = np.shape(bounds) == (2,) and all(isinstance(bound, Integral) for bound in bounds)
        self._require_parameter(
            "degree",
            is_pair and 0 <= bounds[0] <= bounds[1],
            "an integer >= 0, or a pair: degree=(min_degree, max_degree) must not decrease",
        )
        return max(int(bounds[0]), 1), int(bounds[1])

    def _check_parameters(self) -> None:
        check_flags(self, "interaction_only", "include_bias")
        check_options(self, order=("C", "F"))
        self._validate_degrees()

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[PolynomialExpansion]:
        (min_degree, max_degree), feature_count = self._validate_degrees(), data.rows.n_features
        max_degree = min(max_degree, feature_count) if self.interaction_only else max_degree
        flags = bool(self.interaction_only), bool(self.include_bias)
        expansion = PolynomialExpansion(feature_count, min_degree, max_degree, *flags)
        # Products are built up from degree 1, whichever of them are in the output.
        if (
            max_degree > MAX_OUTPUT_COLUMNS
            or replace(expansion, min_degree=1).n_columns > MAX_OUTPUT_COLUMNS
        ):
            raise ValueError(
                f"The products of {feature_count:,} features up to degree {max_degree} would be "
                f"over {MAX_OUTPUT_COLUMNS:,} columns. Reduce degree, or select fewer features."
            )
        if expansion.n_columns == 0:
            raise ValueError(
                f"{self!r} would result in an empty output array for {feature_count} feature(s)."
            )
        # For lazy or nested input, the transform finds non-finite values without an extra pass.
        X = data.tables[0] if data.tables else None
        has_integer_dtype = type(X) is np.ndarray and X.dtype.kind in "biu"
        return partial(_check_input, expansion, not (X is None or is_dask(X) or has_integer_dtype))

    def _set_fitted_attributes(self, data: Dataset, expansion: PolynomialExpansion) -> None:
        self._expansion = expansion
        self.n_output_features_ = expansion.n_columns

    def _transform(self, data: Dataset) -> Any:
        result = super()._transform(data)
        is_converted = self.order == "F" and isinstance(result, np.ndarray)
        return np.asfortranarray(result) if is_converted else result

    def _build_transform_output(self, data: Dataset) -> Output | SparseOutput:
        expansion = self._expansion
        shape = self.n_output_features_, data.reader.dtype
        if data.rows.sparse:
            return SparseOutput(
                expansion.expand_sparse, *shape, get_sparse_container(), expansion.write
            )
        return Output(expansion.write, *shape)


def _check_input(
    expansion: PolynomialExpansion, is_needed: bool, rows: LazyRows
) -> Algorithm[PolynomialExpansion]:
    if is_needed:
        yield from rows.reduce(Moments.from_finite_block)
    return expansion
