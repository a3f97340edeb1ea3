"""Ridge regression, and the selection of its penalty by cross-validation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.cross_validation import CrossValidatedEstimator, check_cv
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.linear.direct_least_squares import LeastSquaresProblem, LinearFit
from dmlstats._solvers.linear.least_squares import fit_least_squares
from dmlstats._solvers.linear.ridge_cv import SCORERS, RidgeSearch, RidgeSearchResult
from dmlstats._validation import (
    check_flags,
    check_nonnegative,
    check_options,
    check_seed,
    is_in_range,
    is_integer,
)
from dmlstats.linear_model._base import (
    LinearRegressor,
    QRRegressor,
    check_each_alpha,
)

_SOLVERS = "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"


class Ridge(QRRegressor):
    """Least squares with a penalty on the squared coefficients, in one pass.

    It minimizes `Σ weight × (y − X @ coef − intercept)² + alpha × |coef|²`. With thousands of
    features it uses conjugate gradients, which take one pass per iteration.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,), default=1.0
        The strength of the penalty, at least 0.
    fit_intercept : bool, default=True
        The intercept is not penalized.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    copy_X, max_iter, tol, solver, random_state
        They do not change the method.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    solver_ : str
    n_iter_ : ndarray of shape (n_targets,), or None
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.linear_model import Ridge
    >>> Ridge(alpha=2.0).fit([[-1], [1]], [-3, 3]).coef_.round(6)
    array([1.5])
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    @property
    def solver_(self) -> str:
        """`solver`, with "auto" replaced by the name of the direct or the iterative method."""
        check_is_fitted(self)
        if self.solver != "auto":
            return self.solver
        return "sparse_cg" if self._qr_factor is None else "cholesky"

    @property
    def n_iter_(self) -> np.ndarray | None:
        """1 for each target after a direct solve, and None after an iterative one."""
        check_is_fitted(self)
        return None if self._qr_factor is None else np.ones(len(self._coef), np.int32)

    def _check_parameters(self) -> None:
        check_flags(self, "fit_intercept", "copy_X", "positive")
        check_nonnegative(self, "tol")
        check_options(self, solver=_SOLVERS)
        if self.positive and self.solver not in ("auto", "lbfgs"):
            raise ValueError(
                f"solver={self.solver!r} does not support positive=True. Use solver='auto'."
            )
        check_seed(self)
        self._require_parameter(
            "max_iter", self.max_iter is None or is_integer(self.max_iter), "None or at least 1"
        )
        self._require_parameter(
            "alpha",
            is_in_range(self.alpha),
            "a finite number of at least 0, or one for each target",
        )

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[LinearFit]:
        return partial(fit_least_squares, self._build_problem(data))

    def _build_problem(self, data: Dataset) -> LeastSquaresProblem:
        alpha, n_targets = np.asarray(self.alpha, np.float64), data.rows.n_targets
        self._require_parameter(
            "alpha",
            alpha.size in (1, n_targets),
            f"one number, or one for each of the {n_targets} targets",
        )
        return LeastSquaresProblem(alpha, self.fit_intercept, self.positive)

    def _set_fitted_attributes(self, data: Dataset, fit: LinearFit) -> None:
        # As in scikit-learn, coef_ is one-dimensional for one target, even if y is a column.
        self._set_coefficients(data, fit, flat=data.rows.n_targets == 1)


class RidgeCV(CrossValidatedEstimator, LinearRegressor):
    """Ridge regression with the penalty that predicts held-out rows best.

    Exact leave-one-out takes two reads of the data, and folds take one, for any number of alphas.

    Parameters
    ----------
    alphas : array of shape (n_alphas,), default=(0.1, 1.0, 10.0)
        The penalties to try. Leave-one-out needs them above 0.
    fit_intercept : bool, default=True
    scoring : str or callable, optional
        The default is the negative mean squared error for leave-one-out, and R² for folds. For any
        scorer but those and "neg_root_mean_squared_error", one more pass gathers the held-out
        predictions, and the scorer gets an estimator whose `predict` returns them.
    cv : int, splitter or list of (train, test) indices, optional
        The default leaves one row out at a time, with all its weight. Otherwise as for `LassoCV`.
    alpha_per_target : bool, default=False
        Whether each target chooses its own penalty.
    store_cv_results : bool, default=False
        Whether leave-one-out gathers `cv_results_`, in one more pass.
    gcv_mode : {"auto", "svd", "eigen"}, optional
        It does not change the method.

    Attributes
    ----------
    coef_, intercept_, n_features_in_, feature_names_in_
        As for `Ridge`.
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
        The chosen penalty and its score.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        Each row's weighted squared error when it is left out, or with `scoring` its prediction.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import RidgeCV
    >>> RidgeCV([1, 1e4, 1e8]).fit(*load_diabetes(return_X_y=True, chunks=100)).alpha_
    1.0
    """

    _stored_fields = declare_fields("alpha_", "best_score_", "cv_results_")

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def _check_parameters(self) -> None:
        check_flags(self, "fit_intercept", "store_cv_results", "alpha_per_target")
        check_options(self, gcv_mode=(None, "auto", "svd", "eigen"))
        if self.cv is not None and self.store_cv_results:
            raise ValueError(
                "cv!=None and store_cv_results=True are incompatible: only leave-one-out has "
                "cv_results_."
            )
        check_cv(self.cv, self)
        check_each_alpha(self, allows_zero=self.cv is not None)
        self._require_parameter(
            "alphas",
            is_in_range(self.alphas) and (self.cv is not None or np.all(self.alphas)),
            "finite numbers above 0, or at least 0 with a cv",
        )
        self._require_parameter(
            "scoring",
            callable(self.scoring) or self.scoring in (None, *get_scorer_names()),
            "None, a callable or the name of one of scikit-learn's scorers",
        )

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[RidgeSearchResult]:
        alphas, scoring = np.array(self.alphas, np.float64, ndmin=1), self.scoring
        if scoring not in (None, *SCORERS):
            scorer = check_scoring(scoring=scoring)
            scoring = partial(_score_predictions, scorer, data.reader.weights is not None)
        search = RidgeSearch(alphas, self.fit_intercept, scoring, self.alpha_per_target)
        if self.cv is None:
            return partial(search.run_leave_one_out, gathers_results=self.store_cv_results)
        return partial(search.run_folds, self._create_folds(data))

    def _set_fitted_attributes(self, data: Dataset, result: RidgeSearchResult) -> None:
        self._set_coefficients(data, result.fit, flat=data.rows.n_targets == 1)
        self.alpha_, self.best_score_ = (
            values if values.ndim else float(values) for values in (result.alpha, result.score)
        )
        if result.row_results is not None:
            results = result.row_results.astype(data.reader.dtype)
            self.cv_results_ = results[:, 0] if data.has_flat_target else results


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """Lets a scorer, which calls `predict(X)`, score predictions that are passed as X."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


def _score_predictions(
    scorer: Callable[..., float],
    is_weighted: bool,
    predictions: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> float:
    if y.shape[1] == 1:
        predictions, y = predictions[:, 0], y[:, 0]
    options = {"sample_weight": weights} if is_weighted else {}
    return scorer(_IdentityRegressor(), predictions, y, **options)
