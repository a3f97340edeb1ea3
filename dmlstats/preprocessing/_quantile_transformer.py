"""The transformer that gives each feature a uniform or a normal distribution."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.operations.row_outputs import (
    Output,
    SparseOutput,
    TransformChain,
    compute_output,
)
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer, get_sparse_container
from dmlstats._solvers.preprocessing.quantile_mapping import QuantileMapping, find_feature_quantiles
from dmlstats._validation import (
    check_flags,
    check_options,
    check_positive_integers,
    check_seed,
    is_integer,
)
from dmlstats._warnings import warn

# The search for a quantile holds its brackets and their weights, and a transform its segment.
_BYTES_PER_QUANTILE = 256


class QuantileTransformer(OneToOneFeatureMixin, Transformer):
    """Replace each value with its rank among the training rows, as a uniform or a normal score.

    The quantiles are exact, from all rows, and take as many passes as `dmlstats.stats.quantile`.
    Values between two quantiles are interpolated, and those outside get the score of the nearest
    end. `fit` ignores NaN, and `transform` preserves it. Sparse X gives sparse results, in which
    only the stored values are replaced.

    Parameters
    ----------
    n_quantiles : int, default=1000
    output_distribution : {"uniform", "normal"}, default="uniform"
        Normal scores are limited to about ±5.2.
    ignore_implicit_zeros : bool, default=False
        Whether the quantiles of sparse X are those of its stored values. If not, those must not be
        negative.
    subsample : int or None, default=10_000
    random_state : int or RandomState, optional
    copy : bool, default=True
        All three are accepted for compatibility. No rows are sampled, and X is never modified.

    Attributes
    ----------
    n_quantiles_ : int
    quantiles_ : ndarray of shape (n_quantiles, n_features)
        By NumPy's method "averaged_inverted_cdf".
    references_ : ndarray of shape (n_quantiles,)
        The probability of each quantile.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import QuantileTransformer
    >>> QuantileTransformer(n_quantiles=5).fit_transform([[1], [2], [4], [8], [1000]]).ravel()
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    """

    _stored_fields = declare_fields("n_quantiles_", "quantiles_", "references_")
    _accepts_sparse = _accepts_nan = True

    def __init__(
        self,
        *,
        n_quantiles: int = 1000,
        output_distribution: str = "uniform",
        ignore_implicit_zeros: bool = False,
        subsample: int | None = 10_000,
        random_state: Any = None,
        copy: bool = True,
    ) -> None:
        self.n_quantiles = n_quantiles
        self.output_distribution = output_distribution
        self.ignore_implicit_zeros = ignore_implicit_zeros
        self.subsample = subsample
        self.random_state = random_state
        self.copy = copy

    def inverse_transform(self, X: Any) -> Any:
        """Return the value that has each score. For Dask input the result is lazy."""
        data = self._create_inverse_dataset(X)
        return compute_output(data, self._build_output(data, True), self._get_input_names)

    def _check_parameters(self) -> None:
        check_positive_integers(self, "n_quantiles")
        check_options(self, output_distribution=("uniform", "normal"))
        check_flags(self, "ignore_implicit_zeros", "copy")
        check_seed(self)
        is_valid = self.subsample is None or is_integer(self.subsample)
        self._require_parameter("subsample", is_valid, "None, or an integer >= 1")

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[np.ndarray]:
        check_memory_limit(
            _BYTES_PER_QUANTILE * int(self.n_quantiles) * data.rows.n_features,
            f"n_quantiles={self.n_quantiles:,} for each of {data.rows.n_features:,} features",
            "Reduce n_quantiles, or select fewer features.",
        )
        references = np.linspace(0, 1, self.n_quantiles)
        return partial(find_feature_quantiles, references, bool(self.ignore_implicit_zeros))

    def _set_fitted_attributes(self, data: Dataset, quantiles: np.ndarray) -> None:
        if self.ignore_implicit_zeros and not data.rows.sparse:
            warn("'ignore_implicit_zeros' takes effect only with sparse matrix input.")
        self.quantiles_, self.n_quantiles_ = quantiles, len(quantiles)
        self.references_ = np.linspace(0, 1, len(quantiles))

    def _build_transform_output(self, data: Dataset) -> Output | SparseOutput:
        return self._build_output(data, False)

    def _build_output(self, data: Dataset, is_inverse: bool) -> Output | SparseOutput:
        mapping = QuantileMapping.from_quantiles(
            self.quantiles_, self.references_, self.output_distribution == "normal", is_inverse
        )
        shape = self.n_features_in_, data.reader.dtype
        if data.rows.sparse:
            map_sparse = partial(mapping.map_sparse, is_inverse or self.ignore_implicit_zeros)
            return SparseOutput(map_sparse, *shape, get_sparse_container())
        return Output(TransformChain((move_to_host,), mapping.write), *shape)
