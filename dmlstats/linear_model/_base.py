"""The base of the least-squares regressors."""

from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output
from dmlstats._estimator.base import AlgorithmFactory, restore_affine_map
from dmlstats._estimator.partial_fit import QREstimator
from dmlstats._estimator.regressor import (
    Regressor,
    score_r_squared,
)
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.linear.direct_least_squares import LinearFit, compute_intercepts
from dmlstats._summaries.moments.qr_factor import QRFactor
from dmlstats._warnings import warn


class LinearRegressor(MultiOutputMixin, Regressor):
    _stored_fields = declare_fields(
        "coef_",
        "intercept_",
        coef="_coef",
        intercept="_intercept",
        bias="_bias",
        mean="_mean",
        qr_factor=("_qr_factor", QRFactor),
    )
    _accepts_sparse = True
    _qr_factor: QRFactor | None
    # The prediction at the features' mean. If that is large, `intercept_` suffers cancellation.
    _bias: np.ndarray | None

    def _build_predict_output(self, data: Dataset) -> Output:
        affine_map = self._build_affine_map()
        dtype = np.result_type(data.reader.dtype, np.asarray(self.coef_))
        return Output(affine_map, len(affine_map.bias), dtype, flat=np.ndim(self.coef_) == 1)

    @cached_property
    def _target_names(self) -> list[Any]:  # type: ignore[override]
        # Reached only if a user has assigned `coef_` without a fit.
        return [None] if np.ndim(self.coef_) == 1 else list(range(len(self.coef_)))

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        fitted, order = self._build_affine_map(), self._match_targets(data)
        reordered = Affine(fitted.center, fitted.matrix[:, order], fitted.bias[order])
        return partial(score_r_squared, Output(reordered, len(order), np.dtype(np.float64)))

    def _match_targets(self, data: Dataset) -> list[int]:
        """Return the fitted target's index for each column of y, matched by name if possible."""
        if data.rows.n_targets != len(self._target_names):
            raise ValueError(
                f"y has {data.rows.n_targets} columns, but {type(self).__name__} predicts "
                f"{len(self._target_names)}."
            )
        names = list(data.reader.y.origin.names or ()) if data.reader.y else []
        if len(set(names)) == len(names) and set(names) == set(self._target_names):
            return [self._target_names.index(name) for name in names]
        return list(range(data.rows.n_targets))

    def _check_same_targets(self, data: Dataset) -> None:
        if (order := self._match_targets(data)) != sorted(order):
            raise ValueError(f"y must have its columns in the fit's order, {self._target_names}.")

    def _set_coefficients(self, data: Dataset, fit: LinearFit, flat: bool) -> None:
        dtype, targets, moments, p = data.reader.dtype, data.reader.y, fit.moments, len(fit.coef)
        assert targets is not None
        self._check_convergence(fit.converged)
        self._qr_factor, self._coef = fit.factor, fit.coef.T
        if fit.factor is None:
            self._mean = moments.mean
        self._intercept, self._bias = np.zeros(len(self._coef)), None
        if self.fit_intercept:
            self._intercept = compute_intercepts(moments, fit.coef)
            self._bias = moments.mean[p:] - moments.mean_remainder[:p] @ fit.coef
        default_names = [None] if flat else range(targets.n_columns)
        self._target_names = list(targets.origin.names or default_names)
        coef, intercept = self._coef.astype(dtype, order="C"), self._intercept.astype(dtype)
        self.coef_ = coef[0] if flat else coef
        intercept = intercept[0] if data.has_flat_target else intercept
        self.intercept_ = intercept if self.fit_intercept else 0.0

    def _check_convergence(self, converged: bool) -> None:
        if not converged:
            warn(
                f"{type(self).__name__} did not come within 1e-4 of the optimum. X has too "
                "many features for a direct solver, and is too ill-conditioned for an iterative "
                "one. Scale the features, or use a larger alpha.",
                ConvergenceWarning,
            )

    def _build_affine_map(self) -> Affine:
        return restore_affine_map(self, self._get_feature_means)

    def _get_feature_means(self) -> np.ndarray:
        mean = self._mean if self._qr_factor is None else self._qr_factor.moments.mean
        return mean[: self.n_features_in_]


class QRRegressor(LinearRegressor, QREstimator):
    def _build_partial_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[Any]:
        self._check_same_targets(data)
        return super()._build_partial_fit_algorithm(data)


def check_each_alpha(model: Any, allows_zero: bool = True) -> None:
    """Raise for the first element of `model.alphas` that is out of range, by its index."""
    boundaries = "left" if allows_zero else "neither"
    for index, alpha in enumerate(model.alphas if np.ndim(model.alphas) == 1 else ()):
        name = f"In the 'alphas' parameter of {type(model).__name__}, alphas[{index}]"
        check_scalar(alpha, name, Real, min_val=0.0, include_boundaries=boundaries)
