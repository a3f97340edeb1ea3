"""PCA and truncated SVD, which project onto orthonormal axes."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory, restore_precision
from dmlstats._estimator.partial_fit import QREstimator
from dmlstats._estimator.serialization import declare_fields
from dmlstats._estimator.transformer import Transformer
from dmlstats._solvers.decomposition.pca import (
    MAX_VARIANCE_RATIO,
    GaussianDensity,
    PcaFit,
    PcaProblem,
)
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.direct.integer_origin import find_integer_origin
from dmlstats._solvers.direct.solver_selection import check_matrix_fits
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
    check_positive_integers,
    check_seed,
    is_integer,
)
from dmlstats._warnings import warn

# Float32 products leave an error of about 1e-7 of the largest singular value in every score.
_MAX_FLOAT32_SINGULAR_VALUE_RATIO = 30


class Projection(ClassNamePrefixFeaturesOutMixin, Transformer):
    _stored_fields = declare_fields(
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
        qr_factor=("_qr_factor", QRFactor),
        components="_components",
    )
    random_state: Any
    n_components: Any
    _is_centered = True
    _qr_factor: QRFactor | None
    _accepts_sparse = True

    def inverse_transform(self, X: Any) -> Any:
        """Map scores back to the original columns. For Dask input the result is lazy."""
        return self._apply_inverse_map(X)

    def _build_problem(self, data: Dataset) -> PcaProblem:
        if isinstance(k := self.n_components, Real):
            k = int(k) if is_integer(k) else float(k)  # type: ignore[call-overload]
        return PcaProblem(k, self._is_centered)

    def _get_center(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the center in float64, and the exact center minus that."""
        return np.zeros(self.n_features_in_), np.zeros(self.n_features_in_)

    def _get_score_scale(self) -> np.ndarray:
        """Return the values by which `transform` divides the scores."""
        return np.ones(len(self.components_))

    def _get_axes(self) -> np.ndarray:
        return restore_precision(self.components_, self._components)

    def _check_parameters(self) -> None:
        check_seed(self)
        check_nonnegative(self, "tol")
        check_positive_integers(self, "n_oversamples")
        check_options(self, power_iteration_normalizer=("auto", "QR", "LU", "none"))

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[PcaFit]:
        state = self.random_state
        seed = state.randint(2**31) if isinstance(state, np.random.RandomState) else state or 0
        return partial(self._build_problem(data).fit, int(seed))

    def _set_fitted_attributes(self, data: Dataset, fit: PcaFit) -> None:
        if not fit.converged:
            warn(
                f"The components_ of {type(self).__name__} may be off by more than 1e-4. "
                "Scale the features, or reduce n_components.",
                ConvergenceWarning,
            )
        dtype, total = data.reader.dtype, fit.moments.sum_of_squares.sum()
        dof = fit.moments.weight_sum[0] - self._is_centered  # ddof=1 only for centered data.
        self._qr_factor, self._components = fit.factor, fit.axes
        self.components_ = fit.axes.astype(dtype)
        self.singular_values_ = np.sqrt(fit.eigenvalues).astype(dtype)
        self.explained_variance_ = (fit.centered_squares / dof).astype(dtype)
        self.explained_variance_ratio_ = (fit.centered_squares / (total or 1)).astype(dtype)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _build_forward_map(self, dtype: np.dtype) -> Affine:
        (center, remainder), axes, scale = (
            self._get_center(),
            self._get_axes(),
            self._get_score_scale(),
        )
        matrix = np.divide(axes.T, scale, out=np.zeros(axes.T.shape), where=scale > 0)
        if self.singular_values_[0] > _MAX_FLOAT32_SINGULAR_VALUE_RATIO * self.singular_values_[-1]:
            dtype = np.dtype(np.float64)
        return Affine(center, matrix.astype(dtype), -remainder @ matrix)

    def _build_inverse_map(self, dtype: np.dtype) -> Affine:
        matrix = self._get_axes() * self._get_score_scale()[:, None]
        return Affine(np.zeros(len(matrix)), matrix.astype(dtype), self._get_center()[0])


