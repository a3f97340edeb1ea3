"""The transformer that replaces numbers with bins."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_ops import move_to_host
from dmlstats._engine.operations.row_outputs import Output, TransformChain, compute_output
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Step, Transformer, check_sparse_output, is_frame_output
from dmlstats._solvers.preprocessing.discretization import (
    BinEncoder,
    BinningProblem,
    write_bin_centers,
)
from dmlstats._solvers.statistics.quantile_methods import QUANTILE_METHODS
from dmlstats._validation import check_options, check_seed, is_integer
from dmlstats._warnings import warn

MAX_BIN_COUNT = 100_000


class KBinsDiscretizer(Transformer):
    """Replace each value with its bin, as an index or as one-hot columns.

    The edges come from all rows. "uniform" takes one pass, "quantile" as many as
    `dmlstats.stats.quantile`, and "kmeans" one for each iteration. A bin includes its left edge,
    and the outer bins extend to infinity.

    Parameters
    ----------
    n_bins : int or array of shape (n_features,), default=5
        From 2 to 100,000. A feature gets fewer if it is constant, or if its edges coincide.
    encode : {"onehot", "onehot-dense", "ordinal"}, default="onehot"
        "onehot" gives a CSR matrix, or for Dask input an array of CSR blocks.
    strategy : {"quantile", "uniform", "kmeans"}, default="quantile"
        Bins of equal weight, of equal width, or around the centers of one-dimensional k-means.
    quantile_method : str, default="averaged_inverted_cdf"
        One of the nine methods of `numpy.quantile` from Hyndman and Fan. All take weights.
    dtype : {np.float32, np.float64}, optional
        The dtype of the result. The default is that of X.
    subsample : int or None, default=200_000
    random_state : int or RandomState, optional
        Both are accepted for compatibility. No rows are sampled.

    Attributes
    ----------
    bin_edges_ : ndarray of shape (n_features,), of arrays
    n_bins_ : ndarray of shape (n_features,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all strings.

    Examples
    --------
    >>> from dmlstats.preprocessing import KBinsDiscretizer
    >>> KBinsDiscretizer(2, encode="ordinal").fit_transform([[1], [2], [4], [1000]]).ravel()
    array([0., 0., 1., 1.])
    """

    _stored_fields = declare_fields("bin_edges_", "n_bins_")

    def __init__(
        self,
        n_bins: Any = 5,
        *,
        encode: str = "onehot",
        strategy: str = "quantile",
        quantile_method: str = "averaged_inverted_cdf",
        dtype: Any = None,
        subsample: int | None = 200_000,
        random_state: Any = None,
    ) -> None:
        self.n_bins = n_bins
        self.encode = encode
        self.strategy = strategy
        self.quantile_method = quantile_method
        self.dtype = dtype
        self.subsample = subsample
        self.random_state = random_state

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the input names or, for one-hot columns, names such as "age_0.0"."""
        names = self._validate_input_names(input_features)
        if self.encode == "ordinal":
            return names
        pairs = zip(names, self.n_bins_, strict=True)
        return np.array([f"{name}_{k}.0" for name, count in pairs for k in range(count)], object)

    def inverse_transform(self, X: Any) -> Any:
        """Return the center of each bin. For Dask input the result is lazy."""
        data = self._create_inverse_dataset(X)
        write = partial(write_bin_centers, list(self.bin_edges_), self.encode != "ordinal")
        chain = TransformChain((move_to_host,), write)
        output = Output(chain, self.n_features_in_, data.reader.dtype)
        return compute_output(data, output, self._get_input_names)

    def _check_parameters(self) -> None:
        check_options(
            self,
            encode=("onehot", "onehot-dense", "ordinal"),
            strategy=("uniform", "quantile", "kmeans"),
            quantile_method=QUANTILE_METHODS,
        )
        is_float = any(self.dtype == dtype for dtype in (None, np.float32, np.float64))
        self._require_parameter("dtype", is_float, "None, np.float32 or np.float64")
        check_seed(self)
        is_valid = self.subsample is None or is_integer(self.subsample)
        self._require_parameter("subsample", is_valid, "None, or an integer >= 1")
        counts = np.asarray(self.n_bins)
        is_numeric = isinstance(self.n_bins, Integral) or (
            counts.ndim and counts.dtype.kind in "iuf"
        )
        self._require_parameter(
            "n_bins",
            is_numeric and ((counts >= 2) & (counts <= MAX_BIN_COUNT) & (counts % 1 == 0)).all(),
            f"an integer from 2 to {MAX_BIN_COUNT:,}, or one for each feature",
        )

    def _build_fit_algorithm(self, data: Dataset) -> BinningProblem:
        counts = self._list_bin_counts(data.rows.n_features)
        return BinningProblem(counts, self.strategy, self.quantile_method)

    def _list_bin_counts(self, feature_count: int) -> np.ndarray:
        if np.shape(self.n_bins) not in ((), (feature_count,)):
            raise ValueError(
                f"n_bins must be a scalar or array of shape (n_features,), which is "
                f"({feature_count},), but its shape is {np.shape(self.n_bins)}."
            )
        return np.full(feature_count, self.n_bins, int)

    def _set_fitted_attributes(self, data: Dataset, edges: list[np.ndarray]) -> None:
        self.bin_edges_ = np.fromiter(edges, object, len(edges))
        self.n_bins_ = np.array([len(feature_edges) - 1 for feature_edges in edges])
        names = data.reader.X.origin.names
        for index in np.flatnonzero(self.n_bins_ < self._list_bin_counts(len(edges))):
            name = repr(names[index]) if names else index
            if np.isinf(edges[index][0]):
                warn(f"Feature {name} is constant and will be replaced with 0.")
            else:
                warn(
                    f"Feature {name} gets only {self.n_bins_[index]} bins, because some of its "
                    "edges coincide. Consider decreasing the number of bins."
                )

    def _transform(self, data: Dataset) -> Any:
        if self.encode == "ordinal":
            return super()._transform(data)
        check_sparse_output(self, data, self.encode == "onehot", "encode='onehot-dense'")
        step = self._build_step(data.get_schema())
        return step.compute_transform(data, lambda: list(self.get_feature_names_out()))

    def _get_output_dtype(self, data: Dataset) -> np.dtype:
        return np.dtype(data.reader.dtype if self.dtype is None else self.dtype)

    def _build_transform_output(self, data: Dataset) -> Output:
        encoder = BinEncoder.from_edges(list(self.bin_edges_), is_one_hot=False)
        write = TransformChain((move_to_host,), encoder.write_codes)
        return Output(write, self.n_features_in_, self._get_output_dtype(data))

    def _build_step(self, data: Dataset) -> Step:
        if self.encode == "ordinal":
            return super()._build_step(data)
        encoder = BinEncoder.from_edges(list(self.bin_edges_), is_one_hot=True)
        shape = int(self.n_bins_.sum()), self._get_output_dtype(data)
        return Step(
            partial(encoder.encode_one_hot, *shape), *shape, self._get_step_names(),
            nonzeros_per_row=self.n_features_in_, is_sparse=self.encode == "onehot",
            is_frame=is_frame_output(self),
        )  # fmt: skip
