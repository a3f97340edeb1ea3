"""Regression with an L1 penalty, which sets coefficients to exactly zero."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metadata_routing import UNUSED

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.linear.elastic_net import ElasticNetFit, ElasticNetProblem, fit_elastic_net
from dmlstats._validation import (
    check_flag,
    check_flags,
    check_nonnegative,
    check_options,
    check_positive_integers,
    check_seed,
)
from dmlstats._warnings import warn
from dmlstats.linear_model._base import LinearRegressor, QRRegressor

MAX_ITER = 10_000
TOL = 1e-10


class ElasticNetBase(LinearRegressor):
    """The base of the estimators that use coordinate descent."""

    _stored_fields = declare_fields("n_iter_", "dual_gap_")
    fit_intercept: bool
    # `_paths.py` sets it, since its functions use these classes to check their parameters.
    path: ClassVar[Any]
    precompute: Any
    positive: bool
    max_iter: int
    tol: float

    def _check_parameters(self) -> None:
        check_flags(self, "fit_intercept", "copy_X", "positive")
        check_options(self, selection=("cyclic", "random"))
        check_seed(self)
        if np.ndim(self.precompute) != 2:
            check_options(self, precompute=(True, False, "auto"))
        check_positive_integers(self, "max_iter")
        check_nonnegative(self, "tol")

    def _build_elastic_net(self, l1_ratio: float, alpha: float = 0.0) -> ElasticNetProblem:
        return ElasticNetProblem(
            float(l1_ratio),
            self.fit_intercept,
            bool(self.positive),
            float(self.tol),
            int(self.max_iter),
            float(alpha),
        )

    def _validate_start(self, coef: Any, data: Dataset) -> np.ndarray | None:
        """Return `coef`, with a row for each target, as the `start` of a problem, if it suits."""
        start = np.array(coef, np.float64, ndmin=2).T
        if start.shape != (data.rows.n_features, data.rows.n_targets):
            return None
        return np.nan_to_num(np.maximum(start, 0) if self.positive else start, posinf=0, neginf=0)

    def _set_fitted_attributes(self, data: Dataset, fit: ElasticNetFit) -> None:
        is_single_target = data.rows.n_targets == 1
        self._set_coefficients(data, fit.linear_fit, flat=is_single_target)
        self.n_iter_ = fit.n_iters[0] if is_single_target else fit.n_iters
        self.dual_gap_ = fit.dual_gaps[0] if is_single_target else fit.dual_gaps

    def _check_convergence(self, converged: bool) -> None:
        if not converged:
            warn(
                f"Objective did not converge in max_iter={self.max_iter} sweeps of coordinate "
                "descent. Increase max_iter, tol or alpha.",
                ConvergenceWarning,
            )


class ElasticNet(ElasticNetBase, QRRegressor):
    """Least squares with L1 and L2 penalties, in one pass.

    It minimizes half the weighted mean squared error plus
    `alpha × (l1_ratio × Σ|coef| + (1 − l1_ratio) × Σcoef² / 2)`, for each target separately.
    With thousands of features it takes more passes, and computes the Gram matrix of a working set.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, at least 0.
    l1_ratio : float, default=0.5
        The L1 penalty's fraction of alpha, from 0 to 1.
    fit_intercept : bool, default=True
        The intercept is not penalized.
    max_iter : int, default=10000
        The maximum number of coordinate descent sweeps, which do not read X. If wide data has very
        many nonzero coefficients, it limits the iterations of L-BFGS, which take a pass each.
    tol : float, default=1e-10
        The gradient of the objective at which to stop, with features and target scaled to norm 1.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    warm_start : bool, default=False
        Whether the sweeps start from the current `coef_`. A fit on wide data always starts from 0.
    precompute, copy_X, random_state, selection
        They do not change the method.

    Attributes
    ----------
    coef_, intercept_, n_features_in_, feature_names_in_
        As for `Ridge`.
    n_iter_ : int, or a list with one for each target
    dual_gap_ : float or ndarray of shape (n_targets,)
        A bound on how far the objective is above its minimum.

    Examples
    --------
    >>> from dmlstats.linear_model import ElasticNet
    >>> ElasticNet(alpha=2.0).fit([[-1], [1]], [-3, 3]).coef_.round(6)
    array([1.])
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = MAX_ITER,
        copy_X: bool = True,
        tol: float = TOL,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, check_input: bool = True
    ) -> Self:
        """Fit the model, as `LinearRegression.fit` does. The input is checked in any case."""
        check_flag(check_input, "check_input")
        return super().fit(X, y, sample_weight)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a sparse matrix with a row for each target."""
        from scipy.sparse import csr_matrix

        return csr_matrix(self.coef_)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "warm_start")
        check_nonnegative(self, "alpha")
        check_nonnegative(self, "l1_ratio", max_value=1)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[ElasticNetFit]:
        return partial(fit_elastic_net, self._build_problem(data))

    def _build_problem(self, data: Dataset) -> ElasticNetProblem:
        problem = self._build_elastic_net(self.l1_ratio, self.alpha)
        if self.warm_start and hasattr(self, "coef_"):
            return replace(problem, start=self._validate_start(self.coef_, data))
        return problem


class Lasso(ElasticNet):
    """Least squares with an L1 penalty, in one pass.

    It minimizes half the weighted mean squared error plus `alpha × Σ|coef|`. Its parameters and
    attributes are those of `ElasticNet`, with `l1_ratio` fixed at 1.

    Examples
    --------
    >>> from dmlstats.linear_model import Lasso
    >>> X, y = [[1, 1], [1, -1], [-1, 1], [-1, -1]], [8.25, 7.75, 2.25, 1.75]
    >>> Lasso(alpha=0.5).fit(X, y).coef_.round(6)
    array([2.5, 0. ])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = MAX_ITER,
        copy_X: bool = True,
        tol: float = TOL,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            alpha=alpha, fit_intercept=fit_intercept, precompute=precompute, max_iter=max_iter,
            copy_X=copy_X, tol=tol, warm_start=warm_start, positive=positive,
            random_state=random_state, selection=selection, l1_ratio=1.0,
        )  # fmt: skip