class PCA(Projection, QREstimator):
    """Principal component analysis, exact, in one pass.

    `fit` makes a second pass if the rounding error of the Gram matrix would affect the result.
    For a few components of thousands of features it uses block Lanczos, with a pass per iteration.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        How many components to keep. A float between 0 and 1 keeps the fewest that explain more
        than that fraction of the variance. "mle" keeps the number with the highest evidence
        (Minka, 2000). None keeps `min(n_samples, n_features)`.
    whiten : bool, default=False
        Whether `transform` scales each component to variance 1. One without variance gives zeros.
    random_state : int, RandomState or None, default=None
        Seeds block Lanczos, whose results agree to 1e-4 for all seeds. None means 0.
    copy, svd_solver, tol, iterated_power, n_oversamples, power_iteration_normalizer
        They do not change the method.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The axes, by descending variance. The largest entry of each is positive.
    singular_values_ : ndarray of shape (n_components,)
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
    mean_ : ndarray of shape (n_features,)
    noise_variance_ : float
        The mean variance of the components that were discarded.
    n_components_, n_features_in_ : int
    n_samples_ : int or float
        The number of rows, or the sum of their weights.
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> import dask.array as da
    >>> from dmlstats.decomposition import PCA
    >>> X = da.from_array([[3, -4], [0, 0], [-3, 4]], chunks=(2, 2))
    >>> pca = PCA(n_components=1).fit(X)
    >>> pca.components_.round(6)
    array([[-0.6,  0.8]])
    >>> pca.transform(X).compute().round(6).ravel() + 0
    array([-5.,  0.,  5.])
    """

    _stored_fields = declare_fields(
        "mean_",
        "n_components_",
        "n_samples_",
        "noise_variance_",
        mean="_mean",
        mean_remainder="_mean_remainder",
    )

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "copy", "whiten")
        check_options(self, svd_solver=("auto", "full", "covariance_eigh", "arpack", "randomized"))
        power, k = self.iterated_power, self.n_components
        self._require_parameter(
            "iterated_power",
            is_integer(power, 0) or (isinstance(power, str) and power == "auto"),
            "'auto' or an integer of at least 0",
        )
        is_fraction = isinstance(k, Real) and 0 < float(k) < 1
        self._require_parameter(
            "n_components",
            k is None or is_integer(k) or is_fraction or (isinstance(k, str) and k == "mle"),
            "between 1 and min(n_samples, n_features), a fraction in (0, 1), 'mle' or None",
        )
        if self.svd_solver in ("arpack", "randomized") and not (k is None or is_integer(k)):
            raise ValueError(
                f"n_components={k!r} cannot be a {'fraction' if is_fraction else 'string'} with "
                f"svd_solver={self.svd_solver!r}. Use svd_solver='auto'."
            )

    def _set_fitted_attributes(self, data: Dataset, fit: PcaFit) -> None:
        super()._set_fitted_attributes(data, fit)
        dtype, moments, weight = data.reader.dtype, fit.moments, float(fit.moments.weight_sum[0])
        if fit.factor is None:
            self._mean = moments.mean
        self.n_components_ = len(fit.axes)
        self.n_samples_ = int(weight) if weight.is_integer() else weight
        self.mean_, self._mean_remainder = moments.mean.astype(dtype), moments.mean_remainder
        self.noise_variance_ = dtype.type(fit.noise_eigenvalue / (weight - 1))

    def get_covariance(self) -> np.ndarray:
        """Return the covariance of the model: the components', plus the noise in all others."""
        return self._compute_covariance_power(1).astype(self.components_.dtype)

    def get_precision(self) -> np.ndarray:
        """Return the inverse of the model's covariance."""
        return self._compute_covariance_power(-1).astype(self.components_.dtype)

    def score_samples(self, X: Any) -> Any:
        """Return each row's log-likelihood under the Gaussian model. Dask input stays lazy."""
        data = self._create_dataset(X)
        output = Output(self._build_density(), 1, data.reader.dtype, flat=True)
        return compute_output(data, output, lambda: ["log_likelihood"])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of the rows, in one pass."""
        data = self._create_dataset_with_target(X, y, sample_weight)
        return data.run(self._build_score_algorithm(data))

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        return self._build_density().compute_mean

    def _build_density(self) -> GaussianDensity:
        (center, remainder), axes = self._get_center(), self._get_axes()
        variances, noise = self.explained_variance_.astype(np.float64), float(self.noise_variance_)
        noise_rank = len(center) - len(axes)
        if noise_rank and variances[0] < MAX_VARIANCE_RATIO * noise and variances.all():
            matrix, weights, precision = axes.T, 1 / variances - 1 / noise, 1 / noise
        else:
            matrix, weights = self._compute_covariance_power(-0.5), np.ones(len(center))
            precision = 0.0
        log_determinant = float(np.log(np.append(variances, [noise] * noise_rank)).sum())
        origin = find_integer_origin(center, center)
        project = Affine(center - origin + remainder, matrix, np.zeros(len(weights)))
        return GaussianDensity(origin, project, weights, precision, log_determinant)

    def _compute_covariance_power(self, power: float) -> np.ndarray:
        check_is_fitted(self)
        p = self.n_features_in_
        hint = "Use components_, explained_variance_ and noise_variance_, which define it."
        check_matrix_fits(p, p, "the model's covariance", hint)
        axes, variances = self._get_axes(), self.explained_variance_.astype(np.float64)
        # With all components, the noise has no direction left, so its value does not matter.
        noise = float(self.noise_variance_) if len(axes) < p else variances[-1]
        if power < 0 and noise == 0:
            raise ValueError(
                "The model has a direction without variance, so its covariance has no inverse. "
                "Set n_components below the rank of X."
            )
        return (axes.T * (variances**power - noise**power)) @ axes + noise**power * np.eye(p)

    def _get_center(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self._mean if self._qr_factor is None else self._qr_factor.moments.mean
        center = restore_precision(self.mean_, mean)
        return center, np.where(center == mean, self._mean_remainder, 0.0)

    def _get_score_scale(self) -> np.ndarray:
        std = np.sqrt(self.explained_variance_, dtype=np.float64)
        return std if self.whiten else np.ones(len(std))


class TruncatedSVD(Projection):
    """The leading singular vectors of the uncentered data, exact, in one pass.

    Unlike `PCA`, it does not center the columns. With thousands of them it uses block
    Lanczos, which takes one pass per iteration.

    Parameters
    ----------
    n_components : int, default=2
    random_state : int, RandomState or None, default=None
        Seeds block Lanczos, whose results agree to 1e-4 for all seeds. None means 0.
    algorithm, n_iter, n_oversamples, power_iteration_normalizer, tol
        They do not change the method.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The right singular vectors, by descending value. The largest entry of each is positive.
    singular_values_ : ndarray of shape (n_components,)
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
        The variance of the scores, with `ddof=0`, and its fraction of the columns' total.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.decomposition import TruncatedSVD
    >>> svd = TruncatedSVD(1).fit([[3, 4], [3, 4]])
    >>> svd.components_.round(6), svd.transform([[6, 8]]).round(6)
    (array([[0.6, 0.8]]), array([[10.]]))
    """

    _is_centered = False

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive_integers(self, "n_components")
        check_options(self, algorithm=("arpack", "randomized"))
        self._require_parameter("n_iter", is_integer(self.n_iter, 0), "an integer of at least 0")
