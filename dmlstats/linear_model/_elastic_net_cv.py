"""The selection of the elastic net's penalty by cross-validation."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.cross_validation import CrossValidatedEstimator, check_cv
from dmlstats._estimator.regressor import warn_if_column_target
from dmlstats._estimator.resource_parameters import with_resource_parameters
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.linear.elastic_net_cv import ElasticNetSearch, search_elastic_net
from dmlstats._validation import is_in_range, is_integer
from dmlstats.linear_model._base import check_each_alpha
from dmlstats.linear_model._elastic_net import MAX_ITER, TOL, ElasticNetBase


class ElasticNetCV(CrossValidatedEstimator, ElasticNetBase):
    """`ElasticNet` with the penalty that predicts held-out rows best, from one read of the data.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        The L1 ratios to try.
    eps : float, default=1e-3
        The last alpha of an automatic path, over its first.
    alphas : int or array, default=100
        The penalties to try, or how many to space geometrically, down from the smallest that keeps
        every coefficient zero.
    cv : int, splitter or list of (train, test) indices, default=None
        A number gives that many contiguous folds, as scikit-learn's `KFold` does, and None
        gives 5. `KFold`, `StratifiedKFold` and `GroupKFold` work on Dask input too. Other
        splitters and index pairs need X in memory.
    fit_intercept, precompute, max_iter, tol, copy_X, positive, random_state, selection
        As for `ElasticNet`.
    verbose : int, default=0
        Whether a long fit shows its progress bar, also outside a terminal.
    n_jobs : int, optional
        The maximum number of threads in this process. The default is all of them.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The pair with the lowest mean squared error, averaged over the folds.
    alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
    mse_path_ : ndarray of shape (n_l1_ratios, n_alphas, n_folds)
        Without the axes of length 1.
    coef_, intercept_, n_iter_, dual_gap_, n_features_in_, feature_names_in_
        Those of `ElasticNet` with that pair, on all the rows.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import ElasticNetCV
    >>> X, y = load_diabetes(return_X_y=True, chunks=100)
    >>> ElasticNetCV(l1_ratio=[0.1, 0.9]).fit(X, y).mse_path_.shape
    (2, 100, 5)
    """

    _stored_fields = declare_fields("alphas_", "alpha_", "l1_ratio_", "mse_path_")

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.cv = cv
        self.copy_X = copy_X
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    fit = with_resource_parameters(CrossValidatedEstimator.fit)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_cv(self.cv, self)
        check_each_alpha(self)
        self._require_parameter(
            "eps", is_in_range(self.eps, max_ndim=0) and self.eps != 0, "a finite number above 0"
        )
        self._require_parameter(
            "alphas",
            is_integer(self.alphas) or (is_in_range(self.alphas) and np.ndim(self.alphas)),
            "an integer of at least 1, or a list of finite numbers of at least 0",
        )
        self._require_parameter(
            "l1_ratio",
            is_in_range(self.l1_ratio, max_value=1),
            "a number from 0 to 1, or a list of them",
        )
        self._require_parameter(
            "alphas",
            not is_integer(self.alphas) or np.all(self.l1_ratio),
            "a list where l1_ratio is 0, since no alpha then zeroes the coefficients",
        )

    def _get_grid_parameters(self, data: Dataset) -> tuple[np.ndarray | int, float]:
        if data.rows.n_targets > 1:
            raise ValueError(
                f"A regularization path takes one target, but y has {data.rows.n_targets} columns. "
                "Fit each column separately."
            )
        alphas = int(self.alphas) if is_integer(self.alphas) else np.array(self.alphas, np.float64)
        return alphas, float(self.eps)

    def _build_fit_algorithm(self, data: Dataset) -> AlgorithmFactory[ElasticNetSearch]:
        problems = [self._build_elastic_net(l1_ratio) for l1_ratio in np.atleast_1d(self.l1_ratio)]
        grid_parameters = self._get_grid_parameters(data)
        warn_if_column_target(data)
        return partial(search_elastic_net, problems, *grid_parameters, self._create_folds(data))

    def _set_fitted_attributes(self, data: Dataset, search: Any) -> None:
        has_one_grid = len(search.alphas) == 1 or not is_integer(self.alphas)
        self.alphas_ = search.alphas[0] if has_one_grid else search.alphas
        self.alpha_ = float(search.alphas[search.best_index])
        self.l1_ratio_ = float(np.atleast_1d(self.l1_ratio)[search.best_index[0]])
        self.mse_path_ = np.squeeze(search.errors)
        super()._set_fitted_attributes(replace(data, has_flat_target=True), search.fit)


class LassoCV(ElasticNetCV):
    """`Lasso` with the penalty that predicts held-out rows best, from one read of the data.

    Its parameters and attributes are those of `ElasticNetCV`, with `l1_ratio` fixed at 1.

    Examples
    --------
    >>> from dmlstats.datasets import load_diabetes
    >>> from dmlstats.linear_model import LassoCV
    >>> LassoCV(alphas=[0.1, 10, 1000]).fit(*load_diabetes(return_X_y=True, chunks=100)).alpha_
    0.1
    """

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            eps=eps, alphas=alphas, fit_intercept=fit_intercept, precompute=precompute,
            max_iter=max_iter, tol=tol, cv=cv, copy_X=copy_X, verbose=verbose, n_jobs=n_jobs,
            positive=positive, random_state=random_state, selection=selection, l1_ratio=1.0,
        )  # fmt: skip
