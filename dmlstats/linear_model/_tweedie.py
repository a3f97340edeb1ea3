"""Poisson, gamma and Tweedie regression."""

from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations.row_outputs import Output, compute_output
from dmlstats._estimator.base import AlgorithmFactory
from dmlstats._estimator.regressor import check_single_target, warn_if_column_target
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.glm.driver import GlmFit, GlmProblem
from dmlstats._solvers.glm.families import TweedieFamily
from dmlstats._summaries.core.block import Block
from dmlstats._validation import (
    check_number,
    check_options,
    check_positive_integers,
)
from dmlstats.devices.columns import Array
from dmlstats.linear_model._glm import GLM_SOLVERS, GlmBase


class TweedieBase(RegressorMixin, GlmBase):
    _stored_fields = declare_fields(
        "dispersion_",
        family=("_fitted_family", TweedieFamily),
        target_name="_target_name",
        offset_name="_offset_name",
        requires_offset="_requires_offset",
    )
    _target_type = "numbers"
    _unpenalized_setting = "alpha=0"
    _separation_message = (
        "The features separate some rows whose targets are all 0, so some coefficients have no "
        "finite optimum. Use a positive alpha."
    )
    _power: float
    _estimates_dispersion = True
    _accepts_offset = True
    # The defaults are for a model whose coefficients a user has assigned.
    _target_name: Any = None
    _requires_offset = False

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with suppress(TypeError, ValueError):  # Parameters are checked only by `fit`.
            tags.target_tags.positive_only = self._build_family().power > 0
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model. If that fails, the model stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame or Dask collection of shape (n_samples, n_features)
        y : array, Series, Dask collection or column name
            The target, paired with X by position. A column that it names is not a feature.
        sample_weight : array, Series, Dask collection, column name or number, optional
            How many times each row counts.
        offset : array, Series, Dask collection or column name, optional
            A term of the linear predictor whose coefficient is 1, such as the log of an exposure.
        """
        return self._run_fit(self._build_fit_algorithm, X, y, sample_weight, offset)

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Predict each row's mean. Dask input gives a lazy result, with its partitions and index.

        Without an `offset`, the column that the fit named as its offset is used. If the fit
        got its offset as data, `offset` is required.
        """
        data = self._create_dataset(X, self._resolve_offset(offset))
        return compute_output(data, self._build_predict_output(data), lambda: [self._target_name])

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return D², the fraction of the deviance that the features explain, in one pass.

        It is relative to the best constant score plus the offset. The arguments are those of
        `fit`, and the offset's default is that of `predict`.
        """
        data = self._create_dataset_with_target(X, y, sample_weight, self._resolve_offset(offset))
        return data.run(self._build_score_algorithm(data))

    def _resolve_offset(self, offset: Any) -> Any:
        return getattr(self, "_offset_name", None) if offset is None else offset

    @cached_property
    def _fitted_family(self) -> TweedieFamily:  # type: ignore[override]
        return self._build_family()  # Reached only if a user has assigned `coef_` without a fit.

    def _build_family(self) -> TweedieFamily:
        return TweedieFamily(self._power, has_log_link=True)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive_integers(self, "max_iter")
        check_options(self, solver=GLM_SOLVERS)

    def _build_fit_algorithm(self, data: Dataset) -> GlmProblem:
        check_single_target(data)
        warn_if_column_target(data)
        return GlmProblem(
            self._build_family(), self.fit_intercept, float(self.alpha), self.l1_ratio, False,
            self.tol, self.max_iter, start=self._get_start(),
        )  # fmt: skip

    def _set_fitted_attributes(self, data: Dataset, fit: GlmFit) -> None:
        dispersion = self._set_coefficients(fit, self._estimates_dispersion)
        reader = data.reader
        self.coef_ = self._coef[0].astype(reader.dtype)
        self.intercept_ = self._intercept.astype(reader.dtype)[0] if self.fit_intercept else 0.0
        self.n_iter_ = fit.solution.n_iter
        if dispersion is not None:
            self.dispersion_ = dispersion
        self._fitted_family = self._build_family()
        self._target_name = reader.y.origin.names[0] if reader.y and reader.y.origin.names else None
        offset = reader.offset
        self._offset_name = (
            offset.labels[0] if offset and offset.table == 0 and offset.labels else None
        )
        self._requires_offset = offset is not None

    def _check_offset(self, has_offset: bool) -> None:
        if self._requires_offset and not has_offset:
            raise ValueError(
                f"This {type(self).__name__} was fitted with an offset, but offset=None. Pass the "
                "rows' offset, or an array of zeros for the rate at an exposure of 1."
            )

    def _build_predict_output(self, data: Dataset) -> Output:
        self._check_offset(data.reader.offset is not None)
        family, has_offset = self._fitted_family, data.reader.offset is not None
        write = partial(_write_means, family, self._build_affine_map(), has_offset)
        dtype = np.result_type(data.reader.dtype, np.asarray(self.coef_))
        return Output(write, 1, dtype, flat=True)

    def _build_score_algorithm(self, data: Dataset) -> AlgorithmFactory[float]:
        self._check_offset(data.reader.offset is not None)
        check_single_target(data)
        return partial(self._fitted_family.compute_d_squared, self._build_affine_map())


def _write_means(
    family: TweedieFamily, predict: Affine, has_offset: bool, block: Block, out: Array
) -> None:
    scores = out if out.dtype == np.float64 else block.device.allocate(out.shape, np.float64)
    predict(block, scores)
    if has_offset and block.y is not None:
        scores += block.y.panels[-1][:, -1:]
    out[...] = family.apply_inverse_link(scores)


class PoissonRegressor(TweedieBase):
    """Regression for counts, with the log link, by Newton's method in a few passes.

    It minimizes half the mean Poisson deviance, plus
    `alpha × (l1_ratio × Σ|coef| + (1 − l1_ratio) × Σcoef² / 2)`. y must be at least 0.

    Parameters
    ----------
    alpha : float, default=1.0
        With 0 there is no penalty, and `summary` works.
    l1_ratio : float in [0, 1], default=0.0
    fit_intercept : bool, default=True
    solver : str, default="auto"
        One of scikit-learn's names. It does not change the method.
    max_iter : int, default=1000
    tol : float, default=1e-4
        The relative distance of the standardized coefficients from the optimum.
    warm_start, verbose
        As for `LogisticRegression`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    dispersion_ : float
        1. Only after a fit without a penalty.
    n_iter_, n_features_in_ : int
    solver_ : str
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from dmlstats.linear_model import PoissonRegressor
    >>> df = pd.DataFrame({"urban": [0, 0, 1], "log_years": np.log([1, 3, 2]), "claims": [1, 3, 6]})
    >>> model = PoissonRegressor(alpha=0).fit(df, y="claims", offset="log_years")
    >>> np.exp(model.coef_).round(4), model.predict(df).round(4)
    (array([3.]), array([1., 3., 6.]))
    """

    _power = 1.0
    _estimates_dispersion = False


class GammaRegressor(TweedieBase):
    """Regression for positive amounts, with the log link, by Newton's method in a few passes.

    It minimizes half the mean gamma deviance, plus the penalty of `PoissonRegressor`.

    Parameters
    ----------
    alpha, l1_ratio, fit_intercept, solver, max_iter, tol, warm_start, verbose
        As for `PoissonRegressor`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    dispersion_ : float
        Pearson's estimate of variance ÷ mean². Only after a fit without a penalty.
    n_iter_, n_features_in_ : int
    solver_ : str
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.linear_model import GammaRegressor
    >>> model = GammaRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 10, 30])
    >>> model.predict([[0], [1]]).round(4), round(float(model.dispersion_), 4)
    (array([ 2., 20.]), 0.5)
    """

    _power = 2.0


class TweedieRegressor(TweedieBase):
    """Regression for a target whose variance is proportional to mean^`power`.

    It minimizes half the mean Tweedie deviance, plus the penalty of `PoissonRegressor`.

    Parameters
    ----------
    power : float, default=0.0
        0 is the normal distribution, 1 Poisson's, 2 the gamma and 3 the inverse Gaussian. Between
        1 and 2 is that of a sum of claims, which may be 0. y must be at least 0 for a positive
        power, and positive for a power of 2 or more.
    alpha, l1_ratio, fit_intercept, solver, max_iter, tol, warm_start, verbose
        As for `PoissonRegressor`.
    link : {"auto", "identity", "log"}, default="auto"
        "auto" is the log for a positive power, and otherwise the identity.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    dispersion_ : float
        Pearson's estimate of variance ÷ mean^power. Only after a fit without a penalty.
    n_iter_, n_features_in_ : int
    solver_ : str
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if all column names of X are strings.

    Examples
    --------
    >>> from dmlstats.linear_model import TweedieRegressor
    >>> model = TweedieRegressor(power=1.5, alpha=0).fit([[0], [0], [1], [1]], [0, 4, 0, 40])
    >>> model.predict([[0], [1]]).round(4)
    array([ 2., 20.])
    """

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        link: str = "auto",
        solver: str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            alpha=alpha, l1_ratio=l1_ratio, fit_intercept=fit_intercept, solver=solver,
            max_iter=max_iter, tol=tol, warm_start=warm_start, verbose=verbose,
        )  # fmt: skip
        self.power = power
        self.link = link

    def _build_family(self) -> TweedieFamily:
        has_log_link = self.power > 0 if self.link == "auto" else self.link == "log"
        return TweedieFamily(float(self.power), bool(has_log_link))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number(self.power, "The 'power' parameter of TweedieRegressor")
        check_options(self, link=("auto", "identity", "log"))
