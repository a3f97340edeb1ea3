"""Least squares with fixed effects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows
from dmlstats._engine.dataset import Dataset
from dmlstats._estimator.serialization import declare_fields
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.fixed_effects.driver import (
    FixedEffectsFit,
    FixedEffectsProblem,
)
from dmlstats._solvers.fixed_effects.inference import compute_meat
from dmlstats._solvers.fixed_effects.levels import Levels
from dmlstats._solvers.inference.likelihood import Likelihood, compute_normal_log_likelihood
from dmlstats._solvers.inference.sandwich import LEVERAGE_EXPONENTS, get_small_sample_factor
from dmlstats._solvers.linear.label_columns import (
    build_label_index,
    raise_unknown_label,
    read_label_columns,
)
from dmlstats._solvers.linear.ols_inference import check_weight_sum
from dmlstats._summaries.core.block import Block
from dmlstats._summaries.moments.mean_variance import get_degrees_of_freedom
from dmlstats._validation import check_flags, check_nonnegative, check_positive_integers
from dmlstats._warnings import warn
from dmlstats.linear_model._inference import Inference
from dmlstats.linear_model._inference_mixin import InferenceMixin
from dmlstats.linear_model._labeled_regressor import LabeledRegressor


class FixedEffectsRegression(InferenceMixin, LabeledRegressor):
    """Least squares with an effect for each level of some categorical columns, in three passes.

    The result is that of a regression on dummy columns, which are never formed. Each factor may
    have up to 10,000,000 levels. The other columns of X are the regressors.

    Parameters
    ----------
    fixed_effects : column name or index, or a list of them
        The columns of X that hold the factors' labels, which may be of any type.
    weight_type : {"frequency", "precision"}, default="frequency"
        As for `LinearRegression`.
    drop_singletons : bool, default=True
        Whether the statistics leave out each row that is alone in its level, repeatedly, as
        fixest does. Such a row is fitted exactly, so the estimates are the same.
    handle_unknown : {"nan", "ignore", "error"}, default="nan"
        What `predict` does with a level that the fit did not have. "ignore" gives it the mean
        effect, 0. `score` raises for such a level unless this is "ignore".
    tol : float, default=1e-10
        The relative residual at which the iteration for two factors or more ends.
    max_iter : int, default=10000

    Attributes
    ----------
    coef_ : ndarray of shape (n_features_in_ − n_factors,)
        It is 0 for a regressor that the factors explain, and `fit` warns.
    intercept_ : float
    fixed_effects_ : dict of Series
        For each factor's name, the effects by level. Their weighted mean is 0.
    n_observations_, df_resid_ : float
        The observations, and their excess over the rank of the regressors and the dummies.
    r_squared_, adjusted_r_squared_, within_r_squared_, residual_std_ : float
    log_likelihood_, aic_, bic_ : float
    n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if all column names of X are strings. It includes the factors.

    Examples
    --------
    >>> import pandas as pd
    >>> from dmlstats.linear_model import FixedEffectsRegression
    >>> df = pd.DataFrame({"firm": [*"aaabbb"], "x": [0, 1, 2] * 2, "y": [0, 3, 4, 10, 11, 14]})
    >>> model = FixedEffectsRegression(["firm"]).fit(df, y="y")
    >>> model.summary()[["coef", "std_err"]].round(2)
       coef  std_err
    x   2.0     0.33
    >>> model.fixed_effects_["firm"].round(2).to_dict()
    {'a': -4.67, 'b': 4.67}
    """

    _stored_fields = declare_fields("coef_", "intercept_", "n_iter_", fit=("_fit", FixedEffectsFit))
    _label_parameter = "fixed_effects"

    def __init__(
        self,
        fixed_effects: Any,
        *,
        weight_type: str = "frequency",
        drop_singletons: bool = True,
        handle_unknown: str = "nan",
        tol: float = 1e-10,
        max_iter: int = 10_000,
    ) -> None:
        self.fixed_effects = fixed_effects
        self.weight_type = weight_type
        self.drop_singletons = drop_singletons
        self.handle_unknown = handle_unknown
        self.tol = tol
        self.max_iter = max_iter

    def compute_inference(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
    ) -> Inference:
        """Return the coefficients with their covariance, for tests and intervals.

        The arguments are those of `LinearRegression.compute_inference`. The corrections are those
        of fixest: tests use Student's t, and a factor that is nested in the clusters does not
        count toward the parameters. HC2 and HC3 are available for one factor.
        """
        fit = self._get_fit()
        data, key_count = self._create_inference_dataset(X, y, sample_weight, cov_type, groups)
        if cov_type in LEVERAGE_EXPONENTS and fit.level_weights is None:
            raise ValueError(
                f"cov_type={cov_type!r} needs each row's leverage, which is known for one factor "
                f"only, but fixed_effects has {len(self._label_indices)}. Use 'HC1' or 'cluster'."
            )
        check_weight_sum("summary", fit.observation_count, fit.parameter_count, fit.row_count)
        covariance, dof = fit.bread.scale(self.residual_std_**2), self.df_resid_
        if data is not None and fit.bread.rank:
            meat, parameter_count = data.run(
                partial(_compute_meat, fit, self._label_indices, cov_type, key_count)
            )
            corrected_dof = dof + (fit.parameter_count - parameter_count)
            factor = get_small_sample_factor(cov_type, fit.observation_count, corrected_dof)
            covariance, dof = fit.bread.with_meat(meat.matrix).scale(factor), meat.get_dof(dof)
        coef = pd.Series(fit.coef, self._split_column_names()[1], name="coef", copy=True)
        return Inference(coef, covariance.to_terms(False), dof, True)

    @property
    def fixed_effects_(self) -> dict[str, pd.Series]:
        levels, effects = self._get_fit().transform.levels, {}
        for key_index, name in enumerate(self._split_column_names()[0]):
            factor = levels.order.index(key_index)
            index = build_label_index([levels.labels[factor]], [name])
            values = levels.split(self._fit.effects)[factor]
            order = np.argsort(pd.factorize(index, sort=True)[0])  # That sorts mixed types too.
            effects[name] = pd.Series(values[order], index[order], name="effect")
        return effects

    @property
    def n_observations_(self) -> float:
        return float(self._get_fit().observation_count)

    @property
    def df_resid_(self) -> float:
        return float(get_degrees_of_freedom(self.n_observations_, self._fit.parameter_count))

    @property
    def residual_std_(self) -> float:
        return float(np.sqrt(self._get_fit().sums_of_squares[2] / self.df_resid_))

    @property
    def r_squared_(self) -> float:
        total, _, residual = self._get_fit().sums_of_squares
        return float(1 - residual / (total or np.nan))

    @property
    def adjusted_r_squared_(self) -> float:
        return 1 - (1 - self.r_squared_) * (self.n_observations_ - 1) / self.df_resid_

    @property
    def within_r_squared_(self) -> float:
        _, within, residual = self._get_fit().sums_of_squares
        return float(1 - residual / (within or np.nan))

    @property
    def log_likelihood_(self) -> float:
        fit = self._get_fit()
        value = compute_normal_log_likelihood(fit.sums_of_squares[2], fit.observation_count)
        return float(value + fit.log_weight_sum / 2)

    @property
    def aic_(self) -> float:
        return self._get_likelihood().aic

    @property
    def bic_(self) -> float:
        return self._get_likelihood().bic

    def _get_likelihood(self) -> Likelihood:
        return Likelihood.from_fit(
            self.log_likelihood_, self._fit.parameter_count, self.n_observations_
        )

    def _get_fit(self) -> FixedEffectsFit:
        check_is_fitted(self)
        return self._fit

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_flags(self, "drop_singletons")
        check_nonnegative(self, "tol")
        check_positive_integers(self, "max_iter")

    def _build_labeled_algorithm(self, label_indices: tuple[int, ...]) -> FixedEffectsProblem:
        is_precision = self.weight_type == "precision"
        return FixedEffectsProblem(
            label_indices, is_precision, self.drop_singletons, self.tol, self.max_iter
        )

    def _set_fitted_attributes(self, data: Dataset, fit: FixedEffectsFit) -> None:
        mean = fit.transform.moments.mean
        self._fit, self.coef_, self.n_iter_ = fit, fit.coef.copy(), max(fit.iteration_count, 1)
        self.intercept_ = float(mean[-1] - mean[:-1] @ fit.coef)
        if not fit.converged:
            warn(
                f"FixedEffectsRegression did not converge in max_iter={self.max_iter} iterations. "
                "Increase max_iter.",
                ConvergenceWarning,
            )
        factors, regressors = self._split_column_names()
        if (is_unidentified := fit.bread.to_terms(False).find_unidentified()).any():
            warn(
                f"The regressors {np.array(regressors)[is_unidentified].tolist()} are collinear "
                f"with the fixed effects {factors} or with each other. Their coefficients are not "
                "identified, and have NaN standard errors."
            )

    def _build_writer(self, handle_unknown: str) -> Callable[[Block, np.ndarray], None]:
        fit = self._fit
        mean, remainder = fit.transform.moments.mean, fit.transform.moments.mean_remainder
        bias = mean[-1:] - remainder[:-1] @ fit.coef
        predict = Affine(mean[:-1], fit.coef[:, None], bias)
        return partial(
            _write_predictions, predict, fit.transform.levels, fit.effects, handle_unknown
        )


def _compute_meat(
    fit: FixedEffectsFit, indices: tuple[int, ...], cov_type: str, key_count: int, rows: LazyRows
) -> Algorithm[Any]:
    return compute_meat(fit, cov_type, key_count, read_label_columns(indices, rows))


def _write_predictions(
    predict: Affine,
    levels: Levels,
    effects: np.ndarray,
    handle_unknown: str,
    block: Block,
    out: np.ndarray,
) -> None:
    predictions = predict.evaluate(block)[:, 0] if block.X.n_columns else predict.bias
    default = np.nan if handle_unknown == "nan" else 0.0
    parts = zip(levels.order, levels.split(effects), levels.find_levels(block), strict=True)
    for index, factor_effects, positions in parts:
        key = block.keys[index]
        if handle_unknown == "error" and (is_unknown := positions[key.codes] < 0).any():
            remedy = "Pass handle_unknown='ignore' to give it the mean effect."
            raise_unknown_label(key.name, key.index[key.codes[is_unknown]], block, remedy)
        predictions = (
            predictions + np.where(positions < 0, default, factor_effects[positions])[key.codes]
        )
    out[:, 0] = predictions
