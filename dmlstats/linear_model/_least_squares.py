"""Ordinary least squares."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.svd import compute_svd
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem, LinearFit
from dmlstats._solvers.linear.least_squares import fit_least_squares
from dmlstats._solvers.linear.ols_inference import (
    refine_residual_norms,
    sum_log_weights,
)
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
)
from dmlstats.linear_model._ols_inference import WEIGHT_TYPES, OlsInferenceMixin

# Twice the usual limit: the statistics need the QR factor, and without a penalty CG is slow.
_MAX_DENSE_FEATURES = 8192


class LinearRegression(OlsInferenceMixin):
    """Ordinary least squares, as accurate as a QR factorization, in one pass.

    `fit` makes a second pass over X if X is ill-conditioned or the residuals are near zero. If the
    features are linearly dependent, `coef_` is the minimum-norm solution.

    Beyond 8,192 dense features, or 1,024 sparse ones that are not one-hot, `fit` uses conjugate
    gradients, and the model has no `summary`, `rank_` or other statistics. `partial_fit` provides
    them for any feature count whose QR factor fits in memory.

    Parameters
    ----------
    fit_intercept : bool, default=True
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    weight_type : {"frequency", "precision"}, default="frequency"
        What `sample_weight` means to the statistics: how many observations a row stands for, or
        the inverse variance of its one observation. The coefficients are the same.
    n_jobs : int, optional
        The maximum number of threads in this process. The default is all of them.
    copy_X, tol
        They do not change the method.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        The rank of the features, centered if there is an intercept. Their scales do not affect it.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        Their singular values.
    r_squared_, adjusted_r_squared_, f_statistic_, residual_std_, log_likelihood_, aic_, bic_
        For each target, as statsmodels defines them. `summary` has the coefficients' statistics.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.linear_model import LinearRegression
    >>> df = pd.DataFrame({"a": [0, 1, 0, 1], "b": [0, 0, 1, 1], "y": [5, 6, 15, 16]})
    >>> model = LinearRegression().fit(df, y="y")
    >>> model.coef_.round(6), round(model.score(df, "y"), 6)
    (array([ 1., 10.]), 1.0)
    """

    _stored_fields = declare_fields(
        "rank_",
        log_weight_sum="_log_weight_sum",
        has_intercept="_has_intercept",
        is_constrained="_is_constrained",
        has_precision_weights="_has_precision_weights",
    )

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        weight_type: str = "frequency",
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.weight_type = weight_type

    def _check_parameters(self) -> None:
        check_flags(self, "fit_intercept", "copy_X", "positive")
        check_nonnegative(self, "tol")
        check_options(self, weight_type=WEIGHT_TYPES)

    def _build_problem(self, data: Dataset) -> LeastSquaresProblem:
        return LeastSquaresProblem(0.0, self.fit_intercept, self.positive)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        fit = partial(
            fit_least_squares, self._build_problem(data), max_dense_features=_MAX_DENSE_FEATURES
        )
        return self._add_inference_terms(data, fit, 0.0)

    def _build_direct_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return self._add_inference_terms(data, super()._build_direct_algorithm(data), 0.0)

    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        return self._add_inference_terms(
            data, super()._build_partial_fit_algorithm(data), self._log_weight_sum
        )

    def _add_inference_terms(
        self, data: Dataset, fit: AlgorithmFactory[LinearFit], log_weight_sum: float
    ) -> AlgorithmFactory[Any]:
        """Return `fit` with what the statistics need. Σ log(weight) is NaN for frequencies."""
        is_weighted, is_precision = data.reader.weights is not None, self.weight_type == "precision"
        previous_sum = np.nan if is_weighted and not is_precision else log_weight_sum
        return partial(_fit_with_inference_terms, fit, previous_sum, is_weighted and is_precision)

    def _set_fitted_attributes(self, data: Dataset, result: tuple[LinearFit, float]) -> None:
        fit, self._log_weight_sum = result
        self._set_coefficients(data, fit, flat=data.has_flat_target)
        self._has_intercept, self._is_constrained = bool(self.fit_intercept), bool(self.positive)
        self._has_precision_weights = self.weight_type == "precision"
        if fit.factor is not None:
            self.rank_ = fit.rank

    @cached_property
    def rank_(self) -> int:  # type: ignore[override]
        # Reached only if `fit` has not set the attribute, to raise an error that gives the reason.
        return self._build_inference("rank_").rank

    @property
    def singular_(self) -> np.ndarray:
        # On demand: for many columns the SVD takes longer than the rest of the solve.
        check_is_fitted(self)
        factor, p = self._get_qr_factor("singular_"), self.n_features_in_
        values = compute_svd(factor.get_r_factor(self._has_intercept)[:p, :p])[1]
        return np.pad(values, (0, p - len(values)))[: factor.n_rows].astype(self.coef_.dtype)


def _fit_with_inference_terms(
    fit: AlgorithmFactory[LinearFit], previous_sum: float, has_precisions: bool, rows: LazyRows
) -> Algorithm[tuple[LinearFit, float]]:
    """Return the fit with accurate residual norms, and `previous_sum` plus Σ log(precision)."""
    algorithms = [fit(rows), rows.reduce(sum_log_weights)] if has_precisions else [fit(rows)]
    linear_fit, *sums = yield from run_in_shared_passes(algorithms)
    log_weight_sum = previous_sum + (float(sums[0].values[0]) if sums else 0.0)
    return (yield from refine_residual_norms(linear_fit, rows)), log_weight_sum
