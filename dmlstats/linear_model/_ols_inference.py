"""The inference methods of `LinearRegression`."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dmlstats._engine.core.algorithm import Algorithm, LazyRows, run_in_shared_passes
from dmlstats._solvers.direct.affine import Affine
from dmlstats._solvers.inference.intervals import IntervalWriter
from dmlstats._solvers.inference.sandwich import (
    LEVERAGE_EXPONENTS,
    Meat,
    Sandwich,
    get_small_sample_factor,
)
from dmlstats._solvers.linear.ols_inference import OlsInference
from dmlstats._validation import check_option
from dmlstats.linear_model._base import QRRegressor
from dmlstats.linear_model._inference import Inference, get_term_index
from dmlstats.linear_model._inference_mixin import InferenceMixin

WEIGHT_TYPES = ("frequency", "precision")


def _define_statistic(name: str, docstring: str) -> property:
    """Return a property that is computed on demand, so that it does not slow down `fit`."""

    def get_value(model: "OlsInferenceMixin") -> Any:
        inference = model._build_inference(f"{name}_")
        if name != "r_squared":  # The only one that does not depend on the scale of the weights.
            inference.check_weight_sum(f"{name}_")
        values = getattr(inference, name)
        return float(values[0]) if model.coef_.ndim == 1 else values

    return property(get_value, doc=docstring)


class OlsInferenceMixin(InferenceMixin, QRRegressor):
    rank_: Any
    _log_weight_sum: float
    _has_intercept: bool
    _is_constrained: bool
    _has_precision_weights: bool

    r_squared_ = _define_statistic("r_squared", "The explained fraction of the target's variance.")
    adjusted_r_squared_ = _define_statistic(
        "adjusted_r_squared", "R², adjusted for the parameter count."
    )
    f_statistic_ = _define_statistic("f_statistic", "The F statistic of the hypothesis coef_ = 0.")
    residual_std_ = _define_statistic("residual_std", "The residual standard error.")
    log_likelihood_ = _define_statistic("log_likelihood", "The log-likelihood of normal errors.")
    aic_ = _define_statistic("aic", "Akaike's information criterion.")
    bic_ = _define_statistic("bic", "The Bayesian information criterion.")

    def compute_inference(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cov_type: str = "nonrobust",
        groups: Any = None,
        weight_type: str | None = None,
        target: Any = None,
    ) -> Inference:
        """Return the coefficients with their covariance, for tests and intervals.

        Parameters
        ----------
        X, y, sample_weight
            The data of the fit. Only robust errors need it, and they make one pass over it.
        cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster"}, default="nonrobust"
            Whether the errors are homoscedastic, heteroscedastic, or also correlated within
            `groups`. As in statsmodels, the first uses Student's t and the others the normal.
        groups : array, Series, Dask collection or column name, or a list of two, optional
            Each row's cluster, as a label of any type. Two columns give two-way clustering.
        weight_type : {"frequency", "precision"}, optional
            Overrides the model's `weight_type`.
        target : column name or index, optional
            Required if the model has several targets, except by `summary` and `conf_int`.
        """
        check_is_fitted(self)
        if target is None and len(self._target_names) > 1:
            raise ValueError(
                f"This model has several targets. Pass target=, one of {self._target_names}."
            )
        options = {"cov_type": cov_type, "groups": groups, "weight_type": weight_type}
        return self._compute_inferences(X, y, sample_weight, target=target, **options)[0]

    def predict_interval(self, X: Any, *, target: Any = None, **options: Any) -> Any:
        """Do `Inference.predict_interval` with the classical covariance."""
        return self.compute_inference(target=target).predict_interval(X, **options)

    def _build_summary(self, alpha: float, *data: Any, **options: Any) -> pd.DataFrame:
        tables = [item.summary(alpha) for item in self._compute_inferences(*data, **options)]
        is_flat = self.coef_.ndim == 1 or options.get("target") is not None
        if is_flat:
            return tables[0]
        index = pd.MultiIndex.from_product([self._target_names, tables[0].index])
        return pd.concat(tables).set_axis(index)

    def _compute_inferences(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        cov_type: Any = "nonrobust",
        groups: Any = None,
        weight_type: Any = None,
        target: Any = None,
    ) -> list[Inference]:
        """Return the inference for `target`, or for each target if that is None."""
        statistics = self._build_inference("summary")
        check_option(weight_type, "weight_type", (None, *WEIGHT_TYPES))
        if self._is_constrained:
            raise ValueError("summary needs positive=False: its formulas ignore the constraint.")
        indices = list(range(len(self._target_names)))
        if target is not None:
            check_option(target, "target", tuple(self._target_names))
            indices = [self._target_names.index(target)]
        if weight_type is not None:
            statistics = replace(statistics, has_precision_weights=weight_type == "precision")
        statistics.check_weight_sum("summary")
        data, key_count = self._create_inference_dataset(X, y, sample_weight, cov_type, groups)
        meats: list[Any] = [None] * len(indices)
        if data is not None:
            self._check_same_targets(data)
            sandwiches = [statistics.build_sandwich(index) for index in indices]
            meats = data.run(partial(_compute_meats, sandwiches, cov_type, key_count))
        return [
            self._build_target_inference(statistics, index, cov_type, meat)
            for index, meat in zip(indices, meats, strict=True)
        ]

    def _build_target_inference(
        self, statistics: OlsInference, index: int, cov_type: str, meat: Meat | None
    ) -> Inference:
        variance, dof = statistics.residual_std[index] ** 2, statistics.residual_dof
        if meat is None:
            covariance = statistics.bread.scale(variance)
        else:
            factor = get_small_sample_factor(cov_type, statistics.observation_count, dof)
            covariance = statistics.bread.with_meat(meat.matrix).scale(factor)
            dof = meat.get_dof(dof)
        fitted, has_intercept = self._build_affine_map(), self._has_intercept
        predict = Affine(fitted.center, fitted.matrix[:, [index]], fitted.bias[[index]])
        estimates = np.append(self._intercept[index], self._coef[index])[not has_intercept :]
        terms = get_term_index(self._column_names, self.n_features_in_, has_intercept)
        intervals = self, IntervalWriter(predict, covariance, residual_variance=variance)
        coef = pd.Series(estimates, terms, name="coef")
        return Inference(coef, covariance.to_terms(has_intercept), dof, meat is None, intervals)

    def _build_inference(self, attribute_name: str) -> OlsInference:
        check_is_fitted(self)
        return OlsInference(
            self._get_qr_factor(attribute_name), self._coef.T, self._has_intercept, self.rank_,
            self.coef_.dtype, self._has_precision_weights, self._log_weight_sum,
        )  # fmt: skip


def _compute_meats(
    sandwiches: list[Sandwich], cov_type: str, key_count: int, rows: LazyRows
) -> Algorithm[list[Meat]]:
    return run_in_shared_passes(
        sandwich.sum_over_clusters(rows, key_count)
        if key_count
        else sandwich.sum_over_rows(rows, LEVERAGE_EXPONENTS.get(cov_type, 0))
        for sandwich in sandwiches
    )
