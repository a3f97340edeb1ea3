from collections.abc import Callable
from functools import partial
from math import log, prod
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.resources import check_memory_limit
from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._engine.inputs.table_types import convert_foreign_table
from dmlstats._engine.operations.query_results import check_stable_order
from dmlstats._engine.operations.row_outputs import Output, Transforms, compute_output
from dmlstats._estimator.base import AlgorithmFactory, Estimator, restore_precision
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.integer_origin import subtract_origin
from dmlstats._solvers.mixture import outputs
from dmlstats._solvers.mixture.driver import InitialValues, MixtureFit, MixtureProblem
from dmlstats._solvers.mixture.parameters import CovarianceModel, MixtureParameters
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
    check_positive_integers,
    check_seed,
    is_integer,
)
from dmlstats._warnings import warn
from dmlstats.devices import cpu_device
from dmlstats.devices.kernel_api.mixture import Components
from dmlstats.mixture._initial_values import check_initial_values

# The number of arrays of the covariances' size that a start holds, approximately.
_COPIES_OF_COVARIANCES = 12


class GaussianMixture(DensityMixin, Estimator):
    """A mixture of Gaussian components, fitted by EM with one pass for each iteration.

    X must be dense. Lazy input is read once if it fits in memory.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        Each component has its own matrix, or all share one, or each has a variance for each
        column, or one for all columns.
    tol : float, default=1e-3
        Stop when the mean log-likelihood changes by less than this.
    reg_covar : float, default=1e-6
        Added to every variance, so that a component cannot collapse.
    max_iter : int, default=100
        With 0, the fit returns the initial parameters.
    n_init : int, default=1
        The number of starts, of which the most likely is used. They share their passes.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}, default="kmeans"
        Start from the clusters of k-means, from its initial centers, from random
        responsibilities, or from random rows.
    weights_init, means_init, precisions_init : array, optional
        Each replaces its part of the start, and has the shape of the fitted attribute.
    random_state : int, RandomState or None, default=None
        For the starts and for `sample`.
    warm_start : bool, default=False
        Whether a later fit makes one start, from the fitted parameters.
    verbose : int, default=0
        Whether a long fit shows its progress bar, also outside a terminal.
    verbose_interval : int, default=10
        It does not change the progress bar.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_components, n_features)
    covariances_, precisions_, precisions_cholesky_ : ndarray
        For k components and p features, the shape is (k, p, p) for "full", (p, p) for "tied",
        (k, p) for "diag" and (k,) for "spherical". A precision is the inverse of a covariance,
        and equals `U @ U.T` for its upper-triangular Cholesky factor U.
    converged_ : bool
    n_iter_ : int
    lower_bound_ : float
        The weighted mean log-likelihood of the rows, before the last M step.
    lower_bounds_ : list of float
        That value in each iteration.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only after a fit on columns whose names are all text.

    Examples
    --------
    >>> from dmlstats.mixture import GaussianMixture
    >>> X = [[0], [2], [10], [12]]
    >>> model = GaussianMixture(2, means_init=[[0], [10]], random_state=0).fit(X)
    >>> model.means_.round(6).ravel(), model.covariances_.round(3).ravel()
    (array([ 1., 11.]), array([1., 1.]))
    >>> model.predict_proba([[6], [9]]).round(3)
    array([[0.5, 0.5],
           [0. , 1. ]])
    """

    _stored_fields = declare_fields(
        "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "converged_",
        "n_iter_", "lower_bound_", "lower_bounds_",
        weights="_weights", origin="_origin", means="_means", factors="_factors",
    )  # fmt: skip

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit to X, and return `predict(X)`. The arguments are those of `fit`."""
        check_stable_order(X := convert_foreign_table(X, "X"))
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> Any:
        """Return each row's most probable component. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        return compute_output(data, self._build_predict_output(data), lambda: ["component"])

    def predict_proba(self, X: Any) -> Any:
        """Return each row's probability of each component. For Dask input the result is lazy."""
        output = self._build_proba_output(data := self._create_dataset(X))
        return compute_output(data, output, lambda: list(map(str, range(output.n_columns))))

    def score_samples(self, X: Any) -> Any:
        """Return the log of the density at each row. For Dask input the result is lazy."""
        data = self._create_dataset(X)
        output = self._build_output(outputs.write_log_likelihoods, data.reader.dtype)
        return compute_output(data, output, lambda: ["score"])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the weighted mean of `score_samples`. The arguments are those of `fit`."""
        data = self._create_dataset_with_target(X, y, sample_weight)
        return data.run(self._build_score_algorithm(data))

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the Bayesian information criterion of X: lower is better.

        The number of rows in its penalty is the sum of the weights.
        """
        log_likelihood, weight = self._sum_log_likelihoods(X, sample_weight)
        return self._n_parameters() * log(weight) - 2 * log_likelihood

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the Akaike information criterion of X: lower is better."""
        log_likelihood, _ = self._sum_log_likelihoods(X, sample_weight)
        return 2 * self._n_parameters() - 2 * log_likelihood

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw rows from the mixture. Return them in float64, and their ascending components."""
        check_is_fitted(self)
        if not is_integer(n_samples):
            raise ValueError(
                f"Invalid value for 'n_samples': {n_samples!r}. It must be a positive integer."
            )
        origin, (weights, means, factors) = self._get_parameters()
        hint = "Reduce n_samples, and call sample repeatedly."
        check_memory_limit(24 * int(n_samples) * means.shape[1], f"n_samples={n_samples:,}", hint)
        model, rng = self._covariance_model, check_random_state(self.random_state)
        counts = rng.multinomial(n_samples, weights / weights.sum())
        X = rng.standard_normal((n_samples, means.shape[1]))
        for k, rows in enumerate(np.split(X, counts.cumsum()[:-1])):
            factor = factors if model.covariance_type == "tied" else factors[k]
            deviations = rows @ np.linalg.inv(factor) if model.has_matrices else rows / factor
            rows[...] = deviations + means[k] + origin
        return X, np.repeat(np.arange(len(counts)), counts)

    @property
    def _covariance_model(self) -> CovarianceModel:
        return CovarianceModel(self.covariance_type, float(self.reg_covar))  # type: ignore[arg-type]

    def _n_parameters(self) -> int:
        """Return the number of free parameters. scikit-learn's users call it by this name."""
        return self._covariance_model.count_parameters(*np.shape(self.means_))

    def _check_parameters(self) -> None:
        check_positive_integers(self, "n_components", "n_init", "verbose_interval")
        check_nonnegative(self, "tol", "reg_covar")
        self._require_parameter("max_iter", is_integer(self.max_iter, 0), "a non-negative integer")
        check_options(
            self,
            covariance_type=("full", "tied", "diag", "spherical"),
            init_params=("kmeans", "k-means++", "random", "random_from_data"),
        )
        check_seed(self)
        check_flags(self, "warm_start")

    def _build_fit_algorithm(self, data: Dataset) -> MixtureProblem:
        model, shape = self._covariance_model, (int(self.n_components), data.rows.n_features)
        initial: InitialValues | MixtureFit = check_initial_values(self, model, data)
        if self.warm_start and hasattr(self, "converged_"):
            initial = self._build_warm_start(data)
        start_count = int(self.n_init) if any(value is None for value in initial) else 1
        element_count = start_count * prod(shape) * (shape[1] if model.has_matrices else 2)
        check_memory_limit(
            _COPIES_OF_COVARIANCES * 8 * element_count,
            f"Too many components: n_components × n_init = {start_count * shape[0]:,}, of "
            f"{shape[1]:,} columns,",
            "Reduce n_components, n_init or the number of features, or use covariance_type='diag'.",
        )
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        # The first start has the clusters of `KMeans` with the same `random_state`.
        seeds = (
            int(seed),
            *np.random.SeedSequence(int(seed)).generate_state(start_count - 1).tolist(),
        )
        return MixtureProblem(
            shape[0], model, self.init_params, initial, seeds, int(self.max_iter),
            float(self.tol), data.local_device or cpu_device(),
        )  # fmt: skip

    def _build_warm_start(self, data: Dataset) -> MixtureFit:
        origin, parameters = self._get_parameters()
        if parameters.means.shape != (self.n_components, data.rows.n_features):
            raise ValueError(
                f"warm_start=True needs the fitted shape of means_, {parameters.means.shape}, but "
                f"n_components={self.n_components} and X has {data.rows.n_features} features."
            )
        names = data.reader.X.origin.names
        if names and self._column_names and list(names) != self._column_names:
            raise ValueError(
                f"warm_start=True needs the fitted columns in their order, "
                f"{self._column_names!r:.80}, but X has {list(names)!r:.80}."
            )
        covariances = self._covariance_model.compute_covariances(parameters.factors)
        return MixtureFit(origin, parameters, covariances, self.lower_bound_)

    def _set_fitted_attributes(self, data: Dataset, fit: MixtureFit) -> None:
        self._origin, (self._weights, self._means, self._factors) = fit.origin, fit.parameters
        dtype, precisions = data.reader.dtype, self._covariance_model.compute_precisions
        with np.errstate(over="ignore"):  # Results use the float64 values.
            self.weights_ = self._weights.astype(dtype)
            self.means_ = (self._means + self._origin).astype(dtype)
            self.covariances_ = fit.covariances.astype(dtype)
            self.precisions_ = precisions(self._factors).astype(dtype)
            self.precisions_cholesky_ = self._factors.astype(dtype)
        self.converged_, self.n_iter_ = fit.is_converged, len(fit.lower_bounds)
        self.lower_bound_, self.lower_bounds_ = fit.lower_bound, list(fit.lower_bounds)
        if self.max_iter and not fit.is_converged:
            warn(
                f"The start with the highest likelihood did not converge in max_iter="
                f"{self.max_iter} iterations. Increase max_iter or tol={self.tol}, or change "
                "init_params.",
                ConvergenceWarning,
            )

    def _get_feature_schema(self) -> FeatureSchema:
        if hasattr(self, "means_") and not hasattr(self, "n_features_in_"):  # Assigned by a user.
            return FeatureSchema(type(self).__name__, np.shape(self.means_)[1], None)
        return super()._get_feature_schema()

    def _get_parameters(self) -> tuple[np.ndarray, MixtureParameters]:
        """Return the origin and the float64 parameters, with any changes that a user has made."""
        public = [np.asarray(a) for a in (self.weights_, self.means_, self.precisions_cholesky_)]
        weights, means, factors = (array.astype(np.float64) for array in public)
        expected_shape = self._covariance_model.get_shape(*means.shape)
        if (weights.shape, factors.shape) != (means.shape[:1], expected_shape):
            raise ValueError(
                f"With covariance_type={self.covariance_type!r} and means_ of shape {means.shape}, "
                f"weights_ and precisions_cholesky_ must have the shapes {means.shape[:1]} and "
                f"{expected_shape}, got {weights.shape} and {factors.shape}. Fit a new model."
            )
        origin = np.zeros(means.shape[1])
        if hasattr(self, "_means") and self._means.shape == means.shape:
            origin, fitted_means = self._origin, self._means + self._origin
            means = restore_precision(public[1], fitted_means)
            means = np.where(means == fitted_means, self._means, means - origin)
            weights = restore_precision(public[0], self._weights)
            if self._factors.shape == factors.shape:
                factors = restore_precision(public[2], self._factors)
        return origin, MixtureParameters(weights, means, factors)

    def _prepare_components(self) -> tuple[Transforms, Components]:
        """Return the transforms that rows need, and the components for their results."""
        origin, parameters = self._get_parameters()
        transforms = (partial(subtract_origin, origin),) if origin.any() else ()
        return transforms, self._covariance_model.build_components(parameters)

    def _build_output(self, write: Callable[..., None], dtype: Any, is_flat: bool = True) -> Output:
        transforms, components = self._prepare_components()
        column_count = 1 if is_flat else len(components.means)
        output = Output(partial(write, components), column_count, np.dtype(dtype), is_flat)
        return output.prepend_transforms(transforms)

    def _build_predict_output(self, data: Dataset) -> Output:
        return self._build_output(outputs.write_labels, np.int64)

    def _build_proba_output(self, data: Dataset) -> Output:
        return self._build_output(outputs.write_responsibilities, data.reader.dtype, is_flat=False)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        return partial(outputs.compute_mean_log_likelihood, *self._prepare_components())

    def _sum_log_likelihoods(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        data = self._create_dataset_with_target(X, None, sample_weight)
        return data.run(partial(outputs.sum_log_likelihoods, *self._prepare_components()))
